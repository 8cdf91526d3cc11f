"""Loading the next batch while an accelerator works on this one."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from abreast.comm import World
from abreast.data.pieces import Batch, MicroBatchSize
from abreast.data.transfer import ATOMS
from abreast.rng import preserved

MOST_WATCHED = 128
"""How many of the values in a loader are compared between two steps."""
LONGEST_WATCHED = 16
"""Of a longer list or dict, only the length is compared."""


class ReadAhead:
    """One pass over `batches`, in which `load_next` may fetch a batch before it is asked for.

    A plain loop would have loaded that batch after the step's end. So it is loaded again if the dataset has changed
    by then, and an error in it waits for its turn.
    """

    def __init__(self, batches: Iterator[Batch], data: Any, world: World, micro: MicroBatchSize) -> None:
        self._batches, self._world, self._micro = batches, world, micro
        # Loader workers run ahead in a plain loop too.
        self._loader = data if isinstance(data, DataLoader) and not data.num_workers else None
        self._next: list[Batch | Exception | None] = []
        self._stopped = False

    def load_next(self) -> None:
        if self._next or self._stopped:
            return
        with preserved(self._world.device):  # the optimizer may draw from the generators next
            try:
                self._next.append(next(self._batches, None))
            except Exception as error:
                self._next.append(error)
        self._cut_for, self._seen = self._micro(), self._look()

    def batches(self) -> Generator[Batch, None, None]:
        try:
            while (batch := self._take() if self._next else next(self._batches, None)) is not None:
                yield batch
        finally:
            self._stopped = True

    def _take(self) -> Batch | None:
        batch = self._next.pop()
        if isinstance(batch, Exception):
            raise batch
        dataset, sampler = self._look()
        self._stopped = (dataset, sampler) != self._seen
        if sampler != self._seen[1]:
            self._world.warn(
                "The sampler changed between two steps, but on an accelerator the next batch's indices had been drawn "
                "already, so the change comes one batch later than in a plain loop. Change it at the end of an epoch."
            )
        stale = self._stopped or self._cut_for != self._micro()
        return batch.recut(self._micro()) if batch is not None and stale else batch

    def _look(self) -> tuple[list[Any], list[Any]]:
        if (loader := self._loader) is None:
            return [], []
        sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        return _outline([loader.dataset, loader.collate_fn], None), _outline([sampler], loader.dataset)


def _outline(roots: Sequence[Any], left_out: Any) -> list[Any]:
    """Values that change when an attribute in `roots`, or near them, is set or a tensor there is written to."""
    values, outline = list(roots), list[Any]()
    for value in values:
        if type(value) in ATOMS:
            outline.append(repr(value) if value != value else value)
        elif isinstance(value, Tensor):
            outline.append((id(value), 0 if value.is_inference() else value._version))
        elif value is not left_out:
            inner = value if isinstance(value, (list, tuple, set, dict)) else getattr(value, "__dict__", ())
            outline.append((id(value), len(inner)))
            if len(values) < MOST_WATCHED and len(inner) <= (LONGEST_WATCHED if inner is value else MOST_WATCHED):
                values += inner.values() if isinstance(inner, dict) else inner
    return outline
