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


def load_only_after_sharding(stream: Any) -> None:
    """For a `shallow_copy` in a loader worker, which has been given that worker's state.

    `datasets` loads it twice: before and after it picks the worker's shards. A shuffled stream has a state for each
    shard that it interleaves, so the first time raises IndexError.
    """
    name, attributes = "_prepare_ex_iterable_for_iteration", vars(stream)
    if (prepare := getattr(stream, name, None)) is None or "_starting_state_dict" not in attributes:
        return

    def prepare_without_state(*arguments: Any, **options: Any) -> Any:
        del attributes[name]
        state, attributes["_starting_state_dict"] = attributes["_starting_state_dict"], None
        try:
            return prepare(*arguments, **options)
        finally:
            attributes["_starting_state_dict"] = state

    attributes[name] = prepare_without_state


def _stages(outermost: Any) -> list[Any]:
    """A stream or one of its stages, and all the stages that feed it."""
    stages = [outermost]
    for stage in stages:
        stages += [getattr(stage, name) for name in ("_ex_iterable", "ex_iterable") if hasattr(stage, name)]
        stages += getattr(stage, "ex_iterables", [])
    return stages


def _has(outermost: Any, *words: str) -> bool:
    return any(word in type(stage).__name__ for stage in _stages(outermost) for word in words)


def shuffle_buffer_size(stream: Any) -> int:
    """Of all its buffers, or 0. Its state leaves out what is in them, so loading that drops those samples."""
    stages = _stages(stream) if is_hugging_face(stream) else []
    return sum(max(getattr(stage, "buffer_size", 1), 1) for stage in stages if "BufferShuffled" in type(stage).__name__)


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
