import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests import simulator
from tests.support.accelerator import ACCELERATOR, ACCELERATORS

# Scripts that tests start import the tests' own modules.
ROOT = Path(__file__).parents[1]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))

# A shell starts a background job with Ctrl-C ignored, and the processes that tests interrupt would inherit that.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

# Tests give loader workers local classes and functions, which Python 3.14's default start method cannot pickle.
if sys.platform == "linux":
    multiprocessing.set_start_method("fork", force=True)

# Tests run more ranks than there are cores. gloo's thread spins if it preempts the one that holds its lock, and under
# this policy, which child processes inherit, a thread that wakes preempts no other.
if sys.platform == "linux":
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

torch.set_num_threads(1)
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def no_process_group_is_left():
    """Training alone under "fsdp" or "torch-ddp" makes a default group on loopback, which no other file may see."""
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.pop(name, None)


@pytest.fixture
def temporary():
    """A folder to be a job's TMPDIR. Loader workers put sockets there, whose paths `tmp_path` would make too long."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield Path(folder)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Only `gpu` tests see an accelerator. In all others `devices=2` means CPU processes, on any machine."""
    marks = list(item.iter_markers("gpu"))
    os.environ["ABREAST_USE_CPU"] = "0" if marks else "1"
    for mark in marks:
        count, kind = mark.kwargs.get("count", 1), mark.kwargs.get("kind", ACCELERATOR.type)
        if count > ACCELERATORS or kind != ACCELERATOR.type:
            pytest.skip(f"needs {count} {mark.kwargs.get('kind', 'accelerator')} device(s)")
        if mark.kwargs.get("simulated") and not simulator.DEVICES:
            pytest.skip("needs the simulator")
