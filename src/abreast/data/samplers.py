"""Running the user's sampler, seeded from the run's seed and the epoch. This is rule 1 of the promise."""

from __future__ import annotations

import copy
import weakref
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from itertools import islice, takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from abreast.comm import World
from abreast.data.hugging_face import is_hugging_face, must_stay_in_its_epoch
from abreast.data.wrappers import unwrap
from abreast.data.zipped import Zip, as_zip, members_of
from abreast.errors import DataError
from abreast.rng import ORDER, OWN_GENERATOR, derive, own_generators_seeded, seed_all

_STANDARD_PACKAGES = ("torch", "torchdata", "builtins", "numpy")
_started: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # samplers iterated in this process
_passes_made: dict[int, int] = {}
_LAP = 1 << 32


class Taken(NamedTuple):
    """What an epoch of a `Zip` takes from one loader, which may be part of a pass or several passes."""

    batches: int
    ended: bool
    """Whether the loader is then asked for one more, and has none."""


def pass_number(epoch: int, lap: int) -> int:
    """What a source takes for its epoch, when a `Zip` has started it again `lap` times. So each pass has its seeds."""
    return epoch + lap * _LAP


def is_first_pass(epoch: int) -> bool:
    return epoch < _LAP


def samplers_in(holder: Any) -> list[Any]:
    """`holder` (a loader or a sampler) and the samplers inside it."""
    found = [holder]
    for outer in found:
        for name, inner in getattr(outer, "__dict__", {}).items():
            is_sampler = name in ("sampler", "batch_sampler") or isinstance(inner, Sampler)
            if is_sampler and inner is not None and not any(inner is known for known in found):
                found.append(inner)
    return found


def set_epoch(holder: Any, epoch: int, seed: int, told: Any = None) -> None:
    """Calls `set_epoch` on a loader, sampler or dataset and on those inside it, but for the dataset `told`."""
    if targets := epoch_takers(holder, told):
        seed_all(seed, ORDER, epoch, -1 if told is None else -2)  # they may shuffle, and must do so alike on all ranks
    for target in targets:
        target.set_epoch(epoch % _LAP)


def epoch_takers(holder: Any, told: Any = None) -> list[Any]:
    """The innermost come first, so that a wrapper which tells its parts another number has the last word."""
    found, seen = [holder], {id(holder), id(told)}
    for outer in found:
        for inner in (*samplers_in(outer), *_datasets_in(outer)):
            if id(inner) not in seen:
                seen.add(id(inner))
                found.append(inner)
    return [target for target in reversed(found) if _takes_epoch(target) and not must_stay_in_its_epoch(target)]


def _takes_epoch(target: Any) -> bool:
    return callable(getattr(type(target), "set_epoch", None))


def _datasets_in(holder: Any) -> list[Any]:
    """torch's containers keep theirs as `dataset` or `datasets`. A wrapper with no `set_epoch` may use any name."""
    found: list[Any] = []
    for name, value in getattr(holder, "__dict__", {}).items():
        values = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else [value]
        if name in ("dataset", "datasets"):
            found += [value] if name == "dataset" else values
        elif not _takes_epoch(holder) and not isinstance(holder, Sampler):
            # The wrapper may split a Hugging Face stream by position.
            found += takewhile(lambda inner: isinstance(inner, Dataset) and not is_hugging_face(inner), values)
    return found


def iterate_seeded(sampler: Any, seed: int, epoch: int, device: torch.device) -> Generator[Any, None, None]:
    """What any sampler yields. It may draw lazily, between steps, so it is seeded for each batch."""
    with own_generators_seeded(samplers_in(sampler), seed, OWN_GENERATOR, epoch):
        seed_all(seed, ORDER, epoch, 0, device=device)
        for index, indices in enumerate(sampler, 1):
            yield indices
            seed_all(seed, ORDER, epoch, index, device=device)


def replay_earlier_epochs(
    sampler: Any, seed: int, epoch: int, device: torch.device, taken: Taken | None, ahead: int
) -> None:
    for number, draws in missed_passes(sampler, epoch, taken, ahead):
        with closing(iterate_seeded(sampler, seed, number, device)) as items:
            deque(islice(items, draws), maxlen=0)


def missed_passes(sampler: Any, epoch: int, taken: Taken | None, ahead: int) -> Iterator[tuple[int, int | None]]:
    """After a resume, the earlier passes that a custom sampler must make: it may count them or shuffle in place.

    Each comes with how often the sampler is drawn from, or None for to its end. `taken` is what an epoch of a `Zip`
    takes from the loader, whose workers draw `ahead` batches more.
    """
    samplers = samplers_in(sampler)
    custom = next(
        (inner for inner in samplers if type(inner).__module__.partition(".")[0] not in _STANDARD_PACKAGES), None
    )
    if custom is None or id(custom) in _started or any(hasattr(inner, "set_epoch") for inner in samplers):
        return
    with suppress(TypeError):  # it has __slots__
        _started[id(custom)] = custom
    length = len(sampler) or 1
    batches, ended = taken or (length, True)
    for earlier in range(_passes_made.pop(id(custom), 0), epoch % _LAP):
        for lap, left in enumerate(range(batches, 0, -length)):
            yield pass_number(earlier, lap), None if left + ended > length else left + ahead


def stand_in_for(sampler: Any, lists: Any) -> Any:
    """An object that yields what `lists()` does. In all else it is the sampler, which the loader may use."""

    class StandIn:
        def __getattribute__(self, name: str) -> Any:
            return getattr(sampler, name)

        def __setattr__(self, name: str, value: Any) -> None:
            setattr(sampler, name, value)

        def __len__(self) -> int:
            return len(sampler)

        def __iter__(self) -> Iterator[Any]:
            return lists()

    if hasattr(type(sampler), "set_epoch"):  # it is looked for on the class
        StandIn.set_epoch = type(sampler).set_epoch  # type: ignore[attr-defined]
    return StandIn()


def _samplers_of(data: Any) -> list[Any]:
    data = as_zip(unwrap(data)[0])
    loaders = members_of(data).values() if isinstance(data, Zip) else [data]
    return [sampler for loader in loaders for sampler in samplers_in(unwrap(loader)[0])]


def started_in(data: Any) -> list[int]:
    """The places of the data's samplers that need no replay. Their state travels to workers and back."""
    return [place for place, sampler in enumerate(_samplers_of(data)) if id(sampler) in _started]


def mark_started(data: Any, places: list[int], passes: int | None = None) -> None:
    """Takes another process's `started_in`. A restarted worker still replays the epochs after the first `passes`."""
    for place, sampler in enumerate(_samplers_of(data) if places else ()):
        if place in places and passes is None:
            _started[id(sampler)] = sampler
        elif place in places and passes is not None:
            _passes_made[id(sampler)] = passes


def order_as_tensor(batch_sampler: Any, seed: int, epoch: int) -> Tensor | None:
    """The indices that `iterate_seeded` would yield, as one tensor, if these are PyTorch's own samplers."""
    if type(batch_sampler) is not BatchSampler:
        return None
    sampler: Any = batch_sampler.sampler
    kind = type(sampler)
    if kind is SequentialSampler:
        order = torch.arange(len(sampler), device="cpu")
    elif kind is RandomSampler and not sampler.replacement and sampler.num_samples <= len(sampler.data_source):
        generator = _generator(sampler, seed, epoch)
        if sampler.generator is None:
            generator.manual_seed(int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)))
        order = torch.randperm(len(sampler.data_source), generator=generator, device="cpu")[: sampler.num_samples]
    elif kind is SubsetRandomSampler and (indices := as_indices(sampler.indices)) is not None:
        order = indices[torch.randperm(len(indices), generator=_generator(sampler, seed, epoch), device="cpu")]
    elif kind is WeightedRandomSampler and sampler.weights.is_cpu:
        generator = _generator(sampler, seed, epoch)
        order = torch.multinomial(sampler.weights, sampler.num_samples, sampler.replacement, generator=generator)
    else:
        return None
    return order[: len(order) - len(order) % batch_sampler.batch_size] if batch_sampler.drop_last else order


def _generator(sampler: Any, seed: int, epoch: int) -> torch.Generator:
    return torch.Generator().manual_seed(derive(seed, ORDER if sampler.generator is None else OWN_GENERATOR, epoch, 0))


def as_indices(values: Any) -> Tensor | None:
    """`values` as a tensor, if they are whole numbers."""
    if isinstance(values, range):
        values = np.arange(values.start, values.stop, values.step)
    elif isinstance(values, Tensor):
        values = values.cpu().numpy()
    elif not isinstance(values, (list, tuple, np.ndarray)) or not len(values) or not np.isscalar(values[0]):
        return None
    array = np.array(values)
    return (
        torch.from_numpy(array.astype(np.int64, copy=False)) if array.ndim == 1 and array.dtype.kind in "iu" else None
    )


def distributed_sampler(loader: DataLoader[Any], world: World) -> DistributedSampler[Any] | None:
    """The DistributedSampler that shards `loader` over this world, if there is one."""
    for sampler in samplers_in(loader):
        if isinstance(sampler, DistributedSampler) and getattr(sampler, "num_replicas", 1) > 1:
            if sampler.num_replicas == world.size:
                return sampler
            text = (
                f"The loader's DistributedSampler is for {sampler.num_replicas} ranks, but this run has {world.size}, "
                "so some samples are never seen. Remove the sampler: abreast shares out each batch itself."
            )
            if world.size > 1:
                raise DataError(text)
            world.warn(text)
    return None


def copy_with(outer: Any, inner: Any, **attributes: Any) -> Any:
    """A copy of the sampler `outer` in which the sampler `inner` has these attributes."""
    if not any(sampler is inner for sampler in samplers_in(outer)):
        return outer
    clone = copy.copy(outer)
    if outer is not inner:
        attributes = {name: copy_with(value, inner, **attributes) for name, value in vars(outer).items()}
    vars(clone).update(attributes)
    return clone
