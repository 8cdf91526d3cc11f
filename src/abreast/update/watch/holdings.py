"""Finding the tensors and generators that outlive a call of the step, but are neither parameters nor buffers."""

from __future__ import annotations

import functools
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.utils.data import Dataset

from abreast import _torch
from abreast.rng import GENERATORS, is_quasi_random
from abreast.tree import SCALAR_TYPES

OPAQUE = (Tensor, Dataset, ModuleType, type)
MOST_ITEMS, MOST_DEPTH, MOST_OBJECTS = 64, 4, 100_000
OF_EVERY_MODULE = frozenset(vars(nn.Module()))
LIBRARIES = ("abreast", "torch", "numpy", "transformers", "logging", "threading", "_pytest", "unittest")
"""Their functions and objects, other than layers, keep nothing of the user's."""


def holdings(roots: dict[str, Any]) -> dict[str, Any]:
    """The plain tensors and the generators that can be reached from `roots`, by a name that the user will know."""
    found: dict[str, Any] = {}
    queue, seen = deque((name, root, 0) for name, root in roots.items()), dict[int, Any]()
    registered: set[int] = set()
    while queue and len(seen) < MOST_OBJECTS:
        name, value, depth = queue.popleft()
        kind = type(value)  # isinstance would ask a proxy for its class, which may run the user's code
        if kind is Tensor or issubclass(kind, GENERATORS) or is_quasi_random(value):
            found[name] = value
        elif id(value) not in seen and depth <= MOST_DEPTH and not is_metric(value):
            seen[id(value)] = value
            if issubclass(kind, nn.Module):
                registered.update(map(id, _torch.own_buffers(value).values()))
                queue += [(f"{name}.{key}", child, 0) for key, child in _torch.own_modules(value).items()]
            queue += [(key, each, depth + 1) for key, each in _parts(name, value) if type(each) not in SCALAR_TYPES]
    return {name: value for name, value in found.items() if id(value) not in registered}


def is_metric(value: Any) -> bool:
    """Those of torchmetrics keep their sums in attributes, and see to the merging themselves."""
    metric = getattr(sys.modules.get("torchmetrics"), "Metric", None)
    return metric is not None and issubclass(type(value), metric)


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        items = list(dict.items(value)) if dict.__len__(value) <= MOST_ITEMS else []
        yield from ((f"{name}[{key!r}]", each) for key, each in items if type(key) in (str, int, tuple))
    elif issubclass(kind, tuple) or kind in (list, deque):
        yield from (
            (f"{name}[{key}]", each) for key, each in enumerate(list(value) if len(value) <= MOST_ITEMS else ())
        )
    elif issubclass(kind, functools.partial):
        yield from ((name, value.func), (f"{name}.args", value.args), *value.keywords.items())
    elif kind is MethodType:
        yield from ((type(value.__self__).__name__, value.__self__), (name, value.__func__))
    elif kind is FunctionType:
        yield from _variables(value)
    elif (layer := issubclass(kind, nn.Module)) or not (issubclass(kind, OPAQUE) or _is_librarys(kind)):
        with suppress(AttributeError):  # it has slots
            attributes = dict(object.__getattribute__(value, "__dict__"))
            kept = [key for key in attributes.keys() - OF_EVERY_MODULE if type(attributes[key]) not in SCALAR_TYPES]
            yield from ((f"{name}.{key}", attributes[key]) for key in sorted(kept, key=str))
        method = "forward" if layer else "__call__"
        yield name, next((vars(base)[method] for base in kind.__mro__ if method in vars(base)), None)


def _is_librarys(definition: Any) -> bool:
    return str(getattr(definition, "__module__", "")).partition(".")[0] in LIBRARIES


def _variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """What a function has in its closure, its attributes and its defaults, and the globals that it names."""
    if _is_librarys(function):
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
