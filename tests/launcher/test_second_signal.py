"""A second signal ends a job that is stuck, and cuts short neither a healthy step nor a save."""

import contextlib
import json
import os
import signal
import socket
import sys
import threading
import time

import pytest
import torch.distributed as dist

import abreast
from abreast.checkpoint import write
from abreast.comm import sentinel, watchdog
from abreast.launcher import catching_signals, signals
from tests.launcher.jobs import fit, make_trainer, plain_weights
from tests.reference import assert_same_weights, loss_of
from tests.support.processes import ABREAST, Job, is_alive, run_script, wait_for, write_script

TWO = ["cpu", "cpu"]
SOON = 0.15


def hurry(set_to=setattr):
    set_to(sentinel, "PERIOD", 0.02)
    for name in ("SAME_EVENT", "STUCK_AFTER"):
        set_to(signals, name, SOON)


@pytest.fixture
def said(capfd, monkeypatch):
    """Waits until some words have been printed, and returns all that has been."""
    assert threading.current_thread() is threading.main_thread(), "a signal would end the test run"
    hurry(monkeypatch.setattr)
    seen = []

    def until(words=""):
        wait_for(lambda: seen.append(capfd.readouterr().err) or words in "".join(seen), 60, repr(words))
        return "".join(seen)

    return until


@contextlib.contextmanager
def meanwhile(function):
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    yield
    thread.join(60)


def checkpoints(run_dir):
    return sorted(path.name for path in run_dir.glob("checkpoints/step-*"))


def in_gloo():
    """Blocks in native code, where Python runs no handler: the group's other rank never comes."""
    gloo, store = dist.ProcessGroupGloo, dist.HashStore()
    gloo(store, 0, 2, abreast._torch.gloo_options("127.0.0.1", dist.default_pg_timeout))


@pytest.mark.parametrize(
    ("number", "devices"), [(signal.SIGTERM, "cpu"), (signal.SIGUSR1, "cpu"), (signal.SIGTERM, TWO)], ids=str
)
def test_the_first_signal_says_why_it_waits_and_the_second_ends_a_stuck_step(said, tmp_path, number, devices):
    def never_ends(model, batch):
        hurry()
        if abreast.position().step == 2:
            (tmp_path / f"pid-{os.getpid()}").touch()
            in_gloo() if abreast.world().size > 1 else time.sleep(200)
        return loss_of(model, batch)

    def user():
        wait_for(lambda: len(list(tmp_path.glob("pid-*"))) == (2 if devices == TWO else 1))
        os.kill(os.getpid(), number)
        said("in never_ends" if devices == "cpu" else "in in_gloo")
        time.sleep(SOON)
        os.kill(os.getpid(), number)

    with meanwhile(user), pytest.raises(SystemExit) as caught:
        fit(make_trainer(never_ends, devices=devices, run_dir=tmp_path / "run", restarts=int(devices == TWO)))
    assert caught.value.code == 128 + number and checkpoints(tmp_path / "run") == []
    assert said().count(f"{number.name} takes effect when the step ends") == 1
    assert devices == "cpu" or not any(is_alive(int(path.name[4:])) for path in tmp_path.glob("pid-*"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_that_comes_directly_and_through_the_caller_is_one(tmp_path, number):
    def step(model, batch):
        if abreast.position().step == 2:
            signals.STUCK_AFTER, signals.SAME_EVENT, sentinel.PERIOD = SOON, 30, 0.02
            with catching_signals() as caught:
                copies = []
                caught.listeners.append(copies.append)
                os.kill(os.getpid(), number)
                abreast.world().barrier()
                if abreast.world().is_main:
                    os.kill(caller, number)
                wait_for(lambda: len(copies) == 2, 60)
            time.sleep(4 * SOON)
        return loss_of(model, batch)

    caller = os.getpid()
    trainer = make_trainer(step, devices=TWO, run_dir=tmp_path)
    with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit):
        fit(trainer)
    assert checkpoints(tmp_path) == ["step-00000003"]
    assert_same_weights(trainer.model, plain_weights(steps=3))


def test_a_second_signal_lets_a_step_of_the_usual_length_finish(said, tmp_path):
    def slow(model, batch):
        if abreast.position().step == 0:
            time.sleep(6 * SOON)
        else:
            for _ in range(2):
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(2 * SOON)
        return loss_of(model, batch)

    with pytest.raises(SystemExit):
        fit(make_trainer(slow, devices="cpu", run_dir=tmp_path))
    assert checkpoints(tmp_path) == ["step-00000002"]


@pytest.mark.filterwarnings("ignore:There has been no progress")
@pytest.mark.parametrize("disk", ["slow", "stuck"])
def test_a_save_is_given_up_only_once_it_has_been_called_stuck(said, tmp_path, monkeypatch, disk):
    write_file, over = write.write_file, threading.Event()

    def step(model, batch):
        os.kill(os.getpid(), signal.SIGTERM)
        return loss_of(model, batch)

    def slowly(*arguments):
        if not over.is_set():
            said("SIGTERM takes effect when the checkpoint is written")
            for _ in range(2):
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(3 * SOON)
            if disk == "stuck":
                monkeypatch.setattr(watchdog, "WARN_AFTER", SOON)
                os.kill(os.getpid(), signal.SIGTERM)
                over.wait(60)
            over.set()
        return write_file(*arguments)

    monkeypatch.setattr(write, "write_file", slowly)
    try:
        with pytest.raises(SystemExit):
            fit(make_trainer(step, devices="cpu", run_dir=tmp_path))
        assert checkpoints(tmp_path) == (["step-00000001"] if disk == "slow" else [])
    finally:
        over.set()


def test_an_event_loops_wakeup_descriptor_gets_the_signals_and_is_put_back():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.setblocking(False)
        before = signal.set_wakeup_fd(theirs.fileno())
        try:
            with catching_signals():
                signal.raise_signal(signal.SIGUSR1)
        finally:
            assert signal.set_wakeup_fd(before) == theirs.fileno()
        ours.settimeout(10)
        assert list(ours.recv(9)) == [signal.SIGUSR1]


BLOCKED = """
import json, os, signal, sys, time
import psutil
import abreast
from abreast.launcher import signals
from tests.launcher.test_second_signal import SOON, hurry, in_gloo, is_alive, loss_of, make_trainer, wait_for
from tests.reference import make_loader

def step(model, batch):
    open(f"blocked-{os.getpid()}", "w").close()
    in_gloo()

hurry()
make_trainer()  # the optimizer's imports, once for all
signals.NATIVE_WAIT, jobs, results = SOON, {}, {}
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    if (pid := os.fork()) == 0:
        sys.stderr = open(f"said-{os.getpid()}", "w")
        make_trainer(step, devices="cpu").fit(make_loader(num_workers=1))
    jobs[pid] = number
wait_for(lambda: all(os.path.exists(f"blocked-{pid}") for pid in jobs))
loaders = [child.pid for pid in jobs for child in psutil.Process(pid).children()]
for pid, number in jobs.items():
    os.kill(pid, number)
for pid, number in jobs.items():
    wait_for(lambda: "send the signal again" in open(f"said-{pid}").read())
    os.kill(pid, number)
codes = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) - number for pid, number in jobs.items()]
wait_for(lambda: not any(map(is_alive, loaders)), 30)
print(json.dumps([codes, len(loaders)]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks after importing torch")
def test_a_second_signal_ends_one_process_that_is_blocked_in_native_code(tmp_path, temporary):
    ended = run_script(write_script(tmp_path, BLOCKED), cwd=tmp_path, env={"TMPDIR": temporary})
    assert json.loads(ended.stdout) == [[128] * 3, 3]


RAW = """
import os, time, torch, torch.distributed as dist, abreast
from tests.launcher.jobs import fit, make_trainer

def step(model, batch):
    open(f"pid-{os.getpid()}", "w").close()
    dist.all_reduce(torch.ones(1)) if abreast.world().is_main else time.sleep(600)

dist.init_process_group("gloo")
fit(make_trainer(step, devices="cpu"))
"""


@pytest.mark.backend
def test_a_second_signal_to_abreast_run_ends_a_raw_call(tmp_path):
    command = [*ABREAST, "run", "--devices", 2, write_script(tmp_path, RAW)]
    with Job(command, cwd=tmp_path, isolated=True, env={"GLOO_SOCKET_IFNAME": "lo"}) as job:
        job.wait_for(lambda: len(list(tmp_path.glob("pid-*"))) == 2)
        left = job.descendants()
        os.kill(job.pid, signal.SIGTERM)
        job.wait_for(lambda: "send the signal again" in job.output()[1], 60)
        os.kill(job.pid, signal.SIGTERM)
        ended = job.finish(60, check=False)
        assert ended.returncode == 128 + signal.SIGTERM and ended.stderr.count("send the signal again") == 1
        wait_for(lambda: not any(map(is_alive, left)), 10)
