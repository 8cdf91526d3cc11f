"""Durable file operations: writes with fsync, renames and checksums."""

from __future__ import annotations

import errno
import hashlib
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

BLOCK = 8 << 20
IN_USE: tuple[type[OSError], ...] = (PermissionError,) if os.name == "nt" else ()
"""What Windows raises on renaming a folder while any process has a file in it open or mapped."""
IN_USE_SECONDS = 5.0


class FileInfo(TypedDict):
    """A file's entry in the manifest."""

    bytes: int
    sha256: str


def write_file(path: Path, chunks: Iterable[bytes | memoryview]) -> FileInfo:
    """Writes a new file and syncs it. Returns its size and checksum."""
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
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:  # Windows cannot open a folder
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def rename(old: Path, new: Path) -> None:
    """Retries on Windows while a file is in use, for example by a virus scanner."""
    deadline = time.monotonic() + IN_USE_SECONDS
    while True:
        try:
            old.rename(new)
            return
        except IN_USE:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(BLOCK):
            digest.update(block)
    return digest.hexdigest()
