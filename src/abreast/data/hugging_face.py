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


def _stages(outermost: Any) -> list[Any]:
    """A stream or one of its stages, and all the stages that feed it."""
    stages = [outermost]
    for stage in stages:
        stages += [getattr(stage, name) for name in ("_ex_iterable", "ex_iterable") if hasattr(stage, name)]
        stages += getattr(stage, "ex_iterables", [])
    return stages


def _has(outermost: Any, *words: str) -> bool:
    return any(word in type(stage).__name__ for stage in _stages(outermost) for word in words)


def has_shuffle_buffer(stream: Any) -> bool:
    """Its state leaves out what is in the buffer, so loading it would drop those samples."""
    return is_hugging_face(stream) and _has(stream, "BufferShuffled")


def must_stay_in_its_epoch(stream: Any) -> bool:
    """Whether `set_epoch` would shuffle the shards of an unshuffled stream, or change which samples it has."""
    if not is_hugging_face(stream):
        return False
    return not _has(stream, "Shuffled", "Random") or any(map(_selects_by_changing_order, _stages(stream)))


def _selects_by_changing_order(stage: Any) -> bool:
    name = type(stage).__name__
    if name.startswith(("Take", "Skip")):  # these fix the order of the shards, but not that of a shuffle before them
        return _has(stage, "Shuffled", "Random")
    return name.startswith("Filtered") and getattr(stage, "with_indices", False)
