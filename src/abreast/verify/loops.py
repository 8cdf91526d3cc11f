"""The two loops that are compared: a plain one over uncut batches, and the Engine's."""

from __future__ import annotations

import copy
import math
from collections.abc import Generator
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from abreast import comm
from abreast.data.feed import Feed
from abreast.data.pieces import Batch
from abreast.data.transfer import cast_batch, to_device
from abreast.engine import Engine
from abreast.optim.gradients import gradients_of, parameters_of
from abreast.optim.schedules import after_epoch, after_step, before_epoch
from abreast.output import BUILDING, TRAINING, Position, checked_loss, here
from abreast.rng import seed_all
from abreast.strategies import Strategy
from abreast.tasks import Task
from abreast.update.gather import uncut
from abreast.verify import attributes
from abreast.verify.attributes import Attribute
from abreast.verify.trial import Record, Trial, save_buffers


def run_engine(
    trial: Trial,
    strategy: Strategy,
    saved: dict[str, Any] | None = None,
    resume: bool = False,
    kept: tuple[Attribute, ...] = (),
) -> list[Record]:
    """Fills `saved` with what a checkpoint would hold halfway, or with `resume` goes on from it.

    The attributes in `kept` then get their values back too, as if a checkpoint held them.
    """
    state, stateful = trial.state, trial.state.config.stateful or {}
    state.same_on_all_ranks, state.needed_afterwards = not comm.shares_process(trial.world), False
    with comm.using(trial.world), closing(Engine.from_state(state, strategy, trial.world)) as engine:
        if saved and resume:
            engine.load_state_dict(copy.deepcopy(saved["engine"]))  # an optimizer takes the very tensors
            for name, value in stateful.items():
                value.load_state_dict(copy.deepcopy(saved["objects"][name]))
            attributes.restore(state.module, _cloned(saved["attributes"]), kept)
        while True:
            for batch in engine.batches(trial.data):
                with trial.recording(batch.size, batch.count) as record:
                    note = partial(trial.note_gradients, gradients=engine.gradients)
                    result = engine.update(batch, on_gradients=note)
                    record.loss, record.logs = result.loss, dict(result.logs)
                trial.note_weights(engine.weights())
                if engine.step == trial.steps:
                    return trial.records
                if saved is not None and not resume and engine.step == trial.steps // 2:
                    objects = {name: value.state_dict() for name, value in stateful.items()}
                    saved.update(copy.deepcopy({"engine": engine.state_dict(), "objects": objects}))
                    saved["attributes"] = _cloned(attributes.values_in(state.module))


def _cloned(values: attributes.Values) -> attributes.Values:
    return {key: value.detach().clone() if type(value) is Tensor else value for key, value in values.items()}


def run_plain(trial: Trial) -> list[Record]:
    """The loop that the user would write. Of abreast it takes only the order of the batches."""
    state = trial.state
    state.start_training(trial.world.warn)
    with comm.using(trial.world), closing(_batches(trial)) as batches:
        for batch in batches:
            with trial.recording(batch.size, 1) as record:
                losses = [_update(trial, task, batch) for task in state.tasks if (state.step + 1) % task.every == 0]
            record.loss = sum(losses) if losses else math.nan
            trial.note_weights(state.model.weights())
            state.step += 1
            if state.step == trial.steps:
                break
    return trial.records


def _batches(trial: Trial) -> Generator[Batch, None, None]:
    state, world, dtype = trial.state, trial.world, trial.state.config.formats.stored

    def move(batch: Any) -> Any:
        batch = batch if world.device.type == "cpu" else to_device(batch, world.device)
        return cast_batch(batch, dtype, world.device) if dtype else batch

    with closing(Feed(trial.data, world, seed=state.seed, training=True, move=move)) as feed:
        while True:
            yield from feed.batches(state.epoch, micro_batch_size=lambda: None)
            state.epoch += 1
            for schedule in state.schedules.values():
                after_epoch(schedule, stepped=True)
                before_epoch(schedule)


def _update(trial: Trial, task: Task, batch: Batch) -> float:
    state = trial.state
    parameters = [p for optimizer in task.optimizers.values() for p in parameters_of(optimizer)]
    if any(map(is_lazy, (*state.module.parameters(), *state.module.buffers()))):
        with state.model.evaluating(), torch.no_grad():
            _loss(trial, task, batch, (BUILDING, 0))

    restore = save_buffers(state.module)

    def closure() -> Tensor:
        restore()  # SAM and L-BFGS run the step again, and buffers move only once
        with torch.enable_grad():
            return _loss(trial, task, batch, (TRAINING, state.step))

    loss = closure()
    if not all(value.isfinite().all() for value in (loss, *gradients_of(parameters))):
        restore()
        return float(loss)
    move_once = save_buffers(state.module) if task.sam or task.needs_closure else lambda: None
    if task.sam:
        with task.sam.perturbed():
            closure()

    named = state.named_parameters()
    for name in task.optimizers:
        trial.note_gradients(name, lambda: {k: p.grad for k, p in named.items() if p.grad is not None})
    for owner, clip in task.clips.items():
        clip([p for p in (parameters_of(task.optimizers[owner]) if owner else parameters) if p.grad is not None])
    for optimizer in [task.sam.optimizer] if task.sam else task.optimizers.values():
        optimizer.step(closure) if task.needs_closure else optimizer.step()  # type: ignore[arg-type]
    move_once()
    for name in task.optimizers.keys() & state.schedules.keys():
        after_step(state.schedules[name])
    return float(loss)


def _loss(trial: Trial, task: Task, batch: Batch, seed_path: tuple[int, ...]) -> Tensor:
    """Clears the gradients, and runs the step and its backward pass. The loss is NaN for a batch that is left out."""
    state, own_backward = trial.state, trial.state.config.backward
    for parameter in state.named_parameters().values():
        parameter.grad = None
    assert task.step is not None
    seed_all(state.seed, *seed_path, device=trial.world.device)
    (whole,) = batch.pieces
    if whole.filler:  # the collate function dropped every sample
        return torch.tensor(math.nan)
    here.position = Position(state.step, state.epoch, True, 0, 0, whole.size).in_batch(batch.size, batch.index)
    try:
        with torch.autograd.set_multithreading_enabled(False):  # or backward would not see the position
            output = uncut(task.step(state.model.given, whole.load()))
            if output is None or not torch.is_grad_enabled() or (output.weight is not None and not output.weight):
                return torch.tensor(math.nan)
            loss = checked_loss(output)
            own_backward(loss, task.name, True) if own_backward else loss.backward()
            return loss.detach()
    finally:
        here.position = None
