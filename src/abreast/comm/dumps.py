"""The stacks that no Python thread can take: of a process whose GIL is held by native code, and of loader workers.

faulthandler writes both from a signal handler. This works on Linux only.
"""

from __future__ import annotations

import atexit
import ctypes
import faulthandler
import functools
import os
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from typing import Any

import psutil

SUPPORTED = sys.platform == "linux"


class _Event(ctypes.Structure):
    """struct sigevent. The zeros that follow the signal's number ask for that signal to be sent."""

    _fields_ = (("value", ctypes.c_void_p), ("number", ctypes.c_int), ("rest", ctypes.c_int * 14))


@functools.cache
def _timers() -> Any:
    for name in (None, "librt.so.1"):
        with suppress(OSError):
            if hasattr(library := ctypes.PyDLL(name), "timer_create"):
                return library
    return None


class GilAlarm:
    """Prints all threads' stacks unless it is set again in time, for which Python must be able to run.

    `faulthandler.dump_traceback_later` and `setitimer` each have one timer, which pytest or the script may be using,
    and both would go off when a suspended process resumes. This is a timer of its own, and sends SIGTTOU: a pending
    stop signal is the only kind that SIGCONT discards.
    """

    def __init__(self) -> None:
        self._timer: ctypes.c_void_p | None = None
        self._blocked = False
        self.is_set = False
        self._set_at = self._seconds = 0.0

    def open(self) -> bool:
        """Takes the alarm, if it is free and this is the main thread."""
        if self._timer is not None or not SUPPORTED or threading.current_thread() is not threading.main_thread():
            return False
        if callable(signal.getsignal(signal.SIGTTOU)) or _timers() is None:
            return False
        timer = ctypes.c_void_p()
        if _timers().timer_create(time.CLOCK_MONOTONIC, ctypes.byref(_Event(0, signal.SIGTTOU)), ctypes.byref(timer)):
            return False
        # Another thread then takes the signal, so that it does not interrupt the native call.
        self._blocked = signal.SIGTTOU not in signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
        faulthandler.register(signal.SIGTTOU, file=2)
        self._timer = timer
        return True

    def set(self, seconds: float) -> None:
        """0 cancels it."""
        if (timer := self._timer) is not None:
            self.is_set, self._set_at, self._seconds = seconds > 0, time.monotonic(), seconds
            _timers().timer_settime(timer, 0, (ctypes.c_long * 4)(0, 0, int(seconds), int(seconds % 1 * 1e9)), None)

    def went_off_after(self) -> float:
        """The time since it was set, if it has gone off. Otherwise 0."""
        passed = time.monotonic() - self._set_at
        return passed if self.is_set and passed > self._seconds else 0.0

    def close(self, forked: bool = False) -> None:
        if (timer := self._timer) is None:
            return
        self._timer, self.is_set = None, False
        if not forked:  # a child inherits no timer
            _timers().timer_delete(timer)
        if self._blocked:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTTOU])
        faulthandler.unregister(signal.SIGTTOU)


class Children:
    """Processes that are forked while this is open write their stacks to a shared file on SIGWINCH.

    Any other process ignores that signal.
    """

    def __init__(self) -> None:
        self.users = 0
        self._file: int | None = None
        self._reading = threading.Lock()

    def before_fork(self) -> None:
        if self.users and self._file is None:
            with suppress(OSError), tempfile.TemporaryFile() as file:
                self._file = os.dup(file.fileno())

    def in_child(self) -> None:
        if self.users and self._file is not None and signal.getsignal(signal.SIGWINCH) == signal.SIG_DFL:
            faulthandler.register(signal.SIGWINCH, file=self._file, all_threads=False)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGWINCH])  # `perf` starts its command with it blocked
        self.users, self._file, self._reading = 0, None, threading.Lock()

    def release(self) -> None:
        self.users = max(self.users - 1, 0)
        if not self.users and self._file is not None:
            with self._reading:
                file, self._file = self._file, None
                os.close(file)

    def loader_stacks(self) -> list[str]:
        """The distinct stacks of the DataLoader workers that are making a batch, innermost call last."""
        with self._reading, suppress(psutil.Error, OSError):
            if self._file is None:
                return []
            me, stacks = psutil.Process(), []
            for child in [child for child in me.children() if _is_copy(child, me)][:32]:
                lines = self._ask(child, self._file)
                end = next((at for at, line in enumerate(lines) if line.endswith(" in _worker_loop")), 0)
                if end and not lines[end - 1].endswith(" in get"):  # else it waits for work
                    stacks.append("\n".join(reversed(lines[:end][:12])))
            return list(dict.fromkeys(stacks))
        return []

    @staticmethod
    def _ask(child: psutil.Process, file: int) -> list[str]:
        os.ftruncate(file, 0)
        os.lseek(file, 0, os.SEEK_SET)
        child.send_signal(signal.SIGWINCH)
        text = b""
        for _ in range(20):
            time.sleep(0.005)
            if text == (text := os.pread(file, 1 << 16, 0)) and text:
                break
        return [line for line in text.decode(errors="replace").splitlines() if line.startswith("  File")]


def _is_copy(child: psutil.Process, parent: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return child.exe() == parent.exe()
    return False


alarm, children = GilAlarm(), Children()
atexit.register(alarm.close)  # once faulthandler has shut down, the signal would stop the process
if SUPPORTED:
    os.register_at_fork(before=children.before_fork, after_in_child=children.in_child)
    os.register_at_fork(after_in_child=functools.partial(alarm.close, forked=True))
