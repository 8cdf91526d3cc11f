"""Real Horovod, in workers that abreast starts and under horovodrun and torchrun."""

import os
import sys
from contextlib import ExitStack
from ipaddress import ip_address
from pathlib import Path

import psutil
import pytest
import torch

import abreast
from abreast.comm import set_timeout
from abreast.errors import CollectiveError, SetupError, WorkerError
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd, plain_loop
from tests.strategies import matrix
from tests.support import processes
from tests.support.backends import require

pytestmark = pytest.mark.backend
HOROVODRUN = [sys.executable, "-c", "from horovod.runner.launch import run_commandline; run_commandline()"]


@pytest.fixture(scope="module", autouse=True)
def _horovod():
    require("horovod", "netns")


def calling(function, folder):
    return processes.write_script(folder, f"from {__name__} import *\n{function.__name__}({str(folder)!r})")


def on_host_named(name, command):
    """Horovod listens at the address of the host's name, so each test host gets one that leads where it should."""
    return ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', name, *command]


def place():
    import horovod.torch as hvd

    world = abreast.world()
    assert "transport='horovod'" in repr(world)
    return [world.rank, world.size, world.local_rank, hvd.rank(), hvd.size(), hvd.local_rank()]


def groups_out_of_step():
    world = abreast.world()
    group = world.split([[0, 2], [1]])
    for _ in range(world.rank % 2 * 3 + 1):  # by Horovod's own numbering, later calls would no longer pair up
        total = group.all_reduce(torch.tensor(world.rank + 1.0))
    last = group.broadcast(torch.tensor(world.rank), group.size - 1)
    return total.item(), last.item(), world.all_reduce(total).item()


def groups_of_groups():
    world = abreast.world()
    group = world.split([[0, 1], [2]])
    return group.split([[rank] for rank in range(group.size)]).all_reduce(torch.tensor(world.rank)).item()


def adam_from_unequal_starts():
    """Horovod's own broadcast of a fresh Adam would set its step to 1."""
    model = make_model(seed=abreast.world().rank)
    optimizer = torch.optim.Adam(model.parameters(), 0.01 * (1 + abreast.world().rank))
    abreast.Trainer(model, optimizer, loss_of, strategy="horovod", progress=False).fit(make_loader())
    return model.state_dict()


def on_each_rank(folder):
    listening = [each.laddr.ip for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN]
    return {
        "place": place(),
        "listening": listening,
        "checks": abreast.world().self_test(),
        "groups": groups_out_of_step(),
        "nested": groups_of_groups(),
        "adam": adam_from_unequal_starts(),
        "matrix": matrix.run_cases("horovod", folder),
    }


def split_a_group():
    group = abreast.world().split([[0, 1, 2], [3]])
    if group.size == 3:
        group.split([[0, 1], [2]])


def return_early():
    if abreast.world().rank == 0:
        abreast.world().all_reduce(torch.ones(1))


def die():
    if abreast.world().rank == 1:
        os._exit(3)
    abreast.world().barrier()


def with_own_workers(folder):
    ranks = abreast.launch(on_each_rank, Path(folder), devices=3, strategy="horovod", timeout=120)
    model, errors = make_model(), {}
    abreast.Trainer(model, make_sgd(model), loss_of, devices=2, strategy="horovod", progress=False).fit(make_loader())
    for work, devices, kind in (
        (split_a_group, 4, SetupError),
        (return_early, 2, CollectiveError),
        (die, 2, WorkerError),
    ):
        with pytest.raises(kind) as raised:
            abreast.launch(work, devices=devices, strategy="horovod", timeout=120)
        errors[work.__name__] = str(raised.value)
    torch.save({"ranks": ranks, "weights": model.state_dict(), "errors": errors}, Path(folder, "found.pt"))


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("horovod")
    command = on_host_named("localhost", [sys.executable, calling(with_own_workers, folder)])
    processes.run(command, isolated=True, timeout=220)
    return torch.load(folder / "found.pt")


@pytest.fixture
def ranks(found):
    return found["ranks"]


def test_own_workers_are_horovod_s_ranks_and_do_not_listen_on_every_address(ranks):
    assert [rank["place"] for rank in ranks] == [[rank, 3, rank] * 2 for rank in range(3)]
    assert {ip_address(address).is_loopback for rank in ranks for address in rank["listening"]} == {True}


def test_the_transport_conforms(ranks):
    assert all(rank["checks"] > 200 for rank in ranks)


def test_groups_may_make_different_numbers_of_calls(ranks):
    assert [rank["groups"] for rank in ranks] == [(4, 2, 10), (2, 1, 10), (4, 2, 10)]
    assert [rank["nested"] for rank in ranks] == [0, 1, 2]


def test_all_ranks_start_from_the_first_one_s_weights_and_optimizer(ranks):
    expected = make_model()
    plain_loop(expected, torch.optim.Adam(expected.parameters(), 0.01), make_loader())
    for rank in ranks:
        assert_same_weights(rank["adam"], expected)


@pytest.mark.parametrize("feature", matrix.CASES)
def test_feature_equals_the_plain_loop(ranks, feature):
    matrix.assert_cell("horovod", feature, [rank["matrix"] for rank in ranks])


def test_the_caller_gets_its_model_back(found):
    expected = make_model()
    plain_loop(expected, make_sgd(expected), make_loader())
    assert_same_weights(found["weights"], expected)


def test_a_new_group_inside_a_group_is_refused(found):
    assert "same split of the whole world first" in found["errors"]["split_a_group"]


@pytest.mark.parametrize("fault", ["return_early", "die"])
def test_a_rank_that_is_gone_is_named(found, fault):
    assert "rank 1" in found["errors"][fault]


def script(folder):
    model = make_model(seed=abreast.world().rank)
    abreast.Trainer(model, make_sgd(model), loss_of, strategy="horovod", micro_batch_size=3).fit(make_loader())
    rank, places = abreast.world().rank, abreast.launch(place, strategy="horovod")
    torch.save({"place": places[rank], "weights": model.state_dict()}, Path(folder, f"rank{rank}.pt"))


def assert_script_ran(folder, local_ranks):
    expected = make_model()
    plain_loop(expected, make_sgd(expected), make_loader())
    for rank, local_rank in enumerate(local_ranks):
        found = torch.load(folder / f"rank{rank}.pt")
        assert found["place"] == [rank, len(local_ranks), local_rank] * 2
        assert_same_weights(found["weights"], expected)


def on_two_hosts(folder, names):
    """Runs the script under torchrun, with one process on the first host and two on the second."""
    torchrun = [*processes.TORCHRUN, "--nnodes", 2, "--master-addr", "10.9.0.1", "--master-port", 29500]
    path = calling(script, folder)
    with ExitStack() as stack:
        hosts = first, second = [stack.enter_context(processes.host()) for _ in names]
        processes.run([*first, "ip", "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", second[2]])
        for node, inside in enumerate(hosts):
            processes.run([*inside, "sh", "-c", f"ip addr add 10.9.0.{node + 1}/24 dev wire && ip link set wire up"])
        commands = [[*torchrun, "--node-rank", node, "--nproc-per-node", node + 1, path] for node in range(2)]
        jobs = [
            stack.enter_context(processes.Job([*inside, *on_host_named(name, command)]))
            for inside, name, command in zip(hosts, names, commands, strict=True)
        ]
        for job in jobs:
            job.finish(200)


def test_the_script_joins_torchrun_on_two_hosts_of_unequal_size(tmp_path):
    on_two_hosts(tmp_path, names=["10.9.0.1", "10.9.0.2"])
    assert_script_ran(tmp_path, local_ranks=[0, 0, 1])


def join_other_hosts(folder):
    from abreast.backends.horovod.runtime import BACKEND
    from abreast.launcher.rendezvous import RankInfo

    info = RankInfo(rank=0, size=2, local_rank=0, local_size=1, node_rank=0, loopback=False)
    BACKEND.open_world(torch.distributed.HashStore(), info, torch.device("cpu"), "horovod", timeout=5)


def test_a_host_name_that_others_cannot_reach_is_refused(tmp_path):
    command = on_host_named("127.0.0.1", [sys.executable, calling(join_other_hosts, tmp_path)])
    assert "resolves to 127.0.0.1, which other hosts" in processes.run(command, isolated=True, check=False).stderr


def under_horovodrun(folder):
    script(folder)
    world, report = abreast.world(), Path(folder, "timeout")
    assert place() and world.self_test() > 200
    set_timeout(world, 3)
    if world.rank == 1:
        processes.wait_for(report.exists)
        return
    with pytest.raises(CollectiveError, match="reached the timeout of 3 s"):
        world.barrier()
    report.touch()


def test_under_horovodrun_the_script_joins_and_a_rank_that_never_comes_is_a_timeout(tmp_path):
    command = [
        *HOROVODRUN,
        "--gloo",
        "-np",
        2,
        "-H",
        "localhost:2",
        sys.executable,
        calling(under_horovodrun, tmp_path),
    ]
    processes.run(on_host_named("localhost", command), isolated=True, timeout=200)
    assert_script_ran(tmp_path, local_ranks=[0, 1])
    assert (tmp_path / "timeout").exists()
