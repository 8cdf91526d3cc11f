"""A table for a spreadsheet: one row per record with values, one column per name."""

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
from abreast.callbacks.loggers.files import FileLogger, reopen
from abreast.history import without_matrices

FIRST = ["kind", "step", "epoch", "time"]


class CSVLogger(FileLogger):
    """Writes `path`, by default `run_dir/metrics.csv`. A name that appears late gets its column then."""

    _name = "metrics.csv"

    def open(self, start: Record) -> None:
        self._table = self._locate(start["run_dir"])
        self._rows: list[dict[str, object]] = []
        header = _header(self._table) if start["step"] else []

        def parse(line: bytes) -> Record:
            cells = next(csv.reader([line.decode()]), [])
            if len(cells) != len(header) or not line.endswith(b"\n"):  # cut short, perhaps inside a number
                raise ValueError(line)
            return {"kind": cells[0], "step": int(cells[1]), "epoch": int(cells[2])}

        self._file = reopen(self._table, start, parse if header else lambda line: {}, header=True)
        self._columns = dict.fromkeys(header if self._file.tell() else [])

    def log(self, record: Record) -> None:
        values = record.get("values")
        if not isinstance(values, dict):
            return
        kind = record["kind"]
        if kind in ("epoch", "validation"):
            values = without_matrices(values)
        elif kind != "step":
            values = {f"{kind}/{name}": value for name, value in values.items()}
        row = {name: record[name] for name in FIRST} | {"kind": _as_text(kind)}
        for name, value in values.items():
            column = _as_text(f"{name} (logged)" if name in FIRST else name)
            row[column] = value if isinstance(value, Real) else _as_text(value)
        self._rows.append(row)

    def flush(self) -> None:
        rows, self._rows = self._rows, []
        if late := dict.fromkeys(name for row in rows for name in row if name not in self._columns):
            self._widen(late)
        if rows:
            self._append(_encode([row.get(name, "") for name in self._columns] for row in rows))

    def _widen(self, late: dict[str, None]) -> None:
        self.close()
        self._columns |= late
        draft = self._table.with_name(f".{self._table.name}.new")
        with self._table.open("rb") as old, draft.open("wb") as new:
            new.write(_encode([self._columns]))
            old.readline()
            new.writelines(line.rstrip(b"\r\n") + b"," * len(late) + b"\n" for line in old)
        os.replace(draft, self._table)
        self._file = self._table.open("ab")


def _header(path: Path) -> list[str]:
    if not path.is_file():
        return []
    with path.open("rb") as file:
        header = next(csv.reader([file.readline().removeprefix(codecs.BOM_UTF8).decode(errors="replace")]), [])
    return header if header[: len(FIRST)] == FIRST else []


def _as_text(value: object) -> str:
    """On one line, and marked where a spreadsheet would take it for a formula."""
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _encode(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()
