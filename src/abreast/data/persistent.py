"""DataLoaders that make their own iterator, and whose workers outlive an epoch.

Starting workers takes a random number and an iterator from the sampler, and running ones have their own generators and
copy of the dataset. So an epoch would depend on whether they were running already, which after a resume they are not.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, SequentialSampler, get_worker_info

from abreast import _torch
from abreast.data.checks import is_loader, reads_stream
from abreast.data.randomness import PrivateGenerators, drawn_since, private_generator_warning
from abreast.data.references import reachable
from abreast.data.samplers import epoch_takers, samplers_in, set_epoch, stand_in_for
from abreast.rng import WORKER, derive, preserved, seed_all
from abreast.tree import attributes

RUNS_ON = (
    "This {} keeps one iterator running through all epochs, and a resume starts that afresh. So the order and the "
    "augmentation from here on are not the unbroken run's, and an unfinished epoch may repeat or miss samples. Use a "
    "plain DataLoader with persistent_workers=True, which keeps its workers just as well."
)


class Renewal(NamedTuple):
    """How persistent workers begin the passes of one epoch."""

    seed: int
    epoch: int
    epoch_seed: int | None
    """For `set_epoch`. It is None outside training, which does not call that."""

    def begin(self, loader: DataLoader[Any], kept: Any, make: Callable[[], Any], place: int, earlier: int) -> Any:
        """The iterator for a pass, after `kept`.

        `place` tells the loader from the data's others, and `earlier` counts its passes in this epoch.
        """
        if self.epoch_seed is not None and not (self.epoch or earlier):  # as in a plain loop, the run starts them
            for running in worker_iterators(kept):
                _torch.shut_down_workers(running)
            return make()
        iterator = _idle(loader, make) if kept is None else kept
        if not (running := worker_iterators(iterator)):
            return make()
        _torch.restart(iterator, loader, running, _OnArrival(partial(self._renew, place, earlier)))
        return iterator

    def _renew(self, *path: int) -> None:
        """Runs in each worker."""
        info: Any = get_worker_info()
        if self.epoch_seed is not None:
            set_epoch(info.dataset, self.epoch, self.epoch_seed)
        # Streams subtract the id to get a seed that all workers share.
        object.__setattr__(info, "seed", (derive(self.seed, WORKER, self.epoch, *path) >> 2) + info.id)
        seed_all(info.seed)


class _OnArrival:
    """Calls a function in the process that unpickles it."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Any, ...]:
        return self._function, ()


def _idle(loader: DataLoader[Any], make: Callable[[], Any]) -> Any:
    """An iterator whose workers run, and that has taken nothing from the sampler or from any generator."""
    own, name = vars(loader), "sampler" if loader.batch_sampler is None else "batch_sampler"
    original, idle = {key: own[key] for key in (name, "generator")}, True
    own[name] = stand_in_for(original[name], lambda: iter(() if idle else original[name]))
    own["generator"] = torch.Generator()
    try:
        return make()
    finally:
        own.update(original)
        idle = False


def worker_iterators(holder: Any) -> list[Any]:
    """The iterators of DataLoaders with workers, of which `holder` is one or keeps some."""
    return [value for _, value in reachable(holder, code=False) if _torch.has_workers(value)]


def warning_on_resume(data: Any) -> str | None:
    """For a loader whose workers would, in an unbroken run, have brought random numbers from the earlier epochs."""
    if not is_loader(data) or not data.num_workers or reads_stream(data):
        return None
    holds_iterator = any(map(_torch.has_workers, attributes(data).values())) and not data.persistent_workers
    generators = PrivateGenerators(data.dataset, data.collate_fn)
    if not holds_iterator and not (data.persistent_workers and generators and not epoch_takers(data.dataset)):
        return None
    before, augments, name = generators.states(), False, None
    with preserved(), generators.preserved(), suppress(Exception):  # the dataset may work only in a worker
        seed_all(0)
        data.collate_fn([data.dataset[0]] if data.batch_sampler is not None else data.dataset[0])
        augments, name = bool(drawn_since(partial(seed_all, 0))), generators.moved_since(before)
    in_order = any(
        type(sampler) is SequentialSampler
        for sampler in samplers_in(data.sampler if data.batch_sampler is None else data.batch_sampler)
    )
    if holds_iterator and (augments or name or not in_order):
        return RUNS_ON.format(type(data).__name__)
    return name and private_generator_warning(name)
