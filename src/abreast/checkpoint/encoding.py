"""Splits nested state dicts into JSON values and named tensors. decoding.py is the inverse."""

from __future__ import annotations

import base64
import json
import math
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Hashable, Mapping, Sized
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePath
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from abreast import _torch
from abreast.checkpoint.stored import DTYPES
from abreast.checkpoint.tensorfile import is_storable
from abreast.errors import CheckpointError
from abreast.tree import MAX_DEPTH

MAX_VALUES = 10_000_000
TABLE_ABOVE = 1000
"""A dict with more named numbers than this, such as a confusion matrix's cells, is stored in one piece."""
FACTORIES = (list, dict, set, tuple, int, float, bool, str, Counter, OrderedDict, deque)
BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
SEQUENCES: dict[type, str] = {tuple: "tuple", set: "set", frozenset: "frozenset", torch.Size: "size"}
MAPPINGS: dict[type, str] = {dict: "dict", OrderedDict: "ordereddict", Counter: "counter", defaultdict: "defaultdict"}
TEXTS = {Decimal: "decimal", Fraction: "fraction", date: "date", torch.device: "device", torch.dtype: "dtype"}

KeyPath = tuple[Any, ...]
"""The keys and indices that lead to a value."""


def is_sharded(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and without it there are no DTensors
    return module is not None and isinstance(tensor, module.DTensor)


def identity(tensor: Tensor) -> Hashable:
    """Equal for tensors that are the same view of the same memory."""
    if tensor.device.type not in ("cpu", "cuda", "mps") or is_sharded(tensor):  # these have no addresses
        return id(tensor)
    view = tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), *view


def as_tensor(value: object) -> Tensor:
    """The bytes of a value's JSON."""
    return torch.frombuffer(bytearray(json.dumps(value, separators=(",", ":")).encode()), dtype=torch.uint8)


class EncodedSnapshot:
    """A snapshot as `tree`, a JSON-serializable copy, and `tensors` by name, which share the original's memory."""

    def __init__(self, snapshot: Mapping[str, Any]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._value_count = 0
        weights = snapshot["weights"]
        for key, value in weights.items():
            if _is_plain_tensor(value) and is_storable(key, value):
                self.tensors[key] = value.detach()
        self.weight_names = list(self.tensors)
        # A rank reads only its part of what is in the shards, so nothing else may refer to that.
        sharded = any(map(is_sharded, self.tensors.values()))
        self._stored = {} if sharded else {identity(tensor): name for name, tensor in self.tensors.items()}
        self.tree = {
            "weights": {
                key: _tag("tensor", name=key) if key in self.tensors else self._encode(value, ("weights", key))
                for key, value in weights.items()
            },
            "state": self._encode(snapshot["state"], ("state",)),
        }

    def _encode(self, value: Any, path: KeyPath) -> Any:
        kind = type(value)
        if value is None or kind is str or kind is bool:
            return value
        if kind is int:
            return value if value.bit_length() <= 64 else _tag("int", hex=hex(value))
        if kind is float:
            return value if math.isfinite(value) else _tag("float", text=str(value))
        if len(path) > MAX_DEPTH:
            raise _cannot_save(path[:6], f"it is nested more than {MAX_DEPTH} deep, or holds itself", "Flatten it.")
        if isinstance(value, Tensor):
            return self._tensor(value, path)
        if kind is list:
            return self._items(value, path)
        if kind in MAPPINGS:
            return self._mapping(value, path)
        if kind in SEQUENCES:
            return _tag(SEQUENCES[kind], items=self._items(value, path))
        if kind is deque:
            return _tag("deque", items=self._items(value, path), maxlen=value.maxlen)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return _tag("namedtuple", name=kind.__name__, fields=list(value._fields), items=self._items(value, path))
        if kind is np.ndarray or kind is np.memmap or isinstance(value, (np.generic, np.dtype)):
            return self._numpy(value, path)
        return self._other(value, path)

    def _count(self, container: Sized, path: KeyPath) -> None:
        self._value_count += len(container)
        if self._value_count > MAX_VALUES:
            reason = f"a checkpoint holds at most {MAX_VALUES:,} values outside tensors and arrays"
            raise _cannot_save(path, reason, "Keep long lists of numbers as tensors.")

    def _items(self, values: Collection[Any], path: KeyPath) -> list[Any]:
        self._count(values, path)
        return [self._encode(value, (*path, index)) for index, value in enumerate(values)]

    def _mapping(self, value: Any, path: KeyPath) -> dict[str, Any]:
        if _is_table(value):
            return _tag("table", name=self._add_tensor(as_tensor(value), path))
        self._count(value, path)
        if type(value) is dict and "$" not in value and all(type(key) is str for key in value):
            return {key: self._encode(item, (*path, key)) for key, item in value.items()}
        items = [[self._encode(key, (*path, key)), self._encode(item, (*path, key))] for key, item in value.items()]
        node = _tag(MAPPINGS[type(value)], items=items)
        if hasattr(value, "_metadata"):  # a module's state_dict carries its layers' versions there
            node["metadata"] = self._encode(_torch.metadata(value), (*path, "_metadata"))
        if (factory := getattr(value, "default_factory", None)) is not None:
            if factory not in FACTORIES:
                raise _cannot_save(path, "it is a defaultdict with a factory of its own", "Save dict(it) instead.")
            node["factory"] = factory.__name__
        return node

    def _add_tensor(self, tensor: Tensor, path: KeyPath) -> str:
        # Named by key path, not by a counter, so that all ranks give the shards of one tensor the same name.
        name = stem = "/".join(map(str, path)).encode(errors="replace").decode()
        while name in self.tensors:
            name = f"{stem}#{len(self.tensors)}" if name == stem else name + "#"
        self.tensors[name] = tensor
        return name

    def _tensor(self, tensor: Tensor, path: KeyPath) -> dict[str, Any]:
        if torch.nn.parameter.is_lazy(tensor):
            return _tag("uninitialized", parameter=isinstance(tensor, torch.nn.Parameter))
        if not _is_plain_tensor(tensor):
            what = "meta" if tensor.is_meta else "quantized" if tensor.is_quantized else "nested or special"
            raise _cannot_save(path, f"it is a {what} tensor", "Save an ordinary tensor with its values instead.")
        tensor = tensor.detach()
        if tensor.layout is not torch.strided:
            layout, shape = str(tensor.layout).removeprefix("torch."), list(tensor.shape)
            node = _tag("sparse", layout=layout, shape=shape, items=self._items(_sparse_parts(tensor), path))
            return node | {"coalesced": tensor.is_coalesced()} if tensor.is_sparse else node
        if (
            tensor.dtype not in DTYPES
            and is_sharded(tensor)
            and all(p.is_replicate() for p in cast(Any, tensor).placements)
        ):
            tensor = cast(Any, tensor).to_local()  # every rank has all of it
        if (name := self._stored.get(key := identity(tensor))) is not None:
            node = _tag("tensor", name=name, tied=True)
        else:
            self._stored[key] = self._add_tensor(tensor, path)
            node = _tag("tensor", name=self._stored[key])
        if tensor.dtype not in DTYPES:
            if is_sharded(tensor):
                raise _cannot_save(path, f"safetensors cannot hold shards of {tensor.dtype}", "Use another dtype.")
            node |= {"dtype": str(tensor.dtype), "shape": list(tensor.shape)}
        if not tensor.is_contiguous():  # fused optimizers need their state laid out like a channels-last parameter
            node["order"] = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])
        return node

    def _numpy(self, value: Any, path: KeyPath) -> dict[str, Any]:
        dtype = value if isinstance(value, np.dtype) else np.asarray(value).dtype
        if dtype.hasobject:
            raise _cannot_save(path, "it is a NumPy array of Python objects", "Save its tolist() instead.")
        described = self._encode(np.lib.format.dtype_to_descr(dtype), path)
        if isinstance(value, np.dtype):
            return _tag("numpy.dtype", dtype=described)
        if isinstance(value, np.generic):
            return _tag("numpy.scalar", dtype=described, hex=np.asarray(value).tobytes().hex())
        flat = np.require(np.asarray(value), requirements=["C", "W"]).reshape(-1)
        data = torch.from_numpy(flat.view(np.uint8) if flat.nbytes else np.empty(0, np.uint8))
        return _tag("numpy.array", dtype=described, shape=list(value.shape), name=self._add_tensor(data, path))

    def _other(self, value: Any, path: KeyPath) -> dict[str, Any]:
        kind = type(value)

        def made_of(tag: str, *parts: Any) -> Any:
            return _tag(tag, items=self._items(parts, path))

        if kind in TEXTS:
            return _tag(TEXTS[kind], text=str(value))
        if kind is bytes or kind is bytearray:
            return _tag(kind.__name__, base64=base64.b64encode(value).decode())
        if isinstance(value, PurePath):
            return _tag("path" if isinstance(value, Path) else "purepath", text=value.as_posix())
        if kind is datetime and (value.tzinfo is None or type(value.tzinfo) is timezone):
            return _tag("datetime", text=value.isoformat())
        if kind is timedelta:
            return made_of("timedelta", value.days, value.seconds, value.microseconds)
        if kind is complex:
            return made_of("complex", value.real, value.imag)
        if kind is range or kind is slice:
            return made_of(kind.__name__, value.start, value.stop, value.step)
        if kind is random.Random:
            return made_of("random", value.getstate())
        if kind is torch.Generator and value.device.type == "cpu":
            return made_of("generator", value.get_state())
        if kind is np.random.Generator or kind is np.random.RandomState:
            state = value.bit_generator.state if kind is np.random.Generator else value.get_state(legacy=False)
            if state["bit_generator"] in BIT_GENERATORS:
                return made_of(f"numpy.{kind.__name__.lower()}", state)
        raise _cannot_save(
            path,
            f"it is a {kind.__module__}.{kind.__qualname__}, which could be loaded only by running code",
            "Have state_dict return tensors, arrays, numbers, text and plain containers of them.",
        )


def _tag(tag: str, **fields: Any) -> dict[str, Any]:
    return {"$": tag, **fields}


def _is_table(value: Mapping[Any, Any]) -> bool:
    large = type(value) is dict and len(value) > TABLE_ABOVE
    return large and set(map(type, value)) == {str} and set(map(type, value.values())) <= {int, float}


def _is_plain_tensor(value: object) -> bool:
    """Whether it is a dense or sparse tensor, or a DTensor, that holds its values."""
    if not isinstance(value, Tensor) or torch.nn.parameter.is_lazy(value):
        return False
    is_wrapper_subclass = type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not is_sharded(value)
    return not (is_wrapper_subclass or value.is_meta or value.is_quantized or value.is_nested or value.is_mkldnn)


def _sparse_parts(tensor: Tensor) -> tuple[Tensor, ...]:
    if tensor.is_sparse:
        return _torch.sparse_indices(tensor), _torch.sparse_values(
            tensor
        )  # as they are: coalescing would change the order of later sums
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


def _cannot_save(path: KeyPath, reason: str, remedy: str) -> CheckpointError:
    where = path[0] + "".join(f"[{key!r}]" for key in path[1:])
    return CheckpointError(f"Cannot save {where} in a checkpoint: {reason}. {remedy}")
