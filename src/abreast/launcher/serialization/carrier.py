"""Sending along with a call what its code would find in the caller: globals, class attributes, patches and hooks.

The pickler shows the carrier each function, class and module that it meets. The carrier is itself the payload's last
part, and is pickled as the variables that those lead to. So a variable and the model share what they shared in the
caller. Pickling the variables meets more code, and it goes on until nothing is new.
"""

from __future__ import annotations

import argparse
import dis
import enum
import functools
import importlib
import math
import operator
import sys
import threading
import types
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from torch import nn

from abreast import _torch
from abreast.errors import SetupError
from abreast.launcher.serialization import decorated, functions, origins, patches, sources
from abreast.launcher.serialization.origins import PLAIN, is_named, is_users, namespace, signature
from abreast.launcher.serialization.probe import Probe, TooLarge
from abreast.launcher.serialization.variables import REMEDY, Names, Unsent, Variable, length, members_of, take_over

HOOKS, KEY = "torch's global hooks", "A variable of the program's modules"
SMALL = 1 << 16
"""A global that no code names is sent if it has at most these bytes, since code may still look it up by a string."""
DEEPEST = 6
_LOOKS_UP = frozenset(("getattr", "vars", "globals", "eval", "__dict__", "import_module", "modules"))
_DESCRIPTORS = (types.MemberDescriptorType, types.GetSetDescriptorType)


def with_carrier(parts: Mapping[str, Any]) -> dict[str, Any]:
    """The parts to serialize. A worker that has loaded them passes them to `unpack`."""
    model = parts.get("model")
    return {**parts, HOOKS: _torch.global_hooks(), KEY: Carrier(isinstance(model, (nn.Module, Mapping)))}


def unpack(parts: dict[str, Any]) -> None:
    """Takes out what `with_carrier` added, and gives this process the caller's variables and hooks."""
    take_over(parts.pop(KEY))
    _torch.set_global_hooks(parts.pop(HOOKS))


class Carrier:
    def __init__(self, has_model: bool) -> None:
        self._has_model = has_model
        """Without one, the workers may build theirs from any layer."""
        self._sources = sources.users_sources()
        self.by_value = sources.not_to_import(self._sources)
        """The names of the modules that workers must not import."""
        running = sources.code_of_script()
        self._assigned = _assigned(frozenset((*self._sources.values(), *running)))
        self._met: dict[int, Any] = {}
        self._cells: dict[int, functions.Cell] = {}
        self._code: list[types.CodeType] = []  # of the user's functions that were met
        self._names: set[str] = set()  # that this code uses
        self._used: set[str] = set()  # the user's modules that were met in any way
        self._held: dict[str, types.ModuleType] = {}  # those that were met as objects
        self._searched: set[str] = set()  # those in which code looks up names that it computes
        self._libraries: list[Any] = []
        self._waiting: list[tuple[Any, Any, Any, str]] = []
        self._sent: set[tuple[Any, Any]] = set()
        self._patches: dict[int, Any] = {}
        self._surveyed = -1, -1

    def program(self) -> sources.Program:
        return sources.Program.of(self._used, self._sources, self.by_value)

    def reduction(self, obj: Any, pickler: Any) -> tuple[Any, ...] | None:
        """Notes an object that is being pickled. Returns its `__reduce__` value, or None to leave that to others."""
        kind = type(obj)
        if obj is self or kind is _Rest:
            pickler.sharing = True  # a large global is then in memory once
            return operator.add, self._next_batch()
        self._met[id(obj)] = obj
        if kind is types.FunctionType:
            self._meet_function(obj, pickler)
        elif issubclass(kind, type):
            self._meet_class(obj)
        elif issubclass(kind, types.ModuleType):
            if (name := namespace(obj).get("__name__")) in self._sources:
                self._held[name] = obj
                self._used.add(name)
            else:
                self._libraries.append(obj)
        elif callable(obj) and (wrapped := namespace(obj).get("__wrapped__")):  # as by functools.cache
            self._waiting.append((None, None, wrapped, ""))
        if callable(obj) and (id(obj), None) not in self._sent and (kept := decorated.kept_by(obj)):
            self._wait(obj, None, kept, "")
        if (reduced := self._reduce(obj)) and kind is types.FunctionType and self._how(obj) == "value":
            pickler.definitions[id(obj)] = obj  # so that it comes back as itself
        return reduced

    def _reduce(self, obj: Any) -> tuple[Any, ...] | None:
        if type(obj) is types.FunctionType:
            how, home = self._how(obj), origins.home_of(obj)
            if how == "name":
                return functions.by_name(obj, _Module(home))  # type: ignore[arg-type]
            if how == "value":
                return functions.by_value(obj, _Module(home), self._cells)  # type: ignore[arg-type]
        elif type(obj) is types.ModuleType and obj.__name__ in self._sources:
            return importlib.import_module, (obj.__name__,)
        return None

    def _how(self, function: types.FunctionType) -> str:
        """By "name" or by "value", as functions.py does it, or as "pickle" or "cloudpickle" does."""
        home = origins.home_of(function)
        if home is None or home.__name__ == "__main__" or home.__name__ in self.by_value:
            return "cloudpickle"
        if not is_users(home.__name__):
            # In the worker its name may lead to a patch, or to the original of one.
            patched = id(function) in self._patches or function.__name__ in self._assigned.attributes
            if not patched and not is_users(function.__module__) and is_named(function):
                return "pickle"
        elif home.__name__ not in self._sources:
            return "pickle"
        named = function.__module__ not in self.by_value and functions.is_under_its_name(function, sys.modules)
        return "name" if named else "value"

    # What code leads to

    def _meet_function(self, function: types.FunctionType, pickler: Any) -> None:
        how, module = self._how(function), origins.author(function)
        if how == "name":
            self._used.add(function.__module__)
            label = f"{function.__module__}.{function.__qualname__}"
            for name, value in functions.variables_of(function).items():
                own = f"'s variable {function.__code__.co_freevars[name]}" if type(name) is int else f".{name}"
                self._wait(function, name, value, label + own)
        if not is_users(module) and how != "cloudpickle":
            self._libraries.append(sys.modules.get(str(module)))
            return
        names, own_globals = _names_in(function.__code__)
        self._code.append(function.__code__)
        self._names |= names
        # They may be imported inside the function.
        package = function.__globals__.get("__package__") or ""
        for name in names:
            for each in (name, f"{package}.{name}", f"{package.rpartition('.')[0]}.{name}"):
                if each in self._sources and name not in own_globals:
                    self._held[each] = self._sources[each].module
        if "import_module" in names:  # as in import_module(f"models.{name}")
            starts = tuple(name for name in names if name.endswith("."))
            for each in (each for each in self._sources if each in names or each.startswith(starts)):
                self._held[each] = self._sources[each].module
                self._searched.add(each)
        home = origins.home_of(function)
        if not _LOOKS_UP.isdisjoint(names):
            held = (function.__globals__.get(name) for name in own_globals)
            self._searched |= {each.__name__ for each in held if type(each) is types.ModuleType}
            if home and module in self._sources and names & {"globals", "eval", "modules"}:
                self._held[module] = home
                self._searched.add(module)
        if home is None or module not in self._sources:
            return
        self._used.add(module)
        if how == "cloudpickle":  # it sends the globals, and they go into the module
            pickler.globals_ref[id(function.__globals__)] = _Globals(_Module(home))
            return
        for name in own_globals & vars(home).keys():
            if not _is_reserved(name):
                self._wait(home, name, vars(home)[name], f"{module}.{name}")

    def _meet_class(self, kind: type) -> None:
        if kind.__module__ not in self._sources or kind.__module__ in self.by_value or not is_named(kind):
            self._libraries.append(kind)
            return
        self._used.add(kind.__module__)
        self._waiting += [(None, None, each, "") for each in (*kind.__bases__, type(kind))]
        self._waiting.append((kind, None, Names(kind, list(vars(kind))), ""))
        for name, value in vars(kind).items():
            is_code = origins.has_users_code(value) and type(value) is not kind
            internal = _is_reserved(name) or name == "_abc_impl" or type(value) in _DESCRIPTORS
            generated = issubclass(kind, (enum.Enum, tuple))
            if is_code or not (internal or generated):
                self._wait(kind, name, value, f"{kind.__module__}.{kind.__qualname__}.{name}")

    def _wait(self, owner: Any, name: Any, value: Any, label: str) -> None:
        if (id(owner), name) not in self._sent:
            self._sent.add((id(owner), name))
            self._waiting.append((owner, name, value, label))

    # The variables

    def _next_batch(self) -> tuple[Any, ...]:
        for module_name, module in list(self._held.items()):
            self._used.add(module_name)
            for name, value in list(vars(module).items()):
                if (name in self._names or module_name in self._searched) and not _is_reserved(name):
                    self._wait(module, name, value, f"{module_name}.{name}")
        # Code comes first, since what becomes of a variable depends on the functions that set it.
        waiting = [each for each in self._waiting if callable(each[2]) or type(each[2]) is types.ModuleType]
        taken = set(map(id, waiting := waiting or self._waiting))
        self._waiting = [each for each in self._waiting if id(each) not in taken]
        batch = [self._variable(*each) for each in waiting] or [*self._unnamed_globals(), *self._library_patches()]
        return (batch, _Rest()) if batch else ([], [])

    def _variable(self, owner: Any, name: Any, value: Any, label: str) -> Any:
        if type(value) is decorated.Kept:
            sendable = [entry for entry in value.entries if self._packed(entry, "", "keep", depth=DEEPEST) is entry]
            return value._replace(entries=sendable) if sendable or not value.entries else Variable({}, "", None)
        if name is None:  # it only has to be met
            return value if owner is not None else Variable({}, "", self._packed(value, label, "keep"))
        is_module = type(owner) is types.ModuleType
        if is_module and (place := self._in_library(owner, value)):
            return Variable(_Module(owner), name, place)
        if is_module and type(value) is bool and self._guards_unsent(owner, name):
            return Variable({}, "", None)
        # Code that looks a name up may never ask for this one.
        needed = not is_module or name in self._names
        packed = self._packed(value, label, "refuse" if needed else "keep", name=name)
        if type(packed) is Unsent and is_module and owner.__name__ in self.by_value and needed:
            raise SetupError(f"{label} cannot be sent to another process ({packed.reason}). {REMEDY}")
        return Variable(_Module(owner) if is_module else owner, name, packed)

    def _guards_unsent(self, module: types.ModuleType, flag: str) -> bool:
        """Whether the flag is set together with a global that stays behind, as after opening it on first use."""
        together = (_globals_set_by(code) for code in self._code if flag in _names_in(code)[1])
        others = (vars(module).get(name) for names in together if flag in names for name in names)
        return any(type(self._packed(value, "", "keep")) is Unsent for value in others)

    def _in_library(self, module: types.ModuleType, value: Any) -> patches.Place | None:
        """Where a library has an object that the module imported from it. A copy would not be the library's own."""
        if type(value) in PLAIN or issubclass(type(value), (type, types.FunctionType, types.ModuleType)):
            return None
        for home, _, name in (each.rpartition(".") for each in self._sources[module.__name__].imports):
            if namespace(library := sys.modules.get(home)).get(name) is value and not is_users(home):
                self._libraries.append(library)
                return patches.Place(home, name)
        return None

    def _unnamed_globals(self) -> Iterator[Variable]:
        for module_name, module in list(self._held.items()):
            for name, value in list(vars(module).items()):
                is_code = issubclass(type(value), (type, types.FunctionType, types.ModuleType))
                if is_code or _is_reserved(name) or {(id(module), name), (module_name, name)} & self._sent:
                    continue
                if self._in_library(module, value):
                    continue
                self._sent.add((module_name, name))  # code that is met later may still name it
                yield Variable(_Module(module), name, self._packed(value, f"{module_name}.{name}", "keep", SMALL))

    def _library_patches(self) -> Iterator[Variable]:
        if self._surveyed == (size := (len(self._libraries), len(self._names))):
            return
        self._surveyed = size
        used = self._libraries if self._has_model else [*self._libraries, *patches.layer_classes()]
        for patch in list(patches.find(used, self._names, self._assigned)):
            if (patch.label, None) not in self._sent:
                self._sent.add((patch.label, None))
                self._patches.update((id(each), each) for each in origins.layers(patch.value))
                packed = self._packed(patch.value, patch.label, "refuse" if patch.by_user else "warn")
                owner = _Module(patch.owner) if issubclass(type(patch.owner), types.ModuleType) else patch.owner
                yield Variable(owner, patch.name, packed)

    def _packed(
        self, value: Any, label: str, otherwise: str, limit: float = math.inf, name: Any = None, depth: int = 0
    ) -> Any:
        """The value if it can be sent, and otherwise an `Unsent` with those of its members that can."""
        if (type(value) in PLAIN and limit == math.inf) or self._is_safe(value):
            return value
        probe = Probe(self._is_safe, self._reduce, limit)
        try:
            probe.run(value)
        except TooLarge:
            return Unsent(label, (signature(value), length(value)), "", "delete")
        except Exception as error:
            reason = f"it is a {type(value).__name__}: {error}"
        else:
            return value
        if otherwise == "refuse" and any(_fills(code, name, depth > 0) for code in self._code):
            otherwise = "keep"
        members = None
        if _has_members(value) and depth < DEEPEST:
            is_object = not issubclass(type(value), (dict, list, tuple))
            members = {
                key: self._packed(
                    item, label + (f".{key}" if is_object else f"[{key!r}]"), otherwise, limit, name, depth + 1
                )
                for key, item in members_of(value)
                if self._packed(key, "", "keep", depth=DEEPEST) is key
            }
        # The worker's own has the same code, and that code has variables too.
        code = [each for each in (type(value), *origins.layers(value)[1:]) if self._is_safe(each)]
        self._waiting += [(None, None, each, "") for each in code if origins.has_users_code(each)]
        if type(value) is types.FunctionType and self._how(value) == "value":
            self._meet_function(value, None)
        return Unsent(label, signature(value), reason, otherwise, members)

    def _is_safe(self, obj: Any) -> bool:
        """Whether it is certain to pickle: it has done so, or it goes by name."""
        kind = type(obj)
        if id(obj) in self._met:
            return True
        if kind is types.FunctionType:
            return self._how(obj) in ("name", "pickle")
        if issubclass(kind, type):
            return obj.__module__ != "__main__" and obj.__module__ not in self.by_value and is_named(obj)
        return kind is types.CodeType or (kind is types.ModuleType and obj is sys.modules.get(obj.__name__))


class _Rest:
    """The variables that are found by the time it is pickled."""


class _Module:
    """A module as the owner of a variable, which does not make all its globals needed."""

    def __init__(self, module: Any) -> None:
        self._name = module.__name__

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (self._name,)


class _Globals:
    def __init__(self, module: _Module) -> None:
        self._module = module

    def __reduce__(self) -> tuple[Any, ...]:
        return vars, (self._module,)


def _is_reserved(name: str) -> bool:
    return (name.startswith("__") and name.endswith("__")) or not name.isidentifier()


def _has_members(value: Any) -> bool:
    """A library's object, such as a connection, is kept whole."""
    kind = type(value)
    holders = (dict, nn.Module, types.SimpleNamespace, argparse.Namespace, threading.local, ContextVar)
    if kind in (list, tuple) or issubclass(kind, holders):
        return True
    return is_users(kind.__module__) and not issubclass(kind, type) and type(namespace(value)) is dict


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """All the names that a function uses, with strings that may be names; and those of them that are its globals."""
    codes = origins.codes_in(code)
    names = {name for each in codes for name in each.co_names}
    strings = {text for each in codes for text in each.co_consts if type(text) is str and len(text) < 80}
    steps = (step for each in codes for step in dis.get_instructions(each))
    own = frozenset(step.argval for step in steps if step.opname.endswith(("_GLOBAL", "LOAD_NAME")))
    return frozenset(names if _LOOKS_UP.isdisjoint(names) else names | strings), own


@functools.lru_cache(maxsize=4096)
def _globals_set_by(code: types.CodeType) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_GLOBAL"}


def _fills(code: types.CodeType, name: Any, inside: bool) -> bool:
    """Whether the function sets the variable, or something inside it, as one does that opens a file on first use."""
    if name not in _names_in(code)[0] and name not in code.co_freevars:
        return False
    steps = [step for each in origins.codes_in(code) for step in dis.get_instructions(each)]
    if any(step.opname.startswith("STORE_") and step.opname != "STORE_FAST" and step.argval == name for step in steps):
        return True
    return inside and any(
        step.opname in ("STORE_SUBSCR", "STORE_ATTR") or step.argval in ("setdefault", "append") for step in steps
    )


@functools.lru_cache(maxsize=4)
def _assigned(program: frozenset[sources.Source | types.CodeType]) -> patches.Assigned:
    each = [_assigned_by(part) for part in program]
    return patches.Assigned(*(frozenset().union(*sets) for sets in zip(*each, strict=True)))


@functools.lru_cache(maxsize=4096)
def _assigned_by(part: sources.Source | types.CodeType) -> patches.Assigned:
    return patches.assigned_in(part.codes if isinstance(part, sources.Source) else origins.codes_in(part))
