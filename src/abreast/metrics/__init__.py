"""Metrics whose value does not depend on how the samples were split into batches and processes."""

from abreast.metrics.base import Metric
from abreast.metrics.collection import compute_together
from abreast.metrics.counting import Accuracy, ConfusionMatrix
from abreast.metrics.functions import EpochFunction
from abreast.metrics.per_class import F1, ClassScore, Dice, FBeta, IoU, Precision, Recall, Support, Tversky
from abreast.metrics.ranking import AUC, AveragePrecision, BinnedAUC

__all__ = [
    "AUC",
    "F1",
    "Accuracy",
    "AveragePrecision",
    "BinnedAUC",
    "ClassScore",
    "ConfusionMatrix",
    "Dice",
    "EpochFunction",
    "FBeta",
    "IoU",
    "Metric",
    "Precision",
    "Recall",
    "Support",
    "Tversky",
    "compute_together",
]
