"""The ranks of a run, in the groups that do different jobs."""

from __future__ import annotations

import math
from datetime import timedelta
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from abreast import comm
from abreast.comm import World
from abreast.errors import SetupError, check_count

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class Mesh:
    """The ranks as a grid: a row for each replica of the model, and a column for each part of a replica.

    Args:
        world: All ranks, which must make the Mesh together.
        model_parallel_size: How many consecutive ranks make up one replica.

    Attributes:
        world: All ranks. They agree to skip, stop and save.
        data: This rank's column, with one rank of each replica. Pieces are dealt to these ranks, and gradients,
            weights, buffers and metrics are summed over them.
        model: This rank's row. Its ranks run the same pieces.
    """

    def __init__(self, world: World, model_parallel_size: int = 1) -> None:
        check_count("model_parallel_size", width := model_parallel_size)
        if world.size % width:
            raise SetupError(
                f"The strategy's model_parallel_size is {width}, but the run has {world.size} rank(s). Use a multiple "
                f"of {width} devices."
            )
        self.world = world
        if width == 1:
            self.data, self.model = world, comm.alone(world.device)
        else:
            self.data = world.split(range(column, world.size, width) for column in range(width))
            self.model = world.split(range(first, first + width) for first in range(0, world.size, width))

    @cached_property
    def device_mesh(self) -> DeviceMesh:
        """The grid as torch's DeviceMesh, with the axes "data" and, if replicas have several ranks, "model".

        All ranks must first ask for it together.
        """
        return self.with_replicas(1)

    def with_replicas(self, replicas: int) -> DeviceMesh:
        """`device_mesh` with a first axis "replica", if there are several. "data" is then the ranks of one of them."""
        sizes = {"replica": replicas, "data": self.data.size // replicas, "model": self.model.size}
        axes = tuple((name, size) for name, size in sizes.items() if size > 1 or name == "data")
        return _device_mesh(dist.group.WORLD, self.world.device.type, axes, self.world.member.timeout)


@lru_cache(maxsize=8)  # each new mesh opens connections, which stay for the life of the process
def _device_mesh(group: Any, kind: str, axes: tuple[tuple[str, int], ...], timeout: float) -> DeviceMesh:
    """The groups are made here, since those of `init_device_mesh` would not have the run's timeout."""
    from torch.distributed.device_mesh import DeviceMesh

    names, sizes = zip(*axes, strict=True)
    if len(axes) == 1:
        return DeviceMesh.from_group(group, kind, mesh_dim_names=names)
    ranks = torch.arange(math.prod(sizes), dtype=torch.int32, device="cpu").view(sizes)
    lines = [ranks.movedim(axis, -1).reshape(-1, size).tolist() for axis, size in enumerate(sizes)]
    groups = [dist.new_subgroups_by_enumeration(each, timedelta(seconds=timeout))[0] for each in lines]
    return DeviceMesh.from_group(groups, kind, ranks, mesh_dim_names=names)
