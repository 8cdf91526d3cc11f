"""Putting a saved `state_dict` back into a TrainState, whole or in parts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from abreast.checkpoint.stored import TensorShards
from abreast.masters import in_kept_dtypes, match_masters
from abreast.optim.schedules import bare, load_scheduler
from abreast.optim.state import Shard, load_optimizer
from abreast.placement import CPU, overwrite
from abreast.state.live import TrainState
from abreast.state.matching import check_fits
from abreast.stats import Means, TokenCount


def unsharded(full: Tensor, like: Tensor) -> Tensor:
    return full


def load_state_dict(state: TrainState, saved: Mapping[str, Any], shard: Shard) -> None:
    """Resumes from a checkpoint. One that does not fit this run is refused before anything is changed."""
    if (formats := state.config.formats).working or formats.stored:
        match_masters(state.model, saved["weights"], formats)
        saved = {**saved, "weights": in_kept_dtypes(saved["weights"], state.model.weights(), formats)}
    check_fits(state, saved)
    load_modes(state, saved)
    state.built_shapes.fit(saved["weights"], saved.get("built shapes", {}))
    state.model.load_weights(saved["weights"], shard)
    load_omitted(state, saved.get("omitted", {}), shard)
    load_training_state(state, saved, shard)
    load_progress(state, saved)
    load_objects(state, saved)
    state.resumed = True


def load_progress(state: TrainState, saved: Mapping[str, Any]) -> None:
    cursor, update = saved["cursor"], saved["update"]
    state.seed = saved["seed"]
    state.built_shapes.load_state_dict(saved.get("built shapes", {}))
    if state.config.auto_size:
        state.micro_batch_size = saved["micro_batch_size"]
    if state.config.bitwise:
        state.arithmetic = saved.get("bitwise", state.arithmetic)
    state.step, state.epoch, state.batch = cursor["step"], cursor["epoch"], cursor["batch"]
    state.data_fingerprint, state.stream_position = cursor["data"], cursor["stream"]
    state.phase = cursor.get("phase")
    state.tokens = TokenCount(**cursor.get("tokens", {"total": None, "before": None} if state.step else {}))
    state.loss_scale.load_state_dict(update["loss_scale"])
    if not state.attached or state.uses_fp16:
        state.loss_scale.load_weights(update["weight_per_sample"], update.get("weight_per_sample by task", {}))
    state.log_owners = {name: list(owners) for name, owners in update.get("log_owners", {}).items()}
    state.skips, state.means, state.metric_states = dict(update["skips"]), Means(update["means"]), update["metrics"]
    state.last_epoch, state.at_goal = dict(saved["last_epoch"]), saved.get("transient at goal", False)
    state.due_row, state.written = saved.get("due row"), saved.get("transient written", state.written)
    if "transient origin" in saved:
        (on_meta, state.base), state.shard_folder = saved["transient origin"], saved["transient shard folder"]
        state.built_on_meta |= on_meta
    if "history" in saved:
        state.history[:], state.provisional = [dict(row) for row in saved["history"]], saved["provisional"]


def load_objects(state: TrainState, saved: Mapping[str, Any]) -> None:
    if "callbacks" in saved:
        for name, callback in state.stateful_callbacks().items():
            if name in saved["callbacks"]:
                callback.load_state_dict(saved["callbacks"][name])
        for name, value in (state.config.stateful or {}).items():
            value.load_state_dict(saved["objects"][name])


def load_schedulers(state: TrainState, saved: Mapping[str, Any]) -> None:
    for name, scheduler in saved.items():
        load_scheduler(bare(state.schedules[name]), scheduler["state"])


@torch.no_grad()
def load_omitted(state: TrainState, values: Mapping[str, Tensor], shard: Shard) -> None:
    live = state.model.omitted({}) if values else {}
    for key in live.keys() & values.keys():
        overwrite(live[key], shard(values[key], live[key]))


def load_modes(state: TrainState, saved: Mapping[str, Any]) -> None:
    """It comes before the weights and `requires_grad`, since a layer's `train` may change those."""
    state.model.set_modes(state.model.modes_with(saved["in eval mode"]))


def load_frozen(state: TrainState, saved: Mapping[str, Any]) -> None:
    frozen = set(saved["frozen"])
    for name, parameter in state.named_parameters().items():
        if parameter.requires_grad == (name in frozen):
            parameter.requires_grad_(name not in frozen)


@torch.no_grad()
def load_training_state(state: TrainState, saved: Mapping[str, Any], shard: Shard = unsharded) -> None:
    load_modes(state, saved)
    parameters = state.named_parameters()
    for name, value in saved["outsiders"].items():
        parameters[name].copy_(shard(value, parameters[name]))
    load_frozen(state, saved)
    # Schedulers come first, because loading one may set its optimizer's rates.
    load_schedulers(state, saved["schedulers"])
    for name, optimizer in state.optimizers.items():
        load_optimizer(optimizer, saved["optimizers"][name], parameters, shard)
    if average := state.config.average:
        # A buffer that the step registers may not be there yet.
        live, device = state.averaged_tensors(), next((each.device for each in parameters.values()), CPU)
        average.averages = {
            name: value
            if isinstance(value, TensorShards)
            else shard(value, live.get(name, value)).to(live[name].device if name in live else device, copy=True)
            for name, value in saved["average"].items()
        }
