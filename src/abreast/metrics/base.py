"""The interface of a metric, and the state handling that the built-in ones share."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


class Metric(ABC):
    """The base class of metrics whose value does not depend on how the samples were split into batches or processes.

    A subclass implements all six methods. Its constructor may take any arguments.
    """

    @abstractmethod
    def update(self, preds: Any, target: Any) -> None:
        """Adds samples to the state.

        Args:
            preds: The model's predictions for these samples.
            target: Their true values.
        """

    @abstractmethod
    def merge(self, other: Any) -> None:
        """Adds another metric's samples, as if this one had been updated with them.

        Args:
            other: A metric of the same class and options. It is not changed.
        """

    @abstractmethod
    def reset(self) -> None:
        """Clears the state, so that the metric has seen no samples."""

    @abstractmethod
    def compute(self) -> Any:
        """Computes the value of all samples so far, without changing the state.

        Returns:
            A number, or a dict or tensor of numbers.
        """

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Exports the state, to be sent between ranks or saved in a checkpoint.

        Returns:
            A dict of tensors and plain Python values.
        """

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces the state.

        Args:
            state: What `state_dict` returned, perhaps on another rank or device.
        """


class ReducibleMetric(Metric):
    """A metric whose state is a dict whose entries are reduced by their name and type.

    Tensors add up, except that "min_*" and "max_*" keep the extreme (or a NaN). Lists grow. Anything else describes the
    input and must not change. No tensor is ever written to, so states may share them.
    """

    _state: dict[str, Any]

    def __init__(self) -> None:
        self.reset()

    def __deepcopy__(self, memo: dict[int, Any]) -> ReducibleMetric:
        """Copies neither tensors nor a user's function, which may be a method of something large."""
        clone: ReducibleMetric = copy.copy(self)
        clone._state = ReducibleMetric.state_dict(self)
        return clone

    def reset(self) -> None:
        self._state = {}

    def merge(self, other: ReducibleMetric) -> None:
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
                reduce = _REDUCTIONS.get(key[:4], torch.add)
                state[key] = reduce(state[key].to(value.device), value)
            else:
                state[key] = value

    def _conflict(self, key: str, old: object, new: object) -> str:
        return f"{key} was {old!r} and is now {new!r}."

    def _error(self, text: str) -> ValueError:
        return ValueError(f"{type(self).__name__}: {text}")


_REDUCTIONS = {"min_": torch.minimum, "max_": torch.maximum}


def detached_copy(tensor: Tensor) -> Tensor:
    """A copy, since the step may reuse its tensors. Half precision is widened, for NumPy and against overflow."""
    tensor = tensor.detach()
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor.clone()
