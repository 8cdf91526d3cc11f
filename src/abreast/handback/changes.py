"""What a call has changed in the user's objects on one rank, and which of it is right for the caller too.

Callbacks, schedulers, samplers and streams see the whole run on every rank, so rank 0's changes are one process's.
The step and `__getitem__` see only this rank's pieces, so what they add up is not.
"""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from numbers import Number
from types import CellType, FunctionType, SimpleNamespace
from typing import Any, Literal, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from abreast import _torch
from abreast.data.wrappers import unwrap
from abreast.data.zipped import Zip, as_zip, members_of
from abreast.handback import fingerprints
from abreast.handback.graph import (
    ATOMS,
    HASHED,
    OPTIMIZER_STATE,
    Graph,
    Node,
    Path,
    attributes,
    base_of,
    follow,
    is_abreasts,
    is_library,
)
from abreast.optim.state import PLAIN_ATTRIBUTES
from abreast.output import here
from abreast.state import TrainState

WATCHED_CALLS = {"training": 2, "evaluation": 1, "loading": 1}
"""How many of the first calls of each kind are watched, to learn what they change."""
LONG = 256
"""In a watched call, only the length of a longer container is compared."""
NOTHING = nullcontext()
WHOLE_RUN = ("callbacks", "stateful", "order")


class Absent:
    """Stands for the value of a key that is not there."""


Verdict = Literal["return", "leave", "warn", "compare"]
"""A number to "compare" comes back if all ranks have the same."""


class Change(NamedTuple):
    node: Node
    key: Any
    """An attribute or a variable. It is None where the node changes as a whole."""
    old: Any
    new: Any

    def name(self) -> str:
        if self.key is None or type(self.node.value) is CellType:
            return self.node.name()
        return self.key if self.node.part == "variables" and not self.node.label else f"{self.node.name()}.{self.key}"


class Move(NamedTuple):
    """What one watched call did to a value."""

    old: Any
    new: Any
    step: int
    size: int


def roots_of(state: TrainState, data: Mapping[str, Any], fn: Any) -> dict[str, Any]:
    """The same in the caller and in its workers. A model that is not built yet has no entries."""
    config = state.config
    roots = {
        "callbacks": list(config.callbacks),
        "stateful": config.stateful,
        "data": {name: each for given in data.items() for name, each in _loaders(*given)},
        "step": [config.step, config.eval_step, config.backward, fn],
        "clip": config.clip,
        "average": config.average,
        "hooks": {name: table for name, table in _torch.global_hooks().items() if isinstance(table, dict)},
    }
    if state.attached:
        roots |= {"model": state.model.given, "optimizers": state.optimizers, "schedulers": state.schedules}
    return roots


def _loaders(name: str, data: Any) -> list[tuple[str, Any]]:
    """The data, or each loader of a Zip."""
    if not isinstance(zipped := as_zip(data) if name == "data" else data, Zip):
        return [(name, data)]
    return [(name + "".join(f"[{key!r}]" for key in keys), each) for keys, each in members_of(zipped).items()]


def _at(*keys: Any) -> Path:
    return tuple(("item", key) for key in keys)


def walk_state(graph: Graph, stop: list[int]) -> None:
    """The objects that have a say in the whole run."""
    roots = graph.roots
    optimizers = [("optimizer", _at("optimizers", name)) for name in roots.get("optimizers", ())]
    graph.walk("order", [("average", _at("average"))], stop)
    graph.walk("callbacks", optimizers, [*stop, *map(id, roots["stateful"].values())])
    graph.walk("stateful", [(f"stateful[{name!r}]", _at("stateful", name)) for name in roots["stateful"]], stop)
    callbacks = [(type(each).__name__, _at("callbacks", index)) for index, each in enumerate(roots["callbacks"])]
    schedulers = [("scheduler", _at("schedulers", name)) for name in roots.get("schedulers", ())]
    graph.walk("callbacks", [*callbacks, *schedulers, ("clip", _at("clip")), *_global_hooks(roots, "optim")], stop)


def _global_hooks(roots: Mapping[str, Any], package: str) -> list[tuple[str, Path]]:
    tables = (name for name, table in roots["hooks"].items() if table and name.startswith(f"torch.{package}."))
    return [("torch's global hooks", _at("hooks", name)) for name in tables]


def walk_model(graph: Graph) -> None:
    graph.walk("model", [("model", _at("model"))] if "model" in graph.roots else [])


def _data_by_side(roots: Mapping[str, Any]) -> dict[str, list[tuple[str, Path]]]:
    """The "order" is read whole by every rank, "samples" are loaded by piece, and "shards" are each rank's own."""
    sides: dict[str, list[tuple[str, Path]]] = {"order": [], "samples": [], "shards": []}
    for name, given in roots["data"].items():
        path, (loader, sharded, declared) = _at("data", name), unwrap(given)
        if sharded:
            sides["shards"].append((name, path))
            continue
        sides["order"].append((name, path))
        is_open = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
        if is_open and not declared and loader.batch_sampler is not None:
            if not hasattr(given, "collate_fn"):  # torch-geometric's PrefetchLoader
                name, path = f"{name}.loader", (*path, ("attribute", "loader"))
            sides["samples"].append((f"{name}.collate_fn", (*path, ("attribute", "collate_fn"))))
            if not isinstance(loader.dataset, IterableDataset):
                sides["samples"] += _datasets(loader.dataset, f"{name}.dataset", (*path, ("attribute", "dataset")))
    return sides


def _datasets(dataset: Any, name: str, path: Path, depth: int = 0) -> Iterator[tuple[str, Path]]:
    """With those inside a Subset or a ConcatDataset, which a callback may hold too."""
    yield name, path
    own = attributes(dataset) if depth < 8 else {}
    if "dataset" in own:
        yield from _datasets(own["dataset"], f"{name}.dataset", (*path, ("attribute", "dataset")), depth + 1)
    for index, inner in enumerate(own["datasets"] if type(own.get("datasets")) is list else ()):
        links = (*path, ("attribute", "datasets"), ("item", index))
        yield from _datasets(inner, f"{name}.datasets[{index}]", links, depth + 1)  # type: ignore[arg-type]


def same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    return type(old) is type(new) and (type(old) in ATOMS or isinstance(old, np.generic)) and bool(old == new)


def _all_same(old: Any, new: Any) -> bool:
    return len(old) == len(new) and (all(map(operator.is_, old, new)) or all(map(same, old, new)))


def differences(node: Node, before: Any, now: Any) -> list[Change]:
    if node.part in HASHED:
        return [] if before == now else [Change(node, None, before, now)]
    if node.part in ("sequence", "set"):
        return [] if _all_same(before, now) else [Change(node, None, before, now)]
    if _all_same(before, now) and _all_same(before.values(), now.values()):
        return []
    if node.part == "mapping":
        return [Change(node, None, before, now)]
    changes = (Change(node, key, before.get(key, Absent), now.get(key, Absent)) for key in {**before, **now})
    return [_with_default(change) for change in changes if not same(change.old, change.new)]


def _with_default(change: Change) -> Change:
    """An attribute that was not set had its class's value."""
    if change.old is not Absent or change.node.part != "attributes":
        return change
    defaults = (vars(base)[change.key] for base in type(change.node.value).__mro__ if change.key in vars(base))
    return change._replace(old=next(defaults, Absent))


def _is_number(value: Any) -> bool:
    return isinstance(value, Number) and not isinstance(value, bool)


def _is_scalar(value: Any) -> bool:
    return _is_number(value) or (isinstance(value, (Tensor, np.ndarray)) and value.ndim == 0)


def numbers_in(graph: Graph) -> dict[str, Any]:
    """The numbers that the model's layers hold now, by name."""
    nodes = (node for node in graph.nodes if node.part == "attributes")
    found = (Change(node, key, None, value) for node in nodes for key, value in node.before.items())
    return {change.name(): change.new for change in found if type(change.new) in (int, float)}


class Tracker:
    """Made before a rank starts its work. Ranks that are threads share all but the model, so `shared` watches less."""

    def __init__(self, state: TrainState, roots: Mapping[str, Any], shared: bool) -> None:
        self.graph = graph = Graph(roots, state.module, hashes=not shared)
        data = _data_by_side(roots)
        by_piece = [id(follow(roots, path)) for side in ("samples", "shards") for _, path in data[side]]
        walk_state(graph, [*by_piece, *map(id, roots["data"].values())])
        graph.walk("order", data["order"], by_piece)
        walk_model(graph)
        for side in () if shared else ("samples", "shards"):
            graph.walk(side, data[side])
        steps = [("step", _at("step", index)) for index in range(len(roots["step"]))]
        graph.walk("step", [] if shared else [*steps, *_global_hooks(roots, "nn")])
        self._state, self._left = state, dict(WATCHED_CALLS)
        self._nodes = [n for n in graph.nodes if not shared or (n.side == "model" and n.part not in HASHED)]
        self._moves: dict[tuple[Node, Any], list[Move]] = {}
        self._has_callbacks = not all(map(is_abreasts, roots["callbacks"]))
        self._originals = {name: id(each) for name, each in state.model.parameters().items()}
        self._stand_ins = WeakValueDictionary[str, Tensor]()
        state.watch = lambda kind: self._watching(kind) if self._left[kind] else NOTHING

    @contextmanager
    def _watching(self, kind: str) -> Iterator[None]:
        """Around a call of the step, or the loading of a batch that does not start an epoch."""
        if self._left == WATCHED_CALLS:
            live = self._state.model.parameters().items()
            self._stand_ins.update({name: each for name, each in live if id(each) not in self.graph.tensors})
        self._left[kind] -= 1
        nodes = [node for node in self._nodes if kind != "loading" or node.side == "samples"]
        position, before = here.position, list(map(_glance, nodes))
        yield
        for node, old in zip(nodes, before, strict=True):
            if type(new := _glance(node)) is not type(old) or type(new) is int:
                changes = [] if type(new) is type(old) and new == old else [Change(node, None, None, None)]
            else:
                changes = differences(node, old, new)
            for change in changes:
                move = Move(change.old, change.new, *((position.step, position.size) if position else (0, 0)))
                self._moves.setdefault((node, change.key), []).append(move)

    def known(self) -> dict[int, Node]:
        """The objects that the caller has, by id. A strategy's sharded parameter stands for the original."""
        known = self.graph.known
        pairs = ((id(each), self._originals.get(name, 0)) for name, each in self._stand_ins.items())
        return {stand_in: known[original] for stand_in, original in pairs if original in known} | known

    def changes(self) -> list[tuple[Change, Verdict]]:
        found = [change for node in self._nodes for change in differences(node, node.before, node.read())]
        reshaped = {id(change.node.parent.value) for change in found if self._reshapes(change) and change.node.parent}
        found = [change for change in found if self._reshapes(change) or not self._is_states(change)]
        by_piece = [id(_owner(c.node)) not in reshaped and self._is_by_piece(c) for c in found]
        # A flag or a length may describe a cache or a hook, so it stays behind with it.
        caches = [change.node for change, piece in zip(found, by_piece, strict=True) if piece and self._caches(change)]
        caches += [node for node in self.graph.nodes if self._is_resized_cache(node)]
        cached = {id(node.value) for cache in caches for node in cache.ancestry()}
        return [
            (change, self._judge(change, id(_owner(change.node)) in cached) if piece else "return")
            for change, piece in zip(found, by_piece, strict=True)
        ]

    # What the TrainState hands back

    def _table(self, node: Node) -> str | None:
        """Which of its tables the node is, if it is one of a layer of the model."""
        is_table = node.links[-1][0] == "own" and node.parent is not None and id(node.parent.value) in self.graph.layers
        return node.links[-1][1] if is_table else None

    def _is_states(self, change: Change) -> bool:
        if self._table(change.node):
            return True
        if id(change.node.value) in self.graph.optimizers:
            return change.key in OPTIMIZER_STATE or isinstance(change.new, PLAIN_ATTRIBUTES)
        return change.key == "training" and id(change.node.value) in self.graph.layers

    def _reshapes(self, change: Change) -> bool:
        """Whether a layer got other children, or parameters under other names, as by pruning."""
        if (table := self._table(change.node)) == "own_parameters":
            old, new = ({key for key, value in each.items() if value is not None} for each in change[2:])
            return old != new
        return table == "own_modules"

    def _is_resized_cache(self, node: Node) -> bool:
        if self._table(node) != "own_buffers" or node.parent is None:
            return False
        kept = [key for key in node.value if not _torch.is_persistent(node.parent.value, key)]
        return any(getattr(node.value[k], "shape", None) != getattr(node.before.get(k), "shape", None) for k in kept)

    # Who made a change

    def _is_by_piece(self, change: Change) -> bool:
        """Seen in a watched call, or where nothing that runs once per batch or epoch names it."""
        node = change.node
        if node.side == "stateful":
            return False
        if node.side == "shards" or (node, change.key) in self._moves:
            return True
        if node.side in WHOLE_RUN or (self._has_callbacks and _is_hooks(node)):
            return False
        return not self.graph.is_named(node, None if type(node.value) is CellType else change.key)

    def _caches(self, change: Change) -> bool:
        """Whether it stores anything but numbers and text."""
        if change.node.part in HASHED:
            return False
        return _is_hooks(change.node) or not is_plain(change.new)

    def _judge(self, change: Change, cached: bool) -> Verdict:
        """For a change that the pieces made."""
        node, name = change.node, change.name().lower()
        if node.part in ("generator", "pickle") or node.links[-1][0] == "own":  # the Engine warns of these
            return "leave"
        if node.part == "array" and node.parent is not None and node.parent.links[-1][0] == "own":
            return "leave"
        owner = _owner(node)
        quiet = "cache" in name or "memo" in name.replace("memory", "")
        quiet |= is_library(type(owner).__module__) and type(owner) not in (SimpleNamespace, type, type(None))
        on_model = any(id(each.value) in self.graph.layers for each in node.ancestry())
        verdict = self._judge_on_model(change, cached) if on_model else "warn" if _is_record(change) else "leave"
        return "leave" if quiet and verdict == "warn" else verdict

    def _judge_on_model(self, change: Change, cached: bool) -> Verdict:
        node, moves = change.node, self._moves.get((change.node, change.key), [])
        if _is_number(change.new) and change.key is not None:
            moves = [move for move in moves if _is_number(move.old) and _is_number(move.new)]
            gains, whole = [move.new - move.old for move in moves], isinstance(change.new, (int, np.integer))
            if moves and all(move.new == move.size for move in moves) and change.new <= moves[0].size:
                return "leave"  # a note of the piece's size
            if len(moves) < 2:
                counts = moves and gains[0] == moves[0].size > 1 and change.new > moves[0].new
                return "warn" if counts and not cached else "leave" if cached else "compare"
            if whole and min(gains) > 1:
                return "leave" if cached and gains[0] != moves[0].size else "warn"
            return "leave" if moves[0].step == moves[1].step else "compare"  # the Engine warns of the first
        if node.part == "array":
            return "warn" if _is_tally(node.value) else "leave"
        if node.part == "sequence" and len(change.new) > len(change.old):  # one that each call refills is scratch
            return "leave" if moves and len(change.new) <= len(moves[0].new or ()) else "warn"
        if node.part in ("mapping", "set") and not _is_hooks(node) and _is_record(change):
            return "leave" if cached else "warn"
        if _is_scalar(change.new) and _is_number(change.old):  # a sum that has become a tensor
            return "warn"
        return "leave" if cached else "return"


def _glance(node: Node) -> Any:
    """Cheaper than `read`, and without a host sync."""
    value = node.value
    if node.part == "array" and isinstance(value, Tensor):
        return fingerprints.version_of(value)
    if node.part == "array":
        return hash(node.read()) if value.nbytes < fingerprints.LARGE else 0
    if node.part in ("generator", "pickle"):
        return 0
    if node.part in ("mapping", "sequence", "set") and not 0 < (size := base_of(value).__len__(value)) <= LONG:
        return size or ({} if node.part == "mapping" else [])
    return node.read()


def _owner(node: Node) -> Any:
    """The object whose attribute holds this node, or None for a variable."""
    for each in node.ancestry():
        if each.part == "variables" or type(each.value) in (CellType, FunctionType):
            return None
        if each.part == "attributes":
            return each.value
    return None


def _is_hooks(node: Node) -> bool:
    return node.part == "mapping" and "_hooks" in node.label and isinstance(_owner(node), nn.Module)


def is_plain(value: Any, depth: int = 0) -> bool:
    if isinstance(value, (dict, list, tuple, set, deque)) and depth < 4:
        return all(is_plain(item, depth + 1) for item in (value.values() if isinstance(value, dict) else value))
    return type(value) in ATOMS or value is Absent or isinstance(value, np.generic)


def _is_tally(array: Any) -> bool:
    """One number, or counts, rather than a table of values or of flags."""
    if isinstance(array, Tensor):
        return array.numel() == 1 or (array.ndim <= 2 and str(array.dtype) in ("torch.int32", "torch.int64"))
    return array.size == 1 or (array.ndim <= 2 and array.dtype.kind == "i")


def _is_record(change: Change) -> bool:
    """Whether it counts or collects, where a cache or a handle only fills an empty place."""
    node, old, new = change.node, change.old, change.new
    of_data = node.side in ("samples", "shards")
    if node.part == "array" and of_data and node.value.dtype == object:
        return False
    if node.part == "array":
        return not of_data or _is_tally(node.value) or (node.value.ndim == 1 and "bool" not in str(node.value.dtype))
    if node.part == "set":
        return any(not isinstance(item, str) for item in new)
    if node.part == "sequence":
        return len(old) != len(new) or any(a is not None and not same(a, b) for a, b in zip(old, new, strict=True))
    if node.part == "mapping":
        changed = [(old.get(key), value) for key, value in new.items() if not same(old.get(key, Absent), value)]
        return any(_is_scalar(b) or (not of_data and (a is not None or type(b) is list)) for a, b in changed)
    if old is None or old is Absent:
        return not of_data and _is_scalar(new)
    return not (of_data and isinstance(new, (bool, str))) and (_is_scalar(new) or is_plain(new) or type(new) is list)
