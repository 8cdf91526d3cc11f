"""One pass over a stream in one process: batching, seeding, and the position to resume from."""

from __future__ import annotations

import copy
from collections.abc import Callable
from itertools import islice
from typing import Any

from abreast.data.fingerprint import digest_values
from abreast.data.hugging_face import has_shuffle_buffer, is_hugging_face, twin_of


class Reader:
    """Yields lists of `batch_size` items of the stream. The last may be short."""

    digest: str | None = None
    """Of the epoch's first batch, if this reader read it."""

    def __init__(self, stream: Any, batch_size: int, drop_last: bool, seed: Callable[..., None], state: Any) -> None:
        """`seed(*path)` seeds the global generators."""
        self._batch_size, self._least, self._seed = batch_size, batch_size if drop_last else 1, seed
        self.count: int = state["count"] if state else 0
        self.ended: bool = state["ended"] if state else False
        # A Hugging Face dataset would go back to a loaded state whenever that epoch is run again.
        self._stream = twin_of(stream) if is_hugging_face(stream) else stream
        if state and state["stream"] is not None:
            self._stream.load_state_dict(copy.deepcopy(state["stream"]))
        seed()
        self._iterator: Any = iter(self._stream)
        if state and state["iterator"] is not None:
            self._iterator.load_state_dict(copy.deepcopy(state["iterator"]))
        self._owners = {
            "stream": self._stream if _is_stateful(self._stream) else None,
            "iterator": self._iterator if self._iterator is not self._stream and _is_stateful(self._iterator) else None,
        }
        self._resumable = any(x is not None for x in self._owners.values()) and not has_shuffle_buffer(stream)

    def __iter__(self) -> Reader:
        return self

    def __next__(self) -> list[Any]:
        if self.ended:
            raise StopIteration
        self._seed(self.count)
        samples = list(islice(self._iterator, self._batch_size))
        self.ended = len(samples) < self._batch_size
        if len(samples) < self._least:
            raise StopIteration
        if not self.count:
            self.digest = digest_values(samples)
        self.count += 1
        return samples

    def state(self) -> dict[str, Any] | None:
        """The position after the last batch, or None if the stream has to be replayed."""
        if not self._resumable:
            return None
        own = {name: None if owner is None else owner.state_dict() for name, owner in self._owners.items()}
        return {"count": self.count, "ended": self.ended, **copy.deepcopy(own)}


def _is_stateful(thing: Any) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")
