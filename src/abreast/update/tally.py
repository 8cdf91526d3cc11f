"""The sums that go with a gradient: weight, loss, logged values and what each rank has to tell the others."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from abreast.comm import World
from abreast.output import Output
from abreast.strategies.base import Number, Replica

MAX_LOGS = 1000
RESERVED = ("loss", "step", "epoch")


def as_output(result: Any) -> Output | None:
    if result is None or isinstance(result, Output):
        return result
    if isinstance(result, Tensor):
        return Output(result)
    raise TypeError(
        f"The step returned a {type(result).__name__}. Return the mean loss as a tensor, "
        "abreast.Output(loss, preds=..., target=...), or None to leave the piece out."
    )


def checked_loss(output: Output) -> Tensor:
    loss = output.loss
    if not isinstance(loss, Tensor):
        raise TypeError(f"The loss must be a tensor, not {type(loss).__name__}. Return it without calling .item().")
    if loss.numel() != 1:
        raise ValueError(f"The loss must be a scalar, but its shape is {tuple(loss.shape)}. Return its mean.")
    return loss if loss.ndim == 0 else loss.reshape(())


def scalar(value: Any, what: str, replica: Replica, read: bool) -> Number:
    """A float where it may be read, else a wide scalar on the device."""
    if isinstance(value, Tensor) and value.numel() == 1:
        if read or (value.is_cpu and replica.device.type != "cpu"):
            return float(value.item())
        return value.detach().reshape(()).to(replica.wide)
    if isinstance(value, Real):
        return float(value)
    shown = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    raise ValueError(f"{what} must be one number, but it is {shown}. Give the sum of a weight, or the mean of a log.")


def weight_of(output: Output, size: int, replica: Replica, read: bool) -> Number:
    if output.weight is None:
        return float(size)
    weight = scalar(output.weight, "Output.weight", replica, read)
    if isinstance(weight, float) and not 0 <= weight < math.inf:
        raise ValueError(f"Output.weight must be a finite number of at least 0, such as a token count, not {weight}.")
    return weight


class Means:
    """Weighted means by name, kept as sums."""

    def __init__(self, sums: Mapping[str, Any] | None = None) -> None:
        self.sums: dict[str, list[Any]] = {name: list(pair) for name, pair in (sums or {}).items()}

    def add(self, name: str, total: Number, weight: Number) -> None:
        if (pair := self.sums.get(name)) is not None:
            pair[0], pair[1] = pair[0] + total, pair[1] + weight
        elif len(self.sums) < MAX_LOGS:
            self.sums[name] = [total, weight]
        else:
            raise ValueError(f"Output.logs has had more than {MAX_LOGS} names. Keep changing values out of the names.")

    def add_output(self, output: Output, weight: Number, replica: Replica, key: str = "loss") -> None:
        """Adds a piece's loss and logs. A weight still on the device may turn out to be 0, and the loss NaN."""
        values: Mapping[str, Any] = {key: checked_loss(output)}
        if output.logs is not None:
            values = {**values, **_checked_logs(output.logs)}
        for name, value in values.items():
            total = scalar(value, f"Output.logs[{name!r}]", replica, replica.reads_are_free) * weight
            self.add(name, torch.where(weight > 0, total, 0.0) if isinstance(weight, Tensor) else total, weight)

    def merged(self, world: World, replica: Replica) -> Means:
        """The sums over all ranks, matched by name."""
        numbers = iter(replica.read([number for pair in self.sums.values() for number in pair]))
        own = {name: (next(numbers), next(numbers)) for name in self.sums}
        result = Means()
        for sums in world.all_gather_object(own) if world.size > 1 else [own]:
            for name, pair in sums.items():
                result.add(name, *pair)
        return result

    def values(self) -> dict[str, float]:
        return {name: total / weight for name, (total, weight) in self.sums.items() if weight}


def total_loss(values: Mapping[str, float], steps: Iterable[str]) -> float:
    """The loss of a lone step, or the sum over those named steps that have one."""
    losses = [values[key] for name in steps if (key := f"{name}/loss" if name else "loss") in values]
    return sum(losses) if losses else values.get("loss", math.nan)


def with_metrics(means: Means, steps: Iterable[str], metrics: Mapping[str, float]) -> dict[str, float]:
    values = means.values()
    if both := values.keys() & metrics.keys():
        raise ValueError(f"{min(both)!r} names both a metric and a value in Output.logs. Rename one of them.")
    return {"loss": total_loss(values, steps), **values, **metrics}


def _checked_logs(logs: Any) -> Mapping[str, Any]:
    if not isinstance(logs, Mapping):
        raise TypeError(f"Output.logs must be a dict of numbers by name, not a {type(logs).__name__}.")
    for name in logs:
        if not isinstance(name, str) or name in RESERVED:
            raise ValueError(f"Output.logs cannot use the name {name!r}. Names are text, other than {RESERVED}.")
    return logs


class Tally:
    """What one pass adds up: first on this rank, then, after `take`, over all of them."""

    COUNTS = 5

    def __init__(self) -> None:
        self.means = Means()
        self.samples = 0.0
        self.differentiable = 0.0
        self.out_of_memory = 0.0
        self.unseen_zeros: Number = 0.0
        """Pieces whose weight was not read, and is not above 0."""
        self.new_names = 0.0

    def numbers(self, names: list[str]) -> list[Number]:
        """`names` are those that all ranks know. Their sums ride with the gradient."""
        sums = self.means.sums
        self.new_names = float(len(sums.keys() - names)) if len(sums) > 1 else 0.0
        numbers = [self.samples, self.differentiable, self.out_of_memory, self.unseen_zeros, self.new_names]
        for name in names:
            numbers += sums.get(name, (0.0, 0.0))
        return numbers

    def take(self, sums: list[float], names: list[str], world: World, replica: Replica) -> None:
        """Becomes the total. Names that are new to any rank cost an exchange of their own, and join `names`."""
        self.samples, self.differentiable, self.out_of_memory, self.unseen_zeros, self.new_names = sums[: self.COUNTS]
        own = self.means.sums
        pairs = iter(sums[self.COUNTS :])
        self.means.sums = {name: [next(pairs), next(pairs)] for name in names}
        if self.new_names:
            fresh = Means({name: pair for name, pair in own.items() if name not in names}).merged(world, replica)
            for name, pair in fresh.sums.items():
                self.means.add(name, *pair)
                names.append(name)

    @property
    def weight(self) -> float:
        return self.means.sums["loss"][1]

    @property
    def loss(self) -> float:
        total, weight = self.means.sums["loss"]
        return total / weight if weight else math.nan
