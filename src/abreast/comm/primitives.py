"""Linear collectives over the rows of a tensor, with unequal lengths. The backward of each is its `adjoint`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from abreast.comm.transport import Transport, fold


class Reduce(NamedTuple):
    op: str = "sum"

    def run(self, transport: Transport, x: Tensor) -> Tensor:
        if not x.numel():
            return x.clone()
        if x.dim() == 1:
            return transport.all_reduce(x.contiguous(), self.op)
        return transport.all_reduce(flatten(x), self.op).view(x.shape)

    def adjoint(self) -> Primitive:
        return self


class Gather(NamedTuple):
    """Rank r has `lengths[r]` rows, and every rank gets all of them."""

    lengths: list[int]

    def run(self, transport: Transport, x: Tensor) -> Tensor:
        longest = max(self.lengths)
        if not longest * x.shape[1:].numel():
            return x.new_empty((sum(self.lengths), *x.shape[1:]))
        parts = transport.all_gather(flatten(_pad(x, [len(x)], longest)))
        return _unpad(parts.reshape(-1, *x.shape[1:]), self.lengths, longest)

    def adjoint(self) -> Primitive:
        return SumScatter(self.lengths)


class SumScatter(NamedTuple):
    """Every rank has all rows, and rank r gets `lengths[r]` of them, summed over the ranks."""

    lengths: list[int]

    def run(self, transport: Transport, x: Tensor) -> Tensor:
        longest, mine = max(self.lengths), self.lengths[transport.rank]
        if not x.numel():
            return x.new_empty((mine, *x.shape[1:]))
        parts = transport.all_to_all(flatten(_pad(x, self.lengths, longest)))
        return fold(parts.unbind(), "sum").view(longest, *x.shape[1:])[:mine]

    def adjoint(self) -> Primitive:
        return Gather(self.lengths)


class Exchange(NamedTuple):
    """Rank r sends `counts[r][s]` rows to rank s."""

    counts: list[list[int]]

    def run(self, transport: Transport, x: Tensor) -> Tensor:
        longest = max(map(max, self.counts))
        received = [sent[transport.rank] for sent in self.counts]
        if not longest * x.shape[1:].numel():
            return x.new_empty((sum(received), *x.shape[1:]))
        parts = transport.all_to_all(flatten(_pad(x, self.counts[transport.rank], longest)))
        return _unpad(parts.reshape(-1, *x.shape[1:]), received, longest)

    def adjoint(self) -> Primitive:
        return Exchange([list(column) for column in zip(*self.counts, strict=True)])


Primitive = Reduce | Gather | SumScatter | Exchange


def flatten(x: Tensor) -> Tensor:
    return x.contiguous().view(-1)


def even_lengths(length: int, parts: int) -> list[int]:
    """The lengths that `torch.tensor_split` gives."""
    return [length // parts + (part < length % parts) for part in range(parts)]


def _pad(x: Tensor, lengths: Sequence[int], longest: int) -> Tensor:
    if min(lengths) == longest:
        return x
    zeros = x.new_zeros((longest - min(lengths), *x.shape[1:]))
    return torch.cat([rows for part in x.split(list(lengths)) for rows in (part, zeros[: longest - len(part)])])


def _unpad(x: Tensor, lengths: Sequence[int], longest: int) -> Tensor:
    if min(lengths) == longest:
        return x
    return torch.cat([part[:length] for part, length in zip(x.split(longest), lengths, strict=True)])
