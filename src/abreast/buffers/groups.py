"""Buffers that are copied and compared as one flat tensor, through one pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from abreast.buffers.merging import Merge, Writes, rule_for
from abreast.buffers.slots import Copy, checksum, differing
from abreast.comm import World
from abreast.runtime import Number, Runtime


class Group:
    """Some buffers as a pass found them, and what this rank's pieces made of them."""

    def __init__(self, copy: Copy, runtime: Runtime, hashed: bool = False) -> None:
        self.copy, self.runtime = copy, runtime
        self.rule = rule_for(copy.slots[0]) if copy.slots else Writes
        self.base = copy.start
        """What the next piece starts from."""
        self.changed: Number = 0.0
        self.moments: list[Number] = [0.0] * 4 if hashed else []
        """The sums of the halves of the pieces' checksums, and of their squares. They show whether all pieces agree."""
        self.latest: Tensor | None = None
        self._waiting: tuple[int, int, Tensor] | None = None
        self._merge: Merge | None = None

    def collect(self, piece: int, samples: int) -> None:
        copy = self.copy
        if not copy.slots:
            return
        now = copy.now()
        statistic = not issubclass(self.rule, Writes)
        differs: Any
        if self.runtime.reads_are_free:
            differs = not torch.equal(now, copy.start) and (statistic or bool(differing(now, copy.start).any()))
        else:
            differs = (now != copy.start if statistic else differing(now, copy.start)).any()
        if self.moments:
            self.latest, total = now, checksum(now).double()
            high = (total / 2**20).floor()
            low = total - high * 2**20
            self.moments = [a + b for a, b in zip(self.moments, (low, low * low, high, high * high), strict=True)]
        if samples and (differs is not False or statistic):
            self.changed = self.changed + differs
            if self._waiting:
                self.merge()
            self._waiting = piece, samples, now  # merging costs memory, and is seldom needed for a rank's only piece
        if differs is not False or self.base is not copy.start:
            copy.write(self.base)

    def is_written(self) -> bool:
        """A host sync."""
        return self.rule is Writes and bool(self.copy.slots) and bool(differing(self.copy.now(), self.base).any())

    def merge(self) -> Merge:
        if self._merge is None:
            self._merge = self.rule(self.copy.start, self.copy.sizes, self.runtime.sum_dtype)
        if self._waiting:
            self._merge.add(*self._waiting)
            self._waiting = None
        return self._merge


class BitwiseGroup(Group):
    """Keeps each piece's values, so that every rank can merge them all as one process would."""

    def __init__(self, copy: Copy, runtime: Runtime) -> None:
        super().__init__(copy, runtime)
        self.values: dict[int, Tensor] = {}
        """By piece. One that is missing has changed nothing."""

    def collect(self, piece: int, samples: int) -> None:
        copy = self.copy
        if not copy.slots:
            return
        now = copy.now()
        differs = self._differs(now, copy.start)
        if samples and differs is not False:
            self.changed = self.changed + differs
            last = next(reversed(self.values.values()), None)  # a momentum encoder's pieces all agree
            self.values[piece] = last if last is not None and self._differs(now, last) is False else now
        if differs is not False or self.base is not copy.start:
            copy.write(self.base)

    def _differs(self, a: Tensor, b: Tensor) -> Any:
        """In any bit: -0.0 is not 0.0."""
        a, b = a.view(torch.uint8), b.view(torch.uint8)
        return not torch.equal(a, b) if self.runtime.reads_are_free else (a != b).any()


def merge_in_order(groups: Sequence[Any], rounds: Sequence[tuple[int, int]], world: World) -> None:
    """Collective. Adds the pieces of all ranks to each `BitwiseGroup`'s merge, in the order of their numbers.

    `rounds` has the number and the samples of each piece that this rank ran.
    """
    ranks = world.all_gather_object(rounds) if world.size > 1 else [rounds]
    for (own, _), pieces in zip(rounds, zip(*ranks, strict=True), strict=True):
        rows = [group.values.pop(own, group.copy.start).view(torch.uint8)[None] for group in groups]
        for group, table in zip(groups, world.all_gather(rows) if world.size > 1 else rows, strict=True):
            for (piece, samples), row in zip(pieces, table, strict=True):
                if samples:
                    group.latest = row.clone().view(group.copy.start.dtype)  # the copy is aligned
                    group.merge().add(piece, samples, group.latest)
