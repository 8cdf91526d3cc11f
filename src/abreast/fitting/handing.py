"""Carrying what training did to the user's objects back to the caller."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from abreast.data.transfer import to_device
from abreast.errors import SetupError
from abreast.optim.wrappers import layers_of
from abreast.strategies.base import overwrite
from abreast.strategies.model import Model
from abreast.strategies.placing import place
from abreast.update import state
from abreast.update.recipe import Recipe
from abreast.update.rig import CPU


def pack(recipe: Recipe) -> dict[str, Any]:
    model = recipe.model
    weights = model.weights()
    buffers = {name: b for name, b in model.module.named_buffers() if model.plain_key(name) not in weights}
    packed = {
        "weights": weights,
        "other buffers": buffers,
        "optimizer counters": [_counters(layer) for layer in _optimizer_layers(recipe)],
        **state.training_state(recipe),
    }
    return to_device(packed, CPU)


def unpack(recipe: Recipe, packed: Mapping[str, Any]) -> None:
    model, formats = recipe.model, recipe.settings.formats
    _leave_meta(model.module)
    if formats.stored:
        stored = torch.float32 if formats.fp32_outside else formats.stored
        place([model.module], recipe.optimizers.values(), None, formats._replace(stored=stored))
    weights = packed["weights"]
    _follow_buffers(model, weights)
    known = model.weights()
    state.load_weights(recipe, {key: weights.get(key, value) for key, value in known.items()})
    if changed := sorted(weights.keys() ^ known.keys()):
        raise SetupError(
            f"The workers added or removed {changed[:5]}, which cannot be repeated in this process. The other weights "
            "are in your model. Change its layers between two calls of `fit`, or train under `abreast run`."
        )
    state.load_training_state(recipe, packed)
    for layer, counters in zip(_optimizer_layers(recipe), packed["optimizer counters"], strict=True):
        vars(layer).update(counters)
    with torch.no_grad():
        for name, buffer in model.module.named_buffers():
            value = packed["other buffers"].get(name)
            if value is not None and value.shape == buffer.shape:
                overwrite(buffer, value)
    for parameter in recipe.named_parameters().values():
        parameter.grad = None


def _optimizer_layers(recipe: Recipe) -> list[Optimizer]:
    return [layer for optimizer in recipe.optimizers.values() for layer in layers_of(optimizer)]


def _counters(optimizer: Optimizer) -> dict[str, Any]:
    """What a home-made optimizer may keep outside its `state_dict`."""
    return {name: value for name, value in vars(optimizer).items() if isinstance(value, (int, float, Tensor))}


def _follow_buffers(model: Model, weights: Mapping[str, Any]) -> None:
    """Makes room for buffers that the workers filled in or resized."""
    for prefix, layer in model.module.named_modules():
        for name, buffer in layer._buffers.items():
            value = weights.get(model.plain_key(f"{prefix}.{name}" if prefix else name))
            if isinstance(value, Tensor) and (buffer is None or (not is_lazy(buffer) and buffer.shape != value.shape)):
                layer._buffers[name] = torch.empty_like(value, device=CPU if buffer is None else buffer.device)


def _leave_meta(module: nn.Module) -> None:
    tensors: list[Tensor] = [*module.parameters(), *module.buffers()]
    for tensor in tensors:
        if tensor.is_meta:
            empty = torch.empty_like(tensor, device=CPU)
            twin = nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty
            torch.utils.swap_tensors(tensor, twin)
