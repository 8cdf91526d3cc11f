"""Any function of a whole epoch's predictions and targets, as a metric."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from abreast.data.concatenate import join
from abreast.data.order import IN_ORDER, Order, UnknownOrderError
from abreast.data.pieces import Place, Rows, first_row
from abreast.metrics.base import ReducibleMetric, detached_copy
from abreast.tree import leaves, map_tensors, tensors


class EpochFunction(ReducibleMetric):
    """Keeps all samples, and calls a function on them as CPU tensors. A Trainer wraps plain functions itself.

    Args:
        function: Called as `function(preds, target)`. If its first parameter is `y_true`, as in scikit-learn, the
            target comes first. A parameter named `extra`, or a third one without a default, gets `Output.extra`.

    Returns:
        From `compute`, what `function` returns, or NaN if there are no samples.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        if not callable(function):
            raise TypeError(f"EpochFunction takes a function of (preds, target), not {function!r}.")
        self._function = function
        self._target_first = self._extra_by_name = self._extra_third = False
        try:
            signature = inspect.signature(function)
        except ValueError:  # a built-in without a signature
            return
        parameters = list(signature.parameters.values())
        required = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty]
        self._target_first = bool(parameters) and parameters[0].name in ("y_true", "labels_true")
        self._extra_third = len(required) == 3
        self._extra_by_name = "extra" in signature.parameters and not self._extra_third
        try:
            self._call(signature.bind, None, None, None)
        except TypeError as error:
            raise TypeError(
                f"A metric function takes (preds, target) and perhaps extra, not {signature}: {error}."
            ) from None

    def _call(self, function: Callable[..., Any], preds: Any, target: Any, extra: Any) -> Any:
        arguments = (target, preds) if self._target_first else (preds, target)
        if self._extra_third:
            return function(*arguments, extra)
        return function(*arguments, extra=extra) if self._extra_by_name else function(*arguments)

    def update(self, preds: Any, target: Any, extra: Any = None) -> None:
        self.add_piece(preds, target, extra, (0, 0), None)

    def add_piece(self, preds: Any, target: Any, extra: Any, order: tuple[int, Place], size: int | None) -> None:
        """Like `update`, for a piece of `size` samples. `compute` sorts the pieces by `order`."""
        if self._extra_third and extra is None:
            raise self._error(
                "the function takes a third argument, but there is no Output.extra. Return it from the step."
            )
        values = [preds, target, extra if self._extra_third or self._extra_by_name else None]
        batch, place = order
        rows = [list(map(list, place))] if isinstance(place, Rows) else []  # checkpoints hold plain values
        self._add({"pieces": [[batch, first_row(place), size, *map_tensors(_copy_with_batch_axis, values), *rows]]})

    def reset(self) -> None:
        super().reset()
        self._moved = self._waiting = 0
        """How many pieces are on the host, and how many elements of the others are not."""

    def merge(self, other: ReducibleMetric) -> None:
        known = len(self._state.get("pieces", ()))
        super().merge(other)
        pieces = self._state.get("pieces", [])
        self._waiting += sum(tensor.numel() for tensor in tensors(pieces[known:]) if not tensor.is_cpu)
        # An epoch's values do not belong on the accelerator, but moving each piece's would make every step wait.
        if self._waiting >= 2**22 or len(pieces) - self._moved >= 256:
            pieces[self._moved :] = [map_tensors(Tensor.cpu, piece) for piece in pieces[self._moved :]]
            self._moved, self._waiting = len(pieces), 0

    def state_dict(self) -> dict[str, Any]:
        return {key: [map_tensors(Tensor.cpu, piece) for piece in pieces] for key, pieces in self._state.items()}

    def compute(self) -> Any:
        if not self._state:
            return math.nan
        pieces = sorted(self._state["pieces"], key=lambda piece: piece[:2])
        places = [(piece[0], Rows(*piece[6]) if piece[6:] else piece[1]) for piece in pieces]
        try:
            return self._on(pieces, Order(places, "its value depends on the order, and the step gave"))
        except UnknownOrderError:  # as for the tokens under a mask, whose order matters to few functions
            value = self._on(pieces, IN_ORDER)
            for others in (pieces[::-1], pieces[1::2] + pieces[::2]):
                if not np.allclose(_numbers(value), _numbers(self._on(others, IN_ORDER)), rtol=1e-5, equal_nan=True):
                    raise
            return value

    def _on(self, pieces: list[Any], order: Order) -> Any:
        sizes, *columns = zip(*(piece[2:6] for piece in pieces), strict=True)
        with torch.device("cpu"):  # where its arguments are, whatever the default device
            return self._call(self._function, *(_concatenate(parts, sizes, order) for parts in columns))


def _numbers(value: Any) -> list[float]:
    return [float(x) for leaf in leaves(value, object) if leaf is not None for x in torch.as_tensor(leaf).flatten()]


def _copy_with_batch_axis(tensor: Tensor) -> Tensor:
    return detached_copy(tensor if tensor.ndim else tensor[None])  # squeeze() leaves a piece of one sample no axis


def _concatenate(parts: Sequence[Any], sizes: Sequence[Any], order: Order) -> Any:
    # Sizes tell a list of samples from a list of fields. A bare tensor may have any rows, such as one per token.
    counted = None not in sizes and not isinstance(parts[0], Tensor)
    return join([map_tensors(Tensor.cpu, part) for part in parts], sizes if counted else None, order)
