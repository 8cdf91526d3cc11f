"""Values in `Output.logs` whose average over the pieces is not the value of the whole batch."""

from __future__ import annotations

import math
from typing import NamedTuple

from abreast.verify.compare import Records, Tolerance, differences
from abreast.verify.lab import Lab, failure
from abreast.verify.trial import Setup

LEAST_TOLERANCE = 1e-5
"""A log may be computed outside torch, where nothing widens its float32."""
UNDECIDED = "The logs were not compared, since cut and uncut batches do not train alike."


class Gap(NamedTuple):
    step: int
    uncut: float
    cut: float


def differing_logs(lab: Lab, quiet: Setup, tolerance: Tolerance) -> dict[str, Gap] | None:
    """By column, in the first step that differs. None if no cut run has the uncut run's weights to compare them on."""
    for setup in (quiet, quiet._replace(batchnorm="frozen")):
        whole = setup._replace(micro_batch_size=None)
        uncut, cut = lab.alone(whole), lab.together(setup)
        if failure(uncut) or failure(cut) or differences(uncut, cut, tolerance):
            continue
        if not (found := _gaps(uncut, cut, tolerance)):
            return {}
        # A duration, or a draw that was not set aside, differs between any two runs.
        unsteady = _gaps(uncut, lab.alone(whole._replace(vary="step")), tolerance)
        return {name: gap for name, gap in found.items() if name not in unsteady}
    return None


def _gaps(uncut: Records, cut: Records, tolerance: Tolerance) -> dict[str, Gap]:
    found, slack = dict[str, Gap](), max(tolerance.gradients, LEAST_TOLERANCE)
    for step, (one, other) in enumerate(zip(uncut, cut, strict=False), 1):
        for name in one.logs | other.logs:
            pair = one.logs.get(name, math.nan), other.logs.get(name, math.nan)
            if not (math.isclose(*pair, rel_tol=slack, abs_tol=slack / 100) or all(map(math.isnan, pair))):
                found.setdefault(name, Gap(step, *pair))
    return found


def explained(found: dict[str, Gap]) -> str:
    (name, gap), *others = found.items()
    also = f" So it is with {', '.join(repr(other) for other, _ in others)}." if others else ""
    return (
        f"The logged value {name!r} depends on the cut: in step {gap.step} it is {gap.uncut:.6g} on the whole batch, "
        f"and {gap.cut:.6g} as the average of the pieces.{also} Log only means over the samples, or over "
        "Output.weight if you give that. Compute any other value with `metrics=`, or in the function of an "
        "abreast.BatchLoss."
    )
