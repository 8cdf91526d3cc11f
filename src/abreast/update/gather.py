"""Joining the values of a `BatchLoss` over the pieces of a batch, and over the ranks that hold them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from itertools import starmap
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from abreast import tree
from abreast.comm import World
from abreast.data.order import IN_ORDER, Order
from abreast.errors import DataError
from abreast.output import BatchLoss, Output, as_output

MOST_SHOWN = 8


class TensorSpec:
    """Stands for a tensor in the description of a piece's values that the ranks exchange."""

    def __init__(self, tensor: Tensor) -> None:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise DataError("BatchLoss joins dense tensors. Convert a sparse, nested or quantised one first.")
        self.shape, self.dtype = tuple(tensor.shape), tensor.dtype
        self.on_host, self.requires_grad = tensor.is_cpu, tensor.requires_grad


def describe(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """`values` with a `TensorSpec` for each tensor."""
    return tree.map_tensors(TensorSpec, values)


def gather(world: World, own: Sequence[Any], described: Sequence[Sequence[Any]]) -> list[Any]:
    """Every piece's values, rank by rank. This rank's are `own` themselves, and the others' are leaves.

    `described` holds each rank's list of `describe(values)`. The tensors travel as one flat tensor for each dtype.
    """
    if world.size == 1:
        return list(own)
    sizes: dict[torch.dtype, list[int]] = {}

    def note(spec: Any) -> Any:
        if isinstance(spec, TensorSpec):
            sizes.setdefault(spec.dtype, []).append(math.prod(spec.shape))
        return spec

    tree.map_leaves(note, described)
    parts = {dtype: [torch.empty(0, dtype=dtype, device=world.device)] for dtype in sizes}
    for tensor in tree.tensors(own):
        parts[tensor.dtype].append(tensor.detach().reshape(-1).to(world.device))
    flats = world.all_gather([torch.cat(group) for group in parts.values()]) if parts else []
    received = {dtype: iter(flat.split(sizes[dtype])) for dtype, flat in zip(sizes, flats, strict=True)}

    def fill(spec: Any) -> Any:
        if not isinstance(spec, TensorSpec):
            return spec
        tensor = next(received[spec.dtype]).view(spec.shape)
        return (tensor.cpu() if spec.on_host else tensor).detach().requires_grad_(spec.requires_grad)

    by_rank = list(tree.map_leaves(fill, described))
    by_rank[world.rank] = own
    return [values for pieces in by_rank for values in pieces]


def join(pieces: Sequence[tuple[Any, ...]], order: Order = IN_ORDER) -> tuple[Any, ...]:
    """The arguments of `fn`, from the values of each piece, in the order of their first rows. Tensors are copies."""
    if len(counts := {len(values) for values in pieces}) > 1:
        raise DataError(f"The pieces of a batch gave BatchLoss {sorted(counts)} values. Give the same ones for each.")
    tensors = tree.tensors(pieces[0])
    floats = [tensor.dtype for tensor in tensors if tensor.is_floating_point() and tensor.element_size() >= 4]
    # A Python number has no dtype or device of its own, so it takes those of the tensors beside it.
    like = torch.empty(0, dtype=max(floats, key=lambda dtype: dtype.itemsize, default=None), device=_device(tensors))
    return tuple(_join(column, f"value {k + 1}", like, order) for k, column in enumerate(zip(*pieces, strict=True)))


def _device(tensors: list[Tensor]) -> torch.device | None:
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), tensors[0].device if tensors else None)


def _join(parts: Sequence[Any], name: str, like: Tensor, order: Order) -> Any:
    first = parts[0]
    if all(part is None for part in parts):
        return None
    if all(isinstance(part, list) for part in parts):
        return order.restore([tree.map_tensors(Tensor.clone, item) for part in parts for item in part], parts, name)
    if all(isinstance(part, np.ndarray) and part.ndim for part in parts):
        if len({part.shape[1:] for part in parts}) == 1:
            return order.restore(np.concatenate(parts), parts, name)
    elif all(isinstance(part, (Tensor, Real, np.bool_)) for part in parts):
        rows = [torch.atleast_1d(_as_tensor(part, like)) for part in parts]
        if len({row.shape[1:] for row in rows}) == 1:
            return order.restore(torch.cat(rows), rows, name)
    elif (keys := _keys(first)) is not None and all(_keys(part) == keys for part in parts):
        columns = zip(*(tree.children(part) or () for part in parts), strict=True)
        joined = [_join(column, f"{name}[{key!r}]", like, order) for key, column in zip(keys, columns, strict=True)]
        return tree.rebuild(first, joined)
    shown = ", ".join(map(_show, parts[:MOST_SHOWN])) + ", ..." * (len(parts) > MOST_SHOWN)
    raise DataError(
        f"BatchLoss cannot join its {name}, for which the pieces gave {shown}. Tensors are joined along their first "
        "axis, so the other axes must agree: pad them to one length, flatten them to rows, or give a list with an "
        "item for each sample. Tuples and dicts must have the same entries. Let `fn` refer to a constant itself."
    )


def _as_tensor(value: Any, like: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return torch.tensor(value, dtype=like.dtype if isinstance(value, float) else None, device=like.device)


def _keys(value: Any) -> list[Any] | None:
    """The entries of a container that is joined entry by entry."""
    if isinstance(value, Mapping):
        return list(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [field.name for field in dataclasses.fields(value)]
    return list(range(len(value))) if isinstance(value, tuple) else None


def _show(value: Any) -> str:
    if isinstance(value, (Tensor, np.ndarray)):
        return f"shape {tuple(value.shape)}"
    if isinstance(value, (tuple, list)):
        return f"a {type(value).__name__} of {len(value)}"
    if (keys := _keys(value)) is not None:
        return f"a {type(value).__name__} of {keys}"
    return "None" if value is None else f"a {type(value).__name__}"


def list_warning(pieces: Sequence[tuple[int, tuple[Any, ...]]]) -> str | None:
    """For a list that has an item per view or per layer, which chaining would multiply. It takes sizes and values."""
    for k, column in enumerate(zip(*(values for _, values in pieces), strict=False) if len(pieces) > 1 else ()):
        for lists in zip(*map(_lists, column), strict=False):
            pairs = [(size, items) for (size, _), items in zip(pieces, lists, strict=True)]
            one_length = len(set(map(len, lists))) == 1 and len(lists[0]) > 1
            if one_length and any(len(items) != size for size, items in pairs) and all(starmap(_have_rows, pairs)):
                return (
                    f"Value {k + 1} of a BatchLoss has a list of {len(lists[0])} items that each hold the piece's "
                    f"samples. Lists are chained, so the function gets {len(lists[0]) * len(lists)} items. For an item "
                    "per view or per layer give a tuple, whose items are each joined over the batch."
                )
    return None


def _lists(value: Any) -> list[list[Any]]:
    return [value] if isinstance(value, list) else [x for child in tree.children(value) or () for x in _lists(child)]


def _have_rows(size: int, items: list[Any]) -> bool:
    """Whether each item has tensors with the same number of rows for each of `size` samples."""
    shapes: list[tuple[int, ...]] = []
    tree.map_leaves(lambda leaf: shapes.append(leaf.shape) if isinstance(leaf, (Tensor, TensorSpec)) else None, items)
    return len(shapes) >= len(items) and all(shape and shape[0] and shape[0] % size == 0 for shape in shapes)


def uncut(result: object, training: bool = True) -> Output | None:
    """A step's result as an Output with a tensor for its loss, where the step saw the whole batch."""
    output = as_output(result)
    if output is None or not isinstance(output.loss, BatchLoss):
        return output
    whole = checked_result(output.loss.fn(*join([output.loss.values])), output, training)
    if not has_predictions(whole):
        whole.preds, whole.target, whole.extra = output.preds, output.target, output.extra
    whole.weight = output.weight if whole.weight is None else whole.weight
    whole.logs = {**(output.logs or {}), **(whole.logs or {})}
    return whole


def has_predictions(output: Output) -> bool:
    return not (output.preds is None and output.target is None and output.extra is None)


def checked_result(result: object, piece: Output, training: bool) -> Output:
    """What `fn` returned, as an Output of its own. `piece` is what the step returned around the BatchLoss."""
    whole = dataclasses.replace(result) if isinstance(result, Output) else Output(result)  # type: ignore[arg-type]
    only_reports = not training and isinstance(result, Output) and whole.loss is None
    if not (isinstance(whole.loss, Tensor) or only_reports):
        raise TypeError(
            f"The function of a BatchLoss gave a {type(whole.loss).__name__}. It must return the batch's loss as a "
            "tensor, or abreast.Output(loss, logs=...)."
        )
    twice = [f"logs[{name!r}]" for name in whole.logs or () if name in (piece.logs or ())]
    if whole.weight is not None and piece.weight is not None:
        twice.append("weight")
    if has_predictions(whole) and has_predictions(piece):
        twice.append("preds, target or extra")
    if twice:
        raise ValueError(f"Both the step and the function of its BatchLoss give {twice[0]}. Give it in one of them.")
    return whole
