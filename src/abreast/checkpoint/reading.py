"""Reading one checkpoint."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from abreast.checkpoint.decoding import decode
from abreast.checkpoint.manifest import TENSORS, TREE, WEIGHTS, Manifest, shard_paths, verify
from abreast.checkpoint.tensorfile import Pieces, map_file, map_shards
from abreast.errors import CheckpointError

LARGE = 256 << 20  # tensors of a checkpoint above this size stay mapped instead of being copied into memory


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The snapshot in a checkpoint, with whole CPU tensors, after checking its checksums."""
    return load(Path(path), verify(Path(path)))


def is_large(manifest: Manifest) -> bool:
    return sum(receipt["bytes"] for receipt in manifest["files"].values()) > LARGE


def load(path: Path, manifest: Manifest, *, joined: Path | None = None, lazy: bool = False) -> dict[str, Any]:
    """The snapshot in a verified checkpoint.

    `joined` is a file in which its shards have been put together. With `lazy`, sharded tensors are left as Pieces.
    """
    # A user's object may keep the tensors that it loads, and Windows cannot prune a checkpoint that they map.
    copy = not lazy and (os.name == "nt" or not is_large(manifest))

    def tensor_named(name: str) -> Any:
        tensor = tensors[name]
        if isinstance(tensor, Pieces):
            return tensor if lazy else tensor.join()
        return tensor.clone() if copy else tensor

    with _reading(path):
        tensors: dict[str, Any] = {**(map_file(joined) if joined else map_shards(shard_paths(path, manifest)))}
        for name in manifest["files"].keys() & {WEIGHTS, TENSORS}:
            tensors |= map_file(path / name)
        tree = json.loads((path / TREE).read_bytes())
        weights = {key: decode(node, tensor_named) for key, node in tree["weights"].items()}
        state = decode(tree["state"], tensor_named)
    return {"step": manifest["step"], "epoch": manifest["epoch"], "weights": weights, "state": state}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise CheckpointError(f"Cannot read the checkpoint {path}: {type(error).__name__}: {error}") from error
