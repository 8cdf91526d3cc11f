import os
import shutil
from pathlib import Path

import pytest
import torch

from abreast.checkpoint import reading
from abreast.checkpoint.folder import RunFolder
from abreast.checkpoint.reading import read
from abreast.errors import AbreastWarning, CheckpointError
from tests.checkpoint.helpers import assert_identical, listing, newest, save, snapshot, truncate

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
