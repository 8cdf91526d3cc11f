"""The rules by which the values that the pieces leave in a buffer become one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from abreast import comm
from abreast._torch import BatchNorm
from abreast.buffers.slots import Slot, differing
from abreast.comm import World
from abreast.runtime import Number

LABEL = "buffer exchange"
NORMALISATIONS = (BatchNorm, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
NOBODY = 2**31 - 1
SHARED, CLASH = 1, 2
"""Several pieces wrote the same value to an element; they wrote different ones."""


class Counted(NamedTuple):
    """The pieces of a batch that count."""

    samples: Number
    pieces: int
    first: int
    """The number of the first."""
    leads: bool
    """Whether this rank ran the first."""


class Merge:
    """Takes this rank's pieces in their order, then the other ranks', and gives the result. It makes no host sync.

    `start` holds buffers of these `sizes`, flat, as every piece found them.
    """

    def __init__(self, start: Tensor, sizes: Sequence[int], sum_dtype: torch.dtype) -> None:
        self.start, self.sizes, self.sum_dtype = start, list(sizes), sum_dtype
        self.doubts: Tensor | None = None
        """After `result`: for each buffer, whether a plain loop may have left another value."""

    def add(self, piece: int, samples: int, values: Tensor) -> None:
        raise NotImplementedError

    def exchange(self, world: World, counted: Counted) -> list[Tensor]:
        """Collective. Returns the tensors that are still to be summed in place, together with other buffers'."""
        raise NotImplementedError

    def result(self, counted: Counted) -> Tensor:
        raise NotImplementedError


def rule_for(slot: Slot) -> type[Merge]:
    if isinstance(slot.owner, NORMALISATIONS) and not slot.is_parameter:
        return Mean
    if hasattr(type(slot.owner), "calculate_qparams"):  # torch's and torchao's observers and fake quantisers
        return {"min_val": Least, "max_val": Greatest, "scale": Mean, "zero_point": Mean}.get(slot.name, Writes)
    return Renormalised if slot.is_parameter and getattr(slot.owner, "max_norm", None) else Writes


class Mean(Merge):
    """Running statistics: the mean by samples. What is not floating takes the first piece's value."""

    first: Tensor | None = None
    weighted: Tensor | None = None

    def add(self, piece: int, samples: int, values: Tensor) -> None:
        if self.first is None:
            self.first = values
        if values.is_floating_point():
            share = values.to(self.sum_dtype) * samples
            self.weighted = share if self.weighted is None else self.weighted + share

    def exchange(self, world: World, counted: Counted) -> list[Tensor]:
        self.first = _summable(self.first if counted.leads and self.first is not None else torch.zeros_like(self.start))
        if self.weighted is None and self.start.is_floating_point():
            self.weighted = torch.zeros_like(self.start, dtype=self.sum_dtype)
        return [_real(self.first)] if self.weighted is None else [self.first, self.weighted]

    def result(self, counted: Counted) -> Tensor:
        if self.first is None:
            return self.start
        if self.weighted is None:
            return self.first.to(self.start.dtype)
        mean, first = self.weighted / counted.samples, self.first.to(self.sum_dtype)
        # A mean of equal values can be off by rounding, and a value that all pieces agree on must stay exact.
        close = (mean - first).abs() <= first.abs() * (torch.finfo(mean.dtype).eps * (counted.pieces + 2))
        return torch.where(close & first.isfinite(), first, mean).to(self.start.dtype)


class Least(Merge):
    """An observer's minimum. A moving average of it grows with the piece's own, so the least is the whole batch's."""

    least: Tensor | None = None
    sign = 1

    def add(self, piece: int, samples: int, values: Tensor) -> None:
        self.least = values * self.sign if self.least is None else torch.minimum(self.least, values * self.sign)

    def exchange(self, world: World, counted: Counted) -> list[Tensor]:
        self.least = world.all_reduce(
            torch.full_like(self.start, math.inf) if self.least is None else self.least, "min"
        )
        return []

    def result(self, counted: Counted) -> Tensor:
        return self.start if self.least is None else self.least * self.sign


class Greatest(Least):
    sign = -1


class Writes(Merge):
    """Any other buffer, element by element: what one piece wrote, or what several agree on, is kept exactly."""

    idempotent = False
    """Whether a write that is made twice is known to be as good as one."""

    def __init__(self, start: Tensor, sizes: Sequence[int], sum_dtype: torch.dtype) -> None:
        super().__init__(start, sizes, sum_dtype)
        self.value = start
        """What the first piece that changed the element left there."""
        self.writer = torch.full_like(start, NOBODY, dtype=torch.int32)
        """That piece's number."""
        self.overlap = torch.zeros_like(start, dtype=torch.uint8)
        self.samples = torch.zeros_like(self.writer)
        """The samples of all pieces that changed it."""
        self.weighted = torch.zeros_like(start, dtype=sum_dtype) if start.is_floating_point() else None

    def add(self, piece: int, samples: int, values: Tensor) -> None:
        wrote, taken = differing(values, self.start), self.writer != NOBODY
        self._note_overlap(wrote & taken, values)
        new = wrote & ~taken
        self.value = torch.where(new, values, self.value)
        self.writer.masked_fill_(new, piece)
        self.samples.add_(wrote, alpha=samples)
        if self.weighted is not None:
            self.weighted.add_(values.masked_fill(~wrote, 0), alpha=samples)

    def _note_overlap(self, again: Tensor, values: Tensor) -> None:
        level = again.to(torch.uint8) + (again & differing(values, self.value))  # SHARED or CLASH
        self.overlap = torch.maximum(self.overlap, level)

    def exchange(self, world: World, counted: Counted) -> list[Tensor]:
        own_writer, own_value = self.writer, self.value
        self.writer = world.all_reduce(own_writer, "min")
        wrote, earliest = own_writer != NOBODY, own_writer == self.writer
        value = _summable(torch.where(wrote & earliest, own_value, torch.zeros_like(own_value)))
        weighted = [] if self.weighted is None else [self.weighted]
        comm.sum_in_place(world, [_real(value), self.samples, *weighted], LABEL)
        self.value = torch.where(self.writer != NOBODY, value.to(self.start.dtype), self.start)
        self._note_overlap(wrote & ~earliest, own_value)
        self.overlap = world.all_reduce(self.overlap, "max")
        return []

    def result(self, counted: Counted) -> Tensor:
        if self.start.dtype == torch.bool:  # pieces that change a flag cannot disagree
            return self.value
        clash, by_all = self.overlap == CLASH, self.samples == counted.samples
        # Equal values from only some pieces may be equal increments. From all, they do not depend on the data.
        doubtful = clash if self.idempotent else clash | ((self.overlap == SHARED) & ~by_all & (self.start != 0))
        self.doubts = (self._sums(doubtful) > 0) | self._counts_samples(by_all, counted)
        if self.weighted is None:
            # A lone number has no rows, so it takes the first piece's value even if that piece left it alone.
            lone = self._spread([torch.full((), size == 1, device=clash.device) for size in self.sizes])
            return torch.where(lone & doubtful & (self.writer != counted.first), self.start, self.value)
        # Where clashes prevail, the buffer is a statistic, and a piece that left an element alone still counts in it.
        clashes, rows = self._sums(clash), self._sums((self.writer != NOBODY) & (self.overlap == 0))
        statistic = self._spread(((clashes > 0) & (clashes >= rows)).unbind()) & (self.writer != NOBODY) & ~by_all
        rest = self.start.to(self.sum_dtype) * (counted.samples - self.samples)
        mean = torch.where(statistic, (self.weighted + rest) / counted.samples, self.weighted / self.samples)
        return torch.where(clash | statistic, mean.to(self.start.dtype), self.value)

    def _counts_samples(self, by_all: Tensor, counted: Counted) -> Tensor:
        """Equal pieces that each add their number of samples agree, but a plain loop would add the batch's."""
        if counted.pieces == 1 or self.start.is_complex():
            return by_all.new_zeros(len(self.sizes))
        added = self._sums((self.value.to(self.sum_dtype) - self.start.to(self.sum_dtype)).masked_fill(~by_all, 0))
        return (added > 1) & (added * counted.pieces == counted.samples)

    def _sums(self, values: Tensor) -> Tensor:
        return torch.stack([part.sum() for part in values.split(self.sizes)])

    def _spread(self, values: Sequence[Tensor]) -> Tensor:
        return torch.cat([value.expand(size) for value, size in zip(values, self.sizes, strict=True)])


class Renormalised(Writes):
    """A frozen embedding with `max_norm`, which scales down the rows that it looks up."""

    idempotent = True


def _summable(values: Tensor) -> Tensor:
    return values.to(torch.uint8) if values.dtype == torch.bool else values


def _real(values: Tensor) -> Tensor:
    return torch.view_as_real(values).view(-1) if values.is_complex() else values
