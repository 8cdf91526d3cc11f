"""In which number formats a step runs, and the loss scale that fp16 needs."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from abreast.errors import SetupError, unknown_name
from abreast.tree import map_tensors

BatchNorm = nn.modules.batchnorm._BatchNorm
_HOOK_KEY = -1


class Formats(NamedTuple):
    stored: torch.dtype | None = None
    """The dtype of the weights that the optimizer updates; None leaves them as they are."""
    working: torch.dtype | None = None
    """The dtype of the copies that forward and backward use, where the stored weights are their masters."""
    autocast: torch.dtype | None = None
    loss_scale: float | Literal["dynamic"] = 1.0
    batchnorm_fp32: bool = False
    fp32_outside: bool = False
    """Whether the model takes and returns float32 although it computes in half precision."""


_FP16_MASTER = Formats(torch.float32, torch.float16, None, "dynamic", batchnorm_fp32=True, fp32_outside=True)
_FORMATS = {
    "fp32": Formats(),
    "bf16": Formats(autocast=torch.bfloat16),
    "fp16": Formats(autocast=torch.float16, loss_scale="dynamic"),
    "bf16-true": Formats(stored=torch.bfloat16),
    "fp64": Formats(stored=torch.float64),
    "bf16-master": _FP16_MASTER._replace(working=torch.bfloat16, loss_scale=1.0),
    "fp16-master": _FP16_MASTER,
    "O0": Formats(stored=torch.float32),
    "O1": Formats(autocast=torch.float16, loss_scale="dynamic"),
    "O2": _FP16_MASTER,
    "O3": Formats(stored=torch.float16, fp32_outside=True),
}


class Precision:
    """A precision with options. `loss_scale` is a number or "dynamic"; `batchnorm_fp32` applies to half weights."""

    def __init__(
        self,
        name: str = "fp32",
        *,
        loss_scale: float | Literal["dynamic"] | None = None,
        batchnorm_fp32: bool | None = None,
    ) -> None:
        if not isinstance(name, str) or name not in _FORMATS:
            raise unknown_name("precision", name, _FORMATS)
        formats = _FORMATS[name]
        if loss_scale is not None:
            if loss_scale != "dynamic" and not (isinstance(loss_scale, (int, float)) and 0 < loss_scale < math.inf):
                raise SetupError(f'loss_scale must be a positive number or "dynamic", not {loss_scale!r}.')
            formats = formats._replace(loss_scale=loss_scale)
        if batchnorm_fp32 is not None:
            if (formats.working or formats.stored) not in (torch.float16, torch.bfloat16):
                raise SetupError(
                    f"batchnorm_fp32 applies to half weights, and precision {name!r} has none. Leave it out, or use "
                    '"bf16-true", "bf16-master", "fp16-master", "O2" or "O3".'
                )
            formats = formats._replace(batchnorm_fp32=batchnorm_fp32)
        self.name = name
        self._formats = formats

    def __repr__(self) -> str:
        return f"Precision({self.name!r})"


class LossScale:
    FIRST, LARGEST, GROWTH_INTERVAL = 2.0**16, 2.0**24, 2000

    def __init__(self, setting: float | Literal["dynamic"]) -> None:
        self.dynamic = setting == "dynamic"
        self.value = self.FIRST if setting == "dynamic" else float(setting)
        self.good_steps = 0

    def record(self, finite: bool) -> None:
        if not self.dynamic:
            return
        self.good_steps = self.good_steps + 1 if finite else 0
        if not finite:
            self.value /= 2
        elif self.good_steps >= self.GROWTH_INTERVAL:
            self.value, self.good_steps = min(2 * self.value, self.LARGEST), 0

    def state_dict(self) -> dict[str, Any]:
        return {"value": self.value, "good_steps": self.good_steps} if self.dynamic else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.dynamic and state:
            self.value, self.good_steps = state["value"], state["good_steps"]


def cast_floats(tree: Any, dtype: torch.dtype) -> Any:
    # The common cases are spelled out, because torch.compile must trace them in the hooks below.
    if isinstance(tree, Tensor):
        return tree.to(dtype) if tree.is_floating_point() else tree
    if tree is None or isinstance(tree, (int, float, str)):
        return tree
    if type(tree) is tuple:
        return tuple([cast_floats(child, dtype) for child in tree])
    if type(tree) is dict:
        return {key: cast_floats(child, dtype) for key, child in tree.items()}
    return map_tensors(lambda tensor: cast_floats(tensor, dtype), tree)


def cast_layers(module: nn.Module, formats: Formats) -> list[nn.Module]:
    """The layers that take on a half dtype."""
    return [layer for layer in module.modules() if not (formats.batchnorm_fp32 and isinstance(layer, BatchNorm))]


@contextmanager
def fp32_outside(roots: Sequence[nn.Module], layers: Sequence[nn.Module], dtype: torch.dtype) -> Iterator[None]:
    """The models take float32 and return it. Layers cast too, since a step may call them directly."""
    takers = {*roots, *(layer for layer in layers if layer._parameters)}
    # Registering would give the hooks new keys each time, and torch 2.9 would then compile the model again.
    entries: list[tuple[Any, Any]] = [(taker._forward_pre_hooks, _input_cast(dtype)) for taker in takers]
    entries += [(taker._forward_pre_hooks_with_kwargs, True) for taker in takers]
    entries += [(root._forward_hooks, _output_cast) for root in roots]
    for hooks, value in entries:
        hooks[_HOOK_KEY] = value
    try:
        yield
    finally:
        for hooks, _ in entries:
            hooks.pop(_HOOK_KEY, None)


@functools.cache
def _input_cast(dtype: torch.dtype) -> Any:
    return lambda _, args, kwargs: cast_floats((args, kwargs), dtype)


def _output_cast(module: nn.Module, args: Any, result: Any) -> Any:
    return cast_floats(result, torch.float32)


@contextmanager
def working_copies(layers: Sequence[nn.Module], dtype: torch.dtype) -> Iterator[None]:
    """Inside, the layers hold half copies of their tensors. Outside, all see the masters and their gradients."""
    owned = (tensor for layer in layers for tensor in (*layer.parameters(False), *layer.buffers(False)))
    owned = (tensor for tensor in owned if not hasattr(tensor, "placements"))  # FSDP2 casts shards as it gathers them
    masters = {tensor: (tensor.data, tensor.grad) for tensor in owned if tensor.is_floating_point()}
    for tensor, (master, _) in masters.items():
        tensor.grad, tensor.data = None, master.to(dtype)
    try:
        yield
    finally:
        for tensor, (master, earlier) in masters.items():
            _return_to_master(tensor, master, earlier)


def _return_to_master(tensor: Tensor, master: Tensor, earlier: Tensor | None) -> None:
    half, fresh = tensor.data, tensor.grad
    if not isinstance(tensor, nn.Parameter):  # a buffer keeps its full precision wherever the step left it alone
        master.copy_(torch.where(half == master.to(half.dtype), master, half))
    tensor.grad, tensor.data = None, master
    if fresh is None:
        tensor.grad = earlier
    else:
        tensor.grad = fresh.to(master.dtype) if earlier is None else earlier.add_(fresh)
