"""Walking nested batches and results: tuples, named tuples, lists, mappings and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

from torch import Tensor

from abreast.errors import DataError

MAX_DEPTH = 64
SCALAR_TYPES = frozenset({str, bytes, int, float, bool, type(None)})


def children(node: Any) -> list[Any] | None:
    """The values directly inside a container, or None for a leaf."""
    if isinstance(node, Tensor):
        return None
    if isinstance(node, (list, tuple)):
        return list(node)
    if isinstance(node, Mapping):
        return list(node.values())
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return [getattr(node, field.name) for field in dataclasses.fields(node)]
    return None


def rebuild(node: Any, values: Sequence[Any]) -> Any:
    """A container of the same type as `node` that holds `values` in place of its children."""
    kind = type(node)
    if kind is list or kind is tuple:
        return kind(values)
    if isinstance(node, tuple) and hasattr(node, "_make"):
        return node._make(values)
    if isinstance(node, (list, tuple)):
        return kind(values)
    if isinstance(node, Mapping):
        return _rebuild_mapping(node, dict(zip(node, values, strict=True)))
    clone = copy.copy(node)
    for field, value in zip(dataclasses.fields(node), values, strict=True):
        object.__setattr__(clone, field.name, value)
    return clone


def _rebuild_mapping(node: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    # A shallow copy keeps a subclass's attributes, but that of a custom mapping would share its storage.
    if isinstance(node, dict) or (isinstance(node, MutableMapping) and hasattr(node, "__copy__")):
        clone = copy.copy(node)
        for key, value in items.items():
            clone[key] = value
        return clone
    try:
        return type(node)(items)  # type: ignore[call-arg]
    except TypeError:
        return items


def map_leaves(function: Callable[[Any], Any], tree: Any, _depth: int = 0) -> Any:
    """`tree` with `function` applied to every leaf. A container in which nothing changed is returned as it is."""
    old = children(tree)
    if old is None:
        return function(tree)
    if _depth >= MAX_DEPTH:
        raise ValueError(f"A value is nested more than {MAX_DEPTH} deep, or holds itself. Flatten it.")
    new = [map_leaves(function, child, _depth + 1) for child in old]
    return tree if all(a is b for a, b in zip(old, new, strict=True)) else rebuild(tree, new)


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def tensors(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(collect, tree)
    return found


def map_batch(function: Callable[[Any], Any], batch: Any, is_leaf: Callable[[Any], bool], _depth: int = 0) -> Any:
    """A copy of `batch` with `function` applied to its tensors, and to the values for which `is_leaf` is true.

    Unlike `map_leaves`, it copies every container, and also any plain object that has a tensor as an attribute.
    """
    if isinstance(batch, Tensor):
        return function(batch)
    kind = type(batch)
    if kind is list or kind is tuple:
        return kind(_map_values(function, batch, is_leaf, _depth))
    if kind is dict:
        return dict(zip(batch, _map_values(function, batch.values(), is_leaf, _depth), strict=True))
    if is_leaf(batch):
        return function(batch)
    if (values := children(batch)) is not None:
        return rebuild(batch, _map_values(function, values, is_leaf, _depth))
    attributes = getattr(batch, "__dict__", None)
    if not isinstance(attributes, dict) or not any(isinstance(value, Tensor) for value in attributes.values()):
        return batch
    clone = copy.copy(batch)
    vars(clone).update(map_batch(function, dict(attributes), is_leaf, _depth))
    return clone


def _map_values(
    function: Callable[[Any], Any], values: Iterable[Any], is_leaf: Callable[[Any], bool], depth: int
) -> list[Any]:
    check_batch_depth(depth)
    return [x if type(x) in SCALAR_TYPES else map_batch(function, x, is_leaf, depth + 1) for x in values]


def check_batch_depth(depth: int) -> None:
    if depth >= MAX_DEPTH:
        raise DataError(f"A batch is nested more than {MAX_DEPTH} deep, or holds itself. Flatten it.")
