"""Finding what the caller has changed in libraries: patched functions and methods, and entries in registries.

Searching every library would take longer than a small `fit`. So only the classes and modules near the objects of the
call are searched, and each is searched again only after it has changed.
"""

from __future__ import annotations

import dis
import functools
import re
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from abreast.launcher.serialization.origins import (
    ON_START,
    PLAIN,
    author,
    has_users_code,
    is_users,
    layers,
    look_up,
    namespace,
)

ALWAYS = (torch, nn, nn.functional, nn.init, nn.utils, torch.Tensor, nn.Module, torch.optim.Optimizer)
LARGEST_REGISTRY = 1000
_HEAP_TYPE = 1 << 9
_SETTERS = {"setattr", "patch"}


class Assigned(NamedTuple):
    """What the user's code may set, as far as it can be read from that code."""

    attributes: frozenset[str] = frozenset()
    keys: frozenset[str] = frozenset()


class Patch(NamedTuple):
    owner: Any
    name: str
    value: Any
    label: str
    by_user: bool


class Place(NamedTuple):
    """A library's module, class or registry. In a worker it becomes that object."""

    module: str
    path: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _at, tuple(self)


def _at(module: str, path: str) -> Any:
    found = look_up(module, path)
    return {} if found is None else found  # the library made it after its import


_STORE = re.compile(b"(?=%s)" % re.escape(bytes([dis.opmap["STORE_ATTR"]])))
_LOCALS = {code for name, code in dis.opmap.items() if "LOAD_FAST" in name}


def assigned_in(codes: Iterable[types.CodeType]) -> Assigned:
    attributes, keys = set(), set()
    for code in codes:
        words, data = {each for each in code.co_consts if type(each) is str}, code.co_code
        if not _SETTERS.isdisjoint(code.co_names):
            attributes |= {word.rpartition(".")[2] for word in words}
        if dis.opmap["STORE_SUBSCR"] in data[::2] or any("register" in name for name in code.co_names):
            keys |= words
        is_method = code.co_varnames[:1] == ("self",)
        for at in (match.start() for match in _STORE.finditer(data) if match.start() % 2 == 0):
            if data[at - 2] == dis.EXTENDED_ARG:
                attributes.add(code.co_names[data[at - 1] << 8 | data[at + 1]])
            elif not (is_method and data[at - 2] in _LOCALS):
                attributes.add(code.co_names[data[at + 1]])
    return Assigned(frozenset(name for name in attributes if not name.startswith("__")), frozenset(keys))


class _Survey(NamedTuple):
    """What one namespace held when it was last searched. It keeps none of the values alive."""

    contents: int
    changed: dict[str, bool]
    """The names of the values that are out of place, and whether the code is the user's."""
    nearby: list[str]
    """The names of its modules and classes."""
    registries: list[str]


_surveys: dict[int, _Survey] = {}


def _survey(owner: Any, table: Mapping[Any, Any], package: str) -> _Survey:
    contents = hash(tuple(map(id, table.values())))
    if (known := _surveys.get(id(owner))) is not None and known.contents == contents:
        return known
    survey = _Survey(contents, {}, [], [])
    for name, value in list(table.items()):
        kind = type(value)
        if type(name) is not str or kind in PLAIN:
            continue
        if issubclass(kind, types.ModuleType):
            survey.nearby.append(name)
        elif has_users_code(value):
            survey.changed[name] = True
        elif _is_out_of_place(owner, name, value, package):
            survey.changed[name] = False
        elif issubclass(kind, type):
            survey.nearby.append(name)
        elif issubclass(kind, Mapping) and not name.startswith("__"):
            survey.registries.append(name)
    _surveys[id(owner)] = survey
    return survey


def _is_out_of_place(owner: Any, name: str, value: Any, package: str) -> bool:
    """Whether it is another library's replacement, such as a fused kernel."""
    if type(value) is not types.FunctionType and not issubclass(type(value), type):
        return False
    others = [each for each in layers(value) if _is_foreign(author(each) or package, package)]
    # A module also holds what it imports, under its own name.
    is_method = issubclass(type(owner), type) and type(value) is types.FunctionType
    return bool(others) and (is_method or package == "torch" or value.__name__ != name)


def _is_foreign(module: str, package: str) -> bool:
    top = module.partition(".")[0]
    familiar = top in (package, "torch", "numpy", "abreast", "typing_extensions") or top in sys.stdlib_module_names
    return not familiar and module in sys.modules and module not in ON_START


@functools.lru_cache(maxsize=4096)
def _is_searched(module: object) -> bool:
    top = str(module).partition(".")[0]
    if type(module) is not str or top in sys.stdlib_module_names or top in ("abreast", "numpy", "cloudpickle"):
        return False
    return module in sys.modules and not is_users(module)


def _name_of(owner: Any) -> Any:
    return namespace(owner).get("__module__" if issubclass(type(owner), type) else "__name__")


def layer_classes() -> list[type]:
    """Those that a function might build a model from. torch's own are in `torch.nn`, which is always searched."""
    found: list[type] = [nn.Module]
    for each in found:
        found += type.__subclasses__(each)
    return [each for each in found if not str(_name_of(each)).startswith("torch.")]


def find(used: Iterable[Any], names: set[str], assigned: Assigned) -> Iterator[Patch]:
    """The patches in these classes and modules, in the modules of those classes, and in what those modules hold.

    From a module that is only named by code, it follows only the attributes that are in `names`.
    """
    seen: dict[int, int] = {}
    waiting: list[tuple[Any, int]] = [(nn, 1), *((each, 0) for each in ALWAYS)]
    for each in used:
        waiting.append((each, 0))
        for kind in each.__mro__ if issubclass(type(each), type) else ():
            waiting += [(kind, 0), (sys.modules.get(_name_of(kind)), int(kind.__module__ != "torch"))]
    for owner, reach in waiting:
        if (before := seen.get(id(owner), -1)) >= reach:
            continue
        seen[id(owner)], module, table = reach, _name_of(owner), namespace(owner)
        is_class = issubclass(type(owner), type)
        if not _is_searched(module) or (is_class and not owner.__flags__ & _HEAP_TYPE):
            continue
        survey = _survey(owner, table, module.partition(".")[0])
        for name in survey.nearby if reach else names.intersection(survey.nearby):
            waiting.append((table.get(name), 0))
        if before >= 0 or (is_class and look_up(module, owner.__qualname__) is not owner):
            continue
        prefix = f"{owner.__qualname__}." if is_class else ""
        waiting += [(base, 0) for base in owner.__bases__] if is_class else []
        for name in survey.changed.keys() | (table.keys() & assigned.attributes):
            if name in survey.changed or _is_setting(name, table[name], is_class):
                yield Patch(owner, name, table[name], f"{module}.{prefix}{name}", survey.changed.get(name, False))
        for name in survey.registries:
            waiting.append((type(table[name]), 0))
            yield from _entries(table[name], Place(module, prefix + name), assigned, seen)


def _is_setting(name: str, value: Any, in_class: bool) -> bool:
    """The user's code assigns to some attribute of this name. Sending one that it did not change does no harm."""
    if type(value) in PLAIN:
        return not name.startswith("_") and (in_class or name.isupper())
    kinds = (types.FunctionType, types.BuiltinFunctionType, functools.partial, functools.partialmethod, type)
    return issubclass(type(value), (*kinds, staticmethod, classmethod, property))


def _entries(registry: Any, place: Place, assigned: Assigned, seen: dict[int, int]) -> Iterator[Patch]:
    if id(registry) in seen:
        return
    seen[id(registry)] = 1
    if not issubclass(type(registry), dict):  # a mapping that keeps its entries in attributes
        for name, inner in namespace(registry).items():
            if issubclass(type(inner), dict):
                yield from _entries(inner, Place(place.module, f"{place.path}.{name}"), assigned, seen)
    elif 0 < dict.__len__(registry) <= LARGEST_REGISTRY:
        table = dict(dict.items(registry))  # a subclass may build its values when they are asked for
        changed = _survey_of_registry(registry, table)
        for key in changed | (table.keys() & assigned.keys):
            if key in changed or callable(table[key]):
                yield Patch(place, key, table[key], f"{place.module}.{place.path}[{key!r}]", key in changed)


_registries: dict[int, tuple[int, set[str]]] = {}


def _survey_of_registry(registry: Any, table: dict[Any, Any]) -> set[str]:
    contents = hash(tuple(map(id, table.values())))
    if _registries.get(id(registry), (None,))[0] != contents:
        parts = {key: value if type(value) is tuple else (value,) for key, value in table.items() if type(key) is str}
        _registries[id(registry)] = contents, {key for key, each in parts.items() if any(map(has_users_code, each))}
    return _registries[id(registry)][1]
