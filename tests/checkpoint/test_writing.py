import os
import threading

import pytest
import torch

from abreast.checkpoint.folder import RunFolder
from abreast.checkpoint.reading import read
from abreast.checkpoint.writing import Writer
from abreast.comm import alone
from tests.checkpoint.helpers import CPU, assert_identical, fill, listing, newest, save, snapshot, write


def test_training_goes_on_during_a_write_and_does_not_change_what_is_written(tmp_path, monkeypatch):
    gate, fsync = threading.Event(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: gate.wait(60) and fsync(descriptor))

    def make():
        return snapshot(state={"moment": torch.ones(2), "seen": [1], "array": torch.ones(2).numpy()})

    writer, live = Writer(RunFolder(tmp_path), alone(CPU)), make()
    writer.start(live, ["step-00000001"])
    live["weights"]["w"] += 1
    live["state"]["moment"] += 1
    live["state"]["array"] += 1
    live["state"]["seen"].append(2)
    assert not list(tmp_path.glob("checkpoints/step-*"))
    gate.set()
    assert [write.failure for write in writer.close()] == [None]
    assert_identical(newest(tmp_path), make())


def test_every_file_is_synced_before_the_checkpoint_gets_its_name_and_the_name_after(tmp_path, monkeypatch):
    synced, path = [], tmp_path / "checkpoints" / "step-00000001"
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor).st_ino, path.exists())))
    save(tmp_path, snapshot(1))
    assert {(file.stat().st_ino, False) for file in [path, *path.iterdir()]} <= set(synced)
    assert (path.parent.stat().st_ino, True) in synced


def test_every_file_gets_the_permissions_that_the_umask_allows(tmp_path):
    before = os.umask(0o027)
    try:
        path = save(tmp_path, snapshot(1))
    finally:
        os.umask(before)
    assert {file.stat().st_mode & 0o777 for file in path.iterdir()} == {0o640}


def test_pruning_keeps_the_last_ones_and_never_the_future_at_their_cost(tmp_path):
    for step in (1, 2, 3, 9, 4):
        save(tmp_path, snapshot(step), keep=2)
    assert listing(tmp_path) == ["step-00000003", "step-00000004", "step-00000009"]


def test_the_best_is_a_copy_where_there_are_no_hard_links(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    save(tmp_path, snapshot(1), names=["step-00000001", "best"])
    assert_identical(read(tmp_path / "checkpoints" / "best"), snapshot(1))


def test_a_best_that_cannot_be_copied_costs_no_step_and_is_named(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("no copy")

    monkeypatch.setattr(RunFolder, "_link", fail)
    assert (
        "own folder is whole, but its copy as best"
        in write(tmp_path, snapshot(1), names=["step-00000001", "best"]).failure
    )
    assert_identical(newest(tmp_path), snapshot(1))


@pytest.mark.parametrize("pages", range(4))  # each of the four files in turn meets the end of the disk
@pytest.mark.parametrize("step", [1, 2], ids=["same step", "next step"])
def test_a_full_disk_costs_no_earlier_checkpoint_and_leaves_nothing_behind(small_disk, step, pages):
    save(small_disk, snapshot(1), keep=1)
    ballast = fill(small_disk, spare=pages * os.sysconf("SC_PAGE_SIZE"))
    assert "No space left" in write(small_disk, snapshot(step, epoch=1), keep=1).failure
    assert listing(small_disk) == ["step-00000001"]
    assert_identical(newest(small_disk), snapshot(1))
    ballast.unlink()
    save(small_disk, snapshot(step, epoch=1), keep=1)
    assert newest(small_disk)["epoch"] == 1
