"""Ending a run that no longer improves."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from abreast.callbacks.base import Callback
from abreast.callbacks.watching import Watch
from abreast.errors import check_count

if TYPE_CHECKING:
    from abreast.fitting.run import Run


class EarlyStopping(Callback):
    """Stops once `patience` values of `metric` in a row have not beaten the best by more than `min_delta`.

    `metric` is a column of the history; by default the validation loss, or the training loss if there is no
    validation. `mode` is "min" or "max", except for a loss. With `restore_best`, `fit` ends with the best weights.
    """

    def __init__(
        self,
        metric: str | None = None,
        *,
        mode: str | None = None,
        patience: int = 3,
        min_delta: float = 0.0,
        restore_best: bool = False,
    ) -> None:
        check_count("patience", patience)
        if not isinstance(min_delta, (int, float)) or not min_delta >= 0:
            raise ValueError(f"min_delta must be a number of at least 0, not {min_delta!r}.")
        self._watch = Watch(metric, mode)
        self._patience, self._min_delta, self._restore_best = patience, float(min_delta), restore_best
        self._state = _fresh()

    @property
    def best(self) -> float | None:
        """The metric's best value so far."""
        return self._state["best"]

    @property
    def best_step(self) -> int | None:
        return self._state["best_step"]

    def state_dict(self) -> dict[str, Any]:
        return dict(self._state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._state = _fresh() | dict(state)

    def on_fit_start(self, run: Run) -> None:
        watching = [self._watch.name(run), self._watch.mode]
        if run.step == 0 or self._state["watching"] != watching:
            self._state = _fresh() | {"watching": watching}
        if self._state["waited"] >= self._patience:
            run.world.warn(f"This run has already stopped early: {self._reason()}. Raise patience to go on.")
            run.stop(self._reason())

    def on_validation_end(self, run: Run) -> None:
        self._judge(run)

    def on_epoch_end(self, run: Run) -> None:
        self._judge(run)

    def _judge(self, run: Run) -> None:
        state, value = self._state, self._watch.read(run)
        if value is None or state["judged_step"] == run.step:  # an epoch's validation and its end share a row
            return
        state["judged_step"] = run.step
        state["waited"] = 0 if self._watch.beats(value, state["mark"], self._min_delta) else state["waited"] + 1
        if state["waited"] == 0:
            state["mark"] = value
        if self._watch.beats(value, state["best"]):
            state |= {"best": value, "best_step": run.step, "weights": None, "average": None}
            if self._restore_best:
                state["weights"] = _copies(run, run.engine._recipe.model.weights())
                state["average"] = _copies(run, _average(run))
        if state["waited"] >= self._patience:
            run.stop(self._reason())

    def _reason(self) -> str:
        state = self._state
        best = "" if self.best is None else f"; its best was {self.best:.6g}, at step {self.best_step}"
        return f"{state['watching'][0]} has not improved {state['waited']} times in a row{best}"

    def on_fit_end(self, run: Run) -> None:
        if run._status != "interrupted" and self._restore(run):
            run.emit("event", name="restore_best", message=f"Restored the best weights, of step {self.best_step}.")

    def _restore(self, run: Run) -> bool:
        """Also called by a `fit` that has nothing left to train, so that it ends as the one before did."""
        state = self._state
        if not self._restore_best or self.best is None:
            return False
        # A run that ends in the middle of an epoch is measured once more, and may be at its best just then.
        last = run.logs.get(state["watching"][0]) if run._provisional else None
        if last is not None and self._watch.beats(last, self.best):
            return False
        if state["weights"] is None:
            run.world.warn(f"The weights of step {self.best_step} cannot be restored: restore_best was off back then.")
            return False
        run.engine.load_weights(state["weights"])
        for key, average in _average(run).items():
            if key in state["average"]:
                average.copy_(run.engine._rig.replica.part(state["average"][key], average))
        return True


def _fresh() -> dict[str, Any]:
    # "mark" is the last value that counted as an improvement. Smaller gains move "best" but not the mark.
    return dict.fromkeys(["watching", "best", "best_step", "mark", "judged_step", "weights", "average"]) | {"waited": 0}


def _average(run: Run) -> dict[str, Tensor]:
    """The live averaged weights, which are what a validation measures if there are any."""
    average = run.engine._recipe.settings.average
    return average.weights() if average else {}


def _copies(run: Run, values: Mapping[str, Any]) -> dict[str, Any]:
    """Collective: whole copies on the host, one at a time so that a sharded model never fills the device."""

    def copy_of(value: Any) -> Any:
        if not isinstance(value, Tensor) or is_lazy(value):
            return copy.deepcopy(value)
        return run.engine._rig.replica.whole(value).detach().to("cpu", copy=True)

    return {key: copy_of(value) for key, value in values.items()}
