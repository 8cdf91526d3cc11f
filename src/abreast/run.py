"""What callbacks see of a run. loop.py drives it."""

from __future__ import annotations

import math
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from abreast.base_model import note_base
from abreast.checkpoint.manager import CheckpointManager
from abreast.comm import World
from abreast.engine import Engine
from abreast.errors import CheckpointError, SetupError, check_count, unknown_name
from abreast.history import set_apart
from abreast.launcher import is_pruning
from abreast.media import close_figure, image_fields, text_fields
from abreast.state import TrainState
from abreast.stats import Result
from abreast.storage.paths import for_users

SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
SECONDS_BETWEEN_DELIVERIES = 0.2
IN_ORDER = ("step", "validation", "epoch")
"""The records that are the same on all ranks, in the order in which one step makes them."""

Deliver = Callable[[Any], Any]
"""Takes to the calling process a list of records, or in `predict` a batch's results."""
Unfilled = list[tuple[dict[str, Any], Result]]
"""Step records, each with the result that it still lacks."""


class Run:
    """One rank's view of a call to `fit`, `evaluate` or `predict`. Every method of a callback gets it.

    Attributes:
        engine: This rank's `Engine`.
        model: This rank's model, as the step gets it.
        world: This rank's `World`.
        run_dir: The Trainer's: a Path, a URL as text, or None.
        history: The `History` so far.
        logs: Its newest row, or an empty dict.
        result: The last batch's `Result`, or None before the first.
        validation_names: The names of the validation loaders, with which their columns in the history start.
        status: "running", and from `on_fit_end` on "finished", "stopped" or "interrupted". It is "finished" already
            in the validation that ends a run in mid-epoch.
    """

    def __init__(
        self,
        engine: Engine,
        validation_names: Sequence[str],
        has_epochs: bool,
        flags: SyncFlags,
        records: RecordBuffer,
        checkpoints: CheckpointManager | None,
    ) -> None:
        self.engine, self.model, self.world = engine, engine.model, engine.world
        run_dir = engine.state.config.run_dir
        self.run_dir, self.history = None if run_dir is None else for_users(run_dir), engine.state.history
        self.validation_names, self._has_epochs = tuple(validation_names), has_epochs
        self.logs: dict[str, Any] = self.history[-1] if self.history else {}
        self.result: Result | None = None
        self.status, self.is_set_up = "running", False
        self.keeps_outputs: bool | None = None  # None where it cannot be asked for
        self._flags, self._records, self._checkpoints = flags, records, checkpoints

    def __deepcopy__(self, memo: dict[int, Any]) -> Run:
        """A callback may keep its last Run, and is copied for the threads of the next call."""
        return self

    @property
    def step(self) -> int:
        """How many batches are finished."""
        return self.engine.step

    @property
    def epoch(self) -> int:
        """How many epochs are finished."""
        return self.engine.epoch

    @property
    def has_epochs(self) -> bool:
        """It is False in a fit with no data."""
        return self._has_epochs

    @property
    def tokens(self) -> float | None:
        """The sum of `result.weight` over the finished batches. None if the run began before abreast counted it."""
        return self.engine.tokens

    @property
    def saved_step(self) -> int | None:
        """The step of the newest checkpoint that is written or being written. It is None until training starts."""
        return self._checkpoints.saved_step if self._checkpoints else None

    def stop(self, reason: str = "") -> None:
        """Ends the run on all ranks, after the present step. Any one rank may ask, and its `reason` is logged."""
        self._flags.stop_asked, self._flags.stop_reason = True, self._flags.stop_reason or reason

    def save(self) -> None:
        """Writes a checkpoint after the present step, or at the epoch's end after its last. Any one rank may ask."""
        self._needs_run_dir("save")
        self._flags.save_asked = True

    def keep_outputs(self) -> None:
        """Gathers this step's predictions into `result.outputs`. All ranks call it alike, in `on_step_start`."""
        if self.keeps_outputs is None:
            raise SetupError("run.keep_outputs() must come before the step. Call it in `on_step_start`.")
        self.keeps_outputs = True

    def save_every(self, *, steps: int | None = None, epochs: int | None = None) -> None:
        """Sets a schedule for checkpoints, on which the ranks then need not agree. All ranks call it alike.

        Args:
            steps: Saves once in so many steps.
            epochs: Saves once in so many epochs.
        """
        checkpoints = self._needs_run_dir("save_every")
        for name, count in (("steps", steps), ("epochs", epochs)):
            if count is not None:
                check_count(name, count)
        if epochs is not None and not self.has_epochs:
            raise SetupError("A fit with no data has no epochs to save after. Count in steps: Checkpoint(every=1000).")
        checkpoints.steps, checkpoints.epochs = steps, epochs

    def keep(self, last: int | None = 3, *, best: str | None = None, mode: str = "min") -> None:
        """Chooses which checkpoints are kept. All ranks call it alike, in `on_fit_start`, and the last call counts.

        Args:
            last: How many of the newest are kept; None keeps all.
            best: A column of the history. Whenever it is at its best, the run is saved as `checkpoints/best`.
            mode: Whether that column's "min" or "max" is best.
        """
        checkpoints = self._needs_run_dir("keep")
        if last is not None:
            check_count("last", last)
        if best is not None and not isinstance(best, str):
            raise TypeError(f'`best` is a column of the history, such as "val_loss", not {best!r}.')
        if mode not in ("min", "max"):
            raise unknown_name("mode", mode, ["min", "max"])
        checkpoints.retain(last, best, mode)

    def leave_out_frozen(self) -> None:
        """Leaves out of checkpoints each frozen weight that still is as it is now. All ranks call it, in `setup`."""
        self._needs_run_dir("leave_out_frozen")
        if self.is_set_up:
            raise SetupError("run.leave_out_frozen() must see the weights before a resume. Call it in `setup`.")
        note_base(self.engine.state)

    def emit(self, kind: str, **values: Any) -> None:
        """Sends the loggers a record of this `kind`, with the plain `values` as its fields. Only rank 0's is sent."""
        self._records.add(kind, **values)

    def log_image(self, name: str, image: object) -> None:
        """Sends the loggers a picture for the present step. Only rank 0's is sent. Needs Pillow.

        A `uint8` value of 0 is black, and 255 is white. With any other dtype, 0 is black and 1 is white if all values
        lie between them. Otherwise the least value is black, and the greatest is white.

        Args:
            name: What the picture is called, such as "samples".
            image: A tensor or an array in the layout HW, CHW or HWC with 1, 3 or 4 channels, or a batch as NCHW or
                NHWC, which is shown as a grid. It may also be a PIL image, or a matplotlib figure, which is closed.
        """
        self._log("image", image_fields, name, image)
        close_figure(image)

    def log_text(self, name: str, text: str) -> None:
        """Sends the loggers a text for the present step. Only rank 0's is sent.

        Args:
            name: What the text is called, such as "sample".
            text: At most 100,000 characters. They are shown as they are, and never as Markdown or HTML.
        """
        self._log("text", text_fields, name, text)

    def _log(self, kind: str, fields: Callable[[str, Any], dict[str, Any]], name: str, value: object) -> None:
        if not self.is_set_up:
            raise SetupError(f"The loggers are not open yet in `setup`. Call run.log_{kind}() in `on_fit_start`.")
        if not self._records.active:
            self.world.warn(f"run.log_{kind}() does nothing, since it needs a `fit` with a run_dir or a logger.")
        elif self.world.is_main:
            self._records.add(kind, **fields(name, value))
            self._records.flush()  # no other rank holds a copy, should this one die

    def _needs_run_dir(self, method: str) -> CheckpointManager:
        if self._checkpoints is None:
            raise CheckpointError(f"run.{method}() needs a place to save. Give the Trainer a run_dir.")
        return self._checkpoints


class SyncFlags:
    """This rank's requests to stop and to save, and what all ranks have agreed on.

    A hook may also ask to stop by raising an exception that is no fault, such as Optuna's TrialPruned. All ranks then
    raise it together.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self.received_signal: Callable[[], int] = lambda: 0
        self.stop_asked = self.save_asked = False
        self.stop_reason = ""
        self.stop = self.save = False
        self.signal = 0
        self._stop_error: Exception | None = None

    def calling(self, function: Callable[..., object], *arguments: Any) -> None:
        """Calls a hook or the loggers."""
        try:
            function(*arguments)
        except Exception as error:
            if self._world.size == 1 or not is_pruning(error):
                raise
            self._stop_error = self._stop_error or error

    @contextmanager
    def without_exchange(self) -> Iterator[None]:
        """Around hooks that no exchange follows. A rank then raises its request to stop by itself."""
        yield
        if self._stop_error:
            raise self._stop_error

    def local(self) -> tuple[bool, ...]:
        stop, received = self.stop_asked or self._stop_error is not None, self.received_signal()
        return stop, self.save_asked, *(received == number for number in SIGNALS)

    def accept(self, flags: Sequence[bool]) -> None:
        """Collective: takes, for each flag of `local`, whether any rank set it."""
        if any(flags):
            stop, save, *signals = flags
            if stop and (first := next(filter(None, self._world.all_gather_object(self._stop_error)), None)):
                raise self._stop_error or first
            self.stop |= stop
            self.save |= save
            self.save_asked &= not save
            self.signal = self.signal or next((int(s) for s, got in zip(SIGNALS, signals, strict=True) if got), 0)

    def exchange(self) -> None:
        """Shares the requests now, rather than with the next gradient."""
        flags = self.local()
        if self._world.size > 1:
            flags = tuple(map(any, zip(*self._world.all_gather_object(flags), strict=True)))
        self.accept(flags)


class RecordBuffer:
    """Collects the records for the loggers, and delivers them a few times per second.

    Only rank 0 has a `deliver`. The others keep the latest records, since it may die before it has delivered them.
    """

    def __init__(self, state: TrainState, active: bool, deliver: Deliver | None, wants_tokens: bool) -> None:
        """With `wants_tokens`, step records have the count even where it is one of samples."""
        self._state, self._deliver, self.active, self._wants_tokens = state, deliver, active, wants_tokens
        self._older: deque[tuple[list[dict[str, Any]], Unfilled]] = deque(maxlen=3)
        self._records: list[dict[str, Any]] = []
        self._unfilled: Unfilled = []
        self._delivered_at = 0.0

    def add(self, kind: str, **values: Any) -> None:
        if self.active:
            self._append(self._record(kind, values))

    def _record(self, kind: str, values: dict[str, Any]) -> dict[str, Any]:
        state = self._state
        return {"kind": kind, "step": state.step, "epoch": state.current_epoch, "time": time.time(), **values}

    def _append(self, record: dict[str, Any]) -> None:
        self._records.append(record)
        if record["kind"] != "start" and abs(time.time() - self._delivered_at) > SECONDS_BETWEEN_DELIVERIES:
            self.flush()

    def add_step(self, result: Result, rates: dict[str, float]) -> None:
        """The step's values are filled in at delivery, since looking at a result may wait for the device."""
        values = {"loss": math.nan, **rates}
        record = self._record("step", {"batch": self._state.batch, "samples": result.size, "values": values})
        self._unfilled.append((record, result))
        self._append(record)
        for name, message in result.events:
            self.add("event", name=name, message=message)

    def flush(self) -> None:
        if not self._records:
            return
        records, unfilled, self._records, self._unfilled = self._records, self._unfilled, [], []
        if self._deliver is None:
            self._older.append((records, unfilled))
        else:
            self._fill(unfilled)
            self._deliver(records)
        self._delivered_at = time.time() if records[-1]["kind"] != "start" else 0.0

    def undelivered(self) -> list[dict[str, Any]]:
        """The steps and rows that the loggers may lack."""
        self.flush()
        for _, unfilled in self._older:
            self._fill(unfilled)
        return [record for records, _ in self._older for record in records if record["kind"] in IN_ORDER]

    def _fill(self, unfilled: Unfilled) -> None:
        for record, result in unfilled:
            values, logs = record["values"], result.logs
            if self._state.tokens.given or self._wants_tokens:
                record.update(weight=result.weight, tokens=result.tokens_so_far)
            # With no reads, the result has the true rates. Otherwise a name in both is one that the step logged.
            if self._state.config.execution == "eager" and not values.keys().isdisjoint(logs):
                logs = {set_apart(name) if name in values else name: value for name, value in logs.items()}
            values.update(logs, loss=result.loss)
