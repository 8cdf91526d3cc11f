"""Keeping the time of Python's garbage collector in proportion to the number of a model's tensors."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """For code that makes many objects and no garbage. They would set off collections of the whole process."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def collecting_after(objects: int) -> Iterator[None]:
    """Raises the first threshold to at least `objects`.

    A step makes a few objects for each tensor. With a fixed threshold, ten times the tensors would mean ten times the
    full collections, each of more objects.
    """
    before = gc.get_threshold()
    if raises := 0 < before[0] < objects:
        gc.set_threshold(objects)
    try:
        yield
    finally:
        if raises and gc.get_threshold()[0] == objects:  # or the user's code has set its own
            gc.set_threshold(before[0])
