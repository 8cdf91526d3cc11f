"""When a scheduler steps, if not after every optimizer step; and scaling the learning rate with the cluster."""

from __future__ import annotations

import inspect
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any, Literal

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from abreast import tree
from abreast._torch import mark_stepped
from abreast.errors import SetupError, check_count, unknown_name
from abreast.optim.counting import COUNTS, StepSignature, call_step, counts_of, set_counts, signature_of


@dataclass(frozen=True)
class PerEpoch:
    """Steps a scheduler at the end of each epoch, and not after each optimizer step.

    Args:
        scheduler: One of PyTorch's, or any with `step` and `state_dict`. If its `step` needs an argument, as timm's
            does, it gets the number of finished epochs.
    """

    scheduler: Any


@dataclass(frozen=True)
class OnMetric:
    """Steps a scheduler with each new value of a metric.

    Args:
        scheduler: One whose `step` takes the value, such as ReduceLROnPlateau, or the epoch and the value, as timm's
            does.
        metric: A column of the history.
    """

    scheduler: Any
    metric: str = "val_loss"


def bare(schedule: Any) -> Any:
    return schedule.scheduler if isinstance(schedule, (PerEpoch, OnMetric)) else schedule


def _signature(schedule: Any) -> StepSignature:
    return signature_of(bare(schedule), schedule.metric if isinstance(schedule, OnMetric) else None)


def check_schedule(schedule: Any) -> None:
    """Refuses a scheduler that would not get what it needs to move."""
    inner, signature = bare(schedule), _signature(schedule)
    name, follows_metric = type(inner).__name__, isinstance(schedule, OnMetric)
    takes = f"{name}.step({', '.join(signature.names)})"
    if unknown := [each for each in signature.required if each not in (signature.counter, signature.metric)]:
        raise SetupError(
            f"{takes} needs `{unknown[0]}`, and a scheduler is given only a metric and the epoch or the step. Give "
            "that parameter a default, or step the scheduler in a callback."
        )
    if follows_metric and signature.metric is None:
        raise SetupError(f"{takes} takes no metric. Pass the scheduler itself, or in abreast.optim.PerEpoch.")
    on_plateau = any(isinstance(part, ReduceLROnPlateau) for part in (_parts(inner) if signature.counter else [inner]))
    if not follows_metric and (signature.metric in signature.required or on_plateau):
        raise SetupError(f'{name} needs a metric. Pass abreast.optim.OnMetric(scheduler, "val_loss").')
    if schedule is inner and signature.is_ambiguous and not hasattr(inner, "step_update"):
        raise SetupError(
            f"{takes} does not say whether `{signature.counter}` is the epoch or the step. For the epoch, pass "
            "abreast.optim.PerEpoch(scheduler). For the number of optimizer steps, name the parameter `step`."
        )
    if follows_metric and signature.is_ambiguous:
        raise SetupError(
            f"{takes} does not say whether `{signature.counter}` is the epoch or the step. Name the parameter `epoch` "
            "or `step`."
        )
    if isinstance(schedule, PerEpoch) and signature.counter and not getattr(inner, "t_in_epochs", True):
        raise SetupError(
            f"This {name} has t_in_epochs=False, so it counts steps and would not move in PerEpoch. Pass it without "
            "PerEpoch, or build it with t_in_epochs=True."
        )


def follows_steps(schedule: Any) -> bool:
    """Whether it is called after each optimizer step."""
    inner, signature = bare(schedule), _signature(schedule)
    if signature.counter and hasattr(inner, "step_update"):
        return not getattr(inner, "t_in_epochs", False)
    return schedule is inner and not signature.takes_epoch


def warn_of_no_epoch(schedules: Mapping[str, Any], warn: Callable[[str], object]) -> None:
    """For a run that ends within its first epoch. With no PerEpoch around it, a scheduler may be meant for steps."""
    for schedule in schedules.values():
        if schedule is bare(schedule) and not follows_steps(schedule):
            warn(
                f"This {type(schedule).__name__} counts epochs, and the run ends within its first, so the learning "
                "rate never moves. To count steps, build one of timm's with t_in_epochs=False. In your own, name the "
                "parameter `step`."
            )


def warn_if_never_stepped(schedules: Mapping[str, Any], has_epochs: bool, warn: Callable[[str], object]) -> None:
    """For a hand-written loop that has ended, and may have left out the call that steps a scheduler."""
    for schedule in schedules.values():
        calls, name = getattr(bare(schedule), "last_epoch", None), type(bare(schedule)).__name__
        if isinstance(schedule, OnMetric):
            if calls == 0:
                warn(
                    f"This {name} follows {schedule.metric!r}, and was never given a value, so the learning rate never "
                    f"moved. Call engine.observe({{{schedule.metric!r}: value}}) after each validation."
                )
        elif not (has_epochs or follows_steps(schedule) or (isinstance(calls, int) and calls > 0)):
            warn(
                f"This {name} counts epochs, and no epoch has ended, so the learning rate never moved. Your own "
                "batches have no epochs until you call engine.end_epoch()."
            )


def after_step(schedule: Any) -> None:
    """The schedule's optimizer has stepped."""
    inner, signature = bare(schedule), _signature(schedule)
    _mark_stepped(inner)
    if signature.counter is None:
        if schedule is inner:
            inner.step()
        return
    set_counts(inner, steps=(steps := counts_of(inner).steps + 1))
    if hasattr(inner, "step_update"):
        inner.step_update(steps)
    elif follows_steps(schedule):
        call_step(inner, signature, steps)


def after_epoch(schedule: Any, stepped: bool) -> None:
    """An epoch has ended. `stepped` is whether the schedule's optimizer made a step in it."""
    inner, signature = bare(schedule), _signature(schedule)
    if signature.counter is not None:
        set_counts(inner, epochs=counts_of(inner).epochs + 1)
        if not isinstance(schedule, OnMetric):  # that one is told together with the epoch's metric
            before_epoch(schedule)
    elif stepped and isinstance(schedule, PerEpoch):
        _mark_stepped(inner)  # if its steps came before a resume, the scheduler would warn that it saw none
        inner.step()


def before_epoch(schedule: Any) -> None:
    """Tells a scheduler the epoch, unless it knows. A warm-up must also go on after an epoch with no validation."""
    inner, signature = bare(schedule), _signature(schedule)
    counts, wanted = counts_of(inner), signature.takes_epoch or isinstance(schedule, PerEpoch)
    if wanted and counts.told < counts.epochs and signature.metric not in signature.required:
        set_counts(inner, told=counts.epochs)
        call_step(inner, signature, counts.epochs)


def after_row(schedule: Any, values: Mapping[str, float]) -> None:
    """The history has a new row."""
    if isinstance(schedule, OnMetric) and schedule.metric in values:
        inner, signature = schedule.scheduler, _signature(schedule)
        counts = counts_of(inner)
        if signature.counter is not None:
            set_counts(inner, told=counts.epochs)
        call_step(inner, signature, counts.epochs if signature.takes_epoch else counts.steps, values[schedule.metric])


def _mark_stepped(scheduler: Any) -> None:
    if (optimizer := getattr(scheduler, "optimizer", None)) is not None:
        mark_stepped(optimizer)


HELD = "held by the scheduler"
LEFT_OUT = "left out of its state_dict"


def save_scheduler(scheduler: Any, outer: tuple[Any, ...] = ()) -> Any:
    """Its `state_dict`, with that of any scheduler that it holds, and without any optimizer or model.

    A copy of the inner scheduler would set the rates of a copy of the optimizer.
    """

    def save(leaf: Any) -> Any:
        if isinstance(leaf, (Optimizer, nn.Module)) or any(leaf is each for each in (scheduler, *outer)):
            return {HELD: None}
        return {HELD: save_scheduler(leaf, (scheduler, *outer))} if _is_scheduler(leaf) else leaf

    return tree.map_leaves(save, _state_of(scheduler))


def load_scheduler(scheduler: Any, saved: Any) -> None:
    """The objects that it holds stay the same ones."""
    state = dict(_with_held(saved, _state_of(scheduler)))
    left_out = state.pop(LEFT_OUT, {})
    scheduler.load_state_dict(state)
    for name, value in left_out.items():
        setattr(scheduler, name, value)


def _state_of(scheduler: Any) -> Any:
    """One that is told the epoch expects little to be saved. timm's plateau scheduler would forget its patience."""
    state = scheduler.state_dict()
    if signature_of(scheduler).counter is None:
        return state
    attributes = _attributes(scheduler) | {COUNTS: list(counts_of(scheduler))}
    left_out = {
        name: value
        for name, value in attributes.items()
        if name == COUNTS or (name not in state and (_is_plain(value) or isinstance(value, ReduceLROnPlateau)))
    }
    return {**state, LEFT_OUT: left_out}


def _attributes(scheduler: Any) -> dict[str, Any]:
    return getattr(scheduler, "__dict__", {})


def _is_plain(value: Any) -> bool:
    items = value if type(value) in (list, tuple) else [value]
    return all(each is None or type(each) in (bool, int, float, str) for each in items)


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
        for name in vars(part).keys() & {"base_lrs", "max_lrs", "min_lrs", "_last_lr", "base_values", "warmup_steps"}:
            if isinstance(rates := getattr(part, name), (list, tuple)):
                setattr(part, name, [rate * factor for rate in rates])
        for name in vars(part).keys() & {"eta_min", "lr_min", "warmup_lr_init"}:
            setattr(part, name, getattr(part, name) * factor)


def settings_of(scheduler: Any) -> dict[str, Any]:
    """What the constructors of torch's and timm's schedulers in it were given, as far as they keep it, by name."""
    found = {}
    for place, part in enumerate(_parts(bare(scheduler))):
        if type(part).__module__.startswith(("torch.", "timm.")):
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
        plateaus = [each for each in _attributes(scheduler).values() if isinstance(each, ReduceLROnPlateau)]
        for inner in (*getattr(scheduler, "_schedulers", ()), *plateaus):
            yield from _parts(inner)
