"""What Slurm's variables do not say: whether this is a command typed into a shell, and how the job is requeued."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import signal
import subprocess
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path

import psutil

from abreast.errors import AbreastWarning


def is_interactive(environ: Mapping[str, str]) -> bool:
    """Whether this process was started by hand in the terminal of `srun --pty`, so that the step has no other ranks.

    SLURM_PTY_PORT alone does not tell: the tasks of an srun that is typed into that terminal inherit it.
    """
    if not environ.get("SLURM_PTY_PORT") or environ.get("SLURM_PROCID") != "0":  # only task 0 gets the terminal
        return False
    try:
        task = psutil.Process(int(environ.get("SLURM_TASK_PID", "")))
        # An interactive shell gives each command a process group. A wrapper script does not.
        by_hand = os.getpgid(task.pid) != os.getpgrp() or hasattr(sys, "ps1")
        return by_hand and _has_terminal(task.pid)
    except (ValueError, OSError, psutil.Error):  # a container may hide the task
        return _has_terminal(os.getpid())


def _has_terminal(pid: int) -> bool:
    """psutil's answer is None for a terminal that a container's /dev does not hold."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()[4] != b"0"
    return False


def requeue() -> None:
    """Puts this job back into the queue, if it is Slurm's. A failure is printed."""
    if not (job := os.environ.get("SLURM_JOB_ID")):
        return
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    if array == job and task:  # one task of an array has the array's own id, which stands for all of them
        job = f"{array}_{task}"
    print(f"abreast: saved; requeueing Slurm job {job}.", file=sys.stderr, flush=True)
    try:
        done = _scontrol("requeue", job, timeout=60)
        problem = (done.stderr.strip() or f"exit code {done.returncode}") if done.returncode else ""
    except (OSError, subprocess.TimeoutExpired) as error:
        problem = str(error)
    if problem:
        print(f"abreast: `scontrol requeue {job}` failed: {problem}. Submit the job again to resume.", file=sys.stderr)


def _scontrol(*words: str, timeout: float) -> subprocess.CompletedProcess[str]:
    """In a session of its own, since a launcher answers another rank's exit with SIGTERM to this process group."""
    return subprocess.run(
        ["scontrol", *words], capture_output=True, text=True, errors="replace", timeout=timeout, start_new_session=True
    )


@functools.cache
def check_warning_signal() -> None:
    """Warns if the job asks for SIGUSR1, and that would kill a process between srun and this one, such as torchrun.

    The task has then ended, and a Slurm that tracks processes by cgroup kills the rest of it at once.
    """
    job, task = os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_TASK_PID", "")
    if not (job and task.isdecimal() and "SLURM_STEP_ID" in os.environ):
        return
    with contextlib.suppress(OSError, ValueError, psutil.Error, subprocess.TimeoutExpired):
        parents = psutil.Process().parents()
        between = parents[: [parent.pid for parent in parents].index(int(task)) + 1]
        if not (doomed := [parent for parent in between if _dies_of(signal.SIGUSR1, parent.pid)]):
            return
        script = _scontrol("write", "batch_script", job, "-", timeout=5).stdout
        if re.search(r"^#SBATCH\b.*--signal[= ]+(R:)?(SIG)?(USR1|10)\b", script, re.MULTILINE | re.IGNORECASE):
            warnings.warn(
                f"Slurm's warning signal will kill `{' '.join(doomed[-1].cmdline()[:3])}`, which started this script, "
                "and most clusters then kill the ranks before they have saved. Use `srun python` or `srun abreast "
                "run`, or have it ignore the signal: srun sh -c 'trap \"\" USR1; exec torchrun ...'.",
                AbreastWarning,
                stacklevel=2,
            )


def _dies_of(number: int, pid: int) -> bool:
    masks = re.findall(rb"^Sig(?:Blk|Ign|Cgt):\s*(\w+)", Path(f"/proc/{pid}/status").read_bytes(), re.MULTILINE)
    return not any(int(mask, 16) >> (number - 1) & 1 for mask in masks)
