"""Noticing that tensors were written, without a copy of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from abreast import _torch
from abreast.buffers.slots import fold, word_sums


def is_dense(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return plain and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.is_inference())


class Fingerprints:
    """Of dense tensors. torch counts every write but one through `.data`, which shows only `by_value`."""

    def __init__(self, tensors: Mapping[str, Tensor], by_value: bool = False) -> None:
        self._tensors, self._by_value = tensors, by_value
        self._counts = [(_torch.version(tensor), tensor.data_ptr()) for tensor in tensors.values()]
        # Folding them into checksums takes many small kernels, and most are never read.
        self._sums = [word_sums(tensor) for tensor in tensors.values()] if by_value else []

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
        sums = torch.stack([fold(each).to(self._sums[0].device) for each in self._sums]).tolist()
        return dict(zip(self._tensors, zip(self._counts, sums, strict=True), strict=True))
