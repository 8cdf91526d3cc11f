"""The sentinel and the watchdog read the stack of a thread that goes on running."""

import signal
import subprocess
import sys

import pytest

SCRIPT = """
import ctypes, faulthandler, gc, threading, time
from abreast.comm import calls, sentinel

faulthandler.enable()
sentinel.PERIOD, me, reads = 0, threading.get_ident(), []


class Garbage:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        time.sleep(0.001)  # lets other threads run, as freeing a tensor does


def descend(depth):
    return descend(depth - 1) if depth else time.sleep(0.0001)


def check():
    for read in (calls.in_debugger, calls.entry_point, calls.call_site, calls.format_stack):
        Garbage()
        read(calls.frame_of(me))
    reads.append(gc.isenabled())


gc.freeze()
gc.set_threshold(5)
with sentinel.checking(check):
    while len(reads) < 100:
        descend(400)
        time.sleep(0.001)
print("survived", all(reads), flush=True)
with sentinel.checking(lambda: ctypes.string_at(0)):
    time.sleep(60)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it ends by a signal")
def test_reading_a_stack_survives_collections_and_a_real_crash_shows_its_place(tmp_path):
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert done.stdout == "survived True\n", done.stderr
    assert done.returncode == -signal.SIGSEGV and "in string_at" in done.stderr
