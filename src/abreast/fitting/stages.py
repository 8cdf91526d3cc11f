"""One call of the Trainer as a rank runs it, in a worker or in the calling process."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from abreast import comm
from abreast.callbacks.base import Callback
from abreast.callbacks.stopping import EarlyStopping
from abreast.callbacks.timing import Timing
from abreast.checkpoint.folder import RunFolder
from abreast.comm import World
from abreast.data.transfer import to_device
from abreast.engine import Engine
from abreast.errors import CheckpointError
from abreast.fitting import handing
from abreast.fitting.building import Given
from abreast.fitting.keeping import states_of
from abreast.fitting.loop import Goal, Loop
from abreast.fitting.run import Deliver, Run
from abreast.launcher import attempt, catching_signals, to_caller
from abreast.rng import preserved
from abreast.strategies.placing import uncast_afterwards
from abreast.update.recipe import Recipe
from abreast.update.rig import CPU


@dataclass
class Outcome:
    value: Any = None
    memory: dict[str, Any] | None = None
    signal: int = 0
    failed_save: CheckpointError | None = None
    """Raised in the caller once it has the weights, so that a full disk loses nothing."""
    packed: dict[str, Any] = field(default_factory=dict)


@dataclass
class Call:
    stage: str
    seed: int
    """For a run that was given none."""
    memory: dict[str, Any] | None
    """Where the Trainer's last `fit` ended."""
    run_dir: Path | None
    plan: str = ""
    goal: Goal | None = None
    resume: bool = False
    listening: bool = False
    """Whether a logger or the progress display wants records."""
    alike: bool = False
    """Whether all ranks get their objects from this one caller."""
    threads: int = 0
    """How many ranks are threads of the caller, of which a node may have several."""
    outcome: Outcome = field(default_factory=Outcome)
    """After a failure in the calling process itself, it still says how far the run came."""


def run_in_worker(parts: dict[str, Any]) -> Outcome | None:
    world, call, settings = comm.current(), parts["call"], parts["settings"]
    assert world is not None
    with comm.taking_turns(world):  # threads share the generators from which a model is built
        recipe = Given(parts["model"], parts["optimizer"], parts["scheduler"]).built(call.seed).recipe(settings)
    answers = world.local_rank % (call.threads or world.local_size) == 0
    recipe.job.alike = call.alike
    recipe.job.wanted = call.stage == "fit" and answers
    if parts["trained so far"]:
        handing.unpack(recipe, parts["trained so far"])
    outcome, data = call.outcome, (parts["data"], parts["validation data"] if call.stage == "fit" else parts["fn"])
    run_stage(call, recipe, world, parts["callbacks"], parts["stateful"], data, to_caller)
    if not answers:
        return None
    if call.stage == "fit":
        outcome.packed = handing.pack(recipe) | to_device(states_of(parts["callbacks"], parts["stateful"]), CPU)
    return outcome


def run_stage(
    call: Call,
    recipe: Recipe,
    world: World,
    callbacks: Sequence[Callback],
    stateful: Mapping[str, Any],
    data: Any,
    deliver: Deliver | None,
) -> None:
    with ExitStack() as stack:
        stack.enter_context(comm.using(world))
        stack.enter_context(preserved(world.device))
        if call.stage != "fit" and recipe.settings.formats.stored:
            stack.enter_context(uncast_afterwards(recipe.model.module, recipe.optimizers.values()))
        engine = Engine._of(recipe, world, call.seed)
        stack.callback(engine.close)
        listening = call.listening if world.size == 1 else world.broadcast_object(call.listening)
        timing = [Timing()] if listening else []
        run = Run(engine, [*callbacks, *timing], stateful, call.run_dir, deliver if listening else None)
        stack.callback(run._flush)
        if call.memory:
            engine._load_progress(call.memory["engine"], strict=False)
            run._recall(call.memory)
        stack.callback(run._fire, "teardown", call.stage)
        run._fire("setup", call.stage)
        if call.stage == "fit":
            with catching_signals() as run._signals:
                _fit(call, run, data[0], data[1])
        else:
            call.outcome.value = engine.evaluate(data[0]) if call.stage == "evaluate" else engine.predict(*data)


def _fit(call: Call, run: Run, train: Any, val: dict[str, Any]) -> None:
    engine, goal, outcome = run.engine, call.goal, call.outcome
    assert goal is not None
    snapshot = RunFolder(call.run_dir).newest(run.world) if call.run_dir and (call.resume or attempt()) else None
    if snapshot is not None and call.memory and call.memory["as asked"] and snapshot["step"] == run.step:
        snapshot = None  # the caller's objects are this checkpoint, with whatever the script has changed since
    overruled = False
    if resumed := snapshot is not None:
        scripts = _choices(engine)
        run._restore(snapshot)
        overruled = _choices(engine) != scripts
        del snapshot
    loop = Loop(run, train, val, goal)
    with _remembering(run, goal, outcome):
        if loop.reached():
            run.world.warn(
                f"The run has already done {run.step} steps and {run.epoch} epochs, so there is nothing to train. "
                "`epochs` and `steps` are totals for the run: raise them to go on."
            )
            for stopper in run._callbacks:
                if isinstance(stopper, EarlyStopping):
                    stopper._restore(run)  # so that this call ends with the same weights as the one that trained
            return
        run.emit(
            "start",
            plan=call.plan,
            devices=run.world.size,
            epochs=goal.epochs,
            steps=goal.steps,
            batches=loop.length,
            batch=engine.batch,
            seed=engine._rig.seed,
            resumed=resumed,
            run_dir=call.run_dir and str(call.run_dir),
        )
        if resumed:
            note = " The checkpoint's learning rates and frozen layers replace the script's." if overruled else ""
            run.emit("event", name="resume", message=f"Resumed from step {run.step}.{note}")
        run._flush()
        try:
            loop.fit()
        except CheckpointError as error:
            if run._status == "running":
                raise
            outcome.failed_save = error
        outcome.signal = run._signal
        run.emit("end", status=run._status)


def _choices(engine: Engine) -> list[Any]:
    """What people edit in a script before they resume."""
    groups = [group for optimizer in engine.optimizers.values() for group in optimizer.param_groups]
    rates = [float(group.get("initial_lr", group.get("lr")) or 0) for group in groups]
    return [*rates, *(parameter.requires_grad for parameter in engine.module.parameters())]


@contextmanager
def _remembering(run: Run, goal: Goal, outcome: Outcome) -> Iterator[None]:
    engine = run.engine
    try:
        yield
    except BaseException:
        if run.world.size == 1 or comm.shares_process(run.world):
            # The caller's own model has moved on, so its count of steps must too. The other ranks may be gone.
            progress = engine._progress(comm.alone(run.world.device))
            outcome.memory = {"engine": progress, "as asked": False, **run._memory()}
        raise
    # A script that is run again may have restored a later call's checkpoint. That call must then restore it too.
    beyond = engine.step > (goal.steps or engine.step) or (engine.epoch, engine.batch) > (goal.epochs or math.inf, 0)
    outcome.memory = {"engine": engine._progress(run.world), "as asked": not beyond, **run._memory()}
