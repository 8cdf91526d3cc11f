"""The state as it was before the user's hooks began a step or a validation that a failure then cut short.

A resume calls those hooks again, so the checkpoint must not hold what they have done already. The live objects are
left as they are, unless the call goes on: the earlier values are put into the `state_dict`.
"""

from __future__ import annotations

import copy
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from abreast import _torch, tree
from abreast.comm import World
from abreast.emergency.fingerprints import Fingerprints, is_dense
from abreast.errors import CheckpointError
from abreast.optim.schedules import after_step
from abreast.state import TrainState, loading, saving
from abreast.update.undo import Hyperparameters

OPENING_A_STEP = frozenset({"on_step_start", "on_gradients"})
EVERY_STEP = OPENING_A_STEP | {"on_step_end"}
UNDONE = OPENING_A_STEP | {"on_epoch_start", "on_validation_start"}
"""The events long after which a failure may come. What they are known to write is copied first."""
FIRST_CALLS = 3
"""How often an event that comes in every step has its writes found by value."""
MAX_BYTES = 64 << 20
"""The most that is copied in every step, and the most of the user's NumPy arrays."""
SMALL_TENSORS, SMALL_BYTES = 32, 1 << 20
"""So many of the tensors in the user's state are copied, if they are so small. The rest are only watched."""
SLOW_SECONDS, SLOW_SHARE, SLOW_TIMES = 0.005, 0.1, 3
"""The user's state is no longer copied once that took this long, and this share of the time, so often in a row."""
RATES, OPTIMIZER_STATE = "a learning rate", "an optimizer's state"


@dataclass
class _Mark:
    position: tuple[int, int]
    hyperparameters: Hyperparameters
    late_steps: int
    saved: dict[str, Any] = field(default_factory=dict)
    """Entries of the `state_dict`."""
    rows: int | None = None
    user: dict[str, dict[str, Any]] = field(default_factory=dict)
    watched: dict[str, Tensor] = field(default_factory=dict)
    fingerprints: Fingerprints | None = None
    """Of the tensors in `user` that are not copies."""
    weights: Fingerprints | None = None
    """By value, since a hook of any step may write through `.data`. They are compared only after a failure."""
    copies: dict[str, Tensor] = field(default_factory=dict)
    problem: str = ""


class Rewind:
    """`hooks` holds, by event, the callbacks that may change the state."""

    def __init__(self, state: TrainState, world: World, hooks: Mapping[str, Collection[Any]]) -> None:
        self._state, self._member, self._hooks = state, world.member, hooks
        callbacks, objects = state.stateful_callbacks(), dict(state.config.stateful or {})
        self._owners = {"callbacks": callbacks, "objects": objects}
        self._step_owners = {"callbacks": self._with_hooks(callbacks, OPENING_A_STEP), "objects": objects}
        self._marks_steps = bool(objects or OPENING_A_STEP & hooks.keys())
        self._ending_has_state = bool(objects or self._with_hooks(callbacks, {"on_step_end"}))
        self._mark: _Mark | None = None
        self._tensors: dict[str, Tensor] = {}
        self._buffers: dict[str, tuple[Mapping[str, Any], str]] = {}
        """Where to find each buffer anew, since an assignment replaces it."""
        self._unchecked: set[str] = set()
        """Those of the tensors that are no weights: the user's, and buffers that are not saved."""
        self._writes: defaultdict[str, set[str]] = defaultdict(set)
        self._calls: Counter[str] = Counter()
        self._slow: Counter[bool] = Counter()
        self._marked_at = dict.fromkeys((True, False), time.monotonic())
        self._before: tuple[Fingerprints, list[Any], dict[str, Any]] | None = None
        self._by_value = True
        self.event: str | None = None
        """The one whose hooks are running."""

    def _with_hooks(self, callbacks: Mapping[str, Any], events: Collection[str]) -> dict[str, Any]:
        chosen = {id(callback) for event in events for callback in self._hooks.get(event, ())}
        return {name: callback for name, callback in callbacks.items() if id(callback) in chosen}

    def mark(self, whole: bool) -> None:
        """The state is one to resume from. What follows is a step, or if `whole` any hooks and a validation."""
        state, self._mark = self._state, None
        if not whole and not self._marks_steps:
            return
        mark = _Mark((state.step, state.epoch), Hyperparameters(state), state.late_steps)
        if whole:
            mark.rows, mark.saved = len(state.history), {"provisional": state.provisional}
        if whole and self._hooks:
            parameters = state.named_parameters()
            mark.saved["frozen"] = [name for name, parameter in parameters.items() if not parameter.requires_grad]
            mark.saved["in eval mode"] = state.model.in_eval_mode()
        self._copy_users(mark, whole)
        self._mark = mark
        if self._hooks and (whole or not self._tensors):
            tensors = {**state.named_parameters(), **dict(state.module.named_buffers()), **mark.watched}
            self._tensors = {name: tensor for name, tensor in tensors.items() if is_dense(tensor)}
            self._buffers = {
                f"{path}.{name}".lstrip("."): (table, name)
                for path, layer in state.module.named_modules()
                for table in [_torch.own_buffers(layer)]
                for name in table
            }
            self._unchecked = mark.watched.keys() | {
                f"{path}.{name}".lstrip(".")
                for path, layer in state.module.named_modules()
                for name in _torch.own_buffers(layer)
                if not _torch.is_persistent(layer, name)
            }
        if OPENING_A_STEP & self._hooks.keys():
            weights = {name: each for name, each in self._look_again().items() if name not in self._unchecked}
            mark.weights = Fingerprints(weights, by_value=True)

    def _look_again(self) -> dict[str, Tensor]:
        found = {path: table.get(name) for path, (table, name) in self._buffers.items()}
        new = {path: each for path, each in found.items() if each is not None and each is not self._tensors.get(path)}
        if new:
            self._tensors = self._tensors | {path: each for path, each in new.items() if is_dense(each)}
        return self._tensors

    def forget(self) -> None:
        """What came since the mark is finished."""
        self._mark = None

    def _copy_users(self, mark: _Mark, whole: bool) -> None:
        owners = self._owners if whole else self._step_owners
        if not any(owners.values()):
            return
        mark.problem = "the state of the callbacks and of `stateful` is too large to be copied beforehand"
        if self._slow[whole] >= SLOW_TIMES:
            return
        began, issued = time.thread_time(), dict(self._member.issued)
        try:
            states = {kind: {name: each.state_dict() for name, each in owners[kind].items()} for kind in owners}
            fits = self._copy_states(states, mark)
        except Exception as error:  # such as a state that exists only after the first step
            mark.problem = f"the state of the callbacks and of `stateful` could not be copied ({error!r})"
            return
        mark.problem = "" if fits else mark.problem
        now, spent = time.monotonic(), time.thread_time() - began
        slow = not fits or spent > max(SLOW_SECONDS, SLOW_SHARE * (now - self._marked_at[whole]))
        # A `state_dict` that communicates must go on being called on all ranks.
        self._slow[whole] = self._slow[whole] + 1 if slow and issued == self._member.issued else 0
        self._marked_at[whole] = now

    def _copy_states(self, states: dict[str, dict[str, Any]], mark: _Mark) -> bool:
        named = (*states["callbacks"].items(), *states["objects"].items())
        leaves = [(f"tensor {k} of {name!r}", leaf) for name, state in named for k, leaf in enumerate(_arrays(state))]
        if sum(leaf.nbytes for _, leaf in leaves if isinstance(leaf, np.ndarray)) > MAX_BYTES:
            return False
        dense = [(name, leaf) for name, leaf in leaves if isinstance(leaf, Tensor) and is_dense(leaf)]
        memo: dict[int, Any] = {}
        for place, (name, tensor) in enumerate(sorted(dense, key=lambda pair: pair[1].nbytes)):
            if place < SMALL_TENSORS and tensor.nbytes <= SMALL_BYTES:
                memo[id(tensor)] = tensor.detach().clone()
            else:
                memo[id(tensor)] = mark.watched[name] = tensor
        mark.user, mark.fingerprints = copy.deepcopy(states, memo), Fingerprints(mark.watched)
        return True

    def entering(self, event: str) -> None:
        """Before the hooks of an event."""
        frequent, mark = event in EVERY_STEP, self._current()
        self._look_again()
        if mark and event in UNDONE and (names := self._writes[event] & self._tensors.keys() - mark.copies.keys()):
            if not frequent:
                mark.copies |= {name: self._tensors[name].detach().to("cpu", copy=True) for name in names}
            elif sum(self._tensors[name].nbytes for name in names) <= MAX_BYTES:
                mark.copies |= {name: self._tensors[name].detach().clone() for name in names}
        self._calls[event] += 1
        self._by_value = not frequent or self._calls[event] <= FIRST_CALLS
        self._before = Fingerprints(self._tensors, self._by_value), self._rates(), self._moments()
        self.event = event

    def leaving(self) -> None:
        event, self.event = self.event, None
        assert event is not None and self._before is not None
        written = self._before[0].written(self._look_again())
        if self._moments() != self._before[2]:
            written.add(OPTIMIZER_STATE)
        if written:
            self._writes[event] |= written
            if (mark := self._current()) and (lost := written - mark.copies.keys()):
                mark.problem = f"a callback's {event} had written to {min(lost)}"
        if event == "on_step_end" and self._rates() != self._before[1]:
            self._writes[event].add(RATES)

    def _rates(self) -> list[Any]:
        groups = (group for optimizer in self._state.optimizers.values() for group in optimizer.param_groups)
        return [rate for group in groups if not isinstance(rate := group.get("lr"), Tensor)]

    def _moments(self) -> dict[str, Any]:
        """A fingerprint of the optimizers' state, which a hook may write, replace or clear."""
        states = (state for optimizer in self._state.optimizers.values() for state in optimizer.state.values())
        values = [value for state in states if isinstance(state, dict) for value in state.values()]
        tensors = {str(k): value for k, value in enumerate(values) if isinstance(value, Tensor) and is_dense(value)}
        numbers = [value for value in values if isinstance(value, (int, float)) and value == value]
        return {**Fingerprints(tensors, self._by_value).read(), "numbers": numbers}

    def _current(self) -> _Mark | None:
        mark, state = self._mark, self._state
        return mark if mark and mark.position == (state.step, state.epoch) else None

    @property
    def must_finish_event(self) -> bool:
        """`on_step_end` is not called again after a resume, since it may need what the step has left."""
        return self.event == "on_step_end" and bool(self._ending_has_state or self._writes["on_step_end"])

    @property
    def has_seen_writes(self) -> bool:
        return any(self._writes.values())

    @property
    def can_go_back(self) -> bool:
        if (mark := self._current()) is None or mark.problem or self.has_seen_writes:
            return False
        return not (mark.fingerprints and mark.fingerprints.written())

    def go_back(self) -> None:
        """Takes the live objects back to a `whole` mark, after hooks that wrote to no tensor."""
        mark, state = self._current(), self._state
        assert mark is not None
        self._restore_hyperparameters(mark)
        for kind, states in mark.user.items():
            for name, saved in states.items():
                self._owners[kind][name].load_state_dict(saved)
        if self._hooks:
            loading.load_modes(state, mark.saved)
            loading.load_frozen(state, mark.saved)

    def _restore_hyperparameters(self, mark: _Mark) -> None:
        """With no reads, the schedulers had yet to follow the steps that were queued at the mark."""
        mark.hyperparameters.restore()
        for _ in range(self._state.late_steps - mark.late_steps):
            for schedule in self._state.schedules.values():
                after_step(schedule)

    def state_dict(self) -> dict[str, Any]:
        """The TrainState's, as of the mark. Raises CheckpointError, with the reason, if that is lost."""
        if (event := self.event) is not None:
            self.leaving()
        if event == "on_step_end" and (self._ending_has_state or self._writes[event]):
            raise CheckpointError("the failure came in on_step_end, which may change what a checkpoint holds")
        if (mark := self._current()) is None:
            return saving.state_dict(self._state)
        if mark.problem:
            raise CheckpointError(mark.problem)
        if mark.fingerprints and (lost := mark.fingerprints.written() - mark.copies.keys()):
            raise CheckpointError(f"{min(lost)} had been written to")
        if mark.weights and (lost := mark.weights.unlike(self._look_again() | mark.copies)):
            raise CheckpointError(f"a callback had written to {min(lost)}")
        live = Hyperparameters(self._state)
        try:
            self._restore_hyperparameters(mark)
            saved = saving.state_dict(self._state)
            saved["schedulers"] = copy.deepcopy(saved["schedulers"])
            for optimizer in saved["optimizers"].values():
                if "param_groups" in optimizer["state"]:
                    optimizer["state"]["param_groups"] = copy.deepcopy(optimizer["state"]["param_groups"])
        finally:
            live.restore()
        saved |= mark.saved | {kind: saved[kind] | states for kind, states in mark.user.items()}
        saved["history"] = saved["history"][: mark.rows]
        tensors = self._look_again()
        earlier = {_place(tensors[name]): value for name, value in mark.copies.items()}
        return tree.map_tensors(lambda value: earlier.get(_place(value), value), saved) if earlier else saved


def _arrays(state: Any) -> list[Any]:
    found: list[Any] = []

    def collect(leaf: Any) -> Any:
        if isinstance(leaf, (Tensor, np.ndarray)):
            found.append(leaf)
        return leaf

    tree.map_leaves(collect, state)
    return found


def _place(tensor: Tensor) -> Hashable:
    return (tensor.device, tensor.data_ptr(), tensor.shape, tensor.dtype) if is_dense(tensor) else None
