"""Ctrl-C, SIGTERM and SIGUSR1: record them, let the step finish, and then exit with the signal's status.

A second signal ends a job that is stuck. Python runs a handler only when the main thread returns from native code, so
that is decided on the sentinel's thread, which learns of signals through the wakeup descriptor.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import psutil

from abreast.comm import calls, sentinel, stalls
from abreast.comm.clock import Stopwatch
from abreast.comm.watchdog import patience
from abreast.launcher import slurm
from abreast.launcher.environment import detection_is_on
from abreast.launcher.process_group import DEFAULT_TIMEOUT, job

CAUGHT = tuple(getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name))
SAME_EVENT = 1.0
"""Signals within so many seconds are one: Slurm signals every process, and the caller or an agent forwards it too."""
STUCK_AFTER = 3.0
"""The seconds without progress after which a signal is said to wait, and a second one may end the job."""
NATIVE_WAIT, UNWIND_WAIT = 2.0, 10.0
"""The seconds that the main thread gets to raise the exception, and then to leave the call."""


class Signals:
    received = 0
    """The first signal that came, or 0."""

    def __init__(self) -> None:
        self.listeners: list[Callable[[int], None]] = []
        self.ending = 0
        """The signal for which the call is given up without saving, or 0."""
        self.raised = False
        self._interrupted = False

    def handle(self, number: int, frame: object) -> None:
        if number == signal.SIGINT and not _gets_copies():
            if self._interrupted:
                self.ending, self.raised = number, False
            self._interrupted = True
        if self.ending and not self.raised:
            self.raised = True
            error = KeyboardInterrupt() if self.ending == signal.SIGINT else SystemExit(128 + self.ending)
            vars(error)["_at_once"] = True
            if self.ending != signal.SIGINT:
                vars(error)["_signal"] = self.ending
            raise error
        self.received = self.received or number
        for listener in self.listeners:
            listener(number)


class _Escalation:
    """Follows the signals that `Signals` has recorded, until they take effect."""

    def __init__(self, signals: Signals, arrivals: Callable[[], list[int]]) -> None:
        self._signals, self._arrivals = signals, arrivals
        self._events: list[int] = []
        self._since_event, self._since_ending = Stopwatch(), Stopwatch()
        self._interrupts = self._said = 0
        self._repeats = 0
        """How many of the events after the first may end the job."""
        self._saving: Stopwatch | None = None
        self._gives_up_save = self._sent_own = self._refused = False

    def check(self) -> None:
        numbers = self._arrivals()
        if not (numbers or self._events):
            return
        if not calls.is_saving():
            self._saving = None
        elif self._saving is None:
            stalled = min((watch.member.stalled for watch in _watches()), default=0.0)
            self._saving = Stopwatch(0.0 if self._events else stalled)
        saved_for = self._saving.read() if self._saving else 0.0
        self._since_event.read()
        if self._sent_own and self._signals.ending in numbers:
            numbers.remove(self._signals.ending)
            self._sent_own = False
        for number in numbers:
            self._arrive(number, saved_for)
        if self._signals.ending:
            self._enforce()
        else:
            self._follow()

    def _arrive(self, number: int, saved_for: float) -> None:
        if number == signal.SIGINT and not _gets_copies():
            self._interrupts += 1
            if self._interrupts > 1:
                self._gives_up_save = True
                self._end(number)
        if self._events and self._since_event.seconds < SAME_EVENT:
            return
        if self._events:
            # A launcher answers one rank's exit with SIGTERM while another still saves. So a save is given up only for
            # a signal that comes when it has lasted long enough for a warning.
            long_enough = max([STUCK_AFTER, *(patience(watch.member) for watch in _watches())])
            self._gives_up_save |= saved_for >= long_enough
            self._repeats += not self._protected
        self._events.append(number)
        self._since_event = Stopwatch()

    @property
    def _protected(self) -> bool:
        return self._saving is not None and not self._gives_up_save

    def _follow(self) -> None:
        waited, name, watches = self._since_event.seconds, signal.Signals(self._events[-1]).name, _watches()
        stalled = bool(watches) and all(watch.member.stalled >= STUCK_AFTER for watch in watches)
        stuck = stalled and all(watch.member.stalled >= 2 * watch.usual for watch in watches)
        # A caller leaves it to its workers, which alone know whether they save. It steps in if they cannot act.
        insisted = self._repeats > 1 and (not self._signals.listeners or waited > UNWIND_WAIT)
        if self._repeats and (stuck or insisted) and not self._protected:
            stalls.say(f"process {os.getpid()} has had another {name} while it is stuck, and ends without saving.")
            self._end(self._events[-1])
        elif stalled and waited >= STUCK_AFTER and self._said < len(self._events):
            self._said = len(self._events)
            if self._protected:
                text = f"{name} takes effect when the checkpoint is written. If that is stuck, send the signal again"
                long_enough = max(STUCK_AFTER, patience(watches[0].member))
                text += "." if self._interrupts else f" once it has lasted {long_enough:.0f} s."
            else:
                text = (
                    f"{name} takes effect when the step ends, which is still at {calls.call_site(watches[0].frame())}"
                )
                text += ". If that is stuck, send the signal again to end the job without saving."
            watches[0].say_once(f"signal/{watches[0].member.finished}/{self._said}", text)

    def _end(self, number: int) -> None:
        if job.is_worker:  # its death ends the other workers too, which may not have had the signal
            _exit_now(number)
        if not self._signals.ending:
            self._signals.ending, self._since_ending = number, Stopwatch()
            if hasattr(signal, "pthread_kill"):  # makes the main thread run the handler
                self._sent_own = True
                signal.pthread_kill(threading.main_thread().ident or 0, number)

    def _enforce(self) -> None:
        """Exits if the main thread does not act on the end."""
        ending, raised = self._signals.ending, self._signals.raised
        # After two Ctrl-C the script may want to go on, so a long kernel and the clean-up may take their time.
        twice = self._interrupts == 2 and self._events[-1] == signal.SIGINT
        as_usual = any(0 < watch.member.stalled < 2 * watch.usual for watch in _watches())
        if self._protected or (twice and (raised or as_usual)):
            self._since_ending = Stopwatch()
        elif self._since_ending.read() > (UNWIND_WAIT if raised else NATIVE_WAIT):
            if self._events[-1] != signal.SIGINT or not ("ipykernel" in sys.modules or hasattr(sys, "ps1")):
                stalls.say(f"process {os.getpid()} does not return from a blocked call, and exits.")
                _exit_now(ending)
            if not self._refused:  # an interactive session holds more than this call
                self._refused = True
                stalls.say("Ctrl-C takes effect when a native call returns. If that is stuck, restart Python.")


def _watches() -> list[stalls.Watch]:
    return [watch for watch in list(stalls.watches.values()) if watch.working and watch.innermost]


def _gets_copies() -> bool:
    """Whether one Ctrl-C may reach this process twice: directly, and through its caller or launcher."""
    return job.is_worker or (any(name in os.environ for name in ("RANK", "SLURM_PROCID")) and not os.isatty(0))


def _exit_now(number: int) -> NoReturn:
    for child in multiprocessing.active_children():  # loader workers, which may be what is stuck
        if child.daemon:
            child.kill()
    # What was printed should not be lost, but the stuck thread may hold the stream's lock.
    flushing = threading.Thread(target=lambda: sys.stdout and sys.stdout.flush(), daemon=True)
    flushing.start()
    flushing.join(0.5)
    os._exit(128 + number)


@contextlib.contextmanager
def _arrivals() -> Iterator[Callable[[], list[int]]]:
    """Yields a function that returns the signals since its last call. An event loop's descriptor gets them too."""
    ours, theirs = socket.socketpair()

    def read() -> list[int]:
        numbers = b""
        with contextlib.suppress(OSError):
            numbers = ours.recv(4096)
            if before != -1:
                os.write(before, numbers)
        state.warned |= getattr(signal, "SIGUSR1", 0) in numbers
        return [number for number in numbers if number in CAUGHT]

    def fetch() -> list[int]:
        # A signal stays pending while the main thread is in an uninterruptible wait, as on a dead mount. Unblocking it
        # for a moment delivers it to this thread.
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, CAUGHT)
            signal.pthread_sigmask(signal.SIG_BLOCK, CAUGHT)
        return read()

    with ours, theirs:
        ours.setblocking(False)
        theirs.setblocking(False)
        before = signal.set_wakeup_fd(theirs.fileno(), warn_on_full_buffer=False)
        try:
            yield fetch
        finally:
            signal.set_wakeup_fd(before)
            read()


class _State:
    active: Signals | None = None
    warned = False
    """Whether SIGUSR1 has come while signals were caught."""


state = _State()


@contextlib.contextmanager
def catching_signals() -> Iterator[Signals]:
    """Inside, a signal is only recorded; a second one ends a stuck job, and a second Ctrl-C any job."""
    if state.active is not None or threading.current_thread() is not threading.main_thread():
        yield state.active or Signals()
        return
    state.active = signals = Signals()
    handlers: dict[int, Any] = {number: signal.signal(number, signals.handle) for number in CAUGHT}
    # A script may block the warning signal while it starts up. One that came meanwhile is delivered now.
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, CAUGHT) if hasattr(signal, "pthread_sigmask") else None
    try:
        with _arrivals() as arrivals, sentinel.checking(_Escalation(signals, arrivals).check):
            yield signals
    finally:
        if mask:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        state.active = None


def leave_interrupted(signum: int, saved: bool, is_main: bool) -> NoReturn:
    """Ends a run that stopped for a signal. After Slurm's warning signal, a job that saved is requeued."""
    error = KeyboardInterrupt() if signum == signal.SIGINT else SystemExit(128 + signum)
    vars(error)["_signal"] = signum
    if signum not in (signal.SIGINT, signal.SIGTERM) and saved and is_main and detection_is_on(os.environ):
        with catching_signals():  # a launcher answers another rank's exit with SIGTERM, which must not stop the request
            slurm.requeue()
    handler = signal.getsignal(signum)
    if signum != signal.SIGINT and callable(handler) and state.active is None:  # the script's own, held back so far
        handler(signum, None)
    raise error


def signal_behind(error: BaseException) -> int:
    """The signal for which `leave_interrupted` raised this, or 0."""
    return vars(error).get("_signal", 0)


def ends_at_once(error: BaseException | None) -> bool:
    """Whether this exception comes from a second signal, after which nothing is waited for."""
    return isinstance(error, KeyboardInterrupt) or hasattr(error, "_at_once")


def exit_with_parent() -> None:
    """Kills this process and its children once its parent is gone. A killed torchrun leaves its workers running."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        # Slurm's warning signal kills torchrun, and may reach us a moment later. We then save, and end by ourselves.
        time.sleep(1.0)
        if state.warned or signal.SIGUSR1 in signal.sigpending():
            time.sleep(DEFAULT_TIMEOUT)
        for process in [*psutil.Process().children(recursive=True), psutil.Process()]:
            with contextlib.suppress(psutil.Error):
                process.kill()

    if os.name == "posix":
        threading.Thread(target=watch, name="abreast launcher watch", daemon=True).start()


def _shield_forked_child() -> None:
    """Slurm and torchrun signal DataLoader workers too, and one that dies takes the unfinished step with it.

    So a child forked while signals are caught obeys only its parent's SIGTERM. It still ends when its parent does.
    """
    if state.active is None:
        return
    state.active.listeners.clear()
    signal.set_wakeup_fd(-1)  # or the parent would take this child's signals for its own
    if not hasattr(signal, "sigtimedwait"):
        return
    parent = os.getppid()

    def obey_parent() -> None:
        while os.getppid() == parent:
            sender = signal.sigtimedwait([signal.SIGTERM], 1.0)
            if sender is not None and sender.si_pid == parent:
                break
        os._exit(0)  # as a DataLoader worker does; its parent takes any other status for a crash

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=obey_parent, daemon=True).start()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_shield_forked_child)
