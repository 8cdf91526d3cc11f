"""Measuring a wait without the time for which the process was suspended."""

from __future__ import annotations

from time import monotonic, process_time

LONGEST_GAP = 0.5


class Stopwatch:
    """It is read several times a second. A longer gap counts only as far as the process computed in it."""

    def __init__(self, seconds: float = 0.0) -> None:
        self.seconds, self.gap = seconds, 0.0
        self._now, self._computed = monotonic(), process_time()

    def read(self) -> float:
        now, computed = monotonic(), process_time()
        self.gap = now - self._now
        self.seconds += min(self.gap, max(LONGEST_GAP, computed - self._computed))
        self._now, self._computed = now, computed
        return self.seconds
