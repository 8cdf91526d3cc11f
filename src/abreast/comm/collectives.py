"""What each collective does to one tensor.

There are three stages, so that the middle one can run in the background: the constructor prepares the input,
`exchange` communicates outside autograd, and `finish` shapes the result. `present` says whether this rank has data,
and is None outside `taking_part`.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from abreast.comm.autograd import masked
from abreast.comm.primitives import Exchange, Gather, Primitive, Reduce, SumScatter, even_lengths, flatten
from abreast.comm.transport import Transport

OPS = ("sum", "mean", "min", "max", "product")
_HALF_DTYPES = (torch.float16, torch.bfloat16)
_NONLINEAR = {"min": torch.amin, "max": torch.amax, "product": torch.prod}


class Collective:
    x: Tensor
    """The tensor to send, still in the caller's autograd graph."""
    common_shape: tuple[int, ...]
    """The shape that ranks must agree on, with -1 where they may differ."""
    primitive: Primitive
    differentiable = False

    def exchange(self, transport: Transport, digest: int, x: Tensor) -> Tensor:
        raise NotImplementedError

    def finish(self, result: Tensor) -> Tensor:
        return result

    def gather_numbers(self, transport: Transport, digest: int, number: int) -> list[int]:
        """Checks the digest and returns every rank's `number`. The low bit tells whether any rank needs a gradient."""
        numbers = transport.meet(digest, 2 * number + self.differentiable)
        self.differentiable = any(number & 1 for number in numbers)
        return [number >> 1 for number in numbers]


class AllReduce(Collective):
    def __init__(self, x: Tensor, present: bool | None, op: str) -> None:
        self.op, self.present, self.dtype, self.common_shape = op, present, x.dtype, x.shape
        if op not in OPS:
            raise ValueError(f"Unknown op {op!r}. Choose one of: {', '.join(map(repr, OPS))}.")
        if op in ("min", "max") and x.is_complex():
            raise TypeError(f"Complex numbers have no {op}.")
        if self.dtype in _HALF_DTYPES:  # in float32 the result is rounded once, and a mean's sum cannot overflow
            x = x.float()
        elif op == "mean" and not (x.is_floating_point() or x.is_complex()):
            x = x.long()
        if present is False:
            x = masked(x, _identity(op, x.dtype))
        self.x = x[None] if op in _NONLINEAR else x

    def exchange(self, transport: Transport, digest: int, x: Tensor) -> Tensor:
        if self.present is None and self.op == "sum" and x.numel():
            transport.expect(digest)
        else:
            self.count = max(1, sum(self.gather_numbers(transport, digest, self.present is not False)))
        if self.op in _NONLINEAR:  # autograd has to see every rank's value
            self.primitive = Gather([1] * transport.size) if self.differentiable else Reduce(self.op)
        else:
            self.primitive = self.sum_primitive(transport)
        return self.primitive.run(transport, x)

    def sum_primitive(self, transport: Transport) -> Primitive:
        return Reduce()

    def finish(self, result: Tensor) -> Tensor:
        if self.op == "mean":
            result = result / self.count
        elif self.op in _NONLINEAR:
            result = _NONLINEAR[self.op](result, 0) if self.differentiable else result[0]  # type: ignore[operator]
        return result.to(self.dtype) if self.dtype in _HALF_DTYPES else result


class ReduceScatter(AllReduce):
    def __init__(self, x: Tensor, present: bool | None, op: str, dim: int) -> None:
        self.dim = _checked_dim(dim, x.dim())
        super().__init__(x.movedim(dim, 0), present, op)

    def exchange(self, transport: Transport, digest: int, x: Tensor) -> Tensor:
        self.rank, self.lengths = transport.rank, even_lengths(self.common_shape[0], transport.size)
        return super().exchange(transport, digest, x)

    def sum_primitive(self, transport: Transport) -> Primitive:
        return SumScatter(self.lengths)

    def finish(self, result: Tensor) -> Tensor:
        result = super().finish(result)
        if self.op in _NONLINEAR:
            result = result.split(self.lengths)[self.rank].clone()
        return result.movedim(0, self.dim).contiguous()


class AllGather(Collective):
    def __init__(self, x: Tensor, present: bool | None, dim: int, stack: bool = False) -> None:
        if stack:
            self.dim, rows = _checked_dim(dim, x.dim() + 1), x[None]
        else:
            x = x if x.dim() else x[None]
            self.dim, rows = _checked_dim(dim, x.dim()), x.movedim(dim, 0)
        self.x, self.common_shape = rows[:0] if present is False else rows, (-1, *rows.shape[1:])

    def exchange(self, transport: Transport, digest: int, x: Tensor) -> Tensor:
        self.primitive = Gather(self.gather_numbers(transport, digest, len(x)))
        return self.primitive.run(transport, x)

    def finish(self, result: Tensor) -> Tensor:
        return result.movedim(0, self.dim).contiguous() if self.dim else result


class AllToAll(AllGather):
    def exchange(self, transport: Transport, digest: int, x: Tensor) -> Tensor:
        self.primitive = Exchange(
            [even_lengths(length, transport.size) for length in self.gather_numbers(transport, digest, len(x))]
        )
        return self.primitive.run(transport, x)


class Broadcast(Collective):
    def __init__(self, x: Tensor, present: bool | None, src: int) -> None:
        self.x, self.common_shape, self.src = x.detach(), x.shape, src

    def exchange(self, transport: Transport, digest: int, x: Tensor) -> Tensor:
        if not x.numel():
            transport.meet(digest)
            return x.clone()
        transport.expect(digest)
        return transport.broadcast(flatten(x), self.src).view(x.shape)


def _checked_dim(dim: int, dims: int) -> int:
    if not hasattr(dim, "__index__") or not -dims <= dim < dims:
        raise ValueError(f"dim={dim!r} is out of range for a result of {dims} dimensions.")
    return dim % dims


def _identity(op: str, dtype: torch.dtype) -> float:
    if op not in ("min", "max"):
        return op == "product"
    if dtype is torch.bool:
        return op == "min"
    if dtype.is_floating_point:
        return math.inf if op == "min" else -math.inf
    return torch.iinfo(dtype).max if op == "min" else torch.iinfo(dtype).min
