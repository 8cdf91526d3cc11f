"""The gradient of a piece of weight 0.

In a plain loop, a parameter that only samples of weight 0 reach gets a gradient of zeros and not None, so momentum and
weight decay move it. The piece's own backward pass cannot give those zeros, since its loss is usually 0 / 0.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from abreast._torch import sparse_rows


def zero_loss(loss: Tensor, communicated: bool) -> Tensor:
    """A zero whose backward pass gives a gradient of zeros to every parameter that `loss` depends on.

    If the piece has `communicated`, that pass must visit the same graph as the other ranks', so it does, with nothing.
    """
    leaves: dict[Tensor, list[Tensor] | None] = {}
    """For each, the rows of a sparse gradient, or None for a dense one."""
    waiting: list[Any] = [loss.grad_fn]
    seen, visits = set(waiting), communicated
    while waiting:
        node = waiting.pop()
        visits |= type(node).__name__ == "CheckpointFunctionBackward"  # its parameters show only when it runs
        for successor, _ in node.next_functions:
            if (leaf := getattr(successor, "variable", None)) is not None:
                rows, earlier = sparse_rows(node), leaves.get(leaf, [])
                leaves[leaf] = None if rows is None or earlier is None else [*earlier, rows]
            elif successor is not None and successor not in seen:
                seen.add(successor)
                waiting.append(successor)
    return _Zeros.apply(leaves, loss if visits else loss.detach(), *leaves)


class _Zeros(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaves: dict[Tensor, list[Tensor] | None], loss: Tensor, *_: Tensor) -> Tensor:
        ctx.leaves = leaves
        return torch.zeros_like(loss)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return None, None, *(_zeros(leaf, rows) for leaf, rows in ctx.leaves.items())


def _zeros(leaf: Tensor, rows: list[Tensor] | None) -> Tensor:
    if rows is None:
        return torch.zeros_like(leaf)
    index = torch.cat(rows).long()[None]
    values = leaf.new_zeros((index.shape[1], *leaf.shape[1:]))
    return torch.sparse_coo_tensor(index, values, leaf.shape, check_invariants=False)
