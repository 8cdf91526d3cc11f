"""Following the sample axis from the model's last layers to the loss, to find where samples meet.

They meet where a sum over that axis, or a tensor with a row and a column for each sample, goes through something that
is not linear. An operation that is not known here loses the axis, and nothing is concluded from its result.

The axis may have several rows for each sample, as concatenated views and flattened tokens do. It is called long then.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from abreast import _torch, tree
from abreast.update.watch.graph import Node, constant_of, evidence_of, inputs_of, is_times_zero, name_of
from abreast.update.watch.samples import Sample, differ, is_readable, sample

MOST_NODES, MOST_DEPTH, MOST_FINDINGS = 600, 64, 4
MOST_LAYERS = 4
"""Where the loss comes from more layers, a long axis may be the tokens of one sample in a loop over the samples."""

# Operations by the names of their nodes. A clamp counts as linear, since on a loss it is mostly an idle safeguard.
VIEWS = {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze"}
LINEAR = {"Add", "Sub", "Rsub", "Neg", "Clone", "ToCopy", "Alias", "NanToNum", "Where", "MaskedFill", "Expand"}
LINEAR |= {"Clamp", "ClampMin", "ClampMax"}
CURVED = {"Sqrt", "Rsqrt", "Pow", "Log", "Log2", "Log10", "Log1P", "Exp", "Abs", "Reciprocal", "Softplus", "Relu"}
BENDING = CURVED | {"Sigmoid", "LogSigmoid", "Tanh", "Gelu", "Silu", "LeakyRelu", "Maximum", "Minimum", "Logaddexp"}
BENDING |= {"MseLoss", "SmoothL1Loss", "HuberLoss", "BinaryCrossEntropy", "BinaryCrossEntropyWithLogits"}
ELEMENTWISE = LINEAR | BENDING | {"Mul", "Div", "Triu", "Tril"}
SUMS = {"Sum", "Mean", "Cumsum", "LinalgVectorNorm", "Norm"}
ALONG = SUMS | {"Softmax", "LogSoftmax", "Logsumexp", "Logcumsumexp", "Var", "Std", "Max", "Min", "Amax", "Amin"}
PARTS = {"Slice", "Split", "SplitWithSizes", "Cat"}
MOVES = VIEWS | PARTS | {"T", "Transpose", "Permute", "Select", "Unbind", "Stack"}
PRODUCTS, DISTANCES = {"Mm", "Bmm", "Addmm"}, {"Cdist", "EuclideanDist"}
PICKS = {"NllLoss", "NllLoss2D", "Gather"}
LOSING = {"Diagonal", "CopySlices", "CopyBackwards", "IndexPut", "IndexSelect", "MaskedSelect", "Topk", "Sort"}
LOSING |= {"AsStrided"}
"""These lose the axis, but samples may have met on the way to them."""
FOLLOWED = ELEMENTWISE | ALONG | MOVES | PRODUCTS | DISTANCES | PICKS | LOSING | {"Index", "Pdist"}
BATCH_FIRST = {"Convolution", "NativeBatchNorm", "CudnnBatchNorm", "NativeGroupNorm", "UpsampleBilinear2D"}
FEATURES_LAST = {"NativeLayerNorm", "Embedding", "CompiledFunction", "CheckpointFunction"}

Source = Any
"""The node of the layer that an axis comes from, or a `Sample` of a tensor that has no gradient."""


class Flow(NamedTuple):
    """What is known of one tensor."""

    shape: tuple[int, ...]
    axes: Mapping[int, Source] = {}
    """Those that run over the samples."""
    pooled: Source = None
    """Set if it is linear in a sum over the samples."""
    bent: bool = False
    """Whether it has two sample axes, and has gone through something that is not linear since."""


def mixings(root: Node, size: int, data: Any) -> list[tuple[Sample, ...]]:
    """Evidence for each place where samples meet. It counts only if it differs between pieces, as data does."""
    if size < 2:
        return []
    walk = _Walk(size, data, long_layers=True)
    walk.flow(root, 0, 0)
    if len(walk.reached) > min(size - 1, MOST_LAYERS):
        walk = _Walk(size, data, long_layers=False)
        walk.flow(root, 0, 0)
    # A loop over the samples, all or some of which have `size` rows by chance.
    ragged = len(walk.reached) % size == 0 and len(set(walk.reached)) > len({each[1:] for each in walk.reached}) == 1
    if ragged or (size > 2 and walk.layers % size == 0):
        return []
    found = list(dict.fromkeys(walk.found))[:MOST_FINDINGS]
    return [tuple(each if isinstance(each, tuple) else evidence_of(each) for each in sources) for sources in found]


class _Walk:
    def __init__(self, size: int, data: Any, long_layers: bool) -> None:
        self.size, self._data, self._long_layers = size, data, long_layers
        self.reached: list[tuple[int, ...]] = []
        """The output shapes of the layers that the walk came to."""
        self.layers = 0
        """How many of those have a sample axis."""
        self.found: list[tuple[Source, ...]] = []
        self._flows: dict[tuple[Node, int], Flow] = {}

    def flow(self, node: Node, index: int, depth: int) -> Flow:
        if (node, index) not in self._flows:
            self._flows[node, index] = self._follow(node, _torch.output_shape(node, index), depth)
        return self._flows[node, index]

    def _follow(self, node: Node, shape: tuple[int, ...], depth: int) -> Flow:
        name = name_of(node)
        if name in BATCH_FIRST or _is_layer(node, name):
            self.reached.append(shape)
            if len(shape) < 2 or not (shape[0] == self.size or (self._long_layers and _is_long(shape[0], self.size))):
                return Flow(shape)
            # Where a second axis may be the samples' too, either may be time.
            others = () if name in BATCH_FIRST else shape[1:-1]
            if self.size in others or (shape[0] > self.size and any(_is_long(each, self.size) for each in others)):
                return Flow(shape)
            self.layers += 1
            return Flow(shape, {0: node})
        if name not in FOLLOWED or depth > MOST_DEPTH or len(self._flows) > MOST_NODES or is_times_zero(node):
            return Flow(shape)
        operands = [None if each is None else self.flow(each, i, depth + 1) for each, i in node.next_functions]
        known = [each for each in operands if each is not None and (each.axes or each.pooled)]
        if not known:
            return Flow(shape)
        if name in ELEMENTWISE:
            return self._elementwise(node, name, shape, operands, known)
        if name in ALONG:
            return self._along(node, name, shape, known[0])
        if name in PRODUCTS or name in DISTANCES:
            return self._product(node, name, shape, *operands[-2:])
        if name == "Index":
            return self._index(node, shape, known[0])
        if name in MOVES:
            return _moved(node, name, shape, known[0], self.size)
        if name == "Pdist" and 0 in known[0].axes:
            return self._meet(shape, known[0].axes[0])
        if name in PICKS and list(known[0].axes) == [0] and shape[:1] == known[0].shape[:1]:  # a class for each row
            return Flow(shape, known[0].axes)
        return Flow(shape, pooled=known[0].pooled if shape else None)

    def _meet(self, shape: tuple[int, ...], *sources: Source) -> Flow:
        self.found.append(sources)
        return Flow(shape)

    def _elementwise(
        self, node: Node, name: str, shape: tuple[int, ...], operands: list[Flow | None], known: list[Flow]
    ) -> Flow:
        bends = name in BENDING or (name == "Mul" and len(known) > 1) or (name == "Div" and operands[-1] is known[-1])
        if name == "Div" and len(operands) == 1:
            bends = False
        elif name == "Pow":  # the square of a norm is a sum
            exponent, of_norm = _torch.saved(node, "exponent"), "Norm" in name_of(inputs_of(node)[0])
            bends = isinstance(exponent, Tensor) or exponent != 1 + of_norm
        pooled = next((each.pooled for each in known if each.pooled), None)
        if pooled and bends:
            return self._meet(shape, pooled)
        if not shape:  # a loss function with its own reduction
            return self._meet(shape, *known[0].axes.values()) if len(known[0].axes) > 1 else Flow(shape)
        axes = {axis + len(shape) - len(each.shape): x for each in reversed(known) for axis, x in each.axes.items()}
        if len(axes) > 1 and (kept := _kept(node, name, operands)) is not None and not _pairs_apart(kept, self.size):
            return Flow(shape)
        factor: Any = constant_of(node) if name == "Mul" and None in operands else None
        one_each = is_readable(factor) and factor.numel() == math.prod(shape) == self.size
        if axes and one_each and _is_standardised(factor, self._data):
            return self._meet(shape, *axes.values())
        return Flow(shape, axes, pooled, len(axes) > 1 and (bends or any(each.bent for each in known)))

    def _along(self, node: Node, name: str, shape: tuple[int, ...], flow: Flow) -> Flow:
        """A reduction, or an operation such as softmax that runs along an axis."""
        given, rank = _torch.saved(node, "dim"), len(flow.shape)
        along = {_axis(each, rank) for each in ([given] if isinstance(given, int) else given or range(rank))}
        crossed = [source for axis, source in flow.axes.items() if axis in along]
        if flow.pooled and name not in SUMS:
            return self._meet(shape, flow.pooled)
        if name in ("Max", "Min", "Amax", "Amin") and len(along) == rank:  # mostly a shift, which cancels
            return Flow(shape)
        long = [axis for axis in flow.axes if axis in along and flow.shape[axis] > self.size]
        if long and len(flow.axes) == 1 and self.size in [n for axis, n in enumerate(flow.shape) if axis not in along]:
            return Flow(shape)  # a mask may pool each sample's own rows
        if crossed and (name not in SUMS or flow.bent):
            return self._meet(shape, *flow.axes.values())
        if not shape or (crossed and len(flow.axes) > 1):  # what becomes of a scalar is for `terms_of` to judge
            return Flow(shape)
        kept = {axis: source for axis, source in flow.axes.items() if axis not in along}
        axes = {axis - (len(shape) < rank) * sum(each < axis for each in along): x for axis, x in kept.items()}
        return Flow(
            shape, axes, crossed[0] if crossed else flow.pooled, flow.bent or (len(axes) > 1 and "Norm" in name)
        )

    def _product(self, node: Node, name: str, shape: tuple[int, ...], left: Flow | None, right: Flow | None) -> Flow:
        """A product of matrices, or the distances between their rows."""
        rows, columns, distance = len(shape) - 2, len(shape) - 1, name in DISTANCES
        places = {rows: rows, columns: None}, {rows: columns, columns: None} if distance else {rows: None}
        axes: dict[int, Source] = {}
        pooled, summed = None, []
        for flow, place in zip((left, right), places, strict=True):
            if flow is not None and len(flow.shape) == len(shape):
                pooled = pooled or flow.pooled
                for axis, source in flow.axes.items():
                    if (target := place.get(axis, axis)) is None:
                        summed.append((source, flow.shape[axis]))
                    else:
                        axes.setdefault(target, source)
        if len(summed) > 1 or (summed and summed[0][1] <= self.size):  # another matrix may pool each sample's own rows
            pooled = summed[-1][0]
        if (left is None or right is None) and len(axes) == 1 and min(axes) >= rows:
            # Keys with no gradient: one for each sample, or a memory that grows with each piece.
            axis, names = (rows, ("self", "mat1", "x1")) if left is None else (columns, ("mat2", "x2"))
            keys = next((each for key in names if (each := _torch.saved(node, key)) is not None), None)
            if keys is not None and shape[axis] % self.size == 0:
                own = shape[axis] == self.size or shape[rows] == shape[columns]
                axes[axis] = sample(keys) if own else (float(shape[axis]),)
        return Flow(shape, axes, pooled, rows in axes and columns in axes)

    def _index(self, node: Node, shape: tuple[int, ...], flow: Flow) -> Flow:
        indices = [each for each in _torch.saved(node, "indices") or () if is_readable(each)]
        if len(flow.axes) == len(flow.shape) == 2 and len(shape) == 1 and indices:
            if len(indices) == 1:
                apart = indices[0].dtype == torch.bool and _pairs_apart(indices[0], self.size)
            else:
                apart = _apart(indices[0], indices[1], flow.shape, self.size)
            return self._meet(shape, *flow.axes.values()) if apart else Flow(shape)
        reordered = shape == flow.shape and len(flow.axes) == 1 and [each.ndim for each in indices] == [1]
        return Flow(shape, flow.axes if reordered else {}, flow.pooled)


def _moved(node: Node, name: str, shape: tuple[int, ...], flow: Flow, size: int) -> Flow:
    """An operation that only rearranges elements, or takes some of them."""
    rank = len(flow.shape)
    order: list[int | None] = list(range(rank))  # for each axis of the result, the one that it was
    if name in VIEWS:
        order = [_viewed(flow, shape, axis, size) for axis in range(len(shape))]
    elif name == "T":
        order.reverse()
    elif name == "Permute":
        order = [_axis(each, rank) for each in _torch.saved(node, "dims")]
    elif name == "Transpose":
        one, other = (_axis(_torch.saved(node, key), rank) for key in ("dim0", "dim1"))
        order[one], order[other] = other, one
    elif name == "Stack":
        order.insert(_axis(_torch.saved(node, "dim"), rank + 1), None)
    elif name not in PARTS:
        del order[_axis(_torch.saved(node, "dim"), rank)]
    if len(order) != len(shape):
        return Flow(shape)
    axes = {
        axis: flow.axes[was]
        for axis, was in enumerate(order)
        if was is not None
        and was in flow.axes
        and shape[axis] > 1
        and (shape[axis] >= flow.shape[was] or _has_all_samples(shape[axis], flow.shape[was], size))
    }
    return Flow(shape, axes, flow.pooled if shape else None, flow.bent and len(axes) > 1)


def _viewed(flow: Flow, shape: tuple[int, ...], axis: int, size: int) -> int | None:
    """The sample axis that an axis of a view is, or is a factor of, or has been flattened into."""
    start, end = math.prod(shape[:axis]), math.prod(shape[: axis + 1])
    found = []
    for was in flow.axes:
        first, last = math.prod(flow.shape[:was]), math.prod(flow.shape[: was + 1])
        flattened = start <= first and last <= end and axis < len(shape) - 1
        factor = _is_long(flow.shape[was], size) and shape[axis] == size and (start == first or end == last)
        found += [was] * ((start, end) == (first, last) or flattened or factor)
    return found[0] if len(found) == 1 else None


def _is_long(length: int, size: int) -> bool:
    return length > size and length % size == 0


def _has_all_samples(part: int, length: int, size: int) -> bool:
    """Whether a part of the sample axis still runs over samples, and cannot be the rows of just one."""
    return not _is_long(length, size) or (part == size and length // size % size != 0)


def _axis(saved: int, rank: int) -> int:
    return (saved - 2**64 if saved >= 2**63 else saved) % max(rank, 1)  # a negative axis is saved unsigned


def _is_layer(node: Node, name: str) -> bool:
    """Whether this is the output of a layer whose last axis has the features."""
    if name in ("View", "UnsafeView"):  # Linear flattens its input, and gives the result its shape back
        below = node.next_functions[0][0]
        rows = _torch.output_shape(below, 0) if name_of(below) in ("Mm", "Addmm") else ()
        return bool(rows) and rows[-1:] == _torch.output_shape(node, 0)[-1:] and _is_layer(below, name_of(below))
    if name not in ("Mm", "Addmm"):
        return name in FEATURES_LAST
    weight = node.next_functions[-1][0]
    while name_of(weight) in ("T", "ToCopy"):
        weight = weight.next_functions[0][0]
    return isinstance(getattr(weight, "variable", None), nn.Parameter)


def _kept(node: Node, name: str, operands: list[Flow | None]) -> Tensor | None:
    """If the operation applies a mask: what is not zero where it lets its operand through."""
    if name == "Mul" and None in operands:
        mask, inverted = constant_of(node), False
    elif name == "Where" and None in operands:
        mask, inverted = _torch.saved(node, "condition"), operands[0] is None
    else:
        mask, inverted = _torch.saved(node, "mask") if name == "MaskedFill" else None, True
    if not is_readable(mask):
        return None
    return (~mask if inverted else mask).squeeze()


def _pairs_apart(mask: Tensor, size: int) -> bool:
    """Whether a mask over pairs of rows may select a pair from two samples."""
    if mask.ndim != 2 or int(mask.count_nonzero()) > max(mask.numel() // size, min(mask.shape)):
        return True
    rows, columns = mask.nonzero(as_tuple=True)
    return _apart(rows, columns, tuple(mask.shape), size)


def _apart(rows: Tensor, columns: Tensor, shape: tuple[int, ...], size: int) -> bool:
    """Whether some pair is from two samples, both if the samples take turns and if each has its rows together."""
    if any(length % size for length in shape):
        return bool((rows != columns).any())
    together = rows // (shape[0] // size) == columns // (shape[1] // size)
    return not (together.all() or (rows % size == columns % size).all())


def _is_standardised(factor: Tensor, data: Any) -> bool:
    """Whether these have mean 0 and deviation 1, as advantages that were normalised over the piece. Signs may too."""
    values = sample(factor, factor.numel())
    if len(set(map(abs, values))) < 3 or not abs(sum(values)) < 1e-4 * len(values):
        return False
    given = (sample(each, len(values)) for each in tree.tensors(data) if each.numel() == len(values))
    if any(not differ([sorted(map(abs, each)), sorted(map(abs, values))], 1e-2) for each in given):
        return False  # the dataset has normalised a group, which happens to be a piece
    return any(abs(spread(values) - 1) < 1e-3 for spread in (statistics.stdev, statistics.pstdev))
