"""A run's length, as totals of epochs, steps and tokens."""

from __future__ import annotations

import math
from dataclasses import dataclass

from abreast.engine import Engine
from abreast.errors import CheckpointError, DataError, SetupError, check_count
from abreast.state import TrainState
from abreast.stats import Result

ROUNDING = 1e-6
"""The share of the goal that a total of fractional weights may lack, since its rounding depends on the cut."""
EMPTY_STEPS, EMPTY_STEPS_OF_A_STREAM = 100, 1000
"""How many steps in a row may add no token: at least so many, and with no length to go by."""


@dataclass(frozen=True)
class Goal:
    """The totals that `fit` was given. The first one reached ends the run."""

    epochs: int | None = None
    steps: int | None = None
    tokens: int | None = None

    @classmethod
    def of(cls, epochs: int | None, steps: int | None, tokens: float | None, has_data: bool = True) -> Goal:
        if not has_data and (epochs is not None or (steps is None and tokens is None)):
            raise SetupError(
                "`fit` got no training data, so it has no epochs. Pass the data first, as in fit(loader, epochs=3). "
                "Or, if the step makes its own inputs, give only the run's length in steps: fit(steps=1000)."
            )
        whole = int(tokens) if isinstance(tokens, float) and tokens.is_integer() else tokens
        given = {"epochs": epochs, "steps": steps, "tokens": whole}
        totals = {}
        for name, count in given.items():
            if count is not None:
                check_count(name, count)
                totals[name] = int(count)
        return cls(**totals) if totals else cls(epochs=1)

    def check_countable(self, state: TrainState) -> None:
        if self.tokens is not None and state.tokens.total is None:
            raise CheckpointError(
                "`tokens` is a total for the run, but this run began under a version of abreast that did not count "
                f"them, so it is not known how many its {state.step} steps had. Give its length in `steps` or `epochs`."
            )

    def is_reached(self, engine: Engine, length: int | None) -> bool:
        """An epoch's last step, which `length` tells, does not end the run until that epoch is closed."""
        state = engine.state
        if self.epochs is not None and state.epoch >= self.epochs:
            return True
        enough_steps = self.steps is not None and state.step >= self.steps
        return (enough_steps or (self.tokens is not None and self._covers(engine.tokens))) and state.batch != length

    def is_passed(self, state: TrainState) -> bool:
        """Whether the run has trained on beyond this goal, as it has under a later call of the same script."""
        return (
            state.step > (self.steps or math.inf)
            or (state.epoch, state.batch) > (self.epochs or math.inf, 0)
            or self._covers(state.tokens.before)
        )

    def _covers(self, total: float | None) -> bool:
        if self.tokens is None or total is None:
            return False
        return total >= (self.tokens if total.is_integer() else self.tokens * (1 - ROUNDING))

    def describe_reached(self, state: TrainState) -> str:
        done, names = f"{state.step} steps and {state.epoch} epochs", "`epochs` and `steps`"
        if self.tokens is not None:
            done, names = f"{state.tokens.total:,.0f} tokens in {done}", "`epochs`, `steps` and `tokens`"
        return (
            f"The run has already done {done}, so there is nothing to train. {names} are totals for the run: raise "
            "them to go on."
        )


class TokenCheck:
    """Notices, in one fit, steps that count something other than tokens, or that would never reach the goal."""

    def __init__(self, goal: Goal, engine: Engine) -> None:
        self._goal, self._engine, self._empty = goal, engine, 0

    def after_step(self, result: Result, length: int | None) -> None:
        goal, engine = self._goal, self._engine
        if goal.tokens is None:
            return
        self._empty = 0 if result.weight else self._empty + 1
        if result.weight and not engine.state.tokens.given:
            engine.world.warn(
                "The step gives no `weight`, so `tokens` counts samples. To count tokens, return "
                "abreast.Output(loss, weight=the number of tokens that the loss is a mean over)."
            )
        limit = EMPTY_STEPS_OF_A_STREAM if length is None else max(length, EMPTY_STEPS)
        if self._empty >= limit and goal.steps is None and goal.epochs is None:
            raise DataError(
                f"The last {self._empty} steps had weight 0, so the run may never reach tokens={goal.tokens}. Look at "
                "`Output.weight` and at the data's labels. If such a stretch is meant, also give `steps` or `epochs`."
            )
