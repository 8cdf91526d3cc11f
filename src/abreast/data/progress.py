"""How far training has read each stream in this process, so that a later call does not skip that far again."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple


class Progress(NamedTuple):
    batches: int
    digest: str | None
    """Of the epoch's first batch."""


_progress: dict[int, Progress] = {}
_held: deque[Any] = deque()  # the latest iterators that allow no weak reference; their ids must stay taken
_MAX_HELD = 8


def progress_of(stream: object) -> Progress | None:
    return _progress.get(id(stream))


def record_progress(stream: object, batches: int, digest: str | None) -> None:
    if id(stream) not in _progress:
        try:
            weakref.finalize(stream, _progress.pop, id(stream), None)
        except TypeError:
            if not isinstance(stream, Iterator):
                return
            _held.append(stream)
            if len(_held) > _MAX_HELD:
                del _progress[id(_held.popleft())]
    _progress[id(stream)] = Progress(batches, digest)
