"""The user's data, changed so that its random numbers do not depend on how a batch is cut."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from abreast.data.checks import is_open_loader
from abreast.data.collated import Cutter
from abreast.data.transfer import copy_batch
from abreast.data.wrappers import Batches
from abreast.data.zipped import Zip, as_zip, members_of, with_members
from abreast.rng import LOADING, seed_all

Context = Callable[[], AbstractContextManager[Any]]


def loads_pieces(data: Any) -> bool:
    """Whether each piece is loaded and collated by itself. Other data is loaded whole, and then cut."""
    if isinstance(data := as_zip(data), Zip):
        return any(map(loads_pieces, members_of(data).values()))
    return is_open_loader(data) and data.batch_sampler is not None


def seeded_by_sample(data: Any, vary: str, context: Context) -> Any:
    """Each sample is loaded under a seed of its own, and each piece is collated under the same one."""
    if not loads_pieces(data):
        return data
    if isinstance(data := as_zip(data), Zip):
        return with_members(data, lambda loader: seeded_by_sample(loader, vary, context))
    loader, twice = copy.copy(data), vary == "loading twice"
    loader.collate_fn = partial(_collate, data.collate_fn, int(vary == "collate"), twice, context)
    if not isinstance(data.dataset, IterableDataset):  # every rank reads all of a stream
        vars(loader)["dataset"] = _SeededSamples(data.dataset, int(vary == "samples"), twice, context)
    return loader


def collated_whole(data: Any) -> Any:
    """Each batch is collated as in a plain loop, and then cut."""
    if isinstance(data := as_zip(data), Zip):
        return with_members(data, lambda loader: collated_whole(loader) if loads_pieces(loader) else loader)
    measure = Cutter(lambda text: None).measure
    return Batches(data, size=lambda batch: measure(batch)[0], cut=lambda batch, *span: measure(batch)[1](*span))


def _seeded(load: Callable[[], Any], path: tuple[int, ...], twice: bool, context: Context) -> Any:
    for _ in range(1 + twice):
        seed_all(0, LOADING, *path)
        with context():
            value = load()
    return value


def _collate(collate: Callable[[Any], Any], seed: int, twice: bool, context: Context, samples: Any) -> Any:
    return _seeded(lambda: collate(copy_batch(samples) if twice else samples), (seed,), twice, context)


class _SeededSamples(Dataset[Any]):
    def __init__(self, dataset: Any, seed: int, twice: bool, context: Context) -> None:
        self.dataset, self._seed, self._twice, self._context = dataset, seed, twice, context

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, indices: Any) -> Any:
        samples = []
        for index in indices:
            path = (self._seed, zlib.crc32(repr(index).encode()))
            loaded = _seeded(partial(self._load, [index]), path, self._twice, self._context)
            if not isinstance(loaded, list) or len(loaded) != 1:  # the dataset collates for itself
                return self._load(indices)
            samples += loaded
        return samples

    def _load(self, indices: Any) -> Any:
        getitems = getattr(self.dataset, "__getitems__", None)
        return getitems(indices) if getitems else [self.dataset[index] for index in indices]
