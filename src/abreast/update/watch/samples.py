"""A few values that stand for a tensor, so that pieces on different ranks can be compared cheaply."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

Sample = tuple[float, ...]


def is_readable(tensor: object) -> bool:
    """Whether this is an ordinary tensor with its memory. FSDP frees that of the weights that a graph has saved."""
    if type(tensor) not in (Tensor, nn.Parameter):
        return False
    assert isinstance(tensor, Tensor)
    unusual = tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta
    try:
        return not unusual and tensor.device.type != "xla" and tensor.untyped_storage().data_ptr() != 0
    except RuntimeError:  # it has no storage, as one from inside vmap
        return False


def sample(tensor: Tensor, count: int = 32) -> Sample:
    """Up to `count` values, from places that depend only on the shape."""
    if not is_readable(tensor) or not (size := tensor.numel()):
        return ()
    try:
        values = tensor.detach()[_places(tensor.shape, count)] if size > count else tensor.detach()
        return tuple([value.real + value.imag + 0.0 for value in values.reshape(-1).tolist()])
    except RuntimeError:  # a dtype that torch cannot index
        return ()


@functools.lru_cache(maxsize=256)
def _places(shape: torch.Size, count: int) -> tuple[np.ndarray, ...]:
    # The golden ratio spreads the places over all rows and columns, which an even stride may not.
    return np.unravel_index((shape.numel() * (np.arange(count) * 0.6180339887498949 % 1)).astype(np.int64), shape)


def differ(samples: Iterable[Sequence[float]], tolerance: float = 1e-5) -> bool:
    """Whether any sample differs from the first, by more than `tolerance` times the larger value."""
    first, *others = [*samples] or [()]
    return any(
        len(other) != len(first)
        or any(
            not (math.isclose(a, b, rel_tol=tolerance) or (math.isnan(a) and math.isnan(b)))
            for a, b in zip(first, other, strict=True)
        )
        for other in others
    )
