"""What loggers that keep files share: finding their place, and taking back what a resume makes void."""

from __future__ import annotations

import itertools
import mmap
import os
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import BinaryIO

from abreast.callbacks.base import Logger, Record


def locate(path: str | PathLike[str] | None, run_dir: str | PathLike[str] | None, name: str, user: object) -> Path:
    if path is not None:
        return Path(path).expanduser()
    if run_dir is None:
        kind = type(user).__name__
        raise ValueError(f"{kind} has nowhere to write. Give it a path, or give the Trainer a run_dir.")
    return Path(run_dir, name)


class FileLogger(Logger):
    """Appends to one file at a time, a whole group of records in one write."""

    _name: str
    """Its place in run_dir, where no path is given."""

    def __init__(self, path: str | PathLike[str] | None = None) -> None:
        self._path = None if path is None else Path(path)
        self._file: BinaryIO | None = None

    def _locate(self, run_dir: str | PathLike[str] | None) -> Path:
        return locate(self._path, run_dir, self._name, self)

    def _append(self, data: bytes) -> None:
        assert self._file is not None
        self._file.write(data)
        self._file.flush()

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()


def is_void(record: Record, start: Record) -> bool:
    """Whether a fit that begins at `start` will do this again."""
    if record["step"] != start["step"]:
        return record["step"] > start["step"]
    # A stream's end shows only after its last step, so a checkpoint of that step does not hold the epoch's row.
    return record["kind"] == "epoch" and record["epoch"] >= start["epoch"]


def reopen(path: Path, start: Record, stays: Callable[[bytes], bool]) -> BinaryIO:
    """Opens a file of lines for appending, after the last line that `stays`. It reads only what it takes back."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if start["step"] == 0 and not start.get("restarted") and path.is_file() and path.stat().st_size:
        names = (path.with_name(f"{path.name}.{number}") for number in itertools.count(1))
        path.rename(next(name for name in names if not name.exists()))  # it may be another run's
    if path.is_file() and (end := path.stat().st_size):
        with path.open("r+b") as file:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
                while end and not stays(text[(begin := text.rfind(b"\n", 0, end - 1) + 1) : end]):
                    end = begin
                if not end and not start.get("restarted") and b"\n" in text[:]:
                    raise ValueError(f"{path} is not a log of this run, so it is left as it is. Move it away.")
                unfinished = end and text[end - 1 : end] != b"\n"
            file.truncate(end)
            if unfinished:
                file.seek(0, os.SEEK_END)
                file.write(b"\n")
    return path.open("ab")
