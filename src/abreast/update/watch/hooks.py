"""Gradient hooks. They run on each piece's gradient, so only a linear one acts as it would on the batch's."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast import _torch
from abreast.optim.gradients import is_dtensor
from abreast.update.watch.samples import Sample, differ, sample

VALUES, MOST_CALLS, MOST_ALIKE = 128, 3, 32
CLIPPING = ("clamp", "clip")


class Call(NamedTuple):
    """What a hook was given and what it left, at the same places of the gradient."""

    before: Sample
    after: Sample
    rounding: float
    clips: bool
    """Whether it rewrote the gradient, with code that names a function that clips."""


class Hook(NamedTuple):
    parameter: str
    accumulated: bool
    """Whether it runs on `.grad`, after the piece's gradient was added."""
    number: int


Calls = dict[Hook, list[Call]]


@contextmanager
def observing(parameters: Mapping[str, Tensor]) -> Iterator[Calls]:
    """Records what the user's hooks on these parameters do. No hook is called more often than without it."""
    calls: Calls = {}
    replaced, alike = [], Counter[object]()
    for name, parameter in parameters.items():
        for accumulated, table in enumerate(_torch.gradient_hook_tables(parameter)):
            for number, (key, hook) in enumerate([item for item in table.items() if _is_users(item[1])]):
                alike[code := _code(hook)] += 1
                if alike[code] <= MOST_ALIKE:
                    seen = calls[Hook(name, bool(accumulated), number)] = []
                    table[key] = _observed(hook, bool(accumulated), seen)
                    replaced.append((table, key, hook))
    try:
        yield calls
    finally:
        for table, key, hook in replaced:
            if key in table:  # it may have removed itself
                table[key] = hook


def _function(hook: Any) -> Any:
    while isinstance(hook, functools.partial):
        hook = hook.func
    return hook


def _code(hook: Any) -> Any:
    function = _function(hook)
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)


def _is_users(hook: Any) -> bool:
    return not (getattr(_function(hook), "__module__", None) or "").startswith(("abreast.", "torch.distributed."))


def _observed(hook: Callable[[Tensor], Any], accumulated: bool, calls: list[Call]) -> Callable[[Tensor], Any]:
    names = (*getattr(_code(hook), "co_names", ()), getattr(_function(hook), "__name__", ""))
    names_clipping = any(name.startswith(CLIPPING) for name in names if not name.startswith("clipped"))

    def call(argument: Tensor) -> Any:
        given = argument.grad if accumulated else argument
        if given is None or len(calls) >= MOST_CALLS:
            return hook(argument)
        before, version = _sample(given), _torch.version(given)
        result = hook(argument)
        left = argument.grad if accumulated else given if result is None else result
        rewrote = left is not given or _torch.version(given) != version
        after = _sample(left) if isinstance(left, Tensor) else ()
        if before and (after or left is None) and all(map(math.isfinite, before + after)):
            calls.append(Call(before, after, 8 * torch.finfo(given.dtype).eps, rewrote and names_clipping))
        return result

    return call


def _sample(gradient: Tensor) -> Sample:
    return sample(_torch.local_tensor(gradient) if is_dtensor(gradient) else gradient, VALUES)


def fault(ranks: Sequence[Calls], rounds: bool) -> str | None:
    """A warning for the first hook whose calls in one batch show that the cut matters. A rank ran `rounds` or one."""
    for hook in dict.fromkeys(hook for calls in ranks for hook in calls):
        calls = [call for each in ranks for call in each.get(hook, ())]
        if any(not call.after for call in calls):
            return (
                f"A hook on {hook.parameter!r} takes its gradient away during the backward pass, before the pieces of "
                "the batch are added up. Let the optimizer step as usual, and clip with `clip=`."
            )
        if any(map(_clips, calls)) or any(_is_not_linear(calls[0], call) for call in calls[1:]):
            return (
                f"A gradient hook on {hook.parameter!r} is not linear. The batch is cut, so the hook sees scaled "
                "gradients of single pieces and never the batch's. Remove it, and pass `clip=` a norm, "
                "abreast.optim.ClipValue(limit) or a function of the parameters: that runs once, on the whole gradient."
            )
        if hook.accumulated and rounds and any(map(_scales, calls)):
            return (
                f"A hook on {hook.parameter!r} scales `.grad` after every piece, so the earlier pieces of a batch are "
                "scaled several times. Use register_hook, or pass `clip=` a function of the parameters, which runs "
                "once, on the whole gradient."
            )
    return None


def _ratios(call: Call) -> dict[int, float]:
    """By place. Tiny values are left out, since fp16 rounds them coarsely."""
    least = 1e-3 if 1e-3 < call.rounding < 1e-2 else 1e-30
    pairs = enumerate(zip(call.before, call.after, strict=False))
    return {place: b / a for place, (a, b) in pairs if abs(a) > least and not 0 < abs(b) < least}


def _clips(call: Call) -> bool:
    """Whether one call shows clipping: different values came out as one limit, or the limit was not reached."""
    if not differ([call.before, call.after], call.rounding):
        return call.clips and any(call.before)
    changed = [(a, b) for a, b in zip(call.before, call.after, strict=False) if a != b]
    same_signs = all(a * b > 0 for a, b in changed)
    limits, values = {abs(b) for _, b in changed}, [[abs(a)] for a, _ in changed]
    return same_signs and len(limits) == 1 and len(changed) > 3 and differ(values, 0.2)


def _is_not_linear(one: Call, other: Call) -> bool:
    """Whether two calls scaled the same place differently, or added the same amount.

    A linear hook that mixes places, such as a projection, also gives different ratios. But it never just shrinks each.
    """
    if len(one.before) != len(other.before):
        return False
    ratios, tolerance = [_ratios(one), _ratios(other)], max(one.rounding, 1e-6)
    common = ratios[0].keys() & ratios[1].keys()
    if not differ(([each[place] for place in common] for each in ratios), tolerance):
        return False
    if all(_only_scales_down(list(each.values()), tolerance) for each in ratios):
        return True
    added = [[b - a for a, b in zip(call.before, call.after, strict=True)] for call in (one, other)]
    noise = tolerance * max(map(abs, one.before + other.before + one.after))
    return max(map(abs, added[0])) > 100 * noise and all(abs(a - b) <= noise for a, b in zip(*added, strict=True))


def _only_scales_down(ratios: list[float], tolerance: float) -> bool:
    """Or scales all alike, as a division by the norm does."""
    alike = len(ratios) > 2 and not differ(([ratio] for ratio in ratios), tolerance)
    return len(ratios) > 2 and (alike or all(0 <= ratio <= 1 + tolerance for ratio in ratios))


def _scales(call: Call) -> bool:
    ratios = [ratio for ratio in _ratios(call).values() if ratio]
    return bool(ratios) and not differ(([r] for r in ratios), call.rounding) and differ([ratios[:1], [1.0]], 1e-2)
