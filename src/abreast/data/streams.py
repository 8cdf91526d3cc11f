"""Data that can only be read in order. Every rank reads all of it, and collates only its own pieces."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from abreast.data.fingerprint import digest_values
from abreast.data.hugging_face import has_shuffle_buffer, is_hugging_face, shallow_copy
from abreast.data.pieces import Batch, Load, MicroBatchSize, Pass, Span, assign_spans, make_batch
from abreast.data.samplers import samplers_in, set_epoch
from abreast.data.source import Source, SourceConfig
from abreast.data.threads import once_per_process
from abreast.data.workers import WorkerPool
from abreast.rng import LOADING, OWN_GENERATOR, STREAM, WORKER, derive, own_generators_seeded, seed_all


class Stream(NamedTuple):
    """An iterable, and the options that turn its items into batches. By default each item is a collated batch."""

    dataset: Any
    seed: int
    device: torch.device | None
    """The accelerator whose generator is seeded too. A forked loader worker cannot use it."""
    collate_fn: Callable[[Any], Any] | None = None
    batch_size: int | None = None
    drop_last: bool = False

    @classmethod
    def of(cls, loader: DataLoader[Any], config: SourceConfig) -> Stream:
        device = None if loader.num_workers else config.world.device
        return cls(loader.dataset, config.seed, device, loader.collate_fn, loader.batch_size, loader.drop_last)

    def collate(self, samples: list[Any], *seed_path: int) -> Any:
        if self.collate_fn is None:
            return samples[0]
        if self.collate_fn is not default_collate:
            seed_all(self.seed, LOADING, *seed_path, device=self.device)
        return self.collate_fn(samples if self.batch_size else samples[0])


class StreamReader:
    """One seeded, resumable pass over a stream in one process. It yields each batch as a list of uncollated items."""

    digest: str | None = None
    """Of the epoch's first batch, if this reader read it."""

    def __init__(self, stream: Stream, epoch: int, worker: int, state: dict[str, Any] | None) -> None:
        self._batch_size = stream.batch_size or 1
        self._min_size = self._batch_size if stream.drop_last else 1
        self._seed = partial(seed_all, stream.seed, STREAM, epoch, worker, device=stream.device)
        self.count: int = state["count"] if state else 0
        self._ended: bool = state["ended"] if state else False
        # A Hugging Face dataset would go back to a loaded state whenever that epoch is run again.
        dataset = shallow_copy(stream.dataset) if is_hugging_face(stream.dataset) else stream.dataset
        if state and state["stream"] is not None:
            dataset.load_state_dict(copy.deepcopy(state["stream"]))
        self._seed()
        self._iterator: Any = iter(dataset)
        if state and state["iterator"] is not None:
            self._iterator.load_state_dict(copy.deepcopy(state["iterator"]))
        self._stateful = {
            "stream": dataset if _is_stateful(dataset) else None,
            "iterator": self._iterator if self._iterator is not dataset and _is_stateful(self._iterator) else None,
        }
        self._resumable = any(x is not None for x in self._stateful.values()) and not has_shuffle_buffer(dataset)

    def __iter__(self) -> StreamReader:
        return self

    def __next__(self) -> list[Any]:
        if self._ended:
            raise StopIteration
        self._seed(self.count)
        samples = list(islice(self._iterator, self._batch_size))
        self._ended = len(samples) < self._batch_size
        if len(samples) < self._min_size:
            raise StopIteration
        if not self.count:
            self.digest = digest_values(samples)
        self.count += 1
        return samples

    def state(self) -> dict[str, Any] | None:
        """The position after the last batch, or None if the stream has to be replayed."""
        if not self._resumable:
            return None
        states = {name: None if owner is None else owner.state_dict() for name, owner in self._stateful.items()}
        return {"count": self.count, "ended": self._ended, **copy.deepcopy(states)}


def _is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


class StreamSource(Source):
    """A stream that is read in this process."""

    reads_ahead = False

    def __init__(self, data: Any, config: SourceConfig, stream: Stream, *, by_sample: bool) -> None:
        super().__init__(data, config)
        self._stream, self._by_sample = stream, by_sample
        self._reader: StreamReader | None = None

    def state(self) -> Any:
        return None if self._reader is None else self._reader.state()

    def batches(self, epoch: int, start: int, micro: MicroBatchSize, saved: Any) -> Pass:
        items = once_per_process(self.config, self._stream.dataset, partial(self._read, epoch, start, saved))
        for index, (self._reader, samples) in enumerate(items, start):
            self.first_values = self._reader.digest
            if self._by_sample:
                fetch = partial(self._fetch, samples, epoch, index)
                yield make_batch(index, len(samples), fetch, self.config.data_rank, micro())
            else:
                yield self._from_collated(index, self._stream.collate(samples, epoch, 0, index, 0), micro())

    def _read(self, epoch: int, start: int, saved: Any) -> Iterator[tuple[StreamReader, list[Any]]]:
        dataset, open_at = self._stream.dataset, partial(StreamReader, self._stream, epoch, 0)
        if self.config.training:
            set_epoch(dataset, epoch)
        samplers = samplers_in(dataset) if isinstance(dataset, DataLoader) else ()  # a loader with its own __iter__
        with own_generators_seeded(samplers, self.config.sampler_seed, OWN_GENERATOR, epoch):
            between_epochs = saved is not None and start == 0
            reader = open_at({**saved, "count": 0, "ended": False} if between_epochs else saved)
            if between_epochs and not (first := list(islice(reader, 1))):  # the state says "at the end": start again
                reader = open_at(None)
            if saved is None and _one_shot.tracks(dataset):
                reader.count = min(start, _one_shot.count)
            for samples in chain(first if between_epochs else (), reader):
                if self.config.training and isinstance(dataset, Iterator):
                    _one_shot.record(dataset, reader.count)
                if reader.count > start:
                    yield reader, samples

    def _fetch(self, samples: list[Any], epoch: int, index: int, spans: Sequence[Span]) -> list[Load]:
        collate, deliver = self._stream.collate, self.config.deliver
        return [partial(deliver, collate(samples[start:stop], epoch, 0, index, k)) for k, start, stop in spans]


class _OneShotProgress:
    """How far training has read the latest one-shot iterator, so that a second `fit` does not skip that far again."""

    count = 0
    _iterator: Callable[[], object] | None = None

    def tracks(self, iterator: object) -> bool:
        return self._iterator is not None and self._iterator() is iterator

    def record(self, iterator: object, count: int) -> None:
        self.count = count
        if not self.tracks(iterator):
            try:
                self._iterator = weakref.ref(iterator)
            except TypeError:
                self._iterator = lambda: iterator


_one_shot = _OneShotProgress()


class _WorkerBatch(NamedTuple):
    worker: int
    size: int
    pieces: list[Any]
    state: dict[str, Any] | None
    digest: str | None


class _Position(NamedTuple):
    """How far the loader workers, which are read round-robin, have got."""

    batches: int
    next_worker: int
    states: Sequence[Any]


class _StreamFetcher(IterableDataset[Any]):
    """Runs in each loader worker: reads the stream from `position` on, and collates this rank's pieces."""

    def __init__(self, stream: Stream, config: SourceConfig, by_sample: bool, micro: int | None, position: _Position):
        self.dataset, self.micro, self.position = stream.dataset, micro, position
        self.epoch = torch.zeros((), dtype=torch.int64, device="cpu").share_memory_()  # reaches persistent workers
        self._stream, self._by_sample = stream, by_sample
        self._rank, self._training = config.data_rank, config.training

    def __iter__(self) -> Iterator[_WorkerBatch | None]:
        info: Any = get_worker_info()
        epoch, worker = int(self.epoch), info.id
        if self._training:
            set_epoch(self.dataset, epoch)
        if worker < self.position.next_worker:
            yield None  # a loader always reads worker 0 first, so the workers that have had their turn skip one
        reader = StreamReader(self._stream, epoch, worker, self.position.states[worker])
        for samples in reader:
            size = len(samples)
            spans = assign_spans(size, self.micro, self._rank)[1] if self._by_sample else [Span(0, 0, size)]
            pieces = [self._stream.collate(samples[a:b], epoch, worker, reader.count - 1, k) for k, a, b in spans]
            yield _WorkerBatch(worker, size, pieces, reader.state() if self._training else None, reader.digest)


class WorkerStreamSource(Source):
    """An IterableDataset that is read by loader workers."""

    reads_ahead = False
    _fetcher: _StreamFetcher

    def __init__(self, data: DataLoader[Any], config: SourceConfig, *, by_sample: bool) -> None:
        super().__init__(data, config)
        self._by_sample = by_sample
        self._origin = self._position = _Position(0, 0, [None] * data.num_workers)

    def state(self) -> Any:
        return [self._position.next_worker, list(self._position.states)] if any(self._position.states) else None

    def batches(self, epoch: int, start: int, micro: MicroBatchSize, saved: Any) -> Pass:
        try:
            self._seek(epoch, _Position(start, *saved) if saved is not None and start else self._origin, start, micro())
            while True:
                before, loaded = self._position, self._next()
                if loaded is None:
                    return
                if self._by_sample:
                    yield self._batch(epoch, before, loaded, self._fetcher.micro, micro())
                else:
                    yield self._from_collated(before.batches, loaded.pieces[0], micro())
        finally:
            if self._workers is not None:
                self._workers.end_pass()

    def _batch(self, epoch: int, at: _Position, loaded: _WorkerBatch, cut_for: int | None, micro: int | None) -> Batch:
        """`loaded` was read at the position `at`, and cut by the workers for the micro-batch size `cut_for`."""

        def fetch(spans: Sequence[Span]) -> list[Load]:
            current: Any = loaded
            if spans != assign_spans(loaded.size, cut_for, self.config.data_rank)[1]:
                # The micro-batch size fell, and the uncollated samples stayed in the worker: read them again.
                self._seek(epoch, at if any(at.states) else self._origin, at.batches, micro)
                current = self._next()
            return [partial(self.config.deliver, piece) for piece in current.pieces]

        batch = make_batch(at.batches, loaded.size, fetch, self.config.data_rank, micro)
        batch.recut = partial(self._batch, epoch, at, loaded, cut_for)
        return batch

    def _seek(self, epoch: int, position: _Position, start: int, micro: int | None) -> None:
        """Starts the workers at `position`, and reads on until batch `start` comes next."""
        if self._workers is None or position is not self._fetcher.position or micro != self._fetcher.micro:
            self.close()
            stream = Stream.of(self.data, self.config)
            self._fetcher = _StreamFetcher(stream, self.config, self._by_sample, micro, position)
            self._workers = WorkerPool(self.data, self._fetcher)
        self._fetcher.epoch.fill_(epoch)
        self._position, self._results = position, self._workers.start(derive(self.config.seed, WORKER, epoch))
        while self._position.batches < start and self._next() is not None:
            pass

    def _next(self) -> _WorkerBatch | None:
        loaded = next((result for result in self._results if result is not None), None)
        if loaded is not None:
            if not self._position.batches:
                self.first_values = loaded.digest
            states = [loaded.state if k == loaded.worker else state for k, state in enumerate(self._position.states)]
            self._position = _Position(self._position.batches + 1, (loaded.worker + 1) % len(states), states)
        return loaded
