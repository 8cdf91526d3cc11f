"""Loader worker processes with the options of the user's DataLoader, which itself is never iterated or changed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from multiprocessing.connection import wait
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from abreast import _torch
from abreast.data.one_process import OneProcess

DEATH_SECONDS = 0.5


class WorkerPool:
    """Reads `fetcher` in loader workers. It is a dataset whose items are whole batches; the user's is its `dataset`."""

    def __init__(
        self, loader: DataLoader[Any], fetcher: Any, *, count: int | None = None, hide_ranks: bool = False
    ) -> None:
        self._sampler = _TaskSampler()
        self._generator = torch.Generator()
        self._running: Any = None
        self._loader = DataLoader(
            fetcher,
            batch_size=None,
            sampler=None if isinstance(fetcher, IterableDataset) else self._sampler,
            collate_fn=identity,
            worker_init_fn=partial(_init_worker, loader.worker_init_fn, hide_ranks),
            generator=self._generator,
            num_workers=count or loader.num_workers,
            persistent_workers=loader.persistent_workers and count is None,
            prefetch_factor=loader.prefetch_factor,
            pin_memory=loader.pin_memory,
            timeout=loader.timeout,
            multiprocessing_context=loader.multiprocessing_context,
        )

    def start(self, seed: int, tasks: Iterable[Any] = ()) -> Iterator[Any]:
        """Begins a pass. An indexable fetcher is indexed with each of `tasks`."""
        self._sampler.tasks = iter(tasks)
        self._generator.manual_seed(seed)  # decides get_worker_info().seed
        self._running = iter(self._loader)
        return _naming_deaths(self._running)

    def end_pass(self) -> None:
        if not self._loader.persistent_workers:
            self.close()

    def close(self) -> None:
        """Stops the workers. A pool of persistent workers cannot be started again."""
        # Dropping the iterator would do, but a traceback can keep it alive.
        if self._running is not None:
            _torch.shut_down_workers(self._running)
        self._running = None


class _TaskSampler:
    """A sampler whose content is set for each pass."""

    tasks: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.tasks


def _naming_deaths(results: Iterator[Any]) -> Iterator[Any]:
    """A tensor is fetched from the worker that made it, so its death may first show as a broken connection."""
    try:
        for result in results:  # noqa: UP028 (`yield from` would pass on a close)
            yield result
    except (ConnectionError, EOFError, FileNotFoundError) as error:
        workers = _torch.loader_workers(results)
        wait([worker.sentinel for worker in workers], DEATH_SECONDS)
        if dead := [worker.pid for worker in workers if not worker.is_alive() and worker.exitcode]:
            raise RuntimeError(f"DataLoader worker (pid {dead[0]}) exited unexpectedly.") from error
        raise


def identity(item: Any) -> Any:
    return item


def _init_worker(worker_init_fn: Callable[[int], None] | None, hide_ranks: bool, worker: int) -> None:
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)  # user code expects its own dataset there
    if hide_ranks:
        OneProcess([info.dataset, worker_init_fn]).__enter__()  # for the worker's life
    if worker_init_fn is not None:
        worker_init_fn(worker)
