"""Which part of a snapshot goes into which file of a checkpoint."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from abreast.checkpoint.archive import Archive
from abreast.checkpoint.encoding import EncodedSnapshot
from abreast.checkpoint.manifest import TENSORS, TREE, WEIGHTS, shard_name
from abreast.checkpoint.tensorfile import is_storable, serialize
from abreast.storage.paths import Content

Offsets = Mapping[str, Sequence[int]]


def encode(
    snapshot: Mapping[str, Any], archive: Archive | None, **metadata: Any
) -> tuple[EncodedSnapshot, dict[str, Any]]:
    """The snapshot without the older rows of its history, and what its manifest says. Without an `archive`, no rows."""
    state, metadata = snapshot["state"], {"step": snapshot["step"], "epoch": snapshot["epoch"], **metadata}
    if isinstance(state, dict) and "history" in state:
        rows: list[Any] = []
        if archive is not None:
            metadata["history"], rows = archive.split(state["history"], weight_bytes(snapshot["weights"]))
        state = {**state, "history": rows}
    return EncodedSnapshot({"weights": snapshot["weights"], "state": state}), metadata


def weight_bytes(weights: Mapping[str, Any]) -> int:
    return sum(value.nbytes for name, value in weights.items() if is_storable(name, value))


def _by_file(
    encoded: EncodedSnapshot, tensors: Mapping[str, Tensor], offsets: Offsets | None = None, rank: int = 0
) -> dict[str, dict[str, Tensor]]:
    """With `offsets`, the tensors that have one go into this rank's file of shards."""
    state = dict(tensors)
    weights = {name: state.pop(name) for name in (encoded.weight_names if offsets is None else offsets)}
    return {WEIGHTS if offsets is None else shard_name(rank): weights} | ({} if rank else {TENSORS: state})


def files_of(
    encoded: EncodedSnapshot, tensors: Mapping[str, Tensor], offsets: Offsets | None = None, rank: int = 0
) -> dict[str, Content]:
    groups = _by_file(encoded, tensors, offsets, rank)
    files = {name: serialize(group, None if name == TENSORS else offsets) for name, group in groups.items()}
    return files if rank else {**files, TREE: _tree_of(encoded)}


def _tree_of(encoded: EncodedSnapshot) -> Content:
    tree = encoded.tree  # not `encoded`, whose tensors would stay alive
    return Content(lambda: [json.dumps(tree, separators=(",", ":"), allow_nan=False).encode()])
