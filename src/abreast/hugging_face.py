"""Finding the way through the models of transformers and peft, without importing either."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from abreast._torch import own_modules

_WRAPPED = ("base_model", "model", "base_layer", "original_module", "token_adapter", "_orig_mod")


class BaseLayer(NamedTuple):
    layer: nn.Module
    prefix: str
    """Of its keys before peft wrapped the model. A wrapper has that of the layer whose place it took."""


def is_from(package: str, value: object, name: str | None = None) -> bool:
    """Whether the class of `value`, or one of its bases, is from that package and has that `name`."""
    kinds = (kind for kind in type(value).__mro__ if name in (None, kind.__name__))
    return any(kind.__module__.partition(".")[0] == package for kind in kinds)


def is_pretrained_model(layer: nn.Module) -> bool:
    return is_from("transformers", layer, "PreTrainedModel")


def base_layers(module: nn.Module, prefix: str = "") -> Iterator[BaseLayer]:
    """The layers that are no part of an adapter, parents first. A copy in `modules_to_save` counts as its original."""
    yield BaseLayer(module, prefix)
    wraps = is_from("peft", module) or "_orig_mod" in own_modules(module)
    for name, child in own_modules(module).items():
        if child is None:
            continue
        if not wraps:
            yield from base_layers(child, f"{prefix}{name}.")
        elif name in _WRAPPED or name == "modules_to_save":
            for each in [child] if name in _WRAPPED else child.children():
                yield from base_layers(each, prefix)


def adapter_layers(module: nn.Module) -> set[nn.Module]:
    """The layers that peft has added, with its wrappers."""
    return set(module.modules()) - {layer for layer, _ in base_layers(module) if not is_from("peft", layer)}


def pretrained_models(module: nn.Module) -> list[BaseLayer]:
    """The transformers models that are not inside another."""
    found: list[BaseLayer] = []
    for each in base_layers(module):
        if is_pretrained_model(each.layer) and not any(each.prefix.startswith(outer.prefix) for outer in found):
            found.append(each)
    return found
