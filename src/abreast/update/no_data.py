"""Training with no data: one epoch that never ends, in which every batch is None."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import count, repeat
from typing import Any

from abreast import comm
from abreast.data.feed import Feed
from abreast.data.pieces import Batch, DataRank, Load, MicroBatchSize, Span, make_batch
from abreast.data.tokens import Tokens
from abreast.data.wrappers import Batches
from abreast.errors import SetupError
from abreast.update.runner import ModelRunner

FINGERPRINT = {"number of batches": "unlimited (it had no data)"}
AS_DATA = "To share out the work, pass the points as data: a list of batches, or a DataLoader."


class NoData(Batches):
    """Stands for the data that `fit` was not given. Any reader of data can take it, as `verify`'s plain loop does."""

    def __init__(self) -> None:
        super().__init__(_Nones(), size=_one)


class _Nones:
    def __iter__(self) -> Iterator[None]:
        return repeat(None)


def _one(batch: None) -> int:
    return 1


class NoDataFeed(Feed):
    """There is nothing to read, so a resume has nothing to replay."""

    def __init__(self, runner: ModelRunner) -> None:
        _check(runner)
        super().__init__([None], runner.mesh.data, seed=runner.state.seed, training=True)
        self._rank = DataRank(runner.mesh.data.rank, runner.mesh.data.size)
        self.length, self.reads_ahead = None, False

    def batches(self, epoch: int, *, start: int = 0, micro_batch_size: MicroBatchSize) -> Iterator[Batch]:
        return (batch_of_none(index, self._rank) for index in count(start))

    def fingerprint(self) -> dict[str, Any]:
        return dict(FINGERPRINT)


def batch_of_none(index: int, rank: DataRank) -> Batch:
    """It is one piece on any number of ranks, so its random numbers do not depend on that number."""
    return make_batch(index, 1, _fetch_none, rank, None)


def _fetch_none(spans: Sequence[Span]) -> list[Load]:
    return [lambda: None]


def _check(runner: ModelRunner) -> None:
    world, config, ranks = runner.world, runner.state.config, runner.mesh.data.size
    if ranks > 1 and comm.shares_process(world):
        raise SetupError(
            "With no data there is no batch to share out, and these replicas are threads that would draw each "
            f"other's random numbers. Use one device. {AS_DATA}"
        )
    if ranks > 1 and runner.strategy.replicated:  # a sharded model does gain memory
        world.warn(
            f"With no data there is no batch to share out, so {ranks} processes are no faster than one. {AS_DATA}"
        )
    size = config.micro_batch_size
    if size is not None and (isinstance(size, Tokens) or not config.bitwise):  # `bitwise` asks for a number
        world.warn(f"With no data there is no batch to cut, so micro_batch_size does nothing in training. {AS_DATA}")
