"""What every kind of data offers the Feed, and the simplest kind: a list of ready batches."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from abreast.comm import World
from abreast.data.fingerprint import digest_values
from abreast.data.pieces import Batch, Load, MicroBatchSize, Share, Span, cut
from abreast.data.ready import Cut, Cutter


@dataclass(slots=True)
class Setting:
    world: World
    share: Share
    """The world's rank and size; (0, 1) for sharded data, whose batches are this rank's alone."""
    training: bool
    order_seed: int
    seed: int
    """For loading. It differs between ranks if the data is sharded."""
    cutter: Cutter
    deliver: Callable[[Any], Any]
    """Makes what a step gets of data that is kept: a copy on the device."""
    move: Callable[[Any], Any] | None
    """The same for data that is a copy already."""


class Source:
    reads_ahead = True
    """Whether a batch may be read before it is needed. A stream's saved position would be wrong."""
    first_indices: str | None = None
    first_values: str | None = None
    """Digests of how the newest pass began, where ranks could differ in that."""

    def __init__(self, data: Any, setting: Setting) -> None:
        self.data, self.setting = data, setting

    def batches(self, epoch: int, start: int, micro: MicroBatchSize, saved: Any) -> Generator[Batch, None, None]:
        """One pass. `saved` is what `state` returned at this very position, or None."""
        raise NotImplementedError

    def length(self) -> int | None:
        return length_of(self.data)

    def state(self) -> Any:
        return None

    def beginning(self) -> str | None:
        """The digest by which a replay can be seen to differ from the pass that it repeats."""
        return self.first_indices if self.reads_ahead else self.first_values

    def close(self) -> None: ...

    def cut_ready(self, index: int, batch: Any, micro_batch_size: int | None) -> Batch:
        size, part = self.setting.cutter.read(batch)
        return cut(index, size, partial(self._fetch_ready, batch, size, part), self.setting.share, micro_batch_size)

    def _fetch_ready(self, batch: Any, size: int, part: Cut, spans: Sequence[Span]) -> list[Load]:
        deliver = self.setting.deliver
        return [partial(deliver, batch if stop - start == size else part(start, stop)) for _, start, stop in spans]


class Listed(Source):
    """Nothing can be random here, so nothing is seeded."""

    def batches(self, epoch: int, start: int, micro: MicroBatchSize, saved: Any) -> Generator[Batch, None, None]:
        if self.setting.world.size > 1 and self.data:
            self.first_values = digest_values(self.data[0])
        for index in range(start, len(self.data)):
            yield self.cut_ready(index, self.data[index], micro())


def length_of(data: Any) -> int | None:
    try:
        return len(data)
    except (TypeError, NotImplementedError, OverflowError):
        return None
