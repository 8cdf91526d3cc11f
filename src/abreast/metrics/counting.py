"""Metrics that count a classifier's predictions, in constant memory and with no host sync in `update`."""

from __future__ import annotations

import math
import numbers
import warnings
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from abreast.errors import AbreastWarning, check_count, unknown_name
from abreast.metrics.inputs import ClassificationMetric, Inputs, check_averaging, masked_bincount, min_max

MAX_CONFUSION_CLASSES = 4096


class CountingMetric(ClassificationMetric):
    def __init__(
        self,
        task: str | None,
        num_classes: int | None,
        threshold: float | None,
        class_dim: int | None,
        ignore_index: int | None,
    ) -> None:
        super().__init__(task, num_classes, class_dim, ignore_index)
        if threshold is not None and (not isinstance(threshold, numbers.Real) or math.isnan(threshold)):
            raise self._error(f"threshold must be a number, such as 0 for logits or 0.5, not {threshold!r}.")
        self._threshold = threshold
        self._host_shape: tuple[int, ...] | None = None

    @abstractmethod
    def _count(self, predicted: Tensor, inputs: Inputs) -> Tensor:
        """What to add to the counts, given the predicted label for each target value."""

    @abstractmethod
    def _count_on_host(self, predicted: np.ndarray, target: np.ndarray, classes: int) -> np.ndarray | None:
        """The same for rows of a multiclass task whose labels are all in range, or None to leave it to `_count`."""

    def _update_on_host(self, preds: Any, target: Any) -> bool:
        """A fast path for valid N x C scores on the CPU, where reading values is free and NumPy's calls cost less."""
        if not (type(preds) is type(target) is Tensor and preds.is_cpu and target.is_cpu and target.ndim == 1):
            return False
        if preds.dtype not in (torch.float32, torch.float64) or target.dtype != torch.int64:
            return False
        scores, truth = preds.numpy(force=True), target.numpy()
        if scores.shape[1:] != self._host_shape or not 0 < len(scores) == len(truth):
            return False
        # argmax costs less than max. It stops at a NaN, and without its sign a negative label is huge.
        classes, state = scores.shape[1], self._state
        if not 0 <= truth.item(truth.view(np.uint64).argmax()) < classes or math.isnan(scores.item(scores.argmax())):
            return False
        counts = self._count_on_host(scores.argmax(1), truth, classes)
        if counts is None:
            return False
        if state.get("classes") == classes and state["task"] == "multiclass":
            state["counts"] = torch.from_numpy(state["counts"].numpy(force=True) + counts)
        else:
            self._add({"task": "multiclass", "classes": classes, "counts": torch.from_numpy(counts)})
        return True

    def update(self, preds: Any, target: Any) -> None:
        if self._update_on_host(preds, target):
            return
        inputs = self._parse(preds, target)
        if inputs is None:
            return
        preds, new = inputs.preds, inputs.state
        if self._threshold is not None and (inputs.has_class_axis or not preds.is_floating_point()):
            given = "a score per class, of which the highest wins" if inputs.has_class_axis else "labels"
            raise self._error(f"threshold={self._threshold} has no effect, since preds holds {given}. Leave it out.")
        if inputs.has_class_axis:
            best, predicted = preds.max(-1)
            new["max_score"] = torch.where(inputs.mask, best, 0).max()
        elif preds.is_floating_point():
            scores = torch.where(inputs.mask, preds if preds.itemsize > 2 else preds.float(), 0)
            new["min_score"], new["max_score"] = min_max(scores)
            predicted = (scores > (self._threshold or 0)).long()
            if self._threshold is None:
                new["counts_if_probabilities"] = self._count((scores > 0.5).long(), inputs)
        else:
            predicted = torch.where(inputs.mask, preds.long(), 0)
            new["min_preds"], new["max_preds"] = min_max(predicted)
            if inputs.classes:
                predicted = predicted.clamp(0, 1 if inputs.task == "multilabel" else inputs.classes - 1)
        new["counts"] = self._count(predicted, inputs)
        if self._state and ("counts_if_probabilities" in new) != ("counts_if_probabilities" in self._state):
            raise self._error("preds held scores for some samples and labels for others. Pass the same kind each time.")
        self._add(new)
        if inputs.has_class_axis and self._ignored_class() is None:
            self._host_shape = (inputs.classes,)  # the options are now known to fit such scores

    def _counts(self) -> Tensor:
        self._check_values()
        state = self._state
        counts, others = state["counts"].cpu(), state.get("counts_if_probabilities")
        # With no threshold both 0 and 0.5 were counted, so that no single batch decides between them.
        if others is None or state["min_score"] < 0 or state["max_score"] > 1 or torch.equal(counts, others.cpu()):
            return counts
        warnings.warn(
            f"{type(self).__name__} has no threshold and saw only scores between 0 and 1, so it cuts them at 0.5. "
            "Say what they are: threshold=0.5 for probabilities, threshold=0 for logits.",
            AbreastWarning,
            stacklevel=3,
        )
        return others.cpu()

    def _known_classes(self, inputs: Inputs) -> int:
        if not inputs.classes:
            raise self._error(
                "preds holds labels, which do not tell how many classes there are. "
                "Pass num_classes (or task='multilabel' for columns of 0 and 1), or pass scores as preds."
            )
        return inputs.classes


def multilabel_confusion(predicted: Tensor, inputs: Inputs) -> Tensor:
    """Each label's confusion matrix, for a multilabel task."""
    first = torch.arange(0, 4 * inputs.classes, 4, device=predicted.device)
    return masked_bincount(first + 2 * inputs.target.clamp(0, 1) + predicted, inputs.mask, 4 * inputs.classes).view(
        -1, 2, 2
    )


class Accuracy(CountingMetric):
    """The share of target values that were predicted correctly.

    Args:
        top_k: A sample is correct if its class is among this many highest scores.
        task: "binary", "multiclass" or "multilabel". By default it follows from the shapes and dtypes.
        num_classes: The number of classes. Per-class values need it when `preds` holds labels.
        threshold: With one score per decision, a score above it is positive: 0 for logits, 0.5 for probabilities.
        class_dim: The class axis of `preds`, 1 or -1, where the shapes leave it open.
        ignore_index: Samples with this target are left out.

    Returns:
        From `compute`, a float, or NaN if there are no samples.
    """

    def __init__(
        self,
        *,
        top_k: int = 1,
        task: str | None = None,
        num_classes: int | None = None,
        threshold: float | None = None,
        class_dim: int | None = None,
        ignore_index: int | None = -100,
    ) -> None:
        super().__init__(task, num_classes, threshold, class_dim, ignore_index)
        check_count("top_k", top_k)
        self._top_k = top_k

    def _has_label_axis(self, preds: Tensor) -> bool:
        # All decisions count alike, so the rows of N x T scores may differ in length from batch to batch.
        return self._num_classes is not None and super()._has_label_axis(preds)

    def _count(self, predicted: Tensor, inputs: Inputs) -> Tensor:
        hit = predicted == inputs.target if self._top_k == 1 else self._in_top_k(inputs)
        return torch.stack((hit & inputs.mask, inputs.mask)).flatten(1).sum(1)

    def _count_on_host(self, predicted: np.ndarray, target: np.ndarray, classes: int) -> np.ndarray | None:
        return np.array((np.count_nonzero(predicted == target), len(target))) if self._top_k == 1 else None

    def _in_top_k(self, inputs: Inputs) -> Tensor:
        if not inputs.has_class_axis or inputs.classes < self._top_k:
            raise self._error(
                f"top_k={self._top_k} needs scores for at least {self._top_k} classes, "
                f"but preds has shape {tuple(inputs.preds.shape)}."
            )
        scores, target = inputs.preds, inputs.target.clamp(0, inputs.classes - 1).unsqueeze(-1)
        own = scores.gather(-1, target)
        # Of equal scores the lowest class comes first, as in argmax. torch.topk breaks ties differently on each device.
        earlier = torch.arange(inputs.classes, device=scores.device) < target
        return torch.where(earlier, scores >= own, scores > own).sum(-1) < self._top_k

    def compute(self) -> float:
        right, total = self._counts().tolist() if self._state else (0, 0)
        return right / total if total else math.nan


class ConfusionMatrix(CountingMetric):
    """Counts with a row for each true class and a column for each predicted class.

    Args:
        normalize: Divides by the sum of each row ("true"), of each column ("pred") or of the matrix ("all").
        names: A name for each class.
        task, num_classes, threshold, class_dim, ignore_index: As for `Accuracy`.

    Returns:
        From `compute`, a C x C tensor, or L x 2 x 2 for a multilabel task. With `names`, a dict by true class.
    """

    def __init__(
        self,
        *,
        normalize: str | None = None,
        names: Sequence[str] | None = None,
        task: str | None = None,
        num_classes: int | None = None,
        threshold: float | None = None,
        class_dim: int | None = None,
        ignore_index: int | None = -100,
    ) -> None:
        super().__init__(task, check_averaging(None, names, num_classes), threshold, class_dim, ignore_index)
        if normalize is not None and normalize not in _SUMMED_AXES:
            raise unknown_name("normalize", normalize, (*_SUMMED_AXES, None))
        self._normalize, self._names = normalize, None if names is None else list(names)

    def _count(self, predicted: Tensor, inputs: Inputs) -> Tensor:
        if inputs.task == "multilabel":
            return multilabel_confusion(predicted, inputs)
        classes = self._known_classes(inputs)
        if classes > MAX_CONFUSION_CLASSES:
            raise self._error(f"{classes} classes are more than the limit of {MAX_CONFUSION_CLASSES}. Try F1.")
        cell = torch.add(predicted, inputs.target.clamp(0, classes - 1), alpha=classes)
        return masked_bincount(cell, inputs.mask, classes * classes).view(classes, classes)

    def _count_on_host(self, predicted: np.ndarray, target: np.ndarray, classes: int) -> np.ndarray:
        return np.bincount(target * classes + predicted, minlength=classes * classes).reshape(classes, classes)

    def compute(self) -> Any:
        classes = self._num_classes or 0
        counts = self._counts() if self._state else torch.zeros(classes, classes, dtype=torch.long, device="cpu")
        if self._normalize is not None:
            counts = counts.double() / counts.sum(_SUMMED_AXES[self._normalize], keepdim=True).clamp(min=1)
        if self._names is None:
            return counts.clone()
        rows = zip(self._names, counts.tolist(), strict=True)
        return {name: row if counts.ndim == 3 else dict(zip(self._names, row, strict=True)) for name, row in rows}


_SUMMED_AXES = {"true": (-1,), "pred": (-2,), "all": (-2, -1)}
