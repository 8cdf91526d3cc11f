"""The run's own log: one JSON object a line. docs/monitoring.md defines the format."""

from __future__ import annotations

import json
import math

from abreast.callbacks.base import Record
from abreast.callbacks.loggers.files import FileLogger
from abreast.version import __version__

LOG_NAME = "log.jsonl"
FORMAT = 1


class JSONLinesLogger(FileLogger):
    """Writes every record as one line of JSON. A Trainer with a `run_dir` always has one for `run_dir/log.jsonl`.

    A resume replaces the lines of the steps that it repeats.

    Args:
        path: The file. Defaults to `run_dir/log.jsonl`.
    """

    default_name = LOG_NAME

    def open(self, start: Record) -> None:
        self._write_to(self.resolve_path(start["run_dir"]))
        self._continue(start, lambda line: json.loads(line.decode("utf-8-sig")))  # so a UTF-16 file is set aside
        self._lines: list[str] = []
        self.log({"kind": "start", "format": FORMAT, "abreast": __version__, **start})

    def log(self, record: Record) -> None:
        try:
            self._lines.append(_encode(record))
        except (ValueError, TypeError):
            self._lines.append(_encode(_to_json(record)))

    def flush(self) -> None:
        if self._lines:
            lines, self._lines = self._lines, []
            self._append(("\n".join(lines) + "\n").encode())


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
