"""DataLoader subclasses with their own iterator, whose batches may be objects that cannot be cut.

Such a loader is read as a stream, exactly as a plain loop reads it. Meanwhile the indices that it draws are noted. They
count a batch's samples, and a piece is what a copy of the loader yields for that piece's indices.
"""

from __future__ import annotations

import copy
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import islice, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from abreast.data import sorting
from abreast.data.checks import batches_ahead, is_loader, length_of, reads_stream
from abreast.data.collated import Cutter
from abreast.data.fingerprint import digest_values
from abreast.data.mixing import holds_rows_of, shares_rows
from abreast.data.pieces import Batch, Load, Span, Undecided, deal, follows_ranks, make_batch
from abreast.data.randomness import (
    AUGMENTATION,
    WATCHED_LOADS,
    PrivateGenerators,
    drawn_since,
    private_generator_warning,
)
from abreast.data.references import reachable
from abreast.data.samplers import missed_passes, samplers_in, stand_in_for
from abreast.data.source import SourceConfig
from abreast.data.streams import Stream, StreamReader, StreamSource
from abreast.errors import DataError
from abreast.rng import LOADING, seed_all
from abreast.tree import SCALAR_TYPES, attributes

_SAY_HOW = "Say how to cut a batch with abreast.data.Batches(loader, size=..., cut=...)."
RUNS_WHOLE = (
    "The batches of this {} cannot be cut. Nor can their pieces be loaded one by one, because its iterator {}. So each "
    f"batch runs whole on one process, whatever the micro_batch_size, and any others are idle. {_SAY_HOW}"
)
_IRREGULAR = "keeps a state, or does not make one batch of each list of indices"
_THREADED = "loads in a thread, which a plain DataLoader with num_workers does not need"
_MIXES = "mixes the samples of a batch"
MIXING_TRIALS = 4
"""Mixup is often applied to only some of the batches."""


class _Notes:
    """The lists of indices that a loader has drawn in its latest pass."""

    def __init__(self, ahead: int) -> None:
        self.ahead, self._latest = ahead, deque[list[Any]](maxlen=ahead + 1)
        self.drawn, self._ended = 0, False
        self.rest: Iterator[Any] = iter(())
        """The lists that it has yet to draw."""
        self.reader: int | None = None
        """The thread that asks for the batches."""
        self.threaded = False
        """Whether another has drawn indices. How far ahead it is then depends on the timing."""

    def noting(self, batches: Iterator[Any]) -> Iterator[Any]:
        self.drawn, self._ended, self.rest = 0, False, map(next, repeat(batches))
        for indices in self.rest:
            self.threaded |= threading.get_ident() != self.reader
            self._latest.append(indices.tolist() if hasattr(indices, "tolist") else list(indices))
            self.drawn += 1
            yield indices
        self._ended = True

    def indices_of(self, count: int) -> list[Any] | None:
        """Those of the batch that was just yielded, the `count`th. None unless there was one for each list so far."""
        ahead = self.drawn - count
        return self._latest[-1 - ahead] if ahead == self.ahead or (self._ended and 0 <= ahead < self.ahead) else None


_notes: weakref.WeakKeyDictionary[Any, _Notes] = weakref.WeakKeyDictionary()  # persistent workers outlive a source


@contextmanager
def _with_batch_sampler(loader: DataLoader[Any], original: Any, stand_in: Any) -> Iterator[None]:
    own = vars(loader)  # a DataLoader refuses the plain assignment
    if own["batch_sampler"] is original:
        own["batch_sampler"] = stand_in
    try:
        yield
    finally:
        if own["batch_sampler"] is stand_in:
            own["batch_sampler"] = original


def draws_indices(data: Any) -> bool:
    """Whether a `SubclassSource` can read it. A loader with a `state_dict` needs its own sampler, for that one's."""
    return (
        is_loader(data)
        and not reads_stream(data)
        and data.batch_sampler is not None
        and not hasattr(data, "state_dict")
    )


class SubclassSource(StreamSource):
    def __init__(self, data: DataLoader[Any], config: SourceConfig, stream: Stream) -> None:
        super().__init__(data, config, stream, by_sample=False)
        self._trial = Cutter(lambda text: None)
        self._obstacle: str | None = None
        """Why pieces cannot be loaded one by one. It is empty if they can, and None until that has been tried."""
        self._watched = 0

    def _read(self, epoch: int, start: int, saved: Any) -> Iterator[tuple[StreamReader, list[Any]]]:
        """Adds to each batch its indices, and any reason that is already known why its pieces cannot be loaded."""
        loader, sampler = self.data, self.data.batch_sampler
        notes = _notes.setdefault(loader, _Notes(batches_ahead(loader)))
        stand_in = stand_in_for(sampler, lambda: notes.noting(iter(sampler)))
        self._replay_earlier_epochs(epoch, notes, stand_in)
        items, before, changed = super()._read(epoch, start, saved), _numbers_in(loader), None
        while True:
            notes.reader = threading.get_ident()
            with _with_batch_sampler(loader, sampler, stand_in):
                item = next(items, None)
            if item is None:
                return
            reader, (batch,) = item
            changed = _numbers_in(loader) != before if changed is None else changed
            if reader.turns.used or notes.threaded:
                yield reader, [(batch, None, _THREADED)]
            else:
                indices = notes.indices_of(reader.count)
                yield reader, [(batch, indices, _IRREGULAR if changed or indices is None else "")]

    def _replay_earlier_epochs(self, epoch: int, notes: _Notes, stand_in: Any) -> None:
        """The loader itself begins each pass, since its iterator decides under which seed the sampler shuffles."""
        sampler = self.data.batch_sampler
        if not self.config.training or length_of(sampler) is None:
            return
        for number, draws in missed_passes(sampler, epoch, self.config.taken_per_epoch(), notes.ahead):
            with (
                self._seeded(number),
                _with_batch_sampler(self.data, sampler, stand_in),
                closing(StreamReader(self._stream, number, 0, None)) as reader,
            ):
                notes.reader, notes.rest = threading.get_ident(), iter(())
                next(reader, None)
                if not notes.threaded:  # or that thread may be drawing too
                    deque(islice(notes.rest, None if draws is None else max(0, draws - notes.drawn)), maxlen=0)

    def _ready(self, epoch: int, index: int, item: Any, micro: Any) -> Batch:
        batch, indices, why = item
        if self._can_cut(batch):
            return self._from_collated(index, batch, micro)
        if indices is not None:
            return self._by_indices(epoch, index, batch, indices, why, micro)
        if self._stays_whole(micro) or self.config.data_rank.world_size < self.config.world.size:
            return self._from_collated(index, batch, micro)  # sharded data needs its sizes
        self._runs_whole(why)
        try:
            return self._whole(index, batch, self._trial.measure(batch)[0])
        except DataError:
            return self._whole(index, batch, None)

    def _can_cut(self, batch: Any) -> bool:
        try:
            self._trial.measure(batch)[1](0, 1)
        except DataError:
            return False
        return True

    def _by_indices(self, epoch: int, index: int, batch: Any, indices: list[Any], why: str, micro: Any) -> Batch:
        size, rank = len(indices), self.config.data_rank
        if not isinstance(micro, Undecided) and deal(size, micro, rank)[0] > 1:
            if self._obstacle is None:
                self._obstacle = why or self._try_pieces(indices)
            if self._obstacle:
                self._runs_whole(self._obstacle)
                return self._whole(index, batch, size)
            if self.config.ordered and index < sorting.BATCHES and not rank.rank and self._sorts(indices):
                self.config.world.warn(sorting.SORTS.format(f"This {type(self.data).__name__}"))

        def fetch(spans: Sequence[Span]) -> list[Load]:
            pieces = [
                batch if stop - start == size else self._piece((epoch, index, k), indices[start:stop], micro)
                for k, start, stop in spans
            ]
            return [partial(self.config.deliver, piece) for piece in pieces]

        made = make_batch(index, size, fetch, rank, micro)
        made.recut = partial(self._by_indices, epoch, index, batch, indices, why)
        return made

    def _runs_whole(self, why: str) -> None:
        self.config.world.warn(RUNS_WHOLE.format(type(self.data).__name__, why))

    def _piece(self, path: tuple[int, ...], indices: list[Any], micro: Any) -> Any:
        seed, world = partial(self._seed, *path), self.config.world
        watches, self._watched = self._watched < WATCHED_LOADS, self._watched + 1
        generators = PrivateGenerators(*([self.data.dataset, self.data.collate_fn] if watches else []))
        states = generators.states()
        seed()
        with self.view:
            pieces = list(islice(self._batches_for([indices]), 2))
        if len(pieces) != 1:
            raise DataError(
                f"The batches of this {type(self.data).__name__} cannot be cut, so it is asked for one piece at a "
                f"time. For a piece of {len(indices)} sample(s) it has yielded {len(pieces)} batches. {_SAY_HOW}"
            )
        if watches and follows_ranks(micro) and self.config.data_rank.world_size > 1 and drawn_since(seed):
            world.warn(AUGMENTATION)
        if name := generators.moved_since(states):
            world.warn(private_generator_warning(name))
        return pieces[0]

    def _seed(self, *path: int) -> None:
        seed_all(self.config.seed, LOADING, *path, device=self.config.world.device)

    def _try_pieces(self, indices: list[Any]) -> str:
        if not self._treats_batches_alike(indices):
            return _IRREGULAR
        with suppress(Exception):  # it may refuse these samples. If it refuses a piece too, that is raised then.
            return _MIXES if self._mixes_samples(indices) else ""
        return ""

    def _sorts(self, indices: list[Any]) -> bool:
        def load(some: list[Any]) -> Any:
            self._seed()
            return next(self._batches_for([some]))

        with suppress(Exception), self.view, PrivateGenerators(self.data.dataset, self.data.collate_fn).preserved():
            return sorting.sorts(load, indices[: sorting.SAMPLES])
        return False

    def _mixes_samples(self, indices: list[Any]) -> bool:
        """Whether what the iterator makes of a batch's first half depends on the second."""
        generators, half = PrivateGenerators(self.data.dataset, self.data.collate_fn), indices[: -(-len(indices) // 2)]

        def load(some: list[Any], trial: int) -> Any:
            self._seed(trial)
            with self.view, generators.preserved():
                return next(self._batches_for([some]))

        whole = load(indices, 0)
        is_random, piece = drawn_since(partial(self._seed, 0)), load(half, 0)
        if not is_random:
            return not holds_rows_of(whole, piece)
        # A batch of another size would get other random numbers, so the second half is replaced instead.
        replaced, sizes = (half * 2)[: len(indices)], (len(indices), len(half))
        return not all(
            shares_rows(load(indices, trial) if trial else whole, load(replaced, trial), piece, *sizes)
            for trial in range(MIXING_TRIALS)
        )

    def _treats_batches_alike(self, indices: list[Any]) -> bool:
        """Whether the iterator makes the same of a list of indices, whether it is the pass's first or its second."""
        batches, found = self._batches_for([indices, indices]), []
        generators = PrivateGenerators(self.data.dataset, self.data.collate_fn)
        for _ in range(3):
            self._seed()
            with self.view, generators.preserved():
                found += [_values_in(batch) for batch in islice(batches, 1)]
        return len(found) == 2 and found[0] == found[1]

    def _batches_for(self, lists: list[list[Any]]) -> Iterator[Any]:
        """What a copy of the loader yields for these lists of indices, in this process."""
        loader = copy.copy(self.data)
        vars(loader).update(
            batch_sampler=stand_in_for(loader.batch_sampler, partial(_without_end, lists, threading.get_ident())),
            generator=torch.Generator(),  # an iterator draws its workers' seed, even if it has none
            num_workers=0,
            persistent_workers=False,
            prefetch_factor=None,
            timeout=0,
        )
        with suppress(_Drained):
            yield from map(next, repeat(iter(loader)))


class _Drained(BaseException):
    """Leaves a loader's iterator without running what it does at the end of an epoch."""


def _without_end(lists: list[list[Any]], reader: int) -> Iterator[list[Any]]:
    yield from lists
    if threading.get_ident() == reader:  # another thread would die of it, and leave the reader waiting
        raise _Drained


def _numbers_in(loader: DataLoader[Any]) -> list[Any]:
    """The counts and orders in the loader, its samplers and its dataset. An iterator with a state changes them."""
    kept = [item for holder in (*samplers_in(loader), loader.dataset) for item in attributes(holder).items()]
    kinds = (int, float, list, Tensor, np.ndarray)
    return [(name, digest_values(value)) for name, value in kept if isinstance(value, kinds) and "cache" not in name]


def _values_in(batch: Any) -> list[str]:
    found = (value for _, value in reachable(batch, code=False))
    return [
        digest_values(value)
        for value in found
        if type(value) in SCALAR_TYPES or isinstance(value, (Tensor, np.ndarray))
    ]
