"""Reducers for the objects that pickle refuses, or pickles without some of their state."""

from __future__ import annotations

import functools
import importlib
import mmap
import os
import sys
import types
import weakref
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from abreast import _torch
from abreast.launcher.serialization import hugging_face

# `from random import choice` names a method of the global generator. A copy of that would never be seeded.
_HOMES = [("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("torch", "default_generator")]


def _global(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


_GLOBAL_GENERATORS = {id(_global(*home)): home for home in _HOMES}


def reduction(obj: Any) -> tuple[Any, ...] | None:
    """A replacement for the object's `__reduce__` value, or None if it needs none."""
    kind: Any = type(obj)
    if home := _GLOBAL_GENERATORS.get(id(obj)):
        return _global, home
    if issubclass(kind, Tensor):
        if kind in (nn.UninitializedParameter, nn.UninitializedBuffer):
            return kind, (obj.requires_grad, None, obj.dtype)
        if kind is nn.Parameter and any(hooks := _torch.gradient_hooks(obj)):
            return *obj.__reduce_ex__(5)[:2], hooks, None, None, restore_hooks
        if kind is Tensor and obj.device.type == "xla":  # or whoever receives it would open the device
            return obj.detach().cpu().__reduce_ex__(5)
    elif issubclass(kind, nn.Module) and is_parametrized(obj):
        return object.__new__, (kind,), nn.Module.__getstate__(obj)
    elif issubclass(kind, Optimizer) and kind.__getstate__ is Optimizer.__getstate__:
        return object.__new__, (kind,), optimizer_attributes(obj), None, None, restore_optimizer
    elif issubclass(kind, DataLoader) and getattr(obj, "_iterator", None) is not None:  # its persistent workers
        return object.__new__, (kind,), {**vars(obj), "_iterator": None}
    elif (
        kind is np.memmap and isinstance(obj.base, mmap.mmap) and obj.mode != "c" and os.path.exists(obj.filename or "")
    ):
        order = "C" if obj.flags.c_contiguous else "F"
        return np.memmap, (obj.filename, obj.dtype, obj.mode.replace("w", "r"), obj.offset, obj.shape, order)
    elif kind is not types.ModuleType and issubclass(kind, types.ModuleType) and obj in sys.modules.values():
        return importlib.import_module, (obj.__name__,)  # such as torch.backends.cudnn
    return hugging_face.reduction(obj)


def restore_hooks(parameter: Tensor, hooks: tuple[list[Any], list[Any]]) -> None:
    if any(hooks):
        trains = parameter.requires_grad
        parameter.requires_grad_(True)  # a frozen one takes no hook, but may be unfrozen later
        for hook in hooks[0]:
            parameter.register_hook(hook)
        for hook in hooks[1]:
            parameter.register_post_accumulate_grad_hook(hook)
        parameter.requires_grad_(trains)


def optimizer_attributes(optimizer: Optimizer) -> dict[str, Any]:
    """An optimizer pickles only its groups and state, and so loses its hooks and a subclass's attributes."""
    state = dict(vars(optimizer))
    if hasattr(state.get("step"), "_wrapped_by_lr_sched"):
        state["step"] = None
    return state


def restore_optimizer(optimizer: Optimizer, state: dict[str, Any]) -> None:
    vars(optimizer).update(state)
    _torch.install_step_hooks(optimizer)
    if state.get("step", True) is None:  # a scheduler's wrapper, which tells it that the optimizer has stepped
        reference = weakref.ref(optimizer)

        @functools.wraps(type(optimizer).step)
        def step(*arguments: Any, **options: Any) -> Any:
            owner: Any = reference()
            _torch.mark_stepped(owner)
            return type(owner).step(owner, *arguments, **options)

        vars(step)["_wrapped_by_lr_sched"] = True
        vars(optimizer)["step"] = step
