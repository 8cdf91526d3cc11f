"""Logging to a CSV file."""

from __future__ import annotations

import codecs
import csv
import io
import os
from collections.abc import Iterable
from numbers import Real
from pathlib import Path

from abreast.callbacks.base import Record
from abreast.callbacks.formatting import printable
from abreast.callbacks.loggers.files import FileLogger
from abreast.callbacks.loggers.scalars import token_total
from abreast.history import set_apart, without_matrices

FIXED_COLUMNS = ["kind", "step", "epoch", "time"]


class CSVLogger(FileLogger):
    """Writes a CSV file with a row for each step, epoch and validation, and a column for each name.

    A name that first appears later adds a column. A resume replaces the rows of the steps that it repeats.

    Args:
        path: The file. Defaults to `run_dir/metrics.csv`.
    """

    default_name = "metrics.csv"

    def open(self, start: Record) -> None:
        self._csv_path = self._write_to(self.resolve_path(start["run_dir"]))
        self._rows: list[dict[str, object]] = []
        header = _header(self._csv_path) if start["step"] else []

        def parse(line: bytes) -> Record:
            cells = next(csv.reader([line.decode()]), [])
            if len(cells) != len(header) or not line.endswith(b"\n"):  # cut short, perhaps inside a number
                raise ValueError(line)
            return {"kind": cells[0], "step": int(cells[1]), "epoch": int(cells[2])}

        file = self._continue(start, parse if header else lambda line: {}, header=True)
        self._columns = dict.fromkeys(header if file.tell() else [])

    def log(self, record: Record) -> None:
        values = record.get("values")
        if not isinstance(values, dict):
            return
        kind = record["kind"]
        if kind in ("epoch", "validation"):
            values = without_matrices(values)
        elif kind != "step":
            values = {f"{kind}/{name}": value for name, value in values.items()}
        row = {name: record[name] for name in FIXED_COLUMNS} | {"kind": _as_text(kind)}
        for name, value in (values | token_total(record)).items():
            column = _as_text(set_apart(name) if name in FIXED_COLUMNS else name)
            row[column] = value if isinstance(value, Real) else _as_text(value)
        self._rows.append(row)

    def flush(self) -> None:
        rows, self._rows = self._rows, []
        if added := dict.fromkeys(name for row in rows for name in row if name not in self._columns):
            self._add_columns(added)
        if rows:
            self._append(_encode([row.get(name, "") for name in self._columns] for row in rows))

    def _add_columns(self, added: dict[str, None]) -> None:
        assert self._file is not None
        self._file.close()
        self._columns |= added
        temporary = self._csv_path.with_name(f".{self._csv_path.name}.new")
        with self._csv_path.open("rb") as old, temporary.open("wb") as new:
            new.write(_encode([self._columns]))
            old.readline()
            new.writelines(line.rstrip(b"\r\n") + b"," * len(added) + b"\n" for line in old)
        with self._rewriting():
            os.replace(temporary, self._csv_path)
        self._file = self._csv_path.open("ab")


def _header(path: Path) -> list[str]:
    if not path.is_file():
        return []
    with path.open("rb") as file:
        header = next(csv.reader([file.readline().removeprefix(codecs.BOM_UTF8).decode(errors="replace")]), [])
    return header if header[: len(FIXED_COLUMNS)] == FIXED_COLUMNS else []


def _as_text(value: object) -> str:
    """Escapes control characters, and prefixes `'` to text that a spreadsheet would run as a formula."""
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _encode(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()
