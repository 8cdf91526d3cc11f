"""Putting what the pieces gave back into the data's order, after `Tokens` has sorted their samples by length."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from abreast.data.pieces import Place, Rows
from abreast.errors import DataError

SHIFTS = (0, -1, 1, -2, 2)
"""How many more rows than its length a sample may have: targets are shifted, and special tokens added."""


class UnknownOrderError(DataError):
    """It cannot be told which rows of a result belong to which sample."""


class Order:
    """The data's order for pieces at `places`, each a batch's index and a `Place`. `subject` names them in an error."""

    def __init__(self, places: Sequence[tuple[int, Place]], subject: str) -> None:
        self._places, self._subject = places, subject
        self._sorted = {k: place for k, (_, place) in enumerate(places) if isinstance(place, Rows)}
        self._mixed = any(rows[-1] - rows[0] >= len(rows) for rows, _ in self._sorted.values())

    def restore(self, joined: Any, parts: Sequence[Any]) -> Any:
        """`joined`, a list, array or tensor, is `parts` chained in the order of the pieces' first rows."""
        counts = [len(part) for part in parts]
        if not self._mixed or set(counts) == {1}:  # one row for a whole piece is no sample's
            return joined
        splits = self._splits(counts)
        keys: list[tuple[int, int]] = []
        sizes: list[int] = []
        for k, (batch, place) in enumerate(self._places):
            keys += [(batch, row) for row in (place.rows if isinstance(place, Rows) else [place])]
            sizes += splits.get(k, [counts[k]])
        spans = list(pairwise(accumulate(sizes, initial=0)))
        index = np.concatenate([np.arange(*spans[k]) for k in sorted(range(len(keys)), key=keys.__getitem__)])
        return [joined[k] for k in index] if isinstance(joined, list) else joined[index]

    def _splits(self, counts: list[int]) -> dict[int, list[int]]:
        """For each sorted piece, how many of its rows each sample has. One rule must explain all pieces."""
        fitting = [
            splits
            for splits in self._candidates(counts)
            if all(sum(split) == counts[k] and min(split) >= 0 for k, split in splits.items())
        ]
        if fitting:
            return fitting[0]
        k, piece = max(self._sorted.items(), key=lambda item: len(item[1].rows))
        raise UnknownOrderError(
            f"{self._subject} {counts[k]} rows for a piece of {len(piece.rows)} samples whose lengths add up to "
            f"{sum(piece.lengths)}. Tokens sorts each batch by length, and cannot put these rows back into the data's "
            "order. Give a row for each sample, or a list with an item for each sample, as in "
            "list(rows.split(counts))."
        )

    def _candidates(self, counts: list[int]) -> Iterator[dict[int, list[int]]]:
        pieces = self._sorted.items()
        each = max(counts[k] // len(piece.rows) for k, piece in pieces)
        yield {k: [each] * len(piece.rows) for k, piece in pieces}
        for shift in SHIFTS:  # a row for each token or node, without the padding or with it
            yield {k: [length + shift for length in piece.lengths] for k, piece in pieces}
            yield {k: [max(piece.lengths) + shift] * len(piece.rows) for k, piece in pieces}


IN_ORDER = Order((), "")
"""For pieces that follow each other."""
