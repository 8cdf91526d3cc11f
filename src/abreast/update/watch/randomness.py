"""Random draws in the step that do not follow the piece, or that follow pieces which depend on the process count."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator

from abreast.rng import GENERATORS

MOST_BLOCKS = 500
"""How far a Mersenne Twister is followed, in blocks of 624 words."""


def _state(generator: Any) -> tuple[Any, Any]:
    """What names the generator's sequence, and its place in it. A Mersenne Twister has only its present words."""
    if isinstance(generator, torch.Generator):
        return generator.initial_seed(), generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        words = generator.getstate()[1]
        return words[:-1], words[-1]
    full = generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.bit_generator.state
    state = full["state"]
    if "pos" in state:
        return tuple(state["key"].tolist()), state["pos"]
    return repr(state.get("inc", state.get("key"))), repr(full)


def _went_on(before: tuple[Any, Any], after: tuple[Any, Any]) -> bool:
    """Whether the generator was drawn from without being seeded."""
    if before[0] == after[0] or not isinstance(before[0], tuple):
        return before[0] == after[0] and before[1] != after[1]
    twister = random.Random()
    twister.setstate((3, (*before[0], 624), None))
    for _ in range(MOST_BLOCKS):
        twister.getrandbits(32 * 624)
        if twister.getstate()[1][:-1] == after[0]:
            return True
    return False


def _is_private(value: Any) -> bool:
    if not isinstance(value, GENERATORS) or isinstance(value, random.SystemRandom):
        return False
    shared = [*_global_generators(torch.device("cpu")), *torch.cuda.default_generators]
    return all(value is not each for each in shared) and getattr(value, "bit_generator", 0) is not get_bit_generator()


def _global_generators(device: torch.device) -> list[Any]:
    on_host = [torch.default_generator, random.random.__self__, np.random.random.__self__]  # type: ignore[attr-defined]
    return on_host + list(torch.cuda.default_generators[device.index or 0 :][: device.type == "cuda"])


class Draws:
    def __init__(self, device: torch.device, watch_global: bool) -> None:
        self.used_global = False
        self._global = _global_generators(device) if watch_global else []
        self._drawn = Counter[str]()
        self._seeded: set[str] = set()

    @property
    def private(self) -> list[str]:
        """The generators that ran on from one call to the next. One that the step seeds is no fault."""
        return [name for name, calls in self._drawn.items() if calls > 1 and name not in self._seeded]

    @contextmanager
    def call(self, holdings: Mapping[str, Any]) -> Iterator[None]:
        own = {name: (value, _state(value)) for name, value in holdings.items() if _is_private(value)}
        shared = [] if self.used_global else [(each, _state(each)) for each in self._global]
        yield
        self.used_global |= any(_went_on(before, _state(each)) for each, before in shared)
        for name, (generator, before) in own.items():
            if _went_on(before, after := _state(generator)):
                self._drawn[name] += 1
            elif before != after:
                self._seeded.add(name)
