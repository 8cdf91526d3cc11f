"""Running a step on one piece, with its effects recorded in place of being made."""

from __future__ import annotations

import math
import sys
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from abreast import Output
from abreast.lightning.attributes import Snapshot, is_scheduler, plain_attributes
from abreast.lightning.trees import cloned, fields, is_plain, leaves, map_leaves

COPIED_ELEMENTS = 1 << 22
"""Of the tensors in plain attributes, so many elements are copied for each piece to find a write in place."""
METHODS = ("update", "forward", "compute", "reset")
UNCUT = "set micro_batch_size to the size of the largest batch, validation's included, so that no batch is cut"
_SILENCING = threading.RLock()


class Effect(NamedTuple):
    kind: str
    """ "log", "metric", "helper", "logger", the kind of a `Change`, "argument" for what a later hook needs, or one
    that is only checked: "loss", "no loss" or "schedule"."""
    target: Any
    turn: int = 0
    """How many effects with the same kind and target came before it in the step."""


LOSS, NO_LOSS, SCHEDULE = Effect("loss", None), Effect("no loss", None), Effect("schedule", None)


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
    outside: dict[str, bool] = field(default_factory=dict)
    """The names of what it changed outside the module, and whether one repeat of the piece would do harm."""
    sliced: set[Effect] = field(default_factory=set)
    """The effects that were seen to hold a piece's first rows, as `x[:4]` does."""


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


def _unrecorded_copy(metric: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """A copy that a step makes, as a MetricTracker does, must not take a copy of the Recorder with it."""
    recorded = {name: vars(metric).pop(name) for name in (*METHODS, "__deepcopy__")}
    try:
        return deepcopy(metric, memo)
    finally:
        vars(metric).update(recorded)


def _methods(helper: object) -> list[str]:
    members = {name: member for base in reversed(type(helper).__mro__) for name, member in vars(base).items()}
    return [name for name, member in members.items() if isinstance(member, FunctionType) and name[0] != "_"]


class Schedule:
    """The optimizer's settings and the schedulers, which a step may change.

    The update needs them before the records are joined. So each piece starts from those of the batch's start, and what
    the last piece did to them stays.
    """

    def __init__(self, module: nn.Module, schedulers: Any) -> None:
        """`schedulers` is a `Schedulers`, or None."""
        self._module, self._schedulers = module, schedulers
        self._start: Snapshot | None = None
        """From before the last piece, if that changed anything."""

    def _snapshot(self) -> Snapshot:
        if self._schedulers is None:
            return Snapshot({})
        found = {id(group): group for group in self._schedulers.optimizer.param_groups}
        left = [*(config.scheduler for config in self._schedulers.configs), *plain_attributes(self._module).values()]
        while left:
            each = left.pop()
            if isinstance(each, (list, tuple, dict)) and len(each) <= 16:
                left += each.values() if isinstance(each, dict) else each
            elif id(each) not in found and is_scheduler(each):
                found[id(each)] = each
                left += plain_attributes(each).values()  # as in a SequentialLR
        return Snapshot({str(place): each for place, each in enumerate(found.values())})

    @contextmanager
    def following(self, recorder: Recorder) -> Iterator[None]:
        """Around each piece."""
        self.take_back()
        start = self._snapshot()
        try:
            yield
        finally:
            if changes := start.changes():
                self._start = start
                recorder.add("schedule", None, repr([change[:3] for change in changes]))

    def take_back(self) -> None:
        if self._start is not None:
            self._start.restore()
        self._start = None

    def settle(self) -> None:
        """Ends the batch."""
        self._start = None

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Around a probe."""
        now, start = self._snapshot(), self._start
        try:
            yield
        finally:
            now.restore()
            self._start = start


class Slices(TorchFunctionMode):
    """Notes where a step takes `x[:k]` of a piece of `size`, for `k` below the `limit`, and what it makes of that."""

    def __init__(self, size: int, limit: int) -> None:
        super().__init__()
        self._size, self._limit, self.stops = size, limit, set[int]()
        self._made: dict[int, Any] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is Tensor.__getitem__ and args[0].shape[:1] == (self._size,):
            index = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
            if (
                isinstance(index, slice)
                and not index.start
                and type(index.stop) is int
                and 0 < index.stop < self._limit
            ):
                self.stops.add(index.stop)
                self._made[id(result)] = result
        has_rows = isinstance(result, list) or getattr(result, "ndim", 0) > 0
        if (
            has_rows
            and self._made
            and any(id(each) in self._made and len(each) == len(result) for each in leaves(args))
        ):
            self._made[id(result)] = result
        return result

    def are_in(self, value: Any) -> bool:
        return id(value) in self._made or any(map(self.are_in, (fields(value) or {}).values()))


class Recorder:
    def __init__(self, rows: list[int], metrics: Mapping[str, Any], helpers: Mapping[str, Any], is_cut: bool) -> None:
        self._is_cut = is_cut
        self.slices: Slices | None = None
        self._failure: Exception | None = None
        """Why a metric had no value for this piece."""
        self.record, self._metrics, self._helpers = Record(rows), metrics, helpers
        self._turns = Counter[tuple[str, Any]]()
        self._results: dict[int, tuple[Tensor, MetricValue]] = {}
        self._in_metric = self._in_helper = False

    def add(self, kind: str, target: Any, value: Any) -> Effect:
        effect = Effect(kind, target, self._turns[kind, target])
        self._turns[kind, target] += 1
        self.record.effects[effect] = map_leaves(self._kept, value)
        if self.slices is not None and self.slices.are_in(value):
            self.record.sliced.add(effect)
        return effect

    def add_loss(self, result: Any) -> None:
        """`result` is the training step's loss, Output or BatchLoss, or None."""
        loss = result.loss if isinstance(result, Output) else result
        if self._is_cut and result is None:
            self.record.effects[NO_LOSS] = None
        elif self._is_cut and isinstance(loss, Tensor) and loss.numel() == 1:
            if self._failure is not None and loss.isnan():
                raise self._failure
            self.record.effects[LOSS] = loss.detach().clone()

    def is_from_metric(self, value: Any) -> bool:
        return id(value) in self._results

    def _kept(self, leaf: Any) -> Any:
        return self._results[id(leaf)][1] if id(leaf) in self._results else cloned(leaf)

    @contextmanager
    def recording(self, owners: Mapping[str, nn.Module], is_only_run: bool = False) -> Iterator[None]:
        """Inside, calls of metrics and helpers are recorded. Afterwards so are changes to attributes of `owners`.

        If it `is_only_run` of the step for this batch on any rank, attributes and helpers just keep their changes.
        """
        helpers = {path: each for path, each in self._helpers.items() if not is_scheduler(each)}
        owners, helpers = ({}, {}) if is_only_run else (owners, helpers)
        snapshot = Snapshot({**owners, **helpers}, COPIED_ELEMENTS)
        try:
            with ExitStack() as stack:
                for path, metric in self._metrics.items():
                    calls = {name: partial(self._call, path, name, getattr(metric, name)) for name in METHODS}
                    stack.enter_context(replacing(metric, {**calls, "__deepcopy__": partial(_unrecorded_copy, metric)}))
                for path, helper in helpers.items():
                    calls = {name: partial(self._help, path, name, getattr(helper, name)) for name in _methods(helper)}
                    stack.enter_context(replacing(helper, calls))
                with self.slices or nullcontext():
                    yield
        except Exception as error:
            if self._is_cut and (len(self.record.rows) == 1 or self._failure is not None):
                _note_cut(error, len(self.record.rows))
            raise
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
            return self._on_own(name, method, args, kwargs)
        earlier = [(effect.target, call) for effect, call in self.record.effects.items() if effect.kind == "metric"]
        effect = self.add("metric", (path, name), {"args": dict(enumerate(args)), "kwargs": kwargs})
        if name in ("update", "reset"):
            return None
        with self._trying(self._metrics[path]):
            for (other, called), call in earlier if name == "compute" else ():
                if other == path:
                    call = map_leaves(self._on_piece, call)
                    getattr(self._metrics[path], called)(*call["args"].values(), **call["kwargs"])
            result = self._on_own(name, method, args, kwargs)
        for key, value in (fields(result) or {None: result}).items():
            if isinstance(value, Tensor):
                self._results[id(value)] = value, MetricValue(effect, key)
        return result

    def _on_own(self, name: str, method: Any, args: Any, kwargs: Any) -> Any:
        """A piece may be too small for a metric. A fault that the whole batch has too is raised in the replay."""
        try:
            return method(*args, **kwargs)
        except Exception as error:
            if name != "compute" or not self._is_cut:
                raise
            self._failure = error
            return torch.tensor(math.nan)

    def _on_piece(self, leaf: Any) -> Any:
        if not isinstance(leaf, MetricValue):
            return leaf
        return next(value for value, stands_for in self._results.values() if stands_for == leaf)

    @contextmanager
    def _trying(self, metric: nn.Module) -> Iterator[None]:
        """Inside, the metric works on copies of its states, and leaves its warnings to the replay."""
        parts = [each for each in metric.modules() if hasattr(type(each), "compute")]
        originals, copies = [dict(vars(part)) for part in parts], dict[int, Any]()
        self._in_metric = True
        try:
            for part in parts:
                for name in (*vars(part).get("_defaults", ()), "_groups"):
                    if (state := vars(part).get(name)) is not None:
                        copy = list(state) if isinstance(state, list) else cloned(state)
                        vars(part)[name] = copies.setdefault(id(state), copy)  # a collection's members share states
            # Python's own filters would forget which warnings they have shown. torchmetrics warns only on its rank 0.
            with _SILENCING, replacing(sys.modules["torchmetrics.utilities.prints"].rank_zero_only, {"rank": 1}):
                yield
        finally:
            self._in_metric = False
            for part, original in zip(parts, originals, strict=True):
                vars(part).clear()
                vars(part).update(original)


def _note_cut(error: Exception, size: int) -> None:
    note = (
        f"The batch is cut into pieces, and the step got one of {size} sample{'s' * (size != 1)}. If it needs more, "
        "give squeeze() its axis, give the loader drop_last=True if only its last batch is short, or use larger "
        f"pieces. You can also {UNCUT}."
    )
    if sys.version_info >= (3, 11):
        error.add_note(note)
    else:
        print(f"abreast: {note}", file=sys.stderr)
