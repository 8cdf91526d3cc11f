"""What loggers that keep files share: finding their place, and taking back what a resume makes void."""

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


def reopen(path: Path, start: Record, parse: Callable[[bytes], Record], header: bool = False) -> BinaryIO:
    """Opens a file of lines for appending, less those at its end that are void or that a kill cut short."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_file() and path.stat().st_size:
        end, rest = _survivors(path, start, parse, header) if start["step"] or start["restarted"] else (0, b"")
        if end or rest:
            with path.open("r+b") as file:
                file.truncate(end)
                file.seek(end)
                file.write(rest)
        else:  # nothing in it belongs to this run, so it may be another's
            names = (path.with_name(f"{path.name}.{number}") for number in itertools.count(1))
            path.rename(next(name for name in names if not name.exists()))
    return path.open("ab")


def _survivors(path: Path, start: Record, parse: Callable[[bytes], Record], header: bool) -> tuple[int, bytes]:
    """How many bytes stay as they are, and what stays of the rest. Steps never fall, so only the end is read."""
    kept: list[bytes] = []
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        end, top = len(text), text.find(b"\n") + 1 if header else 0
        while end > top:
            begin = text.rfind(b"\n", 0, end - 1) + 1
            line = text[begin:end]
            with suppress(Exception):  # whatever a parser makes of half a line
                record = parse(line)
                if record["step"] < start["step"] and line.endswith(b"\n"):
                    break
                if not is_void(record, start):
                    kept.append(line if line.endswith(b"\n") else line + b"\n")
            end = begin
    return (end, b"".join(reversed(kept))) if kept or end > top else (0, b"")
