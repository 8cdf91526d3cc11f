"""Small summaries of large tensors, by which runs in different processes are compared."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from abreast.tree import tensors

MOST_VALUES = 2039  # a prime, so that rows or columns which sum to zero do not cancel in a sketch


def _plain(tensor: Tensor) -> Tensor:
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.detach()
    tensor = tensor.to_dense() if tensor.layout != torch.strided else tensor
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double()


def sketch(tensor: Tensor) -> np.ndarray:
    """At most MOST_VALUES sums, into which every value enters. The sketch of a sum is the sum of the sketches."""
    values = _plain(tensor).flatten()
    whole = len(values) - len(values) % MOST_VALUES
    if not whole:
        return values.cpu().numpy().copy()
    sums = values[:whole].view(-1, MOST_VALUES).sum(0)
    sums[: len(values) - whole] += values[whole:]
    return sums.cpu().numpy()


class Site(NamedTuple):
    """A place in a step at which values are seen."""

    layer: str
    call: int
    side: str
    """One of "batch", "input", "output" and "loss"."""


BATCH, LOSS = Site("", 0, "batch"), Site("", 0, "loss")


class Checksum(NamedTuple):
    numel: int
    sums: np.ndarray
    """Of the sizes and of the values: a row for each sample if the first axis looks like the samples, else one."""
    rows: Sequence[int] = ()
    """Where those samples stand in the batch."""


Trace = dict[Site, list[Checksum]]


def checksums(values: Any, rows: Sequence[int], integers: bool = False) -> list[Checksum]:
    """Integers are left out unless asked for, since indices into a piece rightly depend on the cut."""
    found = []
    for tensor in tensors(values):
        if not tensor.is_nested and tensor.numel() and (integers or tensor.is_floating_point()):
            own = rows if tensor.shape[:1] == (len(rows),) else ()
            found.append(Checksum(tensor.numel(), _row_sums(tensor, len(own) or 1), own))
    return found


def _row_sums(tensor: Tensor, count: int) -> np.ndarray:
    rows: Any = _plain(tensor).reshape(count, -1)
    rows = (
        rows.numpy(force=True) if rows.is_cpu else rows
    )  # a trial looks at each of torch's operators, which makes them slow
    library: Any = np if isinstance(rows, np.ndarray) else torch
    rows = library.where(abs(rows) < 1e30, rows, 0)  # what masks are filled with would drown all else
    return np.array([abs(rows).sum(1).tolist(), rows.sum(1).tolist()]).T


@contextmanager
def tracing(module: nn.Module, batch: Any, rows: Sequence[int]) -> Iterator[Trace]:
    """What goes into and comes out of each layer, in the order in which that happens."""
    trace = {BATCH: checksums(batch, rows, integers=True)}
    calls: dict[tuple[str, str], int] = {}

    def note(name: str, side: str, layer: nn.Module, *values: Any) -> None:
        calls[name, side] = call = calls.get((name, side), -1) + 1
        trace[Site(name, call, side)] = checksums(values[1:] if side == "output" else values, rows)

    with ExitStack() as hooks:
        for name, layer in module.named_modules():
            with suppress(RuntimeError):  # TorchScript takes no hooks
                hooks.enter_context(layer.register_forward_pre_hook(partial(note, name, "input"), with_kwargs=True))
                hooks.enter_context(layer.register_forward_hook(partial(note, name, "output")))
        yield trace


def _in_order(pieces: Sequence[Checksum]) -> np.ndarray:
    sums, rows = np.concatenate([each.sums for each in pieces]), [row for each in pieces for row in each.rows]
    return sums[np.argsort(rows, kind="stable")] if len(rows) == len(sums) else sums


def differs(ones: Sequence[Trace], others: Sequence[Trace], site: Site, tolerance: float) -> bool | None:
    """Compares two cuts of one batch. None where they differ only in shape, as pieces with their own padding do."""
    sides = [[trace[site] for trace in traces if site in trace] for traces in (ones, others)]
    if len({len(found) for side in sides for found in side}) != 1 or not all(sides):
        return None
    verdict: bool | None = False
    for pair in zip(*(zip(*side, strict=True) for side in sides), strict=True):
        one, other = map(_in_order, pair)
        if len({sum(checksum.numel for checksum in side) for side in pair}) > 1:
            verdict = None
            continue
        if one.shape != other.shape:
            one, other = one.sum(0, keepdims=True), other.sum(0, keepdims=True)
        if np.abs(one - other).max() > tolerance * one[:, 0].max():
            return True
    return verdict
