"""Buffers follow the step: every piece starts from the same ones, and their results are merged afterwards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from abreast import comm
from abreast._torch import BatchNorm, foreach_copy, own_buffers
from abreast.comm import World
from abreast.runtime import Number, Runtime

LARGE = 1 << 16


class Slot(NamedTuple):
    """Where a buffer is kept. A step may put another tensor there."""

    owner: nn.Module
    name: str
    path: str

    def get(self) -> Any:
        return own_buffers(self.owner).get(self.name)

    def set(self, tensor: Tensor) -> None:
        own_buffers(self.owner)[self.name] = tensor


class Buffers:
    """The model's buffers, in groups that are copied and compared as one flat tensor."""

    def __init__(self, module: nn.Module, world: World, runtime: Runtime) -> None:
        self.module, self.world, self.runtime = module, world, runtime
        self.caches: set[str] = set()
        """Buffers that a step has resized. They cannot be merged, so each rank keeps its own."""
        self.find()

    def find(self) -> None:
        groups: dict[Any, list[Slot]] = {}
        for prefix, layer in self.module.named_modules():
            for name, buffer in own_buffers(layer).items():
                path = f"{prefix}.{name}" if prefix else name
                if path not in self.caches and _writable(buffer):
                    assert buffer is not None
                    # A large buffer, usually a constant, goes alone, so that it is sent only if it changed.
                    key = path if buffer.numel() > LARGE else (buffer.dtype, isinstance(layer, BatchNorm))
                    groups.setdefault(key, []).append(Slot(layer, name, path))
        self.groups = list(groups.values())

    def slots(self) -> list[Slot]:
        return [slot for group in self.groups for slot in group]

    def snapshot(self) -> BufferSnapshot | None:
        return BufferSnapshot(self) if self.groups else None


def _writable(buffer: Tensor | None) -> bool:
    if buffer is None or is_lazy(buffer) or buffer.layout != torch.strided or buffer.is_quantized:
        return False
    return all(stride or size == 1 for stride, size in zip(buffer.stride(), buffer.shape, strict=True))


def _flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


class Group:
    def __init__(self, slots: list[Slot]) -> None:
        self.slots = [slot for slot in slots if slot.get() is not None]
        self.tensors = [slot.get() for slot in self.slots]
        self.shapes = [tensor.shape for tensor in self.tensors]
        self.start = _flat(self.tensors) if self.tensors else torch.empty(0)
        self.first: Tensor | None = None
        self.weighted: Tensor | None = None
        self.changed: Number = 0.0

    def resized(self) -> list[str]:
        pairs = zip(self.slots, self.shapes, strict=True)
        return [slot.path for slot, shape in pairs if getattr(slot.get(), "shape", None) != shape]

    def write(self, flat: Tensor) -> None:
        parts = flat.split([shape.numel() for shape in self.shapes]) if self.shapes else ()
        targets, values = [], []
        for slot, tensor, shape, part in zip(self.slots, self.tensors, self.shapes, parts, strict=True):
            if getattr(slot.get(), "shape", None) == shape:
                slot.set(tensor)
                targets.append(tensor.data)  # not counted as a change, so a graph that saved the buffer stays usable
                values.append(part.view(shape))
        if targets:
            foreach_copy(targets, values)


class BufferSnapshot:
    """The buffers as a pass found them, and what this rank's pieces made of them."""

    def __init__(self, buffers: Buffers) -> None:
        self.buffers, self.world, self.runtime = buffers, buffers.world, buffers.runtime
        self.groups = [Group(slots) for slots in buffers.groups]
        self.first_piece: int | None = None
        self.resized: set[str] = set()

    def restore(self) -> None:
        for group in self.groups:
            group.write(group.start)

    def collect(self, piece: int, samples: int) -> None:
        """Records the values that a piece left, if it has `samples` that count, and restores the snapshot."""
        if samples and self.first_piece is None:
            self.first_piece = piece
        for group in self.groups:
            if resized := group.resized():
                self.resized.update(resized)
            if resized or not group.slots:
                continue
            now = _flat([slot.get() for slot in group.slots])
            differs = not torch.equal(now, group.start) if self.runtime.reads_are_free else (now != group.start).any()
            if samples:
                group.changed = group.changed + differs
                if group.first is None:
                    group.first = now
                if now.is_floating_point():
                    share = now.to(self.runtime.sum_dtype) * samples
                    group.weighted = share if group.weighted is None else group.weighted + share
            if differs is not False:
                group.write(group.start)

    def flags(self) -> list[Number]:
        """What the other ranks must know to merge. It is summed with the gradient."""
        world = self.world
        firsts = [0.0] * world.size
        firsts[world.rank] = 0.0 if self.first_piece is None else self.first_piece + 1.0
        return [float(len(self.resized)), *firsts, *(group.changed for group in self.groups)]

    def drop_resized(self, sums: Sequence[Number]) -> bool:
        """If any rank saw a buffer change its shape, all stop following it. The pass must then be done again."""
        if not sums[0]:
            return False
        self.buffers.caches.update(*self.world.all_gather_object(self.resized))
        self.buffers.find()
        return True

    def merge(self, sums: Sequence[Number], samples: Number, pieces: int) -> None:
        world = self.world
        firsts, changes = sums[1 : 1 + world.size], sums[1 + world.size :]
        changed = [group for group, change in zip(self.groups, changes, strict=True) if change]
        if not changed:
            return
        self._combine(changed, bool(firsts[world.rank] == min(first for first in firsts if first)), samples, pieces)
        for group in changed:
            if group.weighted is None and pieces > 1 and not isinstance(group.slots[0].owner, BatchNorm):
                world.warn(
                    f"The step changes an integer buffer (among {[slot.path for slot in group.slots[:5]]}), which "
                    "takes the first piece's value. If it is a counter or a queue, the result depends on how batches "
                    "are cut; fix that with a number for micro_batch_size."
                )

    def merge_all(self, samples: Number, pieces: int) -> None:
        """`merge` for a host that does not know what changed."""
        self._combine(self.groups, self.world.is_main, samples, pieces)

    def restore_unless(self, keep: Tensor) -> None:
        for group in self.groups:
            if group.slots and not group.resized():
                group.write(torch.where(keep, _flat([slot.get() for slot in group.slots]), group.start))

    def _combine(self, changed: list[Group], leads: bool, samples: Number, pieces: int) -> None:
        """`leads` says whether this rank ran the first piece that counts."""
        flats, world = [], self.world
        for group in changed:
            first = group.first if leads and group.first is not None else torch.zeros_like(group.start)
            group.first = first.to(torch.uint8) if first.dtype == torch.bool else first
            flats.append(torch.view_as_real(group.first).view(-1) if first.is_complex() else group.first)
            if first.is_floating_point():
                if group.weighted is None:
                    group.weighted = torch.zeros_like(first, dtype=self.runtime.sum_dtype)
                flats.append(group.weighted)
        if world.size > 1:
            comm.sum_in_place(world, flats, "buffer exchange")
        for group in changed:
            group.write(_merged(group, samples, pieces).to(group.start.dtype))


def _merged(group: Group, samples: Number, pieces: int) -> Tensor:
    assert group.first is not None
    if group.weighted is None:
        return group.first
    mean, first = group.weighted / samples, group.first.to(group.weighted.dtype)
    # A mean of equal values can be off by rounding, and a value that all pieces agree on must stay exact.
    agreed = (mean - first).abs() <= first.abs() * (torch.finfo(mean.dtype).eps * (pieces + 2))
    return torch.where(agreed & first.isfinite(), first, mean)
