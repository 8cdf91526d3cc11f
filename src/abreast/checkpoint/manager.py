"""Saving and resuming a run: which checkpoints are written, and what is said when a write fails."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from abreast.checkpoint.folder import BEST, RunFolder, step_name
from abreast.checkpoint.manifest import Damaged, verify
from abreast.checkpoint.together import together
from abreast.checkpoint.writing import Write, Writer
from abreast.comm import World
from abreast.errors import AbreastWarning, CheckpointError, SetupError, unknown_name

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
        self, run_dir: Path, world: World, state_dict: Callable[[], dict[str, Any]], emit: Callable[..., None]
    ) -> None:
        self._folder, self._world, self._state_dict, self._emit = RunFolder(run_dir), world, state_dict, emit
        self.steps: int | None = None
        self.epochs: int | None = None
        """The periods of the checkpoints that nobody has to ask for."""
        self.keep: int | None = None
        self._best: float | None = None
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

    def newest(self) -> dict[str, Any] | None:
        """The `state_dict` in the newest whole checkpoint, if there is one."""
        if (snapshot := self._folder.newest(self._world)) is None:
            return None
        state = snapshot["state"]
        return {"weights": snapshot["weights"], **state["engine"], **{key: state[key] for key in _BESIDE_ENGINE}}

    def _snapshot(self) -> dict[str, Any]:
        return nested(self._state_dict())

    def retain(self, keep: int | None, metric: str | None, mode: str) -> None:
        if self._writer is not None:
            raise SetupError("run.keep() has no effect once training has started. Call it in on_fit_start.")
        self.keep, self._metric, self._mode = keep, metric, mode

    def open(self, moment: Moment, ties: Mapping[str, str]) -> None:
        self._writer, self._ties = Writer(self._folder, self._world, keep=self.keep), ties
        looked = together(self._world, lambda: (self._best_on_disk(), self._folder.steps()), here=self._world.is_main)
        self._best, steps = looked[0]
        self._best_before, self._saved = self._best, moment if moment[0] in steps else None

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

    def _best_on_disk(self) -> float | None:
        """The score to beat. Only what is on the disk counts."""
        path = self._folder.checkpoints / BEST
        if self._metric is not None and path.exists():
            try:
                score = verify(path).get("score") or {}
                if (score.get("metric"), score.get("mode")) == (self._metric, self._mode):
                    return score["value"]
            except Damaged as error:
                self._world.warn(f"{error} It is now called {self._folder.set_aside(path).name}.")
        return None

    def save_if_due(
        self, moment: Moment, row: Mapping[str, Any], after: Literal["step", "epoch", "fit"], asked: bool
    ) -> None:
        """Called whenever the state is consistent. `row` is the history's newest, if it was measured just now.

        The call after the fit waits for the write, and raises CheckpointError if it failed.
        """
        writer, score = self._writer, self._score(row)
        assert writer is not None
        last = after == "fit"
        asked |= not last and self.steps is not None and moment[0] % self.steps == 0
        asked |= after == "epoch" and self.epochs is not None and moment[1] % self.epochs == 0
        if writer.write is not None and writer.write.thread is not None and not writer.write.thread.is_alive():
            self._report(writer.write)
        if asked or last or self._is_best(score):
            self._report(self._wait())  # a write that failed changes both answers below
            names = [step_name(moment[0])] if asked or (last and self._saved != moment) else []
            self._best_before, self._saved = self._best, moment if names else self._saved
            if score is not None and self._is_best(score):
                names, self._best = [*names, BEST], score["value"]
            if names:
                writer.start(self._snapshot(), names, last=last, score=score, ties=self._ties)
        elif not self._rehearsed:  # state that cannot be stored should show after one step, not after hours
            writer.rehearse(self._snapshot())
        self._rehearsed = True
        if last and (write := self._wait()) is not None:
            if write.failure is not None:
                raise CheckpointError(self._describe_failure(write))
            self._report(write)
        self._metric_seen |= self._metric in row
        if row and self._metric is not None and not self._metric_seen:
            raise unknown_name("metric", self._metric, row)

    def _score(self, row: Mapping[str, Any]) -> dict[str, Any] | None:
        if self._metric is None or not math.isfinite(value := float(row.get(self._metric, math.nan))):
            return None
        return {"metric": self._metric, "mode": self._mode, "value": value}

    def _is_best(self, score: Mapping[str, Any] | None) -> bool:
        if score is None or self._best is None:
            return score is not None
        return score["value"] < self._best if self._mode == "min" else score["value"] > self._best

    def _wait(self) -> Write | None:
        assert self._writer is not None
        write = self._writer.wait()
        if write is not None and write.failure is not None:
            self._best, self._saved = self._best_before, None
        return write

    def _report(self, write: Write | None) -> None:
        if write is None or write.reported or not self._world.is_main:
            return
        write.reported = True
        if write.failure is None:
            self._emit("event", name="checkpoint", message=f"Saved {' and '.join(write.names)}.", saved_step=write.step)
        else:
            message = f"{self._describe_failure(write)} Training goes on, and the next save tries again."
            self._emit("event", name="checkpoint_failed", message=message, saved_step=write.step)
            self._world.warn(message)

    def _describe_failure(self, write: Write) -> str:
        whole = [path.name for path in self._folder.steps().values()]
        return (
            f"The checkpoint of step {write.step} could not be written in {self._folder.checkpoints}: {write.failure}. "
            + (f"The newest whole one is {whole[-1]}." if whole else "The run has no checkpoint yet.")
        )

    def close(self, *, at_once: bool) -> None:
        """Not collective, since other ranks may be gone. It finishes the write in progress, unless `at_once`."""
        write = self._writer.close(at_once=at_once) if self._writer else None
        if write is not None and write.failure is not None and not write.reported and self._world.is_main:
            warnings.warn(self._describe_failure(write), AbreastWarning, stacklevel=1)
