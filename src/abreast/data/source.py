"""The base class of the readers behind a Feed, and the simplest one: that of a list of collated batches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from abreast.comm import World
from abreast.data.checks import length_of
from abreast.data.collated import Cut
from abreast.data.fingerprint import digest_values
from abreast.data.pieces import Batch, DataRank, Load, MicroBatchSize, Pass, Span, make_batch
from abreast.data.workers import WorkerPool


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


class Source:
    reads_ahead = True
    """Whether a batch may be read before it is needed. Not so for a stream, whose saved position would be wrong."""
    first_indices: str | None = None
    first_values: str | None = None
    """Digests of the first batch of the latest pass, where that could differ between ranks."""
    _workers: WorkerPool | None = None

    def __init__(self, data: Any, config: SourceConfig) -> None:
        self.data, self.config = data, config

    def batches(self, epoch: int, start: int, micro: MicroBatchSize, saved: Any) -> Pass:
        """One pass, from batch `start` on. `saved` is what `state` returned at this position, or None."""
        raise NotImplementedError

    def length(self) -> int | None:
        return length_of(self.data)

    def state(self) -> Any:
        return None

    def first_digest(self) -> str | None:
        """Saved in checkpoints, to detect that a replayed epoch differs from the original."""
        return self.first_indices if self.reads_ahead else self.first_values

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()
        self._workers = None

    def _from_collated(self, index: int, batch: Any, micro: int | None) -> Batch:
        size, cut = self.config.measure(batch)
        return make_batch(index, size, partial(self._slice, batch, size, cut), self.config.data_rank, micro)

    def _slice(self, batch: Any, size: int, cut: Cut, spans: Sequence[Span]) -> list[Load]:
        deliver = self.config.deliver
        return [partial(deliver, batch if stop - start == size else cut(start, stop)) for _, start, stop in spans]


class ListSource(Source):
    """Nothing can be random here, so nothing is seeded."""

    def batches(self, epoch: int, start: int, micro: MicroBatchSize, saved: Any) -> Pass:
        if self.config.world.size > 1 and self.data:
            self.first_values = digest_values(self.data[0])
        for index in range(start, len(self.data)):
            yield self._from_collated(index, self.data[index], micro())
