"""Pickling a function of an importable module so that it has that module's own globals in the worker.

pickle sends only a function's name, which in a worker leads to the original and not to a patch. cloudpickle sends a
copy of the globals, which parts the function from its module.
"""

from __future__ import annotations

import types
from typing import Any

from abreast.launcher.serialization.origins import cell_values, layers, look_up, signature

_ATTRIBUTES = ("__name__", "__qualname__", "__module__", "__doc__")
made: set[types.FunctionType] = set()
"""In a worker, the functions that a fresh import did not have under their names."""


def is_under_its_name(function: types.FunctionType, modules: Any) -> bool:
    """Whether its name leads to it, perhaps through decorators."""
    if function.__module__ == "__main__" or function.__module__ not in modules:
        return False
    return any(each is function for each in layers(look_up(function.__module__, function.__qualname__)))


def by_name(function: types.FunctionType, home: types.ModuleType) -> tuple[Any, ...]:
    """Its closure, defaults and attributes are left out. They follow as variables."""
    return _find_or_make, (function.__code__, home, _attributes(function), signature(function))


def by_value(function: types.FunctionType, home: types.ModuleType, cells: dict[int, Cell]) -> tuple[Any, ...]:
    """`cells` keeps a variable that two closures share as one."""
    closure = tuple(cells.setdefault(id(cell), Cell(cell)) for cell in function.__closure__ or ())
    state = {name: getattr(function, name) for name in ("__defaults__", "__kwdefaults__", "__dict__")}
    return _make, (function.__code__, home, _attributes(function), closure), state, None, None, _set_attributes


def variables_of(function: types.FunctionType) -> dict[Any, Any]:
    """What `by_name` leaves out. A cell goes by its index."""
    own = {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__, **vars(function)}
    return {**dict(cell_values(function)), **{name: value for name, value in own.items() if value is not None}}


class Cell:
    def __init__(self, cell: types.CellType) -> None:
        self._cell = cell

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return _empty_cell, (), {"cell_contents": self._cell.cell_contents}, None, None, _set_attributes
        except ValueError:
            return _empty_cell, ()


def _empty_cell() -> types.CellType:
    return types.CellType()


def _attributes(function: types.FunctionType) -> dict[str, Any]:
    return {name: getattr(function, name) for name in _ATTRIBUTES}


def _set_attributes(target: Any, values: dict[str, Any]) -> None:
    for name, value in values.items():
        setattr(target, name, value)


def _make(code: types.CodeType, home: types.ModuleType, attributes: dict[str, Any], closure: Any) -> Any:
    function = types.FunctionType(code, vars(home), None, None, closure)
    _set_attributes(function, attributes)
    return function


def _find_or_make(code: types.CodeType, home: types.ModuleType, attributes: dict[str, Any], expected: Any) -> Any:
    for fresh in layers(look_up(attributes["__module__"], attributes["__qualname__"])):
        if signature(fresh) == expected:
            return fresh
    made.add(function := _make(code, home, attributes, tuple(types.CellType() for _ in code.co_freevars)))
    return function
