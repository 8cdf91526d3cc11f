"""Going over data without learning from it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack, closing
from itertools import islice
from typing import Any, TypeVar

import torch
from torch import Tensor

from abreast import comm
from abreast.buffers import EvaluatedBuffers
from abreast.data.concatenate import to_host
from abreast.data.feed import Feed
from abreast.data.pieces import Batch, MicroBatchSize, Place
from abreast.data.tokens import NEEDS_SAMPLES, Tokens
from abreast.data.wrappers import Data
from abreast.errors import DataError, SetupError, check_count
from abreast.launcher.failures import add_note
from abreast.metrics.collection import MetricCollection
from abreast.output import EVALUATION, BatchLoss, Output, Position, as_output, here
from abreast.rng import derive
from abreast.state import TrainState
from abreast.stats import Means, SortedMeans, weight_of, with_metrics
from abreast.tasks import Step
from abreast.update.batch_loss import StepRecords, WholeBatch
from abreast.update.checks import warn_of_rounds
from abreast.update.gather import has_predictions
from abreast.update.outputs import Part, gather, joined
from abreast.update.receiver import OnBatch
from abreast.update.reporting import join_steps
from abreast.update.runner import ModelRunner
from abreast.update.watch.averages import Averages

T = TypeVar("T")
Keep = Callable[[str, Any, tuple[int, Place], int, bool], T]
"""Turns a result into what is kept of it. It gets the step's name, the result, its batch's index with its place, its
number of samples, and whether to take predictions from it: with a BatchLoss either the step or its function gives them.
"""
NEEDS_STEP = "`evaluate` needs a step that returns the loss. Pass `step` or `eval_step`."
NEEDS_FUNCTION = "`predict` needs a function: predict(data, lambda model, batch: model(batch[0]))."
NEEDS_GRADIENTS = (
    "Evaluation runs under torch.no_grad(). A step that takes gradients needs @torch.enable_grad() on it, or "
    "`with torch.enable_grad():` around its forward pass."
)
NO_VALUES = (
    "The evaluation step gave no loss, logs or predictions for any batch, so the loss is NaN. Return the loss or an "
    "abreast.Output. For a LightningModule, which reports through self.log, use abreast.from_lightning."
)


def check_loaders(loaders: Mapping[Any, Any]) -> None:
    if strangers := [name for name in loaders if not isinstance(name, str) or not name]:
        raise SetupError(f"Validation loaders are named by text, not by {strangers[0]!r}.")


def evaluate(
    runner: ModelRunner, averages: Averages, data: Data | Mapping[str, Data], limit: int | None, step: Step | None
) -> dict[str, float]:
    if not isinstance(data, Mapping):
        return _evaluate(runner, averages, data, limit, step, None)
    if not data:
        raise DataError("The dict of loaders is empty, so there is nothing to evaluate.")
    check_loaders(data)
    config, values = runner.state.config, dict[str, float]()
    by_loader = step is None and config.eval_steps_are_by_loader(data, runner.state.optimizers)
    for name, loader in data.items():
        own = _evaluate(runner, averages, loader, limit, config.eval_steps[name] if by_loader else step, name)
        values |= {f"{name}_{key}": value for key, value in own.items()}
    return values


def _evaluate(
    runner: ModelRunner, averages: Averages, data: Data, limit: int | None, step: Step | None, loader: str | None
) -> dict[str, float]:
    config, runtime, group = runner.state.config, runner.runtime, runner.mesh.data
    if not (steps := config.eval_steps if step is None else {"": step}):
        raise SetupError(NEEDS_STEP)
    runner.bring(step)
    metrics = MetricCollection({**(config.metrics or {}), **(config.eval_metrics or {})})
    first = _first_step(runner.state) if step is None else ""
    totals = {name: SortedMeans() if config.bitwise else Means() for name in steps}

    def keep(name: str, result: Any, place: tuple[int, Place], size: int, predicts: bool) -> tuple[str, Means]:
        means = Means()
        if (output := as_output(result)) is not None:
            weight = weight_of(output, size, runtime, runtime.reads_are_free)
            counts = isinstance(weight, Tensor) or weight
            if counts and (output.loss is None or isinstance(output.loss, BatchLoss)):
                means.add_logs(output.logs, weight, runtime)
            elif counts:
                means.add_output(output, weight, runtime)
            if metrics and name == first and predicts:
                metrics.stage(output, place, size)
        return name, means

    if limit is None:  # a trial before training would warn of a loss that training has a better warning for
        steps = {name: averages.watched(function, ("evaluation", loader, name)) for name, function in steps.items()}
    with closing(_batches(runner, data, steps, keep, metrics.discard, limit, loader=loader)) as batches:
        for kept in batches:
            metrics.commit()
            for name, means in kept:
                totals[name].add_all(means.sums)
    values = metrics.compute(group) if metrics and limit is None else {}
    total = join_steps({name: means.all_reduced(group, runtime) for name, means in totals.items()})
    if not total.sums and not values and limit is None:
        runner.world.warn(NO_VALUES)
    return with_metrics(total, steps, values)


def predict(runner: ModelRunner, data: Data, function: Step | None, seed: int | None, on_batch: OnBatch | None) -> Any:
    chosen, group = function or runner.state.config.eval_steps.get(_first_step(runner.state)), runner.mesh.data
    if chosen is None:
        raise SetupError(NEEDS_FUNCTION)
    if seed is not None:
        check_count("seed", seed, least=0)
    runner.bring(function)

    def keep(name: str, result: Any, place: tuple[int, Place], size: int, predicts: bool) -> Part:
        result = result if predicts else None
        if function is None and result is not None:
            result = result.preds if isinstance(result, Output) else None
            if result is None:
                raise ValueError(
                    "The step gives no predictions. Return abreast.Output(loss, preds=...), or pass a function: "
                    "predict(data, lambda model, batch: model(batch[0]))."
                )
        return Part(*place, size, to_host(result))

    with closing(_batches(runner, data, {"": chosen}, keep, lambda: None, None, seed, predicting=True)) as batches:
        if on_batch is None:
            return joined(gather([part for kept in batches for part in kept], group), "predict got")
        known: dict[str, Any] = {}
        for kept in batches:
            if (parts := gather(kept, group)) and runner.world.is_main:
                on_batch(joined(parts, "predict got", known))
    return None


def _micro_batch_size(runner: ModelRunner, feed: Feed) -> MicroBatchSize:
    """The run's, unless that is a `Tokens` whose lengths are not this data's."""
    state, tokens = runner.state, runner.state.micro_batch_size
    if not isinstance(tokens, Tokens):
        return lambda: state.micro_batch_size
    trains = state.optimizers or (state.data_fingerprint is not None and not state.resumed)
    if trains and not callable(tokens.lengths):  # they are the training data's, so its longest stands for every sample
        size = tokens.budget // max(1, int(tokens.lengths.max())) or 1
        return lambda: size
    if not feed.by_sample:  # an error would end a run at its first validation
        if state.config.bitwise:
            runner.world.warn(f"These batches are evaluated in one piece, whatever the budget. {NEEDS_SAMPLES}")
            return lambda: sys.maxsize
        runner.world.warn(f"These batches are evaluated in one piece per process, whatever the budget. {NEEDS_SAMPLES}")
        return lambda: None
    return lambda: tokens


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
    seed: int | None = None,
    predicting: bool = False,
    loader: str | None = None,
) -> Generator[list[T], None, None]:
    """For each batch, what was kept of this rank's pieces. `discard` is called before a batch is run again.

    `seed` stands in for the run's. Without it, the random numbers of `predicting` depend on how far training has come.
    """
    state, records = runner.state, StepRecords()
    with ExitStack() as stack:
        if seed is not None:
            stack.enter_context(state.seeded(seed))
        if seed is not None or not getattr(data, "persistent_workers", False):
            feed = stack.enter_context(closing(runner.feed(data, training=False)))
        else:
            if id(data) not in runner.feeds:
                runner.feeds[id(data)] = data, runner.feed(data, training=False)
            feed = runner.feeds[id(data)][1]
        feed.note_ordered(predicting)
        if predicting and seed is None and state.step:
            stack.enter_context(state.seeded(derive(state.seed, EVALUATION, state.step)))
        stack.enter_context(state.evaluating())
        stack.enter_context(torch.no_grad())
        buffers = runner.buffers.evaluated()
        for batch in islice(feed.batches(0, micro_batch_size=_micro_batch_size(runner, feed)), limit):
            if state.before_evaluating:
                state.before_evaluating()
            while (kept := _attempt(runner, batch, steps, keep, records, buffers, loader)) is None:
                discard()
                batch = runner.halve(batch)
            runner.announce_size()
            yield kept


def _attempt(
    runner: ModelRunner,
    batch: Batch,
    steps: Mapping[str, Step],
    keep: Keep[T],
    records: StepRecords,
    buffers: EvaluatedBuffers,
    loader: str | None,
) -> list[T] | None:
    """None if memory ran out on any rank."""
    state, kept, out_of_memory = runner.state, [], False
    wholes = {name: WholeBatch(runner, records[name], batch.count > 1) for name in steps}
    plain: set[str] = set()
    buffers.begin(batch.count)
    try:
        for piece in batch.pieces:
            position = Position(
                state.step, state.current_epoch, False, piece.number, piece.place, piece.size, piece.filler
            )
            position.in_batch(batch.size, batch.index, loader)
            for turn, (name, function) in enumerate(steps.items()):
                if runner.lazy:
                    runner.build_for_evaluation(function, piece, position)
                with runner.piece_context(), comm.taking_part(runner.world, not piece.filler) as tape:
                    result = runner.forward(function, piece.load(), position, (EVALUATION, batch.index, turn))
                warn_of_rounds(tape, batch, runner.mesh)
                predicts = True
                if isinstance(getattr(result, "loss", result), BatchLoss) and (output := as_output(result)):
                    result, predicts = output, has_predictions(output)
                    wholes[name].add(piece, output, weight_of(output, piece.size, runner.runtime, True), False)
                elif result is not None:
                    plain.add(name)
                if not piece.filler:
                    kept.append(keep(name, result, (batch.index, piece.place), piece.size, predicts))
            buffers.collect(piece.number, 0 if piece.filler else piece.size)
            runner.runtime.launch()
    except RuntimeError as error:
        if not (out_of_memory := runner.can_retry(error)):
            if "does not require grad" in str(error):
                add_note(error, NEEDS_GRADIENTS)
            raise
    finally:
        here.position = None
    if state.config.auto_size and any(runner.world.all_gather_object(out_of_memory)):
        return None
    buffers.merge(batch.size, batch.count)
    for turn, (name, whole) in enumerate(wholes.items()):
        if whole.exchange(name in plain):
            with runner.piece_context():
                output = whole.compute(position, (EVALUATION, batch.index, turn))
            if runner.mesh.data.rank == whole.callers[0]:
                kept.append(keep(name, output, (batch.index, 0), whole.samples, not whole.scores_pieces))
    return kept
