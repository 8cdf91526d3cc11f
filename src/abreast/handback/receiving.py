"""The caller's side of the hand-back. It takes all of a reply or none of it."""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from abreast import _torch
from abreast.call import Call
from abreast.collector import collector_paused
from abreast.data import samplers
from abreast.errors import AbreastWarning, SetupError
from abreast.handback import fingerprints, tensors
from abreast.handback.changes import Absent, roots_of
from abreast.handback.graph import HASHED, Path, attributes, contents, follow, is_abreasts, write
from abreast.handback.packing import move, unpack
from abreast.handback.sending import Edit, Reply, data_of
from abreast.handback.undo import Undo
from abreast.launcher import Plan
from abreast.launcher.failures import Failure, cause_among
from abreast.optim.schedules import bare
from abreast.placement import CPU, overwrite, swap_in
from abreast.rng import set_generator_state
from abreast.state import TrainState, takeover

MOST_NAMES = 6
WARNINGS = {
    "pieces": (
        "The step or the loading of samples changed {}. Each rank does that for its own pieces only, so yours is not "
        "what one process would leave. Report values through `Output.logs`, `metrics=` or `predict`, or keep them in "
        "a buffer of the model. If rank 0's value will do, pass an object that holds it in `stateful=`."
    ),
    "unmerged": (
        "The ranks have written different values to {}, which were not merged, so yours is not what one process would "
        "leave. Evaluation merges only buffers, and only if its first batch writes to one. Write to the buffer in "
        "every batch, if only its own value."
    ),
    "shards": (
        "Reading the sharded data changed {}. Each rank has its own, so yours is as it was, and another call starts "
        "from there. Compute it in the data's `set_epoch`, or use `stateful=` if rank 0's value does for all."
    ),
    "unsendable": (
        "{} changed in the workers but cannot be brought back. Pass the object in `stateful=`, with a `state_dict` "
        "that holds what matters. Set a handle to None when you have closed it."
    ),
    "built": (
        "{} changed in the workers but is not brought back, since the model is built by a function. Keep the value "
        "in a buffer, or pass the model itself."
    ),
    "restarted": (
        "The workers were restarted from a checkpoint, which does not hold {}, so yours lacks the steps before it. "
        "Give the callback `state_dict` and `load_state_dict`, or pass the object in `stateful=`."
    ),
}


@collector_paused()
def receive(state: TrainState, call: Call, plan: Plan, replies: Sequence[Reply]) -> Exception | None:
    """Returns the error of an `on_fit_end` or `teardown`, for the caller to raise once the run is closed."""
    reply, roots = replies[0], roots_of(state, data_of(call), call.fn)
    if reply.problem is not None:
        raise _rescued(state, call, reply, reply.problem)
    try:
        saved = {}
        if reply.state is not None and reply.weights is not None:
            saved = next(unpack(reply.state))
            saved["weights"] = reply.weights | saved.pop("extra weights")
            reply.weights = saved["weights"] | saved.get("omitted", {})
        edits = _resolved(reply, state, roots, plan, [each.numbers for each in replies[1:]])
        if saved or edits:
            _take(state, roots, saved, edits)
        if call.stage != "fit":
            _take_writes(state, replies, edits)
    except Exception as error:
        raise _rescued(state, call, reply, Failure.of(0, error)) from error
    samplers.mark_started(call.data, reply.started_samplers)
    RemovableHandle.next_id = max(RemovableHandle.next_id, reply.next_hook)  # or a new hook replaces one that came back
    _warn(reply, roots, plan.workers == "threads")
    failures = [each.failure for each in replies if each.failure]
    return cause_among(failures).error() if failures else None


def _resolved(
    reply: Reply, state: TrainState, roots: Mapping[str, Any], plan: Plan, numbers: list[dict[str, Any]]
) -> list[tuple[Any, Edit, Any]]:
    """Each edit with the object that it is for and its value. Nothing is changed yet."""
    if reply.values is None:
        return []
    lost: list[Path] = []

    def resolve(path: Path) -> Any:
        try:
            return follow(roots, path)
        except (LookupError, AttributeError, TypeError, ValueError):  # the worker's copy made it when it was unpickled
            lost.append(path)
            return None

    def leave(reason: str, edit: Edit) -> None:
        reply.left_behind.setdefault(reason, []).append((edit.name, (), None, None))

    # A tensor stays on its accelerator, as after the same call in this process, unless it is now the model's.
    ends = [0, *reply.values.ends]
    split = ends[sum(edit.of_model for edit in reply.edits)]
    home = next(state.module.parameters(), torch.empty(0)).device if state.attached and split else CPU
    move(reply.values, range(split), home)
    move(reply.values, range(split, ends[-1]), plan.devices[0])
    edits, values = [], unpack(reply.values, resolve)
    for index, edit in enumerate(reply.edits):
        lost.clear()
        target = resolve(edit.path)
        try:
            value = next(values)
        except Exception:  # the rest may refer to this one
            for each in reply.edits[index:]:
                leave("unsendable", each)
            break
        if target is None:
            continue
        if lost or (edit.part == "pickle" and not _can_take(target)):
            leave("unsendable", edit)
        elif edit.compare and any(each.get(edit.name, value) != value for each in numbers):
            leave("pieces", edit)
        else:
            kept = contents(target, "sequence")[: edit.kept] if edit.kept else None
            edits.append((target, edit, [*kept, *value] if kept else value))
    return edits


def _take(state: TrainState, roots: Mapping[str, Any], saved: dict[str, Any], edits: list[Any]) -> None:
    """What may fail comes first, and is undone if it does. Tensors are overwritten last."""
    with closing(Undo(state, roots)) as undo:
        owners = [*state.stateful_callbacks().values(), *(state.config.stateful or {}).values()] if saved else []
        owners += map(bare, state.schedules.values()) if saved and state.attached else []
        undo.keep_values(undo.arrays_of(owner for owner in owners if not is_abreasts(owner)))
        if saved and state.attached and takeover.loads_in_its_own_way(state):
            undo.keep_values(undo.model_tensors)
        for callback in filter(is_abreasts, owners):
            undo.note(callback, "attributes")
        last: list[Callable[[], None]] = []
        try:
            with takeover.keeping_progress_on_error(state):
                for target, edit, value in edits:  # `load_state_dict` may need what a callback's `setup` has made
                    if saved and edit.part == "attributes" and attributes(target).get(edit.key) is None:
                        _apply(target, edit, value, undo)
                takeover.load_users_state(state, saved)
                for target, edit, value in edits:
                    if edit.part in HASHED:
                        last.append(partial(_overwrite, target, edit, value))
                    elif edit.part == "fixed":
                        saved.get("transient layer attributes", {})[edit.key] = value
                    else:
                        _apply(target, edit, value, undo)
                if saved:
                    takeover.take_over(state, saved, users=False)
        except BaseException:
            undo.restore()
            raise
    for finish in last:
        finish()


def _take_writes(state: TrainState, replies: Sequence[Reply], edits: list[tuple[Any, Edit, Any]]) -> None:
    """What `evaluate` or `predict` has changed in the model, where no `state_dict` brings it."""
    reply, apart = replies[0], tensors.unmerged([each.digests for each in replies])
    for prefix, name in sorted(apart & reply.saved):
        reply.left_behind.setdefault("unmerged", []).append((f"model.{prefix}{name}", (), None, None))
    attributes = {edit.key: value for _, edit, value in edits if edit.part == "fixed"}
    takeover.take_writes(
        state, attributes | {place: write for place, write in reply.writes.items() if place not in apart}
    )


def _apply(target: Any, edit: Edit, value: Any, undo: Undo) -> None:
    keys = [edit.key]
    undo.note(target, edit.part, keys)
    if edit.key is not None:
        wanted = {**contents(target, edit.part, keys), edit.key: value}
        value = {key: item for key, item in wanted.items() if item is not Absent}
    write(target, edit.part, value, keys)


def _can_take(target: Any) -> bool:
    """Whether a library's object can be given another's state in place."""
    return hasattr(type(target), "__setstate__") or hasattr(target, "typecode") or isinstance(target, bytearray)


@torch.no_grad()
def _overwrite(target: Any, edit: Edit, value: Any) -> None:
    try:
        if edit.part == "generator":
            set_generator_state(target, value)
        elif edit.part == "pickle" and hasattr(type(target), "__setstate__"):
            target.__setstate__(value.__reduce_ex__(4)[2])
            if fingerprints.of_pickle(target) != fingerprints.of_pickle(value):
                raise ValueError("Some of its state goes to its constructor.")
        elif edit.part == "pickle":
            target[:] = value
        elif isinstance(target, np.ndarray):
            target[...] = value[0]
        else:
            _overwrite_tensor(target, *value)
    except Exception:  # too late to undo, and the rest is right
        text = WARNINGS["unsendable"].format(edit.name)
        warnings.warn(text, AbreastWarning, stacklevel=2)


def _overwrite_tensor(target: Tensor, value: Tensor, requires_grad: bool) -> None:
    if is_lazy(target):
        target.materialize(value.shape, value.device, value.dtype)  # type: ignore[attr-defined]
    if (target.shape, target.dtype, target.device) == (value.shape, value.dtype, value.device):
        overwrite(target, value)
    elif _torch.can_assign_data(target, value):
        target.data = value
    else:
        swap_in(target, value)
    if target.requires_grad != requires_grad:
        target.requires_grad_(requires_grad)


def _warn(reply: Reply, roots: Mapping[str, Any], in_place: bool) -> None:
    for reason, entries in reply.left_behind.items():
        names = list(dict.fromkeys(entry[0] for entry in entries if in_place or not _came_back(roots, *entry[1:])))
        if names:
            more = f" and {len(names) - MOST_NAMES} more" if len(names) > MOST_NAMES else ""
            text = WARNINGS[reason].format(", ".join(names[:MOST_NAMES]) + more)
            warnings.warn(text, AbreastWarning, stacklevel=6)


def _came_back(roots: Mapping[str, Any], path: Path, key: Any, number: Any) -> bool:
    """Whether some `load_state_dict` has set it."""
    with suppress(LookupError, AttributeError, TypeError):
        holder = follow(roots, path)
        return number is not None and (holder if type(holder) is dict else attributes(holder))[key] == number
    return False


def _rescued(state: TrainState, call: Call, reply: Reply, failure: Failure) -> Exception:
    """The error of a failed hand-back, which says where the training is."""
    cause, _, trace = failure.text.partition("\n\nOn rank ")
    where = ""
    if call.stage == "fit" and state.config.run_dir is not None and not call.outcome.failed_save:
        where = f" The training is in the checkpoints of {state.config.run_dir}: go on with fit(resume=True)."
    if reply.weights is not None and reply.on_disk:  # they may not fit in memory, so only if nothing else has them
        reply.weights = None if where else reply.weights | {key: each.full() for key, each in reply.on_disk.items()}
    if reply.weights is not None:
        where += " The trained weights are in this error's `weights`"
        if state.config.run_dir is None or call.outcome.failed_save:
            with suppress(Exception):
                file = os.path.join(tempfile.mkdtemp(prefix="abreast-weights-"), "weights.pt")
                torch.save(reply.weights, file)
                where += f", and for `torch.load` in {file}"
        where += "."
    text = (
        f"The workers' result could not be handed back: {cause.partition(' raised ')[2].rstrip('.')}. Your objects and "
        f"the Trainer are as they were before the call.{where}"
    )
    if reply.problem is not None:
        text += f"\n\nOn rank {trace}"
    error = failure._replace(text=text, kinds=failure.kinds or [SetupError]).error()
    vars(error)["weights"] = reply.weights
    return error
