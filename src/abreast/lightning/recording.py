"""Running a step on one piece, with its effects recorded in place of being made."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn

from abreast.lightning.attributes import Snapshot
from abreast.lightning.trees import cloned, fields, is_plain, map_leaves

COPIED_ELEMENTS = 1 << 22
"""Of the tensors in plain attributes, so many elements are copied for each piece to find a write in place."""
METHODS = ("update", "forward", "compute", "reset")


class Effect(NamedTuple):
    kind: str
    """ "log", "metric", "helper", "logger", the kind of a `Change`, or "argument" for what a later hook needs."""
    target: Any
    turn: int = 0
    """How many effects with the same kind and target came before it in the step."""


class MetricValue:
    """Stands for what a metric returned to the step. It is computed again, on the whole batch."""

    def __init__(self, effect: Effect, key: Any) -> None:
        self.effect, self.key = effect, key

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MetricValue) and vars(self) == vars(other)


@dataclass
class Record:
    """All that one call of a step did, besides computing its loss."""

    rows: list[int]
    """Where the piece's samples stand in the batch."""
    effects: dict[Effect, Any] = field(default_factory=dict)
    before: dict[Effect, Any] = field(default_factory=dict)
    """The earlier values of the attributes that it set."""
    weight: float | None = None
    """`Output.weight`, if the step gave one."""


@contextmanager
def replacing(owner: object, values: Mapping[str, Any]) -> Iterator[None]:
    """Inside, the object has these attributes of its own."""
    own = vars(owner)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            own.pop(name, None)
        own.update(before)


def _methods(helper: object) -> list[str]:
    members = {name: member for base in reversed(type(helper).__mro__) for name, member in vars(base).items()}
    return [name for name, member in members.items() if isinstance(member, FunctionType) and name[0] != "_"]


class Recorder:
    def __init__(self, rows: list[int], metrics: Mapping[str, Any], helpers: Mapping[str, Any]) -> None:
        self.record, self._metrics, self._helpers = Record(rows), metrics, helpers
        self._turns = Counter[tuple[str, Any]]()
        self._results: dict[int, tuple[Tensor, MetricValue]] = {}
        self._in_metric = self._in_helper = False

    def add(self, kind: str, target: Any, value: Any) -> Effect:
        effect = Effect(kind, target, self._turns[kind, target])
        self._turns[kind, target] += 1
        self.record.effects[effect] = map_leaves(self._kept, value)
        return effect

    def is_from_metric(self, value: Any) -> bool:
        return id(value) in self._results

    def _kept(self, leaf: Any) -> Any:
        return self._results[id(leaf)][1] if id(leaf) in self._results else cloned(leaf)

    @contextmanager
    def recording(self, owners: Mapping[str, nn.Module]) -> Iterator[None]:
        """Inside, calls of metrics and helpers are recorded. Afterwards so are changes to attributes of `owners`."""
        snapshot = Snapshot({**owners, **self._helpers}, COPIED_ELEMENTS)
        try:
            with ExitStack() as stack:
                for path, metric in self._metrics.items():
                    calls = {name: partial(self._call, path, name, getattr(metric, name)) for name in METHODS}
                    stack.enter_context(replacing(metric, calls))
                for path, helper in self._helpers.items():
                    calls = {name: partial(self._help, path, name, getattr(helper, name)) for name in _methods(helper)}
                    stack.enter_context(replacing(helper, calls))
                yield
        finally:
            changes = snapshot.changes(undo=True)
        # A helper that its methods have changed gets those calls again, so that `total / count` in one stays right.
        changed, called = {change.path[0] for change in changes}, set()
        for effect in [each for each in self.record.effects if each.kind == "helper"]:
            if effect.target[0] in changed:
                called.add(effect.target[0])
            else:
                del self.record.effects[effect]
        for change in (each for each in changes if each.path[0] not in called):
            effect = self.add(change.kind, change.path, change.value)
            if change.kind == "set":
                self.record.before[effect] = cloned(change.before)

    def _help(self, path: str, name: str, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._in_helper:
            return method(*args, **kwargs)
        call = {"args": dict(enumerate(args)), "kwargs": kwargs}
        if is_plain(call):  # else, as if it is given a model, its attributes are followed
            self.add("helper", (path, name), call)
        self._in_helper = True
        try:
            return method(*args, **kwargs)
        finally:
            self._in_helper = False

    def _call(self, path: str, name: str, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._in_metric:  # a collection calls its members, and `forward` calls `update`
            return method(*args, **kwargs)
        earlier = [(effect.target, call) for effect, call in self.record.effects.items() if effect.kind == "metric"]
        effect = self.add("metric", (path, name), {"args": dict(enumerate(args)), "kwargs": kwargs})
        if name in ("update", "reset"):
            return None
        with self._trying(self._metrics[path]):
            for (other, called), call in earlier if name == "compute" else ():
                if other == path:
                    call = map_leaves(self._on_piece, call)
                    getattr(self._metrics[path], called)(*call["args"].values(), **call["kwargs"])
            result = method(*args, **kwargs)
        for key, value in (fields(result) or {None: result}).items():
            if isinstance(value, Tensor):
                self._results[id(value)] = value, MetricValue(effect, key)
        return result

    def _on_piece(self, leaf: Any) -> Any:
        if not isinstance(leaf, MetricValue):
            return leaf
        return next(value for value, stands_for in self._results.values() if stands_for == leaf)

    @contextmanager
    def _trying(self, metric: nn.Module) -> Iterator[None]:
        """Inside, the metric works on copies of its states."""
        parts = [each for each in metric.modules() if hasattr(type(each), "compute")]
        originals, copies = [dict(vars(part)) for part in parts], dict[int, Any]()
        self._in_metric = True
        try:
            for part in parts:
                for name in (*vars(part).get("_defaults", ()), "_groups"):
                    if (state := vars(part).get(name)) is not None:
                        copy = list(state) if isinstance(state, list) else cloned(state)
                        vars(part)[name] = copies.setdefault(id(state), copy)  # a collection's members share states
            yield
        finally:
            self._in_metric = False
            for part, original in zip(parts, originals, strict=True):
                vars(part).clear()
                vars(part).update(original)
