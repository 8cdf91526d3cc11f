"""torchmetrics over a World. Its states are reduced by its own rules; its own synchronisation is never used."""

from __future__ import annotations

import copy
import inspect
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from abreast.metrics.base import detached_copy
from abreast.tree import map_tensors, tensors


def is_torchmetrics(metric: object) -> bool:
    library = sys.modules.get("torchmetrics")  # whoever holds one has imported it
    return library is not None and isinstance(metric, (library.Metric, library.MetricCollection))


def _is_collection(metric: object) -> bool:
    return isinstance(metric, sys.modules["torchmetrics"].MetricCollection)


def _stateful_metrics(metric: nn.Module) -> list[tuple[str, Any]]:
    """Every metric that has states: the members of a collection, and what a wrapper wraps."""
    return [(path, inner) for path, inner in metric.named_modules() if hasattr(inner, "_reductions")]


def read_states(metric: nn.Module) -> dict[str, Any]:
    """A copy that later updates leave alone, or {} before the first update."""
    if not any(inner.update_called for _, inner in _stateful_metrics(metric)):
        return {}
    found: dict[str, Any] = {}
    for path, inner in _stateful_metrics(metric):
        states = {key: getattr(inner, key) for key in inner._reductions}
        # Some record a fact about their input in a plain attribute, which `compute` then needs.
        public = {key: value for key, value in vars(inner).items() if not key.startswith("_") and key not in states}
        found[f"/{path}"] = {
            "states": {
                key: value.clone() if isinstance(value, Tensor) else list(value) for key, value in states.items()
            },
            "plain": {key: value for key, value in public.items() if type(value) in (bool, int, float, str)},
            "dtypes": {key: str(value) for key, value in public.items() if isinstance(value, torch.dtype)},
        }
    return found


class TorchmetricsAccumulator:
    """A collection's copy of one torchmetrics metric, with the methods of `MetricAccumulator`.

    Some states, such as a running variance, can be reduced only once. So a state is a list of parts until `compute`.
    """

    def __init__(self, metric: nn.Module) -> None:
        self.kind = " ".join(f"{path}:{type(inner).__name__}" for path, inner in _stateful_metrics(metric))
        self._blank = copy.deepcopy(metric)
        self._blank.reset()  # type: ignore[operator]
        self._blank.cpu()
        for _, inner in _stateful_metrics(self._blank):
            inner.sync_on_compute = inner._to_sync = inner.dist_sync_on_step = False
            for key in inner._reductions:  # members of a collection that has been used share their states
                setattr(inner, key, copy.deepcopy(getattr(inner, key)))
        self.load([])

    def load(self, states: list[Any]) -> None:
        self._earlier = self.merge(states)
        self._live: Any = None
        self._undo: list[tuple[Any, str, Any]] | None = None

    def _start(self, preds: Any) -> None:
        self._live = copy.deepcopy(self._blank)
        self._keys = [
            (inner, key) for _, inner in _stateful_metrics(self._live) for key in (*inner._reductions, "_update_count")
        ]
        for sample in tensors(preds)[:1]:
            self._live.to(sample.device)
            if sample.dtype == torch.float64:  # float32 sums would depend on the split
                for inner, key in self._keys:
                    if isinstance(state := getattr(inner, key), Tensor) and state.is_floating_point():
                        setattr(inner, key, state.double())
        members = self._live.children() if _is_collection(self._live) else [self._live]
        self._members = [(member, list(inspect.signature(member.update).parameters)) for member in members]

    def stage(self, preds: Any, target: Any, extra: Any, order: object, size: int | None) -> None:
        if self._live is None:
            self._start(preds)
        if self._undo is None:
            self._undo = [(inner, key, _undo_point(getattr(inner, key))) for inner, key in self._keys]
        given = map_tensors(detached_copy, (preds,) if target is None else (preds, target))
        named = map_tensors(detached_copy, extra) if isinstance(extra, Mapping) else {}
        for member, parameters in self._members:
            takes = given[:1] if parameters[:1] == ["value"] else given  # MeanMetric(value, weight)
            member.update(*takes, **{name: value for name, value in named.items() if name in parameters})

    def commit(self) -> None:
        self._undo = None

    def discard(self) -> None:
        for inner, key, point in self._undo or ():
            if isinstance(getattr(inner, key), list):
                del getattr(inner, key)[point:]
            else:
                setattr(inner, key, point)
        self._undo = None

    def state(self) -> list[dict[str, Any]]:
        own = {} if self._live is None else read_states(self._live)
        return [*self._earlier, own] if own else self._earlier

    def merge(self, states: list[Any]) -> list[dict[str, Any]]:
        return [part for state in states for part in state]

    def compute(self, states: list[Any]) -> Any:
        parts = self.merge(states)
        metric: Any = copy.deepcopy(self._blank)
        for path, inner in _stateful_metrics(metric) if parts else ():
            own = [part[f"/{path}"] for part in parts]
            vars(inner).update(own[0]["plain"], _update_count=len(parts), sync_on_compute=False)
            vars(inner).update({key: getattr(torch, name.split(".")[1]) for key, name in own[0]["dtypes"].items()})
            for key, reduce in inner._reductions.items():
                setattr(inner, key, _reduced([part["states"][key] for part in own], reduce))
        with torch.device("cpu"):  # where the states are, whatever the default device
            return metric.compute()


def _undo_point(value: Any) -> Any:
    return len(value) if isinstance(value, list) else value.clone() if isinstance(value, Tensor) else value


def _reduced(values: list[Any], reduce: Any) -> Any:
    joins = getattr(reduce, "__name__", "") == "dim_zero_cat"
    if isinstance(values[0], list):
        items = [item for value in values for item in value]
        return items if reduce is None or joins or len(values) == 1 else reduce(items)
    if len(values) == 1:
        return values[0].clone()
    if joins:
        return reduce(values)
    return torch.stack(values) if reduce is None else reduce(torch.stack(values))
