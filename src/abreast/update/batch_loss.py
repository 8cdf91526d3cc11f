"""A `BatchLoss` on one batch: collecting the pieces' values, and calling its function on them all."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast import comm, tree
from abreast.data.order import Layout, Order
from abreast.data.pieces import Piece, Place, first_row
from abreast.errors import SetupError
from abreast.output import BatchLoss, Output, Position, here
from abreast.precision import Promoting
from abreast.runtime import Number
from abreast.update import closures
from abreast.update.gather import checked_result, describe, gather, has_predictions, join, list_warning
from abreast.update.runner import ModelRunner

CHECKED_BATCHES = 3
"""For how many batches of each step the checks run that need a host sync."""


class StepRecord:
    """What earlier batches have shown about one step function. It is the same on all ranks."""

    def __init__(self) -> None:
        self.plain = False
        """Whether it has returned ordinary losses, and never a BatchLoss. The ranks then do not ask each other."""
        self.joined = 0
        """How many of its batches were joined."""
        self.layouts: dict[str, list[Layout]] = {}


class StepRecords(dict[Hashable, StepRecord]):
    def __missing__(self, key: Hashable) -> StepRecord:
        return self.setdefault(key, StepRecord())


class Share(NamedTuple):
    """What one piece gave. The other ranks get it with a description in place of the tensors."""

    place: Place
    size: int
    weight: Number
    values: tuple[Any, ...]
    fingerprints: closures.Fingerprints


class Report(NamedTuple):
    """What a rank tells the others after its last forward pass."""

    shares: list[Share]
    has_function: bool
    plain_losses: bool
    gave_up: bool


class WholeBatch:
    """All ranks call `add` for each piece, then `exchange`, and if that is true `compute`."""

    def __init__(self, runner: ModelRunner, record: StepRecord, cut: bool) -> None:
        self._runner, self._record, self._group, self._cut = runner, record, runner.mesh.data, cut
        self._bitwise = runner.state.config.bitwise
        self.checks = cut and record.joined < CHECKED_BATCHES
        self.shares: list[Share] = []
        self._function: Callable[..., Any] | None = None
        self._output = Output(None)
        """The last piece's, without its loss."""
        self._reports: list[Report] = []
        self._seen = False
        self._called = [False]
        """In a list, since the hooks that look at it must not keep this object alive."""

    def add(self, piece: Piece, output: Output, weight: Number, keep_graph: bool) -> None:
        """Unless `keep_graph`, the values become leaves, so that the piece's activations are freed."""
        assert isinstance(output.loss, BatchLoss)
        fn, values, self._seen = output.loss.fn, output.loss.values, True
        if keep_graph or not torch.is_grad_enabled() or not closures.holds_graph(fn):
            self._function = fn
        # Only which fields are set matters, and the values would keep the activations alive.
        logs, preds = dict.fromkeys(output.logs or (), 0.0), True if has_predictions(output) else None
        self._output = Output(None, preds, weight=None if output.weight is None else 1.0, logs=logs)
        if not piece.filler:
            if self._bitwise:  # the other ranks get them in this layout, and a kernel's bits may depend on that
                values = tree.map_tensors(lambda tensor: _leaf(tensor, torch.contiguous_format), values)
            elif not keep_graph:
                values = tree.map_tensors(_leaf, values)
            held = closures.fingerprints(fn, self.checks) if self._cut else {}
            self.shares.append(Share(piece.place, piece.size, weight, values, held))

    def exchange(self, plain_losses: bool, gave_up: bool = False) -> bool:
        """Whether the batch has a BatchLoss to compute. `plain_losses` says that a piece here had an ordinary one.

        A rank whose pieces all returned None cannot know by itself, so the ranks ask each other until they have seen
        what the step returns.
        """
        if self._reports or (self._record.plain and not self._seen):
            return False
        own = Report(self.shares, self._function is not None, plain_losses, gave_up)
        self._reports = [own]
        if self._group.size > 1:
            described = [share._replace(values=describe(share.values)) for share in self.shares]
            with self._own_collectives():
                self._reports = self._group.all_gather_object(own._replace(shares=described))
        joins, plain = any(report.shares for report in self._reports), any(r.plain_losses for r in self._reports)
        if joins and plain:
            raise SetupError(
                "The step returned a BatchLoss for some pieces of a batch and an ordinary loss for others. Return a "
                "BatchLoss for all, or None for a piece that has nothing to give."
            )
        if any(report.gave_up for report in self._reports):
            return False
        if any(report.shares and not report.has_function for report in self._reports):
            raise SetupError(
                "The step returned None for a rank's last piece, and the function of its BatchLoss holds a tensor of "
                "an earlier one. Let the function take what it needs from the model, or give empty values, not None."
            )
        self._record.joined += joins
        self._record.plain = plain and not self._record.joined
        return joins

    @property
    def samples(self) -> int:
        return sum(share.size for report in self._reports for share in report.shares)

    @property
    def callers(self) -> list[int]:
        """The ranks that call the function: all but those whose pieces returned None. The first one counts the loss."""
        return [rank for rank, report in enumerate(self._reports) if report.has_function]

    @property
    def parts(self) -> int:
        """How many of the callers pass the function's gradient on to the parameters. Equal parts would round."""
        return 1 if self._bitwise else len(self.callers)

    @property
    def scores_pieces(self) -> bool:
        """Whether the metrics get their predictions from the step, rather than from the function."""
        return has_predictions(self._output)

    def compute(self, position: Position, seed_path: tuple[int, ...]) -> Output | None:
        """The function's result with the batch's weight, or None on a rank that has no function.

        Every caller's backward pass reaches the parameters that the function uses, so each must take an equal part of
        the loss. The gradient of this rank's values, which only it passes on, is multiplied back here.
        """
        shares = [share for report in self._reports for share in report.shares]
        own = [share.values for share in self.shares]
        if self._cut and torch.is_grad_enabled():
            own = tree.map_tensors(lambda tensor: self._with_gradient_times(tensor, self.parts), own)
        if self.checks and (warning := list_warning([(share.size, share.values) for share in shares])):
            self._runner.world.warn(warning)
        with self._own_collectives():
            pieces = gather(self._group, own, [[share.values for share in report.shares] for report in self._reports])
        ranked = sorted(range(len(shares)), key=lambda k: first_row(shares[k].place))
        order = Order([(0, shares[k].place) for k in ranked], "A value of a BatchLoss has", self._record.layouts)
        joined = join([pieces[k] for k in ranked], order)
        fn, differing = self._function, closures.differing([share.fingerprints for share in shares])
        if fn is not None and differing and (warning := closures.warning_for(fn, differing)):
            self._runner.world.warn(warning)

        def call(model: Any, data: None) -> Any:
            if fn is None:
                return None  # a strategy that shards the model still needs this rank
            # With half weights a model returns float32, which the function may combine with those weights.
            promoting = Promoting() if self._runner.formats.half else nullcontext()
            with promoting, closures.RefusingUse(fn, differing) if differing else nullcontext():
                return fn(*joined)

        size, before = position.batch_size, here.position
        whole = Position(position.step, position.epoch, position.training, 0, 0, size).in_batch_of(position)
        try:
            # The function is written for one device, so a gather or a synchronised BatchNorm in it has nothing to add.
            with comm.using(comm.alone(self._group.device)) if self._cut else nullcontext():
                result = self._runner.forward(call, None, whole, (*seed_path, -1))
        finally:
            here.position = before
        self._function, self._called[0] = None, True
        if fn is None:
            return None
        output = checked_result(result, self._output, position.training)
        weight = sum((share.weight for share in shares[1:]), shares[0].weight)
        return output if output.weight is not None else dataclasses.replace(output, weight=weight)

    def _with_gradient_times(self, tensor: Tensor, factor: int) -> Tensor:
        called = self._called

        def hook(gradient: Tensor | None) -> Tensor | None:
            if not called[0]:
                raise SetupError(
                    "The function of a BatchLoss takes a gradient through the model, but it has the graph of one piece "
                    "only. Take that gradient in the step and pass it as a value, or call the layer in the function."
                )
            return gradient if gradient is None or factor == 1 else gradient * factor

        if tensor.requires_grad:
            tensor = tensor.view_as(tensor)
            tensor.register_hook(hook)
        return tensor

    def _own_collectives(self) -> AbstractContextManager[Any]:
        """Keeps these off the step's tape, where a filler would take no part."""
        return comm.taking_part(self._group, True)


def _leaf(tensor: Tensor, memory_format: torch.memory_format = torch.preserve_format) -> Tensor:
    memory_format = memory_format if tensor.layout is torch.strided else torch.preserve_format
    copy = tensor.detach().clone(memory_format=memory_format)  # a view would keep its base alive
    return copy.requires_grad_(tensor.requires_grad)
