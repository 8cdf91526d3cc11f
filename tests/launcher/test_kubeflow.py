"""Pods as processes on loopback, with the variables that Kubeflow's operators set."""

import contextlib
import sys

import pytest
import torch

from abreast.cli import main
from abreast.errors import SetupError
from abreast.launcher import elastic
from abreast.launcher.elastic import Nodes
from tests.launcher import jobs
from tests.launcher.test_plan import GPUS, OMPI, TORCHRUN, environ, plan
from tests.support.processes import ABREAST, Job, reserved_port

# Pod 1 of 3.
BEFORE_1_7 = "RANK=1 WORLD_SIZE=3 MASTER_ADDR=job-master-0 MASTER_PORT=23456"
TRAINJOB = "PET_NODE_RANK=1 PET_NNODES=3 PET_NPROC_PER_NODE=auto PET_MASTER_ADDR=job-master-0 PET_MASTER_PORT=23456"
PYTORCHJOB = f"{BEFORE_1_7} {TRAINJOB}"
TWO_EACH = f"{PYTORCHJOB} PET_NPROC_PER_NODE=2 WORLD_SIZE=6"
ELASTIC = "PET_NNODES=2:3 PET_RDZV_BACKEND=c10d PET_RDZV_ENDPOINT=job-worker-0:23456 HOSTNAME=job-worker-1"


@pytest.mark.parametrize(
    ("variables", "devices", "each"),
    [
        (BEFORE_1_7, "auto", 4),
        (PYTORCHJOB, "auto", 4),
        (TRAINJOB, "cuda", 4),
        (f"{TRAINJOB} LOCAL_RANK=0", "auto", 4),
        (TWO_EACH, "auto", 2),
        (TWO_EACH, 3, 3),
        (PYTORCHJOB, 12, 4),
        (f"{ELASTIC} PET_NNODES=3:3", "auto", 4),
        (f"{ELASTIC} {TWO_EACH} PET_NNODES=2:2", "auto", 2),
        (f"{ELASTIC} {BEFORE_1_7} PET_NPROC_PER_NODE=2", "auto", 2),
    ],
)
def test_each_pod_starts_a_worker_for_each_device(variables, devices, each):
    made = plan(devices, variables, GPUS)
    assert (made.workers, len(made.devices), made.size) == ("processes", each, 3 * each)
    assert (made.cluster.launcher, made.cluster.rank, made.cluster.port) == ("Kubeflow", 1, 23456)
    assert made.cluster.address == ("job-master-0" if "MASTER_ADDR" in variables else "job-worker-0")


def test_a_pod_on_its_own_and_a_launcher_inside_a_pod():
    assert (plan("auto", PYTORCHJOB).starts, plan("auto", PYTORCHJOB).size) == (False, 3)
    alone = plan("auto", "PET_NNODES=1 PET_NPROC_PER_NODE=2")
    assert (alone.cluster, alone.size) == (None, 2)
    assert plan("auto", f"{TWO_EACH} ABREAST_DETECT=0").size == 1
    for variables, size in [(f"{TWO_EACH} {TORCHRUN}", 4), (f"{ELASTIC} {TORCHRUN}", 4), (f"{TRAINJOB} {OMPI}", 2)]:
        assert (plan("auto", variables, GPUS).starts, plan("auto", variables, GPUS).size) == (False, size)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (ELASTIC, r"PET_NNODES=2:3.*Start the script with `abreast run`"),
        (f"{ELASTIC} PET_NNODES=3 HOSTNAME=node-1", "Start the script with `abreast run`"),
        (f"{ELASTIC} PET_RDZV_BACKEND=etcd", "PET_RDZV_BACKEND=etcd needs torchrun"),
        (f"{ELASTIC} PET_RDZV_ENDPOINT=job", "must be HOST:PORT"),
        ("PET_NNODES=2", "Give the PyTorchJob a Master"),
        (f"{TRAINJOB} PET_MASTER_ADDR=", "not PET_MASTER_ADDR"),
        (f"{TRAINJOB} PET_NODE_RANK=3", "rank 3, which must be less"),
        (f"{TRAINJOB} PET_NNODES=3:2", "must be a count of pods"),
        (f"{TRAINJOB} PET_NPROC_PER_NODE=0", "must be at least 1"),
        (f"{TRAINJOB} PET_NPROC_PER_NODE=8", "PET_NPROC_PER_NODE=8 asks for more cuda devices than the 4"),
    ],
)
def test_variables_that_make_no_job_are_named(variables, message):
    with pytest.raises(SetupError, match=message):
        plan("auto", variables, GPUS)


@pytest.mark.parametrize(
    ("variables", "options", "expected"),
    [
        (BEFORE_1_7, "", (1, Nodes(3, 3, 1, "job-master-0", 23456), 0)),
        (f"{BEFORE_1_7} MASTER_ADDR=other", "", (1, Nodes(3, 3, 1, "other", 23456), 0)),
        (TWO_EACH, "", (2, Nodes(3, 3, 1, "job-master-0", 23456), 0)),
        (TRAINJOB, "--devices 3 --restarts 1", (3, Nodes(3, 3, 1, "job-master-0", 23456), 1)),
        (f"{ELASTIC} PET_MAX_RESTARTS=5", "", (1, Nodes(2, 3, 1, "job-worker-0", 23456), 5)),
        (f"{ELASTIC} HOSTNAME=a PET_MAX_RESTARTS=5", "--restarts 0", (1, Nodes(2, 3, None, "job-worker-0", 23456), 0)),
        ("PET_NNODES=1 PET_NPROC_PER_NODE=2", "", (2, Nodes(), 0)),
    ],
)
def test_abreast_run_takes_its_defaults_from_the_pod(variables, options, expected, monkeypatch):
    for name, value in environ(variables).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(elastic, "run_node", lambda _, __, *place, restarts, timeout: (*place, restarts))
    assert main(["run", *options.split(), __file__]) == expected


GPU = pytest.mark.gpu(count=2, simulated=True)  # two pods on one host would share its real cards


@pytest.mark.parametrize(
    ("kind", "starter", "elastic"),
    [
        pytest.param("cpu", "abreast run", True, marks=pytest.mark.backend),
        pytest.param("cuda", "abreast run", False, marks=GPU),
        pytest.param("cuda", "python", False, marks=GPU),
    ],
)
def test_two_pods_train_on_all_their_devices(kind, starter, elastic, tmp_path):
    """test_process_group.py has plain python on CPUs, and test_real_launchers.py has torchrun."""
    command = [*([sys.executable] if starter == "python" else [*ABREAST, "run"]), jobs.__file__, tmp_path, "--auto"]
    each = 2 if kind == "cpu" else "auto"
    with reserved_port() as port, contextlib.ExitStack() as stack:
        ranged = {"PET_NNODES": "2:3", "PET_RDZV_ENDPOINT": f"127.0.0.1:{port}", "PET_NPROC_PER_NODE": each}
        environments = [ranged if elastic else jobs.pod(rank, "127.0.0.1", port, each) for rank in range(2)]
        for pod in [stack.enter_context(Job(command, env=env)) for env in environments]:
            pod.finish(200)
    assert jobs.places(tmp_path) == jobs.TWO_BY_TWO
    devices = [torch.device("cpu") if kind == "cpu" else torch.device(kind, index) for index in (0, 1, 0, 1)]
    assert [report["device"] for report in jobs.reports(tmp_path)] == list(map(str, devices))
    jobs.assert_plain_result(tmp_path, callers=2 if starter == "python" else 4)
