"""A worker's side of the hand-back."""

from __future__ import annotations

import copy
import io
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from abreast.call import Call
from abreast.checkpoint.stored import TensorShards
from abreast.collector import collector_paused
from abreast.comm import World
from abreast.data import samplers
from abreast.data.transfer import to_device
from abreast.engine import Engine
from abreast.handback import rehearsal, tensors
from abreast.handback.changes import (
    LONG,
    WHOLE_RUN,
    Absent,
    Change,
    Tracker,
    Verdict,
    is_plain,
    numbers_in,
    roots_of,
    walk_model,
)
from abreast.handback.graph import ATOMS, Graph, Node, Part, Path, attributes
from abreast.handback.packing import Packed, pack
from abreast.hugging_face import is_from
from abreast.launcher import Plan, attempt
from abreast.launcher.failures import Failure
from abreast.launcher.serialization.diagnosis import serialization_error
from abreast.optim.gradients import is_dtensor
from abreast.optim.schedules import bare
from abreast.placement import CPU
from abreast.rng import generator_state
from abreast.run import Run
from abreast.state import TrainState, saving
from abreast.state.live import Place
from abreast.state.takeover import Write

STATES = ("model", "optimizers", "schedulers")
"""The roots that a builder function makes anew in each process."""


class Edit(NamedTuple):
    """One change to make in the caller. Its new value is pickled apart."""

    name: str
    path: Path
    part: Part
    """With "fixed", `key` is a layer of a built model and its attribute."""
    key: Any
    kept: int = 0
    """How many of a sequence's first items stay."""
    compare: bool = False
    """Whether it is a number that comes back only if all ranks have the same."""

    @property
    def of_model(self) -> bool:
        return self.path[:1] == (("item", "model"),)


class Pending(NamedTuple):
    change: Change
    edit: Edit
    value: Any


@dataclass
class Reply:
    """What a rank answers. All but the caller's first rank fill in only `numbers`, `digests` and `failure`."""

    numbers: dict[str, Any] = field(default_factory=dict)
    digests: tensors.Digests = field(default_factory=dict)
    """Of the model's tensors, after `evaluate` or `predict`."""
    saved: set[Place] = field(default_factory=set)
    """Which of them are parameters or persistent buffers."""
    writes: dict[Place, Write] = field(default_factory=dict)
    """Those that the call has changed."""
    failure: Failure | None = None
    """Raised by `on_fit_end` or `teardown`, and raised in the caller once it has the result."""
    weights: dict[str, Any] | None = None
    on_disk: dict[str, TensorShards] = field(default_factory=dict)
    """The weights that "fsdp" has left there, by key. The caller reads these only to rescue them."""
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
        self._writes: tensors.TensorWrites | None = None
        self.trained = False
        if not self._in_place:
            samplers.mark_started(call.data, notes, state.epoch if attempt() else None)
            call.ending = self._ending
        if plan.answers_caller(world.local_rank, world.local_size):
            self._tracker = Tracker(state, self._roots, shared=self._in_place)
            if call.stage != "fit" and (builds or not self._in_place):
                self._writes = tensors.TensorWrites(state)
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

    @collector_paused()
    def reply(self) -> Reply:
        reply, state = self._reply, self._state
        state.watch = None
        if self.trained and self._plan.cluster is not None:  # each node's caller raises it
            with suppress(Exception):
                failures = list(filter(None, self._world.all_gather_object(reply.failure)))
                reply.failure = reply.failure or next(iter(failures), None)
        if self._call.stage != "fit":
            reply.digests = tensors.digests(state.model)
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
        else:
            reply.saved = tensors.saved_places(state.model)
            reply.writes = self._writes.find(reply.digests) if self._writes else {}
        reply.started_samplers, reply.next_hook = samplers.started_in(self._call.data), RemovableHandle.next_id
        return reply

    def _add_state(self) -> None:
        reply, state = self._reply, self._state
        if self._in_place and not self._builds:  # the user's objects are the caller's own
            self._call.outcome.state = to_device(saving.state_dict(state, model=False, user=False), CPU)
            return
        ties = {key: state.on_disk[first] for key, first in state.model.ties().items() if first in state.on_disk}
        reply.on_disk = state.on_disk | ties
        try:
            saved = to_device(saving.state_dict(state, user=not self._in_place), CPU)
            reply.weights = saved.pop("weights")
            extras = {key: value for key, value in reply.weights.items() if not isinstance(value, Tensor)}
            reply.weights.update(dict.fromkeys(extras))  # a layer's extra state is any object
            try:
                reply.state = pack([{**saved, "extra weights": extras}])
            except Exception as error:
                raise serialization_error("The state", {**saved, "weights": extras}, error) from error
        except Exception as error:
            reply.problem = Failure.of(self._world.rank, error)._replace(attributes=())
            everything = state.model.omitted({})
            reply.weights = {key: value.detach().cpu() for key, value in everything.items() if not value.is_meta}

    def _leave(self, reason: str, name: str, change: Change | None = None) -> None:
        number = change.new if change and type(change.new) in (int, float) else None
        path, key = (change.node.path(), change.key) if change else ((), None)
        self._reply.left_behind.setdefault(reason, []).append((name, path, key, number))

    def _add_changes(self, tracker: Tracker) -> None:
        changes, edits = tracker.changes(), list[Pending]()
        for change, verdict in changes:
            node = change.node
            if verdict == "warn":
                self._leave("shards" if node.side == "shards" else "pieces", change.name(), change)
            elif verdict == "leave":
                continue
            elif self._builds and node.path()[0][1] in STATES:
                edits += self._edit_of_built(change, verdict == "compare")
            elif not self._in_place and not _is_left_out_of_pickle(change):
                edits.append(self._edit(change, verdict == "compare"))
                if attempt() and node.side == "callbacks" and _may_have_gaps(change):
                    self._leave("restarted", change.name())
        edits.sort(key=lambda each: not each.edit.of_model)  # so that a tensor which the model holds goes with it
        refer = self._referring(tracker.known(), edits)
        try:
            self._reply.values = pack(self._values(tracker.graph, changes, edits), refer)
        except Exception:
            edits = [each for each in edits if self._can_go(each, refer)]
            self._reply.values = pack(self._values(tracker.graph, changes, edits), refer)

    def _values(self, graph: Graph, changes: list[tuple[Change, Verdict]], edits: list[Pending]) -> list[Any]:
        sent = {id(each.change) for each in edits if each.edit.part != "pickle"}
        unsent = [change.node for change, _ in changes if id(change) not in sent]
        edits = edits if self._in_place else [*edits, *self._held_objects(graph, edits, unsent)]
        self._reply.edits = [each.edit for each in edits]
        return [each.value for each in edits]

    def _edit_of_built(self, change: Change, compare: bool) -> list[Pending]:
        """The caller's model is built anew, if at all. The TrainState carries plain values to its layers."""
        layers = {id(layer): name for name, layer in self._state.model.layers()}
        if id(change.node.value) in layers and is_plain(change.new) and change.new is not Absent:
            key = layers[id(change.node.value)], change.key
            return [Pending(change, Edit(change.name(), (), "fixed", key, compare=compare), copy.deepcopy(change.new))]
        if change.key == "problem_type" and is_from("transformers", change.node.value):  # a classifier infers it anew
            return []
        if (change.node.side == "model" and "_hooks" not in change.name()) or _is_optimizers_own(change):
            self._leave("built", change.name())
        return []

    def _edit(self, change: Change, compare: bool) -> Pending:
        node, value, kept = change.node, change.new, 0
        if node.part == "array":
            value = node.value.detach() if hasattr(node.value, "detach") else node.value.view()
            value = value, getattr(node.value, "requires_grad", False)
        elif node.part == "generator":
            value = generator_state(node.value)
        elif node.part == "pickle":
            value = _Reduced(node.value)
        elif node.part == "sequence":
            pairs = zip(change.old, value, strict=False)
            kept = next((i for i, (a, b) in enumerate(pairs) if a is not b), min(len(change.old), len(value)))
            value = value[kept:]
        return Pending(change, Edit(change.name(), node.path(), node.part, change.key, kept, compare), value)

    def _held_objects(self, graph: Graph, edits: list[Pending], unsent: list[Node]) -> Iterator[Pending]:
        """`load_state_dict` may replace an attribute with a copy. These edits put the caller's own object back."""
        state, touched = self._state, {id(node.value) for each in edits for node in each.change.node.ancestry()}
        stale = {id(node.value) for each in unsent for node in each.ancestry()}
        schedulers = [] if self._builds else list(map(bare, state.schedules.values()))
        for owner in (*state.stateful_callbacks().values(), *(state.config.stateful or {}).values(), *schedulers):
            node = graph.known.get(id(owner))
            if node is None or node.part != "attributes" or isinstance(owner, nn.Module):
                continue
            for key, value in attributes(owner).items():
                if (held := graph.known.get(id(value))) is None or id(value) in stale:
                    continue
                unchanged = held.part == "array" or (held.part in ("mapping", "sequence", "set") and len(value) <= LONG)
                if (unchanged or id(value) in touched) and node.before.get(key) is value:
                    change = Change(node, key, value, value)
                    yield Pending(change, Edit(change.name(), node.path(), "attributes", key), value)

    def _referring(self, known: dict[int, Node], edits: list[Pending]) -> Callable[[Any], Any]:
        """The function that gives the path of an object which the caller has."""
        for change, *_ in edits:  # the items of a long container, which need not travel because they moved
            if change.node.part in ("sequence", "mapping"):
                is_mapping = change.node.part == "mapping"
                for index, item in enumerate(change.old.values() if is_mapping else change.old):
                    if type(item) not in ATOMS and type(item) is not tuple and id(item) not in known:
                        link: Any = ("position" if is_mapping else "item", index)
                        known[id(item)] = Node(item, "fixed", change.node, (link,), "", change.node.side)

        def refer(value: Any) -> Any:
            if (node := known.get(id(value))) is None:
                if type(value) in (Run, Engine) or issubclass(type(value), World):
                    raise _NotTheCallers(value)
                if issubclass(type(value), Tensor) and is_dtensor(value):
                    raise TypeError("A rank has only its shard.")
                return None
            path = node.path()
            if self._builds and path[0][1] in STATES:
                if isinstance(value, (type, FunctionType)):
                    return None
                raise _NotTheCallers(value)
            return path

        return refer

    def _can_go(self, pending: Pending, refer: Callable[[Any], Any]) -> bool:
        change, edit, value = pending
        try:
            pack([value], refer)
        except _NotTheCallers as error:
            if error.args[0] is not value and error.args[0] is not getattr(value, "__self__", None):  # it holds more
                self._leave("unsendable", edit.name)
            return False
        except Exception:
            spent = (isinstance(value, io.IOBase) and value.closed) or change.key == "_iterator"  # a loader's
            spent |= type(value).__module__.partition(".")[0] in ("_csv", "tqdm")  # they only write
            if not spent and (change.node.side in WHOLE_RUN or change.key is not None):
                self._leave("unsendable", edit.name)
            return False
        return True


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


def _may_have_gaps(change: Change) -> bool:
    """Whether it is a list or count, of a callback or an optimizer, that no checkpoint holds."""
    root = list(change.node.ancestry())[-1]
    grown = change.node.part in ("sequence", "array") or (type(change.old) is int and type(change.new) is int)
    if root.links[0][1] in ("optimizers", "hooks"):
        return grown and (root.links[0][1] == "hooks" or _is_optimizers_own(change))
    return grown and root.links[0][1] == "callbacks" and not hasattr(root.value, "state_dict")


def _is_optimizers_own(change: Change) -> bool:
    """Whether it is an optimizer's list or object, which torch's `state_dict` leaves out."""
    root = list(change.node.ancestry())[-1]
    if root.links[0][1] != "optimizers" or change.node is root or change.node.label.endswith("_hooks"):
        return False
    is_plain_tensor = change.node.parent is root and isinstance(change.node.value, Tensor)
    return not is_plain_tensor and type(root.value).state_dict is Optimizer.state_dict
