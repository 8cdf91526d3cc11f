"""Python numbers on the model's layers that the function of a BatchLoss moves on, such as the pointer of a queue.

That happens once per batch, as in the plain loop. But such a number is not saved.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from abreast import _torch, tree
from abreast.config import Config, is_stateful
from abreast.update.watch.holdings import is_metric

ARITHMETIC = ("__add__", "__radd__", "__sub__", "__rsub__", "__mul__", "__rmul__", "__truediv__", "__mod__")
Place = tuple[str, nn.Module, str]
"""A layer's name, the layer, and one of its attributes."""


class Pointers:
    def __init__(self, module: nn.Module, config: Config) -> None:
        self._module, self._config = module, config
        self.found: list[str] = []
        self._before: dict[Place, float] | None = None
        self._moved: list[Place] = []

    def note(self) -> None:
        """After a call of the step that returned a BatchLoss."""
        self._before = self._numbers() if self._before is None else self._before

    @contextmanager
    def batch(self, size: int) -> Iterator[None]:
        """A number that changed in one batch is traced in the next. One that is only overwritten holds no state."""
        tracing, read = self._config.compile_options is None and not _torch.has_compiled(), set[Place]()
        old = {place: vars(place[1]).get(place[2]) for place in self._moved if tracing}
        traced = {place: _traced(x, place, read.add) for place, x in old.items() if type(x) in (int, float)}
        for (_, layer, key), value in traced.items():
            vars(layer)[key] = value
        self._before = None
        try:
            yield
        finally:
            for place, value in traced.items():
                if vars(place[1]).get(place[2]) is value:
                    vars(place[1])[place[2]] = old[place]
        if self._before is None:
            return
        before, after = self._before | {place: old[place] for place in traced}, self._numbers()
        self._moved = [place for place in after if before.get(place, after[place]) != after[place]]
        if not tracing:  # compiled code would be compiled again, so only a move by the batch's size shows a pointer
            read = {place for place in self._moved if after[place] - before[place] in (size, 2 * size)}
        moved = [place for place in self._moved if place in read and not self._is_saved(place[1], after[place])]
        self.found = [f"{name}.{key}" for name, _, key in moved]

    def _numbers(self) -> dict[Place, float]:
        layers = [(name, m) for name, m in self._module.named_modules(prefix="model") if not is_metric(m)]
        return {(name, m, key): x for name, m in layers for key, x in vars(m).items() if type(x) in (int, float)}

    def _is_saved(self, layer: nn.Module, value: float) -> bool:
        """Whether the user's own state has this value, and so probably this number."""
        owners: list[Any] = [*(self._config.stateful or {}).values(), *filter(is_stateful, self._config.callbacks)]
        states = [owner.state_dict() for owner in owners]
        if type(layer).get_extra_state is not nn.Module.get_extra_state:
            states.append(layer.get_extra_state())
        leaves: list[Any] = []
        tree.map_leaves(lambda leaf: leaves.append(leaf) or leaf, states)  # type: ignore[func-returns-value]
        scalars = [tensor.item() for tensor in tree.tensors(states) if tensor.numel() == 1]
        return value in scalars + [leaf for leaf in leaves if type(leaf) in (int, float)]


def _traced(value: Any, place: Place, note: Callable[[Place], None]) -> Any:
    """An equal number that notes any arithmetic on it."""

    def noting(name: str) -> Callable[..., Any]:
        def method(_: Any, other: Any) -> Any:
            note(place)
            return getattr(value, name)(other)

        return method

    methods = {name: noting(name) for name in ARITHMETIC}
    return type("Traced", (type(value),), {**methods, "__reduce_ex__": lambda *_: (type(value), (value,))})(value)
