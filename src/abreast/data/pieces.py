"""Rule 2: how a batch is cut into pieces and dealt to the ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

from abreast.errors import DataError


class Share(NamedTuple):
    """Which of how many takers of a batch this is."""

    rank: int
    ranks: int


class Span(NamedTuple):
    number: int
    start: int
    stop: int


Load = Callable[[], Any]
Fetch = Callable[[Sequence[Span]], list[Load]]
MicroBatchSize = Callable[[], int | None]


@dataclass(slots=True)
class Piece:
    number: int
    offset: int
    size: int
    filler: bool
    load: Load
    """Returns the data on the device. Each call gives the same values, in a copy that the step may edit."""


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


@lru_cache(maxsize=256)
def deal(size: int, micro_batch_size: int | None, share: Share) -> tuple[int, tuple[Span, ...], int]:
    """The number of pieces, the spans that this rank loads, and how many of those are its own.

    A rank that has none of its own borrows piece 0 as its filler.
    """
    count = min(size, share.ranks) if micro_batch_size is None else -(-size // micro_batch_size)
    short, longer = divmod(size, count)
    own = range(share.rank, count, share.ranks)
    spans = (Span(k, k * short + min(k, longer), (k + 1) * short + min(k + 1, longer)) for k in own or [0])
    return count, tuple(spans), len(own)


def cut(index: int, size: int, fetch: Fetch, share: Share, micro_batch_size: int | None) -> Batch:
    if size < 1:
        raise DataError(f"Batch {index} has no samples. Leave empty batches out.")
    count, spans, own = deal(size, micro_batch_size, share)
    loads = fetch(spans)
    pieces = [Piece(k, start, stop - start, not own, loads[i]) for i, (k, start, stop) in enumerate(spans)]
    if len(pieces) * share.ranks < count:
        pieces.append(filler_for(pieces[0]))
    return Batch(index, size, count, pieces, partial(cut, index, size, fetch, share))


def filler_for(piece: Piece) -> Piece:
    return Piece(piece.number, piece.offset, piece.size, True, piece.load)
