"""Saving DTensors through torch.distributed.checkpoint, which is slow to import: load this only when there are some.

Its own file writer describes a checkpoint with a pickle, and its safetensors writer holds two more copies of the
shards. So it gets the storage back end below, and the files have the layout that its HuggingFaceStorageReader reads.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from abreast.errors import CheckpointError


class _Collector(dcp.StorageWriter):
    """Receives the pieces that this rank is to write, for the background writer."""

    def __init__(self) -> None:
        self.pieces: dict[str, Tensor] = {}
        self.offsets: dict[str, list[int]] = {}

    def write_data(self, plan: Any, planner: Any) -> Future[list[WriteResult]]:
        results = []
        for item in plan.items:
            self.pieces[item.index.fqn] = piece = planner.resolve_data(item).detach()
            self.offsets[item.index.fqn] = list(item.tensor_data.chunk.offsets)
            results.append(WriteResult(item.index, piece.nbytes, None))
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        return plans

    def reset(self, checkpoint_id: Any = None) -> None: ...

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None: ...

    def finish(self, metadata: Any, results: Any) -> None: ...

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


def own_shards(tensors: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, list[int]]]:
    """Collective: this rank's pieces of the DTensors and their offsets. A piece that several ranks hold goes to one."""
    for name, tensor in tensors.items():
        if any(placement.is_partial() for placement in tensor.placements):
            raise CheckpointError(f"Cannot save {name}: it is a DTensor with a pending sum. Redistribute it first.")
    mesh = max((tensor.device_mesh for tensor in tensors.values()), key=lambda mesh: mesh.size())
    collector = _Collector()
    try:
        dcp.save(dict(tensors), storage_writer=collector, process_group=mesh.get_group() if mesh.ndim == 1 else None)
    except dcp.CheckpointException as error:  # not an Exception
        raise CheckpointError(f"Cannot save the sharded state: {error}") from error
    return collector.pieces, collector.offsets
