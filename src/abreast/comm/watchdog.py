"""A thread that explains long waits. Ranks post what they are doing to the store, but only when one of them asks."""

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
from typing import Any

from abreast.comm import diagnosis
from abreast.comm.calls import describe, site_of, stack_of
from abreast.comm.channel import Call, Member

PERIOD = 0.2
WARN_AFTER = 30.0
"""Or after a quarter of the timeout, if that is less."""

_running: weakref.WeakSet[Watchdog] = weakref.WeakSet()


class _Wait:
    def __init__(self, call: Call) -> None:
        self.call, self.began = call, time.monotonic()
        self.ask_at = self.began
        self.asked = 0
        """The number of the question whose answers have not been read yet."""


class Watchdog:
    """Watches this process's ranks, of which the job has `size`."""

    def __init__(self, store: Any, members: Sequence[Member], size: int) -> None:
        self.store, self.size = store, size
        self._members = [weakref.ref(member) for member in members]
        self._waits: dict[int, _Wait] = {}
        self._states: dict[int, diagnosis.State] = {}
        self._answered = 0
        self._errands: queue.SimpleQueue[tuple[Callable[[], None], threading.Event]] = queue.SimpleQueue()
        self._period = max(PERIOD, size / 1000)  # spares the store in a large job
        store.add("asked", 0)
        store.compare_set("verdict", "", "-")
        for member in members:
            member.watchdog = self
            self._post(member)
        self._thread = threading.Thread(target=self._watch, name="abreast-watchdog", daemon=True)
        self._thread.start()
        _running.add(self)

    def announce(self, member: Member) -> None:
        """Posts now, since the process may be gone when somebody asks."""
        self._do(lambda: self._post(member), 2.0)

    def leave(self, patience: float) -> None:
        """Gives the others a moment to finish, or to learn that they never will. This process may hold the store."""
        deadline = time.monotonic() + patience

        def linger() -> None:
            self.store.add("asked", 1)
            self.store.add("left", 1)
            while int(self.store.get("left")) < self.size and time.monotonic() < deadline:
                time.sleep(0.005)

        self._do(linger, patience + 0.5)

    def drop(self, member: Member) -> None:
        member.watchdog, self._members = None, [ref for ref in self._members if ref() not in (member, None)]
        if not self._members:
            self.stop()

    def stop(self) -> None:
        _running.discard(self)
        self._members = []
        self._errands.put((lambda: None, threading.Event()))
        self._thread.join(1.0)

    def _do(self, errand: Callable[[], None], patience: float) -> None:
        """Only the watchdog's thread touches the store, because over a cut link a request never returns."""
        responsive = self._thread.is_alive() and self._errands.empty()
        self._errands.put((errand, done := threading.Event()))
        done.wait(patience if responsive else 0)

    def _watch(self) -> None:
        while self._members or not self._errands.empty():
            try:
                errand, done = self._errands.get(timeout=self._period)
            except queue.Empty:
                self._look()
                continue
            with contextlib.suppress(RuntimeError):
                if self.store is not None:
                    errand()
            done.set()

    def _look(self) -> None:
        members = [member for ref in self._members if (member := ref())]
        waiting = [(member, wait) for member in members if (wait := self._long_wait(member))]
        try:
            if self.store is not None:
                self._talk(members, waiting)
        except RuntimeError:  # the store's host has gone; what was last heard may still explain a wait
            self.store = None
        for member, wait in waiting:
            if self.store is None:
                self._judge(member, wait)
            _free_from_device(member, wait)
        if not members:
            self._members = []

    def _talk(self, members: list[Member], waiting: list[tuple[Member, _Wait]]) -> None:
        waiting, now = [(member, wait) for member, wait in waiting if not member.failure], time.monotonic()
        for _, wait in waiting:
            if not wait.asked and now >= wait.ask_at:
                wait.asked, wait.ask_at = self.store.add("asked", 1), now
        if any(wait.asked for _, wait in waiting):
            self._read(range(self.size))
        asked, verdict = self.store.multi_get(["asked", "verdict"])
        if verdict != b"-":
            for member in members:
                member.fail(verdict.decode())
        if int(asked) != self._answered or (verdict == b"-" and any(member.failure for member in members)):
            self._answered = int(asked)
            for member in members:
                self._post(member)
            self._read([0])  # the store may go when rank 0 does
        for member, wait in waiting:
            answers = sum(
                state["answers"] >= wait.asked or state["finished"] > member.finished for state in self._states.values()
            )
            if wait.asked and (answers == self.size or now > wait.ask_at + 3.5 * self._period):
                self._judge(member, wait)
                wait.asked, wait.ask_at = 0, now + min(2.0, (now - wait.began) / 10)

    def _long_wait(self, member: Member) -> _Wait | None:
        """The wait that the member was already in at the last look."""
        call, wait = _awaited(member), self._waits.pop(member.rank, None)
        if call is None:
            return None
        if wait is None or wait.call is not call:
            self._waits[member.rank] = _Wait(call)
            return None
        self._waits[member.rank] = wait
        return wait

    def _judge(self, member: Member, wait: _Wait) -> None:
        mine = self._state(member)
        if _awaited(member) is not wait.call or mine["call"] is None:
            return
        states = {rank: {**state, "fresh": state["answers"] >= wait.asked > 0} for rank, state in self._states.items()}
        states[member.rank] = {**mine, "fresh": True}
        if verdict := diagnosis.hopeless(states, member.rank, self.size):
            member.fail(verdict)
            return
        late = diagnosis.awaited(states, member.rank, self.size)
        report = diagnosis.explain(states, late, self.size)
        member.report = wait.call, report
        waited, first = mine["waited"], min(WARN_AFTER, member.timeout / 4)
        speaker = min(rank for rank, state in states.items() if state["waited"] >= waited / 2 and state["fresh"])
        if waited < first or speaker != member.rank:
            return
        news = (mine["site"], *late, int(math.log(waited / first, 4)))  # again when the wait is four times as long
        if news not in member.warned:
            member.warned.add(news)
            member.warning = (
                f"rank {member.rank} has waited {waited:.0f} s in a collective, "
                f"and gives up at the timeout of {member.timeout:g} s.\n{report}"
            )
            if member.waiting is None:  # blocked on its accelerator, where it cannot speak
                print(member.warning, file=sys.stderr)

    def _read(self, ranks: Sequence[int]) -> None:
        keys = [f"rank{rank}" for rank in ranks]
        if self.store.check(keys):
            self._states.update(zip(ranks, map(json.loads, self.store.multi_get(keys)), strict=True))

    def _post(self, member: Member) -> None:
        if member.failure and member.watchdog:  # first, so that nobody takes this rank's end for the cause
            self.store.compare_set("verdict", "-", member.failure.encode(errors="replace").decode())
        self.store.set(f"rank{member.rank}", json.dumps(self._state(member)))

    def _state(self, member: Member) -> diagnosis.State:
        call, issued = _awaited(member), dict(member.issued)
        frames = sys._current_frames()
        main = frames.get(threading.main_thread().ident or 0)
        frame = frames.get(member.thread or 0, main)
        site = site_of(frame)
        if not site:  # an accelerator's backward runs on a thread of torch's
            frame, site = main, site_of(main)
        waiting, wait = None, self._waits.get(member.rank)
        if call is not None and call is _awaited(member):
            channel, number, signature = call
            ranks = None if len(channel.ranks) == self.size else list(channel.ranks)
            waiting = {"channel": channel.name, "number": number, "ranks": ranks, "text": describe(signature)}
        return {
            "answers": self._answered,
            "issued": issued,
            "finished": member.finished,
            "ending": member.ending,
            "call": waiting,
            "waited": time.monotonic() - wait.began if wait and wait.call is call else 0.0,
            "site": site,
            "stack": "" if waiting or not self._answered else stack_of(frame),
        }


def _awaited(member: Member) -> Call | None:
    return member.waiting or member.unfinished()


def _free_from_device(member: Member, wait: _Wait) -> None:
    """A host that waits for its device cannot keep the timeout or hear of a failure, so this thread does both."""
    if (unfinished := member.unfinished()) is None:
        return
    if unfinished is wait.call and time.monotonic() - wait.began > member.timeout:
        member.fail_in(wait.call, member.timed_out(), "The device has not finished it.")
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
