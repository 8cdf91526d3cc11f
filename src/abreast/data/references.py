"""A bounded walk over what a dataset or function refers to: attributes, items, closures and the globals it names."""

from __future__ import annotations

import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any
from weakref import ProxyTypes

import numpy as np
from torch import Tensor

from abreast.tree import SCALAR_TYPES, attributes

MAX_VALUES = 1024
MAX_ITEMS = 32
CODE = (type, FunctionType, MethodType)
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def reachable(*roots: Any, code: bool = True) -> Iterator[tuple[str, Any]]:
    """The values nearest to `roots`, each with the name under which it was found. `code`: through functions."""
    found, seen = [("", root) for root in roots], set()
    for name, value in found:
        yield name, value
        if id(value) not in seen and len(found) < MAX_VALUES and (code or not isinstance(value, CODE)):
            seen.add(id(value))
            found += [pair for pair in references(value) if type(pair[1]) not in ProxyTypes]  # a dead one raises


def references(value: Any) -> list[tuple[str, Any]]:
    """What `value` refers to directly. Of a long container these are the first items."""
    if type(value) in SCALAR_TYPES or isinstance(value, (Tensor, np.ndarray, ModuleType)):
        return []
    if isinstance(value, dict):
        return [(key if type(key) is str else "", item) for key, item in islice(value.items(), MAX_ITEMS)]
    if isinstance(value, (list, tuple, set, deque)):
        return _unnamed(islice(value, MAX_ITEMS))
    if isinstance(value, partial):
        return _unnamed((value.func, value.args, value.keywords))
    if isinstance(value, MethodType):
        return _unnamed((value.__self__, value.__func__))
    if isinstance(value, FunctionType):
        return _variables(value)
    if isinstance(value, type):
        own = [vars(base) for base in value.__mro__ if not _is_library(base.__module__)]
        return [item for members in own for item in members.items() if _may_be_used(*item)]
    return [*attributes(value).items(), *([] if _is_library(type(value).__module__) else [("", type(value))])]


def _unnamed(values: Iterable[Any]) -> list[tuple[str, Any]]:
    return [("", value) for value in values]


def _may_be_used(name: str, member: Any) -> bool:
    """Whether loading may use this member of a class."""
    return name != "__init__" if isinstance(member, FunctionType) else not name.startswith(("__", "_abc"))


def _variables(function: FunctionType) -> list[tuple[str, Any]]:
    code, found = function.__code__, _unnamed(function.__defaults__ or ())
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            found.append((name, cell.cell_contents))
    if not _is_library(function.__module__):
        found += [(name, function.__globals__[name]) for name in _names(code) if name in function.__globals__]
    return found


@lru_cache(maxsize=1024)
def _names(code: CodeType) -> tuple[str, ...]:
    inner = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names(constant)]
    return tuple(dict.fromkeys([*code.co_names, *inner]))


@lru_cache(maxsize=1024)
def _is_library(module: object) -> bool:
    """The code of an installed package is not followed: it would use up the walk."""
    if str(module).partition(".")[0] in (*sys.stdlib_module_names, "abreast"):
        return True
    return (getattr(sys.modules.get(str(module)), "__file__", None) or "").startswith(_LIBRARIES)
