"""Reducers for the objects that pickle refuses, or pickles without some of their state."""

from __future__ import annotations

import collections
import copyreg
import functools
import importlib
import io
import mmap
import os
import random
import sys
import types
import warnings
import weakref
from typing import Any

import cloudpickle
import numpy as np
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from abreast import _torch
from abreast.launcher import trials
from abreast.launcher.process_group import job
from abreast.launcher.serialization import hugging_face
from abreast.launcher.serialization.origins import is_named, is_users, namespace

# `from random import choice` names a method of the global generator. A copy of that would never be seeded.
_HOMES = [("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("torch", "default_generator"), ("os", "environ")]

_FORGETFUL = (collections.defaultdict, collections.Counter, random.Random, np.ndarray)
"""Their pickles leave out the attributes of a subclass."""


def _global(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


_SINGLETONS = {id(_global(*home)): home for home in _HOMES}


def reduction(obj: Any) -> tuple[Any, ...] | None:
    """A replacement for the object's `__reduce__` value, or None if it needs none."""
    kind: Any = type(obj)
    if home := _SINGLETONS.get(id(obj)):
        return _global, home
    if issubclass(kind, Tensor):
        if kind in (nn.UninitializedParameter, nn.UninitializedBuffer):
            return kind, (obj.requires_grad, None, obj.dtype)
        hooks = _torch.gradient_hooks(obj)
        if kind is not nn.Parameter and kind.__reduce_ex__ is nn.Parameter.__reduce_ex__ and type(obj.data) is Tensor:
            arguments = kind, obj.data, obj.requires_grad  # torch would make a plain Parameter of it
            return _torch.make_subclass, arguments, (obj.__reduce_ex__(5)[1][3:], hooks), None, None, _restore_parameter
        if any(hooks) and obj.is_leaf:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "backward hook")  # that it will not be saved
                return *obj.__reduce_ex__(5)[:2], hooks, None, None, restore_hooks
        if kind is Tensor and obj.device.type == "xla":  # or whoever receives it would open the device
            return obj.detach().cpu().__reduce_ex__(5)
    elif issubclass(kind, nn.Module) and is_parametrized(obj):
        return object.__new__, (kind,), nn.Module.__getstate__(obj)
    elif issubclass(kind, Optimizer) and kind.__getstate__ is Optimizer.__getstate__:
        return object.__new__, (kind,), optimizer_attributes(obj), None, None, restore_optimizer
    elif issubclass(kind, Optimizer):
        return with_attributes(obj, optimizer_attributes(obj), _complete_optimizer)
    elif issubclass(kind, type):
        return _native_class(obj)
    elif issubclass(kind, _FORGETFUL) and kind is not np.memmap and _forgets_attributes(obj):
        return with_attributes(obj, vars(obj))
    elif issubclass(kind, DataLoader) and getattr(obj, "_iterator", None) is not None:  # its persistent workers
        return object.__new__, (kind,), {**vars(obj), "_iterator": None}
    elif (
        kind is np.memmap and isinstance(obj.base, mmap.mmap) and obj.mode != "c" and os.path.exists(obj.filename or "")
    ):
        order = "C" if obj.flags.c_contiguous else "F"
        return np.memmap, (obj.filename, obj.dtype, obj.mode.replace("w", "r"), obj.offset, obj.shape, order)
    elif kind is not types.ModuleType and issubclass(kind, types.ModuleType) and obj in sys.modules.values():
        return importlib.import_module, (obj.__name__,)  # such as torch.backends.cudnn
    elif kind is weakref.ref and obj.__callback__ is None and isinstance(target := obj(), (Tensor, nn.Module)):
        return _weak_reference, (target,)
    elif _needs_arguments(kind):
        return _blank, (kind,), *obj.__reduce_ex__(5)[2:]
    elif _loops_on_load(kind):
        return with_attributes(obj, {})
    return trials.reduction(obj) or hugging_face.reduction(obj)


_weakly_held: list[Any] = []


def _weak_reference(target: Any) -> weakref.ref[Any]:
    if job.is_worker:  # what keeps it alive in the caller may not have been sent
        _weakly_held.append(target)
    return weakref.ref(target)


def _needs_arguments(kind: Any) -> bool:
    """pickle calls `__new__` without any, unless the class says otherwise."""
    if type(new := kind.__new__) is not types.FunctionType or kind in copyreg.dispatch_table:
        return False
    as_usual = kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__
    told = hasattr(kind, "__getnewargs__") or hasattr(kind, "__getnewargs_ex__")
    return as_usual and not told and new.__code__.co_argcount - len(new.__defaults__ or ()) > 1


def _blank(kind: Any) -> Any:
    return next(base for base in kind.__mro__ if type(base.__new__) is not types.FunctionType).__new__(kind)


def _native_class(kind: type) -> tuple[Any, ...] | None:
    """An extension's class may not know its module. cloudpickle would then try to define it again."""
    descriptors = (types.MethodDescriptorType, types.WrapperDescriptorType)
    if is_named(kind) or not any(
        type(each) in descriptors and each.__objclass__ is kind for each in vars(kind).values()
    ):
        return None
    # A worker does not run the script, which multiprocessing also lists under a second name.
    others = (item for item in list(sys.modules.items()) if item[1] is not sys.modules.get("__main__"))
    homes = [name for name, module in others if namespace(module).get(kind.__name__) is kind]
    return (_global, (min(homes, key=is_users), kind.__name__)) if homes else None


def _loops_on_load(kind: type) -> bool:
    """pickle asks an empty instance for `__setstate__`, which a simple `__getattr__` answers with endless recursion."""
    if hasattr(kind, "__setstate__") or type(getattr(kind, "__getattr__", None)) is not types.FunctionType:
        return False
    return is_users(kind.__module__) and kind not in copyreg.dispatch_table


def _forgets_attributes(obj: Any) -> bool:
    kind = type(obj)
    base = next(each for each in _FORGETFUL if issubclass(kind, each))
    methods = ("__reduce__", "__reduce_ex__", "__getstate__")
    inherits = all(getattr(kind, name, None) is getattr(base, name, None) for name in methods)
    return inherits and kind not in _FORGETFUL and bool(namespace(obj)) and not issubclass(kind, np.memmap)


def with_attributes(obj: Any, attributes: dict[str, Any], restore: Any = None) -> tuple[Any, ...] | None:
    """The object's own pickle, and then those of the attributes that can be pickled."""
    if isinstance(reduced := obj.__reduce_ex__(5), str) or len(reduced) > 5:
        return None
    make, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    kept = state if isinstance(state, dict) else {}
    sent = {name: value for name, value in attributes.items() if kept.get(name) is value or _pickles(value, obj)}
    return make, arguments, (state, sent, restore), items, pairs, _restore_attributes


def _pickles(value: Any, owner: Any) -> bool:
    class Probe(cloudpickle.Pickler):
        def persistent_id(self, obj: Any) -> int | None:
            return 0 if obj is owner or type(obj) in (Tensor, nn.Parameter, np.ndarray) else None

    try:
        Probe(io.BytesIO()).dump(value)
    except Exception:
        return False
    return not isinstance(value, io.IOBase)


def _restore_attributes(obj: Any, saved: tuple[Any, dict[str, Any], Any]) -> None:
    state, attributes, restore = saved
    if restore is _complete_optimizer:  # torch's `__setstate__` needs some that a subclass's `__getstate__` may drop
        vars(obj).update({name: value for name, value in attributes.items() if name != "step"})
    _set_state(obj, state)
    if restore is None:
        namespace(obj).update(attributes)
    else:
        restore(obj, attributes)


def _set_state(obj: Any, state: Any) -> None:
    """As pickle does."""
    if state is not None and hasattr(type(obj), "__setstate__"):
        obj.__setstate__(state)
    elif state is not None:
        attributes, slots = state if isinstance(state, tuple) else (state, None)
        namespace(obj).update(attributes or {})
        for name, value in (slots or {}).items():
            setattr(obj, name, value)


def _complete_optimizer(optimizer: Optimizer, attributes: dict[str, Any]) -> None:
    """What its own `__setstate__` has made stays, but for the empty tables of hooks."""
    missing = {name: value for name, value in attributes.items() if name not in vars(optimizer) or "_hooks" in name}
    if "_optimizer_step_pre_hooks" in attributes:
        restore_optimizer(optimizer, missing)
    else:  # a wrapper, which has not run Optimizer.__init__
        vars(optimizer).update({name: value for name, value in missing.items() if name != "step"})


def _restore_parameter(parameter: Tensor, saved: tuple[tuple[Any, ...], Any]) -> None:
    for state in saved[0]:
        if isinstance(state, dict) and type(parameter).__setstate__ is Tensor.__setstate__:
            vars(parameter).update(state)
        else:
            _set_state(parameter, state)
    restore_hooks(parameter, saved[1])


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
