"""Metrics of how scores rank the samples. Scores are ranked as they are given, unless `logits=True` is passed."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from abreast.errors import check_count
from abreast.metrics.base import ReducibleMetric
from abreast.metrics.inputs import (
    ClassificationMetric,
    Inputs,
    check_averaging,
    masked_bincount,
    min_max,
    resolve_average,
    weighted_mean,
)

MAX_BINS = 2**24
"""For all classes together."""


class RankingMetric(ClassificationMetric):
    _integer_preds_are_labels = False

    def __init__(
        self,
        *,
        average: str | None = "auto",
        names: Sequence[str] | None = None,
        logits: bool = False,
        task: str | None = None,
        class_dim: int | None = None,
        ignore_index: int | None = -100,
    ) -> None:
        super().__init__(task, check_averaging(average, names, None), class_dim, ignore_index)
        self._average, self._names, self._logits = average, None if names is None else list(names), logits

    @abstractmethod
    def _columns(self, average: str | None) -> list[tuple[float, int]]:
        """Each scored column's value and number of positives; just one pair for "binary" and "micro"."""

    def _rows(self, preds: Any, target: Any) -> Inputs | None:
        """The input as matrices with a row per sample. `target` and `mask` have one column unless it is multilabel."""
        inputs = self._parse(preds, target)
        if inputs is None:
            return None
        resolve_average(self._average, inputs.task, inputs.classes)
        scores = inputs.preds.reshape(-1, 1 if inputs.task == "binary" else inputs.classes)
        if scores.dtype not in (torch.float32, torch.float64):
            scores = scores.float() if scores.itemsize <= 2 or scores.is_mps else scores.double()
        target, mask = inputs.target.reshape(len(scores), -1), inputs.mask.reshape(len(scores), -1)
        return inputs._replace(preds=torch.where(mask, scores, 0), target=target, mask=mask)

    def _scored_classes(self) -> list[int]:
        """The classes that have a column, in order."""
        if self._state["task"] == "binary":
            return [1]
        return [index for index in range(self._state["classes"]) if index != self._ignored_class()]

    def compute(self) -> Any:
        if not self._state:
            return {} if self._average is None else math.nan
        self._check_values()
        average = resolve_average(self._average, self._state["task"], self._state["classes"])
        values, positives = np.array(self._columns(average), dtype=np.float64).reshape(-1, 2).T
        if average is None:
            names = self._names or range(self._state["classes"])
            return {names[index]: float(value) for index, value in zip(self._scored_classes(), values, strict=True)}
        return weighted_mean(values, positives if average == "weighted" else np.ones_like(values))


class ExactRankingMetric(RankingMetric):
    """Keeps every score. Sorting positives and negatives apart needs no index array, and is many times as fast."""

    @abstractmethod
    def _area(self, positives: np.ndarray, negatives: np.ndarray) -> float:
        """Both are sorted in ascending order."""

    def update(self, preds: Any, target: Any) -> None:
        if (rows := self._rows(preds, target)) is not None:
            labels = torch.where(rows.mask, rows.target, -1).to(torch.int8 if rows.classes < 128 else torch.int32)
            self._add({**rows.state, "max_score": rows.preds.max(), "scores": [rows.preds], "labels": [labels]})

    def merge(self, other: ReducibleMetric) -> None:
        super().merge(other)
        for key in self._state.keys() & {"scores", "labels"}:
            # An epoch's scores do not belong on the accelerator, but moving each piece's would make every step wait.
            parts = self._state[key]
            on_device = list(takewhile(lambda part: not part.is_cpu, reversed(parts)))[::-1]
            if len(on_device) >= 256 or sum(part.numel() for part in on_device) >= 2**22:
                parts[-len(on_device) :] = [torch.cat(on_device).cpu()]

    def state_dict(self) -> dict[str, Any]:
        return {key: [self._joined(key)] if isinstance(value, list) else value for key, value in self._state.items()}

    def _joined(self, key: str) -> Tensor:
        parts = [part.cpu() for part in self._state[key]]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _columns(self, average: str | None) -> list[tuple[float, int]]:
        table, labels = self._joined("scores"), self._joined("labels").numpy()
        task = self._state["task"]
        if task == "multiclass" and average == "binary":
            table, task = _binary_scores(table, labels < 0), "binary"
        elif task == "multiclass" and self._logits:
            table = table.double().softmax(1)
        scores = table.numpy()
        if np.isnan(scores).any():
            raise self._error("preds holds a row of logits whose softmax is NaN, since its highest is infinite.")

        def split(index: int) -> tuple[np.ndarray, np.ndarray]:
            column = scores[:, 0 if task == "binary" else index]
            label = labels[:, index if task == "multilabel" else 0]
            positive = label == (index if task == "multiclass" else 1)
            return column.compress(positive), column.compress(~positive & (label >= 0))

        def measure(positives: np.ndarray, negatives: np.ndarray) -> tuple[float, int]:
            positives.sort()
            negatives.sort()
            return self._area(positives, negatives), len(positives)

        pairs = map(split, [1] if task == "binary" else self._scored_classes())
        if average == "micro":
            return [measure(*map(np.concatenate, zip(*pairs, strict=True)))]
        return [measure(*pair) for pair in pairs]


def _binary_scores(scores: Tensor, ignored: np.ndarray) -> Tensor:
    """The difference of two columns ranks like the second class's probability, for logits and probabilities alike."""
    first, second = scores.double().split(1, dim=1)
    # Where rows add up to 1 the second column alone ranks the same, and does not round tiny values away.
    return second if (((first + second - 1).abs() < 1e-6) | torch.from_numpy(ignored)).all() else second - first


def _unique_sorted(ordered: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct values, how often each occurs, and where it first does."""
    starts = np.flatnonzero(np.concatenate(([True], ordered[1:] != ordered[:-1])))
    return ordered[starts], np.diff(starts, append=len(ordered)), starts


class AUC(ExactRankingMetric):
    """The exact area under the ROC curve, of each class against the rest. It keeps every score.

    Args:
        logits: Applies softmax first, which logits of three or more classes need.
        average, names, task, class_dim, ignore_index: As for `Precision`.

    Returns:
        From `compute`, a float, or with `average=None` a dict from each class to its value. Undefined values are NaN.
    """

    def _area(self, positives: np.ndarray, negatives: np.ndarray) -> float:
        if not len(positives) or not len(negatives):
            return math.nan
        scores, repeats, _ = _unique_sorted(positives)
        below = negatives.searchsorted(scores)
        tied = np.flatnonzero(negatives.take(below, mode="clip") == scores)
        equal = negatives.searchsorted(scores[tied], "right") - below[tied]
        return (2 * int(below @ repeats) + int(equal @ repeats[tied])) / (2 * len(positives) * len(negatives))


class AveragePrecision(ExactRankingMetric):
    """The mean, over the positives, of the precision among all that score at least as high. It keeps every score.

    It takes the same arguments as `AUC`.

    Returns:
        From `compute`, a float, or with `average=None` a dict from each class to its value. Undefined values are NaN.
    """

    def _area(self, positives: np.ndarray, negatives: np.ndarray) -> float:
        if not len(positives):
            return math.nan
        scores, repeats, starts = _unique_sorted(positives)
        right, wrong = len(positives) - starts, len(negatives) - negatives.searchsorted(scores)
        return float((repeats * right / (right + wrong)).sum()) / len(positives)


class BinnedAUC(RankingMetric):
    """AUC in constant memory: probabilities that fall into the same bin count as tied.

    Args:
        bins: The number of equal intervals between 0 and 1.
        logits: Applies sigmoid or softmax first. Without it, the scores must be probabilities.
        average, names, task, class_dim, ignore_index: As for `Precision`.

    Returns:
        From `compute`, a float, or with `average=None` a dict from each class to its value. Undefined values are NaN.
    """

    def __init__(
        self,
        *,
        bins: int = 4096,
        average: str | None = "auto",
        names: Sequence[str] | None = None,
        logits: bool = False,
        task: str | None = None,
        class_dim: int | None = None,
        ignore_index: int | None = -100,
    ) -> None:
        super().__init__(
            average=average, names=names, logits=logits, task=task, class_dim=class_dim, ignore_index=ignore_index
        )
        check_count("bins", bins, 2)
        self._bins = bins

    def update(self, preds: Any, target: Any) -> None:
        if (rows := self._rows(preds, target)) is None:
            return
        scores, bins, columns = rows.preds, self._bins, rows.preds.shape[1]
        if bins * columns > MAX_BINS:
            raise self._error(f"{columns} classes of {bins} bins are more than {MAX_BINS} in all. Pass fewer bins.")
        if self._logits:
            scores = scores.softmax(1) if rows.has_class_axis else scores.sigmoid()
        column = torch.arange(columns, device=scores.device)
        positive = rows.target == (column if rows.has_class_axis else 1)
        cell = (2 * column + positive) * bins + (scores * bins).long().clamp(0, bins - 1)
        counts = masked_bincount(cell, rows.mask.expand_as(cell), columns * 2 * bins).view(columns, 2, bins)
        low, high = min_max(scores)
        self._add({**rows.state, "min_score": low, "max_score": high, "counts": counts})

    def _columns(self, average: str | None) -> list[tuple[float, int]]:
        for score in (float(self._state["min_score"]), float(self._state["max_score"])):
            if not 0 <= score <= 1:
                raise self._error(f"preds holds {score:g}, which is no probability. For logits, pass logits=True.")
        counts = self._state["counts"].cpu().double().numpy()
        counts = counts[[-1] if average == "binary" or self._state["task"] == "binary" else self._scored_classes()]
        found = []
        for negatives, positives in counts.sum(0, keepdims=True) if average == "micro" else counts:
            pairs = positives.sum() * negatives.sum()
            area = (positives * (negatives.cumsum() - negatives / 2)).sum() / pairs if pairs else math.nan
            found.append((area, positives.sum()))
        return found
