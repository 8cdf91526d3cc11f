"""The Python values that say whether a buffer is set up: a flag, a cached length, a set of the lengths seen.

A write that is taken back without its mark would never be made again.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from itertools import accumulate
from operator import is_
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from abreast._torch import own_buffers
from abreast.output import here

MOST_ITEMS, MOST_DEPTH = 1024, 3
OF_EVERY_MODULE = frozenset(vars(nn.Module()))
LIBRARIES = ("abreast", "torch", "numpy", "logging", "threading", "_pytest", "unittest", "builtins")
ABSENT: Any = object()

Place = dict[Any, Any] | set[Any] | list[Any] | CellType


class Change(NamedTuple):
    place: Place
    key: Any
    old: Any
    new: Any

    @property
    def is_flag(self) -> bool:
        """A number may also be a total, which must not be taken back."""
        return type(self.new) is bool


def places(module: nn.Module, step: Any) -> list[Place]:
    """Where marks may be: in the layers' attributes, in the variables that they and the `step` name, and in those."""
    layers = [each for each in module.modules() if each is module or own_buffers(each) or not _is_librarys(type(each))]
    found: dict[int, Place] = {id(vars(layer)): vars(layer) for layer in layers}
    values = [value for layer in layers for key, value in vars(layer).items() if key not in OF_EVERY_MODULE]
    if step is not None:
        values += [step, *(getattr(kind, "forward", None) for kind in {type(layer) for layer in layers})]
    seen = set[int]()
    for _ in range(MOST_DEPTH):
        fresh = {id(value): value for value in values if id(value) not in seen}
        seen.update(fresh)
        values = []
        for value in fresh.values():
            own, inner = _parts(value)
            found.update((id(place), place) for place in own)
            values += inner
    return list(found.values())


def _parts(value: Any) -> tuple[list[Any], Iterable[Any]]:
    """The places that a value has, and the values that it leads to."""
    kind = type(value)  # isinstance would ask a proxy for its class, which may run the user's code
    if kind in (dict, set) or (kind is list and len(value) == 1):
        return [value], ()
    if kind is functools.partial:
        return [], (value.func, *value.args, *value.keywords.values())
    if kind is MethodType:
        return [], (value.__self__, value.__func__)
    if kind is FunctionType and not _is_librarys(value):
        cells, names = value.__closure__ or (), value.__globals__
        inner = [*(each for cell in cells for each in _read(cell).values()), *map(names.get, value.__code__.co_names)]
        return [names, vars(value), *cells], inner
    if not (issubclass(kind, (nn.Module, Tensor, ModuleType, type)) or _is_librarys(kind)):
        with suppress(AttributeError):  # it has slots
            return [], [object.__getattribute__(value, "__dict__")]
    return [], ()


def _is_librarys(definition: Any) -> bool:
    return str(getattr(definition, "__module__", "")).partition(".")[0] in LIBRARIES


def _read(place: Place) -> dict[Any, Any]:
    if isinstance(place, dict):
        return place.copy()
    if isinstance(place, set):
        return dict.fromkeys(place, True)
    if isinstance(place, list):
        return dict(enumerate(place[:1]))
    with suppress(ValueError):  # not assigned yet
        return {"": place.cell_contents}
    return {}


def _write(place: Place, key: Any, value: Any) -> None:
    if isinstance(place, set):
        (place.discard if value is ABSENT else place.add)(key)
    elif isinstance(place, CellType):
        place.cell_contents = value
    elif value is not ABSENT:
        place[key] = value
    elif isinstance(place, dict):
        place.pop(key, None)


def _is_mark(value: Any) -> bool:
    if type(value) is Tensor:
        return value.ndim == 0 and not value.is_floating_point()
    if issubclass(type(value), tuple):
        return all(type(each) is int for each in value[:1])
    return type(value) in (bool, int, str)


class Marks:
    """The places as a pass found them. `counters` remembers which numbers have only ever counted calls or samples."""

    def __init__(self, places: list[Place], counters: dict[Hashable, bool]) -> None:
        small = (place for place in places if isinstance(place, CellType) or len(place) <= MOST_ITEMS)
        self._found, self._counters = [(place, _read(place)) for place in small], counters
        self._latest: dict[Hashable, int] = {}

    def changes(self, after_piece: bool = False) -> list[Change]:
        return [change for change in self._changes() if not self._counts(change, after_piece)]

    def _counts(self, change: Change, after_piece: bool) -> bool:
        if type(change.new) is not int or type(change.old) is not int:
            return False
        key = id(change.place), change.key
        if after_piece or key not in self._counters:
            moved = change.new - self._latest.get(key, change.old)
            # In a layer, a cached length may well equal the number of samples.
            in_layer = isinstance(change.place, dict) and "training" in change.place
            tally = not in_layer and here.position is not None and moved == here.position.size
            self._counters[key] = self._counters.get(key, True) and (moved == 1 or tally)
            self._latest[key] = change.new
        return self._counters[key]

    def _changes(self) -> Iterator[Change]:
        for place, then in self._found:
            now = place if isinstance(place, dict) else _read(place)
            if len(now) == len(then) and all(map(is_, now.values(), then.values())):
                continue
            for key, new in list(now.items()):
                old = then.get(key, ABSENT)
                if new is old or key == "training" or not _is_mark(new):
                    continue
                if type(new) not in (int, str) or type(old) is not type(new) or new != old:
                    yield Change(place, key, old, new)


def describes(change: Change, module: nn.Module, path: str) -> bool:
    """Whether the mark is kept by the layer of the buffer at `path`, or by one around it."""
    layers = accumulate(path.split(".")[:-1], nn.Module.get_submodule, initial=module)
    return any(change.place is each for layer in layers for each in (vars(layer), *vars(layer).values()))


def undo(changes: Iterable[Change]) -> None:
    for change in changes:
        _write(change.place, change.key, change.old)


def redo(changes: Iterable[Change]) -> None:
    for change in changes:
        _write(change.place, change.key, change.new)
