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
from abreast.update.watch import mixing
from abreast.update.watch.graph import (
    MOST_NODES,
    Node,
    constant_of,
    evidence_of,
    input_shape,
    inputs_of,
    is_times_zero,
    name_of,
    nodes_below,
)
from abreast.update.watch.normalised import normalisation
from abreast.update.watch.samples import Sample, is_readable, sample

MEAN, SUM = 1, 2  # torch's codes for `reduction`
IGNORED_LABEL = -100
MOST_TERMS = 64

LINEAR = mixing.LINEAR | mixing.VIEWS | {"T", "Transpose", "Permute"}
CURVED = mixing.CURVED
ELEMENTWISE = LINEAR | CURVED | {"Mul", "Div"}
CONTRASTING = {"LogSoftmax", "Logsumexp", "LogSigmoid"}


@dataclass(frozen=True)
class Term:
    """One reduction to a scalar, of the several that a loss may add up.

    "mixed" is no sum over samples at all, and "normalised" stands for data that was normalised over the piece.
    """

    kind: Literal["mean", "sum", "mixed", "normalised"] = "sum"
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
    if name_of(loss.grad_fn) == "CompiledFunction":
        return _from_labels(data)
    terms = list(islice(_scalar_terms(loss.grad_fn, size), MOST_TERMS + 1))
    if len(terms) > MOST_TERMS:
        terms = [term for term in terms if size in term.shape and term.kind == "sum"]
    if statistics := normalisation(loss.grad_fn, size, data):
        terms.append(Term("normalised", evidence=(statistics,)))
    found = enumerate(mixing.mixings(loss.grad_fn, size, data))
    return terms + [Term("mixed", f"samples {number}", evidence=evidence) for number, evidence in found]


def saved_addresses(loss: Tensor) -> set[int]:
    """The memory of every tensor that the loss's backward pass will read."""
    saved = (tensor for node in nodes_below(loss.grad_fn) for tensor in _torch.saved_tensors(node))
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
        name, inputs = name_of(node), inputs_of(node)
        if name in ("Sum", "Mean") or _torch.saved(node, "reduction") in (MEAN, SUM):
            if not inputs or is_times_zero(inputs[0]):
                continue
            shape = input_shape(node)
            # A reduction of one scalar, or of a stack of terms. As many terms as samples may be one for each sample.
            stacked = name_of(inputs[0]) == "Stack" and len(shape) == 1 and shape != (size,)
            if name in ("Sum", "Mean") and (stacked or (size > 1 and math.prod(shape) == 1)):
                path = replace(path, divisors=path.divisors + shape * (name == "Mean" and stacked))
                stack += [(each, path, curved) for each in reversed(inputs_of(inputs[0]) if stacked else inputs)]
            elif term := _reduction(node, path, curved, size):
                yield term
        elif name in ("Mul", "Div") and len(inputs) == 2:
            path = replace(path, factors=(*path.factors, math.nan))
            both = name == "Mul" and all(_reduces_samples(each, size) for each in inputs)
            stack += [(inputs[1], path, curved or both or name == "Div"), (inputs[0], path, curved or both)]
        elif name == "Div" and node.next_functions[0][0] is None:
            stack += [(each, path, True) for each in inputs]
        elif name in ("Mul", "Div") and inputs and not is_times_zero(node):
            stack.append((inputs[0], _scaled(path, name, constant_of(node)), curved))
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
    name, shape, below = name_of(node), input_shape(node), inputs_of(node)[0]
    is_mean = name == "Mean" or _torch.saved(node, "reduction") == MEAN
    squares = name == "MseLoss" or name_of(below) == "Pow"
    term = replace(path, name=name, shape=shape, evidence=(evidence_of(node),), squares=squares)
    for inner, bent, scales in _elementwise_below(below):
        kind = name_of(inner)
        if kind == "AccumulateGrad" and isinstance(inner.variable, torch.nn.Parameter):
            if _torch.output_shape(inner, 0) == shape:
                return None  # a penalty, which may be random, as a Bayesian layer's is
        elif kind == "Stack" and len(_torch.output_shape(inner, 0)) == 1:
            return None
        elif kind in ("Sum", "Mean") and _reduces_rows(inner, size):
            if not _leaves_no_samples(inner, size):
                return None
            if inner is below and kind == "Sum" and name in ("Sum", "Mean") and input_shape(inner)[0] == size:
                return replace(term, kind="mixed" if curved else "sum", shape=input_shape(inner))
            # A statistic of the piece, which is bent or multiplied by another one.
            evidence = () if bent or curved else (sum(map(sample, scales), ()),)
            return replace(term, kind="mixed", evidence=(evidence_of(inner), *evidence))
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
        name, inputs = name_of(node), inputs_of(node)
        if name not in ELEMENTWISE:
            yield node, bent, scales
            continue
        if name in ("Mul", "Div") and len(inputs) == 1:
            constant = constant_of(node)
            scales += (constant,) if isinstance(constant, Tensor) and constant.numel() > 1 else ()
        for place, each in enumerate(inputs):
            queue.append((each, bent or name in CURVED or (name == "Div" and place == 1), scales))


def _similarity(root: Node, size: int) -> tuple[Sample, ...]:
    """If a softmax runs over a product with a row and a column for each sample: evidence for each of its operands."""
    queue = deque([(each, name_of(root) == "BinaryCrossEntropyWithLogits") for each in inputs_of(root)])
    for _ in range(MOST_NODES if size > 1 else 0):
        if not queue:
            break
        node, contrasted = queue.popleft()
        name = name_of(node)
        if name in ("Mm", "Bmm") and contrasted:
            *batch, rows, columns = _torch.output_shape(node, 0)
            if math.prod(batch) == 1 and rows == columns and rows in (size, 2 * size):
                operands = zip(("self", "mat2"), node.next_functions, strict=True)
                return tuple(_operand_evidence(_torch.saved(node, key), edge[0]) for key, edge in operands)
        elif name in ELEMENTWISE or name in CONTRASTING or name == "NllLoss":
            queue += [(each, contrasted or name in CONTRASTING) for each in inputs_of(node)]
    return ()


def _operand_evidence(value: Tensor | None, node: Node | None) -> Sample:
    return evidence_of(node) if value is None else sample(value)


def _reduces_samples(root: Node, size: int) -> bool:
    """Whether a scalar is made from a reduction over the samples, where a learned weight of a term is not."""
    return any(
        (name_of(node) in ("Sum", "Mean") or _torch.saved(node, "reduction") in (MEAN, SUM))
        and _has_rows(input_shape(node), size)
        and not any(name_of(each) == "AccumulateGrad" for each, *_ in _elementwise_below(inputs_of(node)[0]))
        for node, *_ in _elementwise_below(root)
    )


def _has_rows(shape: tuple[int, ...], size: int) -> bool:
    return bool(shape) and (shape[0] == size or (len(shape) == 1 and size > 1 and shape[0] % size == 0))


def _reduces_rows(node: Node, size: int) -> bool:
    """Whether a sum or a mean runs over a first axis that may be the samples'."""
    shape, axes = input_shape(node), _torch.saved(node, "dim") or (0,)
    first = any(axis % 2**64 in (0, 2**64 - len(shape)) for axis in axes)  # a negative axis is saved unsigned
    return bool(shape) and first and (shape[0] == size or (size > 1 and shape[0] % size == 0))


def _leaves_no_samples(node: Node, size: int) -> bool:
    """Whether that axis was surely the samples', and not time or the members of an ensemble."""
    rows, rest = input_shape(node)[0], _torch.output_shape(node, 0)
    if size in rest or not rest or name_of(inputs_of(node)[0]) == "Stack":
        return False
    return rows == size or rest[0] % size != 0 or rest[0] < rows


def _rounding(value: Any, path: Term) -> float:
    floating = isinstance(value, Tensor) and value.is_floating_point()
    return path.rounding + (torch.finfo(value.dtype).eps if floating else 0.0)
