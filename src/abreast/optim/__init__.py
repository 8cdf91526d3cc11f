"""Values that compose with any PyTorch optimizer: SAM, clipping, decay, schedules and averaging."""

from abreast.optim.averaging import EMA
from abreast.optim.clipping import ClipAdaptive, ClipNorm, ClipValue
from abreast.optim.schedules import OnMetric, PerEpoch, scale_lr
from abreast.optim.wrappers import SAM, DecoupledDecay

__all__ = [
    "EMA",
    "SAM",
    "ClipAdaptive",
    "ClipNorm",
    "ClipValue",
    "DecoupledDecay",
    "OnMetric",
    "PerEpoch",
    "scale_lr",
]
