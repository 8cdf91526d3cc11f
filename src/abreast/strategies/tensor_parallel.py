"""Applies torch's parallel styles, and keeps what happens between them exact.

Between a colwise and a rowwise layer each rank has only some of the features, and the model's code does not know.
Such tensors are of the class `Divided`, which mends dropout and the gradients of whole tensors that meet them. What it
cannot know, such as a softmax over the features, is found by running each such module once with whole features.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module

from abreast import tree
from abreast.comm import World
from abreast.errors import SetupError
from abreast.model import Model
from abreast.output import BatchLoss
from abreast.patterns import has_forward
from abreast.rerunning import LayerStates, with_caches_copied
from abreast.rng import preserved
from abreast.strategies.plans import FEATURES, WHOLE, Planned

INEXACT_DROPOUT = (
    "The model draws random numbers, such as attention dropout, for features or heads that the plan divides. Each rank "
    "draws them for its own part, so the result differs from one device's. Set that dropout to 0, or pass a `plan` "
    "that leaves the module whole."
)
LEFT_DIVIDED = (
    "of which each rank has only a part: a colwise layer's output has come there without passing a rowwise layer. Give "
    "the layer between them RowwiseParallel(), or the colwise one output_layouts=Replicate()."
)


class TensorParallel:
    def __init__(self, model: Model, layers: Mapping[nn.Module, Planned], world: World, mesh: DeviceMesh) -> None:
        self.model, self.layers, self.world, self.mesh = model, layers, world, mesh
        self.kind: Any = type("Divided", (Divided,), {"parallel": self})
        self.shapes: dict[nn.Module, torch.Size] = {}
        """Of each colwise layer's last output."""
        self.checked: set[tuple[nn.Module, bool]] = set()
        self.checking = self.gathering = False
        self.taken: list[Tensor] = []
        """While `checking`, all features of each rowwise layer's input."""

    def apply(self) -> None:
        """Makes the layers' parameters DTensors, which unties them."""
        for layer, planned in self.layers.items():
            parallelize_module(layer, self.mesh, copy.copy(planned.style), src_data_rank=None)
            layer.register_forward_pre_hook(self._enter, prepend=True)
            layer.register_forward_hook(self._leave)
        for module, name in self._regions().items():
            module.register_forward_pre_hook(functools.partial(self._compare, name), with_kwargs=True)

    def mark_outputs(self) -> None:
        """Comes after FSDP2's hooks, which would be lost if they saw a `Divided` view that is then changed in place."""
        for layer in (layer for layer, planned in self.layers.items() if planned.gives_divided):
            layer.register_forward_hook(self._mark)

    def _regions(self) -> dict[nn.Module, str]:
        """For each colwise layer, the innermost module that also holds a rowwise one."""
        around: dict[nn.Module, tuple[nn.Module, str]] = {}
        for prefix, module in self.model.layers():
            inside = {layer: self.layers[layer] for layer in module.modules() if layer in self.layers}
            if has_forward(module) and any(each.takes_divided for each in inside.values()):
                name = repr(prefix[:-1]) if prefix else "the model"
                around |= {layer: (module, name) for layer, each in inside.items() if each.gives_divided}
        return dict(around.values())

    def check_result(self, result: Any) -> None:
        loss = getattr(result, "loss", result)
        values = tree.tensors([result, loss.values if isinstance(loss, BatchLoss) else None])
        if any(isinstance(value, Divided) for value in values):
            raise SetupError(f"The step returns a tensor {LEFT_DIVIDED}")

    def _enter(self, layer: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        planned, (value, *rest) = self.layers[layer], args
        if isinstance(value, Divided):
            if not planned.takes_divided:
                raise SetupError(f"The layer {planned.name!r} gets features {LEFT_DIVIDED}")
            value = value.as_subclass(Tensor)
        if planned.takes_divided and not isinstance(value, DTensor) and value.shape[-1] == layer.in_features:
            value = DTensor.from_local(value, self.mesh, [WHOLE]).redistribute(placements=[FEATURES])
        if planned.takes_divided and self.checking:
            self.taken.append(self._gathered(value))
        return (value, *rest)

    def _leave(self, layer: nn.Module, args: Any, output: Tensor) -> Tensor:
        if self.gathering and self.layers[layer].gives_divided:
            return self._gathered(output)
        # torch's local tensor may still await its collective, and must not be changed in place.
        return output if isinstance(output, DTensor) else output.clone()

    def _gathered(self, features: Tensor) -> Tensor:
        divided = features if isinstance(features, DTensor) else DTensor.from_local(features, self.mesh, [FEATURES])
        return divided.full_tensor().clone()

    def _mark(self, layer: nn.Module, args: Any, output: Tensor) -> Tensor:
        if self.gathering or isinstance(output, DTensor):
            return output
        self.shapes[layer] = output.shape
        return output.as_subclass(self.kind)

    def dropout(self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor | None:
        """Draws the mask of all features, as one device does. None if it is not known where this rank's lie."""
        if not (training and p):
            return input
        if input.shape not in self.shapes.values():
            self.world.warn(INEXACT_DROPOUT)
            return None
        width, size = input.shape[-1], self.mesh.size()
        ones = torch.ones(*input.shape[:-1], width * size, dtype=input.dtype, device=input.device)
        mask = F.dropout(ones, p, True, inplace).chunk(size, -1)[self.mesh.get_local_rank()].clone()
        return input.mul_(mask) if inplace else input * mask

    # The comparison with whole features

    def _compare(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The first time in each mode."""
        if self.checking or (module, module.training) in self.checked:
            return
        self.checked.add((module, module.training))
        self.checking = True
        try:
            same, drew = self._agrees(name, module, (args, kwargs), module.training)
            if not same and drew:
                same, drew = self._agrees(name, module, (args, kwargs), False)
                if same or drew:
                    self.world.warn(INEXACT_DROPOUT)
        finally:
            self.checking, self.gathering, self.taken = False, False, []
            torch.clear_autocast_cache()  # its half weights were made without a gradient
        if not (same or drew):
            raise _mixes_features(name, "gives another result")

    def _agrees(self, name: str, module: nn.Module, inputs: Any, training: bool) -> tuple[bool, bool]:
        """Whether the rowwise layers get the same from divided features as from whole ones, and whether it is random.

        The module's own output would hide a difference behind a residual connection, or a last layer of zeros.
        """
        self.gathering = True
        expected, drew = self._rerun(module, inputs, training)
        self.gathering = False
        try:
            actual, _ = self._rerun(module, inputs, training)
        except RuntimeError as error:
            raise _mixes_features(name, f"fails ({error})") from error
        half = torch.is_autocast_enabled(self.world.device.type) or next(module.parameters()).element_size() < 4
        for one, other in zip(expected, actual, strict=False):
            gap = (one.float() - other.float()).norm() if one.shape == other.shape else torch.inf
            if gap > (0.05 if half else 0.005) * one.float().norm():
                return False, drew
        return True, drew

    @torch.no_grad()
    def _rerun(self, module: nn.Module, inputs: Any, training: bool) -> tuple[list[Tensor], bool]:
        device, self.taken = self.world.device, []
        args, kwargs = tree.map_tensors(lambda tensor: tensor.clone(), with_caches_copied(inputs))
        with preserved(device):
            undisturbed = torch.rand(2, device=device)
        with preserved(device), LayerStates(module).restored():
            for layer in () if training else module.modules():
                layer.training = False
            module.forward(*args, **kwargs)
            return self.taken, not torch.equal(undisturbed, torch.rand(2, device=device))


def _mixes_features(name: str, what: str) -> SetupError:
    return SetupError(
        f"With its features divided by the plan, {name} {what}. Between a colwise and a rowwise layer each rank has "
        "only some features, so code there must not split or normalise them, and must count attention heads with -1. "
        "Give the colwise layer output_layouts=Replicate(), or leave both out of the plan."
    )


class Divided(Tensor):
    """This rank's features of a colwise layer's output, or what was computed from them."""

    parallel: ClassVar[TensorParallel]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if function is F.dropout and (dropped := cls.parallel.dropout(*args, **kwargs)) is not None:
            return dropped
        if name == "scaled_dot_product_attention" and (args[4] if len(args) > 4 else kwargs.get("dropout_p")):
            cls.parallel.world.warn(INEXACT_DROPOUT)
        if torch.is_grad_enabled() and name not in ("__get__", "__set__"):
            target = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
            rest, kwargs = tree.map_tensors(cls._shared, (args[target:], kwargs))
            args = (*args[:target], *rest)
        return super().__torch_function__(function, types, args, kwargs)

    @classmethod
    def _shared(cls, tensor: Tensor) -> Tensor:
        if isinstance(tensor, (Divided, DTensor)) or not tensor.requires_grad:
            return tensor
        return _SumGradient.apply(tensor, cls.parallel.mesh.get_group())


class _SumGradient(torch.autograd.Function):
    """A whole tensor that meets divided ones, such as the weight of a norm per head, gets a share on each rank."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total, None
