"""Copying a task's objects for another thread."""

from __future__ import annotations

import contextlib
import copy
import functools
import types
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from abreast import _torch
from abreast.errors import SetupError
from abreast.launcher.serialization import reducers
from abreast.launcher.serialization.diagnosis import names_used


def replicate(parts: dict[str, Any], keep_shared: Collection[str]) -> dict[str, Any]:
    """A deep copy in which functions that refer to the model, by closure or as a global, refer to its copy."""
    memo: dict[int, Any] = {id(parts[key]): parts[key] for key in keep_shared if key in parts}
    copies = {}
    for key, part in parts.items():
        try:
            copies[key] = copy.deepcopy(part, memo)
        except Exception as error:
            raise SetupError(f"{key} cannot be copied for another thread: {error}. Give it a __deepcopy__.") from error
    originals = list(memo.get(id(memo), ()))
    for original in originals:
        if isinstance(original, Optimizer) and type(original).__getstate__ is Optimizer.__getstate__:
            reducers.restore_optimizer(memo[id(original)], copy.deepcopy(reducers.optimizer_attributes(original), memo))
        elif isinstance(original, nn.Parameter):
            reducers.restore_hooks(memo[id(original)], _torch.gradient_hooks(original))
    for made in (memo[id(original)] for original in originals):  # deepcopy leaves functions alone
        holder = made if type(made) is dict else getattr(made, "__dict__", None)
        if type(holder) is dict:
            holder.update({name: _rebound(value, memo) for name, value in holder.items() if callable(value)})
    return {key: _rebound(part, memo) for key, part in copies.items()}


def _rebound(function: Any, memo: dict[int, Any]) -> Any:
    if not isinstance(function, types.FunctionType):
        return function
    if id(function) in memo:
        return memo[id(function)]
    memo[id(function)] = function  # until it is known to need a copy; it may call itself

    def copy_of(value: Any) -> Any:
        if isinstance(value, types.FunctionType) and value.__globals__ is function.__globals__:
            return _rebound(value, memo)
        values = list(value.values()) if type(value) is dict else [value]
        if values and all(isinstance(v, (nn.Module, Tensor, Optimizer)) and id(v) in memo for v in values):
            return copy.deepcopy(value, memo)
        return value

    cells = list(function.__closure__ or ())
    for index, cell in enumerate(cells):
        with contextlib.suppress(ValueError):  # an empty cell
            if (value := copy_of(cell.cell_contents)) is not cell.cell_contents:
                cells[index] = types.CellType(value)
    scope = function.__globals__
    copies = {name: copy_of(scope[name]) for name in names_used(function) & scope.keys()}
    changed = {name: value for name, value in copies.items() if value is not scope[name]}
    if changed or any(new is not old for new, old in zip(cells, function.__closure__ or (), strict=True)):
        scope = {**scope, **changed} if changed else scope
        rebound = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, tuple(cells))
        rebound.__kwdefaults__ = function.__kwdefaults__
        memo[id(function)] = functools.update_wrapper(rebound, function)
    return memo[id(function)]
