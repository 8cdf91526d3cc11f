"""Saving and resuming a run: which checkpoints are written, and what is said when a write fails."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from abreast.checkpoint.encoding import is_sharded
from abreast.checkpoint.folder import RunFolder, earlier_run
from abreast.checkpoint.layout import weight_bytes
from abreast.checkpoint.manifest import Damaged, step_name, verify, verify_sizes
from abreast.checkpoint.pauses import Review, Rows, keep_best, review_best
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
        self._review = Review("unchanged")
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

        def look() -> tuple[float | None, list[int]]:
            folder.check_room(weight_bytes(weights))
            return self._best_on_disk(), list(folder.steps())

        with self._naming_the_folder():
            self._writer = Writer(folder, world, keep=self.keep, holds=self.on_whole is not None)
            self._best, whole = together(world, look, here=world.is_main)[0]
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
        if best is None or not self._is_followed(best):
            return
        if self._is_best(best) and best != self._score(row):
            self._world.warn(
                f"Rank 0 was lost before it had written checkpoints/best for the {self._metric} of "
                f"{best['value']:.6g}. That folder is now the best of what was saved and what is to come."
            )

    def review_best(self, rows: Rows, provisional: bool) -> None:
        """After `open`: takes back a best that a pause has left, if its row is not among the history's `rows`."""

        def review() -> tuple[Review, float | None]:
            with self._naming_the_folder():
                found = review_best(self._folder, rows, provisional)
                return found, self._best_on_disk() if found.outcome in ("restored", "removed") else self._best

        self._collect(wait=True)
        self._review, self._best = together(self._world, review, here=self._world.is_main)[0]
        if lost := self._lost_best():  # a row that beats this one is the best, though the pause's may be better
            self._best = lost[0]
        self._whole_best = self._best
        if self._review.outcome == "restored" and self.on_whole:
            self.on_whole(for_users(self._folder.checkpoints / BEST))

    def drop_pause(self, rows: Rows) -> None:
        """The run goes on from a pause, and its history is now `rows`."""
        if self._review.outcome == "provisional":
            self.review_best(rows, provisional=False)

    def _lost_best(self) -> tuple[float, int] | None:
        score, step = self._review.lost or ({}, 0)
        return (score["value"], step) if self._is_followed(score) else None

    def warn_of_lost_best(self) -> None:
        if (lost := self._lost_best()) and lost[0] == self._best:
            self._world.warn(
                "checkpoints/best is from where an earlier call ended in mid-epoch. An unbroken run would have kept "
                f"step {lost[1]}, whose {self._metric} was {lost[0]:.6g}, but that checkpoint is gone. To get its "
                f"weights, train again in a new run_dir with steps={lost[1]}."
            )

    def _is_followed(self, score: Mapping[str, Any]) -> bool:
        return bool(score) and (score.get("metric"), score.get("mode")) == (self._metric, self._mode)

    def _best_on_disk(self) -> float | None:
        """The score to beat. Only what is on the disk counts."""
        path = self._folder.checkpoints / BEST
        if self._metric is not None and BEST in self._folder.whole():
            try:
                manifest = (verify_sizes if self._folder.bucket else verify)(path)
                if self._is_followed(score := manifest.get("score") or {}):
                    return score["value"]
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
            names += [BEST] if self._is_best(score) else []
            if names:
                if self._folder.bucket:
                    self._emit(SAVING)  # before the snapshot, which delivers the records
                snapshot = self._snapshot()
                if score is not None and BEST in names:
                    self._replacing_best(score["value"], snapshot["state"]["provisional"])
                writer.start(snapshot, names, last=last, score=score, ties=self._ties)
        elif not self._rehearsed:  # state that cannot be stored should show after one step, not after hours
            writer.rehearse(self._snapshot())
        elif self.on_whole:
            self._collect(wait=False)
        self._rehearsed = True
        if last:
            self._collect(wait=True, final=True)

    def _replacing_best(self, value: float, at_pause: bool) -> None:
        if not at_pause:
            self._best = value
            return
        self._review = Review("provisional")
        if self._world.is_main:
            with suppress(OSError):  # the save matters more, and a run that goes on warns if it misses the copy
                keep_best(self._folder)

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
