"""Going over data without learning from it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from abreast import comm
from abreast.data.concatenate import join, to_host
from abreast.data.feed import Feed
from abreast.errors import SetupError
from abreast.metrics.collection import MetricCollection
from abreast.output import Output, Position, here
from abreast.update.rig import EVALUATION, NOTHING, Rig
from abreast.update.tally import Means, as_output, weight_of, with_metrics
from abreast.update.tasks import Step

Keep = Callable[[str, Any, Any, int], Any]
"""Turns (step's name, its result, the piece, the batch's index) into what is kept of it."""


class Evaluator:
    def __init__(self, rig: Rig) -> None:
        self.rig, self.replica, self.world = rig, rig.replica, rig.world
        self.kept: dict[int, tuple[Any, Feed]] = {}
        """The feeds of loaders with persistent workers, with the loader, whose id must stay taken."""

    def close(self) -> None:
        while self.kept:
            self.kept.popitem()[1][1].close()

    def evaluate(self, data: Any, step: int, epoch: int, limit: int | None = None) -> dict[str, float]:
        steps = self.rig.settings.eval_steps
        if not steps:
            raise SetupError("`evaluate` needs a step that returns the loss. Pass `step` or `eval_step`.")
        suite, total, lead = MetricCollection(self.rig.settings.metrics), Means(), self._lead()

        def keep(name: str, result: Any, piece: Any, index: int) -> Means:
            means = Means()
            if (output := as_output(result)) is not None:
                weight = weight_of(output, piece.size, self.replica, self.replica.reads_are_free)
                if output.loss is not None and (isinstance(weight, Tensor) or weight):
                    means.add_output(output, weight, self.replica, f"{name}/loss" if name else "loss")
                if suite and name == lead:
                    suite.stage(output, (index, piece.offset), piece.size)
            return means

        with closing(self._batches(data, steps, keep, suite.discard, step, epoch, limit)) as batches:
            for kept in batches:
                suite.commit()
                for means in kept:
                    for name, pair in means.sums.items():
                        total.add(name, *pair)
        metrics = suite.compute(self.world) if suite and limit is None else {}
        return with_metrics(total.merged(self.world, self.replica), steps, metrics)

    def predict(self, data: Any, function: Step | None, step: int, epoch: int) -> Any:
        chosen = function or self.rig.settings.eval_steps.get(self._lead())
        if chosen is None:
            raise SetupError("`predict` needs a function: predict(data, lambda model, batch: model(batch[0])).")

        def keep(name: str, result: Any, piece: Any, index: int) -> tuple[tuple[int, int], Any, int]:
            if function is None and result is not None:
                result = result.preds if isinstance(result, Output) else None
                if result is None:
                    raise ValueError(
                        "The step gives no predictions. Return abreast.Output(loss, preds=...), or pass a function: "
                        "predict(data, lambda model, batch: model(batch[0]))."
                    )
            return (index, piece.offset), to_host(result), piece.size

        with closing(self._batches(data, {"": chosen}, keep, lambda: None, step, epoch, None)) as batches:
            parts = [part for kept in batches for part in kept if part[1] is not None]
        if self.world.size > 1:
            parts = [part for ranks_parts in self.world.all_gather_object(parts) for part in ranks_parts]
        parts.sort(key=lambda part: part[0])
        return join([result for _, result, _ in parts], [size for _, _, size in parts]) if parts else None

    def _lead(self) -> str:
        steps, lead = self.rig.settings.eval_steps, self.rig.recipe.lead
        return lead if lead in steps else next(iter(steps), "")

    def _batches(
        self,
        data: Any,
        steps: Mapping[str, Step],
        keep: Keep,
        forget: Callable[[], object],
        step: int,
        epoch: int,
        limit: int | None,
    ) -> Any:
        """For each batch, what was kept of this rank's pieces. `forget` is called before a batch is done again."""
        rig = self.rig
        with self._feed(data) as feed, self._evaluating():
            for batch in islice(feed.batches(0, micro_batch_size=lambda: rig.micro_batch_size), limit):
                size_before = rig.micro_batch_size
                while (kept := self._attempt(batch, steps, keep, step, epoch)) is None:
                    forget()
                    batch = rig.halve(batch)
                if rig.micro_batch_size != size_before:
                    rig.announce_size()
                yield kept

    def _attempt(self, batch: Any, steps: Mapping[str, Step], keep: Keep, step: int, epoch: int) -> list[Any] | None:
        rig = self.rig
        kept: list[Any] | None = []
        try:
            for piece in batch.pieces:
                position = Position(step, epoch, False, piece.number, piece.offset, piece.size, piece.filler)
                for turn, (name, function) in enumerate(steps.items()):
                    if rig.lazy:
                        rig.materialise(function, piece, position)
                    with rig.around_piece(), comm.taking_part(self.world, not piece.filler):
                        result = rig.forward(function, piece.load(), position, (EVALUATION, batch.index, turn), True)
                    if kept is not None and not piece.filler:
                        kept.append(keep(name, result, piece, batch.index))
                self.replica.settle()
        except RuntimeError as error:
            if not rig.survives(error):
                raise
            kept = None
        finally:
            here.position = None
        if rig.settings.auto_size and any(self.world.all_gather_object(kept is None)):
            return None
        return kept

    def _feed(self, data: Any) -> AbstractContextManager[Feed]:
        if not getattr(data, "persistent_workers", False):
            return closing(self.rig.feed(data, training=False))
        if id(data) not in self.kept:
            self.kept[id(data)] = data, self.rig.feed(data, training=False)
        return nullcontext(self.kept[id(data)][1])

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        average = self.rig.settings.average
        averaged = average._applied(self.rig.recipe.named_parameters()) if average and average.evaluate else NOTHING
        with self.rig.model.evaluating(), torch.no_grad(), averaged:
            yield
