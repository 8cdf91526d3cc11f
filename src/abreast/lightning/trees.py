"""Nested batches, outputs and attributes.

The adapter uses only abreast's public names, so it cannot use tree.py. It also needs each entry's key, and must enter
deques, every mapping and every dataclass. torch's pytree is private and enters only registered classes, and Lightning's
`apply_to_collection` gives no keys and refuses frozen dataclasses.
"""

from __future__ import annotations

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

ARRAYS = (Tensor, np.ndarray)
ATOMS = (type(None), bool, int, float, str, np.generic)
ON_DEVICE = "on the accelerator"


def fields(value: Any) -> dict[Any, Any] | None:
    """The entries of a mapping, dataclass or sequence, or None for anything else."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, (list, tuple, deque)):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def rebuilt(like: Any, entries: dict[Any, Any]) -> Any:
    """A container of the same type as `like`, with these `fields`."""
    if isinstance(like, deque):
        return deque(entries.values(), like.maxlen)
    if isinstance(like, (list, tuple)):
        return type(like)(*entries.values()) if hasattr(like, "_fields") else type(like)(entries.values())
    if isinstance(like, Mapping) and not hasattr(like, "__setitem__"):
        return entries
    new = copy.copy(like)
    for key, value in entries.items():
        new.__setitem__(key, value) if isinstance(like, Mapping) else object.__setattr__(new, key, value)
    return new


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if (entries := fields(value)) is None:
        return function(value)
    return rebuilt(value, {key: map_leaves(function, each) for key, each in entries.items()})


def leaves(value: Any) -> Iterator[Any]:
    if (entries := fields(value)) is None:
        yield value
    for each in (entries or {}).values():
        yield from leaves(each)


def cloned(value: Any) -> Any:
    def clone(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach().clone()
        return leaf.copy() if isinstance(leaf, (np.ndarray, set)) else leaf

    return map_leaves(clone, value)


def is_plain(value: Any) -> bool:
    """Whether it holds only what a checkpoint can: tensors, arrays, numbers and text, in Python's own containers."""
    if isinstance(value, dict):
        return type(value).__module__ in ("builtins", "collections") and all(map(is_plain, (*value, *value.values())))
    if isinstance(value, (list, tuple, deque, set)):
        return all(map(is_plain, value))
    return isinstance(value, (*ARRAYS, *ATOMS))


def for_sending(value: Any) -> Any:
    """Marks the tensors that are on an accelerator, since a gather or a checkpoint brings all to the CPU."""
    return map_leaves(lambda x: {ON_DEVICE: x} if isinstance(x, Tensor) and x.device.type != "cpu" else x, value)


def received(value: Any, device: torch.device) -> Any:
    """Undoes `for_sending`."""
    if type(value) is dict and ON_DEVICE in value:
        return value[ON_DEVICE].to(device)
    if (entries := fields(value)) is None:
        return value
    return rebuilt(value, {key: received(each, device) for key, each in entries.items()})


def take_rows(batch: Any, size: int, rows: list[int]) -> Any:
    """These samples of a batch of `size`. Raises LookupError if it is not clear where its samples are."""
    if isinstance(batch, ARRAYS) and batch.ndim:
        if len(batch) != size:
            raise LookupError
        return batch[rows]
    if (entries := fields(batch)) is None:
        if not isinstance(batch, (*ARRAYS, *ATOMS)):
            raise LookupError
        return batch
    is_sequence = isinstance(batch, (list, tuple))
    if is_sequence and len(batch) == size and all(isinstance(item, ATOMS) for item in batch):
        return type(batch)(batch[row] for row in rows)
    try:
        return rebuilt(batch, {key: take_rows(each, size, rows) for key, each in entries.items()})
    except LookupError:
        if not is_sequence or len(batch) != size:
            raise
        return type(batch)(cloned(batch[row]) for row in rows)
