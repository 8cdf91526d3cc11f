"""execution="cuda-graph": a whole update is captured once for each shape of batch, and replayed."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast import tree
from abreast.errors import SetupError
from abreast.rng import seed_all
from abreast.update.gradient import Request
from abreast.update.on_device import DeviceUpdater, Outputs, Trace
from abreast.update.rig import TRAINING, Rig
from abreast.update.tasks import Task
from abreast.update.updater import OnGradients

WARM_UP_STEPS = 3
MOST_GRAPHS = 8
"""Batches of further shapes run without a graph."""


@dataclass(frozen=True)
class Fixed:
    """A batch of one piece, whose tensors keep their addresses. It is its own piece."""

    data: Any
    size: int
    index: int = 0
    count: int = 1
    number: int = 0
    offset: int = 0
    filler: bool = False

    @property
    def pieces(self) -> list[Fixed]:
        return [self]

    def load(self) -> Any:
        return self.data


class Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    trace: Trace


class GraphUpdater(DeviceUpdater):
    def __init__(self, rig: Rig) -> None:
        if rig.world.device.type != "cuda" or rig.world.size > 1:
            raise SetupError(
                f'execution="cuda-graph" runs on one CUDA device, and this run has {rig.world.size} of the kind '
                f'{rig.world.device.type!r}. Use execution="no-read".'
            )
        super().__init__(rig)
        self.seen: Counter[Any] = Counter()
        self.graphs: dict[Any, Captured] = {}

    def trace(self, task: Task, request: Request, on_gradients: OnGradients | None) -> Trace:
        if on_gradients:
            raise SetupError('A CUDA graph cannot call on_gradients. Use execution="no-read".')
        (piece,) = request.batch.pieces
        data, index = piece.load(), request.batch.index
        request.batch = Fixed(data, piece.size, index)
        key = self._signature(task, request, data)
        if key not in self.graphs and len(self.graphs) < MOST_GRAPHS and len(self.seen) < 1000:
            self.seen[key] += 1
            if self.seen[key] > WARM_UP_STEPS:
                self.graphs[key] = self._capture(task, request)
        if key not in self.graphs:
            return super().trace(task, request, None)
        graph, inputs, trace = self.graphs[key]
        torch._foreach_copy_(inputs, tree.tensors(data))
        seed_all(self.rig.seed, TRAINING, request.step, request.turn, 0, device=self.replica.device)
        graph.replay()
        outputs = [(tree.map_tensors(Tensor.clone, output), (index, 0), size) for output, _, size in trace.outputs]
        return Trace(trace.sums.clone(), trace.names, Outputs(outputs))

    def _signature(self, task: Task, request: Request, data: Any) -> Any:
        """All that a graph takes as constant and the host can see."""
        shapes = repr(tree.map_tensors(lambda tensor: (tensor.shape, tensor.dtype), data))
        groups = [group for optimizer in task.optimizers.values() for group in optimizer.param_groups]
        options = repr(
            [{key: value for key, value in group.items() if key not in ("params", "lr")} for group in groups]
        )
        trainable = tuple(parameter.requires_grad for parameter in request.parameters)
        return shapes, options, trainable, request.function, self.rig.model.module.training

    def _capture(self, task: Task, request: Request) -> Captured:
        batch = request.batch
        request.batch = fixed = replace(batch, data=tree.map_tensors(Tensor.clone, batch.data))
        graph = torch.cuda.CUDAGraph()
        self.differentiator.clear(request.parameters)
        self.rig.seeds = False  # a generator cannot be seeded during capture; each replay is seeded instead
        try:
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                trace = super().trace(task, request, None)
        except RuntimeError as error:
            raise SetupError(
                "The step could not be captured in a CUDA graph. It must not read values from the device, copy to it, "
                f'or make shapes that depend on values. Use execution="no-read". CUDA said: {error}'
            ) from error
        finally:
            self.rig.seeds = True
        return Captured(graph, tree.tensors(fixed.data), trace)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seen, self.graphs = Counter(), {}  # the graphs point at the old state
        super().load_state_dict(state)
