"""Loads one checkpoint."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from abreast.checkpoint.decoding import decode
from abreast.checkpoint.manifest import TENSORS, TREE, WEIGHTS, Manifest, shard_paths, total_bytes, verify
from abreast.checkpoint.tensorfile import TensorShards, map_shards
from abreast.errors import CheckpointError

LARGE = 256 << 20  # tensors of a checkpoint above this size stay mapped instead of being copied into memory


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The snapshot in a checkpoint, with full CPU tensors, after checking its checksums."""
    return load(Path(path), verify(Path(path)))


def is_large(manifest: Manifest) -> bool:
    return total_bytes(manifest) > LARGE


def load(path: Path, manifest: Manifest, *, joined: Path | None = None, lazy: bool = False) -> dict[str, Any]:
    """The snapshot in a verified checkpoint.

    `joined` is a file with its full tensors, to use instead of the shards. With `lazy`, those stay TensorShards.
    """
    # A user's object may keep the tensors that it loads, and Windows cannot prune a checkpoint that they map.
    copy = not lazy and (os.name == "nt" or not is_large(manifest))

    def get_tensor(name: str) -> Tensor | TensorShards:
        tensor = tensors[name]
        if isinstance(tensor, TensorShards):
            return tensor if lazy else tensor.full()
        return tensor.clone() if copy else tensor

    try:
        tensors: dict[str, Tensor | TensorShards] = {}
        tensors |= load_file(joined) if joined else map_shards(shard_paths(path, manifest))
        for name in manifest["files"].keys() & {WEIGHTS, TENSORS}:
            tensors |= load_file(path / name)
        tree = json.loads((path / TREE).read_bytes())
        weights = {key: decode(node, get_tensor) for key, node in tree["weights"].items()}
        state = decode(tree["state"], get_tensor)
    except (OSError, SafetensorError, ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise CheckpointError(f"Cannot read the checkpoint {path}: {type(error).__name__}: {error}") from error
    return {"step": manifest["step"], "epoch": manifest["epoch"], "weights": weights, "state": state}
