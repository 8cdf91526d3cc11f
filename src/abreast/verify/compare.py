"""Runs the trial on one process and on several, and compares them step by step."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from abreast.building import UserObjects
from abreast.data.checks import check_data
from abreast.errors import SetupError, check_count
from abreast.launcher import Plan, plan_for, run_workers
from abreast.state import TrainState
from abreast.strategies.needs import Needs
from abreast.verify.diagnosis import Cause, causes, place_of
from abreast.verify.probes import ProbeSpec, run_probe
from abreast.verify.traces import BATCH, differs
from abreast.verify.trial import Record, TrialSpec, run_trial
from abreast.verify.verdict import Verdict, paragraphs

TOLERANCES = {8: (1e-6, 1e-7), 4: (1e-3, 1e-5), 2: (5e-2, 1e-3)}
"""By the bytes of a float: relative, for gradients and for sums of activations."""


class Difference(NamedTuple):
    size: float
    kind: str
    name: str = ""
    optimizer: str = ""


def verify(given: UserObjects, state: TrainState, data: Any, *, plan: Plan, steps: int, devices: Any) -> Verdict:
    """Everything runs in workers, on copies, so nothing of the caller's changes. `plan` is the Trainer's."""
    check_count("steps", steps)
    config = state.config
    if given.optimizer is None or not config.steps:
        raise SetupError("`verify` needs an optimizer and a step: Trainer(model, optimizer, step).")
    check_data(data)
    several = _plan_several(plan, devices)
    options = {name: getattr(config, name) for name in ("clip", "every", "backward", "micro_batch_size")}
    spec = TrialSpec(steps, True, {**options, "seed": state.seed})
    parts = {**given._asdict(), "step": config.steps, "data": data}
    notes = []
    if not isinstance(config.strategy, str) and not type(config.strategy).__module__.startswith("abreast."):
        notes.append(f'It ran the strategy "ddp", so it says nothing about {type(config.strategy).__name__}.')
    try:
        comparison = _Comparison({**parts, "spec": spec}, several, width=8)
    except Exception as error:  # if float64 is not the reason, it comes again
        headline = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
    else:
        return comparison.verdict(*notes)
    widths = [p.element_size() for p in state.module.parameters() if p.is_floating_point()]
    comparison = _Comparison({**parts, "spec": spec._replace(wide=False)}, several, max(2, min(widths, default=4)))
    return comparison.verdict(*notes, f"It failed in float64, so it ran in the model's own precision. ({headline})")


class _Comparison:
    def __init__(self, parts: dict[str, Any], several: Plan, width: int) -> None:
        self._parts, self._width, self._count = parts, width, len(several.devices)
        self._one = dataclasses.replace(several, devices=several.devices[:1])
        (self._alone,) = run_workers(self._one, run_trial, parts, keep_shared=["data"])
        self._together, *others = run_workers(several, run_trial, parts, keep_shared=["data"])
        for records in others:
            for record, theirs in zip(self._together, records, strict=True):
                record.traces |= theirs.traces

    def verdict(self, *notes: str) -> Verdict:
        largest, steps = 0.0, len(self._alone)
        for step, pair in enumerate(zip(self._alone, self._together, strict=True)):
            # Below float64, Adam turns the rounding in a gradient of zero into whole steps, which buffers then show.
            differences = list(_differences(*pair, buffers=self._width == 8 or step == 0))
            largest = max(largest, *(difference.size for difference in differences))
            if difference := next(
                (difference for difference in differences if difference.size > TOLERANCES[self._width][0]), None
            ):
                return self._differing(step, difference, largest, notes)
        if not any(record.gradients for record in self._alone):
            raise SetupError("`verify` has nothing to compare: every step was skipped, as not finite or of weight 0.")
        if all(record.pieces == 1 for record in self._together):
            notes = (*notes, "No batch was cut into several pieces, so only one process had work.")
        apart = f"differ by {largest:.0e} at most" if largest else "are identical"
        head = f"The results agree: {steps} step{'s' * (steps > 1)} on 1 process and on {self._count} {apart}."
        return Verdict(True, self._count, steps, largest, report=paragraphs(head, *notes))

    def _differing(self, step: int, difference: Difference, largest: float, notes: Sequence[str]) -> Verdict:
        one, several, count = self._alone[step], self._together[step], self._count
        found = self._causes(step, difference)
        site, by = found[0].site, f"differs by {difference.size:.2g} (relative)"
        start = f", starting in {place_of(site)}"
        seen = {
            "size": f": the batch has {one.size} samples on 1 process and {several.size} on {count}",
            "gradient": f"{start}: the gradient of {difference.name!r} {by}",
            "loss": f"{start}: the loss is {one.loss:.7g} on 1 process and {several.loss:.7g} on {count}",
            "buffer": f": the buffer {difference.name!r} {by}",
        }
        report = paragraphs(
            f"The results differ between 1 process and {count}.",
            f"First in step {step + 1}{seen[difference.kind]}.",
            *(f"{'Also' if k else 'Likely cause'}: {cause.explained()}" for k, cause in enumerate(found)),
            *notes,
        )
        layer = site.layer or difference.name.rpartition(".")[0] or None
        return Verdict(False, count, step + 1, largest, step + 1, layer, found[0].name, report)

    def _causes(self, step: int, difference: Difference) -> list[Cause]:
        if difference.kind == "size":
            return [Cause("sharded")]
        if difference.kind == "buffer":
            return [Cause("buffer", detail=repr(difference.name))]
        functions, fine = self._parts["step"], TOLERANCES[self._width][1]
        function = difference.optimizer if difference.optimizer in functions else next(iter(functions))
        one, several = self._alone[step].traces_of(function), self._together[step].traces_of(function)
        probe = ProbeSpec(step, function, self._count, fine, about_loading=bool(differs(one, several, BATCH, fine)))
        (findings,) = run_workers(self._one, run_probe, {**self._parts, "probe": probe}, keep_shared=["data"])
        return causes(one, several, findings, fine)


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


def _differences(one: Record, several: Record, *, buffers: bool) -> Iterator[Difference]:
    """In the order in which they say most about the cause."""
    yield Difference(math.inf if one.size != several.size else 0.0, "size")
    for optimizer in {**one.gradients, **several.gradients}:
        pair = one.gradients.get(optimizer, {}), several.gradients.get(optimizer, {})
        # A gradient that is zero but for rounding, such as that of a bias before BatchNorm, is measured by the others.
        floor = 1e-2 * max((float(np.linalg.norm(value)) for value in pair[0].values()), default=0.0)
        yield from (Difference(size, "gradient", name, optimizer) for name, size in _distances(*pair, floor))
    yield Difference(_distance(np.array(one.loss), np.array(several.loss), 1e-2), "loss")
    if buffers:
        yield from (Difference(size, "buffer", name) for name, size in _distances(one.buffers, several.buffers, 1e-3))


def _distances(ones: Mapping[str, Any], others: Mapping[str, Any], floor: float) -> Iterator[tuple[str, float]]:
    for name, value in {**ones, **others}.items():
        yield name, _distance(ones.get(name, 0 * value), others.get(name, 0 * value), floor)


def _distance(one: np.ndarray, other: np.ndarray, floor: float) -> float:
    finite = np.isfinite(one)
    if one.shape != other.shape or (finite != np.isfinite(other)).any():
        return math.inf
    one, other = one[finite], other[finite]
    apart, *sizes = (float(np.linalg.norm(value)) for value in (one - other, one, other))
    return apart / max(*sizes, floor, 1e-300)
