"""The mutable objects that a call can reach, each with its contents and with a path that finds it in another process.

A worker's objects are unpickled copies of the caller's, so the same path leads to the copy and to the original.
"""

from __future__ import annotations

import functools
import logging
import math
import random
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from itertools import islice
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from abreast import _torch
from abreast.collector import collector_paused
from abreast.handback import fingerprints
from abreast.launcher.serialization.origins import is_users
from abreast.optim.wrappers import layers_of
from abreast.rng import GENERATORS, generator_state
from abreast.update.watch.holdings import is_metric

WIDTH, MOST_NODES = 64, 50_000
"""How many items of the data's containers are entered, and how many objects in one walk."""
ATOMS = frozenset({str, bytes, int, float, complex, bool, type(None), torch.dtype, torch.device, range, CodeType})
_CONSTANTS = (
    np.generic,
    Enum,
    BuiltinFunctionType,
    weakref.ref,
    *weakref.ProxyTypes,
    logging.Logger,
    random.SystemRandom,
)
_OURS_TO_ENTER = tuple(
    f"abreast.{name}"
    for name in ("callbacks.base", "data.wrappers", "optim.schedules", "metrics", "history", "lightning.hooks")
)
OPTIMIZER_STATE = ("param_groups", "state", "defaults", "step")
_CONTAINERS = (OrderedDict, dict, list, deque, set, tuple)
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
}

Part = Literal["attributes", "variables", "mapping", "sequence", "set", "array", "generator", "pickle", "fixed"]
"""What of an object a node stands for. A "fixed" one is only referred to: it cannot change, or is the state's."""
HASHED = ("array", "generator", "pickle")
Link = tuple[Literal["attribute", "item", "position", "own"], Any]
Path = tuple[Link, ...]


@dataclass(eq=False, slots=True)
class Node:
    value: Any
    part: Part
    parent: Node | None
    links: Path
    """From the parent's value to this one."""
    label: str
    """A new name, or if it starts with "." or "[" what extends the parent's."""
    side: str
    """Who reaches it first: "callbacks", "stateful", "order", "model", "samples", "shards" or "step"."""
    keys: tuple[str, ...] = ()
    """For "variables", those that are watched."""
    before: Any = None

    def path(self) -> Path:
        return tuple(link for node in reversed(list(self.ancestry())) for link in node.links)

    def ancestry(self) -> Iterator[Node]:
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent

    def name(self) -> str:
        name = ""
        for node in self.ancestry():
            name = node.label + name
            if node.label and node.label[0] not in ".[":
                break
        return name

    def read(self) -> Any:
        if self.part == "array":
            return fingerprints.of_array(self.value, self.side in ("order", "samples", "shards"))
        if self.part in ("generator", "pickle"):
            is_generator = self.part == "generator"
            return fingerprints.of_pickle(generator_state(self.value) if is_generator else self.value)
        return contents(self.value, self.part, self.keys)


def contents(value: Any, part: Part, keys: Iterable[str] = ()) -> Any:
    """A shallow copy. It runs no code of the user's."""
    if part == "attributes":
        return attributes(value)
    if part == "variables":
        return {key: value[key] for key in keys if key in value}
    if part == "mapping":
        return dict(base_of(value).items(value))
    return list(base_of(value).__iter__(value)) if part in ("sequence", "set") else None


def base_of(container: Any) -> Any:
    if (own := type(container)) in _CONTAINERS:
        return own
    return next(kind for kind in _CONTAINERS if issubclass(own, kind))


def attributes(value: Any) -> dict[str, Any]:
    kind = type(value)
    if issubclass(kind, type):
        return {key: item for key, item in vars(value).items() if not key.startswith(("__", "_abc"))}
    found = {}
    with suppress(AttributeError):
        found = dict(object.__getattribute__(value, "__dict__"))
    for key in ("cell_contents",) if kind is CellType else _slots(kind):
        with suppress(AttributeError, ValueError):  # it is empty
            found[key] = object.__getattribute__(value, key)
    if issubclass(kind, nn.Module):
        found["__class__"] = kind  # a parametrization changes it
    return found


def _slots(kind: type) -> list[str]:
    if not hasattr(kind, "__slots__"):
        return []
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return [key for key, member in members if type(member) is MemberDescriptorType]


def write(value: Any, part: Part, wanted: Any, keys: Iterable[str] = ()) -> None:
    """Gives the object the `contents` that are wanted, past any `__setattr__` or `__setitem__` of its own."""
    if part in ("attributes", "variables"):
        now, slots = contents(value, part, keys), ("cell_contents", "__class__", *_slots(type(value)))
        for key in now.keys() - wanted.keys():
            if part == "variables":
                del value[key]
            else:
                (type if isinstance(value, type) else object).__delattr__(value, key)
        for key, item in wanted.items():
            if key in now and now[key] is item:
                continue
            if part == "variables":
                value[key] = item
            elif isinstance(value, type):
                type.__setattr__(value, key, item)
            elif key in slots:
                object.__setattr__(value, key, item)
            else:
                vars(value)[key] = item
        return
    base = base_of(value)
    base.clear(value)
    if part == "mapping":
        for key, item in wanted.items():
            base.__setitem__(value, key, item)
    else:
        (base.update if part == "set" else base.extend)(value, wanted)


def follow(value: Any, path: Path) -> Any:
    """Raises LookupError or AttributeError where this process's objects have no such place."""
    for kind, key in path:
        if kind == "own":
            value = getattr(_torch, key)(value)
        elif kind == "position":
            value = list(dict.values(value))[key]
        elif kind == "item":
            value = contents(value, "variables", [key])[key] if isinstance(value, dict) else value[key]
        else:
            own = getattr(value, "__dict__", {})
            value = own[key] if key in own else getattr(value, key)
    return value


@functools.lru_cache(maxsize=1024)
def is_library(module: object) -> bool:
    """By the same line as on the way out, so that the variables which workers are sent can come back."""
    return not is_users(module)


def is_abreasts(value: Any) -> bool:
    """Such as a Run or a built-in callback, which holds nothing of the user's that its `state_dict` lacks."""
    module = str(type(value).__module__)
    return module.startswith("abreast.") and not module.startswith(_OURS_TO_ENTER) and not isinstance(value, nn.Module)


@functools.lru_cache(maxsize=4096)
def words_in(code: CodeType) -> tuple[str, ...]:
    """The globals and attributes that the code and its inner functions name, also as text for `setattr`."""
    texts = [text for text in code.co_consts if type(text) is str and text.isidentifier()]
    inner = [word for each in code.co_consts if type(each) is CodeType for word in words_in(each)]
    return tuple(dict.fromkeys((*code.co_names, *texts, *inner)))


@functools.lru_cache(maxsize=256)
def _methods(kind: type) -> list[tuple[str, FunctionType]]:
    members = (item for base in kind.__mro__ if base is not nn.Module for item in vars(base).items())
    found = ((name, member.fset if type(member) is property else member) for name, member in members)
    return [(name, member) for name, member in found if type(member) is FunctionType and name != "__init__"]


def _is_transparent(kind: type) -> bool:
    """Whether its attributes are its state. A library's class that pickles itself in its own way may have more."""
    if issubclass(kind, (nn.Module, SimpleNamespace)) or not is_library(kind.__module__):
        return True
    if not (kind.__dictoffset__ or _slots(kind)):
        return False
    own = (vars(base) for base in kind.__mro__ if base is not object and not base.__module__.startswith("torch."))
    return not any(name in members for members in own for name in ("__reduce__", "__reduce_ex__", "__getstate__"))


class Graph:
    """`roots` is where all paths start. The tensors of `model` and the optimizers' state belong to the TrainState."""

    def __init__(self, roots: Mapping[str, Any], model: nn.Module | None, *, hashes: bool = True) -> None:
        self.roots, self.hashes = roots, hashes
        self.nodes: list[Node] = []
        """Those that may change."""
        self.known: dict[int, Node] = {}
        """By the id of the object."""
        self.words: set[str] = set()
        """What the code of callbacks, schedulers, samplers and streams names."""
        self.layers = set(map(id, model.modules())) if model is not None else set()
        self.tensors = set(map(id, (*model.parameters(), *model.buffers()))) if model is not None else set()
        self.optimizers = {id(layer) for each in roots.get("optimizers", {}).values() for layer in layers_of(each)}
        """The Trainer's own. Any other is an object like the rest."""
        self._variables: set[tuple[int, str]] = set()
        self._met: set[int] = set()
        """The ids at which a walk has stopped."""
        self._queue: deque[Node] = deque()

    @collector_paused()
    def walk(self, side: str, starts: Iterable[tuple[str, Path]], stop: Iterable[int] = ()) -> None:
        """Adds what is reached from each name and path, but not through the ids in `stop`."""
        self._side, self._stop = side, {*stop, *(() if side == "model" else (*self.layers, *self.tensors))}
        self._most = math.inf if side == "model" else len(self.nodes) + MOST_NODES
        self._whole = side in ("callbacks", "stateful", "order")
        for label, path in starts:
            self._add(follow(self.roots, path), None, path, label)
        while self._queue:
            with suppress(Exception):  # an object that cannot be looked into, such as a proxy, is only referred to
                self._enter(self._queue.popleft())

    def _add(self, value: Any, parent: Node | None, links: Path, label: str, *, fixed: bool = False) -> None:
        kind = type(value)
        if kind in ATOMS or id(value) in self.known or issubclass(kind, _CONSTANTS):
            return
        if id(value) in self._stop:
            self._met.add(id(value))
            return
        if kind is tuple and not value:
            return
        if issubclass(kind, type) and is_library(value.__module__):
            return
        self.known[id(value)] = node = Node(value, "fixed", parent, links, label, self._side)
        if not fixed and id(value) not in self.tensors and len(self.nodes) + len(self._queue) < self._most:
            self._queue.append(node)

    def _watch(self, node: Node, part: Part, keys: tuple[str, ...] = ()) -> Any:
        if node.part != "fixed":  # a container with attributes is two nodes
            node = Node(node.value, part, node.parent, node.links, node.label, node.side)
        node.part, node.keys = part, keys
        node.before = node.read() if self.hashes or part not in HASHED else None
        self.nodes.append(node)
        return node.before

    def _enter(self, node: Node) -> None:
        value, kind = node.value, type(node.value)
        if issubclass(kind, (Tensor, np.ndarray)):
            self._watch(node, "array")
        elif issubclass(kind, _CONTAINERS):
            self._enter_container(node)
            if kind.__dictoffset__ and not is_library(kind.__module__):
                self._enter_object(node)
        elif kind is FunctionType:
            self._enter_function(node)
        elif kind in _WRAPPERS:
            for key in _WRAPPERS[kind]:
                inner = getattr(value, key)
                self._add(inner, node, (("attribute", key),), type(inner).__name__ if key == "__self__" else "")
        elif id(value) in self.optimizers:
            self._enter_optimizer(node)
        elif issubclass(kind, GENERATORS):
            self._watch(node, "generator")
        elif issubclass(kind, ModuleType) or is_abreasts(value) or (is_metric(value) and not self._whole):
            pass
        elif kind is CellType or issubclass(kind, (type, Optimizer)) or _is_transparent(kind):
            self._enter_object(node)
        elif self._is_worth_pickling(node):
            self._watch(node, "pickle")

    def _is_worth_pickling(self, node: Node) -> bool:
        if self._side in ("callbacks", "stateful") or (self._whole and hasattr(type(node.value), "__next__")):
            return True
        return self._side in ("samples", "order") and self.is_named(node)  # such as a table of labels

    def is_named(self, node: Node, key: str | None = None) -> bool:
        """Whether code that runs once per batch or epoch names it, or calls a method of its owners that does."""
        words = self.words | {"set_epoch"}
        kinds: list[type] = [type(owner.value) for owner in node.ancestry()]
        methods = [item for kind in kinds for item in _methods(kind)]
        while named := [method for name, method in methods if name in words]:
            methods = [(name, method) for name, method in methods if name not in words]
            words = words.union(*(words_in(method.__code__) for method in named))
        labels = (each.label.lstrip(".") for each in node.ancestry() if each.label and each.label[0] != "[")
        return (next(labels, "") if key is None else key) in words

    def _enter_container(self, node: Node) -> None:
        value = node.value
        if isinstance(value, set):
            self._watch(node, "set")
            return
        is_mapping = isinstance(value, dict)
        items: Any = value if isinstance(value, tuple) else self._watch(node, "mapping" if is_mapping else "sequence")
        if not items:
            return
        # Data is searched in full only where a callback may get at it.
        in_full = self._side in ("callbacks", "stateful", "model") or len(items) <= WIDTH
        in_full = in_full or (id(value) in self._met if self._side == "order" else self.is_named(node))
        width = MOST_NODES if in_full else WIDTH
        pairs = items.items() if is_mapping else enumerate(items)
        for position, (key, item) in enumerate(islice(pairs, width)):
            if type(item) not in ATOMS:
                link: Link = ("item", key) if type(key) in (str, int) else ("position", position)
                self._add(item, node, (link,), f"[{link[1]!r}]")

    def _enter_object(self, node: Node) -> None:
        value = node.value
        if isinstance(value, nn.Module):
            self._enter_layer(node)
        for key, item in self._watch(node, "attributes").items():
            if type(item) not in ATOMS:
                label = "" if type(value) is CellType else item.__name__ if key == "__class__" else f".{key}"
                self._add(item, node, (("attribute", key),), label)
            elif self._whole and type(item) is str:
                self.words.add(item)
        if isinstance(value, type):
            for index, base in enumerate(value.__mro__):
                self._add(base, node, (("attribute", "__mro__"), ("item", index)), base.__name__)
            for key in ("__call__", "__iter__", "__next__", "__getitem__", "__getitems__", "__len__"):
                self._add(vars(value).get(key), node, (("attribute", key),), f".{key}")
        else:
            self._add(type(value), node, (("attribute", "__class__"),), type(value).__name__)

    def _enter_layer(self, node: Node) -> None:
        """The tensors of a module that only the step uses are left out, since the Engine watches those."""
        for table in ("own_modules", "own_parameters", "own_buffers"):
            members = getattr(_torch, table)(node.value)
            self.known[id(members)] = holder = Node(members, "fixed", node, (("own", table),), "", self._side)
            watched = self._whole or table == "own_modules"
            if isinstance(members, dict):  # a scripted module's are not
                if watched or id(node.value) in self.layers:
                    self._watch(holder, "mapping")
                for key, item in members.items():
                    self._add(item, holder, (("item", key),), f".{key}", fixed=not watched)

    def _enter_optimizer(self, node: Node) -> None:
        """Its groups and state are the TrainState's. Its hooks and a subclass's attributes are the user's."""
        for key in OPTIMIZER_STATE:
            self._add(vars(node.value).get(key), node, (("attribute", key),), f".{key}", fixed=True)
        for index, group in enumerate(node.value.param_groups):
            links: Path = (("attribute", "param_groups"), ("item", index))
            self._add(group, node, links, f".param_groups[{index}]", fixed=True)
            for place, parameter in enumerate(group["params"]):
                self._add(parameter, node, (*links, ("item", "params"), ("item", place)), "", fixed=True)
        if not is_abreasts(node.value):
            self._enter_object(node)
            return
        for key, inner in vars(node.value).items():
            if id(inner) in self.optimizers:
                self._add(inner, node, (("attribute", key),), "")

    def _enter_function(self, node: Node) -> None:
        function, code = node.value, node.value.__code__
        if is_library(function.__globals__.get("__name__")):
            self._add(vars(function).get("__wrapped__"), node, (("attribute", "__wrapped__"),), "")
            return
        words = words_in(code)
        if self._whole and code.co_name != "__init__":
            self.words.update(words)
        for key, item in self._watch(node, "attributes").items():
            self._add(item, node, (("attribute", key),), f"{function.__name__}.{key}")
        for index, (name, cell) in enumerate(zip(code.co_freevars, function.__closure__ or (), strict=True)):
            self._add(cell, node, (("attribute", "__closure__"), ("item", index)), name)
        for key in ("__defaults__", "__kwdefaults__"):
            self._add(getattr(function, key), node, (("attribute", key),), f"{function.__name__}.{key}")
        self._enter_variables(node, function.__globals__, (("attribute", "__globals__"),), words, "")

    def _enter_variables(self, parent: Node, scope: dict[str, Any], links: Path, words: Any, prefix: str) -> None:
        if keys := tuple(word for word in words if (id(scope), word) not in self._variables):
            self._variables.update((id(scope), key) for key in keys)
            node = Node(scope, "fixed", parent, links, prefix, self._side)
            for key, item in self._watch(node, "variables", keys).items():
                if not issubclass(type(item), ModuleType):
                    self._add(item, node, (("item", key),), f"{prefix}.{key}" if prefix else key)
                elif not is_library(item.__name__):
                    self._enter_variables(node, vars(item), (("item", key), ("attribute", "__dict__")), words, key)
