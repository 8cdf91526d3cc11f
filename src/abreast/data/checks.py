"""What kind of data the user has passed, and the errors that can be found without reading it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, TypeGuard

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, IterDataPipe

from abreast.data.graphs import FINISHING
from abreast.data.hugging_face import shuffle_buffer_size
from abreast.data.wrappers import resumes_quickly, unwrap
from abreast.data.zipped import Zip, as_zip, holds_loaders, is_combined_loader, members_of, name_of
from abreast.errors import DataError

_TORCHDATA = "torchdata.stateful_dataloader.stateful_dataloader"
_EVALUATE_EACH = "Validation and `evaluate` take several loaders as a dict by name, and `predict` takes one at a time."
WHOLE_LOADERS = "Give the Zip loaders over the whole data: abreast shares out each batch itself."


def is_factory(data: Any) -> bool:
    return callable(data) and not hasattr(data, "__iter__")


def check_data(data: Any, epochs: int | None = None, *, training: bool = True) -> None:
    """Raises DataError unless `data` is an iterable of batches that can serve `epochs` passes."""
    quick, (data, sharded, _) = resumes_quickly(data), unwrap(data)
    kind = type(data).__name__
    if sharded and is_factory(data):
        return
    if quick:
        check_quick_resume(data)
    if isinstance(zipped := as_zip(data) if training and not sharded else data, Zip):
        _check_zip(zipped, sharded, training)
        return
    if isinstance(data, Mapping) and not data:
        raise DataError(f"The data is an empty {kind}. Pass a loader{'' if training else ', or a dict of loaders'}.")
    if isinstance(data, Mapping) or holds_loaders(data):
        raise DataError(f"The data must be a DataLoader or an iterable of batches, not {_several(data, training)}")
    if isinstance(data, (Tensor, np.ndarray)):
        raise DataError(f"The data is a {kind}, not batches. Pass DataLoader(TensorDataset(x, y), batch_size=32).")
    if (isinstance(data, Dataset) or hasattr(data, "__getitems__")) and not isinstance(data, IterableDataset):
        raise DataError(f"The data is a {kind} of samples, not batches. Pass DataLoader(dataset, batch_size=32).")
    is_iterable = hasattr(data, "__iter__") or hasattr(data, "__getitem__")
    if not is_iterable or isinstance(data, (str, bytes, type)):
        raise DataError(f"The data must be a DataLoader or an iterable of batches, not a {kind}.")
    if is_one_shot(data) and (epochs or 1) > 1:
        raise one_shot_error(data)
    if not sharded and not reads_stream(data) and length_of(data) == 0:
        raise empty_error(data)


def _several(data: Any, training: bool) -> str:
    given = f"a {type(data).__name__}{'' if isinstance(data, Mapping) else ' of loaders'}."
    if not training:
        return f"{given} {_EVALUATE_EACH}"
    return f"{given} To take a batch from each of several loaders in every step, pass abreast.data.Zip(loaders)."


def _check_zip(zipped: Zip, sharded: bool, training: bool) -> None:
    if not training:
        raise DataError(f"Zip is only for training, since it repeats samples or leaves them out. {_EVALUATE_EACH}")
    if sharded:
        raise DataError(f"A Zip cannot be Sharded. {WHOLE_LOADERS}")
    for keys, member in members_of(zipped).items():
        subject, (loader, sharded, _) = f"The loader {name_of(keys)!r} of the Zip", unwrap(member)
        if sharded:
            raise DataError(f"{subject} is Sharded. {WHOLE_LOADERS}")
        if resumes_quickly(member):
            raise DataError(f"{subject} is a QuickResume, which Zip does not take. Leave it out: it is then replayed.")
        if isinstance(loader, Zip):
            raise DataError(f"{subject} is a Zip itself. Put its dict of loaders in its place.")
        if is_one_shot(loader):
            raise DataError(
                f"{subject} is a one-shot {type(loader).__name__}, but a Zip starts each loader afresh in every epoch. "
                "Pass the loader itself, with no cycle or iter around it, or an object whose __iter__ starts afresh."
            )
        try:
            check_data(member)
        except DataError as error:
            raise DataError(f"{subject} cannot be used. {error}") from None


def check_quick_resume(data: Any) -> None:
    if not shuffle_buffer_size(stream_in(data)):
        raise DataError(
            "QuickResume is for a Hugging Face IterableDataset that was shuffled, or a plain DataLoader over one, and "
            f"this {type(stream_in(data)).__name__} has no shuffle buffer that abreast can see. Leave it out: other "
            "streams go on from their state if they have state_dict and load_state_dict."
        )


def stream_in(data: Any) -> Any:
    """What abreast iterates over, if `data` is a stream."""
    return data.dataset if is_open_loader(data) else data


def is_one_shot(data: Any) -> bool:
    """An iterator of the user's own class does not count, since its __iter__ may rewind it."""
    return isinstance(data, Iterator) and type(data).__module__.partition(".")[0] in ("builtins", "itertools", "torch")


def reads_stream(data: Any) -> bool:
    return isinstance(getattr(data, "dataset", data), IterableDataset)


def one_shot_error(data: Any) -> DataError:
    return DataError(
        f"The data is a one-shot {type(data).__name__}: it is used up after one epoch. Pass something that can be "
        "iterated again, such as a DataLoader, a list or an object whose __iter__ starts afresh, or train with steps=."
    )


def empty_error(data: Any) -> DataError:
    hint = "Check the dataset, and any filter or split."
    if is_loader(data) and data.drop_last:
        hint = f"With drop_last=True it needs at least batch_size={data.batch_size} samples."
    return DataError(f"The data is empty: the {type(data).__name__} yields no batches. {hint}")


def is_loader(data: Any) -> TypeGuard[DataLoader[Any]]:
    """A subclass that skips DataLoader's `__init__` has none of its options, and is just an iterable."""
    return isinstance(data, DataLoader) and {"dataset", "batch_sampler", "persistent_workers"} <= vars(data).keys()


def is_open_loader(data: Any) -> bool:
    """Whether `data` is a DataLoader with the standard iterator, so that its options fully describe its loading."""
    if not is_loader(data) or isinstance(data.dataset, IterDataPipe):
        return False
    return all(
        method is getattr(DataLoader, name) or method.__module__ in (_TORCHDATA, *FINISHING)
        for name in ("__iter__", "_get_iterator")
        for method in [getattr(type(data), name)]
    )


def batches_ahead(loader: DataLoader[Any]) -> int:
    """How many batches its workers load before they are asked for."""
    return loader.num_workers * (loader.prefetch_factor or 0)


def length_of(data: Any) -> int | None:
    if is_combined_loader(data):  # it has a length only while it is being read
        return None
    try:
        return len(data)
    except (TypeError, NotImplementedError, OverflowError, ValueError):  # the last is torch-geometric's way
        return None
