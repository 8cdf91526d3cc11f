"""The fork server: a process that has imported torch but run nothing, and forks each call's workers.

    caller --- server --- supervisor (one per call) --- workers, each leading a process group of its own

The supervisor reports how workers end, and kills them and their children when the caller disconnects or dies. This
file is run by path and imports only the standard library, so that a server can be free of what is unsafe to fork.
"""

from __future__ import annotations

import contextlib
import errno
import gc
import importlib
import os
import pickle
import select
import shutil
import signal
import socket
import struct
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

_HEADER = struct.Struct("!Q")
MAX_FDS = 8
BLOCK = 8 << 20
"""The most bytes for one system call. macOS refuses 2 GiB or more, and Python caps only plain reads and writes."""


class Channel:
    """Pickled messages, with file descriptors, between two of our own processes.

    multiprocessing's way to send descriptors does not serve: on macOS it reads an acknowledgement from the same socket,
    where the other direction's messages also arrive.
    """

    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self.socket = socket.socket(fileno=fd)
        self.socket.setblocking(True)
        self._sending = threading.RLock()

    def fileno(self) -> int:
        return self.socket.fileno()

    def close(self) -> None:
        self.socket.close()

    def poll(self, seconds: float) -> bool:
        poll = select.poll()  # select() fails for descriptors above 1023
        poll.register(self.socket, select.POLLIN)
        return bool(poll.poll(seconds * 1000))

    def send(self, message: object, fds: Sequence[int] = ()) -> None:
        """Keep `fds` open until the other end has answered: macOS may lose one that is closed on its way."""
        body = pickle.dumps(message)
        data = memoryview(_HEADER.pack(len(body)) + body)
        with self._sending:
            sent = self._send_fds(data[: _HEADER.size], fds) if fds else 0
            for start in range(sent, len(data), BLOCK):
                self.socket.sendall(data[start : start + BLOCK])

    def _send_fds(self, data: memoryview, fds: Sequence[int]) -> int:
        while True:
            try:
                return socket.send_fds(self.socket, [data], fds)
            except OSError as error:
                if error.errno != errno.EMSGSIZE:  # macOS does not wait for a full buffer to have room for them
                    raise
                time.sleep(0.01)

    def receive(self) -> tuple[Any, list[int]]:
        """Raises EOFError once the other end is closed."""
        try:
            header, fds, _, _ = socket.recv_fds(self.socket, _HEADER.size, MAX_FDS)
            (size,) = _HEADER.unpack(header + self._read(_HEADER.size - len(header)))
            return pickle.loads(self._read(size)), fds
        except ConnectionError:
            raise EOFError from None

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (more := self.socket.recv(min(size - len(data), 1 << 20))):
                raise EOFError
            data += more
        return data


def serve(caller: Channel) -> None:
    """Answers ("import", names) and ("supervise", folder) until the caller is gone."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # supervisors need no reaping
    parent = os.getppid()
    while os.getppid() == parent:
        if not caller.poll(1.0):
            continue
        (kind, detail), fds = caller.receive()
        if kind == "supervise":
            supervisor = Channel(fds[0])
            with contextlib.suppress(ConnectionError):  # an interrupted call has not waited
                supervisor.send("received")
            _fork(supervise, supervisor, detail, closing=[caller])
        elif (unsafe := _preload(detail)) is not None:
            caller.send(unsafe)
            return


def _preload(names: list[str]) -> str | None:
    """Returns the module whose import made forking unsafe, if one did."""
    gc.disable()  # collections take a fifth of torch's import, and afterwards would touch every shared page
    for name in names:
        if name not in sys.modules:
            with contextlib.suppress(Exception, SystemExit):  # the worker that needs it will report the error
                importlib.import_module(name)
            if _has_threads():
                if os.fork() == 0:  # a pool that knows about fork, as OpenBLAS's does, ends its threads now
                    os._exit(0)
                time.sleep(0.01)
                if _has_threads():
                    return name
    # What these imports made is not for each worker to undo on exit. torch's operator libraries would take 70 ms.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]  # noqa: SLF001
        finalizer.atexit = False
    gc.freeze()
    return None


def _has_threads() -> bool:
    """A thread pool or a CUDA context, say. jemalloc's thread knows about fork."""
    with contextlib.suppress(OSError):
        for task in os.listdir("/proc/self/task"):
            with open(f"/proc/self/task/{task}/comm") as name:
                if int(task) != os.getpid() and not name.read().startswith("jemalloc"):
                    return True
    return False


def _fork(function: Callable[..., None], channel: Channel, *arguments: Any, closing: Sequence[Channel]) -> int:
    if pid := os.fork():
        channel.close()
        return pid
    status = 1
    try:
        for other in closing:
            other.close()
        function(channel, *arguments)
        status = 0
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def supervise(caller: Channel, folder: str) -> None:
    """Forks a worker for each channel that the caller sends, and reports (index, pid) and later (index, status)."""
    wake, alarm = os.pipe()
    os.set_blocking(alarm, False)
    signal.set_wakeup_fd(alarm)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    workers: dict[int, int] = {}
    try:
        while True:
            ready = select.select([caller.fileno(), wake], [], [])[0]
            if wake in ready:
                os.read(wake, 4096)
            while workers and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                _kill_group(ended[0])
                caller.send(("ended", workers.pop(ended[0]), os.waitstatus_to_exitcode(ended[1])))
            if caller.fileno() in ready:
                index, fds = caller.receive()
                pid = _fork(_work, Channel(fds[0]), folder, closing=[caller])
                with contextlib.suppress(OSError):
                    os.setpgid(pid, pid)
                workers[pid] = index
                caller.send(("started", index, pid))
    except ConnectionError:
        pass
    finally:
        for pid in workers:
            _kill_group(pid)
        for pid in workers:
            os.waitpid(pid, 0)
        shutil.rmtree(folder, ignore_errors=True)


def _kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _work(caller: Channel, folder: str) -> None:
    os.setpgid(0, 0)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    (environ, directory, path), streams = caller.receive()
    for number, fd in enumerate(streams):
        os.dup2(fd, number)
        os.close(fd)
    # These three come before any import, since they steer imports.
    os.environ.clear()
    os.environ.update(environ)
    if directory:
        os.chdir(directory)
    sys.path[:] = path
    importlib.invalidate_caches()
    importlib.import_module("abreast.launcher.worker").work(caller, folder)


def main() -> NoReturn:
    # Slurm signals every process of a job. Only workers may act on that, and they unblock these once they can.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
    caller = Channel(int(sys.argv[1]))
    with contextlib.suppress(EOFError, ConnectionError):
        sys.path[:] = caller.receive()[0]
        serve(caller)
    os._exit(0)
