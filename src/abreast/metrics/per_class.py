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

from abreast.metrics.counting import CountingMetric, multilabel_confusion
from abreast.metrics.inputs import Inputs, check_averaging, masked_bincount, resolve_average, weighted_mean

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


class PerClassMetric(CountingMetric):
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

    def _count(self, predicted: Tensor, inputs: Inputs) -> Tensor:
        """Three rows: each class's true positives, predictions and support."""
        classes = self._known_classes(inputs)
        if not self._state:
            resolve_average(self._average, inputs.task, classes)
        if inputs.task == "multilabel":
            cells = multilabel_confusion(predicted, inputs)
            return torch.stack((cells[:, 1, 1], cells[:, :, 1].sum(1), cells[:, 1].sum(1)))
        target, mask = inputs.target.clamp(0, classes - 1), inputs.mask.long()
        tp = mask * (predicted == target)
        return torch.stack(
            (
                masked_bincount(target, tp, classes),
                masked_bincount(predicted, mask, classes),
                masked_bincount(target, mask, classes),
            )
        )

    def _count_on_host(self, predicted: np.ndarray, target: np.ndarray, classes: int) -> np.ndarray:
        return np.array(
            [np.bincount(found, minlength=classes) for found in (target[predicted == target], predicted, target)]
        )

    def _scores(self, counts: Tensor) -> np.ndarray:
        tp, predicted, support = counts.double()
        with torch.device("cpu"):  # where the counts are, whatever the default device
            scores = self._score(tp.clone(), predicted - tp, support - tp)
            scores = torch.as_tensor(scores, dtype=torch.float64)
        if scores.shape != tp.shape:
            raise self._error(f"the function must give one value per class, not the shape {tuple(scores.shape)}.")
        return torch.where(scores.isnan(), self._zero_division, scores).numpy()

    def compute(self) -> Any:
        if not self._state:
            return {} if self._average is None else math.nan
        counts, task, classes = self._counts(), self._state["task"], self._state["classes"]
        average = resolve_average(self._average, task, classes)
        scored = np.arange(classes) != self._ignored_class()
        if average == "micro":
            return float(self._scores(counts[:, scored].sum(1, keepdim=True))[0])
        scores = self._scores(counts)
        if average == "binary":
            return float(scores[1])
        if average is None:
            names = self._names or range(classes)
            return {names[index]: float(scores[index]) for index in np.flatnonzero(scored)}
        _, predicted, support = counts.numpy()
        if task != "multilabel":
            scored &= predicted + support > 0
        if average == "weighted" and (support * scored * ~np.isnan(scores)).any():
            return weighted_mean(scores, support * scored)
        return weighted_mean(scores, scored * (1 if self._weights is None else self._weights), self._zero_division)


class Precision(PerClassMetric):
    """The share of positive predictions that are correct: tp / (tp + fp).

    Args:
        average: "binary" (class 1), "macro", "weighted" (by support), "micro", or None for a value per class.
            "auto" is "binary" for two classes, and otherwise "macro".
        names: With `average=None`, a name for each class.
        class_weights: Each class's weight in the macro average.
        zero_division: The value of 0 / 0, by default 0. NaN leaves such a class out of averages.
        task: "binary", "multiclass" or "multilabel". By default it follows from the shapes and dtypes.
        num_classes: The number of classes. Per-class values need it when `preds` holds labels.
        threshold: With one score per decision, a score above it is positive: 0 for logits, 0.5 for probabilities.
        class_dim: The class axis of `preds`, 1 or -1, where the shapes leave it open.
        ignore_index: Samples with this target are left out.

    Returns:
        From `compute`, a float, or with `average=None` a dict from each class to its value.
    """

    def _score(self, tp: Tensor, fp: Tensor, fn: Tensor) -> Tensor:
        return tp / (tp + fp)


class Recall(PerClassMetric):
    """The share of positive samples that were found: tp / (tp + fn).

    It takes the same arguments as `Precision`.

    Returns:
        From `compute`, a float, or with `average=None` a dict from each class to its value.
    """

    def _score(self, tp: Tensor, fp: Tensor, fn: Tensor) -> Tensor:
        return tp / (tp + fn)


class F1(PerClassMetric):
    """The harmonic mean of precision and recall.

    It takes the same arguments as `Precision`.

    Returns:
        From `compute`, a float, or with `average=None` a dict from each class to its value.
    """

    def _score(self, tp: Tensor, fp: Tensor, fn: Tensor) -> Tensor:
        return 2 * tp / (2 * tp + fp + fn)


class FBeta(PerClassMetric):
    """The weighted harmonic mean of precision and recall.

    Args:
        beta: How many times as important recall is as precision.
        **options: The arguments of `Precision`.

    Returns:
        From `compute`, a float, or with `average=None` a dict from each class to its value.
    """

    def __init__(self, *, beta: float, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self._beta = self._number("beta", beta)

    def _score(self, tp: Tensor, fp: Tensor, fn: Tensor) -> Tensor:
        return (1 + self._beta**2) * tp / ((1 + self._beta**2) * tp + fp + self._beta**2 * fn)


class Support(PerClassMetric):
    """How often each class occurs in the target.

    Args:
        **options: The arguments of `Precision`, but `average` is None by default. "micro" gives the total.

    Returns:
        From `compute`, a dict from each class to its count, or a float with another `average`.
    """

    def __init__(self, **options: Unpack[Options]) -> None:
        options.setdefault("average", None)
        super().__init__(**options)

    def _counts(self) -> Tensor:
        self._check_values()
        return self._state["counts"].cpu()  # no threshold changes the support

    def _score(self, tp: Tensor, fp: Tensor, fn: Tensor) -> Tensor:
        return tp + fn


class IoU(PerClassMetric):
    """The intersection over union, or Jaccard index, of all pixels seen: tp / (tp + fp + fn).

    It takes the same arguments as `Precision`, but `zero_division` is 1 by default, as suits empty masks.

    Returns:
        From `compute`, a float, or with `average=None` a dict from each class to its value.
    """

    _zero_division = 1.0

    def _score(self, tp: Tensor, fp: Tensor, fn: Tensor) -> Tensor:
        return tp / (tp + fp + fn)


class Dice(F1):
    """The Dice coefficient of all pixels seen: 2 tp / (2 tp + fp + fn).

    It takes the same arguments as `Precision`, but `zero_division` is 1 by default, as suits empty masks.

    Returns:
        From `compute`, a float, or with `average=None` a dict from each class to its value.
    """

    _zero_division = 1.0


class Tversky(PerClassMetric):
    """The Tversky index of all pixels seen: tp / (tp + alpha fp + beta fn).

    Args:
        alpha: The weight of false positives.
        beta: The weight of false negatives.
        **options: The arguments of `Precision`, but `zero_division` is 1 by default, as suits empty masks.

    Returns:
        From `compute`, a float, or with `average=None` a dict from each class to its value.
    """

    _zero_division = 1.0

    def __init__(self, *, alpha: float, beta: float, **options: Unpack[Options]) -> None:
        super().__init__(**options)
        self._alpha, self._beta = self._number("alpha", alpha), self._number("beta", beta)

    def _score(self, tp: Tensor, fp: Tensor, fn: Tensor) -> Tensor:
        return tp / (tp + self._alpha * fp + self._beta * fn)


class ClassScore(PerClassMetric):
    """Your own per-class score, averaged like the built-in ones.

    Args:
        function: `function(tp, fp, fn)` gets float64 tensors with a count per class, and returns a score for each.
        **options: The arguments of `Precision`.

    Returns:
        From `compute`, a float, or with `average=None` a dict from each class to its value.
    """

    def __init__(self, function: Callable[[Tensor, Tensor, Tensor], Tensor], **options: Unpack[Options]) -> None:
        super().__init__(**options)
        if not callable(function):
            raise TypeError(f"ClassScore takes a function of (tp, fp, fn), not {function!r}.")
        self._function = function

    def _score(self, tp: Tensor, fp: Tensor, fn: Tensor) -> Tensor:
        return self._function(tp, fp, fn)
