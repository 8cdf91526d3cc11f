"""Data that can only be read in order. Every rank reads all of it and keeps its own pieces."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, default_collate

from abreast.data.order import samplers_in, set_epoch
from abreast.data.pieces import Batch, Load, MicroBatchSize, Span, cut
from abreast.data.reading import Reader
from abreast.data.source import Setting, Source
from abreast.data.threads import once_per_process
from abreast.rng import LOADING, OWN_GENERATOR, STREAM, own_generators_seeded, seed_all


class Recipe(NamedTuple):
    """How a stream's items become batches. Without a loader, each item is a ready batch."""

    dataset: Any
    seed: int
    device: torch.device | None
    """The accelerator whose generator is seeded too. A forked loader worker cannot use it."""
    collate: Callable[[Any], Any] | None = None
    batch_size: int | None = None
    drop_last: bool = False

    @classmethod
    def of(cls, loader: DataLoader[Any], setting: Setting) -> Recipe:
        device = None if loader.num_workers else setting.world.device
        return cls(loader.dataset, setting.seed, device, loader.collate_fn, loader.batch_size, loader.drop_last)

    def read(self, epoch: int, worker: int, state: Any) -> Reader:
        seed = partial(seed_all, self.seed, STREAM, epoch, worker, device=self.device)
        return Reader(self.dataset, self.batch_size or 1, self.drop_last, seed, state)

    def collated(self, samples: list[Any], *path: int) -> Any:
        if self.collate is None:
            return samples[0]
        if self.collate is not default_collate:
            seed_all(self.seed, LOADING, *path, device=self.device)
        return self.collate(samples if self.batch_size else samples[0])


class Streamed(Source):
    """A stream that is read in this process."""

    reads_ahead = False

    def __init__(self, data: Any, setting: Setting, recipe: Recipe, *, by_sample: bool) -> None:
        super().__init__(data, setting)
        self._recipe, self._by_sample = recipe, by_sample
        self._reader: Reader | None = None

    def state(self) -> Any:
        return None if self._reader is None else self._reader.state()

    def batches(self, epoch: int, start: int, micro: MicroBatchSize, saved: Any) -> Generator[Batch, None, None]:
        recipe, setting = self._recipe, self.setting
        begin = partial(self._read, epoch, start, saved)
        for index, (self._reader, samples) in enumerate(once_per_process(setting, recipe.dataset, begin), start):
            self.first_values = self._reader.digest
            if self._by_sample:
                yield cut(index, len(samples), partial(self._fetch, samples, epoch, index), setting.share, micro())
            else:
                yield self.cut_ready(index, recipe.collated(samples, epoch, 0, index, 0), micro())

    def _read(self, epoch: int, start: int, saved: Any) -> Iterator[tuple[Reader, list[Any]]]:
        stream = self._recipe.dataset
        if self.setting.training:
            set_epoch(stream, epoch)
        is_loader = isinstance(stream, DataLoader)  # one with its own __iter__
        with own_generators_seeded(
            samplers_in(stream) if is_loader else (), self.setting.order_seed, OWN_GENERATOR, epoch
        ):
            between_epochs = saved is not None and start == 0
            reader = self._recipe.read(epoch, 0, {**saved, "count": 0, "ended": False} if between_epochs else saved)
            if between_epochs and not (first := list(islice(reader, 1))):  # the state says "at the end": start again
                reader = self._recipe.read(epoch, 0, None)
            if saved is None and _place.holds(stream):
                reader.count = min(start, _place.count)
            for samples in chain(first if between_epochs else (), reader):
                if self.setting.training and isinstance(stream, Iterator):
                    _place.note(stream, reader.count)
                if reader.count > start:
                    yield reader, samples

    def _fetch(self, samples: list[Any], epoch: int, index: int, spans: Sequence[Span]) -> list[Load]:
        collated, deliver = self._recipe.collated, self.setting.deliver
        return [partial(deliver, collated(samples[start:stop], epoch, 0, index, k)) for k, start, stop in spans]


class _Place:
    """How far training has read the newest one-shot iterator, so that a second `fit` does not skip that far again."""

    count = 0
    _iterator: Callable[[], Any] | None = None

    def holds(self, iterator: Any) -> bool:
        return self._iterator is not None and self._iterator() is iterator

    def note(self, iterator: Any, count: int) -> None:
        self.count = count
        if not self.holds(iterator):
            try:
                self._iterator = weakref.ref(iterator)
            except TypeError:
                self._iterator = lambda: iterator


_place = _Place()
