"""What one call of the step stores in a plain attribute or variable, and that a later call reads."""

from __future__ import annotations

import math
import re
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from abreast import _torch, tree
from abreast.output import Position
from abreast.rng import is_quasi_random
from abreast.update.watch.holdings import is_metric
from abreast.update.watch.samples import Sample, differ, is_readable, sample
from abreast.update.watch.terms import saved_addresses

OVERWRITING = {"copy_", "fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_", "exponential_", "__setitem__"}
ADDING_UP = {"add_", "__iadd__", "resize_", "resize_as_"}
"""A total that is only added to does not reach the loss."""
TO_PYTHON = {"item", "tolist", "numpy", "__float__", "__int__", "__array__"}
LIST_ITEM = re.compile(r"\[\d+\]")

Value = tuple[tuple[int, ...], Sample]
Find = Callable[[], Mapping[str, Any]]
"""Gives a step's holdings as they are now."""


class _Reads(threading.local):
    """This thread's traced tensors with their names, and the value of each name that was read."""

    def __init__(self) -> None:
        self.traced: dict[int, tuple[Tensor, str]] = {}
        self.values: dict[str, Value] = {}
        self.own_loops: weakref.WeakSet[CarriedState] = weakref.WeakSet()
        """Those of the Engines that the user has made, whose steps may store tensors for each other."""

    def set_class(self, kind: type[Tensor]) -> None:
        for tensor, _ in self.traced.values():
            tensor.__class__ = kind

    def note(self, operation: str, inputs: list[Tensor], result: Any, before: Mapping[int, Value]) -> None:
        for tensor in inputs:
            if (entry := self.traced.get(id(tensor))) is None:
                continue
            name, first = entry[1], tensor is inputs[0]
            if first and operation in OVERWRITING:
                self.forget(name)
            elif (first and operation in ADDING_UP) or operation.startswith("new_") or operation.endswith("_like"):
                continue
            elif result is not tensor and _address(result) == _address(tensor):  # a view may still be overwritten
                self.traced[id(result)] = result, name
            elif result is tensor and not operation.endswith("_"):
                continue
            elif operation in TO_PYTHON or tree.tensors(result):
                self.values[name] = before[id(tensor)]
                self.forget(name)

    def forget(self, name: str) -> None:
        self.traced = {key: entry for key, entry in self.traced.items() if entry[1] != name}


_reads = _Reads()


class _Traced(Tensor):
    """The class of a stored tensor for the length of one call. Operations run on it as on a plain tensor."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = [each for value in (*args, *kwargs.values()) for each in _flat(value) if isinstance(each, Tensor)]
        for tensor in inputs:
            if type(tensor) is cls:  # even one that another thread traces
                tensor.__class__ = Tensor  # type: ignore[assignment]
        _reads.set_class(Tensor)
        try:
            if (out := _reads.traced.get(id(kwargs.get("out")))) is not None:
                _reads.forget(out[1])
            wholes = {name: tensor for tensor, name in reversed(_reads.traced.values())}
            before = {id(x): _value(wholes[_reads.traced[id(x)][1]]) for x in inputs if id(x) in _reads.traced}
            result = func(*args, **kwargs)
            _reads.note(getattr(func, "__name__", ""), inputs, result, before)
            return result
        finally:
            _reads.set_class(cls)


def _flat(value: Any) -> list[Any]:
    return [each for item in value for each in _flat(item)] if isinstance(value, (list, tuple)) else [value]


def _value(tensor: Tensor) -> Value:
    return tuple(tensor.shape), sample(tensor, 256)


def _address(value: Any) -> int | None:
    return value.untyped_storage().data_ptr() if is_readable(value) else None


@dataclass
class _Writes:
    """What the pieces of one task store. Where each overwrites the one before, a later step gets only the last's."""

    find: Find
    in_batch: dict[str, list[tuple[Value, set[int]]]] = field(default_factory=dict)
    """What each piece of the running batch has left, and which of the sampled places it has changed."""
    sizes: dict[str, list[int]] = field(default_factory=dict)
    """The number of elements after each write so far."""
    overwritten: set[str] = field(default_factory=set)
    reshaped: set[str] = field(default_factory=set)
    """Those to which the pieces gave different shapes, as they also do to a table that is cached for one length."""
    appended: dict[int, tuple[Tensor, int]] = field(default_factory=dict)
    """By id, the tensors that the pieces of the latest batch have added to lists, each with its piece's number."""

    def note(self, name: str, old: Value | None, new: Value) -> None:
        start = old[1] if old and old[0] == new[0] else (0.0,) * len(new[1])
        changed = {place for place, (a, b) in enumerate(zip(start, new[1], strict=False)) if abs(a - b) > 1e-5 * abs(a)}
        self.in_batch.setdefault(name, []).append((new, changed))
        self.sizes.setdefault(name, []).append(math.prod(new[0]))

    def end_batch(self) -> None:
        for name, writes in self.in_batch.items():
            for (one, places), (other, later_places) in pairwise(writes):
                if one[0] == other[0] and places & later_places:  # else each may have rows of its own
                    self.overwritten.add(name)
                elif one[0] != other[0] and self.sizes[name] != sorted(self.sizes[name]):  # else it may grow
                    self.reshaped.add(name)
        self.in_batch = {}


class CarriedState:
    def __init__(self, own_loop: bool = False) -> None:
        self.writes: dict[Hashable, _Writes] = {}
        """By task."""
        self._peers = _reads.own_loops if own_loop else weakref.WeakSet()
        self._peers.add(self)
        self.carried: list[str] = []
        """The names that a call has read and then given another value, or read in place of its own piece's."""
        self.caches: dict[str, Value] = {}
        """What a call has read and left as it was. That is right only if every rank has stored the same."""
        self._taken: dict[str, bool] = {}
        """The last pieces' tensors that the running task has read, and for each whether it is surely no cache."""
        self._last_pieces: dict[int, tuple[Tensor, bool]] = {}
        """By id, since two steps may have different names for one tensor, and the same name for two."""
        self._written: set[str] = set()
        self._resized = Counter[str]()

    @contextmanager
    def batch(self, task: Hashable, find: Find) -> Iterator[None]:
        """Around one task's calls on a batch."""
        self._own = own = self.writes.setdefault(task, _Writes(find))
        own.find, own.appended, self._taken = find, {}, {}
        for writes in [each for peer in self._peers for each in peer.writes.values()]:
            found = writes.find() if writes.overwritten or writes.reshaped else {}
            for name in found.keys() & (writes.overwritten | writes.reshaped):
                self._last_pieces[id(found[name])] = found[name], name in writes.overwritten
        try:
            yield
            # A step that checks a cache fills it again when it does not fit.
            self.carried += [n for n, sure in self._taken.items() if n not in (own.in_batch if sure else own.sizes)]
        finally:
            own.end_batch()
            self._last_pieces = {}

    @contextmanager
    def call(self, piece: int, before: Mapping[str, Any], find: Find, losses: list[Tensor]) -> Iterator[None]:
        """Around one call, which appends its loss to `losses`. `find` gives the holdings, which were `before`."""
        held = {name: value for name, value in before.items() if is_readable(value) and not value.is_inference()}
        versions = {name: _torch.version(tensor) for name, tensor in held.items()}
        last = {name: self._last_pieces[id(each)][1] for name, each in held.items() if id(each) in self._last_pieces}
        makers = self._makers(piece, held)
        mine = {name for name, maker in makers.items() if maker == piece}  # taking these from a queue is right
        last = {name: sure for name, sure in (last | dict.fromkeys(makers, True)).items() if name not in mine}
        stored = {name: held[name] for name in held if (name in self._written and name not in mine) or name in last}
        old = {name: writes[-1][0] for name, writes in self._own.in_batch.items()}
        old |= {name: _value(tensor) for name, tensor in stored.items() if name not in old}
        # Compiled code would be compiled again for a traced tensor. There, only what the graph has saved shows a read.
        tracing = not _torch.has_compiled()
        _reads.values = read = {}
        _reads.traced = {id(tensor): (tensor, name) for name, tensor in stored.items() if tracing}
        _reads.set_class(_Traced)
        try:
            yield
        finally:
            _reads.set_class(Tensor)
            _reads.traced = {}
        after = {name: value for name, value in find().items() if is_readable(value) and not value.is_inference()}
        written = {
            name
            for name, tensor in after.items()
            if name not in held or tensor is not held[name] or _torch.version(tensor) != versions[name]
        }
        if not tracing and losses and (replaced := [n for n in written & stored.keys() if after[n] is not stored[n]]):
            saved = saved_addresses(losses[0]) - {_address(after[name]) for name in replaced}
            read = {name: _value(stored[name]) for name in sorted(replaced) if _address(stored[name]) in saved}
        seen = read.keys() & last.keys()
        if not tracing and losses and last:
            saved = saved_addresses(losses[0])
            seen = {name for name in last if _address(held[name]) in saved}
        self._taken |= {name: last[name] for name in seen}
        for name in written:
            # One that was there before any call wrote to it has unknown old values, so no place counts as changed.
            new = _value(after[name])
            self._own.note(name, old.get(name, new if after[name] is held.get(name) else None), new)
        self._written |= written
        known = set(map(id, held.values()))
        added = [after[name] for name in written - held.keys() if LIST_ITEM.search(name)]
        self._own.appended |= {id(each): (each, piece) for each in added if id(each) not in known}
        for name in read.keys() & after.keys():
            (shape, values), (new_shape, new_values) = read[name], _value(after[name])
            self._resized[name] += shape != new_shape  # a cache may grow now and then
            if self._resized[name] > 1 or (shape == new_shape and differ([values, new_values])):
                self.carried.append(name)
            elif name not in written and after[name].is_floating_point():  # indices may well be a rank's own
                self.caches[name] = read[name]

    def _makers(self, piece: int, held: Mapping[str, Tensor]) -> dict[str, int]:
        """By name, the piece in which another task added a tensor to a list, if it added one in this piece too."""
        makers: dict[int, int] = {}
        for writes in [each for peer in self._peers for each in peer.writes.values() if each is not self._own]:
            if any(maker == piece for _, maker in writes.appended.values()):
                makers |= {key: maker for key, (_, maker) in writes.appended.items()}
        return {name: makers[id(tensor)] for name, tensor in held.items() if id(tensor) in makers}


class Counters:
    """Python numbers that every call moves on, where the plain loop does so once per batch.

    They are those on the model's layers, and the places of quasi-random sequences.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._moves: dict[str, list[tuple[float, float]]] | None = None
        self._calls: list[tuple[int, int]] = []
        """The step and the piece of each."""

    @contextmanager
    def call(self, position: Position, held: Mapping[str, Any]) -> Iterator[None]:
        before = self._numbers(held)
        yield
        after, moves = self._numbers(held), self._moves
        moved = [name for name in before.keys() & after.keys() if abs(after[name] - before[name]) > 0]
        # A whole number that moves by more than 1, or by the piece's size, may count samples or tokens.
        moved = [n for n in moved if type(after[n]) is float or abs(after[n] - before[n]) == 1 != position.size]
        earlier = {name: [] for name in moved} if moves is None else moves
        self._moves = {name: [*earlier[name], (before[name], after[name])] for name in moved if name in earlier}
        self._calls.append((position.step, position.piece))

    def found(self) -> list[str]:
        """A number that is computed from `position().step` stands still within a batch, and is not among these."""
        if not 1 < len({step for step, _ in self._calls}) < len(set(self._calls)):
            return []
        return self.steady()

    def steady(self) -> list[str]:
        """Those that every call has moved by the same amount or factor."""
        return [
            name
            for name, moves in (self._moves or {}).items()
            if len(set(moves)) == len(moves)  # one that each piece finds as it was moves once per batch
            and (
                not differ([b - a] for a, b in moves)
                or (all(a for a, _ in moves) and not differ([b / a - 1] for a, b in moves))
            )
        ]

    def _numbers(self, held: Mapping[str, Any]) -> dict[str, float]:
        places = {f"{name}.num_generated": float(x.num_generated) for name, x in held.items() if is_quasi_random(x)}
        layers = [(name, m) for name, m in self._module.named_modules(prefix="model") if not is_metric(m)]
        return places | {
            f"{name}.{key}": x for name, m in layers for key, x in vars(m).items() if type(x) in (int, float)
        }


def fault(carried: list[str], caches: list[dict[str, Value]]) -> str | None:
    """A warning, from what all ranks have found."""
    for name in {name for each in caches for name in each}:
        values = [each[name] for each in caches if name in each]
        if len({shape for shape, _ in values}) == 1 and differ((each for _, each in values), 1e-3):
            carried = [*carried, name]
    if not carried:
        return None
    return (
        f"The step reads {min(carried)}, which an earlier call of the step has stored. The batch is cut, so a piece "
        "gets what another piece left, and it is not merged between processes or saved. Keep state that belongs to "
        "the samples in a buffer with a row for each sample of the batch, and read and write the `position().size` "
        "rows from `position().offset`, or under Tokens those in `position().rows`. Keep other state in a buffer that "
        "the function of an abreast.BatchLoss writes. docs/recipes/gans.md shows both, for a GAN's fakes."
    )
