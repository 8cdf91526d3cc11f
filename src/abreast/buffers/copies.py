"""Writes to the gathered or half-precision copies of parameters, which are dropped when their piece is over."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from abreast._torch import has_compiled
from abreast.buffers.frozen import checksums
from abreast.buffers.slots import writable
from abreast.comm import World
from abreast.optim.gradients import is_dtensor


class _Sums:
    """The checksums of the parameters that some layers hold just now."""

    def __init__(self, layers: Iterable[nn.Module], shards: bool) -> None:
        self._layers, self._shards = list(layers), shards
        self._tensors = self._held()
        self._sums = dict(zip(self._tensors, checksums(self._tensors.values()), strict=True))

    def _held(self) -> dict[int, Tensor]:
        held = (each for layer in self._layers for each in layer.parameters(recurse=False))
        return {id(each): each for each in held if (self._shards if is_dtensor(each) else _is_readable(each))}

    def changed(self) -> bool:
        same = {key: tensor for key, tensor in self._held().items() if key in self._tensors}
        return checksums(same.values()) != [self._sums[key] for key in same]


def _is_readable(tensor: Tensor) -> bool:
    return type(tensor) is nn.Parameter and tensor.numel() > 0 and writable(tensor)


def _has_own_forward(layer: nn.Module) -> bool:
    if isinstance(layer, torch.jit.ScriptModule):  # it takes no hooks
        return False
    return not str(getattr(layer.forward, "__module__", "")).startswith("torch.")


def announcing_writes(step: Callable[[Any, Any], Any], module: nn.Module, world: World) -> Callable[[Any, Any], Any]:
    """The step, with a warning if it writes to a parameter."""
    running: dict[nn.Module, _Sums] = {}

    def judge(sums: _Sums | None) -> None:
        if sums and sums.changed():
            world.warn(
                'The step writes to a parameter. Under "fsdp" and with master weights it sees only copies, so the '
                "write is lost or made once for each piece. Write to it in a callback's on_step_end, which runs once "
                "per batch. To mask a weight, compute with `weight * mask` instead."
            )

    def enter(layer: nn.Module, _: Any) -> None:
        if not torch.compiler.is_compiling():
            running[layer] = _Sums([layer, *layer.children()], shards=False)

    def leave(layer: nn.Module, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            judge(running.pop(layer, None))

    @functools.wraps(step)
    def checked(model: Any, data: Any) -> Any:
        sums = _Sums(module.modules(), shards=True)
        with ExitStack() as hooks:
            # A gathered parameter exists only inside a forward pass. New hooks would have compiled code compiled anew.
            if any(map(is_dtensor, module.parameters())) and not has_compiled():
                for layer in filter(_has_own_forward, module.modules()):
                    hooks.enter_context(layer.register_forward_pre_hook(enter))
                    hooks.enter_context(layer.register_forward_hook(leave, prepend=True))
            result = step(model, data)
        judge(sums)
        return result

    return checked
