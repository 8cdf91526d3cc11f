"""Plans which rank saves which shard of each DTensor, with torch.distributed.checkpoint, which is slow to import.

Its FileSystemWriter stores a pickle, and its HuggingFaceStorageWriter holds two more copies of the shards. So the
StorageWriter below only collects them. The files have the layout that HuggingFaceStorageReader reads.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from abreast.errors import CheckpointError


class _ShardCollector(dcp.StorageWriter):
    """Receives the shards that this rank is to write, for the background writer."""

    def __init__(self) -> None:
        self.shards: dict[str, Tensor] = {}
        self.offsets: dict[str, list[int]] = {}

    def write_data(self, plan: dcp.SavePlan, planner: Any) -> Future[list[WriteResult]]:
        results = []
        for item in plan.items:
            assert item.tensor_data is not None
            self.shards[item.index.fqn] = shard = planner.resolve_data(item).detach()
            self.offsets[item.index.fqn] = list(item.tensor_data.chunk.offsets)
            results.append(WriteResult(item.index, shard.nbytes, None))
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        return plans

    def reset(self, checkpoint_id: Any = None) -> None: ...

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None: ...

    def finish(self, metadata: Any, results: Any) -> None: ...

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


def local_shards(tensors: Mapping[str, Any], ranks: int) -> tuple[dict[str, Tensor], dict[str, list[int]]]:
    """Collective: this rank's shards of the DTensors and their offsets. A replicated shard goes to one rank."""
    for name, tensor in tensors.items():
        if any(placement.is_partial() for placement in tensor.placements):
            raise CheckpointError(f"Cannot save {name}: it is a DTensor with a pending sum. Redistribute it first.")
    mesh = max((tensor.device_mesh for tensor in tensors.values()), key=lambda mesh: mesh.size())
    # All ranks must plan together, or each replica of a tensor-parallel model would write the same shards.
    group = mesh.get_group() if mesh.ndim == 1 and mesh.size() == ranks else None
    collector = _ShardCollector()
    try:
        dcp.save(dict(tensors), storage_writer=collector, process_group=group)
    except dcp.CheckpointException as error:  # not an Exception
        raise CheckpointError(f"Cannot save the sharded state: {error}") from error
    return collector.shards, collector.offsets
