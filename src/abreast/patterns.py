"""Choosing submodules by class, by name or with a function."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase

from torch import nn

from abreast.errors import SetupError

Pattern = type[nn.Module] | str | Callable[[nn.Module], bool]
Patterns = Pattern | Iterable[Pattern]


def as_patterns(argument: str, given: Patterns) -> list[Pattern]:
    several = isinstance(given, Iterable) and not isinstance(given, (str, nn.Module))
    patterns: list = list(given) if several else [given]  # type: ignore[arg-type]
    for pattern in patterns:
        if isinstance(pattern, nn.Module) or not (isinstance(pattern, str) or callable(pattern)):
            raise TypeError(
                f'`{argument}` takes classes, names such as "blocks.*", or functions of a module, not a '
                f"{type(pattern).__name__}."
            )
    return patterns


def name_matches(pattern: str, name: str) -> bool:
    """A star stands for one level, not for all below it."""
    parts, patterns = name.split("."), pattern.split(".")
    return len(parts) == len(patterns) and all(map(fnmatchcase, parts, patterns))


def has_forward(module: nn.Module) -> bool:
    holder = isinstance(module, (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict))
    return not holder and type(module).forward is not nn.Module.forward


def select(
    option: str, patterns: Iterable[Pattern], candidates: Sequence[tuple[str, nn.Module]], having: str
) -> set[nn.Module]:
    """The named `candidates` that match. A pattern that matches none is an error, which says what all are `having`."""
    chosen: set[nn.Module] = set()
    for pattern in patterns:
        if not (found := [layer for name, layer in candidates if _matches(pattern, name, layer)]):
            raise SetupError(
                f"{option} names {pattern!r}, which matches no submodule that has {having}. Some that do: "
                f"{list(dict.fromkeys(name for name, _ in candidates))[:8]}."
            )
        chosen.update(found)
    return chosen


def _matches(pattern: Pattern, name: str, module: nn.Module) -> bool:
    if isinstance(pattern, str):
        return name_matches(pattern, name)
    return isinstance(module, pattern) if isinstance(pattern, type) else bool(pattern(module))
