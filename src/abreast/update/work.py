"""The input of one update."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from abreast.data.pieces import Batch, Piece
from abreast.output import Position
from abreast.tasks import Step, Task

Vote = Callable[[], Sequence[bool]]
OnGradients = Callable[[str], object]


@dataclass(slots=True)
class Work:
    """One task on one batch. Running it again gives the same random numbers."""

    task: Task
    function: Step
    parameters: list[Tensor]
    batch: Batch
    step: int
    epoch: int
    turn: int
    """How many gradients of this batch were asked for before."""
    vote: Vote | None
    on_gradients: OnGradients | None
    feeds_metrics: bool = False
    keeps_outputs: bool = False
    read_weights: bool = False
    """Whether a piece's weight is read from the device at once."""
    rescaled: bool = False
    """Whether the pass has been repeated because fp16 was scaled for another total weight."""
    searching: bool = False
    """Whether this pass only looks for what is not finite."""

    def position(self, piece: Piece) -> Position:
        position = Position(self.step, self.epoch, True, piece.number, piece.place, piece.size, piece.filler)
        return position.in_batch(self.batch.size, self.batch.index)
