"""Tensors that one call of a step stores for a later one, as a generator's step does its fakes for the critic's."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from abreast import _torch
from abreast.update.watch.holdings import holdings
from abreast.update.watch.samples import is_readable

Stored = tuple[str, str]
"""The step that stores a tensor, and the name that it has there."""


class OwnValues:
    """Before each call, the tensors in `kept_apart` get the values that this same piece last left in them."""

    def __init__(self, module: nn.Module, steps: Mapping[str, Callable[..., Any]], kept_apart: Collection[Stored]):
        self._module, self._steps, self._kept_apart = module, steps, kept_apart
        self._left: dict[int, dict[Stored, Tensor]] = {}
        """By piece."""

    @contextmanager
    def call(self, step: str, piece: int, written: list[Stored]) -> Iterator[None]:
        """Adds to `written` what the call stores."""
        left = self._left.setdefault(piece, {})
        live = {writer: self._tensors(writer) for writer in {step, *(writer for writer, _ in left)}}
        for (writer, name), value in left.items():
            if name in live[writer]:
                live[writer][name].data = value.clone()
        before = {name: (tensor, _torch.version(tensor)) for name, tensor in live[step].items()}
        yield
        for name, tensor in self._tensors(step).items():
            old, version = before.get(name, (None, 0))
            if tensor is not old or _torch.version(tensor) != version:
                written += [] if (step, name) in written else [(step, name)]
                if (step, name) in self._kept_apart:
                    left[step, name] = tensor.detach().clone()

    def _tensors(self, step: str) -> dict[str, Tensor]:
        found = holdings({"model": self._module, "step": self._steps[step]})
        return {name: each for name, each in found.items() if is_readable(each) and not each.is_inference()}
