"""Taking over the state of the same run from another process, as workers do from the caller and it does from them.

Unlike a checkpoint, that state has its transient parts, and may come before the model is built.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from abreast._torch import own_buffers, own_parameters
from abreast.errors import SetupError
from abreast.masters import match_masters
from abreast.optim.wrappers import is_torchs
from abreast.placement import CPU, make_room, overwrite, place, swap_in
from abreast.state.live import Place, TrainState
from abreast.state.loading import (
    load_modes,
    load_objects,
    load_omitted,
    load_progress,
    load_schedulers,
    load_training_state,
    unsharded,
)
from abreast.state.saving import optimizer_layers


class Write(NamedTuple):
    """The value that `evaluate` or `predict` has left in a tensor of a worker's model."""

    value: Tensor
    is_parameter: bool
    persistent: bool


def take_over(state: TrainState, saved: Mapping[str, Any], *, users: bool = True) -> None:
    """Takes the `state_dict` of this same run in another process, whose model may have been cast or resized.

    Without `users`, it leaves out what `load_users_state` has taken already.
    """
    load_progress(state, saved)
    if users:
        load_objects(state, saved)
    if "weights" in saved and state.attached:
        _take_model_state(state, saved if users else {**saved, "schedulers": {}})
    elif "weights" in saved:
        state.pending_model = {key: value for key, value in saved.items() if key not in ("callbacks", "objects")}
        if average := state.config.average:  # the user holds it, and may never ask for the model
            average.averages = dict(saved["average"])
    if "weights" in saved:
        state.pending_writes = {}
    take_writes(state, saved.get("transient writes", {}))


def take_pending(state: TrainState) -> None:
    """After `attach`: gives the new objects what was taken over before they were built."""
    state.attached = False  # if this fails, they are built again
    if state.pending_model:
        _take_model_state(state, state.pending_model)
    writes, state.attached, state.pending_model, state.pending_writes = state.pending_writes, True, {}, {}
    take_writes(state, writes)


@torch.no_grad()
def take_writes(state: TrainState, writes: Mapping[Place, Any]) -> None:
    """Repeats what `evaluate` or `predict` did to a worker's model, or does so once the model is built."""
    state.written = state.written.union(writes)
    if not state.attached:
        state.pending_writes = {**state.pending_writes, **writes}
        return
    layers = dict(state.model.layers()) if writes else {}
    for (prefix, name), write in writes.items():
        if prefix in layers and isinstance(write, Write):
            _put(layers[prefix], name, write, next(state.module.parameters(), write.value).device)
        elif prefix in layers:
            vars(layers[prefix])[name] = state.layer_attributes[prefix, name] = write


def load_users_state(state: TrainState, saved: Mapping[str, Any]) -> None:
    """The callbacks, the `stateful` objects and the schedulers, whose loading may run any code."""
    load_objects(state, saved)
    if state.attached:
        load_schedulers(state, saved.get("schedulers", {}))


def loads_in_its_own_way(state: TrainState) -> bool:
    """Whether code that is not torch's runs, and so may fail, while `take_over` overwrites the weights."""
    own_optimizer = not all(map(is_torchs, state.optimizers.values()))
    return own_optimizer or state.model.loads_in_its_own_way() or state.model.switches_in_its_own_way()


@contextmanager
def keeping_progress_on_error(state: TrainState) -> Iterator[None]:
    parts = (state, state.loss_scale, state.built_shapes)
    before, rows = [dict(vars(part)) for part in parts], list(state.history)
    try:
        yield
    except BaseException:
        for part, attributes in zip(parts, before, strict=True):
            vars(part).update(attributes)
        state.history[:] = rows
        raise


def _take_model_state(state: TrainState, saved: Mapping[str, Any]) -> None:
    formats, weights = state.config.formats, saved["weights"]
    state.built_shapes.fit(weights, saved["built shapes"])
    make_room(state.model, weights, saved["transient on meta"])
    if formats.stored:
        place([state.module], state.optimizers.values(), None, formats.afterwards)
        match_masters(state.model, weights | saved["transient on disk"], formats)
    state.layer_attributes = dict(saved.get("transient layer attributes", {}))
    layers = dict(state.model.layers()) if state.layer_attributes else {}
    for (prefix, name), value in state.layer_attributes.items():
        if prefix in layers:
            vars(layers[prefix])[name] = value
    load_modes(state, saved)
    if changed := sorted(weights.keys() ^ state.model.weights().keys()):
        raise SetupError(
            f"The workers added or removed {changed[:5]}, which cannot be repeated in this process. Change the "
            "model's layers between two calls of `fit`, or train under `abreast run`."
        )
    _check_optimizers(state, saved["optimizers"])
    live = state.model.weights() if saved["transient on meta"] else {}
    absent = {key: value for key, value in live.items() if weights[key] is None and isinstance(value, Tensor)}
    state.model.load_weights(weights | absent, unsharded)
    omitted = {**saved.get("omitted", {}), **saved["transient omitted"]}
    load_omitted(state, {key: value for key, value in omitted.items() if value is not None}, unsharded)
    state.on_disk = dict(saved["transient on disk"])
    load_training_state(state, saved)
    for optimizer, attributes in zip(optimizer_layers(state), saved["transient attributes"], strict=True):
        vars(optimizer).update(attributes)
    with torch.no_grad():
        for name, buffer in state.module.named_buffers():
            value = saved["transient buffers"].get(name)
            if value is not None and value.shape == buffer.shape:
                overwrite(buffer, value)
    for parameter in state.named_parameters().values():
        parameter.grad = None


def _check_optimizers(state: TrainState, saved: Mapping[str, Any]) -> None:
    """Finds what would fail in loading them, before any weight is overwritten."""
    known = state.named_parameters()
    for name, optimizer in state.optimizers.items():
        groups, theirs = [len(group["params"]) for group in optimizer.param_groups], saved[name]["parameters"]
        added = [key for keys in theirs[len(groups) :] for key in keys]
        if list(map(len, theirs[: len(groups)])) != groups or not known.keys() >= set(added):
            raise SetupError(
                "The workers changed which parameters an optimizer's groups hold, which cannot be repeated in this "
                "process. Add parameters of the model with `add_param_group`, or train under `abreast run`."
            )


def _put(layer: nn.Module, name: str, write: Write, device: torch.device) -> None:
    """In place where it fits, since the user may hold the tensor. A new buffer goes to `device`."""
    old, value = (own_parameters if write.is_parameter else own_buffers)(layer).get(name), write.value
    if old is not None and is_lazy(old):
        old.materialize(value.shape, dtype=value.dtype)  # type: ignore[attr-defined]
    if old is not None and not old.is_meta and (old.shape, old.dtype) == (value.shape, value.dtype):
        overwrite(old, value)
        return
    device = device if old is None else old.device
    value = value.to(CPU if device.type == "meta" else device, copy=True)
    if old is not None and old.is_meta:
        swap_in(old, value)
    elif old is not None:
        old.data = value
    elif not write.is_parameter:
        vars(layer).pop(name, None)
        layer.register_buffer(name, value, write.persistent)
