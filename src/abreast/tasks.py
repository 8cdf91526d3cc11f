"""Sorting the user's optimizers, steps, schedulers and clipping into the updates that each batch runs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from abreast.errors import SetupError, check_count
from abreast.optim.clipping import Clip, ClipNorm
from abreast.optim.gradients import parameters_of
from abreast.optim.schedules import bare, check_schedule
from abreast.optim.wrappers import SAM, is_torchs, layers_of

Step = Callable[[Any, Any], Any]


@dataclass
class Task:
    """One whole update: a loss, and the optimizers that its gradient drives. A single one is named ""."""

    name: str
    step: Step | None
    optimizers: dict[str, Optimizer]
    clips: dict[str | None, Clip] = field(default_factory=dict)
    """By optimizer; None stands for all of the task's parameters together."""
    every: int = 1

    def __post_init__(self) -> None:
        self.sam = next((optimizer for optimizer in self.optimizers.values() if isinstance(optimizer, SAM)), None)
        self.may_keep_gradients = not (self.optimizers and all(map(is_torchs, self.optimizers.values())))
        self.needs_closure = any(map(_needs_closure, self.optimizers.values()))
        if len(self.optimizers) > 1 and (self.sam or self.needs_closure):
            raise SetupError(
                "SAM and closure optimizers run the step again, so they cannot share one loss with another optimizer. "
                "Give each optimizer its own step, or use one optimizer with several parameter groups."
            )
        if self.needs_closure and self.sam:
            raise SetupError("SAM cannot wrap an optimizer that needs a closure. Use one or the other.")
        if self.needs_closure and self.clips:
            raise SetupError(
                "An optimizer that needs a closure, such as L-BFGS, compares gradients and losses, and clipping would "
                "mislead it. Leave `clip` out, and limit its steps with a line search."
            )


def _needs_closure(optimizer: Optimizer) -> bool:
    step = inspect.unwrap(type(layers_of(optimizer)[-1]).step)
    return step.__code__.co_argcount - len(step.__defaults__ or ()) > 1


def named_optimizers(optimizer: Any) -> dict[str, Optimizer]:
    named = {} if optimizer is None else dict(optimizer) if isinstance(optimizer, Mapping) else {"": optimizer}
    for name, value in named.items():
        if not isinstance(value, Optimizer) or not isinstance(name, str):
            raise TypeError(
                "The optimizer must be a torch.optim.Optimizer, such as torch.optim.AdamW(model.parameters()), or a "
                f"dict of them by name, not {_kind(value)}" + (f" under {name!r}." if name != "" else ".")
            )
    return named


def named_steps(step: Any, argument: str = "step") -> dict[str, Step]:
    named = {} if step is None else dict(step) if isinstance(step, Mapping) else {"": step}
    for value in named.values():
        if not callable(value):
            raise TypeError(f"`{argument}` must be a function of (model, batch), not {_kind(value)}.")
    return named


def named_schedules(scheduler: Any, optimizers: dict[str, Optimizer]) -> dict[str, Any]:
    if scheduler is None:
        return {}
    if isinstance(scheduler, Mapping):
        named = _by_optimizer("scheduler", scheduler, optimizers)
    elif len(optimizers) == 1:
        named = dict.fromkeys(optimizers, scheduler)
    else:
        raise SetupError(f"`scheduler` must be a dict with keys among the optimizers' names: {list(optimizers)}.")
    for name, schedule in named.items():
        inner = bare(schedule)
        if isinstance(inner, type) or not all(hasattr(inner, need) for need in ("step", "state_dict")):
            raise TypeError(f"The scheduler must have `step` and `state_dict`, as PyTorch's do; got {_kind(inner)}.")
        check_schedule(schedule)
        if getattr(inner, "optimizer", optimizers[name]) not in layers_of(optimizers[name]):
            raise SetupError(
                f"The scheduler {type(inner).__name__} belongs to another optimizer. Build it on the one passed here."
            )
    return named


def make_tasks(optimizers: dict[str, Optimizer], steps: dict[str, Step], clip: Any, every: Any) -> list[Task]:
    if clip is not None and not optimizers:
        raise SetupError("`clip` needs an optimizer. Pass one, or clip by hand after engine.backward.")
    if every is not None and (not isinstance(every, Mapping) or not steps.keys() - {""}):
        raise SetupError('`every` says how often each of several steps runs, as in every={"generator": 5}.')
    clips: dict[Any, Any] = _by_optimizer("clip", clip, optimizers) if isinstance(clip, Mapping) else {None: clip}
    clips = {name: _as_clip(value) for name, value in clips.items() if value is not None}
    if not steps.keys() - {""}:
        return [Task("", steps.get(""), optimizers, clips)]
    if optimizers and steps.keys() != optimizers.keys():
        raise SetupError(f"The steps are named {list(steps)} but the optimizers {list(optimizers)}. Use the same keys.")
    periods = _by_optimizer("every", every or {}, optimizers)
    for name, period in periods.items():
        check_count(f"every[{name!r}]", period)
    tasks = []
    for name, optimizer in optimizers.items():
        own = clips.get(name, clips.get(None))
        tasks.append(Task(name, steps[name], {name: optimizer}, {None: own} if own else {}, periods.get(name, 1)))
    return tasks or [Task("", None, {})]


def check_optimizers(optimizers: dict[str, Optimizer], tasks: list[Task], dtype: torch.dtype | None) -> None:
    """`dtype` is the one that the weights will be cast to."""
    for optimizer in optimizers.values():
        for group in optimizer.param_groups if dtype is torch.float16 else ():
            if isinstance(eps := group.get("eps"), float) and eps < 2**-24:
                raise SetupError(
                    f"The optimizer's eps={eps:g} is 0 in fp16, so pure fp16 weights would turn to NaN. Use precision "
                    '"O2", which keeps fp32 masters, or an eps of about 1e-4.'
                )
    for task in tasks:
        held = [id(parameter) for optimizer in task.optimizers.values() for parameter in parameters_of(optimizer)]
        if len(task.optimizers) > 1 and len(set(held)) < len(held):
            raise SetupError(
                f"The optimizers {list(task.optimizers)} follow one loss and share a parameter, which would be "
                "updated twice. Give each parameter to one of them."
            )


def _by_optimizer(argument: str, given: Mapping[str, Any], optimizers: dict[str, Optimizer]) -> dict[str, Any]:
    if strangers := [name for name in given if name not in optimizers]:
        known = f"the optimizers are {list(optimizers)}" if optimizers.keys() - {""} else "no optimizer has a name"
        raise SetupError(f"`{argument}` names {strangers[0]!r}, but {known}. Use the keys of the optimizer dict.")
    return {name: value for name, value in given.items() if value is not None}


def _as_clip(clip: Any) -> Clip:
    if isinstance(clip, type):
        raise TypeError(f"`clip` is the class {clip.__name__}. Pass an instance of it.")
    return clip if callable(clip) else ClipNorm(clip)


def _kind(value: Any) -> str:
    return f"the class {value.__name__}" if isinstance(value, type) else f"a {type(value).__name__}"
