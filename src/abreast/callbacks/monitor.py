"""Following one column of the history, for callbacks that care about its best value."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from abreast.errors import SetupError, unknown_column, unknown_name

if TYPE_CHECKING:
    from abreast.run import Run


class Monitor:
    """With no `metric` it follows the loss: on the first validation loader, or else in training."""

    def __init__(self, metric: str | None, mode: str | None) -> None:
        if metric is not None and not isinstance(metric, str):
            raise TypeError(f'A metric is named by its column in the history, such as "val_loss", not by {metric!r}.')
        if mode is None and metric is not None and not metric.endswith("loss"):
            raise SetupError(f'Say whether {metric!r} should rise or fall: pass mode="max" or mode="min".')
        if mode not in (None, "min", "max"):
            raise unknown_name("mode", mode, ["min", "max"])
        self._metric, self.mode = metric, mode or "min"
        self._seen = False

    def name(self, run: Run) -> str:
        return self._metric or "_".join([*run.validation_names[:1], "loss"])

    def read(self, run: Run, validated: bool) -> float | None:
        """The value in the newest row. Only a row that was `validated`, or could not be, shows a name to be wrong."""
        name = self.name(run)
        if name in run.logs:
            self._seen = True
            return None if run.logs[name] is None else float(run.logs[name])
        if not self._seen and (validated or not run.validation_names):
            raise unknown_column(name, dict.fromkeys(column for row in [*run.history, run.logs] for column in row))
        return None

    def beats(self, value: float, best: float | None, margin: float = 0.0) -> bool:
        if not math.isfinite(value):
            return False
        return best is None or (value < best - margin if self.mode == "min" else value > best + margin)
