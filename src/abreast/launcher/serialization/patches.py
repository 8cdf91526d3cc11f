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
from pathlib import Path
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
    classes: frozenset[str] = frozenset()
    """Those that are named in code that sets attributes."""
    keys: frozenset[str] = frozenset()
    packages: frozenset[str] = frozenset()
    """Those that it may import, and so may have asked to patch another."""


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
    found: tuple[set[str], ...] = (set(), set(), set(), set())
    everywhere, classes, keys, packages = found
    for code in codes:
        words, data = {each for each in code.co_consts if type(each) is str}, code.co_code
        attributes: set[str] = set()
        packages |= {name.partition(".")[0] for name in code.co_names}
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
        everywhere |= attributes
        classes |= {word for name in (*code.co_names, *words) for word in name.split(".") if attributes}
    return Assigned(*map(frozenset, found))


class _Survey(NamedTuple):
    """What one namespace held when it was last searched. It keeps none of the values alive."""

    contents: int
    changed: dict[str, str]
    """The names of the values that are out of place, and the package of their code, or "" for the user's."""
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
            survey.changed[name] = ""
        elif (other := _other_package(value, package)) and _has_its_own(owner, name):
            survey.changed[name] = other
        elif issubclass(kind, type):
            survey.nearby.append(name)
        elif issubclass(kind, Mapping) and not name.startswith("__"):
            survey.registries.append(name)
    _surveys[id(owner)] = survey
    return survey


def _other_package(value: Any, package: str) -> str:
    """The library that a function or a class is from, unless its code is to be expected in `package`."""
    if type(value) is types.FunctionType or issubclass(type(value), type):
        for module in filter(None, map(author, layers(value))):
            top = module.partition(".")[0]
            familiar = top in (package, "torch", "numpy", "abreast") or top in sys.stdlib_module_names
            if not familiar and module in sys.modules and module not in ON_START:
                return top
    return ""


def _has_its_own(owner: Any, name: str) -> bool:
    """Whether another library's code under this name replaces something, as a fused kernel does, and is no import."""
    if issubclass(type(owner), type):
        if any(name in namespace(base) for base in owner.__mro__[1:]):
            return True
    elif any(owner is each for each in ALWAYS):
        return not name.startswith("_")
    return name in _defined_in(str(namespace(sys.modules.get(_name_of(owner))).get("__file__")))


@functools.cache
def _defined_in(file: str) -> set[str]:
    try:
        return set(re.findall(r"(?:\n|\n    )(?:def|class) (\w+)", Path(file).read_text(errors="replace")))
    except OSError:
        return set()


@functools.lru_cache(maxsize=4096)
def _is_searched(module: object) -> bool:
    top = str(module).partition(".")[0]
    if type(module) is not str or top in sys.stdlib_module_names or top in ("abreast", "numpy", "cloudpickle"):
        return False
    return module in sys.modules and not is_users(module)


def _name_of(owner: Any) -> Any:
    return namespace(owner).get("__module__" if issubclass(type(owner), type) else "__name__")


def layer_classes() -> list[type]:
    """Those that a function might build a model from, without the many that torch has for its own purposes."""
    found: list[type] = [nn.Module]
    for each in found:
        found += type.__subclasses__(each)
    return [each for each in found if (name := str(_name_of(each)))[:6] != "torch." or name[6:17] == "nn.modules."]


def find(used: list[Any], names: set[str], assigned: Assigned) -> Iterator[Patch]:
    """The patches in these classes and modules, in the modules of those classes, and in what those modules hold.

    From a module that is only named by code, it follows only the attributes that are in `names`.
    """
    seen: dict[int, int] = {}
    waiting: list[tuple[Any, int]] = [(each, 0) for each in ALWAYS]
    waiting += [(each, 0) for each in used]
    kinds = {id(kind): kind for each in used if issubclass(type(each), type) for kind in each.__mro__}
    waiting += [(sys.modules.get(name), int(name != "torch")) for name in set(map(_name_of, kinds.values()))]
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
        waiting += [(base, 0) for base in owner.__bases__] if is_class else []
        suspects = {name for name, package in survey.changed.items() if not package or package in assigned.packages}
        if not is_class or owner.__name__ in assigned.classes:
            suspects |= {
                name for name in table.keys() & assigned.attributes if _is_setting(name, table[name], is_class)
            }
        if before >= 0 or not (suspects or survey.registries):
            continue
        if is_class and look_up(module, owner.__qualname__) is not owner:
            continue
        prefix = f"{owner.__qualname__}." if is_class else ""
        for name in suspects:
            yield Patch(owner, name, table[name], f"{module}.{prefix}{name}", survey.changed.get(name) == "")
        for name in survey.registries:
            waiting.append((type(table[name]), 0))
            yield from _entries(table[name], Place(module, prefix + name), assigned, seen)


def _is_setting(name: str, value: Any, in_class: bool) -> bool:
    """The user's code assigns to some attribute of this name. Sending one that it did not change does no harm."""
    if type(value) in PLAIN:
        return not name.startswith("_") and (in_class or name.isupper())
    if name.startswith("__") and type(value) is not types.FunctionType:
        return False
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
            if key in changed or callable(table[key]) or (type(table[key]) in PLAIN and place.path.isupper()):
                yield Patch(place, key, table[key], f"{place.module}.{place.path}[{key!r}]", key in changed)


_registries: dict[int, tuple[int, set[str]]] = {}


def _survey_of_registry(registry: Any, table: dict[Any, Any]) -> set[str]:
    contents = hash(tuple(map(id, table.values())))
    if _registries.get(id(registry), (None,))[0] != contents:
        parts = {key: value if type(value) is tuple else (value,) for key, value in table.items() if type(key) is str}
        _registries[id(registry)] = contents, {key for key, each in parts.items() if any(map(has_users_code, each))}
    return _registries[id(registry)][1]
