"""Flattens records to named scalars, for TensorBoard, MLflow and W&B."""

from __future__ import annotations

from numbers import Real
from typing import TypeVar

from abreast.callbacks.base import Record
from abreast.history import without_matrices

T = TypeVar("T")


def scalars(record: Record) -> dict[str, float]:
    """A history row keeps its names ("val_loss"); any other value is named after its record ("step/loss")."""
    kind, values = record["kind"], record.get("values")
    if not isinstance(values, dict):
        return {}
    if kind in ("epoch", "validation"):
        return {"epoch": record["epoch"], **without_matrices(values)}
    named = {f"{kind}/{name}": float(value) for name, value in values.items() if isinstance(value, Real)}
    return named | token_total(record)


def token_total(record: Record) -> dict[str, float]:
    """A step's running total, under a name that leaves "tokens" to `Output.logs`."""
    total = record.get("tokens") if record["kind"] == "step" else None
    return {} if total is None else {"total/tokens": total}


def unsent(values: dict[str, T], step: int, sent: dict[str, int]) -> dict[str, T]:
    """The values not yet sent for `step` or a later one. Updates `sent`, the last step of each name."""
    fresh = {name: value for name, value in values.items() if sent.get(name, -1) < step}
    sent.update(dict.fromkeys(fresh, step))
    return fresh
