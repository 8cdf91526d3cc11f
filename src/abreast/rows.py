"""Adding a row to the history: its validation, the callbacks' scores, and the schedulers that follow it."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from time import perf_counter
from typing import Any, Literal

from abreast.call import Call
from abreast.emergency.interruption import Interruption
from abreast.errors import OWN_SCORE, SetupError
from abreast.history import set_apart
from abreast.hooks import Hooks
from abreast.optim.schedules import OnMetric
from abreast.run import RecordBuffer, Run, SyncFlags
from abreast.stats import MAX_LOGS

POSITION = ("epoch", "step")
Row = Literal["validation", "epoch"]


class Rows:
    """For one fit, on all ranks."""

    def __init__(self, run: Run, flags: SyncFlags, records: RecordBuffer, hooks: Hooks, call: Call) -> None:
        self._run, self._engine, self._state = run, run.engine, run.engine.state
        self._flags, self._records, self._fire, self._call = flags, records, hooks.fire, call
        self._interruption = Interruption(run.engine, flags, hooks.of["on_validation_start"])
        self._has_scores = hooks.on_any_rank("on_logs")
        self.new: Mapping[str, Any] = {}
        """The newest row, until the checkpoint manager has seen it."""
        self.has_all_columns = True
        """Whether a name that this row lacks is wrong. An epoch may have had no validation."""

    def offer_again(self, is_last: bool) -> None:
        """This step's row has yet to be saved as the best. That of a pause counts only if the run ends with it."""
        self.new = self._state.history[-1] if self._state.has_row and (is_last or not self._state.provisional) else {}
        self.has_all_columns = False  # the history does not keep the scores that were None

    def add(self, kind: Row) -> bool:
        """Adds the row of a step or an epoch, with its events. Returns False if a signal cut its validation short."""
        run, validates = self._run, self._validates(kind)
        if self._state.has_row:  # a loader with no length ended on a step that was just validated
            if validates:
                self._fire("on_validation_start")
            run.logs = self._state.history[-1]
        elif self._measure(validates, counted=True):
            self._check_schedulers()
            self._engine.observe(self._state.history[-1])
        else:
            return False
        self._emit(kind)
        columns = set(run.logs)
        if validates:
            self._fire("on_validation_end")
        if kind == "epoch":
            self._fire("on_epoch_end")
        if late := run.logs.keys() - columns:
            run.world.warn(
                f"A callback added {min(map(str, late))!r} to run.logs after the loggers and schedulers had seen the "
                "row. Add it in `on_logs`."
            )
        return True

    def add_provisional(self) -> bool:
        """Adds the row of a run that ends in mid-epoch, and returns as `add` does.

        A run that goes on drops this row, and neither schedulers nor early stopping count it, so where a run was
        paused does not change its result.
        """
        finished = self._run.status == "finished"
        validates = finished and bool(self._call.val)
        if not self._measure(validates, counted=finished):
            return False
        self._state.provisional = True
        self._emit("validation")
        if validates:
            self._fire("on_validation_end")
        return True

    def drop_provisional(self) -> None:
        history = self._state.history
        history.pop()
        self._state.provisional, self._run.logs = False, history[-1] if history else {}

    def add_for_old_data(self) -> None:
        """Keeps the training values of an epoch that new data has cut short."""
        self._state.closing_epoch = True
        self._measure(validates=False, counted=False)
        self._emit("validation")
        self._state.closing_epoch = False

    def _validates(self, kind: Row) -> bool:
        if kind == "validation":  # with no training data, `validate_every` needs no loader
            return True
        call, state = self._call, self._state
        by_steps = call.validate_every is not None and state.step % call.validate_every == 0  # left to the epoch's end
        return bool(call.val) and (by_steps or state.epoch % call.validate_every_epochs == 0)

    def _measure(self, validates: bool, counted: bool) -> bool:
        """Appends the row, unless a signal cuts its validation short. One that is `counted` may become the best."""
        row = {"epoch": self._state.current_epoch, "step": self._state.step, **self._engine.epoch_values()}
        columns = self._validate() if validates else []
        if columns is None:
            return False
        for values in columns:
            row.update({set_apart(column): row[column] for column in values if column in row}, **values)
        if counted and self._has_scores:  # all ranks must decide alike, so they take rank 0's
            self._run.logs = dict(row)
            self._fire("on_logs")
            row = self._run.world.on_main(_checked_row, self._run.logs, row)
        self._state.history.append(_present(row) if None in row.values() else row)
        self._run.logs, self.new = row, row if counted else {}
        self.has_all_columns = validates or not self._call.val
        return True

    def _validate(self) -> list[dict[str, float]] | None:
        """Each loader's columns, or None after a signal."""
        if self._flags.signal:
            return None
        with self._interruption.starting():
            self._fire("on_validation_start")
        self._records.flush()
        began, columns = perf_counter(), []
        with self._interruption.evaluating():
            columns = [self._engine.evaluate({name: loader}) for name, loader in self._call.val.items()]
        self._engine.timer.seconds["validation"] += perf_counter() - began
        return None if self._interruption.happened else columns

    def _check_schedulers(self) -> None:
        for schedule in self._state.schedules.values() if self.has_all_columns else ():
            if isinstance(schedule, OnMetric) and schedule.metric not in self._run.logs:
                raise SetupError(
                    f"The scheduler follows {schedule.metric!r}, but this run has only {list(self._values())}. "
                    f"Name one of those, or pass validation data. {OWN_SCORE.format(name=schedule.metric)}"
                )

    def _emit(self, kind: Row) -> None:
        self._run.emit(kind, values=self._values())

    def _values(self) -> dict[str, float]:
        return {name: value for name, value in _present(self._run.logs).items() if name not in POSITION}


def _present(row: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if value is not None}


def _checked_row(logs: object, before: Mapping[str, Any]) -> dict[str, Any]:
    """`logs` with plain numbers, and None for a score that this row lacks. `before` is the row as it was measured."""
    if not isinstance(logs, Mapping):
        raise TypeError(f"`run.logs` must stay a dict of numbers by name, not become a {type(logs).__name__}.")
    if changed := [name for name in POSITION if logs.get(name) != before[name]]:
        raise SetupError(f"A callback changed run.logs[{changed[0]!r}], which places the row. Use another name.")
    if len(logs.keys() - before.keys()) > MAX_LOGS:
        raise ValueError(f"Callbacks added more than {MAX_LOGS} columns to a row. Log fewer, or use run.emit.")
    return {name: before[name] if name in POSITION else _score(name, value) for name, value in logs.items()}


def _score(name: object, value: Any) -> float | None:
    if not isinstance(name, str) or not name:
        raise TypeError(f"A column in `run.logs` is named by text, not by {name!r}.")
    if value is None:
        return None
    shape = getattr(value, "shape", None)
    number = value.item() if shape is not None and all(size == 1 for size in shape) else value
    if not isinstance(number, Real):
        kind = type(value).__name__ + (f" of shape {tuple(shape)}" if shape else "")
        raise TypeError(f"run.logs[{name!r}] is a {kind}. A column holds one number, so give each its own name.")
    return float(number)
