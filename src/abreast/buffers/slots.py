"""Where a buffer is kept, and flat copies of several."""

from __future__ import annotations

from collections.abc import Container
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from abreast._torch import foreach_copy, is_persistent, own_buffers, own_parameters

_WIDTHS, _PRIME, _SCATTER = (1021, 1019, 1013), 2**40 - 87, 0x5851F42D4C957F2D


class Slot(NamedTuple):
    """Where a buffer or a frozen parameter is kept. A step may put another tensor there."""

    owner: nn.Module
    name: str
    path: str
    is_parameter: bool = False

    def get(self) -> Any:
        return (own_parameters if self.is_parameter else own_buffers)(self.owner).get(self.name)

    def set(self, tensor: Tensor) -> None:
        (own_parameters if self.is_parameter else own_buffers)(self.owner)[self.name] = tensor


def is_saved(slot: Slot) -> bool:
    return slot.is_parameter or is_persistent(slot.owner, slot.name)


def writable(tensor: Any) -> bool:
    """Whether it is a plain dense tensor with memory of its own for each element."""
    if tensor is None or is_lazy(tensor) or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
        return False
    return all(stride or size == 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True))


def flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def differing(a: Tensor, b: Tensor) -> Tensor:
    """`a != b`, except that NaN equals NaN."""
    return (a != b) & ((a == a) | (b == b)) if a.is_floating_point() or a.is_complex() else a != b


def checksum(tensor: Tensor) -> Tensor:
    """An integer below 2^40 that depends on each element's bits and place. It stays on the device."""
    return fold(word_sums(tensor))


def word_sums(tensor: Tensor) -> Tensor:
    """The sums of the rows and columns of a table of the tensor's 64-bit words, and the words that are left over."""
    values = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    if values.stride(0) != 1 or values.storage_offset() * values.element_size() % 8:
        values = values.clone(memory_format=torch.contiguous_format)
    # Summing 64-bit words reads the memory in place. Narrower ones would first be widened, into a copy.
    data = values.view(torch.uint8)
    count, spare = divmod(data.numel(), 8)
    words = (data[:-spare] if spare else data).view(torch.int64)
    # Two flipped sign bits cancel in a sum. So a row is of odd length, and does not line up with the tensor's rows.
    width = next((width for width in _WIDTHS if values.numel() % width), _WIDTHS[0])
    parts = [words]
    if rows := count // width:
        table = words[: rows * width].view(rows, width)
        parts = [table.sum(0), table.sum(1), words[rows * width :]]
    return torch.cat([*parts, data[-spare:].long()] if spare else parts)


def fold(sums: Tensor) -> Tensor:
    """The checksum of the tensor that has these `word_sums`."""
    prime = torch.full((), _PRIME, device=sums.device)
    # The products wrap around, which scatters the weights. Regular ones would let two changes cancel.
    weights = torch.arange(1, len(sums) + 1, device=sums.device).square() * _SCATTER % prime
    return (sums % prime * weights).sum() % prime


class Copy:
    """The tensors in some slots, and their values as one flat tensor."""

    def __init__(self, slots: list[Slot], device: torch.device | None = None) -> None:
        self.slots = slots
        self.tensors: list[Tensor] = [slot.get() for slot in slots]
        self.memory = [tensor.data for tensor in self.tensors]
        """A step may point a tensor's `.data` elsewhere, even at another tensor's memory, or resize it."""
        self.sizes = [tensor.numel() for tensor in self.memory]
        self.dropped: set[Slot] = set()
        """Those that have turned out to be caches. They count as unchanged, and are left alone."""
        values = [tensor.reshape(-1) for tensor in self.memory]
        if device is not None:
            self.start = torch.cat([value.to(device) for value in values])
        else:
            self.start = torch.cat(values) if values else torch.empty(0)

    def start_of(self, slot: Slot) -> Tensor:
        index = self.slots.index(slot)
        return self.start.split(self.sizes)[index].view(self.memory[index].shape)

    def now(self, only: Container[Slot] | None = None) -> Tensor:
        """With `only`, the other slots have their first values."""
        tensors = [slot.get() for slot in self.slots]
        if self.dropped or only is not None:
            for index, (slot, start) in enumerate(zip(self.slots, self.start.split(self.sizes), strict=True)):
                if slot in self.dropped or (only is not None and slot not in only):
                    tensors[index] = start
        return flat(tensors).to(self.start.dtype)

    def write(self, values: Tensor, only: Container[Slot] | None = None) -> None:
        """Puts the original tensors back, with these values."""
        if not self.slots:
            return
        targets, parts = [], []
        for slot, tensor, memory, part in zip(
            self.slots, self.tensors, self.memory, values.split(self.sizes), strict=True
        ):
            if (only is None or slot in only) and not (self.dropped and slot in self.dropped):
                slot.set(tensor)
                part = part.view(memory.shape)
                if tensor.dtype is not memory.dtype and tensor.shape == memory.shape:
                    # One of the two is a half copy of a master, which keeps its precision where nothing has changed.
                    part = torch.where(tensor.data.to(memory.dtype) == part.to(memory.dtype), tensor.data, part)
                elif has_moved(tensor, memory):
                    tensor.data = memory
                # A write through `.data` is not counted as a change, so a graph that saved the buffer stays usable.
                targets.append(memory if tensor.is_cpu and tensor.dtype is memory.dtype else tensor.data)
                parts.append(part)
        if targets:
            foreach_copy(targets, parts)


def has_moved(tensor: Tensor, memory: Tensor) -> bool:
    if tensor.shape != memory.shape:
        return True
    return (tensor.is_cpu or tensor.device.type != "xla") and tensor.data_ptr() != memory.data_ptr()
