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
from abreast.metrics.base import Totals
from abreast.metrics.inputs import (
    Classification,
    Samples,
    check_averaging,
    extremes,
    settle_average,
    tally,
    weighted_mean,
)

MAX_BINS = 2**24
"""For all classes together."""


class Ranking(Classification):
    _whole_preds_are_labels = False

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

    def _rows(self, preds: Any, target: Any) -> Samples | None:
        """The input as matrices with a row per sample. `target` and `keep` have one column unless it is multilabel."""
        samples = self._read(preds, target)
        if samples is None:
            return None
        settle_average(self._average, samples.task, samples.classes)
        scores = samples.preds.reshape(-1, 1 if samples.task == "binary" else samples.classes)
        if scores.dtype not in (torch.float32, torch.float64):
            scores = scores.float() if scores.itemsize <= 2 or scores.is_mps else scores.double()
        target, keep = samples.target.reshape(len(scores), -1), samples.keep.reshape(len(scores), -1)
        return samples._replace(preds=torch.where(keep, scores, 0), target=target, keep=keep)

    def _scored(self) -> list[int]:
        """The classes that have a column, in order."""
        if self._state["task"] == "binary":
            return [1]
        return [index for index in range(self._state["classes"]) if index != self._ignored_class()]

    def compute(self) -> Any:
        """A float, or with `average=None` a dict from each class to its value. What is not defined is NaN."""
        if not self._state:
            return {} if self._average is None else math.nan
        self._check()
        average = settle_average(self._average, self._state["task"], self._state["classes"])
        values, positives = np.array(self._columns(average), dtype=np.float64).reshape(-1, 2).T
        if average is None:
            names = self._names or range(self._state["classes"])
            return {names[index]: float(value) for index, value in zip(self._scored(), values, strict=True)}
        return weighted_mean(values, positives if average == "weighted" else np.ones_like(values))


class ExactRanking(Ranking):
    """Keeps every score. Sorting positives and negatives apart needs no index array, and is many times as fast."""

    @abstractmethod
    def _area(self, positives: np.ndarray, negatives: np.ndarray) -> float:
        """Both are sorted upwards."""

    def update(self, preds: Any, target: Any) -> None:
        if (rows := self._rows(preds, target)) is not None:
            labels = torch.where(rows.keep, rows.target, -1).to(torch.int8 if rows.classes < 128 else torch.int32)
            self._add({**rows.notes, "max_score": rows.preds.max(), "scores": [rows.preds], "labels": [labels]})

    def merge(self, other: Totals) -> None:
        super().merge(other)
        for key in self._state.keys() & {"scores", "labels"}:
            # An epoch's scores do not belong on the accelerator, but moving each piece's would make every step wait.
            parts = self._state[key]
            waiting = list(takewhile(lambda part: not part.is_cpu, reversed(parts)))[::-1]
            if len(waiting) >= 256 or sum(part.numel() for part in waiting) >= 2**22:
                parts[-len(waiting) :] = [torch.cat(waiting).cpu()]

    def state_dict(self) -> dict[str, Any]:
        return {key: [self._joined(key)] if isinstance(value, list) else value for key, value in self._state.items()}

    def _joined(self, key: str) -> Tensor:
        parts = [part.cpu() for part in self._state[key]]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _columns(self, average: str | None) -> list[tuple[float, int]]:
        table, labels = self._joined("scores"), self._joined("labels").numpy()
        task = self._state["task"]
        if task == "multiclass" and average == "binary":
            table, task = _second_over_first(table, labels < 0), "binary"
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

        pairs = map(split, [1] if task == "binary" else self._scored())
        if average == "micro":
            return [measure(*map(np.concatenate, zip(*pairs, strict=True)))]
        return [measure(*pair) for pair in pairs]


def _second_over_first(scores: Tensor, ignored: np.ndarray) -> Tensor:
    """The difference of two columns ranks like the second class's probability, for logits and probabilities alike."""
    first, second = scores.double().split(1, dim=1)
    # Where rows add up to 1 the second column alone ranks the same, and does not round tiny values away.
    return second if (((first + second - 1).abs() < 1e-6) | torch.from_numpy(ignored)).all() else second - first


def _runs(ordered: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct values, how often each occurs, and where it first does."""
    starts = np.flatnonzero(np.concatenate(([True], ordered[1:] != ordered[:-1])))
    return ordered[starts], np.diff(starts, append=len(ordered)), starts


class AUC(ExactRanking):
    """The area under the ROC curve: the chance that a positive outranks a negative, with ties counting half."""

    def _area(self, positives: np.ndarray, negatives: np.ndarray) -> float:
        if not len(positives) or not len(negatives):
            return math.nan
        scores, repeats, _ = _runs(positives)
        below = negatives.searchsorted(scores)
        tied = np.flatnonzero(negatives.take(below, mode="clip") == scores)
        equal = negatives.searchsorted(scores[tied], "right") - below[tied]
        return (2 * int(below @ repeats) + int(equal @ repeats[tied])) / (2 * len(positives) * len(negatives))


class AveragePrecision(ExactRanking):
    """The mean, over the positives, of the precision among all that score at least as high."""

    def _area(self, positives: np.ndarray, negatives: np.ndarray) -> float:
        if not len(positives):
            return math.nan
        scores, repeats, starts = _runs(positives)
        right, wrong = len(positives) - starts, len(negatives) - negatives.searchsorted(scores)
        return float((repeats * right / (right + wrong)).sum()) / len(positives)


class BinnedAUC(Ranking):
    """AUC in constant memory: probabilities that fall into the same one of `bins` equal intervals count as tied.

    With `logits=True`, sigmoid or softmax is applied first.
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
            scores = scores.softmax(1) if rows.choices else scores.sigmoid()
        column = torch.arange(columns, device=scores.device)
        positive = rows.target == (column if rows.choices else 1)
        cell = (2 * column + positive) * bins + (scores * bins).long().clamp(0, bins - 1)
        counts = tally(cell, rows.keep.expand_as(cell), columns * 2 * bins).view(columns, 2, bins)
        low, high = extremes(scores)
        self._add({**rows.notes, "min_score": low, "max_score": high, "counts": counts})

    def _columns(self, average: str | None) -> list[tuple[float, int]]:
        for score in (float(self._state["min_score"]), float(self._state["max_score"])):
            if not 0 <= score <= 1:
                raise self._error(f"preds holds {score:g}, which is no probability. For logits, pass logits=True.")
        counts = self._state["counts"].cpu().double().numpy()
        counts = counts[[-1] if average == "binary" or self._state["task"] == "binary" else self._scored()]
        found = []
        for negatives, positives in counts.sum(0, keepdims=True) if average == "micro" else counts:
            pairs = positives.sum() * negatives.sum()
            area = (positives * (negatives.cumsum() - negatives / 2)).sum() / pairs if pairs else math.nan
            found.append((area, positives.sum()))
        return found
