"""Loader worker processes with the options of the user's DataLoader, which itself is never run or changed."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info


class Workers:
    """Runs `job`, a dataset that wraps the user's as `job.dataset` and whose items are whole batches' worth of work."""

    def __init__(self, loader: DataLoader[Any], job: Any, *, count: int | None = None) -> None:
        self.tasks = _Tasks()
        self._generator = torch.Generator()
        self._running: Any = None
        self._loader = DataLoader(
            job,
            batch_size=None,
            sampler=None if hasattr(job, "__iter__") else self.tasks,
            collate_fn=_unchanged,
            worker_init_fn=partial(_start_worker, loader.worker_init_fn),
            generator=self._generator,
            num_workers=count or loader.num_workers,
            persistent_workers=loader.persistent_workers and count is None,
            prefetch_factor=loader.prefetch_factor,
            pin_memory=loader.pin_memory,
            timeout=loader.timeout,
            multiprocessing_context=loader.multiprocessing_context,
        )

    def start(self, seed: int) -> Iterator[Any]:
        self._generator.manual_seed(seed)  # decides get_worker_info().seed
        self._running = iter(self._loader)
        return self._running

    def end_pass(self) -> None:
        if not self._loader.persistent_workers:
            self.close()

    def close(self) -> None:
        # Dropping the iterator would do, but a traceback can keep it alive.
        if self._running is not None:
            self._running._shutdown_workers()
        self._running = self._loader._iterator = None


class _Tasks:
    """A sampler whose content is set for each pass."""

    pending: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.pending


def _unchanged(item: Any) -> Any:
    return item


def _start_worker(initialize: Any, number: int) -> None:
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)  # user code expects its own dataset there
    if initialize is not None:
        initialize(number)
