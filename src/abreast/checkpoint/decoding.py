"""Rebuilds a state from JSON values and named tensors. Only the types listed here can be created, so no code runs."""

from __future__ import annotations

import base64
import functools
import json
import random
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Sequence
from datetime import date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from abreast import _torch
from abreast.checkpoint.encoding import BIT_GENERATORS, FACTORIES


def decode(node: Any, get_tensor: Callable[[str], Any]) -> Any:
    """The value that `encoding` turned into `node`. `get_tensor` looks up a stored tensor."""
    if type(node) is list:
        return [decode(item, get_tensor) for item in node]
    if type(node) is not dict:
        return node
    fields = {key: decode(value, get_tensor) for key, value in node.items()}
    if "$" not in fields:
        return fields
    tag = fields.pop("$")
    if tag not in DECODERS:
        raise ValueError(f"it holds a value of the unknown type {tag!r}")
    if tag in ("tensor", "numpy.array", "table"):
        fields["data"] = get_tensor(fields.pop("name"))
    return DECODERS[tag](**fields)


def _torch_dtype(text: str) -> torch.dtype:
    dtype = vars(torch).get(text.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"this version of PyTorch has no dtype {text!r}")
    return dtype


def _tensor(data: Any, dtype: str | None = None, shape: Any = None, order: Any = None, tied: bool = False) -> Any:
    if tied:
        data = data.clone()
    if dtype is not None:
        kind = _torch_dtype(dtype)
        data = (data.clone().view(kind) if data.numel() else data.new_empty(0, dtype=kind)).reshape(shape)
    if order is not None and type(data) is Tensor:
        data = torch.empty_permuted(data.shape, order, dtype=data.dtype, device="cpu").copy_(data)
    return data


def _sparse(layout: str, shape: list[int], items: list[Tensor], coalesced: bool = False) -> Tensor:
    if layout == "sparse_coo":
        indices, values = items
        return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=coalesced, check_invariants=True)
    compressed, plain, values = (item.contiguous() for item in items)
    kind = {str(x): x for x in (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)}
    return torch.sparse_compressed_tensor(
        compressed, plain, values, shape, layout=kind[f"torch.{layout}"], check_invariants=True
    )


def _array(data: Any, dtype: Any, shape: Sequence[int]) -> np.ndarray:
    # frombuffer refuses dtypes that hold Python objects.
    return np.frombuffer(data, np.lib.format.descr_to_dtype(dtype)).reshape(shape).copy()


def _ordered_dict(items: list[Any], metadata: Any = None) -> OrderedDict[Any, Any]:
    ordered: Any = OrderedDict(items)
    if metadata is not None:
        _torch.set_metadata(ordered, metadata)
    return ordered


def _default_dict(items: list[Any], factory: str | None = None) -> defaultdict[Any, Any]:
    return defaultdict(None if factory is None else {kind.__name__: kind for kind in FACTORIES}[factory], items)


@functools.lru_cache(maxsize=256)
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return namedtuple(name, fields, rename=True)  # accepts identifiers only


def _python_generator(items: list[Any]) -> random.Random:
    generator = random.Random(0)
    generator.setstate(items[0])
    return generator


def _bit_generator(state: dict[str, Any]) -> np.random.BitGenerator:
    bits = {name: getattr(np.random, name) for name in BIT_GENERATORS}[state["bit_generator"]](0)
    bits.state = state
    return bits


def _random_state(items: list[Any]) -> np.random.RandomState:
    generator = np.random.RandomState(_bit_generator(items[0]))
    generator.set_state(items[0])
    return generator


DECODERS: dict[str, Callable[..., Any]] = {
    "tensor": _tensor,
    "sparse": _sparse,
    "uninitialized": lambda parameter: (
        torch.nn.UninitializedParameter() if parameter else torch.nn.UninitializedBuffer()
    ),
    "int": lambda hex: int(hex, 16),
    "float": lambda text: float(text),
    "complex": lambda items: complex(*items),
    "decimal": lambda text: Decimal(text),
    "fraction": lambda text: Fraction(*map(int, text.split("/"))),
    "bytes": lambda **node: base64.b64decode(node["base64"]),
    "bytearray": lambda **node: bytearray(base64.b64decode(node["base64"])),
    "tuple": lambda items: tuple(items),
    "namedtuple": lambda name, fields, items: _named_tuple(name, tuple(fields))(*items),
    "set": lambda items: set(items),
    "frozenset": lambda items: frozenset(items),
    "deque": lambda items, maxlen: deque(items, maxlen),
    "range": lambda items: range(*items),
    "slice": lambda items: slice(*items),
    "dict": lambda items: dict(items),
    "table": lambda data: json.loads(data.numpy().tobytes()),
    "ordereddict": _ordered_dict,
    "counter": lambda items: Counter(dict(items)),
    "defaultdict": _default_dict,
    "path": lambda text: Path(text),
    "purepath": lambda text: PurePath(text),
    "date": lambda text: date.fromisoformat(text),
    "datetime": lambda text: datetime.fromisoformat(text),
    "timedelta": lambda items: timedelta(*items),
    "size": lambda items: torch.Size(items),
    "dtype": _torch_dtype,
    "device": lambda text: torch.device(text),
    "numpy.dtype": lambda dtype: np.lib.format.descr_to_dtype(dtype),
    "numpy.scalar": lambda dtype, hex: _array(bytes.fromhex(hex), dtype, ())[()],
    "numpy.array": lambda data, dtype, shape: _array(data.numpy(), dtype, shape),
    "random": _python_generator,
    "generator": lambda items: torch.Generator().set_state(items[0].clone()),
    "numpy.generator": lambda items: np.random.Generator(_bit_generator(items[0])),
    "numpy.randomstate": _random_state,
}
