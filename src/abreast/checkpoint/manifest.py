"""manifest.json: a checkpoint's version and step, and its files with their checksums."""

from __future__ import annotations

import errno
import hashlib
import json
import re
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from abreast.checkpoint.disk import FileInfo, write_file
from abreast.errors import CheckpointError
from abreast.storage.paths import Content, Location, each, sizes
from abreast.version import __version__

FORMAT, VERSION = "abreast checkpoint", 2
MANIFEST, WEIGHTS, TREE, TENSORS = "manifest.json", "weights.safetensors", "state.json", "state.safetensors"
SHARDS = "shards"
MAX_BYTES = 16 << 20
_FILE_NAME = re.compile(r"weights\.safetensors|state\.(json|safetensors)|shards/rank-[0-9]+\.safetensors")

Manifest = dict[str, Any]


class Damaged(CheckpointError):
    """A file of the checkpoint is missing, truncated or fails its checksum."""


def step_name(step: int) -> str:
    return f"step-{step:08d}"


def step_of(name: str) -> int | None:
    return int(match[1]) if (match := re.fullmatch(r"step-([0-9]{8,})", name)) else None


def shard_name(rank: int) -> str:
    return f"{SHARDS}/rank-{rank:05d}.safetensors"


def shard_names(manifest: Manifest) -> list[str]:
    return sorted(name for name in manifest["files"] if name.startswith(SHARDS))


def total_bytes(manifest: Manifest) -> int:
    return sum(info["bytes"] for info in manifest["files"].values())


def write_manifest(path: Location, metadata: Mapping[str, Any], files: Mapping[str, FileInfo]) -> None:
    origin = {"time": round(time.time(), 3), "abreast": __version__, "torch": str(torch.__version__)}
    manifest = {"format": FORMAT, "version": VERSION, **metadata, **origin, "files": files}
    write_file(path / MANIFEST, Content.of(json.dumps(manifest | {"sha256": _checksum(manifest)}, indent=1).encode()))


def read_manifest(path: Location) -> Manifest:
    try:
        if not (path / MANIFEST).is_file():
            raise _damaged(path, f"{MANIFEST} is missing")
        manifest = json.loads(_start_of(path / MANIFEST))
        if manifest["format"] != FORMAT:
            raise ValueError(manifest["format"])
        if manifest["version"] > VERSION:
            raise CheckpointError(
                f"The checkpoint {path} has format version {manifest['version']}, which is newer than version "
                f"{VERSION}, the last that abreast {__version__} reads. Upgrade abreast."
            )
        if manifest.pop("sha256") != _checksum(manifest):
            raise _damaged(path, f"{MANIFEST} does not match its checksum")
        counts = [manifest["step"], manifest["epoch"], *(info["bytes"] for info in manifest["files"].values())]
        if not all(type(count) is int for count in counts) or not all(map(_FILE_NAME.fullmatch, manifest["files"])):
            raise ValueError(manifest["files"])
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise _damaged(path, f"{MANIFEST} is cut short or is not a checkpoint's manifest") from None
    except OSError as error:
        raise unreadable(path, error) from error
    if step_of(path.name) not in (None, manifest["step"]):
        raise CheckpointError(
            f"The checkpoint {path} holds step {manifest['step']}, which its name does not say. "
            f"Rename it to {step_name(manifest['step'])}."
        )
    return manifest


def _start_of(path: Location) -> bytes:
    if not isinstance(path, Path):
        return path.read_bytes(0, min(path.size(), MAX_BYTES) or None)
    with open(path, "rb") as file:
        return file.read(MAX_BYTES)


def verify(path: Location) -> Manifest:
    """Checks every file's size and checksum, and returns the manifest. Raises `Damaged` on a mismatch."""
    manifest = verify_sizes(path)
    verify_files(path, manifest, manifest["files"])
    return manifest


def verify_sizes(path: Location) -> Manifest:
    manifest = read_manifest(path)
    try:
        found = {} if isinstance(path, Path) else sizes(path)
        for name, info in manifest["files"].items():
            if isinstance(path, Path) and (path / name).is_file():  # it may be behind a link
                found[name] = (path / name).stat().st_size
            if name not in found:
                raise _damaged(path, f"{name} is missing")
            if found[name] != info["bytes"]:
                raise _damaged(path, f"{name} has {found[name]:,} bytes, not {info['bytes']:,}")
    except OSError as error:
        raise unreadable(path, error) from error
    return manifest


def verify_files(path: Location, manifest: Manifest, names: Iterable[str], copy: Path | None = None) -> None:
    """Checks the checksums of these files, and meanwhile downloads them if there is a folder for the `copy`."""

    def check(name: str) -> None:
        info = manifest["files"][name]
        found = write_file(copy and copy / name, Content.of_file(path / name, info["bytes"]), sync=False)
        if found["sha256"] != info.get("sha256"):
            raise _damaged(path, f"{name} does not match its checksum")

    try:
        each(check, names)
    except OSError as error:
        if copy and error.errno == errno.ENOSPC:
            raise CheckpointError(
                f"There is no room to download {path} to {copy}. Set TMPDIR to a larger disk."
            ) from None
        raise unreadable(path, error) from error


def _checksum(manifest: Manifest) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _damaged(path: Location, how: str) -> Damaged:
    return Damaged(f"The checkpoint {path} is damaged: {how}.")


def unreadable(path: Location, error: OSError) -> CheckpointError:
    # Not damage: going back to an older checkpoint for a wrong permission or a network fault would waste work.
    return CheckpointError(f"Cannot read the checkpoint {path}: {error}. Mend that, or move it away.")
