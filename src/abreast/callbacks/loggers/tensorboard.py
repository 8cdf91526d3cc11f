"""Event files for TensorBoard."""

from __future__ import annotations

import io
import re
import time
from os import PathLike
from typing import Any

from abreast.callbacks.base import Record
from abreast.callbacks.formatting import printable
from abreast.callbacks.loggers.files import FileLogger
from abreast.callbacks.loggers.media import escaped, media_kind, png_of
from abreast.callbacks.loggers.scalars import scalars, unsent
from abreast.history import require
from abreast.storage.mirror import complete_uploads
from abreast.storage.paths import names


class TensorBoardLogger(FileLogger):
    """Writes scalars, histograms, images, texts and hyperparameters for TensorBoard. Needs the package `tensorboard`.

    Args:
        path: The folder. Defaults to `run_dir/tensorboard`.
    """

    default_name = "tensorboard"

    def __init__(self, path: str | PathLike[str] | None = None) -> None:
        require("tensorboard", "tensorboard", "TensorBoardLogger")
        super().__init__(path)
        self._hyperparameters: Record = {}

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
        if self._hyperparameters and record["step"] > self._hyperparameters["step"]:
            self._write_hyperparameters()  # only now, since several callbacks may each have given some
        fresh = unsent(scalars(record), record["step"], self._sent)  # a stream's epoch can end on a validated step
        values: list[Record] = [{"tag": printable(name), "simple_value": value} for name, value in fresh.items()]
        if record["kind"] == "histogram":
            edges, counts = record["edges"], record["counts"]
            bins = {"min": edges[0], "max": edges[-1], "num": sum(counts), "bucket_limit": edges[1:], "bucket": counts}
            values.append({"tag": printable(record["name"]), "histo": bins})
        elif (kind := media_kind(record)) == "image":
            image = {"width": record["width"], "height": record["height"], "encoded_image_string": png_of(record)}
            values.append({"tag": f"image/{printable(record['name'])}", "image": image})
        elif kind == "text":
            values.append(_text(f"text/{printable(record['name'])}", record["text"]))
        elif kind == "hyperparameters":
            self._hyperparameters = {**record, "params": self._hyperparameters.get("params", {}) | record["params"]}
        if values:
            self._write(record, summary={"value": values})

    def _write_hyperparameters(self) -> None:
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        record, self._hyperparameters = self._hyperparameters, {}
        params = {
            printable(name): value if isinstance(value, (int, float)) else printable(value)
            for name, value in record["params"].items()
        }
        self._write(record, summary=hparams_pb(params, start_time_secs=record["time"]))
        # The HParams page keeps a run's first values, so what a resume changes shows only as text.
        lines = "\n".join(f"{name}: {value}" for name, value in params.items())
        self._write(record, summary={"value": [_text("hyperparameters", lines)]})

    def close(self) -> None:
        try:
            if self._file is not None and self._hyperparameters:
                self._write_hyperparameters()
                self.flush()
        finally:
            super().close()

    def flush(self) -> None:
        self._append(self._buffer.getvalue())
        self._buffer.seek(0)
        self._buffer.truncate()

    def _write(self, record: Record, **fields: Any) -> None:
        self._writer.write(self._event(wall_time=record["time"], step=record["step"], **fields).SerializeToString())


def _text(tag: str, text: str) -> Record:
    """TensorBoard renders text as Markdown, or as HTML if that is turned off. A block of HTML is safe in both."""
    # Markdown finds code fences even there, and rewrites tabs and lines of spaces.
    body = re.sub(r"[`~\t]|(?<=\n) ", lambda found: f"&#{ord(found[0])};", escaped(text))
    tensor = {"dtype": "DT_STRING", "string_val": [f"<pre><code>{body}</code></pre>".encode()]}
    return {"tag": tag, "tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "text"}}}
