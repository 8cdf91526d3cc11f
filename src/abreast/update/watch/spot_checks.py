"""When to read a loss again. A term may begin only after a warm-up, or once the model is confident."""

from __future__ import annotations

import math

FIRST, LONGEST_GAP = 17, 250
"""In cut batches, counted from the end of the first ones."""
RETRIES = 3


class SpotChecks:
    """Those of one task. All ranks that share a batch keep equal ones."""

    def __init__(self) -> None:
        self._batches = 0
        self._next: float = FIRST
        self._suspected: set[str] = set()
        self._retries = 0

    def is_due(self) -> bool:
        """Counts a batch."""
        self._batches += 1
        return self._batches >= self._next

    def confirms(self, fault: str | None) -> bool:
        """Takes the kind of fault that a check found.

        Among many batches, one may have sizes that look like a fault by chance. So one of the next must show it too.
        """
        if fault in self._suspected:
            self._next = math.inf
            return True
        if fault and not self._suspected:
            self._retries = RETRIES
        if self._retries:
            self._retries -= 1
            self._suspected |= {fault} if fault else set()
        else:
            self._suspected = set()
            self._next = self._batches + min(self._batches // 2, LONGEST_GAP)
        return False
