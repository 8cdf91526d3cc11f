"""Which kind of source reads the user's data, and the errors that can be found without reading it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, IterDataPipe

from abreast.data.declared import Batches, Sharded
from abreast.data.indexed import Indexed
from abreast.data.order import with_changed
from abreast.data.source import Listed, Setting, Source, length_of
from abreast.data.stream_workers import StreamedByWorkers
from abreast.data.streams import Recipe, Streamed
from abreast.errors import DataError

_TORCHDATA = "torchdata.stateful_dataloader.stateful_dataloader"


def unwrapped(data: Any) -> tuple[Any, bool, Batches | None]:
    """The data itself, whether it was declared sharded, and its `Batches` declaration."""
    sharded, declared = False, None
    while isinstance(data, (Sharded, Batches)):
        if isinstance(data, Sharded):
            sharded = True
        else:
            declared = declared or data
        data = data._data
    return data, sharded, declared


def is_factory(data: Any) -> bool:
    return callable(data) and not hasattr(data, "__iter__")


def check_data(data: Any, epochs: int | None = None) -> None:
    """`epochs` is the number of passes that are wanted, if that is known."""
    data, sharded, _ = unwrapped(data)
    kind = type(data).__name__
    if sharded and is_factory(data):
        return
    if isinstance(data, (Tensor, np.ndarray)):
        raise DataError(f"The data is a {kind}, not batches. Pass DataLoader(TensorDataset(x, y), batch_size=32).")
    if (isinstance(data, Dataset) or hasattr(data, "__getitems__")) and not isinstance(data, IterableDataset):
        raise DataError(f"The data is a {kind} of samples, not batches. Pass DataLoader(dataset, batch_size=32).")
    is_iterable = hasattr(data, "__iter__") or hasattr(data, "__getitem__")
    if not is_iterable or isinstance(data, (str, bytes, Mapping, type)):
        raise DataError(f"The data must be a DataLoader or an iterable of batches, not a {kind}.")
    if is_one_shot(data) and (epochs or 1) > 1:
        raise one_shot(data)
    if not sharded and not reads_stream(data) and length_of(data) == 0:
        raise empty(data)


def is_one_shot(data: Any) -> bool:
    """An iterator of the user's own class is given its chance, since its __iter__ may rewind it."""
    return isinstance(data, Iterator) and type(data).__module__.partition(".")[0] in ("builtins", "itertools", "torch")


def reads_stream(data: Any) -> bool:
    return isinstance(getattr(data, "dataset", data), IterableDataset)


def one_shot(data: Any) -> DataError:
    return DataError(
        f"The data is a one-shot {type(data).__name__}: it is used up after one epoch. Pass something that can be "
        "iterated again, such as a DataLoader, a list or an object whose __iter__ starts afresh, or train with steps=."
    )


def empty(data: Any) -> DataError:
    hint = "Check the dataset, and any filter or split."
    if isinstance(data, DataLoader) and data.drop_last:
        hint = f"With drop_last=True it needs at least batch_size={data.batch_size} samples."
    return DataError(f"The data is empty: the {type(data).__name__} yields no batches. {hint}")


def is_open_loader(data: Any) -> bool:
    """Whether `data` is a DataLoader that does nothing but what its options say, so that they can be followed here."""
    if not isinstance(data, DataLoader) or isinstance(data.dataset, IterDataPipe):
        return False
    return all(
        method is getattr(DataLoader, name) or method.__module__ == _TORCHDATA
        for name in ("__iter__", "_get_iterator")
        for method in [getattr(type(data), name)]
    )


def source_for(data: Any, setting: Setting, *, ready: bool, distributed: Any) -> Source:
    """`ready`: the user counts and cuts the batches. `distributed`: the loader's DistributedSampler for this world."""
    world = setting.world
    if type(data) is list or type(data) is tuple:
        return Listed(data, setting)
    if not is_open_loader(data):
        if distributed is not None and len(set(world.all_gather_object(distributed.rank))) < world.size:
            raise DataError(
                "Several ranks have a DistributedSampler of one rank. Remove it: abreast shares out batches."
            )
        return Streamed(data, setting, Recipe(data, setting.seed, setting.world.device), by_sample=False)
    if data.num_workers and not data.in_order:
        world.warn("The loader has in_order=False, but its batches are taken in order: the result depends on it.")
    batched = data.batch_sampler is not None
    if isinstance(data.dataset, IterableDataset):
        if data.num_workers:
            return StreamedByWorkers(data, setting, by_sample=batched and not ready)
        return Streamed(data, setting, Recipe.of(data, setting), by_sample=batched and not ready)
    sampler = data.batch_sampler if batched else data.sampler
    if distributed is not None and setting.share.ranks > 1:
        samples = len(distributed.dataset)
        whole = {"num_replicas": 1, "rank": 0, "num_samples": samples, "total_size": samples}
        sampler = with_changed(sampler, distributed, **whole)
        if type(sampler) is BatchSampler:
            sampler.batch_size *= world.size
    elif distributed is not None and distributed.rank != world.rank:  # the caller's loader was sent to every rank
        sampler = with_changed(sampler, distributed, rank=world.rank)
    return Indexed(data, setting, sampler, by_index=batched and not ready)
