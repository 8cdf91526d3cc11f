"""Gradients through collectives, and taking part in them without adding anything."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast.comm.calls import Signature, digest_of
from abreast.comm.channel import Channel
from abreast.comm.moves import Move


class Origin(NamedTuple):
    """The call that a result came from."""

    channel: Channel
    number: int
    name: str
    present: bool


def attach(x: Tensor, result: Tensor, move: Move, origin: Origin) -> Tensor:
    """Makes `result`, which `move` made from every rank's `x`, differentiable."""
    if not x.requires_grad:  # another rank's does, and that rank needs this one's share of the gradient
        x = x.detach().requires_grad_()
    result, zero = _Attach.apply(x, [result], move, origin)
    if tape := origin.channel.member.tape:
        tape.zeros.append(zero)
    return result


def blanked(x: Tensor, value: float) -> Tensor:
    """`value` everywhere, even where `x` is NaN, and still in `x`'s graph."""
    return x.masked_fill(torch.ones((), dtype=torch.bool, device=x.device), value)


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, result: list[Tensor], move: Move, origin: Origin) -> tuple[Tensor, Tensor]:
        ctx.move, ctx.origin = move, origin
        ctx.save_for_backward(x.new_empty(0))
        return result[0].detach(), torch.zeros((), dtype=torch.float32, device=x.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None, None, None]:  # type: ignore[override]
        # Under activation checkpointing this repeats the forward collectives now, as a rank with a loss has by now.
        ctx.saved_tensors  # noqa: B018
        channel, number, name, present = ctx.origin
        move, name = ctx.move.adjoint(), f"the backward of {name}"
        signature: Signature = (name, (), ())
        grad = grad if present else blanked(grad, 0)

        def work() -> tuple[Tensor, bool]:
            needed = any(channel.transport.meet(digest_of(signature) ^ number, grad.requires_grad))
            return move.run(channel.transport, grad.detach().resolve_conj()).to(grad.device), needed

        result, needed = channel.call((name, (("call", number),), ()), work)
        if needed and torch.is_grad_enabled():
            result = attach(grad, result, move, Origin(channel, channel.member.issued[channel.name], name, present))
        return result, None, None, None
