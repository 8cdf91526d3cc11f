"""Walking nested batches and results: tuples, named tuples, lists, mappings and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

from torch import Tensor

MAX_DEPTH = 64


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
    twin = copy.copy(node)
    for field, value in zip(dataclasses.fields(node), values, strict=True):
        object.__setattr__(twin, field.name, value)
    return twin


def _rebuild_mapping(node: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    # A shallow copy keeps a subclass's attributes, but one of a home-made mapping would share its store.
    if isinstance(node, dict) or (isinstance(node, MutableMapping) and hasattr(node, "__copy__")):
        twin = copy.copy(node)
        for key, value in items.items():
            twin[key] = value
        return twin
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

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, tree)
    return found
