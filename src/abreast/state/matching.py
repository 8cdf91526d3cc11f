"""Refusing a checkpoint that does not fit the run, before anything is loaded."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.nn.parameter import is_lazy

from abreast.checkpoint.matching import check_same_model
from abreast.errors import CheckpointError
from abreast.state.live import TrainState
from abreast.state.saving import average_options, training_state

_REMEDY = "Resume with the same, or start a new run from the checkpoint's weights."


def check_fits(state: TrainState, saved: Mapping[str, Any]) -> None:
    config = state.config
    if "objects" in saved and saved["objects"].keys() != (stateful := config.stateful or {}).keys():
        raise CheckpointError(
            f"The checkpoint holds the objects {sorted(saved['objects'])}, but `stateful` names "
            f"{sorted(stateful)}. Resume with the same ones."
        )
    if config.seed is not None and config.seed != saved["seed"]:
        raise CheckpointError(
            f"The checkpoint's seed is {saved['seed']}, but seed={config.seed} was given. Leave `seed` out to "
            "resume, or start a new run."
        )
    weights = state.built_shapes.as_fitted(saved["weights"], saved.get("built shapes", {}))
    if not any(map(is_lazy, weights.values())):
        check_same_model(saved["weights"], weights)
    now = training_state(state)
    for kind in ("optimizers", "schedulers"):
        if saved[kind].keys() != now[kind].keys():
            theirs, ours = _listed(kind, saved[kind]), _listed(kind, now[kind])
            raise CheckpointError(f"The checkpoint has {theirs}, but this run has {ours}. {_REMEDY}")
    for name, scheduler in saved["schedulers"].items():
        if (theirs := scheduler["kind"]) != (ours := now["schedulers"][name]["kind"]):
            raise CheckpointError(f"The checkpoint's scheduler is {theirs}, but this run's is {ours}. {_REMEDY}")
    if saved["average"] and config.average is None:
        raise CheckpointError(f"The checkpoint has averaged weights, but this run has no `average`. {_REMEDY}")
    if saved["average"] and (options := saved.get("average options", {})) != average_options(state):
        theirs, ours = _as_call(options), _as_call(average_options(state))
        raise CheckpointError(f"The checkpoint's average is an {theirs}, but this run's is an {ours}. {_REMEDY}")
    for name, optimizer in saved["optimizers"].items():
        kind, groups = now["optimizers"][name]["kind"], now["optimizers"][name]["parameters"]
        if optimizer["kind"] != kind:
            difference = f"is {optimizer['kind']}, but this run's is {kind}"
        elif optimizer["parameters"][: len(groups)] != groups:
            difference = "holds other parameters than this run's, or holds them in other groups or another order"
        else:
            continue
        raise CheckpointError(f"The checkpoint's optimizer{f' {name!r}' if name else ''} {difference}. {_REMEDY}")


def _as_call(options: Mapping[str, Any]) -> str:
    start = ", from_initial=True" if options.get("from_initial") else ""
    return f"EMA(buffers={options.get('buffers', False)!r}, model={options.get('model')!r}{start})"


def _listed(kind: str, named: Mapping[str, Any]) -> str:
    return f"no {kind[:-1]}" if not named else f"one {kind[:-1]}" if "" in named else f"the {kind} {list(named)}"
