"""A `fit` with no data never ends an epoch. This refuses what would wait for one in vain."""

from __future__ import annotations

from typing import cast

from abreast.call import Call
from abreast.callbacks.base import Callback
from abreast.callbacks.stopping import EarlyStopping
from abreast.engine import Engine
from abreast.errors import SetupError
from abreast.optim.schedules import OnMetric, follows_steps

NO_EPOCHS = "A fit with no data has no epochs"


def check_needs_no_epochs(engine: Engine, call: Call) -> None:
    schedules, callbacks = engine.state.schedules.values(), engine.state.config.callbacks
    if call.validate_every_epochs != 1:
        raise SetupError(f"{NO_EPOCHS}, so `validate_every_epochs` has no use. Give `validate_every`, in steps.")
    if not all(isinstance(schedule, OnMetric) or follows_steps(schedule) for schedule in schedules):
        raise SetupError(
            f"{NO_EPOCHS}, so a scheduler that counts them would never step. Pass it without PerEpoch, so that it "
            "steps after each optimizer step. One of timm's needs t_in_epochs=False."
        )
    for follower in () if call.validate_every else (*schedules, *callbacks):
        if isinstance(follower, (OnMetric, EarlyStopping)):
            raise SetupError(
                f"{NO_EPOCHS}, so {type(follower).__name__} would never get a value. Pass validate_every=N, which "
                "adds a row to the history once in N steps, with or without validation data."
            )
    for callback in callbacks:
        home = getattr(cast(Callback, callback).on_epoch_end, "__module__", None)
        if not str(home).startswith("abreast."):  # the built-in callbacks work without it
            engine.world.warn(
                f"{NO_EPOCHS}, so {type(callback).__name__}.on_epoch_end is never called. Use on_step_end, or "
                "on_logs with `validate_every`."
            )
