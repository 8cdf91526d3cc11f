"""Data that is already sharded: the ranks' own batches are united into one global batch."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from functools import partial
from itertools import count
from typing import Any

import torch

from abreast.comm import World
from abreast.data.pieces import Batch, Piece, filler_for
from abreast.data.transfer import to_device


def padded(batches: Iterator[Batch]) -> Generator[Batch, None, None]:
    """`batches`, and then empty ones for as long as another rank has data."""

    def nothing(micro_batch_size: int | None = None) -> Batch:
        return Batch(0, 0, 0, (), nothing)

    yield from batches
    while True:
        yield nothing()


class Union:
    def __init__(self, world: World, deliver: Callable[[Any], Any]) -> None:
        self._world, self._deliver = world, deliver
        self._lacking = set(range(world.size))  # the ranks that have no real piece to run as a filler
        self._stand_in: Piece

    def batches(self, own: Iterator[Batch], start: int) -> Generator[Batch, None, None]:
        for index in count(start):
            batch = self._unite(index, next(own))
            if not batch.size:
                return
            yield batch

    def _unite(self, index: int, own: Batch) -> Batch:
        rank = self._world.rank
        sizes, counts = zip(*self._world.all_gather_object((own.size, own.count)), strict=True)
        number, offset = sum(counts[:rank]), sum(sizes[:rank])
        pieces = [Piece(number + p.number, offset + p.offset, p.size, False, p.load) for p in own.pieces]
        if pieces:
            self._stand_in = pieces[0]
        if busy := [k for k, size in enumerate(sizes) if size]:
            if self._lacking.difference(busy):
                self._lend(busy[0], pieces)
            self._lacking.clear()
            pieces += [filler_for(self._stand_in)] * (max(counts) - len(pieces))
        return Batch(index, sum(sizes), sum(counts), pieces, partial(self._recut, index, own))

    def _lend(self, lender: int, pieces: list[Piece]) -> None:
        lent = (
            (pieces[0].size, to_device(pieces[0].load(), torch.device("cpu"))) if self._world.rank == lender else None
        )
        size, data = self._world.broadcast_object(lent, src=lender)
        if not pieces:
            self._stand_in = Piece(0, 0, size, True, partial(self._deliver, data))

    def _recut(self, index: int, own: Batch, micro_batch_size: int | None) -> Batch:
        self._lacking = set(range(self._world.size))  # an old stand-in is too large now
        return self._unite(index, own.recut(micro_batch_size))
