"""Calling the callbacks' methods for the events of a call, on one rank."""

from __future__ import annotations

from typing import Any, cast

from torch import nn

from abreast.callbacks.base import Callback
from abreast.emergency.rewind import Rewind
from abreast.output import CALLBACKS
from abreast.rng import seed_all
from abreast.run import Run, SyncFlags

EVENTS = [name for name, value in vars(Callback).items() if callable(value)]  # an event's place is part of its seed
STEP_EVENTS = {"on_step_start", "on_gradients", "on_step_end"}
MEASURING = {"on_step_end", "on_logs", "on_validation_end", "on_epoch_end"}
"""The events in which a callback calls `model.eval()` to measure the model, rather than to train it so."""


class Hooks:
    def __init__(self, run: Run, flags: SyncFlags) -> None:
        self._run, self._flags, self._state, self._world = run, flags, run.engine.state, run.world
        callbacks = cast(list[Callback], self._state.config.callbacks)
        self.of = {event: [each for each in callbacks if _overrides(each, event)] for event in EVENTS}
        """The callbacks that have a method, by event."""
        strict = {event: [each for each in hooks if not _is_lightweight(each)] for event, hooks in self.of.items()}
        self.strict = {event: hooks for event, hooks in strict.items() if hooks}
        """Those that are not lightweight, and so may draw random numbers or change the state."""
        self.rewind: Rewind | None = None
        self._left_in_eval: dict[nn.Module, str] = {}
        """The models that a measuring event has put in eval mode since the last step."""

    def on_any_rank(self, event: str) -> bool:
        """Collective: whether a callback has this method."""
        return any(self._world.all_gather_object(bool(self.of[event])))

    def are_strict_in_steps(self) -> bool:
        """Collective: whether a callback that is not lightweight runs in each step."""
        return any(self._world.all_gather_object(bool(self.strict.keys() & STEP_EVENTS)))

    def fire(self, event: str, *arguments: Any) -> None:
        rewind = None
        if event in self.strict:  # else their random numbers would follow this rank's last piece
            seed_all(self._state.seed, CALLBACKS, self._state.step, EVENTS.index(event), device=self._world.device)
            rewind = self.rewind
        if rewind:
            rewind.entering(event)
        measures = event in MEASURING and event in self.strict
        training = [root for root in self._state.model.roots if root.training] if measures else ()
        for callback in self.of[event]:
            self._flags.calling(getattr(callback, event), self._run, *arguments)
        if measures:
            self._left_in_eval |= {root: event for root in training if not root.training}
        if rewind:
            rewind.leaving()

    def warn_of_eval_mode(self) -> None:
        left, self._left_in_eval = self._left_in_eval, {}
        for root, event in left.items():
            if not root.training and any(parameter.requires_grad for parameter in root.parameters()):
                self._world.warn(
                    f"A callback's {event} left the {type(root).__name__} in eval mode, and it now trains so on each "
                    "rank that did that. Call train() again at the end of that event, or use run.engine.predict, which "
                    "restores the modes. To train in eval mode, set it in on_epoch_start or on_step_start."
                )


def _overrides(callback: Callback, event: str) -> bool:
    return event in vars(callback) or getattr(type(callback), event) is not getattr(Callback, event)


def _is_lightweight(callback: Callback) -> bool:
    """It is not inherited, since a subclass may do anything."""
    return vars(type(callback)).get("lightweight") is True
