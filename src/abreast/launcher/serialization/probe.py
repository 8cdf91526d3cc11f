"""Trying whether the value of a variable survives pickling, before it can spoil the payload."""

from __future__ import annotations

import io
import pickle
import types
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from abreast import _torch
from abreast.launcher.serialization import reducers


class TooLarge(Exception):
    pass


def _kept(index: int) -> Any:
    """Stands in the pickle for an object that needs no trying."""
    raise pickle.UnpicklingError("Only the probe can open this.")


class Probe(cloudpickle.Pickler):
    """`is_safe` tells the objects that need no trying, and `reduction` is the payload's own, without its effects."""

    def __init__(self, is_safe: Callable[[Any], bool], reduction: Callable[[Any], Any], limit: float) -> None:
        self._stream = _Stream(limit)
        super().__init__(self._stream, protocol=5)
        self._is_safe, self._reduction = is_safe, reduction
        self.kept: list[Any] = []
        self._has_objects, self._may_load = False, True

    def run(self, value: Any) -> None:
        """Raises what pickling or unpickling would, or TooLarge."""
        self.dump(value)
        if self._has_objects and self._may_load:
            _Unpickler(io.BytesIO(self._stream.getvalue()), self.kept).load()

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if obj is _kept:
            return NotImplemented
        is_bytes = kind in (torch.storage.TypedStorage, torch.UntypedStorage)
        if is_bytes or (kind in (np.ndarray, np.memmap) and not obj.dtype.hasobject):
            self._stream.count(_size_of(obj))
        elif not self._is_safe(obj):
            if issubclass(kind, io.IOBase) and kind not in (io.StringIO, io.BytesIO):
                raise pickle.PicklingError("it is an open file")
            # cloudpickle would load a class into the class itself, and a finalizer would close what the original uses.
            self._may_load &= not issubclass(kind, type) and not hasattr(kind, "__del__")
            self._has_objects |= kind not in (types.FunctionType, types.CodeType, Tensor)
            return self._reduction(obj) or reducers.reduction(obj) or super().reducer_override(obj)
        self.kept.append(obj)
        return _kept, (len(self.kept) - 1,)


def _size_of(obj: Any) -> int:
    if isinstance(obj, np.ndarray):
        return obj.nbytes
    return (obj if type(obj) is torch.UntypedStorage else _torch.untyped_storage(obj)).nbytes()


class _Stream(io.BytesIO):
    def __init__(self, limit: float) -> None:
        super().__init__()
        self._room = limit

    def count(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise TooLarge

    def write(self, data: Any) -> int:
        self.count(written := super().write(data))
        return written


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, kept: list[Any]) -> None:
        super().__init__(stream)
        self._kept = kept

    def find_class(self, module: str, name: str) -> Any:
        return self._kept.__getitem__ if (module, name) == (__name__, "_kept") else super().find_class(module, name)
