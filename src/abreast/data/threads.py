"""Ranks that are threads of one process share its global generators, and often the data object too."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from functools import partial
from itertools import tee
from typing import Any

from abreast.comm import World, shares_process, taking_turns
from abreast.data.pieces import Batch, Pass
from abreast.data.source import SourceConfig

_shared_iterators: dict[tuple[int, int, int], Iterator[Any]] = {}


def in_turns(batches: Iterator[Batch], world: World) -> Pass:
    """`batches`, loaded by one thread at a time, so that each sees the seeds that it has set."""

    def take(get: Callable[..., Any], *arguments: Any) -> Any:
        try:
            with taking_turns(world):
                batch = get(*arguments)
        finally:
            _shared_iterators.clear()
        if batch is not None:
            batch.recut = partial(take, batch.recut)
        return batch

    while (batch := take(next, batches, None)) is not None:
        yield batch


def call_once_per_process(config: SourceConfig, target: object, epoch: int, function: Callable[[], object]) -> None:
    """Calls `function`, unless another thread has just done so for the same `target`."""
    once_per_process(config, target, epoch, lambda: iter([function()]))


def once_per_process(
    config: SourceConfig, iterable: object, epoch: int, begin: Callable[[], Iterator[Any]]
) -> Iterator[Any]:
    """A pass over an `iterable` that may be stateful: the first thread calls `begin`, and all see every item."""
    if config.data_rank.world_size == 1 or not shares_process(config.world):
        return begin()
    key = id(iterable), config.seed, epoch  # a Zip may begin several passes over it in one turn
    if key not in _shared_iterators:
        (_shared_iterators[key],) = tee(begin(), 1)
    return copy.copy(_shared_iterators[key])
