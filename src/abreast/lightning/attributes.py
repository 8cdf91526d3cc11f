"""The Python state of a module: what is in its plain attributes, and not in its `state_dict`."""

from __future__ import annotations

import copy
import functools
import math
import operator
import sys
import sysconfig
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from itertools import islice
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset
from torch.utils.hooks import RemovableHandle

from abreast.lightning.checks import is_lightning
from abreast.lightning.trees import ARRAYS, ATOMS, cloned, fields, for_sending, is_plain, leaves, received

Path = tuple[Any, ...]
"""The name of a submodule or a helper, its attribute, and then keys and indices."""
CONTAINERS = (dict, list, deque, set)
NOT_STATE = {*vars(nn.Module()), "_trainer", "_hparams_initial", "_example_input_array", "_defaults", "_reductions"}
NOT_STATE |= {"_flat_weights", "_flat_weight_refs"}  # an RNN notes its weights again when a strategy swaps them
NOT_COPIED = (nn.Parameter, nn.Module, weakref.ref, FunctionType, RemovableHandle)
"""A copy of these would be no use, so an attribute that is set to hold one is left alone."""
INSTALLED = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
LONGEST_NESTING_LIST = 64
"""A longer list holds results, and is not searched for lists and dicts that a step adds to."""
COPIES = "n_steps"
"""A MetricTracker's number of copies is saved as this attribute, which it has as a property."""


class Change(NamedTuple):
    kind: str
    """ "set" an entry, "delete" one, "append" to a list or deque, or "add" to a set."""
    path: Path
    value: Any = None
    before: Any = None


class Snapshot:
    """Some modules' attributes as they are now, to find what code then changes and to take that back."""

    def __init__(self, owners: Mapping[str, Any], elements: float = math.inf) -> None:
        """Tensors and arrays of so many `elements` in all are copied, so that a write in place is found too."""
        self._owners, self._left = owners, elements
        self._containers: dict[int, tuple[Path, Any, Any]] = {}
        self._arrays: list[tuple[Path, Any, Any, Any]] = []
        self._layers = {name: (owner, _buffers(owner)) for name, owner in owners.items() if _may_cache(owner.__class__)}
        for name, owner in owners.items():
            self._note((name,), owner if isinstance(owner, dict) else vars(owner))

    def _note(self, path: Path, container: Any) -> None:
        if id(container) in self._containers:
            return
        is_dict = isinstance(container, dict)
        before = dict(container) if is_dict else set(container) if isinstance(container, set) else list(container)
        self._containers[id(container)] = path, container, before
        if is_dict and not set(map(type, container.values())) <= {int, float, str}:
            keys = container if len(path) > 1 else [key for key in container if key not in NOT_STATE]
            entries = [(key, container[key]) for key in keys if type(container[key]) not in (int, float, str, bool)]
        else:
            is_searched = len(before) <= LONGEST_NESTING_LIST or self._left == math.inf
            nests = isinstance(container, list) and is_searched
            entries = list(enumerate(container)) if nests else []
        for key, value in entries:
            if isinstance(value, CONTAINERS):
                self._note((*path, key), value)
            elif _is_dense(value) and self._takes(path, container, math.prod(value.shape)):
                self._arrays.append(((*path, key), container, value, cloned(value)))

    def _takes(self, path: Path, container: Any, elements: int) -> bool:
        """Within a limit, the tensors in lists are left out: they are results, to which no step writes."""
        if elements > self._left or (self._left < math.inf and (len(path) > 2 or not isinstance(container, dict))):
            return False
        self._left -= elements
        return True

    def _is_weight(self, path: Path) -> bool:
        """Pruning and the older weight and spectral norms compute a plain attribute from parameters in each call."""
        sources = (getattr(self._owners[path[0]], f"{path[1]}{suffix}", None) for suffix in ("_orig", "_v"))
        return any(isinstance(each, nn.Parameter) for each in sources)

    @torch.no_grad()
    def restore(self) -> None:
        """Undoes the changes, and leaves the very tensors that were there."""
        self.changes(undo=True)
        for path, holder, live, old in self._arrays:
            holder[path[-1]] = live
            if not same(live, old) and live.shape == old.shape:
                live[...] = old

    def changes(self, undo: bool = False) -> list[Change]:
        """What has changed, which `undo` then takes back."""
        caching = {name for name, (layer, buffers) in self._layers.items() if _has_new_cache(layer, buffers)}
        arrays = [each for each in self._arrays if each[0][0] not in caching]
        written = {path: (holder, live, old) for path, holder, live, old in arrays if not same(live, old)}
        found = [
            Change("set", path, live, old)
            for path, (holder, live, old) in written.items()
            if not isinstance(holder, dict) or holder.get(path[-1]) is live
        ]
        for path, live, before in (each for each in self._containers.values() if each[0][0] not in caching):
            if isinstance(live, dict):
                for change in [each for each in _dict_changes(path, live, before) if not self._is_weight(each.path)]:
                    found.append(change)
                    if undo and change.path[-1] in before:
                        live[change.path[-1]] = before[change.path[-1]]
                    elif undo:
                        del live[change.path[-1]]
            elif not (live == before if isinstance(live, set) else _identical(live, before)):
                found.append(_collection_change(path, live, before))
                if undo:
                    _refill(live, before)
        for path, (holder, _, old) in written.items() if undo else ():
            holder[path[-1]] = old  # a copy, since the backward pass may need the tensor that was written to
        return found


@functools.lru_cache(maxsize=1024)
def _may_cache(kind: Any) -> bool:
    is_root = any(base.__name__ == "LightningModule" for base in kind.__mro__)
    return issubclass(kind, nn.Module) and not is_root and not kind.__module__.startswith("torch.nn.")


def _buffers(layer: Any) -> dict[str, Tensor]:
    return dict(layer.named_buffers(recurse=False))


def _has_new_cache(layer: Any, before: Mapping[str, Tensor]) -> bool:
    """A layer that has replaced a buffer which is not saved keeps its attributes, such as that buffer's length."""
    new = {name for name, buffer in _buffers(layer).items() if buffer is not before.get(name)}
    return bool(new and new - layer.state_dict(keep_vars=True).keys())


def _dict_changes(path: Path, live: dict[Any, Any], before: dict[Any, Any]) -> Iterator[Change]:
    if _identical(live, before) and _identical(live.values(), before.values()):
        return
    for key, value in live.items():
        if (key not in before or value is not before[key]) and _is_state(path, key, value):
            yield Change("set", (*path, key), value, before.get(key))
    for key in before:
        if key not in live and _is_state(path, key, before[key]):
            yield Change("delete", (*path, key))


def _is_state(path: Path, key: Any, value: Any) -> bool:
    """An attribute that holds some other object, such as a tokenizer that is made on first use, is left alone."""
    if len(path) == 1 and (key in NOT_STATE or not (isinstance(value, CONTAINERS) or is_plain(value))):
        return False
    return not any(isinstance(leaf, NOT_COPIED) for leaf in leaves(value))


def _collection_change(path: Path, live: Any, before: Any) -> Change:
    if isinstance(live, set):
        return Change("add", path, live - before) if live >= before else Change("set", path, set(live))
    items = list(live)
    for dropped in range(len(before) + 1 if getattr(live, "maxlen", None) == len(live) else 1):
        if _identical(items[: len(before) - dropped], before[dropped:]):
            return Change("append", path, items[len(before) - dropped :])
    return Change("set", path, copy.copy(live))


def _identical(one: Any, other: Any) -> bool:
    return len(one) == len(other) and all(map(operator.is_, one, other))


def _is_dense(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (
        type(value) is Tensor and value.layout is torch.strided and not value.is_meta
    )


def same(one: Any, other: Any) -> bool:
    """Equality of two leaves, under which NaN equals NaN."""
    if isinstance(one, ARRAYS) or isinstance(other, ARRAYS):
        if type(one) is not type(other) or one.shape != other.shape:
            return False
        if isinstance(one, Tensor) and torch.equal(one, other):
            return True
        return bool(((one == other) | ((one != one) & (other != other))).all())
    return (one == other) is True or (isinstance(one, ATOMS) and bool(one == other or (one != one and other != other)))


def _refill(container: Any, values: Any) -> None:
    container.clear()
    container.extend(values) if isinstance(container, (list, deque)) else container.update(values)


def apply(owners: Mapping[str, object], change: Change) -> None:
    holder: Any = vars(owners[change.path[0]])
    for key in change.path[1:-1]:
        holder = holder[key]
    key = change.path[-1]
    if change.kind == "append":
        holder[key].extend(change.value)
    elif change.kind == "add":
        holder[key].update(change.value)
    elif change.kind == "delete":
        holder.pop(key, None)
    else:
        holder[key] = change.value


def lightning_modules(module: nn.Module) -> dict[str, nn.Module]:
    return {name: each for name, each in module.named_modules() if is_lightning(each, "LightningModule")}


def layers_in(module: nn.Module) -> dict[str, nn.Module]:
    """The module and its submodules, but for metrics, whose calls are recorded instead."""
    metrics = tuple(f"{path}." for path in metrics_in(module))
    return {name: each for name, each in module.named_modules() if not f"{name}.".startswith(metrics)}


def metrics_in(module: nn.Module) -> dict[str, Any]:
    """The torchmetrics metrics and collections among the submodules, and in the module's own lists and dicts."""
    return _of_torchmetrics(module, "Metric", "MetricCollection")


def _trackers_in(module: nn.Module) -> dict[str, Any]:
    return _of_torchmetrics(module, "MetricTracker")


def _of_torchmetrics(module: nn.Module, *classes: str) -> dict[str, Any]:
    if (library := sys.modules.get("torchmetrics")) is None:
        return {}
    kinds = tuple(getattr(library, name) for name in classes)
    found = dict(module.named_modules())
    for name, value in _held(module):
        if isinstance(value, (library.Metric, library.MetricCollection, library.MetricTracker)):
            found |= {name + path: inner for path, inner in value.named_modules()}
    return {path: each for path, each in found.items() if isinstance(each, kinds)}


def helpers_in(module: nn.Module) -> dict[str, Any]:
    """The objects of the user's own classes that the module holds, such as an AverageMeter."""
    return {name: value for name, value in _held(module) if is_helper(value)}


def holds_helpers(value: Any) -> bool:
    return isinstance(value, (dict, list, tuple)) and any(map(is_helper, (fields(value) or {}).values()))


def unfollowed_numbers(module: nn.Module) -> dict[str, str]:
    """By the module's attribute, the numbers in `__slots__` and in helpers' helpers, which no Snapshot sees."""
    found, followed = {}, set(map(id, helpers_in(module).values()))
    for name, value in _held(module):
        if _is_helper_class(value.__class__) and not is_scheduler(value):
            own = [x for x in (value, *_contents(value)) if _is_helper_class(x.__class__) and id(x) not in followed]
            held = [x for each in own for x in _contents(each)]
            found[name] = repr([x for x in held if isinstance(x, ATOMS) or (isinstance(x, ARRAYS) and not x.ndim)])
    return found


def _contents(value: Any) -> Iterator[Any]:
    """An object's attributes, with the first entries of each container in place of that."""
    slots = [getattr(value, name, None) for base in type(value).__mro__ for name in vars(base).get("__slots__", ())]
    for each in (*getattr(value, "__dict__", {}).values(), *slots):
        entries = each.values() if isinstance(each, dict) else each if isinstance(each, CONTAINERS) else [each]
        yield from islice(entries, LONGEST_NESTING_LIST)


def _held(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """Its plain attributes, with each entry of a list or dict in place of that."""
    for name, value in plain_attributes(module).items():
        if isinstance(value, (dict, list, tuple)) and value:
            yield from ((f"{name}[{key!r}]", each) for key, each in (fields(value) or {}).items())
        else:
            yield name, value


def plain_attributes(owner: object) -> dict[str, Any]:
    return {name: value for name, value in vars(owner).items() if name not in NOT_STATE}


def is_helper(value: Any) -> bool:
    return _is_helper_class(value.__class__) and hasattr(value, "__dict__")


def is_scheduler(value: object) -> bool:
    """Many are of the user's own class."""
    held = () if isinstance(value, nn.Module) else getattr(value, "__dict__", {}).values()
    return any(isinstance(each, Optimizer) for each in held)


@functools.lru_cache(maxsize=256)
def _is_helper_class(kind: Any) -> bool:
    if issubclass(kind, (nn.Module, Dataset, Optimizer, LRScheduler, Enum)) or hasattr(kind, "train_dataloader"):
        return False
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    is_own = kind.__module__ == "__main__" or not (file is None or file.startswith(INSTALLED))
    return (is_own and not kind.__module__.startswith("abreast.")) or kind.__name__.endswith("Meter")


def _stateful(module: nn.Module) -> dict[str, Any]:
    return layers_in(module) | metrics_in(module) | helpers_in(module)


class ChangedAttributes:
    """The attributes that steps and hooks have changed, for checkpoints and for the caller's module."""

    def __init__(self, module: nn.Module, saved: Mapping[Path, Any]) -> None:
        """`saved` is the `state_dict` of the call before."""
        self._module, self._names = module, dict.fromkeys(saved)
        self._begin()
        self._wait_for_owners(saved)

    def _begin(self) -> None:
        self._at_start = _stateful(self._module)
        self._start, self._copies = Snapshot(self._at_start), _copies(self._module)

    def _wait_for_owners(self, saved: Mapping[Path, Any]) -> None:
        owners = _owners(self._module)
        self.waiting = {key: value for key, value in saved.items() if key[0] not in owners}
        """The values of the metrics and helpers that a hook made in an earlier call, and has not made in this one."""

    @contextmanager
    def watching_layers(self) -> Iterator[None]:
        """Notes the numbers that a hook sets on other layers, such as a temperature or a dropout rate."""
        before = {name: dict(vars(layer)) for name, layer in self._module.named_modules()}
        yield
        for name, layer in self._module.named_modules():
            for key, value in vars(layer).items() if name in before else ():
                if key not in NOT_STATE and isinstance(value, ATOMS) and before[name].get(key, self) is not value:
                    self._names[name, key] = None

    def state_dict(self) -> dict[Path, Any]:
        """The values by submodule and attribute."""
        self._names.update(dict.fromkeys(change.path[:2] for change in self._start.changes()))
        for owner, each in (metrics_in(self._module) | helpers_in(self._module)).items():
            if each is not self._at_start.get(owner):  # a hook has made it, so there is nothing to compare it with
                self._names.update({(owner, name): None for name, x in plain_attributes(each).items() if is_plain(x)})
        owners, values = _owners(self._module), self.waiting | _copies(self._module)
        for owner, name in self._names:
            if owner in owners and name in vars(owners[owner]):
                value = vars(owners[owner])[name]
                value = dict(value) if name == "_hparams" and isinstance(value, dict) else value
                if _is_state((owner,), name, value):
                    values[owner, name] = for_sending(value)
        return values

    def load_state_dict(self, saved: Mapping[Path, Any], device: torch.device) -> None:
        saved = cloned(saved)  # it may hold the tensors that are about to be restored
        self.take_back()
        self._names.update(dict.fromkeys(saved))
        load(self._module, saved, device)
        self._wait_for_owners(saved)

    def take_back(self) -> None:
        """Leaves the module as this call found it."""
        self._start.restore()
        _resize_trackers(self._module, self._copies)
        self._begin()


def _copies(module: nn.Module) -> dict[Path, Any]:
    return {(path, COPIES): tracker.n_steps for path, tracker in _trackers_in(module).items()}


def _resize_trackers(module: nn.Module, saved: Mapping[Path, Any]) -> None:
    for path, tracker in _trackers_in(module).items():
        count = saved.get((path, COPIES), tracker.n_steps)
        for _ in range(tracker.n_steps, count):
            tracker.increment()
        for place in range(tracker.n_steps, count, -1):
            delattr(tracker, str(place))  # `del tracker[place]` would rename the metric that it copies


@contextmanager
def noting_earlier(module: nn.Module, earlier: dict[Path, Any], device: torch.device) -> Iterator[None]:
    """Fills `earlier` with the values from before of the attributes that change inside, as `load` takes them."""
    changes = ChangedAttributes(module, {})
    owners = _owners(module)
    yield
    now = cloned(changes.state_dict())
    changes.take_back()
    found = {(owner, name): getattr(owners[owner], name) for owner, name in now if hasattr(owners.get(owner), name)}
    earlier.update(cloned(changes.state_dict() | for_sending(found)))  # the class may have given the earlier value
    load(module, now, device)


def _owners(module: nn.Module) -> dict[str, Any]:
    return dict(module.named_modules()) | _stateful(module)


def load(module: nn.Module, saved: Mapping[Path, Any], device: torch.device) -> None:
    _resize_trackers(module, saved)
    holders = {key: value for key, value in saved.items() if holds_helpers(value)}
    _set_all(module, holders, device)  # first, since other entries are those helpers' attributes
    _set_all(module, {key: value for key, value in saved.items() if key not in holders}, device)


def _set_all(module: nn.Module, saved: Mapping[Path, Any], device: torch.device) -> None:
    owners, copies = _owners(module), _copies(module)
    for (owner, name), value in saved.items():
        if owner in owners and (owner, name) not in copies:
            holder, value = vars(owners[owner]), cloned(received(value, device))
            if isinstance(value, CONTAINERS) and isinstance(holder.get(name), type(value)):
                _refill(holder[name], value)  # the caller may hold this list
            else:
                holder[name] = value
