"""Training on a `BatchLoss`, with one piece's activations at a time.

Each piece but a rank's last runs forward and keeps only its values. The last keeps its graph, and the whole batch's
loss runs backward through it. That also gives the gradient of the earlier pieces' values. Those pieces then run again,
with the same random numbers and buffers, to pass it on to the model.

Under `bitwise=True` the last piece runs again too, so that the gradients come in one order: first the function's own,
from a single rank, and then each piece's.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast import comm, tree
from abreast._torch import BatchNorm
from abreast.buffers import Buffers, BufferSnapshot, Slot
from abreast.data.pieces import Piece, Place, first_row
from abreast.errors import SetupError
from abreast.optim.gradients import scaled
from abreast.output import TRAINING, BatchLoss, Output, checked_loss
from abreast.placement import like
from abreast.runtime import Number
from abreast.stats import StepStats, weight_of
from abreast.update import reporting
from abreast.update.batch_loss import StepRecord, WholeBatch
from abreast.update.gather import has_predictions
from abreast.update.runner import ModelRunner
from abreast.update.work import Work

Stage = Callable[[Work, Output, Place, int, StepStats], None]
"""Gives the metrics an output, with the place and the number of its samples."""
UNREPEATABLE = (
    "A piece gave other values when it ran again for the gradient of its BatchLoss{}. Draw random numbers from the "
    "global generators, and keep state in buffers, since abreast restores those."
)


class Backward(NamedTuple):
    """What a piece runs backward."""

    loss: Tensor | None
    last: bool
    """Whether this is the rank's last backward pass for the batch."""


class GradientCache:
    """One pass over a batch whose step may return a BatchLoss."""

    def __init__(
        self, runner: ModelRunner, buffers: Buffers, stage: Stage, record: StepRecord, work: Work, stats: StepStats
    ) -> None:
        self._runner, self._buffers, self._stage, self._work, self._stats = runner, buffers, stage, work, stats
        self._group, self._bitwise = runner.mesh.data, runner.state.config.bitwise
        self._cut = work.batch.count > 1 or self._group.size > 1 or self._bitwise
        self._whole = WholeBatch(runner, record, self._cut)
        self.again: Sequence[Piece] = ()
        """The pieces that must run a second time, once the first pass is over."""
        self._computed = self._is_spare = False
        """Whether the function has run, and whether another rank passes on its gradient for the parameters."""
        self._samples = 0
        """Those of the running piece that count in the buffers."""
        self._after: BufferSnapshot | None = None
        """The buffers after the function."""
        self._originals: list[tuple[Slot, Tensor]] = []
        """The tensors that a copy stands in for until the last backward pass. Others may refer to them."""

    def backward_for(self, piece: Piece, output: Output | None, last: bool, scale: Number) -> Backward | None:
        """Takes a piece's forward pass. Returns None if the piece has an ordinary loss, or none."""
        loss = output.loss if output is not None and isinstance(output.loss, BatchLoss) else None
        if self._computed:
            return Backward(self._cached(piece, loss), last)
        self._samples = piece.size if loss is not None and not piece.filler else 0
        if output is not None and loss is not None:
            self._add(piece, output, last)
        plain = bool(self._stats.samples) or (output is not None and loss is None)
        if not (last and self._whole.exchange(plain)):
            return None if loss is None else Backward(None, False)
        self._computed, self.again = True, self._work.batch.pieces[: None if self._bitwise else -1]
        self._is_spare = self._bitwise and self._group.rank != self._whole.callers[0]
        self._stats.expected_weight = None  # the function has weighted the samples as it wants
        return Backward(self._compute(piece, scale), not self.again)

    def end_piece(self, piece: Piece, last: bool) -> None:
        """Sets the buffers for the next piece or, after the `last` backward pass, for the next batch."""
        if self._is_spare:
            self._is_spare = False
            for parameter in self._work.parameters:
                parameter.grad = None
        if self._stats.buffers and self._cut and not self._computed:
            self._stats.buffers.collect(piece.number, self._samples)
        elif self._stats.buffers and self._after and not last:
            self._stats.buffers.restore()
        elif self._after:
            self._after.restore()
            for slot, tensor in self._originals:
                if slot.get() is not None:
                    _overwrite(tensor, slot.get().detach())
                    slot.set(tensor)

    def give_up(self) -> None:
        """Memory ran out. The other ranks may be waiting to hear of this one's pieces."""
        self._whole.exchange(False, gave_up=True)

    def _add(self, piece: Piece, output: Output, last: bool) -> None:
        work, runtime = self._work, self._runner.runtime
        weight = weight_of(output, piece.size, runtime, work.read_weights or self._cut)
        self._whole.add(piece, output, weight, keep_graph=last)
        self._stats.weighted += output.weight is not None
        if not piece.filler and (isinstance(weight, Tensor) or weight > 0):
            self._stats.means.add("loss", 0.0, 0.0)
            self._stats.means.add_logs(output.logs, weight, runtime)
            if has_predictions(output):
                rest = Output(None, output.preds, output.target, output.weight, output.logs, output.extra)
                self._stage(work, rest, piece.place, piece.size, self._stats)

    def _compute(self, piece: Piece, scale: Number) -> Tensor | None:
        """This rank's part of the whole batch's loss."""
        work, stats, whole, runtime = self._work, self._stats, self._whole, self._runner.runtime
        if stats.buffers and self._cut:
            with self._runner.masters():
                self._merge_buffers(piece, stats.buffers)
        output = whole.compute(work.position(piece), (TRAINING, work.step, work.turn))
        if stats.buffers and self._cut:
            with self._runner.masters():
                self._keep_buffers()
        if whole.checks and self._group.size > 1 and not self._runner.state.config.auto_size:
            self._compare_ranks(output)
        if output is None:
            return None
        loss = checked_loss(output)
        if self._group.rank == whole.callers[0]:
            weight = weight_of(output, whole.samples, runtime, work.read_weights)
            stats.weighted += isinstance(weight, Tensor) or weight != whole.samples  # the function gave its own
            if isinstance(weight, Tensor) or weight > 0:
                reporting.count_piece(work, output, weight, whole.samples, stats, runtime)
                if not whole.scores_pieces:
                    self._stage(work, output, 0, whole.samples, stats)
        if work.searching or (runtime.reads_are_free and not loss.isfinite()):
            tensors = tree.tensors([share.values for share in whole.shares])
            if bad := sum(int(tensor.isnan().sum()) for tensor in tensors):
                stats.findings.insert(0, f"{bad} of the values given to BatchLoss")
        return scaled(loss, scale / whole.parts) if loss.requires_grad else None

    def _cached(self, piece: Piece, loss: BatchLoss | None) -> Tensor | None:
        """A scalar whose backward pass gives the piece's values the gradient that they had in the batch's loss."""
        if piece.filler:  # the collate function dropped all of its samples
            return None
        share = next((share for share in self._whole.shares if first_row(share.place) == piece.offset), None)
        leaves, values = (tree.tensors(each.values) if each is not None else [] for each in (share, loss))
        if [leaf.shape for leaf in leaves] != [value.shape for value in values]:
            raise SetupError(UNREPEATABLE.format(""))
        pairs = [(leaf, value) for leaf, value in zip(leaves, values, strict=True) if leaf.grad is not None]
        if self._whole.checks and not all(_close(leaf, value) for leaf, value in pairs):
            self._runner.world.warn(UNREPEATABLE.format(", so the gradient is wrong"))
        return _Inject.apply([leaf.grad for leaf, _ in pairs], *(value for _, value in pairs)) if pairs else None

    def _compare_ranks(self, output: Output | None) -> None:
        with comm.taking_part(self._group, True):
            losses = self._group.all_gather_object(None if output is None else checked_loss(output).item())
        first, *others = (loss for loss in losses if loss is not None)
        if math.isfinite(first) and not all(math.isclose(first, other, rel_tol=1e-4, abs_tol=1e-7) for other in others):
            self._runner.world.warn(
                "The function of a BatchLoss gives another loss on each rank, so the result depends on the process "
                "count. It may use the model's parameters and buffers; pass all that comes from the piece as values."
            )

    def _merge_buffers(self, piece: Piece, snapshot: BufferSnapshot) -> None:
        """Gives the function the buffers as the whole batch leaves them, the same on every rank."""
        runtime, stats = self._runner.runtime, self._stats
        slots = [slot for slot in snapshot.slots() if not isinstance(slot.owner, BatchNorm)]
        live = {id(tensor): tensor.detach().clone() for slot in slots if (tensor := slot.get()) is not None}
        snapshot.collect(piece.number, self._samples)
        before, stats.buffers_merged = [(slot, slot.get()) for slot in slots], True
        with comm.taking_part(self._group, True):
            sums = runtime.fetch(self._group.all_reduce(runtime.stack(snapshot.flags())))
            stats.repeat = snapshot.drop_resized(sums)
            if not stats.repeat:
                snapshot.merge(sums, self._whole.samples, self._work.batch.count)
        # The last piece's graph may have saved a buffer. That tensor keeps its value, and the model gets a copy.
        kept = [(slot, each, live[id(each)]) for slot, each in before if id(each) in live and slot.get() is each]
        changes = runtime.read([tensor.shape != value.shape or (tensor != value).any() for _, tensor, value in kept])
        for (slot, tensor, value), changed in zip(kept, changes, strict=True):
            if changed:
                self._originals.append((slot, tensor))
                slot.set(like(tensor, tensor.detach().clone()))
                _overwrite(tensor, value)

    def _keep_buffers(self) -> None:
        callers = self._whole.callers
        if len(callers) < self._group.size:
            slots = [slot for slot in self._buffers.slots() if slot.get() is not None]
            with comm.taking_part(self._group, True):
                values = self._group.broadcast_object({slot.path: slot.get().detach() for slot in slots}, callers[0])
            for slot in (slot for slot in slots if slot.path in values):
                _overwrite(slot.get(), values[slot.path].to(slot.get().device))
        self._after = self._buffers.snapshot()


def _overwrite(tensor: Tensor, value: Tensor) -> None:
    if tensor.shape == value.shape:
        tensor.data.copy_(value)
    else:
        tensor.data = value.clone()


def _close(first: Tensor, second: Tensor) -> bool:
    """Kernels that are not deterministic round differently each time."""
    ones, others = (tensor.detach().nan_to_num(0, 0, 0) for tensor in (first, second))
    slack = math.sqrt(torch.finfo(ones.dtype).eps) * ones.abs().max() if ones.numel() else 0.0
    return not bool(((ones - others).abs() > slack).any())


class _Inject(torch.autograd.Function):
    """A zero whose backward pass gives each of `values` its entry of `gradients`, which are scaled already."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *values: Tensor) -> Tensor:
        ctx.gradients = gradients
        return torch.zeros((), device=values[0].device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return None, *ctx.gradients
