"""Running a call in workers that this process starts: what is sent, what each does, and what comes back."""

from __future__ import annotations

from typing import Any

from abreast import comm, handback
from abreast.building import UserObjects, parts_to_send, state_from
from abreast.call import Call, Outcome
from abreast.launcher import Plan, run_workers, to_caller
from abreast.loop import run_call
from abreast.optim import fused
from abreast.run import Deliver
from abreast.state import TrainState, saving, takeover
from abreast.strategies import Strategy
from abreast.update.planning import timeout_of


def run_in_workers(
    call: Call, given: UserObjects, state: TrainState, plan: Plan, strategy: Strategy, deliver: Deliver | None
) -> None:
    """Fills in the call's outcome, and leaves the workers' result in `state` and the user's objects."""
    config, build = state.config, given.built_in_workers
    others = {"data": call.data, "validation data": call.val, "fn": call.fn, "strategy": strategy}
    parts = parts_to_send(given, state, config, others) | {
        "call": call,
        "same on all ranks": plan.workers == "processes" and plan.cluster is None and not build,
        "may stay on disk": state.may_stay_on_disk and call.stage == "fit",
        "plan": plan,
        "notes": handback.request_notes(call),
    }
    try:
        results = run_workers(
            plan,
            _run_in_worker,
            parts,
            timeout=timeout_of(config),
            on_message=deliver,
            restarts=config.restarts if call.stage == "fit" else 0,
            keep_shared=("data", "validation data"),
            uses_compiler=build or any(type(each) not in fused.KINDS for each in state.optimizers.values()),
        )
    finally:
        if call.outcome.state:  # rank 0 was a thread, and trained the caller's own objects
            takeover.take_over(state, call.outcome.state)
    call.outcome = results[0][0]
    if error := handback.receive(state, call, plan, [reply for _, reply in results]):
        raise error


def _run_in_worker(parts: dict[str, Any]) -> tuple[Outcome | None, handback.Reply]:
    world, call = comm.current(), parts["call"]
    assert world is not None
    state, given = state_from(parts, world)
    answers = parts["plan"].answers_caller(world.local_rank, world.local_size)
    state.same_on_all_ranks, state.needed_afterwards = parts["same on all ranks"], call.stage == "fit" and answers
    state.may_stay_on_disk, state.needed_after_failure = parts["may stay on disk"], False
    sender = handback.Sender(state, call, world, parts["plan"], given.built_in_workers, parts["notes"])
    try:
        run_call(call, state, parts["strategy"], world, to_caller)
    except BaseException as error:
        if not (isinstance(error, Exception) and sender.trained and parts["strategy"].replicated):
            # Rank 0 may be a thread that trains the caller's own model. The caller's count of steps must then follow.
            call.outcome.state = saving.state_dict(state, model=False, user=False) if state.needed_afterwards else None
            raise
        sender.note(error)
    return call.outcome if answers else None, sender.reply()
