"""Telling whether a value without Python attributes has changed: a tensor, an array, a generator, a native object."""

from __future__ import annotations

import ctypes
import io
import mmap
import pickle
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from abreast import _torch
from abreast.launcher.serialization.mapped import has_private_pages, memory_span
from abreast.launcher.serialization.payload import own_shared_memory

LARGE = 1 << 18
"""From this many bytes on, the kernel is asked which pages were written."""
BLOCK, SAMPLED_BLOCKS = 4096, 1024
LONGEST_PICKLE = 1 << 26
_WEIGHTS = np.arange(1, 2 * BLOCK // 8, 2, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)


def of_array(value: Any, is_data: bool) -> object:
    """A write through `.data` or NumPy leaves no trace but the bytes, so those are hashed."""
    if isinstance(value, np.ndarray):
        is_file = isinstance(value, np.memmap) and value.mode != "c"  # the caller has the same one open
        if is_file or not (value.flags.writeable and value.size):
            return None
        if value.dtype.hasobject:
            return of_pickle(value)
        start, size = memory_span(value)
        digest = zlib.crc32(value.tobytes()) if size < LARGE else _of_memory(start, size, is_data)
        return value.shape, value.dtype, digest
    if is_lazy(value):
        return "lazy"
    form = value.shape, value.dtype, value.device, value.requires_grad
    special = value.is_meta or value.is_quantized or value.layout != torch.strided
    if special or type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return form, version_of(value)
    host = value if value.is_cpu else value.detach().cpu()
    extent = host.numel() and 1 + sum((size - 1) * step for size, step in zip(host.shape, host.stride(), strict=True))
    if extent > host.numel() and extent * host.element_size() < LARGE:  # the gaps hold other tensors' values
        host, extent = host.detach().contiguous(), host.numel()
    size = extent * host.element_size()
    return form, size >= LARGE and version_of(value), _of_memory(host.data_ptr(), size, is_data)


def version_of(tensor: Tensor) -> int:
    return 0 if is_lazy(tensor) or tensor.is_inference() else _torch.version(tensor)


def _of_memory(address: int, size: int, is_data: bool) -> int:
    if not size:
        return 0
    memory: Any = (ctypes.c_char * size).from_address(address)
    if size < LARGE:
        return zlib.crc32(memory)
    data = np.frombuffer(memory, np.uint8)
    edges = zlib.crc32(data[-max(mmap.PAGESIZE, BLOCK) :].data, zlib.crc32(data[: mmap.PAGESIZE].data))
    # Workers map the data copy-on-write, so a page is their own only once it is written.
    is_own = any(address in place for place in own_shared_memory)
    written = is_own or has_private_pages(address + mmap.PAGESIZE, size - 2 * mmap.PAGESIZE)
    if written is False:
        return edges
    blocks = data[: size - size % BLOCK].view(np.uint64).reshape(-1, BLOCK // 8)
    if written is None and is_data:
        blocks = blocks[:: max(len(blocks) // SAMPLED_BLOCKS, 1)]
    # Each word counts as two overlapping ones, since a product loses changes of the highest bits, such as signs.
    shifted = data[4 : 4 + size - BLOCK - size % BLOCK].view(np.uint64).reshape(-1, BLOCK // 8) if written else blocks
    last = zlib.crc32(data[-2 * BLOCK :].data, edges)
    return zlib.crc32((blocks @ _WEIGHTS).data, zlib.crc32((shifted @ _WEIGHTS).data, last))


class _Digest(io.RawIOBase):
    value = size = 0

    def write(self, data: Any) -> int:
        self.value, self.size = zlib.crc32(data, self.value), self.size + len(data)
        if self.size > LONGEST_PICKLE:
            raise OverflowError
        return len(data)

    def take(self, buffer: pickle.PickleBuffer) -> None:
        data = np.frombuffer(buffer.raw(), np.uint8)
        self.value = hash((self.value, _of_memory(data.ctypes.data, data.nbytes, False))) & 0xFFFFFFFF


def of_pickle(value: Any) -> int | None:
    """None for an object that cannot be pickled, or only at length."""
    digest = _Digest()
    pickler = pickle.Pickler(digest, 5, buffer_callback=digest.take)
    pickler.fast = True  # without a memo, equal values give equal bytes
    try:
        pickler.dump(value)
    except Exception:
        return None
    return digest.value
