"""Trying the hand-back on rank 0's own copies, so that what would fail after hours of training fails at once."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from abreast import tree
from abreast.errors import SetupError
from abreast.handback.changes import LONG
from abreast.handback.fingerprints import LARGE
from abreast.handback.graph import Graph, Node, is_abreasts
from abreast.handback.packing import pack, unpack
from abreast.launcher.serialization.diagnosis import serialization_error
from abreast.model import Model
from abreast.optim.schedules import bare, load_scheduler, save_scheduler
from abreast.state import TrainState

Owner = tuple[str, Any, Callable[[Any], Any], Callable[[Any, Any], Any]]
"""A name, an object, and the functions that save and load its state."""


def _owners(state: TrainState) -> list[Owner]:
    """Those whose state is saved and loaded by code of the user's."""
    named = [(f"The callback {type(each).__name__}", each) for each in state.stateful_callbacks().values()]
    named += [(f"stateful[{name!r}]", each) for name, each in (state.config.stateful or {}).items()]
    owners: list[Owner] = [
        (name, each, lambda owner: owner.state_dict(), lambda owner, saved: owner.load_state_dict(saved))
        for name, each in named
        if not is_abreasts(each)
    ]
    schedulers = [
        each for each in map(bare, state.schedules.values()) if not type(each).__module__.startswith("torch.")
    ]
    return owners + [(f"The scheduler {type(s).__name__}", s, save_scheduler, load_scheduler) for s in schedulers]


def _packed(name: str, saved: Any) -> Any:
    try:
        return pack([saved])
    except Exception as error:
        raise serialization_error(f"{name}'s state_dict()", saved, error) from error


def check_sendable(state: TrainState) -> None:
    for name, owner, save, _ in _owners(state):
        try:
            saved = save(owner)
        except Exception:  # it may need attributes that a later event sets
            continue
        _packed(name, saved)


def rehearse(state: TrainState, graph: Graph) -> None:
    """Before any gradient is allocated, so that its copies do not raise the peak of memory."""
    owners = _owners(state)
    if state.model.loads_in_its_own_way() and not any(p.is_meta for p in state.module.parameters()):
        owners.append(("The model", state.module, lambda m: Model(m).weights(), _load_weights))
    for name, owner, save, load in owners:
        if isinstance(owner, DataLoader):  # its `state_dict` may start loader workers
            continue
        is_model = owner is state.module
        shared = {key: node.value for key, node in graph.known.items() if _is_shared(node, graph, is_model)}
        try:
            twin = copy.deepcopy(owner, shared)
            saved = save(owner if is_model else twin)
        except Exception:  # it may need attributes that `setup` makes
            continue
        packed = _packed(name, saved)
        try:
            load(twin, *unpack(packed))
        except Exception as error:
            if isinstance(owner, nn.Module) or not _has_placeholders(saved):
                raise _refusal(
                    error,
                    f"{name} cannot load its own state_dict: {type(error).__name__}: {error}. Workers hand their "
                    "results back that way, so nothing was trained. Mend its load_state_dict.",
                ) from error


def _is_shared(node: Node, graph: Graph, copies_model: bool) -> bool:
    """What an object refers to but its copy need not hold again: the model, its optimizers, and the bulk of data."""
    value = node.value
    if id(value) in graph.layers or id(value) in graph.tensors:
        return not copies_model
    if node.side not in ("order", "samples", "shards"):
        return False
    is_long = node.part in ("mapping", "sequence", "set") and len(value) > LONG
    return is_long or isinstance(value, Optimizer) or (node.part == "array" and getattr(value, "nbytes", 0) >= LARGE)


def _load_weights(module: nn.Module, weights: Any) -> None:
    Model(module).load_weights(weights, lambda full, like: full)


def _has_placeholders(saved: Any) -> bool:
    """Whether training is still to fill the state in. It may well load then, although it does not now."""
    if saved is None:
        return True
    children = tree.children(saved)
    return children is not None and (not children or any(map(_has_placeholders, children)))


def _refusal(error: Exception, text: str) -> Exception:
    """A SetupError with this text, that `except` catches as the class of `error` too."""
    for kind in type(error).__mro__:
        if issubclass(SetupError, kind):
            break
        try:
            both: Any = type("SetupError", (SetupError, kind), {"__str__": lambda _: text, "__module__": __name__})
            return both.__new__(both, text)
        except TypeError:  # some classes cannot be combined
            continue
    return SetupError(text)
