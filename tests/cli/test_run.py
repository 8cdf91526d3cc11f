"""`abreast run`."""

import os
import signal

import psutil
import pytest

from abreast.cli import main
from tests.launcher import jobs
from tests.launcher.network import hurried, said
from tests.support.processes import ABREAST, Job, is_alive, reserved_port, run, wait_for, write_script

# It stands for any script, and spares the test an import of torch in each rank.
SCRIPT = """
import os, pathlib, signal, sys, time
rank = os.environ["RANK"]

def leave(number, frame):
    pathlib.Path(f"signal-{rank}").write_text(str(number))
    if number != signal.SIGINT:
        sys.exit(128 + number)

for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, leave)
with open(f"starts-{rank}", "a") as file:
    print(os.environ["WORLD_SIZE"], sys.argv[1:], file=file)
if sys.argv[1] == "fail" and rank == "1":
    sys.exit(3)
while sys.argv[1] in ("wait", "fail"):
    time.sleep(0.01)
"""


def command(folder, *words):
    write_script(folder, SCRIPT)
    return [*ABREAST, "run", "--devices", 2, *words]


def started(folder):
    return lambda: all(os.path.exists(folder / f"starts-{rank}") for rank in range(2))


def test_a_failing_rank_is_named_after_the_restarts_and_arguments_reach_the_script(tmp_path):
    ended = run(command(tmp_path, "--restarts", 1, "script.py", "fail", "--devices", "a b"), cwd=tmp_path, check=False)
    assert ended.returncode == 1
    assert "abreast run: rank 1 ended with exit code 3" in ended.stderr
    assert (tmp_path / "starts-1").read_text() == "2 ['fail', '--devices', 'a b']\n" * 2


def test_a_signal_is_passed_on_and_is_not_taken_for_a_failure_to_restart(tmp_path):
    with Job(command(tmp_path, "--restarts", 1, "-m", "script", "wait"), cwd=tmp_path) as job:
        job.wait_for(started(tmp_path))
        listening = {c.laddr.ip for c in psutil.Process(job.pid).net_connections() if c.status == psutil.CONN_LISTEN}
        assert listening == {"127.0.0.1"}
        os.kill(job.pid, signal.SIGUSR1)
        assert job.finish(check=False).returncode == 128 + signal.SIGUSR1
    for rank in range(2):
        assert (tmp_path / f"signal-{rank}").exists()
        assert len((tmp_path / f"starts-{rank}").read_text().splitlines()) == 1


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    with Job(command(tmp_path, "script.py", "wait"), cwd=tmp_path) as job:
        job.wait_for(started(tmp_path))
        os.killpg(job.pid, signal.SIGINT)
        job.wait_for((tmp_path / "signal-1").exists)
        os.killpg(job.pid, signal.SIGINT)
        assert job.finish(check=False).returncode == 130


def test_nothing_is_left_when_it_is_killed(tmp_path):
    with Job(command(tmp_path, "script.py", "wait"), cwd=tmp_path, env={"TMPDIR": tmp_path}) as job:
        job.wait_for(started(tmp_path))
        os.kill(job.pid, signal.SIGINT)
        job.wait_for((tmp_path / "signal-1").exists)  # so it has finished starting them
        pids = job.descendants()
        job.process.kill()
        wait_for(lambda: not any(map(is_alive, pids)), 5)
    assert not list(tmp_path.glob("abreast*"))


@pytest.mark.backend
def test_a_job_is_restarted_after_a_death_and_ends_with_the_plain_loops_weights(tmp_path):
    run([*ABREAST, "run", "--devices", 2, "--restarts", 1, jobs.__file__, tmp_path, "--die-at", 6], timeout=200)
    assert [report["from"] for report in jobs.reports(tmp_path)] == [6, 6]
    jobs.assert_plain_result(tmp_path, callers=2)


def test_a_node_that_never_arrives_is_named(tmp_path):
    with reserved_port() as port:
        nodes = ["--nodes", 2, "--node-rank", 0, "--address", f"127.0.0.1:{port}", "--timeout", 1]
        ended = run(command(tmp_path, *nodes, "script.py", "end"), cwd=tmp_path, check=False)
    assert ended.returncode == 1
    assert "node 1 (rank 2, rank 3) did not arrive" in ended.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--devices 0", "--devices must be a count"),
        ("--devices two", "--devices must be a count"),
        ("--restarts -1", "--restarts must be at least 0"),
        ("--timeout nan", "--timeout must be"),
        ("--nodes 3:2", "--nodes (or NNODES) must be"),
        ("--nodes 2 --address a:1", "needs --node-rank"),
        ("--nodes 2 --node-rank 2", "must be from 0 to 1"),
        ("--node-rank 1", "must be from 0 to 0"),
        ("--nodes 2 --node-rank 1", "--address (or MASTER_ADDR and MASTER_PORT)"),
        ("--nodes 2 --node-rank 1 --address a:99999", "HOST:PORT"),
        ("missing.py", "There is no script 'missing.py'"),
    ],
)
def test_bad_options_are_refused(words, message, capsys):
    assert main(["run", *words.split(), __file__]) == 2
    assert message in capsys.readouterr().err


# Rank 2 fails once the others are ready. Rank 0 then saves for longer than an idle rank is given, and rank 1 is stuck.
SLOW_SAVE = """
import os, pathlib, signal, sys, time
rank = int(os.environ["RANK"])
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if rank == 0:
    import abreast.checkpoint.together, abreast.comm, abreast.launcher

    def save():
        pathlib.Path("ready-0").touch()
        while not os.path.exists("stuck-is-gone"):
            time.sleep(0.1)
        time.sleep(1)
        pathlib.Path("saved").touch()

    abreast.launcher.attempt()
    abreast.checkpoint.together.together(abreast.comm.alone(), save)
if rank == 1:
    pathlib.Path("ready-1").touch()
    time.sleep(600)
while rank == 2 and not (os.path.exists("ready-0") and os.path.exists("ready-1")):
    time.sleep(0.01)
sys.exit(3 if rank == 2 else 1)
"""


@pytest.mark.backend
def test_after_a_failure_a_stuck_rank_is_killed_and_one_that_saves_is_not(tmp_path):
    with Job([*hurried(), "--devices", 3, write_script(tmp_path, SLOW_SAVE)], cwd=tmp_path) as job:
        job.wait_for(lambda: said(job))
        (tmp_path / "stuck-is-gone").touch()
        assert job.finish(check=False).returncode == 1
        assert said(job) == [
            "rank 1 is stuck, and has been killed.",
            "rank 2 ended with exit code 3 before it had finished.",
        ]
    assert (tmp_path / "saved").exists()


EDITING = """
import os, pathlib, sys
import task

with open("starts", "a") as file:
    print(os.environ["ABREAST_ATTEMPT"], file=file)
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
    import abreast.launcher

    abreast.launcher.attempt()  # as `fit` does
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "2":
    pathlib.Path("task.py").write_text("SIGN = -1")
sys.exit(3)
"""


@pytest.mark.backend
def test_a_job_is_not_restarted_on_edited_code_and_resumes_only_once_it_has_trained(tmp_path):
    task = write_script(tmp_path, "SIGN = 1", "task.py")
    words = ["--devices", 1, "--restarts", 5, write_script(tmp_path, EDITING)]
    ended = run([*ABREAST, "run", *words], cwd=tmp_path, check=False)
    assert ended.returncode == 1 and f"{task} has been edited since it began" in ended.stderr.splitlines()[-1]
    assert (tmp_path / "starts").read_text().split() == ["0", "0", "2"]


@pytest.mark.backend
def test_a_node_that_lacks_the_script_ends_the_job_on_all(tmp_path):
    (tmp_path / "empty").mkdir()
    with reserved_port() as port:
        words = command(tmp_path, "--nodes", 2, "--address", f"127.0.0.1:{port}", "script.py", "end")
        with (
            Job(words, cwd=tmp_path / "empty", env={"NODE_RANK": 0}) as first,
            Job(words, cwd=tmp_path, env={"NODE_RANK": 1}) as second,
        ):
            assert [node.finish(check=False).returncode for node in (first, second)] == [2, 2]
            assert said(second)[-1].startswith("node 0 cannot start: There is no script 'script.py'")
    assert not list(tmp_path.glob("starts-*"))


@pytest.mark.backend
def test_a_rank_that_exits_with_0_too_early_is_named_and_not_the_one_that_waited_for_it(tmp_path):
    script = write_script(tmp_path, "import abreast\nif abreast.world().rank == 0:\n    abreast.world().barrier()")
    ended = run([*ABREAST, "run", "--devices", 2, script], check=False)
    assert ended.returncode == 1
    assert ended.stderr.splitlines()[-1] == "abreast run: rank 1 exited while other ranks waited for it."
