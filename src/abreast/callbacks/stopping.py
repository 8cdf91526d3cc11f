"""Ending a run that no longer improves."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from abreast.callbacks.base import Callback
from abreast.callbacks.monitor import Monitor
from abreast.checkpoint.encoding import identity
from abreast.errors import check_count
from abreast.model import Model

if TYPE_CHECKING:
    from abreast.run import Run


class EarlyStopping(Callback):
    """Stops once `patience` values of `metric` in a row have not beaten the best by more than `min_delta`.

    Args:
        metric: A column of the history. By default it is the validation loss, or without validation the training loss.
        mode: "min" or "max". A loss needs none.
        patience: How many values in a row may bring no gain.
        min_delta: The least change that counts as a gain.
        restore_best: Whether `fit` ends with the best weights.

    Attributes:
        best: The metric's best value so far, or None.
        best_step: The step at which it was reached.
    """

    lightweight = True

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
        self._monitor = Monitor(metric, mode)
        self._patience, self._min_delta, self._restore_best = patience, float(min_delta), restore_best
        self._state, self._trained = _fresh(), False

    @property
    def best(self) -> float | None:
        """The metric's best value so far."""
        return self._state["best"]

    @property
    def best_step(self) -> int | None:
        """The step at which it was reached."""
        return self._state["best_step"]

    @property
    def followed_column(self) -> str | None:
        """Internal: an emergency checkpoint must not make this column inexact."""
        return (self._state["watching"] or [None])[0]

    def state_dict(self) -> dict[str, Any]:
        return dict(self._state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._state = _fresh() | dict(state)

    def on_fit_start(self, run: Run) -> None:
        self._trained = True
        watching = [self._monitor.name(run), self._monitor.mode]
        if run.step == 0 or self._state["watching"] != watching:
            self._state = _fresh() | {"watching": watching}
        if self._state["waited"] >= self._patience:
            run.world.warn(f"This run has already stopped early: {self._reason()}. Raise patience to go on.")
            run.stop(self._reason())
        elif self._state.pop("restored", False) and self.holds_best(run):
            run.world.warn(
                f"restore_best has put the weights of step {self.best_step} in the model, and training goes on from "
                f"them with the optimizer of step {run.step}, so this is not the unbroken run. To go on from the last "
                "weights, give the Trainer a run_dir and pass resume=True."
            )

    def holds_best(self, run: Run) -> bool:
        """Whether the model has the best weights, and those are not the last step's."""
        if (best := self._state["weights"]) is None or self.best_step == run.step:
            return False
        with _in_modes(run, self._state.get("in eval mode")):
            now = run.engine.weights()
            dense = [key for key, value in best.items() if _is_dense(value)]
            return all(_is_dense(now.get(key)) and now[key].cpu().equal(best[key]) for key in dense)

    def undo_restore(self, run: Run, last: Mapping[str, Any]) -> None:
        """Takes the weights of the `last` checkpoint, if the model still has the best ones that the fit ended with."""
        if self._state.pop("restored", False) and self.holds_best(run):
            _load(run, last)

    def on_validation_end(self, run: Run) -> None:
        if run.status == "running":  # else this row is dropped if the run goes on, and must not use up patience
            self._judge(run, validated=True)

    def on_epoch_end(self, run: Run) -> None:
        self._judge(run, validated=False)

    def _judge(self, run: Run, validated: bool) -> None:
        state, value = self._state, self._monitor.read(run, validated)
        if value is None or state["judged_step"] == run.step:  # an epoch's validation and its end share a row
            return
        state["judged_step"] = run.step
        state["waited"] = 0 if self._monitor.beats(value, state["mark"], self._min_delta) else state["waited"] + 1
        if state["waited"] == 0:
            state["mark"] = value
        if self._monitor.beats(value, state["best"]):
            state |= {"best": value, "best_step": run.step, "weights": None, "average": None}
            if self._restore_best:
                state["weights"], state["in eval mode"] = _copies(run.engine.weights()), Model(run.model).in_eval_mode()
                state["average"] = _copies(run.engine.weights(average=True))  # what a validation measures, if any
        if state["waited"] >= self._patience:
            run.stop(self._reason())

    def _reason(self) -> str:
        state = self._state
        best = "" if self.best is None else f"; its best was {self.best:.6g}, at step {self.best_step}"
        by = f" by more than {self._min_delta:g}," if self._min_delta else ""
        return f"{state['watching'][0]} has not improved{by} {state['waited']} times in a row{best}"

    def on_fit_end(self, run: Run) -> None:
        if run.status != "interrupted" and self._restore(run):
            run.emit("event", name="restore_best", message=f"Restored the best weights, of step {self.best_step}.")

    def teardown(self, run: Run, stage: str) -> None:
        if run.status == "finished" and not self._trained:  # a fit with nothing left to train ends as the last one did
            self._restore(run)
        self._trained = False

    def _restore(self, run: Run) -> bool:
        state = self._state
        if not self._restore_best or self.best is None:
            return False
        # A run that ends in the middle of an epoch is measured once more, and may be at its best just then.
        last = run.logs.get(state["watching"][0])
        if last is not None and self._monitor.beats(last, self.best):
            return False
        if state["weights"] is None:
            run.world.warn(f"The weights of step {self.best_step} cannot be restored: restore_best was off back then.")
            return False
        _load(run, state)
        state["restored"] = True  # after the last checkpoint, which holds the last weights
        return True


@contextmanager
def _in_modes(run: Run, in_eval_mode: Any) -> Iterator[None]:
    """A layer's weights may depend on its mode."""
    model = Model(run.model)
    with model.keeping_modes():
        if in_eval_mode is not None:
            model.set_modes(model.modes_with(in_eval_mode))
        yield


def _load(run: Run, saved: Mapping[str, Any]) -> None:
    with _in_modes(run, saved.get("in eval mode")):
        run.engine.load_weights(saved["weights"])
    run.engine.load_weights(saved["average"], average=True)


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and not is_lazy(value) and value.layout is torch.strided


def _fresh() -> dict[str, Any]:
    # "mark" is the last value that counted as an improvement. Smaller gains move "best" but not the mark.
    return dict.fromkeys(["watching", "best", "best_step", "mark", "judged_step", "weights", "average"]) | {"waited": 0}


def _copies(values: dict[str, Any]) -> dict[str, Any]:
    """Replaces each value with a copy on the host. Tied ones stay tied."""
    first: dict[Hashable, str] = {}
    firsts = {key: first.setdefault(identity(value), key) for key, value in values.items() if _is_dense(value)}
    for key, value in values.items():
        if firsts.get(key, key) != key:
            values[key] = values[firsts[key]]
        else:
            is_plain = isinstance(value, Tensor) and not is_lazy(value)
            values[key] = value.detach().to("cpu", copy=True) if is_plain else copy.deepcopy(value)
    return values
