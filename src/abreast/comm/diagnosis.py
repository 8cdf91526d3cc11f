"""Decides from the ranks' posted states whether a wait can ever end, and which ranks delay it.

The states are from different moments, yet a cycle in them is a real deadlock: no rank leaves a call before its whole
group has issued it, so no rank in the cycle can have been the first to move on.
"""

from __future__ import annotations

from typing import TypedDict

from abreast.comm.calls import by_rank, format_ranks

NO_ANSWER = "The other ranks cannot be asked: the link to the node of rank 0 is cut, or that node is gone or stopped."


class CallState(TypedDict):
    channel: str
    number: int
    ranks: list[int] | None  # None for the whole world
    text: str


class State(TypedDict):
    """What a rank posts to the store. `issued`, `finished` and `ending` are those of its `Member`."""

    request: int  # the last request for states that this rank has seen
    fresh: bool  # set by the reader: whether this state answers its own request
    issued: dict[str, int]
    finished: int
    ending: str
    call: CallState | None  # the call that the rank waits in
    waited: float
    site: str
    stack: str
    raw: str  # the call of torch.distributed that the rank is in
    pieces: int
    stalled: float
    debugged: bool


def find_hang(states: dict[int, State], me: int, size: int) -> str | None:
    """The error message, if `me` waits (perhaps through others) for a rank that has finished or for a deadlock."""
    waits_for = _wait_graph(states, me, size)
    finished = [rank for rank in sorted(waits_for) if states[rank]["finished"] > states[me]["finished"]]
    stuck = {rank for rank, missing in waits_for.items() if missing}
    if finished:
        headline = f"A collective can never end, because {format_ranks(finished)} finished without joining it:"
    else:
        while free := {rank for rank in stuck if stuck.isdisjoint(waits_for[rank])}:
            stuck -= free
        if not stuck:
            return None
        headline = "The ranks are waiting for each other in different collectives:"
    return (
        f"{headline}\n{_table(states, stuck, size)}\nAll ranks must make the same collective calls in the same order. "
        "Look for one under a condition such as `if world.is_main`, or in a loop whose length differs."
    )


def late_ranks(states: dict[int, State], me: int, size: int) -> list[int]:
    """The ranks that `me` waits for, and that are not themselves waiting for another."""
    others = sorted(rank for rank, missing in _wait_graph(states, me, size).items() if not missing and rank != me)
    silent = [rank for rank in range(size) if rank not in states or not states[rank]["fresh"]]
    return silent if set(others) <= set(silent) else others


def explain(states: dict[int, State], late: list[int], size: int) -> str:
    """A report of what each rank is doing, with the stacks of the first `late` ranks."""
    table = _table(states, set(), size)
    if not late:
        return f"No rank is missing, so the link between them is slow or cut:\n{table}"
    return f"The wait is for {format_ranks(late)}:\n{table}{_stacks(states, late)}"


def stall(states: dict[int, State], stalled: list[int], size: int, seconds: float) -> str:
    """The warning about ranks that make no progress while no rank waits for them in a collective."""
    who = "" if len(stalled) == size else f" on {format_ranks(stalled)}"
    advice = _advice([rank for rank in stalled if states[rank]["raw"]])
    shown = [*stalled, *(range(size) if any(states[rank]["raw"] for rank in stalled) else ())]
    return f"{_no_progress(seconds)}{who}. {advice}\n{_table(states, set(), size)}{_stacks(states, shown)}"


def stall_alone(state: State, rank: int, seconds: float, cut_off: bool) -> str:
    """The same from one rank's state, as it has no peers or cannot ask them."""
    advice = _advice([rank] if state["raw"] else [])
    if cut_off:
        return f"{_no_progress(seconds)} on rank {rank}. {advice}\n{NO_ANSWER}\nIts stack:\n{state['stack']}"
    return f"{_no_progress(seconds)}, at {state['site']}. {advice}\nThe stack:\n{state['stack']}"


def _no_progress(seconds: float) -> str:
    return f"There has been no progress for {round(seconds, 1 if seconds < 10 else None):g} s"


def _advice(raw: list[int]) -> str:
    if raw:
        return (
            f"A call of torch.distributed has not returned on {format_ranks(raw)}. Unless another rank is only slow, "
            "check that all ranks of the group make that call. It gives up at its process group's timeout."
        )
    return "That is fine if this work takes so long. If it is stuck, end the job, since `timeout` does not."


def _stacks(states: dict[int, State], ranks: list[int]) -> str:
    """The first three distinct stacks of these ranks."""
    alike: dict[str, list[int]] = {}
    for rank in dict.fromkeys(ranks):
        if rank in states and states[rank]["fresh"] and states[rank]["stack"]:
            alike.setdefault(states[rank]["stack"], []).append(rank)
    return "".join(f"\nThe stack of {format_ranks(same)}:\n{stack}" for stack, same in list(alike.items())[:3])


def _wait_graph(states: dict[int, State], me: int, size: int) -> dict[int, list[int]]:
    """Maps `me`, and each rank that it transitively waits for, to the ranks that have not issued that rank's call."""
    waits_for: dict[int, list[int]] = {}
    by_call: dict[tuple[str, int], list[int]] = {}
    todo = {me}
    while todo:
        rank = todo.pop()
        call = states[rank]["call"]
        waits_for[rank] = []
        if call:
            channel, number = key = call["channel"], call["number"]
            if key not in by_call:
                known = (other for other in call["ranks"] or range(size) if other in states)
                by_call[key] = [other for other in known if states[other]["issued"].get(channel, 0) < number]
                todo.update(other for other in by_call[key] if other not in waits_for)
            waits_for[rank] = by_call[key]
    return waits_for


def _table(states: dict[int, State], stuck: set[int], size: int) -> str:
    """A stale state is shown only for the ranks that are `stuck`, since the others may have moved on."""
    least = min(state["finished"] for state in states.values())
    return by_rank({rank: _activity(states.get(rank), least, rank in stuck) for rank in range(size)})


def _activity(state: State | None, finished: int, stuck: bool) -> str:
    if state and state["finished"] > finished:
        return state["ending"]
    if state and state["call"] and (state["fresh"] or stuck):
        group = f" in the group {state['call']['ranks']}" if state["call"]["ranks"] else ""
        return f"{state['call']['text']}{group} at {state['site']}"
    if state and state["fresh"]:
        return f"in {state['raw'] or 'no collective'}, at {state['site']}"
    return "does not answer (it is dead, stopped, cut off, or in native code that holds the interpreter's lock)"
