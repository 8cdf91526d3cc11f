"""A thread that diagnoses long waits, so that collectives themselves never touch the store.

A rank that has waited for long increments the store's "requests" counter. Every watchdog that sees this posts its
ranks' states, which the waiting rank reads and passes to `diagnosis`. The first failure goes under "failure", and
fails all ranks.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import math
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from types import FrameType

import torch.distributed as dist

from abreast.comm import diagnosis, dumps
from abreast.comm.calls import call_site, describe, format_stack, frame_of, in_debugger, outwards, raw_call, read_frame
from abreast.comm.channel import Call, Member
from abreast.comm.clock import Stopwatch

StoreTask = Callable[["dist.Store"], None]

PERIOD = 0.2
WARN_AFTER = 30.0
"""Seconds before a wait gives a warning, or a quarter of the timeout if that is less."""

_running: weakref.WeakSet[Watchdog] = weakref.WeakSet()


def patience(member: Member) -> float:
    return min(WARN_AFTER, member.timeout / 4)


def store_patience(member: Member) -> float:
    """How long the store may take to answer before the link counts as cut."""
    return max(2.0, patience(member) / 3)


class _Wait:
    def __init__(self, call: Call) -> None:
        self.call, self.clock = call, Stopwatch()
        self.request_at = time.monotonic()
        self.request = 0
        """The number of this wait's outstanding request for states, or 0."""


class Watchdog:
    """Watches `members`, the ranks in this process, in a job of `size` ranks."""

    def __init__(self, store: dist.Store, members: Sequence[Member], size: int) -> None:
        self.store: dist.Store | None = store
        self.size = size
        self._members = [weakref.ref(member) for member in members]
        self._waits: dict[int, _Wait] = {}
        self._states: dict[int, diagnosis.State] = {}
        self._answered = 0
        self._polls = 0
        self._silence = -1, Stopwatch()
        self._tasks: queue.SimpleQueue[tuple[StoreTask, threading.Event]] = queue.SimpleQueue()
        self._period = max(PERIOD, size / 1000)  # limits the load on the store in a large job
        store.add("requests", 0)
        store.compare_set("failure", "", "-")
        for member in members:
            member.watchdog = self
            self._post(store, member)
        self._thread = threading.Thread(target=self._watch, name="abreast-watchdog", daemon=True)
        self._thread.start()
        _running.add(self)

    def announce(self, member: Member) -> None:
        """Posts the member's state now, since the process may have exited by the next request."""
        self._submit(lambda store: self._post(store, member), 2.0)

    def leave(self, timeout: float) -> None:
        """Waits up to `timeout` seconds for the other ranks to leave too, since this process may host the store."""
        deadline = time.monotonic() + timeout

        def linger(store: dist.Store) -> None:
            store.add("requests", 1)
            store.add("left", 1)
            while int(store.get("left")) < self.size and time.monotonic() < deadline:
                time.sleep(0.005)

        self._submit(linger, timeout + 0.5)

    def check_link(self, member: Member, call: Call, waited: float) -> None:
        """Called by a rank that waits. If this thread is blocked in the store, each node warns for itself."""
        if self._silence[0] != self._polls:
            self._silence = self._polls, Stopwatch()
        if self._silence[1].read() < min(store_patience(member), member.timeout / 2) or waited < patience(member):
            return
        mine = state_of(member, 0, stack=True)
        report = f"{diagnosis.NO_ANSWER}\nThe stack of rank {member.rank}:\n{mine['stack']}"
        if member.report is None or member.report[0] is not call:
            member.report = call, report
        if member.first_on_node:
            _warn_of_wait(member, waited, (mine["site"], "cut off"), report)

    def explain_stall(self, member: Member, seconds: float, repeat: int) -> Future[str]:
        """The warning about a stall of `member`, or "" if it is another rank's to give."""

        def explain(store: dist.Store) -> str:
            states = self._survey(store)
            if member.stalled < seconds or not (mine := states.get(member.rank)) or mine["call"]:
                return ""
            fresh = {rank: state for rank, state in states.items() if state["fresh"]}
            waiting = [rank for rank, state in fresh.items() if state["waited"] > patience(member) / 10]
            if any(member.rank in diagnosis.late_ranks(states, rank, self.size) for rank in waiting):
                return ""
            if any(state["debugged"] for state in fresh.values()):
                return ""
            stalled = [rank for rank, state in fresh.items() if state["stalled"] >= patience(member) / 2]
            first = states[(stalled or [member.rank])[0]]
            key = f"stall/{stalled[:1]}/{first['finished']}/{first['pieces']}/{sum(first['issued'].values())}/{repeat}"
            return diagnosis.stall(states, stalled, self.size, seconds) if store.add(key, 1) == 1 else ""

        return self._ask(explain)

    def claim(self, key: str, text: str) -> Future[str]:
        """`text` for the first rank that asks with this key, and "" for the others."""
        return self._ask(lambda store: text if store.add(f"claim/{key}", 1) == 1 else "")

    def _ask(self, question: Callable[[dist.Store], str]) -> Future[str]:
        """No answer comes if the store is gone or out of reach. The asker then cancels it."""
        answer: Future[str] = Future()

        def task(store: dist.Store) -> None:
            text = "" if answer.cancelled() else question(store)
            if answer.set_running_or_notify_cancel():
                answer.set_result(text)

        self._tasks.put((task, threading.Event()))
        return answer

    def _survey(self, store: dist.Store) -> dict[int, diagnosis.State]:
        """Requests all ranks' states, and waits a moment for them."""
        request, deadline = store.add("requests", 1), time.monotonic() + min(5 * self._period, 5.0)
        while True:
            self._poll()
            self._read(store, range(self.size))
            states: dict[int, diagnosis.State] = {
                rank: {**state, "fresh": state["request"] >= request} for rank, state in sorted(self._states.items())
            }
            if all(state["fresh"] for state in states.values()) or not self._members or time.monotonic() > deadline:
                return states
            time.sleep(self._period / 2)

    def drop(self, member: Member) -> None:
        member.watchdog, self._members = None, [ref for ref in self._members if ref() not in (member, None)]
        if not self._members:
            self.stop()

    def stop(self) -> None:
        _running.discard(self)
        self._members = []
        self._tasks.put((lambda store: None, threading.Event()))
        self._thread.join(1.0)

    def _submit(self, task: StoreTask, timeout: float) -> None:
        """Runs `task` on the watchdog's thread, because a store request never returns if the network is down."""
        responsive = self._thread.is_alive() and self._tasks.empty()
        self._tasks.put((task, done := threading.Event()))
        done.wait(timeout if responsive else 0)

    def _watch(self) -> None:
        while self._members or not self._tasks.empty():
            try:
                task, done = self._tasks.get(timeout=self._period)
            except queue.Empty:
                self._poll()
                continue
            with contextlib.suppress(RuntimeError):
                if self.store is not None:
                    task(self.store)
            done.set()

    def _poll(self) -> None:
        members = [member for ref in self._members if (member := ref())]
        waiting = [(member, wait) for member in members if (wait := self._long_wait(member))]
        try:
            if self.store is not None:
                self._sync_with_store(self.store, members, waiting)
        except RuntimeError:  # the store's host has exited; the last states read may still explain a wait
            self.store = None
        self._polls += 1
        for member, wait in waiting:
            if self.store is None:
                self._diagnose(member, wait)
            _abort_stuck_nccl(member, wait)
        if not members:
            self._members = []

    def _sync_with_store(self, store: dist.Store, members: list[Member], waiting: list[tuple[Member, _Wait]]) -> None:
        """Requests states for this process's long waits, answers other ranks' requests, and spreads a failure."""
        waiting, now = [(member, wait) for member, wait in waiting if not member.failure], time.monotonic()
        for _, wait in waiting:
            if not wait.request and now >= wait.request_at:
                wait.request, wait.request_at = store.add("requests", 1), now
        if any(wait.request for _, wait in waiting):
            self._read(store, range(self.size))
        requests, failure = store.multi_get(["requests", "failure"])
        if failure != b"-":
            for member in members:
                member.fail(failure.decode())
        if int(requests) != self._answered or (failure == b"-" and any(member.failure for member in members)):
            self._answered = int(requests)
            for member in members:
                self._post(store, member)
            self._read(store, [0])  # the store may end with rank 0
        for member, wait in waiting:
            answers = sum(
                state["request"] >= wait.request or state["finished"] > member.finished
                for state in self._states.values()
            )
            if wait.request and (answers == self.size or now > wait.request_at + 3.5 * self._period):
                self._diagnose(member, wait)
                wait.request, wait.request_at = 0, now + min(2.0, wait.clock.seconds / 10)

    def _long_wait(self, member: Member) -> _Wait | None:
        """The member's wait, if it was already in the same call at the previous poll."""
        call, wait = _current_call(member), self._waits.pop(member.rank, None)
        if call is None:
            return None
        if wait is None or wait.call is not call:
            self._waits[member.rank] = _Wait(call)
            return None
        self._waits[member.rank] = wait
        wait.clock.read()
        return wait

    def _diagnose(self, member: Member, wait: _Wait) -> None:
        """Fails the member if its wait can never end. Otherwise updates its report, and one waiting rank warns."""
        mine = self._state(member)
        if _current_call(member) is not wait.call or mine["call"] is None:
            return
        states: dict[int, diagnosis.State] = {
            rank: {**state, "fresh": state["request"] >= wait.request > 0} for rank, state in self._states.items()
        }
        states[member.rank] = {**mine, "fresh": True}
        if failure := diagnosis.find_hang(states, member.rank, self.size):
            member.fail(failure)
            return
        late = diagnosis.late_ranks(states, member.rank, self.size)
        report = diagnosis.explain(states, late, self.size)
        if not any(rank in states and states[rank]["fresh"] for rank in late):  # no late rank can show its stack
            report += f"\nThe stack of rank {member.rank}:\n{state_of(member, 0, stack=True)['stack']}"
        member.report = wait.call, report
        waited = mine["waited"]
        reporter = min(rank for rank, state in states.items() if state["waited"] >= waited / 2 and state["fresh"])
        debugged = any(states[rank]["debugged"] for rank in late if rank in states)
        if waited >= patience(member) and reporter == member.rank and not debugged:
            _warn_of_wait(member, waited, (mine["site"], *late), report)

    def _read(self, store: dist.Store, ranks: Sequence[int]) -> None:
        keys = [f"rank{rank}" for rank in ranks]
        if store.check(keys):
            self._states.update(zip(ranks, map(json.loads, store.multi_get(keys)), strict=True))

    def _post(self, store: dist.Store, member: Member) -> None:
        if member.failure and member.watchdog:  # first, so that no rank reports this rank's exit as the cause
            store.compare_set("failure", "-", member.failure.encode(errors="replace").decode())
        store.set(f"rank{member.rank}", json.dumps(self._state(member)))

    def _state(self, member: Member) -> diagnosis.State:
        state, wait = state_of(member, self._answered), self._waits.get(member.rank)
        if state["call"] and wait and wait.call is _current_call(member):
            state["waited"] = wait.clock.seconds
        if state["call"] and len(state["call"]["ranks"] or ()) == self.size:
            state["call"]["ranks"] = None
        return state


def state_of(member: Member, request: int, stack: bool = False) -> diagnosis.State:
    """What the member is doing now. An answer to a request has its stack too, unless it is in a collective."""
    call, issued = _current_call(member), dict(member.issued)
    main = frame_of(threading.main_thread().ident)
    frame = frame_of(member.thread) or main
    site = call_site(frame)
    if not site:  # an accelerator's backward runs on a thread of torch's
        frame, site = main, call_site(main)
    waiting: diagnosis.CallState | None = None
    if call is not None and call is _current_call(member):
        channel, number, signature = call
        waiting = {"channel": channel.name, "number": number, "ranks": list(channel.ranks), "text": describe(signature)}
    shown = format_stack(frame) if stack or (request and not waiting) else ""
    return {
        "request": request,
        "fresh": False,
        "issued": issued,
        "finished": member.finished,
        "ending": member.ending,
        "call": waiting,
        "waited": 0.0,
        "site": site,
        "stack": shown + _awaited(frame) if shown and member.stalled >= patience(member) / 2 else shown,
        "raw": raw_call(frame),
        "pieces": member.pieces,
        "stalled": member.stalled,
        "debugged": in_debugger(frame),
    }


def _awaited(frame: FrameType | None) -> str:
    """The stacks of what this frame waits for: a thread that it joins, such as a checkpoint's, or loader workers."""
    for each in outwards(frame):
        if each.f_code is threading.Thread.join.__code__:
            joined = frame_of(read_frame(each, "f_locals")["self"].ident)
            return f"\nIt waits for a thread that is at:\n{format_stack(joined)}" if joined else ""
        if each.f_globals.get("__name__") == "torch.utils.data.dataloader":
            stacks = dumps.children.loader_stacks()[:3]
            return "".join(f"\nIt waits for a loader worker that is at:\n{stack}" for stack in stacks)
    return ""


def _warn_of_wait(member: Member, waited: float, cause: tuple[object, ...], report: str) -> None:
    key = (*cause, int(math.log(waited / patience(member), 4)))  # again when the wait is four times as long
    if key not in member.warned:
        member.warned.add(key)
        text = (
            f"rank {member.rank} has waited {waited:.0f} s in a collective, "
            f"and gives up at the timeout of {member.timeout:g} s.\n{report}"
        )
        if member.waiting is None:  # the rank is blocked in a device sync, where it cannot warn
            print(text, file=sys.stderr)
        else:
            member.warning = text


def _current_call(member: Member) -> Call | None:
    return member.waiting or member.pending_on_device()


def _abort_stuck_nccl(member: Member, wait: _Wait) -> None:
    """Aborts a rank's pending NCCL calls on a timeout or failure, which it cannot notice while in a device sync."""
    if (pending := member.pending_on_device()) is None:
        return
    if pending is wait.call and wait.clock.seconds > member.timeout:
        member.fail_in_call(wait.call, member.timeout_reason(), "The device has not finished it.")
    if member.failure:
        for sibling in (member, *member.siblings):
            sibling.fail(member.failure)
            sibling.aborted = True
        for nccl in list(member.queued):
            nccl.abort()


@atexit.register
def _stop_all() -> None:
    # A thread that is inside torch when the interpreter ends aborts the process.
    for watchdog in list(_running):
        watchdog.stop()
