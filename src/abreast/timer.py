"""Where a rank's time goes. An accelerator runs behind the host, so its phases are timed with events on its stream."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import torch

Mark = tuple[float, Any]
"""A moment on the host, and perhaps an event that says when the device got there."""


class Timer:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.seconds = {"data": 0.0, "compute": 0.0, "exchange": 0.0, "validation": 0.0, "saving": 0.0}
        self._uses_events = False
        self._waiting: deque[tuple[str, Mark, Mark]] = deque()
        """The phases whose end the device has not reached."""

    def use_events(self) -> None:
        """Events cost some microseconds each, so they are recorded only if somebody wants the times."""
        if self.device.type in ("cuda", "xpu"):
            start, end = self._record(), self._record()
            end.synchronize()
            try:
                start.elapsed_time(end)
            except RuntimeError:  # this back end's events hold no time
                return
            self._uses_events = True

    def mark(self) -> Mark:
        if not self._uses_events or (self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
            return perf_counter(), None
        return perf_counter(), self._record()

    def add(self, phase: str, start: Mark) -> None:
        """Adds the time since `start` to the phase."""
        end = self.mark()
        if end[1] is not None:
            self._waiting.append((phase, start, end))
            self.collect()
        elif phase == "exchange" and self.device.type != "cpu":
            phase = "compute"  # the host cannot tell the wait for the other ranks from that for its own device
        self.seconds[phase] += end[0] - start[0]

    def start(self) -> tuple[float, float]:
        return perf_counter(), sum(self.seconds.values())

    def add_rest(self, phase: str, start: tuple[float, float]) -> None:
        """Adds to the phase the time since `start()` that no phase has been given."""
        now, given = self.start()
        self.seconds[phase] += now - start[0] - (given - start[1])

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = self.mark()
        yield
        self.add(phase, start)

    def collect(self) -> None:
        """Puts the device's time in place of the host's for each phase that is over. The rest was spent computing."""
        while self._waiting and self._waiting[0][2][1].query():
            phase, (began, first), (ended, last) = self._waiting.popleft()
            overlap = ended - began - first.elapsed_time(last) / 1000
            self.seconds[phase] -= overlap
            self.seconds["compute"] += overlap

    def _record(self) -> Any:
        event = torch.Event(self.device, enable_timing=True)
        event.record(torch.accelerator.current_stream(self.device))
        return event
