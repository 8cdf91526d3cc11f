"""Telling what became of a batch: its values, and where it was not finite."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping

from torch import Tensor

from abreast import tree
from abreast.errors import NonFiniteError
from abreast.history import set_apart
from abreast.optim.gradients import gradients_of
from abreast.output import Output
from abreast.runtime import Number, Runtime
from abreast.state import TrainState
from abreast.stats import Means, Result, StepStats, total_loss
from abreast.tasks import Task
from abreast.update.runner import ModelRunner
from abreast.update.work import Work

ForwardBackward = Callable[[Work], StepStats]


def count_piece(work: Work, output: Output, weight: Number, size: int, stats: StepStats, runtime: Runtime) -> None:
    """Adds a piece's loss, logs and weight to this rank's stats."""
    assert isinstance(output.loss, Tensor)
    stats.means.add_output(output, weight, runtime)
    stats.samples += size
    stats.differentiable += output.loss.requires_grad
    if isinstance(weight, Tensor):
        stats.unread_zeros = stats.unread_zeros + ~((weight > 0) & weight.isfinite())
    so_far = stats.means.sums["loss"][0]
    if work.searching or (isinstance(so_far, float) and not math.isfinite(so_far)):
        (in_loss, _), (in_preds, preds) = _count_bad(output.loss), _count_bad(output.preds)
        if in_loss or in_preds:
            also = f" and {in_preds} of {preds} in the predictions" if preds else ""
            stats.findings.append(f"{in_loss} of 1 values in the loss{also}")


def _count_bad(values: object) -> tuple[int, int]:
    floats = [tensor for tensor in tree.tensors(values) if tensor.is_floating_point() or tensor.is_complex()]
    return sum(int((~tensor.isfinite()).sum()) for tensor in floats), sum(tensor.numel() for tensor in floats)


def search_gradients(parameters: list[Tensor], stats: StepStats) -> None:
    if not stats.findings and not all(bool(values.isfinite().all()) for values in gradients_of(parameters)):
        stats.findings.append("the gradient, though 0 values in the loss and the predictions")


def fill_result(result: Result, task: Task, stats: StepStats, stepped: bool, state: TrainState) -> None:
    """Adds one task's values to the batch's result and, if it stepped, to the epoch's means."""
    prefix, scale = f"{task.name}/" if task.name else "", state.loss_scale
    for name, (total, weight) in stats.means.sums.items():
        if not weight:
            continue
        if name == "loss":
            key = shown = prefix + name
        else:
            key = _log_key(name, task.name, result, state) if task.name else name
            shown = set_apart(key) if key in result.logs or _is_ours(key, state) else key  # rates may be there
        if key != "loss":
            result.logs[shown] = total / weight
        if stepped:
            state.means.add(key, total, weight)
    if stats.weight:
        result.loss = total_loss(result.logs, state.config.steps) if task.name else stats.loss
    if task.clips and stepped:
        result.logs[prefix + "grad_norm"] = (stats.replay or stats).grad_norm
    if scale.dynamic or scale.value != 1:
        result.logs["loss_scale"] = scale.value
    result.skipped |= not stepped
    result.votes = tuple(stats.votes)


def count_tokens(result: Result, stats: StepStats | None, state: TrainState, counted: bool) -> None:
    """Gives the result its weight, and adds that to the run's total unless this batch is `counted` there already.

    A skipped batch counts, because which batches overflow can depend on the cut. `stats` is None if no step was due.
    """
    # A weight that stayed on the device has not been checked.
    result.weight = stats.weight if stats and 0 <= stats.weight < math.inf else 0.0
    if not counted:
        state.tokens = state.tokens.plus(result.weight, bool(stats and stats.weighted))
    result.tokens_so_far = state.tokens.total


def _is_ours(key: str, state: TrainState) -> bool:
    if key == "loss_scale":
        return state.loss_scale.dynamic or state.loss_scale.value != 1
    owner, _, name = key.rpartition("/")
    return name == "grad_norm" and any(task.clips and task.name == owner for task in state.tasks)


def _log_key(name: str, task: str, result: Result, state: TrainState) -> str:
    """The column for what one of several steps has logged. A name gets the step's in front once two have used it."""
    owners = state.log_owners.setdefault(name, [])
    if task not in owners:
        owners.append(task)
        if len(owners) == 2:  # the first step's values so far get the new name too
            old, new = (_column(name, owners[0], count, state.config.steps) for count in (1, 2))
            if old in state.means.sums:
                state.means.sums[new] = state.means.sums.pop(old)
            if old in result.logs:
                result.logs[new] = result.logs.pop(old)
    return _column(name, task, len(owners), state.config.steps)


def _column(name: str, step: str, owners: int, steps: Collection[str]) -> str:
    if owners > 1:
        return f"{step}/{name}"
    return set_apart(name) if name.endswith("/loss") and name.removesuffix("/loss") in steps else name


def join_steps(by_step: Mapping[str, Means]) -> Means:
    """Each evaluation step's loss and logs, under the names that they have in training."""
    owners, joined = Counter(name for means in by_step.values() for name in means.sums), Means()
    for step, means in by_step.items():
        for name, (total, weight) in means.sums.items():
            key = f"{step}/loss" if name == "loss" else _column(name, step, owners[name], by_step)
            joined.add(key if step else name, total, weight)
    return joined


def report_skip(work: Work, stats: StepStats, runner: ModelRunner, forward_backward: ForwardBackward | None) -> None:
    """Lowers a dynamic loss scale and says why the batch was skipped. Raises NonFiniteError after too many.

    `forward_backward` runs the batch once more to find the cause, if the batch is still there.
    """
    state, name, scale = runner.state, work.task.name, runner.state.loss_scale
    what = f"Step {work.step + 1}" + (f" of {name!r}" if name else "")
    if not stats.weight:
        runner.events.append(("skip", f"{what} was skipped, because each piece returned None or had weight 0."))
        return
    # A dynamic scale finds its level by overflowing, which is no fault.
    if scale.dynamic and scale.value > 1 and math.isfinite((stats.replay or stats).loss):
        scale.record(finite=False)
        runner.events.append(("skip", f"{what} overflowed and was skipped. The loss scale is now {scale.value:g}."))
        return
    report = (
        f"{what} (position().step {work.step}) met NaN or infinity {_locate(work, stats, runner, forward_backward)}."
    )
    scale.record(finite=False)
    state.skips[name] = skips = state.skips.get(name, 0) + 1
    if skips > state.config.max_skips:
        raise NonFiniteError(
            f"{report} That makes {skips} in a row, and max_skips is {state.config.max_skips}. No bad step was "
            "applied. Look at the data of this step, or lower the learning rate."
        )
    runner.events.append(("skip", f"{report} It was skipped."))
    runner.world.warn(f"{report} It was skipped.")


def _locate(work: Work, stats: StepStats, runner: ModelRunner, forward_backward: ForwardBackward | None) -> str:
    if forward_backward is None:
        return 'in the loss or the gradient (execution="eager" would name the rank)'
    world = runner.world
    findings = world.all_gather_object((stats.replay or stats).findings)
    if not any(findings) and not stats.replay and (world.size > 1 or not work.read_weights):
        work.searching, work.read_weights, work.feeds_metrics, work.vote = True, True, False, None
        again = forward_backward(work)
        if again.buffers:
            again.buffers.restore()
        findings = world.all_gather_object(again.findings)
    places = [f"on rank {rank}, in {found[0]}" for rank, found in enumerate(findings) if found]
    ranks = "on rank 0, " if world.size == 1 else ""
    where = "; ".join(places[:8]) or f"{ranks}in the gradient, though in 0 values of the loss"
    return where + (", when the optimizer ran the step again" if stats.replay else "")
