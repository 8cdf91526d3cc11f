"""Metrics whose value does not depend on how the samples were split into batches and processes."""

from abreast.metrics.base import Metric
from abreast.metrics.decisions import Accuracy, ConfusionMatrix

__all__ = ["Accuracy", "ConfusionMatrix", "Metric"]
