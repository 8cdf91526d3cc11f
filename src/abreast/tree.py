"""Walking nested batches and results: tuples, named tuples, lists, mappings and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from types import MemberDescriptorType
from typing import Any, TypeVar

from torch import Tensor

from abreast.errors import DataError

T = TypeVar("T")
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


def attributes(node: Any) -> dict[str, Any]:
    """An object's attributes, those in `__slots__` included."""
    own = getattr(node, "__dict__", None)
    found = dict(own) if isinstance(own, dict) else {}
    for kind in type(node).__mro__:
        for name, slot in vars(kind).items() if vars(kind).get("__slots__") else ():
            if isinstance(slot, MemberDescriptorType):
                with suppress(AttributeError):  # it is not set
                    found[name] = slot.__get__(node)
    return found


def extras(node: Any) -> dict[str, Any]:
    """The attributes that a container keeps beside its children."""
    if type(node) in (list, tuple, dict) or not (found := attributes(node)):
        return {}
    values = children(node) or []
    if not isinstance(node, (list, tuple, Mapping)):
        fields = {field.name for field in dataclasses.fields(node)}
        found = {name: value for name, value in found.items() if name not in fields}
    own = {id(value) for value in values if type(value) not in SCALAR_TYPES}
    return {name: value for name, value in found.items() if id(value) not in own and not _stores(value, node, values)}


def _stores(attribute: Any, node: Any, values: list[Any]) -> bool:
    """Whether this attribute is where a custom mapping keeps its values or its keys."""
    if not isinstance(node, Mapping) or not isinstance(attribute, (list, tuple, dict)) or len(attribute) != len(values):
        return False
    inner = children(attribute) or []
    return any(all(a is b for a, b in zip(inner, own, strict=True)) for own in (values, node))


def rebuild(node: Any, values: Sequence[Any]) -> Any:
    """A container like `node`, with its attributes, that holds `values` in place of its children."""
    kind = type(node)
    if kind is list or kind is tuple:
        return kind(values)
    if kind is dict:
        return dict(zip(node, values, strict=True))
    clone = _construct(node, values)
    if type(clone) is not kind or not (before := attributes(node)):
        return clone
    if getattr(node, "__dict__", None) is node:  # its items are its attributes
        clone.__dict__ = clone
        return clone
    old, made, beside = children(node) or [], attributes(clone), extras(node)
    replaced = {id(a): b for a, b in zip(old, values, strict=False) if type(a) not in SCALAR_TYPES}
    for name, value in before.items():
        if id(value) in replaced and made.get(name, value) is value:  # a second name for a child
            object.__setattr__(clone, name, replaced[id(value)])
        elif name in beside and made.get(name, beside) is not value and not _is_derived(node, name, made):
            object.__setattr__(clone, name, value)
    return clone


def _is_derived(node: Any, name: str, made: dict[str, Any]) -> bool:
    """Whether the constructor, which gave the attributes `made`, computes this one from the children."""
    if made.get(name) is None or children(made[name]) == []:
        return False
    if type(made[name]) not in SCALAR_TYPES:
        return True
    value = getattr(node, name)
    return type(value) in SCALAR_TYPES and getattr(_construct(node, children(node) or []), name, None) == value


def _construct(node: Any, values: Sequence[Any]) -> Any:
    kind = type(node)
    if isinstance(node, tuple) and hasattr(node, "_make"):
        return node._make(values)
    if isinstance(node, (list, tuple)):
        with suppress(TypeError):
            if len(clone := kind(values)) == len(values):
                return clone
        if isinstance(node, tuple):  # its constructor takes other arguments
            return tuple.__new__(kind, values)
        clone = list.__new__(kind)
        list.extend(clone, values)
        return clone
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


def leaves(tree: Any, kind: type[T]) -> list[T]:
    found: list[T] = []

    def collect(leaf: Any) -> Any:
        if isinstance(leaf, kind):
            found.append(leaf)
        return leaf

    map_leaves(collect, tree)
    return found


def tensors(tree: Any) -> list[Tensor]:
    return leaves(tree, Tensor)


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
    found = attributes(batch)
    if not any(isinstance(value, Tensor) for value in found.values()):
        return batch
    clone, own = copy.copy(batch), getattr(batch, "__dict__", ())
    for name, value in map_batch(function, found, is_leaf, _depth).items():
        if name in own:
            vars(clone)[name] = value
        else:
            object.__setattr__(clone, name, value)
    return clone


def _map_values(
    function: Callable[[Any], Any], values: Iterable[Any], is_leaf: Callable[[Any], bool], depth: int
) -> list[Any]:
    check_batch_depth(depth)
    return [x if type(x) in SCALAR_TYPES else map_batch(function, x, is_leaf, depth + 1) for x in values]


def check_batch_depth(depth: int) -> None:
    if depth >= MAX_DEPTH:
        raise DataError(f"A batch is nested more than {MAX_DEPTH} deep, or holds itself. Flatten it.")
