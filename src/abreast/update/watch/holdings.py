"""Finding the tensors and generators that outlive a call of the step, but are neither parameters nor buffers."""

from __future__ import annotations

import functools
import inspect
import random
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from abreast import _torch
from abreast.tree import SCALAR_TYPES

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
MOST_ITEMS, MOST_DEPTH, MOST_OBJECTS = 64, 4, 100_000
OF_EVERY_MODULE = frozenset(vars(nn.Module()))
LIBRARIES = ("abreast", "torch", "numpy", "transformers", "logging", "threading", "_pytest", "unittest")
"""Their functions and objects, other than layers, keep nothing of the user's."""


def holdings(roots: dict[str, Any]) -> dict[str, Any]:
    """The plain tensors and the generators that can be reached from `roots`, by a name that the user will know."""
    found: dict[str, Any] = {}
    queue, seen = deque((name, root, 0) for name, root in roots.items()), set()
    registered: set[int] = set()
    while queue and len(seen) < MOST_OBJECTS:
        name, value, depth = queue.popleft()
        if type(value) is Tensor or isinstance(value, GENERATORS):
            found[name] = value
        elif id(value) not in seen and depth <= MOST_DEPTH:
            seen.add(id(value))
            if isinstance(value, nn.Module):
                registered.update(map(id, _torch.own_buffers(value).values()))
                queue += [(f"{name}.{key}", child, 0) for key, child in _torch.own_modules(value).items()]
            queue += [(key, each, depth + 1) for key, each in _parts(name, value) if type(each) not in SCALAR_TYPES]
    return {name: value for name, value in found.items() if id(value) not in registered}


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        items = list(dict.items(value)) if len(value) <= MOST_ITEMS else []
        yield from ((f"{name}[{key!r}]", each) for key, each in items if type(key) in (str, int, tuple))
    elif isinstance(value, (list, tuple, deque)):
        items = list(enumerate(value)) if len(value) <= MOST_ITEMS else []
        yield from ((f"{name}[{key}]", each) for key, each in items)
    elif isinstance(value, functools.partial):
        yield from ((name, value.func), (f"{name}.args", value.args), *value.keywords.items())
    elif isinstance(value, MethodType):
        yield from ((type(value.__self__).__name__, value.__self__), (name, value.__func__))
    elif isinstance(value, FunctionType):
        yield from _variables(value)
    elif isinstance(value, nn.Module) or not (isinstance(value, (Tensor, Dataset, ModuleType, type)) or _ours(value)):
        attributes = list(getattr(value, "__dict__", {}).items()) if type(value).__dictoffset__ else []
        yield from ((f"{name}.{key}", each) for key, each in attributes if key not in OF_EVERY_MODULE)
        yield name, inspect.getattr_static(type(value), "forward" if isinstance(value, nn.Module) else "__call__", None)


def _ours(value: Any) -> bool:
    module = value.__module__ if isinstance(value, FunctionType) else type(value).__module__
    return (module or "").partition(".")[0] in LIBRARIES


def _variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """What a function has in its closure, its attributes and its defaults, and the globals that it names."""
    if _ours(function):
        yield function.__name__, vars(function).get("__wrapped__")
        return
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            yield name, cell.cell_contents
    yield from ((name, function.__globals__.get(name)) for name in _names(function.__code__))
    yield from ((f"{function.__name__}.{key}", each) for key, each in list(vars(function).items()))
    yield f"{function.__name__}.__defaults__", function.__defaults__


def _names(code: CodeType) -> list[str]:
    return [
        *code.co_names,
        *(name for inner in code.co_consts if isinstance(inner, CodeType) for name in _names(inner)),
    ]
