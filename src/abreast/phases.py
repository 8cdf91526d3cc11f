"""`fit(new_data=...)`: telling data that the run has yet to begin from data that it was training on when it stopped.

A phase is the part of a run since such a call last began its data. The state records it, so the same call goes on
after a crash.
"""

from __future__ import annotations

from dataclasses import astuple
from typing import Any, NamedTuple

from abreast.data.feed import Feed
from abreast.data.wrappers import Data
from abreast.engine import Engine
from abreast.goal import Goal
from abreast.state import TrainState
from abreast.update.training_data import CONTENTS


class Choice(NamedTuple):
    refusal: str | None = None
    """Why the call trains nothing. Its data is then not opened, since it may not be the run's."""
    message: str | None = None
    cut_epoch: bool = False
    """Whether an unfinished epoch of the old data was ended."""


def choose_data(engine: Engine, data: Data, new_data: bool | str, goal: Goal, unsaved: bool) -> Choice:
    """Collective. If `data` is to begin, this takes the run to the start of an epoch, with no data.

    With `unsaved`, the call has the last one's checkpoint to write, even if it has nothing to train.
    """
    state, phase = engine.state, engine.state.phase
    just_begun = phase is not None and phase["step"] == state.step
    if phase and not unsaved and (goal.is_passed(state) or (just_begun and goal.is_reached(engine, None))):
        return _refuse(state, goal.describe_reached(state))  # a call for an earlier phase, in a script that runs again
    if not new_data:
        if phase and state.resumed:
            _warn_if_other(engine, engine.prepare_data(data), phase)
        return Choice()
    feed, name = engine.prepare_data(data), None if new_data is True else new_data
    now = {"name": name, "goal": list(astuple(goal)), **feed.traits()}
    if phase and (name == phase["name"] if name else _is_same(engine, feed, phase, now)):
        state.phase = {**phase, **now, "name": phase["name"]}
        return Choice(message=f"The data is the one that began after step {phase['step']}, and goes on where it was.")

    cut_epoch, started = state.batch > 0, state.step > 0
    if goal.is_reached(engine, None):
        return _refuse(state, goal.describe_reached(state))
    if cut_epoch and goal.epochs == state.epoch + 1:
        return _refuse(
            state,
            f"New data ends the unfinished epoch, which makes {goal.epochs} in all, so there is nothing to train. "
            "`epochs` is a total for the run: raise it to go on.",
        )
    ended = f" Epoch {state.epoch} ends after {state.batch} batches of the old data." if cut_epoch else ""
    engine.leave_data()
    state.phase, state.provisional = {"step": state.step, "epoch": state.epoch, **now}, False
    return Choice(None, f"The new data starts at its beginning.{ended}" if started else None, cut_epoch)


def _refuse(state: TrainState, reason: str) -> Choice:
    state.resumed = False  # as after any call that had nothing to train
    return Choice(reason)


def _warn_if_other(engine: Engine, feed: Feed, phase: dict[str, Any]) -> None:
    """A script that runs again may offer the old data, in a call that was stopped before it reached its total."""
    fits = feed.fingerprint().items() <= (engine.state.data_fingerprint or {}).items()  # else the resume refuses it
    if fits and _compare(engine.state, feed, phase, feed.traits()) is False:
        engine.world.warn(
            f"This data is not the one that began after step {phase['step']}, but goes on from that one's place. If "
            "this call is for an earlier part of the run, take it out. To start its data, pass new_data=True."
        )


def _is_same(engine: Engine, feed: Feed, phase: dict[str, Any], now: dict[str, Any]) -> bool:
    """Data that cannot be told apart is taken for the same, since starting it again after a crash would repeat it."""
    same = _compare(engine.state, feed, phase, now)
    if engine.world.size > 1:
        same = engine.world.broadcast_object(same)
    if same is None and now["goal"] != phase["goal"]:  # with the same totals, it is the same call again
        engine.world.warn(
            f"Nothing tells this data from the one that began after step {phase['step']}, so it goes on from that "
            'one\'s place. If it is other data, give it a name of its own, as in new_data="annealing".'
        )
    return same is not False


def _compare(state: TrainState, feed: Feed, phase: dict[str, Any], now: dict[str, Any]) -> bool | None:
    """Whether this is the run's data, or None if its samples cannot be compared."""
    if now["shards"] != phase["shards"]:  # each rank's part is then another
        return None
    fingerprint, contents = dict(state.data_fingerprint or {}), feed.contents()
    if contents not in fingerprint.pop(CONTENTS, [contents]) or fingerprint != feed.fingerprint():
        return False
    if any(now[key] != phase[key] for key in ("kind", "mix")):
        return False
    if contents:
        return True
    epoch = state.epoch - (state.batch == 0)  # the last one of which a batch was read
    if epoch < phase["epoch"]:
        return True  # none was, so it starts at its beginning either way
    return feed.begins_alike(epoch, state.stream_position, first=epoch == phase["epoch"])
