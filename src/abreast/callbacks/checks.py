"""Checking the Trainer's `callbacks`, before anything starts."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from abreast.callbacks.base import Callback, Logger
from abreast.callbacks.checkpointing import Checkpoint
from abreast.callbacks.gradients import Gradients
from abreast.callbacks.hyperparameters import Hyperparameters
from abreast.config import is_stateful
from abreast.errors import AbreastWarning, SetupError
from abreast.storage.paths import Location


def split_callbacks(given: Iterable[Any], run_dir: Location | None) -> tuple[list[Callback], list[Logger]]:
    if not isinstance(given, Iterable) or isinstance(given, (str, Mapping)):
        raise TypeError(f"`callbacks` must be a list, not a {type(given).__name__}. Write callbacks=[...].")
    callbacks, loggers = [], []
    for thing in given:
        if isinstance(thing, Callback):
            _check_events(thing)
            callbacks.append(thing)
        elif isinstance(thing, Logger):
            loggers.append(thing)
        else:
            raise TypeError(
                f"{thing!r} is in `callbacks`, which takes instances of abreast.callbacks.Callback or Logger."
            )
    if run_dir is None and not loggers and any(isinstance(c, Gradients) and c.form != "whole" for c in callbacks):
        raise SetupError("The Gradients callback reports to the loggers, and there is none. Add one, or a run_dir.")
    if run_dir is None and not loggers and any(isinstance(c, Hyperparameters) for c in callbacks):
        text = "The Hyperparameters callback does nothing without a logger. Add one, or a run_dir."
        warnings.warn(text, AbreastWarning, stacklevel=3)
    savers = sum(isinstance(callback, Checkpoint) for callback in callbacks)
    if savers > 1:
        raise SetupError(
            "There are several Checkpoint callbacks. Use one: it takes steps, epochs and minutes together."
        )
    if savers and run_dir is None:
        raise SetupError("The Checkpoint callback needs a place to save. Give the Trainer a run_dir.")
    return [Checkpoint(), *callbacks] if run_dir is not None and not savers else callbacks, loggers


def _check_events(callback: Callback) -> None:
    for name in dir(callback):
        if name.startswith("on_") and not hasattr(Callback, name) and callable(getattr(callback, name)):
            events = ", ".join(event for event in vars(Callback) if event.startswith("on_"))
            raise SetupError(f"{type(callback).__name__}.{name} would never be called. The events are: {events}.")
    if hasattr(callback, "state_dict") and not is_stateful(callback):
        raise TypeError(f"{type(callback).__name__} has state_dict but no load_state_dict. Add it.")
