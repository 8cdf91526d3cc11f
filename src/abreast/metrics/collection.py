"""Several metrics at once: updated piece by piece, and merged over a World in one exchange."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Mapping, Sequence
from operator import methodcaller
from typing import TYPE_CHECKING, Any

from torch import Tensor

from abreast.data.pieces import Place, Uncounted
from abreast.metrics.base import Metric, ReducibleMetric
from abreast.metrics.functions import EpochFunction
from abreast.metrics.torchmetrics_adapter import TorchmetricsAccumulator, is_torchmetrics, read_states
from abreast.output import Output
from abreast.tree import MAX_DEPTH, map_tensors, tensors

if TYPE_CHECKING:
    from abreast.comm import World


class MetricCollection:
    """Works on fresh copies of the metrics, so one dict can serve training and any number of validation sets.

    A batch's pieces are staged one by one, and then committed together, or discarded if the step is skipped.
    """

    def __init__(self, metrics: Mapping[str, Any] | None) -> None:
        self._accumulators = _accumulators_for({} if metrics is None else metrics)
        self._staged = self._updated = self._lacked_preds = False

    def __bool__(self) -> bool:
        return bool(self._accumulators)

    def stage(self, output: Output, order: tuple[int, Place], size: int | None = None) -> None:
        """Takes one piece. `order` is the batch's index and the piece's place; `size` counts its samples."""
        if output.preds is None:
            self._lacked_preds = True
            return
        preds, target, extra = _detached(output.preds), _detached(output.target), _detached(output.extra)
        self._staged = True
        for name, accumulator in self._accumulators.items():
            try:
                accumulator.stage(preds, target, extra, order, None if isinstance(size, Uncounted) else size)
            except Exception as error:
                raise _with_name(name, error) from error.__cause__

    def commit(self) -> None:
        if self._staged:
            for name, accumulator in self._accumulators.items():
                try:
                    accumulator.commit()
                except Exception as error:
                    raise _with_name(name, error) from error.__cause__
            self._staged, self._updated = False, True

    def discard(self) -> None:
        for accumulator in self._accumulators.values():
            accumulator.discard()
        self._staged = False

    def reset(self) -> None:
        for accumulator in self._accumulators.values():
            accumulator.load([])
        self._staged = self._updated = self._lacked_preds = False

    def compute(self, world: World) -> dict[str, float]:
        """A collective call. The result is empty if no rank was given any predictions."""
        ranks = self._gather(world)
        if self and not ranks and self._lacked_preds:
            world.warn(
                f"The metrics ({', '.join(self._accumulators)}) get nothing from a step that returns no preds. "
                "Return abreast.Output(loss, preds=..., target=...)."
            )
        return _compute_all(self._accumulators, ranks) if ranks else {}

    def state_dict(self, world: World) -> dict[str, Any]:
        """A collective call. The result holds the merged states of all ranks."""
        ranks = self._gather(world)
        return {
            name: {"kind": accumulator.kind, "state": accumulator.merge([states[name] for states in ranks])}
            for name, accumulator in self._accumulators.items()
            if ranks
        }

    def merged(self, shares: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """One `state_dict` from those that ranks took by themselves."""
        found = [share for share in shares if share]
        return {
            name: {"kind": accumulator.kind, "state": accumulator.merge([share[name]["state"] for share in found])}
            for name, accumulator in self._accumulators.items()
            if found
        }

    def load_state_dict(self, state: Mapping[str, Any], world: World) -> None:
        self.reset()
        for name, accumulator in self._accumulators.items() if state else ():
            if name not in state or state[name]["kind"] != accumulator.kind:
                world.warn(
                    f"The checkpoint has no state for the metric {name!r}, so it misses this epoch's first steps."
                )
            elif world.rank == 0:
                accumulator.load([state[name]["state"]])
                self._updated = True

    def _gather(self, world: World) -> list[dict[str, Any]]:
        if not self:
            return []
        updated = self._accumulators if self._updated else {}
        return _all_gather({name: accumulator.state() for name, accumulator in updated.items()}, world)


def compute_together(metrics: Mapping[str, Any], world: World) -> dict[str, float]:
    """Computes metrics over the samples of all ranks, in one collective call. The metrics are not changed.

    Args:
        metrics: By name, each `Metric` or torchmetrics metric that this rank has updated with its own samples.
        world: The ranks to merge over, usually `abreast.world()`. All must make this call, with the same names.

    Returns:
        A float for each name, the same on every rank. A metric with several values adds sub-names, as in "f1/cat".
    """
    accumulators = _accumulators_for(metrics)
    for name, metric in metrics.items():
        if not isinstance(metric, Metric) and not is_torchmetrics(metric):
            raise TypeError(f"The metric {name!r} is a function, which keeps no samples. Wrap it in EpochFunction.")
    states = {
        name: metric.state_dict() if isinstance(metric, Metric) else [part for part in [read_states(metric)] if part]
        for name, metric in metrics.items()
    }
    return _compute_all(accumulators, _all_gather(states, world))


class MetricAccumulator:
    """A collection's copy of one `Metric`. Staged pieces go into a second copy, so that no logits have to be kept."""

    def __init__(self, metric: Metric) -> None:
        self.kind = type(metric).__name__  # saved in checkpoints, to tell whether a state is this metric's
        self._blank = copy.deepcopy(metric)
        self._blank.reset()
        self._total, self._pending = copy.deepcopy(self._blank), copy.deepcopy(self._blank)
        self._loaded = False

    def stage(self, preds: Any, target: Any, extra: Any, order: tuple[int, Place], size: int | None) -> None:
        if isinstance(self._pending, EpochFunction):
            self._pending.add_piece(preds, target, extra, order, size)
        else:
            self._pending.update(preds, target)

    def commit(self) -> None:
        if self._loaded:  # only now is it known where the metric keeps its tensors
            self._total, self._loaded = self._from_state(self._total.state_dict(), like=self._pending), False
        self._total.merge(self._pending)
        self._pending.reset()

    def discard(self) -> None:
        self._pending.reset()

    def state(self) -> dict[str, Any]:
        return self._total.state_dict()

    def load(self, states: list[dict[str, Any]]) -> None:
        self._total, self._loaded = self._merged(states), bool(states)
        self._pending.reset()

    def merge(self, states: list[dict[str, Any]]) -> dict[str, Any]:
        return self._merged(states).state_dict()

    def compute(self, states: list[dict[str, Any]]) -> Any:
        return self._merged(states).compute()

    def _merged(self, states: list[dict[str, Any]]) -> Metric:
        total = copy.deepcopy(self._blank)
        for state in states:
            total.merge(self._from_state(state, like=self._blank))
        return total

    def _from_state(self, state: dict[str, Any], like: Metric) -> Metric:
        """States are sent and saved on the CPU. Each entry goes back to the device that it has in `like`."""
        metric = copy.deepcopy(self._blank)
        if not isinstance(metric, ReducibleMetric):  # the built-in metrics take states from any device
            state = dict(state)
            for key, entry in like.state_dict().items():
                if key in state and len(devices := {tensor.device for tensor in tensors(entry)}) == 1:
                    state[key] = map_tensors(methodcaller("to", *devices), state[key])
        metric.load_state_dict(state)
        return metric


Accumulator = MetricAccumulator | TorchmetricsAccumulator


def _accumulators_for(metrics: Mapping[str, Any]) -> dict[str, Accumulator]:
    if not isinstance(metrics, Mapping):
        raise TypeError(f'metrics must be a dict such as {{"accuracy": Accuracy()}}, not {type(metrics).__name__}.')
    accumulators: dict[str, Accumulator] = {}
    for name, metric in metrics.items():
        if not isinstance(name, str) or not name:
            raise TypeError(f"A metric's name must be a string that is not empty, not {name!r}.")
        if name in ("loss", "epoch", "step"):
            raise ValueError(f"The name {name!r} is taken by a column of the history. Give the metric another.")
        try:
            accumulators[name] = _accumulator_for(metric)
        except TypeError as error:
            raise _with_name(name, error) from None
    return accumulators


def _accumulator_for(metric: Any) -> Accumulator:
    if isinstance(metric, type):
        raise TypeError(f"{metric.__name__} is a class. Pass an instance: {metric.__name__}().")
    if is_torchmetrics(metric):
        return TorchmetricsAccumulator(metric)
    if isinstance(metric, Metric):
        return MetricAccumulator(metric)
    if callable(metric):
        return MetricAccumulator(EpochFunction(metric))
    raise TypeError(
        f"{metric!r} is not an abreast.metrics.Metric, a torchmetrics metric or a function of (preds, target)."
    )


def _all_gather(states: dict[str, Any], world: World) -> list[dict[str, Any]]:
    """The states of the ranks that have any, on the host."""
    states = map_tensors(Tensor.cpu, states)
    ranks = [found for found in (world.all_gather_object(states) if world.size > 1 else [states]) if found]
    if any(found.keys() != ranks[0].keys() for found in ranks):
        raise ValueError(f"Every rank needs the same metrics, but they have {[sorted(found) for found in ranks]}.")
    return ranks


def _compute_all(accumulators: dict[str, Accumulator], ranks: list[dict[str, Any]]) -> dict[str, float]:
    values: dict[str, float] = {}
    for name, accumulator in accumulators.items():
        try:
            _flatten(name, accumulator.compute([states[name] for states in ranks]), values)
        except Exception as error:
            raise _with_name(name, error) from error.__cause__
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


def _with_name(name: str, error: Exception) -> Exception:
    """The same error, so that its type and traceback stay, with the metric's name in front."""
    if len(error.args) <= 1:
        error.args = (f"Metric {name!r}: {error.args[0] if error.args else type(error).__name__}",)
    return error
