"""A path in an fsspec file system, with the part of pathlib's interface that a run needs. Its calls are retried.

It uses only fsspec's calls for one file. The others read `[`, `*` and `?` in a name as a pattern.
"""

from __future__ import annotations

import math
import os
import posixpath
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from abreast.errors import AbreastError

T = TypeVar("T")

PATIENCE = 120.0
"""The seconds for which a store may be away before its calls fail."""
LONGEST_PAUSE = 5.0
ANSWER_SECONDS, SECONDS_PER_BYTE = 30.0, 1e-5
"""How long one call may take. Drivers wait many minutes for a server that hangs."""
SAY_AFTER = 10.0
MOST_CONNECTIONS = 4  # each takes tens of MB, and a sweep may go through many URLs
DRIVERS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs", "abfss": "adlfs"}
_FINAL = (FileNotFoundError, FileExistsError, IsADirectoryError, PermissionError, NotImplementedError, AbreastError)
_MIB = 1 << 20

_thread = threading.local()


class Missing(OSError):
    """A driver, a bucket or a usable name. The message has the remedy."""


def is_impatient() -> bool:
    return getattr(_thread, "impatient", False)


@contextmanager
def without_retries() -> Iterator[None]:
    """Inside, this thread's calls fail at the first error."""
    before, _thread.impatient = is_impatient(), True
    try:
        yield
    finally:
        _thread.impatient = before


class _Connection:
    def __init__(self, fs: Any, root: str) -> None:
        self.fs, self.root = fs, root
        if isinstance(getattr(fs, "retries", None), int):  # s3fs multiplies these by botocore's
            fs.retries = min(fs.retries, 2)
        self._said_at = -math.inf
        self._outage = (-math.inf, -math.inf)
        """The first and the latest failure since a call succeeded. Calls share it, so their waits do not add up."""

    def retry(self, work: Callable[[], T]) -> T:
        since, pause = math.inf, 0.1
        while True:
            began = time.monotonic()
            try:
                result = work()
            except _FINAL:
                raise
            except Exception as error:  # each driver has its own classes for a lost connection
                now, (first, latest) = time.monotonic(), self._outage
                self._outage = (first if began - latest < 2 * LONGEST_PAUSE else max(began, now - ANSWER_SECONDS), now)
                since = min(since, self._outage[0])
                cause = f"{type(error).__name__}: {error}" if str(error) else "it does not answer"
                if is_impatient() or now - since >= PATIENCE:
                    raise OSError(cause) from error
                if now - since > SAY_AFTER and now - self._said_at > PATIENCE:
                    self._said_at, left = now, PATIENCE - (now - since)
                    print(f"abreast: the store fails ({cause}). Trying for {left:.0f} s more.", file=sys.stderr)
                time.sleep(pause)
                pause = min(2 * pause, LONGEST_PAUSE)
            else:
                self._outage = (-math.inf, -math.inf)
                return result


_connections: dict[tuple[int, str], _Connection] = {}
"""By process and URL. A forked child can neither use its parent's nor drop them, which would close their sockets."""


def _connect(url: str) -> _Connection:
    import fsspec

    for key in [key for key in list(_connections) if key[0] == os.getpid()][:-MOST_CONNECTIONS]:
        _connections.pop(key, None)
    try:
        return _Connection(*fsspec.url_to_fs(url, use_listings_cache=False, skip_instance_cache=True))
    except ImportError as error:
        driver = DRIVERS.get(url.partition("://")[0])
        remedy = f"Install it: pip install {driver}" if driver else str(error)
        raise Missing(f"its driver is missing. {remedy}") from error
    except Exception as error:  # an unknown protocol, or settings that the driver lacks
        raise OSError(str(error)) from error


def _arrived(url: str, key: str, fs: Any, root: str) -> RemotePath:
    _connections.setdefault((os.getpid(), url), _Connection(fs, root))
    return RemotePath(url, key)


@dataclass(frozen=True)
class RemotePath:
    url: str
    """As the user gave it."""
    key: str = ""
    """The way from there."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker gets the caller's driver, with the settings that the script gave to fsspec."""
        if (connection := _connections.get((os.getpid(), self.url))) is None:
            return RemotePath, (self.url, self.key)
        return _arrived, (self.url, self.key, connection.fs, connection.root)

    def __str__(self) -> str:
        return f"{self.url}/{self.key}" if self.key else self.url

    def __truediv__(self, name: str) -> RemotePath:
        return RemotePath(self.url, posixpath.join(self.key, name))

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def parent(self) -> RemotePath:
        if self.key:
            return RemotePath(self.url, posixpath.dirname(self.key))
        above = self.url.rpartition("/")[0]
        return RemotePath(above) if "://" in above else self

    def resolve(self) -> RemotePath:
        return self

    def connect(self) -> None:
        """Reads the credentials anew, and raises if there is no driver or no bucket. Some servers would create one."""
        _connections[os.getpid(), self.url] = _connect(self.url)
        if self._is_object_store():
            try:
                self._ask("info", self._path().partition("/")[0])
            except FileNotFoundError:
                raise Missing("its bucket does not exist. Create it, or correct its name") from None
            except PermissionError:  # the right to one prefix is enough
                pass

    def _call(self, work: Callable[[Any, str], T]) -> T:
        connection = self._connection()
        return connection.retry(lambda: work(connection.fs, self._path()))

    def _ask(self, method: str, path: str, *arguments: Any, nbytes: int = 0, **options: Any) -> Any:
        """Calls a method that moves about `nbytes`, with a time limit if the driver is asynchronous."""
        from fsspec.asyn import sync

        def call(fs: Any, _: str) -> Any:
            if not fs.async_impl:
                return getattr(fs, method)(path, *arguments, **options)
            seconds = ANSWER_SECONDS + nbytes * SECONDS_PER_BYTE
            return sync(fs.loop, getattr(fs, f"_{method}"), path, *arguments, timeout=seconds, **options)

        return self._call(call)

    def _connection(self) -> _Connection:
        key = os.getpid(), self.url
        return _connections.get(key) or _connections.setdefault(key, _connect(self.url))

    def _path(self) -> str:
        return posixpath.join(self._connection().root, self.key).rstrip("/")

    def _is_object_store(self) -> bool:
        """Those have no folders to make, and asking their drivers to would make or remove a bucket."""
        return bool(self._connection().fs.async_impl)

    def _type(self) -> str | None:
        try:
            return self._ask("info", self._path())["type"]
        except FileNotFoundError:
            return None

    def exists(self) -> bool:
        return self._type() is not None

    def is_file(self) -> bool:
        return self._type() == "file"

    def is_dir(self) -> bool:
        return self._type() == "directory"

    def size(self) -> int:
        return self._ask("info", self._path())["size"]

    def names(self) -> list[str]:
        found = [entry.rstrip("/") for entry in self._ask("ls", self._path(), detail=False)]
        return [entry.rpartition("/")[2] for entry in found if entry.strip("/") != self._path().strip("/")]

    def sizes(self) -> dict[str, int]:
        top = f"{self._path().strip('/')}/"
        if self._is_object_store():
            found = self._ask("find", self._path(), detail=True, nbytes=4 * _MIB)
        else:
            found = {info["name"]: info for info in self._walk(self._path())}
        files = {name.lstrip("/"): info["size"] for name, info in found.items() if info["type"] == "file"}
        return {name[len(top) :]: size for name, size in files.items() if name.startswith(top) and name[-1] != "/"}

    def _walk(self, folder: str) -> Iterator[dict[str, Any]]:
        """fsspec's own skips a folder that it cannot list, so that a run would seem to have no checkpoints."""
        with suppress(FileNotFoundError):
            for info in self._ask("ls", folder, detail=True):
                below = info["type"] == "directory" and info["name"].strip("/") != folder.strip("/")
                yield from self._walk(info["name"]) if below else [info]

    def read_bytes(self, start: int | None = None, end: int | None = None) -> bytes:
        return self._ask("cat_file", self._path(), start=start, end=end, nbytes=(end or _MIB) - (start or 0))

    def write(self, chunks: Iterable[bytes | memoryview], size: int) -> None:
        """Uploads about `size` bytes. After an error it goes over `chunks` again."""
        # The driver holds a few copies of a part in memory. S3 takes at most 10,000 parts, of at least 5 MiB.
        part = max(min(max(size // _MIB // 100, 5), 128), size // _MIB // 9000 + 1) * _MIB

        def upload(fs: Any, path: str) -> None:
            file = fs.open(path, "wb", block_size=part)
            try:
                for chunk in chunks:
                    for start in range(0, len(chunk), _MIB):
                        file.write(chunk[start : start + _MIB])
                file.close()
            except BaseException:
                with suppress(Exception):
                    file.discard()
                with suppress(AttributeError):  # or its finaliser would complete the upload
                    file.closed = True
                raise

        self._make_parent()
        if size < part and self._is_object_store():
            data = b"".join(chunks)
            self._ask("pipe_file", self._path(), data, nbytes=len(data))
        else:
            self._call(upload)

    def copy_to(self, target: RemotePath) -> None:
        """Copies on the server. Some drivers raise NotImplementedError."""
        RemotePath._make_parent(target)
        self._call(lambda fs, path: fs.cp_file(path, RemotePath._path(target)))

    def _make_parent(self) -> None:
        if not self._is_object_store():
            self._call(lambda fs, path: fs.makedirs(posixpath.dirname(path), exist_ok=True))

    def unlink(self, missing_ok: bool = False) -> None:
        with suppress(FileNotFoundError if missing_ok else ()):  # type: ignore[arg-type]
            self._ask("rm_file", self._path())

    def remove_empty_folders(self) -> None:
        if not self._is_object_store():
            with suppress(OSError), without_retries():
                for folder, _, _ in reversed(self._call(lambda fs, path: list(fs.walk(path)))):
                    self._connection().fs.rmdir(folder)
