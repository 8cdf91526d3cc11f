"""Reading a `Zip`. Each loader has a source of its own, and their batches are cut once all their sizes are known."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from abreast.data.checks import is_loader, length_of
from abreast.data.pieces import Batch, GivenCut, MicroBatchSize, Pass, Piece, Span, Undecided, all_spans
from abreast.data.samplers import Taken, pass_number, samplers_in
from abreast.data.source import Source, SourceConfig
from abreast.data.zipped import Keys, Zip, assemble, empty_member_error, name_of
from abreast.errors import AbreastWarning, DataError
from abreast.rng import GENERATORS, generator_state, set_generator_state

UNEVEN = (
    "{}, so the pieces do not hold the loaders' samples in one proportion, and a sum of their mean losses depends on "
    "the cut. Return abreast.BatchLoss(fn, *values), whose function takes each mean over the whole batch."
)
OR_EVEN_SIZES = " Or give the loaders drop_last=True, and batch sizes that are multiples of the number of pieces."


def joint_spans(sizes: Sequence[int], micro: int | None, ranks: int) -> list[list[Span]]:
    """Each batch's spans. There are equally many of each, none is empty, and they are in one proportion if possible."""
    count = min(*sizes, ranks if micro is None else -(-max(sizes) // micro))
    units = math.gcd(*sizes)  # 8 and 4 samples are 4 units of 2 and 1
    fitting = units if micro is None else micro // (max(sizes) // units)
    if units < count or not fitting:
        return [all_spans(size, count) for size in sizes]
    spans = all_spans(units, max(count, -(-units // fitting)))
    return [[Span(k, start * size // units, stop * size // units) for k, start, stop in spans] for size in sizes]


class Member:
    """One loader's passes within an epoch."""

    def __init__(self, keys: Keys, source: Source, shared: Sequence[Any]) -> None:
        """`shared` are the generators that this loader's samplers may have in common with another's."""
        self.keys, self.source, self._shared = keys, source, shared
        self._shared_states: list[Any] = []
        self._pass: Pass | None = None
        self._epoch = self._lap = self._read = self._skip = 0
        """`_read` counts the batches of this pass, and `_skip` those that a resume has yet to leave out."""
        self.step = 0
        """How many batches it has given in this epoch, skipped ones included."""
        self.digest: str | None = None
        """Of the epoch's first batch."""
        self.size = 1
        """Of its last batch."""
        self.mark: dict[str, Any] | None = None
        """A stream's state before it was last read. Some streams take up a loaded state only when they are read, so
        a resume reads that batch again. Else the state of a pass that the Zip cut short would leak into the next.
        For that reason there is none before the first batch of a pass, except of the very first."""

    def begin(self, epoch: int, start: int, cut: Undecided, mark: Mapping[str, Any] | None, again: bool) -> None:
        """Goes to the epoch's batch `start`. `again`: whether the loader starts again when it ends."""
        self._cut, self._saved, self._skip = cut, None, 0
        if mark is not None and mark["epoch"] < epoch:
            self._go_to(mark)
            self.next()
            for earlier in range(mark["epoch"] + 1, epoch):  # each took one batch, or it would have left a mark
                self._rewind(earlier)
                self.next()
        self._rewind(epoch)
        if mark is not None and mark["epoch"] == epoch:
            self._go_to(mark)
        if self.step < start:  # up to and with the batch before `start`, so that it stands as in the unbroken run
            self._skip = start - 1 - self.step
            if self.next() is None and again:
                self.again()

    def _rewind(self, epoch: int) -> None:
        self.close()
        self._epoch, self._lap, self._read, self.step, self.digest = epoch, 0, 0, 0, None

    def _go_to(self, mark: Mapping[str, Any]) -> None:
        self.mark, self._saved, self.digest, self._skip = dict(mark), mark["state"], mark["digest"], 0
        self._epoch, self._lap, self._read, self.step = (mark[key] for key in ("epoch", "lap", "read", "step"))

    def next(self) -> Batch | None:
        """The next batch of this pass, not yet cut, or None at its end."""
        source = self.source
        if self._pass is None:
            if self.mark is None:
                self._set_mark(source.unread_state())
            jump = self._skip if source.reads_ahead else 0  # such a source skips without loading
            source.saved_batch, source.saved_digest = self._read, None
            self._pass = source.batches(
                pass_number(self._epoch, self._lap), self._read + jump, lambda: self._cut, self._saved
            )
            self._saved, batch = None, self._take()
            self._passed(min(jump, source.pass_length()) if jump and batch is None else jump)
            if not self._lap:
                self.digest = self.digest or source.first_digest()
        else:
            batch = self._take_marked()
        while batch is not None and self._skip:
            self._passed(1)
            batch = self._take_marked()
        if batch is not None:
            self._read, self.step, self.size = self._read + 1, self.step + 1, batch.size
        elif not self._read:
            raise empty_member_error(self.keys)
        return batch

    def _passed(self, count: int) -> None:
        self._read, self.step, self._skip = self._read + count, self.step + count, self._skip - count

    def _take_marked(self) -> Batch | None:
        self._set_mark(self.source.state())
        return self._take()

    def _set_mark(self, state: Any) -> None:
        if state is not None:
            place = {"epoch": self._epoch, "lap": self._lap, "read": self._read, "step": self.step}
            self.mark = {**place, "state": state, "digest": self.digest}

    def _take(self) -> Batch | None:
        assert self._pass is not None
        with self._own_draws():
            return next(self._pass, None)

    @contextmanager
    def _own_draws(self) -> Iterator[None]:
        """Each loader draws from a shared generator as if it were its own, or its order would depend on the others."""
        outside = list(map(generator_state, self._shared))
        for generator, state in zip(self._shared, self._shared_states, strict=False):
            set_generator_state(generator, state)
        try:
            yield
        finally:
            self._shared_states = list(map(generator_state, self._shared))
            for generator, state in zip(self._shared, outside, strict=True):
                set_generator_state(generator, state)

    @property
    def has_ended_once(self) -> bool:
        return self._lap > 0

    def again(self) -> Batch:
        """Starts the next pass, and returns its first batch."""
        while True:
            self.close()
            self._lap, self._read = self._lap + 1, 0
            if (batch := self.next()) is not None:
                return batch

    def expected_size(self, step: int) -> int:
        """The size of the epoch's batch `step`, as far as it can be told without reading."""
        loader = self.source.data
        if not is_loader(loader) or loader.batch_size is None:
            return self.size
        samples = length_of(loader.sampler)
        if loader.drop_last or not samples:
            return loader.batch_size
        return min(loader.batch_size, samples - step % -(-samples // loader.batch_size) * loader.batch_size)

    def first_step_of_pass(self) -> int:
        return self.step - self._read

    def close(self) -> None:
        if self._pass is not None:
            with self._own_draws():
                self._pass.close()
        self._pass = None


class ZipSource(Source):
    reads_ahead = False

    def __init__(self, data: Zip, config: SourceConfig, sources: Mapping[Keys, Source]) -> None:
        super().__init__(data, config)
        generators = [_generators_of(source.data) for source in sources.values()]
        self.members = [
            Member(keys, source, [each for each in own if sum(each in found for found in generators) > 1])
            for (keys, source), own in zip(sources.items(), generators, strict=True)
        ]
        self._steps: list[int] | None = None
        """How many batches each loader gave in the last epoch that ended."""
        self._warned: set[str] = set()
        for k, member in enumerate(self.members):
            member.source.config.expected_cut = partial(self._expected_cut, k)
            member.source.config.taken_per_epoch = partial(self._taken_per_epoch, k)
        self._warn_if_paired(generators)

    def _warn_if_paired(self, generators: Sequence[list[Any]]) -> None:
        seen: dict[tuple[str, int | None], tuple[Any, Member]] = {}
        for member, own in zip(self.members, generators, strict=True):
            for generator in own:
                key = repr(generator_state(generator)), length_of(member.source.data.dataset)
                first, other = seen.setdefault(key, (generator, member))
                if first is not generator and other is not member:
                    self.config.world.warn(
                        f"The loaders {name_of(other.keys)!r} and {name_of(member.keys)!r} have generators with one "
                        "seed, but Zip shuffles each in another order. If their samples belong together, give one "
                        "loader a torch.utils.data.StackDataset of both. If not, give them different seeds."
                    )

    def length(self) -> int | None:
        lengths: list[Any] = [member.source.length() for member in self.members]
        return None if None in lengths else (max if self.data.until == "longest" else min)(lengths)

    def contents(self) -> list[str]:
        return [digest for member in self.members for digest in member.source.contents()]

    def state(self) -> Any:
        return {"steps": self._steps, "marks": [member.mark for member in self.members]}

    def first_digest(self) -> str | None:
        return _joined([member.digest for member in self.members])

    def is_other_stream(self, epoch: int, digest: str | None, replaced: bool) -> bool:
        pairs = zip(self.members, digest.split("/") if digest else (), strict=False)
        return any(member.source.is_other_stream(epoch, own or None, replaced) for member, own in pairs)

    def close(self) -> None:
        for member in self.members:
            member.close()
            member.source.close()

    def batches(self, epoch: int, start: int, micro: MicroBatchSize, saved: Any) -> Pass:
        members, self._micro = self.members, micro
        self._steps = saved["steps"] if saved else self._steps
        cut = Undecided(whole=self.config.world.size == 1 and micro() is None)
        try:
            for member, mark in zip(members, saved["marks"] if saved else [None] * len(members), strict=True):
                member.source.config.resumed = self.config.resumed
                member.begin(epoch, start, cut, mark, again=self.data.until == "longest")
            index = start
            while (parts := self._next_parts()) is not None:
                if index == start:
                    self.first_indices = _joined([member.source.first_indices for member in members])
                    self.first_values = _joined([member.source.first_values for member in members])
                yield self._batch(index, parts, micro())
                index += 1
            self._steps = [member.step for member in members]
        finally:
            for member in members:
                member.close()

    def _next_parts(self) -> list[Batch] | None:
        parts = []
        for member in self.members:
            parts.append(part := member.next())
            if part is None and self.data.until == "shortest":
                return None
        if all(part is None or member.has_ended_once for member, part in zip(self.members, parts, strict=True)):
            return None
        return [part or member.again() for member, part in zip(self.members, parts, strict=True)]

    def _batch(self, index: int, parts: Sequence[Batch], micro: int | None) -> Batch:
        sizes, ranks = [part.size for part in parts], self.config.data_rank.world_size
        spans = joint_spans(sizes, micro, ranks)
        cut = [part.recut(GivenCut(tuple(own), micro is None)) for part, own in zip(parts, spans, strict=True)]
        if len({batch.count for batch in cut}) > 1:  # one of them cannot be cut, and has said so
            spans = joint_spans(sizes, None, 1)
            cut = [part.recut(GivenCut(tuple(own), False)) for part, own in zip(parts, spans, strict=True)]
        count, largest = len(spans[0]), max(stop - start for own in spans for _, start, stop in own)
        if count == min(sizes) < max(sizes):
            self._check_enough_pieces(index, self.members[sizes.index(count)], largest, micro)
        pieces = [self._piece(index, own) for own in zip(*(batch.pieces for batch in cut), strict=True)]
        batch = Batch(index, sizes[0], count, pieces, partial(self._smaller, index, parts, largest), largest)
        if count > 1:
            batch.warn_of_means = self._doubt(sizes, spans, cut)
        return batch

    def _check_enough_pieces(self, index: int, smallest: Member, largest: int, micro: int | None) -> None:
        """For a batch with as many pieces as one loader has samples. A short last batch may well leave ranks idle."""
        if micro is not None and largest > micro:
            effect = f"a piece has {largest} samples of another, more than micro_batch_size={micro}"
        elif micro is None and not index and smallest.size < self.config.data_rank.world_size:
            effect = "some processes are idle"
        else:
            return
        self._warn_once(
            "few",
            f"A batch of the loader {name_of(smallest.keys)!r} has only {smallest.size} sample(s), and each piece "
            f"needs one from every loader, so {effect}. Give that loader a larger batch_size, or drop_last=True.",
        )

    def _smaller(self, index: int, parts: Sequence[Batch], before: int, micro: int | None) -> Batch:
        batch = self._batch(index, parts, micro)
        if batch.largest >= before:
            raise torch.OutOfMemoryError(
                "Memory ran out, and the pieces cannot be smaller, since each needs a sample from every loader of the "
                "Zip. Give the loaders batch sizes that are nearer to each other, and drop_last=True."
            )
        return batch

    def _piece(self, index: int, parts: Sequence[Piece]) -> Piece:
        first = parts[0]
        if len({part.filler for part in parts}) > 1:
            name = next(name_of(member.keys) for member, part in zip(self.members, parts, strict=True) if part.filler)
            raise DataError(
                f"The collate function of the loader {name!r} has dropped every sample of a piece, but each piece of a "
                "Zip needs one from every loader. To collate that loader's batches whole and cut them afterwards, put "
                "abreast.data.Batches(loader, size=..., cut=...) in its place."
            )
        return Piece(first.number, first.place, first.size, first.filler, partial(self._load, index, parts))

    def _load(self, index: int, parts: Sequence[Piece]) -> Any:
        loaded = {member.keys: part.load() for member, part in zip(self.members, parts, strict=True)}
        return assemble(self.data, index, loaded)

    def _doubt(self, sizes: list[int], spans: list[list[Span]], cut: list[Batch]) -> Callable[[], None] | None:
        """The warning for a step that adds the loaders' mean losses, if its result would depend on this cut."""
        counts = [[stop - start for _, start, stop in own] for own in spans]
        for size, own in zip(sizes[1:], counts[1:], strict=True):
            if any(mine * sizes[0] != first * size for mine, first in zip(own, counts[0], strict=True)):
                cause = f"The Zip's batches of {' and '.join(map(str, sizes))} samples are cut into {len(own)} pieces"
                return partial(self._warn_once, "uneven", UNEVEN.format(cause) + OR_EVEN_SIZES)
        for batch, own in zip(cut, counts, strict=True) if len(cut) > 1 else ():
            if any(not piece.filler and piece.size != own[piece.number] for piece in batch.pieces):
                text = UNEVEN.format("A collate function in the Zip drops samples")
                return partial(self._warn_once, "uneven", text, only_here=True)
        return None

    def _warn_once(self, kind: str, text: str, only_here: bool = False) -> None:
        """`only_here`: the main rank may not know of it."""
        if kind in self._warned:
            return
        self._warned.add(kind)
        if only_here:
            warnings.warn(text, AbreastWarning, stacklevel=2)
        else:
            self.config.world.warn(text)

    def _expected_cut(self, k: int, index: int, size: int) -> GivenCut:
        """For loader workers, which load batch `index` of loader `k`'s pass before the others' sizes are known."""
        step, micro = self.members[k].first_step_of_pass() + index, self._micro()
        sizes = [max(size, 1) if j == k else member.expected_size(step) for j, member in enumerate(self.members)]
        return GivenCut(tuple(joint_spans(sizes, micro, self.config.data_rank.world_size)[k]), micro is None)

    def _taken_per_epoch(self, k: int) -> Taken | None:
        """After an epoch's last step the loaders are read once more, under "shortest" up to the first that ends."""
        if not (steps := self._steps):
            return None if (length := self.length()) is None else Taken(length, True)
        last = min(steps)
        return Taken(steps[k], steps[k] == last if self.data.until == "longest" else k == steps.index(last))


def _generators_of(loader: Any) -> list[Any]:
    """Those that decide its order."""
    holders = samplers_in(loader) if is_loader(loader) else ()
    found = {id(value): value for holder in holders for value in getattr(holder, "__dict__", {}).values()}
    return [each for each in found.values() if isinstance(each, GENERATORS) and type(each).__name__ != "SystemRandom"]


def _joined(digests: Sequence[str | None]) -> str | None:
    return "/".join(digest or "" for digest in digests) if any(digests) else None
