"""What every metric can do, and the running totals that the built-in ones keep."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


class Metric(ABC):
    """A summary of samples that does not depend on how they were split into batches or processes."""

    @abstractmethod
    def update(self, preds: Any, target: Any) -> None:
        """Adds some samples."""

    @abstractmethod
    def merge(self, other: Any) -> None:
        """Adds all that another metric of the same kind has seen, and leaves that one as it is."""

    @abstractmethod
    def reset(self) -> None:
        """Forgets all samples."""

    @abstractmethod
    def compute(self) -> Any:
        """A number, or a dict or tensor of numbers. It changes nothing."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """All that was seen, as tensors and plain values. This is what travels between ranks and into checkpoints."""

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces all that was seen."""


class Totals(Metric):
    """A metric whose state is named values that combine by simple rules.

    Tensors add up, except that "min_*" and "max_*" keep the extreme (or a NaN). Lists grow. Anything else describes the
    input and must not change. No tensor is ever written to, so states may share them.
    """

    _state: dict[str, Any]

    def __init__(self) -> None:
        self.reset()

    def __deepcopy__(self, memo: dict[int, Any]) -> Totals:
        """Copies neither tensors nor a user's function, which may be a method of something large."""
        twin = copy.copy(self)
        twin._state = Totals.state_dict(self)
        return twin

    def reset(self) -> None:
        self._state = {}

    def merge(self, other: Totals) -> None:
        if type(other) is not type(self):
            raise TypeError(f"{type(self).__name__} cannot merge with {type(other).__name__}.")
        self._add(other._state)

    def state_dict(self) -> dict[str, Any]:
        return {key: list(value) if isinstance(value, list) else value for key, value in self._state.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.reset()
        self._add(state)

    def _add(self, new: Mapping[str, Any]) -> None:
        state = self._state
        for key, value in new.items():
            if not isinstance(value, (Tensor, list)) and state.get(key, value) != value:
                raise self._error(self._conflict(key, state[key], value))
        for key, value in new.items():
            if isinstance(value, list):
                state.setdefault(key, []).extend(value)
            elif isinstance(value, Tensor) and key in state:
                combine = _EXTREMES.get(key[:4], torch.add)
                state[key] = combine(state[key].to(value.device), value)
            else:
                state[key] = value

    def _conflict(self, key: str, old: object, new: object) -> str:
        return f"{key} was {old!r} and is now {new!r}."

    def _error(self, text: str) -> ValueError:
        return ValueError(f"{type(self).__name__}: {text}")


_EXTREMES = {"min_": torch.minimum, "max_": torch.maximum}


def own_copy(tensor: Tensor) -> Tensor:
    """For keeping, since the step may write to its tensors again. NumPy has no bfloat16, and float16 sums overflow."""
    tensor = tensor.detach()
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor.clone()
