"""How a global batch is cut into pieces (micro-batches), and which rank gets each. This is rule 2 of the promise."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

from abreast.errors import DataError


class DataRank(NamedTuple):
    """This rank among those that divide a batch. It is (0, 1) for sharded data, whose batches are one rank's own."""

    rank: int
    world_size: int


class Span(NamedTuple):
    """A piece's number, and its range of samples in the batch."""

    number: int
    start: int
    stop: int


Load = Callable[[], Any]
Fetch = Callable[[Sequence[Span]], list[Load]]
MicroBatchSize = Callable[[], Any]
Place = int
"""Where a piece's samples stand in their batch."""


@dataclass(slots=True)
class Piece:
    number: int
    offset: int
    size: int
    """Its samples, less those that the collate function dropped."""
    filler: bool
    """Whether this repeats a real piece, only so that an idle rank takes part in the collectives."""
    load: Load
    """Returns the data on the device. Each call gives the same values, in a copy that the step may edit."""

    @property
    def place(self) -> Place:
        return self.offset


@dataclass(slots=True)
class Batch:
    index: int
    size: int
    """Samples, on all ranks together."""
    count: int
    """Pieces, on all ranks together."""
    pieces: Sequence[Piece]
    """This rank's, one for each round."""
    recut: Callable[[int | None], Batch]
    """The same batch for another micro-batch size. All ranks call it together."""


Pass = Generator[Batch, None, None]


@lru_cache(maxsize=256)
def assign_spans(size: int, micro_batch_size: int | None, data_rank: DataRank) -> tuple[int, tuple[Span, ...], int]:
    """The number of pieces, the spans that this rank loads, and how many of those are its own.

    A rank that has none of its own loads piece 0 as its filler.
    """
    count = min(size, data_rank.world_size) if micro_batch_size is None else -(-size // micro_batch_size)
    own = range(data_rank.rank, count, data_rank.world_size)
    return count, tuple(_span(size, count, k) for k in own or [0]), len(own)


def all_spans(size: int, count: int) -> list[Span]:
    return [_span(size, count, k) for k in range(count)]


def _span(size: int, count: int, k: int) -> Span:
    short, longer = divmod(size, count)
    return Span(k, k * short + min(k, longer), (k + 1) * short + min(k + 1, longer))


def make_batch(index: int, size: int, fetch: Fetch, data_rank: DataRank, micro_batch_size: int | None) -> Batch:
    check_not_empty(index, size)
    count, spans, own = assign_spans(size, micro_batch_size, data_rank)
    loads = fetch(spans)
    pieces = [Piece(k, start, stop - start, not own, loads[i]) for i, (k, start, stop) in enumerate(spans)]
    if len(pieces) * data_rank.world_size < count:
        pieces.append(filler_for(pieces[0]))
    return Batch(index, size, count, pieces, partial(make_batch, index, size, fetch, data_rank))


def check_not_empty(index: int, size: int) -> None:
    if size < 1:
        raise DataError(f"Batch {index} has no samples. Leave empty batches out.")


def filler_for(piece: Piece) -> Piece:
    return Piece(piece.number, piece.offset, piece.size, True, piece.load)
