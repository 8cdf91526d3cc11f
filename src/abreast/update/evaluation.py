"""Going over data without learning from it."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack, closing
from itertools import islice
from typing import Any, TypeVar

import torch
from torch import Tensor

from abreast import comm
from abreast.data.concatenate import join, to_host
from abreast.data.pieces import Batch, Piece
from abreast.data.wrappers import Data
from abreast.errors import SetupError
from abreast.metrics.collection import MetricCollection
from abreast.output import EVALUATION, Output, Position, as_output, here
from abreast.state import TrainState
from abreast.stats import Means, weight_of, with_metrics
from abreast.tasks import Step
from abreast.update.runner import ModelRunner

T = TypeVar("T")
Keep = Callable[[str, Any, Piece, int], T]
"""Turns (the step's name, its result, the piece, the batch's index) into what is kept of it."""
NEEDS_STEP = "`evaluate` needs a step that returns the loss. Pass `step` or `eval_step`."
NEEDS_FUNCTION = "`predict` needs a function: predict(data, lambda model, batch: model(batch[0]))."


def evaluate(runner: ModelRunner, data: Data, limit: int | None) -> dict[str, float]:
    config, runtime, group = runner.state.config, runner.runtime, runner.mesh.data
    if not config.eval_steps:
        raise SetupError(NEEDS_STEP)
    metrics, total, first = MetricCollection(config.metrics), Means(), _first_step(runner.state)

    def keep(name: str, result: Any, piece: Piece, index: int) -> Means:
        means = Means()
        if (output := as_output(result)) is not None:
            weight = weight_of(output, piece.size, runtime, runtime.reads_are_free)
            if output.loss is not None and (isinstance(weight, Tensor) or weight):
                means.add_output(output, weight, runtime, f"{name}/loss" if name else "loss")
            if metrics and name == first:
                metrics.stage(output, (index, piece.offset), piece.size)
        return means

    with closing(_batches(runner, data, config.eval_steps, keep, metrics.discard, limit)) as batches:
        for kept in batches:
            metrics.commit()
            for means in kept:
                total.add_all(means.sums)
    values = metrics.compute(group) if metrics and limit is None else {}
    return with_metrics(total.all_reduced(group, runtime), config.eval_steps, values)


def predict(runner: ModelRunner, data: Data, function: Step | None) -> Any:
    chosen, group = function or runner.state.config.eval_steps.get(_first_step(runner.state)), runner.mesh.data
    if chosen is None:
        raise SetupError(NEEDS_FUNCTION)

    def keep(name: str, result: Any, piece: Piece, index: int) -> tuple[tuple[int, int], Any, int]:
        if function is None and result is not None:
            result = result.preds if isinstance(result, Output) else None
            if result is None:
                raise ValueError(
                    "The step gives no predictions. Return abreast.Output(loss, preds=...), or pass a function: "
                    "predict(data, lambda model, batch: model(batch[0]))."
                )
        return (index, piece.offset), to_host(result), piece.size

    with closing(_batches(runner, data, {"": chosen}, keep, lambda: None, None)) as batches:
        parts = [part for kept in batches for part in kept if part[1] is not None]
    if group.size > 1:
        parts = [part for ranks_parts in group.all_gather_object(parts) for part in ranks_parts]
    parts.sort(key=lambda part: part[0])
    return join([result for _, result, _ in parts], [size for _, _, size in parts]) if parts else None


def _first_step(state: TrainState) -> str:
    """The name of the step whose predictions count."""
    steps, name = state.config.eval_steps, state.tasks[0].name
    return name if name in steps else next(iter(steps), "")


def _batches(
    runner: ModelRunner,
    data: Data,
    steps: Mapping[str, Step],
    keep: Keep[T],
    discard: Callable[[], object],
    limit: int | None,
) -> Generator[list[T], None, None]:
    """For each batch, what was kept of this rank's pieces. `discard` is called before a batch is run again."""
    state, average = runner.state, runner.state.config.average
    with ExitStack() as stack:
        if not getattr(data, "persistent_workers", False):
            feed = stack.enter_context(closing(runner.feed(data, training=False)))
        else:
            if id(data) not in runner.feeds:
                runner.feeds[id(data)] = data, runner.feed(data, training=False)
            feed = runner.feeds[id(data)][1]
        stack.enter_context(state.model.evaluating())
        stack.enter_context(torch.no_grad())
        if average and average.evaluate:
            stack.enter_context(average.applied(state.named_parameters()))
        for batch in islice(feed.batches(0, micro_batch_size=lambda: state.micro_batch_size), limit):
            while (kept := _attempt(runner, batch, steps, keep)) is None:
                discard()
                batch = runner.halve(batch)
            runner.announce_size()
            yield kept


def _attempt(runner: ModelRunner, batch: Batch, steps: Mapping[str, Step], keep: Keep[T]) -> list[T] | None:
    """None if memory ran out on any rank."""
    state, kept, out_of_memory = runner.state, [], False
    try:
        for piece in batch.pieces:
            position = Position(state.step, state.epoch, False, piece.number, piece.offset, piece.size, piece.filler)
            position.in_batch(batch.size)
            for turn, (name, function) in enumerate(steps.items()):
                if runner.lazy:
                    runner.materialise(function, piece, position)
                with runner.piece_context(), comm.taking_part(runner.world, not piece.filler):
                    result = runner.forward(function, piece.load(), position, (EVALUATION, batch.index, turn))
                if not piece.filler:
                    kept.append(keep(name, result, piece, batch.index))
            runner.runtime.launch()
    except RuntimeError as error:
        if not (out_of_memory := runner.can_retry(error)):
            raise
    finally:
        here.position = None
    return None if state.config.auto_size and any(runner.world.all_gather_object(out_of_memory)) else kept
