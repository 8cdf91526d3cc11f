"""What the user can declare about data: that it is sharded already, and how its batches are counted and cut."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from abreast.comm import World


class Sharded:
    """Data of which each rank has its own part. The global batch is the union of the ranks' batches.

    `data` is this rank's loader or iterable, or a function that takes the `World` and returns it. Ranks may have
    different numbers of batches, or none.
    """

    def __init__(self, data: Iterable[Any] | Callable[[World], Iterable[Any]]) -> None:
        self._data = data


class Batches:
    """Ready batches, with the way to count and cut one.

    `size(batch)` is its number of samples, and `cut(batch, start, stop)` a batch of just those samples. Without
    `cut` the batches must stay whole: on one process, or as `Sharded` data.
    """

    def __init__(
        self,
        data: Iterable[Any],
        *,
        size: Callable[[Any], int],
        cut: Callable[[Any, int, int], Any] | None = None,
    ) -> None:
        if not callable(size):
            raise TypeError(f"size must be a function that takes a batch and returns its sample count, not {size!r}.")
        if cut is not None and not callable(cut):
            raise TypeError(f"cut must be a function of (batch, start, stop) that returns a batch, not {cut!r}.")
        self._data, self._size, self._cut = data, size, cut

    def __iter__(self) -> Iterator[Any]:
        return iter(self._data)
