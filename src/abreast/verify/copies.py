"""Fresh copies of the user's objects, within one process.

Functions and classes are not copied. Instead, the variables that the user's code refers to hold copies while a trial
runs, so that a step which reaches the model or a generator by name leaves the real one alone. A variable that
cannot be copied keeps its value.
"""

from __future__ import annotations

import io
import pickle
import types
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from abreast import _torch
from abreast.data.transfer import copy_batch
from abreast.launcher.serialization import reducers
from abreast.launcher.serialization.diagnosis import names_used
from abreast.launcher.serialization.origins import has_users_code, is_users, namespace
from abreast.rng import GENERATORS

COPIED_DATA = 1 << 24
"""How many bytes of the data each copy gets for itself. All copies share the rest."""


def _kept(*arguments: Any) -> Any:
    """Stands for a `_Kept` in the pickle."""
    raise pickle.UnpicklingError("These copies can only be opened by Originals.")


class Originals:
    """Pickles `parts` once, and makes any number of copies of them.

    If the parts are `expendable`, as a worker's are, the data that the copies share is the original.
    """

    def __init__(self, parts: Mapping[str, Any], device: torch.device, expendable: bool) -> None:
        self._parts, self._device, self._expendable = dict(parts), device, expendable
        self._keys = sorted(parts, key=lambda key: key != "data")
        self._uncopyable: set[tuple[int, str]] = set()
        while not self._dump():
            pass

    @contextmanager
    def copy(self) -> Iterator[dict[str, Any]]:
        """The parts, and under "generators" all the random generators that they hold."""
        while (loaded := self._load()) is None:
            while not self._dump():
                pass
        parts, values = loaded
        with ExitStack() as undo:
            for (owner, name), value in zip(self._pickler.variables, values, strict=True):
                undo.callback(_set, owner, name, _get(owner, name))
                _set(owner, name, value)
            yield parts

    def _dump(self) -> bool:
        """False if it came upon a variable that cannot be pickled, which spoils the stream."""
        stream = io.BytesIO()
        pickler = self._pickler = _Pickler(stream, self._expendable, self._uncopyable)
        for key in self._keys:
            pickler.in_data = key == "data"
            pickler.dump(self._parts[key])
        pickler.in_data = False
        self.complete = pickler.complete
        """False if some of the parts cannot be pickled, so that the copies share it with the originals."""
        for owner, name in pickler.variables:  # the list grows meanwhile
            try:
                pickler.dump(_get(owner, name))
            except Exception:
                self._uncopyable.add((id(owner), name))
                return False
        pickler.dump(pickler.generators)
        self._pickled = stream.getvalue()
        return True

    def _load(self) -> tuple[dict[str, Any], list[Any]] | None:
        """The parts and the variables' values, or None if it came upon a variable that cannot be unpickled."""
        unpickler, values = _Unpickler(self._pickled, self._pickler, self._device), []
        parts = {key: unpickler.load() for key in self._keys}
        for owner, name in self._pickler.variables:
            try:
                values.append(unpickler.load())
            except (MemoryError, torch.OutOfMemoryError):
                raise
            except Exception:
                self._uncopyable.add((id(owner), name))
                return None
        return {**parts, "generators": unpickler.load()}, values


def _get(owner: Any, name: str) -> Any:
    return owner[name] if isinstance(owner, dict) else getattr(owner, name)


def _set(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, dict):
        owner[name] = value
    else:
        setattr(owner, name, value)


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, expendable: bool, left_out: set[tuple[int, str]]) -> None:
        super().__init__(stream, protocol=5)
        self.in_data, self.complete = False, True
        self._expendable, self._room = expendable, COPIED_DATA
        self.kept: list[Any] = []
        self.generators: list[Any] = []
        self.variables: list[tuple[Any, str]] = []
        """The globals, closure cells and class attributes of the user's code, each as its owner and its name."""
        self._seen: dict[Any, int] = dict.fromkeys(left_out, -1)

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if obj is _kept:
            return NotImplemented
        if kind is torch.storage.TypedStorage:
            return _kept, (self._keep(_torch.untyped_storage(obj)), obj.dtype)
        if kind is torch.UntypedStorage:
            return _kept, (self._keep(obj), torch.uint8)
        if self.in_data and (kind is np.ndarray or (kind is Tensor and obj.layout == torch.strided)):
            size = obj.nbytes if kind is np.ndarray else obj.untyped_storage().nbytes()
            self._room -= max(size, 1 << 14)  # many small ones are as slow to copy
            if self._room < 0:
                return _kept, (self._keep(obj if self._expendable else copy_batch(obj)),)
        # The first is a sentinel. A copy of the second would close what the original still uses.
        if kind is object or (hasattr(kind, "__del__") and not isinstance(obj, (Tensor, nn.Module, Iterator))):
            return _kept, (self._keep(obj),)
        if isinstance(obj, (type, types.FunctionType, types.ModuleType)):
            self._follow(obj)
            return _kept, (self._keep(obj),)
        if (reduced := reducers.reduction(obj)) is not None:
            return (self._whole(obj) if issubclass(kind, torch.optim.Optimizer) else None) or reduced
        if isinstance(obj, GENERATORS):
            self.generators.append(obj)
        elif isinstance(obj, types.MethodType):  # pickle would look it up by name
            return types.MethodType, (obj.__func__, obj.__self__)
        try:
            default = self._whole(obj) or obj.__reduce_ex__(5)
        except Exception:
            if isinstance(obj, (Tensor, nn.Module)):
                raise
            self.complete = False
            return _kept, (self._keep(obj),)
        return (_kept, (self._keep(obj),)) if isinstance(default, str) else default

    def _whole(self, obj: Any) -> Any:
        """The caller's copy has what the user's own pickling leaves out. Or it would hide what the workers lack."""
        methods = (
            getattr(type(obj), name, None) for name in ("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")
        )
        if self._expendable or not any(map(has_users_code, methods)) or isinstance(obj, (Tensor, Enum)):
            return None
        if issubclass(type(obj), torch.optim.Optimizer):
            return reducers.with_attributes(obj, reducers.optimizer_attributes(obj), reducers.restore_optimizer)
        return reducers.with_attributes(obj, namespace(obj))

    def _keep(self, obj: Any) -> int:
        if id(obj) not in self._seen:
            self._seen[id(obj)] = len(self.kept)
            self.kept.append(obj)
        return self._seen[id(obj)]

    def _follow(self, code: Any) -> None:
        """Notes the variables of a function or a class."""
        if id(code) in self._seen or isinstance(code, types.ModuleType):
            return
        self._keep(code)
        if isinstance(code, type):
            for base in code.__bases__:
                self._follow(base)
            for name, value in vars(code).items() if is_users(code.__module__) else ():
                kind = type(value)  # a proxy may raise when it is asked for any attribute, even for its class
                method = value.__func__ if issubclass(kind, (classmethod, staticmethod, types.MethodType)) else value
                if type(function := value.fget if issubclass(kind, property) else method) is types.FunctionType:
                    self._follow(function)
                elif kind in (int, float, list, dict) or issubclass(kind, (Tensor, nn.Module, *GENERATORS)):
                    self._note(code, name)
            return
        if isinstance(inner := getattr(code, "__wrapped__", None), types.FunctionType):
            self._follow(inner)
        users = is_users(code.__globals__.get("__name__"))
        for cell in code.__closure__ or () if users or "<locals>" in code.__qualname__ else ():
            with suppress(ValueError):  # an empty cell
                self._note(cell, "cell_contents")
        if users:
            self._note(code, "__defaults__")
            self._note(code, "__kwdefaults__")
            names, scopes = sorted(names_used(code)), [code.__globals__]
            for scope in scopes:
                for name in filter(scope.__contains__, names):
                    if not issubclass(type(value := scope[name]), types.ModuleType):
                        self._note(scope, name)
                    elif is_users(value.__name__) and not any(vars(value) is each for each in scopes):
                        scopes.append(vars(value))

    def _note(self, owner: Any, name: str) -> None:
        _get(owner, name)
        reserved = isinstance(owner, (type, dict)) and name.startswith("_") and name.endswith("_")
        if (id(owner), name) not in self._seen and not reserved:
            self._seen[id(owner), name] = -1
            self.variables.append((owner, name))


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, pickler: _Pickler, device: torch.device) -> None:
        super().__init__(io.BytesIO(pickled))
        self._kept = _Kept(pickler.kept, device)

    def find_class(self, module: str, name: str) -> Any:
        return self._kept if (module, name) == (__name__, "_kept") else super().find_class(module, name)


class _Kept:
    """Looks up what the pickle only refers to. Storages, which have a dtype, are copied once."""

    def __init__(self, objects: list[Any], device: torch.device) -> None:
        self._objects, self._device = objects, device
        self._storages: dict[int, Any] = {}

    def __call__(self, index: int, dtype: torch.dtype | None = None) -> Any:
        value = self._objects[index]
        if dtype is None:
            return value
        if index not in self._storages:
            stays = value.device.type in (self._device.type, "cpu", "meta")
            self._storages[index] = value.clone() if stays else value.cpu()
        return torch.storage.TypedStorage(wrap_storage=self._storages[index], dtype=dtype, _internal=True)
