"""Ranks that are threads of one process: "dp", "ddp2", and the cores of older TPUs."""

from __future__ import annotations

import contextlib
import copy
import functools
import threading
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from abreast import comm
from abreast.comm import World
from abreast.errors import SetupError
from abreast.launcher import process_group
from abreast.launcher.failures import Failure, cause_among
from abreast.launcher.serialization import reducers
from abreast.launcher.serialization.diagnosis import names_used
from abreast.launcher.signals import signal_behind

STRAGGLER_WAIT = 2.0


class _Here(threading.local):
    on_message: Callable[[Any], None] | None = None


here = _Here()


def run_in_threads(
    worlds: Sequence[World],
    fn: Callable[[dict[str, Any]], Any],
    parts: dict[str, Any],
    keep_shared: Collection[str],
    on_message: Callable[[Any], None] | None,
) -> list[Any]:
    """The first rank runs in the calling thread, on the caller's own parts."""
    replicas = [parts, *(replicate(parts, keep_shared) for _ in worlds[1:])]
    results: list[Any] = [None] * len(worlds)
    errors: dict[int, BaseException] = {}
    before, grad, one_at_a_time = torch.get_num_threads(), torch.is_grad_enabled(), threading.RLock()
    threads_each = process_group.threads_each(len(worlds))

    def deliver(message: Any) -> None:
        if on_message is not None:
            with one_at_a_time:
                on_message(message)

    def run(index: int) -> None:
        world, outer = worlds[index], here.on_message
        try:
            here.on_message = deliver
            torch.set_num_threads(threads_each)
            # On torch's one backward thread per device, ranks would lose their worlds, or wait for each other.
            backward_here = torch.autograd.set_multithreading_enabled(False)
            with backward_here, comm.using(world), _pinned(world), torch.set_grad_enabled(grad):
                results[index] = fn(replicas[index])
            comm.announce_finished(world)
        except BaseException as error:
            errors[world.rank] = error
            if not signal_behind(error):
                comm.abort(world, f"rank {world.rank} raised {type(error).__name__}")
        finally:
            here.on_message = outer

    others = [
        threading.Thread(target=run, args=(i,), name=f"rank {worlds[i].rank}", daemon=True)
        for i in range(1, len(worlds))
    ]
    try:
        for thread in others:
            thread.start()
        run(0)
        for thread in others:
            while thread.is_alive() and not errors:
                thread.join(0.1)
            thread.join(STRAGGLER_WAIT)  # a thread cannot be killed; one that is stuck ends at its next collective
    except BaseException:
        comm.abort(worlds[0], "the caller was interrupted")
        raise
    finally:
        torch.set_num_threads(before)
        if not any(thread.is_alive() for thread in others):
            for world in worlds:
                comm.close(world)
    errors = dict(errors)
    for error in errors.values():
        if isinstance(error, KeyboardInterrupt) or signal_behind(error):
            raise error
    if errors:
        raise cause_among([Failure.of(rank, error) for rank, error in errors.items()]).error()
    return results


def _pinned(world: World) -> contextlib.AbstractContextManager[Any]:
    if world.device.type == "xla":
        from abreast.launcher import xla

        return xla.pinned(world)
    process_group.pin(world.device)
    return contextlib.nullcontext()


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
            reducers.restore_hooks(memo[id(original)], reducers.hooks_of(original))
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

    def twin(value: Any) -> Any:
        if isinstance(value, types.FunctionType) and value.__globals__ is function.__globals__:
            return _rebound(value, memo)
        values = list(value.values()) if type(value) is dict else [value]
        if values and all(isinstance(v, (nn.Module, Tensor, Optimizer)) and id(v) in memo for v in values):
            return copy.deepcopy(value, memo)
        return value

    cells = list(function.__closure__ or ())
    for index, cell in enumerate(cells):
        with contextlib.suppress(ValueError):  # an empty cell
            if (value := twin(cell.cell_contents)) is not cell.cell_contents:
                cells[index] = types.CellType(value)
    scope = function.__globals__
    twins = {name: twin(scope[name]) for name in names_used(function) & scope.keys()}
    changed = {name: value for name, value in twins.items() if value is not scope[name]}
    if changed or any(new is not old for new, old in zip(cells, function.__closure__ or (), strict=True)):
        scope = {**scope, **changed} if changed else scope
        rebound = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, tuple(cells))
        rebound.__kwdefaults__ = function.__kwdefaults__
        memo[id(function)] = functools.update_wrapper(rebound, function)
    return memo[id(function)]
