"""A new row of the history, as callbacks leave it in `on_logs`."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import Any

from abreast.errors import SetupError
from abreast.stats import MAX_LOGS

POSITION = ("epoch", "step")


def checked_row(logs: object, before: Mapping[str, Any]) -> dict[str, Any]:
    """`logs` with plain numbers, and None for a score that this row lacks. `before` is the row as it was measured."""
    if not isinstance(logs, Mapping):
        raise TypeError(f"`run.logs` must stay a dict of numbers by name, not become a {type(logs).__name__}.")
    if changed := [name for name in POSITION if logs.get(name) != before[name]]:
        raise SetupError(f"A callback changed run.logs[{changed[0]!r}], which places the row. Use another name.")
    if len(logs.keys() - before.keys()) > MAX_LOGS:
        raise ValueError(f"Callbacks added more than {MAX_LOGS} columns to a row. Log fewer, or use run.emit.")
    return {name: before[name] if name in POSITION else _score(name, value) for name, value in logs.items()}


def _score(name: object, value: Any) -> float | None:
    if not isinstance(name, str) or not name:
        raise TypeError(f"A column in `run.logs` is named by text, not by {name!r}.")
    if value is None:
        return None
    shape = getattr(value, "shape", None)
    number = value.item() if shape is not None and all(size == 1 for size in shape) else value
    if not isinstance(number, Real):
        kind = type(value).__name__ + (f" of shape {tuple(shape)}" if shape else "")
        raise TypeError(f"run.logs[{name!r}] is a {kind}. A column holds one number, so give each its own name.")
    return float(number)
