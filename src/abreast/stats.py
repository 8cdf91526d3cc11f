"""The numbers that go with a gradient: summed over pieces, then over ranks, then over the epoch."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from abreast.buffers import BufferSnapshot
from abreast.comm import World
from abreast.data.pieces import Place, Uncounted
from abreast.output import Output, checked_logs, checked_loss
from abreast.runtime import Number, Runtime

MAX_LOGS = 1000


@dataclass(slots=True)
class Result:
    """What became of one batch. `Engine.update` returns it, and it is a callback's `run.result`.

    Attributes:
        size: The number of samples in the whole batch. Like the rest, it is the same on every rank.
        loss: The mean over the batch. With several steps, it is the sum of those that ran.
        logs: `Output.logs`, each named step's loss, and "grad_norm" and "loss_scale" where they apply.
        skipped: Whether an optimizer did not step, because the batch was not finite or had weight 0.
        votes: For each flag that `vote` returned, whether any rank set it.
        events: Names and messages for the log, such as why the batch was skipped.
        weight: The batch's total `Output.weight`, such as its tokens, also if it was skipped. A piece that gives none
            weighs its number of samples. With several steps, it is that of the first one that ran.
        outputs: If they were asked for, an `Output` with the whole batch's `preds`, `target` and `extra`, in the
            data's order and on the CPU. With several steps it is a dict with one for each step that ran.
    """

    size: int
    loss: float = math.nan
    logs: dict[str, float] = field(default_factory=dict)
    skipped: bool = False
    votes: tuple[bool, ...] = ()
    events: tuple[tuple[str, str], ...] = ()
    weight: float = 0.0
    outputs: Any = field(default=None, repr=False, compare=False)
    tokens_so_far: float | None = field(default=None, init=False, repr=False, compare=False)
    """The run's total after this batch, for the log."""


@dataclass(frozen=True, slots=True)
class TokenCount:
    """The sum of `Result.weight` over the run's batches."""

    total: float | None = 0.0
    """None in a run that began before checkpoints held it."""
    before: float | None = 0.0
    """The total without the last batch."""
    given: bool = False
    """Whether a step has given `Output.weight`. Otherwise this counts samples."""

    def plus(self, weight: float, given: bool) -> TokenCount:
        return TokenCount(None if self.total is None else self.total + weight, self.total, self.given or given)


class Means:
    """Weighted means by name, kept as sums."""

    def __init__(self, sums: Mapping[str, Sequence[Any]] | None = None) -> None:
        self.sums: dict[str, list[Any]] = {name: list(pair) for name, pair in sums.items()} if sums else {}

    def add(self, name: str, total: Number, weight: Number) -> None:
        if (pair := self.sums.get(name)) is not None:
            pair[0], pair[1] = pair[0] + total, pair[1] + weight
        elif len(self.sums) < MAX_LOGS:
            self.sums[name] = [total, weight]
        else:
            raise ValueError(f"Output.logs has had more than {MAX_LOGS} names. Keep changing values out of the names.")

    def add_all(self, sums: Mapping[str, Sequence[Any]]) -> None:
        for name, (total, weight) in sums.items():
            self.add(name, total, weight)

    def add_output(self, output: Output, weight: Number, runtime: Runtime) -> None:
        """Adds a piece's loss and logs. A weight still on the device may turn out to be 0, and the loss NaN."""
        self._add_values({"loss": checked_loss(output)}, weight, runtime)
        self.add_logs(output.logs, weight, runtime)

    def add_logs(self, logs: object, weight: Number, runtime: Runtime) -> None:
        if logs is not None:
            self._add_values(checked_logs(logs), weight, runtime)

    def _add_values(self, values: Mapping[str, Any], weight: Number, runtime: Runtime) -> None:
        for name, value in values.items():
            total = _scalar(value, f"Output.logs[{name!r}]", runtime, runtime.reads_are_free) * weight
            self.add(name, torch.where(weight > 0, total, 0.0) if isinstance(weight, Tensor) else total, weight)

    def all_reduced(self, world: World, runtime: Runtime) -> Means:
        """The sums over all ranks, matched by name."""
        numbers = iter(runtime.read([number for pair in self.sums.values() for number in pair]))
        own = {name: (next(numbers), next(numbers)) for name in self.sums}
        result = Means()
        for sums in world.all_gather_object(own) if world.size > 1 else [own]:
            result.add_all(sums)
        return result

    def values(self) -> dict[str, float]:
        return {name: total / weight for name, (total, weight) in self.sums.items() if weight}


class SortedMeans(Means):
    """Keeps each term, and adds them up in sorted order. The sums then have the same bits on any number of ranks."""

    def __init__(self) -> None:
        super().__init__()
        self._terms: list[tuple[str, Number, Number]] = []

    def add(self, name: str, total: Number, weight: Number) -> None:
        super().add(name, total, weight)
        self._terms.append((name, total, weight))

    def all_reduced(self, world: World, runtime: Runtime) -> Means:
        numbers = iter(runtime.read([number for _, *pair in self._terms for number in pair]))
        own = [(name, next(numbers), next(numbers)) for name, _, _ in self._terms]
        columns: dict[str, tuple[list[float], list[float]]] = {}
        for terms in world.all_gather_object(own) if world.size > 1 else [own]:
            for name, total, weight in terms:
                totals, weights = columns.setdefault(name, ([], []))
                totals.append(total)
                weights.append(weight)
        return Means({name: [sum(sorted(column)) for column in pair] for name, pair in columns.items()})


@dataclass(slots=True)
class StepStats:
    """What one pass over a batch found. `pack` and `unpack` turn this rank's numbers into the sums over all ranks."""

    names: list[str]
    """The loss and the logs that all ranks know of, in the order in which they are packed."""
    means: Means = field(default_factory=Means)
    samples: Number = 0.0
    differentiable: Number = 0.0
    """How many pieces gave a loss that requires a gradient."""
    out_of_memory: Number = 0.0
    unread_zeros: Number = 0.0
    """How many pieces were counted with their weight still on the device, where it is not above 0."""
    new_names: Number = 0.0
    """How many logs are not among `names`."""
    weighted: Number = 0.0
    """How many pieces gave `Output.weight`."""
    votes: Sequence[bool] = ()
    buffer_flags: Sequence[Number] = ()

    # The rest is not packed.
    grad_norm: float = math.nan
    expected_weight: Number | None = None
    """What each piece's weight was divided by. None for a batch of one piece, which needs no weighting."""
    buffers: BufferSnapshot | None = None
    buffers_merged: bool = False
    """Whether they were merged during the pass, for the function of a BatchLoss."""
    repeat: bool = False
    """Whether all ranks know without the sums that the pass must run again."""
    findings: list[str] = field(default_factory=list)
    """What was not finite on this rank."""
    kept: dict[int, Any] = field(default_factory=dict)
    """This rank's predictions by their first row, if the caller wants the batch's."""
    replay: StepStats | None = None
    """The last pass that the optimizer asked for after this one."""

    # These are used where the host does not read the sums.
    skip: Tensor | None = None
    """1 on the device if the optimizer must not step."""
    unread: Tensor | None = None
    """The packed sums, for the host to read later."""
    irregular: bool = False
    """Whether, as the host then learns, the gradients were of a kind that the device cannot sum by itself."""
    outputs: list[tuple[Output, tuple[int, Place], int]] = field(default_factory=list)
    """What the metrics get, once the step is known to count."""

    def pack(self) -> list[Number]:
        sums = self.means.sums
        self.new_names = float(len(sums.keys() - self.names)) if len(sums) > 1 else 0.0
        numbers = [self.samples, self.differentiable, self.out_of_memory, self.unread_zeros, self.new_names]
        numbers.append(self.weighted)
        for name in self.names:
            numbers += sums.get(name, (0.0, 0.0))
        return [*numbers, *map(float, self.votes), *self.buffer_flags]

    def unpack(self, numbers: Iterable[Number]) -> None:
        self.samples, self.differentiable, self.out_of_memory, self.unread_zeros, self.new_names, *others = numbers
        rest = iter(others)
        self.weighted = next(rest)
        self.means.sums = {name: [next(rest), next(rest)] for name in self.names}
        self.votes = tuple([bool(next(rest)) for _ in self.votes])
        self.buffer_flags = list(rest)

    def add_new_names(self, own: Mapping[str, Sequence[Any]], world: World, runtime: Runtime) -> None:
        """Sums the logs that are new to any rank, in an exchange of their own. Later passes pack them."""
        new = Means({name: pair for name, pair in own.items() if name not in self.names}).all_reduced(world, runtime)
        self.means.add_all(new.sums)
        self.names += new.sums

    @property
    def weight(self) -> float:
        return self.means.sums["loss"][1]

    @property
    def loss(self) -> float:
        total, weight = self.means.sums["loss"]
        return total / weight if weight else math.nan

    @property
    def usable(self) -> bool:
        """Whether the optimizer may take the gradient. Where the device decides, it is handed over with `skip`."""
        if self.skip is not None:
            return True
        total, weight = self.means.sums["loss"]
        finite = math.isfinite(self.grad_norm) and math.isfinite(total)
        return finite and weight > 0 and (self.replay is None or self.replay.usable)


def weight_of(output: Output, size: int, runtime: Runtime, read: bool) -> Number:
    if output.weight is None:
        return size.as_weight() if isinstance(size, Uncounted) else float(size)
    weight = _scalar(output.weight, "Output.weight", runtime, read)
    if isinstance(weight, float) and not 0 <= weight < math.inf:
        raise ValueError(f"Output.weight must be a finite number of at least 0, such as a token count, not {weight}.")
    return weight


def _scalar(value: object, what: str, runtime: Runtime, read: bool) -> Number:
    """A float if the value is on the host or may be read, else a scalar on the device."""
    if isinstance(value, Tensor) and value.numel() == 1:
        if read or (value.is_cpu and runtime.device.type != "cpu"):
            return float(value.item())
        return value.detach().reshape(()).to(runtime.sum_dtype)
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if isinstance(value, Real):
        return float(value)
    shown = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    raise ValueError(f"{what} must be one number, but it is {shown}. Give the sum of a weight, or the mean of a log.")


def total_loss(values: Mapping[str, float], steps: Iterable[str]) -> float:
    """The loss of a single step, or the sum over those named steps that have one."""
    losses = [values[key] for name in steps if (key := f"{name}/loss" if name else "loss") in values]
    return sum(losses) if losses else values.get("loss", math.nan)


def with_metrics(means: Means, steps: Iterable[str], metrics: Mapping[str, float]) -> dict[str, float]:
    values = means.values()
    if both := values.keys() & metrics.keys():
        raise ValueError(f"{min(both)!r} names both a metric and a value in Output.logs. Rename one of them.")
    return {"loss": total_loss(values, steps), **values, **metrics}
