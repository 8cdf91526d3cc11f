"""When a scheduler steps, if not after every optimizer step; and scaling the learning rate with the cluster."""

from __future__ import annotations

import inspect
import math
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any, Literal

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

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


def settings_of(scheduler: Any) -> dict[str, Any]:
    """What the constructors of torch's schedulers in it were given, as far as they keep it, by name."""
    found = {}
    for place, part in enumerate(_parts(bare(scheduler))):
        if type(part).__module__.startswith("torch."):
            for name in inspect.signature(type(part)).parameters.keys() - {"last_epoch"}:
                value = vars(part).get(name, vars(part).get(f"_{name}"))
                value = sorted(value.elements()) if isinstance(value, Counter) else value
                if all(isinstance(each, (int, float, str)) for each in (value if type(value) is list else [value])):
                    found[f"{name} of its {type(part).__name__} (part {place})" if place else name] = copy(value)
    return found


def strays_from_its_rates(scheduler: Any) -> bool:
    """Whether a LambdaLR's functions, which are the script's and are not saved, would have given other rates."""
    if type(own := bare(scheduler)) is not LambdaLR:
        return False
    return any(
        not math.isclose(float(base * function(own.last_epoch)), float(rate), rel_tol=1e-6)
        for function, base, rate in zip(own.lr_lambdas, own.base_lrs, own.get_last_lr(), strict=False)
        if isinstance(function, (FunctionType, partial))  # an object may have a state, and that is saved
    )


def _parts(scheduler: Any) -> Iterator[Any]:
    if scheduler is not None:
        yield scheduler
        for inner in getattr(scheduler, "_schedulers", ()):
            yield from _parts(inner)
