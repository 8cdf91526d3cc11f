"""The fast path for a TensorDataset: a piece is one `index_select` per tensor, not a Python call per sample."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from abreast.data.fingerprint import digest_values
from abreast.data.order import as_indices
from abreast.data.pieces import Load, Span


class Rows:
    def __init__(self, tensors: Sequence[Tensor], subsets: list[Tensor], move: Callable[[Any], Any] | None) -> None:
        self._tensors, self._subsets, self._move = tensors, subsets, move

    @classmethod
    def of(cls, loader: DataLoader[Any], move: Callable[[Any], Any] | None) -> Rows | None:
        """None unless every part of the loading is PyTorch's own, so that the result is known to be the same."""
        dataset, nested = loader.dataset, []
        while type(dataset) is Subset:
            nested.append(dataset.indices)
            dataset = dataset.dataset
        if type(dataset) is not TensorDataset or loader.collate_fn is not default_collate or loader.num_workers:
            return None
        device = dataset.tensors[0].device
        for tensor in dataset.tensors:
            if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested:
                return None
            if tensor.device != device or tensor.dtype in (torch.uint16, torch.uint32, torch.uint64):
                return None  # index_select lacks these types
        subsets = [indices for indices in map(as_indices, nested) if indices is not None]
        return cls(dataset.tensors, subsets, move) if len(subsets) == len(nested) else None

    def resolve(self, order: Tensor) -> Tensor:
        """The rows that these indices of the outermost dataset stand for."""
        for indices in self._subsets:
            order = indices[order]
        first = self._tensors[0]
        if len(order) and order.numpy().min() < 0:
            order = torch.where(order < 0, order + len(first), order)
        return order if first.is_cpu else order.to(first.device)

    def fetch(self, rows: Tensor, first: int, spans: Sequence[Span]) -> list[Load]:
        return [partial(self._select, rows[first + start : first + stop]) for _, start, stop in spans]

    def _select(self, rows: Tensor) -> Any:
        piece = [tensor.index_select(0, rows) for tensor in self._tensors]
        return piece if self._move is None else self._move(piece)

    def digest(self) -> str:
        return digest_values(self._tensors)
