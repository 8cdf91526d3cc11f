"""Where a fit's time and memory went, and a limit on its time."""

from __future__ import annotations

import math
import re
import sys
from numbers import Real
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch

from abreast.callbacks.base import Callback
from abreast.callbacks.formatting import PHASES, duration

if TYPE_CHECKING:
    from abreast.fitting.run import Run

ADVICE_AFTER = 1.0  # seconds; a shorter fit is mostly warm-up


class Timing(Callback):
    """Emits the "summary" record at the end of a fit."""

    def on_fit_start(self, run: Run) -> None:
        run._clock.use_events()
        self._began, self._first_step = perf_counter(), run.step

    def on_fit_end(self, run: Run) -> None:
        run._clock.collect()
        seconds = {phase: max(0.0, run._seconds.get(phase, 0.0)) for phase in PHASES}
        seconds["other"] = max(0.0, perf_counter() - self._began - sum(seconds.values()))
        mine = {"seconds": seconds, "host_memory": _host_peak(), "device_memory": _device_peak(run.world.device)}
        ranks = run.world.all_gather_object(mine) if run.world.size > 1 else [mine]
        run.emit("summary", steps=run.step - self._first_step, **summarise(ranks))


def summarise(ranks: list[dict[str, Any]]) -> dict[str, Any]:
    seconds = {phase: sum(rank["seconds"][phase] for rank in ranks) / len(ranks) for phase in PHASES}
    # All ranks take the same time in all: the quick ones spend the difference waiting in the exchange.
    busy = [rank["seconds"]["data"] + rank["seconds"]["compute"] for rank in ranks]
    slowest = busy.index(max(busy))
    lag = busy[slowest] - sorted(busy)[(len(busy) - 1) // 2]
    return {
        "seconds": seconds,
        "host_memory": max(rank["host_memory"] for rank in ranks),
        "device_memory": max((r["device_memory"] for r in ranks if r["device_memory"] is not None), default=None),
        "slowest_rank": slowest,
        "lag": lag,
        "advice": _advice(seconds, slowest, lag, ranks[slowest]["seconds"]["data"]),
        "ranks": ranks,
    }


def _advice(seconds: dict[str, float], slowest: int, lag: float, its_loading: float) -> str | None:
    total = sum(seconds.values())
    if total < ADVICE_AFTER:
        return None
    if lag > 0.2 * total:
        loads = its_loading - seconds["data"] > lag / 4
        remedy = "its storage and its loader's workers" if loads else "its device, other jobs on it and sample lengths"
        return f"The other ranks spent {lag / total:.0%} of the time waiting for rank {slowest}. Check {remedy}."
    for phase, limit, cause, remedy in (
        ("data", 0.3, "Waiting for the loader", "Raise its num_workers, or prepare the samples beforehand."),
        ("exchange", 0.4, "The exchange between ranks", "Use a larger batch or fewer devices."),
        ("saving", 0.2, "Saving", "Save less often, or put run_dir on a faster disk."),
        ("validation", 0.5, "Validation", "Validate less often, or on fewer samples."),
    ):
        if seconds[phase] > limit * total:
            return f"{cause} took {seconds[phase] / total:.0%} of the time. {remedy}"
    return None


def _host_peak() -> int:
    """The most bytes that this process has had resident."""
    try:  # Linux's getrusage would count the parent's memory at the time it started this worker
        with open("/proc/self/status", "rb") as status:
            if found := re.search(rb"VmHWM:\s*(\d+)", status.read()):
                return int(found[1]) * 1024
    except OSError:
        pass
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _device_peak(device: torch.device) -> int | None:
    peak = getattr(getattr(torch, device.type, None), "max_memory_allocated", None)
    return None if peak is None else peak(device)


class TimeLimit(Callback):
    """Stops the run, on all ranks at the same step, once it has trained for this long.

    Like `epochs` and `steps` the limit is a total for the run, so time before a resume counts.
    With `each_fit` the clock starts again at every call of `fit`, as a cluster's limit on a job does.
    """

    def __init__(self, *, hours: float = 0, minutes: float = 0, seconds: float = 0, each_fit: bool = False) -> None:
        given = (hours, minutes, seconds)
        if not all(isinstance(part, Real) and 0 <= part < math.inf for part in given) or not any(given):
            raise ValueError(
                f"TimeLimit needs a time above 0, such as TimeLimit(hours=2), not {hours=}, {minutes=}, {seconds=}."
            )
        self._limit = 3600 * hours + 60 * minutes + seconds
        self._each_fit = each_fit
        self._spent = 0.0
        self._ticked = 0.0

    def on_fit_start(self, run: Run) -> None:
        if self._each_fit or run.step == 0:
            self._spent = 0.0
        self._ticked = perf_counter()
        self._tick(run)

    def on_step_end(self, run: Run) -> None:
        self._tick(run)

    def on_epoch_end(self, run: Run) -> None:
        self._tick(run)

    def _tick(self, run: Run) -> None:
        now = perf_counter()
        self._spent, self._ticked = self._spent + now - self._ticked, now
        if self._spent >= self._limit and run.world.is_main:  # rank 0's clock is the one that is saved
            run.stop(f"The time limit of {duration(self._limit)} is reached.")

    def state_dict(self) -> dict[str, float]:
        return {"seconds": self._spent}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self._spent = state["seconds"]
