"""Finds and loads one checkpoint, in one process."""

from __future__ import annotations

import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from abreast.checkpoint.archive import older_rows
from abreast.checkpoint.decoding import decode
from abreast.checkpoint.manifest import (
    MANIFEST,
    TENSORS,
    TREE,
    WEIGHTS,
    Damaged,
    Manifest,
    shard_names,
    total_bytes,
    verify_files,
    verify_sizes,
)
from abreast.checkpoint.store import BEST, Store
from abreast.checkpoint.stored import TensorShards, join_shards, read_header
from abreast.errors import CheckpointError
from abreast.storage.paths import Location, as_location, reach
from abreast.storage.remote import RemotePath

LARGE = 256 << 20  # the weights and moments of a checkpoint above this size stay mapped instead of being copied
_MOMENT = re.compile(r"state/engine/optimizers/(.*)/state/state/([0-9]+)/[^/]+")
_AVERAGE = "state/engine/average/"

ReadPart = Callable[[str, TensorShards], Tensor]
"""Given a parameter's name and a stored tensor that belongs to it, reads what this rank needs."""


class Opened(NamedTuple):
    path: Location
    manifest: Manifest
    snapshot: dict[str, Any]
    skipped: list[str]
    """The errors of newer checkpoints that are damaged."""


def read(path: str | os.PathLike[str] | RemotePath) -> dict[str, Any]:
    """The snapshot in a checkpoint, with full CPU tensors and its whole history, after checking its checksums."""
    where = as_location(path)
    with download_folder(where) as copy:
        manifest = _fetch(where, copy)
        snapshot = load(_local(where, copy), manifest)
    if rows := older_rows(where, manifest)[0]:
        snapshot["state"]["history"][:0] = rows
    return snapshot


@contextmanager
def opened(path: Location, *, best: bool = False) -> Iterator[Opened]:
    """A checkpoint, or a run's newest whole one, for the commands. It changes nothing, and loads lazily."""
    reach(path)
    with download_folder(path) as copy:
        candidates = _candidates(path, best)
        if candidates == [path] or best:
            found, manifest, damaged = candidates[0], _fetch(candidates[0], copy), dict[Location, str]()
        else:
            found, manifest, damaged = newest_valid(candidates, lambda each: _fetch(each, copy))
        yield Opened(found, manifest, load(_local(found, copy), manifest, lazy=True), list(damaged.values()))


def _candidates(path: Location, best: bool) -> list[Location]:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Give a checkpoint or a run's folder.")
    folder = Store(path)
    is_run = folder.checkpoints.is_dir()
    if (path / MANIFEST).exists() or (not is_run and path.resolve().parent.name == "checkpoints" and path.is_dir()):
        if best:
            raise NotADirectoryError(f"--best needs a run's folder, but {path} is one checkpoint.")
        return [path]
    if not is_run:
        folder.checkpoints = path
    if not (found := [where for name, where in folder.whole().items() if (name == BEST) == best]):
        raise FileNotFoundError(
            f"There is no {'best ' * best}checkpoint in {path}. Give a run's folder or RUN_DIR/checkpoints/step-N."
        )
    return found


def newest_valid(
    paths: list[Location], verify: Callable[[Location], Manifest]
) -> tuple[Location, Manifest, dict[Location, str]]:
    """The last of these checkpoints that verifies, its manifest, and the error of each one after it."""
    damaged: dict[Location, str] = {}
    for path in reversed(paths):
        try:
            return path, verify(path), damaged
        except Damaged as error:
            damaged[path] = str(error)
    raise CheckpointError(
        f"{' '.join(damaged.values())} No whole checkpoint is left in {paths[0].parent.parent}. Restore one from a "
        "backup, or start again in another run_dir. Checkpoint(keep=2) or more leaves one to fall back on."
    )


@contextmanager
def download_folder(path: Location) -> Iterator[Path | None]:
    """A temporary folder, if `path` is in a store. Mapped tensors stay valid after it is deleted."""
    if isinstance(path, Path):
        yield None
        return
    with tempfile.TemporaryDirectory(prefix="abreast-checkpoint-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def _fetch(path: Location, copy: Path | None) -> Manifest:
    manifest = verify_sizes(path)
    verify_files(path, manifest, manifest["files"], copy)
    return manifest


def _local(path: Location, copy: Path | None) -> Path:
    local = copy or path
    assert isinstance(local, Path)
    return local


def is_large(manifest: Manifest) -> bool:
    return total_bytes(manifest) > LARGE


def load(
    path: Path,
    manifest: Manifest,
    *,
    joined: Path | None = None,
    headers: Mapping[RemotePath, bytes] | None = None,
    read_part: ReadPart | None = None,
    mapped: bool = True,
    lazy: bool = False,
) -> dict[str, Any]:
    """The snapshot in a verified checkpoint, with only its own rows of the history.

    Args:
        joined: A file with its full tensors, to use instead of the shards.
        headers: Those of the shards' files that are not in `path`.
        read_part: Reads a sharded tensor, which is otherwise read whole.
        mapped: Whether a large checkpoint's weights and moments may stay mapped, since loading will copy them. Nothing
            else ever does: a user's object may keep it, and on NFS a mapped file that is pruned ends the process.
        lazy: Copies nothing, and leaves sharded tensors as TensorShards.
    """
    mapped = mapped and os.name != "nt" and is_large(manifest)  # Windows cannot prune a file that is mapped

    def get_tensor(name: str) -> Tensor | TensorShards:
        tensor, owner = tensors[name], _owner(name, tree)
        if isinstance(tensor, TensorShards):
            return tensor if lazy else read_part(owner, tensor) if read_part and owner else tensor.full()
        return tensor if lazy or (mapped and owner) else tensor.clone()

    try:
        tensors: dict[str, Tensor | TensorShards] = {}
        tensors |= load_file(joined) if joined else join_shards(_shard_files(path, manifest, headers or {}))
        for name in manifest["files"].keys() & {WEIGHTS, TENSORS}:
            tensors |= load_file(path / name)
        tree = json.loads((path / TREE).read_bytes())
        weights = {key: decode(node, get_tensor) for key, node in tree["weights"].items()}
        state = decode(tree["state"], get_tensor)
    except (OSError, SafetensorError, ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise CheckpointError(f"Cannot read the checkpoint {path}: {type(error).__name__}: {error}") from error
    return {"step": manifest["step"], "epoch": manifest["epoch"], "weights": weights, "state": state}


def _shard_files(path: Path, manifest: Manifest, elsewhere: Mapping[RemotePath, bytes]) -> list[tuple[Location, bytes]]:
    absent = {remote.name for remote in elsewhere}
    here = [path / name for name in shard_names(manifest) if (path / name).name not in absent]
    return [*elsewhere.items(), *((file, read_header(file)) for file in here)]


def _owner(name: str, tree: Mapping[str, Any]) -> str | None:
    """The weight that a stored tensor is, or is a moment or the average of."""
    if name in tree["weights"]:
        return None if name.endswith("_extra_state") else name
    if name.startswith(_AVERAGE):
        return name.removeprefix(_AVERAGE)
    if (moment := _MOMENT.fullmatch(name)) and (optimizer := tree["state"]["engine"]["optimizers"].get(moment[1])):
        index = int(moment[2])
        for group in optimizer["parameters"]:
            if index < len(group):
                return group[index]
            index -= len(group)
    return None
