"""Putting what the pieces gave back into the data's order, after `Tokens` has sorted their samples by length."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np

from abreast.data.pieces import Place, Rows
from abreast.errors import DataError

T = TypeVar("T")


class UnknownOrderError(DataError):
    """It cannot be told which rows of a result belong to which sample."""


class Layout(NamedTuple):
    """How many rows of a result each sample of a piece has."""

    multiple: int | None
    """None for a row per token or node. Else the piece was padded to a multiple of this; 0 leaves only `extra`."""
    extra: int
    """Targets are shifted, and special tokens added."""

    def counts(self, lengths: Sequence[int]) -> list[int]:
        if self.multiple is None:
            return [max(0, length + self.extra) for length in lengths]
        width = -(-max(lengths) // self.multiple) * self.multiple if self.multiple else 0
        return [max(0, width + self.extra)] * len(lengths)


LAYOUTS = [Layout(multiple, extra) for multiple in (None, 1, 8, 16, 32, 64, 128) for extra in (0, -1, 1, 2)]


class Order:
    """The data's order for the pieces at `places`, each a batch's index and a `Place`.

    `subject` names their results in an error. `known` keeps, by a result's name, the layouts that fitted so far.
    """

    def __init__(self, places: Sequence[tuple[int, Place]], subject: str, known: dict[str, Any] | None = None) -> None:
        self._places, self._subject, self._known = places, subject, known
        self._sorted = {k: place for k, (_, place) in enumerate(places) if isinstance(place, Rows)}
        self._mixed = any(rows[-1] - rows[0] >= len(rows) for rows, _ in self._sorted.values())

    def restore(self, joined: Any, parts: Sequence[Any], name: str = "") -> Any:
        """`joined`, a list, array or tensor, is `parts` chained in the order of the pieces' first rows."""
        if not self._mixed or all(len(part) == 1 for part in parts):  # one row for a whole piece is no sample's
            return joined
        splits = self._splits([len(part) for part in parts], name)
        keys: list[tuple[int, int]] = []
        sizes: list[int] = []
        for k, (batch, place) in enumerate(self._places):
            keys += [(batch, row) for row in (place.rows if isinstance(place, Rows) else [place])]
            sizes += splits.get(k, [len(parts[k])])
        spans = list(pairwise(accumulate(sizes, initial=0)))
        index = np.concatenate([np.arange(*spans[k]) for k in sorted(range(len(keys)), key=keys.__getitem__)])
        return [joined[k] for k in index] if isinstance(joined, list) else joined[index]

    def recall(self, question: str, found: T | None) -> T | None:
        """The answer to a question about a result's layout. If these pieces have not `found` it, earlier ones may."""
        known = {} if self._known is None else self._known
        if found is not None:
            known[question] = found
        return known.get(question)

    def _splits(self, counts: list[int], name: str) -> dict[int, list[int]]:
        """For each sorted piece, how many of its rows each sample has. One layout must explain all pieces."""
        pieces = self._sorted.items()
        k, largest = max(pieces, key=lambda item: len(item[1].rows))
        each = Layout(0, counts[k] // len(largest.rows))

        def fits(layout: Layout) -> bool:
            return all(sum(layout.counts(piece.lengths)) == counts[k] for k, piece in pieces)

        fitting = [each] if each.extra == 1 and fits(each) else list(filter(fits, [each, *LAYOUTS]))
        # With pieces of one size, a vector for each piece, such as sums by expert, looks like several rows per sample.
        if (
            fitting == [each]
            and each.extra > 1
            and len(set(counts)) == 1
            and each not in (self._known or {}).get(name, ())
        ):
            fitting = []
        if self._known is not None:  # in a single batch, two layouts may fit by chance
            fitting = self._known[name] = [x for x in fitting if x in self._known.get(name, ())] or fitting
        splits = [{k: layout.counts(piece.lengths) for k, piece in pieces} for layout in fitting]
        if splits and all(split == splits[0] for split in splits):
            return splits[0]
        raise UnknownOrderError(
            f"{self._subject} {counts[k]} rows for a piece of {len(largest.rows)} samples whose lengths add up to "
            f"{sum(largest.lengths)}. Tokens sorts each batch by length, and cannot tell whose rows these are to put "
            "them back into the data's order. Give a row for each sample, or a list with an item for each sample, as "
            "in list(rows.split(counts)). Give a value of the whole piece, such as its sums, as one row: sums[None]."
        )


IN_ORDER = Order((), "")
"""For pieces that follow each other."""
