"""The transport for CPU processes on one host: they write to shared memory, pass a barrier, and read."""

from __future__ import annotations

import mmap
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from abreast.comm.buffer_cache import BufferCache
from abreast.comm.ipc import CACHE_LINE, Barrier, Gather, map_shared
from abreast.comm.transport import Alone, Mismatch, Transport, as_bytes, fold

Fallback = Callable[[str, int, int], Transport]
"""Makes another transport, from a name for the group, a rank and a size."""

BLOCK = 1 << 19
"""Sums run in blocks of this many bytes, so that each is still in the CPU cache when it is copied to the others."""


_Plan = tuple[int, list[tuple[list[Tensor], list[np.ndarray]]]]


class _Summable(NamedTuple):
    """A buffer from `summable`: its serial number, this rank's address of it, and every rank's copy."""

    number: int
    start: int
    rows: Sequence[Tensor]


class SharedMemoryTransport(Transport):
    """Each rank has two staging slots, used alternately (double buffering).

    What is written before a barrier is read after it, and not written again until the next barrier has been passed
    as well. So one barrier per exchange is enough. Each barrier also compares the ranks' digests.
    """

    name = "shm"
    sums_in_order = True

    @staticmethod
    def open(rank: int, size: int, gather: Gather, fallback: Fallback) -> SharedMemoryTransport | None:
        """Returns None on all ranks if they cannot share memory."""
        memory = map_shared(_layout(size)[2], rank == 0, gather, lambda memory: Barrier.prepare(memory, size))
        return None if memory is None else SharedMemoryTransport(memory, rank, size, fallback)

    def __init__(self, memory: mmap.mmap, rank: int, size: int, fallback: Fallback) -> None:
        super().__init__(rank, size)
        self._memory, self._fallback, self._barrier = memory, fallback, Barrier(memory, rank, size)
        self._start, self._slot_bytes, _ = _layout(size)
        words = memoryview(memory)[Barrier.nbytes(size) :][: 32 * size].cast("q")
        self._digests = [words[:size], words[size : 2 * size]]
        self._numbers = [words[2 * size : 3 * size], words[3 * size :]]
        self._parity = self._digest = self._serial = 0
        self._buffers = BufferCache()
        self._views: dict[tuple[object, ...], list[Tensor]] = {}
        self._summables: dict[int, _Summable] = {}
        self._plans: dict[tuple[object, ...], _Plan] = {}

    def expect(self, digest: int) -> None:
        self._digest = digest

    def meet(self, digest: int, number: int = 0) -> list[int]:
        self._digest, numbers = digest, self._numbers[self._parity]
        numbers[self.rank] = number
        self._sync()
        return numbers.tolist()

    def all_gather(self, flat: Tensor) -> Tensor:
        if flat.nbytes <= self._slot_bytes:
            return torch.stack(self._publish(flat))
        result = self._buffers.empty(self.size * len(flat), flat.dtype).view(self.size, -1)
        for start, chunk in self._chunks(flat):
            self._copy(self._publish(chunk), result, start)
        return result

    def all_reduce(self, flat: Tensor, op: str) -> Tensor:
        if flat.nbytes <= self._slot_bytes // 16:
            return fold(self._publish(flat), op)
        return self._reduce(flat, op, self._buffers.empty(len(flat), flat.dtype))

    def _reduce(self, flat: Tensor, op: str, result: Tensor) -> Tensor:
        """`result` may be `flat` itself."""
        for start, chunk in self._chunks(flat):
            slots, out = self._publish(chunk), result[start : start + len(chunk)]
            if self.size == 2:
                fold(slots, op, out)
                continue
            # Each rank reduces only its shard, so that the work does not grow with the number of ranks.
            shards = self._slots(chunk.dtype, len(chunk))[0]
            mine = slice(len(chunk) * self.rank // self.size, len(chunk) * (self.rank + 1) // self.size)
            fold([slot[mine] for slot in slots], op, shards[mine])
            self._sync()
            out.copy_(shards)
        return result

    def broadcast(self, flat: Tensor, src: int) -> Tensor:
        result = self._buffers.empty(len(flat), flat.dtype)
        for start, chunk in self._chunks(flat):
            slot = self._slots(chunk.dtype, len(chunk))[src]
            if self.rank == src:
                slot.copy_(chunk)
            self._sync()
            result[start : start + len(chunk)].copy_(slot)
        return result

    def all_to_all(self, flat: Tensor) -> Tensor:
        rows = flat.view(self.size, -1)
        result = self._buffers.empty(len(flat), flat.dtype).view(rows.shape)
        step = self._slot_bytes // flat.element_size() // self.size
        for start in range(0, rows.shape[1], step):
            chunk = rows[:, start : start + step]
            slots = [slot.view(chunk.shape) for slot in self._slots(chunk.dtype, chunk.numel())]
            slots[self.rank].copy_(chunk)
            self._sync()
            self._copy([slot[self.rank] for slot in slots], result, start)
        return result

    def summable(self, numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        nbytes = numel * dtype.itemsize
        stride = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        memory = (
            map_shared(stride * self.size, self.rank == 0, self._gather) if numel and device.type == "cpu" else None
        )
        if memory is None:
            return super().summable(numel, dtype, device)
        self._serial += 1
        rows = [_tensor(memory, dtype, numel, stride * rank) for rank in range(self.size)]
        owner = np.frombuffer(memory, np.uint8, nbytes, stride * self.rank)  # lives as long as the result's storage
        mine = _tensor(owner, dtype, numel, 0)
        self._summables[mine.data_ptr()] = _Summable(self._serial, mine.data_ptr(), rows)
        weakref.finalize(owner, _forget, self._summables, self._plans, mine.data_ptr())
        return mine

    def sum_in_place(self, flats: Sequence[Tensor], digest: int) -> None:
        """Summables are reduced where they lie, small tensors share their barrier, and the rest is staged."""
        blocks, small, rest, used = [], [], [], 0
        for flat in flats:
            position, mine = self._plans.get((flat.data_ptr(), flat.nbytes, flat.dtype)) or self._plan(flat)
            if position:
                digest = hash((digest, position))
                blocks.append(mine)
            elif used + flat.nbytes <= self._slot_bytes // 16 and flat.is_cpu:
                slots = self._slots(flat.dtype, flat.numel(), used)
                slots[self.rank].copy_(flat)
                small.append((slots, flat))
                used += -(-flat.nbytes // CACHE_LINE) * CACHE_LINE
            else:
                rest.append(flat)
        self._digest = digest
        self._sync()
        for slots, flat in small:
            fold(slots, "sum", flat)
        home = min(self.rank, 1)  # where a block is summed: `fold` can overwrite only the first two
        for mine in blocks:
            for rows, arrays in mine:
                fold(rows, "sum", rows[home])
                for array in arrays[:home] + arrays[home + 1 :]:
                    np.copyto(array, arrays[home])  # memmove, which is faster than torch's loop
        if blocks:
            self._sync()
        for flat in rest:
            if flat.is_cpu:
                self._reduce(flat, "sum", flat)
                continue
            for _, chunk in self._chunks(flat):
                chunk.copy_(self.all_reduce(chunk, "sum"))

    def split(self, groups: list[list[int]]) -> Transport:
        self._serial += 1
        mine = next(group for group in groups if self.rank in group)
        name, rank, size, outer = f"{self._serial}.{mine[0]}", mine.index(self.rank), len(mine), self._fallback

        def gather(numbers: list[int]) -> list[list[int]]:
            rows = self._gather(numbers)
            return [rows[member] for member in mine]

        opened = SharedMemoryTransport.open(rank, size, gather, lambda inner, *rest: outer(f"{name}/{inner}", *rest))
        return Alone() if size == 1 else opened or outer(name, rank, size)

    def _sync(self) -> None:
        """Passes the barrier, switches slots, and compares the ranks' digests."""
        digests = self._digests[self._parity]
        digests[self.rank] = self._digest
        self._barrier.wait(self.tick)
        self._parity ^= 1
        if digests.tolist().count(self._digest) != self.size:
            raise Mismatch

    def _publish(self, chunk: Tensor) -> list[Tensor]:
        """Writes `chunk` to this rank's slot and returns all ranks' slots, which stay valid until the next barrier."""
        slots = self._slots(chunk.dtype, chunk.numel())
        slots[self.rank].copy_(chunk)
        self._sync()
        return slots

    def _slots(self, dtype: torch.dtype, numel: int, offset: int = 0) -> list[Tensor]:
        key = (self._parity, dtype, numel, offset)
        views = self._views.get(key)
        if views is None:
            if len(self._views) >= 256:
                self._views.clear()
            first = self._start + self._parity * self.size * self._slot_bytes + offset
            views = [_tensor(self._memory, dtype, numel, first + rank * self._slot_bytes) for rank in range(self.size)]
            self._views[key] = views
        return views

    def _chunks(self, flat: Tensor) -> list[tuple[int, Tensor]]:
        step = self._slot_bytes // flat.element_size()
        if len(flat) <= step:
            return [(0, flat)]
        return [(start, flat[start : start + step]) for start in range(0, len(flat), step)]

    def _copy(self, slots: Sequence[Tensor], result: Tensor, start: int) -> None:
        for slot, row in zip(slots, result[:, start : start + len(slots[0])], strict=True):
            row.copy_(slot)

    def _gather(self, numbers: list[int]) -> list[list[int]]:
        return self.all_gather(torch.tensor(numbers, dtype=torch.int64, device="cpu")).tolist()

    def _plan(self, flat: Tensor) -> _Plan:
        """For a slice of a summable: a hash of its position, and this rank's shard as blocks of all ranks' copies."""
        summable = self._summables.get(flat.untyped_storage().data_ptr()) if flat.is_cpu else None
        if summable is None or summable.rows[0].dtype != flat.dtype:
            return 0, []
        first, step = (flat.data_ptr() - summable.start) // flat.element_size(), BLOCK // flat.element_size()
        start, stop = (first + len(flat) * rank // self.size for rank in (self.rank, self.rank + 1))
        parts = [[row[at : min(at + step, stop)] for row in summable.rows] for at in range(start, stop, step)]
        blocks = [(rows, [as_bytes(row).numpy() for row in rows]) for rows in parts]
        if len(self._plans) >= 4096:
            self._plans.clear()
        plan = self._plans[flat.data_ptr(), flat.nbytes, flat.dtype] = hash((summable.number, first)) | 1, blocks
        return plan


def _layout(size: int) -> tuple[int, int, int]:
    """The offset of the first slot, the size of a slot, and the total size, in bytes."""
    start = -(-(Barrier.nbytes(size) + 32 * size) // mmap.PAGESIZE) * mmap.PAGESIZE
    slot = CACHE_LINE * 16 if size == 1 else 1 << 20 if size <= 4 else 1 << 18
    return start, slot, start + 2 * size * slot


def _tensor(buffer: object, dtype: torch.dtype, numel: int, offset: int) -> Tensor:
    with torch.inference_mode(False):  # it is written to later, in any mode
        return torch.frombuffer(buffer, dtype=dtype, count=numel, offset=offset)


def _forget(summables: dict[int, _Summable], plans: dict[tuple[object, ...], _Plan], address: int) -> None:
    del summables[address]
    plans.clear()
