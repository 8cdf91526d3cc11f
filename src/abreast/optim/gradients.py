"""Small operations on lists of gradients, dense or sparse."""

from __future__ import annotations

import cmath
import math
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from abreast._torch import foreach_mul, foreach_norm, local_tensor, sparse_values


def check_number(name: str, value: object, *, zero: bool = False) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not (float(value) > 0 or (zero and value == 0)):
        raise ValueError(f"{name} must be a number {'of at least' if zero else 'above'} 0, not {value!r}.")


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    """The values of the gradients that exist. Changing them in place changes `.grad`."""
    found = []
    for parameter in parameters:
        gradient = parameter.grad
        if gradient is None:
            continue
        if gradient.is_sparse:
            parameter.grad = gradient = gradient.coalesce()
            gradient = sparse_values(gradient)
        elif gradient.is_conj():  # backward through `.conj()` leaves a lazy view, which torch's list kernels refuse
            parameter.grad = gradient = gradient.resolve_conj()
        found.append(gradient)
    return found


def widened(tensor: Tensor) -> Tensor:
    """`tensor` in at least single precision."""
    if tensor.dtype is torch.complex32:
        return tensor.to(torch.complex64)
    return tensor.float() if tensor.element_size() < 4 else tensor


def as_real(tensor: Tensor) -> Tensor:
    """A complex tensor as pairs of real numbers, as torch's optimizers treat it. It is a view, unless `is_conj`."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def total_norm(tensors: Sequence[Tensor], order: float = 2.0) -> Tensor:
    """The norm of all the values together, in at least float32, without waiting for the device."""
    if any(map(is_dtensor, tensors)):
        tensors = _with_shards_measured(tensors, order)
    wide = [widened(tensor) for tensor in tensors if tensor.numel()]
    if not wide:
        return torch.zeros((), device=tensors[0].device if tensors else None)
    return torch.linalg.vector_norm(torch.stack(foreach_norm(wide, order)), order)


def _with_shards_measured(tensors: Sequence[Tensor], order: float) -> list[Tensor]:
    """Replaces DTensors with the ranks' norms of their shards. DTensor's own fails on several meshes."""
    plain = [tensor for tensor in tensors if not is_dtensor(tensor)]
    groups: dict[Any, list[Any]] = {}
    for tensor in cast(Any, filter(is_dtensor, tensors)):
        if any(placement.is_partial() for placement in tensor.placements):
            plain.append(tensor.full_tensor())
            continue
        groups.setdefault((tensor.device_mesh, tensor.placements), []).append(tensor)
    for (mesh, placements), group in groups.items():
        own = total_norm([local_tensor(tensor) for tensor in group], order).view(1)
        double = any(tensor.dtype in (torch.float64, torch.complex128) for tensor in group)
        own = own.to(torch.float64 if double else torch.float32)
        own = own.to(mesh.device_type)
        for axis in (axis for axis, placement in enumerate(placements) if not placement.is_replicate()):
            parts = [torch.empty_like(own) for _ in range(mesh.size(axis))]
            dist.all_gather(parts, own, group=mesh.get_group(axis))
            own = torch.cat(parts)
        plain.append(own)
    return plain


def all_finite(tensors: Sequence[Tensor]) -> bool:
    """The quickest test on the CPU. It may also say no because a sum overflowed."""
    return cmath.isfinite(sum([tensor.sum().item() for tensor in tensors]))


def host_norm(tensors: Sequence[Tensor]) -> float:
    """The 2-norm of tensors on the CPU."""
    squares = 0.0
    for tensor in tensors:
        flat = tensor.reshape(-1)
        if flat.dtype is not torch.float32 and flat.dtype is not torch.float64:
            flat = flat.abs().double() if flat.is_complex() else flat.float()
        squares += flat.dot(flat).item()
    if squares == math.inf:  # perhaps only the squares overflowed
        return math.hypot(*(torch.linalg.vector_norm(tensor.abs().double()).item() for tensor in tensors))
    return math.sqrt(squares)


def multiply(tensors: list[Tensor], factor: float | Tensor) -> None:
    plain = [local_tensor(tensor) if is_dtensor(tensor) else tensor for tensor in tensors]
    if isinstance(factor, Tensor) and not factor.is_cpu and (offloaded := [each for each in plain if each.is_cpu]):
        foreach_mul(offloaded, factor.cpu())
        plain = [each for each in plain if not each.is_cpu]
    if plain:
        foreach_mul(plain, factor)


def is_dtensor(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor and hasattr(tensor, "placements")  # importing the class takes a second


def scaled(loss: Tensor, factor: float | Tensor) -> Tensor:
    """`loss * factor`, in at least float32."""
    if isinstance(factor, float) and factor == 1.0:
        return loss
    wide = loss.float() if loss.element_size() < 4 else loss
    return wide * (factor.to(wide.dtype) if isinstance(factor, Tensor) else factor)
