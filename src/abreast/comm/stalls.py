"""Notices that a rank makes no progress outside the collectives, and warns with the stacks.

Progress is a piece begun or a collective issued. The sentinel reads those counters, and the watchdog adds the other
ranks' states. The watchdog's thread blocks in the store when a link is cut, so it is never waited for.
"""

from __future__ import annotations

import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from itertools import dropwhile
from types import FrameType

from abreast import _torch
from abreast.comm import calls, diagnosis, dumps, sentinel
from abreast.comm.channel import Member, Monitor
from abreast.comm.clock import Stopwatch
from abreast.comm.watchdog import patience, state_of, store_patience
from abreast.comm.world import World
from abreast.errors import AbreastWarning

GROWTH = 10
"""A stall is named again when it has lasted this many times as long."""
LEAST_GIL_WAIT = 3.0


class _Pace:
    """What a rank's pauses have shown to be normal. It outlives a call, as an Engine's epochs are many calls."""

    def __init__(self) -> None:
        self.by_piece: dict[int, float] = {}
        self.by_place: dict[object, float] = {}
        """The pauses that were long enough for a warning."""
        self.gil_held = 0.0

    def usual(self, piece: int) -> float:
        return max(self.by_piece.get(piece, 0.0), self.by_piece.get(piece - 1, 0.0))

    def add(self, seconds: float, piece: int, place: object) -> None:
        self.by_piece = {
            piece: max(seconds, self.by_piece.get(piece, 0.0)),
            piece - 1: self.by_piece.get(piece - 1, 0.0),
        }
        if place is not None and piece not in (1, 2):  # the first pieces compile, which later ones do not
            self.by_place[place] = max(seconds, self.by_place.get(place, 0.0))


class Watch:
    """One rank, for as long as a `watching` block is open."""

    def __init__(self, member: Member) -> None:
        self.member = member
        self.thread = member.thread = threading.get_ident()
        self.blocks = self.working = 0
        self._pace = _paces.setdefault(member, _Pace())
        self._paused = Stopwatch()
        self._mark = self._progress()
        self._place: object = None
        self._told, self._due = 0, 0.0
        self._asked: list[tuple[Future[str], Stopwatch, Callable[[], str], Callable[[str], None]]] = []
        self._has_alarm = False
        self._cleanup = ExitStack()

    def open(self, lingers: bool) -> None:
        dumps.children.users += 1
        self._cleanup.callback(dumps.children.release)
        self._cleanup.enter_context(sentinel.checking(self._check, lingers))

    def close(self) -> None:
        if self._has_alarm:
            self._has_alarm = False
            dumps.alarm.close()
        self._cleanup.close()
        self.member.stalled = 0.0

    def start_alarm(self) -> None:
        self._has_alarm = self._has_alarm or dumps.alarm.open()
        self._set_alarm()

    @property
    def usual(self) -> float:
        """The longest pause that has ended during this piece or the one before."""
        return self._pace.usual(self.member.pieces)

    @property
    def innermost(self) -> bool:
        """Whether the thread is not at work in another World's call, such as a Trainer that a callback runs."""
        later = dropwhile(lambda watch: watch is not self, list(watches.values()))
        return not any(watch is not self and watch.working and watch.thread == self.thread for watch in later)

    def frame(self) -> FrameType | None:
        return calls.frame_of(self.thread)

    def say_once(self, key: str, text: str) -> None:
        """Prints the text, unless another rank has claimed the key."""
        self._ask(lambda watchdog: watchdog.claim(key, text), lambda: text, say)

    def _set_alarm(self) -> None:
        if self._has_alarm:
            self._pace.gil_held = max(self._pace.gil_held, dumps.alarm.went_off_after())
            seconds = max(patience(self.member), 2 * self._pace.gil_held, LEAST_GIL_WAIT)
            dumps.alarm.set(seconds if self.working else 0)

    def _progress(self) -> tuple[int, ...]:
        member = self.member
        return member.pieces, sum(list(member.issued.values())), member.waiting is None

    def _check(self) -> None:
        member, frame = self.member, self.frame()
        mark = self._progress()
        if raw := not self.working and calls.raw_call(frame):
            mark = (*mark, _torch.raw_collectives_issued())
        paused = self._paused.read()
        if not (self.working or (raw and frame and calls.seen_before(frame))) or mark != self._mark:
            self._pace.add(paused, self._mark[0], self._place)
            self._restart(mark)
        elif calls.in_debugger(frame) or not self.innermost:
            self._restart(mark)
        else:
            member.stalled = paused
            if paused >= patience(member) and member.waiting is None:  # else the channel and the watchdog tell
                self._tell_if_due(paused, frame)
        self._set_alarm()
        self._collect_answers()

    def _restart(self, mark: tuple[int, ...]) -> None:
        self._mark, self._paused, self._place, self._told = mark, Stopwatch(), None, 0
        self.member.stalled = 0.0

    def _tell_if_due(self, paused: float, frame: FrameType | None) -> None:
        member = self.member
        if self._place is None:
            self._place = calls.entry_point(frame)
            usual = self.usual if self.usual >= patience(member) else 0.0
            self._due = max(patience(member), 2 * usual, 2 * self._pace.by_place.get(self._place, 0.0))
        if paused < self._due:
            return
        seconds, self._told, self._due = self._due, self._told + 1, self._due * GROWTH

        def alone() -> str:
            state = state_of(member, 0, stack=True)
            text = diagnosis.stall_alone(state, member.rank, seconds, cut_off=member.watchdog is not None)
            return text if member.stalled >= seconds else ""

        saving = " A checkpoint is being written, and would be lost if the job were ended now." * calls.is_saving()
        self._ask(
            lambda watchdog: watchdog.explain_stall(member, seconds, self._told),
            alone,
            lambda text: warn(text.replace("\n", f"{saving}\n", 1)),
        )

    def _ask(
        self, question: Callable[[Monitor], Future[str]], otherwise: Callable[[], str], emit: Callable[[str], None]
    ) -> None:
        """Emits the watchdog's answer when it comes, or this rank's own words if there is none."""
        if watchdog := self.member.watchdog:
            self._asked.append((question(watchdog), Stopwatch(), otherwise, emit))
        elif text := otherwise():
            emit(text)

    def _collect_answers(self) -> None:
        for asked in list(self._asked):
            answer, waited, otherwise, emit = asked
            if answer.done():
                text = answer.result()
            elif waited.read() > store_patience(self.member) and answer.cancel():
                watchdog = self.member.watchdog  # without a store, the node's first rank may have ended too
                text = otherwise() if self.member.first_on_node or not (watchdog and watchdog.store) else ""
            else:
                continue
            self._asked.remove(asked)
            if text:
                emit(text)


watches: dict[Member, Watch] = {}
_paces: weakref.WeakKeyDictionary[Member, _Pace] = weakref.WeakKeyDictionary()


class watching:
    """A block in which a stall of this rank is named. Blocks may be nested, and an inner one costs next to nothing.

    With `working=False` the block is the user's own code, which may take as long as it likes. Only a call of
    torch.distributed that does not return is then a stall. `lingers` is for a short block that will soon be opened
    again, as `sentinel.checking` describes.
    """

    __slots__ = ("_lingers", "_member", "_watch", "_working")

    def __init__(self, world: World, working: bool = True, lingers: bool = False) -> None:
        self._member, self._working, self._lingers = world.member, working, lingers

    def __enter__(self) -> None:
        if (watch := watches.get(self._member)) is None:
            watches[self._member] = watch = Watch(self._member)
            watch.open(self._lingers)
        self._watch = watch
        watch.blocks += 1
        if self._working:
            watch.working += 1
            watch.thread = self._member.thread = threading.get_ident()
            if not dumps.alarm.is_set:
                watch.start_alarm()

    def __exit__(self, *error: object) -> None:
        watch = self._watch
        watch.working -= self._working
        watch.blocks -= 1
        if not watch.blocks:
            watches.pop(self._member, None)
            watch.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=watches.clear)


def warn(text: str) -> None:
    """Warns from a thread that has no caller to raise to."""
    try:
        warnings.warn(text, AbreastWarning, stacklevel=1)
    except Exception:
        say(text)


def say(text: str) -> None:
    with suppress(Exception):
        print(f"abreast: {text}", file=sys.stderr, flush=True)
