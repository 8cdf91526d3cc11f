"""In which number formats a step runs, and the loss scale that fp16 needs."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from abreast import _torch
from abreast._torch import BatchNorm
from abreast.errors import SetupError, unknown_name
from abreast.tree import map_tensors, tensors

HALVES = (torch.float16, torch.bfloat16)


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

    @property
    def half(self) -> torch.dtype | None:
        """The dtype in which a model computes that takes and returns float32."""
        return self.working or (self.stored if self.fp32_outside else None)

    @property
    def uses_fp16(self) -> bool:
        return torch.float16 in (self.autocast, self.half)

    @property
    def afterwards(self) -> Formats:
        """The formats in which the user gets the model back."""
        return self._replace(stored=torch.float32) if self.fp32_outside else self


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
    """A precision with options, for the Trainer's `precision`.

    Args:
        name: "fp32", "bf16", "fp16", "bf16-true", "fp64", "bf16-master", "fp16-master", or Apex's "O0" to "O3".
        loss_scale: A number, or "dynamic". By default it is dynamic for fp16, except under "O3".
        batchnorm_fp32: Whether BatchNorm layers stay in float32 where the other weights are half.
    """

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
            if (formats.working or formats.stored) not in HALVES:
                raise SetupError(
                    f"batchnorm_fp32 applies to half weights, and precision {name!r} has none. Leave it out, or use "
                    '"bf16-true", "bf16-master", "fp16-master", "O2" or "O3".'
                )
            formats = formats._replace(batchnorm_fp32=batchnorm_fp32)
        self.name = name
        self.formats = formats

    def __repr__(self) -> str:
        return f"Precision({self.name!r})"


class LossScale:
    FIRST, LARGEST, GROWTH_INTERVAL = 2.0**16, 2.0**24, 2000

    def __init__(self, setting: float | Literal["dynamic"]) -> None:
        self.dynamic = setting == "dynamic"
        self.value = self.FIRST if setting == "dynamic" else float(setting)
        self.good_steps = 0
        self.weight_per_sample = 1.0
        """Under fp16, the last step's. It keeps the gradient near its final size before the total weight is known."""
        self._task: str | None = None
        self._by_task: dict[str, float] = {}

    def turn_to(self, task: str, turn: int) -> None:
        """Makes `weight_per_sample` that of this task, since one loss may count tokens and the next samples."""
        key = task or str(turn)  # a hand-written loop's losses are told apart by their order in the batch
        if key != self._task:
            if known := self.weights_by_task():
                self.weight_per_sample = known.get(key, 1.0)
            self._task, self._by_task = key, known

    def weights_by_task(self) -> dict[str, float]:
        return self._by_task | ({} if self._task is None else {self._task: self.weight_per_sample})

    def load_weights(self, last: float, by_task: Mapping[str, float]) -> None:
        self.weight_per_sample, self._task, self._by_task = last, None, dict(by_task)

    def follow_weight(self, weight_per_sample: float, grad_norm: float) -> bool:
        """Takes a step's weight. Returns whether fp16 may have left its range only because that was unexpected."""
        ratio, self.weight_per_sample = weight_per_sample / self.weight_per_sample, weight_per_sample
        return ratio < 1 / 8 or (ratio > 2 and not math.isfinite(grad_norm))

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


def dtype_for(tensor: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    """What a cast to `dtype` makes of `tensor`. A complex one stops at complex64, since half ones lack kernels."""
    if dtype is not None and tensor.is_floating_point():
        return dtype
    if dtype is None or tensor.dtype not in (torch.complex64, torch.complex128):
        return tensor.dtype
    return torch.complex128 if dtype == torch.float64 else torch.complex64


def cast_floats(tree: Any, dtype: torch.dtype) -> Any:
    # The common cases are spelled out, because torch.compile must trace them in the hooks below.
    if isinstance(tree, Tensor):
        return tree.to(dtype_for(tree, dtype)) if tree.is_floating_point() or tree.is_complex() else tree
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


def is_rotary(name: str, formats: Formats) -> bool:
    """Whether this buffer is exempt from half precision. A position multiplies these frequencies, and their error."""
    return name.endswith("inv_freq") and (formats.working or formats.stored) in HALVES


def needs_no_master(parameter: Tensor, formats: Formats) -> bool:
    return formats.working is not None and not parameter.requires_grad and parameter.is_floating_point()


def fp32_outside(
    roots: Sequence[nn.Module], layers: Sequence[nn.Module], dtype: torch.dtype
) -> AbstractContextManager[None]:
    """Inside, the models take float32 and return it. Layers cast their inputs too, since a step may call them."""
    takers = {*roots, *(layer for layer in layers if _torch.own_parameters(layer))}
    return _torch.forward_hooks(takers, _input_cast(dtype), roots, _output_cast)


@functools.cache
def _input_cast(dtype: torch.dtype) -> Any:
    return lambda _, args, kwargs: cast_floats((args, kwargs), dtype)


def _output_cast(module: nn.Module, args: Any, result: Any) -> Any:
    return cast_floats(result, torch.float32)


PRODUCTS = (
    "matmul",
    "__matmul__",
    "__rmatmul__",
    "mm",
    "bmm",
    "mv",
    "dot",
    "addmm",
    "einsum",
    "linear",
    "cdist",
    "lerp",
)
"""They refuse operands of two dtypes, which most other operations promote."""


class Promoting(TorchFunctionMode):
    """Inside, an operation on half and float32 tensors together runs in float32, or in the dtype that it writes to."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        dtypes = {tensor.dtype for tensor in tensors((args, kwargs)) if tensor.is_floating_point()}
        if len(dtypes) == 2 and torch.float32 in dtypes and torch.float64 not in dtypes:
            if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
                if isinstance(args[0], Tensor) and args[0].is_floating_point():
                    args, kwargs = cast_floats((args, kwargs), args[0].dtype)
            elif name in PRODUCTS:
                args, kwargs = cast_floats((args, kwargs), torch.float32)
        return function(*args, **kwargs)


@contextmanager
def working_copies(layers: Sequence[nn.Module], formats: Formats) -> Iterator[None]:
    """Swaps in half-precision copies of the weights for one piece, and adds their gradients to the masters'."""
    owned: list[Tensor] = [each for layer in layers for each in layer.parameters(False)]
    owned = [tensor for tensor in owned if not hasattr(tensor, "placements")]  # FSDP2 casts shards as it gathers them
    owned += [each for layer in layers for name, each in layer.named_buffers("", False) if not is_rotary(name, formats)]
    masters = {tensor: (tensor.data, tensor.grad) for tensor in owned if tensor.is_floating_point()}
    for tensor, (master, _) in masters.items():
        tensor.grad, tensor.data = None, master.to(formats.working)
    try:
        yield
    finally:
        for tensor, (master, earlier) in masters.items():
            _return_to_master(tensor, master, earlier)


def _return_to_master(tensor: Tensor, master: Tensor, earlier: Tensor | None) -> None:
    half, fresh = tensor.data, tensor.grad
    if not isinstance(tensor, nn.Parameter):  # a buffer keeps its full precision wherever the step left it alone
        master.copy_(torch.where(half == master.to(half.dtype), master, half))
    elif fresh is not None and master.dtype in HALVES:  # the step itself has unfrozen it
        master = master.float()
    tensor.grad, tensor.data = None, master
    if fresh is None:
        tensor.grad = earlier
    else:
        tensor.grad = fresh.to(master.dtype) if earlier is None else earlier.add_(fresh)
