"""execution="cuda-graph": a whole update is captured once for each shape of batch, and replayed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from abreast import tree
from abreast.data.pieces import Batch, Place
from abreast.errors import SetupError
from abreast.output import TRAINING
from abreast.rng import seed_all
from abreast.state import TrainState
from abreast.stats import StepStats
from abreast.update.runner import ModelRunner
from abreast.update.work import Work

WARM_UP_STEPS = 3
MOST_GRAPHS = 8
"""Batches of further shapes run without a graph."""


def check(state: TrainState) -> None:
    if state.config.micro_batch_size is not None:
        raise SetupError(
            "execution='cuda-graph' decides on the device, and cannot follow micro_batch_size. Leave that out, or use "
            'execution="eager".'
        )


class Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    stats: StepStats


class Update:
    """Stands in for the Engine's update, which under execution="no-read" only queues work on the device."""

    def __init__(self, update: Callable[[Work], StepStats], runner: ModelRunner) -> None:
        world = runner.world
        if world.device.type != "cuda" or world.size > 1:
            raise SetupError(
                f'execution="cuda-graph" runs on one CUDA device, and this run has {world.size} of the kind '
                f'{world.device.type!r}. Use execution="no-read".'
            )
        self._update, self._runner = update, runner
        self._seen: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, Captured] = {}

    def __call__(self, work: Work) -> StepStats:
        if work.on_gradients:
            raise SetupError('A CUDA graph cannot call on_gradients. Use execution="no-read".')
        (piece,) = work.batch.pieces
        data = piece.load()
        key = self._signature(work, data)
        if key not in self._graphs and len(self._graphs) < MOST_GRAPHS and len(self._seen) < 1000:
            self._seen[key] += 1
            if self._seen[key] > WARM_UP_STEPS:
                self._graphs[key] = self._capture(work, tree.map_tensors(Tensor.clone, data))
        if key not in self._graphs:
            return self._update(replace(work, batch=_loaded(work.batch, data)))
        graph, inputs, stats = self._graphs[key]
        for fixed, value in zip(inputs, tree.tensors(data), strict=True):
            fixed.copy_(value)
        seed_all(self._runner.state.seed, TRAINING, work.step, work.turn, 0, device=self._runner.world.device)
        graph.replay()
        place: tuple[int, Place] = (work.batch.index, 0)
        outputs = [(tree.map_tensors(Tensor.clone, output), place, size) for output, _, size in stats.outputs]
        return replace(stats, unread=cast(Tensor, stats.unread).clone(), outputs=outputs)

    def _signature(self, work: Work, data: Any) -> Hashable:
        """All that a graph takes as constant and the host can see."""
        shapes = repr(tree.map_tensors(lambda tensor: (tensor.shape, tensor.dtype), data))
        groups = [group for optimizer in work.task.optimizers.values() for group in optimizer.param_groups]
        options = [{key: value for key, value in group.items() if key not in ("params", "lr")} for group in groups]
        trainable = tuple(parameter.requires_grad for parameter in work.parameters)
        return shapes, repr(options), trainable, work.function, self._runner.state.module.training

    def _capture(self, work: Work, data: Any) -> Captured:
        graph = torch.cuda.CUDAGraph()
        for parameter in (*self._runner.state.module.parameters(), *work.parameters):
            parameter.grad = None
        self._runner.seeds = False  # a generator cannot be seeded during capture; each replay is seeded instead
        try:
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                stats = self._update(replace(work, batch=_loaded(work.batch, data)))
        except RuntimeError as error:
            raise SetupError(
                "The step could not be captured in a CUDA graph. It must not read values from the device, copy to it, "
                f'or make shapes that depend on values. Use execution="no-read". CUDA said: {error}'
            ) from error
        finally:
            self._runner.seeds = True
        return Captured(graph, tree.tensors(data), stats)


def _loaded(batch: Batch, data: Any) -> Batch:
    """The batch of one piece, with that piece's data already on the device."""
    return replace(batch, pieces=[replace(batch.pieces[0], load=lambda: data)])
