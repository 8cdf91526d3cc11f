"""Reading the nodes of an autograd graph."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch import Tensor

from abreast import _torch
from abreast.update.watch.samples import Sample, is_readable, sample

Node = Any
MOST_NODES = 48


def name_of(node: Node | None) -> str:
    return type(node).__name__.rstrip("0123456789").removesuffix("Backward")


def inputs_of(node: Node) -> list[Node]:
    return [each for each, _ in node.next_functions if each is not None]


def input_shape(node: Node) -> tuple[int, ...]:
    return next(_torch.output_shape(each, index) for each, index in node.next_functions if each is not None)


def constant_of(node: Node) -> Any:
    """The operand of a product or quotient that has no gradient."""
    return _torch.saved(node, "self" if node.next_functions[0][0] is None else "other")


def is_times_zero(node: Node) -> bool:
    """Whether this switches a term off, or makes the zero that a loss returns when it has nothing to add up."""
    if name_of(node) != "Mul" or len(inputs_of(node)) != 1:
        return False
    value = constant_of(node)
    return bool(value.numel() == 1 and sample(value) == (0.0,) if isinstance(value, Tensor) else value == 0)


def nodes_below(root: Node | None) -> Iterator[Node]:
    """The nodes of a graph, the nearest first."""
    queue, seen = deque([] if root is None else [root]), {root}
    while queue:
        yield (node := queue.popleft())
        fresh = [each for each in dict.fromkeys(inputs_of(node)) if each not in seen]
        seen.update(fresh)
        queue += fresh


def evidence_of(root: Node | None) -> Sample:
    """Values from the nearest tensors that the graph has saved."""
    nodes = islice(nodes_below(root), MOST_NODES)
    tensors = (each for node in nodes for each in _torch.saved_tensors(node) if is_readable(each) and each.ndim)
    return sum(map(sample, islice(tensors, 4)), ())
