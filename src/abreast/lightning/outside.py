"""Noticing what a step changes outside its module. That is not recorded, so each piece and each probe changes it."""

from __future__ import annotations

import functools
import io
import os
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor

from abreast.lightning.attributes import is_helper, is_scheduler
from abreast.lightning.checks import functions_of, names_in, own_classes
from abreast.lightning.reading import variables_of

DEEPEST, LARGEST_DICT = 2, 64
"""How far into a variable counters are looked for. A larger dict holds data."""
FILES = {io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom}
WRITERS = ("open", "save", "write_", "to_csv")
_opened: ContextVar[dict[str, bool] | None] = ContextVar("opened", default=None)


class Outside:
    """The globals, closure variables, class attributes, attributes of the data module and files that its code names."""

    def __init__(self, module: Any, datamodule: Any) -> None:
        names, holders = names_in(module), {base.__name__: base for base in own_classes(module)}
        holders |= {} if datamodule is None else {"datamodule": datamodule}
        self._module = module
        self._functions = [each for each in functions_of(module) if any(map(_may_count, variables_of(each).values()))]
        self._attributes = [
            (f"{label}.{name}", vars(holder), name)
            for label, holder in holders.items()
            for name in names.intersection(vars(holder))
            if _may_count(vars(holder)[name])
        ]
        if any(name.startswith(WRITERS) for name in names):
            _follow_opening()

    def _variables(self) -> dict[str, Any]:
        found = {name: value for function in self._functions for name, value in variables_of(function).items()}
        found |= {label: holder.get(name) for label, holder, name in self._attributes}
        return found | {f"self.{name}": each for name, each in vars(self._module).items() if type(each) in FILES}

    def _counts(self) -> dict[str, Any]:
        return dict(pair for name, value in self._variables().items() for pair in _counts(name, value))

    @contextmanager
    def watching(self, changed: dict[str, bool]) -> Iterator[None]:
        """Fills in `Record.outside` with what the code inside changes."""
        before, token = self._counts(), _opened.set(changed)
        try:
            yield
        finally:
            _opened.reset(token)
        for name, now in self._counts().items():
            if (old := before.get(name)) and abs(now - old) > 0:  # what starts from 0 may be a cache being filled
                changed[name] = False


def _may_count(value: Any) -> bool:
    return not isinstance(value, (ModuleType, FunctionType, type))


def _counts(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The numbers, lengths of lists and positions in files that this value holds."""
    if type(value) in (int, float) or (type(value) is Tensor and not value.ndim and value.is_cpu):
        yield name, value.item() if isinstance(value, Tensor) else value
    elif isinstance(value, (list, deque)):
        yield name, len(value)
    elif type(value) in FILES:
        with suppress(OSError, ValueError):  # it is a terminal, or closed
            yield name, value.tell() if value.writable() else 0
    elif depth < DEEPEST and isinstance(value, dict) and len(value) <= LARGEST_DICT:
        for key, each in list(value.items()):
            yield from _counts(f"{name}[{key!r}]", each, depth + 1)
    elif depth < DEEPEST and is_helper(value) and not is_scheduler(value):
        for key, each in list(vars(value).items()):
            yield from _counts(f"{name}.{key}", each, depth + 1)


@functools.cache
def _follow_opening() -> None:
    """An audit hook cannot be removed, so it is added only for a module that seems to write files."""

    def hook(event: str, arguments: Any) -> None:
        if event == "open" and (opened := _opened.get()) is not None:
            path, mode, _ = arguments
            if mode in ("w", "a") and not isinstance(path, int) and path != os.devnull:
                opened[f"the file {os.fsdecode(path)}"] = mode == "a"

    sys.addaudithook(hook)
