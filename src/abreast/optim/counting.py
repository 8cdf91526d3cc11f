"""Schedulers that do not count by themselves, and are told the epoch or the step, as timm's are."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.optim.lr_scheduler import LambdaLR, MultiplicativeLR

COUNTS = "_abreast_counts"
"""The scheduler's attribute. It belongs to the scheduler as torch's `last_epoch` does, and goes wherever that goes."""
_METRIC = re.compile("metric|loss|score|error|monitor|(?<![a-z])(val|acc(?!um))")
_STEP = re.compile("step|iter|update|^(it|t)$")
_COUNT = re.compile(f"epoch|{_STEP.pattern}")
_ONLY_COUNT = re.compile(r"(\w+_)?(epoch|step|iter|iteration|update)s?(_?(idx|index|id|count|num|number|no))?")


class Counts(NamedTuple):
    steps: int = 0
    """How often its optimizer has stepped."""
    epochs: int = 0
    told: int = 0
    """The last epoch that it was given."""


def counts_of(scheduler: Any) -> Counts:
    return Counts(*getattr(scheduler, COUNTS, ()))


def set_counts(scheduler: Any, **counts: int) -> None:
    setattr(scheduler, COUNTS, list(counts_of(scheduler)._replace(**counts)))


class StepSignature(NamedTuple):
    """What a scheduler's `step` takes, going by the names of its parameters."""

    names: tuple[str, ...] = ()
    required: tuple[str, ...] = ()
    counter: str | None = None
    """The parameter for the epoch or the step. An optional one, such as torch's deprecated `epoch=None`, is none."""
    metric: str | None = None

    @property
    def takes_epoch(self) -> bool:
        return self.counter is not None and "epoch" in self.counter.lower()

    @property
    def is_ambiguous(self) -> bool:
        """Whether the counter's name says neither the epoch nor the step, or both."""
        return self.counter is not None and self.takes_epoch == bool(_STEP.search(self.counter.lower()))


def signature_of(scheduler: Any, column: str | None = None) -> StepSignature:
    """`column` is the one that it follows in OnMetric, where a parameter whose name tells nothing is for its value."""
    step, is_function = scheduler.step, isinstance(scheduler, (LambdaLR, MultiplicativeLR))
    if inspect.ismethod(step):
        return _of_method(step.__func__, column, is_function)
    return _read(step, column, is_function)


@functools.lru_cache(maxsize=256)
def _of_method(function: Callable[..., Any], column: str | None, is_function: bool) -> StepSignature:
    return _read(functools.partial(function, None), column, is_function)


def _read(step: Callable[..., Any], column: str | None, is_function: bool) -> StepSignature:
    parameters = [each for each in inspect.signature(step).parameters.values() if each.kind is not each.VAR_KEYWORD]
    names = tuple(each.name for each in parameters if each.kind is not each.KEYWORD_ONLY)
    needed = (each for each in parameters if each.default is each.empty and each.kind is not each.VAR_POSITIONAL)
    required = tuple(each.name for each in needed)
    metrics = [each.name for each in parameters if _METRIC.search(each.name.lower())]
    if column is not None:
        optional = {each.name for each in parameters if each.name in metrics and each.default is None}
        metrics += [name for name in names if not _COUNT.search(name.lower())]
        if (
            names
            and required in ((), names[:1])
            and (is_function or _is_for(names[0].lower(), column, metrics, optional))
        ):
            metrics.insert(0, names[0])
    metric = next(iter(metrics), None)
    return StepSignature(names, required, next((name for name in required if name != metric), None), metric)


def _is_for(first: str, column: str, metrics: list[str], optional: set[str]) -> bool:
    """Released programs rely on `step(value)`, so the first parameter gets the value unless that is plainly wrong.

    `metrics` are the parameters that might take it, and `optional` are those named for a metric that default to None.
    """
    if column in ("epoch", "step") or _METRIC.search(first):
        return True
    if _ONLY_COUNT.fullmatch(first):  # the user's own column may be a count too, such as "progress"
        return not metrics and not _METRIC.search(column.lower())
    return not (optional & {"metric", "metrics"} or (optional and _COUNT.search(first)))


def call_step(scheduler: Any, signature: StepSignature, count: int, *metric: float) -> None:
    """Gives `step` those of the two that it takes."""
    given: dict[str, float] = {signature.counter: count} if signature.counter else {}
    if metric and signature.metric:
        given[signature.metric] = metric[0]
    leading = []
    for name in signature.names:  # by position where that is possible, since a wrapper may take only *args
        if name not in given:
            break
        leading.append(given.pop(name))
    scheduler.step(*leading, **given)
