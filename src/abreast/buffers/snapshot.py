"""The buffers through one pass over a batch."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from abreast import comm
from abreast.buffers.frozen import REMEDY, Sample, Watch
from abreast.buffers.groups import BitwiseGroup, Group, merge_in_order
from abreast.buffers.layout import Layout
from abreast.buffers.marks import Change, describes, redo, undo
from abreast.buffers.merging import LABEL, Counted, Writes
from abreast.buffers.resizing import LayerCopy, Resized, install, merged, set_attributes
from abreast.buffers.slots import Copy, Slot, is_saved
from abreast.errors import SetupError
from abreast.runtime import Number


class BufferSnapshot:
    """The buffers as a pass found them, and what this rank's pieces made of them."""

    def __init__(
        self,
        layout: Layout,
        layers: list[LayerCopy],
        stale: bool,
        watch: Watch | None,
        sample: Sample | None,
        watching: bool = False,
        thorough: bool = False,
    ) -> None:
        """`thorough` asks for the constants' checksums to be compared, as they are while `watching`."""
        self._layout, self._world, self._runtime = layout, layout.world, layout.runtime
        self._layers, self._stale, self._watch, self._sample, self._watching = layers, stale, watch, sample, watching
        # Sums of checksums are exact only in float64, and XLA cannot reinterpret bits.
        hashes = (
            self._world.size > 1 and self._runtime.sum_dtype == torch.float64 and self._runtime.device.type != "xla"
        )
        self._thorough = thorough or watching
        unchanged = layout.constants.unchanged(self._thorough)
        self._constants = {key: each for key, each in unchanged.items() if layout.groups.get(key) == [each.slot]}
        """Their groups are empty until they are written to."""
        self._groups = {
            key: self._group(
                Copy([] if key in self._constants else self._present(slots)),
                hashes and layout.unanimous.get(key, False),
            )
            for key, slots in layout.groups.items()
        }
        self._found = {slot: self._group(Copy([slot])) for slot in self._present(layout.frozen.pending)}
        """The frozen parameters that the other ranks may not know to be written."""
        self._resized: dict[Slot, list[tuple[Resized, dict[str, Any], list[Change]]]] = {}
        """What this rank's pieces left, each with the layer's attributes and the marks."""
        self._caches: set[Slot] = set()
        """The unsaved buffers that this rank's pieces have resized. That is not taken back."""
        self._marks = layout.marks(watching)
        self._undone: list[Change] = []
        """The marks that were taken back with a piece's writes, until those are merged."""
        self._uncopied: set[Slot] = set()
        """Those of them whose old value is lost."""
        self._idle: dict[Slot, int] = {}
        self._newcomers: dict[Slot, float] = {}
        self._first_piece: int | None = None
        self._rounds: list[tuple[int, int]] = []
        """The number and the samples of each piece that was collected."""

    def _group(self, copy: Copy, hashed: bool = False) -> Group:
        return BitwiseGroup(copy, self._runtime) if self._layout.bitwise else Group(copy, self._runtime, hashed)

    def _present(self, slots: list[Slot]) -> list[Slot]:
        if slots and slots[0].is_parameter:
            return self._layout.frozen.still_frozen(slots)
        return [slot for slot in slots if slot.get() is not None]

    def _all_groups(self) -> tuple[Group, ...]:
        return *self._groups.values(), *self._found.values()

    def slots(self) -> list[Slot]:
        """All that it follows, with the frozen parameters that the running piece has written to."""
        self._find_writes()
        return [slot for group in self._all_groups() for slot in group.copy.slots]

    def restore(self) -> None:
        self._find_writes()
        self._warn_if_uncopied()
        self._look_at_sample()
        self._settle(None)
        for group in self._all_groups():
            group.copy.write(group.base)

    def _settle(self, piece: tuple[int, int] | None) -> None:
        """Before writes are taken back, sees to it that the marks will describe the buffers.

        A cache keeps its write. Any other buffer takes its marks back with it, so that the next piece does the set-up
        again. What a `piece`, a number and its samples, has resized is recorded.
        """
        changes, resized = self._marks.changes(piece is not None), self._find_resized(piece is not None)
        flags = [change for change in changes if change.is_flag]
        for layer, names in resized:
            if piece:
                for name in names:
                    entry = layer.record(name, *piece, len(flags) < len(changes)), dict(vars(layer.layer)), changes
                    self._resized.setdefault(layer.slot(name), []).append(entry)
            layer.restore(names)
            for group in self._groups.values():
                group.copy.write(group.base, [layer.slot(name) for name in names])
        if resized:
            undo(changes)
            self._undone += flags  # the numbers come back with the shape that they describe
            return
        self._keep_filled(changes)
        if flags and any(group.is_written() for group in self._all_groups()):
            undo(flags)
            self._undone += flags

    def _keep_filled(self, changes: list[Change]) -> None:
        """An unsaved buffer is a cache that is filled in place if a number beside it changes, such as its length."""
        if numbers := [change for change in changes if not change.is_flag]:
            for group in self._groups.values():
                unsaved = [slot for slot in group.copy.slots if group.rule is Writes and not is_saved(slot)]
                if kept := {s for s in unsaved if any(describes(n, self._layout.module, s.path) for n in numbers)}:
                    group.base = group.copy.now(kept)

    def _find_resized(self, by_piece: bool) -> list[tuple[LayerCopy, list[str]]]:
        """The buffers whose shape has changed, other than caches: unsaved ones that a piece registers or resizes."""
        found = []
        for layer in self._layers:
            for name in (names := layer.resized()):
                # One that was None may be state that is built on first use, and a BatchLoss may lengthen a queue.
                if not is_saved(layer.slot(name)) and (name not in layer.forms or (by_piece and layer.forms[name])):
                    self._caches.add(layer.slot(name))
                    for group in self._groups.values():
                        group.copy.dropped = self._caches
            if names := [name for name in names if layer.slot(name) not in self._caches]:
                found.append((layer, names))
        return found

    def collect(self, piece: int, samples: int, last: bool = False) -> None:
        """Records the values that a piece left, if it has `samples` that count, and restores the snapshot."""
        if samples and self._first_piece is None:
            self._first_piece = piece
        self._rounds.append((piece, samples))
        if len(self._rounds) > 1:
            self._warn_if_uncopied()
        self._find_writes()
        if len(self._rounds) == 1 and self._watching and samples and not last:
            self._idle, self._newcomers = self._layout.frozen.idle(), self._layout.frozen.newcomers()
        elif len(self._rounds) == 2:
            self._layout.frozen.warn_if_written(self._idle)
            self._layout.frozen.warn_if_moved(self._newcomers)
            self._look_at_sample()
        self._settle((piece, samples))
        for group in self._groups.values():
            group.collect(piece, samples)
        for slot, group in self._found.items():
            group.collect(piece, 0 if slot in self._uncopied else samples)

    def _follow(self, key: Hashable) -> None:
        """If this group is a constant's, it is one no longer."""
        if constant := self._constants.pop(key, None):
            copy = self._layout.constants.release(constant, self._thorough)
            self._groups[key] = self._group(copy, bool(self._groups[key].moments))

    def _find_writes(self) -> None:
        self._layout.constants.trusted |= not self._thorough
        for key in [key for key, constant in self._constants.items() if not constant.holds(self._thorough)]:
            self._follow(key)
        for slot, copy in self._layout.frozen.find_written(self._watch).items() if self._watch else ():
            if copy is None:  # the first write stays, and the later pieces' are taken back
                copy = Copy([slot])
                self._uncopied.add(slot)
            copy.start = copy.start.to(copy.memory[0].device)
            self._found[slot] = self._group(copy)

    def _warn_if_uncopied(self) -> None:
        if self._uncopied:
            self._world.warn(
                "The step writes to frozen parameters that were too large to copy beforehand. In one batch, the first "
                f"write could not be taken back before the next piece or pass. {REMEDY}"
            )

    def _look_at_sample(self) -> None:
        if self._sample:
            self._layout.note_late_write(self._sample.changed())
            if self._runtime.reads_are_free:
                self._layout.report()

    def flags(self) -> list[Number]:
        """What the other ranks must know to merge. It is summed with the gradient."""
        world, groups = self._world, self._groups.values()
        firsts = [0.0] * world.size
        firsts[world.rank] = 0.0 if self._first_piece is None else self._first_piece + 1.0
        news = float(bool(self._resized or self._found or self._caches))
        counts = [float(self._stale), news, float(len(self._rounds)), float(not self._rounds)]
        return [*counts, *firsts, *(number for group in groups for number in (group.changed, *group.moments))]

    def drop_resized(self, sums: Sequence[Number]) -> bool:
        """If a buffer was resized between two steps on any rank, all look anew.

        Returns whether that changed which buffers are followed. The pass must then be done again.
        """
        if not sums[0]:
            return False
        before = self._layout.followed()
        self._layout.agree()
        return self._layout.followed() != before

    def merge(self, sums: Sequence[Number], samples: Number, pieces: int) -> bool:
        """Takes the sums of all ranks' `flags`, and returns whether any piece changed anything."""
        world, numbers = self._world, iter(sums)
        _, news, collected, idle = islice(numbers, 4)
        firsts = list(islice(numbers, world.size))
        first = min((int(first) for first in firsts if first), default=1)
        counted = Counted(samples, pieces, first - 1, bool(firsts[world.rank] == first))
        changed, written = [], bool(news)
        for key in self._groups:
            if change := next(numbers):
                written = True
                self._follow(key)
            group = self._groups[key]
            agreed = _all_equal(numbers, collected) if group.moments else False
            if change and agreed and not idle and group.latest is not None:  # each rank has the result already
                group.copy.write(group.latest)
            elif change and group.copy.slots:
                changed.append(group)
                if isinstance(key, str) or group.copy.slots[0].is_parameter:
                    self._layout.unanimous[key] = self._layout.unanimous.get(key, True) and not group.moments
        self._combine(changed, counted)
        redo(self._undone)
        if news:
            self._merge_news(counted)
        return written

    def merge_all(self, samples: Number, pieces: int) -> None:
        """`merge` for a host that does not know what changed."""
        world, counted = self._world, Counted(samples, pieces, 0, self._world.is_main)
        self._combine([group for group in self._groups.values() if group.copy.slots], counted)
        redo(self._undone)
        if world.size == 1 or self._watching:
            if any(world.all_gather_object(bool(self._resized or self._found or self._caches or self._stale))):
                self._merge_news(counted)
        elif resized := [*self._resized, *self._caches]:
            raise SetupError(
                f"The step resized the buffer {resized[0].path!r} after its first steps. Only a host "
                'that reads each step can tell the other ranks: use execution="eager", or give it its final shape.'
            )
        elif self._stale or self._found:
            self._combine(list(self._found.values()), counted)
            self._layout.scan()

    def restore_unless(self, keep: Tensor) -> None:
        self._find_writes()
        changes = self._marks.changes()
        if self._find_resized(True) or any(change.is_flag for change in changes):
            if not keep:  # a host sync, but a rare one
                self.restore()
            return
        self._keep_filled(changes)
        for group in self._all_groups():
            if group.copy.slots:
                group.copy.write(torch.where(keep, group.copy.now(), group.base))

    def _combine(self, groups: list[Group], counted: Counted) -> None:
        world, merges = self._world, [group.merge() for group in groups]
        if self._layout.bitwise and groups:
            merge_in_order(groups, self._rounds, world)
        elif world.size > 1 and (flats := [flat for merge in merges for flat in merge.exchange(world, counted)]):
            comm.sum_in_place(world, flats, LABEL)
        for group, merge in zip(groups, merges, strict=True):
            # One process does not merge a batch of one piece at all.
            whole = group.latest if self._layout.bitwise and counted.pieces == 1 else None
            group.copy.write(merge.result(counted) if whole is None else whole)
            if merge.doubts is not None:
                self._layout.doubt(group.copy.slots, merge.doubts)
                if self._watching or self._runtime.reads_are_free:
                    self._layout.report()

    def _merge_news(self, counted: Counted) -> None:
        """Merges the parameters that were found to be written and the resized buffers, and follows them from now on."""
        layout, own = self._layout, {}
        for slot, entries in self._resized.items():
            records = [record for record, *_ in entries]
            own[slot.path] = [each if each.value is None else each._replace(value=each.value.cpu()) for each in records]
        ranks = self._world.all_gather_object((own, [slot.path for slot in (*self._found, *self._caches)]))
        written = {path for _, paths in ranks for path in paths}
        layout.caches |= written - {slot.path for slot in layout.frozen.all}
        slots = [slot for slot in layout.frozen.slots if slot.path in written]
        for slot in slots:
            if slot not in self._found:
                self._found[slot] = self._group(Copy([slot]))
        self._combine([self._found[slot] for slot in slots], counted)
        for path in sorted({path for resized, _ in ranks for path in resized}):
            prefix, _, name = path.rpartition(".")
            slot = Slot(layout.module.get_submodule(prefix), name, path)
            self._merge_resized(slot, [resized.get(path, []) for resized, _ in ranks], counted)
        layout.agree()

    def _merge_resized(self, slot: Slot, ranks: list[list[Resized]], counted: Counted) -> None:
        layout, entries = self._layout, self._resized.get(slot, [])
        records = sorted((record for own in ranks for record in own if record.samples), key=lambda record: record.piece)
        if not records:
            return
        self._follow(slot.path)
        starts = (group.copy.start_of(slot) for group in self._groups.values() if slot in group.copy.slots)
        value, doubtful = merged(slot, next(starts, None), records, counted)
        if doubtful:
            layout.warn_of_clashes([slot])
        shape = getattr(value, "shape", None)
        everywhere = all(any(getattr(record.value, "shape", None) == shape for record in own) for own in ranks)
        if everywhere or not any(record.coupled for record in records):
            install(slot, None if value is None else value.to(self._runtime.device), records[0].persistent)
            entries = [entry for entry in entries if getattr(entry[0].value, "shape", None) == shape]
            if entries:
                set_attributes(slot.owner, entries[0][1])
                redo(entries[0][2])
            layout.note_resize(slot)
            return
        if entries:  # the layer's attributes describe the buffer, so it cannot take another rank's
            record, attributes, changes = max(entries, key=lambda entry: entry[0].size)
            install(slot, record.value, record.persistent)
            set_attributes(slot.owner, attributes)
            redo(changes)
        layout.keep_apart({slot.path})


def _all_equal(moments: Iterator[Number], count: Number) -> bool:
    low, low_squares, high, high_squares, number = map(int, (*islice(moments, 4), count))
    return low * low == number * low_squares and high * high == number * high_squares
