"""Checking the Trainer's own arguments, before anything starts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from abreast.callbacks.base import Callback, Logger
from abreast.callbacks.checkpointing import Checkpoint
from abreast.callbacks.gradients import Gradients
from abreast.data.feed import check_data
from abreast.errors import SetupError, check_count
from abreast.fitting.building import Given
from abreast.fitting.keeping import keeps_state
from abreast.fitting.loop import Goal
from abreast.launcher import Plan
from abreast.update.recipe import Settings


def sort_callbacks(given: Iterable[Any], run_dir: Path | None) -> tuple[list[Callback], list[Logger]]:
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
    if run_dir is None and not loggers and any(isinstance(c, Gradients) and c._form != "whole" for c in callbacks):
        raise SetupError("The Gradients callback reports to the loggers, and there is none. Add one, or a run_dir.")
    savers = sum(isinstance(callback, Checkpoint) for callback in callbacks)
    if savers > 1:
        raise SetupError(
            "There are several Checkpoint callbacks. Use one: it takes steps, epochs and minutes together."
        )
    if savers and run_dir is None:
        raise SetupError("The Checkpoint callback needs a place to save. Give the Trainer a run_dir.")
    return [*callbacks, Checkpoint()] if run_dir is not None and not savers else callbacks, loggers


def _check_events(callback: Callback) -> None:
    for name in dir(callback):
        if name.startswith("on_") and not hasattr(Callback, name) and callable(getattr(callback, name)):
            events = ", ".join(event for event in vars(Callback) if event.startswith("on_"))
            raise SetupError(f"{type(callback).__name__}.{name} would never be called. The events are: {events}.")
    if hasattr(callback, "state_dict") and not keeps_state(callback):
        raise TypeError(f"{type(callback).__name__} has state_dict but no load_state_dict. Add it.")


def checked_stateful(stateful: Mapping[str, Any] | None) -> dict[str, Any]:
    if stateful is not None and not isinstance(stateful, Mapping):
        raise TypeError(f'`stateful` must be a dict such as {{"buffer": replay}}, not a {type(stateful).__name__}.')
    for name, thing in (stateful or {}).items():
        if not keeps_state(thing):
            raise TypeError(f"stateful[{name!r}] needs the methods state_dict and load_state_dict.")
    return dict(stateful or {})


def check_restarts(restarts: int, run_dir: Path | None, plan: Plan) -> None:
    check_count("restarts", restarts, least=0)
    if restarts and run_dir is None:
        raise SetupError("`restarts` continues from the last checkpoint, so it needs a run_dir.")
    if restarts and not plan.starts:
        raise SetupError(
            "`restarts` applies to workers that the Trainer starts, and here it starts none. Leave it out, and run the "
            "script with `abreast run --restarts N` or torchrun's --max-restarts."
        )


def check_can_train(settings: Settings, given: Given, resume: bool, run_dir: Path | None) -> None:
    if given.optimizer is None or not settings.steps:
        raise SetupError("`fit` needs an optimizer and a step: Trainer(model, optimizer, step).")
    if not isinstance(resume, bool):
        raise TypeError(f"`resume` is True or False, not {resume!r}. The folder to resume is the Trainer's run_dir.")
    if resume and run_dir is None:
        raise SetupError("resume=True needs the folder of the run. Give the Trainer a run_dir.")


def checked_goal(
    val: Any, epochs: int | None, steps: int | None, validate_every: int | None, trial_batches: int
) -> tuple[Goal, dict[str, Any]]:
    """Also the validation loaders, by the prefix of their columns."""
    for name, count in (("epochs", epochs), ("steps", steps), ("validate_every", validate_every)):
        if count is not None:
            check_count(name, count)
    check_count("trial_batches", trial_batches, least=0)
    if epochs is None and steps is None:
        epochs = 1
    loaders = {} if val is None else dict(val) if isinstance(val, Mapping) else {"val": val}
    if not loaders and (validate_every or trial_batches):
        raise SetupError("`validate_every` and `trial_batches` need validation data: fit(train, val, ...).")
    if strangers := [name for name in loaders if not isinstance(name, str) or not name]:
        raise SetupError(f"Validation loaders are named by text, not by {strangers[0]!r}.")
    return Goal(epochs, steps, validate_every, trial_batches), loaders


def check_loaders(train: Any, loaders: Mapping[str, Any], goal: Goal, epochs_left: int | None) -> None:
    check_data(train, epochs_left)
    for data in loaders.values():
        check_data(data, 2 if goal.validate_every or goal.trial_batches else epochs_left)
