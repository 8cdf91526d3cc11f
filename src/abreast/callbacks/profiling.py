"""A torch.profiler trace of chosen steps."""

from __future__ import annotations

import os
from collections.abc import Collection
from os import PathLike
from typing import TYPE_CHECKING, Any

import torch

from abreast.callbacks.base import Callback
from abreast.callbacks.loggers.files import locate
from abreast.errors import check_count
from abreast.storage.paths import drafting

if TYPE_CHECKING:
    from abreast.run import Run

MAX_STEPS = 1000


class Profile(Callback):
    """Writes torch.profiler traces: for each stretch of consecutive steps, one Chrome trace per process.

    Args:
        steps: The numbers of the steps to trace, counted from 1.
        path: The folder for the traces; by default `run_dir/profile`.
        options: Keywords for `torch.profiler.profile`.
    """

    lightweight = True

    def __init__(
        self, steps: Collection[int] = range(11, 14), *, path: str | PathLike[str] | None = None, **options: Any
    ) -> None:
        if not isinstance(steps, Collection) or not 0 < len(steps) <= MAX_STEPS:
            raise ValueError(f"Profile takes 1 to {MAX_STEPS} step numbers, such as range(11, 14), not {steps!r:.80}.")
        for step in steps:
            check_count("Each step of Profile", step)
        if taken := {"schedule", "on_trace_ready"} & set(options):
            raise ValueError(f"Profile chooses the steps and writes the trace itself. Leave out {min(taken)}.")
        self._steps, self._path, self._options = frozenset(map(int, steps)), path, options
        self._profiler: Any = None

    def on_fit_start(self, run: Run) -> None:
        self._folder = locate(self._path, run.run_dir, "profile", self)
        # A process has room for one profiler, and ranks may be its threads.
        node = run.world.node
        self._traces = node.all_gather_object(os.getpid()).index(os.getpid()) == node.rank
        self._began_at = run.step

    def on_step_start(self, run: Run) -> None:
        if self._profiler is None and run.step + 1 in self._steps and self._traces:
            self._first = run.step + 1
            profiler = torch.profiler.profile(**self._options)
            profiler.start()
            self._profiler = profiler

    def on_step_end(self, run: Run) -> None:
        if self._profiler is not None and run.step + 1 not in self._steps:
            self._write(run)

    def on_fit_end(self, run: Run) -> None:
        if self._profiler is not None:
            self._write(run)
        if not any(self._began_at < step <= run.step for step in self._steps):
            ran = f"this fit went from step {self._began_at} to step {run.step}"
            run.world.warn(f"Profile traced nothing: its first step is {min(self._steps)}, and {ran}.")

    def teardown(self, run: Run, stage: str) -> None:
        profiler, self._profiler = self._profiler, None
        if profiler is not None:
            profiler.stop()

    def _write(self, run: Run) -> None:
        profiler, self._profiler = self._profiler, None
        profiler.stop()
        path = self._folder / f"steps-{self._first}-{run.step}-rank-{run.world.rank}.json"
        with drafting(path) as draft:
            profiler.export_chrome_trace(str(draft))
        run.emit("event", name="profile", message=f"wrote the trace {path}")
