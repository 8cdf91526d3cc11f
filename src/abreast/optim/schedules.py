"""When a scheduler steps, if not after every optimizer step; and scaling the learning rate with the cluster."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn
from torch.optim import Optimizer

from abreast import tree
from abreast._torch import mark_stepped
from abreast.errors import SetupError, check_count, unknown_name


@dataclass(frozen=True)
class PerEpoch:
    """Steps a scheduler at the end of each epoch, and not after each optimizer step.

    Args:
        scheduler: One of PyTorch's, or any with `step` and `state_dict`.
    """

    scheduler: Any


@dataclass(frozen=True)
class OnMetric:
    """Steps a scheduler with each new value of a metric.

    Args:
        scheduler: One whose `step` takes the value, such as ReduceLROnPlateau.
        metric: A column of the history.
    """

    scheduler: Any
    metric: str = "val_loss"


def bare(schedule: Any) -> Any:
    return schedule.scheduler if isinstance(schedule, (PerEpoch, OnMetric)) else schedule


HELD = "held by the scheduler"


def save_scheduler(scheduler: Any, outer: tuple[Any, ...] = ()) -> Any:
    """Its `state_dict`, with that of any scheduler that it holds, and without any optimizer or model.

    A copy of the inner scheduler would set the rates of a copy of the optimizer.
    """

    def save(leaf: Any) -> Any:
        if isinstance(leaf, (Optimizer, nn.Module)) or any(leaf is each for each in (scheduler, *outer)):
            return {HELD: None}
        return {HELD: save_scheduler(leaf, (scheduler, *outer))} if _is_scheduler(leaf) else leaf

    return tree.map_leaves(save, scheduler.state_dict())


def load_scheduler(scheduler: Any, saved: Any) -> None:
    """The objects that it holds stay the same ones."""
    scheduler.load_state_dict(dict(_with_held(saved, scheduler.state_dict())))


def _with_held(saved: Any, live: Any) -> Any:
    """`saved` with the held objects of `live`, a `state_dict` of the same form."""
    if isinstance(saved, dict) and HELD in saved:
        if not (_is_scheduler(live) or (saved[HELD] is None and live is not None)):
            raise SetupError(
                "The saved scheduler holds a scheduler, an optimizer or a model where this one holds none. Create "
                "what it holds in its constructor."
            )
        if saved[HELD] is not None:
            load_scheduler(live, saved[HELD])
        return live
    if type(saved) in (dict, OrderedDict):
        own = live if isinstance(live, dict) else {}
        return type(saved)((key, _with_held(value, own.get(key))) for key, value in saved.items())
    if type(saved) in (list, tuple):
        own = dict(enumerate(live)) if isinstance(live, (list, tuple)) else {}
        return type(saved)(_with_held(value, own.get(index)) for index, value in enumerate(saved))
    return saved


def _is_scheduler(value: Any) -> bool:
    return all(hasattr(type(value), name) for name in ("step", "state_dict", "load_state_dict"))


def after_step(schedule: Any) -> None:
    """The schedule's optimizer has stepped."""
    if (optimizer := getattr(bare(schedule), "optimizer", None)) is not None:
        mark_stepped(optimizer)
    if not isinstance(schedule, (PerEpoch, OnMetric)):
        schedule.step()


def rates_of(optimizers: Mapping[str, Optimizer]) -> dict[str, float]:
    """Every group's learning rate, under the name that it is logged by."""
    rates = {}
    for name, optimizer in optimizers.items():
        key, groups = f"lr/{name}" if name else "lr", optimizer.param_groups
        for index, group in enumerate(groups):
            if (rate := group.get("lr")) is not None:
                rates[key if len(groups) == 1 else f"{key}/{index}"] = float(rate)
    return rates


def scale_lr(
    optimizer: Optimizer, devices: int, *, rule: Literal["linear", "sqrt"] = "linear", scheduler: Any = None
) -> None:
    """Multiplies the learning rates in place, for a batch that was grown with the number of devices.

    Args:
        optimizer: Whose rates are changed.
        devices: The factor by which the batch was grown.
        rule: "linear" multiplies by that factor, and "sqrt" by its root.
        scheduler: Pass it if one is already built, so that its base rates follow.
    """
    check_count("devices", devices)
    if rule not in ("linear", "sqrt"):
        raise unknown_name("rule", rule, ["linear", "sqrt"])
    if scheduler is None and any("initial_lr" in group for group in optimizer.param_groups):
        raise ValueError("This optimizer has a scheduler, which would undo the scaling. Pass it as scheduler=.")
    factor = devices if rule == "linear" else devices**0.5
    for group in optimizer.param_groups:
        for name in group.keys() & {"lr", "initial_lr", "max_lr", "min_lr", "swa_lr"}:
            group[name] = group[name] * factor
    for part in _parts(bare(scheduler)):
        for name in vars(part).keys() & {"base_lrs", "max_lrs", "min_lrs", "_last_lr"}:
            setattr(part, name, [rate * factor for rate in getattr(part, name)])
        if hasattr(part, "eta_min"):
            part.eta_min *= factor


def _parts(scheduler: Any) -> Iterator[Any]:
    if scheduler is not None:
        yield scheduler
        for inner in getattr(scheduler, "_schedulers", ()):
            yield from _parts(inner)
