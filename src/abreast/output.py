"""What a step function returns, and what it can ask about where it is."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor


@dataclass(slots=True)
class Output:
    """The result of a step on one piece of a batch.

    `loss` is a mean over the piece's samples, or over `weight` things (tokens, say). `preds`, `target` and the
    per-sample values in `extra` go to the metrics. The scalars in `logs` are averaged like the loss.
    """

    loss: Tensor | None
    preds: Any = None
    target: Any = None
    weight: Tensor | float | None = None
    logs: Mapping[str, Tensor | float] | None = None
    extra: Any = None


class Position(NamedTuple):
    step: int
    """How many training batches the run had finished before this one."""
    epoch: int
    training: bool
    piece: int
    """The piece's number in its batch."""
    offset: int
    """Where the piece's first sample stands in the batch."""
    size: int
    filler: bool = False
    """Whether this is a copy of a real piece, run only to keep an idle process in step. Its result is dropped."""


class _Here(threading.local):
    position: Position | None = None


here = _Here()


def position() -> Position:
    """Where in the run the calling step function is."""
    if here.position is None:
        raise RuntimeError("abreast.position() works only inside a step function that a Trainer or Engine is running.")
    return here.position
