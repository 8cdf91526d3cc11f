"""Frozen weights keep their half dtype under a precision with masters, and get a master when they are unfrozen."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from abreast._torch import assign_dtensor
from abreast.model import Model
from abreast.optim.gradients import is_dtensor
from abreast.precision import HALVES, Formats, cast_layers, is_rotary


def without_masters(module: nn.Module, formats: Formats) -> dict[Tensor, nn.Module]:
    """The parameters that have kept their half dtype because they are frozen, each with a layer that holds it."""
    layers = reversed(cast_layers(module, formats)) if formats.working else ()
    return {each: layer for layer in layers for each in layer.parameters(recurse=False) if each.dtype in HALVES}


@torch.no_grad()
def give_master(parameter: Tensor, layer: nn.Module) -> None:
    """Widens a frozen parameter that is about to be trained. Its values stay the same."""
    parameter.grad = None
    if not is_dtensor(parameter):
        parameter.data = parameter.data.float()
    elif parameter.dtype in HALVES:
        assign_dtensor(parameter, parameter.detach().float())
        nn.Module.load_state_dict(layer, {}, strict=False)  # has FSDP2 look at its shards again


def match_masters(model: Model, weights: Mapping[str, Any], formats: Formats) -> None:
    """Gives a master to each frozen parameter that has one in `weights`, since it was trained there."""
    layers = without_masters(model.module, formats)
    for key, parameter in model.parameters().items() if layers else ():
        if parameter in layers and getattr(weights.get(key), "dtype", None) is torch.float32:
            give_master(parameter, layers[parameter])


def in_kept_dtypes(weights: Mapping[str, Any], live: Mapping[str, Any], formats: Formats) -> dict[str, Any]:
    """`weights` in the model's dtypes, where the precision may have cast a tensor in one run and not in another."""

    def fitted(key: str, value: Any) -> Any:
        dtypes = {getattr(value, "dtype", None), getattr(live.get(key), "dtype", None)}
        by_precision = formats.working is not None or is_rotary(key, formats)
        return value.to(live[key].dtype) if by_precision and torch.float32 in dtypes and dtypes & {*HALVES} else value

    return {key: fitted(key, value) for key, value in weights.items()}
