"""Wrappers by which the user declares that data is sharded, how its batches are cut, or how it may resume."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, cast

from abreast.data.graphs import without_prefetcher

if TYPE_CHECKING:
    from abreast.comm import World


class Sharded:
    """Data of which each rank has its own part. The global batch is the union of the ranks' batches.

    Args:
        data: This rank's loader or iterable, or a function that takes the `World` and returns it. Ranks may have
            different numbers of batches, or none.

    Returns:
        Data to pass to `fit`, `evaluate` or `predict`, or to an Engine.
    """

    def __init__(self, data: Iterable[Any] | Callable[[World], Iterable[Any]]) -> None:
        self.data = data


class Batches:
    """Batches that are already collated, with the way to count and cut one.

    Args:
        data: A loader, or any iterable of batches.
        size: `size(batch)` returns the batch's number of samples.
        cut: `cut(batch, start, stop)` returns a batch of just those samples. It may be left out where no batch is
            cut: with no `micro_batch_size`, on one process or inside `Sharded`.

    Returns:
        An iterable of the same batches, to pass wherever a loader is taken.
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
        self.data, self.size, self.cut = data, size, cut

    def __iter__(self) -> Iterator[Any]:
        return iter(self.data)


class QuickResume:
    """A shuffled Hugging Face stream that resumes from its state, and is not read again from the epoch's start.

    The result is then not the unbroken run's: that epoch skips the samples that were in the shuffle buffer and may
    repeat up to as many, and the rest come in another order. Each such resume warns of it.

    Args:
        data: A DataLoader over a shuffled `datasets.IterableDataset`, or such a dataset that yields batches.

    Returns:
        An iterable of the same batches, to pass wherever a loader is taken.
    """

    def __init__(self, data: Data) -> None:
        self.data = data

    def __iter__(self) -> Iterator[Any]:
        return iter(cast(Iterable[Any], self.data))

    def __getattr__(self, name: str) -> Any:
        """It stands in for the loader, whose `dataset` and `collate_fn` the handback from workers looks for."""
        if name == "data" or name.startswith("_"):  # as while it is unpickled
            raise AttributeError(name)
        return getattr(self.data, name)


def resumes_quickly(data: Any) -> bool:
    """Whether one of the wrappers is `QuickResume`."""
    while isinstance(data, (Sharded, Batches)):
        data = data.data
    return isinstance(data, QuickResume)


def unwrap(data: Any, keep_prefetcher: bool = False) -> tuple[Any, bool, Batches | None]:
    """The data inside the wrappers, whether one of them was `Sharded`, and the outermost `Batches`."""
    sharded, declared = False, None
    while isinstance(data, (Sharded, Batches, QuickResume)):
        if isinstance(data, Sharded):
            sharded = True
        elif isinstance(data, Batches):
            declared = declared or data
        data = data.data
    return data if keep_prefetcher else without_prefetcher(data), sharded, declared


Data = Iterable[Any] | Batches | Sharded
"""A DataLoader, or any other source of batches."""
