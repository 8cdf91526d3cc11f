"""Unnamed shared memory, and a barrier in it. Linux only: elsewhere `map_shared` returns None."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import sys
import tempfile
import time
from collections.abc import Callable
from typing import IO

from abreast.comm.cores import cpu_quota
from abreast.comm.transport import TICK, Lost

FOLDER = "/dev/shm"
CACHE_LINE = 64
"""In bytes. It also holds any `sem_t`."""
SPIN_SECONDS = 0.002
_CLOSE_ON_EXEC = 1

Gather = Callable[[list[int]], list[list[int]]]
"""An all-gather of a few integers."""


def map_shared(
    nbytes: int, first: bool, gather: Gather, prepare: Callable[[mmap.mmap], None] | None = None
) -> mmap.mmap | None:
    """Zeroed memory that all ranks map, or None on all of them.

    The file never has a name, so nothing is left however the job ends: the others open it through the first rank's
    descriptor. Its space is reserved, because touching a page that cannot be had is a SIGBUS.
    """
    memory, address = None, [0] * 4
    with contextlib.ExitStack() as stack:
        if first and sys.platform == "linux":
            with contextlib.suppress(OSError):
                descriptor = stack.enter_context(_file_in_memory()).fileno()
                os.posix_fallocate(descriptor, 0, nbytes)
                memory = mmap.mmap(descriptor, nbytes)
                if prepare:
                    prepare(memory)
                address = [os.getpid(), descriptor, *_identity(os.fstat(descriptor))]
        pid, descriptor, *identity = gather(address)[0]
        if pid and not first:
            path = f"/proc/{pid}/fd/{descriptor}"
            with contextlib.suppress(OSError):
                if _identity(os.stat(path)) == identity:  # on another host or in another container it is not ours
                    memory = mmap.mmap(stack.enter_context(open(path, "r+b")).fileno(), nbytes)
        mapped = gather([bool(pid) and memory is not None])
    return memory if all(ok for (ok,) in mapped) else None


def _file_in_memory() -> IO[bytes]:
    """Outside /dev/shm if possible: a container has 64 MB there, which DataLoader workers need for their batches."""
    create = getattr(_libc(), "memfd_create", None)  # conda's Python has no os.memfd_create
    if create is not None and (descriptor := create(b"abreast-shared", _CLOSE_ON_EXEC)) >= 0:
        return open(descriptor, "r+b")
    return tempfile.TemporaryFile(dir=FOLDER, prefix="abreast-")


def _identity(status: os.stat_result) -> list[int]:
    return [status.st_ino % 2**63, status.st_mtime_ns]


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


class Barrier:
    """A dissemination barrier on POSIX semaphores, which order memory on every processor, Arm included."""

    def __init__(self, memory: mmap.mmap, rank: int, size: int) -> None:
        rounds = _rounds(size)
        self._memory, self._rank = memory, rank
        self._steps = [
            (_semaphore(memory, (rank + 2**k) % size * rounds + k), _semaphore(memory, rank * rounds + k))
            for k in range(rounds)
        ]
        words = memoryview(memory)[size * rounds * CACHE_LINE : self.nbytes(size)].cast("q")
        self._pids, self._passed = words[:: CACHE_LINE // 8], words[1 :: CACHE_LINE // 8]
        self._pids[rank], self._count = os.getpid(), 0
        self._post, self._try_wait = _libc().sem_post, _libc().sem_trywait
        # Spinning is faster while each rank has a core, and otherwise only delays the peer.
        self._spin = SPIN_SECONDS if size <= (cpu_quota() or os.cpu_count() or 1) else 0.0

    @staticmethod
    def nbytes(size: int) -> int:
        return size * (_rounds(size) + 1) * CACHE_LINE

    @staticmethod
    def prepare(memory: mmap.mmap, size: int) -> None:
        for index in range(size * _rounds(size)):
            if _libc().sem_init(_semaphore(memory, index), 1, 0):
                raise OSError(ctypes.get_errno(), "sem_init")

    def wait(self, tick: Callable[[], None]) -> None:
        for theirs, mine in self._steps:
            self._post(theirs)
            if self._try_wait(mine):
                self._block(mine, tick)
        self._passed[self._rank] = self._count = self._count + 1

    def _block(self, semaphore: ctypes.c_void_p, tick: Callable[[], None]) -> None:
        until = time.perf_counter() + self._spin
        while self._try_wait(semaphore):
            os.sched_yield()
            if time.perf_counter() > until:
                break
        else:
            return
        while _libc().sem_timedwait(semaphore, (ctypes.c_long * 2)(*divmod(time.time_ns() + int(TICK * 1e9), 10**9))):
            if ctypes.get_errno() == errno.EINTR:
                continue
            # Checked in this order, since a rank may pass the barrier and then exit.
            for rank, pid in enumerate(self._pids):
                if pid and _has_ended(pid) and self._passed[rank] <= self._count:
                    raise Lost(f"process {pid} has ended")
            tick()


def _rounds(size: int) -> int:
    return (size - 1).bit_length()


def _semaphore(memory: mmap.mmap, index: int) -> ctypes.c_void_p:
    return ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory, index * CACHE_LINE)))


def _has_ended(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b") ")[2][:1] in (b"Z", b"X")
    except (FileNotFoundError, ProcessLookupError):
        return True
