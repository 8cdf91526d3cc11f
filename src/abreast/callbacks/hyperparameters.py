"""A run's settings, as flat names with plain values for the loggers."""

from __future__ import annotations

import dataclasses
import inspect
import math
import re
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from enum import Enum
from itertools import islice
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from abreast.callbacks.base import Callback
from abreast.media import MAX_NAME, as_utf8

if TYPE_CHECKING:
    from abreast.run import Run

MAX_VALUES = 1000
MAX_DEPTH = 16
MAX_LENGTH = 2000
Plain = bool | int | float | str | None


class Hyperparameters(Callback):
    """Logs a run's settings at the start of each fit, for the trackers and for `abreast report` to compare.

    Nested names are joined with dots, as in "optimizer.lr". Numbers, booleans, text and None stay as they are. Any
    other value, such as a list or a path, becomes text, and text is cut after 2,000 characters.

    Args:
        values: A mapping, an `argparse.Namespace`, a dataclass or a named tuple, which may hold more of these. Or a
            class or object with the settings as its public attributes. It is read at once. It may have 1,000 values
            in all, nested 16 deep, with full names of 200 characters.

    Example:
        trainer = abreast.Trainer(model, optimizer, step, run_dir="runs/a", callbacks=[Hyperparameters(arguments)])
    """

    lightweight = True

    def __init__(self, values: object) -> None:
        if (fields := _fields(values)) is None and not (fields := _attributes(values)):
            raise TypeError(
                "Hyperparameters takes a mapping, an instance of a dataclass, or a class or object with the settings "
                f"as its public attributes, not a {type(values).__name__}."
            )
        self._values: dict[str, Plain] = {}
        self._add(fields, "", 1)

    def _add(self, fields: Mapping[Any, Any], prefix: str, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise ValueError(
                f"The hyperparameter {prefix[:-1]!r} is nested more than {MAX_DEPTH} deep, or contains itself. "
                "Leave it out."
            )
        for key, value in fields.items():
            name = f"{prefix}{_plain(key)}"
            if not 0 < len(name) <= MAX_NAME:
                raise ValueError(f"A hyperparameter's name has 1 to {MAX_NAME} characters. Rename {name[:MAX_NAME]!r}.")
            if (inner := _fields(value)) is not None and len(inner):
                self._add(inner, f"{name}.", depth + 1)
            elif name in self._values:
                raise ValueError(f"Two hyperparameters are named {name!r}. Rename one of them.")
            elif len(self._values) == MAX_VALUES:
                raise ValueError(f"There are more than {MAX_VALUES:,} hyperparameters, from {name!r} on. Pass fewer.")
            else:
                self._values[name] = _plain(value)

    def on_fit_start(self, run: Run) -> None:
        run.emit("hyperparameters", params=dict(self._values))


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """The named parts of a value that has some."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, (Namespace, SimpleNamespace)):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):  # `asdict` would copy every tensor
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return value._asdict() if isinstance(value, tuple) and hasattr(value, "_asdict") else None


def _attributes(value: Any) -> dict[str, Any]:
    """The settings in a plain class or object. Methods are left out, and a class that is defined inside is a group."""
    is_class = isinstance(value, type)
    if dataclasses.is_dataclass(value) or not hasattr(value, "__dict__") or (callable(value) and not is_class):
        return {}
    found: dict[str, Any] = {}
    for kind in reversed((value if is_class else type(value)).__mro__):
        for name, each in vars(kind).items():
            is_inside = getattr(each, "__qualname__", None) == f"{kind.__qualname__}.{name}"
            if is_inside and isinstance(each, type):
                found[name] = _attributes(each) or each
            elif not is_inside and (inspect.isfunction(each) or not hasattr(type(each), "__get__")):
                found[name] = each
    return {name: each for name, each in (found | ({} if is_class else vars(value))).items() if name[:1] != "_"}


def _plain(value: Any) -> Plain:
    value = _unwrapped(value)
    if value is None or isinstance(value, bool):
        return value
    # JSON has no NaN, and the trackers keep numbers as doubles, which would round a 64-bit seed.
    if isinstance(value, int) and abs(value) <= 2**53:
        return int(value)
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    text = ""
    for part in [value] if isinstance(value, str) else _spelled(value, 1):
        text += part[: MAX_LENGTH + 1]
        if len(text) > MAX_LENGTH:
            return as_utf8(text[:MAX_LENGTH] + "...")
    return as_utf8(text)


def _unwrapped(value: Any) -> Any:
    """An enum's name, and Python's own numbers for a small tensor or array."""
    if isinstance(value, Enum):
        return value.name
    is_array = hasattr(value, "tolist") and isinstance(getattr(value, "shape", None), tuple)
    if is_array and math.prod(size or 1 for size in value.shape) <= MAX_LENGTH:
        try:
            return value.tolist()
        except (RuntimeError, TypeError):  # a sparse, sharded or meta tensor
            return value
    return value


def _spelled(value: Any, depth: int) -> Iterator[str]:
    """A value's text, which is the same in every process. It is made lazily, since a list may be huge or circular."""
    value = _unwrapped(value)
    if depth > MAX_DEPTH:
        yield "..."
    elif isinstance(value, (str, bytes)):
        yield repr(value[:MAX_LENGTH])
    elif (fields := _fields(value)) is not None:
        yield from _joined("{}", ((f"{_plain(key)}: ", each) for key, each in fields.items()), depth)
    elif isinstance(value, Set):  # its order changes from one process to the next
        ordered = sorted(islice(value, MAX_LENGTH), key=lambda each: str(each)[:MAX_LENGTH])
        yield from _joined("{}", (("", each) for each in ordered), depth)
    elif isinstance(value, Sequence) and not isinstance(value, range):
        yield from _joined("[]", (("", each) for each in value), depth)
    elif (inspect.isclass(value) or inspect.isroutine(value)) and hasattr(value, "__name__"):
        yield value.__name__
    else:  # an address would make any two runs differ
        yield re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))


def _joined(brackets: str, items: Iterable[tuple[str, Any]], depth: int) -> Iterator[str]:
    yield brackets[0]
    for index, (label, value) in enumerate(items):
        yield f", {label}" if index else label
        yield from _spelled(value, depth + 1)
    yield brackets[1]
