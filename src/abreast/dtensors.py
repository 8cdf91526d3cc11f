"""Which part of a DTensor this rank holds, on a mesh of any shape. It imports nothing of DTensor's, which is slow."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from abreast._torch import local_tensor

Region = tuple[slice, ...]
"""A start and a stop for each dimension of the full tensor."""


def whole(shape: torch.Size) -> Region:
    return tuple(slice(0, size) for size in shape)


def region_of(tensor: Any) -> Region | None:
    """None for a layout that is not made of torch's `Replicate` and `Shard`, or of FSDP2's shards of a `Shard`."""
    mesh, ranges = tensor.device_mesh, [range(size) for size in tensor.shape]
    divided = [(axis, each) for axis, each in enumerate(tensor.placements) if not each.is_replicate()]
    # FSDP2 comes first in the mesh, but it divides the part that tensor parallelism has left to a rank.
    for axis, placement in sorted(divided, key=lambda pair: hasattr(pair[1], "split_factor")):
        if type(placement).__name__ not in ("Shard", "_StridedShard"):
            return None
        size = -(-len(ranges[placement.dim]) // mesh.size(axis))  # as torch.chunk cuts
        ranges[placement.dim] = ranges[placement.dim][mesh.get_local_rank(axis) * size :][:size]
    if list(map(len, ranges)) != list(local_tensor(tensor).shape):
        return None
    return tuple(slice(each.start, each.stop) for each in ranges)


def is_divided(tensor: Any) -> bool:
    return not all(placement.is_replicate() for placement in tensor.placements)


def is_first_copy(tensor: Any) -> bool:
    """Whether this rank is the first of those in the tensor's mesh that hold the same part."""
    axes = [axis for axis, placement in enumerate(tensor.placements) if placement.is_replicate()]
    return not any(map(tensor.device_mesh.get_local_rank, axes))


@torch.no_grad()
def filled_like(like: Tensor, part: Tensor) -> Tensor:
    """A DTensor with the layout and the device of `like`, and a copy of `part` as this rank's shard."""
    result = torch.empty_like(like, dtype=part.dtype)
    local_tensor(result).copy_(part)
    return result
