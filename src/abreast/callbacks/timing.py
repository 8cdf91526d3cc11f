"""A limit on a run's time."""

from __future__ import annotations

import math
from numbers import Real
from time import perf_counter
from typing import TYPE_CHECKING

from abreast.callbacks.base import Callback
from abreast.callbacks.formatting import duration

if TYPE_CHECKING:
    from abreast.run import Run


class TimeLimit(Callback):
    """Stops the run, on all ranks at the same step, once it has trained for this long.

    Like `epochs` and `steps` the limit is a total for the run, so time before a resume counts.

    Args:
        hours, minutes, seconds: They add up to the limit.
        each_fit: Whether the clock starts again at every call of `fit`, as a cluster's limit on a job does.
    """

    lightweight = True

    def __init__(self, *, hours: float = 0, minutes: float = 0, seconds: float = 0, each_fit: bool = False) -> None:
        given = (hours, minutes, seconds)
        if not all(isinstance(part, Real) and 0 <= part < math.inf for part in given) or not any(given):
            raise ValueError(
                f"TimeLimit needs a time above 0, such as TimeLimit(hours=2), not {hours=}, {minutes=}, {seconds=}."
            )
        self._limit = 3600 * hours + 60 * minutes + seconds
        self._each_fit = each_fit
        self._spent = 0.0
        self._ticked = 0.0

    def on_fit_start(self, run: Run) -> None:
        if self._each_fit or run.step == 0:
            self._spent = 0.0
        self._ticked = perf_counter()
        self._tick(run)

    def on_step_end(self, run: Run) -> None:
        self._tick(run)

    def on_epoch_end(self, run: Run) -> None:
        self._tick(run)

    def _tick(self, run: Run) -> None:
        now = perf_counter()
        self._spent, self._ticked = self._spent + now - self._ticked, now
        if self._spent >= self._limit and run.world.is_main:  # rank 0's clock is the one that is saved
            run.stop(f"The time limit of {duration(self._limit)} is reached.")

    def state_dict(self) -> dict[str, float]:
        return {"seconds": self._spent}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self._spent = state["seconds"]
