"""The layers' plain attributes, which neither follow the pieces nor get into a checkpoint."""

from __future__ import annotations

import copy
from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_ABSENT = object()


class Attribute(NamedTuple):
    layer: str
    name: str

    def __str__(self) -> str:
        return f"the plain attribute {f'{self.layer}.{self.name}'.lstrip('.')!r}"


Values = Mapping[Attribute, Any]


def values_in(module: nn.Module) -> Values:
    return {
        Attribute(layer, name): _unshared(value)
        for layer, each in module.named_modules()
        for name, value in vars(each).items()
        if name not in _OF_EVERY_MODULE
    }


def changed(module: nn.Module, before: Values) -> list[Attribute]:
    """Those that may differ from `before`. A tensor always may, since it can be written in place."""
    return [key for key, value in values_in(module).items() if not _same(value, before.get(key, _ABSENT))]


def restore(module: nn.Module, values: Values, only: Collection[Attribute] | None = None) -> None:
    layers = dict(module.named_modules())
    for key in {**values_in(module), **values} if only is None else only:
        if key.layer in layers and key in values:
            vars(layers[key.layer])[key.name] = _unshared(values[key])
        elif key.layer in layers:
            vars(layers[key.layer]).pop(key.name, None)


def culprit(suspects: Sequence[Attribute], mends: Callable[[tuple[Attribute, ...]], bool]) -> Attribute | None:
    """One without which restoring the suspects does not help. Most are only records, such as the last loss."""
    index = bisect_left(range(len(suspects)), True, key=lambda last: mends(tuple(suspects[: last + 1])))
    return suspects[index] if index < len(suspects) else None


def _unshared(value: Any) -> Any:
    return copy.copy(value) if type(value) in (list, dict) else value


def _same(one: Any, other: Any) -> bool:
    if type(one) is type(other) is dict:
        one, other = [*one, *one.values()], [*other, *other.values()]
    if type(one) is type(other) is list:
        return list(map(id, one)) == list(map(id, other))
    return one is other and not isinstance(one, Tensor)
