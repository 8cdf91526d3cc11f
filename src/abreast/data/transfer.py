"""Copying nested batches, casting them and moving them to a device."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from abreast.precision import dtype_for
from abreast.tree import children, map_batch


def to_device(tree: Any, device: torch.device) -> Any:
    """`tree` with its tensors on `device`. An object with a `to` method, such as a PackedSequence, moves itself."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            # Only a copy to CUDA may be asynchronous: the host would read too early, and MPS may read too late.
            return leaf.to(device, non_blocking=device.type == "cuda")
        moved = leaf.to(device)
        return leaf if moved is None else moved

    return map_batch(move, tree, _moves_itself)


def _moves_itself(value: object) -> bool:
    return callable(getattr(type(value), "to", None))


def copy_batch(tree: Any, device_type: str | None = None) -> Any:
    """A copy that a step may edit. With `device_type`, tensors on other devices are skipped: moving copies them."""

    def clone(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.clone() if device_type is None or leaf.device.type == device_type else leaf
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf.clone()

    return map_batch(clone, tree, _copies_itself)


def _copies_itself(value: object) -> bool:
    return isinstance(value, np.ndarray) or (callable(getattr(type(value), "clone", None)) and children(value) is None)


def in_single_precision(tree: Any, warn: Callable[[str], None]) -> Any:
    """`tree` with its float64 tensors rounded for MPS, which has no such type. Collating a Python float makes one."""

    def narrow(tensor: Tensor) -> Tensor:
        if tensor.dtype not in (torch.float64, torch.complex128):
            return tensor
        warn(
            "MPS has no float64, so such values in a batch are rounded to float32. Make them float32 in the dataset "
            'to accept that, or use devices="cpu".'
        )
        return tensor.to(torch.complex64 if tensor.is_complex() else torch.float32)

    return _map_moved(narrow, tree, torch.device("cpu"))


def cast_batch(tree: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """`tree`, which is on `device`, with its floating tensors in `dtype`. It reaches all that `to_device` does."""
    return _map_moved(lambda tensor: tensor.to(dtype_for(tensor, dtype)), tree, device)


def _map_moved(function: Callable[[Tensor], Tensor], tree: Any, device: torch.device) -> Any:
    """Applies `function` to a batch's tensors. Only an object's own `to` knows where it keeps them, so that is run."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return function(leaf)
        clone = copy.copy(leaf)  # `to` may work in place
        with _AfterMoving(function):
            moved = clone.to(device)
        # Some `to` methods do nothing for the device that the object is on.
        return map_batch(function, clone if moved is None else moved, lambda _: False)

    def is_opaque(value: Any) -> bool:
        return _moves_itself(value) and children(value) is None and not isinstance(value, (nn.Module, np.ndarray))

    return map_batch(convert, tree, is_opaque)


class _AfterMoving(TorchFunctionMode):
    """Inside, each tensor that is moved also goes through `function`."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._function = function

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        return self._function(result) if function in (Tensor.to, Tensor.cpu, Tensor.cuda) else result
