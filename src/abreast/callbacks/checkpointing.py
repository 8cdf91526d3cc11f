"""When to save a checkpoint, and which to keep."""

from __future__ import annotations

import math
import time
from typing import TYPE_CHECKING

from abreast.callbacks.base import Callback
from abreast.callbacks.monitor import Monitor
from abreast.errors import SetupError, check_count

if TYPE_CHECKING:
    from abreast.run import Run

DEFAULT_MINUTES, MINUTES_WITHOUT_EPOCHS = 15.0, 1.0


class Checkpoint(Callback):
    """Saves the run in `run_dir/checkpoints`, in the background, and always when `fit` ends or is interrupted.

    With none of `every`, `epochs` and `minutes`, it saves after each epoch and every 15 minutes. A fit with no
    data has no epochs, and saves every minute.

    Args:
        every: Saves once in so many steps.
        epochs: Saves once in so many epochs.
        minutes: Saves once in so many minutes.
        keep: How many of the newest checkpoints are kept; None keeps all.
        best: The column of the history whose best step is kept as `checkpoints/best`. True is the loss, False is none.
        mode: "min" or "max". A loss needs none.
        frozen: If False, frozen weights that training has not changed are left out, such as the base of an adapter.
            A resume then needs the script to load the same ones, and checks their fingerprints.
    """

    lightweight = True

    def __init__(
        self,
        every: int | None = None,
        *,
        epochs: int | None = None,
        minutes: float | None = None,
        keep: int | None = 3,
        best: str | bool = True,
        mode: str | None = None,
        frozen: bool = True,
    ) -> None:
        for name, count in {"every": every, "epochs": epochs, "keep": keep}.items():
            if count is not None:
                check_count(name, count)
        if minutes is not None and not (isinstance(minutes, (int, float)) and minutes > 0):
            raise ValueError(f"minutes must be a number above 0, not {minutes!r}.")
        if mode is not None and not best:
            raise SetupError(f"mode={mode!r} has no use with best={best!r}. Name a metric as best, or leave mode out.")
        if not isinstance(frozen, bool):
            raise TypeError(f"`frozen` is True or False, not {frozen!r}.")
        self._frozen, self.follows_loss = frozen, best is True  # the latter is for the Lightning adapter
        self._by_default = every is None and epochs is None and minutes is None
        self._every, self._epochs, self._minutes, self._keep = every, epochs, minutes, keep
        self._monitor = Monitor(None if best is True else best, mode) if best else None
        self.followed_column = best if isinstance(best, str) else None  # an emergency checkpoint must keep it exact
        self._saved_step: int | None = None
        self._saved_at = math.inf

    def setup(self, run: Run, stage: str) -> None:
        if stage == "fit" and not self._frozen:
            run.leave_out_frozen()

    def on_fit_start(self, run: Run) -> None:
        if self._by_default:
            self._epochs, self._minutes = (1, DEFAULT_MINUTES) if run.has_epochs else (None, MINUTES_WITHOUT_EPOCHS)
        run.save_every(steps=self._every, epochs=self._epochs)
        if self._monitor is None:
            run.keep(self._keep)
        else:
            run.keep(self._keep, best=self._monitor.name(run), mode=self._monitor.mode)
        self._saved_step, self._saved_at = run.saved_step, time.monotonic()

    def on_step_start(self, run: Run) -> None:
        if run.saved_step != self._saved_step:
            self._saved_step, self._saved_at = run.saved_step, time.monotonic()

    def on_step_end(self, run: Run) -> None:
        now = time.monotonic()
        if self._minutes is not None and run.world.is_main and now - self._saved_at >= self._minutes * 60:
            self._saved_at = now
            run.save()  # clocks differ, so rank 0 reads its own and the others follow
