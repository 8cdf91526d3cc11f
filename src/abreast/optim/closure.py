"""Stepping an optimizer that evaluates the loss several times, such as L-BFGS."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from abreast.optim.gradients import parameters_of


class _NotFinite(Exception):
    """Unwinds the optimizer that asked for a loss which is not finite."""


def step_with_closure(optimizer: Any, loss: float, replay: Callable[[], float | None]) -> None:
    """Steps from the gradient in `.grad` and its `loss`. The step is undone if `replay` returns None or raises."""
    weights = {parameter: parameter.detach().clone() for parameter in parameters_of(optimizer)}
    states = {parameter: copy.deepcopy(state) for parameter, state in optimizer.state.items()}
    ready = [loss]

    def closure() -> Tensor:
        with torch.enable_grad():
            value = ready.pop() if ready else replay()
        if value is None:
            raise _NotFinite
        return torch.tensor(value, dtype=torch.float64, device="cpu")

    try:
        optimizer.step(closure)
    except BaseException as error:
        for parameter, weight in weights.items():
            parameter.detach().copy_(weight)
        optimizer.state.clear()
        optimizer.state.update(states)
        if not isinstance(error, _NotFinite):
            raise
