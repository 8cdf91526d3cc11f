"""Cheap digests that tell whether two ranks, or a run and its checkpoint, have the same data."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Dataset, RandomSampler, Subset, SubsetRandomSampler

from abreast.data.checks import length_of
from abreast.data.references import reachable
from abreast.errors import DataError
from abreast.tree import children

_SPLIT = "subset indices"
_SEED_THE_SPLIT = (
    "Seed before splitting: call torch.manual_seed(0) first, or pass "
    "generator=torch.Generator().manual_seed(0) to random_split."
)
_NEW_DATA = "To go on with this data from its beginning, call fit(..., resume=True, new_data=True)."
IF_SHARDED = "If each rank is meant to have its own part, wrap it in abreast.data.Sharded."


def digest_values(tree: Any) -> str:
    """A digest of some of the values in `tree`, equal in every process."""
    return f"{zlib.crc32(repr(_subsample(tree, 0)).encode()):08x}"


def _subsample(node: Any, depth: int) -> Any:
    if isinstance(node, Tensor):
        if node.layout != torch.strided or node.is_nested or node.device.type not in ("cpu", "cuda"):
            return None
    elif not isinstance(node, (np.ndarray, np.generic)):
        values = children(node) if depth < 4 else None
        if values is not None:
            return [_subsample(value, depth + 1) for value in _strided(values, 16)]
        return node if isinstance(node, (int, float, str, bytes)) else None  # another repr may hold an address
    if node.dtype == object:
        return None
    return (node[tuple(slice(None, None, max(1, n // 4)) for n in node.shape)] if node.ndim else node).tolist()


def _strided(values: Any, count: int) -> Any:
    return values[:: max(1, len(values) // count)]


def digest_contents(data: Any) -> list[str]:
    """Digests of a list's items, or of the tensors, arrays and lists in which a dataset keeps its samples."""
    if isinstance(data, (list, tuple)):
        return [digest_values(item) for item in _strided(data, 4)]
    found, lengths = [], {length_of(data)}
    for _, value in reachable(data, code=False):
        if isinstance(value, Dataset):
            lengths.add(length_of(value))
        elif isinstance(value, (Tensor, np.ndarray, list)) and rows_of(value) in lengths - {None}:
            # A list with gaps is a cache, which fills by itself.
            if not isinstance(value, list) or all(item is not None for item in _strided(value, 16)):
                found.append(digest_values(value))
            if len(found) == 8:
                break
    return found


def rows_of(value: Any) -> int | None:
    return length_of(value) if getattr(value, "ndim", 1) and not getattr(value, "is_nested", False) else None


def digest_indices(groups: Sequence[Any]) -> str:
    some = [
        _strided(group, 64) if isinstance(group, (list, tuple, range, np.ndarray, Tensor)) else () for group in groups
    ]
    plain = [group.tolist() if hasattr(group, "tolist") else [_subsample(i, 0) for i in group] for group in some]
    return f"{zlib.crc32(repr(plain).encode()):08x}"


def loader_fingerprint(loader: DataLoader[Any]) -> dict[str, Any]:
    """Checkpoints store it, and error messages quote its keys."""
    found: dict[str, Any] = {
        "dataset length": length_of(loader.dataset),
        "batch size": getattr(loader.batch_sampler, "batch_size", None),
    }
    if type(loader.sampler) is RandomSampler:
        found["shuffle"] = True
    groups = [*_subset_indices(loader.dataset)]
    if isinstance(loader.sampler, SubsetRandomSampler):
        groups.append(loader.sampler.indices)
    return {**found, _SPLIT: digest_indices(groups)} if groups else found


def _subset_indices(dataset: Any, depth: int = 0) -> Iterator[Any]:
    """The indices of every Subset in `dataset`, also inside a wrapper that adds a transform."""
    if isinstance(dataset, Subset):
        yield dataset.indices
    inner = dataset.datasets[:8] if isinstance(dataset, ConcatDataset) else getattr(dataset, "__dict__", {}).values()
    for value in inner if depth < 4 else ():
        if isinstance(value, Dataset):
            yield from _subset_indices(value, depth + 1)


def check_same_data(saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    key = _first_difference(saved, now)
    if key is not None and key.startswith(_SPLIT):
        raise DataError(
            f"The data's {key} are not those of the run that is being resumed. {_SEED_THE_SPLIT} {_NEW_DATA}"
        )
    if key is not None:
        raise DataError(
            f"The run that is being resumed had {key} {saved.get(key)}, but this data has {key} {now.get(key)}. "
            f"Resume with the same data, or start a new run in another run_dir. {_NEW_DATA}"
        )


def check_same_on_ranks(fingerprints: Sequence[Mapping[str, Any]]) -> None:
    for rank, theirs in enumerate(fingerprints):
        key = _first_difference(fingerprints[0], theirs)
        if key is not None and key.startswith(_SPLIT):
            raise DataError(f"The data's {key} differ between rank 0 and rank {rank}. {_SEED_THE_SPLIT} {IF_SHARDED}")
        if key is not None:
            raise DataError(
                f"The data differs between ranks: {key} is {fingerprints[0].get(key)} on rank 0 and "
                f"{theirs.get(key)} on rank {rank}. Every rank needs the same data. {IF_SHARDED}"
            )


def _first_difference(one: Mapping[str, Any], other: Mapping[str, Any]) -> str | None:
    return next((key for key in {**one, **other} if one.get(key) != other.get(key)), None)
