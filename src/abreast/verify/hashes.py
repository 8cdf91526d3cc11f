"""For `bitwise=True`: the user's own run, in its own precision, with a hash of everything after each step."""

from __future__ import annotations

import copy
import dataclasses
import hashlib
import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abreast import comm, tree
from abreast.comm import World
from abreast.engine import Engine
from abreast.errors import AbreastWarning
from abreast.optim.gradients import parameters_of
from abreast.rng import preserved
from abreast.state import TrainState
from abreast.strategies import resolve
from abreast.verify.copies import Originals
from abreast.verify.verdict import Cause, Verdict, paragraphs

Hashes = dict[tuple[str, str], str]
"""By kind, such as "the weight or buffer", and name."""


class Hashed(NamedTuple):
    steps: dict[int, Hashes]
    halfway: dict[str, Any]
    """What a checkpoint would hold."""


def run_hashed(parts: Mapping[str, Any], world: World, resume: Mapping[str, Any] | None = None) -> Hashed:
    found = Hashed({}, {})
    with (
        Originals(parts, world.device, expendable=False).copy() as own,
        preserved(world.device),
        torch.enable_grad(),
        comm.using(world),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore", AbreastWarning)  # the verdict says it better
        state = TrainState(own["options"])
        state.attach(own["model"], own["optimizer"], own["scheduler"])
        state.arithmetic, objects = own["arithmetic"], state.config.stateful or {}
        with closing(Engine.from_state(state, resolve(state.config.strategy), world)) as engine:
            if resume:
                engine.load_state_dict(resume["engine"])
                for name, value in objects.items():
                    value.load_state_dict(resume["objects"][name])
            while True:
                for batch in engine.batches(own["data"]):
                    result = engine.update(batch)
                    values = _values(engine, {"loss": result.loss, **result.logs})
                    found.steps[engine.step] = {key: _hash(value) for key, value in values}
                    if engine.step == own["steps"]:
                        return found
                    if engine.step == own["steps"] // 2 and world.size == 1:
                        saved = {name: value.state_dict() for name, value in objects.items()}
                        found.halfway.update(copy.deepcopy({"engine": engine.state_dict(), "objects": saved}))


def _values(engine: Engine, logs: Mapping[str, float]) -> Iterator[tuple[tuple[str, str], Any]]:
    """In the order in which a step makes them."""
    yield ("the logged value", "loss"), logs["loss"]
    yield from ((("the gradient of", name), value) for name, value in _gradients(engine).items())
    yield from ((("the logged value", name), logs[name]) for name in sorted(logs))
    yield from ((("the weight or buffer", name), tree.tensors(value)) for name, value in engine.weights().items())
    for name, parameter in engine.named_parameters().items():
        states = [optimizer.state.get(parameter) for optimizer in engine.optimizers.values()]
        yield ("the optimizer's state of", name), tree.tensors(states)


def _gradients(engine: Engine) -> dict[str, list[Tensor]]:
    """A parameter that no optimizer holds keeps its rank's own gradient, and so may one of another task."""
    if len(engine.state.tasks) > 1:
        return {}
    held = {id(p) for optimizer in engine.optimizers.values() for p in parameters_of(optimizer)}
    return {name: [p.grad] for name, p in engine.named_parameters().items() if id(p) in held and p.grad is not None}


def _hash(value: float | list[Tensor]) -> str:
    digest = hashlib.sha256(b"" if isinstance(value, list) else repr(value).encode())
    for tensor in value if isinstance(value, list) else ():
        flat = tensor.detach().cpu().to_dense().resolve_conj().resolve_neg().reshape(-1)
        digest.update(flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def with_hashes(verdict: Verdict, one: Hashed, several: Hashed, resumed: Hashed) -> Verdict:
    """The verdict, with what the hashes add. `resumed` went on from one process's state, on several."""
    count = verdict.processes
    sides = {f"on 1 process and on {count}": several, f"after a resume from 1 process on {count}": resumed}
    for side, other in sides.items():
        for step, theirs in other.steps.items():
            ours = one.steps[step]
            for kind, name in (key for key in ours | theirs if ours.get(key) != theirs.get(key)):
                seen = f"The bits differ {side}, first in step {step}: {kind} {name!r} has another hash."
                if not verdict.agree or "resume" in verdict.causes:  # which says why
                    return dataclasses.replace(verdict, report=f"{verdict.report}\n{paragraphs(seen)}")
                report = paragraphs(seen, f"Likely cause: {Cause('bits').explained()}", "In float64:")
                return dataclasses.replace(
                    verdict,
                    agree=False,
                    step=step,
                    layer=name.rpartition(".")[0] or None,
                    cause="bits",
                    causes=("bits", *verdict.causes),
                    report=f"{report}\n{verdict.report}",
                )
    last = sorted(one.steps[max(one.steps)].items())
    digest = hashlib.sha256(repr(last).encode()).hexdigest()[:16]
    also = ", also after a resume" if resumed.steps else ""
    same = f"In the Trainer's own precision the bits are the same on 1 process and on {count}{also}: hash {digest}."
    return dataclasses.replace(verdict, report=f"{verdict.report}\n{paragraphs(same)}")
