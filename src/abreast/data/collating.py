"""Loading and collating the pieces of a batch, also with a collate function that drops samples."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import default_collate

from abreast.data import sorting
from abreast.data.collated import alike, flat_size
from abreast.data.lengths import Measured
from abreast.data.pieces import AnyCut, DataRank, SortedCut, Span, all_spans, deal, follows_ranks
from abreast.data.randomness import (
    AUGMENTATION,
    WATCHED_LOADS,
    PrivateGenerators,
    drawn_since,
    next_draws,
    private_generator_warning,
)
from abreast.data.tokens import is_missing
from abreast.errors import DataError
from abreast.tree import children

Read = Callable[[int, int], Any]
"""Returns a batch's samples from `start` to `stop`."""
Seed = Callable[[int], None]
"""Seeds the generators for the piece of that number."""
WHOLE_BATCH = 1 << 40

_COLLATE_FIRST = (
    "To collate each batch whole and cut it afterwards, pass "
    "abreast.data.Batches(loader, size=lambda batch: ..., cut=lambda batch, start, stop: ...)."
)
MIXES_SAMPLES = (
    "The collate function makes fewer rows than it gets samples, and not by dropping single ones. It gets one piece "
    f"of a batch at a time, so the result may depend on the cut. {_COLLATE_FIRST}"
)


class Collated(NamedTuple):
    """One piece, as it comes from a loader worker."""

    data: Any
    size: int
    """How many samples the collate function kept."""
    filler: bool = False
    """Whether it kept none, so that this is another piece of the batch."""
    warnings: tuple[str, ...] = ()
    cut: SortedCut | None = None
    """The batch's, if it is cut by length."""
    kept: list[int] | None = None
    """Then also which of the piece's samples are left, if some were dropped."""
    measured: Measured | None = None
    """And in a rank's first piece, the sizes of the samples that it has loaded, if they were asked for."""


class Watched(NamedTuple):
    """What in the loading would change this run's result."""

    shared_out: bool = False
    """Whether the ranks load different samples of a batch."""
    restarted: bool = False
    """Whether the data's own generators are not where a plain loop would have them, whatever the cut."""
    ordered: bool = False
    """Whether the order of a batch's samples shows in the result."""


class Collator:
    """Calls one loader's collate function, in this process or in a loader worker."""

    def __init__(self, function: Callable[[Any], Any], dataset: Any, watched: Watched) -> None:
        """`dataset` is None if its samples were read already."""
        self._function, self._dataset, self._watched = function, dataset, watched
        self._loads = self._tried = 0
        self._counting: list[tuple[int, int]] | None = None
        """Which axes of which of a piece's parts have been seen to count its samples."""

    def begin(self, function: Callable[[Any], Any], watched: Watched) -> None:
        """Starts an epoch. The loader may have another function by now, or the dataset other transforms."""
        self._function, self._watched, self._loads = function, watched, min(self._loads, WATCHED_LOADS - 1)

    def whole(self, read: Callable[[], Any], seed: Seed) -> Collated:
        """A batch that is cut after it is collated."""

        def load(seed: Seed) -> Collated:
            seed(0)
            return Collated(self._function(read()), 0)

        if self._loads >= WATCHED_LOADS or not self._watched.restarted:
            return load(seed)
        return self._watching(load, seed, (self._function, self._dataset), None)

    def samples(self, read: Callable[[], Any], seed: Seed) -> Collated:
        """A whole batch's samples, not collated, under a seed that no piece has."""

        def load(seed: Seed) -> Collated:
            seed(WHOLE_BATCH)
            return Collated(read(), 0)

        if self._loads >= WATCHED_LOADS or not self._watched.restarted:
            return load(seed)
        return self._watching(load, seed, (self._dataset,), None)

    def pieces(self, read: Read, seed: Seed, size: int, micro: AnyCut, rank: DataRank) -> list[Collated]:
        """This rank's pieces of a batch of `size` samples. For a `SortedCut`, `read` has them in its order."""
        loaded = self._pieces(read, seed, size, micro, rank)
        if self._watched.ordered and self._tried < sorting.BATCHES and not rank.rank and deal(size, micro, rank)[0] > 1:
            self._tried += 1
            if self._function is not default_collate and self._sorts(read, seed, size, micro):
                self._tried, text = sorting.BATCHES, sorting.SORTS.format("The collate function")
                loaded[0] = loaded[0]._replace(warnings=(*loaded[0].warnings, text))
        return loaded

    def _sorts(self, read: Read, seed: Seed, size: int, micro: AnyCut) -> bool:
        def collate(function: Callable[[Any], Any], some: list[Any]) -> Any:
            seed(WHOLE_BATCH)
            return function(some)

        rows = micro.order if isinstance(micro, SortedCut) else range(size)
        places = sorted(range(size), key=rows.__getitem__)[: sorting.SAMPLES]
        with suppress(Exception), PrivateGenerators(self._function, self._dataset).preserved():
            seed(WHOLE_BATCH)
            samples = [sample for k in places for sample in read(k, k + 1)]
            return sorting.sorts(partial(collate, copy.copy(self._function)), samples)  # it may count its calls
        return False

    def _pieces(self, read: Read, seed: Seed, size: int, micro: AnyCut, rank: DataRank) -> list[Collated]:
        count, spans, _ = deal(size, micro, rank)
        cut = micro if isinstance(micro, SortedCut) else None
        load = partial(self._piece if cut is None else partial(self._sorted_piece, cut), read, size, count)
        if self._loads >= WATCHED_LOADS:
            return [load(span, seed) for span in spans]
        # On one process the samples are read in a plain loop's order, but the collate function is called per piece.
        reordered = any(self._watched) or (cut is not None and count > 1)
        holders = (self._function, self._dataset) if reordered else (self._function,) if count > 1 else ()
        loaded = []
        for span in spans:
            if self._loads >= WATCHED_LOADS or not holders:
                self._loads += 1
                loaded.append(load(span, seed))
            else:
                number = span.number if follows_ranks(micro) and self._watched.shared_out else None
                loaded.append(self._watching(partial(load, span), seed, holders, number))
        return loaded

    def _watching(
        self, load: Callable[[Seed], Collated], seed: Seed, holders: tuple[Any, ...], number: int | None
    ) -> Collated:
        """Loads, and warns of draws from the `holders`' generators, or with the piece's `number` from global ones."""
        self._loads += 1
        generators = PrivateGenerators(*holders)
        before = generators.states()
        piece = load(seed)
        drawn = {} if number is None else drawn_since(partial(seed, number))
        if not drawn and not generators.moved_since(before):
            return piece
        # A generator that the dataset seeds for each sample does no harm. It ends in the same state after any start.
        self._loads, after = WATCHED_LOADS, generators.states()
        with generators.preserved():
            load(lambda number: seed(-1 - number))
            again, name = next_draws(), generators.moved_since(after)
        warnings = [AUGMENTATION] if any(again[kind] != value for kind, value in drawn.items()) else []
        warnings += [private_generator_warning(name)] if name else []
        return piece._replace(warnings=(*piece.warnings, *warnings))

    def _sorted_piece(self, cut: SortedCut, read: Read, size: int, count: int, span: Span, seed: Seed) -> Collated:
        piece = self._piece(read, size, count, span, seed, cut.spans)._replace(cut=cut)
        if piece.filler or piece.size == span.stop - span.start:
            return piece
        # The data's order can be restored only if it is known which samples are left.
        seed(span.number)
        samples = read(span.start, span.stop)
        if len(samples) != span.stop - span.start:  # `__getitems__` has dropped some
            samples = [next(iter(read(k, k + 1)), None) for k in range(span.start, span.stop)]
        kept = [k for k, sample in enumerate(samples) if not is_missing(sample)]
        if len(kept) != piece.size:
            kept = self._kept_alone(samples)
        return piece._replace(kept=kept if len(kept) == piece.size else None)

    def _piece(self, read: Read, size: int, count: int, span: Span, seed: Seed, spans: Sequence[Span] = ()) -> Collated:
        seed(span.number)
        samples, given = read(span.start, span.stop), span.stop - span.start
        if self._function is default_collate and (not isinstance(samples, list) or len(samples) == given):
            return Collated(default_collate(samples), given)
        try:
            piece, error = self._collate(samples, given, count > 1), None
        except Exception as raised:
            if count == 1 or not isinstance(samples, list):
                raise
            piece, error = Collated(None, 0), raised
        if piece.size:
            return piece
        # Nothing is left of this piece. Another one is run in its place, so that the rank joins the collectives.
        others = [each for each in spans or all_spans(size, count) if each != span]
        other, filler = self._first_with_samples(read, seed, others)
        if error is not None and not (filler.size and self._adds_nothing(read, span, other, filler.size)):
            self._function(read(0, size))  # raises what a plain loop would
            raise DataError(
                f"The collate function raised {error!r} for {given} sample(s). Batches are cut into pieces for several "
                f"processes or for micro_batch_size, and it gets one piece's samples at a time. {_COLLATE_FIRST}"
            ) from error
        seed(span.number)  # or the other seeds would pass for random numbers that were drawn
        # If nothing is left of the whole batch, the step gets what it would get in a plain loop.
        return filler._replace(filler=True) if filler.size else piece._replace(size=given)

    def _first_with_samples(self, read: Read, seed: Seed, spans: list[Span]) -> tuple[Span, Collated]:
        for span in spans:
            seed(span.number)
            with suppress(Exception):
                if (piece := self._collate(read(span.start, span.stop), span.stop - span.start, cut=True)).size:
                    return span, piece
        return Span(0, 0, 0), Collated(None, 0)

    def _adds_nothing(self, read: Read, span: Span, other: Span, kept: int) -> bool:
        """Whether all of a span's samples are dropped when they are collated with another's, which has `kept`."""
        try:
            both = [*read(other.start, other.stop), *read(span.start, span.stop)]
            return self._collate(both, len(both), cut=False).size == kept
        except Exception:
            return False

    def _collate(self, samples: Any, given: int, cut: bool) -> Collated:
        if type(samples) is not list:  # `__getitems__` has collated them
            return Collated(self._function(samples), given)
        data = self._function(list(samples))  # it may filter its list in place
        if flat_size(data) == given and not (
            type(data) is list and _same_dtype(data)
        ):  # the usual case, at little cost
            return Collated(data, given)
        shapes = _shapes(data)
        if _is_empty(data, shapes):
            return Collated(data, 0)
        rows = {shape[0] for shape in shapes}
        if len(samples) != given:  # `__getitems__` has dropped some, unless it returned a list of fields
            if len(samples) > given or rows != {len(samples)}:
                return Collated(data, given)
            given = len(samples)
        if rows == {given} or given == 1:
            return Collated(data, given)
        present = sum(not is_missing(sample) for sample in samples)
        if 0 < present < given and rows == {present}:
            return Collated(data, present)
        if present == given and self._shows(shapes, given):
            return Collated(data, given)
        kept = len(self._kept_alone(samples))
        if not kept or not (kept == present or _axes_of(shapes, kept)):
            kept = given
        self._counting = _axes_of(shapes, kept)
        mixes = cut and kept == given and not self._counting and len(rows) == 1 and 1 < min(rows) < given
        return Collated(data, kept, warnings=(MIXES_SAMPLES,) if mixes else ())

    def _shows(self, shapes: list[tuple[int, ...]], given: int) -> bool:
        """Whether these shapes give no reason to think that samples were dropped."""
        axes = _axes_of(shapes, given)
        if self._counting is not None:
            return all(axis in axes for axis in self._counting)
        if all(shape[0] >= given for shape in shapes):
            self._counting = [axis for axis in axes if axis[1] == 0] or axes
        return self._counting is not None

    def _kept_alone(self, samples: list[Any]) -> list[int]:
        """Which of the samples the collate function keeps when it gets each alone."""
        function, kept = self._function, []
        with suppress(Exception):
            function = copy.copy(function)  # it may count its calls
        with PrivateGenerators(function).preserved():
            for k, sample in enumerate(samples):
                with suppress(Exception):
                    data = function([sample])
                    kept += [] if _is_empty(data, _shapes(data)) else [k]
        return kept


def _same_dtype(tensors: list[Tensor]) -> bool:
    """Whether they could be samples rather than fields."""
    return tensors[0].dtype == tensors[-1].dtype


def _shapes(data: Any, depth: int = 0) -> list[tuple[int, ...]]:
    """The shapes of a collated piece's parts. A list inside it counts as one part, and so do its first items."""
    if isinstance(data, (Tensor, np.ndarray)):
        return [tuple(data.shape)] if data.ndim and not getattr(data, "is_nested", False) else []
    values = children(data) if depth < 3 else None
    if values is None:
        return []
    if not isinstance(data, (list, tuple)) or hasattr(data, "_fields"):
        return [shape for value in values for shape in _shapes(value, depth + 1)]
    may_be_samples = depth > 0 or (type(data) is list and alike(data[:16]))
    inner = [shape for value in values[: 2 if may_be_samples else 16] for shape in _shapes(value, depth + 1)]
    return [(len(values),), *inner] if may_be_samples or not inner else inner


def _is_empty(data: Any, shapes: list[tuple[int, ...]]) -> bool:
    if shapes and all(shape[0] == 0 for shape in shapes):
        return True
    values = children(data)
    return data is None or (values is not None and all(value is None for value in values))


def _axes_of(shapes: list[tuple[int, ...]], size: int) -> list[tuple[int, int]]:
    return [(part, axis) for part, shape in enumerate(shapes) for axis, n in enumerate(shape[:2]) if n == size]
