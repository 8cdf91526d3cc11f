"""Noticing that tensors were written, without a copy of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from abreast import _torch

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_dense(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return plain and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.is_inference())


class Fingerprints:
    """Of dense tensors. torch counts every write but one through `.data`, which shows only `by_value`."""

    def __init__(self, tensors: Mapping[str, Tensor], by_value: bool = False) -> None:
        self._tensors, self._by_value = tensors, by_value
        self._counts = [(_torch.version(tensor), tensor.data_ptr()) for tensor in tensors.values()]
        self._sums = [_sum_of_bits(tensor) for tensor in tensors.values()] if by_value else []

    def written(self, tensors: Mapping[str, Tensor] | None = None) -> set[str]:
        """The names of those written since, or replaced by other `tensors`. `by_value`, it waits for the device."""
        now = Fingerprints(self._tensors if tensors is None else tensors, self._by_value).read()
        return {name for name, old in self.read().items() if now.get(name) != old}

    def unlike(self, tensors: Mapping[str, Tensor]) -> set[str]:
        """The names of those whose values are not the ones that were noted `by_value`, however they were written."""
        now = Fingerprints({name: tensors[name] for name in self._tensors}, by_value=True).read()
        return {name for name, old in self.read().items() if now[name][-1] != old[-1]}

    def read(self) -> dict[str, tuple[Any, ...]]:
        if not self._sums:
            return dict(zip(self._tensors, self._counts, strict=True))
        sums = torch.stack([total.to(self._sums[0].device, torch.int64) for total in self._sums]).tolist()
        return dict(zip(self._tensors, zip(self._counts, sums, strict=True), strict=True))


def _sum_of_bits(tensor: Tensor) -> Tensor:
    """It wraps around in the tensor's own width, since a wider sum would first make a wider copy."""
    values = tensor.detach().resolve_conj().resolve_neg()
    values = torch.view_as_real(values) if values.is_complex() else values
    kind = _INTEGERS[values.element_size()]
    return values.view(kind).sum(dtype=kind)
