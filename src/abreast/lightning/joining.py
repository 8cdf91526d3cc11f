"""Joining the records of a batch's pieces into the record of the whole batch.

A step does not say whether a number is a mean, a sum or a maximum over its samples. So it is probed: it runs on one
piece and on two parts of that piece, and each rule that does not turn the parts' values into the whole's is ruled out.
"""

from __future__ import annotations

import functools
import numbers
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from abreast.lightning.attributes import same
from abreast.lightning.recording import LOSS, Effect, Record
from abreast.lightning.trees import ARRAYS, ATOMS, fields, leaves, rebuilt

CONCATENATIONS = ("rows", "columns", "squeezed rows")
RULES = (
    *("rows", "columns", "same", "mean by batch_size", "mean by weight", "mean"),
    *("added", "sum", "max", "min", "squeezed rows", "first"),
)
"""In the order in which they are preferred. "added" is for an attribute to which each piece has added something."""
RANDOM = "random"
"""Stands among a slot's verdicts if its value changes from call to call, so that only its shape was judged."""
TELLING = "telling"
"""Stands among a probe's verdicts if the parts' values were such that a rule would hardly fit them by chance."""
HEAD = "head"
"""The rule for a value such as `x[:4]`. The number of rows at which a probe saw it end stands among the verdicts."""
KEPT = ("set", "append", "helper")
REPORTED = ("log", "metric", "logger")
Slot = tuple[Any, ...]
"""The place of a value: an effect's kind and target, and then the keys that lead to it."""
Verdicts = dict[Slot, set[Any]]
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


def _scalar(value: Any) -> float | None:
    return float(value) if _is_number(value) and not _shape(value) else None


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
        before = 0 if before is None and pieces.effect.kind == "set" else before  # as in `counts.get(key, 0) + 1`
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


def _lengths(values: list[Any]) -> list[int] | None:
    has_rows = _are_sequences(values) or all(isinstance(value, ARRAYS) and value.ndim for value in values)
    return [len(value) for value in values] if has_rows else None


def _head(values: list[Any], count: int, pieces: _Pieces) -> Any:
    """The first rows of all, or NotImplemented."""
    if _are_sequences(values):
        return type(values[0])([item for value in values for item in value][:count])
    joined = _by_rule("rows", values, None, pieces)
    return joined if joined is NotImplemented else joined[:count]


def _judge_head(values: list[Any], goal: Any, repeated: Any, pieces: _Pieces, tolerance: float) -> set[Any]:
    def close(one: Any, other: Any) -> bool:
        ones, others = list(leaves(one)), list(leaves(other))
        return len(ones) == len(others) and all(_close(*pair, tolerance) for pair in zip(ones, others, strict=True))

    lengths = _lengths([*values, goal])
    if lengths is None or sum(lengths[:-1]) <= lengths[-1]:
        return set()
    head = _head(values, len(goal), pieces)
    if max(lengths) > len(goal) or head is NotImplemented or (close(goal, repeated) and not close(head, goal)):
        return {HEAD}
    return {len(goal)} if min(lengths) < len(goal) else set()


def _is_telling(values: list[Any], goal: Any, tolerance: float) -> bool:
    """A ratio that is 0 for a part with no cases fits a sum and a maximum, and equal parts fit nearly all rules."""
    if not all(map(_is_number, values)) or all(_close(values[0], value, tolerance) for value in values[1:]):
        return False
    are_empty = (not torch.as_tensor(value, dtype=torch.float64).nan_to_num().any() for value in values)
    return not (any(are_empty) and any(_close(goal, value, tolerance) for value in values))


def _judge_loss(whole: Record, again: Record, parts: list[Record], tolerance: float) -> set[Any]:
    """The Trainer takes the mean of the pieces' losses, so no other rule will do."""
    goal, repeated, *values = (record.effects[LOSS].item() for record in (whole, again, *parts))
    rule = "mean" if parts[0].weight is None else "mean by weight"
    mean = _by_rule(rule, values, None, _Pieces(LOSS, parts))
    limit = tolerance * max(1.0, *map(abs, (goal, *values)))  # a loss near 0 may be a difference of larger terms
    if abs(goal - repeated) > limit * 1e-3:
        return {RANDOM}
    return {"mean"} if mean is not NotImplemented and abs(mean - goal) > limit else set()


def judge(whole: Record, again: Record, parts: list[Record], tolerance: float) -> Verdicts:
    """Compares a piece with its `parts`. `again` is the piece under other random numbers."""
    verdicts: Verdicts = defaultdict(set)

    def visit(slot: Slot, values: list[Any], goal: Any, repeated: Any, before: Any, pieces: _Pieces) -> None:
        if pieces.effect.kind in KEPT and (found := _judge_head(values, goal, repeated, pieces, tolerance)):
            verdicts[slot] |= found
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
        wrong |= {RANDOM} if is_random else {TELLING} if _is_telling(values, goal, tolerance) else set()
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
        if len(pieces.records) == 1 or effect not in whole.effects or effect not in again.effects:
            continue
        if effect == LOSS:
            verdicts[LOSS] = _judge_loss(whole, again, parts, tolerance)
        else:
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

    def __init__(
        self, records: list[Record], verdicts: Verdicts, layers: Container[str], constants: Callable[[], set[float]]
    ) -> None:
        """`layers` names the submodules that are no LightningModules, whose attributes may be caches.

        `constants` gives numbers that a step may log and that do not depend on its samples, such as the epoch.
        """
        self._verdicts, self._layers, self._constants = verdicts, layers, constants
        self.effects: dict[Effect, list[Any]] = {}
        """Each has one value, or the pieces' own if they are `Unjoinable`."""
        self.slots: set[Slot] = set()
        """Those that hold numbers."""
        self.open: set[Slot] = set()
        """The slots about which a probe could tell more."""
        self.differing: set[Slot] = set()
        """Those whose numbers differ between the pieces, and are reduced to one."""
        self.largest: set[Slot] = set()
        """Those of them that are reported, are whole numbers, and are taken for a maximum."""
        self.with_rows: set[Slot] = set()
        """Those in which the module keeps at most a row for each sample, perhaps only for the first few."""
        self.capped: set[Effect] = set()
        """The effects that seem to keep each piece's first few rows, where no probe has told."""
        self.partial: set[Effect] = set()
        """The effects that only some pieces have."""
        self.losses: set[Effect] = set()
        """The calls of `self.log` or a metric that got the training loss."""
        self.guessed: dict[Slot, Effect] = {}
        """The slots with a number whose rule is not certain."""
        self.inexact: dict[Effect, Slot] = {}
        """The effects with a value that no rule fits, and its slot."""
        for pieces in _by_effect(records):
            effect, values = pieces.effect, [record.effects[pieces.effect] for record in pieces.records]
            self.partial |= {effect} if len(values) < len(records) else set()
            if effect == LOSS:
                continue
            if effect.kind in REPORTED and all(LOSS in record.effects for record in pieces.records):
                pairs = zip(values, pieces.records, strict=True)
                if all(_scalar(next(leaves(value), None)) == record.effects[LOSS].item() for value, record in pairs):
                    self.losses.add(effect)
            with suppress(Unjoinable):
                if len(values) > 1:
                    values = [self._join(_slot_of(effect), values, pieces.records[0].before.get(effect), pieces)]
            if effect.kind == "log" and effect in self.partial and values[0].get("size of") == "batch":
                share = sum(len(each.rows) for each in records), sum(len(each.rows) for each in pieces.records)
                values = [values[0] | {"size": values[0]["size"] * share[0] / share[1]}, *values[1:]]
            self.effects[effect] = values
        self.of_one_piece = self._leave_caches(records)
        """An attribute of each layer that keeps those of one piece."""

    def _leave_caches(self, records: list[Record]) -> list[Effect]:
        """A layer's attributes belong together. If one of them has no joined value, all are those of one piece."""
        own = [effect for effect in self.effects if effect.kind == "set" and effect.target[0] in self._layers]
        failed = {each.target[0]: each for each in own if len(self.effects[each]) > 1 or each in self.inexact}
        for effect in (each for each in own if each.target[0] in failed):
            source = next(record for record in records if failed[effect.target[0]] in record.effects)
            self.inexact.pop(effect, None)
            del self.effects[effect]
            self.effects |= {effect: [source.effects[effect]]} if effect in source.effects else {}
        return list(failed.values())

    def _join(self, slot: Slot, values: list[Any], before: Any, pieces: _Pieces) -> Any:
        first, wrong = values[0], self._verdicts.get(slot)
        if all(isinstance(value, set) for value in values):
            return set().union(*values)
        if pieces.effect.kind in KEPT and (counts := _lengths(values)):
            if any(counts) and all(n <= len(record.rows) for n, record in zip(counts, pieces.records, strict=True)):
                self.with_rows.add(slot)
                sizes = [len(record.rows) for record in pieces.records]
                is_capped = sum(size > max(counts) for size in sizes) > 1 and isinstance(first, ARRAYS)
                is_capped = is_capped and counts == [min(size, max(counts)) for size in sizes]
                is_capped = is_capped or any(pieces.effect in record.sliced for record in pieces.records)
                if wrong is None and is_capped and not all(same(first, value) for value in values):
                    self.capped.add(pieces.effect)
            ends = [each for each in wrong or () if isinstance(each, int)]
            is_sorted = pieces.in_order(sum(len(record.rows) for record in pieces.records)) is None
            is_head = len(ends) == 1 and HEAD not in (wrong or ()) and max(counts) <= ends[0] and is_sorted
            if is_head and (head := _head(values, ends[0], pieces)) is not NotImplemented:
                return head
        if _are_sequences(values):
            lengths, sizes = [len(value) for value in values], [len(record.rows) for record in pieces.records]
            could_be_rows = lengths == sizes and "rows" not in (wrong or ())
            self.open |= {slot} if wrong is None and any(lengths) else set()
            if len(set(lengths)) > 1 or "items" in (wrong or ()) or (could_be_rows and lengths[0] > 1):
                if "rows" in (wrong or ()):
                    self.inexact[pieces.effect] = slot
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
            self.inexact[effect] = slot
            return guess
        rule, (chosen, *others), sizes = next(iter(results)), results.values(), pieces.weights("mean")
        is_cache = effect.kind == "set" and effect.target[0] in self._layers and _lengths(values) != sizes
        if is_cache and wrong is None and rule in CONCATENATIONS:
            self.open.add(slot)
            raise Unjoinable
        if _is_number(chosen):
            self.slots.add(slot)
            others = [] if rule in CONCATENATIONS else others  # a probe has seen the shape
            if rule not in CONCATENATIONS and not all(same(values[0], value) for value in values):
                self.differing |= set() if RANDOM in (wrong or ()) else {slot}
                if rule == "max" and effect.kind in REPORTED and (_scalar(chosen) or 0.5).is_integer():
                    self.largest.add(slot)
            is_certain = wrong is not None and all(_close(chosen, other, 1e-6) for other in others)
            if not is_certain and RANDOM not in (wrong or ()):
                self.open.add(slot)
            if not is_certain and rule not in CONCATENATIONS and not self._is_harmless(slot, values, pieces):
                self.guessed[slot] = effect
        return chosen

    def _is_harmless(self, slot: Slot, values: list[Any], pieces: _Pieces) -> bool:
        """Whether it is a weight of `self.log`, or a reported constant. Equal pieces may agree on a count too."""
        if pieces.effect.kind not in REPORTED:
            return False
        if slot[-1] == "size" or isinstance(values[0], bool):
            return True
        sizes, number = [len(record.rows) for record in pieces.records], _scalar(values[0]) or 0.0
        is_summed = pieces.effect.kind == "log" and pieces.effect.target.reduce == "sum"
        if is_summed or not all(same(values[0], value) for value in values):
            return False
        is_count = number == sizes[0] or (number > 1 and number.is_integer() and number not in self._constants())
        return not (is_count and len(set(sizes)) == 1)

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
        elif all(type(value) is int for value in values):  # each piece may add or give its number of samples
            earlier = before if type(before) is int else 0
            if [value - earlier for value in values] == pieces.weights("mean"):
                first = ("added", "sum")
            elif values == pieces.weights("mean") and values[0] != earlier + 1:
                first = ("sum",)
        if pieces.effect.kind == "set" and pieces.effect.target[0] in self._layers and not first:
            first = ("same",) if _lengths(values) else ()  # a cache
        return list(dict.fromkeys((*first, *RULES)))
