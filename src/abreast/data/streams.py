"""Data that can only be read in order. Every rank reads all of it, and collates only its own pieces."""

from __future__ import annotations

import copy
import pickle
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from functools import partial
from itertools import chain, count, islice, repeat
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from abreast.data.background import RACES, Turns, loading_threads
from abreast.data.checks import is_loader, is_one_shot
from abreast.data.collating import Collated, Collator
from abreast.data.fingerprint import digest_values
from abreast.data.hugging_face import is_hugging_face, load_only_after_sharding, shallow_copy, shuffle_buffer_size
from abreast.data.persistent import Renewal, warning_on_resume
from abreast.data.pieces import Batch, DataRank, MicroBatchSize, Pass, Span, Undecided, assign_spans, deal
from abreast.data.progress import progress_of, record_progress
from abreast.data.randomness import PrivateGenerators, drawn_since, private_generator_warning
from abreast.data.references import reachable
from abreast.data.samplers import epoch_takers, samplers_in, set_epoch
from abreast.data.source import Source, SourceConfig
from abreast.data.threads import once_per_process
from abreast.data.tokens import Tokens, cut_samples
from abreast.data.transfer import copy_batch
from abreast.data.workers import WorkerPool
from abreast.rng import LOADING, OWN_GENERATOR, STREAM, WORKER, derive, own_generators_seeded, preserved, seed_all


class Stream(NamedTuple):
    """An iterable, and the options that turn its items into batches. By default each item is a collated batch."""

    dataset: Any
    seed: int
    device: torch.device | None
    """The accelerator whose generator is seeded too. A forked loader worker cannot use it."""
    collate_fn: Callable[[Any], Any] | None = None
    batch_size: int | None = None
    drop_last: bool = False
    quick_resume: bool = False
    epoch_seed: int | None = None
    """For `set_epoch`. It is None outside training, which does not call that."""

    @classmethod
    def of(cls, loader: DataLoader[Any], config: SourceConfig) -> Stream:
        device = None if loader.num_workers else config.world.device
        options = loader.collate_fn, loader.batch_size, loader.drop_last, config.quick_resume
        return cls(loader.dataset, config.seed, device, *options, config.sampler_seed if config.training else None)

    @classmethod
    def of_batches(cls, data: Any, config: SourceConfig) -> Stream:
        epoch_seed = config.sampler_seed if config.training else None
        return cls(data, config.seed, config.world.device, quick_resume=config.quick_resume, epoch_seed=epoch_seed)

    def collate(
        self, collator: Collator, samples: list[Any], path: tuple[int, ...], cut: tuple[Any, DataRank] | None
    ) -> list[Collated]:
        """This rank's pieces for `cut`, a micro-batch size and a rank, or without it the whole batch."""

        def seed(number: int) -> None:
            seed_all(self.seed, LOADING, *path, number, device=self.device)

        if self.collate_fn is None:
            return [Collated(samples[0], 0)]
        if cut and isinstance(cut[0], Tokens):
            by_length = cut_samples(cut[0], samples)
            samples, cut = by_length.arrange(samples), (by_length, cut[1])
        elif self.collate_fn is default_collate and self.batch_size:  # it draws no random numbers, and drops nothing
            spans = deal(len(samples), *cut)[1] if cut else [Span(0, 0, len(samples))]
            return [Collated(default_collate(samples[start:stop]), stop - start) for _, start, stop in spans]
        if cut is None:
            return [collator.whole(lambda: samples if self.batch_size else samples[0], seed)]
        return collator.pieces(lambda start, stop: samples[start:stop], seed, len(samples), *cut)

    def collator(self, config: SourceConfig) -> Collator:
        return Collator(self.collate_fn or default_collate, None, config.watched())


class StreamReader:
    """One seeded, resumable pass over a stream in one process. It yields each batch as a list of uncollated items."""

    digest: str | None = None
    """Of the epoch's first batch, if this reader read it."""
    races = False
    """Whether a thread of the stream's own may have drawn random numbers out of turn."""
    _has_thread = False

    def __init__(
        self, stream: Stream, epoch: int, worker: int, state: dict[str, Any] | None, begun: Any = None
    ) -> None:
        """`begun` is an iterator over the stream that is open already."""
        self._batch_size, self._device = stream.batch_size or 1, stream.device
        self._min_size = self._batch_size if stream.drop_last else 1
        self._seed = partial(seed_all, stream.seed, STREAM, epoch, worker, device=stream.device)
        self.count: int = state["count"] if state else 0
        self._ended: bool = state["ended"] if state else False
        # A Hugging Face dataset would go back to a loaded state whenever that epoch is run again.
        dataset = shallow_copy(stream.dataset) if is_hugging_face(stream.dataset) else stream.dataset
        if state and state["stream"] is not None:
            dataset.load_state_dict(copy.deepcopy(state["stream"]))
            if get_worker_info() is not None and shuffle_buffer_size(dataset):
                load_only_after_sharding(dataset)
        renewal = Renewal(stream.seed, epoch, stream.epoch_seed)
        self.turns = Turns(dataset if begun is None else None, self._seed, stream.device, self.count, renewal)
        self._dataset, self._earlier = dataset, None if is_hugging_face(dataset) else threading.enumerate()
        self._seed()
        self._iterator: Any = self.turns.open(dataset) if begun is None else begun
        self._drew_at_start = self._earlier is not None and self._has_drawn()
        if state and state["iterator"] is not None:
            self._iterator.load_state_dict(copy.deepcopy(state["iterator"]))
        # islice and chain would call the iterator's own `__iter__`, which may rewind it.
        self._items = self.turns.read(map(next, repeat(self._iterator)))
        # A stream may take up a loaded state only when it is read. That of an ended pass must not reach the next.
        if state and self._ended and state["stream"] is not None and list(islice(self._items, 1)):
            dataset.load_state_dict(copy.deepcopy(state["stream"]))  # it had gone back to its start
        self._stateful = {
            "stream": dataset if _is_stateful(dataset) else None,
            "iterator": self._iterator if self._iterator is not dataset and _is_stateful(self._iterator) else None,
        }
        has_state = any(owner is not None for owner in self._stateful.values())
        self._resumable = has_state and (stream.quick_resume or not shuffle_buffer_size(dataset))

    def __iter__(self) -> StreamReader:
        return self

    def __next__(self) -> list[Any]:
        if self._ended:
            raise StopIteration
        self._seed(self.count)
        samples = list(islice(self._items, self._batch_size))
        self._watch_thread()
        self._ended = len(samples) < self._batch_size
        if len(samples) < self._min_size:
            raise StopIteration
        if not self.count:
            self.digest = digest_values(samples)
        self.count += 1
        return samples

    def _watch_thread(self) -> None:
        turns = self.turns
        if self._earlier is not None:
            threads = [] if turns.used else loading_threads(self._earlier, self._dataset, self._iterator)
            # What a thread has drawn before this pass cannot be seen any more.
            self.races = any(self._drew_at_start or thread in self._earlier for thread in threads)
            self._has_thread, self._earlier = bool(threads), None
        if not self.races and (self._has_thread or turns.overlaps):
            self.races = self._has_drawn(self.count)

    def _has_drawn(self, *path: int) -> bool:
        with preserved(self._device):
            return bool(drawn_since(partial(self._seed, *path)))

    def close(self) -> None:
        self.turns.end()

    def after_first_batch(self, samples: list[Any]) -> tuple[Iterator[Any], bool]:
        """The stream's items from its start, and whether they are the same in any epoch and keep no state."""
        stateless = not any(owner is not None for owner in self._stateful.values())
        return chain(samples, self._items), stateless and not self.turns.used and not self._has_drawn(0)

    def state(self) -> dict[str, Any] | None:
        """The position after the last batch, or None if the stream has to be replayed."""
        if not self._resumable:
            return None
        states = {name: None if owner is None else owner.state_dict() for name, owner in self._stateful.items()}
        return {"count": self.count, "ended": self._ended, **copy.deepcopy(states)}


def _is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _unsaved_generators(dataset: Any) -> PrivateGenerators:
    """Those that a resume leaves behind. A replay brings them back within an epoch, but not past earlier ones."""
    if _is_stateful(dataset) or epoch_takers(dataset):
        return PrivateGenerators()
    if is_loader(dataset):  # those of its samplers are seeded
        return PrivateGenerators(dataset.dataset, dataset.collate_fn)
    return PrivateGenerators(None if isinstance(dataset, DataLoader) else dataset)


def _outlives_pass(dataset: Any) -> bool:
    """Whether it has a state that the next pass may begin from."""
    return _is_stateful(dataset) and not is_hugging_face(dataset)


def _holds_iterator(dataset: Any) -> bool:
    return any(isinstance(value, Iterator) for _, value in reachable(dataset, code=False))


def _is_other(
    source: StreamSource | WorkerStreamSource, dataset: Any, epoch: int, digest: str | None, replaced: bool
) -> bool:
    known = progress_of(dataset)
    if digest is None or (known is not None and known.digest == digest):
        return False
    if _is_stateful(dataset) and not is_hugging_face(dataset) and (known is not None or (epoch and not replaced)):
        return replaced  # how it begins may depend on its state, so reading it would tell nothing
    return source.peek(epoch) != digest


class StreamSource(Source):
    """A stream that is read in this process."""

    reads_ahead = False

    def __init__(self, data: Any, config: SourceConfig, stream: Stream, *, by_sample: bool) -> None:
        super().__init__(data, config)
        self._stream, self.by_sample, self._collator = stream, by_sample, stream.collator(config)
        self._reader: StreamReader | None = None
        self._passes = 0
        self.begun: Iterator[Any] | None = None
        """What `peek` opened, for the next pass."""

    def state(self) -> Any:
        with self.view:
            return None if self._reader is None else self._reader.state()

    def unread_state(self) -> Any:
        if not _outlives_pass(self._stream.dataset):
            return None
        return {"count": 0, "ended": False, "stream": self._own_state(), "iterator": None, "unread": True}

    def _own_state(self) -> Any:
        with self.view, suppress(Exception):  # a stream that has not been read may have none yet
            return copy.deepcopy(self._stream.dataset.state_dict())
        return None

    def is_other_stream(self, epoch: int, digest: str | None, replaced: bool) -> bool:
        dataset = self._stream.dataset
        known = progress_of(dataset)
        if known is not None and not is_one_shot(dataset) and known.digest != digest and _holds_iterator(dataset):
            self.goes_on = not _is_stateful(dataset) and self.peek(epoch, keep=True) != known.digest
        else:
            self.goes_on = known is not None and is_one_shot(dataset)
        return not self.goes_on and _is_other(self, dataset, epoch, digest, replaced)

    def peek(self, epoch: int, keep: bool = False) -> str | None:
        """The digest of the epoch's first batch. That batch is not lost, even if the stream cannot start again."""
        dataset = self._stream.dataset
        with self.view, self._seeded(epoch):
            state = copy.deepcopy(dataset.state_dict()) if _is_stateful(dataset) else None
            reader = StreamReader(self._stream._replace(drop_last=False), epoch, 0, None, self.begun)
            items, is_plain = reader.after_first_batch(next(reader, []))
            if state is not None and not is_hugging_face(dataset):
                dataset.load_state_dict(state)
        is_plain &= not epoch_takers(dataset) and not isinstance(dataset, DataLoader)
        self.begun = items if keep or is_plain or is_one_shot(dataset) else None
        return reader.digest

    def batches(self, epoch: int, start: int, micro: MicroBatchSize, saved: Any) -> Pass:
        if self._stream.collate_fn is not None:  # it may have been replaced since the last epoch
            self._stream = self._stream._replace(collate_fn=self.data.collate_fn)
            self._collator.begin(self.data.collate_fn, self.config.watched())
        items = once_per_process(self.config, self._stream.dataset, epoch, partial(self._read, epoch, start, saved))
        for index in count(start):
            with self.view:
                item = next(items, None)
            if item is None:
                return
            self._reader, samples = item
            self.first_values = self._reader.digest
            collate = partial(self._stream.collate, self._collator, samples, (epoch, 0, index))
            if self.by_sample:
                yield self._from_pieces(index, len(samples), partial(self._pieces, collate), micro())
            else:
                yield self._ready(epoch, index, self._unpack(collate(None)[0]), micro())

    def _ready(self, epoch: int, index: int, item: Any, micro: Any) -> Batch:
        return self._from_collated(index, item, micro)

    def _pieces(self, collate: Callable[..., list[Collated]], micro: int | None) -> list[Collated]:
        return collate((micro, self.config.data_rank))

    def _seeded(self, epoch: int) -> AbstractContextManager[None]:
        """Tells the stream its epoch, and seeds the samplers of a loader that has its own `__iter__`."""
        dataset, seed = self._stream.dataset, self.config.sampler_seed
        if self.config.training:
            set_epoch(dataset, epoch, seed)
        samplers = samplers_in(dataset) if isinstance(dataset, DataLoader) else ()
        return own_generators_seeded(samplers, seed, OWN_GENERATOR, epoch)

    def _read(self, epoch: int, start: int, saved: Any) -> Iterator[tuple[StreamReader, list[Any]]]:
        dataset, open_at = self._stream.dataset, partial(StreamReader, self._stream, epoch, 0)
        begun, goes_on, self.begun, self.goes_on = self.begun, self.goes_on, None, False
        if (
            saved is not None
            and "unread" in saved
            and digest_values(saved["stream"]) == digest_values(self._own_state())
        ):
            saved = None  # a stream that is given a state takes its next pass for the rest of one
        lacks_past = self.config.resumed and epoch and not self._passes
        if lacks_past and not _is_stateful(dataset) and (text := warning_on_resume(dataset)):
            self.config.world.warn(text)
        generators = _unsaved_generators(dataset if lacks_past else None)
        states, self._passes = generators.states(), self._passes + 1
        with self._seeded(epoch), ExitStack() as stack:
            between_epochs = saved is not None and self.saved_batch == 0
            reader = open_at({**saved, "count": 0, "ended": False} if between_epochs else saved, begun)
            if between_epochs and not (first := list(islice(reader, 1))):  # the state says "at the end": start again
                reader = open_at(None)
            if saved is not None and not between_epochs:
                reader.digest = self.saved_digest
            known = progress_of(dataset) if saved is None and start else None
            if known is not None and is_one_shot(dataset):
                reader.count, reader.digest = start if goes_on else min(start, known.batches), known.digest
            stack.enter_context(closing(reader))
            for samples in chain(first if between_epochs else (), reader):
                if reader.races:
                    self.config.world.warn(RACES)
                if known is not None and reader.digest != known.digest and _holds_iterator(dataset):
                    reader.count, reader.digest = start + 1, known.digest  # `__iter__` did not rewind it
                known = None
                if generators and reader.count == 1 and (name := generators.moved_since(states)):
                    self.config.world.warn(private_generator_warning(name))
                if self.config.training and (reader.count in (1, start + 1) or isinstance(dataset, Iterator)):
                    record_progress(dataset, reader.count, reader.digest)
                if reader.count > start:
                    yield reader, samples


class _WorkerBatch(NamedTuple):
    worker: int
    size: int
    pieces: list[Collated]
    state: dict[str, Any] | None
    digest: str | None


class _Position(NamedTuple):
    """How far the loader workers, which are read round-robin, have got."""

    batches: int
    next_worker: int
    states: Sequence[Any]
    """Each worker's. Until a persistent one has given a batch, it is that of an earlier "pass", with that number."""


class _StreamFetcher(IterableDataset[Any]):
    """Runs in each loader worker: reads the stream from `position` on, and collates this rank's pieces."""

    def __init__(
        self, stream: Stream, config: SourceConfig, by_sample: bool, micro: int | None, position: _Position, ahead: int
    ):
        """`ahead`: how many batches a worker reads before they are asked for."""
        self.dataset, self.micro, self.position = stream.dataset, micro, position
        self.epoch = torch.zeros((), dtype=torch.int64, device="cpu").share_memory_()  # reaches persistent workers
        self._stream, self._by_sample, self._ahead = stream, by_sample, ahead
        self._rank, self._training, self._sampler_seed = config.data_rank, config.training, config.sampler_seed
        self._collator = stream.collator(config)
        self.restarted = False
        """Whether these workers replace persistent ones, whose generators had moved on."""

    def __iter__(self) -> Iterator[_WorkerBatch | None]:
        info: Any = get_worker_info()
        epoch, worker = int(self.epoch), info.id
        (_, next_worker, states), self.position = self.position, _Position(0, 0, [None] * info.num_workers)
        state = states[worker]
        if state is not None and "pass" in state:  # do what the worker did that this one replaces
            set_epoch(self.dataset, state["pass"], self._sampler_seed)
            with closing(StreamReader(self._stream, state["pass"], worker, state)) as earlier:
                deque(islice(earlier, self._ahead), maxlen=0)
            state = None
        if self._training:
            set_epoch(self.dataset, epoch, self._sampler_seed)
        if worker < next_worker:
            yield None  # a loader always reads worker 0 first, so the workers that have had their turn skip one
        generators = _unsaved_generators(self.dataset if self.restarted else None)
        before, self.restarted = generators.states(), False
        reader = StreamReader(self._stream, epoch, worker, state)
        for samples in reader:
            cut = (self.micro, self._rank) if self._by_sample else None
            if cut and isinstance(self.micro, Undecided):
                # As bytes, since each shared tensor would take a file descriptor. A view would bring its whole base.
                pieces = [Collated(pickle.dumps(copy_batch(samples)), 0)]
            else:
                pieces = self._stream.collate(self._collator, samples, (epoch, worker, reader.count - 1), cut)
            if generators and reader.count == 1 and (name := generators.moved_since(before)):
                pieces[0] = pieces[0]._replace(warnings=(private_generator_warning(name),))
            if reader.races:
                pieces[0] = pieces[0]._replace(warnings=(*pieces[0].warnings, RACES))
            yield _WorkerBatch(worker, len(samples), pieces, reader.state() if self._training else None, reader.digest)


class WorkerStreamSource(Source):
    """An IterableDataset that is read by loader workers."""

    reads_ahead = False
    _fetcher: _StreamFetcher

    def __init__(self, data: DataLoader[Any], config: SourceConfig, *, by_sample: bool) -> None:
        super().__init__(data, config)
        self.by_sample = by_sample
        self._origin = self._opened_at = self._position = _Position(0, 0, [None] * data.num_workers)
        self._collator = Stream.of(data, config).collator(config)
        self._carries = data.persistent_workers and _outlives_pass(data.dataset)
        """Whether the workers' streams begin a pass with the state in which they left the last."""
        self._epoch = 0

    def is_other_stream(self, epoch: int, digest: str | None, replaced: bool) -> bool:
        return _is_other(self, self.data.dataset, epoch, digest, replaced)

    def peek(self, epoch: int) -> str | None:
        """The digest of the epoch's first batch, from workers that are then ended."""
        with closing(self):
            self._seek(epoch, self._origin, 1, None)
        self._position = self._origin
        return self.first_values

    def state(self) -> Any:
        return [self._position.next_worker, list(self._position.states)] if any(self._position.states) else None

    def unread_state(self) -> Any:
        return [0, list(self._origin.states)] if self._carries else None

    def _start_of_pass(self, epoch: int, saved: Any) -> _Position:
        if not self._carries:
            return self._origin
        last, states = (self._epoch, self._position.states) if saved is None else (epoch - 1, saved[1])
        return _Position(0, 0, [state and {"pass": last, **state} for state in states])

    def batches(self, epoch: int, start: int, micro: MicroBatchSize, saved: Any) -> Pass:
        self.first_values = self.saved_digest
        try:
            known = saved is not None and self.saved_batch > 0
            self._opened_at = _Position(self.saved_batch, *saved) if known else self._start_of_pass(epoch, saved)
            self._seek(epoch, self._opened_at, start, micro(), follows=saved is None)
            while True:
                before, loaded = self._position, self._next()
                if loaded is None:
                    return
                if self.by_sample and isinstance(self._fetcher.micro, Undecided):
                    yield self._uncollated(epoch, before.batches, loaded)
                elif self.by_sample:
                    yield self._batch(epoch, before, loaded, self._fetcher.micro, micro())
                else:
                    yield self._from_collated(before.batches, self._unpack(loaded.pieces[0]), micro())
        finally:
            if self._workers is not None:
                self._workers.end_pass()

    def _uncollated(self, epoch: int, index: int, loaded: _WorkerBatch) -> Batch:
        """In a `Zip`, the workers cannot know the cut, and could not read a batch again. So it is collated here."""
        stream, samples = Stream.of(self.data, self.config), pickle.loads(self._unpack(loaded.pieces[0]))

        def load(cut: Any) -> list[Collated]:
            return stream.collate(self._collator, samples, (epoch, loaded.worker, index), (cut, self.config.data_rank))

        return self._from_pieces(index, loaded.size, load, self._fetcher.micro)

    def _batch(self, epoch: int, at: _Position, loaded: _WorkerBatch, cut_for: int | None, micro: int | None) -> Batch:
        """`loaded` was read at the position `at`, and cut by the workers for the micro-batch size `cut_for`."""

        def load(micro: int | None) -> list[Collated]:
            current: Any = loaded
            size, rank = loaded.size, self.config.data_rank
            if micro != cut_for and assign_spans(size, micro, rank)[1] != assign_spans(size, cut_for, rank)[1]:
                # The micro-batch size fell, and the uncollated samples stayed in the worker: read them again.
                exact = any(at.states) and not self.config.quick_resume
                self._seek(epoch, at if exact else self._opened_at, at.batches, micro)
                current = self._next()
            return current.pieces

        return self._from_pieces(at.batches, loaded.size, load, micro)

    def _seek(self, epoch: int, position: _Position, start: int, micro: int | None, follows: bool = False) -> None:
        """Starts the workers at `position`, and reads on until batch `start` comes next.

        `follows`: whether that is where persistent workers begin their next pass anyway.
        """
        kept = self._workers is not None and self.data.persistent_workers
        if not (kept and follows) or micro != self._fetcher.micro:
            self.close()
            stream, ahead = Stream.of(self.data, self.config), self.data.prefetch_factor
            self._fetcher = _StreamFetcher(stream, self.config, self.by_sample, micro, position, ahead)
            self._fetcher.restarted = self.config.resumed and epoch > 0 and self.data.persistent_workers
            self._workers = WorkerPool(self.data, self._fetcher, hide_ranks=self.config.hide_ranks)
        assert self._workers is not None
        self._epoch = epoch
        self._fetcher.epoch.fill_(epoch)
        self._position, self._results = position, self._workers.start(derive(self.config.seed, WORKER, epoch))
        while self._position.batches < start and self._next() is not None:
            pass

    def _next(self) -> _WorkerBatch | None:
        loaded = next((result for result in self._results if result is not None), None)
        if loaded is not None:
            if not self._position.batches:
                self.first_values = loaded.digest
                if self.config.training:
                    record_progress(self.data.dataset, 1, loaded.digest)
            states = [loaded.state if k == loaded.worker else state for k, state in enumerate(self._position.states)]
            self._position = _Position(self._position.batches + 1, (loaded.worker + 1) % len(states), states)
        return loaded
