"""A worker that raises or dies."""

import errno
import os
import pickle
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch

import abreast
from abreast.errors import AbreastWarning, CollectiveError, SetupError, WorkerError
from abreast.launcher import attempt, join, plan_for, run_workers
from abreast.strategies.needs import Needs
from tests.support.processes import is_alive, wait_for

TWO = ["cpu", "cpu"]


def fail_on_rank_1(error, transport="auto"):
    world = join(plan_for("cpu", Needs(transport=transport)), timeout=60)
    if world.rank == 1:
        raise error()
    world.all_reduce(torch.ones(1))


@pytest.mark.parametrize(("strategy", "transport"), [("ddp", "auto"), ("ddp", "torch"), ("dp", "auto")])
def test_the_cause_is_raised_and_not_the_broken_collective(strategy, transport):
    with pytest.raises(KeyError) as caught:
        abreast.launch(fail_on_rank_1, lambda: KeyError("no such column"), transport, devices=TWO, strategy=strategy)
    assert isinstance(caught.value, WorkerError)
    text = str(caught.value)
    assert text.startswith("rank 1 raised KeyError: 'no such column'\n")
    assert f'File "{__file__}"' in text and "raise error()" in text
    assert "rank 0" not in text
    assert str(pickle.loads(pickle.dumps(caught.value))) == text


def test_an_exception_keeps_its_class_and_attributes():
    class Refused(Exception):
        def __init__(self, code, reason):
            super().__init__(f"{code}: {reason}")
            self.code = code

    with pytest.raises(Refused, match="7: why") as caught:
        abreast.launch(fail_on_rank_1, lambda: Refused(7, "why"), devices=TWO)
    assert caught.value.code == 7
    with pytest.raises(OSError, match="rank 1") as caught:
        abreast.launch(fail_on_rank_1, lambda: OSError(errno.ENOSPC, "full"), devices=TWO)
    assert caught.value.errno == errno.ENOSPC
    with pytest.raises(WorkerError, match="rank 1 raised Refused"):
        abreast.launch(fail_on_rank_1, lambda: Refused(threading.Lock(), "cannot be sent"), devices=TWO)


def test_a_worker_that_exits_has_failed():
    with pytest.raises(WorkerError, match="rank 1 raised SystemExit: 0"):
        abreast.launch(fail_on_rank_1, lambda: SystemExit(0), devices=TWO)
    with pytest.raises(WorkerError, match="rank 1 ended with exit code 0 before it had finished"):
        abreast.launch(fail_on_rank_1, lambda: os._exit(0), devices=TWO)


def test_a_result_that_cannot_be_sent_is_named():
    with pytest.raises(SetupError, match=r"result of rank 0\['lock'\]"):
        abreast.launch(lambda: {"lock": threading.Lock()} if abreast.world().is_main else None, devices=TWO)


def test_a_rank_that_finishes_while_another_waits_is_diagnosed_with_the_line():
    def uneven():
        if abreast.world().rank == 0:
            abreast.world().barrier()

    with pytest.raises(CollectiveError) as caught:
        abreast.launch(uneven, devices=TWO, timeout=120)
    assert "rank 1" in str(caught.value) and "finished" in str(caught.value)
    assert os.path.basename(__file__) in str(caught.value)


@pytest.mark.parametrize("transport", ["auto", "torch"])
def test_a_dead_worker_ends_the_job_within_3_seconds_with_all_its_children(tmp_path, transport):
    def work():
        world = join(plan_for("cpu", Needs(transport=transport)), timeout=120)
        child = subprocess.Popen(["sleep", "600"])
        pids = world.all_gather_object(f"{os.getpid()} {child.pid}")
        if world.rank == 1:
            (tmp_path / "fault").write_text(" ".join([str(time.time()), *pids]))
            os.kill(os.getpid(), signal.SIGKILL)
        world.barrier() if transport == "torch" else time.sleep(600)

    with pytest.raises(WorkerError, match=r"^rank 1 was killed by SIGKILL.*memory"):
        abreast.launch(work, devices=TWO)
    fault, *pids = (tmp_path / "fault").read_text().split()
    assert time.time() - float(fault) < 3
    wait_for(lambda: not any(is_alive(int(pid)) for pid in pids), 30)


def die_twice(parts):
    world = abreast.world()
    parts["list"].append(attempt())
    if attempt() < 2 and world.rank == attempt():
        os.kill(os.getpid(), signal.SIGKILL)
    world.barrier()
    return parts["list"]


def test_restarts_are_counted_and_limited():
    plan = plan_for(TWO, Needs())
    with pytest.warns(AbreastWarning, match="SIGKILL.*Restart [12] of 2") as caught:
        assert run_workers(plan, die_twice, {"list": []}, restarts=2) == [[2], [2]]
    assert len(caught.list) == 2
    with pytest.warns(AbreastWarning), pytest.raises(WorkerError, match="rank 1 was killed"):
        run_workers(plan, die_twice, {"list": []}, restarts=1)


def test_an_exception_is_not_tried_again():
    with pytest.raises(WorkerError, match="raised SystemExit: attempt 0"):
        run_workers(plan_for(TWO, Needs()), lambda _: sys.exit(f"attempt {attempt()}"), {}, restarts=3)
