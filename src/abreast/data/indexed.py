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

from abreast.data.checks import length_of
from abreast.data.fingerprint import digest_indices, digest_values
from abreast.data.pieces import Batch, Load, MicroBatchSize, Pass, Span, assign_spans, make_batch
from abreast.data.samplers import as_indices, iterate_seeded, order_as_tensor, replay_earlier_epochs, set_epoch
from abreast.data.source import Source, SourceConfig
from abreast.data.threads import once_per_process
from abreast.data.workers import WorkerPool
from abreast.rng import LOADING, WORKER, derive, seed_all

Task = tuple[int, int, list[tuple[int, Any]]]
"""The epoch, the batch's index, and the number and dataset indices of each piece to load."""
Preloaded = tuple[Sequence[Span], list[Any]]
"""The spans that the loader workers were asked for, and the pieces that they returned."""


class IndexedSource(Source):
    def __init__(self, data: DataLoader[Any], config: SourceConfig, sampler: Any, *, by_index: bool) -> None:
        """Without `by_index`, each of the sampler's items is loaded whole, and then cut as a collated batch."""
        super().__init__(data, config)
        self._sampler, self._by_index = sampler, by_index
        self._fetcher = DatasetFetcher(data, config)

    def length(self) -> int | None:
        return length_of(self._sampler)

    def batches(self, epoch: int, start: int, micro: MicroBatchSize, saved: Any) -> Pass:
        rank = self.config.data_rank
        if self.config.training:
            set_epoch(self._sampler, epoch)
        order = order_as_tensor(self._sampler, self.config.sampler_seed, epoch)
        fast = TensorFetcher.of(self.data, self.config.move) if self._by_index else None
        if fast is not None and self.config.world.size > 1:
            self.first_values = digest_values(fast.tensors)
        if fast is not None and order is not None:
            rows, total, step = fast.rows(order), len(order), self._sampler.batch_size
            for index, first in enumerate(range(start * step, total, step), start):
                yield make_batch(index, min(step, total - first), partial(fast.fetch, rows, first), rank, micro())
            return
        with closing(self._indices(order, epoch, start)) as batches:
            if self.data.num_workers:
                yield from self._from_workers(epoch, batches, micro)
                return
            for index, indices in batches:
                if fast is not None and (chosen := as_indices(indices)) is not None:
                    yield make_batch(index, len(indices), partial(fast.fetch, fast.rows(chosen), 0), rank, micro())
                else:
                    yield self._batch(epoch, index, indices, micro())

    def _indices(self, order: Tensor | None, epoch: int, start: int) -> Generator[tuple[int, Any], None, None]:
        """Each batch's index and its dataset indices, from batch `start` on."""
        if order is not None:
            step = self._sampler.batch_size
            for index, first in enumerate(range(start * step, len(order), step), start):
                yield index, order[first : first + step].tolist()
            return
        batches = once_per_process(self.config, self._sampler, partial(self._sample, epoch))
        for index, indices in enumerate(batches):
            if index == 0:
                self.first_indices = digest_indices([indices if self.data.batch_sampler is not None else [indices]])
            if index >= start:
                yield index, indices

    def _sample(self, epoch: int) -> Iterator[Any]:
        sampler, seed, device = self._sampler, self.config.sampler_seed, self.config.world.device
        if self.length() is not None:
            replay_earlier_epochs(sampler, seed, epoch, device)
        items = iterate_seeded(sampler, seed, epoch, device)
        if self.data.batch_sampler is None:
            return items
        # Each batch is copied, since a sampler may refill one list.
        return (indices.tolist() if hasattr(indices, "tolist") else list(indices) for indices in items)

    def _task(self, epoch: int, index: int, indices: Any, spans: Sequence[Span]) -> Task:
        return epoch, index, [(k, indices[a:b]) for k, a, b in spans] if self._by_index else [(0, indices)]

    def _batch(self, epoch: int, index: int, indices: Any, micro: int | None, early: Preloaded | None = None) -> Batch:
        def load(spans: Sequence[Span]) -> list[Any]:
            if early is not None and early[0] == spans:
                return early[1]
            task = self._task(epoch, index, indices, spans)
            if not self.data.num_workers:
                return self._fetcher[task]
            # The micro-batch size fell after the workers got this batch. The dataset may work only inside a worker.
            with closing(WorkerPool(self.data, self._fetcher, count=1)) as pool:
                return next(pool.start(self._worker_seed(epoch), [task]))

        def fetch(spans: Sequence[Span]) -> list[Load]:
            return [partial(self.config.deliver, piece) for piece in load(spans)]

        if self._by_index:
            return make_batch(index, len(indices), fetch, self.config.data_rank, micro)
        batch = self._from_collated(index, load(())[0], micro)
        batch.recut = partial(self._batch, epoch, index, indices, early=early)  # loads it again, as `fetch` does
        return batch

    def _from_workers(self, epoch: int, batches: Iterator[tuple[int, Any]], micro: MicroBatchSize) -> Iterator[Batch]:
        pending: deque[tuple[int, Any, Sequence[Span]]] = deque()

        def tasks() -> Iterator[Task]:
            for index, indices in batches:
                is_cut = self._by_index and indices
                spans = assign_spans(len(indices), micro(), self.config.data_rank)[1] if is_cut else ()
                pending.append((index, indices, spans))
                yield self._task(epoch, index, indices, spans)

        if self.config.training:
            set_epoch(self.data.dataset, epoch)
        workers = self._workers = self._workers or WorkerPool(self.data, self._fetcher)
        try:
            for loaded in workers.start(self._worker_seed(epoch), tasks()):
                index, indices, spans = pending.popleft()
                yield self._batch(epoch, index, indices, micro(), (spans, loaded))
        finally:
            workers.end_pass()

    def _worker_seed(self, epoch: int) -> int:
        return derive(self.config.seed, WORKER, epoch, self.config.data_rank.rank if self._by_index else 0)


class DatasetFetcher:
    """Seeds, loads and collates the pieces of a task, in this process or in a loader worker."""

    def __init__(self, loader: DataLoader[Any], config: SourceConfig) -> None:
        self.dataset: Any = loader.dataset
        self._collate, self._batched = loader.collate_fn, loader.batch_sampler is not None
        self._seed, self._training = config.seed, config.training
        self._device = None if loader.num_workers else config.world.device  # a forked worker cannot use it
        self._epoch: int | None = None

    def __getitem__(self, task: Task) -> list[Any]:
        epoch, index, pieces = task
        if epoch != self._epoch and self._training:  # a persistent worker has its own copy of the dataset
            self._epoch = epoch
            set_epoch(self.dataset, epoch)
        loaded = []
        for number, indices in pieces:
            seed_all(self._seed, LOADING, epoch, index, number, device=self._device)
            try:
                loaded.append(self._collate(self._samples(indices)))
            except StopIteration as error:  # a loader would take it for the epoch's end
                raise RuntimeError("The dataset or the collate function raised StopIteration.") from error
        return loaded

    def _samples(self, indices: Any) -> Any:
        dataset = self.dataset
        if not self._batched:
            return dataset[indices]
        getitems = getattr(dataset, "__getitems__", None)
        return getitems(indices) if getitems else [dataset[index] for index in indices]


class TensorFetcher:
    """The fast path for a TensorDataset: a piece is one `index_select` per tensor, not a Python call per sample."""

    def __init__(self, tensors: Sequence[Tensor], subsets: list[Tensor], move: Callable[[Any], Any] | None) -> None:
        self.tensors, self._subsets, self._move = tensors, subsets, move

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
        return cls(dataset.tensors, subsets, move) if len(subsets) == len(nested) else None

    def rows(self, order: Tensor) -> Tensor:
        """Maps indices of the outermost Subset to rows of the tensors."""
        for indices in self._subsets:
            order = indices[order]
        first = self.tensors[0]
        if len(order) and order.numpy().min() < 0:
            order = torch.where(order < 0, order + len(first), order)
        return order if first.is_cpu else order.to(first.device)

    def fetch(self, rows: Tensor, first: int, spans: Sequence[Span]) -> list[Load]:
        return [partial(self._select, rows[first + start : first + stop]) for _, start, stop in spans]

    def _select(self, rows: Tensor) -> Any:
        piece = [tensor.index_select(0, rows) for tensor in self.tensors]
        return piece if self._move is None else self._move(piece)
