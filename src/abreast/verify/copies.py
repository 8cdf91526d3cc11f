"""Fresh copies of the user's objects, within one process.

Functions and classes are not copied. Instead, the variables that the user's code refers to hold copies while a trial
runs, so that a step which reaches the model or a generator by name leaves the real one alone.
"""

from __future__ import annotations

import io
import os
import pickle
import random
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from abreast import _torch
from abreast.launcher.serialization import reducers
from abreast.launcher.serialization.diagnosis import names_used

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
LARGE = 1 << 24
"""The bytes from which a tensor or an array of the data is shared, and not copied."""
_LIBRARIES = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
)


def _is_users(module: object) -> bool:
    file = getattr(sys.modules.get(str(module)), "__file__", None)
    if module == "__main__" or module not in sys.modules:
        return True
    return isinstance(file, str) and not file.startswith(_LIBRARIES) and "site-packages" not in file


def _kept(*arguments: Any) -> Any:
    """Stands for a `_Kept` in the pickle."""
    raise pickle.UnpicklingError("These copies can only be opened by Originals.")


class Originals:
    """Pickles `parts` once, and makes any number of copies of them."""

    def __init__(self, parts: Mapping[str, Any], device: torch.device) -> None:
        stream, self._device = io.BytesIO(), device
        pickler = self._pickler = _Pickler(stream)
        self._keys = sorted(parts, key=lambda key: key != "data")
        for key in self._keys:
            pickler.sharing = key == "data"
            pickler.dump(parts[key])
        pickler.sharing = False
        for owner, name in pickler.variables:  # the list grows meanwhile
            pickler.dump(_get(owner, name))
        pickler.dump(pickler.generators)
        self._pickled = stream.getvalue()
        self.complete = pickler.complete
        """False if some object cannot be pickled, so that the copies share it."""

    @contextmanager
    def copy(self) -> Iterator[dict[str, Any]]:
        """The parts, and under "generators" all the random generators that they hold."""
        unpickler = _Unpickler(self._pickled, self._pickler, self._device)
        parts = {key: unpickler.load() for key in self._keys}
        with ExitStack() as undo:
            for owner, name in self._pickler.variables:
                undo.callback(_set, owner, name, _get(owner, name))
                _set(owner, name, unpickler.load())
            yield {**parts, "generators": unpickler.load()}


def _get(owner: Any, name: str) -> Any:
    return owner[name] if isinstance(owner, dict) else getattr(owner, name)


def _set(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, dict):
        owner[name] = value
    else:
        setattr(owner, name, value)


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, protocol=5, buffer_callback=self._take)
        self.sharing, self.complete = False, True
        self.kept: list[Any] = []
        self.buffers: list[pickle.PickleBuffer] = []
        self.generators: list[Any] = []
        self.variables: list[tuple[Any, str]] = []
        """The globals, closure cells and class attributes of the user's code, each as its owner and its name."""
        self._seen: dict[Any, int] = {}

    def _take(self, buffer: pickle.PickleBuffer) -> bool:
        if shared := self.sharing and buffer.raw().nbytes >= LARGE:
            self.buffers.append(buffer)
        return not shared

    def reducer_override(self, obj: Any) -> Any:
        if obj is _kept or type(obj) is type and obj.__module__ in ("builtins", "torch"):
            return NotImplemented
        if type(obj) in (torch.storage.TypedStorage, torch.UntypedStorage):
            typed = type(obj) is torch.storage.TypedStorage
            storage = _torch.untyped_storage(obj) if typed else obj
            shared = self.sharing and storage.nbytes() >= LARGE
            return _kept, (self._keep(storage), obj.dtype if typed else torch.uint8, shared)
        if isinstance(obj, (type, types.FunctionType, types.ModuleType)):
            self._follow(obj)
            return _kept, (self._keep(obj),)
        if (reduced := reducers.reduction(obj)) is not None:
            return reduced
        if isinstance(obj, GENERATORS):
            self.generators.append(obj)
        elif isinstance(obj, types.MethodType):  # pickle would look it up by name
            return types.MethodType, (obj.__func__, obj.__self__)
        try:
            reduced = obj.__reduce_ex__(5)
        except Exception:
            if isinstance(obj, (Tensor, nn.Module)):
                raise
            self.complete = self.complete and not self.sharing
            reduced = ""
        return (_kept, (self._keep(obj),)) if isinstance(reduced, str) else reduced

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
            for name, value in vars(code).items() if _is_users(code.__module__) else ():
                function = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
                if isinstance(function, types.FunctionType):
                    self._follow(function)
                elif type(value) in (int, float, list, dict) or isinstance(value, (Tensor, nn.Module, *GENERATORS)):
                    self._note(code, name)
            return
        if isinstance(inner := getattr(code, "__wrapped__", None), types.FunctionType):
            self._follow(inner)
        users = _is_users(code.__globals__.get("__name__"))
        for cell in code.__closure__ or () if users or "<locals>" in code.__qualname__ else ():
            with suppress(ValueError):  # an empty cell
                self._note(cell, "cell_contents")
        if users:
            self._note(code, "__defaults__")
            self._note(code, "__kwdefaults__")
            names, scopes = sorted(names_used(code)), [code.__globals__]
            for scope in scopes:
                for name in filter(scope.__contains__, names):
                    if not isinstance(value := scope[name], types.ModuleType):
                        self._note(scope, name)
                    elif _is_users(value.__name__) and not any(vars(value) is each for each in scopes):
                        scopes.append(vars(value))

    def _note(self, owner: Any, name: str) -> None:
        _get(owner, name)
        reserved = isinstance(owner, (type, dict)) and name.startswith("_") and name.endswith("_")
        if (id(owner), name) not in self._seen and not reserved:
            self._seen[id(owner), name] = -1
            self.variables.append((owner, name))


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, pickler: _Pickler, device: torch.device) -> None:
        super().__init__(io.BytesIO(pickled), buffers=pickler.buffers)
        self._kept = _Kept(pickler.kept, device)

    def find_class(self, module: str, name: str) -> Any:
        return self._kept if (module, name) == (__name__, "_kept") else super().find_class(module, name)


class _Kept:
    """Looks up what the pickle only refers to. Storages, which have a dtype, are copied once."""

    def __init__(self, objects: list[Any], device: torch.device) -> None:
        self._objects, self._device = objects, device
        self._storages: dict[int, Any] = {}

    def __call__(self, index: int, dtype: torch.dtype | None = None, shared: bool = False) -> Any:
        value = self._objects[index]
        if dtype is None:
            return value
        if index not in self._storages:
            if value.device.type not in (self._device.type, "cpu", "meta"):
                self._storages[index] = value.cpu()
            else:
                self._storages[index] = value if shared else value.clone()
        return torch.storage.TypedStorage(wrap_storage=self._storages[index], dtype=dtype, _internal=True)
