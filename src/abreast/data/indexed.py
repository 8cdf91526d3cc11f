"""DataLoaders over indexable datasets. Batches are cut by index, so that each rank loads only its own samples."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from abreast.data.fingerprint import digest_indices
from abreast.data.order import as_indices, catch_up, drawn, set_epoch, stock_order
from abreast.data.pieces import Batch, Load, MicroBatchSize, Span, cut, deal
from abreast.data.source import Setting, Source, length_of
from abreast.data.tensors import Rows
from abreast.data.threads import once_per_process
from abreast.data.workers import Workers
from abreast.rng import LOADING, WORKER, derive, seed_all


class Loading:
    """Loads and collates some spans of a batch, in this process or in a loader worker."""

    def __init__(self, loader: DataLoader[Any], setting: Setting) -> None:
        self.dataset: Any = loader.dataset
        self._collate, self._batched = loader.collate_fn, loader.batch_sampler is not None
        self._seed, self._training = setting.seed, setting.training
        self._device = None if loader.num_workers else setting.world.device  # a forked worker cannot use it
        self._epoch: int | None = None

    def __getitem__(self, task: tuple[int, int, list[tuple[int, Any]]]) -> list[Any]:
        epoch, index, parts = task
        if epoch != self._epoch and self._training:  # a persistent worker has its own copy of the dataset
            self._epoch = epoch
            set_epoch(self.dataset, epoch)
        loaded = []
        for number, indices in parts:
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
        several = getattr(dataset, "__getitems__", None)
        return several(indices) if several else [dataset[index] for index in indices]


class Indexed(Source):
    def __init__(self, data: DataLoader[Any], setting: Setting, sampler: Any, *, by_index: bool) -> None:
        """Without `by_index`, what the loader makes of each of the sampler's items is a ready batch."""
        super().__init__(data, setting)
        self._sampler, self._by_index = sampler, by_index
        self._loading = Loading(data, setting)
        self._workers: Workers | None = None

    def length(self) -> int | None:
        return length_of(self._sampler)

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()

    def batches(self, epoch: int, start: int, micro: MicroBatchSize, saved: Any) -> Generator[Batch, None, None]:
        share = self.setting.share
        if self.setting.training:
            set_epoch(self._sampler, epoch)
        order = stock_order(self._sampler, self.setting.order_seed, epoch)
        rows = Rows.of(self.data, self.setting.move) if self._by_index else None
        if rows is not None and self.setting.world.size > 1:
            self.first_values = rows.digest()
        if rows is not None and order is not None:
            order, total, step = rows.resolve(order), len(order), self._sampler.batch_size
            for index, first in enumerate(range(start * step, total, step), start):
                yield cut(index, min(step, total - first), partial(rows.fetch, order, first), share, micro())
            return
        with closing(self._indices(order, epoch, start)) as batches:
            if self.data.num_workers:
                yield from self._from_workers(epoch, batches, micro)
                return
            for index, indices in batches:
                if rows is not None and (chosen := as_indices(indices)) is not None:
                    yield cut(index, len(indices), partial(rows.fetch, rows.resolve(chosen), 0), share, micro())
                else:
                    yield self._batch(epoch, index, indices, micro())

    def _indices(self, order: Tensor | None, epoch: int, start: int) -> Generator[Any, None, None]:
        """Each batch's number and indices, from `start` on."""
        if order is not None:
            step = self._sampler.batch_size
            for index, first in enumerate(range(start * step, len(order), step), start):
                yield index, order[first : first + step].tolist()
            return
        batches = once_per_process(self.setting, self._sampler, partial(self._draw, epoch))
        for index, indices in enumerate(batches):
            if index == 0:
                self.first_indices = digest_indices([indices if self.data.batch_sampler is not None else [indices]])
            if index >= start:
                yield index, indices

    def _draw(self, epoch: int) -> Iterator[Any]:
        sampler, seed, device = self._sampler, self.setting.order_seed, self.setting.world.device
        if self.length() is not None:
            catch_up(sampler, seed, epoch, device)
        # The copy keeps a batch whole where the sampler refills one list.
        batched = self.data.batch_sampler is not None
        return (_listed(indices) if batched else indices for indices in drawn(sampler, seed, epoch, device))

    def _batch(self, epoch: int, index: int, indices: Any, micro: int | None, early: Any = None) -> Batch:
        """`early` holds the parts that the workers were asked for, and what they loaded."""
        if not self._by_index:
            batch = self.cut_ready(index, self._load((epoch, index, [(0, indices)]), early)[0], micro)
            batch.recut = partial(self._batch, epoch, index, indices, early=early)  # loads it again, as below
            return batch

        def fetch(spans: Sequence[Span]) -> list[Load]:
            loaded = self._load((epoch, index, _parts(indices, spans)), early if early and early[0] == spans else None)
            return [partial(self.setting.deliver, piece) for piece in loaded]

        return cut(index, len(indices), fetch, self.setting.share, micro)

    def _load(self, task: Any, early: Any) -> list[Any]:
        if early is not None:
            return early[1]
        if not self.data.num_workers:
            return self._loading[task]
        # The micro-batch size fell after this batch was asked for. The dataset may work only inside a worker.
        with closing(Workers(self.data, self._loading, count=1)) as worker:
            worker.tasks.pending = iter([task])
            return next(worker.start(self._worker_seed(task[0])))

    def _from_workers(self, epoch: int, batches: Iterator[Any], micro: MicroBatchSize) -> Iterator[Batch]:
        asked: deque[Any] = deque()

        def tasks() -> Iterator[Any]:
            for index, indices in batches:
                spans = deal(len(indices), micro(), self.setting.share)[1] if self._by_index and indices else ()
                asked.append((index, indices, spans))
                yield epoch, index, _parts(indices, spans) if self._by_index else [(0, indices)]

        if self.setting.training:
            set_epoch(self.data.dataset, epoch)
        workers = self._workers = self._workers or Workers(self.data, self._loading)
        workers.tasks.pending = tasks()
        try:
            for loaded in workers.start(self._worker_seed(epoch)):
                index, indices, spans = asked.popleft()
                yield self._batch(epoch, index, indices, micro(), (spans, loaded))
        finally:
            workers.end_pass()

    def _worker_seed(self, epoch: int) -> int:
        return derive(self.setting.seed, WORKER, epoch, self.setting.share.rank if self._by_index else 0)


def _parts(indices: list[Any], spans: Sequence[Span]) -> list[tuple[int, Any]]:
    return [(number, indices[start:stop]) for number, start, stop in spans]


def _listed(indices: Any) -> list[Any]:
    return indices.tolist() if hasattr(indices, "tolist") else list(indices)
