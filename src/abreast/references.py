"""Finding the modules and names that a function uses, without running it."""

from __future__ import annotations

import functools
import inspect
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any
from weakref import ProxyTypes

from torch import Tensor, nn

DEPTH, WIDTH = 8, 256
"""How many references are followed in a row, and how many items of a container. A longer one holds data."""
SKIPPED = (type(None), *ProxyTypes)  # a dead proxy raises when it is asked for its class
LIBRARIES = ("torch", "numpy", "abreast")
"""Their code names no module of the user's."""
INSTALLED, INSTALLED_DEPTH = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")), 3
"""Other installed code may be the user's, but following it all would take long."""

Names = tuple[str, ...]
"""The globals and attributes that a function's code names."""


def modules_used_by(*functions: Any) -> list[nn.Module]:
    """The modules that these functions refer to, such as a loss with class weights."""
    return list(dict.fromkeys(value for value in _reached(functions) if isinstance(value, nn.Module)))


def tensors_used_by(*functions: Any) -> list[Tensor]:
    """The tensors that these functions refer to themselves, and not through a module."""
    return [value for value in _reached(functions) if isinstance(value, Tensor)]


def names_used_by(*functions: Any) -> set[str]:
    """The globals and attributes that these functions name, and the functions that they refer to."""
    found = (value for value in _reached(functions) if isinstance(value, FunctionType) and not _is_library(value))
    return {name for function in found for name in _names_in(function.__code__)}


def _reached(functions: tuple[Any, ...]) -> Iterator[Any]:
    """Follows globals, closures, helper functions, containers, and the attributes that the code names."""
    seen: dict[tuple[int, Names], Any] = {}  # it holds each value, so that its id stays taken
    level: list[tuple[Any, Names]] = [(function, ()) for function in functions]
    for function in functions:  # a step that is an object, or a method of one, may reach its modules in any way
        if not isinstance(owner := getattr(function, "__self__", function), (nn.Module, FunctionType)):
            level += [(value, ()) for value in getattr(owner, "__dict__", {}).values() if callable(value)]
    for depth in range(DEPTH):
        following: list[tuple[Any, Names]] = []
        for value, names in level:
            names = _names_of(value) or names
            if depth >= INSTALLED_DEPTH and is_installed(value):
                continue
            yield value
            if not isinstance(value, nn.Module) and (key := (id(value), names)) not in seen:
                seen[key] = value
                following += [(each, names) for each in _references(value, names) if type(each) not in SKIPPED]
        level = following


def _references(value: Any, names: Names) -> Iterator[Any]:
    if isinstance(value, FunctionType):
        if not _is_library(value):
            yield from (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
            yield from map(value.__globals__.get, _names_in(value.__code__))
        for cell in value.__closure__ or ():  # a library's decorator leads back to the user's function
            with suppress(ValueError):  # an empty cell
                yield cell.cell_contents
    elif isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, (dict, list, tuple, set)):
        items = islice(value.values() if isinstance(value, dict) else value, WIDTH)
        yield from [item for item in items if callable(item) or _holds_callables(item)]
    elif isinstance(value, Mapping):
        yield from getattr(value, "__dict__", {}).values()  # such as the dict inside a UserDict
    elif not isinstance(value, Tensor):
        with suppress(AttributeError):
            yield from map(object.__getattribute__(value, "__dict__").get, names)  # no code of the user's runs
        if not isinstance(value, (type, ModuleType)) and str(type(value).__module__).partition(".")[0] not in LIBRARIES:
            methods = (inspect.getattr_static(type(value), name, None) for name in (*names, "__call__"))
            yield from (MethodType(m, value) if isinstance(m, FunctionType) else m for m in methods)


def _is_library(function: FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).partition(".")[0] in LIBRARIES


def is_installed(value: Any) -> bool:
    return isinstance(value, FunctionType) and value.__code__.co_filename.startswith(INSTALLED)


def _holds_callables(item: Any) -> bool:
    """Such as the pair of a weight and a loss."""
    values = item.values() if isinstance(item, dict) else item if isinstance(item, (list, tuple)) else ()
    return any(map(callable, islice(values, 16)))


def _names_of(value: Any) -> Names:
    if isinstance(value, functools.partial):
        return _names_of(value.func)
    function = value.__func__ if isinstance(value, MethodType) else value
    return _names_in(function.__code__) if isinstance(function, FunctionType) else ()


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> Names:
    """They include those of its comprehensions, lambdas and inner functions."""
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names_in(constant))
    return tuple(dict.fromkeys((*code.co_names, *inner)))
