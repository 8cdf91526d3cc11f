"""Several metrics at once: fed piece by piece, and merged over a World in one exchange."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from abreast.metrics.base import Metric
from abreast.metrics.functions import EpochFunction, FunctionSlot
from abreast.metrics.slots import MetricSlot, Place, Slot
from abreast.metrics.torchmetrics_adapter import TorchmetricsSlot, is_torchmetrics, read_states
from abreast.output import Output
from abreast.tree import MAX_DEPTH, map_tensors

if TYPE_CHECKING:
    from abreast.comm import World


class MetricCollection:
    """Works on fresh copies of the metrics, so one dict can serve training and any number of validation sets."""

    def __init__(self, metrics: Mapping[str, Any] | None) -> None:
        self._slots = _slots_for({} if metrics is None else metrics)
        self._staged = self._fed = self._lacked_preds = False

    def __bool__(self) -> bool:
        return bool(self._slots)

    def stage(self, output: Output, order: tuple[int, int], size: int | None = None) -> None:
        """Takes one piece. `order` is the batch's index and the piece's offset; `size` counts its samples."""
        if output.preds is None:
            self._lacked_preds = True
            return
        preds, target, extra = _detached(output.preds), _detached(output.target), _detached(output.extra)
        self._staged = True
        for name, slot in self._slots.items():
            try:
                slot.stage(preds, target, extra, Place(*order, size))
            except Exception as error:
                raise _named(name, error) from error.__cause__

    def commit(self) -> None:
        if self._staged:
            for name, slot in self._slots.items():
                try:
                    slot.commit()
                except Exception as error:
                    raise _named(name, error) from error.__cause__
            self._staged, self._fed = False, True

    def discard(self) -> None:
        for slot in self._slots.values():
            slot.discard()
        self._staged = False

    def reset(self) -> None:
        for slot in self._slots.values():
            slot.load([])
        self._staged = self._fed = self._lacked_preds = False

    def compute(self, world: World) -> dict[str, float]:
        """Collective. It is empty if no rank was given any predictions."""
        ranks = self._gather(world)
        if self and not ranks and self._lacked_preds:
            world.warn(
                f"The metrics ({', '.join(self._slots)}) get nothing from a step that returns no preds. "
                "Return abreast.Output(loss, preds=..., target=...)."
            )
        return _values(self._slots, ranks) if ranks else {}

    def state_dict(self, world: World) -> dict[str, Any]:
        """Collective. It holds what all ranks have seen."""
        ranks = self._gather(world)
        return {
            name: {"kind": slot.kind, "state": slot.merge([states[name] for states in ranks])}
            for name, slot in self._slots.items()
            if ranks
        }

    def load_state_dict(self, state: Mapping[str, Any], world: World) -> None:
        self.reset()
        for name, slot in self._slots.items() if state else ():
            if name not in state or state[name]["kind"] != slot.kind:
                world.warn(
                    f"The checkpoint has no state for the metric {name!r}, so it misses this epoch's first steps."
                )
            elif world.rank == 0:
                slot.load([state[name]["state"]])
                self._fed = True

    def _gather(self, world: World) -> list[dict[str, Any]]:
        if not self:
            return []
        return _exchange({name: slot.state() for name, slot in self._slots.items()} if self._fed else {}, world)


def compute_together(metrics: Mapping[str, Any], world: World) -> dict[str, float]:
    """The values of metrics that each rank has updated with its own samples. It is one exchange and changes nothing."""
    slots = _slots_for(metrics)
    for name, metric in metrics.items():
        if not isinstance(metric, Metric) and not is_torchmetrics(metric):
            raise TypeError(f"The metric {name!r} is a function, which keeps no samples. Wrap it in EpochFunction.")
    states = {
        name: metric.state_dict() if isinstance(metric, Metric) else [part for part in [read_states(metric)] if part]
        for name, metric in metrics.items()
    }
    return _values(slots, _exchange(states, world))


def _slots_for(metrics: Mapping[str, Any]) -> dict[str, Slot]:
    if not isinstance(metrics, Mapping):
        raise TypeError(f'metrics must be a dict such as {{"accuracy": Accuracy()}}, not {type(metrics).__name__}.')
    slots: dict[str, Slot] = {}
    for name, metric in metrics.items():
        if not isinstance(name, str) or not name:
            raise TypeError(f"A metric's name must be a string that is not empty, not {name!r}.")
        if name in ("loss", "epoch", "step"):
            raise ValueError(f"The name {name!r} is taken by a column of the history. Give the metric another.")
        try:
            slots[name] = _slot_for(metric)
        except TypeError as error:
            raise _named(name, error) from None
    return slots


def _slot_for(metric: Any) -> Slot:
    if isinstance(metric, type):
        raise TypeError(f"{metric.__name__} is a class. Pass an instance: {metric.__name__}().")
    if is_torchmetrics(metric):
        return TorchmetricsSlot(metric)
    if isinstance(metric, EpochFunction):
        return FunctionSlot(metric)
    if isinstance(metric, Metric):
        return MetricSlot(metric)
    if callable(metric):
        return FunctionSlot(EpochFunction(metric))
    raise TypeError(
        f"{metric!r} is not an abreast.metrics.Metric, a torchmetrics metric or a function of (preds, target)."
    )


def _exchange(states: dict[str, Any], world: World) -> list[dict[str, Any]]:
    """The states of the ranks that have any, on the host."""
    states = map_tensors(Tensor.cpu, states)
    ranks = [found for found in (world.all_gather_object(states) if world.size > 1 else [states]) if found]
    if any(found.keys() != ranks[0].keys() for found in ranks):
        raise ValueError(f"Every rank needs the same metrics, but they have {[sorted(found) for found in ranks]}.")
    return ranks


def _values(slots: dict[str, Slot], ranks: list[dict[str, Any]]) -> dict[str, float]:
    values: dict[str, float] = {}
    for name, slot in slots.items():
        try:
            _flatten(name, slot.compute([states[name] for states in ranks]), values)
        except Exception as error:
            raise _named(name, error) from error.__cause__
    return values


def _flatten(name: str, value: Any, into: dict[str, float], depth: int = 0) -> None:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, numbers.Real):
        if name in into:
            raise ValueError(f"two values would both be reported as {name!r}. Rename one.")
        into[name] = float(value)
    elif isinstance(value, (Mapping, list, tuple)) and depth < MAX_DEPTH:
        named = value._asdict() if hasattr(value, "_asdict") else value
        for key, inner in named.items() if isinstance(named, Mapping) else enumerate(named):
            _flatten(f"{name}/{key}", inner, into, depth + 1)
    elif value is not None or not depth:  # scikit-learn gives None for what does not apply
        raise TypeError(f"{name} is a {type(value).__name__}. A metric gives a number, or a dict or array of numbers.")


def _detached(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach() if value.requires_grad else value
    return None if value is None else map_tensors(Tensor.detach, value)


def _named(name: str, error: Exception) -> Exception:
    """The same error, so that its type and traceback stay, with the metric's name in front."""
    if len(error.args) <= 1:
        error.args = (f"Metric {name!r}: {error.args[0] if error.args else type(error).__name__}",)
    return error
