"""Establishing that a difference is rounding which training has amplified, as L-BFGS does."""

from __future__ import annotations

from collections.abc import Callable

from abreast.verify import compare
from abreast.verify.compare import Difference, Records, Tolerance
from abreast.verify.lab import failure
from abreast.verify.trial import Setup
from abreast.verify.verdict import Cause

NUDGES = (1, 2, 3)
SPREAD = 100
"""Two amplified rounding errors may differ by this factor."""
TRACE = 1e-3
"""A difference below this share of the tolerance needs no explanation."""


def amplified_rounding(
    run: Callable[[Setup], Records], setup: Setup, others: Records, tolerance: Tolerance
) -> Cause | None:
    """The cause, if a change to the last bits takes `run(setup)` as far from itself as `others` are from it.

    That must hold in each step up to the first that differs, so that a mistake cannot hide behind later growth.
    """
    base = run(setup)
    gap = compare.differences(base, others, tolerance)
    if not gap or _precedes_training(gap, base):
        return None
    steps = gap[0].step + 1
    seen = compare.growth(base, others, tolerance, steps)
    left = {key for key, size in seen.items() if size > TRACE * tolerance.gradients}
    reached = 0.0
    for nudge in NUDGES:
        nudged = run(setup._replace(nudge=nudge))
        # A jump at once, as where a nudge breaks a tie, is no amplification.
        if failure(nudged) or _precedes_training(compare.differences(base, nudged, tolerance), base):
            return None
        sizes = compare.growth(base, nudged, tolerance, steps)
        left = {key for key in left if seen[key] > SPREAD * sizes.get(key, 0.0)}
        reached = max(reached, *sizes.values())
        if not left:
            break
    if left or compare.largest(base, run(setup._replace(vary="again")), tolerance, steps) > reached / SPREAD:
        return None  # in the second case the run does not repeat, so the nudge proves nothing
    return Cause("rounding", detail=f"{reached:.0e} in step {steps}")


def _precedes_training(gap: list[Difference], base: Records) -> bool:
    """Whether something differs before any optimizer has stepped."""
    if not gap or gap[0].step:
        return False
    first_optimizer = next(iter(base[0].gradients), "")
    return gap[0].kind == "size" or (gap[0].kind, gap[0].optimizer) == ("gradient", first_optimizer)
