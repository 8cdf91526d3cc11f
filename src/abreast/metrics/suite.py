"""Several metrics at once: fed piece by piece, and merged over a World in one exchange."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from abreast.metrics.base import Metric
from abreast.output import Output
from abreast.tree import map_tensors

if TYPE_CHECKING:
    from abreast.comm import World


class Slot:
    """One metric in a suite. A batch's pieces go into a second copy, which is merged or dropped when the batch ends."""

    def __init__(self, metric: Metric) -> None:
        self._blank = copy.deepcopy(metric)
        self._blank.reset()
        self._total, self._pending = copy.deepcopy(self._blank), copy.deepcopy(self._blank)

    def stage(self, preds: Any, target: Any, extra: Any, order: tuple[int, int]) -> None:
        self._pending.update(preds, target)

    def commit(self) -> None:
        self._total.merge(self._pending)
        self._pending.reset()

    def discard(self) -> None:
        self._pending.reset()

    def state(self) -> Any:
        return self._total.state_dict()

    def load(self, states: list[Any]) -> None:
        self._total = self._merged(states)
        self._pending.reset()

    def merge(self, states: list[Any]) -> Any:
        return self._merged(states).state_dict()

    def compute(self, states: list[Any]) -> Any:
        return self._merged(states).compute()

    def _merged(self, states: list[Any]) -> Metric:
        total = copy.deepcopy(self._blank)
        for state in states:
            part = copy.deepcopy(self._blank)
            part.load_state_dict(state)
            total.merge(part)
        return total


class Suite:
    def __init__(self, metrics: Mapping[str, Any] | None) -> None:
        self._slots = {name: Slot(metric) for name, metric in (metrics or {}).items()}
        self._staged = self._fed = False

    def __bool__(self) -> bool:
        return bool(self._slots)

    def stage(self, output: Output, order: tuple[int, int]) -> None:
        if output.preds is None:
            return
        preds, target, extra = (map_tensors(Tensor.detach, v) for v in (output.preds, output.target, output.extra))
        self._staged = True
        for slot in self._slots.values():
            slot.stage(preds, target, extra, order)

    def commit(self) -> None:
        if self._staged:
            for slot in self._slots.values():
                slot.commit()
            self._staged, self._fed = False, True

    def discard(self) -> None:
        for slot in self._slots.values():
            slot.discard()
        self._staged = False

    def reset(self) -> None:
        for slot in self._slots.values():
            slot.load([])
        self._staged = self._fed = False

    def _gather(self, world: World) -> list[Any]:
        mine = {name: map_tensors(Tensor.cpu, slot.state()) for name, slot in self._slots.items()} if self._fed else {}
        return [states for states in (world.all_gather_object(mine) if self and world.size > 1 else [mine]) if states]

    def compute(self, world: World) -> dict[str, float]:
        ranks = self._gather(world)
        return {name: slot.compute([r[name] for r in ranks]) for name, slot in self._slots.items() if ranks}

    def state_dict(self, world: World) -> dict[str, Any]:
        ranks = self._gather(world)
        return {name: slot.merge([r[name] for r in ranks]) for name, slot in self._slots.items() if ranks}

    def load_state_dict(self, state: Mapping[str, Any], world: World) -> None:
        self.reset()
        if world.rank == 0 and state:
            for name, slot in self._slots.items():
                slot.load([state[name]])
            self._fed = True
