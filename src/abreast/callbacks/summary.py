"""Where a fit's time and memory went: the "summary" record."""

from __future__ import annotations

import re
import sys
from typing import Any

import torch

from abreast.callbacks.formatting import PHASES
from abreast.comm import World
from abreast.timer import Timer

ADVICE_AFTER = 1.0  # seconds; a shorter fit is mostly warm-up


def summary_of(timer: Timer, total_seconds: float, world: World) -> dict[str, Any]:
    """All ranks call it."""
    timer.collect()
    seconds = {phase: max(0.0, timer.seconds.get(phase, 0.0)) for phase in PHASES}
    seconds["other"] = max(0.0, total_seconds - sum(seconds.values()))
    own = {"seconds": seconds, "host_memory": _host_peak(), "device_memory": _device_peak(world.device)}
    return summarise(world.all_gather_object(own) if world.size > 1 else [own])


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
