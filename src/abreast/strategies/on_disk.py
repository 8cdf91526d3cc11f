"""Leaves a sharded model on the disk at the end of a call, in place of gathering it, and reads it back."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from abreast._torch import local_tensor
from abreast.buffers.frozen import checksums
from abreast.checkpoint.shard_folder import Gather, shard_folder_of, write_shards
from abreast.checkpoint.stored import TensorShards
from abreast.dtensors import is_divided, is_first_copy, region_of
from abreast.optim.gradients import is_dtensor
from abreast.placement import set_value
from abreast.state import TrainState
from abreast.strategies.mesh import Mesh


class OnDisk:
    """Remembers which shards were read from files, so that those which stay unchanged are not written again."""

    def __init__(self, state: TrainState, mesh: Mesh) -> None:
        self._state, self._mesh = state, mesh
        self._sources: dict[str, tuple[TensorShards, int]] = {}

    def note(self, read: Mapping[Tensor, TensorShards]) -> None:
        named = {name: tensor for name, tensor in self._shards().items() if tensor in read}
        for (name, tensor), checksum in zip(named.items(), checksums(named.values()), strict=True):
            self._sources[name] = read[tensor], checksum

    def _shards(self) -> dict[str, Any]:
        """By a name that is the same on all ranks."""
        state, parameters = self._state, self._state.model.parameters()
        named: dict[str, Any] = {f"weights/{name}": parameter for name, parameter in parameters.items()}
        for owner, optimizer in state.optimizers.items():
            for name, parameter in parameters.items():
                moments = optimizer.state.get(parameter, {})
                named |= {f"optimizers/{owner}/{name}/{key}": value for key, value in moments.items()}
        if average := state.config.average:
            named |= {f"average/{name}": value for name, value in average.averages.items()}
        return {name: each for name, each in named.items() if is_dtensor(each) and is_divided(each) and region_of(each)}

    def write(self, gather: Gather) -> dict[Tensor, TensorShards]:
        """Collective: returns where the values of each shard are now. Raises OSError on all ranks if one has failed."""
        state, mesh, shards = self._state, self._mesh, self._shards()
        read = {name: shards[name] for name, (source, _) in self._sources.items() if _fits(source, shards.get(name))}
        same = {name for name, now in zip(read, checksums(read.values()), strict=True) if now == self._sources[name][1]}
        stored = {name: self._sources[name][0] for name in set.intersection(*gather(same))}
        if stored.keys() != shards.keys():
            # A few unchanged tensors would keep all of an earlier call's folder.
            stored = {name: each for name, each in stored.items() if not any(map(shard_folder_of, each.files()))}
            own = {
                name: ([each.start for each in region_of(shard) or ()], local_tensor(shard))
                for name, shard in shards.items()
                if name not in stored and is_first_copy(shard)
                if mesh.model.is_main or "model" in shard.device_mesh.mesh_dim_names
            }
            written, share = write_shards(own, state.config.run_dir, mesh.world, gather, state.needed_afterwards)
            stored, state.shard_folder = stored | written, share
        return {shard: stored[name] for name, shard in shards.items()}


def read_weights(state: TrainState, names: Iterable[str] | None = None) -> None:
    """Puts these parameters, or else all, whole into this process's memory."""
    named = state.model.parameters() if state.on_disk else {}
    for name in state.on_disk.keys() & set(state.on_disk if names is None else names):
        parameter = named[name]
        device = state.home if parameter.is_meta else parameter.device
        set_value(parameter, state.on_disk[name].as_dtype(parameter.dtype).full().to(device))
        del state.on_disk[name]


def read_optimizers(state: TrainState) -> None:
    """It follows `read_weights`."""
    cast = state.config.formats.afterwards != state.config.formats
    for optimizer in state.optimizers.values():
        for parameter, moments in optimizer.state.items():
            for key, value in moments.items() if isinstance(moments, dict) else ():
                if isinstance(value, TensorShards):
                    moments[key] = value.full().to(parameter.device, parameter.dtype if cast else value.dtype)


def _fits(source: TensorShards, shard: Tensor | None) -> bool:
    return shard is not None and (shard.shape, shard.dtype) == (source.shape, source.dtype)
