"""Noticing random numbers in the loading that make the result depend on the processes, the cut or a resume."""

from __future__ import annotations

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from abreast.data.references import reachable
from abreast.rng import GENERATORS, generator_state, is_quasi_random, set_generator_state

WATCHED_LOADS = 4
AUGMENTATION = (
    "The dataset or the collate function draws random numbers, and batches are cut into one piece per process, so the "
    "result depends on the process count. Set micro_batch_size to a number."
)
_GLOBAL = (torch.default_generator, random.seed.__self__, np.random.rand.__self__)  # type: ignore[attr-defined]


class PrivateGenerators:
    """The generators and quasi-random sequences that these objects refer to, but for the global generators."""

    def __init__(self, *holders: Any) -> None:
        self._found = {
            id(value): (name, value)
            for name, value in reachable(*holders)
            if (isinstance(value, GENERATORS) or is_quasi_random(value))
            and not isinstance(value, random.SystemRandom)
            and not any(value is known for known in _GLOBAL)
        }

    def __bool__(self) -> bool:
        return bool(self._found)

    def states(self) -> list[str]:
        return [repr(_place(generator)) for _, generator in self._found.values()]

    def moved_since(self, states: list[str]) -> str | None:
        """The name of a generator that has been drawn from."""
        pairs = zip(self._found.values(), states, self.states(), strict=True)
        return next((name or type(value).__name__ for (name, value), old, new in pairs if old != new), None)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        with ExitStack() as stack:
            for _, each in self._found.values():
                if is_quasi_random(each):  # SciPy's hold a generator, which is restored in place like any other
                    own = {name: value for name, value in vars(each).items() if not isinstance(value, GENERATORS)}
                    stack.callback(vars(each).update, copy.deepcopy(own))
                else:
                    stack.callback(set_generator_state, each, generator_state(each))
            yield


def private_generator_warning(name: str) -> str:
    return (
        f"The data draws from a generator of its own ({name}). abreast neither seeds nor saves it, so the result "
        "depends on the processes, the pieces or where the run was resumed. Draw from the global generators of torch, "
        "NumPy or Python, or make a generator for each sample from its index and the epoch. For a sequence such as "
        "Sobol's, draw all its points beforehand, and index them."
    )


def drawn_since(seed: Callable[[], None]) -> dict[int, float]:
    """Those of `next_draws` whose generator has been used since `seed` was last called."""
    after = next_draws()
    seed()
    return {kind: value for kind, (value, fresh) in enumerate(zip(after, next_draws(), strict=True)) if value != fresh}


def next_draws() -> tuple[float, ...]:
    """A number from each global generator."""
    return random.random(), np.random.random(), torch.rand((), dtype=torch.float64, device="cpu").item()


def _place(generator: Any) -> Any:
    return generator.num_generated if is_quasi_random(generator) else _plain(generator_state(generator))


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return [_plain(value) for value in state.values()]
    return state.tolist() if hasattr(state, "tolist") else state
