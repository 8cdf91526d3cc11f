"""Buffers that a step writes to in evaluation too, as observers and momentum encoders do."""

from __future__ import annotations

from torch import Tensor

from abreast import _torch
from abreast.buffers.layout import Layout
from abreast.buffers.resizing import LayerCopy
from abreast.buffers.slots import Slot
from abreast.buffers.snapshot import BufferSnapshot


class EvaluatedBuffers:
    """Merges them as in training. Most models write nothing, so it stops after a cut batch that wrote nothing."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._snapshot: BufferSnapshot | None = None
        self._following = bool(layout.layers or layout.frozen.written)
        self._changed = self._begun = self._wrote = False
        self._versions: list[tuple[Slot, Tensor, int]] = []
        """A write may leave the old value, as an observer's does until a batch is out of its range."""

    def begin(self, pieces: int) -> None:
        """Before a batch of so many `pieces`. If the last one was not merged, it is taken back."""
        layout = self._layout
        if self._snapshot:
            self._snapshot.restore()
        if self._following and (pieces > 1 or layout.world.size > 1):
            if not self._changed:
                layout.agree()
            layers, first, self._begun = [LayerCopy(*layer) for layer in layout.layers], not self._begun, True
            self._snapshot = BufferSnapshot(layout, layers, False, None, None, thorough=first)
            slots = [] if self._changed else [slot for group in layout.groups.values() for slot in group]
            self._versions = [(slot, slot.get(), _version(slot.get())) for slot in slots]

    def collect(self, piece: int, samples: int) -> None:
        if self._snapshot:
            self._wrote |= any(slot.get() is not old or _version(old) != at for slot, old, at in self._versions)
            self._versions = []  # restoring the buffers may count as a write
            self._snapshot.collect(piece, samples)

    def merge(self, samples: int, pieces: int) -> None:
        snapshot, self._snapshot, runtime = self._snapshot, None, self._layout.runtime
        if snapshot:
            flags = runtime.stack([*snapshot.flags(), float(self._wrote)])
            *sums, wrote = runtime.fetch(self._layout.world.all_reduce(flags))
            self._changed |= snapshot.merge(sums, samples, pieces) or bool(wrote)
            self._following = self._changed or self._layout.bitwise  # which batches are cut depends on the ranks


def _version(tensor: Tensor | None) -> int:
    return 0 if tensor is None or tensor.is_inference() else _torch.version(tensor)
