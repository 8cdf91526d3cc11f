"""What `abreast run` does on each node: run the script's processes under torch's elastic agent."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

from torch.distributed import DistError
from torch.distributed.elastic.agent.server.api import WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.rendezvous import RendezvousError, RendezvousParameters
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler

from abreast import _torch
from abreast.errors import CollectiveError, SetupError, WorkerError
from abreast.launcher import rendezvous
from abreast.launcher.environment import Cluster
from abreast.launcher.failures import Failure
from abreast.launcher.signals import CAUGHT

WINDOWS = os.name == "nt"

# Reads lines of pids until we are gone, and then kills the process groups on the last one and removes a folder.
_REAPER = """
import contextlib, os, shutil, sys
for pid in ("\\n" + sys.stdin.read()).splitlines()[-1].split():
    with contextlib.suppress(OSError):
        os.killpg(int(pid), 9)
shutil.rmtree(sys.argv[1], ignore_errors=True)
"""


@dataclass(frozen=True)
class Nodes:
    least: int = 1
    most: int = 1
    rank: int | None = 0
    address: str = "127.0.0.1"
    port: int = 0


class _Agent(LocalElasticAgent):
    """torch's agent gives workers 30 s after a signal. This one passes the signal on and lets them finish and save."""

    received = 0
    pids: Sequence[int] = ()
    reaper: IO[str] | None = None

    def _start_workers(self, worker_group: Any) -> dict[int, Any]:
        early: list[int] = []
        for number in CAUGHT:
            signal.signal(number, lambda number, _: early.append(number))
        os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = "SIGBREAK" if WINDOWS else "SIGHUP,SIGQUIT"
        started = super()._start_workers(worker_group)
        if WINDOWS:  # torch would stop the other ranks of a failed job with a Ctrl-C, which reaches the whole console
            for handler in self._pcontext.subprocess_handlers.values():  # type: ignore[union-attr]
                handler.close = lambda death_sig=None, pid=handler.proc.pid: _kill(pid)
        self.pids = list(started.values())
        if self.reaper is not None:
            print(*self.pids, file=self.reaper, flush=True)
        for number in CAUGHT:
            signal.signal(number, self._pass_on)
        for number in early:
            self._pass_on(number, None)
        return started

    def _stop_workers(self, *arguments: Any, **options: Any) -> None:
        super()._stop_workers(*arguments, **options)
        self.pids = ()

    def _pass_on(self, number: int, frame: object) -> None:
        if not self.pids:
            raise SignalException("interrupted between two attempts", sigval=signal.Signals(number))
        again = self.received == number == signal.SIGINT
        self.received, self._remaining_restarts = self.received or number, 0
        for pid in self.pids:
            if again:
                _kill(pid)
            elif not WINDOWS:  # there the console has told each rank, and os.kill would end it before it has saved
                with contextlib.suppress(OSError):
                    os.kill(pid, number)


def _kill(pid: int) -> None:
    """On Windows the number becomes the exit code, and this one says that the rank did not fail by itself."""
    with contextlib.suppress(OSError):
        os.kill(pid, 128 + signal.SIGTERM if WINDOWS else signal.SIGKILL)


def run_node(command: Sequence[str], processes: int, nodes: Nodes, *, restarts: int, timeout: float) -> int:
    """Runs the command on this node's processes. Returns 0, or 128 plus the signal that interrupted the job."""
    # Nodes can restart together, or come and go, only with torch's dynamic (c10d) rendezvous.
    fixed = nodes.most == 1 or (nodes.least == nodes.most and nodes.rank is not None and not restarts)
    if not fixed and not rendezvous.HAS_LIBUV:
        raise SetupError(
            "On Windows several nodes can have neither --restarts nor a range of --nodes: torch's elastic rendezvous "
            "needs libuv, which its Windows builds lack. Give a fixed number of nodes and no --restarts, or use WSL."
        )
    # Ours comes first so that a loopback address is listened to on loopback only. torch's then shares its socket.
    store = rendezvous.serve_store(nodes.address, nodes.port, timeout) if nodes.rank == 0 else None
    port = store.port if store else nodes.port
    if nodes.least == nodes.most > 1 and not restarts:  # torch would time out too, but not say who is missing
        assert nodes.rank is not None
        cluster = Cluster(
            "abreast run", f"--nodes {nodes.most}", nodes.rank, nodes.most, 0, 1, nodes.rank, nodes.address, port
        )
        with rendezvous.opened_store(cluster, timeout, store) as shared:
            rendezvous.barrier(shared, cluster, timeout, processes)
    host = f"[{nodes.address}]" if ":" in nodes.address else nodes.address
    own = nodes.address if nodes.address in rendezvous.LOOPBACK else rendezvous.own_address(nodes.address)
    seconds = max(1, round(timeout))
    options: dict[str, Any] = {"rank": nodes.rank, "timeout": seconds}
    if not fixed:
        options = {"join_timeout": seconds, "read_timeout": seconds, "last_call_timeout": 5}
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # a node that joins late is never told the shared one
        options |= {} if nodes.rank is None else {"is_host": nodes.rank == 0}
    job = uuid.uuid4().hex if nodes.most == 1 else "abreast"
    try:
        with tempfile.TemporaryDirectory(prefix="abreast-") as logs, _reaper(logs) as reaper:
            handler = get_rendezvous_handler(
                RendezvousParameters(
                    "static" if fixed else "c10d", f"{host}:{port}", job, nodes.least, nodes.most, own, **options
                )
            )
            if not rendezvous.HAS_LIBUV:  # the store that it would open by itself always asks for libuv
                _torch.set_store(handler, store or rendezvous.connect_store(nodes.address, port, timeout))
            spec = WorkerSpec(
                role="rank",
                local_world_size=processes,
                rdzv_handler=handler,
                entrypoint=command[0],
                args=tuple(command[1:]),
                max_restarts=restarts,
                master_addr=nodes.address if fixed else None,
                master_port=port if fixed else None,
                local_addr=own,
            )
            agent = _Agent(spec, DefaultLogsSpecs(log_dir=logs))
            agent.reaper = reaper
            result = agent.run()
            handler.shutdown()
    except SignalException as error:
        return 128 + error.sigval
    except (RendezvousError, DistError) as error:
        raise CollectiveError(
            f"{nodes.least} nodes did not gather at {host}:{port} within {seconds} s, or lost each other. Check that "
            f"`abreast run` was started on each with the same --nodes and --address. ({type(error).__name__}: {error})"
        ) from None
    if agent.received:
        return 128 + agent.received
    if result is None or not result.is_failed():
        return 0
    # The agent ends the others with SIGTERM, and they may have met a broken collective before that.
    codes = {rank: failure.exitcode for rank, failure in result.failures.items()}
    rank = min(codes, key=lambda r: (codes[r] in (-signal.SIGTERM, 128 + signal.SIGTERM), codes[r] > 0, r))
    if codes[rank] - 128 in CAUGHT:
        return codes[rank]
    raise WorkerError(Failure.of_death(rank, codes[rank]).text)


@contextlib.contextmanager
def _reaper(folder: str) -> Iterator[IO[str] | None]:
    """A pipe to a small process that ends the workers if this one is killed."""
    if os.name != "posix":
        yield None
        return
    command, quiet = [sys.executable, "-IS", "-c", _REAPER, folder], subprocess.DEVNULL
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, text=True, start_new_session=True
    ) as process:
        try:
            yield process.stdin
        finally:
            process.kill()
