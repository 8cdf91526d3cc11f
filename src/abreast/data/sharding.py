"""Data that is already sharded: the ranks' own batches are combined into one global batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any

import torch

from abreast.comm import World
from abreast.data.pieces import Batch, Pass, Piece, Place, Rows, filler_for
from abreast.data.transfer import to_device


def pad_with_empty(batches: Iterator[Batch]) -> Pass:
    """`batches`, and then empty ones for as long as another rank has data."""

    def empty(micro_batch_size: int | None = None) -> Batch:
        return Batch(0, 0, 0, (), empty)

    yield from batches
    while True:
        yield empty()


class ShardMerger:
    """Numbers each rank's pieces within the global batch, and adds fillers so that all ranks have equally many."""

    def __init__(self, world: World, deliver: Callable[[Any], Any]) -> None:
        self._world, self._deliver = world, deliver
        self._without_filler = set(range(world.size))  # the ranks that have no piece to repeat
        self._filler: Piece

    def batches(self, own: Iterator[Batch], start: int) -> Pass:
        for index in count(start):
            batch = self._merge(index, next(own))
            if not batch.size:
                return
            yield batch

    def _merge(self, index: int, own: Batch) -> Batch:
        rank = self._world.rank
        sizes, counts = zip(*self._world.all_gather_object((own.size, own.count)), strict=True)
        number, offset = sum(counts[:rank]), sum(sizes[:rank])
        pieces = [Piece(number + p.number, _shifted(p.place, offset), p.size, p.filler, p.load) for p in own.pieces]
        if pieces:
            self._filler = pieces[0]
        if active := [k for k, size in enumerate(sizes) if size]:
            if self._without_filler.difference(active):
                self._broadcast_filler(active[0], pieces)
            self._without_filler.clear()
            pieces += [filler_for(self._filler)] * (max(counts) - len(pieces))
        return Batch(index, sum(sizes), sum(counts), pieces, partial(self._recut, index, own))

    def _broadcast_filler(self, src: int, pieces: list[Piece]) -> None:
        sent = (pieces[0].size, to_device(pieces[0].load(), torch.device("cpu"))) if self._world.rank == src else None
        size, data = self._world.broadcast_object(sent, src=src)
        if not pieces:
            self._filler = Piece(0, 0, size, True, partial(self._deliver, data))

    def _recut(self, index: int, own: Batch, micro_batch_size: int | None) -> Batch:
        self._without_filler = set(range(self._world.size))  # an earlier filler is too large now
        return self._merge(index, own.recut(micro_batch_size))


def _shifted(place: Place, offset: int) -> Place:
    return place._replace(rows=[offset + row for row in place.rows]) if isinstance(place, Rows) else offset + place
