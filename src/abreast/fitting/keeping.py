"""The state of callbacks and of the user's other objects."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any


def keeps_state(thing: Any) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def _by_name(callbacks: Sequence[Any]) -> dict[str, Any]:
    """By class and place among its kind, so that adding another callback does not confuse a resume."""
    seen: Counter[str] = Counter()
    named = {}
    for callback in filter(keeps_state, callbacks):
        kind = type(callback).__name__
        named[f"{kind}/{seen[kind]}"] = callback
        seen[kind] += 1
    return named


def states_of(callbacks: Sequence[Any], stateful: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "callbacks": {name: callback.state_dict() for name, callback in _by_name(callbacks).items()},
        "objects": {name: thing.state_dict() for name, thing in stateful.items()},
    }


def load_states(callbacks: Sequence[Any], stateful: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    for name, callback in _by_name(callbacks).items():
        if name in states["callbacks"]:
            callback.load_state_dict(states["callbacks"][name])
    for name, thing in stateful.items():
        thing.load_state_dict(states["objects"][name])
