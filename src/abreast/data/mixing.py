"""Telling whether samples keep their values in another batch, when batches are objects of an unknown layout.

Only features are compared, since indices and offsets rightly differ. Rows may be sorted, so their order is ignored.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from abreast.data.references import reachable

_ROUNDING = 100  # in units of a type's precision. A matrix product may round differently in another batch.


def holds_rows_of(whole: Any, piece: Any) -> bool:
    """Whether the rows of a piece's tensors are all found in the whole batch's."""
    return all(_found(part, full) == len(part) for full, part in _matching(whole, piece) if len(part) < len(full))


def shares_rows(whole: Any, other: Any, piece: Any, size: int, shared: int) -> bool:
    """Whether two batches of `size` samples have `shared` rows in common. A `piece` shows which rows are samples."""
    return all(
        _found(one, two) >= shared
        for one, two, part in _matching(whole, other, piece)
        if (len(one), len(two), len(part)) == (size, size, shared)
    )


def _matching(*batches: Any) -> Iterator[tuple[Tensor, ...]]:
    """The tensors that stand in one place in all the batches, and whose rows have one shape."""
    found = [_features(batch) for batch in batches]
    for name in found[0]:
        lists = [each.get(name, []) for each in found]
        if len({len(each) for each in lists}) == 1:
            yield from (group for group in zip(*lists, strict=True) if len({x.shape[1:] for x in group}) == 1)


def _features(batch: Any) -> dict[str, list[Tensor]]:
    found: dict[str, list[Tensor]] = {}
    for name, value in reachable(batch, code=False):
        if isinstance(value, np.ndarray) and value.dtype in (np.float32, np.float64, np.uint8):
            value = torch.from_numpy(value.copy())
        is_dense = isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested
        if is_dense and value.ndim and value.numel() and (value.is_floating_point() or value.dtype == torch.uint8):
            found.setdefault(name, []).append(value)
    return found


def _found(rows: Tensor, among: Tensor) -> int:
    """How many of the `rows` are `among` the others. Each row stands for itself as one weighted sum."""
    rounding = _ROUNDING * (torch.finfo(rows.dtype if rows.is_floating_point() else torch.float64).eps)
    own, others = (x.detach().cpu().reshape(len(x), -1).nan_to_num(0, 0, 0).double() for x in (rows, among))
    weights = own.new_empty(own.shape[1]).uniform_(0.5, 1.5, generator=torch.Generator().manual_seed(0))
    sums, known = own @ weights, (others @ weights).sort().values
    margin = min(rounding, 1e-2) * own.norm(dim=1) + 1e-12 * own.abs().sum(1)
    return int((torch.searchsorted(known, sums - margin) < torch.searchsorted(known, sums + margin, right=True)).sum())
