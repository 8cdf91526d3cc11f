"""Finding data that the step has normalised by the piece's own mean or standard deviation.

Data has no gradient, so the graph does not show how it was computed. But the first layer saves its input, and the loss
its target, and those can be compared with the piece.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from abreast import _torch, tree
from abreast.update.watch.graph import Node, name_of, nodes_below
from abreast.update.watch.samples import Sample, is_readable, sample

SAVED = {"Addmm": "mat1", "Mm": "self", "Convolution": "input", "NativeLayerNorm": "input"}
SAVED |= {"MseLoss": "target", "SmoothL1Loss": "target", "HuberLoss": "target"}
TOLERANCE, LEAST_VALUES, MOST_PAIRS = 1e-4, 8, 8


def normalisation(root: Node, size: int, data: Any) -> Sample:
    """Stands for the shift and scale that made a saved tensor from the data, if that left mean 0 or deviation 1.

    It is a fault only if it differs between pieces. Fixed statistics may fit a large piece just as well.
    """
    # Where a second axis is as long, either may be time.
    given = [x for x in tree.tensors(data) if is_readable(x) and x.shape[:1] == (size,) and size not in x.shape[1:-1]]
    given = [x for x in given if x.numel() >= LEAST_VALUES and not x.is_complex()]
    if size < 2 or not given:
        return ()
    addresses = {x.data_ptr() for x in given}
    saved = (_torch.saved(node, SAVED[name_of(node)]) for node in nodes_below(root) if name_of(node) in SAVED)
    made = [y for y in saved if is_readable(y) and not y.requires_grad and y.is_floating_point()]
    made = [y for y in {y.data_ptr(): y for y in made}.values() if y.data_ptr() not in addresses]
    for x, y in [(x, y) for y in made for x in given if x.numel() == y.numel() and x.device == y.device][:MOST_PAIRS]:
        dtype = torch.promote_types(y.dtype, torch.float32)
        x, y, every = x.detach().to(dtype), y.reshape(x.shape).to(dtype), tuple(range(x.ndim))
        # One statistic in all, or one for each element, channel or feature.
        for axes in dict.fromkeys([every, (0,), (0, *every[2:]), every[:-1] or every]):
            if found := _fitted(x, y, axes):
                return found
    return ()


def _fitted(x: Tensor, y: Tensor, axes: tuple[int, ...]) -> Sample:
    count = math.prod(x.shape[axis] for axis in axes)
    if count < 3:  # any two values lie on a line
        return ()
    spread, mean = torch.std_mean(y, axes, correction=0, keepdim=True)
    if not (_is_centred(mean, spread) or _is_unit(spread, count)):
        return ()
    x_spread, x_mean = torch.std_mean(x, axes, correction=0, keepdim=True)
    centred = _is_centred(mean, spread) and not _is_centred(x_mean, x_spread)
    scaled = _is_unit(spread, count) and not _is_unit(x_spread, count)
    if len(axes) > 1 and count > len(x):  # to normalise each sample by itself is exact, and normalises the piece too
        spreads, means = torch.std_mean(y, axes[1:], correction=0, keepdim=True)
        centred, scaled = centred and _varies(means, spread), scaled and _varies(spreads, spread)
    if not (centred or scaled):
        return ()
    covariance = ((x - x_mean) * (y - mean)).mean(axes, keepdim=True)
    if not (covariance >= (1 - TOLERANCE) * x_spread * spread).all() or not ((spread > 0) == (x_spread > 0)).all():
        return ()
    # The value of the data that becomes e. Its first digits survive rounding, as those of a shift of 0 would not.
    return sample((x_mean + (math.e - mean) * x_spread / spread)[spread > 0])


def _is_centred(mean: Tensor, spread: Tensor) -> bool:
    return bool((mean.abs() <= TOLERANCE * spread).all())


def _is_unit(spread: Tensor, count: int) -> bool:
    """With or without Bessel's correction. A constant feature stays constant."""
    return any(((spread - one).abs() < TOLERANCE)[spread > 0].all() for one in (1, math.sqrt(1 - 1 / count)))


def _varies(statistics: Tensor, spread: Tensor) -> bool:
    return bool((statistics.std(0, keepdim=True) > 10 * TOLERANCE * spread).any())
