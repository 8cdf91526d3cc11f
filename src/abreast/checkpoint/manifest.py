"""manifest.json: a checkpoint's version and step, and its files with their checksums."""

from __future__ import annotations

import hashlib
import json
import re
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from abreast.checkpoint.disk import FileInfo, sha256_of, write_file
from abreast.errors import CheckpointError
from abreast.version import __version__

FORMAT, VERSION = "abreast checkpoint", 1
MANIFEST, WEIGHTS, TREE, TENSORS = "manifest.json", "weights.safetensors", "state.json", "state.safetensors"
SHARDS = "shards"
MAX_BYTES = 16 << 20
_FILE_NAME = re.compile(r"weights\.safetensors|state\.(json|safetensors)|shards/rank-[0-9]+\.safetensors")

Manifest = dict[str, Any]


class Damaged(CheckpointError):
    """A file of the checkpoint is missing, truncated or fails its checksum."""


def shard_name(rank: int) -> str:
    return f"{SHARDS}/rank-{rank:05d}.safetensors"


def shard_paths(path: Path, manifest: Manifest) -> list[Path]:
    return [path / name for name in manifest["files"] if name.startswith(SHARDS)]


def total_bytes(manifest: Manifest) -> int:
    return sum(info["bytes"] for info in manifest["files"].values())


def write_manifest(path: Path, metadata: Mapping[str, Any], files: Mapping[str, FileInfo]) -> None:
    origin = {"time": round(time.time(), 3), "abreast": __version__, "torch": str(torch.__version__)}
    manifest = {"format": FORMAT, "version": VERSION, **metadata, **origin, "files": files}
    write_file(path / MANIFEST, [json.dumps(manifest | {"sha256": _checksum(manifest)}, indent=1).encode()])


def read_manifest(path: Path) -> Manifest:
    try:
        if not (path / MANIFEST).is_file():
            raise _damaged(path, f"{MANIFEST} is missing")
        with open(path / MANIFEST, "rb") as file:
            manifest = json.loads(file.read(MAX_BYTES))
        if manifest["format"] != FORMAT:
            raise ValueError(manifest["format"])
        if manifest["version"] > VERSION:
            raise CheckpointError(
                f"The checkpoint {path} has format version {manifest['version']}, which is newer than version "
                f"{VERSION}, the last that abreast {__version__} reads. Upgrade abreast."
            )
        if manifest.pop("sha256") != _checksum(manifest):
            raise _damaged(path, f"{MANIFEST} does not match its checksum")
        sizes = [manifest["step"], manifest["epoch"], *(info["bytes"] for info in manifest["files"].values())]
        if not all(type(size) is int for size in sizes) or not all(map(_FILE_NAME.fullmatch, manifest["files"])):
            raise ValueError(manifest["files"])
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise _damaged(path, f"{MANIFEST} is cut short or is not a checkpoint's manifest") from None
    except OSError as error:
        raise _unreadable(path, error) from error
    return manifest


def verify(path: Path) -> Manifest:
    """Checks every file's size and checksum, and returns the manifest. Raises `Damaged` on a mismatch."""
    manifest = read_manifest(path)
    files = manifest["files"]
    try:
        for name, info in files.items():
            if not (path / name).is_file():
                raise _damaged(path, f"{name} is missing")
            if (size := (path / name).stat().st_size) != info["bytes"]:
                raise _damaged(path, f"{name} has {size:,} bytes, not {info['bytes']:,}")
        with ThreadPoolExecutor(8) as pool:
            for name, found in zip(files, pool.map(sha256_of, [path / name for name in files]), strict=True):
                if found != files[name].get("sha256"):
                    raise _damaged(path, f"{name} does not match its checksum")
    except OSError as error:
        raise _unreadable(path, error) from error
    return manifest


def _checksum(manifest: Manifest) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _damaged(path: Path, how: str) -> Damaged:
    return Damaged(f"The checkpoint {path} is damaged: {how}.")


def _unreadable(path: Path, error: OSError) -> CheckpointError:
    # Not damage: going back to an older checkpoint for a wrong permission or a network fault would waste work.
    return CheckpointError(f"Cannot read the checkpoint {path}: {error}. Mend that, or move it away.")
