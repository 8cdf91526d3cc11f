"""A real Slurm of two nodes, in a network namespace."""

import contextlib
import json
import os
import shlex
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import pytest

from abreast.checkpoint.reading import read
from tests.launcher import jobs
from tests.reference import assert_same_weights
from tests.support.backends import require
from tests.support.processes import ABREAST, TORCHRUN, Job, host, run, wait_for, write_script

pytestmark = [pytest.mark.backend, pytest.mark.timeout(600)]
EXAMPLE = Path(__file__).parents[2] / "examples" / "slurm"

# The nodes are named by their addresses, so that the host which abreast takes from the node list can be reached.
CONFIGURATION = """
ClusterName=test
SlurmctldHost={name}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.sock,cred_expire=5
AuthType=auth/munge
CredType=cred/munge
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
SlurmdParameters=config_overrides
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
MessageTimeout=60
ReturnToService=2
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/ctld.pid
SlurmdPidFile={folder}/%n.pid
NodeName=127.0.0.1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17001 CPUs=4
NodeName=127.0.0.2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17002 CPUs=4
PartitionName=p Nodes=ALL Default=YES State=UP
"""


@pytest.fixture(scope="module")
def slurm():
    """Runs a command where Slurm's commands work."""
    require("slurm", "netns")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        folder.chmod(0o755)
        name = socket.gethostname().partition(".")[0]
        (folder / "slurm.conf").write_text(CONFIGURATION.format(name=name, folder=folder))
        inside = stack.enter_context(host())
        env = {"SLURM_CONF": folder / "slurm.conf", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

        def command(*words, **options):
            return run([*inside, *words], env=env, **{"timeout": 300, **options})

        def daemon(*words):
            return stack.enter_context(Job([*inside, *words], env=env))

        command("mungekey", "--keyfile", folder / "munge.key")
        files = {"key-file": "key", "socket": "sock", "pid-file": "pid", "seed-file": "seed"}
        munge = daemon("munged", "-F", "-f", *(f"--{option}={folder}/munge.{end}" for option, end in files.items()))
        munge.wait_for((folder / "munge.sock").exists)
        controller = daemon("slurmctld", "-D")
        for node in ("127.0.0.1", "127.0.0.2"):
            daemon("slurmd", "-D", "-N", node)
        states = ["timeout", "3", "sinfo", "-hN", "-o", "%T"]
        controller.wait_for(lambda: command(*states, check=False).stdout.split() == ["idle"] * 2)
        yield command
        command("scancel", "--partition=p", "--signal=KILL", "--full", check=False)
        wait_for(lambda: not command("squeue", "-h").stdout, 120)


def line(words):
    return shlex.join(map(str, words))


def job(folder, *flags):
    return [sys.executable, jobs.__file__, folder, *flags]


def test_in_an_interactive_shell_a_script_is_alone_and_sruns_tasks_are_the_ranks(slurm, tmp_path):
    alone = [sys.executable, "-c", "import abreast; print(abreast.world().size, file=open('alone', 'w'))"]
    tasks = ["srun", "--overlap", "-N2", "-n3", "--distribution=cyclic", *job(tmp_path)]
    typed = f"[ $SLURM_PROCID != 0 ] || {{ {line(alone)} && {line(tasks)}; }}; exit"
    shell = ["salloc", "-N2", "-n6", "srun", "--pty", "bash", "--norc", "-ic", typed]
    slurm(sys.executable, "-c", "import pty, sys; sys.exit(bool(pty.spawn(sys.argv[1:])))", *shell, cwd=tmp_path)
    assert (tmp_path / "alone").read_text() == "1\n"
    assert jobs.places(tmp_path) == [[0, 3, 0, 0], [1, 3, 0, 1], [2, 3, 1, 0]]
    jobs.assert_plain_result(tmp_path, callers=3)


def test_one_task_per_node_starts_its_own_workers(slurm, tmp_path):
    slurm("srun", "-N2", "-n2", *job(tmp_path, "--devices", 2))
    assert jobs.places(tmp_path) == jobs.TWO_BY_TWO
    jobs.assert_plain_result(tmp_path, callers=2)


def test_torchs_launcher_inside_srun_wins(slurm, tmp_path):
    slurm("srun", "-N2", "-n2", *ABREAST, "run", "--devices", 2, jobs.__file__, tmp_path)
    assert jobs.places(tmp_path) == jobs.TWO_BY_TWO
    jobs.assert_plain_result(tmp_path, callers=4)


def test_a_batch_script_without_srun_is_one_process(slurm, tmp_path):
    script = line(job(tmp_path))
    number = slurm("sbatch", "--parsable", "-N2", "-n4", "--wrap", script, cwd=tmp_path).stdout.strip()
    assert final_state(slurm, number) == "COMPLETED", (tmp_path / f"slurm-{number}.out").read_text()
    assert jobs.places(tmp_path) == [[0, 1, 0, 0]]


def test_a_count_that_contradicts_srun_fails_at_once(slurm, tmp_path):
    ended = slurm("srun", "-N1", "-n2", "--error", tmp_path / "%t.err", *job(tmp_path, "--devices", 3), check=False)
    assert ended.returncode == 1
    assert "contradicts srun, which has 2 ranks (SLURM_STEP_NUM_TASKS=2)" in (tmp_path / "0.err").read_text()


def test_the_example_saves_on_the_warning_signal_is_requeued_and_ends_as_if_unbroken(slurm, tmp_path):
    pytest.importorskip("sklearn")
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    epochs, steps = 3, 69

    def submit():
        return slurm("sbatch", "--parsable", "job.sbatch", epochs, cwd=tmp_path).stdout.strip()

    def finish(number):
        assert final_state(slurm, number) == "COMPLETED", (tmp_path / f"slurm-{number}.out").read_text()
        return read(tmp_path / "runs" / number / "checkpoints" / f"step-{steps:08}")["weights"]

    # Until it is requeued, the job waits in step 30 for the signal, so that it cannot finish first.
    script = (tmp_path / "train.py").read_text()
    unbroken = finish(submit())
    wait = (
        "    import os, pathlib, time\n"
        "    if abreast.position().step == 30 and 'SLURM_RESTART_COUNT' not in os.environ:\n"
        "        pathlib.Path('waiting').touch()\n"
        "        with abreast.launcher.catching_signals() as signals:\n"
        "            while not signals.received:\n"
        "                time.sleep(0.01)\n"
    )
    (tmp_path / "train.py").write_text(script.replace("    x, y = batch\n", f"{wait}    x, y = batch\n"))
    number = submit()
    wait_for((tmp_path / "waiting").exists, 200)
    slurm("scancel", "--signal=USR1", number)
    assert_same_weights(finish(number), unbroken, 0)
    assert "Restarts=1" in slurm("scontrol", "show", "job", number).stdout.split()
    (log,) = (tmp_path / "runs" / number).glob("*.jsonl")
    records = [json.loads(line) for line in log.read_text().splitlines()]
    assert [record["step"] for record in records if record.get("name") == "resume"] == [31]
    assert [record for record in records if record["kind"] == "epoch"][-1]["values"]["val_accuracy"] > 0.8


# The task that has the array's own id trains, and the other only waits.
ARRAY = """#!/bin/sh
#SBATCH --array=0-1 --requeue --signal=USR1@120 --time=60 --output=%a.out --open-mode=append
echo $SLURM_ARRAY_TASK_ID >> starts
if [ $SLURM_JOB_ID != $SLURM_ARRAY_JOB_ID ]; then
    until [ -e done ]; do sleep 0.1; done
elif [ -z "$SLURM_RESTART_COUNT" ]; then
    srun {command}
fi
"""


def test_ranks_outlive_torchrun_on_the_warning_signal_save_and_requeue_only_their_array_task(slurm, tmp_path):
    flags = ["--master-addr", "127.0.0.1", "--nproc-per-node", 2]
    script = ARRAY.format(command=line([*TORCHRUN, *flags, jobs.__file__, tmp_path, "--pause-at", 6, "--linger", 3]))
    number = slurm("sbatch", "--parsable", write_script(tmp_path, script, "job"), cwd=tmp_path).stdout.strip()
    wait_for((tmp_path / "paused").exists, 200)
    slurm("scancel", "--signal=USR1", f"{number}_1")
    assert final_state(slurm, f"{number}_1") == "COMPLETED", (tmp_path / "1.out").read_text()
    (tmp_path / "done").touch()
    assert final_state(slurm, f"{number}_0") == "COMPLETED"
    assert sorted((tmp_path / "starts").read_text().split()) == ["0", "1", "1"]
    assert (tmp_path / "1.out").read_text().count("Slurm's warning signal will kill") == 1
    saved = read(tmp_path / "run" / "checkpoints" / "step-00000007")["weights"]
    assert_same_weights(saved, jobs.plain_weights(steps=7))


def final_state(slurm, number):
    def state():
        now = slurm("squeue", "-h", "-t", "all", "-j", number, "-o", "%T").stdout.strip()
        return now if now in ("COMPLETED", "FAILED", "CANCELLED", "NODE_FAIL") else None

    return wait_for(state, 400, every=0.3)
