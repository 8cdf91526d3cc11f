"""Cutting a batch by the lengths of its samples."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any


class Tokens:
    """A `micro_batch_size`: pieces of similar length, each of at most `budget` tokens when padded.

    Args:
        budget: The most that a piece's number of samples times its longest length may be.
        lengths: The samples' lengths by dataset index, or a function of a sample.
    """

    def __init__(self, budget: int, lengths: Sequence[int] | Callable[[Any], int]) -> None:
        self.budget, self.lengths = budget, lengths
