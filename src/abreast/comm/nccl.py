"""A NCCL group, and the calls that it has left to the device."""

from __future__ import annotations

import time
from datetime import timedelta
from typing import Any

import torch

MAX_TIMEOUT = timedelta(days=20)


class Nccl:
    """A NCCL call returns at once, and the host waits later, at some read. Only an abort ends a wait that never would.

    The watchdog's thread uses this too. A new thread's device is GPU 0, where CUDA would make a context for it, so
    each call to CUDA names the device.
    """

    def __init__(self, store: torch.distributed.Store, rank: int, size: int, device: torch.device) -> None:
        group = torch.distributed.ProcessGroupNCCL
        self.group: Any = group(store, rank, size, group.Options())
        self.device = device
        self.last_work: torch.distributed.Work | None = None
        """The last call that was queued. They end in order."""
        self.aborted = False

    def is_busy(self) -> bool:
        if (work := self.last_work) is None or self.aborted:
            return False
        with torch.cuda.device(self.device):
            return not work.is_completed()

    def set_timeout(self, seconds: float) -> None:
        # torch 2.16 has only the second name.
        setter = getattr(self.group, "_set_default_timeout", None) or self.group.set_timeout
        # At its own timeout torch kills the process. That is the last resort, for an abort that does not free the host.
        setter(timedelta(seconds=min(2 * seconds + 60, MAX_TIMEOUT.total_seconds())))

    def abort(self) -> None:
        """The device goes on as if the unfinished calls had ended, but their results are wrong."""
        if not self.aborted:
            self.aborted = True
            with torch.cuda.device(self.device):
                self.group.abort()

    def close(self) -> None:
        deadline = time.monotonic() + 2.0  # peers may still need the last kernel, but it may also never end
        while self.is_busy() and time.monotonic() < deadline:
            time.sleep(0.01)
        self.abort()
