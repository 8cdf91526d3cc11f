"""One thread that runs checks while a call lasts, whatever the calling thread is blocked in. No check may block.

The thread is stopped around a fork, so that a child such as a DataLoader's worker never inherits a lock that it holds.
"""

from __future__ import annotations

import atexit
import os
import re
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

PERIOD = 0.2
LINGER = 1.0
"""For how many seconds the thread may wait for the next call."""
_FORK_WARNING = ("ignore", re.compile(r"This process .* is multi-threaded"), DeprecationWarning, None, 0)


class _Sentinel:
    def __init__(self) -> None:
        self.checks: list[Callable[[], None]] = []
        self.lock = threading.RLock()
        self.idle_since = 0.0
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()
        self._checked = time.monotonic()
        self._filters: Any = None
        self._ended: int | None = None

    def start(self) -> None:
        if self.checks and (self._thread is None or self._stopping.is_set()):
            self._stopping = threading.Event()
            thread = threading.Thread(target=self._run, args=(self._stopping,), name="abreast sentinel", daemon=True)
            with suppress(RuntimeError):  # no thread can be started, as at exit
                thread.start()
                self._thread = thread

    def stop(self) -> None:
        thread, self._thread = self._thread, None
        self._stopping.set()
        self._remove_filter()
        if thread is None or thread is threading.current_thread():
            return
        thread.join(1.0)  # it may be inside the user's handler of warnings
        self._ended = None if thread.is_alive() else thread.native_id

    def _run(self, stopping: threading.Event) -> None:
        if hasattr(signal, "pthread_sigmask"):  # signals are the other threads' to take, but for `dumps.GilAlarm`
            crashes = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}  # if blocked, they print no stack
            signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGTTOU} - crashes)
        while not stopping.wait(max(0.0, self._checked + PERIOD - time.monotonic())):
            self._checked = time.monotonic()
            self._remove_filter()
            for check in list(self.checks):
                try:
                    check()
                except Exception:  # the other checks must go on
                    traceback.print_exc()
            # Whoever holds the lock may be waiting for this thread to end.
            if not self.checks and time.monotonic() - self.idle_since > LINGER and self.lock.acquire(blocking=False):
                if not self.checks:
                    stopping.set()
                self.lock.release()

    def before_fork(self) -> None:
        self.lock.acquire()
        self.stop()
        # Before Python 3.13 `join` returns a moment before the system's thread ends, which a fork would count.
        ended, self._ended, deadline = self._ended, None, time.monotonic() + 0.1
        while ended and os.path.exists(f"/proc/self/task/{ended}") and time.monotonic() < deadline:
            time.sleep(0.0001)

    def after_fork(self) -> None:
        try:
            # Some releases count the threads only after this hook, and would warn of one that the fork never met.
            with suppress(OSError):
                if self.checks and sys.version_info >= (3, 13) and len(os.listdir("/proc/self/task")) == 1:
                    self._filters, self._checked = warnings.filters, max(self._checked, time.monotonic() - PERIOD / 2)
                    self._filters.insert(0, _FORK_WARNING)
            self.start()
        finally:
            self.lock.release()

    def _remove_filter(self) -> None:
        filters, self._filters = self._filters, None
        with suppress(ValueError):
            (filters or []).remove(_FORK_WARNING)

    def forget(self) -> None:
        self.checks, self.lock = [], threading.RLock()


_sentinel = _Sentinel()
atexit.register(_sentinel.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_sentinel.before_fork, after_in_parent=_sentinel.after_fork, after_in_child=_sentinel.forget
    )


@contextmanager
def checking(check: Callable[[], None], lingers: bool = False) -> Iterator[None]:
    """Calls `check` five times a second. The thread ends with the last such block.

    If that block `lingers`, the thread waits a moment for the next. Starting one takes longer than a small update.
    """
    try:
        with _sentinel.lock:
            _sentinel.checks.append(check)
            _sentinel.start()
        yield
    finally:
        with _sentinel.lock:
            with suppress(ValueError):  # in a forked child
                _sentinel.checks.remove(check)
            _sentinel.idle_since = time.monotonic()
            if not lingers:
                stop_lingering()


def stop_lingering() -> None:
    """Ends the thread now, unless a block is open."""
    with _sentinel.lock:
        if not _sentinel.checks:
            _sentinel.stop()
