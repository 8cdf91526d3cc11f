"""Lightning's ways to give data, turned into the Trainer's."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Literal

from torch.utils.data import DataLoader, IterableDataset

from abreast import data
from abreast.errors import SetupError

UNTIL: dict[str, Literal["longest", "shortest"]] = {"max_size_cycle": "longest", "min_size": "shortest"}


def _is_loader(value: object) -> bool:
    if isinstance(value, (list, tuple, Mapping)):  # they may be nested
        return bool(value) and all(map(_is_loader, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, (DataLoader, IterableDataset, data.Batches, data.Sharded, data.QuickResume))


def _members(given: Any) -> tuple[Any, str | None]:
    """The list or dict of loaders, or None for a single one; and the mode of a CombinedLoader."""
    if type(given).__name__ == "CombinedLoader":
        members = given.iterables
        return members if isinstance(members, (Mapping, list, tuple)) else [members], vars(given)["_mode"]
    # A list of anything else is a list of batches.
    several = isinstance(given, (list, tuple)) and _is_loader(given)
    return given if several or isinstance(given, Mapping) else None, None


def for_training(given: Any) -> Any:
    members, mode = _members(given)
    if mode is not None and mode not in UNTIL:
        raise SetupError(
            f"from_lightning does not serve a CombinedLoader with mode={mode!r}. Use one of {list(UNTIL)}."
        )
    return given if members is None else data.Zip(members, until=UNTIL[mode or "max_size_cycle"])


def for_evaluation(given: Any, name: str) -> dict[str, Any]:
    """The loaders in their order, which is `dataloader_idx`."""
    members, mode = _members(given)
    if mode not in (None, "sequential"):
        raise SetupError(f'from_lightning evaluates a CombinedLoader only with mode="sequential", not with {mode!r}.')
    loaders = [given] if members is None else list(members.values() if isinstance(members, Mapping) else members)
    return {f"{name}{index}" if len(loaders) > 1 else name: each for index, each in enumerate(loaders)}


def length(loader: Any) -> float:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return math.inf
