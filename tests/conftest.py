import multiprocessing
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

# Scripts that tests start import the tests' own modules.
ROOT = Path(__file__).parents[1]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))

# A shell starts a background job with Ctrl-C ignored, and the processes that tests interrupt would inherit that.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

# Tests give loader workers local classes and functions, which Python 3.14's default start method cannot pickle.
if sys.platform == "linux":
    multiprocessing.set_start_method("fork", force=True)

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


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpu"):
        needed, present = mark.kwargs.get("count", 1), torch.cuda.device_count()
        if present < needed:
            pytest.skip(f"needs {needed} CUDA device(s), and this machine has {present}")
