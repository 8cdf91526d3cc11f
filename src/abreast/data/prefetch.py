"""Overlapping data loading with an accelerator's work: loading the next batch early, and copying on a side stream."""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import Subset, SubsetRandomSampler

from abreast import _torch
from abreast.comm import World
from abreast.data.checks import is_loader
from abreast.data.pieces import Batch, Load, MicroBatchSize, Pass, Piece
from abreast.data.references import CODE, MAX_ITEMS, references
from abreast.rng import preserved
from abreast.tree import SCALAR_TYPES, children, map_batch, tensors

MAX_PREFETCH_BYTES = 256 << 20
"""A batch's pieces beyond this size are copied only when needed: gradient accumulation is there to save memory."""
MAX_WATCHED_VALUES = 128
"""How many of the values in a loader are compared between two steps."""
MAX_WATCHED_BYTES = 1 << 16
"""A larger NumPy array is not compared."""


class ReadAhead:
    """One pass over `batches`, in which `load_next` may load a batch before it is asked for.

    A plain loop would have loaded that batch after the step. So it is loaded again if the dataset has changed by
    then, and an error from loading it is raised only when the batch is asked for. If the user's code `may_change` the
    data between two steps, and the data is too large to see every change, nothing is loaded early.
    """

    def __init__(
        self, batches: Iterator[Batch], data: Any, world: World, micro: MicroBatchSize, may_change: bool
    ) -> None:
        self._batches, self._world, self._micro, self._may_change = batches, world, micro, may_change
        self._list = data if isinstance(data, list) else None
        self._index = 0
        """Of the next batch."""
        # Loader workers run ahead in a plain loop too.
        self._loader = data if is_loader(data) and not data.num_workers else None
        self._next: list[Batch | Exception | None] = []
        self._stopped = False
        self._snapshots: tuple[Any, ...] = ()

    def load_next(self) -> None:
        if self._next or self._stopped:
            return
        if self._may_change and not self._snapshots and not self._snapshot_loader()[2]:
            self._stopped = True
            return
        with preserved(self._world.device):  # the optimizer may draw from the generators next
            try:
                self._next.append(next(self._batches, None))
            except Exception as error:
                self._next.append(error)
        self._cut_for, self._snapshots = self._micro(), self._snapshot_loader()

    def batches(self) -> Pass:
        try:
            while (batch := self._take() if self._next else next(self._batches, None)) is not None:
                self._index = batch.index + 1
                yield batch
        finally:
            self._stopped = True

    def _take(self) -> Batch | None:
        batch = self._next.pop()
        if isinstance(batch, Exception):
            raise batch
        dataset, sampler, whole = self._snapshot_loader()
        self._stopped = (dataset, sampler) != self._snapshots[:2] or (self._may_change and not whole)
        if sampler != self._snapshots[1]:
            self._world.warn(
                "The sampler changed between two steps, but on an accelerator the next batch's indices had been drawn "
                "already, so the change comes one batch later than in a plain loop. Change it at the end of an epoch."
            )
        stale = dataset != self._snapshots[0] or self._cut_for != self._micro()
        return batch.recut(self._micro()) if batch is not None and stale else batch

    def _snapshot_loader(self) -> tuple[list[Any], list[Any], bool]:
        """Snapshots of the dataset with the collate function and of the sampler, and whether they cover all."""
        if self._list is not None:  # the list's length decides whether a batch comes, as a sampler does
            batch, whole = _snapshot(self._list[self._index : self._index + 1], None, self._may_change)
            return batch, [self._index < len(self._list)], whole
        if (loader := self._loader) is None:
            return [], [], True
        sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        dataset, whole = _snapshot([loader.dataset, loader.collate_fn], None, self._may_change)
        order, whole_order = _snapshot([sampler], loader.dataset, self._may_change)
        return dataset, order, whole and whole_order


def _snapshot(roots: Sequence[Any], excluded: object, code: bool) -> tuple[list[Any], bool]:
    """Values that change when anything is set or written to in `roots`, and whether they cover all of them.

    With `code`, that includes the globals and closures that their functions use.
    """
    values, snapshot, seen, whole = list(roots), list[Any](), {id(excluded)}, True
    for value in values:
        if type(value) in SCALAR_TYPES:
            snapshot.append(repr(value) if value != value else value)
        elif isinstance(value, Tensor):
            snapshot.append((id(value), 0 if value.is_inference() else _torch.version(value)))
        elif isinstance(value, np.ndarray):
            small = value.nbytes <= MAX_WATCHED_BYTES and value.dtype != object
            snapshot.append((id(value), zlib.crc32(value.tobytes()) if small and code else 0))
            whole &= small or not value.flags.writeable
        elif id(value) not in seen:
            seen.add(id(value))
            length = len(value) if isinstance(value, (list, tuple, set, dict, deque)) else 0
            snapshot.append((id(value), length))
            if isinstance(value, (Subset, SubsetRandomSampler)):  # nobody edits a split in place
                seen.add(id(value.indices))
                snapshot.append(id(value.indices))
            if length > MAX_ITEMS or len(values) >= MAX_WATCHED_VALUES:
                whole = False
            elif code or not isinstance(value, CODE):
                values += [inner for _, inner in references(value)]
    return snapshot, whole


class CudaPrefetcher:
    """Pins each batch and copies it on a side stream. `deliver` is applied to a piece when the step loads it."""

    def __init__(self, device: torch.device, deliver: Callable[[Any], Any]) -> None:
        self._device, self._deliver = device, deliver
        self._stream = torch.cuda.Stream(device)

    def batches(self, batches: Iterator[Batch]) -> Pass:
        yield from map(self._prefetch, batches)

    def _prefetch(self, batch: Batch) -> Batch:
        pieces, budget = [], MAX_PREFETCH_BYTES
        for piece in batch.pieces:
            if budget > 0:
                data = piece.load()
                budget -= sum(tensor.nbytes for tensor in tensors(data) if _can_pin(tensor))
                load = partial(self._wait, map_batch(self._copy, data, _moves_later), self._stream.record_event())
            else:
                load = partial(self._load_late, piece.load)
            pieces.append(Piece(piece.number, piece.place, piece.size, piece.filler, load))
        return replace(batch, pieces=pieces, recut=lambda size: self._prefetch(batch.recut(size)))

    def _copy(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or not _can_pin(value):
            return value
        with torch.cuda.stream(self._stream):
            # Unlike pin_memory(), this also takes a slice or an expanded tensor without its gaps or overlaps.
            pinned = value if value.is_pinned() else torch.empty_like(value, pin_memory=True).copy_(value)
            moved = pinned.to(self._device, non_blocking=True)
        moved.record_stream(torch.cuda.current_stream(self._device))  # its memory is not reused while a step reads it
        return moved

    def _wait(self, data: Any, copied: torch.cuda.Event) -> Any:
        torch.cuda.current_stream(self._device).wait_event(copied)
        return self._deliver(data)

    def _load_late(self, load: Load) -> Any:
        return self._deliver(load())


def _moves_later(value: object) -> bool:
    """Custom objects are left to `deliver`. So is a PackedSequence, whose batch_sizes must stay on the host."""
    return isinstance(value, PackedSequence) or children(value) is None


def _can_pin(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested and not tensor.requires_grad
