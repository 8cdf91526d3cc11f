"""Loading buffers that training has registered or resized into a model that is as it was built."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from abreast._torch import is_persistent, own_buffers, own_parameters
from abreast.buffers.resizing import install
from abreast.buffers.slots import Slot
from abreast.model import Model

Shapes = dict[str, list[int] | None]
"""By plain key. None stands for a buffer that is None, or not registered."""


def _shapes(model: Model) -> Shapes:
    return {
        prefix + name: None if buffer is None else list(buffer.shape)
        for prefix, layer in model.layers()
        for name, buffer in own_buffers(layer).items()
        if is_persistent(layer, name) and not nn.parameter.is_lazy(buffer)
    }


class BuiltShapes:
    """The shapes that the buffers had before training. They tell one that has grown from another model's."""

    def __init__(self) -> None:
        self._model: Model | None = None
        self._found: Shapes = {}
        self._lazy: set[str] = set()
        self._earlier: Shapes = {}
        """What checkpoints and other processes have said."""

    def attach(self, model: Model) -> None:
        self._model, self._found = model, _shapes(model)
        buffers = model.module.named_buffers()
        self._lazy = {model.plain_key(name) for name, buffer in buffers if nn.parameter.is_lazy(buffer)}

    def state_dict(self) -> Shapes:
        """Those of the buffers that have another shape by now."""
        now, found = _shapes(self._model) if self._model else {}, self._found
        changed = [key for key in sorted({*now, *found} - self._lazy) if now.get(key) != found.get(key)]
        return {key: found.get(key) for key in changed} | self._earlier

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._earlier = {**self._earlier, **saved}

    def changes(self, weights: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, tuple[Slot, Tensor | None]]:
        """The buffers that must take the shape they have in `weights`, since both were built alike.

        `saved` is the `state_dict` that goes with the weights.
        """
        assert self._model is not None
        layers, now, own = dict(self._model.layers()), _shapes(self._model), self.state_dict()
        changes = {}
        for key in {*saved, *own, *now}:
            name, value = key.rpartition(".")[2], weights.get(key)
            layer, shape = layers.get(key.removesuffix(name)), list(value.shape) if isinstance(value, Tensor) else None
            if layer is None or name in own_parameters(layer) or shape == now.get(key):
                continue
            # Older checkpoints do not say what has grown, but a fake quantiser is known to size itself.
            quantiser = hasattr(type(layer), "calculate_qparams") and now.get(key) == [1] and shape is not None
            if quantiser or saved.get(key, shape) == own.get(key, now.get(key)):
                changes[key] = Slot(layer, name, key), value
        return changes

    def as_fitted(self, weights: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
        """The model's weights, with the keys and shapes that `fit` would give them."""
        assert self._model is not None
        own = self._model.weights()
        for key, (_, value) in self.changes(weights, saved).items():
            own.pop(key, None)
            own.update({} if value is None else {key: value})
        return own

    def fit(self, weights: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
        """Makes room for `weights`."""
        assert self._model is not None
        module = self._model.module
        for slot, value in self.changes(weights, saved).values():
            near = (slot.get(), *slot.owner.parameters(), *module.parameters(), *module.buffers())
            device = next((each.device for each in near if each is not None and not each.is_meta), "cpu")
            install(slot, None if value is None else torch.empty_like(value, device=device), True)
