"""Makes the results of collectives differentiable."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast.comm.calls import Signature, digest_of
from abreast.comm.channel import Channel
from abreast.comm.primitives import Primitive


class Origin(NamedTuple):
    """The forward call that produced a result."""

    channel: Channel
    number: int
    name: str
    present: bool


def attach(x: Tensor, result: Tensor, primitive: Primitive, origin: Origin) -> Tensor:
    """Connects `result`, which `primitive` computed from every rank's `x`, to the autograd graph of `x`."""
    if not x.requires_grad:  # another rank's does, and that rank needs this one's share of the gradient
        x = x.detach().requires_grad_()
    result, zero = _Attach.apply(x, [result], primitive, origin)
    if tape := origin.channel.member.tape:
        tape.zeros.append(zero)
    return result


def masked(x: Tensor, value: float) -> Tensor:
    """Replaces every element of `x`, even NaN, with `value`, and keeps the result in the autograd graph of `x`."""
    return x.masked_fill(torch.ones((), dtype=torch.bool, device=x.device), value)


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, result: list[Tensor], primitive: Primitive, origin: Origin
    ) -> tuple[Tensor, Tensor]:
        ctx.primitive, ctx.origin = primitive, origin
        ctx.save_for_backward(x.new_empty(0))
        return result[0].detach(), torch.zeros((), dtype=torch.float32, device=x.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None, None, None]:  # type: ignore[override]
        # Under activation checkpointing this triggers the recomputation, whose collectives ranks with a loss have run.
        ctx.saved_tensors  # noqa: B018
        channel, number, name, present = ctx.origin
        primitive, name = ctx.primitive.adjoint(), f"the backward of {name}"
        signature: Signature = (name, (), ())
        grad = grad if present else masked(grad, 0)

        def work() -> tuple[Tensor, bool]:
            needed = any(channel.transport.meet(digest_of(signature) ^ number, grad.requires_grad))
            return primitive.run(channel.transport, grad.detach().resolve_conj()).to(grad.device), needed

        result, needed = channel.call((name, (("call", number),), ()), work)
        if needed and torch.is_grad_enabled():
            origin = Origin(channel, channel.member.issued[channel.name], name, present)
            result = attach(grad, result, primitive, origin)
        return result, None, None, None
