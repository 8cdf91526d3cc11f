"""What a step function returns, and what it can ask about where it is."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

# The first number of a seed's path says what the random numbers are for.
TRAINING, EVALUATION, BUILDING, CALLBACKS = range(4)
RESERVED_LOGS = ("loss", "step", "epoch")


class BatchLoss:
    """A loss of the whole batch, for a step whose loss is not a mean over its piece. A step returns it as its loss.

    Args:
        fn: The loss as written for one device. It gets the joined values, and returns a scalar tensor or an `Output`.
        *values: What this piece gives `fn`. Each is joined over the batch in the data's order: tensors along their
            first axis, a scalar as one row, lists chained, and tuples and dicts entry by entry.

    Example:
        def step(model, batch):
            images, texts = model.image(batch[0]), model.text(batch[1])
            return abreast.BatchLoss(lambda a, b: clip_loss(a, b, model.temperature), images, texts)
    """

    __slots__ = ("fn", "values")

    def __init__(self, fn: Callable[..., Tensor | Output], *values: Any) -> None:
        if not callable(fn):
            raise TypeError(
                f"BatchLoss takes a function and then its arguments, as in BatchLoss(F.mse_loss, preds, target), but "
                f"it got a {type(fn).__name__} first."
            )
        if not values:
            raise TypeError("BatchLoss needs the values that its function takes: BatchLoss(fn, preds, target).")
        self.fn, self.values = fn, values

    def __add__(self, other: object) -> NoReturn:
        raise TypeError("A BatchLoss has no value in the step. Pass each term to it, and combine them in its function.")

    __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __add__


@dataclass(slots=True)
class Output:
    """What a step returns for one piece of a batch, where a bare loss is not enough.

    Args:
        loss: A mean over the piece's samples, or over `weight` things. Any other loss is a `BatchLoss`.
        preds: The predictions, for the metrics and for `predict`.
        target: What the metrics compare them with.
        weight: What the loss is a mean over, such as a count of tokens. By default, the piece's number of samples.
        logs: Scalars by name, which are averaged like the loss.
        extra: Per-sample values, such as group ids, for epoch metrics.
    """

    loss: Tensor | BatchLoss | None
    preds: Any = None
    target: Any = None
    weight: Tensor | float | None = None
    logs: Mapping[str, Tensor | float] | None = None
    extra: Any = None


class _PositionTuple(NamedTuple):
    step: int
    epoch: int
    training: bool
    piece: int
    offset: Any
    size: int
    filler: bool = False


class Position(_PositionTuple):
    """Where in the run a step function is. `abreast.position()` returns it.

    Attributes:
        step: How many training batches the run had finished before this one.
        epoch: How many epochs it had finished. In validation it is the epoch of the history's row.
        training: False in validation, `evaluate` and `predict`.
        piece: The piece's number in its batch.
        offset: Where the piece's first sample stands in the batch. Under `abreast.data.Tokens` the others do not
            follow it, so reading it is an error.
        rows: Where each of the piece's samples stands in the batch, as a list.
        size: The piece's number of samples.
        filler: Whether this is a copy of a real piece, run only to keep an idle rank in step. Its result is dropped.
        batch_size: The number of samples in the whole batch.
        batch: The batch's index in its epoch, or in the loader that is being evaluated.
        loader: The name of that loader, such as "val". It is None in training, and for a loader with no name.
    """

    # These are no items of the tuple, which programs unpack into seven names.
    batch_size = batch = 0
    loader: str | None = None

    @property
    def offset(self) -> int:  # type: ignore[override]
        if isinstance(place := self[4], tuple):
            raise RuntimeError(
                "Tokens sorts each batch by length, so a piece has no offset. Index with position().rows, the list of "
                "its samples' places in the batch."
            )
        return place

    @property
    def rows(self) -> list[int]:
        place = self[4]
        return list(place[0] if isinstance(place, tuple) else range(place, place + self.size))

    def in_batch(self, size: int, index: int = 0, loader: str | None = None) -> Position:
        """Sets `batch_size` to `size`, `batch` to `index` and `loader`, and returns this Position."""
        self.batch_size, self.batch, self.loader = size, index, loader
        return self

    def in_batch_of(self, other: Position) -> Position:
        """Copies what `other` says of its batch, and returns this Position."""
        return self.in_batch(other.batch_size, other.batch, other.loader)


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
    if isinstance(result, (Tensor, BatchLoss)):
        return Output(result)
    raise TypeError(
        f"The step returned a {type(result).__name__}. Return the mean loss as a tensor, "
        "abreast.Output(loss, preds=..., target=...), an abreast.BatchLoss, or None to leave the piece out."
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
