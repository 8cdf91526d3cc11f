"""Pieces that exceed the budget of `Tokens`, because their samples were padded to a fixed length.

A step may trim its piece, and a sample may have parts of a fixed size. So this looks at what the model has computed on.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from torch import Tensor

from abreast import _torch, tree
from abreast.data.pieces import Rows
from abreast.data.tokens import Tokens
from abreast.output import BatchLoss, Output, here
from abreast.update.runner import ModelRunner
from abreast.update.watch.graph import nodes_below
from abreast.update.work import Work

BATCHES, MOST_PIECES, MOST_NODES = 3, 8, 2048
SPECIAL_TOKENS = 2
EXCESS = 1.25
"""Padding to a multiple of 8 may take a piece a little over the budget."""


class Padding:
    def __init__(self, runner: ModelRunner) -> None:
        self._runner, self._tokens = runner, runner.state.config.micro_batch_size
        self.left = BATCHES if isinstance(self._tokens, Tokens) and runner.world.device.type != "xla" else 0
        self._pieces: dict[int, set[tuple[int, int]]] = {}
        """By the width that the model has computed on: each piece's number of samples, and its longest length."""

    @contextmanager
    def watching(self, work: Work) -> Iterator[None]:
        """Around the pieces of a batch, on all ranks."""
        step, found = work.function, list[tuple[set[int], int, int]]()
        places = {piece.number: piece.place for piece in work.batch.pieces if not piece.filler}

        def watched(model: Any, data: Any) -> Any:
            result, position = step(model, data), here.position
            place = position and not position.filler and places.pop(position.piece, None)
            if isinstance(place, Rows) and place.rows and len(found) < MOST_PIECES:
                size, longest = len(place.rows), max(place.lengths)
                found.append((_padded_widths(result, data, size, longest), size, longest))
            return result

        work.function = watched
        try:
            yield
        finally:
            work.function = step
        self.left -= 1
        for widths, size, longest in (x for each in self._runner.mesh.data.all_gather_object(found) for x in each):
            for width in widths:
                self._pieces.setdefault(width, set()).add((size, longest))
        self._judge()

    def _judge(self) -> None:
        """Lengths may be in any unit, so a width is padding only if it stays the same while they change."""
        assert isinstance(self._tokens, Tokens)
        for width, pieces in self._pieces.items():
            size, longest = max(pieces)
            if size * width > EXCESS * self._tokens.budget and len({length for _, length in pieces}) > 1:
                self.left = 0
                self._runner.world.warn(
                    f"A piece of {size} samples, the longest of length {longest}, is padded to {width}. That makes "
                    f"{size * width} in all, and the budget of Tokens is {self._tokens.budget}. Pad each piece only to "
                    "its longest sample in the collate function, or trim it to that length in the step."
                )
                return


def _padded_widths(result: Any, data: Any, size: int, longest: int) -> set[int]:
    """The axes of the piece, longer than its samples, that the graph has too. None count if it has their length."""
    loss = result.loss if isinstance(result, Output) else result
    shapes: set[tuple[int, ...]] = set()
    for root in tree.tensors(loss.values if isinstance(loss, BatchLoss) else loss):
        for node in islice(nodes_below(root.grad_fn), MOST_NODES):
            shapes.update(_torch.output_shape(each, k) for each, k in node.next_functions if each is not None)
    used = {width for shape in shapes if len(shape) > 2 for width in _beside(shape, size)}
    if any(abs(width - longest) <= SPECIAL_TOKENS for width in used):
        return set()
    parts: list[Tensor] = [each for each in tree.tensors(data) if not each.is_nested]
    given = {width for each in parts for width in _beside(tuple(each.shape), size)}
    return {width for width in given if width > longest and used & {width, width - 1}}  # targets are shifted


def _beside(shape: tuple[int, ...], size: int) -> list[int]:
    """The length of the time axis, if the samples are the first axis or the second."""
    return [shape[1 - axis] for axis in (0, 1) if len(shape) > 1 and shape[axis] == size]
