"""Reuses the memory of large CPU results, since page faults on fresh memory can cost more than the collective."""

from __future__ import annotations

import weakref

import numpy as np
import torch
from torch import Tensor

MIN_BYTES, MAX_BYTES = 1 << 20, 1 << 28


class BufferCache:
    """Caches at most one freed buffer, and only while consecutive calls ask for the same size."""

    def __init__(self) -> None:
        self._nbytes = 0
        self._free: list[np.ndarray] = []

    def empty(self, numel: int, dtype: torch.dtype) -> Tensor:
        nbytes = numel * dtype.itemsize
        if not MIN_BYTES <= nbytes <= MAX_BYTES:
            return torch.empty(numel, dtype=dtype, device="cpu")
        if nbytes != self._nbytes:
            self._nbytes, self._free = nbytes, []
            return torch.empty(numel, dtype=dtype, device="cpu")
        memory = self._free.pop() if self._free else torch.empty(nbytes, dtype=torch.uint8, device="cpu").numpy()
        owner = memory[:]  # lives as long as the result's storage
        weakref.finalize(owner, self._free.__setitem__, slice(None), [memory])
        return torch.frombuffer(owner, dtype=dtype)
