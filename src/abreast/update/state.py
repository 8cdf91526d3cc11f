"""The state of the user's objects (weights, optimizers, schedulers, average), in one form for every strategy."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from abreast._torch import casting_optimizer_state
from abreast.errors import CheckpointError
from abreast.optim.gradients import parameters_of
from abreast.optim.schedules import bare
from abreast.optim.wrappers import is_torchs, layers_of
from abreast.update.recipe import Recipe

Part = Callable[[Tensor, Tensor], Tensor]
_REMEDY = "Resume with the same, or start a new run from the checkpoint's weights."


def _all_of(whole: Tensor, like: Tensor) -> Tensor:
    return whole


def training_state(recipe: Recipe) -> dict[str, Any]:
    """All but the weights. The tensors are the live ones."""
    parameters = recipe.named_parameters()
    names = {id(parameter): name for name, parameter in parameters.items()}
    average = recipe.settings.average
    return {
        "optimizers": {
            name: {
                "kind": type(layers_of(optimizer)[-1]).__name__,
                "parameters": [[names[id(p)] for p in group["params"]] for group in optimizer.param_groups],
                "state": _state_of(layers_of(optimizer)[-1]),
            }
            for name, optimizer in recipe.optimizers.items()
        },
        "schedulers": {
            name: {"kind": type(bare(schedule)).__name__, "state": bare(schedule).state_dict()}
            for name, schedule in recipe.schedules.items()
        },
        "frozen": [name for name, parameter in parameters.items() if not parameter.requires_grad],
        "in eval mode": [name for name, layer in recipe.model.layers() if not layer.training],
        "outsiders": {name: value.detach() for name, value in parameters.items() if name.startswith("optimizer/")},
        "average": average.weights() if average else {},
    }


def _state_of(optimizer: Optimizer) -> dict[str, Any]:
    """`state_dict()`, past the decorator that makes a worker spend a second on importing the compiler."""
    method = type(optimizer).state_dict
    return (getattr(method, "__wrapped__", method) if method is Optimizer.state_dict else method)(optimizer)


def load_weights(recipe: Recipe, weights: Mapping[str, Any], part: Part = _all_of) -> None:
    live = recipe.model.weights()
    recipe.model.load_weights(
        {
            key: part(value, live[key]) if isinstance(live.get(key), Tensor) and not is_lazy(live[key]) else value
            for key, value in weights.items()
        }
    )


def check_training_state(recipe: Recipe, state: Mapping[str, Any]) -> None:
    """Raises before anything is changed."""
    for kind, present in (("optimizers", recipe.optimizers), ("schedulers", recipe.schedules)):
        if state[kind].keys() != present.keys():
            raise CheckpointError(
                f"The checkpoint has {_listed(kind, state[kind])}, but this run has {_listed(kind, present)}. {_REMEDY}"
            )
    for name, saved in state["schedulers"].items():
        if saved["kind"] != (kind := type(bare(recipe.schedules[name])).__name__):
            raise CheckpointError(f"The checkpoint's scheduler is {saved['kind']}, but this run's is {kind}. {_REMEDY}")
    if state["average"] and recipe.settings.average is None:
        raise CheckpointError(f"The checkpoint has averaged weights, but this run has no `average`. {_REMEDY}")
    now = training_state(recipe)["optimizers"]
    for name, saved in state["optimizers"].items():
        groups = now[name]["parameters"]
        if saved["kind"] != now[name]["kind"]:
            difference = f"is {saved['kind']}, but this run's is {now[name]['kind']}"
        elif saved["parameters"][: len(groups)] != groups:
            difference = "holds other parameters than this run's, or holds them in other groups or another order"
        else:
            continue
        raise CheckpointError(f"The checkpoint's optimizer{f' {name!r}' if name else ''} {difference}. {_REMEDY}")


def _listed(kind: str, named: Mapping[str, Any]) -> str:
    return f"no {kind[:-1]}" if not named else f"one {kind[:-1]}" if "" in named else f"the {kind} {list(named)}"


@torch.no_grad()
def load_training_state(recipe: Recipe, state: Mapping[str, Any], part: Part = _all_of) -> None:
    parameters = recipe.named_parameters()
    for name, value in state["outsiders"].items():
        parameters[name].copy_(part(value, parameters[name]))
    frozen, resting = set(state["frozen"]), set(state["in eval mode"])
    for name, parameter in parameters.items():
        if parameter.requires_grad == (name in frozen):
            parameter.requires_grad_(name not in frozen)
    recipe.model.set_modes([name not in resting for name, _ in recipe.model.layers()])
    # Schedulers come first, because loading one may set its optimizer's rates.
    for name, schedule in recipe.schedules.items():
        bare(schedule).load_state_dict(dict(state["schedulers"][name]["state"]))
    for name, optimizer in recipe.optimizers.items():
        _load_optimizer(optimizer, state["optimizers"][name], parameters, part)
    if average := recipe.settings.average:
        average._averages = {
            name: part(value, parameters[name]).to(parameters[name].device, copy=True)
            for name, value in state["average"].items()
        }


def _load_optimizer(optimizer: Optimizer, saved: Mapping[str, Any], parameters: dict[str, Tensor], part: Part) -> None:
    for names in saved["parameters"][len(optimizer.param_groups) :]:  # groups that were added during the run
        optimizer.add_param_group({"params": [parameters[name] for name in names]})
    state = dict(saved["state"])
    if "state" in state:
        held = parameters_of(optimizer)
        state["state"] = {
            index: {name: _own(value, held[index], part) for name, value in values.items()}
            if isinstance(index, int)
            else values
            for index, values in state["state"].items()
        }
    with casting_optimizer_state():
        optimizer.load_state_dict(state)
    # torch casts every state to its parameter's dtype, which would round a counter or another library's wider moment.
    for index, values in state.get("state", {}).items():
        for name, value in values.items() if isinstance(index, int) else ():
            loaded = optimizer.state[held[index]].get(name)
            if isinstance(value, Tensor) and isinstance(loaded, Tensor) and loaded.dtype != value.dtype:
                moment = value.is_floating_point() and value.shape == held[index].shape
                if not (moment and is_torchs(optimizer)):
                    optimizer.state[held[index]][name] = value.to(loaded.device)


def _own(value: Any, parameter: Tensor, part: Part) -> Any:
    """A copy, since the source may be a mapped file or another optimizer's live state."""
    if not isinstance(value, Tensor):
        return value
    return (part(value, parameter) if value.ndim and value.shape == parameter.shape else value).clone()
