"""How many CPU cores this process can keep busy: its affinity, and the quota of a container's cgroup."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def core_count() -> int:
    cores = len(usable_cores())
    return min(cores, cpu_quota() or cores)


def threads_asked() -> int | None:
    """The count in OMP_NUM_THREADS, if there is one."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(asked) if asked.isdecimal() and int(asked) > 0 else None


@functools.cache
def cpu_quota(process: str = "/proc/self") -> int | None:
    """The whole cores that the tightest quota pays for, and at least 1. More threads than that are throttled."""
    quotas = []
    with contextlib.suppress(OSError, ValueError):
        for folder in _cgroups(Path(process)):
            for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # v2 and v1
                with contextlib.suppress(OSError, ValueError):  # no limit is "max" in v2, and -1 in v1
                    quota, period = map(int, " ".join((folder / name).read_text("ascii") for name in names).split())
                    quotas += [max(1, quota // period)] if quota > 0 and period > 0 else []
    return min(quotas, default=None)


def _cgroups(process: Path) -> Iterator[Path]:
    """The folders of the process's CPU cgroup and of those above it, as far up as they are mounted."""
    paths: dict[str, PurePosixPath] = {}
    for line in os.fsdecode((process / "cgroup").read_bytes()).splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), PurePosixPath(path))  # v2 names no controller
    for line in os.fsdecode((process / "mountinfo").read_bytes()).splitlines():
        _, _, _, root, mounted_at, *_, kind, _, options = line.split(" ")
        controller = "" if kind == "cgroup2" else "cpu" if kind == "cgroup" and "cpu" in options.split(",") else None
        if controller is not None and (own := paths.get(controller)):
            below = own.relative_to(root) if own.is_relative_to(root) else PurePosixPath()
            yield from (Path(mounted_at, each) for each in (below, *below.parents))
