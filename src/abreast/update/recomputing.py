"""Activation checkpointing that changes no result.

torch's restores only its own generators for the second run. A BatchNorm would count each piece twice, and a layer that
draws from Python or NumPy, or that reads what it has written, would give another gradient.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from abreast import tree
from abreast._torch import version
from abreast.errors import SetupError
from abreast.hugging_face import base_layers
from abreast.model import Model
from abreast.patterns import has_forward, select
from abreast.rerunning import LayerStates, with_caches_copied
from abreast.rng import preserved


def modules_to_recompute(model: Model, patterns: Any) -> list[nn.Module]:
    """The outermost of those that match, by their own name or by the one that they had before peft wrapped them."""
    if not patterns:
        return []
    named = [*((prefix, layer) for layer, prefix in base_layers(model.module)), *model.layers()]
    runs = [(prefix[:-1], layer) for prefix, layer in named if prefix and has_forward(layer)]
    runs = [(name, layer) for name, layer in runs if not isinstance(layer, torch.jit.ScriptModule)]
    chosen = select("`activation_checkpointing`", patterns, runs, "a forward method")
    inner = {layer for module in chosen for layer in module.modules() if layer is not module}
    return [layer for layer in model.module.modules() if layer in chosen and layer not in inner]


@contextmanager
def recomputing(modules: list[nn.Module]) -> Iterator[None]:
    """Inside, these modules keep only their inputs for the backward pass. Their own hooks still run once."""
    before = [vars(module).get("forward") for module in modules]
    for module in modules:
        vars(module)["forward"] = _Recomputed(module, module.forward)
    try:
        yield
    finally:
        for module, own in zip(modules, before, strict=True):
            del vars(module)["forward"]
            if own is not None:
                vars(module)["forward"] = own


class _Recomputed:
    """A class, so that a deep copy of the model runs its own layers."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        self.module, self.__wrapped__ = module, forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._checkpointed, recursive=False)(args, kwargs)
        return self._checkpointed(args, kwargs)

    def _checkpointed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        layers, inputs = LayerStates(self.module), with_caches_copied((args, kwargs))
        for_python, for_numpy = random.getstate(), np.random.get_state(legacy=False)
        first = [(args, kwargs)]

        def run(*_: Any) -> Any:
            with ExitStack() as stack:
                if not first:
                    stack.enter_context(layers.restored())
                    stack.enter_context(preserved())
                    random.setstate(for_python)
                    np.random.set_state(for_numpy)
                positional, keywords = first.pop() if first else with_caches_copied(inputs)
                return self.__wrapped__(*positional, **keywords)

        tensors = [tensor for tensor in tree.tensors((args, kwargs)) if not tensor.is_inference()]
        writes = list(map(version, tensors))
        result = checkpoint(run, *tensors, use_reentrant=False)  # torch restores the generator of their device
        if writes != list(map(version, tensors)):
            raise SetupError(
                f"A {type(self.module).__name__} in `activation_checkpointing` overwrites its input, so it cannot run "
                "again. Leave it out, or build its first layer with inplace=False."
            )
        return result
