"""What happens to a batch's gradient: agree that it is finite, clip, step or skip, schedule."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from abreast.comm import World
from abreast.errors import NonFiniteError
from abreast.metrics.collection import MetricCollection
from abreast.optim.clipping import EPSILON, ClipNorm
from abreast.optim.gradients import parameters_of
from abreast.optim.schedules import OnMetric, PerEpoch, bare
from abreast.update.gradient import Differentiator, Gradient, Request, Vote
from abreast.update.rig import Rig
from abreast.update.tally import Means, total_loss
from abreast.update.tasks import Task

OnGradients = Callable[[str], object]


@dataclass(slots=True)
class Result:
    """What became of one batch. It is the same on every rank."""

    size: int
    loss: float = math.nan
    """The mean over the batch; with several steps, the sum of those that ran."""
    logs: dict[str, float] = field(default_factory=dict)
    """`Output.logs`, each named step's loss, and "grad_norm" and "loss_scale" where they apply."""
    skipped: bool = False
    votes: tuple[bool, ...] = ()
    events: tuple[tuple[str, str], ...] = ()


class _Overflow(Exception):
    """A replay was not finite. It unwinds the optimizer that asked for it."""

    def __init__(self, gradient: Gradient) -> None:
        self.gradient = gradient


class Updater:
    def __init__(self, rig: Rig, differentiator: Differentiator) -> None:
        self.rig, self.replica, self.world = rig, rig.replica, rig.world
        self.differentiator = differentiator
        self.scale = self.differentiator.scale
        self.suite: MetricCollection = rig.settings.suite
        self.suite.reset()
        self.means = Means()
        """The losses and logs of this epoch so far."""
        self.skips: dict[str, int] = {}
        """Skips in a row, by task."""

    def run(
        self, task: Task, request: Request, result: Result, vote: Vote | None, on_gradients: OnGradients | None
    ) -> bool:
        """One whole update, and whether it was made. A task with no optimizer stops once the gradient stands."""
        # Of several steps, only the first feeds the metrics, so that each sample counts once.
        suite = self.suite if self.suite and request.turn == 0 and task.name in ("", self.rig.recipe.lead) else None
        first = gradient = self.differentiator.compute(request, suite, vote)
        if first.tally.weight and first.finite:
            try:
                gradient = self._step(task, request, first, on_gradients)
            except _Overflow as overflow:
                gradient = overflow.gradient
        return self._conclude(task, request, first, gradient, result, suite)

    def new_result(self, size: int) -> Result:
        return Result(size)

    def catch_up(self) -> None:
        """Makes the host's counts and schedules current. Here they always are."""

    def _conclude(
        self,
        task: Task,
        request: Request,
        first: Gradient,
        last: Gradient,
        result: Result,
        suite: MetricCollection | None,
    ) -> bool:
        done = bool(first.tally.weight) and last.finite
        self._report(task, first, last, result, done)
        if suite:
            (suite.commit if done else suite.discard)()
        if done:
            self._advance(task)
        else:
            self._skip(task, request, first, last)
        return done

    def _step(self, task: Task, request: Request, gradient: Gradient, on_gradients: OnGradients | None) -> Gradient:
        optimizers = task.optimizers
        if task.sam:
            with task.sam._uphill():
                gradient = self._replay(request, gradient)
            optimizers = dict.fromkeys(optimizers, task.sam.optimizer)
        if task.lends_gradients or on_gradients:
            self.replica.own_gradients(request.parameters)
        if task.clips or on_gradients:
            self._clip(task, request, gradient.norm, on_gradients)
        for optimizer in optimizers.values():
            if task.needs_closure:
                self._step_with_closure(optimizer, request, gradient)
            else:
                self.replica.apply(optimizer)
        return gradient

    def _clip(self, task: Task, request: Request, norm: float | None, on_gradients: OnGradients | None) -> None:
        if on_gradients:
            norm = None  # it may change them
            for name in task.optimizers:
                on_gradients(name)
        for owner, clip in task.clips.items():
            if owner is None and norm is not None and type(clip) is ClipNorm and clip.order == 2:
                if (factor := clip.limit / (norm + EPSILON)) < 1:
                    self.replica.multiply(request.parameters, factor)
            else:
                held = request.parameters if owner is None else parameters_of(task.optimizers[owner])
                self.replica.clip(clip, [parameter for parameter in held if parameter.grad is not None])

    def _replay(self, request: Request, first: Gradient) -> Gradient:
        gradient = self.differentiator.replay(request, first)
        if not gradient.finite:
            raise _Overflow(gradient)
        return gradient

    def _step_with_closure(self, optimizer: Any, request: Request, first: Gradient) -> None:
        weights = [parameter.detach().clone() for parameter in request.parameters]
        states = {parameter: copy.deepcopy(state) for parameter, state in optimizer.state.items()}
        ready = [first]

        def closure() -> Tensor:
            with torch.enable_grad():
                gradient = ready.pop() if ready else self._replay(request, first)
            return torch.tensor(gradient.tally.loss, dtype=torch.float64, device="cpu")

        try:
            optimizer.step(closure)
        except BaseException:
            with torch.no_grad():
                torch._foreach_copy_(request.parameters, weights)
            optimizer.state.clear()
            optimizer.state.update(states)
            raise

    def _report(self, task: Task, first: Gradient, last: Gradient, result: Result, done: bool) -> None:
        prefix = f"{task.name}/" if task.name else ""
        for name, (total, weight) in first.tally.means.sums.items():
            key = prefix + name if name == "loss" else name
            if weight and key != "loss":
                result.logs[key] = total / weight
            if weight and done:
                self.means.add(key, total, weight)
        if first.tally.weight:
            result.loss = total_loss(result.logs, self.rig.settings.steps) if task.name else first.tally.loss
        if task.clips and done:
            result.logs[prefix + "grad_norm"] = last.norm
        if self.scale.dynamic or self.scale.value != 1:
            result.logs["loss_scale"] = self.scale.value
        result.skipped |= not done
        result.votes = first.votes

    def _advance(self, task: Task) -> None:
        self.skips[task.name] = 0
        self.scale.record(finite=True)
        for name in task.optimizers:
            schedule = self.rig.recipe.schedules.get(name)
            if schedule is not None:
                mark_stepped(schedule)
                if not isinstance(schedule, (PerEpoch, OnMetric)):
                    schedule.step()

    def _skip(self, task: Task, request: Request, first: Gradient, last: Gradient) -> None:
        if first.held:
            first.held.restore()
        what = f"Step {request.step + 1}" + (f" of {task.name!r}" if task.name else "")
        if first.tally.weight:
            # A dynamic scale finds its level by overflowing, which is no fault.
            routine = self.scale.dynamic and self.scale.value > 1 and math.isfinite(last.tally.loss)
            where = "" if routine else self._locate(request, last, replayed=last is not first)
            self.scale.record(finite=False)
        self.differentiator.clear(request.parameters)
        if not first.tally.weight:
            self.rig.notes.append(("skip", f"{what} was skipped, because each piece returned None or had weight 0."))
        elif routine:
            self.rig.notes.append(
                ("skip", f"{what} overflowed and was skipped. The loss scale is now {self.scale.value:g}.")
            )
        else:
            self._fault(task, f"{what} (position().step {request.step}) met NaN or infinity {where}.")

    def _locate(self, request: Request, gradient: Gradient, replayed: bool) -> str:
        findings = self.world.all_gather_object(gradient.findings)
        if not any(findings) and not replayed and (self.world.size > 1 or not gradient.careful):
            findings = self.world.all_gather_object(self.differentiator.search(request))
        places = [f"on rank {rank}, in {found[0]}" for rank, found in enumerate(findings) if found]
        ranks = "on rank 0, " if self.world.size == 1 else ""
        where = "; ".join(places[:8]) or f"{ranks}in the gradient, though in 0 values of the loss"
        return where + (", when the optimizer ran the step again" if replayed else "")

    def _fault(self, task: Task, report: str) -> None:
        self.skips[task.name] = skips = self.skips.get(task.name, 0) + 1
        allowed = self.rig.settings.max_skips
        if skips > allowed:
            raise NonFiniteError(
                f"{report} That makes {skips} in a row, and max_skips is {allowed}. No bad step was applied. "
                "Look at the data of this step, or lower the learning rate."
            )
        self.rig.notes.append(("skip", f"{report} It was skipped."))
        self.world.warn(f"{report} It was skipped.")

    def state_dict(self, world: World) -> dict[str, Any]:
        return {
            "loss_scale": self.scale.state_dict(),
            "weight_per_sample": self.differentiator.weight_per_sample,
            "skips": dict(self.skips),
            "means": Means(self.means.sums).sums,
            "metrics": self.suite.state_dict(world) if self.suite else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale.load_state_dict(state["loss_scale"])
        self.differentiator.weight_per_sample = state["weight_per_sample"] if self.differentiator.narrow else 1.0
        self.skips, self.means = dict(state["skips"]), Means(state["means"])
        self.suite.reset()
        if self.suite and state["metrics"] is not None:
            self.suite.load_state_dict(state["metrics"], self.world)


def mark_stepped(schedule: Any) -> None:
    """PyTorch's schedulers learn of a step by patching `optimizer.step`, which wrappers and fused kernels pass by."""
    if (optimizer := getattr(bare(schedule), "optimizer", None)) is not None:
        optimizer._opt_called = True
