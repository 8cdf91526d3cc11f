"""A TrainState as a dict: what a checkpoint holds, what workers start from and what they hand back."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from torch import nn
from torch.optim import Optimizer

from abreast.data.tokens import Tokens
from abreast.optim.schedules import bare, save_scheduler
from abreast.optim.state import plain_attributes, save_optimizer
from abreast.optim.wrappers import layers_of
from abreast.state.live import TrainState
from abreast.stats import Means


def state_dict(
    state: TrainState, *, model: bool = True, user: bool = True, copy_history: bool = True
) -> dict[str, Any]:
    """The state, with live tensors. `Engine.synchronize` brings the ranks' parts of it in first.

    The flags leave out the model with its optimizers, and the user's callbacks and `stateful` objects. A
    checkpoint holds all keys but those that start with "transient".
    """
    saved: dict[str, Any] = {
        "seed": state.seed,
        "micro_batch_size": None if isinstance(state.micro_batch_size, Tokens) else state.micro_batch_size,
        **({"bitwise": state.arithmetic} if state.arithmetic else {}),
        "cursor": {
            "step": state.step,
            "epoch": state.epoch,
            "batch": state.batch,
            "data": state.data_fingerprint,
            "stream": state.stream_position,
            "tokens": asdict(state.tokens),
            **({"phase": state.phase} if state.phase else {}),
        },
        "update": {
            "loss_scale": state.loss_scale.state_dict(),
            "weight_per_sample": state.loss_scale.weight_per_sample,
            "weight_per_sample by task": state.loss_scale.weights_by_task(),
            "log_owners": {name: list(owners) for name, owners in state.log_owners.items()},
            "skips": dict(state.skips),
            "means": Means(state.means.sums).sums,
            "metrics": state.metric_states,
        },
        "built shapes": state.built_shapes.state_dict(),
        "last_epoch": state.last_epoch,
        "history": list(state.history) if copy_history else state.history,
        "provisional": state.provisional,
        **({"due row": state.due_row} if state.due_row else {}),
        "transient at goal": state.at_goal,
        "transient origin": (state.built_on_meta, state.base),
        "transient shard folder": state.shard_folder,
        "transient written": state.written,
    }
    if model:
        saved = (_save_model(state) if state.attached else state.pending_model) | saved
        saved |= {"transient writes": dict(state.pending_writes)} if state.pending_writes else {}
    if user:
        saved["callbacks"] = {name: callback.state_dict() for name, callback in state.stateful_callbacks().items()}
        saved["objects"] = {name: value.state_dict() for name, value in (state.config.stateful or {}).items()}
    return saved


def _save_model(state: TrainState) -> dict[str, Any]:
    weights = state.model.weights()
    buffers, omitted = state.module.named_buffers(), state.model.omitted(weights)
    # A model may keep its frozen part out of its state_dict. What training changes must be saved all the same.
    frozen = {key for key, value in omitted.items() if isinstance(value, nn.Parameter) and not value.requires_grad}
    kept = {key: value.detach() for key, value in omitted.items() if key not in frozen}
    saved = {
        "weights": weights,
        **({"omitted": kept} if kept else {}),
        "transient omitted": {key: omitted[key].detach() for key in frozen},
        "transient layer attributes": dict(state.layer_attributes),
        **training_state(state),
        "transient buffers": {name: value for name, value in buffers if state.model.plain_key(name) not in weights},
        "transient attributes": [plain_attributes(optimizer) for optimizer in optimizer_layers(state)],
        "transient on disk": dict(state.on_disk),
    }
    if absent := [
        name for name, each in (*state.module.named_parameters(), *state.module.named_buffers()) if each.is_meta
    ]:
        for part in saved.keys() & {"weights", "omitted", "transient omitted", "transient buffers"}:
            saved[part] = {key: None if getattr(each, "is_meta", False) else each for key, each in saved[part].items()}
    return saved | {"transient on meta": set(absent)}


def training_state(state: TrainState) -> dict[str, Any]:
    """The part of `state_dict` that goes with the weights: optimizers, schedulers, modes and the average."""
    parameters, average = state.named_parameters(), state.config.average
    return {
        "optimizers": {name: save_optimizer(optimizer, parameters) for name, optimizer in state.optimizers.items()},
        "schedulers": {
            name: {"kind": type(bare(schedule)).__name__, "state": save_scheduler(bare(schedule))}
            for name, schedule in state.schedules.items()
        },
        "frozen": [name for name, parameter in parameters.items() if not parameter.requires_grad],
        "in eval mode": state.model.in_eval_mode(),
        "outsiders": {name: value.detach() for name, value in parameters.items() if name.startswith("optimizer/")},
        "average": dict(average.averages) if average else {},
        **({"average options": options} if (options := average_options(state)) else {}),
    }


def average_options(state: TrainState) -> dict[str, Any]:
    """Those that decide what the average holds, where they are not the default."""
    if (average := state.config.average) is None:
        return {}
    model = average.models[0] if len(average.models) == 1 else list(average.models)
    options = {"buffers": average.buffers, "model": model, "from_initial": average.from_initial}
    return {name: value for name, value in options.items() if value}


def optimizer_layers(state: TrainState) -> list[Optimizer]:
    return [layer for optimizer in state.optimizers.values() for layer in layers_of(optimizer)]
