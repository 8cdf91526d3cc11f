"""A backward pass that leaves out the gradients of other tasks' parameters, as of the critic in a generator's step."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from abreast._torch import is_custom_node


def inputs_without(loss: Tensor, unwanted: Callable[[Tensor], bool]) -> list[Any] | None:
    """The `inputs` for a backward pass that skips the `unwanted` leaves. None if the whole pass must run."""
    nodes = _nodes_below([loss.grad_fn])
    # A custom function may run a backward pass of its own, as reentrant checkpointing does, for leaves that are not
    # in this graph.
    if any(map(is_custom_node, nodes)):
        return None
    # The library's own functions do not, but they must run, since other ranks wait for them.
    needed = _nodes_below(node for node in nodes if isinstance(node, BackwardCFunction))
    leaves = [node for node in nodes if hasattr(node, "variable")]
    # Edges, since a tensor whose `.data` has taken another dtype no longer leads to its node in this graph.
    inputs = [GradientEdge(node, 0) for node in leaves if node in needed or not unwanted(node.variable)]
    return inputs if 0 < len(inputs) < len(leaves) else None


def _nodes_below(roots: Iterable[Any]) -> set[Any]:
    waiting = [root for root in roots if root is not None]
    seen = set(waiting)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                waiting.append(node)
    return seen
