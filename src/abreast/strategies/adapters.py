"""peft's own first values, for adapters that were built on the meta device."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from abreast.errors import SetupError
from abreast.hugging_face import adapter_layers, is_from


def resets(module: nn.Module) -> dict[nn.Module, Callable[[nn.Module], object]]:
    """For each of peft's wrappers whose first values do not depend on the base weights, what sets them."""
    configs = {name: each for layer in module.modules() for name, each in vars(layer).get("peft_config", {}).items()}
    found: dict[nn.Module, Callable[[nn.Module], object]] = {}
    for layer in module.modules():
        kind = type(layer).__module__
        if kind == "peft.tuners.lora.layer" and is_from("peft", layer, "LoraLayer"):
            ways = {name: getattr(configs.get(name), "init_lora_weights", None) for name in vars(layer)["r"]}
            if set(ways.values()) <= {True, False, "gaussian"} and not vars(layer).get("lora_variant"):
                found[layer] = partial(_reset_lora, ways=ways)
        elif kind == "peft.tuners.ia3.layer":
            vectors: Any = layer.ia3_l
            if all(getattr(configs.get(name), "init_ia3_weights", False) for name in vectors):
                found[layer] = _reset_ia3
    return found


def _reset_lora(layer: Any, ways: dict[str, Any]) -> None:
    for name, way in ways.items():
        for part in (each[name] for each in (layer.lora_A, layer.lora_B) if name in each):
            part.reset_parameters()
        layer.reset_lora_parameters(name, way)


def _reset_ia3(layer: Any) -> None:
    for name in layer.ia3_l:
        layer.reset_ia3_parameters(name)


def untrained(module: nn.Module, waiting: Callable[[Any], bool]) -> str | None:
    """A warning if parameters are `waiting` for random values where the user probably expects trained ones."""
    frozen = sum(each.numel() for each in module.parameters() if waiting(each) and not each.requires_grad)
    if 2 * frozen > sum(each.numel() for each in module.parameters()):
        return (
            "Most of the model is frozen, and since it is on the meta device that part gets random values. To load "
            "pretrained ones, pass FSDP(weights=the model's folder)."
        )
    configs = [each for layer in module.modules() for each in vars(layer).get("peft_config", {}).values()]
    was_saved = any(hasattr(config, "_peft_version_missing") for config in configs)  # peft's one trace of a file
    if was_saved and any(waiting(each) for layer in adapter_layers(module) for each in layer.parameters(False)):
        return (
            "The adapter's configuration is a saved one, but peft cannot load its weights on the meta device, so it "
            "starts anew. To go on from the saved adapter, pass FSDP(weights=[base folder, adapter folder])."
        )
    return None


def refuse_unknown(module: nn.Module, waiting: Callable[[Any], bool]) -> None:
    """Raises if a tensor of another kind of adapter is `waiting` for its first values."""
    unknown = adapter_layers(module) - {inner for layer in resets(module) for inner in layer.modules()}
    for name, layer in module.named_modules():
        if layer in unknown and any(map(waiting, (*layer.parameters(False), *layer.buffers(False)))):
            raise SetupError(
                f"The adapter {name!r} is on the meta device, where peft could not give it its first values. They can "
                'be made for IA3, and for LoRA without DoRA and with init_lora_weights True, False or "gaussian". For '
                "another kind, build the model on the CPU, or set the values with FSDP(init=function of a module)."
            )
