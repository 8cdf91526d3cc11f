"""The learning-rate range test: a short training on copies, at a rate that rises with every step."""

from __future__ import annotations

import math
import warnings
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from io import IOBase
from itertools import islice
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from abreast import comm, tree
from abreast.building import UserObjects, parts_to_send, state_from
from abreast.comm import World
from abreast.data.checks import check_data, is_one_shot, is_open_loader, reads_stream
from abreast.data.pieces import Batch
from abreast.data.references import reachable
from abreast.data.wrappers import Data, unwrap
from abreast.engine import Engine
from abreast.errors import AbreastWarning, DataError, NonFiniteError, SetupError, check_count
from abreast.history import finish_figure, require
from abreast.launcher import Plan, run_workers
from abreast.optim.gradients import check_number
from abreast.placement import CPU
from abreast.rng import preserved
from abreast.state import TrainState
from abreast.strategies import Strategy
from abreast.update.planning import timeout_of
from abreast.verify.copies import Originals

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LEAST_STEPS = 10
NOT_FINITE_IN_A_ROW = 3
"""So many batches end the test. A single one may be the data's fault, and `fit` would skip it."""
SKIPS_IN_A_ROW = 100
LEFT_OUT: dict[str, Any] = {
    **dict.fromkeys(("eval_step", "metrics", "eval_metrics", "average", "run_dir")),
    **{"callbacks": (), "restarts": 0, "compile": False, "execution": "eager", "max_skips": 0},
}


@dataclass(frozen=True)
class RangeTest:
    """The result of `Trainer.find_lr`.

    Attributes:
        rates: The learning rate of each step. With several parameter groups it is the largest of their rates.
        losses: The loss of each step's batch, before that step's update.
        suggestion: The rate at which the smoothed loss has made half of its fall, or None if it did not fall.
    """

    rates: list[float]
    losses: list[float]
    suggestion: float | None

    def __repr__(self) -> str:
        advice = "no suggestion" if self.suggestion is None else f"suggestion {self.suggestion:.2g}"
        return f"<RangeTest: {len(self.rates)} rates from {self.rates[0]:.2g} to {self.rates[-1]:.2g}, {advice}>"

    def plot(self, path: str | PathLike[str] | None = None) -> Figure:
        """Plots the loss against the learning rate, and marks the suggestion. Needs matplotlib.

        Args:
            path: A file to save the figure to.

        Returns:
            The matplotlib figure.
        """
        require("matplotlib", "matplotlib", "RangeTest.plot()")
        from matplotlib import pyplot

        figure = pyplot.figure(figsize=(6.4, 4), layout="constrained")
        axes = figure.add_subplot(xscale="log", xlabel="learning rate", ylabel="loss")
        smooth = _smoothed(self.losses)
        axes.plot(self.rates, self.losses, ".", color="C0", alpha=0.35, label="each batch")
        axes.plot(self.rates, smooth, color="C0", label="smoothed")
        if self.suggestion is not None:
            axes.axvline(self.suggestion, color="C1", linestyle="--", label=f"suggestion: {self.suggestion:.2g}")
        low, high = min(self.losses), max(self.losses[: int(smooth.argmin()) + 1])
        if high > low:  # a loss that has diverged would flatten the rest
            axes.set_ylim(
                low - 0.05 * (high - low), min(high + 0.5 * (high - low), max(self.losses) + 0.05 * (high - low))
            )
        axes.legend(loc="lower left")
        axes.grid(alpha=0.3)
        return finish_figure(figure, path)


def rising_rates(min_lr: float, max_lr: float, steps: int) -> list[float]:
    check_number("min_lr", min_lr)
    check_number("max_lr", max_lr)
    check_count("steps", steps, least=LEAST_STEPS)
    if not 0 < min_lr < max_lr < math.inf:
        raise ValueError(f"The rates need 0 < min_lr < max_lr, but they are {min_lr!r} and {max_lr!r}.")
    return np.geomspace(min_lr, max_lr, steps).tolist()


def find_lr(
    given: UserObjects,
    state: TrainState,
    data: Data,
    rates: list[float],
    plan: Plan,
    strategy: Strategy,
    world: World | None,
) -> RangeTest:
    """The calling process's part. It is a rank itself if it has a `world`."""
    config = state.config
    if given.optimizer is None or not config.steps:
        raise SetupError("`find_lr` needs an optimizer and a step: Trainer(model, optimizer, step).")
    if len(config.steps) > 1:
        raise SetupError(
            f"`find_lr` follows one loss, but this Trainer has the steps {list(config.steps)}. Make a Trainer with "
            "one of them and its optimizer, and call `find_lr` on that."
        )
    check_data(data)
    if is_one_shot(source := unwrap(data)[0]):
        raise _used_up(source)
    others = {"data": data, "strategy": strategy, "rates": rates}
    parts = parts_to_send(given, state, replace(config, **LEFT_OUT), others)
    device = CPU if world is None else world.device
    with preserved(device), nullcontext(parts) if plan.workers == "processes" else _copied(parts, device) as copies:
        if world is None:
            losses, *_ = run_workers(plan, _in_worker, copies, timeout=timeout_of(config), keep_shared=["data"])
        else:
            with comm.watching(world):
                losses = _sweep(copies, world)
    test = RangeTest(rates[: len(losses)], losses, _suggest(rates, losses))
    if test.suggestion is None and (plan.is_main if world is None else world.is_main):
        warnings.warn(
            f"The loss did not clearly fall at any rate from {rates[0]:.2g} to {test.rates[-1]:.2g}, so `find_lr` has "
            "no suggestion. Look at its plot, and try other rates, more `steps` or larger batches.",
            AbreastWarning,
            stacklevel=3,
        )
    return test


@contextmanager
def _copied(parts: dict[str, Any], device: torch.device) -> Iterator[dict[str, Any]]:
    """For ranks in this process. What cannot be pickled is shared with the copies, so it must not be changed."""
    data = unwrap(parts["data"])[0]
    is_indexed = type(data) in (list, tuple) or (is_open_loader(data) and not reads_stream(data))
    iterators: list[Any] = [each for _, each in reachable(data) if isinstance(each, Iterator)]
    # A dataset with indices seeks in its files, and nothing reads a file that is open for writing.
    iterators = [each for each in iterators if not isinstance(each, IOBase) or (not is_indexed and _is_read(each))]
    changed = tree.leaves([parts["model"], parts["optimizer"], parts["stateful"]], object)
    changed = [each for each in changed if hasattr(each, "state_dict") and not isinstance(each, type)]
    with Originals(parts, device, expendable=False).copy() as copies:
        held = {id(each) for _, each in reachable(unwrap(copies["data"])[0])}
        if shared := [each for each in iterators if id(each) in held]:
            raise _used_up(shared[0])
        held = set(map(id, tree.leaves([copies["model"], copies["optimizer"], copies["stateful"]], object)))
        if shared := [each for each in changed if id(each) in held]:
            raise SetupError(
                f"`find_lr` trains copies, and the {type(shared[0]).__name__} cannot be copied. Make it picklable, and "
                "give it no __del__."
            )
        yield copies


def _is_read(file: IOBase) -> bool:
    return not file.closed and file.readable() and not file.writable()


def _used_up(iterator: object) -> DataError:
    return DataError(
        f"The data reads from a one-shot {type(iterator).__name__}, so `fit` would miss the batches that `find_lr` "
        "takes. Pass something that starts afresh, such as a DataLoader, or a list of batches."
    )


# On each rank


def _in_worker(parts: dict[str, Any]) -> list[float]:
    world = comm.current()
    assert world is not None
    return _sweep(parts, world)


def _sweep(parts: Mapping[str, Any], world: World) -> list[float]:
    """Returns the loss at each rate, as far as it comes. All ranks see the same results, so they stop together."""
    state, _ = state_from(parts, world)
    state.schedules = {}
    state.batch, state.data_fingerprint, state.stream_position, state.metric_states = 0, None, {}, None
    state.needed_afterwards = state.needed_after_failure = False
    shares = _shares(state)
    losses: list[float] = []
    with (
        comm.using(world),
        torch.enable_grad(),
        closing(Engine.from_state(state, parts["strategy"], world)) as engine,
        closing(_without_end(engine, parts["data"])) as batches,
    ):
        for rate in parts["rates"]:
            _set_rates(state, [rate * share for share in shares])
            if (loss := _step(engine, batches, first=not losses)) is None:
                break
            losses.append(loss)
            if _has_diverged(losses, len(parts["rates"])):
                break
    return losses


def _groups(state: TrainState) -> list[dict[str, Any]]:
    return [group for optimizer in state.optimizers.values() for group in optimizer.param_groups]


def _shares(state: TrainState) -> list[float]:
    """Each group's rate over the largest. A scheduler may have lowered the rates already, as a warm-up does to 0."""
    rates: list[Any] = [group.get("initial_lr", group.get("lr")) for group in _groups(state)]
    if any(rate is None for rate in rates):
        raise SetupError("The optimizer has no learning rate for `find_lr` to change. Give it an `lr`.")
    largest = max(map(float, rates))
    return [float(rate) / largest if largest else 1.0 for rate in rates]


def _set_rates(state: TrainState, rates: list[float]) -> None:
    for group, rate in zip(_groups(state), rates, strict=True):
        group["lr"] = torch.full_like(group["lr"], rate) if isinstance(group["lr"], Tensor) else rate


def _without_end(engine: Engine, data: Data) -> Generator[Batch, None, None]:
    while True:
        yield from engine.batches(data)


def _step(engine: Engine, batches: Iterator[Batch], first: bool) -> float | None:
    """Makes one optimizer step, with the first batch that is not skipped. None means that the loss has diverged."""
    not_finite = 0
    for batch in islice(batches, SKIPS_IN_A_ROW):
        try:
            if not (result := engine.update(batch)).skipped:
                return result.loss
        except NonFiniteError as error:
            not_finite += 1
            if not_finite == NOT_FINITE_IN_A_ROW and first:
                raise NonFiniteError(
                    "The loss or its gradient is not finite before any update, so no learning rate is the cause. Look "
                    "at the data and the step."
                ) from error
            if not_finite == NOT_FINITE_IN_A_ROW:
                return None
    if first:
        raise DataError(
            f"The first {SKIPS_IN_A_ROW} batches were skipped. Does the step return its loss, with a weight above 0?"
        )
    return None


# Reading the curve


def _start(losses: Sequence[float], steps: int) -> tuple[float, float]:
    """The level and the noise of the first tenth of the test, whose rates are too low to matter."""
    first = np.array(losses[: max(steps // 10, 3)])
    return float(np.median(first)), float(first.std())


def _has_diverged(losses: Sequence[float], steps: int) -> bool:
    """Whether the last three losses are far above the first ones. A loss may be negative, or noisy around 0."""
    level, noise = _start(losses, steps)
    return len(losses) >= max(steps // 10, 3) + 3 and min(losses[-3:]) > level + max(abs(level), 10 * noise)


def _smoothed(losses: Sequence[float]) -> np.ndarray:
    """A running median. It is centred, so it does not lag, and a diverged end does not pull it up."""
    reach = max(len(losses) // 20, 1)
    return np.array([np.median(losses[max(k - reach, 0) : k + reach + 1]) for k in range(len(losses))])


def _suggest(rates: Sequence[float], losses: Sequence[float]) -> float | None:
    """The curve falls fastest near half of its fall, and noise moves that point less than it moves a slope."""
    smooth, (level, noise) = _smoothed(losses), _start(losses, len(rates))
    best = int(smooth.argmin())
    if best > 3:  # a few first losses may agree by chance, and second differences show the noise without the trend
        noise = max(noise, float(np.median(np.abs(np.diff(losses[:best], 2)))) / 1.65)  # 1.65 makes it a deviation
    if level - smooth[best] <= max(2 * noise, 1e-6 * abs(level)):
        return None
    above = np.flatnonzero(smooth[:best] > (level + smooth[best]) / 2)
    return rates[above[-1] + 1] if len(above) else None
