"""The run's own log: one JSON object a line. docs/log-format.md defines the format."""

from __future__ import annotations

import json
import math
from os import PathLike
from pathlib import Path

from abreast.callbacks.base import Record
from abreast.callbacks.loggers.files import FileLogger, is_superseded
from abreast.callbacks.loggers.media import media_kind
from abreast.callbacks.loggers.pictures import Pictures
from abreast.version import __version__

LOG_NAME = "log.jsonl"
FORMAT = 1


class JSONLinesLogger(FileLogger):
    """Writes every record as one line of JSON. A Trainer with a `run_dir` always has one for `run_dir/log.jsonl`.

    Pictures go to the folder `images` beside the file. A resume replaces the lines and the pictures of the steps that
    it repeats.

    Args:
        path: The file. Defaults to `run_dir/log.jsonl`.
    """

    default_name = LOG_NAME

    def __init__(self, path: str | PathLike[str] | None = None) -> None:
        super().__init__(path)
        self._pictures = Pictures(None, in_bucket=False)

    def open(self, start: Record) -> None:
        path = self._write_to(target := self.resolve_path(start["run_dir"]))
        superseded = []

        def parse(line: bytes) -> Record:
            record = json.loads(line.decode("utf-8-sig"))  # so a UTF-16 file is set aside
            if record.get("kind") == "image" and is_superseded(record, start):
                superseded.append(record.get("file"))
            return record

        self._continue(start, parse)
        is_device = not path.is_file() or path.parent in (Path("/dev"), Path("/dev/fd"))  # such as /dev/stdout
        self._pictures = Pictures(None if is_device else target.parent, in_bucket=self._mirror is not None)
        if superseded and path.stat().st_size:  # a log that was set aside keeps its pictures
            self._pictures.remove(superseded)
        self._lines: list[str] = []
        self.log({"kind": "start", "format": FORMAT, "abreast": __version__, **start})

    def log(self, record: Record) -> None:
        if media_kind(record) == "image":
            record = self._pictures.save(record)
        try:
            self._lines.append(_encode(record))
        except (ValueError, TypeError):
            self._lines.append(_encode(_to_json(record)))

    def flush(self) -> None:
        if self._lines:
            lines, self._lines = self._lines, []
            self._append(("\n".join(lines) + "\n").encode())

    def close(self) -> None:
        try:
            self._pictures.close()
        finally:
            super().close()


_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


def _to_json(value: object) -> object:
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)  # JSON has no such numbers; "NaN" and "Infinity" are strings that float() reads
    if isinstance(value, dict):
        return {str(key): _to_json(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_to_json(item) for item in value]
    if hasattr(value, "tolist"):
        return _to_json(value.tolist())
    return value if value is None or isinstance(value, (str, int, float)) else str(value)
