"""The plan is a pure function of the arguments, the hardware and the environment."""

import pytest
import torch

from abreast.errors import SetupError
from abreast.launcher.backend import make_plan
from abreast.launcher.environment import detect, first_host, restarts_by_launcher
from abreast.launcher.plan import Hardware
from abreast.strategies.needs import Needs

CPU, GPUS = Hardware(), Hardware("cuda", 4)
DP, DDP2 = Needs("dp", replicas="threads"), Needs("ddp2", replicas="node-threads")
MASTER = "MASTER_ADDR=10.0.0.1 MASTER_PORT=5000"
TORCHRUN = f"TORCHELASTIC_RUN_ID=x RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 GROUP_RANK=1 {MASTER}"
BATCH = "SLURM_JOB_ID=7 SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODEID=0 SLURM_NNODES=4 SLURM_NODELIST=a"
SRUN = (
    f"{BATCH} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=5 SLURM_STEP_NUM_NODES=3 SLURM_STEP_TASKS_PER_NODE=2(x2),1 "
    "SLURM_STEP_NODELIST=a[2-4] SLURM_PROCID=3 SLURM_LOCALID=1 SLURM_NODEID=1"
)
TASK_PER_NODE = f"{SRUN} SLURM_STEP_NUM_TASKS=3 SLURM_STEP_TASKS_PER_NODE=1(x3) SLURM_PROCID=1 SLURM_LOCALID=0"
OMPI = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2"
HYDRA = "PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2"
HOROVOD = "HOROVOD_RANK=1 HOROVOD_SIZE=2 HOROVOD_LOCAL_RANK=1 HOROVOD_LOCAL_SIZE=2 HOROVOD_CROSS_RANK=0"


def environ(text):
    return dict(pair.split("=", 1) for pair in text.split())


def plan(devices="auto", variables="", hardware=CPU, needs=None, nodes=None):
    return make_plan(devices, needs or Needs("auto"), nodes, environ(variables), hardware)


@pytest.mark.parametrize(
    ("devices", "hardware", "names", "workers"),
    [
        ("auto", CPU, ["cpu"], None),
        (3, CPU, ["cpu"] * 3, "processes"),
        ("cpu", GPUS, ["cpu"], None),
        (["cpu", "cpu"], GPUS, ["cpu"] * 2, "processes"),
        ("auto", GPUS, [f"cuda:{index}" for index in range(4)], "processes"),
        (torch.device("cuda"), GPUS, [f"cuda:{index}" for index in range(4)], "processes"),
        (2, GPUS, ["cuda:0", "cuda:1"], "processes"),
        (["cuda:2", "cuda:3"], GPUS, ["cuda:2", "cuda:3"], "processes"),
        ([3, 1], GPUS, ["cuda:3", "cuda:1"], "processes"),
        ("cuda:1", GPUS, ["cuda:1"], None),
        ("auto", Hardware("mps", 1), ["mps:0"], None),
        ("xla", Hardware(xla_cores=2), ["xla:0", "xla:1"], "xla"),
        (["xla:1"], Hardware(xla_cores=2), ["xla:1"], None),
    ],
)
def test_devices(devices, hardware, names, workers):
    made = plan(devices, hardware=hardware)
    assert ([str(device) for device in made.devices], made.workers, made.size) == (names, workers, len(names))
    assert made.strategy == ("xla" if made.device_kind == "xla" else "ddp")


@pytest.mark.parametrize(
    ("devices", "hardware", "message"),
    [
        (5, GPUS, "more cuda devices than the 4"),
        (["cuda:4"], GPUS, "names cuda:4, but this host has 4"),
        ("cuda", CPU, "finds no accelerator"),
        ("gpu", GPUS, "Unknown device 'gpu'. Choose one of: 'auto', 'cpu', 'cuda'"),
        ("cuda:x", GPUS, "Unknown device"),
        ("cuda:256", GPUS, "Unknown device"),
        (["cpu", "cuda:0"], GPUS, "mixes kinds"),
        ([], CPU, "must name 1 to 1024"),
        (3, Hardware("xla", 0, 4), "one core or on all 4"),
        *((bad, CPU, "must be a count from 1 to 1024") for bad in (0, -1, True, 2.0, None, 10**9)),
    ],
)
def test_bad_devices(devices, hardware, message):
    with pytest.raises(SetupError, match=message):
        plan(devices, hardware=hardware)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (TORCHRUN, ("torchrun", 3, 4, 1, 2, 1, "10.0.0.1")),
        (f"{SRUN} {TORCHRUN}", ("torchrun", 3, 4, 1, 2, 1, "10.0.0.1")),
        (f"RANK=1 WORLD_SIZE=2 {MASTER}", ("RANK and WORLD_SIZE", 1, 2, None, None, None, "10.0.0.1")),
        (SRUN, ("srun", 3, 5, 1, 2, 1, "a2")),
        (f"{SRUN} SLURM_PTY_PORT=1", ("srun", 3, 5, 1, 2, 1, "a2")),
        (f"{SRUN} SLURM_PROCID=4 SLURM_LOCALID=0 SLURM_NODEID=2 {MASTER}", ("srun", 4, 5, 0, 1, 2, "10.0.0.1")),
        (f"{SRUN} PMI_RANK=3 PMI_SIZE=5", ("srun", 3, 5, 1, 2, 1, "a2")),
        (f"{SRUN} SLURM_STEP_NUM_NODES=1 SLURM_NODEID=0", ("srun", 3, 5, 1, 5, 0, None)),
        (OMPI, ("mpirun", 1, 2, 1, 2, None, None)),
        (f"{SRUN} {OMPI}", ("mpirun", 1, 2, 1, 2, None, None)),
        (f"{OMPI} OMPI_COMM_WORLD_SIZE=4 {MASTER}", ("mpirun", 1, 4, 1, 2, None, "10.0.0.1")),
        (f"{SRUN} {HYDRA}", ("mpirun", 1, 2, 1, 2, None, None)),
        ("PMI_RANK=1 PMI_SIZE=2", ("mpirun", 1, 2, None, None, None, None)),
        (f"{OMPI} {HOROVOD}", ("horovodrun", 1, 2, 1, 2, 0, None)),
        (f"NODE_RANK=1 NNODES=2 {MASTER}", ("NODE_RANK", 1, 2, 0, 1, 1, "10.0.0.1")),
    ],
)
def test_the_nearest_launcher_gives_the_place(variables, expected):
    found = detect(environ(variables))
    place = (found.rank, found.size, found.local_rank, found.local_size, found.node_rank)
    assert (found.launcher, *place, found.address) == expected
    assert detect(environ(f"{variables} ABREAST_DETECT=0")) is None


@pytest.mark.parametrize(
    "variables",
    [
        BATCH,
        f"{BATCH} SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=8",
        f"{BATCH} SLURM_STEP_ID=2 SLURM_STEP_NUM_TASKS=1 SLURM_STEP_NUM_NODES=1",
        "SLURM_JOB_ID=7 SLURM_NTASKS=8",
        "LOCAL_RANK=-1 RANK=-1 WORLD_SIZE=1",
        "NODE_RANK=0 NNODES=1",
        MASTER,
    ],
)
def test_a_process_on_its_own_starts_its_own_workers(variables):
    made = plan(2, variables)
    assert (made.cluster, made.workers, made.size) == (None, "processes", 2)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("RANK=1", "has RANK=1 but not WORLD_SIZE"),
        ("WORLD_SIZE=2", "has WORLD_SIZE=2 but not RANK"),
        ("LOCAL_RANK=1", "has LOCAL_RANK=1 but not RANK"),
        ("RANK=0 WORLD_SIZE=2", "not MASTER_ADDR and MASTER_PORT"),
        (f"{TORCHRUN} RANK=4", "RANK=4 must be less than WORLD_SIZE=4"),
        (f"{TORCHRUN} LOCAL_RANK=2", "LOCAL_RANK=2 must be less than LOCAL_WORLD_SIZE=2"),
        (f"{TORCHRUN} RANK=one", "RANK='one' must be a whole number"),
        (f"{TORCHRUN} MASTER_PORT=70000", "MASTER_PORT=70000 must be between"),
        (f"NNODES=2 {MASTER}", "has NNODES=2 but not NODE_RANK"),
        (f"NODE_RANK=1 {MASTER}", "does not give the number of nodes"),
        (f"NODE_RANK=2 NNODES=2 {MASTER}", "NODE_RANK=2 must be less than"),
        ("NODE_RANK=1 NNODES=2 MASTER_ADDR=a", "not MASTER_PORT"),
        (f"{OMPI} OMPI_COMM_WORLD_SIZE=4", "several hosts, but not MASTER_ADDR and MASTER_PORT.*horovodrun --gloo"),
        ("PMI_RANK=1", "not PMI_SIZE"),
        (f"{SRUN} SLURM_NODEID=", "not SLURM_NODEID"),
        ("ABREAST_DETECT=maybe", "must be 0 or 1"),
    ],
)
def test_an_incomplete_or_contradictory_environment_names_its_variables(variables, message):
    with pytest.raises(SetupError, match=message):
        plan("auto", variables)


def test_a_count_must_agree_with_the_launchers_total_or_its_count_per_node():
    for devices in ("auto", "cpu", 2, 4):
        assert (plan(devices, TORCHRUN).starts, plan(devices, TORCHRUN).size) == (False, 4)
    for devices, variables in [(1, TORCHRUN), (3, TORCHRUN), (4, SRUN), (3, OMPI), (3, HOROVOD)]:
        with pytest.raises(SetupError, match=rf"devices={devices} contradicts .*(SIZE|TASKS)=\d.*ABREAST_DETECT=0"):
            plan(devices, variables)
    with pytest.raises(SetupError, match="2 ranks on this node, but it has 1 cuda"):
        plan("auto", TORCHRUN, Hardware("cuda", 1))
    assert plan("auto", SRUN, Hardware("cuda", 1)).devices == (torch.device("cuda:0"),)


def test_a_process_per_node_starts_that_nodes_workers():
    for made, size in [
        (plan(2, TASK_PER_NODE), 6),
        (plan("auto", TASK_PER_NODE, GPUS), 12),
        (plan(2, f"NODE_RANK=1 {MASTER}", nodes=3), 6),
        (plan(2, f"NODE_RANK=1 WORLD_SIZE=8 {MASTER}"), 8),
    ]:
        assert (made.workers, made.size, made.is_main) == ("processes", size, False)
    assert not plan("auto", TASK_PER_NODE).starts


def test_a_missing_node_rank_is_never_taken_for_0():
    with pytest.raises(SetupError, match="nodes=2 but not NODE_RANK"):
        plan(2, MASTER, nodes=2)
    with pytest.raises(SetupError, match="nodes=2 contradicts NNODES=3"):
        plan(2, f"NODE_RANK=0 NNODES=3 {MASTER}", nodes=2)
    with pytest.raises(SetupError, match="nodes=2 contradicts srun"):
        plan(2, TASK_PER_NODE, nodes=2)


def test_threads():
    assert (plan(3, needs=DP).workers, plan(1, needs=DP).workers) == ("threads", None)
    made = plan(2, TASK_PER_NODE, needs=DDP2)
    assert (made.workers, made.size) == ("threads", 6)
    with pytest.raises(SetupError, match=r"'dp' is one process.*Use 'ddp2'"):
        plan(2, TORCHRUN, needs=DP)
    with pytest.raises(SetupError, match="started 2 on this node"):
        plan("auto", TORCHRUN, GPUS, DDP2)


def test_slurms_port_is_the_same_within_a_step_and_differs_between_steps_and_jobs():
    changes = ("", "SLURM_PROCID=2 SLURM_LOCALID=0", "SLURM_STEP_ID=1", "SLURM_JOB_ID=8")
    ports = [detect(environ(f"{SRUN} {change}")).port for change in changes]
    assert ports[0] == ports[1] and len(set(ports)) == 3


def test_the_first_host_of_a_compressed_list():
    lists = {"n[1-2]": "n1", "gpu[07,09-12],b3": "gpu07", "a,b[1-2]": "a", "r[1-2]n[03-4].x": "r1n03.x", "one": "one"}
    assert {text: first_host(text) for text in lists} == lists


def test_restarts_of_torchrun_and_slurm_add_up():
    assert restarts_by_launcher(environ("TORCHELASTIC_RESTART_COUNT=2 SLURM_RESTART_COUNT=1")) == 3


def test_the_start_up_line_says_what_and_why():
    assert plan(2).describe() == "2 processes on cpu, strategy ddp: devices=2, and no accelerator was found"
    assert (
        plan([2, 3], hardware=GPUS, needs=DP).describe() == "2 threads on cuda:2, cuda:3, strategy dp: devices=[2, 3]"
    )
    assert plan("auto", TORCHRUN).describe() == "4 processes on cpu, strategy ddp: joined torchrun (WORLD_SIZE=4)"
    assert "not started by srun" in plan("auto", BATCH).describe()
