"""The ranks of a run, in the groups that do different jobs."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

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
        from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

        kind = self.world.device.type
        if self.model.size == 1:
            return DeviceMesh.from_group(dist.group.WORLD, kind, mesh_dim_names=("data",))  # type: ignore[arg-type]
        return init_device_mesh(kind, (self.data.size, self.model.size), mesh_dim_names=("data", "model"))
