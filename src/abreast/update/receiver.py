"""Calling `predict`'s `on_batch` as if from the caller's own loop, also where the caller is a rank itself."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from abreast.rng import preserved, save_generators

OnBatch = Callable[[Any], object]


@contextmanager
def as_caller(on_batch: OnBatch | None) -> Iterator[OnBatch | None]:
    """Yields a function that calls `on_batch` with the grad mode and the host's generators that the caller has now."""
    if on_batch is None:
        yield None
        return
    if not callable(on_batch):
        raise TypeError(f"`on_batch` must be a function that takes a batch's results, not {on_batch!r}.")
    grad, restore = torch.is_grad_enabled(), save_generators()

    def call(results: Any) -> None:
        nonlocal restore
        with preserved(), torch.set_grad_enabled(grad):
            restore()
            try:
                on_batch(results)
            finally:
                restore = save_generators()

    try:
        yield call
    finally:
        restore()
