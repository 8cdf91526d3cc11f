"""Scores that follow from each class's true positives, false positives and false negatives."""

from __future__ import annotations

import math
import numbers
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from abreast.metrics.decisions import Decisions, two_by_two
from abreast.metrics.inputs import Samples, check_averaging, settle_average, tally, weighted_mean

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Options(TypedDict, total=False):
    average: str | None
    names: Sequence[str] | None
    class_weights: Sequence[float] | Tensor | None
    zero_division: float | None
    task: str | None
    num_classes: int | None
    threshold: float | None
    class_dim: int | None
    ignore_index: int | None


class PerClass(Decisions):
    _zero_division = 0.0

    def __init__(
        self,
        *,
        average: str | None = "auto",
        names: Sequence[str] | None = None,
        class_weights: Sequence[float] | Tensor | None = None,
        zero_division: float | None = None,
        task: str | None = None,
        num_classes: int | None = None,
        threshold: float | None = None,
        class_dim: int | None = None,
        ignore_index: int | None = -100,
    ) -> None:
        num_classes = check_averaging(average, names, num_classes)
        self._weights = None
        if class_weights is not None:
            given = class_weights.tolist() if isinstance(class_weights, Tensor) else class_weights
            self._weights = weights = np.array(given, dtype=np.float64)
            if weights.ndim != 1 or not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any()):
                raise self._error(f"class_weights must be numbers of 0 or more, not all 0, but is {weights.tolist()}.")
            if average not in ("auto", "macro"):
                raise self._error(f"class_weights weigh the macro average, so they cannot go with average={average!r}.")
            if num_classes not in (None, len(weights)):
                raise self._error(f"there are {len(weights)} class_weights for num_classes={num_classes}.")
            average, num_classes = "macro", len(weights)
        super().__init__(task, num_classes, threshold, class_dim, ignore_index)
        if zero_division is not None:
            self._zero_division = self._number("zero_division", zero_division, allow_nan=True)
        self._average, self._names = average, None if names is None else list(names)

    @abstractmethod
    def _score(self, tp: Tensor, fp: Tensor, fn: Tensor) -> Tensor:
        """Element by element. NaN, as from 0 / 0, stands for `zero_division`."""

    def _number(self, name: str, value: Any, allow_nan: bool = False) -> float:
        if not isinstance(value, numbers.Real) or not (0 <= float(value) < math.inf or (allow_nan and value != value)):
            raise self._error(f"{name} must be a number of 0 or more{' or NaN' * allow_nan}, not {value!r}.")
        return float(value)

    def _count(self, guess: Tensor, samples: Samples) -> Tensor:
        """Three rows: how often each class was rightly predicted, was predicted, and occurred."""
        classes = self._known_classes(samples)
        if not self._state:
            settle_average(self._average, samples.task, classes)
        if samples.task == "multilabel":
            cells = two_by_two(guess, samples)
            return torch.stack((cells[:, 1, 1], cells[:, :, 1].sum(1), cells[:, 1].sum(1)))
        target, keep = samples.target.clamp(0, classes - 1), samples.keep.long()
        right = keep * (guess == target)
        return torch.stack((tally(target, right, classes), tally(guess, keep, classes), tally(target, keep, classes)))

    def _count_on_host(self, guess: np.ndarray, target: np.ndarray, classes: int) -> np.ndarray:
        return np.array([np.bincount(found, minlength=classes) for found in (target[guess == target], guess, target)])

    def _scores(self, counts: Tensor) -> np.ndarray:
        right, predicted, occurred = counts.double()
        with torch.device("cpu"):  # where the counts are, whatever the default device
            scores = self._score(right.clone(), predicted - right, occurred - right)
            scores = torch.as_tensor(scores, dtype=torch.float64)
        if scores.shape != right.shape:
            raise self._error(f"the function must give one value per class, not the shape {tuple(scores.shape)}.")
        return torch.where(scores.isnan(), self._zero_division, scores).numpy()

    def compute(self) -> Any:
        """A float, or with `average=None` a dict from each class to its value."""
        if not self._state:
            return {} if self._average is None else math.nan
        counts, task, classes = self._counts(), self._state["task"], self._state["classes"]
        average = settle_average(self._average, task, classes)
        scored = np.arange(classes) != self._ignored_class()
        if average == "micro":
            return float(self._scores(counts[:, scored].sum(1, keepdim=True))[0])
        scores = self._scores(counts)
        if average == "binary":
            return float(scores[1])
        if average is None:
            names = self._names or range(classes)
            return {names[index]: float(scores[index]) for index in np.flatnonzero(scored)}
        _, predicted, occurred = counts.numpy()
        if task != "multilabel":
            scored &= predicted + occurred > 0
        if average == "weighted" and (occurred * scored * ~np.isnan(scores)).any():
            return weighted_mean(scores, occurred * scored)
        return weighted_mean(scores, scored * (1 if self._weights is None else self._weights), self._zero_division)


class Precision(PerClass):
    """tp / (tp + fp)"""

    def _score(self, tp: Tensor, fp: Tensor, fn: Tensor) -> Tensor:
        return tp / (tp + fp)


class Recall(PerClass):
    """tp / (tp + fn)"""

    def _score(self, tp: Tensor, fp: Tensor, fn: Tensor) -> Tensor:
        return tp / (tp + fn)


class F1(PerClass):
    """The harmonic mean of precision and recall."""

    def _score(self, tp: Tensor, fp: Tensor, fn: Tensor) -> Tensor:
        return 2 * tp / (2 * tp + fp + fn)


class FBeta(PerClass):
    """Like F1, with recall `beta` times as important as precision."""

    def __init__(self, *, beta: float, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self._beta = self._number("beta", beta)

    def _score(self, tp: Tensor, fp: Tensor, fn: Tensor) -> Tensor:
        return (1 + self._beta**2) * tp / ((1 + self._beta**2) * tp + fp + self._beta**2 * fn)


class Support(PerClass):
    """How often each class occurs in the target. `average="micro"` gives the total."""

    def __init__(self, **options: Unpack[Options]) -> None:
        options.setdefault("average", None)
        super().__init__(**options)

    def _counts(self) -> Tensor:
        self._check()
        return self._state["counts"].cpu()  # no threshold changes the support

    def _score(self, tp: Tensor, fp: Tensor, fn: Tensor) -> Tensor:
        return tp + fn


class IoU(PerClass):
    """tp / (tp + fp + fn), also called the Jaccard index. An empty prediction of an empty mask scores 1."""

    _zero_division = 1.0

    def _score(self, tp: Tensor, fp: Tensor, fn: Tensor) -> Tensor:
        return tp / (tp + fp + fn)


class Dice(F1):
    """2 tp / (2 tp + fp + fn) over all pixels seen. An empty prediction of an empty mask scores 1."""

    _zero_division = 1.0


class Tversky(PerClass):
    """tp / (tp + alpha fp + beta fn)"""

    _zero_division = 1.0

    def __init__(self, *, alpha: float, beta: float, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self._alpha, self._beta = self._number("alpha", alpha), self._number("beta", beta)

    def _score(self, tp: Tensor, fp: Tensor, fn: Tensor) -> Tensor:
        return tp / (tp + self._alpha * fp + self._beta * fn)


class ClassScore(PerClass):
    """Your own `function(tp, fp, fn)` of three float64 tensors with one count per class, averaged like the others."""

    def __init__(self, function: Callable[[Tensor, Tensor, Tensor], Tensor], **options: Unpack[Options]) -> None:
        super().__init__(**options)
        if not callable(function):
            raise TypeError(f"ClassScore takes a function of (tp, fp, fn), not {function!r}.")
        self._function = function

    def _score(self, tp: Tensor, fp: Tensor, fn: Tensor) -> Tensor:
        return self._function(tp, fp, fn)
