"""Writing files so that they survive a power cut."""

from __future__ import annotations

import errno
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypedDict

BLOCK = 8 << 20


class Receipt(TypedDict):
    bytes: int
    sha256: str


def write_file(path: Path, chunks: Iterable[Any]) -> Receipt:
    """Writes flat buffers of bytes to a new file and syncs it."""
    digest, size = hashlib.sha256(), 0
    # Unbuffered, so that a loader worker forked meanwhile inherits nothing that it could flush.
    with open(path, "xb", buffering=0) as file:
        for chunk in chunks:
            rest = memoryview(chunk)
            while rest.nbytes:
                written = file.write(rest[:BLOCK])
                digest.update(rest[:written])
                rest, size = rest[written:], size + written
        os.fsync(file.fileno())
    return {"bytes": size, "sha256": digest.hexdigest()}


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(BLOCK):
            digest.update(block)
    return digest.hexdigest()
