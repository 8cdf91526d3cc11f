"""The gradient of one batch: pieces forward and backward, one exchange, unscaling. It can be replayed."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from abreast import comm, tree
from abreast.metrics.collection import MetricCollection
from abreast.optim.gradients import gradients_of, parameters_of
from abreast.output import Output, Position, here
from abreast.precision import LossScale
from abreast.strategies.base import Finished, Number
from abreast.update.buffers import Buffers, Held
from abreast.update.rig import NOTHING, TRAINING, Rig
from abreast.update.tally import Tally, as_output, checked_loss, weight_of
from abreast.update.tasks import Step

Vote = Callable[[], Sequence[bool]]
_engine_run_backward = getattr(torch.autograd.graph, "_engine_run_backward", None)


@dataclass(slots=True)
class Request:
    """Which gradient is wanted. The same request gives the same random numbers."""

    name: str
    function: Step
    parameters: list[Tensor]
    batch: Any
    step: int
    epoch: int
    turn: int
    """How many gradients of this batch were asked for before."""
    meanwhile: Callable[[], None]
    """Work for the host, done once all pieces are launched and before it waits for the device."""


@dataclass(slots=True)
class Gradient:
    """What is known about the gradient that now stands in `.grad`. All ranks know the same, but for `findings`."""

    held: Held | None
    reference: Any
    """The total weight that was expected. None for a batch of one piece, which needs no weighting."""
    careful: bool
    """Whether values are read from the device as they come."""
    searching: bool = False
    tally: Tally = field(default_factory=Tally)
    norm: float = math.nan
    votes: tuple[bool, ...] = ()
    buffer_sums: list[float] | None = None
    findings: list[str] = field(default_factory=list)
    """What was not finite on this rank."""

    @property
    def finite(self) -> bool:
        return math.isfinite(self.norm) and math.isfinite(self.tally.loss)


class Differentiator:
    def __init__(self, rig: Rig) -> None:
        self.rig, self.replica, self.world = rig, rig.replica, rig.world
        self.scale = LossScale(rig.formats.loss_scale)
        self.narrow = torch.float16 in (rig.formats.autocast, rig.half)
        self.weight_per_sample = 1.0
        """Under fp16, the last step's. It keeps the gradient near its final size before the total weight is known."""
        self.names: dict[str, list[str]] = {}
        self.buffers = Buffers(rig.model.module, rig.replica)
        self.survey()

    def survey(self) -> None:
        """Looks for parameters and buffers anew. It is too slow to do on every step."""
        self.everything: list[Tensor] = list(self.rig.model.module.parameters())
        self.buffers.find()

    def parameters(self, optimizers: Any) -> list[Tensor]:
        return [p for optimizer in optimizers for p in parameters_of(optimizer)] if optimizers else self.everything

    def compute(self, request: Request, suite: MetricCollection | None = None, vote: Vote | None = None) -> Gradient:
        """Leaves the weighted mean gradient in `.grad`, and the merged buffers in the model."""
        rig = self.rig
        if rig.lazy:
            piece = next(iter(request.batch.pieces))
            rig.materialise(request.function, piece, _position(request, piece))
            self.survey()
        size_before, careful, rescaled = rig.micro_batch_size, self.replica.reads_are_free, False
        while True:
            gradient = self._pass(request, careful, suite, vote)
            tally, held = gradient.tally, gradient.held
            if tally.out_of_memory:
                request.batch = rig.halve(request.batch)
            elif tally.unseen_zeros:
                careful = True  # to spare reads, pieces were assumed to count
            elif self._misjudged_weight(gradient, request.batch.size) and not rescaled:
                rescaled = True
            elif not (held and gradient.buffer_sums and held.forget_resized(gradient.buffer_sums)):
                break
            if held:
                held.restore()
            if suite:
                suite.discard()
        if rig.micro_batch_size != size_before:
            rig.announce_size()
        if tally.weight and gradient.finite:
            self._finish(gradient, request)
        return gradient

    def replay(self, request: Request, first: Gradient) -> Gradient:
        """The gradient at the present weights, from the same start. Buffers stay as the first pass left them."""
        if first.held is None:
            return self.compute(request)
        after = self.buffers.hold()
        first.held.restore()
        gradient = self.compute(request)
        after.restore()
        return gradient

    def search(self, request: Request) -> list[str]:
        """Runs the batch once more, slowly, to see what is not finite on this rank."""
        gradient = self._pass(request, True, None, None, searching=True)
        if gradient.held:
            gradient.held.restore()
        return gradient.findings

    def clear(self, parameters: list[Tensor]) -> None:
        for parameter in self.everything:
            parameter.grad = None
        for parameter in parameters:
            parameter.grad = None

    def _pass(
        self, request: Request, careful: bool, suite: Any, vote: Vote | None, searching: bool = False
    ) -> Gradient:
        batch, replica = request.batch, self.replica
        held = self.buffers.hold() if self.buffers.groups else None
        reference = self._reference(batch.size) if batch.count > 1 else None
        gradient = Gradient(held, reference, careful, searching)
        shared = batch.count > 1 or self.world.size > 1
        self.clear(request.parameters)
        replica.begin(request.parameters)
        rounds = len(batch.pieces)
        try:
            for round_, piece in enumerate(batch.pieces, 1):
                with (
                    self.rig.around_piece(),
                    comm.taking_part(self.world, not piece.filler) if shared else NOTHING as tape,
                ):
                    counts = self._piece(request, piece, round_ == rounds, tape, gradient, suite)
                if held and shared:
                    held.collect(piece.number, piece.size if counts else 0)
                if searching and counts:
                    _search_gradients(request.parameters, gradient)
                if rounds > 1:
                    replica.settle()
        except BaseException as error:
            if not (isinstance(error, RuntimeError) and self.rig.survives(error)):
                if held:
                    held.restore()
                raise
            gradient.tally.out_of_memory = 1.0
        finally:
            here.position = None
        self._exchange(request, gradient, vote() if vote else (), held.numbers() if held and shared else [])
        return gradient

    def _piece(
        self, request: Request, piece: Any, last: bool, tape: Any, gradient: Gradient, suite: MetricCollection | None
    ) -> bool:
        rig, tally = self.rig, gradient.tally
        began = rig.clock.mark()
        data = piece.load()
        rig.clock.book("data", began)
        path = (TRAINING, request.step, request.turn)
        output = as_output(rig.forward(request.function, data, _position(request, piece), path, last))
        loss, counts = None, False
        weight: Number = 0.0
        if output is not None:
            weight = weight_of(output, piece.size, self.replica, gradient.careful)
            counts = not piece.filler and (isinstance(weight, Tensor) or weight > 0)
            loss = checked_loss(output)
            if counts:
                self._count(output, weight, piece.size, gradient)
                tally.differentiable += loss.requires_grad
                if suite:
                    suite.stage(output, (request.batch.index, piece.offset), piece.size)
            share = self._scale() if gradient.reference is None else weight * (self._scale() / gradient.reference)
            loss = _times(loss, share) if loss.requires_grad else None
        communicated = tape is not None and tape.used
        if communicated and request.batch.count > self.world.size:
            self.world.warn(
                "The step gathers or reduces over the processes, but a batch takes several rounds, so each call sees "
                "only its own round's pieces and the result depends on the process count. Leave micro_batch_size out."
            )
        anchor = tape.anchor() if communicated else None
        finished = Finished(loss, counts, piece.filler, last, anchor, communicated or gradient.searching)
        self._backward(request, finished, weight, gradient)
        return counts

    def _scale(self) -> Number:
        return self.scale.value

    def _reference(self, samples: int) -> Number:
        return samples * self.weight_per_sample

    def _backward(self, request: Request, finished: Finished, weight: Number, gradient: Gradient) -> None:
        own = self.rig.settings.backward
        self.replica.backward(finished, (lambda loss: own(loss, request.name, finished.last)) if own else _run_backward)

    def _count(self, output: Output, weight: Number, samples: int, gradient: Gradient) -> None:
        tally = gradient.tally
        tally.means.add_output(output, weight, self.replica)
        tally.samples += samples
        if isinstance(weight, Tensor):
            tally.unseen_zeros = tally.unseen_zeros + ~((weight > 0) & weight.isfinite())
        so_far = tally.means.sums["loss"][0]
        suspect = gradient.searching or (isinstance(so_far, float) and not math.isfinite(so_far))
        if suspect and (finding := _bad_values(output)):
            gradient.findings.append(finding)

    def _exchange(self, request: Request, gradient: Gradient, votes: Sequence[bool], buffers: list[Number]) -> None:
        names = self.names.setdefault(request.name, ["loss"])
        own = gradient.tally.numbers(names)
        request.meanwhile()
        with self.exchanging():
            sums, gradient.norm = self.replica.exchange(request.parameters, [*own, *map(float, votes), *buffers])
        gradient.tally.take(sums, names, self.world, self.replica)
        gradient.votes = tuple(map(bool, sums[len(own) : len(own) + len(votes)]))
        gradient.buffer_sums = sums[len(own) + len(votes) :]

    def exchanging(self) -> AbstractContextManager[None]:
        return self.rig.clock.timing("exchange") if self.world.size > 1 else NOTHING

    def _misjudged_weight(self, gradient: Gradient, samples: int) -> bool:
        """Whether fp16 may have overflowed or underflowed only because the total weight was not as expected."""
        if not self.narrow or not gradient.tally.weight:
            return False
        self.weight_per_sample = gradient.tally.weight / samples
        ratio = gradient.tally.weight / gradient.reference if gradient.reference else 1.0
        return ratio < 1 / 8 or (ratio > 2 and not math.isfinite(gradient.norm))

    def _finish(self, gradient: Gradient, request: Request) -> None:
        tally = gradient.tally
        if not tally.differentiable:
            raise RuntimeError(
                "The loss does not depend on any parameter that requires a gradient. Look for .detach(), .item() or "
                "no_grad in the step; to leave a piece out, return None."
            )
        factor = (gradient.reference / tally.weight if gradient.reference else 1.0) / self.scale.value
        if factor != 1.0:
            self.replica.multiply(request.parameters, factor)
            gradient.norm *= factor
        if gradient.held and gradient.buffer_sums:
            gradient.held.merge(gradient.buffer_sums, tally.samples, request.batch.count)


def _position(request: Request, piece: Any) -> Position:
    return Position(request.step, request.epoch, True, piece.number, piece.offset, piece.size, piece.filler)


def _run_backward(loss: Tensor) -> None:
    """`loss.backward()` without its checks of arguments, which a small model's step would notice."""
    if type(loss) is not Tensor or not loss.is_floating_point() or _engine_run_backward is None:
        return loss.backward()
    seeds = (torch.ones_like(loss),)
    try:
        _engine_run_backward((loss,), seeds, False, False, (), allow_unreachable=True, accumulate_grad=True)
    except RuntimeError as error:
        if "backward through the graph a second time" not in str(error):
            raise
        raise RuntimeError(
            "The loss's graph has already been run backward. The step only returns the loss: take `loss.backward()` "
            "out of it, and detach any tensor that it keeps from one call to the next."
        ) from error
    return None


def _times(loss: Tensor, share: Number) -> Tensor:
    if isinstance(share, float) and share == 1.0:
        return loss
    wide = loss.float() if loss.element_size() < 4 else loss
    return wide * (share.to(wide.dtype) if isinstance(share, Tensor) else share)


def _count_bad(values: Any) -> tuple[int, int]:
    floats = [tensor for tensor in tree.tensors(values) if tensor.is_floating_point()]
    return sum(int((~tensor.isfinite()).sum()) for tensor in floats), sum(tensor.numel() for tensor in floats)


def _bad_values(output: Output) -> str:
    (in_loss, _), (in_preds, preds) = _count_bad(output.loss), _count_bad(output.preds)
    if not in_loss and not in_preds:
        return ""
    return f"{in_loss} of 1 values in the loss" + (f" and {in_preds} of {preds} in the predictions" if preds else "")


def _search_gradients(parameters: list[Tensor], gradient: Gradient) -> None:
    if not gradient.findings and not all(bool(values.isfinite().all()) for values in gradients_of(parameters)):
        gradient.findings.append("the gradient, though 0 values in the loss and the predictions")
