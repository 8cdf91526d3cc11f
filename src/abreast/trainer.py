"""`fit`, `evaluate` and `predict`, as the calling process sees them. The loop itself is in fitting/loop.py."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from torch import nn

from abreast.callbacks.base import Callback, Logger
from abreast.callbacks.logger_group import LoggerGroup
from abreast.checkpoint.folder import RunFolder
from abreast.comm import World
from abreast.data.feed import check_data
from abreast.errors import SetupError
from abreast.fitting import arguments, handing
from abreast.fitting.building import Given
from abreast.fitting.keeping import load_states
from abreast.fitting.stages import Call, run_in_worker, run_stage
from abreast.history import History
from abreast.launcher import Plan, attempt, catching_signals, join, leave_interrupted, run_workers
from abreast.optim import fused
from abreast.optim.averaging import EMA
from abreast.precision import Precision
from abreast.update.joining import checked_timeout, make_plan
from abreast.update.recipe import Backward, Recipe, Settings, seed_of
from abreast.update.tasks import Step

if TYPE_CHECKING:
    from abreast.verify import Verdict


class Trainer:
    """Trains a model on any devices, with the result of one. docs/interface.md describes each argument.

    `step(model, batch)` returns the mean loss of a piece of a batch, or an `abreast.Output`.
    """

    def __init__(
        self,
        model: nn.Module | Mapping[str, nn.Module] | Callable[[], Any],
        optimizer: Any = None,
        step: Step | Mapping[str, Step] | None = None,
        *,
        devices: Any = "auto",
        strategy: Any = "auto",
        precision: str | Precision = "fp32",
        micro_batch_size: int | Literal["auto"] | None = None,
        scheduler: Any = None,
        clip: Any = None,
        seed: int | None = None,
        metrics: Mapping[str, Any] | None = None,
        callbacks: Iterable[Callback | Logger] = (),
        run_dir: str | os.PathLike[str] | None = None,
        progress: bool = True,
        eval_step: Step | None = None,
        every: Mapping[str, int] | None = None,
        average: EMA | None = None,
        backward: Backward | None = None,
        max_skips: int = 20,
        stateful: Mapping[str, Any] | None = None,
        compile: bool | Mapping[str, Any] = False,
        execution: Literal["eager", "no-read", "cuda-graph"] = "eager",
        nodes: int | None = None,
        restarts: int = 0,
        timeout: float | None = None,
    ) -> None:
        self._settings = Settings(
            step=step,
            eval_step=eval_step,
            strategy=strategy,
            precision=precision,
            micro_batch_size=micro_batch_size,
            seed=seed,
            metrics=metrics,
            average=average,
            backward=backward,
            max_skips=max_skips,
            compile=compile,
            execution=execution,
            clip=clip,
            every=every,
        )
        self._run_dir = None if run_dir is None else Path(run_dir).expanduser().absolute()
        self._callbacks, self._loggers = arguments.sort_callbacks(callbacks, self._run_dir)
        self._stateful = arguments.checked_stateful(stateful)
        self._progress, self._devices, self._nodes, self._restarts = progress, devices, nodes, restarts
        self._timeout = checked_timeout(timeout)
        self._seed = seed_of(self._settings)
        self._given = Given(model, optimizer, scheduler)
        arguments.check_restarts(restarts, self._run_dir, self._plan())
        self._built: Given | None = None
        self._packed: dict[str, Any] = {}
        """What workers made of a model that this process has not built."""
        self._memory: dict[str, Any] | None = None
        if self._given.deferred:
            self._given.check_deferred()
        else:
            self._given = self._objects()

    @property
    def model(self) -> Any:
        """The model. One that was given as a function is built here when first asked for, with the trained weights."""
        return self._objects().model

    @property
    def optimizer(self) -> Any:
        return self._objects().optimizer

    @property
    def scheduler(self) -> Any:
        return self._objects().scheduler

    @property
    def history(self) -> History:
        """The rows so far, also after an interruption."""
        return History(dict(row) for row in (self._memory["history"] if self._memory else ()))

    def fit(
        self,
        train: Any,
        val: Any = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        resume: bool = False,
        validate_every: int | None = None,
        trial_batches: int = 0,
    ) -> History:
        """Trains until the run has done `epochs` or `steps` in all (one epoch if neither is given).

        `val` is a loader or a dict of them by name. It is evaluated after each epoch and every `validate_every` steps,
        and `trial_batches` of it are tried before training. `resume` continues from the newest checkpoint, if any.
        """
        goal, loaders = arguments.checked_goal(val, epochs, steps, validate_every, trial_batches)
        done = self._memory["engine"]["cursor"]["epoch"] if self._memory else 0
        # A resume, or a total of steps, may leave fewer epochs to run than were asked for.
        arguments.check_loaders(train, loaders, goal, None if resume or steps or not epochs else max(epochs - done, 1))
        arguments.check_can_train(self._settings, self._given, resume, self._run_dir)
        plan = self._plan()
        world = None if plan.starts else join(plan, timeout=self._timeout)
        is_main = plan.is_main if world is None else world.is_main
        call = Call("fit", self._seed, self._memory, self._run_dir, plan.describe(), goal, resume)
        with ExitStack() as stack:
            signals = stack.enter_context(catching_signals())
            hubs: list[LoggerGroup] = []
            if world is not None and world.size > 1:
                world.on_main(self._open_run, resume, stack, hubs)
            elif is_main:
                self._open_run(resume, stack, hubs)
            call.listening = bool(hubs) and hubs[0].active
            try:
                self._run(call, plan, world, (train, loaders), hubs[0].deliver if hubs else None)
            finally:
                outcome = call.outcome
                self._memory = outcome.memory or self._memory
        if signal := outcome.signal or signals.received:
            leave_interrupted(signal, self._run_dir is not None and not outcome.failed_save, is_main)
        if outcome.failed_save:
            raise outcome.failed_save
        return self.history

    def evaluate(self, data: Any) -> dict[str, float]:
        """The loss, logs and metrics over `data`, with each sample counted once."""
        if not self._settings.eval_steps:
            raise SetupError("`evaluate` needs a step that returns the loss. Pass `step` or `eval_step`.")
        return self._ask("evaluate", data)

    def predict(self, data: Any, fn: Step | None = None) -> Any:
        """`fn(model, batch)`, by default the step's `preds`, for every sample, joined in the data's order."""
        if not callable(fn) and (fn is not None or not self._settings.eval_steps):
            raise SetupError("`predict` needs a function: predict(data, lambda model, batch: model(batch[0])).")
        return self._ask("predict", data, fn)

    def verify(self, data: Any, *, steps: int = 3, devices: Any = None) -> Verdict:
        """Runs a few steps on copies, on one process and on several. The verdict is true if the results agree."""
        from abreast.verify import verify

        plan = self._plan()
        verdict = verify(
            self._objects(), self._settings, data, plan=plan, seed=self._seed, steps=steps, devices=devices
        )
        if self._progress:
            print(verdict)
        return verdict

    def _ask(self, stage: str, data: Any, fn: Step | None = None) -> Any:
        check_data(data, 1)
        plan = self._plan()
        world = None if plan.starts else join(plan, timeout=self._timeout)
        call = Call(stage, self._seed, self._memory, self._run_dir)
        self._run(call, plan, world, (data, fn), None)
        return call.outcome.value

    def _plan(self) -> Plan:
        return make_plan(self._settings, self._given.model, self._devices, self._nodes)

    def _objects(self) -> Given:
        if self._built is None:
            built = self._given.built(self._seed)
            self._recipe: Recipe = built.recipe(self._settings)
            if self._packed:
                handing.unpack(self._recipe, self._packed)
            self._built, self._packed = built, {}
        return self._built

    def _open_run(self, resume: bool, stack: ExitStack, hubs: list[LoggerGroup]) -> None:
        if self._run_dir is not None:
            folder = RunFolder(self._run_dir)
            stack.enter_context(folder.lock())
            reached = self._memory["engine"]["cursor"]["step"] if self._memory else -1
            if not resume and reached < max(folder.steps(), default=0):  # an earlier run, or another job went on
                folder.check_fresh(restarted=bool(attempt()))
        hubs.append(LoggerGroup(self._loggers, run_dir=self._run_dir, progress=self._progress))
        stack.callback(hubs[0].close)

    def _run(self, call: Call, plan: Plan, world: World | None, data: Any, deliver: Any) -> None:
        """Fills `call.outcome`."""
        if world is not None:
            self._objects()
            run_stage(call, self._recipe, world, self._callbacks, self._stateful, data, deliver)
            return
        deferred = self._given.deferred
        call.alike = plan.workers == "processes" and plan.cluster is None and not deferred
        call.threads = len(plan.devices) if plan.workers == "threads" and plan.device_kind != "xla" else 0
        parts = {
            **self._given._asdict(),
            "step": self._settings.steps,
            "metrics": self._settings.metrics,
            "callbacks": self._callbacks,
            "stateful": self._stateful,
            "data": data[0],
            "validation data" if call.stage == "fit" else "fn": data[1],
            "settings": self._settings,
            "trained so far": handing.pack(self._recipe) if deferred and self._built else self._packed,
            "call": call,
        }
        restarts = self._restarts if call.stage == "fit" else 0
        shared = parts.keys() & {"data", "validation data"}
        outcome, *_ = run_workers(
            plan, run_in_worker, parts, timeout=self._timeout, on_message=deliver, restarts=restarts, keep_shared=shared
        )
        call.outcome = outcome
        if outcome.packed:
            load_states(self._callbacks, self._stateful, outcome.packed)
            if self._built:
                handing.unpack(self._recipe, outcome.packed)
            else:
                self._packed = outcome.packed
