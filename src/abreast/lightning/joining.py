"""Joining the records of a batch's pieces into the record of the whole batch.

A step does not say whether a number is a mean, a sum or a maximum over its samples. So it is probed: it runs on one
piece and on two parts of that piece, and each rule that does not turn the parts' values into the whole's is ruled out.
"""

from __future__ import annotations

import functools
import numbers
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from abreast.lightning.attributes import same
from abreast.lightning.recording import Effect, Record
from abreast.lightning.trees import ARRAYS, ATOMS, fields, rebuilt

CONCATENATIONS = ("rows", "columns", "squeezed rows")
RULES = (
    *("rows", "columns", "same", "mean by batch_size", "mean by weight", "mean"),
    *("added", "sum", "max", "min", "squeezed rows", "first"),
)
"""In the order in which they are preferred. "added" is for an attribute to which each piece has added something."""
RANDOM = "random"
"""Stands among a slot's verdicts if its value changes from call to call, so that only its shape was judged."""
Slot = tuple[Any, ...]
"""The place of a value: an effect's kind and target, and then the keys that lead to it."""
Verdicts = dict[Slot, set[str]]
"""For each slot that was probed, the rules that are ruled out."""


class Unjoinable(Exception):
    """The pieces' values have no common form, as when each is padded to its own length."""


class _Pieces(NamedTuple):
    """The records that have one effect."""

    effect: Effect
    records: list[Record]

    def weights(self, rule: str) -> list[Any] | None:
        if rule == "mean":
            return [len(record.rows) for record in self.records]
        if rule == "mean by weight":
            weights = [record.weight for record in self.records]
        else:
            weights = (
                [record.effects[self.effect].get("size") for record in self.records]
                if self.effect.kind == "log"
                else []
            )
        return None if None in weights or not weights else weights

    def in_order(self, length: int) -> list[int] | None:
        """The permutation that puts one item per sample back into the data's order, if a Tokens has sorted them."""
        rows = [row for record in self.records for row in record.rows]
        return np.argsort(rows, kind="stable").tolist() if length == len(rows) and rows != sorted(rows) else None


def _by_effect(records: list[Record]) -> Iterator[_Pieces]:
    for effect in dict.fromkeys(effect for record in records for effect in record.effects):
        having = [record for record in records if effect in record.effects]
        before, after = having[0].before.get(effect), having[0].effects[effect]
        if _is_number(before) and _is_number(after) and _shape(before) == _shape(after):
            # A piece that adds 0 to an attribute leaves no trace.
            unchanged = {effect: before}
            having = [replace(each, effects=unchanged | each.effects, before={effect: before}) for each in records]
        yield _Pieces(effect, having)


def _slot_of(effect: Effect) -> Slot:
    """Keys that come from the data, such as a sample's id, share a slot."""
    if effect.kind in ("set", "append"):
        return effect.kind, (*effect.target[:2], *(key if isinstance(key, str) else 0 for key in effect.target[2:]))
    return effect


def _is_number(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf"
    return isinstance(value, (Tensor, numbers.Real, np.bool_))


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", ()))


def _is_float(value: Any) -> bool:
    return value.is_floating_point() if isinstance(value, Tensor) else np.asarray(value).dtype.kind == "f"


def _by_rule(rule: str, values: list[Any], before: Any, pieces: _Pieces) -> Any:
    """The joined value of these leaves, or NotImplemented if the rule cannot apply to them."""
    first, shapes = values[0], [_shape(value) for value in values]
    if rule == "same":
        return first if all(same(first, value) for value in values) else NotImplemented
    if rule == "squeezed rows":  # `squeeze()` takes the axis of samples from a piece of one
        sizes = [len(record.rows) for record in pieces.records]
        if not all(isinstance(value, ARRAYS) for value in values):
            return NotImplemented
        return _by_rule("rows", [x[None] if n == 1 else x for x, n in zip(values, sizes, strict=True)], before, pieces)
    if rule in ("rows", "columns"):
        axis = int(rule == "columns")
        rest = {(*shape[:axis], *shape[axis + 1 :]) for shape in shapes}
        if len(rest) > 1 or not all(isinstance(value, ARRAYS) and value.ndim > axis for value in values):
            return NotImplemented
        joined = torch.cat(values, axis) if isinstance(first, Tensor) else np.concatenate(values, axis)
        order = pieces.in_order(joined.shape[axis])
        return joined if order is None else joined[:, order] if axis else joined[order]
    if len(set(shapes)) > 1 or not all(map(_is_number, values)):
        return NotImplemented
    if rule == "first":
        return first
    if rule in ("max", "min"):
        if not isinstance(first, ARRAYS):
            return max(values) if rule == "max" else min(values)
        return functools.reduce(getattr(torch if isinstance(first, Tensor) else np, f"{rule}imum"), values)
    if isinstance(first, (bool, np.bool_)) or "bool" in str(getattr(first, "dtype", "")):
        return NotImplemented
    if rule == "sum":
        return sum(values[1:], first)
    if rule == "added":
        if not _is_number(before) or _shape(before) not in ((), shapes[0]):
            return NotImplemented
        return sum((value - before for value in values[1:]), first)
    if not any(map(_is_float, values)) or (weights := pieces.weights(rule)) is None or not sum(weights):
        return NotImplemented
    # A piece of weight 0, such as one with no targets, has a mean of NaN.
    return sum(value * (weight / sum(weights)) for value, weight in zip(values, weights, strict=True) if weight)


def _close(one: Any, other: Any, tolerance: float) -> bool:
    if not (_is_number(one) and _is_number(other)):
        return same(one, other)
    one, other = (torch.as_tensor(each, dtype=torch.float64, device="cpu") for each in (one, other))
    return one.shape == other.shape and torch.allclose(one, other, tolerance, tolerance * 1e-3, equal_nan=True)


def _columns(values: list[Any]) -> dict[Any, list[Any]] | None:
    """The containers' values by key, if all have the same keys."""
    entries: list[Any] = [fields(value) for value in values]
    if any(each is None or each.keys() != entries[0].keys() for each in entries):
        return None
    return {key: [each[key] for each in entries] for key in entries[0]}


def _are_sequences(values: list[Any]) -> bool:
    return all(isinstance(value, (list, tuple)) and not hasattr(value, "_fields") for value in values)


def judge(whole: Record, again: Record, parts: list[Record], tolerance: float) -> Verdicts:
    """Compares a piece with its `parts`. `again` is the piece under other random numbers."""
    verdicts: Verdicts = defaultdict(set)

    def visit(slot: Slot, values: list[Any], goal: Any, repeated: Any, before: Any, pieces: _Pieces) -> None:
        if _are_sequences([*values, goal]):
            lengths = [len(value) for value in values]
            verdicts[slot] |= {"rows"} if sum(lengths) != len(goal) else set()
            verdicts[slot] |= {"items"} if set(lengths) != {len(goal)} else set()
        if fields(goal) is not None:
            earlier = fields(before) or {}
            for key, (*column, one, other) in (_columns([*values, goal, repeated]) or {}).items():
                visit((*slot, key), column, one, other, earlier.get(key), pieces)
            return
        is_random, wrong = not _close(goal, repeated, tolerance), verdicts[slot]
        wrong |= {RANDOM} if is_random else set()
        for rule in RULES:
            joined = _by_rule(rule, values, before, pieces)
            if joined is NotImplemented:
                # A rule that only lacks its weights or its earlier value here may apply to another batch.
                fits = rule not in (*CONCATENATIONS, "same") and {*map(_shape, values)} == {_shape(goal)}
            elif rule in CONCATENATIONS or is_random:
                fits = _shape(joined) == _shape(goal)
            else:
                fits = _close(joined, goal, tolerance)
            if not fits:
                wrong.add(rule)

    for pieces in _by_effect(parts):
        effect = pieces.effect
        if len(pieces.records) > 1 and effect in whole.effects and effect in again.effects:
            values = [record.effects[effect] for record in pieces.records]
            visit(
                _slot_of(effect), values, whole.effects[effect], again.effects[effect], whole.before.get(effect), pieces
            )
    return dict(verdicts)


def concatenated(batches: list[Any]) -> Any:
    """Small pieces as one batch. Raises Unjoinable unless all their tensors have rows of one shape."""
    if all(isinstance(each, Tensor) and each.ndim and each.shape[1:] == batches[0].shape[1:] for each in batches):
        return torch.cat(batches)
    if _are_sequences(batches) and all(isinstance(item, ATOMS) for batch in batches for item in batch):
        return [item for batch in batches for item in batch]
    if (columns := _columns(batches)) is None:
        raise Unjoinable
    return rebuilt(batches[0], {key: concatenated(column) for key, column in columns.items()})


class Joined:
    """The effects of a whole batch, as far as the `verdicts` tell how to join them."""

    def __init__(self, records: list[Record], verdicts: Mapping[Slot, set[str]]) -> None:
        self._verdicts = verdicts
        self.effects: dict[Effect, list[Any]] = {}
        """Each has one value, or the pieces' own if they are `Unjoinable`."""
        self.slots: set[Slot] = set()
        """Those that hold numbers."""
        self.open: set[Slot] = set()
        """The slots about which a probe could tell more."""
        self.guessed: dict[Slot, Effect] = {}
        """The slots with a number whose rule is not certain."""
        self.inexact: set[Effect] = set()
        """The effects with a value that no rule fits."""
        for pieces in _by_effect(records):
            effect, values = pieces.effect, [record.effects[pieces.effect] for record in pieces.records]
            with suppress(Unjoinable):
                if len(values) > 1:
                    values = [self._join(_slot_of(effect), values, pieces.records[0].before.get(effect), pieces)]
            self.effects[effect] = values

    def _join(self, slot: Slot, values: list[Any], before: Any, pieces: _Pieces) -> Any:
        first, wrong = values[0], self._verdicts.get(slot)
        if all(isinstance(value, set) for value in values):
            return set().union(*values)
        if _are_sequences(values):
            lengths, sizes = [len(value) for value in values], pieces.weights("mean")
            could_be_rows = lengths == sizes and "rows" not in (wrong or ())
            self.open |= {slot} if wrong is None and any(lengths) else set()
            if len(set(lengths)) > 1 or "items" in (wrong or ()) or (could_be_rows and lengths[0] > 1):
                if "rows" in (wrong or ()):
                    self.inexact.add(pieces.effect)
                items = [item for value in values for item in value]
                return type(first)(items[index] for index in pieces.in_order(len(items)) or range(len(items)))
        if any(fields(value) is not None for value in values):
            if (columns := _columns(values)) is None:
                if all(type(value) is dict for value in values) and len(set().union(*values)) == sum(map(len, values)):
                    return {key: item for value in values for key, item in value.items()}  # an entry for each sample
                raise Unjoinable
            earlier = fields(before) or {}
            joined = {key: self._join((*slot, key), columns[key], earlier.get(key), pieces) for key in columns}
            return rebuilt(first, joined)
        return self._join_leaves(slot, values, before, pieces)

    def _join_leaves(self, slot: Slot, values: list[Any], before: Any, pieces: _Pieces) -> Any:
        wrong, effect = self._verdicts.get(slot), pieces.effect
        rules = self._preferred(slot, values, before, pieces)
        results = {rule: _by_rule(rule, values, before, pieces) for rule in rules if rule not in (wrong or ())}
        results = {rule: value for rule, value in results.items() if value is not NotImplemented}
        if wrong is None and "rows" not in results and any(getattr(value, "ndim", 0) for value in values):
            results.pop("columns", None)  # more likely they are padded to different lengths
            self.open.add(slot)
        if "rows" not in (wrong or ()) and "rows" not in results and all(getattr(each, "ndim", 0) for each in values):
            results = {rule: results[rule] for rule in CONCATENATIONS if rule in results}
        if not results:
            usual = (_by_rule(rule, values, before, pieces) for rule in rules if rule not in CONCATENATIONS)
            if (guess := next((each for each in usual if each is not NotImplemented), None)) is None:
                raise Unjoinable
            self.inexact.add(effect)
            return guess
        chosen, *others = results.values()
        if _is_number(chosen):
            self.slots.add(slot)
            others = [] if next(iter(results)) in CONCATENATIONS else others  # a probe has seen the shape
            is_certain = wrong is not None and all(_close(chosen, other, 1e-6) for other in others)
            if not is_certain and RANDOM not in (wrong or ()):
                self.open.add(slot)
            if not is_certain and next(iter(results)) not in CONCATENATIONS:
                self.guessed[slot] = effect
        return chosen

    def _preferred(self, slot: Slot, values: list[Any], before: Any, pieces: _Pieces) -> list[str]:
        first: tuple[str, ...] = ()
        if pieces.effect.kind == "log" and slot[-1] == "value" and pieces.effect.target.reduce != "mean":
            first = (pieces.effect.target.reduce,)
        elif pieces.effect.kind == "log" and slot[-1] == "size":
            first = ("sum",)
        elif len(set(pieces.weights("mean by batch_size") or ())) == 1:
            first = ("same", "mean by weight", "mean")  # the step may give a fixed batch_size
        elif _shape(before) and {_shape(value) for value in values} == {_shape(before)}:
            first = ("added",)  # such as a confusion matrix
        elif all(type(value) is int for value in values) and values == pieces.weights("mean"):
            first = ("added", "sum")  # each piece gives its number of samples
        return list(dict.fromkeys((*first, *RULES)))
