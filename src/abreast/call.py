"""One call of `fit`, `evaluate` or `predict`: its arguments, their checks, and its outcome."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal

from abreast.data.feed import check_data
from abreast.data.wrappers import Data
from abreast.emergency import Destination
from abreast.errors import AbreastWarning, CheckpointError, SetupError, check_count
from abreast.goal import Goal
from abreast.state import TrainState
from abreast.tasks import Step
from abreast.update.evaluation import check_loaders
from abreast.update.no_data import NoData


@dataclass
class Outcome:
    value: Any = None
    """What `evaluate` or `predict` returns."""
    signal: int = 0
    failed_save: CheckpointError | None = None
    """Raised in the caller once it has the weights, so that a full disk loses nothing."""
    state: dict[str, Any] | None = None
    """The `state_dict` that a worker hands back."""


@dataclass
class Call:
    """The arguments of `fit`, `evaluate` or `predict`, and what came of it."""

    stage: Literal["fit", "evaluate", "predict"]
    data: Data
    fn: Step | None = None
    val: Mapping[str, Data] = field(default_factory=dict)
    goal: Goal = field(default_factory=Goal)
    resume: bool = False
    validate_every: int | None = None
    trial_batches: int = 0
    new_data: bool | str = False
    validate_every_epochs: int = 1
    streams: bool = False
    """Whether `predict` delivers each batch's results to the caller."""
    seed: int | None = None
    """That of `predict`."""
    plan: str = ""
    """The start-up line."""
    listening: bool = False
    """Whether a logger or the progress display wants records."""
    destination: Destination | None = None
    """Where `fit` saves after a failure."""
    unsaved: bool = False
    """Whether the state is ahead of the checkpoints, since the call before could not write its last one."""
    outcome: Outcome = field(default_factory=Outcome)
    after_first_step: Callable[[], None] | None = None
    ending: Callable[[], AbstractContextManager[None]] = nullcontext
    """Goes around the callbacks that follow training. A worker keeps their error until it has handed back."""

    @property
    def has_epochs(self) -> bool:
        """A fit with no data is one epoch that never ends."""
        return not isinstance(self.data, NoData)


def check_fit(call: Call, state: TrainState, has_optimizer: bool) -> None:
    if call.validate_every is not None:
        check_count("validate_every", call.validate_every)
    check_count("trial_batches", call.trial_batches, least=0)
    check_count("validate_every_epochs", call.validate_every_epochs)
    validates_by_steps = call.validate_every and call.has_epochs  # else it only adds rows
    if not call.val and (validates_by_steps or call.trial_batches or call.validate_every_epochs > 1):
        raise SetupError(
            "`validate_every`, `validate_every_epochs` and `trial_batches` need validation data: fit(train, val, ...)."
        )
    if (epochs := call.goal.epochs) and epochs < call.validate_every_epochs and not call.validate_every:
        text = f"validate_every_epochs is above epochs={epochs}, so no epoch of this fit is validated. Lower it."
        warnings.warn(text, AbreastWarning, stacklevel=3)
    check_validation(call, state)
    # A resume, or a total of steps or tokens, may leave fewer epochs to run than were asked for.
    goal, done = call.goal, state.epoch
    left = None if call.resume or goal.steps or goal.tokens or not goal.epochs else max(goal.epochs - done, 1)
    check_data(call.data, left)
    for data in call.val.values():
        check_data(data, 2 if call.validate_every or call.trial_batches else left, training=False)
    if not (has_optimizer and state.config.steps):
        raise SetupError("`fit` needs an optimizer and a step: Trainer(model, optimizer, step).")
    if not isinstance(call.resume, bool):
        raise TypeError(
            f"`resume` is True or False, not {call.resume!r}. The folder to resume is the Trainer's run_dir."
        )
    if not isinstance(call.new_data, (bool, str)) or call.new_data == "":
        raise TypeError(f"`new_data` is True, False or a name, not {call.new_data!r}. The data itself is `train`.")
    if call.new_data and not call.resume:
        raise SetupError("`new_data` says how to resume a run, so it needs resume=True. Add that, or leave it out.")
    if call.resume and state.config.run_dir is None:
        raise SetupError("resume=True needs the folder of the run. Give the Trainer a run_dir.")


def check_validation(call: Call, state: TrainState) -> None:
    check_loaders(call.val)
    state.config.eval_steps_are_by_loader(call.val, state.optimizers if state.attached else ())
