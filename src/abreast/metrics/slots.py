"""How a suite holds one metric, whether it is ours, a plain function or one of torchmetrics."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from operator import methodcaller
from typing import Any, NamedTuple

from abreast.metrics.base import Metric, Totals
from abreast.tree import map_tensors, tensors


class Place(NamedTuple):
    """Where a piece stands in the data."""

    batch: int = 0
    offset: int = 0
    size: int | None = None


class Slot(ABC):
    """Pieces are staged one by one, then kept or dropped together. A state is tensors and plain values."""

    kind: str
    """Tells whether a checkpoint's state is this metric's."""

    @abstractmethod
    def stage(self, preds: Any, target: Any, extra: Any, place: Place) -> None: ...

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def discard(self) -> None: ...

    @abstractmethod
    def state(self) -> Any:
        """What was committed on this rank."""

    @abstractmethod
    def load(self, states: list[Any]) -> None:
        """Starts again from these states together."""

    @abstractmethod
    def merge(self, states: list[Any]) -> Any:
        """One state in place of several. The slot itself does not change."""

    @abstractmethod
    def compute(self, states: list[Any]) -> Any:
        """The value of these states together. The slot itself does not change."""


class MetricSlot(Slot):
    """A batch's pieces go into a second copy of the metric, so that no logits have to be kept."""

    def __init__(self, metric: Metric) -> None:
        self.kind = type(metric).__name__
        self._blank = copy.deepcopy(metric)
        self._blank.reset()
        self._total, self._pending = copy.deepcopy(self._blank), copy.deepcopy(self._blank)
        self._loaded = False

    def stage(self, preds: Any, target: Any, extra: Any, place: Place) -> None:
        self._pending.update(preds, target)

    def commit(self) -> None:
        if self._loaded:  # only now is it known where the metric keeps its tensors
            self._total, self._loaded = self._from_state(self._total.state_dict(), like=self._pending), False
        self._total.merge(self._pending)
        self._pending.reset()

    def discard(self) -> None:
        self._pending.reset()

    def state(self) -> Any:
        return self._total.state_dict()

    def load(self, states: list[Any]) -> None:
        self._total, self._loaded = self._merged(states), bool(states)
        self._pending.reset()

    def merge(self, states: list[Any]) -> Any:
        return self._merged(states).state_dict()

    def compute(self, states: list[Any]) -> Any:
        return self._merged(states).compute()

    def _merged(self, states: list[Any]) -> Metric:
        total = copy.deepcopy(self._blank)
        for state in states:
            total.merge(self._from_state(state, like=self._blank))
        return total

    def _from_state(self, state: dict[str, Any], like: Metric) -> Metric:
        """States travel and are saved on the CPU. Each entry goes back to the device that it has in `like`."""
        metric = copy.deepcopy(self._blank)
        if not isinstance(metric, Totals):  # the built-in metrics take states from any device
            state = dict(state)
            for key, entry in like.state_dict().items():
                if key in state and len(devices := {tensor.device for tensor in tensors(entry)}) == 1:
                    state[key] = map_tensors(methodcaller("to", *devices), state[key])
        metric.load_state_dict(state)
        return metric
