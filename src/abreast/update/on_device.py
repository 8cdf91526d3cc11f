"""execution="no-read": the device decides whether to step, and the host catches up every few steps."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast import tree
from abreast.errors import SetupError
from abreast.optim import fused
from abreast.optim.gradients import gradients_of, multiply
from abreast.optim.schedules import OnMetric, PerEpoch, rates_of
from abreast.output import Output
from abreast.strategies.base import Finished, Number
from abreast.update.gradient import Differentiator, Gradient, Request, Vote
from abreast.update.rig import Rig
from abreast.update.tally import Tally
from abreast.update.tasks import Task
from abreast.update.updater import OnGradients, Result, Updater, mark_stepped

WINDOW = 64
"""The most steps that the host stays behind."""
HELD_BYTES = 256 << 20
"""The most predictions that wait to learn whether their step counted."""


class Later(Result):
    """A result that is read from the device when it is first looked at."""

    def __init__(self, size: int, updater: DeviceUpdater) -> None:
        self.size, self.votes, self.events, self._updater = size, (), (), updater

    def __getattr__(self, name: str) -> Any:
        if name not in ("loss", "logs", "skipped"):
            raise AttributeError(name)
        self._updater.catch_up()
        return object.__getattribute__(self, name)


class Outputs(list[tuple[Any, ...]]):
    """Stands in for the metrics until the step's fate is known."""

    def __bool__(self) -> bool:
        return True

    def stage(self, output: Output, *place: Any) -> None:
        self.append((tree.map_tensors(Tensor.detach, output), *place))


class Trace(NamedTuple):
    """What a step left on the device."""

    sums: Tensor
    """The tally, the gradient's norm, and whether the ranks' gradients had the expected form."""
    names: list[str]
    outputs: Outputs


class DeviceDifferentiator(Differentiator):
    """Keeps on the device what its parent reads: the loss scale, the weight per sample and the sums."""

    def upload(self) -> None:
        state = [self.scale.value, float(self.scale.good_steps), self.weight_per_sample]
        self.state = torch.tensor(state, dtype=self.replica.wide, device="cpu").to(self.replica.device)

    def _scale(self) -> Number:
        return self.state[0] if self.scale.dynamic else self.scale.value

    def _reference(self, samples: int) -> Number:
        return self.state[2] * samples if self.narrow else float(samples)

    def _backward(self, request: Request, finished: Finished, weight: Number, gradient: Gradient) -> None:
        if not isinstance(weight, Tensor) or gradient.reference is None:
            return super()._backward(request, finished, weight, gradient)
        earlier = [parameter.grad for parameter in request.parameters]
        self.clear(request.parameters)
        super()._backward(request, finished._replace(communicated=True), weight, gradient)
        for parameter, before in zip(request.parameters, earlier, strict=True):
            if parameter.grad is not None:  # a piece of weight 0 is discarded, since its gradient may be NaN
                parameter.grad.masked_fill_((weight <= 0) & ~parameter.grad.isfinite(), 0)
            if before is not None:
                parameter.grad = before if parameter.grad is None else before.add_(parameter.grad)

    def _exchange(self, request: Request, gradient: Gradient, votes: Sequence[bool], buffers: list[Number]) -> None:
        own = gradient.tally.means.sums
        if self.world.size == 1 or request.name not in self.names:
            known = self.world.all_gather_object(list(own)) if self.world.size > 1 else [own]
            self.names[request.name] = list(dict.fromkeys(["loss", *(name for names in known for name in names)]))
        numbers = gradient.tally.numbers(self.names[request.name])
        with self.exchanging():
            self.sums, self.norm, self.irregular = self.replica.exchange_unread(request.parameters, numbers)

    def trace(self, request: Request, outputs: Any) -> tuple[Tensor, Tensor]:
        """Leaves the mean gradient in `.grad`. Returns the sums for the host, and whether to skip."""
        gradient = self._pass(request, False, outputs, None)
        samples, loss, weight = self.sums[0], self.sums[Tally.COUNTS], self.sums[Tally.COUNTS + 1]
        factor = (1.0 if gradient.reference is None else gradient.reference / weight) / self._scale()
        if isinstance(factor, Tensor) or factor != 1.0:
            multiply(gradients_of(request.parameters), factor)
        norm = self.norm.to(weight.dtype) * factor
        finite = (norm + loss).isfinite()
        good = finite & (weight > 0) & ~self.irregular
        if gradient.held:
            if request.batch.count > 1 or self.world.size > 1:
                gradient.held.merge_all(samples, request.batch.count)
            gradient.held.restore_unless(good)
        if self.scale.dynamic or self.narrow:
            self._follow_scale(good, weight, request.batch.size)
        return torch.cat([self.sums, torch.stack([norm, self.irregular.to(norm.dtype)])]), (~good).float()

    def _follow_scale(self, good: Tensor, weight: Tensor, samples: int) -> None:
        """What `LossScale.record` does on the host."""
        scale, streak, _ = self.state
        streak = (streak + 1) * good
        grows = streak >= self.scale.GROWTH_INTERVAL
        scale = torch.where(good, scale * (1 + grows), scale / 2).clamp(max=self.scale.LARGEST)
        self.state.copy_(torch.where(weight > 0, torch.stack([scale, streak * ~grows, weight / samples]), self.state))


class DeviceUpdater(Updater):
    differentiator: DeviceDifferentiator

    def __init__(self, rig: Rig) -> None:
        rig.replica.reads_are_free = False
        super().__init__(rig, DeviceDifferentiator(rig))
        self.differentiator.upload()
        self.pending: list[tuple[Task, Request, Result, Trace]] = []
        self.held_bytes = 0
        self.applied = torch.zeros(1, dtype=torch.int64, device=self.replica.device)
        """How many of the pending steps were made: the row of `rates` that the next one uses."""
        self.rates = torch.empty(0)
        self.known_rates: dict[str, float] = {}
        self.step_unless = fused.step_unless if fused.kernels_can_skip(self.replica.device) else fused.step_and_undo_if

    def new_result(self, size: int) -> Result:
        return Later(size, self)

    def run(
        self, task: Task, request: Request, result: Result, vote: Vote | None, on_gradients: OnGradients | None
    ) -> bool:
        if rates_of(task.optimizers) != self.known_rates:  # somebody set them by hand
            self.catch_up()
        if not self.pending:
            self._plan_rates(task)
        trace = self.trace(task, request, on_gradients)
        request.meanwhile()  # a logger may look at the result next, and wait for it
        request.batch = None  # or the pending steps would keep their data alive
        self.pending.append((task, request, result, trace))
        self.held_bytes += sum(tensor.nbytes for output, *_ in trace.outputs for tensor in tree.tensors(output))
        if len(self.pending) == WINDOW or self.held_bytes > HELD_BYTES:
            self.catch_up()
        return True

    def trace(self, task: Task, request: Request, on_gradients: OnGradients | None) -> Trace:
        """A whole update that only queues work on the device."""
        outputs = Outputs()
        sums, skip = self.differentiator.trace(request, outputs if self.suite else None)
        self._clip(task, request, None, on_gradients)
        rates = iter(self.rates.index_select(0, self.applied)[0])
        for optimizer in task.optimizers.values():
            self.step_unless(optimizer, skip, [next(rates) for _ in optimizer.param_groups])
        self.applied += (1 - skip).long()
        return Trace(sums, self.differentiator.names[request.name], outputs)

    def _plan_rates(self, task: Task) -> None:
        """Puts the rates of the coming steps on the device."""
        columns = [
            _coming_rates(optimizer, self.rig.recipe.schedules.get(name)) for name, optimizer in task.optimizers.items()
        ]
        table = [[rate for rates in row for rate in rates] for row in zip(*columns, strict=True)]
        dtype = torch.float64 if self.replica.device.type == "cpu" else torch.float32  # what the kernels take
        rates = torch.tensor(table, dtype=dtype, device="cpu").to(self.replica.device)
        self.rates = self.rates.copy_(rates) if self.rates.shape == rates.shape else rates  # a graph holds its address
        self.applied.zero_()
        self.known_rates = rates_of(task.optimizers)

    def catch_up(self) -> None:
        pending, self.pending, self.held_bytes = self.pending, [], 0
        if not pending:
            return
        with self.rig.clock.timing("compute"):
            values = iter(self.replica.fetch(torch.cat([trace.sums for *_, trace in pending])))
        for _, _, result, _ in pending:
            result.loss, result.logs, result.skipped = float("nan"), {}, False
        for task, request, result, trace in pending:
            *sums, norm, irregular = (next(values) for _ in range(len(trace.sums)))
            gradient = Gradient(None, None, False, norm=norm)
            if irregular or sums[Tally.COUNTS - 1]:
                raise SetupError(
                    f"In step {request.step + 1}, a gradient was sparse or there was none on any rank, or a new name "
                    'was logged. Only a host that reads each step can follow that: use execution="eager".'
                )
            gradient.tally.take(sums, trace.names, self.world, self.replica)
            if self.differentiator.narrow and gradient.tally.weight:
                self.differentiator.weight_per_sample = gradient.tally.weight / result.size
            result.logs = rates_of(task.optimizers)
            for staged in trace.outputs if gradient.finite else ():
                self.suite.stage(*staged)
            self._conclude(task, request, gradient, gradient, result, self.suite or None)
        self.known_rates = rates_of(task.optimizers)

    def _locate(self, request: Request, gradient: Gradient, replayed: bool) -> str:
        return 'in the loss or the gradient (execution="eager" would name the rank)'

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.pending.clear()
        super().load_state_dict(state)
        self.differentiator.upload()


def _coming_rates(optimizer: Any, schedule: Any) -> list[list[float]]:
    """Each group's rate for the next `WINDOW` steps that are not skipped."""
    rows = [[float(group["lr"]) for group in optimizer.param_groups]]
    if schedule is None or isinstance(schedule, (PerEpoch, OnMetric)):
        return rows * WINDOW
    state, groups = copy.deepcopy(schedule.state_dict()), [dict(group) for group in optimizer.param_groups]
    mark_stepped(schedule)
    try:
        while len(rows) < WINDOW:
            schedule.step()
            rows.append([float(group["lr"]) for group in optimizer.param_groups])
    except (ValueError, IndexError, ZeroDivisionError):  # the schedule ends with the run
        rows += [rows[-1]] * (WINDOW - len(rows))
    finally:
        schedule.load_state_dict(state)
        for group, before in zip(optimizer.param_groups, groups, strict=True):
            group.update(before)
    return rows
