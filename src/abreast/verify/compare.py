"""Where the records of two trials differ."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from abreast.verify.traces import Site, differs
from abreast.verify.trial import PieceRecord, Record

Records = Sequence[Record]


class Tolerance(NamedTuple):
    """Relative."""

    gradients: float
    activations: float


TOLERANCES = {8: Tolerance(1e-6, 1e-7), 4: Tolerance(1e-3, 1e-5), 2: Tolerance(5e-2, 1e-3)}
"""By the bytes of a float."""
GRADIENT_FLOOR = 1e-2
"""A gradient that is zero but for rounding, as of a bias before BatchNorm, is measured by this much of the largest."""


class Difference(NamedTuple):
    size: float
    kind: str
    """One of "size", "gradient", "loss", "buffer" and "weight"."""
    step: int
    name: str = ""
    optimizer: str = ""
    values: tuple[float, float] = (0, 0)
    """The two sizes or losses."""


def differences(ones: Records, others: Records, tolerance: Tolerance) -> list[Difference]:
    """Those of the first step that differs, in the order in which they say most about the cause."""
    for step in range(min(len(ones), len(others))):
        if found := [each for each in _of_step(ones, others, step, tolerance) if each.size > tolerance.gradients]:
            return found
    return []


def largest(ones: Records, others: Records, tolerance: Tolerance, steps: int | None = None) -> float:
    return max(each.size for step in range(steps or len(ones)) for each in _of_step(ones, others, step, tolerance))


def growth(ones: Records, others: Records, tolerance: Tolerance, steps: int) -> dict[tuple[int, str, str], float]:
    """The largest difference by step, kind and optimizer."""
    sizes: dict[tuple[int, str, str], float] = {}
    for step in range(min(steps, len(ones), len(others))):
        for each in _of_step(ones, others, step, tolerance):
            key = step, each.kind, each.optimizer
            sizes[key] = max(each.size, sizes.get(key, 0.0))
    return sizes


def _of_step(ones: Records, others: Records, step: int, tolerance: Tolerance) -> Iterator[Difference]:
    one, other, wide = ones[step], others[step], tolerance == TOLERANCES[8]
    yield Difference(math.inf if one.size != other.size else 0.0, "size", step, values=(one.size, other.size))
    for optimizer in {**one.gradients, **other.gradients}:
        pair = one.gradients.get(optimizer, {}), other.gradients.get(optimizer, {})
        floor = GRADIENT_FLOOR * max((float(np.linalg.norm(value)) for value in pair[0].values()), default=0.0)
        yield from (Difference(size, "gradient", step, name, optimizer) for name, size in _distances(*pair, floor))
    losses = one.loss, other.loss
    yield Difference(_distance(np.array(losses[:1]), np.array(losses[1:]), 1e-2), "loss", step, values=losses)
    # Below float64, Adam turns the rounding in a gradient of zero into whole steps, which buffers then show.
    for name, size in _distances(one.buffers, other.buffers, 1e-3) if wide or step == 0 else ():
        yield Difference(size, "buffer", step, name)
    for name, size in _distances(one.weights, other.weights, 1.0) if wide else ():
        yield Difference(size, "weight", step, name)


def _distances(ones: Mapping[str, Any], others: Mapping[str, Any], floor: float) -> Iterator[tuple[str, float]]:
    for name, value in {**ones, **others}.items():
        yield name, _distance(ones.get(name, np.zeros_like(value)), others.get(name, np.zeros_like(value)), floor)


def _distance(one: np.ndarray, other: np.ndarray, floor: float) -> float:
    finite = np.isfinite(one)
    if one.shape != other.shape or (finite != np.isfinite(other)).any():
        return math.inf
    one, other = one[finite], other[finite]
    apart, *sizes = (float(np.linalg.norm(value)) for value in (one - other, one, other))
    return apart / max(*sizes, floor, 1e-300)


def first_site(
    ones: Records, others: Records, tolerance: Tolerance, skip: Sequence[Site] = ()
) -> tuple[Site, tuple[int, int, int]] | None:
    """The first place at which two traced trials differ, and its step, task and rank in the order of a trace."""
    for step, (one, other) in enumerate(zip(ones, others, strict=False)):
        for turn, name in enumerate(dict.fromkeys(name for name, _ in one.pieces)):
            traces = one.traces_of(name), other.traces_of(name)
            for index, site in enumerate(traces[0][0]):
                if site not in skip and differs(*traces, site, tolerance.activations):
                    return site, (step, turn, index)
    return None


def weighting(whole: PieceRecord, pieces: Sequence[PieceRecord], tolerance: Tolerance) -> tuple[str, str]:
    """How the pieces' losses and gradients make up the whole batch's: "", "sum", "weight", "hook" or "loss".

    A mean over samples or tokens is some weighted mean of its pieces. A loss that mixes samples is none. With "weight"
    come the shares, in words. If only one piece has a loss, the answer is "weight or sum".
    """
    if whole.vector is None or not whole.weight:
        return "loss" if not whole.weight and any(piece.weight for piece in pieces) else "", ""
    target, slack = whole.vector, tolerance.gradients
    columns = np.stack([np.zeros_like(target) if piece.vector is None else piece.vector for piece in pieces], 1)
    weights = np.array([piece.weight for piece in pieces])
    given = weights / (weights.sum() or 1)

    def norms(vector: np.ndarray) -> np.ndarray:
        return np.array([np.linalg.norm(part) for part in np.split(vector, whole.ends[:-1])])

    # Each parameter is judged as `differences` does it. In the whole gradient's norm, a router's would be lost.
    sizes = norms(target)
    sizes[1:] = np.maximum(sizes[1:], GRADIENT_FLOOR * sizes[1:].max(initial=0))

    def fits(shares: np.ndarray) -> bool:
        return bool((norms(columns @ shares - target) <= slack * sizes + 1e-14).all())

    if fits(given) and all(piece.vector is not None or not piece.weight for piece in pieces):
        return "", ""
    if fits(np.ones(len(pieces))):
        if np.count_nonzero(used := columns.any(0)) > 1:
            return "sum", ""
        return "weight or sum", f"they get the shares {_shares(given)} and need {_shares(np.asarray(used, float))}"
    needed = np.linalg.lstsq(np.vstack([columns, np.ones(len(pieces))]), np.append(target, 1), rcond=None)[0]
    determined = np.count_nonzero(target) >= len(pieces)
    if determined and fits(needed) and abs(needed.sum() - 1) < slack and needed.min() > -slack:
        return "weight", f"they get the shares {_shares(given)} and need {_shares(needed)}"
    # A small term, such as a router's, moves the loss by far less than it moves that term's gradient.
    adds_up = abs(columns[0] @ given - target[0]) <= tolerance.activations / 10 * sizes[0] + 1e-14
    return "hook" if adds_up else "loss", ""


def roughly_summed(whole: PieceRecord, pieces: Sequence[PieceRecord]) -> bool:
    """Whether the pieces' losses add up to the batch's, as far as one can tell through noise."""
    losses = [piece.vector[0] for piece in pieces if piece.vector is not None]
    return whole.vector is not None and len(losses) > 1 and abs(sum(losses) - whole.vector[0]) < abs(sum(losses)) / 5


def _shares(values: np.ndarray) -> str:
    return " : ".join(f"{abs(value):.3f}" for value in values[:8]) + " : ..." * (len(values) > 8)
