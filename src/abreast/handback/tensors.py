"""The model's tensors that `evaluate` or `predict` has changed on a rank. After `fit`, all of them go back anyway."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from abreast import _torch
from abreast.buffers.slots import Slot, checksum, is_saved
from abreast.model import Model
from abreast.state import TrainState
from abreast.state.live import Place
from abreast.state.takeover import Write

WHOLE = 1 << 12
"""Of a parameter with more elements, only so many are compared. Reading all weights would slow every call down."""
Digests = dict[Place, Any]


class TensorWrites:
    """It compares values, since a write through `.data` leaves no other trace, and a move or a cast is no change."""

    def __init__(self, state: TrainState) -> None:
        self._model = model = state.model
        self._layers, self._before = dict(model.layers()), digests(model)
        self._empty = {place for place, slot in _slots(model) if getattr(slot.get(), "is_meta", False)}
        if self._empty:
            state.before_evaluating = self._note_first_values

    def _note_first_values(self) -> None:
        """The strategy has given the meta device's tensors their values, as it will in the next call."""
        if self._empty:
            self._before |= {place: each for place, each in digests(self._model).items() if place in self._empty}
            self._empty = set()

    def find(self, now: Digests) -> dict[Place, Write]:
        writes = {}
        for place, slot in _slots(self._model):
            old, new = self._before.get(place), now.get(place)
            if new is None or new == old or place in self._empty or self._layers.get(place[0]) is not slot.owner:
                continue
            if slot.is_parameter and old is None:  # it travels with the edit of its layer
                continue
            if is_saved(slot) or (old is not None and old[0] == new[0]):  # else it is a cache
                writes[place] = Write(slot.get().detach().cpu(), slot.is_parameter, is_saved(slot))
        return writes


def digests(model: Model) -> Digests:
    """The shape and a hash of each tensor that is whole on this rank."""
    found = ((place, _digest(slot.get(), slot.is_parameter)) for place, slot in _slots(model))
    return {place: digest for place, digest in found if digest is not None}


def saved_places(model: Model) -> set[Place]:
    return {place for place, slot in _slots(model) if is_saved(slot)}


def unmerged(ranks: Sequence[Digests]) -> set[Place]:
    """Where the ranks differ, so that each has only what its own pieces wrote."""
    return {place for other in ranks[1:] for place, _ in other.items() ^ ranks[0].items()}


def _slots(model: Model) -> Iterator[tuple[Place, Slot]]:
    for prefix, layer in dict(model.layers()).items():
        for is_parameter, table in enumerate((_torch.own_buffers(layer), _torch.own_parameters(layer))):
            for name, _ in table.items():
                yield (prefix, name), Slot(layer, name, prefix + name, bool(is_parameter))


@torch.no_grad()
def _digest(tensor: Any, is_parameter: bool) -> tuple[tuple[int, ...] | None, int] | None:
    if is_lazy(tensor):
        return None, 0
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return None
    if tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        return None
    shape, values = tuple(tensor.shape), tensor.detach()
    if tensor.device.type == "xla":  # it would compile a graph for each shape
        values = values.cpu()
    if values.numel() > WHOLE and not is_parameter:
        return shape, int(checksum(values))
    stride = values.numel() // WHOLE | 1  # an odd one does not stay in one column
    values = values.resolve_conj().reshape(-1)[::stride].cpu().clone(memory_format=torch.contiguous_format)
    return shape, zlib.crc32(values.view(torch.uint8).numpy().data) if values.numel() else 0
