"""Comparing the terms of the pieces' losses: does their weighted mean equal the loss of the whole batch?"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from abreast.update.watch.samples import differ
from abreast.update.watch.terms import Term

TOLERANCE = 1e-3
"""Leaves room for the small constant that keeps a divisor above 0."""
MOST_SHOWN = 4
BATCH_LOSS = "abreast.BatchLoss(fn, *values), whose function computes the loss on the whole batch"


class Loss(NamedTuple):
    """What one piece returned."""

    size: int
    weight: float
    weight_given: bool
    terms: list[Term]


Column = list[tuple[Loss, Term]]
"""One term, in each piece that has it."""


class LossJudge:
    def __init__(self) -> None:
        self._divisors: dict[Hashable, tuple[float, ...]] = {}
        """Those that were the same for all pieces of the batch before."""
        self._mixes = False
        self._normalised = 0
        """In how many batches. Statistics that a step keeps from its first piece have their own warning."""

    def fault(self, losses: Sequence[Loss], batch_size: int) -> tuple[str, str] | None:
        """The kind of fault that one batch's pieces show, and the rest of a sentence about the loss."""
        columns = _columns(losses)
        normalised = [key for key, column in columns.items() if column[0][1].kind == "normalised"]
        columns = {key: column for key, column in columns.items() if key not in normalised}
        self._mixes |= any(column[0][1].kind == "mixed" for column in columns.values())
        fault = None if self._mixes else self._weighting_fault(columns, batch_size)
        # A loss over pairs may find some in one piece only. That proves no fault, but a mean or a weight is no remedy.
        if self._mixes or (fault and _mixes_in_one(losses)):
            return "mixed", (
                "mixes the samples of a piece, as in-batch negatives, a Dice score over the batch or a router's "
                f"balance do. The batch is cut, so each piece sees only its own samples. Return {BATCH_LOSS}."
            )
        self._normalised += bool(normalised)
        if self._normalised > 1 and not fault:
            return "normalised", (
                "comes from data that the step normalises by its own mean or standard deviation. The batch is cut, so "
                "each piece is normalised by its own statistics, not the batch's. Use fixed statistics of the "
                "dataset, or normalise each sample by itself."
            )
        return fault

    def _weighting_fault(self, columns: dict[Hashable, Column], batch_size: int) -> tuple[str, str] | None:
        only_sums = all(column[0][1].kind == "sum" for column in columns.values())
        if [key for key, column in columns.items() if self._is_summed(key, column, batch_size, only_sums)]:
            return "summed", (
                "has a sum over the samples that is not divided by the size of the piece. The pieces of a batch are "
                "averaged, so that sum gets only a fraction of its gradient. Return the mean over the piece, or keep "
                f"the sum with {BATCH_LOSS}."
            )
        if not (wrong := [column for column in columns.values() if _is_misweighted(column)]):
            return None
        if not all(_proportional(wrong[0], column) for column in columns.values()):
            return "normaliser", (
                "has terms that are means over different counts, so no one weight for a piece is right for them "
                f"all. Return {BATCH_LOSS}."
            )
        counts, pieces = _show(_normaliser(term) for _, term in wrong[0]), [loss for loss, _ in wrong[0]]
        if any(loss.weight_given for loss in pieces):
            return "normaliser", (
                f"divides by {counts} in the pieces of a batch, but Output.weight is "
                f"{_show(loss.weight for loss in pieces)}, which is not in proportion, so the gradient is not the "
                f"whole batch's. Give as the weight what the loss is a mean over, or return {BATCH_LOSS}."
            )
        return "normaliser", (
            f"divides by {counts} in pieces of {_show(loss.size for loss in pieces)} samples, as with ignored "
            "targets, class weights or a mask. Pieces are weighted by their samples, so the gradient is not the "
            "whole batch's. Return abreast.Output(loss, weight=...) with what the loss is a mean over, such as the "
            f"count of targets, or {BATCH_LOSS}."
        )

    def _is_summed(self, key: Hashable, column: Column, batch_size: int, only_sums: bool) -> bool:
        loss, term = column[0]
        if term.kind != "sum" or differ(each.divisors + each.factors for _, each in column):
            return False
        if not differ(each.shape for _, each in column) and not _runs_over_samples(term.shape, loss.size):
            return False
        if any(map(math.isnan, term.divisors + term.factors)):
            return False
        unequal = len({each.size for each, _ in column}) > 1 and not loss.weight_given
        if unequal and term.divisors in ((), (batch_size,)):  # any other divisor may be a count, equal by chance
            return True
        # From here on, a number may be a constant or come from the piece's size. Only a clear constant counts.
        if not all(_is_constant(factor, loss.size, batch_size, only_sums) for factor in term.factors):
            return False
        if not term.divisors:
            return True
        divisor, before = math.prod(term.divisors), self._divisors.get(key)
        self._divisors[key] = term.divisors
        if divisor == batch_size != loss.weight and only_sums:
            times = batch_size / loss.size
            return not (times in term.shape[1:] or divisor == math.prod(term.shape) or (times == 2 and term.squares))
        unrelated = not any(_divides(unit, divisor) for each, _ in column for unit in (each.size, each.weight))
        return before == term.divisors and divisor % 1 == 0 and unrelated


def _columns(losses: Sequence[Loss]) -> dict[Hashable, Column]:
    """The terms that depend on the data, matched between the pieces."""
    columns: dict[Hashable, Column] = defaultdict(list)
    for loss in losses:
        total, seen = Counter(map(_signature, loss.terms)), Counter[Hashable]()
        for term in loss.terms:
            key = _signature(term)
            seen[key] += 1
            if not _is_one_samples(term, loss, total[key]):
                columns[key, seen[key], total[key]].append((loss, term))
    return {
        key: column
        for key, column in columns.items()
        if all(map(differ, zip(*(term.evidence for _, term in column), strict=False)))
    }


def _mixes_in_one(losses: Sequence[Loss]) -> bool:
    """Whether samples meet in just one piece, and not in another of its size. The shapes are then no coincidence."""
    sizes = [loss.size for loss in losses if any(term.name.startswith("samples") for term in loss.terms)]
    return len(sizes) == 1 and sum(loss.size == sizes[0] for loss in losses) > 1


def _signature(term: Term) -> Hashable:
    return term.kind, term.name, len(term.shape), len(term.divisors), len(term.factors)


def _is_one_samples(term: Term, loss: Loss, alike: int) -> bool:
    """Whether the term may come from a loop over the samples, whose results are then averaged."""
    divisors = [*term.divisors, *(1 / factor for factor in term.factors if factor)]
    if term.kind == "sum" and len(divisors) < 2:
        return False
    return any(
        _divides(count, alike) and any(math.isclose(divisor, count) for divisor in divisors)
        for count in (loss.size, loss.weight)
    )


def _runs_over_samples(shape: tuple[int, ...], size: int) -> bool:
    return size in shape or (bool(shape) and shape[0] % size == 0)


def _divides(unit: float, value: float) -> bool:
    ratio = value / unit
    return math.isfinite(ratio) and ratio > 0.5 and abs(ratio - round(ratio)) < TOLERANCE


def _is_constant(factor: float, size: int, batch_size: int, only_sums: bool) -> bool:
    """Whether a factor looks like 0.5 or 0.01, and not like a number that was divided by the piece's size."""
    if size == 1 or not 0 < factor <= 1 or _divides(size, 1 / factor) or _divides(batch_size, factor * size):
        return False
    return _is_round(factor) and (factor == 1 or (only_sums and factor >= 0.1) or not _is_round(factor * size))


def _is_round(value: float) -> bool:
    return math.isclose(value, float(f"{value:.0e}"), rel_tol=1e-6)


def _normaliser(term: Term) -> float:
    """What the term's sum is divided by. Other factors than 1 / count are left out: mixup draws one for each piece."""
    inverses = [1 / factor for factor in term.factors if term.kind == "sum" and factor and not term.divisors]
    return term.count * math.prod(term.divisors) * math.prod(each for each in inverses if _divides(1, each))


def _is_misweighted(column: Column) -> bool:
    (first, term), tolerance = column[0], TOLERANCE + 2 * max(term.rounding for _, term in column)
    if term.name == "labels" and first.weight_given:  # the model may shift its labels, so their count is a guess
        return False
    normalisers = [_normaliser(term) for _, term in column]
    if any(map(math.isnan, normalisers)):
        return False
    if not differ(([each] for each in normalisers), tolerance):
        # The same count everywhere. That is wrong only where the weights say otherwise than the sizes.
        sizes = {loss.size for loss, _ in column}
        # Pieces that are cut by length may well hold equally many tokens, in different shapes.
        filled = differ(each.shape for _, each in column) and all(
            math.prod(each.shape) == normalisers[0] for _, each in column
        )
        by_chance = (filled or (term.kind == "mean" and term.name.startswith("NllLoss"))) and not first.weight_given
        if not by_chance and (len(sizes) > 1 or not _runs_over_samples(term.shape, first.size)):
            return False
        if len(sizes) > 1 and not differ(term.shape for _, term in column):
            return False
    shares = [(each / loss.weight, term) for each, (loss, term) in zip(normalisers, column, strict=True)]
    # Factors may undo the count, as in mean * count / size.
    scaled = [
        (term.count * math.prod(term.divisors), loss.weight * math.prod(f for f in term.factors if not math.isnan(f)))
        for loss, term in column
    ]
    return differ(([share] for share, _ in shares), tolerance) and differ(
        ([above / below] for above, below in scaled if below), tolerance
    )


def _proportional(one: Column, other: Column) -> bool:
    theirs = {id(loss): _normaliser(term) for loss, term in other}
    pairs = [(_normaliser(term), theirs[id(loss)]) for loss, term in one if id(loss) in theirs]
    tolerance = TOLERANCE + 2 * (one[0][1].rounding + other[0][1].rounding)
    return not differ(([a / b if b else math.inf] for a, b in pairs if a or b), tolerance)


def _show(numbers: Iterable[float]) -> str:
    shown = [f"{number:g}" for number in numbers]
    return ", ".join(shown[:MOST_SHOWN]) + ", ..." * (len(shown) > MOST_SHOWN)
