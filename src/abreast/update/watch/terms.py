"""Reading from a loss's autograd graph what it adds up, and what it divides by.

The graph is there anyway, so reading it changes no result and recompiles nothing. What is not recognised is left out.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Literal

import torch
from torch import Tensor

from abreast import _torch, tree
from abreast.update.watch.samples import Sample, is_readable, sample

Node = Any
MEAN, SUM = 1, 2  # torch's codes for `reduction`
IGNORED_LABEL = -100
MOST_TERMS, MOST_NODES = 64, 48

# Operations by the names of their nodes. A clamp counts as linear, since on a loss it is mostly an idle safeguard.
RESHAPING = {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Expand", "T", "Transpose", "Permute"}
LINEAR = RESHAPING | {"Add", "Sub", "Rsub", "Neg", "Clone", "ToCopy", "Alias", "NanToNum", "Where", "MaskedFill"}
LINEAR |= {"Clamp", "ClampMin", "ClampMax"}
CURVED = {"Sqrt", "Rsqrt", "Pow", "Log", "Log2", "Log10", "Log1P", "Exp", "Abs", "Reciprocal", "Softplus", "Relu"}
ELEMENTWISE = LINEAR | CURVED | {"Mul", "Div"}
CONTRASTING = {"LogSoftmax", "Logsumexp", "LogSigmoid"}


@dataclass(frozen=True)
class Term:
    """One reduction to a scalar, of the several that a loss may add up. "mixed" is no sum over samples at all."""

    kind: Literal["mean", "sum", "mixed"] = "sum"
    name: str = ""
    shape: tuple[int, ...] = ()
    """Of what is reduced."""
    count: float = 1.0
    """What the reduction itself divides by."""
    divisors: tuple[float, ...] = ()
    factors: tuple[float, ...] = ()
    """With `divisors`, what scales the term on its way into the loss. A learned factor is NaN."""
    rounding: float = 0.0
    """The relative error of those numbers."""
    evidence: tuple[Sample, ...] = ()
    """The term depends on the data only if each of these differs between pieces. A penalty on weights does not."""
    squares: bool = False


def terms_of(loss: Tensor, size: int, data: Any) -> list[Term]:
    """The terms of the loss of a piece of `size` samples."""
    if _name(loss.grad_fn) == "CompiledFunction":
        return _from_labels(data)
    terms = list(islice(_scalar_terms(loss.grad_fn, size), MOST_TERMS + 1))
    return terms if len(terms) <= MOST_TERMS else [term for term in terms if size in term.shape and term.kind == "sum"]


def saved_addresses(loss: Tensor) -> set[int]:
    """The memory of every tensor that the loss's backward pass will read."""
    saved = (tensor for node in _below(loss.grad_fn) for tensor in _torch.saved_tensors(node))
    return {tensor.untyped_storage().data_ptr() for tensor in saved if is_readable(tensor)}


def _from_labels(data: Any) -> list[Term]:
    """A compiled model hides its loss, but labels of -100 have no use other than to be left out of a mean."""
    labels = [each for each in tree.tensors(data) if each.dtype == torch.int64 and each.ndim and is_readable(each)]
    counts = [(float((each != IGNORED_LABEL).sum()), each.numel()) for each in labels if each.numel()]
    return [Term("mean", "labels", count=count, evidence=((count / total,),)) for count, total in counts]


def _scalar_terms(root: Node, size: int) -> Iterator[Term]:
    """Walks down from a scalar through the scalars that it is made of, to the reductions that made those."""
    stack, visits = [(root, Term(), False)], 0
    while stack and (visits := visits + 1) < 64 * MOST_TERMS:
        node, path, curved = stack.pop()
        name, inputs = _name(node), _inputs(node)
        if name in ("Sum", "Mean") or _torch.saved(node, "reduction") in (MEAN, SUM):
            if not inputs:
                continue
            shape = _input_shape(node)
            # A reduction of one scalar, or of a stack of terms. As many terms as samples may be one for each sample.
            stacked = _name(inputs[0]) == "Stack" and len(shape) == 1 and shape != (size,)
            if name in ("Sum", "Mean") and (stacked or (size > 1 and math.prod(shape) == 1)):
                path = replace(path, divisors=path.divisors + shape * (name == "Mean" and stacked))
                stack += [(each, path, curved) for each in reversed(_inputs(inputs[0]) if stacked else inputs)]
            elif term := _reduction(node, path, curved, size):
                yield term
        elif name in ("Mul", "Div") and len(inputs) == 2:
            path = replace(path, factors=(*path.factors, math.nan))
            both = name == "Mul" and all(_reduces_samples(each, size) for each in inputs)
            stack += [(inputs[1], path, curved or both or name == "Div"), (inputs[0], path, curved or both)]
        elif name == "Div" and node.next_functions[0][0] is None:
            stack += [(each, path, True) for each in inputs]
        elif name in ("Mul", "Div") and inputs:
            stack.append((inputs[0], _scaled(path, name, _constant(node)), curved))
        elif name in LINEAR or name in CURVED:
            curved |= name in CURVED and _torch.saved(node, "exponent") != 1
            stack += [(each, path, curved) for each in reversed(inputs)]


def _scaled(path: Term, name: str, constant: Any) -> Term:
    value = abs(next(iter(sample(constant)), math.nan) if isinstance(constant, Tensor) else constant or 0.0)
    value, path = math.nan if constant is None else value, replace(path, rounding=_rounding(constant, path))
    if name == "Div":
        return replace(path, divisors=(*path.divisors, value))
    return replace(path, factors=(*path.factors, value))


def _reduction(node: Node, path: Term, curved: bool, size: int) -> Term | None:
    name, shape, below = _name(node), _input_shape(node), _inputs(node)[0]
    is_mean = name == "Mean" or _torch.saved(node, "reduction") == MEAN
    squares = name == "MseLoss" or _name(below) == "Pow"
    term = replace(path, name=name, shape=shape, evidence=(_evidence(node),), squares=squares)
    for inner, bent, scales in _elementwise_below(below):
        kind = _name(inner)
        if kind == "AccumulateGrad" and isinstance(inner.variable, torch.nn.Parameter):
            if _torch.output_shape(inner, 0) == shape:
                return None  # a penalty, which may be random, as a Bayesian layer's is
        elif kind == "Stack" and len(_torch.output_shape(inner, 0)) == 1:
            return None
        elif kind in ("Sum", "Mean") and _reduces_rows(inner, size):
            if not _leaves_no_samples(inner, size):
                return None
            if inner is below and kind == "Sum" and name in ("Sum", "Mean") and _input_shape(inner)[0] == size:
                return replace(term, kind="mixed" if curved else "sum", shape=_input_shape(inner))
            # A statistic of the piece, which is bent or multiplied by another one.
            evidence = () if bent or curved else (sum(map(sample, scales), ()),)
            return replace(term, kind="mixed", evidence=(_evidence(inner), *evidence))
    if operands := _similarity(node, size):
        return replace(term, kind="mixed", evidence=operands)
    if curved:
        return replace(term, kind="mixed") if _has_rows(shape, size) else None
    if not is_mean:
        return term
    if not name.startswith("NllLoss"):
        return replace(term, kind="mean", count=float(math.prod(shape)))
    total = _torch.saved(node, "total_weight")  # the targets that are not ignored, each with its class's weight
    counts = () if total is None else sample(total)
    return replace(term, kind="mean", count=counts[0], rounding=_rounding(total, path)) if counts else None


def _elementwise_below(root: Node) -> Iterator[tuple[Node, bool, tuple[Tensor, ...]]]:
    """The nearest nodes that are not elementwise, whether the way there is curved, and the tensors that scale it."""
    queue: deque[tuple[Node, bool, tuple[Tensor, ...]]] = deque([(root, False, ())])
    for _ in range(MOST_NODES):
        if not queue:
            return
        node, bent, scales = queue.popleft()
        name, inputs = _name(node), _inputs(node)
        if name not in ELEMENTWISE:
            yield node, bent, scales
            continue
        if name in ("Mul", "Div") and len(inputs) == 1:
            constant = _constant(node)
            scales += (constant,) if isinstance(constant, Tensor) and constant.numel() > 1 else ()
        for place, each in enumerate(inputs):
            queue.append((each, bent or name in CURVED or (name == "Div" and place == 1), scales))


def _similarity(root: Node, size: int) -> tuple[Sample, ...]:
    """If a softmax runs over a product with a row and a column for each sample: evidence for each of its operands."""
    queue = deque([(each, _name(root) == "BinaryCrossEntropyWithLogits") for each in _inputs(root)])
    for _ in range(MOST_NODES if size > 1 else 0):
        if not queue:
            break
        node, contrasted = queue.popleft()
        name = _name(node)
        if name in ("Mm", "Bmm") and contrasted:
            *batch, rows, columns = _torch.output_shape(node, 0)
            if math.prod(batch) == 1 and rows == columns and rows in (size, 2 * size):
                operands = zip(("self", "mat2"), node.next_functions, strict=True)
                return tuple(_operand_evidence(_torch.saved(node, key), edge[0]) for key, edge in operands)
        elif name in ELEMENTWISE or name in CONTRASTING or name == "NllLoss":
            queue += [(each, contrasted or name in CONTRASTING) for each in _inputs(node)]
    return ()


def _operand_evidence(value: Tensor | None, node: Node | None) -> Sample:
    return _evidence(node) if value is None else sample(value)


def _evidence(root: Node | None) -> Sample:
    """Values from the nearest tensors that the graph has saved."""
    nodes = islice(_below(root), MOST_NODES)
    tensors = (each for node in nodes for each in _torch.saved_tensors(node) if is_readable(each) and each.ndim)
    return sum(map(sample, islice(tensors, 4)), ())


def _reduces_samples(root: Node, size: int) -> bool:
    """Whether a scalar is made from a reduction over the samples, where a learned weight of a term is not."""
    return any(
        (_name(node) in ("Sum", "Mean") or _torch.saved(node, "reduction") in (MEAN, SUM))
        and _has_rows(_input_shape(node), size)
        and not any(_name(each) == "AccumulateGrad" for each, *_ in _elementwise_below(_inputs(node)[0]))
        for node, *_ in _elementwise_below(root)
    )


def _has_rows(shape: tuple[int, ...], size: int) -> bool:
    return bool(shape) and (shape[0] == size or (len(shape) == 1 and size > 1 and shape[0] % size == 0))


def _reduces_rows(node: Node, size: int) -> bool:
    """Whether a sum or a mean runs over a first axis that may be the samples'."""
    shape, axes = _input_shape(node), _torch.saved(node, "dim") or (0,)
    first = any(axis % 2**64 in (0, 2**64 - len(shape)) for axis in axes)  # a negative axis is saved unsigned
    return bool(shape) and first and (shape[0] == size or (size > 1 and shape[0] % size == 0))


def _leaves_no_samples(node: Node, size: int) -> bool:
    """Whether that axis was surely the samples', and not time or the members of an ensemble."""
    rows, rest = _input_shape(node)[0], _torch.output_shape(node, 0)
    if size in rest or not rest or _name(_inputs(node)[0]) == "Stack":
        return False
    return rows == size or rest[0] % size != 0 or rest[0] < rows


def _constant(node: Node) -> Any:
    """The operand of a product or quotient that has no gradient."""
    return _torch.saved(node, "self" if node.next_functions[0][0] is None else "other")


def _rounding(value: Any, path: Term) -> float:
    floating = isinstance(value, Tensor) and value.is_floating_point()
    return path.rounding + (torch.finfo(value.dtype).eps if floating else 0.0)


def _below(root: Node | None) -> Iterator[Node]:
    """The nodes of a graph, the nearest first."""
    queue, seen = deque([] if root is None else [root]), {root}
    while queue:
        yield (node := queue.popleft())
        fresh = [each for each in dict.fromkeys(_inputs(node)) if each not in seen]
        seen.update(fresh)
        queue += fresh


def _name(node: Node | None) -> str:
    return type(node).__name__.rstrip("0123456789").removesuffix("Backward")


def _inputs(node: Node) -> list[Node]:
    return [each for each, _ in node.next_functions if each is not None]


def _input_shape(node: Node) -> tuple[int, ...]:
    return next(_torch.output_shape(each, index) for each, index in node.next_functions if each is not None)
