"""A worker's side of the hand-back."""

from __future__ import annotations

import io
import pickle
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn
from torch.utils.hooks import RemovableHandle

from abreast.comm import World
from abreast.data import samplers
from abreast.data.transfer import to_device
from abreast.handback import fingerprints, rehearsal
from abreast.handback.changes import WHOLE_RUN, Absent, Change, Tracker, numbers_in, roots_of, walk_model
from abreast.handback.graph import ATOMS, Graph, Node, Part, Path, attributes, is_abreasts
from abreast.handback.packing import Packed, pack
from abreast.launcher import Plan, attempt
from abreast.launcher.failures import Failure
from abreast.launcher.serialization.diagnosis import serialization_error
from abreast.loop import Call
from abreast.optim.schedules import bare
from abreast.placement import CPU
from abreast.state import TrainState

STATES = ("model", "optimizers", "schedulers")
"""The roots that a builder function makes anew in each process."""


class Edit(NamedTuple):
    """One change to make in the caller. Its new value is pickled apart."""

    name: str
    path: Path
    part: Part
    key: Any
    kept: int = 0
    """How many of a sequence's first items stay."""
    compare: bool = False


@dataclass
class Reply:
    """What a rank answers. All but the caller's first rank fill in only `numbers` and `failure`."""

    numbers: dict[str, Any] = field(default_factory=dict)
    failure: Failure | None = None
    """Raised by `on_fit_end` or `teardown`, and raised in the caller once it has the result."""
    weights: dict[str, Any] | None = None
    state: Packed | None = None
    """The rest of the TrainState's `state_dict`."""
    problem: Failure | None = None
    """Why there is no `state`."""
    edits: list[Edit] = field(default_factory=list)
    values: Packed | None = None
    left_behind: dict[str, list[tuple[str, Path, Any, Any]]] = field(default_factory=dict)
    """By reason: names, paths, keys, and the value if it is a number."""
    started_samplers: list[int] = field(default_factory=list)
    next_hook: int = 0


def data_of(call: Call) -> dict[str, Any]:
    return {"data": call.data, **{f"{name} data": loader for name, loader in call.val.items()}}


def request_notes(call: Call) -> list[int]:
    """What workers must know of the caller's objects that their copies do not say."""
    return samplers.started_in(call.data)


class _NotTheCallers(Exception):
    """A value refers to the Run, say, which ends with the call."""


class Sender:
    def __init__(self, state: TrainState, call: Call, world: World, plan: Plan, builds: bool, notes: list[int]) -> None:
        self._state, self._call, self._world, self._plan, self._builds = state, call, world, plan, builds
        self._in_place = plan.workers == "threads"
        self._roots, self._reply = roots_of(state, data_of(call), call.fn), Reply()
        self._tracker: Tracker | None = None
        self.trained = False
        if not self._in_place:
            samplers.mark_started(call.data, notes, state.epoch if attempt() else None)
            call.ending = self._ending
        if plan.answers_caller(world.local_rank, world.local_size):
            self._tracker = Tracker(state, self._roots, shared=self._in_place)
            if call.stage == "fit" and not self._in_place:
                rehearsal.rehearse(state, self._tracker.graph)
                call.after_first_step = lambda: rehearsal.check_sendable(state)

    @contextmanager
    def _ending(self) -> Iterator[None]:
        """Training is over. A rank whose callback raises now stays with the others, who may need its shards."""
        self.trained = True
        try:
            yield
        except Exception as error:
            self.note(error)

    def note(self, error: Exception) -> None:
        failure = Failure.of(self._world.rank, error)
        try:
            pack([failure])
        except Exception:
            failure = failure._replace(attributes=())
        self._reply.failure = self._reply.failure or failure

    def reply(self) -> Reply:
        reply, state = self._reply, self._state
        state.watch = None
        if self.trained and self._plan.cluster is not None:  # each node's caller raises it
            with suppress(Exception):
                failures = list(filter(None, self._world.all_gather_object(reply.failure)))
                reply.failure = reply.failure or next(iter(failures), None)
        if self._tracker is None:
            walk_model(graph := Graph(self._roots, state.module, hashes=False))
            reply.numbers = numbers_in(graph)
            return reply
        try:
            self._add_changes(self._tracker)
        except Exception as error:  # the weights matter more
            reply.edits, reply.values = [], None
            self._leave("unsendable", f"The attributes of your objects ({type(error).__name__}: {error})")
        if self._call.stage == "fit":
            self._add_state()
        reply.started_samplers, reply.next_hook = samplers.started_in(self._call.data), RemovableHandle.next_id
        return reply

    def _add_state(self) -> None:
        reply, state = self._reply, self._state
        if self._in_place and not self._builds:  # the user's objects are the caller's own
            self._call.outcome.state = to_device(state.state_dict(model=False, user=False), CPU)
            return
        reply.weights = to_device(state.model.weights(), CPU)
        try:
            saved = state.state_dict(user=not self._in_place)
            del saved["weights"]
            extras = {key: value for key, value in reply.weights.items() if not hasattr(value, "untyped_storage")}
            reply.weights |= dict.fromkeys(extras)  # a layer's extra state is any object
            saved = to_device({**saved, "extra weights": extras}, CPU)
            try:
                reply.state = pack([saved])
            except Exception as error:
                raise serialization_error("The state", saved, error) from error
        except Exception as error:
            reply.problem = Failure.of(self._world.rank, error)._replace(attributes=())

    def _leave(self, reason: str, name: str, change: Change | None = None) -> None:
        number = change.new if change and type(change.new) in (int, float) else None
        place = (change.node.path(), change.key) if change else ((), None)
        self._reply.left_behind.setdefault(reason, []).append((name, *place, number))

    def _add_changes(self, tracker: Tracker) -> None:
        edits: list[tuple[Change, Edit, Any]] = []
        for change, verdict in tracker.changes():
            node = change.node
            if verdict == "warn":
                self._leave("shards" if node.side == "shards" else "pieces", change.name(), change)
            elif verdict == "leave" or (not self._in_place and _is_left_out_of_pickle(change)):
                continue
            elif self._in_place:
                if node.path()[0][1] == "data" and not _is_sampler(node):
                    self._leave("threads", change.name())
            elif self._builds and node.path()[0][1] in STATES:
                self._keep_for_built(change)
            else:
                edits.append((change, *self._edit(change, verdict == "compare")))
                if attempt() and node.side == "callbacks" and _may_have_gaps(change):
                    self._leave("restarted", change.name())
        if not self._in_place:
            edits += self._held_objects(tracker.graph, [change.node for change, *_ in edits])
            self._pack(tracker.graph, edits)

    def _keep_for_built(self, change: Change) -> None:
        """The caller's model is built anew, if at all. The TrainState carries plain values to its layers."""
        layers = {id(layer): name for name, layer in self._state.model.layers()}
        if id(change.node.value) in layers and type(change.new) in ATOMS:
            self._state.layer_attributes[layers[id(change.node.value)], change.key] = change.new
        elif change.node.side == "model" and "_hooks" not in change.name():
            self._leave("built", change.name())

    def _edit(self, change: Change, compare: bool) -> tuple[Edit, Any]:
        node, value, kept = change.node, change.new, 0
        if node.part == "array":
            value = node.value.detach() if hasattr(node.value, "detach") else node.value.view()
            value = value, getattr(node.value, "requires_grad", False)
        elif node.part == "generator":
            value = fingerprints.generator_state(node.value)
        elif node.part == "pickle":
            value = _Reduced(node.value)
        elif node.part == "sequence":
            pairs = zip(change.old, value, strict=False)
            kept = next((i for i, (a, b) in enumerate(pairs) if a is not b), min(len(change.old), len(value)))
            value = value[kept:]
        return Edit(change.name(), node.path(), node.part, change.key, kept, compare), value

    def _held_objects(self, graph: Graph, changed: list[Node]) -> list[tuple[Change, Edit, Any]]:
        """`load_state_dict` may replace an attribute with a copy. These edits put the caller's own object back."""
        state, touched = self._state, {id(each.value) for node in changed for each in node.ancestry()}
        schedulers = [] if self._builds else list(map(bare, state.schedules.values()))
        edits = []
        for owner in (*state.callbacks().values(), *(state.config.stateful or {}).values(), *schedulers):
            node = graph.known.get(id(owner))
            if node is None or node.part != "attributes" or isinstance(owner, nn.Module):
                continue
            for key, value in attributes(owner).items():
                held = graph.known.get(id(value))
                is_whole = held and (id(value) in touched or held.part in ("mapping", "sequence", "set", "array"))
                if is_whole and node.before.get(key) is value:
                    change = Change(node, key, value, value)
                    edits.append((change, Edit(change.name(), node.path(), "attributes", key), value))
        return edits

    def _pack(self, graph: Graph, edits: list[tuple[Change, Edit, Any]]) -> None:
        known = dict(graph.known)
        for change, *_ in edits:  # the items of a long container, which need not travel because they moved
            if change.node.part in ("sequence", "mapping"):
                is_mapping = change.node.part == "mapping"
                for index, item in enumerate(change.old.values() if is_mapping else change.old):
                    if type(item) not in ATOMS and type(item) is not tuple and id(item) not in known:
                        link: Any = ("position" if is_mapping else "item", index)
                        known[id(item)] = Node(item, "fixed", change.node, (link,), "", change.node.side)

        def refer(value: Any) -> Any:
            if (node := known.get(id(value))) is None:
                if type(value).__name__ in ("Run", "Engine", "World") and is_abreasts(value):
                    raise _NotTheCallers
                return None
            path = node.path()
            if self._builds and path[0][1] in STATES:
                if isinstance(value, type) or type(value) is FunctionType:
                    return None
                raise _NotTheCallers
            return path

        def goes(change: Change, value: Any) -> bool:
            try:
                pack([value], refer)
            except _NotTheCallers:
                return False
            except Exception:
                spent = isinstance(value, io.IOBase) and value.closed
                if not spent and change.node.side in WHOLE_RUN and not change.name().endswith("._iterator"):
                    self._leave("unsendable", change.name())
                return False
            return True

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of what will not be picklable in a later Python
            try:
                values = pack([value for *_, value in edits], refer)
            except Exception:
                edits = [each for each in edits if goes(each[0], each[2])]
                values = pack([value for *_, value in edits], refer)
        self._reply.edits, self._reply.values = [edit for _, edit, _ in edits], values


class _Reduced:
    """Arrives as a copy of the object, although the object itself would arrive as a reference."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> Any:
        return pickle.loads, (pickle.dumps(self._value, 5),)


def _is_left_out_of_pickle(change: Change) -> bool:
    """An attribute that its owner's `__getstate__` drops, such as a file, belongs to one process."""
    owner = change.node.value
    method = getattr(type(owner), "__getstate__", None)
    if change.node.part != "attributes" or change.new is Absent or change.key == "__class__" or isinstance(owner, type):
        return False
    if method in (None, getattr(object, "__getstate__", None)):
        return False
    with suppress(Exception):
        saved = owner.__getstate__()
        return isinstance(saved, Mapping) and saved.get(change.key) is None and change.new is not None
    return False


def _is_sampler(node: Node) -> bool:
    return any("sampler" in each.label for each in node.ancestry())


def _may_have_gaps(change: Change) -> bool:
    """Whether it is a callback's list or count that no checkpoint holds."""
    root = list(change.node.ancestry())[-1]
    grown = change.node.part in ("sequence", "array") or (type(change.old) is int and type(change.new) is int)
    return grown and root.links[0][1] == "callbacks" and not hasattr(root.value, "state_dict")
