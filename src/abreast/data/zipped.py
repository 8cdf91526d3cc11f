"""`Zip`: several training loaders as one. `zip_source.py` reads it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any, Literal

from torch.utils.data import DataLoader

from abreast.data.wrappers import Batches, QuickResume, Sharded
from abreast.errors import DataError
from abreast.tree import MAX_DEPTH

Keys = tuple[Any, ...]
"""Where a loader stands in the dicts and lists that hold it."""
_ENDED = object()


class Zip:
    """Several training loaders that are read side by side. Each step gets a batch from every one.

    Args:
        loaders: A dict, list or tuple of loaders or other iterables of batches, which may be nested. The step gets
            the same structure, with a piece of each loader's batch in that loader's place.
        until: With "longest", an epoch lasts until every loader has ended once, and one that ends earlier starts
            again in a new order. With "shortest", it ends with the first loader that ends.

    Returns:
        An iterable of such batches, to pass as the training data.

    Example:
        trainer.fit(Zip({"labelled": labelled, "unlabelled": unlabelled}), epochs=10)
    """

    def __init__(
        self, loaders: Mapping[Any, Any] | Sequence[Any], until: Literal["longest", "shortest"] = "longest"
    ) -> None:
        if isinstance(until, Iterable) and not isinstance(until, str):
            raise TypeError('Zip takes its loaders in one list or dict, as in Zip([a, b]) or Zip({"a": a, "b": b}).')
        if until not in ("longest", "shortest"):
            raise ValueError(f'until must be "longest" or "shortest", not {until!r}.')
        if not isinstance(loaders, (Mapping, list, tuple)):
            raise TypeError(
                f'Zip takes a dict or a list of loaders, as in Zip({{"a": a, "b": b}}), not a {type(loaders).__name__}.'
            )
        self.loaders, self.until = _mapped(loaders, lambda _, loader: loader), until
        if not members_of(self):
            raise ValueError("Zip needs at least one loader.")

    def __iter__(self) -> Iterator[Any]:
        members = members_of(self)
        passes, unfinished = {keys: iter(loader) for keys, loader in members.items()}, set(members)
        for index in count():
            batches = {}
            for keys, each in passes.items():
                batches[keys] = next(each, _ENDED)
                if batches[keys] is _ENDED:
                    unfinished.discard(keys)
                    if self.until == "shortest" or not unfinished:
                        return
            for keys in [keys for keys, batch in batches.items() if batch is _ENDED]:
                passes[keys] = iter(members[keys])
                batches[keys] = next(passes[keys], _ENDED)
                if batches[keys] is _ENDED:
                    raise empty_member_error(keys)
            yield assemble(self, index, batches)

    def __len__(self) -> int:
        return (max if self.until == "longest" else min)(map(len, members_of(self).values()))


class _Combined(Zip):
    """Stands in for Lightning's CombinedLoader, which yields each batch with its index and a loader's number."""


def as_zip(data: Any) -> Any:
    """The Zip that yields what `data` does, if that is a CombinedLoader in a mode that Zip has. Else `data`."""
    if not is_combined_loader(data) or data.limits is not None:
        return data
    until: Any = {"max_size_cycle": "longest", "min_size": "shortest"}.get(vars(data).get("_mode", ""))
    if until is None or not isinstance(data.iterables, (Mapping, list, tuple)):
        return data
    zipped = _Combined(data.iterables, until)
    return zipped if list(map(id, members_of(zipped).values())) == list(map(id, data.flattened)) else data


def is_combined_loader(data: Any) -> bool:
    kind = type(data)
    return kind.__name__ == "CombinedLoader" and kind.__module__.startswith(("lightning.", "pytorch_lightning."))


def members_of(zipped: Zip) -> dict[Keys, Any]:
    found: dict[Keys, Any] = {}
    _mapped(zipped.loaders, found.__setitem__)
    return found


def assemble(zipped: Zip, index: int, batches: Mapping[Keys, Any]) -> Any:
    """What the step gets, from a batch or a piece of each member."""
    batch = _mapped(zipped.loaders, lambda keys, _: batches[keys])
    return (batch, index, 0) if isinstance(zipped, _Combined) else batch


def with_members(zipped: Zip, change: Callable[[Any], Any]) -> Zip:
    """A copy with `change(loader)` in each loader's place."""
    clone = copy.copy(zipped)
    clone.loaders = _mapped(zipped.loaders, lambda _, loader: change(loader))
    return clone


def name_of(keys: Keys) -> str:
    return ".".join(map(str, keys))


def empty_member_error(keys: Keys) -> DataError:
    return DataError(
        f"The loader {name_of(keys)!r} of the Zip yields no batches. Check its dataset, and that drop_last=True leaves "
        "a batch. If it reads from a one-shot generator, make that inside __iter__, so that each pass starts afresh."
    )


def holds_loaders(value: Any) -> bool:
    """Whether this is a list or tuple of loaders, and not of batches."""
    loaders = (DataLoader, Batches, Sharded, QuickResume, Zip)
    return isinstance(value, (list, tuple)) and any(isinstance(item, loaders) for item in value[:16])


def _mapped(node: Any, function: Callable[[Keys, Iterable[Any]], Any], keys: Keys = ()) -> Any:
    if len(keys) >= MAX_DEPTH:
        raise ValueError(f"The loaders of a Zip are nested more than {MAX_DEPTH} deep, or hold themselves.")
    if isinstance(node, Mapping):
        return {key: _mapped(value, function, (*keys, key)) for key, value in node.items()}
    if keys and not holds_loaders(node):
        return function(keys, node)
    values = [_mapped(value, function, (*keys, k)) for k, value in enumerate(node)]
    return values if isinstance(node, list) else getattr(node, "_make", tuple)(values)
