"""Running scripts and launchers: with a timeout, leaving nothing behind, and off the network if they listen."""

import contextlib
import functools
import os
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import psutil
import pytest

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
ABREAST = [sys.executable, "-m", "abreast"]
# Slurm cannot resolve 127.0.0.1 without a second address.
_LOOPBACK_UP = "ip link set lo up && ip addr add 127.0.0.2/8 dev lo"


def wait_for(condition, seconds=120, what="the condition", every=0.01):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{what} did not come about in {seconds} s"
        time.sleep(every)
    return value


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def write_script(folder, source, name="script.py"):
    path = Path(folder, name)
    path.write_text(textwrap.dedent(source), encoding="utf-8")
    return path


@functools.cache
def _unshare():
    for flags in ("-n", "-rn"):
        with contextlib.suppress(OSError):
            if subprocess.run(["unshare", flags, "sh", "-c", _LOOPBACK_UP], capture_output=True).returncode == 0:
                return ["unshare", flags]
    return None


def loopback_only(command):
    """The command, in a network namespace of its own. Skips the test where there can be none."""
    if _unshare() is None:
        pytest.skip("needs a network namespace (unshare and ip)")
    return [*_unshare(), "sh", "-c", f'{_LOOPBACK_UP} && exec "$@"', "sh", *command]


@contextlib.contextmanager
def reserved_port():
    """A loopback port that nobody else is given meanwhile, and that a server with SO_REUSEADDR can listen on."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@contextlib.contextmanager
def host():
    """A loopback-only network namespace for several commands. Yields the words that run a command in it."""
    with Job(["sh", "-c", "echo ready && exec sleep 3600"], isolated=True) as holder:
        holder.wait_for(lambda: holder.output()[0])
        yield ["nsenter", "--target", str(holder.pid), "--net"]


class Job:
    """A running command. As a context it kills, on leaving, whatever is left of it and of its descendants."""

    def __init__(self, command, *, cwd=None, env=None, isolated=False):
        """`env` is added to ours; a value of None removes a variable."""
        command = [str(word) for word in (loopback_only(command) if isolated else command)]
        # An earlier test in this process may have pinned gloo to loopback.
        given = {**os.environ, "GLOO_SOCKET_IFNAME": None, "NCCL_SOCKET_IFNAME": None, **(env or {})}
        merged = {name: str(value) for name, value in given.items() if value is not None}
        self._out, self._err = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            command,
            cwd=cwd,
            env=merged,
            stdin=subprocess.DEVNULL,
            stdout=self._out,
            stderr=self._err,
            start_new_session=True,
        )
        self.pid = self.process.pid
        self._seen = set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.descendants()
        self.process.kill()
        for process in self._seen:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()
        self._out.close()
        self._err.close()

    def descendants(self):
        """The pids of all that has been seen under the command so far."""
        if self.process.poll() is None:
            with contextlib.suppress(psutil.Error):
                self._seen.update(psutil.Process(self.pid).children(recursive=True))
        return [process.pid for process in self._seen]

    def output(self):
        """Standard output and standard error so far."""
        return tuple(os.pread(file.fileno(), 1 << 24, 0).decode(errors="replace") for file in (self._out, self._err))

    def wait_for(self, condition, seconds=120):
        """Like `wait_for`, but fails with the output if the command ends first."""

        def check():
            ended = self.process.poll() is not None
            value = condition()
            assert value or not ended, f"ended early with {self.process.returncode}:\n" + "\n".join(self.output())
            return value

        try:
            return wait_for(check, seconds)
        except AssertionError:
            print(*self.output(), sep="\n")
            raise

    def finish(self, timeout=120, check=True):
        try:
            code = self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            pytest.fail(f"{self.process.args} did not end in {timeout} s:\n" + "\n".join(self.output()))
        out, err = self.output()
        assert not check or code == 0, f"{self.process.args} ended with {code}:\n{out}\n{err}"
        return subprocess.CompletedProcess(self.process.args, code, out, err)


def run(command, *, timeout=120, check=True, **options):
    """Runs to the end and returns a CompletedProcess. Options: `cwd`, `env`, `isolated` (loopback only)."""
    with Job(command, **options) as job:
        return job.finish(timeout, check)


def run_script(script, *arguments, **options):
    return run([sys.executable, script, *arguments], **options)


def torchrun(script, *arguments, processes=2, flags=(), **options):
    """The port is safe to fix, since the namespace is the job's own."""
    meeting = ["--master-addr", "127.0.0.1", "--master-port", "29500"]
    return run(
        [*TORCHRUN, *meeting, "--nproc-per-node", processes, *flags, script, *arguments], isolated=True, **options
    )
