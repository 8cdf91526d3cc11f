"""One pass over a batch under "fsdp": the pieces, and then what is left to sum."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from abreast import comm
from abreast._torch import local_tensor
from abreast.errors import SetupError
from abreast.optim.gradients import total_norm
from abreast.runtime import Number, Runtime
from abreast.strategies.base import PieceLoss
from abreast.strategies.sharded import ShardedModel

OUTSIDE = (
    "The step uses a parameter of a sharded module outside that module's forward pass, where only a part of it is "
    "here. Call the module itself, or leave it out of FSDP(modules=...); with modules=[] all is whole during a step."
)
COUNTERS = ("step", "mu_product", "eta", "mu")
"""The states of torch's optimizers that are one number, whatever the parameter's shape."""


class Passes:
    def __init__(self, model: ShardedModel, runtime: Runtime) -> None:
        self.model, self.runtime, self.lockstep, self.mesh = model, runtime, model.lockstep, model.mesh
        self.sums: dict[Tensor, Tensor] = {}
        """This rank's gradients of the model's `copies`."""
        self.open = False

    def prepare(self, parameters: list[Tensor]) -> None:
        if self.open:  # the last piece ended in an error
            self._rest()
        self.lockstep.want({parameter for parameter in parameters if parameter.requires_grad})
        self.sums = {}

    def forward(self, step: Callable[[], Any]) -> Any:
        if self.open and not torch.is_grad_enabled():
            self._rest()
        if not self.open:  # the function of a BatchLoss runs between a piece's forward and backward passes
            self.open = True
            for original, copy in self.model.copies.items():
                half = self.model.formats.working if original in self.model.halved else None
                original.grad, original.data = None, local_tensor(copy.detach()).to(half or copy.dtype)
                original.requires_grad_(copy.requires_grad)
            self.model.install({original: original for original in self.model.copies})
        try:
            result = self.lockstep.forward(step)
        except RuntimeError as error:
            if "DTensor" in str(error):
                raise SetupError(f"{OUTSIDE} PyTorch said: {error}") from error
            raise
        if isinstance(getattr(result, "loss", result), DTensor):
            raise SetupError(OUTSIDE)
        if self.model.parallel:
            self.model.parallel.check_result(result)
        if not torch.is_grad_enabled():
            self.lockstep.serve()
            self._rest()
        elif self.mesh.data.size > 1:
            self.lockstep.finish_forward()
        return result

    def backward(self, piece: PieceLoss) -> Iterator[Tensor | None]:
        loss, anchor = piece.loss, piece.anchor
        if piece.contributes and loss is not None:
            with self.lockstep.backward(adding=True):
                yield loss if anchor is None else loss + anchor
        elif anchor is not None:
            # The step's own collectives come between FSDP2's, so this rank must walk the same graph as the others.
            with self.lockstep.backward(adding=not piece.filler):
                yield anchor if loss is None else _Severed.apply(loss) + anchor
        else:
            yield None
        self.lockstep.serve()
        for original, copy in self.model.copies.items():
            if original.grad is not None and not piece.filler and copy in self.lockstep.wanted:
                gradient = original.grad.detach().to_dense().to(copy.dtype)
                self.sums[copy] = self.sums[copy] + gradient if copy in self.sums else gradient
        self._rest()

    def _rest(self) -> None:
        self.lockstep.rest()
        for original in self.model.copies:
            original.grad = None
        self.model.install(self.model.copies)
        self.open = False

    def reduce(self, parameters: list[Tensor], totals: list[Number]) -> tuple[list[float], float]:
        """The shards have been summed piece by piece. What is left are the copies, the totals and the norm."""
        model, runtime = self.model, self.runtime
        copies = [copy for copy in model.copies.values() if copy in self.lockstep.wanted]
        fulls = [
            self.sums[copy].contiguous() if copy in self.sums else torch.zeros_like(local_tensor(copy.detach()))
            for copy in copies
        ]
        # Under tensor parallelism, the ranks of a row each have the same gradient of what the plan does not divide.
        repeated = dict.fromkeys(p for p in parameters if p in self.lockstep.wanted and p in model.unplanned)
        squares = [self._square([p for p in parameters if p not in repeated]), *(self._square([p]) for p in repeated)]
        usages = [float(parameter in self.lockstep.used or parameter in self.sums) for parameter in parameters]
        vector = runtime.stack([*totals, *usages, *squares])
        comm.sum_in_place(self.mesh.data, [*(full.view(-1) for full in fulls), vector], "gradient exchange")
        count = len(totals) + len(usages)
        if model.parallel:
            vector = torch.cat([vector, runtime.stack([_squared(total_norm([full]), runtime) for full in fulls])])
            values = runtime.fetch(self.mesh.model.all_gather(vector))
            rows = [values[start : start + len(vector)] for start in range(0, len(values), len(vector))]
            sums, square = rows[self.mesh.model.rank], sum(row[count] for row in rows) + sum(rows[0][count + 1 :])
            self._check_alike([*repeated, *copies], [row[count + 1 :] for row in rows], square)
        else:
            if fulls:
                vector[-1] += _squared(runtime.norm(fulls), runtime)
            *sums, square = runtime.fetch(vector)
        for copy, full in zip(copies, fulls, strict=True):
            copy.grad = model.replicated(full)
        for parameter, used in zip(parameters, sums[len(totals) : count], strict=True):
            if not used:
                parameter.grad = None
        self.sums = {}
        self._wrap_scalar_states()
        return sums[: len(totals)], math.sqrt(square)

    def _square(self, parameters: list[Tensor]) -> Number:
        """This rank's share of the squared norm of their gradients. Other replicas repeat the first one's."""
        gradients = [local_tensor(parameter.grad) for parameter in parameters if parameter.grad is not None]
        if not (gradients and self.model.in_first_replica):
            return 0.0
        return _squared(total_norm(gradients) if self.model.parallel else self.runtime.norm(gradients), self.runtime)

    def _check_alike(self, parameters: list[Tensor], rows: list[list[float]], total: float) -> None:
        for parameter, squares in zip(parameters, zip(*rows, strict=True), strict=True):
            if math.isfinite(sum(squares)) and max(squares) - min(squares) > 0.05 * max(squares) + 1e-8 * total:
                name = next(name for name, each in self.model.state.named_parameters().items() if each is parameter)
                raise SetupError(
                    f"The gradient of {name!r} differs between ranks that run the same piece. If the weight meets "
                    "features that the plan divides, in a custom autograd function or as a module of its own in "
                    "FSDP(modules=...), leave that part out of the plan. Otherwise, see what the step does by rank."
                )

    def _wrap_scalar_states(self) -> None:
        """A scalar parameter's optimizer state is loaded as a plain tensor, since it looks like a counter."""
        for optimizer in self.model.state.optimizers.values():
            for copy in (copy for copy in self.model.copies.values() if copy.ndim == 0):
                for name, value in optimizer.state.get(copy, {}).items():
                    if type(value) is Tensor and name not in COUNTERS:
                        optimizer.state[copy][name] = self.model.shard(value, copy)


class _Severed(torch.autograd.Function):
    """Backward visits the graph behind this, but with no gradient: even zeros would become NaN there."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor) -> Tensor:
        return torch.zeros_like(loss)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:  # type: ignore[override]
        return None


def _squared(number: Number, runtime: Runtime) -> Number:
    return number.to(runtime.sum_dtype).square() if isinstance(number, Tensor) else number * number
