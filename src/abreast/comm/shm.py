"""The transport for CPU processes on one host: they write to shared memory, pass a barrier, and read."""

from __future__ import annotations

import mmap
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from abreast.comm.shared import LINE, Barrier, Gather, share
from abreast.comm.spare import Spare
from abreast.comm.transport import Alone, Mismatch, Transport, fold

Fallback = Callable[[str, int, int], Transport]
"""Makes another transport, from a name for the group, a rank and a size."""

BLOCK = 1 << 19
"""Summed in pieces of this many bytes, a sum is still in the cache when it is copied to the other ranks."""


class _Summable(NamedTuple):
    number: int
    start: int
    rows: Sequence[Tensor]


class SharedMemory(Transport):
    """Each rank has two slots, used in turn.

    What is written before a barrier is read after it, and not written again until the next barrier has been passed
    as well. So one barrier per exchange is enough. Each barrier also compares the ranks' digests.
    """

    name = "shm"

    @staticmethod
    def open(rank: int, size: int, gather: Gather, fallback: Fallback) -> SharedMemory | None:
        """None on all ranks if they cannot share memory."""
        memory = share(_layout(size)[2], rank == 0, gather, lambda memory: Barrier.prepare(memory, size))
        return None if memory is None else SharedMemory(memory, rank, size, fallback)

    def __init__(self, memory: mmap.mmap, rank: int, size: int, fallback: Fallback) -> None:
        super().__init__(rank, size)
        self._memory, self._fallback, self._barrier = memory, fallback, Barrier(memory, rank, size)
        self._start, self._slot, _ = _layout(size)
        words = memoryview(memory)[Barrier.nbytes(size) :][: 32 * size].cast("q")
        self._digests = [words[:size], words[size : 2 * size]]
        self._numbers = [words[2 * size : 3 * size], words[3 * size :]]
        self._turn = self._digest = self._made = 0
        self._spare = Spare()
        self._views: dict[tuple[object, ...], list[Tensor]] = {}
        self._summables: dict[int, _Summable] = {}
        self._plans: dict[tuple[object, ...], tuple[int, list[list[Tensor]]]] = {}

    def expect(self, digest: int) -> None:
        self._digest = digest

    def meet(self, digest: int, number: int = 0) -> list[int]:
        self._digest, numbers = digest, self._numbers[self._turn]
        numbers[self.rank] = number
        self._pass()
        return numbers.tolist()

    def all_gather(self, flat: Tensor) -> Tensor:
        if flat.nbytes <= self._slot:
            return torch.stack(self._show(flat))
        result = self._spare.empty(self.size * len(flat), flat.dtype).view(self.size, -1)
        for start, part in self._parts(flat):
            self._copy(self._show(part), result, start)
        return result

    def all_reduce(self, flat: Tensor, op: str) -> Tensor:
        if flat.nbytes <= self._slot // 16:
            return fold(self._show(flat), op)
        result = self._spare.empty(len(flat), flat.dtype)
        for start, part in self._parts(flat):
            slots, out = self._show(part), result[start : start + len(part)]
            if self.size == 2:
                fold(slots, op, out)
                continue
            # Each rank combines its share only, so that the work does not grow with the number of ranks.
            shares = self._slots(part.dtype, len(part))[0]
            mine = slice(len(part) * self.rank // self.size, len(part) * (self.rank + 1) // self.size)
            fold([slot[mine] for slot in slots], op, shares[mine])
            self._pass()
            out.copy_(shares)
        return result

    def broadcast(self, flat: Tensor, src: int) -> Tensor:
        result = self._spare.empty(len(flat), flat.dtype)
        for start, part in self._parts(flat):
            slot = self._slots(part.dtype, len(part))[src]
            if self.rank == src:
                slot.copy_(part)
            self._pass()
            result[start : start + len(part)].copy_(slot)
        return result

    def all_to_all(self, flat: Tensor) -> Tensor:
        rows = flat.view(self.size, -1)
        result = self._spare.empty(len(flat), flat.dtype).view(rows.shape)
        step = self._slot // flat.element_size() // self.size
        for start in range(0, rows.shape[1], step):
            part = rows[:, start : start + step]
            slots = [slot.view(part.shape) for slot in self._slots(part.dtype, part.numel())]
            slots[self.rank].copy_(part)
            self._pass()
            self._copy([slot[self.rank] for slot in slots], result, start)
        return result

    def summable(self, numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        nbytes = numel * dtype.itemsize
        stride = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        memory = share(stride * self.size, self.rank == 0, self._gather) if numel and device.type == "cpu" else None
        if memory is None:
            return super().summable(numel, dtype, device)
        self._made += 1
        rows = [_tensor(memory, dtype, numel, stride * rank) for rank in range(self.size)]
        owner = np.frombuffer(memory, np.uint8, nbytes, stride * self.rank)  # lives as long as the result's storage
        mine = _tensor(owner, dtype, numel, 0)
        self._summables[mine.data_ptr()] = _Summable(self._made, mine.data_ptr(), rows)
        weakref.finalize(owner, _forget, self._summables, self._plans, mine.data_ptr())
        return mine

    def sum_in_place(self, flats: Sequence[Tensor], digest: int) -> None:
        blocks, riding, rest, used = [], [], [], 0
        for flat in flats:
            place, mine = self._plans.get((flat.data_ptr(), flat.nbytes, flat.dtype)) or self._plan(flat)
            if place:
                digest = hash((digest, place))
                blocks.append(mine)
            elif used + flat.nbytes <= self._slot // 16 and flat.is_cpu:
                slots = self._slots(flat.dtype, flat.numel(), used)
                slots[self.rank].copy_(flat)
                riding.append((slots, flat))
                used += -(-flat.nbytes // LINE) * LINE
            else:
                rest.append(flat)
        self._digest = digest
        self._pass()
        for slots, flat in riding:
            fold(slots, "sum", flat)
        for mine in blocks:
            for rows in mine:
                total = fold(rows, "sum", rows[0])
                for row in rows[1:]:
                    row.copy_(total)
        if blocks:
            self._pass()
        for flat in rest:
            for _, part in self._parts(flat):
                part.copy_(self.all_reduce(part, "sum"))

    def split(self, groups: list[list[int]]) -> Transport:
        self._made += 1
        mine = next(group for group in groups if self.rank in group)
        name, rank, size, outer = f"{self._made}.{mine[0]}", mine.index(self.rank), len(mine), self._fallback

        def gather(numbers: list[int]) -> list[list[int]]:
            rows = self._gather(numbers)
            return [rows[member] for member in mine]

        opened = SharedMemory.open(rank, size, gather, lambda inner, *place: outer(f"{name}/{inner}", *place))
        return Alone() if size == 1 else opened or outer(name, rank, size)

    def _pass(self) -> None:
        digests = self._digests[self._turn]
        digests[self.rank] = self._digest
        self._barrier.wait(self.tick)
        self._turn ^= 1
        if digests.tolist().count(self._digest) != self.size:
            raise Mismatch

    def _show(self, part: Tensor) -> list[Tensor]:
        """Every rank's `part`, good until the barrier after next."""
        slots = self._slots(part.dtype, part.numel())
        slots[self.rank].copy_(part)
        self._pass()
        return slots

    def _slots(self, dtype: torch.dtype, numel: int, offset: int = 0) -> list[Tensor]:
        key = (self._turn, dtype, numel, offset)
        views = self._views.get(key)
        if views is None:
            if len(self._views) >= 256:
                self._views.clear()
            first = self._start + self._turn * self.size * self._slot + offset
            views = [_tensor(self._memory, dtype, numel, first + rank * self._slot) for rank in range(self.size)]
            self._views[key] = views
        return views

    def _parts(self, flat: Tensor) -> list[tuple[int, Tensor]]:
        step = self._slot // flat.element_size()
        if len(flat) <= step:
            return [(0, flat)]
        return [(start, flat[start : start + step]) for start in range(0, len(flat), step)]

    def _copy(self, slots: Sequence[Tensor], result: Tensor, start: int) -> None:
        for slot, row in zip(slots, result[:, start : start + len(slots[0])], strict=True):
            row.copy_(slot)

    def _gather(self, numbers: list[int]) -> list[list[int]]:
        return self.all_gather(torch.tensor(numbers, dtype=torch.int64, device="cpu")).tolist()

    def _plan(self, flat: Tensor) -> tuple[int, list[list[Tensor]]]:
        """For a slice of a summable: a number for where it lies, and this rank's share of it as blocks of all rows."""
        summable = self._summables.get(flat.untyped_storage().data_ptr()) if flat.is_cpu else None
        if summable is None or summable.rows[0].dtype != flat.dtype:
            return 0, []
        first, step = (flat.data_ptr() - summable.start) // flat.element_size(), BLOCK // flat.element_size()
        start, stop = (first + len(flat) * rank // self.size for rank in (self.rank, self.rank + 1))
        blocks = [[row[at : min(at + step, stop)] for row in summable.rows] for at in range(start, stop, step)]
        if len(self._plans) >= 4096:
            self._plans.clear()
        plan = self._plans[flat.data_ptr(), flat.nbytes, flat.dtype] = hash((summable.number, first)) | 1, blocks
        return plan


def _layout(size: int) -> tuple[int, int, int]:
    """Where the slots start, the bytes in one, and the bytes in all."""
    start = -(-(Barrier.nbytes(size) + 32 * size) // mmap.PAGESIZE) * mmap.PAGESIZE
    slot = LINE * 16 if size == 1 else 1 << 20 if size <= 4 else 1 << 18
    return start, slot, start + 2 * size * slot


def _tensor(buffer: object, dtype: torch.dtype, numel: int, offset: int) -> Tensor:
    with torch.inference_mode(False):  # it is written to later, in any mode
        return torch.frombuffer(buffer, dtype=dtype, count=numel, offset=offset)


def _forget(summables: dict[int, _Summable], plans: dict[Any, Any], address: int) -> None:
    del summables[address]
    plans.clear()
