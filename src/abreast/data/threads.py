"""Ranks that are threads of one process share its global generators, and often the data object too."""

from __future__ import annotations

import copy
from collections.abc import Callable, Generator, Iterator
from functools import partial
from itertools import tee
from typing import Any

from abreast.comm import World, shares_process, taking_turns
from abreast.data.pieces import Batch
from abreast.data.source import Setting

_begun_this_turn: dict[int, Iterator[Any]] = {}


def in_turns(batches: Iterator[Batch], world: World) -> Generator[Batch, None, None]:
    def take(get: Callable[..., Any], *arguments: Any) -> Any:
        try:
            with taking_turns(world):
                batch = get(*arguments)
        finally:
            _begun_this_turn.clear()
        if batch is not None:
            batch.recut = partial(take, batch.recut)
        return batch

    while (batch := take(next, batches, None)) is not None:
        yield batch


def once_per_process(setting: Setting, thing: object, begin: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """A pass over `thing`, which may keep its place in itself: the first thread begins it, and all see every item."""
    if setting.share.ranks == 1 or not shares_process(setting.world):
        return begin()
    if id(thing) not in _begun_this_turn:
        (_begun_this_turn[id(thing)],) = tee(begin(), 1)
    return copy.copy(_begun_this_turn[id(thing)])
