"""Event files for TensorBoard."""

from __future__ import annotations

import io
import time
from os import PathLike
from typing import Any

from abreast.callbacks.base import Record
from abreast.callbacks.formatting import printable
from abreast.callbacks.loggers.files import FileLogger
from abreast.callbacks.loggers.scalars import scalars, unsent
from abreast.history import require
from abreast.storage.mirror import complete_uploads
from abreast.storage.paths import names


class TensorBoardLogger(FileLogger):
    """Writes scalars and histograms as TensorBoard event files. Needs `pip install 'abreast[tensorboard]'`.

    Args:
        path: The folder. Defaults to `run_dir/tensorboard`.
    """

    default_name = "tensorboard"

    def __init__(self, path: str | PathLike[str] | None = None) -> None:
        require("tensorboard", "tensorboard", "TensorBoardLogger")
        super().__init__(path)

    def open(self, start: Record) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder = self.resolve_path(start["run_dir"])
        complete_uploads(folder)
        # TensorBoard reads files in the order of their names, and torch's writer can misorder two from the same second.
        number = sum(name.startswith("events.out.tfevents.") for name in names(folder))
        self._file = self._write_to(folder / f"events.out.tfevents.{time.time():010.0f}.abreast.{number:06}").open("xb")
        self._buffer = io.BytesIO()
        self._sent: dict[str, int] = {}
        self._writer, self._event = RecordWriter(self._buffer), Event
        self._write(start, file_version="brain.Event:2")
        # This mark makes readers drop what earlier files hold from its step on.
        self._write({**start, "step": start["step"] + 1}, session_log={"status": SessionLog.START})
        self.flush()

    def log(self, record: Record) -> None:
        fresh = unsent(scalars(record), record["step"], self._sent)  # a stream's epoch can end on a validated step
        values: list[Record] = [{"tag": printable(name), "simple_value": value} for name, value in fresh.items()]
        if record["kind"] == "histogram":
            edges, counts = record["edges"], record["counts"]
            bins = {"min": edges[0], "max": edges[-1], "num": sum(counts), "bucket_limit": edges[1:], "bucket": counts}
            values.append({"tag": printable(record["name"]), "histo": bins})
        if values:
            self._write(record, summary={"value": values})

    def flush(self) -> None:
        self._append(self._buffer.getvalue())
        self._buffer.seek(0)
        self._buffer.truncate()

    def _write(self, record: Record, **fields: Any) -> None:
        self._writer.write(self._event(wall_time=record["time"], step=record["step"], **fields).SerializeToString())
