"""`Checkpoint(frozen=False)`: the frozen weights that a checkpoint leaves out, and knows again by their fingerprints.

Only a weight that still is as the script built it is left out. One that was trained before it was frozen is saved.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from abreast._torch import local_tensor
from abreast.checkpoint.matching import first_few
from abreast.checkpoint.tensorfile import is_storable
from abreast.dtensors import Region, is_first_copy, region_of, whole
from abreast.errors import CheckpointError
from abreast.optim.gradients import as_real, is_dtensor, widened
from abreast.state import TrainState

BLOCK = 1 << 18
"""How many values are widened to 64 bits at a time on a CPU, whose cache then holds them."""
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int32}


def note_base(state: TrainState) -> None:
    """Collective. Only a Trainer's first call counts, since a later one starts from trained weights."""
    if state.base is None:
        state.base = fingerprints({k: p for k, p in state.model.parameters().items() if _can_be_read(k, p)})


def without_base(state: TrainState, saved: dict[str, Any]) -> dict[str, Any]:
    """Collective: the TrainState's `state_dict` with fingerprints in place of the unchanged frozen weights."""
    if state.base is None:
        return saved
    named, ties = state.model.parameters(), state.model.ties()
    frozen = {key: named[key] for key in state.base if key in named and not named[key].requires_grad}
    base = {key: found for key, found in fingerprints(frozen).items() if found == state.base[key]}
    rest = {
        part: {k: v for k, v in saved[part].items() if ties.get(k, k) not in base} for part in ("weights", "average")
    }
    return saved | rest | {"base": base}


def weights_to_save(state: TrainState) -> dict[str, Any]:
    """At least those that a checkpoint will hold."""
    named, ties = state.model.parameters(), state.model.ties()
    frozen = {key for key in state.base or () if key in named and not named[key].requires_grad}
    return {key: value for key, value in state.model.weights().items() if ties.get(key, key) not in frozen}


def check_base(state: TrainState, saved: Mapping[str, Any]) -> None:
    """Collective: raises unless the model has the weights that the checkpoint has left out."""
    named, base = state.model.parameters(), saved.get("base", {})
    found = fingerprints({key: named[key] for key in base if key in named and _can_be_read(key, named[key])})
    if other := [key for key in base if found.get(key) != base[key]]:
        raise CheckpointError(
            f"The checkpoint was trained on another base model. It leaves out {len(base)} frozen weights, of which "
            f"{len(other)} are missing here or have other values or another dtype: {first_few(other)}. Load the same "
            "pretrained weights, in the same dtype and precision. If a frozen layer is random, seed it as before."
        )


def with_base(state: TrainState, saved: dict[str, Any]) -> dict[str, Any]:
    """The inverse of `without_base`, with the model's present weights."""
    if not (base := saved.get("base")):
        return saved
    named, ties = state.averaged_tensors(), state.model.ties()
    weights = {key: value for key, value in state.model.weights().items() if ties.get(key, key) in base}
    averaged = [key for key in base if saved["average"] and key in named and named[key].is_floating_point()]
    average = {key: widened(named[key].detach()) for key in averaged}
    return saved | {"weights": weights | saved["weights"], "average": average | saved["average"]}


def _can_be_read(key: str, parameter: Tensor) -> bool:
    if is_dtensor(parameter):
        return region_of(parameter) is not None
    return is_storable(key, parameter) and type(parameter).__torch_dispatch__ is Tensor.__torch_dispatch__


@torch.no_grad()
def fingerprints(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Collective for DTensors. Each is a sum over the values, so it is the same however the tensor is divided."""
    groups: dict[Any, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        if not is_dtensor(tensor):
            total = _weighted_sum(tensor.cpu() if tensor.device.type == "xla" else tensor, whole(tensor.shape))
            groups.setdefault(total.device, {})[key] = total
        else:
            total = _weighted_sum(local_tensor(tensor), region_of(tensor) or ()) * is_first_copy(tensor)
            groups.setdefault(tensor.device_mesh, {})[key] = total.to(tensor.device_mesh.device_type)  # type: ignore[attr-defined]
    totals: dict[str, int] = {}
    for place, own in groups.items():
        vector = torch.stack(list(own.values()))
        for axis in () if isinstance(place, torch.device) else range(place.ndim):
            dist.all_reduce(vector, group=place.get_group(axis))
        totals.update(zip(own, vector.tolist(), strict=True))
    kinds = {key: zlib.crc32(f"{tuple(tensor.shape)} {tensor.dtype}".encode()) for key, tensor in tensors.items()}
    return {key: f"{(totals[key] + kinds[key]) % 2**64:016x}" for key in tensors}


def _weighted_sum(values: Tensor, region: Region) -> Tensor:
    """The sum, modulo 2^64, of each value's bits times an odd number for its index in each dimension."""
    total = torch.zeros((), dtype=torch.int64, device=values.device)
    if not values.numel():
        return total
    values, region = (values, region) if region else (values[None], (slice(0, 1),))
    rows = max(1, (BLOCK if values.is_cpu else 64 * BLOCK) // values[0].numel())
    factors = [_odd_numbers(each, dim, values.device) for dim, each in enumerate(region)]
    for block, first in zip(values.split(rows), factors[0].split(rows), strict=True):
        real = as_real(block).contiguous()
        words = real.reshape(*block.shape, -1).view(_BITS[real.element_size()]).long()
        if words.shape[-1] > 1:  # the halves of a wide value
            words = (words * _odd_numbers(slice(0, words.shape[-1]), -1, values.device)).sum(-1, keepdim=True)
        sums = words[..., 0]
        for factor in reversed([first, *factors[1:]]):
            sums = sums.mul_(factor).sum(-1)
        total += sums
    return total


def _odd_numbers(indices: slice, dim: int, device: torch.device) -> Tensor:
    """Checkpoints hold what these give, so they must never change."""
    numbers = torch.arange(indices.start, indices.stop, device=device) * 64 + dim + 2
    for multiplier in (0x5851F42D4C957F2D, 0x2545F4914F6CDD1D):
        numbers = numbers * multiplier
        numbers = numbers ^ (numbers >> 29)
    return numbers | torch.ones_like(numbers)
