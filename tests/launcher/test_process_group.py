"""Processes that a launcher started meet through its variables.

To spare each an import of torch they are workers that forget their own world. test_real_launchers.py has real ones.
"""

import os
import socket

import psutil
import pytest
import torch
import torch.distributed as dist

import abreast
from abreast import comm
from abreast.errors import CollectiveError, SetupError
from abreast.launcher import attempt, join, plan_for, process_group, rendezvous
from abreast.launcher.environment import Cluster
from abreast.launcher.plan import Hardware
from abreast.strategies.needs import Needs
from tests.launcher import jobs
from tests.reference import assert_same_weights
from tests.support.processes import reserved_port


def started_with(environments, fn, *args):
    """Calls fn in one process per environment. Errors of set-up come back as text."""

    def run():
        world = abreast.world()
        comm.set_current(None)
        vars(process_group.job).update(vars(type(process_group.job)()))
        os.environ.update(pair.split("=") for pair in environments[world.rank].split())
        try:
            result = fn(*args)
        except (SetupError, CollectiveError) as error:
            result = str(error)
        world.barrier()
        return result

    return abreast.launch(run, devices=["cpu"] * len(environments), timeout=200)


@pytest.fixture
def master():
    with reserved_port() as port:
        yield f"MASTER_ADDR=127.0.0.1 MASTER_PORT={port}"


def where(timeout=60):
    world = join(plan_for("cpu", Needs()), timeout=timeout)
    assert abreast.world() is world
    listening = {c.laddr.ip for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN}
    assert listening <= {"127.0.0.1"}
    return world.all_gather_object(world.rank), world.local_rank, world.node_rank, comm.transport_name(world)


@pytest.mark.parametrize(
    "variables",
    [
        "RANK={rank} WORLD_SIZE=2 {master}",
        "OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE={job}",
        "PMI_RANK={rank} PMI_SIZE=2",
        "SLURM_JOB_ID={job} SLURM_STEP_ID=0 SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=1",
    ],
    ids=["by hand", "Open MPI", "PMI", "srun"],
)
def test_ranks_of_one_host_meet_on_loopback_and_share_memory(variables, master):
    environments = [variables.format(rank=rank, master=master, job=os.getpid()) for rank in range(2)]
    assert started_with(environments, where) == [([0, 1], rank, 0, "shm") for rank in range(2)]


def test_local_ranks_are_found_when_the_launcher_gives_only_nodes(master):
    environments = [f"RANK={rank} WORLD_SIZE=3 GROUP_RANK={rank % 2} {master}" for rank in range(3)]
    places = [(0, 0), (0, 1), (1, 0)]
    assert started_with(environments, where) == [([0, 1, 2], *place, "gloo") for place in places]


def test_a_rank_that_never_arrives_is_named(master):
    timeouts = {"0": 2, "2": 60}
    environments = [f"RANK={rank} WORLD_SIZE=4 {master}" for rank in timeouts]
    first, other = started_with(environments, lambda: where(timeouts[os.environ["RANK"]]))
    assert "rank 1" in first and "rank 3 did not arrive" in first
    assert "rank 1" in other and "rank 3 did not arrive" in other


def test_a_rank_0_that_never_listens_is_named(master):
    environments = [f"RANK=1 WORLD_SIZE=2 {master}", "PMI_RANK=1 PMI_SIZE=2"]
    by_address, by_host = started_with(environments, where, 0.2)
    assert "rank 0 does not answer at 127.0.0.1" in by_address and "MASTER_ADDR" in by_address
    assert "rank 0 is not on this host" in by_host and "MASTER_ADDR" in by_host


def test_ranks_that_disagree_on_the_size_all_hear_of_it(master):
    for text in started_with([f"RANK=0 WORLD_SIZE=3 {master}", f"RANK=1 WORLD_SIZE=2 {master}"], where):
        assert "WORLD_SIZE" in text and "3 on rank 0, 2 on rank 1" in text


def test_two_processes_with_one_rank_are_refused(master):
    for text in started_with([f"RANK={rank} WORLD_SIZE=3 {master}" for rank in (0, 1, 1)], where):
        assert "2 processes have been given rank 1" in text


def test_a_port_in_use_is_named():
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(SetupError, match=r"cannot listen.*MASTER_PORT"),
    ):
        rendezvous.serve_store("127.0.0.1", taken.getsockname()[1], 5)


def test_a_barrier_is_not_misled_by_an_earlier_one_in_the_same_store(tmp_path):
    def work():
        world, store = abreast.world(), dist.FileStore(str(tmp_path / "store"), -1)
        calls = []
        for size in (3, 2, 3):
            if world.rank < size:
                calls.append(rendezvous.barrier(store, Cluster("test", "", world.rank, size), 60))
            world.barrier()
        return [(prefix, info.local_size) for prefix, info in calls]

    first, second, third = abreast.launch(work, devices=["cpu"] * 3)
    assert first == second and third == [first[0], first[2]]
    assert [size for _, size in first] == [3, 2, 3] and len({prefix for prefix, _ in first}) == 3


@pytest.mark.parametrize("ours_first", [False, True])
def test_a_script_may_make_its_own_process_group(master, tmp_path, ours_first):
    def work():
        if ours_first:
            abreast.world()
            dist.init_process_group("gloo")  # on the port that we already listen on
        else:
            rank = int(os.environ.pop("RANK"))
            dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=rank, world_size=2)
        group, model = dist.group.WORLD, jobs.fit(jobs.make_trainer(devices="cpu"))
        dist.all_reduce(total := torch.ones(1))
        return model, (dist.group.WORLD is group, total.item(), comm.transport_name(abreast.world()))

    environments = [f"RANK={rank} WORLD_SIZE=2 GLOO_SOCKET_IFNAME=lo {master}" for rank in range(2)]
    for model, facts in started_with(environments, work):
        assert facts == (True, 2, "shm")
        assert_same_weights(model, jobs.plain_weights())


def test_ddp2_is_threads_in_each_nodes_process_and_a_loss_can_span_the_node(master):
    def step(model, batch):
        world = abreast.world()
        assert (world.size, world.node.size, world.node.all_gather_object(os.getpid())) == (4, 2, [os.getpid()] * 2)
        return jobs.loss_of(model, batch)

    def work():
        trainer = jobs.make_trainer(step, devices=["cpu"] * 2, strategy="ddp2", nodes=2)
        trainer.fit(jobs.make_loader(), epochs=1)
        return jobs.fit(trainer), abreast.world().is_main

    results = started_with([f"NODE_RANK={node} {master}" for node in range(2)], work)
    assert [is_main for _, is_main in results] == [True, False]
    for model, _ in results:
        assert_same_weights(model, jobs.plain_weights())


def error_of(call, *args, **options):
    with pytest.raises(Exception) as caught:
        call(*args, **options)
    return f"{caught.typename}: {caught.value}"


class Unloadable:
    def __reduce__(self):
        return int, ("only a worker fails",)


def refusals(run_dir, **options):
    """Node 0 finds an earlier run in its folder, and then node 1 has something that it cannot hand to its ranks."""
    node, trainer = int(os.environ["NODE"]), jobs.make_trainer(run_dir=run_dir, **options)
    first = error_of(jobs.fit, trainer)
    assert "holds an earlier run" in first
    assert first.startswith("CollectiveError: node 0 could not start" if node else "CheckpointError")
    if trainer._plan()[0].workers == "processes":
        for bad in ((each for each in ()), Unloadable()):
            text = error_of(abreast.launch, print, bad if node else None, **options)
            assert "args[0]" in text and ("CollectiveError: node 1 could not start" in text) == (node == 0)


def test_each_node_starts_its_own_workers_and_all_hear_why_one_cannot(master, tmp_path):
    by_hand, by_kubeflow = tmp_path / "by hand", tmp_path / "by Kubeflow"
    by_hand.mkdir(), by_kubeflow.mkdir()

    def work():
        node = int(os.environ["NODE"])
        jobs.main([str(by_hand), "--devices", "2"])
        refusals(by_hand / "run", devices=["cpu"] * 2)
        del os.environ["NODE_RANK"], os.environ["NNODES"]
        variables = jobs.pod(node, "127.0.0.1", os.environ["MASTER_PORT"], 2)
        os.environ.update({name: str(value) for name, value in variables.items()})
        jobs.main([str(by_kubeflow), "--auto"])
        os.environ["SLURM_RESTART_COUNT"] = str(3 * node)
        return abreast.launch(lambda: (abreast.world().rank, attempt()))

    environments = [f"NODE={node} NODE_RANK={node} NNODES=2 {master}" for node in range(2)]
    assert started_with(environments, work) == [[(rank, 3) for rank in range(4)]] * 2
    for folder in (by_hand, by_kubeflow):
        assert jobs.places(folder) == jobs.TWO_BY_TWO
        jobs.assert_plain_result(folder, callers=2)


@pytest.mark.parametrize("restarts", [0, 1])
def test_nodes_with_threads_agree_on_a_restart_before_node_0_judges_the_run_folder(master, tmp_path, restarts):
    jobs.make_trainer(devices="cpu", run_dir=tmp_path).fit(jobs.make_loader())
    options = {"devices": ["cpu"] * 2, "strategy": "ddp2"}

    def work():
        if not restarts:
            refusals(tmp_path, **options)
        trainer = jobs.make_trainer(run_dir=tmp_path, **options)
        return jobs.fit(trainer, resume=not restarts), attempt()

    counts = [f"NODE={n} RANK={n} WORLD_SIZE=2 TORCHELASTIC_RESTART_COUNT={n * restarts} {master}" for n in range(2)]
    for model, count in started_with(counts, work):
        assert count == restarts
        assert_same_weights(model, jobs.plain_weights())


@pytest.mark.gpu(count=2, kind="cuda")
def test_sruns_tasks_that_see_one_gpu_each_may_not_share_it_unless_asked(master):
    def work():
        process_group.find_hardware = lambda: Hardware("cuda", 1)
        devices = ["cuda:0"] * 2 if os.environ.get("LISTED") else "auto"
        return join(plan_for(devices, Needs()), timeout=60).size

    step = f"SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=1 {master} SLURM_PROCID"
    for text in started_with([f"{step}={rank}" for rank in range(2)], work):
        assert "rank 0, rank 1 one and the same GPU" in text and "--gres=gpu:2 or --gpus-per-task=1" in text
    assert started_with([f"{step}={rank} LISTED=1" for rank in range(2)], work) == [2, 2]
    assert started_with([f"{step}={rank} CUDA_VISIBLE_DEVICES={rank}" for rank in range(2)], work) == [2, 2]
