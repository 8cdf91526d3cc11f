"""Keeps freed tensors from piling up in the C heap: the gradients that DDP has copied, and what FSDP has gathered.

glibc often cannot reuse a freed tensor's memory for the next one of the same size, because a small allocation has
taken the slack that alignment needs. It then grows the heap by a gradient for each layer, and keeps the pages.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from abreast._torch import storage_users

MIN_TOTAL = 64 << 20
"""A model with fewer bytes of gradients is left alone."""
MIN_BYTES = 256 << 10
_MADV_HUGEPAGE = 14  # which a Python built on an old system does not name
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _LARGEST_THRESHOLD = -1, -3, 32 << 20


@contextmanager
def returning_freed_memory(model_bytes: int) -> Iterator[None]:
    """Inside, glibc maps each large block by itself, and so returns it when it is freed. A user's own setting stays."""
    libc = ctypes.CDLL(None) if sys.platform == "linux" and model_bytes >= MIN_TOTAL else None
    is_set = "MALLOC_MMAP_THRESHOLD_" in os.environ or "mmap_threshold" in os.environ.get("GLIBC_TUNABLES", "")
    if libc is None or is_set or not hasattr(libc, "mallopt"):
        yield
        return
    libc.mallopt(_MMAP_THRESHOLD, MIN_BYTES)
    try:
        yield
    finally:  # it no longer adapts them by itself, so they get the values at which that would have ended
        libc.mallopt(_MMAP_THRESHOLD, _LARGEST_THRESHOLD)
        libc.mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_THRESHOLD)


class HeapTrimmer:
    """Returns a gradient's pages to the system if it made the process grow.

    Memory that the allocator does reuse must stay, since faulting it in again costs more than computing a gradient.
    So a gradient keeps its pages if it lies where one of the last few was trimmed: a twelfth of `total` bytes.
    """

    @staticmethod
    def for_gradients(total: int) -> HeapTrimmer | None:
        wanted = total >= MIN_TOTAL and sys.platform == "linux" and os.path.exists("/proc/self/statm")
        return HeapTrimmer(total) if wanted else None

    def __init__(self, total: int) -> None:
        self._libc = ctypes.CDLL(None)
        self._recent: deque[range] = deque()
        self._recent_bytes, self._window = 0, total // 12
        self._kept: list[range] = []
        self._most_kept = total // 7
        self._resident = _private_bytes()

    def start_backward(self) -> None:
        self._resident = _private_bytes()

    def discard(self, storage: torch.UntypedStorage) -> None:
        """Call it with the last reference to a gradient's memory. If a tensor still uses that, nothing happens."""
        size = storage.nbytes()
        if size < MIN_BYTES:
            return
        before, self._resident = self._resident, _private_bytes()
        if self._resident - before < size // 2 or storage_users(storage) or not storage.resizable():
            return
        start = storage.data_ptr()
        if any(start + size // 2 in place for place in self._recent):
            self._keep(range(start, start + size))
            return
        skipped = -start % mmap.PAGESIZE
        length = (size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        # Huge pages make it several times cheaper to fault the memory in again.
        for advice in (mmap.MADV_DONTNEED, _MADV_HUGEPAGE):
            self._libc.madvise(ctypes.c_void_p(start + skipped), ctypes.c_size_t(length), advice)
        self._resident -= length
        self._recent.append(range(start, start + size))
        self._recent_bytes += size
        while self._recent_bytes > self._window:
            self._recent_bytes -= len(self._recent.popleft())

    def _keep(self, new: range) -> None:
        """The allocator abandons a place after a while. Only it knows which are free, so it is asked to trim them."""
        self._kept = [*(place for place in self._kept if new[len(new) // 2] not in place), new]
        if sum(map(len, self._kept)) > self._most_kept and hasattr(self._libc, "malloc_trim"):
            self._libc.malloc_trim(ctypes.c_size_t(0))
            self._kept, self._resident = [new], _private_bytes()


def _private_bytes() -> int:
    with open("/proc/self/statm", "rb", buffering=0) as file:
        _, resident, shared, *_ = file.read(256).split()
    return (int(resident) - int(shared)) * mmap.PAGESIZE
