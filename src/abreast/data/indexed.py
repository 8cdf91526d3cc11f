"""DataLoaders over indexable datasets. Batches are cut by index, so that each rank loads only its own samples."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from abreast.comm import shares_process
from abreast.data.checks import batches_ahead, length_of
from abreast.data.collating import Collated, Collator, Seed
from abreast.data.fingerprint import digest_contents, digest_indices, digest_values
from abreast.data.graphs import LOSES_EDGES, finisher_of, induces_subgraphs
from abreast.data.lengths import check_length_count, sizes_of
from abreast.data.pieces import (
    AnyCut,
    Batch,
    Load,
    MicroBatchSize,
    Pass,
    SortedCut,
    Span,
    Undecided,
    check_not_empty,
    deal,
    follows_ranks,
    make_batch,
)
from abreast.data.randomness import AUGMENTATION, WATCHED_LOADS, drawn_since
from abreast.data.samplers import (
    as_indices,
    is_first_pass,
    iterate_seeded,
    order_as_tensor,
    replay_earlier_epochs,
    set_epoch,
)
from abreast.data.source import Source, SourceConfig
from abreast.data.threads import call_once_per_process, once_per_process
from abreast.data.tokens import Tokens, cut_indices, cut_samples, is_missing
from abreast.data.workers import WorkerPool
from abreast.errors import DataError
from abreast.rng import LOADING, WORKER, derive, seed_all

Task = tuple[int, int, Any, AnyCut, bool]
"""The epoch, the batch's index, its dataset indices, the micro-batch size or cut, and whether to measure samples."""
Preloaded = tuple[Any, list[Collated]]
"""The micro-batch size that the loader workers were given, and the pieces that they returned."""


class IndexedSource(Source):
    def __init__(self, data: DataLoader[Any], config: SourceConfig, sampler: Any, *, by_index: bool) -> None:
        """Without `by_index`, each of the sampler's items is loaded whole, and then cut as a collated batch."""
        super().__init__(data, config)
        self._sampler, self.by_sample = sampler, by_index
        self._fetcher = DatasetFetcher(data, config, by_index)
        self._finish, self._induces = finisher_of(data), induces_subgraphs(data)
        self._drawn: int | None = None
        """How many batches the sampler has given in this pass, unless that follows from its length."""

    def length(self) -> int | None:
        return length_of(self._sampler)

    def pass_length(self) -> int:
        return super().pass_length() if self._drawn is None else self._drawn

    def contents(self) -> list[str]:
        return digest_contents(self.data.dataset)

    def batches(self, epoch: int, start: int, micro: MicroBatchSize, saved: Any) -> Pass:
        rank = self.config.data_rank
        if self.config.training and is_first_pass(epoch):
            call_once_per_process(self.config, self.data.dataset, epoch, partial(self._set_epoch, epoch))
        tokens = size if isinstance(size := micro(), Tokens) else None
        if tokens and not callable(tokens.lengths):  # only now, since the dataset's length may depend on the epoch
            check_length_count(tokens.lengths, self.data.dataset)
        by_function = tokens if tokens and callable(tokens.lengths) else None
        self._fetcher.begin(self.data, self.config, epoch, by_function)
        order = order_as_tensor(self._sampler, self.config.sampler_seed, epoch)
        fast = TensorFetcher.of(self.data, self.config.move) if self.by_sample else None
        if fast is not None and self.config.world.size > 1:
            self.first_values = digest_values(fast.dataset.tensors)
        if fast is not None and order is not None and not tokens:
            rows = fast.rows(order)
            for index, first, size in self._runs(len(order), start):
                yield make_batch(index, size, partial(fast.fetch, rows, first), rank, micro())
            return
        with closing(self._indices(order, epoch, start)) as batches:
            if self.data.num_workers:
                yield from self._from_workers(epoch, batches, micro)
                return
            for index, indices in batches:
                if fast is None or by_function or (chosen := as_indices(indices)) is None:
                    yield self._batch(epoch, index, indices, micro())
                elif tokens:
                    yield self._sorted_tensors(fast, index, chosen, tokens)
                else:
                    yield make_batch(index, len(indices), partial(fast.fetch, fast.rows(chosen), 0), rank, micro())

    def _sorted_tensors(self, fast: TensorFetcher, index: int, indices: Tensor, tokens: Any) -> Batch:
        check_not_empty(index, len(indices))
        cut = cut_indices(tokens, indices.tolist())
        self.length_checks.note(index, cut, [])
        fetch = partial(fast.fetch, fast.rows(indices[cut.order]), 0)
        batch = make_batch(index, len(indices), fetch, self.config.data_rank, cut)
        batch.recut = partial(self._sorted_tensors, fast, index, indices)
        return batch

    def _task(self, epoch: int, index: int, indices: Any, micro: Any) -> Task:
        """A `Tokens` is not sent with each task: its sequence may be long, and the fetcher has its function."""
        if not isinstance(micro, Tokens):
            return epoch, index, indices, micro, False
        if callable(micro.lengths) or not indices:
            return epoch, index, indices, None, False
        return epoch, index, indices, cut_indices(micro, indices), self.length_checks.measures

    def _set_epoch(self, epoch: int) -> None:
        """The dataset comes first: its length, which the sampler asks for, may depend on the epoch."""
        set_epoch(self.data.dataset, epoch, self.config.sampler_seed)
        set_epoch(self._sampler, epoch, self.config.sampler_seed, told=self.data.dataset)

    def _runs(self, total: int, start: int) -> Iterator[tuple[int, int, int]]:
        """Each batch's index, and its first place and size in an order of `total` samples."""
        sampler = self._sampler
        index, step, first = start, sampler.batch_size, start * sampler.batch_size
        while first < total:
            yield index, first, min(step, total - first)
            index, first = index + 1, first + step
            if not sampler.drop_last:  # only then does a BatchSampler follow a change of its size
                step = sampler.batch_size

    def _indices(self, order: Tensor | None, epoch: int, start: int) -> Generator[tuple[int, Any], None, None]:
        """Each batch's index and its dataset indices, from batch `start` on."""
        if order is not None:
            for index, first, size in self._runs(len(order), start):
                yield index, order[first : first + size].tolist()
            return
        batches = once_per_process(self.config, self._sampler, epoch, partial(self._sample, epoch))
        self._drawn = 0
        for index, indices in enumerate(batches):
            self._drawn = index + 1
            if index == 0:
                self.first_indices = digest_indices([indices if self.data.batch_sampler is not None else [indices]])
            if index >= start:
                yield index, indices

    def _sample(self, epoch: int) -> Iterator[Any]:
        sampler, seed, device = self._sampler, self.config.sampler_seed, self.config.world.device
        if self.length() is not None:
            replay_earlier_epochs(sampler, seed, epoch, device, self.config.taken_per_epoch(), batches_ahead(self.data))
        items = iterate_seeded(sampler, seed, epoch, device)
        if self.data.batch_sampler is None:
            return items
        # Each batch is copied, since a sampler may refill one list.
        return (indices.tolist() if hasattr(indices, "tolist") else list(indices) for indices in items)

    def _batch(self, epoch: int, index: int, indices: Any, micro: Any, early: Preloaded | None = None) -> Batch:
        def load(micro: Any) -> list[Collated]:
            if self._induces and self.by_sample and deal(len(indices), micro, self.config.data_rank)[0] > 1:
                self.config.world.warn(LOSES_EDGES)
            pieces = collated(micro)
            return pieces if self._finish is None else self._finished(epoch, index, len(indices), pieces, micro)

        def collated(micro: Any) -> list[Collated]:
            if early is not None and (early[0] == micro or not self.by_sample):
                return early[1]
            if not self.data.num_workers:
                return self._fetcher[self._task(epoch, index, indices, micro)]
            # The cut has changed since the workers got this batch. The dataset may work only inside a worker.
            with closing(WorkerPool(self.data, self._fetcher, count=1)) as pool:
                return next(pool.start(self._worker_seed(epoch), [self._task(epoch, index, indices, micro)]))

        if self.by_sample:
            return self._from_pieces(index, len(indices), load, micro)
        batch = self._from_collated(index, self._unpack(load(micro)[0]), micro)
        if not isinstance(micro, Undecided) and not batch.uncuttable:
            batch.recut = partial(self._batch, epoch, index, indices, early=early)  # loads it again, as pieces are
        return batch

    def _finished(self, epoch: int, index: int, size: int, pieces: list[Collated], micro: Any) -> list[Collated]:
        """Does in this process what the loader's own iterator would, under a seed for each piece."""
        assert self._finish is not None
        config, finished = self.config, []
        spans = deal(size, pieces[0].cut or micro, config.data_rank)[1] if self.by_sample else [Span(0, 0, size)]
        for span, piece in zip(spans, pieces, strict=True):
            seed = partial(seed_all, config.seed, LOADING, epoch, index, span.number, 1, device=config.world.device)
            seed()
            finished.append(piece._replace(data=self._finish(piece.data)))
            shared_out = self.by_sample and config.data_rank.world_size > 1 and follows_ranks(micro)
            if shared_out and index < WATCHED_LOADS and drawn_since(seed):
                config.world.warn(AUGMENTATION)
        return finished

    def _from_workers(self, epoch: int, batches: Iterator[tuple[int, Any]], micro: MicroBatchSize) -> Iterator[Batch]:
        pending: deque[tuple[int, Any, Any]] = deque()

        def tasks() -> Iterator[Task]:
            for index, indices in batches:
                expected = self.config.expected_cut if self.by_sample else None
                pending.append((index, indices, expected(index, len(indices)) if expected else micro()))
                yield self._task(epoch, *pending[-1])

        workers = self._workers = self._workers or WorkerPool(self.data, self._fetcher)
        try:
            for loaded in workers.start(self._worker_seed(epoch), tasks()):
                index, indices, cut_for = pending.popleft()
                yield self._batch(epoch, index, indices, micro(), (cut_for, loaded))
        finally:
            workers.end_pass()

    def _worker_seed(self, epoch: int) -> int:
        return derive(self.config.seed, WORKER, epoch, self.config.data_rank.rank if self.by_sample else 0)


class DatasetFetcher:
    """Seeds, loads and collates the pieces of a task, in this process or in a loader worker."""

    def __init__(self, loader: DataLoader[Any], config: SourceConfig, by_index: bool) -> None:
        self.dataset: Any = loader.dataset
        self._batched, self._by_index, self._rank = loader.batch_sampler is not None, by_index, config.data_rank
        self._seed, self._sampler_seed, self._training = config.seed, config.sampler_seed, config.training
        self._device = None if loader.num_workers else config.world.device  # a forked worker cannot use it
        self._epoch: int | None = None
        self._tokens: Tokens | None = None
        self._collator = Collator(loader.collate_fn, self.dataset, config.watched())

    def begin(self, loader: DataLoader[Any], config: SourceConfig, epoch: int, tokens: Tokens | None) -> None:
        """Starts a pass in the main process, whose dataset has been told the epoch. `tokens` has a function."""
        in_threads = config.data_rank.world_size > 1 and shares_process(config.world)  # each draws from one generator
        self._epoch, self._tokens = epoch, tokens
        self._collator.begin(loader.collate_fn, config.watched(restarted=in_threads))

    def __getitem__(self, task: Task) -> list[Collated]:
        epoch, index, indices, micro, measure = task
        if epoch != self._epoch and self._training:  # a persistent worker has its own copy of the dataset
            self._epoch = epoch
            set_epoch(self.dataset, epoch, self._sampler_seed)
        seed = partial(seed_all, self._seed, LOADING, epoch, index, device=self._device)
        try:
            if not self._by_index:
                return [self._collator.whole(partial(self._samples, indices), seed)]
            if not indices:
                return []
            if self._tokens:
                return self._by_samples(self._tokens, indices, seed)
            if isinstance(micro, SortedCut):
                return self._by_lengths(micro, micro.arrange(indices), seed, measure)
            return self._collator.pieces(
                lambda a, b: self._samples(indices[a:b]), seed, len(indices), micro, self._rank
            )
        except StopIteration as error:  # a loader would take it for the epoch's end
            raise RuntimeError("The dataset or the collate function raised StopIteration.") from error

    def _by_samples(self, tokens: Tokens, indices: Any, seed: Seed) -> list[Collated]:
        """Every rank reads the whole batch under one seed, so all find the same lengths, even after augmentation."""
        whole = self._collator.samples(partial(self._samples, indices), seed)
        if not isinstance(whole.data, list) or len(whole.data) != len(indices):
            raise DataError(
                "The function of Tokens takes single samples, but the dataset's __getitems__ does not return a list "
                "with one for each index. Give Tokens a sequence of lengths by dataset index."
            )
        cut = cut_samples(tokens, whole.data)
        samples = cut.arrange(whole.data)
        first, *others = self._collator.pieces(lambda a, b: samples[a:b], seed, len(samples), cut, self._rank)
        return [first._replace(warnings=first.warnings + whole.warnings), *others]

    def _by_lengths(self, cut: SortedCut, indices: list[Any], seed: Seed, measure: bool) -> list[Collated]:
        measured: dict[int, Any] = {}

        def read(start: int, stop: int) -> Any:
            samples = self._samples(indices[start:stop])
            if measure and isinstance(samples, list) and len(samples) == stop - start:
                measured.update((k, sizes_of(each)) for k, each in enumerate(samples, start) if not is_missing(each))
            return samples

        first, *others = self._collator.pieces(read, seed, len(indices), cut, self._rank)
        return [first._replace(measured=[(cut.lengths[k], sizes) for k, sizes in measured.items()]), *others]

    def _samples(self, indices: Any) -> Any:
        dataset = self.dataset
        if not self._batched:
            return dataset[indices]
        getitems = getattr(dataset, "__getitems__", None)
        return getitems(indices) if getitems else [dataset[index] for index in indices]


class TensorFetcher:
    """The fast path for a TensorDataset: a piece is one `index_select` per tensor, not a Python call per sample."""

    def __init__(self, dataset: TensorDataset, subsets: list[Tensor], move: Callable[[Any], Any] | None) -> None:
        self.dataset, self._subsets, self._move = dataset, subsets, move

    @classmethod
    def of(cls, loader: DataLoader[Any], move: Callable[[Any], Any] | None) -> TensorFetcher | None:
        """None unless every part of the loading is PyTorch's own, so that the result is known to be the same."""
        dataset, nested = loader.dataset, []
        while type(dataset) is Subset:
            nested.append(dataset.indices)
            dataset = dataset.dataset
        if type(dataset) is not TensorDataset or loader.collate_fn is not default_collate or loader.num_workers:
            return None
        device = dataset.tensors[0].device
        for tensor in dataset.tensors:
            if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested:
                return None
            if tensor.device != device or tensor.dtype in (torch.uint16, torch.uint32, torch.uint64):
                return None  # index_select lacks these types
        subsets = [indices for indices in map(as_indices, nested) if indices is not None]
        return cls(dataset, subsets, move) if len(subsets) == len(nested) else None

    def rows(self, order: Tensor) -> Tensor:
        """Maps indices of the outermost Subset to rows of the tensors."""
        for indices in self._subsets:
            order = indices[order]
        first = self.dataset.tensors[0]
        if len(order) and order.numpy().min() < 0:
            order = torch.where(order < 0, order + len(first), order)
        return order if first.is_cpu else order.to(first.device)

    def fetch(self, rows: Tensor, first: int, spans: Sequence[Span]) -> list[Load]:
        return [partial(self._select, rows[first + start : first + stop]) for _, start, stop in spans]

    def _select(self, rows: Tensor) -> Any:
        piece = [tensor.index_select(0, rows) for tensor in self.dataset.tensors]
        return piece if self._move is None else self._move(piece)
