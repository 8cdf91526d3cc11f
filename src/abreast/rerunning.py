"""Running a module's forward pass once more, as it ran the first time and without leaving a trace."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from abreast import tree
from abreast._torch import own_buffers
from abreast.hugging_face import is_from


class LayerStates:
    """The attributes and buffers of a module's layers as they are now. A forward pass may change them."""

    def __init__(self, module: nn.Module) -> None:
        self._attributes = [(vars(layer), dict(vars(layer))) for layer in module.modules()]
        self._buffers = [(own_buffers(layer), _cloned(own_buffers(layer))) for layer in module.modules()]

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Inside, the layers have those attributes and copies of those buffers."""
        tables = [*self._attributes, *((live, _cloned(values)) for live, values in self._buffers)]
        present = [(live, dict(live)) for live, _ in tables]
        try:
            _assign(tables)
            yield
        finally:
            _assign(present)


def _cloned(buffers: Any) -> dict[str, Any]:
    return {name: each if each is None or is_lazy(each) else each.clone() for name, each in buffers.items()}


def _assign(tables: list[tuple[Any, dict[str, Any]]]) -> None:
    for live, values in tables:
        for name in live.keys() - values.keys():
            del live[name]
        live.update(values)


def with_caches_copied(arguments: Any) -> Any:
    """A transformers layer appends to the cache of keys and values that it gets, and then attends to all of it."""

    def copied(value: Any) -> Any:
        if not is_from("transformers", value, "Cache"):
            return value
        with _SharingTensors():
            return copy.deepcopy(value)

    return tree.map_leaves(copied, arguments)


class _SharingTensors(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if function is Tensor.__deepcopy__ else function(*args, **(kwargs or {}))
