"""File operations that work alike on a local path and in a store."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TypeVar, cast

from abreast.errors import SetupError
from abreast.storage.remote import DRIVERS, RemotePath, is_impatient, without_retries

T = TypeVar("T")
R = TypeVar("R")
Location = Path | RemotePath
Chunks = Iterable[bytes | memoryview]

BLOCK = 8 << 20
SCRATCH = ".scratch-"
_URL = re.compile(r"([a-zA-Z][\w+.-]+)((?:::[\w+.-]+)*):(/{0,2})(.*)", re.DOTALL)


def as_location(given: str | os.PathLike[str] | RemotePath) -> Location:
    """What a user gave as a path or a URL. It touches neither."""
    if isinstance(given, RemotePath):
        return given
    if not (url := _URL.fullmatch(os.fspath(given) if isinstance(given, os.PathLike) else str(given).strip())):
        return Path(given).expanduser()
    import fsspec

    protocol, chain, slashes, rest = url[1].lower(), url[2], url[3], url[4]
    known = fsspec.available_protocols() if slashes else DRIVERS
    if slashes != "//" and protocol not in known:  # pathlib turns "s3://a" into "s3:/a"
        return Path(given)
    if not slashes:
        raise SetupError(f"{given} lacks the slashes of a URL. Write {protocol}://{rest}, or ./{given} for a folder.")
    if protocol in ("file", "local") and not chain:
        return Path(fsspec.url_to_fs(url[0])[1])
    return RemotePath(f"{protocol}{chain}://{rest.rstrip('/')}")


def reach(path: Location) -> None:
    """For a command: raises at once if a store's driver, server, bucket or permission is missing."""
    if isinstance(path, RemotePath):
        try:
            with without_retries():
                path.connect()
                path.exists()
        except OSError as error:
            raise OSError(f"Cannot reach {path}: {error}") from error


def for_users(path: Location) -> Path | str:
    return path if isinstance(path, Path) else str(path)


@dataclass(frozen=True)
class Content:
    """A file's bytes, which are produced lazily, and again if an upload is retried."""

    chunks: Callable[[], Chunks]
    size: int = 0
    """Roughly. It sets the size of an upload's parts."""

    def __iter__(self) -> Iterator[bytes | memoryview]:
        for chunk in self.chunks():
            view = memoryview(chunk)
            yield from (view[start : start + BLOCK] for start in range(0, view.nbytes, BLOCK))

    @classmethod
    def of(cls, data: bytes) -> Content:
        return cls(lambda: [data], len(data))

    @classmethod
    def of_file(cls, path: Location, size: int) -> Content:
        return cls(lambda: blocks(path, size), size)


def each(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`map`, several at a time, since a store's every call has a delay.

    An executor's threads would keep the process from ending while a store hangs.
    """
    waiting, results, errors = deque(enumerate(items)), dict[int, R](), list[BaseException]()
    if len(waiting) < 2:
        return [function(item) for _, item in waiting]

    def work(impatient: bool) -> None:
        with without_retries() if impatient else nullcontext():
            while not errors:
                try:
                    place, item = waiting.popleft()
                except IndexError:
                    return
                try:
                    results[place] = function(item)
                except BaseException as error:
                    errors.append(error)

    threads = [threading.Thread(target=work, args=(is_impatient(),), daemon=True) for _ in range(min(len(waiting), 8))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return [results[place] for place in range(len(results))]


def size_of(path: Location) -> int:
    return path.size() if isinstance(path, RemotePath) else path.stat().st_size


def names(folder: Location) -> list[str]:
    """What is directly in a folder, sorted. A missing one is empty."""
    try:
        return sorted(folder.names() if isinstance(folder, RemotePath) else os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def sizes(folder: Location) -> dict[str, int]:
    """The size of each file at any depth, by its name from the folder."""
    found = {}
    if isinstance(folder, RemotePath):
        with suppress(FileNotFoundError):
            return folder.sizes()
        return {}
    walk = os.walk(folder, onerror=_raise_unless_gone, followlinks=True)
    for path in (Path(above, name) for above, _, files in walk for name in files):
        with suppress(FileNotFoundError):
            found[path.relative_to(folder).as_posix()] = path.stat().st_size
    return found


def _raise_unless_gone(error: OSError) -> None:
    """A walk would skip a folder that it cannot list, so that a run would seem to have no checkpoints."""
    if not isinstance(error, (FileNotFoundError, NotADirectoryError)):
        raise error


def free_name(path: Location) -> Location:
    """The first of NAME, NAME.1, NAME.2 and so on that is not taken."""
    taken = set(names(path.parent))
    return path.parent / next(name for n in count() if (name := f"{path.name}.{n}" if n else path.name) not in taken)


def blocks(path: Location, size: int) -> Iterator[bytes]:
    """The bytes of a file that has `size` of them."""
    if isinstance(path, RemotePath):
        starts = range(0, size, BLOCK)
        for first in range(0, len(starts), 4):
            yield from each(lambda start: path.read_bytes(start, min(start + BLOCK, size)), starts[first : first + 4])
        return
    with open(path, "rb") as file:
        while block := file.read(BLOCK):
            yield block


def write(path: Location, content: Content, *, sync: bool = True) -> None:
    """Writes a file from start to end, in place of any that is there. In a bucket it appears all at once."""
    if isinstance(path, RemotePath):
        path.write(content, content.size)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        # Unbuffered, so that a loader worker forked meanwhile inherits nothing that it could flush.
        file = open(path, "wb", buffering=0)  # noqa: SIM115
    except PermissionError:  # a mounted bucket may allow deleting, but not overwriting
        if not os.access(path, os.W_OK):
            raise
        path.unlink()
        file = open(path, "xb", buffering=0)  # noqa: SIM115
    with file:
        for chunk in content:
            rest = memoryview(chunk)
            while rest.nbytes:
                rest = rest[file.write(rest) :]
        if sync:
            os.fsync(file.fileno())


def put(path: Location, content: Content, *, sync: bool = False) -> None:
    """Writes a file so that no reader sees a part of it."""
    if is_bucket(path.parent):
        write(path, content)
        return
    with _replacing(cast(Path, path)) as draft:
        write(draft, content, sync=sync)


@contextmanager
def drafting(path: Location) -> Iterator[Path]:
    """`put` for a library that wants to write a local file itself."""
    if not is_bucket(path.parent):
        with _replacing(cast(Path, path)) as draft:
            yield draft
        return
    with tempfile.TemporaryDirectory() as folder:
        yield (draft := Path(folder, path.name))
        copy(draft, path, draft.stat().st_size)


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    draft = path.with_name(scratch_name())
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def copy(source: Location, target: Location, size: int) -> None:
    if isinstance(source, RemotePath) and isinstance(target, RemotePath):
        with suppress(NotImplementedError):
            source.copy_to(target)
            return
    write(target, Content.of_file(source, size))


def remove_folder(folder: Location) -> None:
    if isinstance(folder, RemotePath):
        each(lambda name: (folder / name).unlink(missing_ok=True), sizes(folder))
        folder.remove_empty_folders()
    elif folder.is_symlink():
        folder.unlink()
    else:
        shutil.rmtree(folder, ignore_errors=True)


def scratch_name() -> str:
    return f"{SCRATCH}{uuid.uuid4().hex}"


def is_bucket(folder: Location) -> bool:
    """Whether it is in a store, or on a mount of one: a place that cannot change a file, or rename a folder at once.

    It tries on a local folder, which it makes, and raises OSError if that takes or gives up no file.
    """
    if isinstance(folder, RemotePath):
        return True
    probe, ordinary = folder / scratch_name(), False
    try:
        write(probe / "probe", Content.of(b"probe"), sync=False)
        with suppress(OSError):
            with open(probe / "probe", "r+b") as file:
                file.write(b"P")
            probe = probe.rename(folder / scratch_name())
            ordinary = not _renames_by_copying(probe)
        (probe / "probe").unlink()
    finally:
        remove_folder(probe)
    return not ordinary


def _renames_by_copying(probe: Path) -> bool:
    """As s3fs-fuse and rclone do, file by file. What gives them away is that they are FUSE and have no hard links."""
    with suppress(OSError):
        os.link(probe / "probe", probe / "link")
        return False
    import psutil

    mounts = [mount for mount in psutil.disk_partitions(all=True) if probe.resolve().is_relative_to(mount.mountpoint)]
    return (
        bool(mounts) and max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype.split(".")[0] == "fuse"
    )
