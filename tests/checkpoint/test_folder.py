import errno
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

from abreast.checkpoint import locking, reading
from abreast.checkpoint.folder import RunFolder
from abreast.checkpoint.matching import check_same_model
from abreast.checkpoint.reading import read
from abreast.errors import AbreastWarning, CheckpointError
from tests.checkpoint.helpers import assert_identical, listing, newest, save, snapshot, truncate
from tests.checkpoint.runs import trainer_for
from tests.reference import make_loader

FILES = ["manifest.json", "weights.safetensors", "state.json", "state.safetensors"]


def flip(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


def test_a_folder_without_checkpoints_is_fresh_and_one_with_them_is_not(tmp_path):
    folder = RunFolder(tmp_path / "my run é")
    assert newest(folder.path) is None
    folder.check_fresh()
    save(folder.path, snapshot(120))
    with pytest.raises(CheckpointError, match=r"earlier run.*step-00000120.*resume=True"):
        folder.check_fresh()


def test_a_restart_goes_on_in_its_own_run_but_is_refused_again_in_an_earlier_one(tmp_path):
    folder = RunFolder(tmp_path)
    save(tmp_path, snapshot(5))
    for restarted in (False, True, True):
        with pytest.raises(CheckpointError, match="earlier run"):
            folder.check_fresh(restarted=restarted)
    shutil.rmtree(folder.checkpoints)
    save(tmp_path, snapshot(5))
    folder.check_fresh(restarted=True)


def test_a_run_dir_among_the_checkpoints_of_a_run_is_refused_with_the_right_path(tmp_path):
    path = save(tmp_path, snapshot(5))
    before = set(tmp_path.rglob("*"))
    for wrong in (path, path.parent):
        with pytest.raises(CheckpointError) as caught, RunFolder(wrong).lock():
            pass
        assert f"run_dir={str(tmp_path)!r}" in str(caught.value)
    assert set(tmp_path.rglob("*")) == before
    with RunFolder(tmp_path / "other" / "checkpoints").lock():
        pass


def test_steps_are_ordered_as_numbers_and_other_names_are_left_alone(tmp_path):
    save(tmp_path, snapshot(99_999_999))
    (tmp_path / "checkpoints" / "step-00000001 copy").mkdir()
    save(tmp_path, snapshot(100_000_000), keep=1)
    assert newest(tmp_path)["step"] == 100_000_000
    assert listing(tmp_path) == ["step-00000001 copy", "step-100000000"]


@pytest.mark.parametrize("harm", [truncate, flip, Path.unlink])
@pytest.mark.parametrize("name", FILES)
def test_a_damaged_newest_checkpoint_is_reported_and_the_one_before_is_used(tmp_path, name, harm):
    save(tmp_path, snapshot(1))
    harm(save(tmp_path, snapshot(2, state=[torch.ones(4)])) / name)
    with pytest.warns(AbreastWarning, match=rf"step-00000002 is damaged: {name}.*resumes from step-00000001"):
        assert_identical(newest(tmp_path), snapshot(1))
    assert listing(tmp_path) == ["damaged-step-00000002", "step-00000001"]


def test_a_damaged_step_is_written_again_and_its_remains_are_never_deleted(tmp_path):
    save(tmp_path, snapshot(1))
    for _ in range(2):
        truncate(save(tmp_path, snapshot(2), keep=2) / "state.json")
        with pytest.warns(AbreastWarning):
            assert newest(tmp_path)["step"] == 1
    save(tmp_path, snapshot(2), keep=1)
    assert listing(tmp_path) == ["damaged-step-00000002", "damaged-step-00000002.1", "step-00000002"]


def test_a_run_whose_checkpoints_are_all_damaged_never_starts_again_by_itself(tmp_path):
    truncate(save(tmp_path, snapshot(5)) / "weights.safetensors")
    for _ in range(2):
        with pytest.raises(CheckpointError, match=r"step-00000005 is damaged.*No whole checkpoint"):
            newest(tmp_path)


def edit_manifest(path, **changes):
    (path / "manifest.json").write_text(json.dumps(json.loads((path / "manifest.json").read_text()) | changes))


def test_a_newer_format_is_an_error_and_is_not_taken_for_damage(tmp_path):
    save(tmp_path, snapshot(1))
    edit_manifest(save(tmp_path, snapshot(2)), version=2)
    with pytest.raises(CheckpointError, match=r"version 2, which is newer than version 1.*Upgrade"):
        newest(tmp_path)
    assert listing(tmp_path) == ["step-00000001", "step-00000002"]


def test_the_manifest_has_a_checksum_of_its_own_that_ignores_layout(tmp_path):
    path = save(tmp_path, snapshot(1))
    text = (path / "manifest.json").read_text()
    (path / "manifest.json").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read(path)["step"] == 1
    (path / "manifest.json").write_text(text)
    edit_manifest(path, step=3)
    with pytest.raises(CheckpointError, match=r"manifest\.json does not match"):
        read(path)


@pytest.mark.parametrize("text", ["", "[]", "null", '{"format": "other"}', "[" * 100_000])
def test_a_manifest_that_is_none_is_damage(tmp_path, text):
    path = save(tmp_path, snapshot(1))
    (path / "manifest.json").write_text(text)
    with pytest.raises(CheckpointError, match="is damaged"):
        read(path)


def test_changing_a_mapped_tensor_leaves_the_file_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "LARGE", 0)
    path = save(tmp_path, snapshot(1))
    read(path)["weights"]["w"].add_(1)
    assert_identical(read(path), snapshot(1))


def test_wherever_a_save_is_cut_off_a_whole_checkpoint_is_left(tmp_path, monkeypatch):
    """A copy of the folder before each change to it is what a kill at that moment would leave."""
    run, moments = tmp_path / "run", []
    plan = [snapshot(1), snapshot(2), snapshot(2, epoch=1), snapshot(3, epoch=1)]
    save(run, plan[0], names=["step-00000001", "best"])

    def photographing(function):
        def call(*args, **kwargs):
            moments.append((shutil.copytree(run, tmp_path / str(len(moments))), done))
            return function(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for owner, name in [(os, "fsync"), (os, "unlink"), (os, "link"), (Path, "rename")]:
            patch.setattr(owner, name, photographing(getattr(owner, name)))
        for done in range(3):
            save(run, plan[done + 1], keep=1, names=[f"step-{plan[done + 1]['step']:08d}", "best"])
    assert len(moments) > 50
    for copy, done in moments:
        for path in (copy / "checkpoints").glob("step-*"):
            read(path)
        with pytest.raises(CheckpointError, match="earlier run"):
            RunFolder(copy).check_fresh()
        for found in (newest(copy), read(copy / "checkpoints" / "best")):
            assert (found["step"], found["epoch"]) in [(s["step"], s["epoch"]) for s in plan[done : done + 2]]
        assert not [name for name in listing(copy) if name.startswith(".")]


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
def test_a_file_system_without_locks_gives_one_warning(tmp_path, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.warns(AbreastWarning, match="cannot be locked") as caught:
        trainer_for(tmp_path).fit(make_loader(), resume=True)
    assert len(caught) == 1 and newest(tmp_path)["step"] == 5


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


def test_another_model_is_refused_with_each_difference():
    saved = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1, bias=False)).state_dict() | {"old": torch.ones(1)}
    with pytest.raises(CheckpointError) as caught:
        check_same_model(saved, nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 1).double()).state_dict())
    for difference in (
        "Only in the checkpoint: old",
        "Only in the model: 1.bias",
        "0.weight is (3, 2) in the checkpoint and (3, 4) in the model",
        "1.weight is torch.float32 in the checkpoint and torch.float64 in the model",
    ):
        assert difference in str(caught.value)


def test_layers_that_size_themselves_match_any_shape():
    check_same_model(nn.Linear(2, 3).state_dict(), nn.LazyLinear(3).state_dict())
    check_same_model({"a._extra_state": torch.ones(2)}, {"a._extra_state": torch.ones(1)})
    check_same_model({"min_val": torch.ones(2)}, {"min_val": torch.ones(0)})
