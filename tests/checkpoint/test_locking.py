import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import threading

import pytest

from abreast.checkpoint import locking
from abreast.checkpoint.folder import RunFolder
from abreast.errors import CheckpointError
from tests.checkpoint.helpers import newest
from tests.checkpoint.runs import trainer_for
from tests.reference import make_loader


def test_a_second_job_is_refused_and_told_who_holds_the_lock(tmp_path):
    with RunFolder(tmp_path).lock():
        shutil.copy(tmp_path / ".lock", tmp_path / "backup")  # closing a file would drop a POSIX record lock
        with pytest.raises(CheckpointError, match=f"in use.*process {os.getpid()} on"), RunFolder(tmp_path).lock():
            pass
    with RunFolder(tmp_path).lock():
        pass


def test_the_lock_and_a_plain_flock_of_the_file_exclude_each_other(tmp_path):
    """A job of the first release holds the lock in this way."""
    with open(tmp_path / ".lock", "w+b", buffering=0) as file:
        with RunFolder(tmp_path).lock():
            with pytest.raises(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            assert os.pread(file.fileno(), 200, 0).startswith(b"process %d on " % os.getpid())
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.pwrite(file.fileno(), b"process 7 on elsewhere".ljust(200), 0)
        for _ in range(2):  # a job that is refused leaves the holder's name in place
            with pytest.raises(CheckpointError, match=r"\(process 7 on elsewhere\)"), RunFolder(tmp_path).lock():
                pass


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_keeps_a_second_job_out_all_the_same(tmp_path, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with RunFolder(tmp_path).lock(), pytest.raises(CheckpointError, match="in use"):
        trainer_for(tmp_path).fit(make_loader(), resume=True)
    trainer_for(tmp_path).fit(make_loader(), resume=True)
    assert newest(tmp_path)["step"] == 5


HOLDER = """
import os, pathlib, runpy, sys
with runpy.run_path(sys.argv[1])["locked"](pathlib.Path(sys.argv[2])):
    if os.fork() == 0:
        print("forked", flush=True)
    sys.stdin.read()
"""


def test_the_lock_dies_with_its_process_though_a_forked_child_lives_on(tmp_path):
    command = [sys.executable, "-c", HOLDER, locking.__file__, tmp_path / ".lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"forked\n"
        with pytest.raises(CheckpointError, match=f"process {holder.pid} "), RunFolder(tmp_path).lock():
            pass
        holder.kill()
        assert holder.wait(60) == -signal.SIGKILL
        with RunFolder(tmp_path).lock():  # the child is still waiting for its input to close
            pass


def test_the_next_job_waits_for_a_killed_launchers_writer(tmp_path):
    folder, entered = RunFolder(tmp_path), threading.Event()

    def next_job():
        with folder.lock():
            entered.set()

    with folder.writing():
        (scratch := folder.scratch()).mkdir(parents=True)
        (thread := threading.Thread(target=next_job)).start()
        assert not entered.wait(0.2) and scratch.exists()
    thread.join(60)
    assert entered.is_set() and not scratch.exists()


def test_a_file_is_no_run_dir(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match=r"Cannot use .*file as a run_dir"), RunFolder(tmp_path / "file").lock():
        pass
