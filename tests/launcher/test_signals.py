"""Signals and faults during a fit. Steps send the signals themselves, so each comes at a known moment."""

import os
import signal
import threading
import time

import psutil
import pytest
import torch
from torch import nn

import abreast
from abreast.callbacks import Callback, Checkpoint
from abreast.errors import AbreastWarning, WorkerError
from abreast.launcher import catching_signals
from tests.launcher.jobs import EPOCHS, Witness, fit, make_trainer, plain_weights, reports
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd
from tests.support.processes import is_alive, wait_for

TWO = ["cpu", "cpu"]


@pytest.fixture(autouse=True)
def _on_the_main_thread():
    assert threading.current_thread() is threading.main_thread(), "a signal would end the test run"


@pytest.fixture
def requeues(tmp_path, monkeypatch):
    """The calls of a stand-in for scontrol. test_real_launchers.py has the real one."""
    program, calls = tmp_path / "scontrol", tmp_path / "calls"
    program.write_text(f'#!/bin/sh\necho "$@" $(ls "{tmp_path}/run/checkpoints" | grep step) >> "{calls}"\n')
    program.chmod(0o755)
    calls.touch()
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    return lambda: calls.read_text().splitlines()


def send(number, pid):
    """Returns once this rank has noted the signal."""
    with catching_signals() as signals:
        os.kill(pid, number)
        wait_for(lambda: signals.received, 60)


def signalling(number, to=None, at=6):
    """A step whose last rank sends a signal, to itself or to `to`, in the middle of one backward."""

    def step(model, batch):
        world, hidden = abreast.world(), model[0](batch[0])
        if abreast.position().step == at and world.rank == world.size - 1:
            hidden.register_hook(lambda _: send(number, to or os.getpid()))
        return loss_of(model[1:], (hidden, batch[1]))

    return step


def checkpoints(run_dir):
    return sorted(path.name for path in run_dir.glob("checkpoints/step-*"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.parametrize("where", ["alone", "the caller", "rank 1", "threads"])
def test_a_signal_in_backward_finishes_the_step_saves_once_and_stops(tmp_path, requeues, number, where):
    options = {"devices": "cpu" if where == "alone" else TWO, "strategy": "dp" if where == "threads" else "ddp"}
    options |= {"run_dir": tmp_path / "run", "callbacks": [Checkpoint(every=1000)]}
    handlers = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
    trainer = make_trainer(signalling(number, os.getpid() if where == "the caller" else None), **options)
    with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit) as caught:
        fit(trainer)
    assert number == signal.SIGINT or caught.value.code == 128 + number
    assert checkpoints(tmp_path / "run") == ["step-00000007"]
    assert requeues() == (["requeue 42 step-00000007"] if number == signal.SIGUSR1 else [])
    assert_same_weights(trainer.model, plain_weights(steps=7))
    assert [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)] == handlers
    assert_same_weights(fit(make_trainer(run_dir=tmp_path / "run", devices="cpu"), resume=True), plain_weights())


def test_a_job_that_could_not_save_is_not_requeued(requeues):
    with pytest.raises(SystemExit):
        fit(make_trainer(signalling(signal.SIGUSR1), devices="cpu"))
    assert requeues() == []


def test_a_fit_inside_launch_stops_the_caller_too(tmp_path, requeues):
    step = signalling(signal.SIGUSR1, os.getpid())
    with pytest.raises(SystemExit) as caught:
        abreast.launch(lambda: fit(make_trainer(step, run_dir=tmp_path / "run")), devices=TWO)
    assert caught.value.code == 128 + signal.SIGUSR1
    assert [call.split()[-1] for call in requeues()] == ["step-00000007"]


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    caller = os.getpid()

    def step(model, batch):
        pids = abreast.world().all_gather_object(os.getpid())
        if abreast.world().rank == 1:
            (tmp_path / "pids").write_text(" ".join(map(str, pids)))
            send(signal.SIGINT, caller)
            os.kill(caller, signal.SIGINT)
        time.sleep(600)

    trainer = make_trainer(step, devices=TWO)
    with pytest.raises(KeyboardInterrupt):
        fit(trainer)
    assert not any(is_alive(int(pid)) for pid in (tmp_path / "pids").read_text().split())
    assert_same_weights(trainer.model, make_model(), 0)


@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_outside_a_fit_one_signal_ends_the_workers(number, error):
    def work(caller):
        if abreast.world().rank == 1:
            os.kill(caller, number)
        time.sleep(600)

    with pytest.raises(error):
        abreast.launch(work, os.getpid(), devices=TWO)


def test_a_signal_that_was_held_back_during_start_up_is_not_lost(tmp_path):
    trainer = make_trainer(devices=TWO, run_dir=tmp_path)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    try:
        signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)
        with pytest.raises(SystemExit):
            fit(trainer)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    assert checkpoints(tmp_path) == ["step-00000000"]


def test_the_scripts_own_handler_runs_after_the_save(tmp_path):
    seen = []
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append(checkpoints(tmp_path)))
    try:
        with pytest.raises(SystemExit):
            fit(make_trainer(signalling(signal.SIGTERM), devices="cpu", run_dir=tmp_path))
    finally:
        signal.signal(signal.SIGTERM, before)
    assert [names[-1] for names in seen] == ["step-00000007"]


def test_sigterm_to_the_whole_job_does_not_take_loader_workers_away_before_the_save(tmp_path):
    class Slurm(Callback):
        def on_step_start(self, run):
            if run.step == 1:
                loaders = psutil.Process().children()
                assert loaders
                os.spawnlp(os.P_WAIT, "sh", "sh", "-c", f"kill {os.getpid()} {loaders[0].pid}")
                wait_for(lambda: signal.SIGTERM not in pending(loaders[0].pid), 60)

    def pending(pid):
        with open(f"/proc/{pid}/status") as status:
            mask = int(next(line for line in status if line.startswith("ShdPnd")).split()[1], 16)
        return {number for number in signal.Signals if mask >> (number - 1) & 1}

    trainer = make_trainer(devices=TWO, run_dir=tmp_path, callbacks=[Slurm()])
    with pytest.raises(SystemExit):
        trainer.fit(make_loader(num_workers=1), epochs=EPOCHS)
    assert checkpoints(tmp_path) == ["step-00000002"]


def test_a_dead_worker_fails_the_fit_and_leaves_the_callers_model_usable(tmp_path):
    trainer = make_trainer(devices=TWO, run_dir=tmp_path / "run", callbacks=[Witness(tmp_path, die_at=7)])
    with pytest.raises(WorkerError, match=r"rank 1 was killed by SIGKILL.*memory"):
        fit(trainer)
    assert_same_weights(trainer.model, make_model(), 0)
    assert_same_weights(fit(trainer, resume=True), plain_weights())


def test_with_restarts_a_dead_worker_changes_nothing(tmp_path):
    def run(folder, die_at):
        folder.mkdir()
        model = make_model(nn.Dropout(0.3))
        callbacks = [Checkpoint(every=3), Witness(folder, die_at=die_at)]
        options = {"devices": TWO, "seed": 1, "restarts": 1, "progress": False, "run_dir": folder / "run"}
        trainer = abreast.Trainer(model, make_sgd(model), loss_of, callbacks=callbacks, **options)
        return model, trainer.fit(make_loader(shuffle=True), epochs=EPOCHS)

    unbroken, history = run(tmp_path / "unbroken", None)
    with pytest.warns(AbreastWarning, match="rank 1 was killed by SIGKILL.*Restart 1 of 1"):
        restarted, restarted_history = run(tmp_path / "restarted", 8)
    assert reports(tmp_path / "restarted")[0]["from"] == 8
    assert_same_weights(restarted, unbroken, 0)
    torch.testing.assert_close(restarted_history["loss"], history["loss"], rtol=0, atol=1e-12)
