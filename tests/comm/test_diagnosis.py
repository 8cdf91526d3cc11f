"""No silent hang. Times are measured on the ranks, from the fault."""

import json
import sys
import time
import warnings

import pytest
import torch

from abreast import comm
from abreast.comm import diagnosis, watchdog
from abreast.errors import CollectiveError
from tests.comm.ranks import STRATEGIES, error_of, launch, warnings_of
from tests.support.processes import run_script, wait_for, write_script

PROCESSES = ["shm", "gloo"]


def here():
    return f"{__file__}:{sys._getframe(1).f_lineno}"


def timed(function):
    began = time.monotonic()
    return error_of(function), time.monotonic() - began


def in_different_groups(world):
    """Rank 2 is no part of the deadlock, so the error may be made before it has come."""
    pair = world.split([[0, 1], [2]])
    if world.rank == 0:
        return f"rank 0: barrier() in the group [0, 1] at {here()}", timed(lambda: pair.barrier())
    expected = "rank 1: all_reduce(float32 of shape (2,)" if world.rank == 1 else ""
    return expected, timed(lambda: world.all_reduce(torch.ones(2)))


def a_gather_against_the_gradient_exchange(world):
    def exchange():
        comm.sum_in_place(world, [torch.ones(100_000)], "gradients")

    for _ in range(3):  # by now gloo sends it without comparing first
        exchange()
    if world.rank == 0:
        return here(), timed(lambda: world.all_gather(torch.ones(2)))
    return f"rank {world.rank}: sum_in_place(float32 of shape (100000,), label='gradients')", timed(exchange)


def an_exchange_of_another_size(world):
    def exchange(length):
        comm.sum_in_place(world, [torch.ones(length)], "gradients")

    for length in (100_000, 200_000) * 3:
        exchange(length)
    length = 200_000 if world.rank == 1 else 100_000
    return f"rank {world.rank}: sum_in_place(float32 of shape ({length},)", timed(lambda: exchange(length))


def a_backward_on_one_rank(world):
    gathered = world.all_gather(torch.ones(2, requires_grad=True))
    if world.rank == 1:
        return "rank 1: the backward of all_gather", timed(lambda: gathered.sum().backward())
    return f"rank {world.rank}: barrier()", timed(lambda: world.barrier(async_op=True).wait())


def one_has_finished(world):
    world.barrier()
    return ("rank 1: has finished", None) if world.rank == 1 else (here(), timed(lambda: world.barrier()))


@pytest.mark.parametrize(
    ("fault", "transport"),
    [
        *[(fault, transport) for fault in (in_different_groups, one_has_finished) for transport in STRATEGIES],
        *[(a_gather_against_the_gradient_exchange, transport) for transport in PROCESSES],
        (an_exchange_of_another_size, "gloo"),
        (a_backward_on_one_rank, "shm"),
    ],
)
def test_a_hang_is_an_error_with_each_ranks_call_and_line(fault, transport):
    size = 3 if fault is in_different_groups else 2
    expected, outcomes = zip(*launch(fault, size=size, transport=transport), strict=True)
    for message, seconds in filter(None, outcomes):
        assert all(part in message for part in expected), message
        assert seconds < 10


def test_an_uncaught_hang_reaches_the_caller():
    with pytest.raises(CollectiveError, match=r"(?s)rank 0: all_gather.*test_diagnosis\.py.*rank 1: has finished"):
        launch(lambda world: world.all_gather(torch.ones(1)) if world.is_main else None)


def stuck_in_a_loader(path):
    wait_for(path.exists)


@pytest.mark.parametrize("transport", PROCESSES)
def test_a_slow_rank_is_named_with_its_stack_and_not_killed(transport, tmp_path):
    def work(world):

        watchdog.WARN_AFTER, seen = 0.5, []

        def release(message, *_):
            seen.append(str(message))
            if "stuck_in_a_loader" in seen[-1]:
                (tmp_path / "warned").touch()

        warnings.showwarning = release
        world.barrier()
        if world.rank == 1:
            stuck_in_a_loader(tmp_path / "warned")
        return world.all_reduce(1).item(), seen

    (total, seen), _ = launch(work, transport=transport)
    assert total == 2
    warning = next(text for text in seen if "stuck_in_a_loader" in text)
    assert "The wait is for rank 1" in warning and "The stack of rank 1" in warning


@pytest.mark.parametrize("transport", PROCESSES)
def test_a_rank_that_never_comes_is_an_error_at_the_timeout(transport, tmp_path):
    def work(world):
        world.barrier()
        if world.rank == 1:
            return stuck_in_a_loader(tmp_path / "over")
        comm.set_timeout(world, 1)
        outcome = []
        warnings_of(lambda: outcome.extend(timed(world.barrier)))
        (tmp_path / "over").touch()
        return *outcome, error_of(world.barrier)

    message, seconds, again = launch(work, transport=transport)[0]
    assert "timeout of 1 s" in message and again == message
    assert 0.8 < seconds < 10


PEERS = """
import json, os, signal, subprocess, sys, time, warnings
import torch, torch.distributed as dist
from abreast import comm
from abreast.errors import CollectiveError

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)

transport, fault = sys.argv[1:]
warnings.simplefilter("ignore")
rank = int(os.fork() == 0)
store = dist.TCPStore("127.0.0.1", 29500, 2, rank == 0) if fault == "cut" else dist.FileStore("store", -1)
world = comm.connect(store, rank=rank, size=2, local_rank=rank, local_size=2, node_rank=0, device="cpu",
                     transport=transport, timeout=100, loopback=True)
world.barrier()
open(f"ready{rank}", "w").close()
wait_for(f"ready{1 - rank}")
if fault == "kill" and rank == 1:
    os.kill(os.getpid(), signal.SIGKILL)
if fault == "cut":
    if rank == 0:
        subprocess.run(["ip", "link", "set", "lo", "down"], check=True)
        open("cut", "w").close()
    wait_for("cut")
    comm.set_timeout(world, 2.5)
began = time.monotonic()
try:
    world.all_reduce(torch.ones(3))
except CollectiveError as error:
    with open(f"rank{rank}.json", "w") as file:
        json.dump([str(error), time.monotonic() - began], file)
if rank == 0:
    assert os.waitstatus_to_exitcode(os.wait()[1]) == (-signal.SIGKILL if fault == "kill" else 0)
"""


def outcome_of(folder, rank):
    return json.loads((folder / f"rank{rank}.json").read_text())


@pytest.mark.parametrize("transport", ["shm", "torch"])
def test_a_peer_that_dies_is_noticed_without_a_launcher(transport, tmp_path):
    run_script(write_script(tmp_path, PEERS), transport, "kill", cwd=tmp_path)
    message, seconds = outcome_of(tmp_path, 0)
    assert "lost touch" in message and seconds < 10


@pytest.mark.backend
def test_a_cut_link_is_an_error_at_the_timeout_and_the_processes_end(tmp_path):
    run_script(write_script(tmp_path, PEERS), "torch", "cut", cwd=tmp_path, isolated=True)
    for rank in range(2):
        message, seconds = outcome_of(tmp_path, rank)
        assert "all_reduce" in message and "script.py" in message and seconds < 10


def state(issued, waits_in=None, finished=0):
    call = waits_in and {"channel": waits_in, "number": issued[waits_in], "ranks": None, "text": "barrier()"}
    return {"issued": issued, "call": call, "finished": finished, "ending": "done", "fresh": True, "site": ""}


def test_an_old_post_is_not_taken_for_a_deadlock():
    """Rank 1 posted while in a call that rank 0 has since made, and that it may have left."""
    assert not diagnosis.find_hang({0: state({"a": 1, "b": 1}, "b"), 1: state({"a": 1}, "a")}, 0, 2)
    assert diagnosis.find_hang({0: state({"b": 1}, "b"), 1: state({"a": 1}, "a")}, 0, 2)


def test_a_rank_that_finished_after_the_call_or_in_an_earlier_job_is_not_blamed():
    assert not diagnosis.find_hang({0: state({"a": 1}, "a"), 1: state({"a": 1}, finished=1)}, 0, 2)
    assert not diagnosis.find_hang({0: state({"a": 2}, "a", finished=1), 1: state({"a": 1}, finished=1)}, 0, 2)
    assert diagnosis.find_hang({0: state({"a": 2}, "a"), 1: state({"a": 1}, finished=1)}, 0, 2)
