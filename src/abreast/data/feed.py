"""The engine's view of any data: for each global batch, this rank's pieces."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from abreast.comm import World, current, shares_process, taking_turns
from abreast.data import checks
from abreast.data.checks import WHOLE_LOADERS, check_data, is_loader, stream_in
from abreast.data.collated import Cut, Cutter, measure_declared
from abreast.data.fingerprint import (
    IF_SHARDED,
    check_same_data,
    check_same_on_ranks,
    digest_indices,
    digest_values,
    loader_fingerprint,
)
from abreast.data.graphs import was_stream, without_prefetcher
from abreast.data.hugging_face import is_hugging_face, shuffle_buffer_size
from abreast.data.indexed import IndexedSource
from abreast.data.one_process import knows_world_size
from abreast.data.pieces import Batch, DataRank, MicroBatchSize, Pass, Piece
from abreast.data.prefetch import CudaPrefetcher, ReadAhead
from abreast.data.samplers import copy_with, distributed_sampler, samplers_in
from abreast.data.sharding import ShardMerger, pad_with_empty
from abreast.data.source import ListSource, Source, SourceConfig
from abreast.data.streams import Stream, StreamSource, WorkerStreamSource
from abreast.data.subclasses import SubclassSource, draws_indices
from abreast.data.threads import in_turns
from abreast.data.tokens import NEEDS_SAMPLES, USE_FUNCTION, Tokens
from abreast.data.transfer import copy_batch
from abreast.data.workers import identity
from abreast.data.wrappers import Batches, Sharded, resumes_quickly, unwrap
from abreast.data.zip_source import ZipSource
from abreast.data.zipped import Zip, as_zip, members_of, name_of
from abreast.errors import DataError
from abreast.rng import EVALUATION, ORDER, RANK, derive

__all__ = ["Batch", "Feed", "Piece", "check_data", "check_same_data"]
AS_STREAM = "read as a stream"


class Feed:
    """Yields this rank's pieces of each global batch. All ranks create and advance their feeds together.

    A Source reads the data. Around it come, where they apply: the copy to a CUDA device, reading ahead, taking turns
    between threads, and merging the ranks' shards. `move` puts a piece on the device.
    """

    def __init__(
        self,
        data: Any,
        world: World,
        *,
        seed: int,
        training: bool,
        move: Callable[[Any], Any] | None = None,
        as_stream: bool = False,
    ) -> None:
        """`as_stream`: whether torch-geometric's loaders are iterated over, and not read by their options."""
        self._reopen = partial(Feed, data, world, seed=seed, training=training, move=move, as_stream=True)
        quick, (data, sharded, declared) = resumes_quickly(data), unwrap(data, keep_prefetcher=True)
        if sharded and checks.is_factory(data):
            made = data(world)
            data, _, inner = unwrap(made, keep_prefetcher=True)
            declared, quick = declared or inner, quick or resumes_quickly(made)
        self._as_stream, self._was_stream = as_stream, was_stream(data)
        data = data if as_stream else without_prefetcher(data)
        if quick:
            checks.check_quick_resume(data)
        if training and not sharded and declared is None:
            data = as_zip(data)
        if isinstance(data, Zip):
            check_data(Sharded(data) if sharded else data, training=training)
        zipped = isinstance(data, Zip) and declared is None
        distributed = distributed_sampler(data, world) if isinstance(data, DataLoader) and not sharded else None
        # A DistributedSampler pads with repeated samples, so for evaluation, where each must count once, it is undone.
        undone = not training and type(distributed) is DistributedSampler and checks.is_open_loader(data)
        self._sharded = world.size > 1 and (sharded or (distributed is not None and not undone))
        self._declared_sharded = world.size > 1 and sharded
        if not self._declared_sharded:
            check_data(data, training=training)

        seed = seed if training else derive(seed, EVALUATION)
        deliver = copy_batch if move is None else partial(_copy_and_move, move, world.device.type)
        self._prefetcher = CudaPrefetcher(world.device, deliver) if world.device.type == "cuda" and move else None
        config = SourceConfig(
            world,
            DataRank(world.rank, world.size),
            training,
            sampler_seed=seed,
            seed=seed,
            measure=_measure(world, declared),
            deliver=identity if self._prefetcher else deliver,
            move=None if self._prefetcher else move,
            quick_resume=quick,
        )
        make_source = partial(
            _make_source, data, collated=declared is not None, distributed=distributed, as_stream=as_stream
        )
        how, begun = "Sharded" if sharded else "by a DistributedSampler", None
        if not (sharded or zipped) and distributed is None and _is_stream(data) and _has_ranks(world):
            # A stream that asks for its rank as it is read is told that it is alone. One that was told earlier may
            # have taken its share already.
            if shares_process(world) or not any(world.all_gather_object(knows_world_size(data, world.size))):
                config.hide_ranks = True
            elif world.size > 1:
                probe: Any = make_source(config)
                self._sharded = self._declared_sharded = len(set(world.all_gather_object(probe.peek(0)))) > 1
                how, begun = "the stream takes its rank's share", getattr(probe, "begun", None)
        if self._sharded:
            config = replace(config, data_rank=DataRank(0, 1), seed=derive(seed, RANK, world.rank))
        if self._sharded and training:
            world.warn(
                f"The data is already sharded ({how}), so the global batch is the union of {world.size} ranks' "
                "batches, and the result depends on the number of processes."
            )
        self._source = _zip_source(data, config) if zipped else make_source(config)
        if isinstance(self._source, StreamSource):
            self._source.begun = begun
        self._merger = ShardMerger(world, deliver) if self._sharded else None
        self._data, self._world = data, world
        self.may_change = False
        """Whether the user's code runs between two steps, where it may change the data."""
        self._stages: list[Pass] = []
        self._position: tuple[int, int] | None = None
        self._saved: Mapping[str, Any] = {}
        self._known: dict[int, Mapping[str, Any]] = {}
        """For the last two epochs, the latest `state_dict` that was taken or loaded."""
        self._passes = 0
        self._ahead: ReadAhead | None = None
        # XLA runs a step only once it is fully traced, so loading would overlap nothing.
        self.reads_ahead = training and self._source.reads_ahead and world.device.type in ("cuda", "mps", "xpu")
        self.length = None if self._declared_sharded else self._source.length()
        """Batches per epoch. For a stream this is only what it claims."""

    def batches(self, epoch: int, *, start: int = 0, micro_batch_size: MicroBatchSize) -> Iterator[Batch]:
        """One epoch, from batch `start` on. It closes the previous pass."""
        _close(self._stages)
        source, world = self._source, self._world
        if tokens := size if isinstance(size := micro_batch_size(), Tokens) else None:
            self._check_tokens(tokens)
        if self._passes and not self._declared_sharded:
            self.length = source.length()
        source.saved_batch = self._saved.get("taken at", start)
        state, digest = self._saved_at(epoch, start)
        if buffered := shuffle_buffer_size(stream_in(self._data)):
            state = self._state_of_shuffled(state, buffered, epoch, start)
        source.saved_digest = digest if start else None
        stages = self._stages = [source.batches(epoch, start, micro_batch_size, state)]
        if self._prefetcher is not None:
            stages.append(self._prefetcher.batches(stages[-1]))
        if self.reads_ahead:
            self._ahead = ReadAhead(stages[-1], self._data, world, micro_batch_size, self.may_change)
            stages.append(self._ahead.batches())
        if self._merger is not None:
            stages.append(pad_with_empty(stages[-1]))
        if world.size > 1 and shares_process(world):
            stages.append(in_turns(stages[-1], world))
        if self._merger is not None:
            stages.append(self._merger.batches(stages[-1], start))
        return self._checked(stages, epoch, start, digest if start and not source.goes_on else None, tokens)

    @property
    def by_sample(self) -> bool:
        """Whether a batch is cut before it is collated."""
        return self._source.by_sample

    def _check_tokens(self, tokens: Tokens) -> None:
        if isinstance(self._source, ZipSource):
            raise DataError("Tokens cannot cut the batches of a Zip. Give micro_batch_size a number of samples.")
        if not self.by_sample:
            raise DataError(NEEDS_SAMPLES)
        if not callable(tokens.lengths) and checks.reads_stream(self._data):
            raise DataError(f"A stream has no indices to look up in a sequence of lengths. {USE_FUNCTION}")

    def _state_of_shuffled(self, state: Any, buffered: int, epoch: int, start: int) -> Any:
        """What a stream with a shuffle buffer goes on from: its `state` if the user has asked for that, else None."""
        taken_at, quick, world = self._source.saved_batch, self._source.config.quick_resume, self._world
        if state is None or not taken_at:
            if quick and start:
                world.warn(
                    f"The run has no state of its stream in epoch {epoch}, so despite QuickResume the first {start} "
                    "batches are read again. Checkpoints from now on have one."
                )
            return None
        if not quick:
            world.warn(
                f"The run was saved with QuickResume, and goes on without: epoch {epoch} is read again up to batch "
                f"{start}. If a resume has skipped samples earlier in this epoch, as many may now come twice."
            )
            return None
        each = " in each loader worker" if self._stream_workers() else ""
        world.warn(
            f"QuickResume: the stream goes on from its state at batch {taken_at} of epoch {epoch}, with an empty "
            f"shuffle buffer. This epoch skips the samples that were in it (up to about {buffered}{each}) and may "
            "repeat up to as many, and the rest come in another order than in an unbroken run. Without QuickResume a "
            "resume is exact."
        )
        return state

    def read_ahead(self) -> None:
        """Loads the next batch now, unless it is loaded already."""
        if self._ahead is not None:
            with taking_turns(self._world):
                self._ahead.load_next()

    def _checked(
        self, stages: list[Pass], epoch: int, start: int, digest: str | None, tokens: Tokens | None
    ) -> Iterator[Batch]:
        """Yields from the last stage, checks the first batch, and tracks the position."""
        last = stages[-1]
        try:
            batch = next(last, None)
            self._passes += 1
            if self._source.config.data_rank.world_size > 1 and (self._passes == 1 or self._source.first_indices):
                self._check_first_batches_agree()
            elif self._declared_sharded and self._passes == 1:
                self._check_shards_differ()
            if digest and self._source.first_digest() not in (None, digest):
                self._world.warn(
                    f"The data's order in epoch {epoch} is not the one that the run had, so the rest of this epoch may "
                    "repeat or miss samples. Let the order depend only on the global generators and on a "
                    "set_epoch(epoch) method, or give a stream state_dict and load_state_dict."
                )
            if batch is None and not start:
                used_up = checks.is_one_shot(self._data) and (epoch or self._passes > 1)
                raise checks.one_shot_error(self._data) if used_up else self._empty_error(epoch)
            while batch is not None:
                if tokens:
                    self._source.length_checks.check(batch.index, tokens)
                self._position = epoch, batch.index + 1
                yield batch
                batch = next(last, None)
            self._position = epoch + 1, 0
        finally:
            _close(stages)

    def _empty_error(self, epoch: int) -> DataError:
        if self._passes == 1:
            return checks.empty_error(self._data)
        return DataError(
            f"The data yielded batches before, but is empty in epoch {epoch}. If it reads from a one-shot generator, "
            "make that generator inside __iter__, so that each epoch starts afresh."
        )

    def _check_first_batches_agree(self) -> None:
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
        digest = None if isinstance(self._source, IndexedSource) else self._source.first_values
        values = self._world.all_gather_object(digest)
        unseen = (None, digest_values(None), digest_values([None]))  # a digest does not look into objects
        if values[0] not in unseen and len(set(values)) == 1:
            self._world.warn(
                "The data is declared Sharded, but every rank's first batch is the same. Remove Sharded, or give each "
                "rank its own part: Sharded(lambda world: batches[world.rank :: world.size])."
            )

    def as_saved(self, saved: dict[str, Any], first_release: bool) -> tuple[Feed, dict[str, Any]]:
        """Collective. The feed that goes on with a run of the fingerprint `saved`, and that fingerprint in its terms.

        The first release read torch-geometric's loaders as streams, which are shuffled under other seeds. A run that
        it began keeps to that.
        """
        if not (self._was_stream and (first_release or AS_STREAM in saved)):
            return self, saved
        feed, marked = self._reopen(), {**saved, AS_STREAM: True}
        fits = feed.fingerprint() == marked
        (self if fits else feed).close()
        feed.may_change = self.may_change
        return (feed, marked) if fits else (self, saved)

    def fingerprint(self) -> dict[str, Any]:
        return {**self._fingerprint(), AS_STREAM: True} if self._as_stream else self._fingerprint()

    def _fingerprint(self) -> dict[str, Any]:
        if self._declared_sharded:
            return {}
        if not isinstance(self._source, ZipSource):
            return _fingerprint(self._source, self.length)
        members = {name_of(member.keys): member.source for member in self._source.members}
        found: dict[str, Any] = {"a Zip of the loaders": list(members), "until": self._data.until}
        for name, source in members.items():
            found |= {f"{key} in {name!r}": value for key, value in _fingerprint(source, source.length()).items()}
        return found

    def contents(self) -> list[str]:
        return self._source.contents()

    def is_other_stream(self, epoch: int, position: Mapping[str, Any], replaced: bool) -> bool:
        """Whether this rank's stream is not the one of which `state_dict` returned `position`."""
        shards = self._world.size if self._sharded else 1
        if not position or (len(position["shards"]), position["workers"]) != (shards, self._stream_workers()):
            return False
        if shares_process(self._world) and not self._world.is_main:  # the threads may share one stream
            return False
        _, digest = position["shards"][self._world.rank if self._sharded else 0]
        return self._source.is_other_stream(epoch, digest, replaced)

    def traits(self) -> dict[str, Any]:
        """What tells data apart beside `fingerprint` and `contents`, but does not keep a run from resuming."""
        parts = self._parts()
        loaders = [data for data in parts if is_loader(data)]
        weights = [getattr(sampler, "weights", None) for loader in loaders for sampler in samplers_in(loader)]
        return {
            "shards": self._world.size if self._sharded else 1,
            "kind": " ".join(type(data.dataset if is_loader(data) else data).__name__ for data in parts),
            "mix": digest_indices([each for each in weights if each is not None]),
        }

    def begins_alike(self, epoch: int, position: Mapping[str, Any], first: bool) -> bool | None:
        """Whether a stream begins `epoch` as the one of `position` did, or None if that cannot be told.

        `first`: it was that stream's first epoch, whose beginning cannot have depended on an earlier one's state.
        """
        if not any(map(_is_stream, self._parts())) or not position or position["workers"] != self._stream_workers():
            return None
        if self.is_other_stream(epoch, position, replaced=first):
            return False
        state, digest = position["shards"][0]
        return True if digest and (first or state is None or is_hugging_face(stream_in(self._data))) else None

    def note_resume(self) -> None:
        """Says, before the first pass, that the run goes on from a checkpoint."""
        self._source.config.resumed = True

    def note_ordered(self, ordered: bool) -> None:
        """Says, before a pass, whether the order of a batch's samples shows in its result."""
        if ordered != self._source.config.ordered:
            self.close()  # persistent workers would not learn of it
            self._source.config.ordered = ordered

    def check_ranks_agree(self) -> None:
        if self._world.size > 1 and not self._declared_sharded:
            check_same_on_ranks(self._world.all_gather_object({**self.fingerprint(), "number of batches": self.length}))

    def state_dict(self) -> dict[str, Any]:
        if self._position is None:
            return dict(self._saved)
        state = [self._source.state(), self._source.first_digest()]
        states = self._world.all_gather_object(state) if self._sharded else [state]
        if not self._sharded and not any(state):
            return {}
        return self._know({"position": list(self._position), "workers": self._stream_workers(), "shards": states})

    def note_epoch_end(self) -> None:
        """A stream's next epoch may depend on its state, which `earlier_state_dict` must then know."""
        if not self._source.reads_ahead:
            self.state_dict()

    def earlier_state_dict(self, epoch: int, batch: int) -> dict[str, Any]:
        """For a position that the data may have passed. A stream reads on to there from its last known state."""
        known = self._known.get(epoch)
        if known is not None and known["position"][1] > batch:
            known = None
        shards = known["shards"] if known else [[None, None]] * (self._world.size if self._sharded else 1)
        if not self._sharded and self._position is not None and batch:
            shards = [[shards[0][0], self._source.first_digest()]]
        taken_at = known.get("taken at", known["position"][1]) if known else 0
        workers = known["workers"] if known else self._stream_workers()
        return {"position": [epoch, batch], "taken at": taken_at, "workers": workers, "shards": shards}

    def _know(self, state: dict[str, Any]) -> dict[str, Any]:
        epoch = state["position"][0]
        self._known = {key: value for key, value in self._known.items() if key == epoch - 1} | {epoch: state}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._saved, self._position = self._know(dict(state)) if state else {}, None

    def _saved_at(self, epoch: int, start: int) -> tuple[Any, str | None]:
        """The source's state and the digest of its first batch, if they were saved at this position."""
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

    def _parts(self) -> list[Any]:
        """The data, or the loaders of a Zip."""
        source = self._source
        return [member.source.data for member in source.members] if isinstance(source, ZipSource) else [self._data]

    def _stream_workers(self) -> int | list[int]:
        parts = self._parts()
        counts = [data.num_workers if is_loader(data) and checks.reads_stream(data) else 0 for data in parts]
        return counts if len(counts) > 1 else counts[0]

    def close(self) -> None:
        _close(self._stages)
        self._source.close()


def _is_stream(data: Any) -> bool:
    return type(data) not in (list, tuple) and (not checks.is_open_loader(data) or checks.reads_stream(data))


def _has_ranks(world: World) -> bool:
    """Whether a stream could learn of other processes, which under tensor parallelism are not in `world`."""
    return max(world.size, (current() or world).size) > 1


def _measure(world: World, declared: Batches | None) -> Callable[[Any], tuple[int, Cut]]:
    return Cutter(world.warn).measure if declared is None else partial(measure_declared, declared)


def _fingerprint(source: Source, length: int | None) -> dict[str, Any]:
    # A subclass that skips DataLoader's `__init__` may still set these.
    if not isinstance(source.data, DataLoader) or not all(
        hasattr(source.data, name) for name in ("dataset", "sampler", "batch_sampler")
    ):
        return {"number of batches": length}
    with source.view:
        return loader_fingerprint(source.data)


def _close(stages: list[Pass]) -> None:
    for stage in reversed(stages):
        stage.close()


def _copy_and_move(move: Callable[[Any], Any], device_type: str, data: Any) -> Any:
    return move(copy_batch(data, device_type))


def _zip_source(zipped: Zip, config: SourceConfig) -> ZipSource:
    world, sources = config.world, {}
    for k, (keys, member) in enumerate(members_of(zipped).items()):
        data, _, declared = unwrap(member)
        hides = _is_stream(data) and _has_ranks(world)
        sharded = isinstance(data, DataLoader) and distributed_sampler(data, world) is not None
        if sharded or (hides and world.size > 1 and knows_world_size(data, world.size)):
            how = "has a DistributedSampler" if sharded else "is a stream that takes its rank's share"
            raise DataError(f"The loader {name_of(keys)!r} of the Zip {how}. {WHOLE_LOADERS}")
        seed = derive(config.seed, ORDER, -1, k) if k else config.seed  # or loaders of one length would shuffle alike
        own = replace(config, seed=seed, sampler_seed=seed, measure=_measure(world, declared), hide_ranks=hides)
        sources[keys] = _make_source(data, own, collated=declared is not None, distributed=None)
    return ZipSource(zipped, config, sources)


def _make_source(
    data: Any, config: SourceConfig, *, collated: bool, distributed: Any, as_stream: bool = False
) -> Source:
    """`collated`: the user counts and cuts the batches. `distributed`: the loader's DistributedSampler, if any."""
    world = config.world
    if type(data) is list or type(data) is tuple:
        return ListSource(data, config)
    if as_stream or not checks.is_open_loader(data):
        if distributed is not None and len(set(world.all_gather_object(distributed.rank))) < world.size:
            raise DataError(
                "Several ranks have a DistributedSampler of one rank. Remove it: abreast shares out batches."
            )
        stream = Stream.of_batches(data, config)
        if draws_indices(data) and not collated:
            return SubclassSource(data, config, stream)
        return StreamSource(data, config, stream, by_sample=False)
    if data.num_workers and not data.in_order:
        world.warn("The loader has in_order=False, but its batches are taken in order: the result depends on it.")
    by_sample = data.batch_sampler is not None and not collated
    if isinstance(data.dataset, IterableDataset):
        if data.num_workers:
            return WorkerStreamSource(data, config, by_sample=by_sample)
        return StreamSource(data, config, Stream.of(data, config), by_sample=by_sample)
    sampler = data.sampler if data.batch_sampler is None else data.batch_sampler
    if distributed is not None and config.data_rank.world_size > 1:  # undo its sharding
        samples = len(distributed.dataset)
        sampler = copy_with(sampler, distributed, num_replicas=1, rank=0, num_samples=samples, total_size=samples)
        if type(sampler) is BatchSampler:
            sampler.batch_size *= world.size
    elif distributed is not None and distributed.rank != world.rank:  # the caller's loader was sent to every rank
        sampler = copy_with(sampler, distributed, rank=world.rank)
    return IndexedSource(data, config, sampler, by_index=by_sample)
