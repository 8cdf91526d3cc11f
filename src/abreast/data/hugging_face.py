"""Special cases for the IterableDataset of Hugging Face's `datasets`. The package is never imported."""

from __future__ import annotations

from typing import Any


def is_hugging_face(stream: Any) -> bool:
    return type(stream).__module__ == "datasets.iterable_dataset"


def shallow_copy(stream: Any) -> Any:
    """A copy from `copy.copy` would share its `__dict__` with the original."""
    clone = object.__new__(type(stream))
    vars(clone).update(vars(stream))
    return clone


def _stages(stream: Any) -> set[str]:
    stages = [stream] if is_hugging_face(stream) else []
    for stage in stages:
        stages += [getattr(stage, name) for name in ("_ex_iterable", "ex_iterable") if hasattr(stage, name)]
        stages += getattr(stage, "ex_iterables", [])
    return {type(stage).__name__ for stage in stages}


def has_shuffle_buffer(stream: Any) -> bool:
    """Its state leaves out what is in the buffer, so loading it would drop those samples."""
    return "BufferShuffledExamplesIterable" in _stages(stream)


def is_unshuffled(stream: Any) -> bool:
    """Its `set_epoch` would shuffle the shards, although the user asked for nothing random."""
    return is_hugging_face(stream) and not any("Shuffled" in name or "Random" in name for name in _stages(stream))
