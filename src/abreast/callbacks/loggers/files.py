"""Shared by the file loggers: finding the file, uploading it, and dropping the records that a resume will repeat."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from os import PathLike
from pathlib import Path
from typing import BinaryIO, cast

from abreast.callbacks.base import Logger, Record
from abreast.storage.mirror import Mirror
from abreast.storage.paths import Location, as_location, copy, free_name, is_bucket

Given = str | PathLike[str] | Location | None


def locate(path: Given, run_dir: Given, name: str, user: object) -> Location:
    """`path` if given, or else `run_dir/name`. The error names the class of `user`."""
    if path is not None:
        return as_location(path)
    if run_dir is None:
        kind = type(user).__name__
        raise ValueError(f"{kind} has nowhere to write. Give it a path, or give the Trainer a run_dir.")
    return as_location(run_dir) / name


class FileLogger(Logger):
    """Base class of the loggers that append to a file, with one write per group of records."""

    default_name: str
    """The name in run_dir if no path is given."""

    def __init__(self, path: str | PathLike[str] | None = None) -> None:
        self._path = None if path is None else as_location(path)
        self._file: BinaryIO | None = None
        self._mirror: Mirror | None = None
        self.local_path: Path | None = None
        """The file that is being written, which for one in a bucket is a temporary copy."""

    def resolve_path(self, run_dir: Given) -> Location:
        return locate(self._path, run_dir, self.default_name, self)

    def _write_to(self, target: Location) -> Path:
        self._target, in_bucket = target, False
        with suppress(OSError):  # a file such as /dev/stdout can be written though its folder cannot
            in_bucket = is_bucket(target.parent)
        self._mirror = Mirror(target) if in_bucket else None
        self.local_path = self._mirror.path if self._mirror else cast(Path, target)
        return self.local_path

    def _rewriting(self) -> AbstractContextManager[None]:
        return self._mirror.rewriting() if self._mirror else nullcontext()

    def _continue(self, start: Record, parse: Callable[[bytes], Record], header: bool = False) -> BinaryIO:
        """Opens the file for appending, after removing the superseded and truncated lines at its end."""
        path, goes_on = cast(Path, self.local_path), start["step"] or start["restarted"]
        with self._rewriting():
            if path.is_file() and (size := path.stat().st_size):
                end, rest = _lines_to_keep(path, start, parse, header) if goes_on else (0, b"")
                if end or rest:
                    with path.open("r+b") as file:
                        file.truncate(end)
                        file.seek(end)
                        file.write(rest)
                elif self._mirror:  # nothing in it belongs to this run, so it may be another's
                    copy(path, free_name(self._target), size)
                    path.unlink()
                else:
                    path.rename(cast(Path, free_name(path)))
            self._file = path.open("ab")
        return self._file

    def _append(self, data: bytes) -> None:
        assert self._file is not None
        self._file.write(data)
        self._file.flush()

    def close(self) -> None:
        file, mirror, self._file, self._mirror = self._file, self._mirror, None, None
        try:
            if file is not None:
                file.close()
        finally:
            if mirror is not None:
                mirror.close()


def is_superseded(record: Record, start: Record) -> bool:
    """Whether a fit that begins at `start` will log this record again."""
    if record["step"] != start["step"]:
        return record["step"] > start["step"]
    if record["kind"] == "validation":
        return bool(start.get("validates"))
    # A stream's end shows only after its last step, so a checkpoint of that step does not hold the epoch's row.
    return record["kind"] == "epoch" and record["epoch"] >= start["epoch"]


def lines_backwards(text: mmap.mmap, top: int = 0) -> Iterator[tuple[int, bytes]]:
    """Each line after the offset `top`, with the offset at which it begins."""
    end = len(text)
    while end > top:
        begin = text.rfind(b"\n", 0, end - 1) + 1
        yield begin, text[begin:end]
        end = begin


def _lines_to_keep(path: Path, start: Record, parse: Callable[[bytes], Record], header: bool) -> tuple[int, bytes]:
    """The length of the unchanged prefix, and the lines kept after it. Steps never decrease, so it reads backwards."""
    kept: list[bytes] = []
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        end, top = len(text), text.find(b"\n") + 1 if header else 0
        for begin, line in lines_backwards(text, top):
            with suppress(Exception):  # a truncated line can raise anything in a parser
                record = parse(line)
                if record["step"] < start["step"] and line.endswith(b"\n"):
                    break
                if not is_superseded(record, start):
                    kept.append(line if line.endswith(b"\n") else line + b"\n")
            end = begin
    return (end, b"".join(reversed(kept))) if kept or end > top else (0, b"")
