"""What a step function returns, and what it can ask about where it is."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

# The first number of a seed's path says what the random numbers are for.
TRAINING, EVALUATION, BUILDING, CALLBACKS = range(4)
RESERVED_LOGS = ("loss", "step", "epoch")


@dataclass(slots=True)
class Output:
    """What a step returns for one piece of a batch, where a bare loss is not enough.

    Args:
        loss: A mean over the piece's samples, or over `weight` things.
        preds: The predictions, for the metrics and for `predict`.
        target: What the metrics compare them with.
        weight: What the loss is a mean over, such as a count of tokens. By default, the piece's number of samples.
        logs: Scalars by name, which are averaged like the loss.
        extra: Per-sample values, such as group ids, for epoch metrics.
    """

    loss: Tensor | None
    preds: Any = None
    target: Any = None
    weight: Tensor | float | None = None
    logs: Mapping[str, Tensor | float] | None = None
    extra: Any = None


class Position(NamedTuple):
    """Where in the run a step function is. `abreast.position()` returns it.

    Attributes:
        step: How many training batches the run had finished before this one.
        epoch: How many epochs it had finished.
        training: False in validation, `evaluate` and `predict`.
        piece: The piece's number in its batch.
        offset: Where the piece's first sample stands in the batch.
        size: The piece's number of samples.
        filler: Whether this is a copy of a real piece, run only to keep an idle rank in step. Its result is dropped.
    """

    step: int
    epoch: int
    training: bool
    piece: int
    offset: int
    size: int
    filler: bool = False


class _Here(threading.local):
    position: Position | None = None


here = _Here()


def position() -> Position:
    """Returns the `Position` of the calling step function. Outside one it raises RuntimeError."""
    if here.position is None:
        raise RuntimeError("abreast.position() works only inside a step function that a Trainer or Engine is running.")
    return here.position


def as_output(result: object) -> Output | None:
    if result is None or isinstance(result, Output):
        return result
    if isinstance(result, Tensor):
        return Output(result)
    raise TypeError(
        f"The step returned a {type(result).__name__}. Return the mean loss as a tensor, "
        "abreast.Output(loss, preds=..., target=...), or None to leave the piece out."
    )


def checked_loss(output: Output) -> Tensor:
    loss = output.loss
    if not isinstance(loss, Tensor):
        raise TypeError(f"The loss must be a tensor, not {type(loss).__name__}. Return it without calling .item().")
    if loss.numel() != 1:
        raise ValueError(f"The loss must be a scalar, but its shape is {tuple(loss.shape)}. Return its mean.")
    return loss if loss.ndim == 0 else loss.reshape(())


def checked_logs(logs: object) -> Mapping[str, Tensor | float]:
    if not isinstance(logs, Mapping):
        raise TypeError(f"Output.logs must be a dict of numbers by name, not a {type(logs).__name__}.")
    for name in logs:
        if not isinstance(name, str) or name in RESERVED_LOGS:
            raise ValueError(f"Output.logs cannot use the name {name!r}. Names are text, other than {RESERVED_LOGS}.")
    return logs
