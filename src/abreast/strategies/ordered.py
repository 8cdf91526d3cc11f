"""Data parallelism that adds the pieces' gradients in the order of their numbers, on any number of ranks.

Piece k runs on rank k % size. After each round the ranks' buckets are added in the order of the ranks, and rank 0 then
adds its next piece to that sum. So the result is ((g0 + g1) + g2) + ..., as in a plain accumulation loop.
"""

from __future__ import annotations

import torch
from torch import Tensor

from abreast import comm
from abreast._torch import foreach_add, foreach_copy
from abreast.optim.gradients import as_real
from abreast.runtime import Number
from abreast.state import TrainState
from abreast.strategies.buckets import LABEL
from abreast.strategies.ddp import DDP
from abreast.strategies.mesh import Mesh

NOTHING = -0.0
"""What a missing gradient adds. Adding 0.0 would change the bits of a -0.0."""


class OrderedDDP(DDP):
    """One rank uses the buckets too, since a norm depends on where its values lie."""

    def setup(self, state: TrainState, mesh: Mesh) -> None:
        super().setup(state, mesh)
        self.reuses_gradients, self.hooked, self.overlaps, self.bucket_bytes = True, False, False, torch.inf

    def prepare(self, parameters: list[Tensor]) -> None:
        super().prepare(parameters)
        self._round = 0
        self._loose: list[tuple[int, int, Tensor]] = []
        """The gradients that are outside the buckets, each with its round and its parameter's index."""

    def _stays_alone(self, parameter: Tensor) -> bool:
        return False

    def between_pieces(self, parameters: list[Tensor]) -> None:
        self._take(parameters)
        comm.sum_in_order(self.group, self._flats(), LABEL)
        self._round += 1

    def _flats(self) -> list[Tensor]:
        """As real numbers, since torch adds complex ones by way of a product, which loses the sign of a zero."""
        return [as_real(bucket.flat).view(-1) for bucket in self.buckets]

    @torch.no_grad()
    def _take(self, parameters: list[Tensor]) -> None:
        """Moves the piece's gradients out of `.grad`, so that the next piece's are not added to them."""
        holds_sum = self._round > 0 and self.group.rank == 0
        for bucket in self.buckets:
            views, gradients = [], []
            for parameter, view in zip(bucket.parameters, bucket.views, strict=True):
                if parameter.grad is not None and not parameter.grad.is_sparse:
                    views.append(as_real(view))
                    gradients.append(as_real(parameter.grad.resolve_neg()))
                    self.taken.add(id(parameter))
                    parameter.grad = None
                elif not holds_sum:
                    as_real(view).fill_(NOTHING)
            if views:
                (foreach_add if holds_sum else foreach_copy)(views, gradients)
        for index, parameter in enumerate(parameters):
            if (gradient := parameter.grad) is not None:
                self._loose.append((self._round, index, gradient.coalesce() if gradient.is_sparse else gradient))
                parameter.grad = None

    def _sum(self, parameters: list[Tensor], totals: list[Number]) -> tuple[Tensor, Number]:
        self._take(parameters)
        vector = self._flagged(totals, bool(self._loose), parameters)
        comm.sum_in_order(self.group, [*self._flats(), vector], LABEL)
        return vector, self.runtime.norm([bucket.flat for bucket in self.buckets])

    def _sum_loose(self, parameters: list[Tensor]) -> dict[Tensor, Tensor]:
        own = [(round_, index, gradient.cpu()) for round_, index, gradient in self._loose]
        everyone = [each for theirs in self.group.all_gather_object(own) for each in theirs]
        sums: dict[Tensor, Tensor] = {}
        for _, index, gradient in sorted(everyone, key=lambda each: each[0]):  # the ranks stay in their order
            before, total = sums.get(parameters[index]), gradient.to(self.group.device)
            if before is not None:
                total = before + total if total.is_sparse else total + before  # a dense one must come first
            sums[parameters[index]] = total.coalesce() if total.is_sparse else total
        self._loose = []
        return sums
