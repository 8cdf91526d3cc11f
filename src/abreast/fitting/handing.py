"""Carrying what training did to the user's objects back to the caller."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from abreast.data.moving import to_device
from abreast.strategies.base import overwrite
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
        "modes": model.modes(),
        "trainable": {name: parameter.requires_grad for name, parameter in recipe.named_parameters().items()},
        **state.training_state(recipe),
    }
    return to_device(packed, CPU)


def unpack(recipe: Recipe, packed: Mapping[str, Any]) -> None:
    model, formats = recipe.model, recipe.settings.formats
    _leave_meta(model.module)
    if formats.stored:
        stored = torch.float32 if formats.fp32_outside else formats.stored
        place([model.module], recipe.optimizers.values(), None, formats._replace(stored=stored))
    state.load_weights(recipe, packed["weights"])
    state.load_training_state(recipe, packed)
    with torch.no_grad():
        for name, buffer in model.module.named_buffers():
            value = packed["other buffers"].get(name)
            if value is not None and value.shape == buffer.shape:
                overwrite(buffer, value)
    model.set_modes(packed["modes"])
    for name, parameter in recipe.named_parameters().items():
        parameter.grad = None
        if parameter.requires_grad != packed["trainable"][name]:
            parameter.requires_grad_(packed["trainable"][name])


def _leave_meta(module: nn.Module) -> None:
    tensors: list[Tensor] = [*module.parameters(), *module.buffers()]
    for tensor in tensors:
        if tensor.is_meta:
            empty = torch.empty_like(tensor, device=CPU)
            twin = nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty
            torch.utils.swap_tensors(tensor, twin)
