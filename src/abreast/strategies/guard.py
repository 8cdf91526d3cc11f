"""Checks on a `reduce` that a user has written, since a mistake there changes the result without any error."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from abreast.errors import SetupError
from abreast.optim.gradients import gradients_of, is_dtensor, total_norm
from abreast.runtime import Number
from abreast.strategies.base import Strategy

Reduce = Callable[[list[Tensor], list[Number]], tuple[list[float], float]]
TOLERANCE = 0.02  # wide enough for half precision


def guarded_reduce(strategy: Strategy) -> Reduce:
    """The strategy's `reduce`. A user's is compared with plain sums, until one batch has given a gradient."""
    if type(strategy).reduce.__module__.startswith("abreast."):
        return strategy.reduce
    name, mesh, checked = f"{type(strategy).__name__}.reduce", strategy.mesh, False

    def reduce(parameters: list[Tensor], totals: list[Number]) -> tuple[list[float], float]:
        nonlocal checked
        if checked:
            return _as_floats(name, strategy.reduce(parameters, totals), len(totals))
        expected_sums = mesh.data.all_reduce(strategy.runtime.stack(totals)).tolist()
        # A strategy with its own backward may have reduced already, and shards do not show the whole norm.
        plain = mesh.model.size == 1 and not any(map(is_dtensor, parameters))
        unreduced = plain and type(strategy).backward is Strategy.backward
        expected_norm = _norm_of_sum(strategy, parameters) if unreduced else None
        sums, norm = _as_floats(name, strategy.reduce(parameters, totals), len(totals))
        actual_norm = float(total_norm(gradients_of(parameters))) if plain else norm
        if any(_differ(*pair) for pair in zip(sums, expected_sums, strict=True)):
            raise SetupError(f"{name} must return the sums of `totals` over self.mesh.data. Add them; do not average.")
        if strategy.state.config.clip is not None and _differ(norm, actual_norm):
            raise SetupError(f"{name} returned the norm {norm:g}, but the gradient's 2-norm is {actual_norm:g}.")
        if expected_norm is not None and _differ(actual_norm, expected_norm):
            mesh.world.warn(
                f"{name} left a gradient of norm {actual_norm:g}, but the sum of the ranks' has {expected_norm:g}, so "
                "the result is not the plain loop's. Sum the gradients over self.mesh.data; do not average."
            )
        checked = expected_sums[0] > 0 and math.isfinite(sum(expected_sums) + (expected_norm or 0))
        return sums, norm

    return reduce


def _norm_of_sum(strategy: Strategy, parameters: list[Tensor]) -> float:
    own = (torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters)
    return math.hypot(*(float(total_norm([strategy.mesh.data.all_reduce(gradient)])) for gradient in own))


def _differ(actual: float, expected: float) -> bool:
    return math.isfinite(expected) and not math.isclose(actual, expected, rel_tol=TOLERANCE, abs_tol=1e-6)


def _as_floats(name: str, result: object, count: int) -> tuple[list[float], float]:
    problem = TypeError(f"{name} must return a pair: the {count} sums of `totals`, and the gradient's 2-norm.")
    try:
        sums, norm = result  # type: ignore[misc]
        floats = [float(value) for value in sums], float(norm)  # type: ignore[has-type]
    except (TypeError, ValueError) as error:
        raise problem from error
    if len(floats[0]) != count:
        raise problem
    return floats
