"""torch is imported only in functions here: the process that hands out the tests to xdist's workers needs none."""

import collections
import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests import simulator
from tests.startup.sitecustomize import collector_paused

# Scripts that tests start import the tests' own modules. The simulator's sitecustomize must come before ours.
ROOT = Path(__file__).parents[1]
PATH = [str(ROOT), os.environ.get("PYTHONPATH"), str(ROOT / "tests/startup")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, PATH))

# The files that take longest, roughly in that order. One that started last would leave the other workers idle.
LONG_FILES = """
    launcher/test_slurm launcher/test_real_launchers launcher/test_elastic storage/test_s3 strategies/test_horovod
    checkpoint/test_benchmarks test_packaging verify/test_verify emergency/test_deaths strategies/test_fsdp
    strategies/test_mesh strategies/test_transformers test_examples comm/test_stalls verify/test_gallery
    systems/test_windows
""".split()  # noqa: SIM905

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

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would start with the files that have the most tests


def pytest_ignore_collect(collection_path, config):
    """Importing peft would cost each worker seconds, for tests that are then deselected."""
    unwanted = config.option.markexpr in ("gpu", "not backend and not gpu")
    return (unwanted and collection_path == ROOT / "tests/strategies/test_transformers.py") or None


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    with collector_paused(freeze=True):
        if not session.config.pluginmanager.has_plugin("dsession"):
            import torch

            torch.set_num_threads(1)
        return (yield)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """xdist's workers get the long files first, and then the others by their number of tests."""
    if hasattr(config, "workerinput"):
        places = {ROOT / f"tests/{name}.py": place for place, name in enumerate(LONG_FILES)}
        counts = collections.Counter(item.path for item in items)
        items.sort(key=lambda item: (places.get(item.path, len(places)), -counts[item.path], item.path))


@pytest.fixture(autouse=True, scope="session")
def fork_server_knows_the_large_imports():
    """Otherwise it learns each one from the first launch that needs it, in which every rank imports it too."""
    from abreast.launcher import warm_start

    names = ["pytest", "hypothesis", "torch._dynamo", "sklearn.metrics"]
    warm_start._learned.update(dict.fromkeys(name for name in names if name in sys.modules))


@pytest.fixture(autouse=True, scope="module")
def no_process_group_is_left():
    """Training alone under "fsdp" or "torch-ddp" makes a default group on loopback, which no other file may see."""
    import torch

    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.pop(name, None)


@pytest.fixture(autouse=True, scope="module")
def nothing_compiled_is_left():
    """Once a process has compiled something, `fit` notices less of what a step does, which no other file may see."""
    import torch

    from abreast import _torch

    yield
    if _torch.has_compiled():
        torch.compiler.reset()


@pytest.fixture
def temporary():
    """A folder to be a job's TMPDIR. Loader workers put sockets there, whose paths `tmp_path` would make too long."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield Path(folder)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Only `gpu` tests see an accelerator. In all others `devices=2` means CPU processes, on any machine."""
    from tests.support.accelerator import ACCELERATOR, ACCELERATORS

    marks = list(item.iter_markers("gpu"))
    os.environ["ABREAST_USE_CPU"] = "0" if marks else "1"
    for mark in marks:
        count, kind = mark.kwargs.get("count", 1), mark.kwargs.get("kind", ACCELERATOR.type)
        if count > ACCELERATORS or kind != ACCELERATOR.type:
            pytest.skip(f"needs {count} {mark.kwargs.get('kind', 'accelerator')} device(s)")
        if mark.kwargs.get("simulated") and not simulator.DEVICES:
            pytest.skip("needs the simulator")
