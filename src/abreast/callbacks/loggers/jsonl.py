"""The run's own log: one JSON object a line. docs/monitoring.md defines the format."""

from __future__ import annotations

import json
import math
from typing import Any

from abreast.callbacks.base import Record
from abreast.callbacks.loggers.files import FileLogger, reopen
from abreast.version import __version__

LOG_NAME = "log.jsonl"
FORMAT = 1


class JSONLinesLogger(FileLogger):
    """Writes every record. A Trainer with a `run_dir` has one already, for `run_dir/log.jsonl`."""

    _name = LOG_NAME

    def open(self, start: Record) -> None:
        self._file = reopen(self._locate(start["run_dir"]), start, json.loads)
        self._lines: list[str] = []
        self.log({"kind": "start", "format": FORMAT, "abreast": __version__, **start})

    def log(self, record: Record) -> None:
        try:
            self._lines.append(_encode(record))
        except (ValueError, TypeError):
            self._lines.append(_encode(_plain(record)))

    def flush(self) -> None:
        if self._lines:
            lines, self._lines = self._lines, []
            self._append(("\n".join(lines) + "\n").encode())


_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


def _plain(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)  # JSON has no such numbers; "NaN" and "Infinity" are strings that float() reads
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    return value if value is None or isinstance(value, (str, int, float)) else str(value)
