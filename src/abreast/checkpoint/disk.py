"""Durable file operations: writes and reads with checksums, synced folders and renames."""

from __future__ import annotations

import errno
import hashlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

from abreast.storage.paths import Content, Location, write

IN_USE: tuple[type[OSError], ...] = (PermissionError,) if os.name == "nt" else ()
"""What Windows raises on renaming a folder while any process has a file in it open or mapped."""
IN_USE_SECONDS = 5.0


class FileInfo(TypedDict):
    """A file's entry in the manifest."""

    bytes: int
    sha256: str


def write_file(path: Location | None, content: Content, sync: bool = True) -> FileInfo:
    """Returns the size and checksum of `content`, which it writes to `path` if there is one."""
    info = FileInfo(bytes=0, sha256="")

    def measured() -> Iterator[bytes | memoryview]:
        digest, size = hashlib.sha256(), 0
        for chunk in content:
            digest.update(chunk)
            size += len(chunk)
            yield chunk
        info.update({"bytes": size, "sha256": digest.hexdigest()})

    if path is None:
        for _ in measured():
            pass
    else:
        write(path, Content(measured, content.size), sync=sync)
    return info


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
