"""Parsing a classifier's output. The layout follows from shapes and dtypes; values are only checked in `compute`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from abreast.errors import check_count, unknown_name
from abreast.metrics.base import ReducibleMetric

TASKS = ("binary", "multiclass", "multilabel")
AVERAGES = ("auto", "binary", "macro", "micro", "weighted", None)


class Inputs(NamedTuple):
    """One update's input. `target` and `mask` have the shape of `preds`, without its class axis, if any."""

    preds: Tensor
    target: Tensor
    """Whole numbers, with 0 where a sample is ignored. They may still be out of range."""
    mask: Tensor
    """False where the target is `ignore_index`."""
    has_class_axis: bool
    """Whether the last axis of `preds` holds a score for each class."""
    task: str
    classes: int
    """2 if binary, the number of labels (the last axis) if multilabel, and 0 if unknown."""
    state: dict[str, Any]
    """Entries for the metric's state: the layout, and the extreme values that `_check_values` needs."""


class ClassificationMetric(ReducibleMetric):
    _integer_preds_are_labels = True

    def __init__(self, task: str | None, num_classes: int | None, class_dim: int | None, ignore_index: int | None):
        super().__init__()
        if task is not None and task not in TASKS:
            raise unknown_name("task", task, TASKS)
        if num_classes is not None:
            check_count("num_classes", num_classes)
        if class_dim not in (None, 1, -1):
            raise unknown_name("class_dim", class_dim, (1, -1))
        if ignore_index is not None and not hasattr(ignore_index, "__index__"):
            raise self._error(f"ignore_index must be a whole number or None, not {ignore_index!r}.")
        self._task, self._num_classes, self._class_dim = task, num_classes, class_dim
        self._ignore_index = ignore_index
        self._last_class_dim: int | None = None

    def _parse(self, preds: Any, target: Any) -> Inputs | None:
        """None if there are no samples."""
        preds, target = self._tensor("preds", preds), self._tensor("target", target)
        if not preds.numel() and not target.numel():
            return None
        preds, target, has_class_axis = self._align(preds, target.to(preds.device))
        task = "multiclass" if has_class_axis else self._task_of(preds)
        if (
            task == "multiclass"
            and not has_class_axis
            and (preds.is_floating_point() or not self._integer_preds_are_labels)
        ):
            if preds.ndim < 2:
                raise self._error(f"task='multiclass' needs a score per class, but preds has shape {_shape(preds)}.")
            # The target is one-hot or soft, as cross_entropy allows.
            dim = self._class_dim or 1
            preds, target, has_class_axis = preds.movedim(dim, -1), target.float().argmax(dim), True
        if task == "multilabel":
            if preds.ndim < 2:
                raise self._error(f"task='multilabel' needs a score per label, but preds has shape {_shape(preds)}.")
            preds, target = preds.movedim(self._class_dim or 1, -1), target.movedim(self._class_dim or 1, -1)
        classes = preds.shape[-1] if has_class_axis or task == "multilabel" else 2
        if task == "multiclass" and not has_class_axis:
            classes = self._num_classes or 0
        elif self._num_classes not in (None, classes):
            raise self._error(f"{self._num_classes} classes were declared, but preds is {task} with {classes}.")

        state: dict[str, Any] = {"task": task, "classes": classes}
        labels = target.long()
        ignore = self._ignore_index
        mask = torch.ones_like(labels, dtype=torch.bool) if ignore is None else labels != ignore
        if target.is_floating_point():
            state["max_fraction"] = torch.where(target == labels, -math.inf, target.float()).max()
        labels = torch.where(mask, labels, 0)
        state["min_target"], state["max_target"] = min_max(labels)
        return Inputs(preds, labels, mask, has_class_axis, task, classes, state)

    def _tensor(self, name: str, value: Any) -> Tensor:
        if not isinstance(value, Tensor):
            try:
                value = torch.from_numpy(np.array(value))
            except (TypeError, ValueError, RuntimeError):
                raise self._error(f"{name} must be a tensor of numbers, not {type(value).__name__}.") from None
        if value.requires_grad:
            value = value.detach()
        return value if value.ndim else value[None]

    def _align(self, preds: Tensor, target: Tensor) -> tuple[Tensor, Tensor, bool]:
        """Gives both one shape, or else moves the axis of classes to the end of `preds` and returns True."""
        if preds.shape == target.shape:
            return preds, target, False
        shapes = f"preds of shape {_shape(preds)} and a target of shape {_shape(target)}"
        if target.ndim >= max(preds.ndim, 2):
            for dim in (1, -1):
                if target.shape[dim] == 1 and _without(target, dim) in (preds.shape, _without(preds, dim)):
                    return self._align(preds, target.squeeze(dim))
        dims = (self._class_dim,) if self._class_dim else (1, -1) if preds.ndim > 2 else (1,)
        fitting = [dim for dim in dims if _without(preds, dim) == target.shape]
        if not fitting:
            raise self._error(f"{shapes} do not match. Give them one shape, or give preds one more axis for classes.")
        if preds.shape[fitting[0]] == 1 and self._task != "multiclass":
            return preds, target.unsqueeze(fitting[0]), False
        if self._task == "multilabel" or (self._task == "binary" and preds.shape[fitting[0]] != 2):
            raise self._error(f"{shapes} do not fit task={self._task!r}, which takes one score per target value.")
        if len(fitting) == 1:
            self._last_class_dim = fitting[0]
        if self._last_class_dim is None:
            raise self._error(f"with {shapes}, the classes could be on either axis. Pass class_dim=1 or class_dim=-1.")
        return preds.movedim(self._last_class_dim, -1) if preds.ndim > 2 else preds, target, True

    def _task_of(self, preds: Tensor) -> str:
        """For preds in the shape of the target."""
        if self._task:
            return self._task
        if self._integer_preds_are_labels and not preds.is_floating_point() and preds.dtype != torch.bool:
            return "multiclass"
        return "multilabel" if self._has_label_axis(preds) else "binary"

    def _has_label_axis(self, preds: Tensor) -> bool:
        if preds.ndim == 1 or (preds.ndim == 3 and not self._class_dim):  # N x H x W is a batch of masks
            return False
        return preds.shape[self._class_dim or 1] > 1

    def _conflict(self, key: str, old: object, new: object) -> str:
        return (
            f"{key} was {old!r} for earlier samples and is {new!r} for these. "
            "If every value of preds is a yes-or-no decision of its own, pass task='binary'."
        )

    def _check_values(self) -> None:
        state = self._state
        if math.isnan(state.get("max_score", 0)):
            raise self._error("preds holds a score of NaN. Look for a diverged model, or an overflow under fp16.")
        if (fraction := float(state.get("max_fraction", -math.inf))) != -math.inf:
            raise self._error(
                f"the target holds {fraction:g}, which is no label. "
                "For soft targets with a probability per class, pass task='multiclass'."
            )
        limit = 2 if state["task"] == "multilabel" else state["classes"] or math.inf
        for name in ("target", "preds"):
            for label in (int(state.get(f"min_{name}", 0)), int(state.get(f"max_{name}", 0))):
                if not 0 <= label < limit:
                    allowed = f"0 to {limit - 1}" if limit < math.inf else "0 and above"
                    advice = f" To leave such samples out, pass ignore_index={label}." if name == "target" else ""
                    raise self._error(f"{name} holds the label {label}, but the labels are {allowed}.{advice}")

    def _ignored_class(self) -> int | None:
        """An ignore_index such as 0, for padding or background, names a class that gets no score."""
        index = self._ignore_index
        named = self._state["task"] == "multiclass" and index is not None and 0 <= index < self._state["classes"]
        return index if named else None


def check_averaging(average: str | None, names: Sequence[str] | None, num_classes: int | None) -> int | None:
    """Returns the number of classes, if it was declared."""
    if average not in AVERAGES:
        raise unknown_name("average", average, AVERAGES)
    if names is None:
        return num_classes
    if average is not None:
        raise ValueError(f"names label the values per class, but average={average!r} gives one. Pass average=None.")
    if isinstance(names, str) or len({str(name) for name in names}) != len(names):
        raise ValueError(f"names must be a list with another name for each class, not {names!r}.")
    if num_classes not in (None, len(names)):
        raise ValueError(f"There are {len(names)} names for num_classes={num_classes}.")
    return len(names)


def resolve_average(average: str | None, task: str, classes: int) -> str | None:
    two_classes = task != "multilabel" and classes == 2
    if average == "binary" and not two_classes:
        raise ValueError(f"average='binary' needs two classes, but preds is {task} with {classes}. Try 'macro'.")
    return average if average != "auto" else "binary" if two_classes else "macro"


def weighted_mean(values: np.ndarray, weights: np.ndarray, otherwise: float = math.nan) -> float:
    """Leaves out the values that are NaN."""
    counted = ~np.isnan(values) & (weights > 0)
    return float(np.average(values[counted], weights=weights[counted])) if counted.any() else otherwise


def min_max(values: Tensor) -> tuple[Tensor, Tensor]:
    return values.min(), values.max()  # XLA has no aminmax, and would compute it on the host


def masked_bincount(index: Tensor, mask: Tensor, size: int) -> Tensor:
    """How often each index occurs. Unlike bincount and masking, it reads nothing from the device and has one shape."""
    return index.new_zeros(size).scatter_add_(0, index.flatten(), mask.flatten().long())


def _without(tensor: Tensor, dim: int) -> tuple[int, ...]:
    return tensor.shape[:-1] if dim == -1 else tensor.shape[:dim] + tensor.shape[dim + 1 :]


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return tuple(tensor.shape)
