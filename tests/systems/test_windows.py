"""One device, "dp", the commands and `abreast run` on an imitation of Windows."""

import contextlib
import csv
import json
import os
import signal
import sys
import threading
import time
import traceback
import types
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from abreast.callbacks import Checkpoint, CSVLogger
from abreast.checkpoint import reading
from abreast.checkpoint.folder import RunFolder
from abreast.cli import main
from abreast.errors import AbreastWarning, CheckpointError, SetupError
from abreast.launcher import rendezvous
from abreast.launcher.environment import Cluster
from tests.checkpoint.helpers import listing, save, snapshot
from tests.launcher import jobs
from tests.reference import assert_same_weights, make_loader
from tests.support.processes import ABREAST, Job, run, write_script
from tests.systems import imitation

pytestmark = pytest.mark.backend

RUN = "run 漢"


def train_and_resume(folder, **options):
    for steps in (7, jobs.STEPS):
        callbacks = [Checkpoint(every=2, keep=1), CSVLogger()]
        trainer = jobs.make_trainer(run_dir=folder / RUN, callbacks=callbacks, progress=True, **options)
        trainer.fit(make_loader(), make_loader(), steps=steps, resume=True)
        assert_same_weights(trainer.model, jobs.plain_weights(steps))
    assert listing(folder / RUN) == ["best", "step-00000015"]
    records = [json.loads(line) for line in (folder / RUN / "log.jsonl").read_bytes().splitlines()]
    assert [record["step"] for record in records if record["kind"] == "start"] == [0, 7]
    rows = csv.DictReader((folder / RUN / "metrics.csv").read_text("utf-8").splitlines())
    assert [int(row["step"]) for row in rows if row["kind"] == "step"] == list(range(1, 16))


def one_device_trains_logs_and_resumes(folder):
    train_and_resume(folder, devices="cpu")


def threads_train_log_and_resume(folder):
    train_and_resume(folder, devices=["cpu"] * 2, strategy="dp")


def a_large_checkpoint_can_be_pruned_after_a_resume_from_it(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading, "LARGE", 0)
        state = {"kept": torch.ones(3)}
        keeper = types.SimpleNamespace(state_dict=state.copy, load_state_dict=state.update)
        train_and_resume(folder, devices="cpu", stateful={"keeper": keeper})


def the_commands_read_a_run_and_print_its_name_to_a_pipe(folder):
    jobs.fit(jobs.make_trainer(devices="cpu", run_dir=folder / RUN))
    assert main(["inspect", str(folder / RUN)]) == main(["report", str(folder / RUN)]) == 0
    assert RUN in (folder / RUN / "report.html").read_text("utf-8")
    for name, load in {"漢.safetensors": load_file, "漢.pt": torch.load}.items():
        (folder / name).touch()
        assert main(["export", str(folder / RUN), str(folder / name), "--force"]) == 0
        assert_same_weights(load(folder / name), jobs.plain_weights())


def a_second_job_is_told_who_holds_the_lock(folder):
    with RunFolder(folder).lock(), pytest.raises(CheckpointError, match=rf"\(process {os.getpid()} on"):
        jobs.fit(jobs.make_trainer(devices="cpu", run_dir=folder))


def a_checkpoint_that_is_being_read_is_pruned_later(folder):
    with open(save(folder, snapshot(1)) / "state.json", "rb"):
        save(folder, snapshot(2), keep=1)
    assert listing(folder) == ["step-00000001", "step-00000002"]
    save(folder, snapshot(3), keep=1)
    assert listing(folder) == ["step-00000003"]


def a_save_waits_for_a_reader_of_the_best(folder):
    save(folder, snapshot(1), names=["best"])
    with open(folder / "checkpoints" / "best" / "state.json", "rb") as file, pytest.MonkeyPatch.context() as patch:
        main_thread, sleep = threading.current_thread(), time.sleep  # the reader is done once the writer waits
        patch.setattr(time, "sleep", lambda s: sleep(s) if threading.current_thread() is main_thread else file.close())
        save(folder, snapshot(2), names=["best"])
    assert reading.read(folder / "checkpoints" / "best")["step"] == 2


def worker_processes_are_refused_with_what_to_use_instead(folder):
    with pytest.raises(SetupError, match="Use `abreast run`, strategy 'dp'"):
        jobs.fit(jobs.make_trainer(devices=["cpu"] * 2))


def ranks_of_mpi_find_their_store_without_a_user_id(folder):
    first, second = (Cluster("PMI", "", rank, 2, job=str(folder)) for rank in range(2))
    with rendezvous.opened_store(first, 60) as served, rendezvous.opened_store(second, 60) as reached:
        served.set("key", "value")
        assert reached.get("key") == b"value"


def a_strategy_that_needs_a_process_group_trains_alone(folder):
    assert_same_weights(jobs.fit(jobs.make_trainer(devices="cpu", strategy="torch-ddp")), jobs.plain_weights())


def doctor_trains_on_the_one_process_that_it_has(folder):
    with open(folder / "printed", "w", encoding="utf-8") as printed, contextlib.redirect_stdout(printed):
        assert main(["doctor", "--train", "--strategy", "ddp"]) == 0
    assert "10 of 10 passed on cpu" in (folder / "printed").read_text("utf-8")


def nodes_that_restart_together_are_refused(folder):
    nodes = ["--nodes", "2", "--node-rank", "0", "--address", "127.0.0.1:1", "--restarts", "1", "--timeout", "1"]
    with open(folder / "errors", "w+", encoding="utf-8") as errors, contextlib.redirect_stderr(errors):
        assert main(["run", *nodes, jobs.__file__]) == 2
    assert "On Windows" in (folder / "errors").read_text("utf-8")


CASES = [
    one_device_trains_logs_and_resumes,
    threads_train_log_and_resume,
    a_large_checkpoint_can_be_pruned_after_a_resume_from_it,
    the_commands_read_a_run_and_print_its_name_to_a_pipe,
    a_second_job_is_told_who_holds_the_lock,
    a_checkpoint_that_is_being_read_is_pruned_later,
    a_save_waits_for_a_reader_of_the_best,
    worker_processes_are_refused_with_what_to_use_instead,
    ranks_of_mpi_find_their_store_without_a_user_id,
    a_strategy_that_needs_a_process_group_trains_alone,
    doctor_trains_on_the_one_process_that_it_has,
    nodes_that_restart_together_are_refused,
]


def run_cases(root):
    warnings.simplefilter("error", AbreastWarning)  # a logger or a save that fails only warns
    for case in CASES:
        (folder := Path(root, case.__name__)).mkdir()
        try:
            case(folder)
            outcome = "passed"
        except BaseException:
            outcome = traceback.format_exc()
        (folder / "outcome").write_text(outcome, "utf-8")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """The cases share one process, to import torch once. Its output has the encoding of a pipe on Windows."""
    root = tmp_path_factory.mktemp("windows")
    env = {**imitation.environment("windows", root), "PYTHONIOENCODING": "cp1252"}
    code = f"from tests.systems.test_windows import run_cases; run_cases({str(root)!r})"
    run([sys.executable, "-c", code], env=env, timeout=220)
    return root


@pytest.mark.parametrize("case", [case.__name__ for case in CASES])
def test_in_one_process(outcomes, case):
    outcome = (outcomes / case / "outcome").read_text("utf-8")
    assert outcome == "passed", outcome


def test_abreast_run_saves_on_ctrl_c(tmp_path):
    command = [*ABREAST, "run", "--devices", 2, jobs.__file__, tmp_path, "--pause-at", 6]
    with Job(command, env=imitation.environment("windows", tmp_path)) as job:
        job.wait_for((tmp_path / "paused").exists)
        os.killpg(job.pid, signal.SIGINT)  # as a console does
        ended = job.finish(check=False)
    assert ended.returncode == 130 and "Failed to register" not in ended.stderr, ended.stderr
    assert jobs.places(tmp_path) == [[0, 2, 0, 0], [1, 2, 1, 0]]
    saved = reading.read(tmp_path / "run" / "checkpoints" / "step-00000007")
    assert_same_weights(saved["weights"], jobs.plain_weights(steps=7))


FAILING = """
import os, sys, time
with open(f"starts-{os.environ['RANK']}", "a", encoding="ascii") as file:
    file.write("x")
if os.environ["RANK"] == "1":
    sys.exit(3)
time.sleep(600)
"""


def test_abreast_run_restarts_after_a_failure_and_then_names_the_rank(tmp_path):
    command = [*ABREAST, "run", "--devices", 2, "--restarts", 1, write_script(tmp_path, FAILING)]
    ended = run(command, cwd=tmp_path, env=imitation.environment("windows", tmp_path), check=False, timeout=200)
    assert ended.returncode == 1 and "rank 1 ended with exit code 3" in ended.stderr, ended.stderr
    assert (tmp_path / "starts-1").read_text() == "xx"
