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


class Rows(NamedTuple):
    """The samples of a piece that was cut by length: where each stands in the batch, ascending, and its length."""

    rows: Sequence[int]
    lengths: Sequence[int]


class SortedCut(NamedTuple):
    """One batch, cut by length."""

    order: list[int]
    """The batch's rows, piece after piece."""
    lengths: list[int]
    """In that order."""
    spans: tuple[Span, ...]
    """Each piece's range in that order."""

    def arrange(self, samples: Sequence[Any]) -> list[Any]:
        return [samples[row] for row in self.order]

    def rows_of(self, span: Span, kept: Sequence[int] | None = None) -> Rows:
        """`kept` are the places in the piece of those samples that were not dropped."""
        places = range(span.start, span.stop) if kept is None else [span.start + k for k in kept]
        return Rows([self.order[k] for k in places], [self.lengths[k] for k in places])


class GivenCut(NamedTuple):
    """The cut of one loader's batch in a `Zip`, which depends on the other loaders' batches too."""

    spans: tuple[Span, ...]
    by_ranks: bool
    """Whether it follows the number of processes, since there is no micro-batch size."""


class Undecided(NamedTuple):
    """Asks for a batch's size only. It has no pieces until its `recut` gets a `GivenCut`."""

    whole: bool
    """Whether it is known already that the batch is not going to be cut."""


class Uncounted(int):
    """The size, 1, of a batch whose samples cannot be counted and that is therefore not cut."""

    def __new__(cls, warn: Callable[[], None] | None = None) -> Uncounted:
        return super().__new__(cls, 1)

    def __init__(self, warn: Callable[[], None] | None = None) -> None:
        self._warn = warn

    def as_weight(self) -> float:
        """For a step that gives no weight of its own."""
        if self._warn is not None:
            self._warn()
        return 1.0

    def __reduce__(self) -> tuple[Any, ...]:
        return Uncounted, ()


AnyCut = int | SortedCut | GivenCut | Undecided | None
"""A micro-batch size, or one of these."""
Load = Callable[[], Any]
Fetch = Callable[[Sequence[Span]], list[Load]]
MicroBatchSize = Callable[[], Any]
"""Returns a number, a `Tokens` or None. For a loader in a `Zip` it returns `Undecided`."""
Place = int | Rows
"""Where a piece's samples stand in their batch: from an offset on, or in these rows."""


def first_row(place: Place) -> int:
    return place.rows[0] if isinstance(place, Rows) else place


@dataclass(slots=True)
class Piece:
    number: int
    place: Place
    size: int
    """Its samples, less those that the collate function dropped."""
    filler: bool
    """Whether this repeats a real piece, only so that an idle rank takes part in the collectives."""
    load: Load
    """Returns the data on the device. Each call gives the same values, in a copy that the step may edit."""

    @property
    def offset(self) -> int:
        return first_row(self.place)


@dataclass(slots=True)
class Batch:
    index: int
    size: int
    """Samples, on all ranks together."""
    count: int
    """Pieces, on all ranks together."""
    pieces: Sequence[Piece]
    """This rank's, one for each round."""
    recut: Callable[[Any], Batch]
    """The same batch for another micro-batch size. All ranks call it together."""
    largest: int = 0
    """For a `Zip`, the most samples that a piece has of one loader. Its `size` counts only the first loader's."""
    warn_of_means: Callable[[], None] | None = None
    """To call if the step returns an ordinary loss. It is set where the weighted mean of those may be wrong."""
    uncuttable: bool = False


Pass = Generator[Batch, None, None]


@lru_cache(maxsize=256)
def assign_spans(size: int, micro_batch_size: int | None, data_rank: DataRank) -> tuple[int, tuple[Span, ...], int]:
    """The number of pieces, the spans that this rank loads, and how many of those are its own.

    A rank that has none of its own loads piece 0 as its filler.
    """
    count = min(size, data_rank.world_size) if micro_batch_size is None else -(-size // micro_batch_size)
    own = range(data_rank.rank, count, data_rank.world_size)
    return count, tuple(_span(size, count, k) for k in own or [0]), len(own)


def deal(size: int, cut: AnyCut, data_rank: DataRank) -> tuple[int, tuple[Span, ...], int]:
    """As `assign_spans`, for any kind of cut."""
    if not isinstance(cut, tuple):
        return assign_spans(size, cut, data_rank)
    if isinstance(cut, Undecided):
        return 0, (), 0
    own = cut.spans[data_rank.rank :: data_rank.world_size]
    return len(cut.spans), own or cut.spans[:1], len(own)


def all_spans(size: int, count: int) -> list[Span]:
    return [_span(size, count, k) for k in range(count)]


def _span(size: int, count: int, k: int) -> Span:
    short, longer = divmod(size, count)
    return Span(k, k * short + min(k, longer), (k + 1) * short + min(k + 1, longer))


def make_batch(index: int, size: int, fetch: Fetch, data_rank: DataRank, cut: AnyCut) -> Batch:
    """For a `SortedCut`, `fetch` has the samples in its order."""
    check_not_empty(index, size)
    count, spans, own = deal(size, cut, data_rank)
    loads = fetch(spans)
    pieces = [Piece(k, start, stop - start, not own, loads[i]) for i, (k, start, stop) in enumerate(spans)]
    if isinstance(cut, SortedCut):
        for piece, span in zip(pieces, spans, strict=True):
            piece.place = cut.rows_of(span)
    if len(pieces) * data_rank.world_size < count:
        pieces.append(filler_for(pieces[0]))
    return Batch(index, size, count, pieces, partial(make_batch, index, size, fetch, data_rank))


def follows_ranks(cut: AnyCut) -> bool:
    """Whether the pieces depend on the number of processes."""
    return cut is None or (isinstance(cut, GivenCut) and cut.by_ranks)


def check_not_empty(index: int, size: int) -> None:
    if size < 1:
        raise DataError(f"Batch {index} has no samples. Leave empty batches out.")


def filler_for(piece: Piece) -> Piece:
    return Piece(piece.number, piece.place, piece.size, True, piece.load)
