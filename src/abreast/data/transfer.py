"""Copying nested batches, and moving them to a device."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from abreast.errors import DataError
from abreast.tree import MAX_DEPTH, children, map_leaves, rebuild

ATOMS = frozenset({str, bytes, int, float, bool, type(None)})


def check_depth(depth: int) -> None:
    if depth >= MAX_DEPTH:
        raise DataError(f"A batch is nested more than {MAX_DEPTH} deep, or holds itself. Flatten it.")


def to_device(tree: Any, device: torch.device, _depth: int = 0) -> Any:
    """`tree` with its tensors on `device`. An object with a `to` method moves itself."""
    if isinstance(tree, Tensor):
        # Only a copy towards CUDA is safe to leave running: the host would read too early, and MPS may read too late.
        return tree.to(device, non_blocking=device.type == "cuda")
    if type(tree) in ATOMS:
        return tree
    if callable(getattr(type(tree), "to", None)):  # a PackedSequence, for one, keeps its batch_sizes on the host
        moved = tree.to(device)
        return tree if moved is None else moved
    values = children(tree)
    if values is None:
        return _with_attributes(tree, lambda value: to_device(value, device, _depth + 1))
    check_depth(_depth)
    return rebuild(tree, [to_device(value, device, _depth + 1) for value in values])


def in_single_precision(tree: Any, warn: Callable[[str], None]) -> Any:
    """`tree` with its float64 tensors rounded for MPS, which has no such type. Collating a Python float makes one."""

    def round_leaf(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return _with_attributes(leaf, lambda value: round_leaf(value) if isinstance(value, Tensor) else value)
        if leaf.dtype not in (torch.float64, torch.complex128):
            return leaf
        warn(
            "MPS has no float64, so such values in a batch are rounded to float32. Make them float32 in the dataset "
            'to accept that, or use devices="cpu".'
        )
        return leaf.to(torch.complex64 if leaf.is_complex() else torch.float32)

    return map_leaves(round_leaf, tree)


def copied(tree: Any, kind: str | None = None, _depth: int = 0) -> Any:
    """A copy that a step may edit. With `kind`, tensors on other kinds of device are left for the move to copy."""
    if isinstance(tree, Tensor):
        return tree.clone() if kind is None or tree.device.type == kind else tree
    if type(tree) in ATOMS:
        return tree
    check_depth(_depth)
    if type(tree) is list or type(tree) is tuple:
        return type(tree)([x if type(x) in ATOMS else copied(x, kind, _depth + 1) for x in tree])
    if isinstance(tree, np.ndarray):
        return tree.copy()
    values = children(tree)
    if values is not None:
        return rebuild(tree, [copied(value, kind, _depth + 1) for value in values])
    if callable(getattr(type(tree), "clone", None)):
        return tree.clone()
    return _with_attributes(tree, lambda value: copied(value, kind, _depth + 1))


def _with_attributes(thing: Any, change: Callable[[Any], Any]) -> Any:
    """A plain object that holds tensors is treated as a container of its attributes; any other is left alone."""
    attributes = getattr(thing, "__dict__", None)
    if not isinstance(attributes, dict) or not any(isinstance(value, Tensor) for value in attributes.values()):
        return thing
    twin = copy.copy(thing)
    vars(twin).update({name: change(value) for name, value in attributes.items()})
    return twin
