"""Shared by the file loggers: resolving the output path, and dropping the records that a resume will repeat."""

from __future__ import annotations

import itertools
import mmap
from collections.abc import Callable
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import BinaryIO

from abreast.callbacks.base import Logger, Record


def locate(path: str | PathLike[str] | None, run_dir: str | PathLike[str] | None, name: str, user: object) -> Path:
    """`path` if given, or else `run_dir/name`. The error names the class of `user`."""
    if path is not None:
        return Path(path).expanduser()
    if run_dir is None:
        kind = type(user).__name__
        raise ValueError(f"{kind} has nowhere to write. Give it a path, or give the Trainer a run_dir.")
    return Path(run_dir, name)


class FileLogger(Logger):
    """Base class of the loggers that append to a file, with one write per group of records."""

    default_name: str
    """The name in run_dir if no path is given."""

    def __init__(self, path: str | PathLike[str] | None = None) -> None:
        self._path = None if path is None else Path(path)
        self._file: BinaryIO | None = None

    def resolve_path(self, run_dir: str | PathLike[str] | None) -> Path:
        return locate(self._path, run_dir, self.default_name, self)

    def _append(self, data: bytes) -> None:
        assert self._file is not None
        self._file.write(data)
        self._file.flush()

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()


def is_superseded(record: Record, start: Record) -> bool:
    """Whether a fit that begins at `start` will log this record again."""
    if record["step"] != start["step"]:
        return record["step"] > start["step"]
    if record["kind"] == "validation":
        return bool(start.get("validates"))
    # A stream's end shows only after its last step, so a checkpoint of that step does not hold the epoch's row.
    return record["kind"] == "epoch" and record["epoch"] >= start["epoch"]


def open_for_append(path: Path, start: Record, parse: Callable[[bytes], Record], header: bool = False) -> BinaryIO:
    """Opens a log for appending, after removing the superseded and truncated lines at its end."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_file() and path.stat().st_size:
        end, rest = _lines_to_keep(path, start, parse, header) if start["step"] or start["restarted"] else (0, b"")
        if end or rest:
            with path.open("r+b") as file:
                file.truncate(end)
                file.seek(end)
                file.write(rest)
        else:  # nothing in it belongs to this run, so it may be another's
            names = (path.with_name(f"{path.name}.{number}") for number in itertools.count(1))
            path.rename(next(name for name in names if not name.exists()))
    return path.open("ab")


def _lines_to_keep(path: Path, start: Record, parse: Callable[[bytes], Record], header: bool) -> tuple[int, bytes]:
    """The length of the unchanged prefix, and the lines kept after it. Steps never decrease, so it reads backwards."""
    kept: list[bytes] = []
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        end, top = len(text), text.find(b"\n") + 1 if header else 0
        while end > top:
            begin = text.rfind(b"\n", 0, end - 1) + 1
            line = text[begin:end]
            with suppress(Exception):  # a truncated line can raise anything in a parser
                record = parse(line)
                if record["step"] < start["step"] and line.endswith(b"\n"):
                    break
                if not is_superseded(record, start):
                    kept.append(line if line.endswith(b"\n") else line + b"\n")
            end = begin
    return (end, b"".join(reversed(kept))) if kept or end > top else (0, b"")
