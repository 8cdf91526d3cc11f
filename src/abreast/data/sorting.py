"""Noticing a collate function that sorts its samples. It sorts each piece, where a plain loop sorts the whole batch."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from abreast.data.references import reachable
from abreast.tree import SCALAR_TYPES

BATCHES, SAMPLES = 4, 16
"""How many of the first batches are tried, and how many samples of each."""
SORTS = (
    "{} sorts its samples. It gets one piece of a batch at a time, so the order of predict's results depends on the "
    "cut, and is neither the data's nor a plain loop's. Leave the samples in their order, and pack them with "
    "enforce_sorted=False. Or return each sample's id with its result, and match them by that."
)


def sorts(collate: Callable[[list[Any]], Any], samples: Sequence[Any]) -> bool:
    """Whether `collate` puts one of the samples before the one that it follows."""

    def parts(*some: Any) -> list[Any]:
        batch = collate([copy.deepcopy(sample) for sample in some])  # it may edit them
        values = [value for _, value in reachable(batch, code=False)]
        values += [pad_packed_sequence(value)[0] for value in values if isinstance(value, PackedSequence)]
        return [value for value in values if type(value) in SCALAR_TYPES or isinstance(value, (Tensor, np.ndarray))]

    for a, b in pairwise(samples):
        both = parts(a, b)
        if not _same(both, parts(b, a)) or _same(parts(a, a, b), parts(a, b, b)):  # the second: they are alike
            continue
        alone = parts(a), parts(b)
        if any(_same(both, each) for each in alone):  # it has dropped one
            continue
        first, second = (_same_beginnings(both, each) for each in alone)
        if first < second:
            return True
    return False


def _same(one: list[Any], other: list[Any]) -> bool:
    return len(one) == len(other) and all(map(_equal, one, other))


def _equal(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return torch.equal(one.nan_to_num(), other.nan_to_num())
    return np.array_equal(one, other)


def _same_beginnings(both: list[Any], alone: list[Any]) -> int:
    """How many parts begin with the sample that is `alone`, whether they are batch-first, time-major or chained."""
    pairs = zip(*([x for x in parts if getattr(x, "ndim", 0)] for parts in (both, alone)), strict=False)
    return sum(_equal(one[tuple(map(slice, other.shape[: one.ndim]))], other) for one, other in pairs)
