"""Cutting a batch by the lengths of its samples."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence, Sized
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from torch import Tensor

from abreast.data.pieces import SortedCut, Span
from abreast.errors import DataError, check_count

PIECE_COST = 1 / 16
"""What a piece is taken to cost beside its tokens, as a share of the budget."""
NEEDS_SAMPLES = (
    "Tokens needs the samples before they are collated, and this data yields whole batches. Pass a plain DataLoader "
    "with a batch_size or a batch_sampler, whose collate_fn pads, or give micro_batch_size a number."
)
USE_FUNCTION = 'Give Tokens a function of a sample, such as lambda sample: len(sample["input_ids"]).'


class Tokens:
    """A `micro_batch_size`: pieces of similar length, each of at most `budget` tokens when padded.

    Args:
        budget: The most that a piece's number of samples times its longest length may be. A longer sample is a piece
            of its own.
        lengths: The samples' lengths, in tokens, frames or nodes: a sequence by the index of the training dataset, or
            a function of a sample. Only a function serves streams and other datasets too.

    Returns:
        A value for the `micro_batch_size` of a Trainer or an Engine.

    Example:
        abreast.Trainer(model, optimizer, step, micro_batch_size=Tokens(4096, lambda sample: len(sample["input_ids"])))
    """

    def __init__(self, budget: int, lengths: Sequence[int] | np.ndarray | Tensor | Callable[[Any], int]) -> None:
        check_count("The budget of Tokens", budget)
        self.budget = int(budget)
        self.lengths: np.ndarray | Callable[[Any], int] = lengths if callable(lengths) else _as_array(lengths)

    def __repr__(self) -> str:
        return f"Tokens({self.budget}, {'a function' if callable(self.lengths) else f'{len(self.lengths)} lengths'})"


def _as_array(lengths: Any) -> np.ndarray:
    if isinstance(lengths, (str, bytes, Mapping)) or not hasattr(lengths, "__getitem__"):
        raise TypeError(
            f"The lengths of Tokens are a sequence by dataset index or a function of a sample, not a "
            f"{type(lengths).__name__}."
        )
    if type(lengths).__module__.startswith("datasets."):  # a column, which is slow to read item by item
        lengths = lengths[:]
    return _whole_numbers(lengths.numpy(force=True) if isinstance(lengths, Tensor) else lengths, "at index {}")


def _whole_numbers(values: Any, where: str) -> np.ndarray:
    try:
        array = np.array(values)
    except ValueError:  # the samples themselves, say
        array = np.array(None)
    if array.ndim != 1 or not len(array) or array.dtype.kind not in "iuf":
        raise DataError(f"Tokens needs one whole number for each sample, but its lengths are {values!r:.80}.")
    if len(bad := np.flatnonzero(~np.isfinite(array) | (array < 0) | (array != array.round()))):
        raise DataError(
            f"Tokens got the length {array[bad[0]]} {where.format(bad[0])}. A length is a whole number of at least 0: "
            "count tokens, frames or nodes."
        )
    return array.astype(np.int64)


def is_missing(sample: Any) -> bool:
    """Whether this stands for a sample that could not be read, which the collate function drops."""
    return sample is None or (type(sample) in (tuple, list) and all(value is None for value in sample))


def cut_samples(tokens: Tokens, samples: Sequence[Any]) -> SortedCut:
    """For lengths that are a function."""
    assert callable(tokens.lengths)
    for sample in samples[:1] if tokens.lengths is len else ():
        if isinstance(sample, Mapping) or (isinstance(sample, tuple) and sample and isinstance(sample[0], Sized)):
            raise DataError(f"Tokens got `len`, which counts the {len(sample)} parts of each sample. {USE_FUNCTION}")
    lengths = [0 if is_missing(sample) else tokens.lengths(sample) for sample in samples]
    return cut_by_length(_whole_numbers(lengths, "from its function").tolist(), tokens.budget)


def cut_indices(tokens: Tokens, indices: Sequence[Any]) -> SortedCut:
    """For lengths that are a sequence."""
    assert not callable(tokens.lengths)
    count = len(tokens.lengths)
    for index in indices:
        if not hasattr(index, "__index__") or not -count <= index < count:
            raise DataError(f"The sampler gave the index {index!r}, but Tokens has {count} lengths. {USE_FUNCTION}")
    return cut_by_length(tokens.lengths[[int(index) for index in indices]].tolist(), tokens.budget)


def cut_by_length(lengths: Sequence[int], budget: int) -> SortedCut:
    """Pieces of about equal padded size, numbered from the largest down, so that those of a round take equally long.

    The number of ranks plays no part. A piece's samples stay in the data's order.
    """
    rows = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    widths = [max(1, lengths[row]) for row in rows]
    ranges = sorted(_cheapest_ranges(widths, budget), key=lambda pair: (pair[0] - pair[1]) * widths[pair[0]])
    order = [row for start, stop in ranges for row in sorted(rows[start:stop])]
    ends = pairwise(accumulate((stop - start for start, stop in ranges), initial=0))
    return SortedCut(order, [lengths[row] for row in order], tuple(Span(k, *pair) for k, pair in enumerate(ends)))


def _cheapest_ranges(widths: list[int], budget: int) -> list[tuple[int, int]]:
    """The fewest pieces that fit, or up to twice as many while that saves more padding than the pieces cost."""

    def cost(ranges: list[tuple[int, int]]) -> float:
        return sum((stop - start) * widths[start] + PIECE_COST * budget for start, stop in ranges)

    fewest = _pieces_needed(widths, 0, budget)
    best = _even_ranges(widths, _rounded_up(fewest), budget)
    while fewest > 1 and (count := _rounded_up(len(best) + 1)) <= min(2 * fewest, len(widths)):
        if cost(finer := _even_ranges(widths, count, budget)) >= cost(best):
            break
        best = finer
    return best


def _rounded_up(count: int) -> int:
    """So that the usual numbers of ranks divide it: 1, 2, 4, 6, 8, 12, 16, 20 ..."""
    unit = 1 if count == 1 else 2 if count <= 8 else 4
    return -(-count // unit) * unit


def _pieces_needed(widths: list[int], start: int, limit: int) -> int:
    """For the samples from `start` on, if no piece of several may exceed `limit`. `widths` descend."""
    count = 0
    while start < len(widths):
        start, count = start + (limit // widths[start] or 1), count + 1
    return count


def _even_ranges(widths: list[int], count: int, limit: int) -> list[tuple[int, int]]:
    """Of `count` pieces. Each is filled up to the lowest limit under which the rest still fit."""
    stops, start = [0], 0
    for left in range(min(count, len(widths)), 0, -1):
        fits = partial(_fits, widths, start, left)
        if limit and fits(limit - 1):
            limit = bisect_left(range(limit), True, key=fits)
        start = min(start + (limit // widths[start] or 1), len(widths) - left + 1)
        stops.append(start)
    return list(pairwise(stops))


def _fits(widths: list[int], start: int, count: int, limit: int) -> bool:
    return _pieces_needed(widths, start, limit) <= count
