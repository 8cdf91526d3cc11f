"""Ways to clip. Each is a function of the parameters that changes their `.grad`, as a user's own is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from abreast._torch import local_tensor
from abreast.optim.gradients import as_real, check_number, gradients_of, is_dtensor, multiply, total_norm, widened

Clip = Callable[[Sequence[Tensor]], object]
EPSILON = 1e-6  # the one in torch.nn.utils.clip_grad_norm_


@dataclass(frozen=True)
class ClipNorm:
    """Scales all gradients together so that their norm is at most `limit`. `clip=1.0` means `ClipNorm(1.0)`.

    Args:
        limit: The largest norm.
        order: The kind of norm, as for `torch.linalg.vector_norm`.
    """

    limit: float
    _: KW_ONLY
    order: float = 2.0

    def __post_init__(self) -> None:
        check_number("The clipping limit", self.limit)
        check_number("order", self.order)

    def __call__(self, parameters: Sequence[Tensor]) -> None:
        gradients = gradients_of(parameters)
        norm = total_norm(gradients, self.order)
        multiply(gradients, (self.limit / (norm + EPSILON)).clamp(max=1.0))


@dataclass(frozen=True)
class ClipValue:
    """Clamps every gradient value, and each part of a complex one.

    Args:
        limit: The largest size of a value.
    """

    limit: float

    def __post_init__(self) -> None:
        check_number("The clipping limit", self.limit)

    def __call__(self, parameters: Sequence[Tensor]) -> None:
        for gradient in gradients_of(parameters):
            limit = min(self.limit, torch.finfo(gradient.dtype).max)  # fp16 cannot hold a large one
            as_real(local_tensor(gradient) if is_dtensor(gradient) else gradient).clamp_(-limit, limit)


@dataclass(frozen=True)
class ClipAdaptive:
    """Adaptive gradient clipping: a unit's gradient norm is at most `ratio` times max(its weight norm, `floor`).

    A unit is one index of a weight's first dimension, or the whole of a vector.

    Args:
        ratio: The largest ratio of a unit's gradient norm to its weight norm.
        floor: The least weight norm that is assumed, so that a unit of zeros can move.
    """

    ratio: float = 0.01
    _: KW_ONLY
    floor: float = 1e-3

    def __post_init__(self) -> None:
        check_number("ratio", self.ratio)
        check_number("floor", self.floor, zero=True)

    @torch.no_grad()
    def __call__(self, parameters: Sequence[Tensor]) -> None:
        for parameter in parameters:
            for gradient in gradients_of([parameter]):
                assert parameter.grad is not None
                weight = parameter[parameter.grad.indices()[0]] if parameter.grad.is_sparse else parameter
                allowed = _unit_norms(weight).clamp(min=self.floor) * self.ratio
                gradient.mul_((allowed / _unit_norms(gradient).clamp(min=1e-30)).clamp(max=1.0))


def clip_gradients(clip: Clip, parameters: list[Tensor], norm: float | None = None) -> None:
    """Applies `clip`. `norm` is the gradient's 2-norm, if that is known already."""
    if norm is not None and type(clip) is ClipNorm and clip.order == 2:
        if (factor := clip.limit / (norm + EPSILON)) < 1:
            multiply(gradients_of(parameters), factor)
    else:
        clip([parameter for parameter in parameters if parameter.grad is not None])


def _unit_norms(tensor: Tensor) -> Tensor:
    wide = widened(tensor)
    if wide.ndim <= 1:
        return torch.linalg.vector_norm(wide)
    return torch.linalg.vector_norm(wide, dim=tuple(range(1, wide.ndim)), keepdim=True)
