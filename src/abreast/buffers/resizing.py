"""Buffers that a piece registers, fills in, removes or resizes. They travel as objects, since their shapes are news."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from abreast._torch import is_persistent, own_buffers
from abreast.buffers.merging import Counted, rule_for
from abreast.buffers.slots import Slot, differing, writable


class Resized(NamedTuple):
    """What one piece left in a buffer."""

    piece: int
    samples: int
    value: Tensor | None
    persistent: bool
    coupled: bool
    """Whether attributes of its layer, or numbers elsewhere, changed too, such as a cached length."""

    @property
    def size(self) -> int:
        return 0 if self.value is None else self.value.numel()


def _form(tensor: Tensor | None) -> tuple[torch.Size, bool] | None:
    return None if tensor is None else (tensor.shape, tensor.is_floating_point())


class LayerCopy:
    """Which buffers a layer has, and its attributes, which may say so too."""

    def __init__(self, layer: nn.Module, prefix: str, ignored: Sequence[str]) -> None:
        self.layer, self.prefix, self.ignored = layer, prefix, ignored
        self.buffers, self.attributes = dict(own_buffers(layer)), dict(vars(layer))
        self.forms = {
            name: _form(each) for name, each in self.buffers.items() if not (name in ignored or is_lazy(each))
        }

    def resized(self) -> list[str]:
        live = own_buffers(self.layer)
        names = [name for name, form in self.forms.items() if _form(live.get(name)) != form]
        if live.keys() != self.buffers.keys():
            names += [name for name in live if name not in self.buffers and name not in self.ignored]
        return names

    def slot(self, name: str) -> Slot:
        return Slot(self.layer, name, self.prefix + name)

    def record(self, name: str, piece: int, samples: int, marked: bool) -> Resized:
        value, live = own_buffers(self.layer).get(name), vars(self.layer)
        coupled = marked or any(not _same(now, self.attributes.get(key)) for key, now in live.items())
        value = None if value is None else value.detach().clone()
        return Resized(piece, samples, value, is_persistent(self.layer, name), coupled)

    def restore(self, names: Sequence[str]) -> None:
        """Puts the tensors back, but not their values."""
        live = own_buffers(self.layer)
        for name in names:
            if name in self.buffers:
                live[name] = self.buffers[name]
            else:
                del live[name]
        set_attributes(self.layer, self.attributes)


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, (int, float, str)) and a == b)


def set_attributes(layer: nn.Module, attributes: dict[str, Any]) -> None:
    live = vars(layer)
    for key in live.keys() - attributes.keys():
        del live[key]
    live.update(attributes)


def install(slot: Slot, value: Tensor | None, persistent: bool) -> None:
    old = slot.get()
    if value is not None and writable(old) and old.dtype == value.dtype:
        old.data = value  # the layer may keep other references to it
    else:
        vars(slot.owner).pop(slot.name, None)
        slot.owner.register_buffer(slot.name, value, persistent)


def merged(slot: Slot, old: Tensor | None, records: Sequence[Resized], counted: Counted) -> tuple[Tensor | None, bool]:
    """The pieces' values as one, on the CPU, and whether a plain loop may have left another.

    `old` is the value before the batch. The slot holds what the pieces made of it that kept its shape. The result has
    the largest of the new shapes, and its new elements count as having been 0 before. Tables of different shapes are
    not mixed, since nothing says where the smaller lies in the larger: the largest is the result.
    """
    values = [record.value for record in records if record.value is not None]
    kinds = {(value.ndim, value.dtype) for value in values}
    if len(values) < len(records) or len(kinds) > 1 or not all(map(writable, values)):
        return records[0].value, len(records) > 1 and bool(values)
    if counted.pieces == 1:
        return values[0], False
    shape = [max(sizes) for sizes in zip(*(value.shape for value in values), strict=True)]
    start, largest = values[0].new_zeros(shape), max(values, key=Tensor.numel)
    uneven = any(value.shape != largest.shape for value in values)
    if uneven and not records[0].persistent:
        return largest, not all(_is_part(value, largest) for value in values)
    writes = [(record.piece, record.samples, value) for record, value in zip(records, values, strict=True)]
    samples = sum(record.samples for record in records)
    if old is not None and old.ndim == start.ndim:
        _overlay(start, old.cpu())
        if differing(old, slot.get()).any():
            writes.append((counted.pieces, int(counted.samples) - samples, slot.get().detach().cpu()))
            samples = int(counted.samples)
    merge = rule_for(slot)(start.view(-1), [start.numel()], torch.float64)
    for piece, share, value in writes:
        merge.add(piece, share, _overlay(start.clone(), value).view(-1))
    result = merge.result(Counted(samples, len(writes), records[0].piece, True))
    doubtful = merge.doubts is not None and bool(merge.doubts)
    if uneven and doubtful:
        return largest, len(records) < len(writes) or not all(_is_part(value, largest) for value in values)
    return result.view(shape), doubtful


def _is_part(small: Tensor, large: Tensor) -> bool:
    """Whether it is the start, the middle or the end of the other."""
    sizes = list(zip(small.shape, large.shape, strict=True))
    parts = (tuple(slice((n - k) * half // 2, (n - k) * half // 2 + k) for k, n in sizes) for half in range(3))
    return all(k <= n for k, n in sizes) and any(not differing(large[part], small).any() for part in parts)


def _overlay(base: Tensor, values: Tensor) -> Tensor:
    corner = tuple(slice(min(sizes)) for sizes in zip(base.shape, values.shape, strict=True))
    base[corner] = values[corner].to(base.dtype)
    return base
