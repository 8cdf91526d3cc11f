"""The base class of the readers behind a Feed, and the simplest one: that of a list of collated batches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from abreast.comm import World
from abreast.data.checks import length_of
from abreast.data.collated import ADVICE, Cut, UncountableError, UncuttableError
from abreast.data.collating import Collated, Watched
from abreast.data.fingerprint import digest_contents, digest_values
from abreast.data.lengths import LengthChecks
from abreast.data.one_process import OneProcess
from abreast.data.pieces import (
    Batch,
    DataRank,
    GivenCut,
    Load,
    MicroBatchSize,
    Pass,
    Piece,
    Span,
    Uncounted,
    Undecided,
    check_not_empty,
    deal,
    filler_for,
    make_batch,
)
from abreast.data.samplers import Taken
from abreast.data.workers import WorkerPool

UNCOUNTED = (
    "abreast cannot count the samples in these batches, so each batch has the same weight in the mean loss and the "
    "logs, and counts as one sample. Return abreast.Output(loss, weight=...) with its number of samples, or pass "
    "abreast.data.Batches(data, size=lambda batch: ...)."
)
EVALUATED_WHOLE = (
    "These batches cannot be cut, so each is evaluated whole on one process, whatever the micro_batch_size, and any "
    f"others are idle. The result is the same. {ADVICE}"
)


@dataclass(slots=True)
class SourceConfig:
    world: World
    data_rank: DataRank
    training: bool
    sampler_seed: int
    seed: int
    """For loading and collating. It differs between ranks if the data is sharded."""
    measure: Callable[[Any], tuple[int, Cut]]
    """Returns a collated batch's number of samples, and a function that slices it."""
    deliver: Callable[[Any], Any]
    """Copies a piece and moves it to the device, so that the step may edit it."""
    move: Callable[[Any], Any] | None
    """Only moves a piece, for one that is a copy already."""
    resumed: bool = False
    """Whether the run goes on from a checkpoint, which holds nothing of the data's own generators."""
    ordered: bool = False
    """Whether the order of a batch's samples shows in the result, as it does in `predict`."""
    hide_ranks: bool = False
    """Whether a stream is read as if this process were the only one."""
    quick_resume: bool = False
    """Whether a stream goes on from its state even though that lacks its shuffle buffer."""
    expected_cut: Callable[[int, int], GivenCut] | None = None
    """In a `Zip`: from a batch's index and size, the cut that it is likely to get."""
    taken_per_epoch: Callable[[], Taken | None] = lambda: None
    """In a `Zip`: what an epoch takes from this loader."""

    def watched(self, restarted: bool = False) -> Watched:
        return Watched(self.data_rank.world_size > 1, restarted or self.resumed, self.ordered)


class Source:
    reads_ahead = True
    """Whether a batch may be read before it is needed. Not so for a stream, whose saved position would be wrong."""
    by_sample = False
    """Whether a batch is cut before it is collated."""
    first_indices: str | None = None
    first_values: str | None = None
    """Digests of the first batch of the latest pass, where that could differ between ranks."""
    saved_digest: str | None = None
    """Of the first batch of the epoch that the next pass continues. A pass that loads a state does not read it."""
    saved_batch = 0
    """How many batches had been read when the state that the next pass loads was taken."""
    goes_on = False
    """Whether the next pass takes a one-shot iterator from where it stands, whoever read it so far."""
    _workers: WorkerPool | None = None
    _single_rows = 0
    """How many ready batches of one row have come, or -1 after a larger one."""

    def __init__(self, data: Any, config: SourceConfig) -> None:
        self.data, self.config = data, config
        self.view: AbstractContextManager[None] = OneProcess(data) if config.hide_ranks else nullcontext()
        """The context in which the data's own code runs."""
        self.length_checks = LengthChecks(config.world, shared=config.data_rank.world_size > 1)

    def batches(self, epoch: int, start: int, micro: MicroBatchSize, saved: Any) -> Pass:
        """One pass, from batch `start` on. `saved` is what `state` returned at `saved_batch`, or None."""
        raise NotImplementedError

    def length(self) -> int | None:
        with self.view:
            return length_of(self.data)

    def pass_length(self) -> int:
        """How many batches the pass had that has just ended. Only a source that `reads_ahead` is asked."""
        return self.length() or 0

    def state(self) -> Any:
        return None

    def unread_state(self) -> Any:
        """The `state` before the first pass, if a pass may depend on the earlier ones. Else None."""
        return None

    def first_digest(self) -> str | None:
        """Saved in checkpoints, to detect that a replayed epoch differs from the original."""
        return self.first_indices if self.reads_ahead else self.first_values

    def contents(self) -> list[str]:
        """Digests of the data's parts, as far as they can be had without loading."""
        return []

    def is_other_stream(self, epoch: int, digest: str | None, replaced: bool) -> bool:
        """Whether this is not the stream that began `epoch` with `digest`. `replaced`: it is another loader."""
        return False

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()
        self._workers = None

    def _from_collated(self, index: int, batch: Any, micro: Any) -> Batch:
        try:
            size, cut = self.config.measure(batch)
        except UncountableError:
            if self._stays_whole(micro):
                return self._whole(index, batch, None)
            if self.config.training:
                raise
            return self._evaluated_whole(index, batch, None, micro)
        if self._single_rows >= 0 and not isinstance(micro, tuple):
            self._count_single_rows(size, micro)
        try:
            return make_batch(index, size, partial(self._slice, batch, size, cut), self.config.data_rank, micro)
        except UncuttableError:
            if self.config.training:
                raise
            return self._evaluated_whole(index, batch, size, micro)

    def _evaluated_whole(self, index: int, batch: Any, size: int | None, micro: Any) -> Batch:
        """An error would end a run at its first validation. A single batch, such as a graph, is meant to be whole."""
        if self.length() != 1 and (micro or self.config.data_rank.world_size > 1):
            self.config.world.warn(EVALUATED_WHOLE)
        return self._whole(index, batch, size)

    def _stays_whole(self, micro: Any) -> bool:
        """Whether a batch's size has no effect on the gradient. It has on sharded data, whose ranks it weights."""
        if isinstance(micro, Undecided):
            return micro.whole
        return self.config.world.size == 1 and (micro is None or (isinstance(micro, GivenCut) and micro.by_ranks))

    def _whole(self, index: int, batch: Any, size: int | None) -> Batch:
        """The batch as one piece, however it is to be cut. `size` is None if its samples cannot be counted."""
        warn = partial(self.config.world.warn, UNCOUNTED) if size is None and self.length() != 1 else None
        load, idle = partial(self.config.deliver, batch), self.config.data_rank.rank > 0
        piece = Piece(0, 0, size or Uncounted(warn), idle, load)

        def recut(micro: Any) -> Batch:
            if not isinstance(micro, GivenCut):
                raise torch.OutOfMemoryError(f"Memory ran out, and the batch cannot be cut. {ADVICE}")
            return self._whole(index, batch, size)

        return Batch(index, size or 1, 1, [piece], recut, uncuttable=True)

    def _count_single_rows(self, size: int, micro: int | None) -> None:
        """A last batch may well have one sample, so only the first two count."""
        self._single_rows = self._single_rows + 1 if size == 1 else -1
        several = self.config.data_rank.world_size > 1
        if self._single_rows == (1 if self.config.training and self.length() == 1 else 2) and (several or micro):
            effect = "all processes but one are idle" if several else "micro_batch_size does nothing"
            self.config.world.warn(
                f"Each batch is one row, which cannot be cut, so {effect}. If the row packs several samples, let a "
                "DataLoader with a batch_size collate them, or say how to cut it with abreast.data.Batches(data, "
                "size=..., cut=...)."
            )

    def _from_pieces(self, index: int, size: int, load: Callable[[Any], Sequence[Collated]], micro: Any) -> Batch:
        """`load` collates this rank's pieces for a micro-batch size."""
        check_not_empty(index, size)
        if isinstance(micro, Undecided):
            return Batch(index, size, 0, (), partial(self._from_pieces, index, size, load))
        rank, deliver, pieces, loaded = self.config.data_rank, self.config.deliver, [], load(micro)
        cut = loaded[0].cut
        count, spans, own = deal(size, cut or micro, rank)
        if cut:
            self.length_checks.note(index, cut, (own and loaded[0].measured) or [])
        for span, piece in zip(spans, loaded, strict=True):
            data = self._unpack(piece) if piece.warnings else piece.data
            place = cut.rows_of(span, piece.kept) if cut else span.start
            if cut and piece.filler:  # it holds another piece's samples
                place = cut.rows_of(span, [0] * piece.size)
            pieces.append(Piece(span.number, place, piece.size, piece.filler or not own, partial(deliver, data)))
        if len(pieces) * rank.world_size < count:
            pieces.append(filler_for(pieces[0]))
        return Batch(index, size, count, pieces, partial(self._from_pieces, index, size, load))

    def _unpack(self, piece: Collated) -> Any:
        for text in piece.warnings:
            self.config.world.warn(text)
        return piece.data

    def _slice(self, batch: Any, size: int, cut: Cut, spans: Sequence[Span]) -> list[Load]:
        deliver = self.config.deliver
        return [partial(deliver, batch if stop - start == size else cut(start, stop)) for _, start, stop in spans]


class ListSource(Source):
    """Nothing can be random here, so nothing is seeded."""

    def batches(self, epoch: int, start: int, micro: MicroBatchSize, saved: Any) -> Pass:
        if self.config.world.size > 1 and self.data:
            self.first_values = digest_values(self.data[0])
        index = start
        while index < len(self.data):  # it may grow meanwhile
            yield self._batch(index, micro())
            index += 1

    def _batch(self, index: int, micro: int | None) -> Batch:
        batch = self._from_collated(index, self.data[index], micro)
        if not batch.uncuttable:
            batch.recut = partial(self._batch, index)
        return batch

    def contents(self) -> list[str]:
        return digest_contents(self.data)
