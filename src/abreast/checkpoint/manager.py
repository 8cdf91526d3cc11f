"""Saving and resuming a run: which checkpoints are written, and what is said when a write fails."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from abreast.checkpoint.encoding import is_sharded
from abreast.checkpoint.folder import RunFolder, earlier_run
from abreast.checkpoint.layout import weight_bytes
from abreast.checkpoint.manifest import Damaged, step_name, verify, verify_sizes
from abreast.checkpoint.resuming import newest, newest_steps
from abreast.checkpoint.store import BEST, ONLY_THE_COPY
from abreast.checkpoint.together import together
from abreast.checkpoint.write import Write
from abreast.checkpoint.writing import Writer
from abreast.comm import World
from abreast.errors import AbreastWarning, CheckpointError, SetupError, unknown_column
from abreast.storage.paths import for_users

SAVING = "abreast: saving"
"""The kind of a record that no logger gets. It lets the uploads of the logs keep up with the checkpoints."""
_BESIDE_ENGINE = ("history", "provisional", "callbacks", "objects")
Moment = tuple[int, int, int]
"""The step, the epoch and the history's length. One step can be saved twice, since the epoch's end comes after it."""


def nested(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """A TrainState's `state_dict` as a snapshot: nested as the checkpoint format has it."""
    engine = {key: value for key, value in state_dict.items() if not key.startswith("transient")}
    weights, cursor = engine.pop("weights"), engine["cursor"]
    state = {"engine": engine, **{key: engine.pop(key) for key in _BESIDE_ENGINE}}
    return {"step": cursor["step"], "epoch": cursor["epoch"], "weights": weights, "state": state}


class CheckpointManager:
    """All ranks make the same calls. `state_dict` gives the TrainState's, and `emit` sends a record to the loggers."""

    def __init__(
        self, folder: RunFolder, world: World, state_dict: Callable[[], dict[str, Any]], emit: Callable[..., None]
    ) -> None:
        self._folder, self._world, self._state_dict, self._emit = folder, world, state_dict, emit
        self.on_whole: Callable[[Path | str], None] | None = None
        """Is called on all ranks with the path of each checkpoint that has become whole."""
        self.steps: int | None = None
        self.epochs: int | None = None
        """The periods of the checkpoints that nobody has to ask for."""
        self.keep: int | None = None
        self._best: float | None = None
        self._earlier_best: tuple[float, int] | None = None
        """The value and the step of the best checkpoint that this fit found."""
        self._metric: str | None = None
        self._mode = "min"
        self._writer: Writer | None = None
        self._saved: Moment | None = None
        self._rehearsed = self._metric_seen = False

    @property
    def saved_step(self) -> int | None:
        return self._saved[0] if self._saved else None

    @property
    def best(self) -> dict[str, Any] | None:
        """The score of the best checkpoint, which rank 0 may still be writing."""
        return None if self._best is None else {"metric": self._metric, "mode": self._mode, "value": self._best}

    def check_reachable(self, weights: Callable[[], Mapping[str, Any]]) -> None:
        """Raises unless each rank that will read or write reaches the bucket."""
        if self._folder.bucket:
            by_all = not isinstance(self._folder.path, Path) or any(map(is_sharded, weights().values()))
            together(self._world, self._folder.check_reachable, here=by_all or self._world.is_main)

    def newest(self, live: Mapping[str, Any], mapped: bool) -> dict[str, Any] | None:
        """The `state_dict` in the newest whole checkpoint, if there is one. See `resuming.newest`."""
        with self._naming_the_folder():
            snapshot = newest(self._folder, self._world, live, mapped=mapped)
        if snapshot is None:
            return None
        state = snapshot["state"]
        return {"weights": snapshot["weights"], **state["engine"], **{key: state[key] for key in _BESIDE_ENGINE}}

    def _snapshot(self) -> dict[str, Any]:
        return nested(self._state_dict())

    def retain(self, keep: int | None, metric: str | None, mode: str) -> None:
        if self._writer is not None:
            raise SetupError("run.keep() has no effect once training has started. Call it in on_fit_start.")
        self.keep, self._metric, self._mode = keep, metric, mode

    def open(self, moment: Moment, weights: Mapping[str, Any], ties: Mapping[str, str], *, saved: bool) -> None:
        """Unless `saved`, a checkpoint of this step is an earlier one than the state."""
        folder, world = self._folder, self._world

        def look() -> tuple[tuple[float, int] | None, list[int]]:
            folder.check_room(weight_bytes(weights))
            return self._best_on_disk(), list(folder.steps())

        with self._naming_the_folder():
            self._writer = Writer(folder, world, keep=self.keep, holds=self.on_whole is not None)
            self._earlier_best, whole = together(world, look, here=world.is_main)[0]
            self._best = self._earlier_best[0] if self._earlier_best else None
            steps = {} if world.single_node else newest_steps(folder, world)
        self._ties, self._whole_best, self._saved = ties, self._best, moment if saved and moment[0] in whole else None
        self._newest_whole = max(whole, default=None)
        for rank, step in steps.items():
            if step > max(moment[0], steps[0]):  # a later resume would take it for this run's
                raise earlier_run(folder.path, f"step {step}, on the node of rank {rank}")

    @contextmanager
    def _naming_the_folder(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(f"Cannot use the run_dir {self._folder.path}: {error}") from error

    def follow_emergency(self, best: Mapping[str, Any] | None, row: Mapping[str, Any]) -> None:
        """After a resume from an emergency checkpoint: `best` is what it had, and `row` that of its step, if any."""
        self._saved = None
        if best is None or (best["metric"], best["mode"]) != (self._metric, self._mode):
            return
        if self._is_best(best) and best != self._score(row):
            self._world.warn(
                f"Rank 0 was lost before it had written checkpoints/best for the {self._metric} of "
                f"{best['value']:.6g}. That folder is now the best of what was saved and what is to come."
            )

    def report_best_with_no_row(self, step: int, steps_with_rows: Collection[int]) -> None:
        """The row of a pause in mid-epoch is dropped, but the checkpoint that it replaced as the best is gone."""
        if self._earlier_best is None:
            return
        value, at = self._earlier_best
        if value == self._best and at < step and at not in steps_with_rows:
            message = (
                f"checkpoints/best is of step {at}, where an earlier call ended in mid-epoch with a {self._metric} of "
                f"{value:.6g}. An unbroken run has no row there, and would have kept another step. To avoid that, "
                "pause at the end of an epoch or at a multiple of `validate_every`."
            )
            self._emit("event", name="best", message=message)

    def _best_on_disk(self) -> tuple[float, int] | None:
        """The score to beat, and its step. Only what is on the disk counts."""
        path = self._folder.checkpoints / BEST
        if self._metric is not None and BEST in self._folder.whole():
            try:
                manifest = (verify_sizes if self._folder.bucket else verify)(path)
                score = manifest.get("score") or {}
                if (score.get("metric"), score.get("mode")) == (self._metric, self._mode):
                    return score["value"], manifest["step"]
            except Damaged as error:
                self._world.warn(f"{error} It is now called {self._folder.set_aside(path).name}.")
        return None

    def save_if_due(
        self, moment: Moment, row: Mapping[str, Any], after: Literal["step", "epoch", "fit", "signal"], asked: bool
    ) -> None:
        """Called whenever the state is consistent. `row` is the history's newest, if it was measured just now.

        The call after the fit or a signal waits for the write, and raises CheckpointError if it failed.
        """
        writer, score = self._writer, self._score(row)
        assert writer is not None
        last = after in ("fit", "signal")
        asked |= not last and self.steps is not None and moment[0] % self.steps == 0
        asked |= after == "epoch" and self.epochs is not None and moment[1] % self.epochs == 0
        for write in writer.pending:
            if write.thread is None or write.thread.is_alive():
                break
            if write.failure and (write.receipts or write is not writer.pending[0]):  # `_collect` will know more
                break
            self._report(write)
        if after == "signal" and self._folder.bucket:  # the job may have only seconds left
            writer.hurry([step_name(moment[0])] if asked or self._saved != moment else [])
        if asked or last or self._is_best(score):
            self._collect(wait=last or not self._folder.bucket)  # a write that failed changes both answers below
            names = [step_name(moment[0])] if asked or (last and self._saved != moment) else []
            self._saved = moment if names else self._saved
            if score is not None and self._is_best(score):
                names, self._best = [*names, BEST], score["value"]
            if names:
                if self._folder.bucket:
                    self._emit(SAVING)
                writer.start(self._snapshot(), names, last=last, score=score, ties=self._ties)
        elif not self._rehearsed:  # state that cannot be stored should show after one step, not after hours
            writer.rehearse(self._snapshot())
        elif self.on_whole:
            self._collect(wait=False)
        self._rehearsed = True
        if last:
            self._collect(wait=True, final=True)

    def check_metric(self, row: Mapping[str, Any]) -> None:
        """Raises if the first `row` that could have the column for `best` lacks it."""
        self._metric_seen |= self._metric in row
        if row and self._metric is not None and not self._metric_seen:
            raise unknown_column(self._metric, row)

    def _score(self, row: Mapping[str, Any]) -> dict[str, Any] | None:
        if (
            self._metric is None
            or row.get(self._metric) is None
            or not math.isfinite(value := float(row[self._metric]))
        ):
            return None
        return {"metric": self._metric, "mode": self._mode, "value": value}

    def _is_best(self, score: Mapping[str, Any] | None) -> bool:
        if score is None or self._best is None:
            return score is not None
        return score["value"] < self._best if self._mode == "min" else score["value"] > self._best

    def _collect(self, *, wait: bool, final: bool = False) -> None:
        """Takes note of the writes that are over. The failure of a `final` one is an error."""
        writer, on_whole = self._writer, self.on_whole
        assert writer is not None
        for write in writer.finished(wait=wait):
            if write.failure is None:
                self._newest_whole = self._newest_whole if write.names == [BEST] else write.step
                self._whole_best = write.metadata["score"]["value"] if write.is_best else self._whole_best
            else:
                if not any(later.is_best for later in writer.pending):
                    self._best = self._whole_best
                if all(later.names == [BEST] for later in writer.pending):
                    self._saved = None
                if final:
                    raise CheckpointError(self._describe_failure(write))
            self._report(write)
            if on_whole and write.failure is None:
                for name in write.names:
                    on_whole(for_users(self._folder.checkpoints / name))

    def _report(self, write: Write) -> None:
        if write.reported or not self._world.is_main:
            return
        write.reported = True
        if write.failure is None:
            message, path = f"Saved {' and '.join(write.names)}.", str(self._folder.checkpoints / write.names[0])
            self._emit("event", name="checkpoint", message=message, saved_step=write.step, path=path)
        else:
            message = f"{self._describe_failure(write)} Training goes on, and the next save tries again."
            self._emit("event", name="checkpoint_failed", message=message, saved_step=write.step)
            self._world.warn(message)

    def _describe_failure(self, write: Write) -> str:
        whole = write.step if ONLY_THE_COPY in str(write.failure) else self._newest_whole
        return (
            f"The checkpoint of step {write.step} could not be written in {self._folder.checkpoints}: {write.failure}. "
            + ("The run has no checkpoint yet." if whole is None else f"The newest whole one is {step_name(whole)}.")
        )

    def close(self, *, at_once: bool) -> None:
        """Not collective, since other ranks may be gone. It finishes the write in progress, unless `at_once`."""
        for write in self._writer.close(at_once=at_once) if self._writer else ():
            if write.failure is not None and not write.reported and self._world.is_main:
                warnings.warn(self._describe_failure(write), AbreastWarning, stacklevel=1)
