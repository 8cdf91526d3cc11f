"""Any function of a whole epoch's predictions and targets, as a metric."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from abreast.metrics.base import Totals, own_copy
from abreast.metrics.slots import MetricSlot
from abreast.tree import map_tensors


class EpochFunction(Totals):
    """Keeps all samples, and calls `function(preds, target)` on them as CPU tensors. A Trainer wraps functions itself.

    If the first parameter is `y_true`, as in scikit-learn, the target comes first. A parameter named `extra`, or a
    third one without a default, gets `Output.extra`.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        if not callable(function):
            raise TypeError(f"EpochFunction takes a function of (preds, target), not {function!r}.")
        self._function = function
        self._target_first = self._extra_by_name = self._extra_third = False
        try:
            signature = inspect.signature(function)
        except ValueError:  # a built-in that does not tell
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
        self._keep(preds, target, extra, (0, 0))

    def _keep(self, preds: Any, target: Any, extra: Any, order: tuple[int, int]) -> None:
        if self._extra_third and extra is None:
            raise self._error(
                "the function takes a third argument, but there is no Output.extra. Return it from the step."
            )
        values = [preds, target, extra if self._extra_third or self._extra_by_name else None]
        self._add({"pieces": [[*order, map_tensors(own_copy, values)]]})

    def merge(self, other: Totals) -> None:
        known = len(self._state.get("pieces", ()))
        super().merge(other)
        if self._state:  # an epoch's values do not belong on the accelerator
            self._state["pieces"][known:] = [map_tensors(Tensor.cpu, piece) for piece in self._state["pieces"][known:]]

    def compute(self) -> Any:
        from abreast.data.joining import join

        if not self._state:
            return float("nan")
        pieces = [map_tensors(Tensor.cpu, values) for *_, values in sorted(self._state["pieces"], key=lambda p: p[:2])]
        preds, target, extra = (None if parts[0] is None else join(list(parts)) for parts in zip(*pieces, strict=True))
        return self._call(self._function, preds, target, extra)


class FunctionSlot(MetricSlot):
    _pending: EpochFunction

    def stage(self, preds: Any, target: Any, extra: Any, order: tuple[int, int]) -> None:
        self._pending._keep(preds, target, extra, order)
