"""The engine's options, checked without a device or a world, so that a Trainer can refuse them before it starts."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from abreast.errors import SetupError, check_count, unknown_name
from abreast.metrics.collection import MetricCollection
from abreast.optim.averaging import EMA
from abreast.optim.gradients import parameters_of
from abreast.precision import Precision
from abreast.strategies.base import Job
from abreast.strategies.model import Model
from abreast.strategies.registry import resolve
from abreast.update.execution import EXECUTIONS, check_execution
from abreast.update.tasks import make_tasks, named_optimizers, named_schedules, named_steps

Backward = Callable[[Tensor, str, bool], object]


class Settings:
    """The options that do not depend on the model."""

    def __init__(
        self,
        *,
        step: Any,
        eval_step: Any,
        strategy: Any,
        precision: str | Precision,
        micro_batch_size: int | str | None,
        seed: int | None,
        metrics: Mapping[str, Any] | None,
        average: EMA | None,
        backward: Backward | None,
        max_skips: int,
        compile: bool | Mapping[str, Any],
        execution: str,
        clip: Any,
        every: Mapping[str, int] | None,
    ) -> None:
        if isinstance(micro_batch_size, str) and micro_batch_size != "auto":
            raise SetupError(f'micro_batch_size must be a number, "auto" or None, not {micro_batch_size!r}.')
        if micro_batch_size not in (None, "auto"):
            check_count("micro_batch_size", micro_batch_size)
        if seed is not None:
            check_count("seed", seed, least=0)
        check_count("max_skips", max_skips, least=0)
        if average is not None and not isinstance(average, EMA):
            raise TypeError(f"`average` must be an abreast.optim.EMA, not {average!r}.")
        if backward is not None and not callable(backward):
            raise TypeError(f"`backward` must be a function of (loss, optimizer name, last piece), not {backward!r}.")
        if not isinstance(compile, (bool, Mapping)):
            raise TypeError(f"`compile` must be True, False or a dict of torch.compile's options, not {compile!r}.")
        if execution not in EXECUTIONS:
            raise unknown_name("execution", execution, EXECUTIONS)
        self.steps = named_steps(step)
        self.eval_steps = named_steps(eval_step, "eval_step") or self.steps
        self.requested = self.strategy = resolve(strategy)
        """`strategy` becomes what the plan made of "auto"."""
        self.formats = (precision if isinstance(precision, Precision) else Precision(precision))._formats
        self.auto_size = micro_batch_size == "auto"
        self.micro_batch_size = None if micro_batch_size is None or self.auto_size else int(micro_batch_size)
        self.seed = None if seed is None else int(seed)
        self.metrics = metrics
        self.suite = MetricCollection(metrics)
        self.average, self.backward, self.max_skips = average, backward, max_skips
        self.compile = dict(compile) if isinstance(compile, Mapping) else {} if compile else None
        self.execution, self.clip, self.every = execution, clip, every


def seed_of(settings: Settings) -> int:
    return torch.initial_seed() if settings.seed is None else settings.seed


class Recipe:
    """The user's model, optimizers and schedulers, checked against each other and the settings."""

    def __init__(self, model: Any, optimizer: Any, scheduler: Any, settings: Settings) -> None:
        self.settings = settings
        self.model = Model(model)
        self.optimizers = named_optimizers(optimizer)
        self.schedules = named_schedules(scheduler, self.optimizers)
        self.tasks = make_tasks(self.optimizers, settings.steps, settings.clip, settings.every)
        self.lead = self.tasks[0].name
        """The step whose predictions feed the metrics."""
        self._check_ownership()
        self._check_precision()
        steps = [*settings.steps.values(), *settings.eval_steps.values()]
        self.job = Job(
            self.model,
            self.optimizers,
            steps,
            settings.formats,
            retries=settings.auto_size,
            own_backward=settings.backward is not None,
            compiled=settings.compile is not None,
            clips=settings.clip is not None,
            average=settings.average,
        )
        settings.strategy._check(self.job)
        check_execution(self)

    def _check_ownership(self) -> None:
        owned = set(map(id, self.model.module.parameters()))
        for name, optimizer in self.optimizers.items():
            if owned.isdisjoint(map(id, parameters_of(optimizer))):
                raise SetupError(
                    f"The optimizer{f' {name!r}' if name else ''} holds none of the model's parameters. Build it from "
                    "this model's parameters(), after any copy of the model; pass several modules as a dict."
                )
        for task in self.tasks:
            held = [id(parameter) for optimizer in task.optimizers.values() for parameter in parameters_of(optimizer)]
            if len(task.optimizers) > 1 and len(set(held)) < len(held):
                raise SetupError(
                    f"The optimizers {list(task.optimizers)} follow one loss and share a parameter, which would be "
                    "updated twice. Give each parameter to one of them."
                )

    def _check_precision(self) -> None:
        if self.settings.formats.stored is not torch.float16:
            return
        for group in (group for optimizer in self.optimizers.values() for group in optimizer.param_groups):
            if isinstance(eps := group.get("eps"), float) and eps < 2**-24:
                raise SetupError(
                    f"The optimizer's eps={eps:g} is 0 in fp16, so pure fp16 weights would turn to NaN. Use precision "
                    '"O2", which keeps fp32 masters, or an eps of about 1e-4.'
                )

    def named_parameters(self) -> dict[str, Tensor]:
        """The model's, and those that only an optimizer holds."""
        named = self.model.parameters()
        known = set(map(id, named.values()))
        for name, optimizer in self.optimizers.items():
            for index, parameter in enumerate(parameters_of(optimizer)):
                if id(parameter) not in known:
                    known.add(id(parameter))
                    named[f"optimizer/{name}/{index}"] = parameter
        return named
