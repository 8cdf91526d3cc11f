"""Taking back a batch that a failure has cut short, so that the state is that of the last finished step."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from abreast.buffers.snapshot import BufferSnapshot
from abreast.comm import World
from abreast.optim.gradients import parameters_of
from abreast.optim.schedules import bare
from abreast.state import TrainState
from abreast.stats import Means
from abreast.tasks import Task


class Undo:
    """The Engine tells it what a batch is about to change."""

    def __init__(self, state: TrainState, world: World) -> None:
        self._state, self._member = state, world.member
        self.copies = False
        """Whether a batch's earlier optimizer steps are to be copied, since a later one may never come."""
        self.buffers: BufferSnapshot | None = None
        """As the running batch found them."""
        self.torn = False
        """Whether the running batch has changed something that cannot be taken back."""
        self.unconfirmed = False
        """Whether NCCL may still be at work on the last step, which an abort would then spoil."""
        self._earlier: list[_BeforeTask] = []

    def copy(self, task: Task) -> None:
        """Before a task that is not the batch's last."""
        if self.copies:
            self._earlier.append(_BeforeTask(self._state, task))

    def changing(self, task: Task) -> None:
        self.torn = self.torn or not self._earlier or self._earlier[-1].task is not task

    def confirm(self) -> None:
        self.unconfirmed = self._member.pending_on_device() is not None or self._member.aborted

    def finish(self) -> None:
        self.buffers, self.torn, self._earlier, self.unconfirmed = None, False, [], bool(self._member.queued)

    @property
    def is_possible(self) -> bool:
        return not self.torn and not (self.unconfirmed and self._member.aborted)

    def take_back(self) -> bool:
        """Returns whether the metrics may still hold the batch."""
        counted = len(self._earlier) > 0 and self._state.means.sums != self._earlier[0].means
        while self._earlier:
            self._earlier.pop().restore()
        if self.buffers:
            self.buffers.restore()
        self.buffers = None
        return counted


class Hyperparameters:
    """The optimizers' groups and the schedulers' attributes, as they are now."""

    def __init__(self, state: TrainState) -> None:
        self._lists = [(optimizer, list(optimizer.param_groups)) for optimizer in state.optimizers.values()]
        tables = [group for _, groups in self._lists for group in groups]
        schedulers: dict[int, Any] = {}
        for schedule in state.schedules.values():
            _find_schedulers(bare(schedule), schedulers)
        tables += [vars(each) for each in schedulers.values() if hasattr(each, "__dict__")]
        self._tables = [(table, dict(table)) for table in tables]
        values = [value for table in tables for value in table.values()]
        self._sequences = [(value, list(value)) for value in values if type(value) is list]
        self._tensors = [(value, value.clone()) for value in values if isinstance(value, Tensor) and not value.ndim]

    @torch.no_grad()
    def restore(self) -> None:
        for optimizer, groups in self._lists:
            optimizer.param_groups[:] = groups
        for table, values in self._tables:
            table.clear()
            table.update(values)
        for sequence, items in self._sequences:
            sequence[:] = items
        for tensor, value in self._tensors:
            tensor.copy_(value)


def _find_schedulers(scheduler: Any, found: dict[int, Any]) -> None:
    """A warm-up or a chain holds further schedulers."""
    found[id(scheduler)] = scheduler
    for value in _members(scheduler):
        if id(value) not in found and hasattr(value, "step") and not isinstance(value, (Optimizer, Tensor)):
            _find_schedulers(value, found)


def _members(owner: Any) -> Iterator[Any]:
    for value in getattr(owner, "__dict__", {}).values():
        yield from value[:16] if isinstance(value, (list, tuple)) else (value,)


class _BeforeTask:
    """A copy of all that one task's update changes, but for the buffers."""

    def __init__(self, state: TrainState, task: Task) -> None:
        self._state, self.task, self._hyperparameters = state, task, Hyperparameters(state)
        self.means, self._skips = Means(state.means.sums).sums, dict(state.skips)
        self._scale, self._log_owners = dict(vars(state.loss_scale)), copy.deepcopy(state.log_owners)
        optimizers = task.optimizers.values()
        self._weights = [(p, p.detach().clone()) for each in optimizers for p in parameters_of(each) if p.requires_grad]
        self._moments = [(each, {key: _copy(values) for key, values in each.state.items()}) for each in optimizers]

    @torch.no_grad()
    def restore(self) -> None:
        state = self._state
        self._hyperparameters.restore()
        state.means, state.skips, state.log_owners = Means(self.means), self._skips, self._log_owners
        vars(state.loss_scale).update(self._scale)
        for parameter, weight in self._weights:
            parameter.copy_(weight)
        for optimizer, moments in self._moments:
            optimizer.state.clear()
            optimizer.state.update(moments)


def _copy(value: Any) -> Any:
    """As `deepcopy`, which is several times slower for a tensor."""
    if type(value) is dict:
        return {key: _copy(item) for key, item in value.items()}
    return value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)
