"""An iterable dataset that is read by loader workers. They collate only this rank's pieces."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from abreast.data.order import set_epoch
from abreast.data.pieces import Batch, Load, MicroBatchSize, Span, cut, deal
from abreast.data.source import Setting, Source
from abreast.data.streams import Recipe
from abreast.data.workers import Workers
from abreast.rng import WORKER, derive


class _Parcel(NamedTuple):
    worker: int
    size: int
    pieces: list[Any]
    state: Any
    digest: str | None


class _Place(NamedTuple):
    """How far the workers, which are asked in turn, have read."""

    batches: int
    next_worker: int
    states: Sequence[Any]


class _Job(IterableDataset[Any]):
    def __init__(self, recipe: Recipe, setting: Setting, by_sample: bool, micro: int | None, place: _Place) -> None:
        self.dataset, self.micro, self.place = recipe.dataset, micro, place
        self.epoch = torch.zeros((), dtype=torch.int64, device="cpu").share_memory_()  # reaches persistent workers
        self._recipe, self._by_sample = recipe, by_sample
        self._share, self._training = setting.share, setting.training

    def __iter__(self) -> Iterator[_Parcel | None]:
        info: Any = get_worker_info()
        epoch, worker, place = int(self.epoch), info.id, self.place
        if self._training:
            set_epoch(self.dataset, epoch)
        if worker < place.next_worker:
            yield None  # a loader always asks worker 0 first, so those that have had their turn pass
        reader = self._recipe.read(epoch, worker, place.states[worker])
        for samples in reader:
            spans = deal(len(samples), self.micro, self._share)[1] if self._by_sample else [Span(0, 0, len(samples))]
            pieces = [self._recipe.collated(samples[a:b], epoch, worker, reader.count - 1, k) for k, a, b in spans]
            yield _Parcel(worker, len(samples), pieces, reader.state() if self._training else None, reader.digest)


class StreamedByWorkers(Source):
    reads_ahead = False

    def __init__(self, data: DataLoader[Any], setting: Setting, *, by_sample: bool) -> None:
        super().__init__(data, setting)
        self._by_sample = by_sample
        self._beginning = self._place = _Place(0, 0, [None] * data.num_workers)
        self._workers: Workers | None = None

    def state(self) -> Any:
        return [self._place.next_worker, list(self._place.states)] if any(self._place.states) else None

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()
        self._workers = None

    def batches(self, epoch: int, start: int, micro: MicroBatchSize, saved: Any) -> Generator[Batch, None, None]:
        place = _Place(start, *saved) if saved is not None and start else self._beginning
        try:
            self._open(epoch, place, start, micro())
            while True:
                before, parcel = self._place, self._next()
                if parcel is None:
                    return
                if self._by_sample:
                    spans = deal(parcel.size, self._job.micro, self.setting.share)[1]
                    fetch = partial(self._fetch, epoch, before, spans, parcel)
                    yield self._batch(before.batches, parcel.size, fetch, micro())
                else:
                    yield self.cut_ready(before.batches, parcel.pieces[0], micro())
        finally:
            if self._workers is not None:
                self._workers.end_pass()

    def _batch(self, index: int, size: int, fetch: Any, micro: int | None) -> Batch:
        batch = cut(index, size, partial(fetch, micro), self.setting.share, micro)
        batch.recut = partial(self._batch, index, size, fetch)
        return batch

    def _fetch(
        self, epoch: int, before: _Place, sent: Sequence[Span], parcel: Any, micro: int | None, spans: Sequence[Span]
    ) -> list[Load]:
        if spans != sent:  # the micro-batch size fell, and the samples stayed in the worker: read them again
            self._open(epoch, before if any(before.states) else self._beginning, before.batches, micro)
            parcel = self._next()
        return [partial(self.setting.deliver, piece) for piece in parcel.pieces]

    def _open(self, epoch: int, place: _Place, start: int, micro: int | None) -> None:
        """Starts the workers at `place`, and reads on until batch `start` comes next."""
        if self._workers is None or place is not self._job.place or micro != self._job.micro:
            self.close()
            self._job: _Job = _Job(Recipe.of(self.data, self.setting), self.setting, self._by_sample, micro, place)
            self._workers = Workers(self.data, self._job)
        self._job.epoch.fill_(epoch)
        self._place, self._parcels = place, self._workers.start(derive(self.setting.seed, WORKER, epoch))
        while self._place.batches < start and self._next() is not None:
            pass

    def _next(self) -> _Parcel | None:
        parcel = next((parcel for parcel in self._parcels if parcel is not None), None)
        if parcel is not None:
            if not self._place.batches:
                self.first_values = parcel.digest
            states = [parcel.state if k == parcel.worker else state for k, state in enumerate(self._place.states)]
            self._place = _Place(self._place.batches + 1, (parcel.worker + 1) % len(states), states)
        return parcel
