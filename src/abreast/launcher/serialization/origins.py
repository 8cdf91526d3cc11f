"""Whose code an object is, the user's or a library's, and how to recognise it in another process."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

PLAIN = (type(None), bool, int, float, complex, str, bytes)
_STANDARD = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
_LIBRARIES = tuple(os.path.join(each, "") for each in (str(Path(__file__).parents[2]), *_STANDARD))


def _imported_on_start() -> frozenset[str]:
    """What came in with Python or with torch, as through sitecustomize. The fork server has it too."""
    names = list(sys.modules)  # in the order in which their imports ended
    first = next(index for index, name in enumerate(names) if name.startswith("torch."))
    early = names[: names.index("site")] if "site" in names else []
    return frozenset({*early, *names[first : names.index("torch")]} - {"__main__"})


ON_START = _imported_on_start()


def is_users(module: object) -> bool:
    """Whether the module of that name is the script, or in a file that is not installed."""
    if module == "__main__" or module not in sys.modules:
        return True
    file = namespace(sys.modules[str(module)]).get("__file__")
    return isinstance(file, str) and _is_users_file(file, str(module))


@functools.cache
def _is_users_file(file: str, module: str) -> bool:
    package = module.partition(".")[0]
    if (
        file.startswith(_LIBRARIES)
        or "-packages" + os.sep in file
        or module in ON_START
        or package in ("torch", "numpy")
    ):
        return False
    # As by pip's --target. An editable install is not, since it is mostly the user's own project.
    tops = (path for path in (Path(file), *Path(file).parents) if path.stem == package)
    return not any(top.name in _installed_in(top.parent) for top in tops)


@functools.cache
def _installed_in(folder: Path) -> set[str]:
    names = set()
    for record in folder.glob("*.dist-info/RECORD"):
        with contextlib.suppress(OSError):
            names |= {line.split(",")[0].split("/")[0] for line in record.read_text(errors="replace").splitlines()}
    return names


def namespace(value: Any) -> Any:
    """Like `vars`, but it runs no code of a lazy module or a proxy."""
    try:
        return (type if issubclass(type(value), type) else object).__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}


def home_of(function: types.FunctionType) -> types.ModuleType | None:
    """The module whose globals the function has. `__module__` may be copied from a function that it wraps."""
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    return module if namespace(module) is function.__globals__ else None


def look_up(module: str, qualname: str) -> Any:
    found: Any = sys.modules.get(module) or importlib.import_module(module)
    for name in qualname.split("."):
        found = namespace(found).get(name)
    return found


def is_named(definition: Any) -> bool:
    """Whether a class or a function is what its module and name lead to."""
    module = definition.__module__
    return type(module) is str and module in sys.modules and look_up(module, definition.__qualname__) is definition


def cell_values(function: types.FunctionType) -> Iterator[tuple[int, Any]]:
    for index, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # an empty cell
            yield index, cell.cell_contents


def layers(value: Any) -> list[Any]:
    """The value and the callables that it wraps, outermost first."""
    found = [value]
    for each in found:
        kind, inner = type(each), []
        if kind is types.FunctionType:
            inner = [held for _, held in cell_values(each) if type(held) is types.FunctionType]
        elif issubclass(kind, (classmethod, staticmethod, types.MethodType)):
            inner = [each.__func__]
        elif issubclass(kind, property):
            inner = [each.fget, each.fset]
        elif issubclass(kind, (functools.partial, functools.partialmethod, functools.cached_property)):
            inner = [each.func]
        if callable(each) and not issubclass(kind, type):
            inner.append(namespace(each).get("__wrapped__"))
        for held in inner:
            if held is not None and len(found) < 16 and not any(held is other for other in found):
                found.append(held)
    return found


def author(value: Any) -> str | None:
    """The name of the module that has the code of a function, a class, or an object's class."""
    kind = type(value)
    if kind is types.FunctionType:
        name = value.__globals__.get("__name__")
    else:
        name = namespace(value if issubclass(kind, type) else kind).get("__module__")
    return name if type(name) is str else None


def has_users_code(value: Any) -> bool:
    return any((name := author(each)) in sys.modules and is_users(name) for each in layers(value))


def signature(value: Any) -> tuple[Any, ...]:
    """Equal for a value and for what a fresh import makes in its place. It says nothing of contents."""
    return tuple(map(_signature, layers(value)))


def _signature(value: Any) -> Any:
    kind = type(value)
    if kind is types.FunctionType:
        return author(value), value.__code__.co_name, value.__code__.co_firstlineno
    if issubclass(kind, type):
        return author(value), value.__qualname__
    if kind is types.GeneratorType:  # one that has run cannot be made again
        return value.__qualname__, getattr(value.gi_frame, "f_lasti", None)
    return kind.__qualname__, tuple(value.shape) if kind in (Tensor, np.ndarray) else ()


def codes_in(code: types.CodeType) -> list[types.CodeType]:
    """The code, and that of the functions, classes and comprehensions inside it."""
    codes = [code]
    for each in codes:
        codes += [constant for constant in each.co_consts if type(constant) is types.CodeType]
    return codes
