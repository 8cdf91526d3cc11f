"""The training loop, as every rank runs it."""

from __future__ import annotations

import signal
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

from abreast.errors import SetupError
from abreast.fitting.run import Run
from abreast.optim.schedules import OnMetric, rates_of

STEP_EVENTS = {"on_step_start", "on_gradients", "on_step_end"}


@dataclass(frozen=True)
class Goal:
    epochs: int | None
    steps: int | None
    validate_every: int | None = None
    trial_batches: int = 0


class Loop:
    def __init__(self, run: Run, train: Any, val: dict[str, Any], goal: Goal) -> None:
        self.run, self.engine, self.train, self.val, self.goal = run, run.engine, train, val, goal
        run._validation_names = list(val)
        self.length = self.engine.length(train)
        alone = run.world.size == 1
        # The wishes of a user's callback are agreed at once, so that a stop falls on the same step at any size.
        at_once = alone or any(run.world.all_gather_object(bool(run._users & STEP_EVENTS)))
        self.vote = None if at_once else run._vote
        self.steps_per_agreement = 1 if at_once or self.engine._rig.settings.execution == "eager" else 64
        self.on_gradients = partial(run._fire, "on_gradients") if run._hooks["on_gradients"] else None

    def reached(self) -> bool:
        engine, goal = self.engine, self.goal
        enough_steps = goal.steps is not None and engine.step >= goal.steps and engine.batch != self.length
        return enough_steps or (goal.epochs is not None and engine.epoch >= goal.epochs)

    def fit(self) -> None:
        run = self.run
        run._fire("on_fit_start")
        run._agree()
        if self.goal.trial_batches and not run._stopping:
            for data in self.val.values():
                self.engine.evaluate(data, batches=self.goal.trial_batches)
        while not (run._stopping or run._signal or self.reached()):
            self._epoch()
        self._finish()

    def _epoch(self) -> None:
        run, engine, every = self.run, self.engine, self.goal.validate_every
        if run._provisional:
            run.history.pop()
            run._provisional = False
        if engine.batch == 0:
            run._fire("on_epoch_start")
        for batch in engine.batches(self.train):
            if engine.batch == self.length:  # the data is longer than it claimed
                self.length = None
                if self.reached():
                    return
            self._step(batch)
            last = engine.batch == self.length
            if not last:
                if every and engine.step % every == 0:
                    self._add_row("validation")
                run._boundary("step")
            if run._signal or (run._stopping and not last) or self.reached():
                return
        run._closing_epoch = True
        self._add_row("epoch")
        run._boundary("epoch")
        run._closing_epoch = False

    def _step(self, batch: Any) -> None:
        run, engine = self.run, self.engine
        run._fire("on_step_start")
        rates = rates_of(engine.optimizers) if run._deliver else {}
        run.result = result = engine.update(batch, vote=self.vote, on_gradients=self.on_gradients)
        if run._deliver:
            run._report(result, rates)
        run._fire("on_step_end")
        if result.votes:
            run._accept(result.votes)
        elif engine.step % self.steps_per_agreement == 0:
            run._agree()

    def _add_row(self, kind: str) -> None:
        run = self.run
        if self.val:
            run._fire("on_validation_start")
        repeated = bool(run.history) and run.history[-1]["step"] == run.step
        if repeated:  # a loader with no length ended on a step that was just validated
            run.logs = run.history[-1]
        else:
            self._measure(validate=True)
            self._check_watched_metrics()
            self.engine.observe(run.logs)
        run.emit(kind, values=self._values())
        if self.val:
            run._fire("on_validation_end")
        if kind == "epoch":
            run._fire("on_epoch_end")
        run._agree()

    def _measure(self, validate: bool) -> None:
        run, engine = self.run, self.engine
        row = {"epoch": engine.epoch - run._closing_epoch, "step": engine.step, **engine.epoch_values()}
        if validate and self.val:
            run._flush()
            began = perf_counter()
            for name, data in self.val.items():
                row.update({f"{name}_{key}": value for key, value in engine.evaluate(data).items()})
            run._seconds["validation"] += perf_counter() - began
        run.history.append(row)
        run.logs, run._validated = row, validate

    def _values(self) -> dict[str, float]:
        return {name: value for name, value in self.run.logs.items() if name not in ("epoch", "step")}

    def _check_watched_metrics(self) -> None:
        for schedule in self.engine._recipe.schedules.values():
            if isinstance(schedule, OnMetric) and schedule.metric not in self.run.logs:
                raise SetupError(
                    f"The scheduler follows {schedule.metric!r}, but this run has only {list(self._values())}. Name "
                    "one of those, or pass validation data."
                )

    def _finish(self) -> None:
        run = self.run
        run._status = "interrupted" if run._signal else "finished" if self.reached() else "stopped"
        unreported = self.engine.batch and not (run.history and run.history[-1]["step"] == run.step)
        if unreported and not run._signal:
            # A run that goes on drops this row, and no callback or scheduler hears of it, so where a run was paused
            # does not change its result.
            self._measure(validate=run._status == "finished")
            run._provisional = True
            run.emit("validation", values=self._values())
        if run._signal:
            run.emit("event", name="stop", message=f"Interrupted by {signal.Signals(run._signal).name}.")
        elif run._status == "stopped":
            reason = next(filter(None, run.world.all_gather_object(run._stop_reason)), "A callback asked to stop.")
            run.emit("event", name="stop", message=reason)
        run._boundary("end")
        run._fire("on_fit_end")
