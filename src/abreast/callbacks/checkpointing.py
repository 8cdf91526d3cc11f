"""When to save a checkpoint, and which to keep."""

from __future__ import annotations

import sys
import time
import warnings
from typing import TYPE_CHECKING, Any

from abreast.callbacks.base import Callback
from abreast.callbacks.watching import Watch
from abreast.checkpoint.folder import BEST, RunFolder, step_name
from abreast.checkpoint.manifest import Damaged, verify
from abreast.checkpoint.together import together
from abreast.checkpoint.writing import Write, Writer
from abreast.errors import AbreastWarning, CheckpointError, SetupError, check_count

if TYPE_CHECKING:
    from abreast.fitting.run import Run

DEFAULT_MINUTES = 15.0


class Checkpoint(Callback):
    """Saves the run in `run_dir/checkpoints`, in the background, and always when `fit` ends or is interrupted.

    It saves `every` so many steps, `epochs` and `minutes`, whichever are given; with none, after each epoch and
    every 15 minutes. The last `keep` are kept (None keeps all). The best so far is kept as `checkpoints/best`:
    `best` is a column of the history, True for the loss, or False. `mode` is "min" or "max", except for a loss.
    """

    def __init__(
        self,
        every: int | None = None,
        *,
        epochs: int | None = None,
        minutes: float | None = None,
        keep: int | None = 3,
        best: str | bool = True,
        mode: str | None = None,
    ) -> None:
        for name, count in {"every": every, "epochs": epochs, "keep": keep}.items():
            if count is not None:
                check_count(name, count)
        if minutes is not None and not (isinstance(minutes, (int, float)) and minutes > 0):
            raise ValueError(f"minutes must be a number above 0, not {minutes!r}.")
        if mode is not None and not best:
            raise SetupError(f"mode={mode!r} has no use with best={best!r}. Name a metric as best, or leave mode out.")
        if every is None and epochs is None and minutes is None:
            epochs, minutes = 1, DEFAULT_MINUTES
        self._every, self._epochs, self._minutes, self._keep = every, epochs, minutes, keep
        self._watch = Watch(None if best is True else best, mode) if best else None
        self._best_was_named = isinstance(best, str)
        self._writer: Writer | None = None

    def on_fit_start(self, run: Run) -> None:
        assert run.run_dir is not None
        self._folder = RunFolder(run.run_dir)
        self._writer = Writer(self._folder, run.world, keep=self._keep)
        self._best, on_disk = together(run.world, lambda: self._look(run), here=run.world.is_main)[0]
        self._best_before = self._best
        self._saved = _moment(run) if on_disk else None
        self._rehearsed = False
        self._clock = time.monotonic()

    def _look(self, run: Run) -> tuple[float | None, bool]:
        """The score to beat, which is read from the disk since only what is there counts, and if this step is saved."""
        best, path = None, self._folder.checkpoints / BEST
        if self._watch is not None and path.exists():
            try:
                score = verify(path).get("score") or {}
                if (score.get("metric"), score.get("mode")) == (self._watch.name(run), self._watch.mode):
                    best = score["value"]
            except Damaged as error:
                run.world.warn(f"{error} It is now called {self._folder.set_aside(path).name}.")
        return best, run.step in self._folder.steps()

    def on_step_end(self, run: Run) -> None:
        # Clocks differ, so rank 0 reads its own and the others follow.
        if self._minutes is not None and run.world.is_main and time.monotonic() - self._clock >= self._minutes * 60:
            self._clock = time.monotonic()
            run.save()

    def _at_boundary(self, run: Run, kind: str) -> None:
        """Called on all ranks whenever a snapshot would be consistent: after a "step" or "epoch", and at the "end"."""
        writer = self._writer
        assert writer is not None
        if writer.write is not None and writer.write.thread is not None and not writer.write.thread.is_alive():
            self._report(run, writer.write)
        score = self._score(run)
        due = kind == "end" or run._save_wanted or self._is_due(run, kind)
        if due or (score is not None and self._beats(score)):
            self._wait(run)  # a write that failed changes both answers below
            names = [step_name(run.step)] if due and (self._saved != _moment(run) or run._save_wanted) else []
            self._save(run, [*names, BEST] if score is not None and self._beats(score) else names, score)
        elif not self._rehearsed:  # state that cannot be stored should show after one step, not after hours
            writer.rehearse(run._snapshot())
        self._rehearsed = True
        if kind == "end" and (failure := self._wait(run, last=True)):
            raise CheckpointError(failure)

    def _is_due(self, run: Run, kind: str) -> bool:
        by_steps = self._every is not None and run.step % self._every == 0
        return by_steps or (kind == "epoch" and self._epochs is not None and run.epoch % self._epochs == 0)

    def _score(self, run: Run) -> dict[str, Any] | None:
        if self._watch is None or not run._validated:
            return None
        value = self._watch.read(run, required=self._best_was_named)
        if value is None or not self._watch.beats(value, None):
            return None
        return {"metric": self._watch.name(run), "mode": self._watch.mode, "value": value}

    def _beats(self, score: dict[str, Any]) -> bool:
        return self._watch is not None and self._watch.beats(score["value"], self._best)

    def _save(self, run: Run, names: list[str], score: dict[str, Any] | None) -> None:
        assert self._writer is not None
        if not names:
            return
        self._writer.start(run._snapshot(), names, score=score, ties=_ties(run))
        self._best_before = self._best
        if score is not None and BEST in names:
            self._best = score["value"]
        if names[0] != BEST:
            self._saved, self._clock = _moment(run), time.monotonic()

    def _wait(self, run: Run, *, last: bool = False) -> str | None:
        """Collective: waits for the write in progress, and says what went wrong with it."""
        assert self._writer is not None
        write = self._writer.wait()
        if write is None:
            return None
        if write.failure is not None:
            self._best, self._saved = self._best_before, None
        if last and write.failure is not None:
            return self._describe_failure(write)
        self._report(run, write)
        return None

    def _report(self, run: Run, write: Write) -> None:
        if write.reported or not run.world.is_main:
            return
        write.reported = True
        if write.failure is None:
            run.emit("event", name="checkpoint", message=f"Saved {' and '.join(write.names)}.", saved_step=write.step)
        else:
            message = f"{self._describe_failure(write)} Training goes on, and the next save tries again."
            run.emit("event", name="checkpoint_failed", message=message, saved_step=write.step)
            run.world.warn(message)

    def _describe_failure(self, write: Write) -> str:
        whole = [path.name for path in self._folder.steps().values()]
        return (
            f"The checkpoint of step {write.step} could not be written in {self._folder.checkpoints}: {write.failure}. "
            + (f"The newest whole one is {whole[-1]}." if whole else "The run has no checkpoint yet.")
        )

    def teardown(self, run: Run, stage: str) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            write = writer.close(at_once=isinstance(sys.exc_info()[1], KeyboardInterrupt))
            if write is not None and write.failure is not None and not write.reported and run.world.is_main:
                warnings.warn(self._describe_failure(write), AbreastWarning, stacklevel=1)


def _ties(run: Run) -> dict[str, str]:
    """For each further key of a tied parameter, its first."""
    model, first = run.engine._recipe.model, dict[int, str]()
    named = [(model.plain_key(key), id(value)) for key, value in model.module.named_parameters(remove_duplicate=False)]
    return {key: first[identity] for key, identity in named if first.setdefault(identity, key) != key}


def _moment(run: Run) -> tuple[int, int, int]:
    """One step can be saved twice, since the epoch's end and a validation come after it."""
    return run.step, run.epoch, len(run.history)
