"""Runs the trial on one process and on several, and compares them step by step."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from abreast.data.choosing import check_data
from abreast.errors import SetupError, check_count
from abreast.fitting.building import Given
from abreast.launching import Plan, plan_for, run_workers
from abreast.strategies.model import Model
from abreast.strategies.needs import Needs
from abreast.update.recipe import Settings
from abreast.verifying.diagnosis import Cause, causes, place_of
from abreast.verifying.marks import BATCH, differs
from abreast.verifying.probing import Question, run_probe
from abreast.verifying.trial import Orders, Record, run_trial
from abreast.verifying.verdict import Verdict, paragraphs

TOLERANCES = {8: (1e-6, 1e-7), 4: (1e-3, 1e-5), 2: (5e-2, 1e-3)}
"""By the bytes of a float: relative, for gradients and for sums of activations."""


class Gap(NamedTuple):
    size: float
    kind: str
    name: str = ""
    optimizer: str = ""


def verify(given: Given, settings: Settings, data: Any, *, plan: Plan, seed: int, steps: int, devices: Any) -> Verdict:
    """Everything runs in workers, on copies, so nothing of the caller's changes. `plan` is the Trainer's."""
    check_count("steps", steps)
    if given.optimizer is None or not settings.steps:
        raise SetupError("`verify` needs an optimizer and a step: Trainer(model, optimizer, step).")
    check_data(data)
    several = _plan_several(plan, devices)
    one = dataclasses.replace(several, devices=several.devices[:1])
    micro = "auto" if settings.auto_size else settings.micro_batch_size
    options = {"seed": seed, "micro_batch_size": micro, "clip": settings.clip, "every": settings.every}
    parts = {**given._asdict(), "step": settings.steps, "data": data}

    def run(where: Plan, function: Any, **more: Any) -> list[Any]:
        return run_workers(where, function, parts | more, keep_shared=["data"])

    notes, width = [], 8
    try:
        parts["orders"] = Orders(steps, True, options | {"backward": settings.backward})
        (alone,), ranks = run(one, run_trial), run(several, run_trial)
    except Exception as error:  # if float64 is not the reason, it comes again
        parts["orders"] = parts["orders"]._replace(wide=False)
        (alone,), ranks = run(one, run_trial), run(several, run_trial)
        width = min(
            (p.element_size() for p in Model(given.model).module.parameters() if p.is_floating_point()), default=4
        )
        notes.append(f"It failed in float64, so it ran in the model's own precision. ({_headline(error)})")
    together = ranks[0]
    for records in ranks[1:]:
        for record, theirs in zip(together, records, strict=True):
            record.traces |= theirs.traces

    tolerance, fine = TOLERANCES[max(width, 2)]
    count, largest = len(several.devices), 0.0
    for step, (a, b) in enumerate(zip(alone, together, strict=True)):
        # Below float64, Adam turns the rounding in a gradient of zero into whole steps, which buffers then show.
        gaps = list(_gaps(a, b, buffers=width == 8 or step == 0))
        largest = max(largest, *(gap.size for gap in gaps))
        if gap := next((gap for gap in gaps if gap.size > tolerance), None):
            break
    else:
        head = f"The results agree: {steps} steps on 1 process and on {count} differ by {largest:.0e} at most."
        if all(record.pieces == 1 for record in together):
            notes.append("No batch was cut into several pieces, so only one process had work.")
        if not any(record.gradients for record in alone):
            raise SetupError("`verify` has nothing to compare: every step was skipped, as not finite or of weight 0.")
        return Verdict(True, count, steps, largest, report=paragraphs(head, *notes))

    function = gap.optimizer if gap.optimizer in settings.steps else next(iter(settings.steps))
    traces = a.traces_of(function), b.traces_of(function)
    if gap.kind == "size":
        found = [Cause("sharded")]
    elif gap.kind == "buffer":
        found = [Cause("buffer", detail=repr(gap.name))]
    else:
        question = Question(step, function, count, fine, about_loading=bool(differs(*traces, BATCH, fine)))
        found = causes(*traces, *run(one, run_probe, question=question), fine)
    site = found[0].site
    layer = site.layer or gap.name.rpartition(".")[0] or None
    seen = {
        "size": f"the batch has {a.size} samples on 1 process and {b.size} on {count}",
        "loss": f"the loss is {a.loss:.7g} on 1 process and {b.loss:.7g} on {count}",
    }.get(
        gap.kind, f"the {gap.kind} {'of ' * (gap.kind == 'gradient')}{gap.name!r} differs by {gap.size:.2g} (relative)"
    )
    origin = f", starting in {place_of(site)}" if gap.kind in ("gradient", "loss") else ""
    report = paragraphs(
        f"The results differ between 1 process and {count}.",
        f"First in step {step + 1}{origin}: {seen}.",
        *(f"{'Also' if k else 'Likely cause'}: {cause.explained()}" for k, cause in enumerate(found)),
        *notes,
    )
    return Verdict(False, count, step + 1, largest, step + 1, layer, found[0].name, report)


def _plan_several(plan: Plan, devices: Any) -> Plan:
    if devices is None:
        own = plan.starts and plan.device_kind in ("cpu", "cuda", "xpu")
        devices = list(plan.devices) if own and len(plan.devices) > 1 else [torch.device("cpu")] * 2
    several = None if plan.cluster and plan.cluster.size > 1 else plan_for(devices, Needs())
    if several is None or several.cluster:
        raise SetupError("`verify` starts its own processes. Run it with plain python, outside any launcher.")
    if several.workers != "processes":
        raise SetupError(f"`verify` compares one process with several, so devices={devices!r} will not do. Try 2.")
    return several


def _gaps(one: Record, several: Record, *, buffers: bool) -> Iterator[Gap]:
    """In the order in which they say most about the cause."""
    yield Gap(math.inf if one.size != several.size else 0.0, "size")
    for optimizer in {**one.gradients, **several.gradients}:
        pair = one.gradients.get(optimizer, {}), several.gradients.get(optimizer, {})
        # A gradient that is zero but for rounding, such as that of a bias before BatchNorm, is measured by the others.
        floor = 1e-2 * max((float(np.linalg.norm(value)) for value in pair[0].values()), default=0.0)
        yield from (Gap(size, "gradient", name, optimizer) for name, size in _distances(*pair, floor))
    yield Gap(_distance(np.array(one.loss), np.array(several.loss), 1e-2), "loss")
    if buffers:
        yield from (Gap(size, "buffer", name) for name, size in _distances(one.buffers, several.buffers, 1e-3))


def _distances(ones: Mapping[str, Any], others: Mapping[str, Any], floor: float) -> Iterator[tuple[str, float]]:
    for name, value in {**ones, **others}.items():
        yield name, _distance(ones.get(name, 0 * value), others.get(name, 0 * value), floor)


def _distance(one: np.ndarray, other: np.ndarray, floor: float) -> float:
    finite = np.isfinite(one)
    if one.shape != other.shape or (finite != np.isfinite(other)).any():
        return math.inf
    one, other = one[finite], other[finite]
    return float(np.linalg.norm(one - other) / max(np.linalg.norm(one), np.linalg.norm(other), floor, 1e-300))


def _headline(error: Exception) -> str:
    return str(error).strip().splitlines()[0][:200] if str(error).strip() else type(error).__name__
