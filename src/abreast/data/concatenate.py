"""Joining what a step or `predict` returned for each piece into one result for all samples."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from abreast.comm import current
from abreast.data.collated import alike, is_sequence
from abreast.data.order import IN_ORDER, Order
from abreast.data.pieces import Uncounted
from abreast.errors import AbreastWarning, DataError
from abreast.tree import children, extras, map_tensors, rebuild

_ADVICE = "Return a tensor whose first axis is the samples, or a list with one item per sample."


def to_host(tree: Any) -> Any:
    """Always a copy: a view would keep its whole base alive, and the model may reuse its output's memory."""
    return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), tree)


def join(
    parts: Sequence[Any],
    sizes: Sequence[int] | None = None,
    order: Order = IN_ORDER,
    subject: str = "The step gave",
    path: str = "",
) -> Any:
    """`parts` joined along the samples. `sizes`, each part's sample count, settles what a list stands for.

    `subject` begins an error or a warning.
    """
    first = parts[0]
    if sizes is not None and any(isinstance(size, Uncounted) for size in sizes):
        sizes = None
    if all(part is None for part in parts):
        return None
    if all(isinstance(part, (Tensor, np.ndarray)) and part.ndim for part in parts):
        if sizes is not None:
            _check_first_axis(parts, sizes, order, subject, path)
        return order.restore(_join_arrays(parts), parts, path)
    if all(is_sequence(part) for part in parts) and _holds_samples(parts, sizes, order, subject, path):
        items = order.restore([item for part in parts for item in part], parts, path)
        return tuple(items) if isinstance(first, tuple) else items
    columns: list[Any] = [children(part) for part in parts]
    if all(column is None for column in columns):
        if sizes is not None and any(size != 1 for size in sizes):
            raise DataError(f"{subject} one {type(first).__name__} for a piece of {max(sizes)} samples. {_ADVICE}")
        return torch.stack(list(parts)) if all(isinstance(part, Tensor) for part in parts) else list(parts)
    if any(_layout(part) != _layout(first) for part in parts):
        raise DataError(f"{subject} results of different structure for different pieces. {_ADVICE}")
    if isinstance(first, Mapping):
        columns = [[part[key] for key in first] for part in parts]
    fields = enumerate(zip(*columns, strict=True))
    whole = rebuild(first, [join(column, sizes, order, subject, f"{path}/{k}") for k, column in fields])
    for name, value in extras(first).items() if sizes is not None and type(whole) is type(first) else ():
        values = [getattr(part, name, None) for part in parts]
        if getattr(whole, name, None) is value and [_length(each) for each in values] == list(sizes or ()):
            # An attribute with a row per sample.
            object.__setattr__(whole, name, join(values, sizes, order, subject, f"{path}.{name}"))
    return whole


def _layout(part: Any) -> object:
    values = children(part)
    return set(part) if isinstance(part, Mapping) else values and len(values)


def _check_first_axis(parts: Sequence[Any], sizes: Sequence[int], order: Order, subject: str, path: str) -> None:
    """A second axis as long as the piece may be time-major, or the classes by chance. Pieces of other sizes tell."""
    pairs, question = list(zip(parts, sizes, strict=True)), f"{path} has a second axis as long as pieces of"
    earlier: set[int] | None = order.recall(question, None)
    follows = earlier != set() and all(part.shape[1:2] == (size,) for part, size in pairs)
    seen = {*(earlier or ()), *sizes} if follows else set()
    order.recall(question, seen)
    if not seen or len(parts) == 1 or all(len(part) == size for part, size in pairs):
        return
    if len(seen) > 1:
        raise DataError(f"{subject} shape {tuple(parts[0].shape)} for {sizes[0]} samples. {_ADVICE}")
    _warn(
        f"{subject} a tensor whose second axis is as long as its piece, and whose first is not. The pieces are joined "
        "along the first axis. That is right for several rows per sample. If the tensor is time-major, transpose it."
    )


def _holds_samples(parts: Sequence[Any], sizes: Sequence[int] | None, order: Order, subject: str, path: str) -> bool:
    found = order.recall(f"{path} holds samples", _are_samples(parts, sizes))
    if found is None and len(parts) > 1:
        _warn(
            f"{subject} a list that is as long as its piece, and so is each of its items. It is taken to hold one item "
            "per sample. If it holds several results instead, such as those of two layers, return a tuple or a dict."
        )
    return found is not False


def _warn(text: str) -> None:
    if (world := current()) is not None:
        world.warn(text)
    else:
        warnings.warn(text, AbreastWarning, stacklevel=2)


def _join_arrays(parts: Sequence[Any]) -> Any:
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
