"""execution="no-read": the device decides whether to step, and the host catches up every few steps."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from abreast import tree
from abreast.errors import SetupError
from abreast.metrics.collection import MetricCollection
from abreast.optim import fused
from abreast.optim.gradients import gradients_of, multiply
from abreast.optim.schedules import after_step, bare, follows_steps, load_scheduler, rates_of, save_scheduler
from abreast.runtime import Number
from abreast.state import TrainState
from abreast.stats import Result, StepStats
from abreast.strategies.base import Strategy
from abreast.strategies.ddp import DDP
from abreast.tasks import Task
from abreast.update import reporting
from abreast.update.runner import ModelRunner
from abreast.update.work import Work

WINDOW = 64
"""The most steps that the host stays behind."""
HELD_BYTES = 256 << 20
"""The most predictions that wait to learn whether their step counted."""


def check(state: TrainState, strategy: Strategy) -> None:
    """Refuses what needs the host's decision in every step."""
    config, optimizers, name = state.config, state.optimizers.values(), strategy.needs.name
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    schedulers = list(map(bare, state.schedules.values()))
    obstacles = {
        "an optimizer other than torch's Adam, AdamW and SGD": any(type(o) not in fused.KINDS for o in optimizers),
        "amsgrad or dampening": any(group.get("amsgrad") or group.get("dampening") for group in groups),
        "a scheduler that cycles the momentum": any(getattr(s, "cycle_momentum", False) for s in schedulers),
        "a scheduler of more than the rate": any(getattr(s, "param_group_field", "lr") != "lr" for s in schedulers),
        "a step for each optimizer": len(state.tasks) > 1,
        'micro_batch_size="auto"': config.auto_size,
        f"strategy {name!r}": name != "ddp",
        "a strategy with its own `reduce`": type(strategy).reduce is not DDP.reduce,
        "half weights without masters": config.formats.stored is not None and config.formats.stored.itemsize < 4,
    }
    if found := [obstacle for obstacle, present in obstacles.items() if present]:
        raise SetupError(
            f"execution={config.execution!r} decides on the device, and cannot follow {found[0]}. Leave that out, "
            'or use execution="eager".'
        )


class PendingResult(Result):
    """A result that is read from the device when it is first looked at."""

    def __init__(self, size: int, read: Callable[[], None], catch_up: Callable[[], None]) -> None:
        self.size, self.votes, self.events, self._read, self._catch_up = size, (), (), read, catch_up
        self.outputs = None

    def __getattr__(self, name: str) -> Any:
        if name in ("weight", "tokens_so_far"):
            self._read()
        elif name in ("loss", "logs", "skipped"):
            self._catch_up()
        else:
            raise AttributeError(name)
        return object.__getattribute__(self, name)


class DeviceLossScale:
    """The device's copy of the `LossScale`. The host makes the same changes to its own when it catches up."""

    def __init__(self, runner: ModelRunner) -> None:
        self._host, self._fp16 = runner.state.loss_scale, runner.state.uses_fp16
        values = [self._host.value, float(self._host.good_steps), self._host.weight_per_sample]
        self._values = torch.tensor(values, dtype=runner.runtime.sum_dtype, device="cpu").to(runner.world.device)

    @property
    def value(self) -> Number:
        return self._values[0] if self._host.dynamic else self._host.value

    @property
    def weight_per_sample(self) -> Number:
        return self._values[2] if self._fp16 else 1.0

    def record(self, good: Tensor, weight: Tensor, samples: int) -> None:
        if self._host.dynamic or self._fp16:
            scale, streak, _ = self._values
            streak = (streak + 1) * good
            grows = streak >= self._host.GROWTH_INTERVAL
            scale = torch.where(good, scale * (1 + grows), scale / 2).clamp(max=self._host.LARGEST)
            new = torch.stack([scale, streak * ~grows, weight / samples])
            self._values.copy_(torch.where(weight > 0, new, self._values))


class DeferredSteps:
    """The steps that are queued on the device. `conclude` does the host's part of each, once its sums are read."""

    def __init__(
        self, runner: ModelRunner, metrics: MetricCollection, conclude: Callable[[Work, StepStats, Result], bool]
    ) -> None:
        runner.runtime.reads_are_free = False
        self._runner, self._metrics, self._conclude = runner, metrics, conclude
        self.loss_scale = DeviceLossScale(runner)
        self._queue: list[tuple[Work, StepStats, Result]] = []
        self._held_bytes = 0
        self._rates = torch.empty(0)
        """A row for each coming step that is not skipped, and a column for each parameter group."""
        self._row = torch.zeros(1, dtype=torch.int64, device=runner.world.device)
        self._known_rates: dict[str, float] = {}
        self._planned = False
        self._known_names: list[str] = []
        self._step_unless = fused.step_unless if fused.kernels_can_skip(runner.world.device) else fused.step_and_undo_if

    def result(self, size: int) -> Result:
        return PendingResult(size, self.read, self.catch_up)

    def prepare(self, task: Task) -> None:
        """Puts the learning rates of the coming steps on the device, unless they are there."""
        if rates_of(task.optimizers) != self._known_rates:  # somebody set them by hand
            self.catch_up()
        if self._planned:
            return
        schedules, device = self._runner.state.schedules, self._runner.world.device
        columns = [_coming_rates(optimizer, schedules.get(name)) for name, optimizer in task.optimizers.items()]
        table = [[rate for rates in row for rate in rates] for row in zip(*columns, strict=True)]
        dtype = torch.float64 if device.type == "cpu" else torch.float32  # what the kernels take
        rates = torch.tensor(table, dtype=dtype, device="cpu").to(device)
        # In place, since a captured graph holds the address.
        self._rates = self._rates.copy_(rates) if self._rates.shape == rates.shape else rates
        self._row.zero_()
        self._planned, self._known_rates = True, rates_of(task.optimizers)

    @contextmanager
    def dropping_nans_unless(self, weight: Number, parameters: list[Tensor]) -> Iterator[None]:
        """Around a piece's backward pass. If its weight is 0, its gradient is 0 or NaN, and must not add NaN."""
        earlier = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None
        yield
        for parameter, before in zip(parameters, earlier, strict=True):
            if parameter.grad is not None:
                parameter.grad.masked_fill_((weight <= 0) & ~parameter.grad.isfinite(), 0)
            if before is not None:
                parameter.grad = before if parameter.grad is None else before.add_(parameter.grad)

    def reduce(self, work: Work, stats: StepStats) -> StepStats:
        """Reduces and unscales the gradient and merges the buffers, with no host sync. Sets `stats.skip`."""
        group, batch = self._runner.mesh.data, work.batch
        if group.size == 1 or not self._known_names:  # with several ranks, only the first step's logs are followed
            known = group.all_gather_object(list(stats.means.sums)) if group.size > 1 else [stats.means.sums]
            self._known_names = list(dict.fromkeys(["loss", *(name for names in known for name in names)]))
        stats.names = self._known_names
        with self._runner.timer.timing("exchange") if group.size > 1 else nullcontext():
            sums, norm, irregular = cast(DDP, self._runner.strategy).reduce_on_device(work.parameters, stats.pack())
        stats.unpack(sums)
        total, weight = stats.means.sums["loss"]
        factor = (1.0 if stats.expected_weight is None else stats.expected_weight / weight) / self.loss_scale.value
        if isinstance(factor, Tensor) or factor != 1.0:
            multiply(gradients_of(work.parameters), factor)
        norm = norm.to(weight.dtype) * factor
        good = (norm + total).isfinite() & (weight > 0) & ~irregular
        if stats.buffers:
            if (batch.count > 1 or group.size > 1) and not stats.buffers_merged:
                stats.buffers.merge_all(stats.samples, batch.count)
            stats.buffers.restore_unless(good)
        self.loss_scale.record(good, weight, batch.size)
        stats.skip, stats.unread = (~good).float(), torch.cat([sums, torch.stack([norm, irregular.to(norm.dtype)])])
        return stats

    def step(self, task: Task, skip: Tensor) -> None:
        if not self._planned:  # the user's code has looked at a result since this step began
            self.prepare(task)
        rates = iter(self._rates.index_select(0, self._row)[0])
        for optimizer in task.optimizers.values():
            self._step_unless(optimizer, skip, [next(rates) for _ in optimizer.param_groups])
        self._row += (1 - skip).long()

    def append(self, work: Work, stats: StepStats, result: Result) -> None:
        del work.batch  # the queue must keep neither the data nor a copy of the buffers alive
        self._queue.append((work, StepStats(stats.names, unread=stats.unread, outputs=stats.outputs), result))
        self._held_bytes += sum(tensor.nbytes for output, *_ in stats.outputs for tensor in tree.tensors(output))
        if len(self._queue) == WINDOW or self._held_bytes > HELD_BYTES:
            self.catch_up()

    def read(self) -> None:
        """Reads the sums of all queued steps at once, and counts their tokens. The planned rates stay valid."""
        new = [(work, stats, result, stats.unread) for work, stats, result in self._queue if stats.unread is not None]
        if not new:
            return
        undo = self._runner.undo
        torn, undo.torn = undo.torn, True  # a read that fails leaves the device's weights unconfirmed
        with self._runner.timer.timing("compute"):
            values = iter(self._runner.runtime.fetch(torch.cat([packed for *_, packed in new])))
        for work, stats, result, packed in new:
            *sums, stats.grad_norm, irregular = (next(values) for _ in range(len(packed)))
            stats.unpack(sums)
            stats.unread, stats.irregular = None, bool(irregular)
            reporting.count_tokens(result, stats, self._runner.state, counted=work.turn > 0)
        undo.torn = torn

    def catch_up(self) -> None:
        """Brings the host's counts and schedulers up to date with all queued steps."""
        try:
            self.read()
        finally:
            queue, self._queue, self._held_bytes, self._planned = self._queue, [], 0, False
        if not queue:
            return
        undo = self._runner.undo
        torn, undo.torn = undo.torn, True  # the device's weights are ahead of the host's counts
        for _, _, result in queue:
            result.loss, result.logs, result.skipped = math.nan, {}, False
        for work, stats, result in queue:
            if stats.irregular or stats.new_names:
                raise SetupError(
                    f"In step {work.step + 1}, a gradient was sparse or there was none on any rank, or a new name "
                    'was logged. Only a host that reads each step can follow that: use execution="eager".'
                )
            if self._runner.state.uses_fp16 and stats.weight:
                self._runner.state.loss_scale.weight_per_sample = stats.weight / result.size
            result.logs = rates_of(work.task.optimizers)
            for staged in stats.outputs if stats.usable else ():
                self._metrics.stage(*staged)
            self._runner.state.late_steps += self._conclude(work, stats, result)
        self._known_rates, undo.torn = rates_of(work.task.optimizers), torn


def _coming_rates(optimizer: Optimizer, schedule: Any) -> list[list[float]]:
    """Each group's rate for the next `WINDOW` steps that are not skipped."""
    rows = [[float(group["lr"]) for group in optimizer.param_groups]]
    if schedule is None or not follows_steps(schedule):
        return rows * WINDOW
    state, groups = copy.deepcopy(save_scheduler(bare(schedule))), [dict(group) for group in optimizer.param_groups]
    try:
        while len(rows) < WINDOW:
            after_step(schedule)
            rows.append([float(group["lr"]) for group in optimizer.param_groups])
    except (ValueError, IndexError, ZeroDivisionError):  # the schedule ends with the run
        rows += [rows[-1]] * (WINDOW - len(rows))
    finally:
        load_scheduler(bare(schedule), state)
        for group, before in zip(optimizer.param_groups, groups, strict=True):
            group.update(before)
    return rows
