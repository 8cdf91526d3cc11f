"""A file that grows, in a bucket, where nothing can be appended: a local copy is written, and a thread uploads it.

Uploading all of a long log again and again would cost ever more. So in between, only its new bytes are uploaded, to
`.parts/NAME/DIGEST-OFFSET`. The digest is of the whole file that they follow. Closing leaves just the whole file.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from abreast.errors import CheckpointError
from abreast.storage.claims import check_generation, claim_over
from abreast.storage.paths import BLOCK, Content, Location, blocks, each, names, remove_folder, size_of, write
from abreast.storage.remote import is_impatient, without_retries

PARTS = ".parts"
PERIOD = 10.0
BYTES_PER_SECOND = 100_000
"""The most that uploads of the whole file take on average."""

_open: set[Mirror] = set()


def upload_now() -> None:
    """Ends the pause of every mirror's thread."""
    for mirror in list(_open):
        mirror.wake.set()


def download(path: Location, file: IO[bytes]) -> None:
    """Writes to `file` the file at `path` and the parts that follow it. Raises FileNotFoundError if there is none."""
    folder, digest = path.parent / PARTS / path.name, hashlib.sha256()
    found = names(folder)
    for block in blocks(path, size_of(path)):
        digest.update(block)
        file.write(block)
    found = [name for name in found if name.startswith(f"{digest.hexdigest()[:16]}-")]
    with suppress(FileNotFoundError):  # a running job has just replaced them with a newer whole file
        for first in range(0, len(found), 16):
            group = found[first : first + 16]
            for name, part in zip(group, each(lambda name: (folder / name).read_bytes(), group), strict=True):
                if (offset := int(name.partition("-")[2])) <= file.seek(0, os.SEEK_END):
                    file.seek(offset)
                    file.write(part)


def complete_uploads(folder: Location) -> None:
    """Joins the files in it with the parts that a killed job has left, for readers that know nothing of parts."""
    for name in names(folder / PARTS):
        Mirror(folder / name).close()


class Mirror:
    """Append to `path`, or change it inside `rewriting`. It starts as a copy of `target`, unless it is given."""

    def __init__(self, target: Location, path: Path | None = None) -> None:
        self._target, self._parts = target, target.parent / PARTS / target.name
        self._folder = None if path else tempfile.mkdtemp(prefix="abreast-log-")
        self.path = path or Path(self._folder or "", target.name)
        if path is None:
            try:
                with self.path.open("wb") as file:
                    download(target, file)
            except FileNotFoundError:
                self.path.unlink()
        self._lock, self.wake = threading.Lock(), threading.Event()
        self._claim, self._version, self._digest = claim_over(target), 0, ""
        self._sent_version: int | None = None
        """While it is `_version`, the file has only grown since its first `_sent` bytes were uploaded."""
        self._sent, self._sent_whole_at, self._has_parts, self._closing = 0, 0.0, True, False
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._follow, name="abreast upload", daemon=True)
        self._thread.start()
        _open.add(self)

    @contextmanager
    def rewriting(self) -> Iterator[None]:
        with self._lock:
            self._version += 1
            yield

    def close(self) -> None:
        """Waits for the last upload. If that fails, the local copy stays, and the error says where."""
        _open.discard(self)
        self._closing = True
        self.wake.set()
        self._thread.join(1.0 if is_impatient() else None)
        if self._thread.is_alive() or self._failure:
            cause = str(self._failure or "the job ended first").rstrip(".")
            raise OSError(f"{self._target} lacks its end ({cause}). The whole file is {self.path}.")
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _follow(self) -> None:
        while not self._closing:
            self.wake.wait(PERIOD)
            self.wake.clear()
            with suppress(OSError, CheckpointError), without_retries():  # the next round is the retry
                self._upload(whole=self._closing)
        try:
            self._upload(whole=True)
        except (OSError, CheckpointError) as error:
            self._failure = error

    def _upload(self, whole: bool) -> None:
        with self._lock:
            if not self.path.exists():
                return
            file, version = self.path.open("rb"), self._version
        with file:
            size, follows = file.seek(0, os.SEEK_END), self._sent_version == version
            if size == 0 or (follows and size == self._sent and not (whole and self._has_parts)):
                return
            whole = whole or not follows or (time.monotonic() - self._sent_whole_at) * BYTES_PER_SECOND >= size
            if self._claim:
                check_generation(self._claim.folder, self._claim.generation)
            if whole:
                self._sent_version = None  # if this fails, the store may have either one
                self._digest = _send(file, 0, size, self._target)
            else:
                _send(file, self._sent, size, self._parts / f"{self._digest}-{self._sent:015d}")
        self._sent, self._sent_version = size, version
        if whole:
            self._sent_whole_at = time.monotonic()
            if self._has_parts:
                remove_folder(self._parts)
                if isinstance(self._parts, Path):
                    with suppress(OSError):
                        self._parts.parent.rmdir()
        self._has_parts = not whole


def _send(file: IO[bytes], start: int, end: int, target: Location) -> str:
    """Returns the digest of what it has uploaded."""
    digest = hashlib.sha256()

    def chunks() -> Iterator[bytes]:
        nonlocal digest
        digest = hashlib.sha256()
        file.seek(start)
        while block := file.read(min(BLOCK, end - file.tell())):
            digest.update(block)
            yield block

    write(target, Content(chunks, end - start))
    return digest.hexdigest()[:16]
