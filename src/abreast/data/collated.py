"""Counting and cutting batches that arrive already collated. An ambiguous batch dimension is an error."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from abreast.data.fingerprint import digest_values, rows_of
from abreast.data.wrappers import Batches
from abreast.errors import DataError
from abreast.tree import attributes, check_batch_depth, children, extras, rebuild

Path = tuple[int, ...]
Cut = Callable[[int, int], Any]

_SHARED_TYPES = (str, bytes, type(None))  # the same for every sample, so each piece may have them
ADVICE = (
    "Say how with abreast.data.Batches(data, size=lambda batch: ..., cut=lambda batch, start, stop: ...), "
    "or pass a DataLoader with a batch_size and no wrapper around it, whose batches are cut before they are collated."
)
_OR_WHOLE = (
    "To run each batch whole on one process, use one device and no micro_batch_size, or pass "
    "abreast.data.Batches(data, size=lambda batch: 1)."
)


class UncuttableError(DataError):
    """It is not known how to cut a batch."""


class UncountableError(UncuttableError):
    """It cannot be told how many samples a batch has."""


class Cutter:
    """Infers the batch dimension of one source's batches. A nested list may hold either samples or fields."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._shared: dict[tuple[Any, ...], str | None] = {}
        """For the attributes of earlier batches' containers: a digest, or None if they had a row per sample."""
        self._holds_samples: dict[Path, bool] = {}  # for the lists of earlier batches

    def measure(self, batch: Any) -> tuple[int, Cut]:
        """The batch's number of samples, and a function that cuts out those from `start` to `stop`."""
        size = flat_size(batch)
        if size is None:
            sizes = self._sizes(batch, ())
            if sizes is None or len(sizes) != 1:
                raise UncountableError(
                    f"Cannot tell how many samples are in this batch, so it cannot be cut: {_describe(batch)}. "
                    f"{ADVICE} {_OR_WHOLE}"
                )
            (size,) = sizes
            self._record_lists(batch, (), size)
        return size, partial(self._cut, batch, batch, (), size)

    def _sizes(self, node: Any, path: Path) -> set[int] | None:
        """Every sample count that `node` could have; None if it fits any."""
        if isinstance(node, (Tensor, np.ndarray)):
            return {node.size(0) if isinstance(node, Tensor) else len(node)} if node.ndim else None
        if isinstance(node, PackedSequence):
            return {int(node.batch_sizes[0])}
        values = children(node)
        if values is None:
            return None
        check_batch_depth(len(path))
        if not is_sequence(node):
            return self._field_sizes(values, path)
        as_samples, as_fields = self._list_sizes(node, path)
        if as_samples and as_fields and path in self._holds_samples:
            return as_samples if self._holds_samples[path] else as_fields
        return as_samples | as_fields if values else None

    def _field_sizes(self, values: Iterable[Any], path: Path) -> set[int] | None:
        found = [sizes for k, value in enumerate(values) if (sizes := self._sizes(value, (*path, k))) is not None]
        return set.intersection(*found) if found else None

    def _list_sizes(self, node: Sequence[Any], path: Path) -> tuple[set[int], set[int]]:
        """A list's sample counts if its items are samples, and if they are fields."""
        if all(_is_scalar(item) or (type(item) is list and path and _all_numbers(item)) for item in node):
            return {len(node)}, set()
        # At the top, [a, b] is how fields are collated, so two time-major tensors must not pass for two samples.
        as_samples = {len(node)} if path and alike(node) else set()
        if alike(node) and len(node) > 1 and any(map(_is_number, children(node[0]) or ())):
            return as_samples, set()  # uncollated samples, such as [(x, 3), (x, 1)]
        return as_samples, self._field_sizes(node, path) or set()

    def _items_are_samples(self, node: Sequence[Any], path: Path, size: int) -> bool | None:
        as_samples, as_fields = (size in sizes for sizes in self._list_sizes(node, path))
        return self._holds_samples.get(path) if as_samples == as_fields else as_samples

    def _record_lists(self, node: Any, path: Path, size: int) -> None:
        """Records which lists hold samples: a later batch of 2 with two views, [2 rows, 2 rows], is ambiguous."""
        if is_sequence(node):
            samples = self._items_are_samples(node, path, size)
            if samples is not None:
                self._holds_samples[path] = samples
            if samples is not False:
                return
        for k, value in enumerate(children(node) or ()):
            self._record_lists(value, (*path, k), size)

    def _cut(self, batch: Any, node: Any, path: Path, size: int, start: int, stop: int) -> Any:
        if isinstance(node, np.ndarray) and node.ndim:
            return node[start:stop]
        if isinstance(node, Tensor) and node.ndim and node.layout == torch.strided:
            return node[start:stop]
        values = children(node)
        if isinstance(node, _SHARED_TYPES) or values == []:
            return node
        if values is None or isinstance(node, PackedSequence):
            raise _uncuttable(batch, f"{_describe(node)} has no first axis with one entry per sample")
        if is_sequence(node) and (path or not any(isinstance(value, Tensor) and value.ndim for value in values)):
            samples = self._items_are_samples(node, path, size)
            if samples is None:
                raise _uncuttable(batch, f"the {size} items of {_describe(node)} could be samples or fields")
            if samples and type(node) in (list, tuple):
                return node[start:stop]
            if samples:
                return self._with_extras(batch, node, rebuild(node, values[start:stop]), path, size, start, stop)
        piece = rebuild(node, [self._cut(batch, v, (*path, k), size, start, stop) for k, v in enumerate(values)])
        return self._with_extras(batch, node, piece, path, size, start, stop)

    def _with_extras(self, batch: Any, node: Any, piece: Any, path: tuple[Any, ...], size: int, *span: int) -> Any:
        """Cuts what the container `node` keeps in attributes, such as a BatchEncoding's encodings."""
        for name, value in extras(node).items():
            if type(piece) is not type(node):
                raise _uncuttable(batch, f"a {type(node).__name__} cannot be made again with its attribute {name!r}")
            if getattr(piece, name, None) is value:  # else the constructor has computed it for the piece
                object.__setattr__(piece, name, self._cut_extra(batch, value, (*path, name), name, size, *span))
        return piece

    def _cut_extra(self, batch: Any, value: Any, path: tuple[Any, ...], name: str, size: int, *span: int) -> Any:
        """A value with a row per sample is cut. Any other goes to every piece, if it is the same in every batch."""
        check_batch_depth(len(path))
        if isinstance(value, (*_SHARED_TYPES, bool)) or callable(value):
            return value
        is_array = isinstance(value, (Tensor, np.ndarray)) and value.ndim > 0
        values = None if is_array else children(value)
        if values is not None and not is_sequence(value):
            parts = [self._cut_extra(batch, v, (*path, k), name, size, *span) for k, v in enumerate(values[:64])]
            return value if all(map(operator.is_, parts, values)) else rebuild(value, parts + values[64:])
        digest, known = digest_values(value), path in self._shared
        if known and self._shared[path] == digest:
            return value
        if (is_array or values is not None) and len(value) == size:
            self._shared[path] = None
            return value[slice(*span)]
        if _is_number(value):
            if known or value == size:
                self._warn(
                    f"Every piece of a batch gets the whole batch's attribute {name!r}. If that number counts or sums "
                    f"over the samples, the result is wrong. {ADVICE}"
                )
        elif known or _may_follow_samples(value, size):
            raise _uncuttable(batch, f"its attribute {name!r}, {_describe(value)}, may hold data of single samples")
        self._shared[path] = digest
        return value


def _may_follow_samples(value: Any, size: int) -> bool:
    """Whether a value with no row per sample looks like offsets, is time-major, or holds something with such rows."""
    if isinstance(value, (Tensor, np.ndarray)):
        return size in value.shape[:2] or value.shape[:1] == (size + 1,)
    inner = children(value) or list(attributes(value).values())
    return any(isinstance(item, (Tensor, np.ndarray, list)) and rows_of(item) == size for item in inner[:64])


def flat_size(batch: Any) -> int | None:
    """The fast path for a tuple, list or dict of tensors of one length."""
    kind, size = type(batch), None
    if kind is tuple or kind is list or kind is dict:
        for value in batch.values() if kind is dict else batch:
            shape = value.shape if type(value) is Tensor and not value.is_nested else ()
            if not shape or (size is not None and shape[0] != size):
                return None
            size = shape[0]
    return size


def measure_declared(declared: Batches, batch: Any) -> tuple[int, Cut]:
    """Like `Cutter.measure`, with the user's functions."""
    return _declared_size(declared, batch), partial(_declared_cut, declared, batch)


def _declared_size(declared: Batches, batch: Any) -> int:
    size = declared.size(batch)
    try:
        return operator.index(size)
    except TypeError:
        raise DataError(f"The size function of Batches must return a whole number, not {_describe(size)}.") from None


def _declared_cut(declared: Batches, batch: Any, start: int, stop: int) -> Any:
    if declared.cut is None:
        raise UncuttableError(
            "A batch must be cut for several processes or for micro_batch_size, but Batches was given no cut. "
            "Add cut=lambda batch, start, stop: ..., which returns a batch of just those samples."
        )
    part = declared.cut(batch, start, stop)
    if (size := _declared_size(declared, part)) != stop - start:
        raise DataError(f"Batches: cut(batch, {start}, {stop}) returned {size} samples by size(), not {stop - start}.")
    return part


def is_sequence(node: Any) -> bool:
    return isinstance(node, (list, tuple)) and not hasattr(node, "_fields")


def alike(items: Sequence[Any]) -> bool:
    """Whether these could be samples of one kind."""
    return len({_kind(item) for item in items if item is not None}) <= 1


def _kind(item: Any) -> object:
    if isinstance(item, (Tensor, np.ndarray)):
        return item.dtype, item.ndim
    return frozenset(item) if isinstance(item, Mapping) else type(item)


def _is_number(item: Any) -> bool:
    return isinstance(item, (int, float, np.number)) or (isinstance(item, (Tensor, np.ndarray)) and not item.ndim)


def _all_numbers(items: list[Any]) -> bool:
    return not items or (_is_number(items[0]) and _is_number(items[-1]))


def _is_scalar(item: Any) -> bool:
    return not item.ndim if isinstance(item, (Tensor, np.ndarray)) else children(item) is None


def _uncuttable(batch: Any, why: str) -> DataError:
    return UncuttableError(f"Cannot cut this batch into pieces, since {why}: {_describe(batch)}. {ADVICE} {_OR_WHOLE}")


def _describe(node: Any, depth: int = 0) -> str:
    if isinstance(node, (Tensor, np.ndarray)) and not getattr(node, "is_nested", False):
        return f"{type(node).__name__}{list(node.shape)}"
    values = children(node)
    if values is None or depth == 3 or isinstance(node, PackedSequence):
        return type(node).__name__
    shown = [_describe(value, depth + 1) for value in values[:6]]
    if isinstance(node, Mapping) or dataclasses.is_dataclass(node):
        names = islice(node, 6) if isinstance(node, Mapping) else (field.name for field in dataclasses.fields(node))
        shown = [f"{name}: {text}" for name, text in zip(names, shown, strict=False)]
    return f"{type(node).__name__}({', '.join(shown)}{', ...' * (len(values) > 6)})"
