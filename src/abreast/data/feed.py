"""The engine's view of any data: for each global batch, this rank's pieces."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Mapping
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SubsetRandomSampler

from abreast.comm import World, shares_process, taking_turns
from abreast.data.choosing import (
    check_data,
    empty,
    is_factory,
    is_one_shot,
    is_open_loader,
    one_shot,
    reads_stream,
    source_for,
    unwrapped,
)
from abreast.data.fingerprint import (
    IF_SHARDED,
    SPLIT,
    check_same_data,
    check_same_on_ranks,
    digest_indices,
    subset_indices,
)
from abreast.data.indexed import Indexed
from abreast.data.order import distributed_sampler
from abreast.data.pieces import Batch, MicroBatchSize, Piece, Share
from abreast.data.prefetch import Prefetcher
from abreast.data.read_ahead import ReadAhead
from abreast.data.ready import Cutter
from abreast.data.sharding import Union, padded
from abreast.data.source import Setting, length_of
from abreast.data.threads import in_turns
from abreast.data.transfer import copied
from abreast.errors import DataError
from abreast.rng import EVALUATION, RANK, derive

__all__ = ["Batch", "Feed", "Piece", "check_data", "check_same_data"]


class Feed:
    """All ranks make their feeds, and advance them, together."""

    def __init__(
        self, data: Any, world: World, *, seed: int, training: bool, move: Callable[[Any], Any] | None = None
    ) -> None:
        data, sharded, declared = unwrapped(data)
        if sharded and is_factory(data):
            data, _, inner = unwrapped(data(world))
            declared = declared or inner
        distributed = distributed_sampler(data, world) if isinstance(data, DataLoader) and not sharded else None
        # A DistributedSampler pads with repeated samples, so where each must count once it is undone.
        undone = not training and type(distributed) is DistributedSampler and is_open_loader(data)
        self._sharded = world.size > 1 and (sharded or (distributed is not None and not undone))
        self._uneven = world.size > 1 and sharded
        if not self._uneven:
            check_data(data)
        if self._sharded and training:
            world.warn(
                f"The data is already sharded ({'Sharded' if sharded else 'by a DistributedSampler'}), so the global "
                f"batch is the union of {world.size} ranks' batches, and the result depends on the number of processes."
            )

        seed = seed if training else derive(seed, EVALUATION)
        deliver = copied if move is None else partial(_delivered, move, world.device.type)
        self._prefetcher = Prefetcher(world.device, deliver) if world.device.type == "cuda" and move else None
        setting = Setting(
            world,
            Share(0, 1) if self._sharded else Share(world.rank, world.size),
            training,
            order_seed=seed,
            seed=derive(seed, RANK, world.rank) if self._sharded else seed,
            cutter=Cutter(declared),
            deliver=_as_kept if self._prefetcher else deliver,
            move=None if self._prefetcher else move,
        )
        self._source = source_for(data, setting, ready=declared is not None, distributed=distributed)
        self._union = Union(world, deliver) if self._sharded else None
        self._data, self._world = data, world
        self._open: list[Generator[Batch, None, None]] = []
        self._position: tuple[int, int] | None = None
        self._saved: Mapping[str, Any] = {}
        self._passes = 0
        self._ahead: ReadAhead | None = None
        # XLA starts on a step only at its end, so there is no work for the loading to overlap.
        self.reads_ahead = training and self._source.reads_ahead and world.device.type not in ("cpu", "xla")
        self.length = None if self._uneven else self._source.length()
        """Batches per epoch. For a stream this is only what it claims."""

    def batches(self, epoch: int, *, start: int = 0, micro_batch_size: MicroBatchSize) -> Iterator[Batch]:
        _close(self._open)
        source, world = self._source, self._world
        if self._passes and not self._uneven:
            self.length = source.length()
        state, beginning = self._saved_at(epoch, start)
        stages = self._open = [source.batches(epoch, start, micro_batch_size, state)]
        if self._prefetcher is not None:
            stages.append(self._prefetcher.batches(stages[-1]))
        if self.reads_ahead:
            self._ahead = ReadAhead(stages[-1], self._data, world, micro_batch_size)
            stages.append(self._ahead.batches())
        if self._union is not None:
            stages.append(padded(stages[-1]))
        if world.size > 1 and shares_process(world):
            stages.append(in_turns(stages[-1], world))
        if self._union is not None:
            stages.append(self._union.batches(stages[-1], start))
        return self._checked(stages, epoch, start, beginning if start else None)

    def read_ahead(self) -> None:
        """Loads the batch after the one that was given last, unless that has been done."""
        if self._ahead is not None:
            with taking_turns(self._world):
                self._ahead.load_next()

    def _checked(
        self, stages: list[Generator[Batch, None, None]], epoch: int, start: int, beginning: str | None
    ) -> Iterator[Batch]:
        last = stages[-1]
        try:
            batch = next(last, None)
            self._passes += 1
            if self._source.setting.share.ranks > 1 and (self._passes == 1 or self._source.first_indices):
                self._compare_beginnings()
            elif self._uneven and self._passes == 1:
                self._check_shards_differ()
            if beginning and self._source.beginning() not in (None, beginning):
                self._world.warn(
                    f"The data's order in epoch {epoch} is not the one that the run had, so the rest of this epoch may "
                    "repeat or miss samples. Let the order depend only on the global generators and on a "
                    "set_epoch(epoch) method, or give a stream state_dict and load_state_dict."
                )
            if batch is None and not start:
                spent = is_one_shot(self._data) and (epoch or self._passes > 1)
                raise one_shot(self._data) if spent else self._ran_dry(epoch)
            while batch is not None:
                self._position = epoch, batch.index + 1
                yield batch
                batch = next(last, None)
            self._position = epoch + 1, 0
        finally:
            _close(stages)

    def _ran_dry(self, epoch: int) -> DataError:
        if self._passes == 1:
            return empty(self._data)
        return DataError(
            f"The data yielded batches before, but is empty in epoch {epoch}. If it reads from a one-shot generator, "
            "make that generator inside __iter__, so that each epoch starts afresh."
        )

    def _compare_beginnings(self) -> None:
        source, world = self._source, self._world
        indices, values = zip(*world.all_gather_object((source.first_indices, source.first_values)), strict=True)
        if rank := next((k for k in range(world.size) if indices[k] != indices[0]), 0):
            raise DataError(
                f"The sampler's first indices differ between rank 0 and rank {rank}. Seed before splitting the data, "
                f"and let the sampler draw from the global generators or from one that it keeps. {IF_SHARDED}"
            )
        if rank := next((k for k in range(world.size) if values[k] != values[0]), 0):
            world.warn(
                f"The data's first values differ between rank 0 and rank {rank}, but each rank uses only its share of "
                f"each batch, so samples may be missed or repeated. Seed before making or splitting it. {IF_SHARDED}"
            )

    def _check_shards_differ(self) -> None:
        # An indexable dataset may well be the same everywhere, with a sampler or Subset that shards it.
        values = self._world.all_gather_object(None if isinstance(self._source, Indexed) else self._source.first_values)
        if values[0] is not None and len(set(values)) == 1:
            self._world.warn(
                "The data is declared Sharded, but every rank's first batch is the same. Remove Sharded, or give each "
                "rank its own part: Sharded(lambda world: batches[world.rank :: world.size])."
            )

    def fingerprint(self) -> dict[str, Any]:
        data = self._data
        if self._uneven:
            return {}
        if not isinstance(data, DataLoader):
            return {"number of batches": self.length}
        found = {
            "dataset length": length_of(data.dataset),
            "batch size": getattr(data.batch_sampler, "batch_size", None),
        }
        if type(data.sampler) is RandomSampler:
            found["shuffle"] = True
        groups = [*subset_indices(data.dataset)]
        if isinstance(data.sampler, SubsetRandomSampler):
            groups.append(data.sampler.indices)
        return {**found, SPLIT: digest_indices(groups)} if groups else found

    def check_ranks_agree(self) -> None:
        if self._world.size > 1 and not self._uneven:
            check_same_on_ranks(self._world.all_gather_object({**self.fingerprint(), "number of batches": self.length}))

    def state_dict(self) -> dict[str, Any]:
        if self._position is None:
            return dict(self._saved)
        state = [self._source.state(), self._source.beginning()]
        states = self._world.all_gather_object(state) if self._sharded else [state]
        if not self._sharded and not any(state):
            return {}
        return {"position": list(self._position), "workers": self._stream_workers(), "shards": states}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._saved, self._position = state, None

    def _saved_at(self, epoch: int, start: int) -> Any:
        """The source's state and the digest of its beginning, if they were saved at this position."""
        saved, self._saved = self._saved, {}
        if not saved or list(saved["position"]) != [epoch, start]:
            return None, None
        shards, workers = self._world.size if self._sharded else 1, self._stream_workers()
        if (len(saved["shards"]), saved["workers"]) == (shards, workers):
            return saved["shards"][self._world.rank if self._sharded else 0]
        if start:
            self._world.warn(
                f"The run read its data in {len(saved['shards'])} shard(s) with num_workers={saved['workers']}, and "
                f"now in {shards} with num_workers={workers}. The rest of epoch {epoch} may repeat or miss samples."
            )
        return None, None

    def _stream_workers(self) -> int:
        return self._data.num_workers if isinstance(self._data, DataLoader) and reads_stream(self._data) else 0

    def close(self) -> None:
        _close(self._open)
        self._source.close()


def _close(stages: list[Generator[Batch, None, None]]) -> None:
    for stage in reversed(stages):
        stage.close()


def _delivered(move: Callable[[Any], Any], kind: str, data: Any) -> Any:
    return move(copied(data, kind))


def _as_kept(data: Any) -> Any:
    return data
