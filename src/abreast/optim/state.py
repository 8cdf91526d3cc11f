"""An optimizer's state in a form that does not depend on the strategy: with its parameters named."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from abreast._torch import casting_optimizer_state
from abreast.optim.gradients import is_dtensor, parameters_of
from abreast.optim.wrappers import is_torchs, layers_of

PLAIN_ATTRIBUTES = (int, float, Tensor)
Shard = Callable[[Tensor, Tensor], Tensor]
"""Given a full tensor and the parameter that it belongs to, returns this rank's shard of it."""


def save_optimizer(optimizer: Optimizer, parameters: Mapping[str, Tensor]) -> dict[str, Any]:
    names = {id(parameter): name for name, parameter in parameters.items()}
    inner = layers_of(optimizer)[-1]
    method = type(inner).state_dict
    if method is Optimizer.state_dict:  # its decorator would make a worker spend a second on importing the compiler
        method = getattr(method, "__wrapped__", method)
    return {
        "kind": type(inner).__name__,
        "parameters": [[names[id(p)] for p in group["params"]] for group in optimizer.param_groups],
        "state": method(inner),
    }


def load_optimizer(
    optimizer: Optimizer, saved: Mapping[str, Any], parameters: Mapping[str, Tensor], shard: Shard
) -> None:
    for names in saved["parameters"][len(optimizer.param_groups) :]:  # groups that were added during the run
        optimizer.add_param_group({"params": [parameters[name] for name in names]})
    state, held = dict(saved["state"]), parameters_of(optimizer)
    copies = {
        index: {name: _copy(value, held[index], shard) for name, value in values.items()}
        for index, values in state.get("state", {}).items()
        if isinstance(index, int)
    }
    if copies:
        state["state"] = {**state["state"], **copies}
    with casting_optimizer_state(), _keeping_groups(optimizer):
        optimizer.load_state_dict(state)
    # torch casts every state to its parameter's dtype, which would round a counter or another library's wider moment.
    for index, values in copies.items():
        for name, value in values.items():
            loaded = optimizer.state[held[index]].get(name)
            if isinstance(value, Tensor) and isinstance(loaded, Tensor) and loaded.dtype != value.dtype:
                moment = value.is_floating_point() and value.shape == held[index].shape
                if not (moment and is_torchs(optimizer)):
                    optimizer.state[held[index]][name] = value.to(loaded.device)
    follow_complex_parameters(optimizer)


@contextmanager
def _keeping_groups(optimizer: Optimizer) -> Iterator[None]:
    """torch replaces the groups with new dicts. A callback or a scheduler may hold the old ones."""
    inner = layers_of(optimizer)[-1]
    groups = inner.param_groups
    yield
    if is_torchs(inner) and inner.param_groups is not groups:
        for group, loaded in zip(groups, inner.param_groups, strict=True):
            group.clear()
            group.update(loaded)
        inner.param_groups = groups


def follow_complex_parameters(optimizer: Optimizer) -> None:
    """Gives a complex parameter's moments its dtype, which torch's `load_state_dict` does only for real ones."""
    for parameter, state in optimizer.state.items() if is_torchs(optimizer) else ():
        for name, value in state.items() if isinstance(parameter, Tensor) and parameter.is_complex() else ():
            if isinstance(value, Tensor) and value.is_complex():
                state[name] = value.to(parameter.dtype)


def _copy(value: Any, parameter: Tensor, shard: Shard) -> Any:
    """A copy, since the source may be a mapped file or another optimizer's live state. A DTensor was just read."""
    if not isinstance(value, Tensor) or is_dtensor(value):
        return value
    return (shard(value, parameter) if value.ndim and value.shape == parameter.shape else value).clone()


def plain_attributes(optimizer: Optimizer) -> dict[str, Any]:
    """The numbers and tensors that a custom optimizer may keep outside its `state_dict`."""
    return {name: value for name, value in vars(optimizer).items() if isinstance(value, PLAIN_ATTRIBUTES)}
