"""Pickling a reply's parts ahead of the reply itself, so that one part's failure does not lose the others.

Tensors, arrays and definitions stay outside these pickles, and travel as the rest of a worker's result does.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

from abreast.handback.graph import ATOMS, is_library
from abreast.launcher.serialization import reducers

ACCELERATORS = ("cuda", "xpu", "mps")


class Packed(NamedTuple):
    pickles: bytes
    outside: list[Any]
    on_accelerator: set[int]
    """The places of the outside tensors that were."""
    ends: list[int]
    """After each value, how many objects were outside."""


class _Pickler(cloudpickle.Pickler):
    def __init__(self, stream: io.BytesIO, refer: Callable[[Any], Any] | None) -> None:
        super().__init__(stream, protocol=5)
        self.outside: list[Any] = []
        self.on_accelerator: set[int] = set()
        self._refer, self._places = refer, dict[int, tuple[int, Any]]()

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind in ATOMS:
            return None
        if self._refer is not None and (reference := self._refer(value)) is not None:
            return reference
        if id(value) not in self._places:
            if not self._stays_outside(value):
                return None
            if issubclass(kind, Tensor) and value.device.type in ACCELERATORS:
                self.on_accelerator.add(len(self.outside))
            self.outside.append(value.detach() if kind is Tensor and value.grad_fn else value)
            self._places[id(value)] = len(self.outside) - 1, value
        return self._places[id(value)][0]

    def _stays_outside(self, value: Any) -> bool:
        kind = type(value)
        if kind is FunctionType:
            # Its cells and globals may hold objects that must arrive as references.
            return self._refer is None and _can_be_pickled(value)
        if issubclass(kind, type):
            return not is_library(value.__module__)
        return issubclass(kind, Tensor) or (issubclass(kind, np.ndarray) and not value.dtype.hasobject)

    def reducer_override(self, value: Any) -> Any:
        return reducers.reduction(value) or super().reducer_override(value)


def _can_be_pickled(function: FunctionType) -> bool:
    """One that cannot must fail here, and not later with the whole result."""
    try:
        cloudpickle.dumps(function, 5, buffer_callback=lambda _: None)
    except Exception:
        return False
    return True


def pack(values: Iterable[Any], refer: Callable[[Any], Any] | None = None) -> Packed:
    """`refer` gives a tuple that stands for an object which the receiver has, or None."""
    stream = io.BytesIO()
    pickler = _Pickler(stream, refer)
    ends = []
    for value in values:
        pickler.dump(value)
        ends.append(len(pickler.outside))
    return Packed(stream.getvalue(), pickler.outside, pickler.on_accelerator, ends)


def unpack(packed: Packed, resolve: Callable[[Any], Any] | None = None) -> Iterator[Any]:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> Any:
            return packed.outside[reference] if resolve is None or type(reference) is int else resolve(reference)

    stream = io.BytesIO(packed.pickles)
    unpickler = Unpickler(stream)
    while stream.tell() < len(packed.pickles):
        yield unpickler.load()


def move(packed: Packed, places: range, device: torch.device) -> None:
    """Puts on `device` those of the outside tensors at these places that were on an accelerator."""
    for index in places if device.type in ACCELERATORS else ():
        if index in packed.on_accelerator:
            tensor = packed.outside[index]
            moved = tensor.detach().to(device)
            packed.outside[index] = nn.Parameter(moved, tensor.requires_grad) if type(tensor) is nn.Parameter else moved
