"""Carrying the user's objects to a worker whole, and what training did to them back."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from abreast.data.moving import to_device
from abreast.optim.wrappers import Wrapper, layers_of
from abreast.strategies.placing import place
from abreast.update import state
from abreast.update.recipe import Recipe
from abreast.update.rig import CPU

Extras = list[tuple[Optimizer, dict[str, Any], bool]]


def optimizer_extras(recipe: Recipe) -> Extras:
    """What pickling an optimizer leaves out: its hooks, a subclass's attributes and a scheduler's patch."""
    extras = []
    for optimizer in (layer for outer in recipe.optimizers.values() for layer in layers_of(outer)):
        kept = {"step", *optimizer.__getstate__()}
        plain = not isinstance(optimizer, Wrapper) and type(optimizer).__getstate__ is Optimizer.__getstate__
        attributes = {name: value for name, value in vars(optimizer).items() if plain and name not in kept}
        extras.append((optimizer, attributes, hasattr(optimizer.step, "_wrapped_by_lr_sched")))
    return extras


def restore_optimizer_extras(extras: Extras) -> None:
    for optimizer, attributes, scheduled in extras:
        vars(optimizer).update(attributes)
        if scheduled and "step" not in vars(optimizer):  # a scheduler warns if its mark is gone
            step = functools.partial(type(optimizer).step, optimizer)
            vars(step)["_wrapped_by_lr_sched"] = True
            vars(optimizer)["step"] = step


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
            if value is not None and value.shape == buffer.shape and 0 not in buffer.stride():
                buffer.copy_(value)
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
