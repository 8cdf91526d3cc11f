"""A NCCL process group that the watchdog can poll and abort."""

from __future__ import annotations

import time
from datetime import timedelta
from typing import Any

import torch

MAX_TIMEOUT = timedelta(days=20)


class NcclGroup:
    """A NCCL collective is only enqueued; the host blocks at a later device sync, and only an abort can free it.

    The watchdog's thread calls these methods too. A new thread's current device is GPU 0, where CUDA would create a
    context, so each CUDA call selects the device first.
    """

    def __init__(self, store: torch.distributed.Store, rank: int, size: int, device: torch.device) -> None:
        group = torch.distributed.ProcessGroupNCCL
        self.group: Any = group(store, rank, size, group.Options())
        self.device = device
        self.last_work: torch.distributed.Work | None = None
        """The last collective enqueued. Collectives complete in order."""
        self.aborted = False

    def is_busy(self) -> bool:
        if (work := self.last_work) is None or self.aborted:
            return False
        with torch.cuda.device(self.device):
            return not work.is_completed()

    def set_timeout(self, seconds: float) -> None:
        # torch 2.16 has only the second name.
        setter = getattr(self.group, "_set_default_timeout", None) or self.group.set_timeout
        # torch kills the process at its own timeout. That is the last resort, in case our abort does not free the host.
        setter(timedelta(seconds=min(2 * seconds + 60, MAX_TIMEOUT.total_seconds())))

    def abort(self) -> None:
        """Unblocks the device. The results of the pending collectives are invalid."""
        if not self.aborted:
            self.aborted = True
            with torch.cuda.device(self.device):
                self.group.abort()

    def close(self) -> None:
        deadline = time.monotonic() + 2.0  # peers may still need the last kernel, but it may also never end
        while self.is_busy() and time.monotonic() < deadline:
            time.sleep(0.01)
        self.abort()
