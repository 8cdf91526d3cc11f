"""Joining what `predict` returned for each piece into one result for all samples."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from abreast.data.collated import alike, is_sequence
from abreast.data.order import IN_ORDER, Order
from abreast.data.pieces import Uncounted
from abreast.errors import DataError
from abreast.tree import children, extras, map_tensors, rebuild

_ADVICE = "Return a tensor whose first axis is the samples, or a list with one item per sample."


def to_host(tree: Any) -> Any:
    """Always a copy: a view would keep its whole base alive, and the model may reuse its output's memory."""
    return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), tree)


def join(parts: Sequence[Any], sizes: Sequence[int] | None = None, order: Order = IN_ORDER, path: str = "") -> Any:
    """`parts` joined along the samples. `sizes`, each part's sample count, settles what a list stands for."""
    first = parts[0]
    if sizes is not None and any(isinstance(size, Uncounted) for size in sizes):
        sizes = None
    if all(part is None for part in parts):
        return None
    if all(isinstance(part, (Tensor, np.ndarray)) and part.ndim for part in parts):
        return order.restore(_join_arrays(parts, sizes), parts, path)
    if all(is_sequence(part) for part in parts) and order.holds_samples(_are_samples(parts, sizes), path):
        items = order.restore([item for part in parts for item in part], parts, path)
        return tuple(items) if isinstance(first, tuple) else items
    columns: list[Any] = [children(part) for part in parts]
    if all(column is None for column in columns):
        if sizes is not None and any(size != 1 for size in sizes):
            raise DataError(f"predict got one {type(first).__name__} for a piece of {max(sizes)} samples. {_ADVICE}")
        return torch.stack(list(parts)) if all(isinstance(part, Tensor) for part in parts) else list(parts)
    if any(_layout(part) != _layout(first) for part in parts):
        raise DataError(f"predict got results of different structure for different pieces. {_ADVICE}")
    if isinstance(first, Mapping):
        columns = [[part[key] for key in first] for part in parts]
    fields = enumerate(zip(*columns, strict=True))
    whole = rebuild(first, [join(column, sizes, order, f"{path}/{k}") for k, column in fields])
    for name, value in extras(first).items() if sizes is not None and type(whole) is type(first) else ():
        values = [getattr(part, name, None) for part in parts]
        if getattr(whole, name, None) is value and [_length(each) for each in values] == list(sizes or ()):
            object.__setattr__(
                whole, name, join(values, sizes, order, f"{path}.{name}")
            )  # an attribute with a row per sample
    return whole


def _layout(part: Any) -> object:
    values = children(part)
    return set(part) if isinstance(part, Mapping) else values and len(values)


def _join_arrays(parts: Sequence[Any], sizes: Sequence[int] | None) -> Any:
    known = list(zip(parts, sizes, strict=True)) if sizes is not None else []
    if any(len(part) != size for part, size in known) and all(part.shape[1:2] == (size,) for part, size in known):
        raise DataError(f"predict got shape {tuple(parts[0].shape)} for {known[0][1]} samples. {_ADVICE}")
    if any(part.shape[1:] != parts[0].shape[1:] for part in parts):  # each piece was padded to its own length
        return [row for part in parts for row in part]
    return torch.cat(list(parts)) if isinstance(parts[0], Tensor) else np.concatenate(parts)


def _are_samples(parts: Sequence[Sequence[Any]], sizes: Sequence[int] | None) -> bool | None:
    """Whether the items of these lists are samples, as in `names`, rather than fields, as in `[logits, names]`.

    None if they could be either.
    """
    if any(len(part) != len(parts[0]) for part in parts):
        return True
    if sizes is not None and any(len(part) != size for part, size in zip(parts, sizes, strict=True)):
        return False
    lengths = [{_length(item) for item in part} for part in parts]
    could_be_fields = all(
        None not in found and (len(found) == 1 if sizes is None else found == {sizes[k]})
        for k, found in enumerate(lengths)
    )
    if not could_be_fields:
        return True
    return None if sizes is not None and isinstance(parts[0], list) and all(alike(part) for part in parts) else False


def _length(item: Any) -> int | None:
    if isinstance(item, (Tensor, np.ndarray)):
        return len(item) if item.ndim else None
    if isinstance(item, list):
        return len(item)
    values = children(item)
    return (_length(values[0]) or len(values)) if values else None
