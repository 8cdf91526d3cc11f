"""Parses a run's log into curves, which take 16 bytes per value."""

from __future__ import annotations

import io
import json
import tempfile
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from abreast.callbacks.base import Record
from abreast.callbacks.formatting import PHASES
from abreast.callbacks.loggers.jsonl import FORMAT, LOG_NAME
from abreast.callbacks.loggers.media import media_kind
from abreast.errors import SetupError
from abreast.history import matrices, without_matrices
from abreast.storage.mirror import PARTS, download
from abreast.storage.paths import Location, reach

MAX_CHARACTERS = 4000  # of a text
_PARSE_ERRORS = (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError)


@dataclass
class Curve:
    steps: array[int] = field(default_factory=lambda: array("q"))
    values: array[float] = field(default_factory=lambda: array("d"))


@dataclass
class Matrix:
    step: int
    labels: list[str]
    rows: list[list[float]]


@dataclass
class Picture:
    file: str | None
    """As the log names it, so it may be any text."""
    scale: tuple[float, float]
    """The values that are shown as black and as white."""
    non_finite: int


@dataclass
class Text:
    beginning: str
    length: int


class RunLog:
    """A parsed log. `curves` is by group ("history", "step", "grad_norm", ...) and then by name."""

    def __init__(self, path: Location) -> None:
        reach(path)
        self.path = path / LOG_NAME if path.is_dir() else path
        self.curves: dict[str, dict[str, Curve]] = defaultdict(lambda: defaultdict(Curve))
        self.matrices: dict[str, Matrix] = {}
        self.images: dict[str, dict[int, Picture]] = defaultdict(dict)
        """By name and then by step, as are `texts` and `hyperparameters`."""
        self.texts: dict[str, dict[int, Text]] = defaultdict(dict)
        self.hyperparameters: dict[str, dict[int, object]] = defaultdict(dict)
        self.events: list[tuple[int, str, str]] = []
        self.summaries: list[Record] = []
        self.damaged: list[int] = []
        self.plan, self.status = "", ""
        self.step = self.epochs = self.samples = 0
        self.seconds = 0.0
        """Spent in fits, without the pauses between them."""
        self._time = 0.0
        if not self.path.is_file():
            raise SetupError(f"There is no log at {self.path}. Name a folder that a Trainer had as its run_dir.")
        try:
            self._read()
        except UnicodeError as error:
            raise SetupError(f"{self.path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
        if not self.status:
            raise SetupError(f"{self.path} is empty: its run has not started.")

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        if isinstance(self.path, Path) and not (self.path.parent / PARTS).exists():
            yield self.path.open("rb")
            return
        with tempfile.TemporaryFile() as file:
            download(self.path, file)
            file.seek(0)
            yield file

    def _read(self) -> None:
        decode = json.JSONDecoder().raw_decode  # json.loads spends a third of its time around this
        with self._opened() as data, io.TextIOWrapper(data, encoding="utf-8-sig") as file:
            for number, line in enumerate(file, start=1):
                if not (text := line.strip()):
                    continue
                try:
                    record, length = decode(text)
                    if length < len(text) or not (self.status or record["kind"] == "start"):
                        raise ValueError(text)
                    self._add_record(record)
                except SetupError:
                    raise
                except _PARSE_ERRORS:
                    if not self.status:
                        raise SetupError(
                            f"{self.path} is not the log of a run: line {number} should be a JSON object "
                            f'of the kind "start", on one line, and is {text[:60]!r}.'
                        ) from None
                    if line.endswith("\n"):  # otherwise it is being written, or its writer was killed
                        self.damaged.append(number)

    def _add_record(self, record: Record) -> None:
        kind, step, time = record["kind"], int(record["step"]), float(record["time"])
        if step != record["step"] or not 0 <= step < 2**63 or not 0 <= time < 1e11:
            raise ValueError(record)
        if kind == "step":
            self._extend("step", step, record["values"])
            self.samples += int(record["samples"])
        elif kind == "start":
            self._start(record)
            self._time = time
        elif kind in ("epoch", "validation"):
            self._row(step, record["values"])
            self.epochs = int(record["epoch"]) + (kind == "epoch")
        elif kind == "event":
            self.events.append((step, str(record.get("name", "")), str(record.get("message", ""))))
        elif kind == "summary":
            self.summaries.append(_checked_summary(record))
        elif kind == "end":
            self.status = str(record["status"])
        elif kind == "image" and {"name", "file", "black", "white", "non_finite"} <= record.keys():
            scale, file = (float(record["black"]), float(record["white"])), record["file"]
            picture = Picture(None if file is None else str(file), scale, int(record["non_finite"]))
            self.images[str(record["name"])][step] = picture
        elif media_kind(record) == "text":
            self.texts[record["name"]][step] = Text(record["text"][:MAX_CHARACTERS], len(record["text"]))
        elif media_kind(record) == "hyperparameters":
            for name, value in record["params"].items():
                self.hyperparameters[name][step] = str(value) if isinstance(value, (dict, list)) else value
        elif isinstance(record.get("values"), dict):  # gradient norms, and a user's own records
            self._extend(str(kind), step, {k: v for k, v in record["values"].items() if _is_number(v)})
        if time > self._time:
            self.seconds += time - self._time
            self._time = time
        self.step = step

    def _start(self, record: Record) -> None:
        if record["format"] > FORMAT:
            raise SetupError(
                f"{self.path} has format {record['format']}, and this abreast reads up to {FORMAT}. Upgrade abreast."
            )
        self.plan, self.status, self.epochs = str(record["plan"]), "unfinished", int(record["epoch"])
        for group in self.curves.values():  # the writer removes superseded records, but logs can be joined by hand
            for curve in group.values():
                keep = bisect_right(curve.steps, record["step"])
                del curve.steps[keep:], curve.values[keep:]
        everything: tuple[dict[str, dict[int, Any]], ...] = (self.images, self.texts, self.hyperparameters)
        for media in everything:
            for name, by_step in list(media.items()):
                while by_step and next(reversed(by_step)) > record["step"]:
                    by_step.popitem()
                if not by_step:
                    del media[name]
        self.events = [event for event in self.events if event[0] <= record["step"]]

    def _row(self, step: int, values: dict[str, Any]) -> None:
        for name, labels in matrices(values).items():
            rows = [[float(values[f"{name}/{a}/{b}"]) for b in labels] for a in labels]
            self.matrices[name] = Matrix(step, labels, rows)
        self._extend("history", step, without_matrices(values))

    def _extend(self, group: str, step: int, values: dict[str, Any]) -> None:
        curves = self.curves[group]
        for name, value in values.items():
            curve = curves[name]
            curve.values.append(float(value))
            curve.steps.append(step)


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float)) or value in ("NaN", "Infinity", "-Infinity")


def _checked_summary(record: Record) -> Record:
    """Validates the numbers, so that a bad record is reported by line instead of failing the rendering."""

    def amount(value: Any) -> float:
        if not 0 <= value < 1e18:
            raise ValueError(value)
        return value

    return {
        "ranks": [{phase: amount(rank["seconds"].get(phase, 0)) for phase in PHASES} for rank in record["ranks"]],
        "host_memory": amount(record["host_memory"]),
        "device_memory": record["device_memory"] and amount(record["device_memory"]),
        "slowest_rank": range(len(record["ranks"])).index(record["slowest_rank"]),
        "lag": amount(record["lag"]),
        "advice": record["advice"] and str(record["advice"]),
    }
