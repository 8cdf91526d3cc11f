"""Ctrl-C, SIGTERM and SIGUSR1: record them, let the step finish, and then exit with the signal's status."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from abreast.launcher.environment import detection_is_on

CAUGHT = tuple(getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name))


class Signals:
    received = 0
    """The first signal that came, or 0."""

    def __init__(self) -> None:
        self.listeners: list[Callable[[int], None]] = []
        self._interrupted = False

    def handle(self, number: int, frame: object) -> None:
        if number == signal.SIGINT:
            if self._interrupted:
                raise KeyboardInterrupt
            self._interrupted = True
        self.received = self.received or number
        for listener in self.listeners:
            listener(number)


class _State:
    active: Signals | None = None


state = _State()


@contextlib.contextmanager
def catching_signals() -> Iterator[Signals]:
    """Inside, a signal is only recorded; a second Ctrl-C raises KeyboardInterrupt at once."""
    if state.active is not None or threading.current_thread() is not threading.main_thread():
        yield state.active or Signals()
        return
    state.active = signals = Signals()
    handlers: dict[int, Any] = {number: signal.signal(number, signals.handle) for number in CAUGHT}
    # A script may block the warning signal while it starts up. One that came meanwhile is delivered now.
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, CAUGHT) if hasattr(signal, "pthread_sigmask") else None
    try:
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
    if signum not in (signal.SIGINT, signal.SIGTERM) and saved and is_main:
        _requeue()
    handler = signal.getsignal(signum)
    if signum != signal.SIGINT and callable(handler) and state.active is None:  # the script's own, held back so far
        handler(signum, None)
    raise error


def signal_behind(error: BaseException) -> int:
    """The signal for which `leave_interrupted` raised this, or 0."""
    return vars(error).get("_signal", 0)


def _requeue() -> None:
    job = os.environ.get("SLURM_JOB_ID")
    if not job or not detection_is_on(os.environ):
        return
    print(f"abreast: saved; requeueing Slurm job {job}.", file=sys.stderr, flush=True)
    try:
        # A launcher answers another rank's exit with SIGTERM to this process group, which must not stop the request.
        with catching_signals():
            command = ["scontrol", "requeue", job]
            done = subprocess.run(command, capture_output=True, text=True, timeout=60, start_new_session=True)
        problem = (done.stderr.strip() or f"exit code {done.returncode}") if done.returncode else ""
    except (OSError, subprocess.TimeoutExpired) as error:
        problem = str(error)
    if problem:
        print(f"abreast: `scontrol requeue {job}` failed: {problem}. Submit the job again to resume.", file=sys.stderr)


def _shield_forked_child() -> None:
    """Slurm and torchrun signal DataLoader workers too, and one that dies takes the unfinished step with it.

    So a child forked while signals are caught obeys only its parent's SIGTERM. It still ends when its parent does.
    """
    if state.active is None:
        return
    state.active.listeners.clear()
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
