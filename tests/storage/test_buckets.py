"""A run where nothing can be renamed, linked, locked or appended to. test_s3.py has the real server."""

import builtins
import csv
import errno
import io
import json
import os
import signal
import sys
import threading
from pathlib import Path

import pytest
from fsspec.implementations.memory import MemoryFileSystem
from safetensors.torch import load

from abreast.callbacks import Callback, Checkpoint, CSVLogger, Gradients, Profile, TensorBoardLogger
from abreast.checkpoint.folder import RunFolder
from abreast.checkpoint.reading import read
from abreast.checkpoint.writing import Writer
from abreast.cli import main
from abreast.errors import AbreastWarning, CheckpointError
from abreast.storage import remote
from abreast.storage.paths import Content, as_location, is_bucket, sizes, write
from tests.callbacks.test_checkpointing import scripted
from tests.checkpoint import helpers
from tests.checkpoint.runs import At, assert_same_run, rich_run, stop, trainer_for
from tests.checkpoint.test_resume import unbroken
from tests.reference import assert_same_weights, make_loader, make_model, make_sgd, plain_loop
from tests.storage.conftest import Watched
from tests.storage.helpers import contents, files_in, folders, logged, step_names, weights_in, whole_steps
from tests.support.processes import wait_for

pytestmark = pytest.mark.filterwarnings("error::abreast.errors.AbreastWarning")


def after(steps):
    model = make_model()
    plain_loop(model, make_sgd(model), ([*make_loader()] * 9)[:steps])
    return model


def test_a_run_that_is_stopped_and_resumed_leaves_what_it_would_in_a_folder(bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for run_dir in (bucket, local := str(tmp_path / "local")):
        for stops in ([At(5, stop)], [At(8, stop)], []):
            result = rich_run(run_dir, Checkpoint(every=2, keep=2), CSVLogger(), Gradients("whole", every=6), *stops)
        assert_same_run(result, unbroken())
    assert files_in(bucket) == [name for name in files_in(local) if name not in (".lock", ".writer")]
    for name in files_in(local):
        assert not name.endswith("safetensors") or contents(bucket, name) == contents(local, name)
    assert [record["step"] for record in logged(bucket, "step")] == [*range(1, 13)]
    assert {record["run_dir"] for record in logged(bucket, "start")} == {bucket}
    rows = csv.DictReader(contents(bucket, "metrics.csv").decode().splitlines())
    assert [int(row["step"]) for row in rows if row["kind"] == "step"] == [*range(1, 13)]
    assert set(os.listdir()) <= {"local", "mount"}
    with pytest.raises(CheckpointError, match=r"earlier run.*step-00000012"):
        rich_run(bucket, resume=False)
    with pytest.raises(CheckpointError, match="among the checkpoints"):
        rich_run(f"{bucket}/checkpoints/best")


def test_the_commands_read_and_write_there(bucket, capsys):
    trainer_for(bucket, eval_step=scripted(2, 1, 3)).fit(make_loader(), make_loader(8), epochs=3)
    for path, options, step in [("", [], 15), ("/", ["--best"], 10), ("/checkpoints/step-00000005", [], 5)]:
        assert main(["inspect", bucket + path, "--json", *options]) == 0
        assert json.loads(capsys.readouterr().out)["step"] == step
    assert main(["export", bucket, f"{bucket}/best.safetensors", "--best"]) == 0
    assert_same_weights(load(contents(bucket, "best.safetensors")), after(10))
    assert main(["export", bucket, f"{bucket}/last.pt"]) == main(["report", bucket]) == 0
    assert b"val_loss" in contents(bucket, "report.html") and "last.pt" in files_in(bucket)
    assert main(["export", bucket, f"{bucket}/last.pt"]) == main(["inspect", f"{bucket}/none"]) == 2


def test_loggers_and_traces_take_a_url_of_their_own(url, tmp_path, monkeypatch):
    pytest.importorskip("tensorboard")
    monkeypatch.chdir(tmp_path)
    callbacks = CSVLogger(f"{url}/a.csv"), TensorBoardLogger(f"{url}/board"), Profile([2], path=f"{url}/traces")
    trainer_for(None, *callbacks).fit(make_loader())
    table, events, trace = files_in(url)
    assert b"step/loss" in contents(url, events) and json.loads(contents(url, trace))["traceEvents"]
    assert len(contents(url, table).splitlines()) == 7 and os.listdir() == []


def test_a_damaged_checkpoint_is_set_aside_and_an_unfinished_one_does_not_count(bucket):
    rich_run(bucket, Checkpoint(every=2, keep=None, best=False), At(6, stop))
    checkpoints = as_location(bucket) / "checkpoints"
    data = bytearray(contents(bucket, "checkpoints/step-00000006/state.safetensors"))
    data[-1] ^= 1
    write(checkpoints / "step-00000006" / "state.safetensors", Content.of(bytes(data)))
    write(checkpoints / "step-00000009" / "weights.safetensors", Content.of(b"cut short"))
    with pytest.warns(AbreastWarning, match="step-00000006 is damaged.*resumes from step-00000004") as caught:
        assert_same_run(rich_run(bucket, Checkpoint(every=100, keep=1, best=False)), unbroken())
    assert len(caught) == 1 and folders(bucket) == ["damaged-step-00000006", "step-00000012"]


def test_wherever_an_upload_is_cut_off_no_whole_checkpoint_is_lost(url):
    """The store as it is before each change is what a kill at that moment would leave."""
    snapshot, moments = helpers.snapshot, []
    plan = [(snapshot(1), "both"), (snapshot(2), "both"), (snapshot(2, epoch=1), "both"), (snapshot(3), "best")]

    def save(state, which):
        names = [*step_names(state["step"]), "best"][which == "best" :]
        assert helpers.write(url, state, keep=1, names=names).failure is None

    save(*plan[0])
    for done in range(3):
        Watched.before = lambda _, path, done=done: "/.writer" in path or moments.append((dict(Watched.store), done))
        save(*plan[done + 1])
    Watched.before = None
    assert len(moments) > 60
    for store, done in moments:
        MemoryFileSystem.store = {name: file for name, file in store.items() if "/.writer" not in name}
        either = [(state["step"], state["epoch"]) for state, _ in plan[done : done + 2]]
        before = read(RunFolder(url).whole()["best"])
        last, best = helpers.newest(url), read(f"{url}/checkpoints/best")
        found = [(each["step"], each["epoch"]) for each in (before, last, best)]
        assert set(found) <= set(either) and (done == 2 or found[1] == found[2])
        assert all(name == "best" or name.startswith("step-") for name in folders(url))


class Gate(Callback):
    """Holds up every upload of weights until a step is finished. Training that waited for one would never get there."""

    def __init__(self, step, then=lambda run: None):
        self.step, self.then, self.open, self.uploads = step, then, threading.Event(), []
        Watched.before = self.hold

    def hold(self, what, path):
        if what == "put" and path.endswith("weights.safetensors"):
            self.uploads.append(path)
            assert self.open.wait(60)

    def on_step_start(self, run):
        if run.saved_step:
            wait_for(lambda: self.uploads)

    def on_step_end(self, run):
        if run.step == self.step:
            self.then(run)
            self.open.set()


@pytest.mark.parametrize("keep", [None, 3])
def test_training_never_waits_for_an_upload_and_ends_with_the_same_checkpoints(url, keep):
    gate = Gate(19)
    trainer = trainer_for(url, Checkpoint(every=2, keep=keep), gate, eval_step=scripted(2, 1, 3, 4))
    trainer.fit(make_loader(), make_loader(8), epochs=4)
    steps = [*range(2, 21, 2)][-(keep or 0) :]
    assert folders(url) == ["best", *step_names(*steps)]
    for step, name in [(10, "best"), *zip(steps, step_names(*steps), strict=True)]:
        assert_same_weights(weights_in(url, name), after(step))
    assert len(gate.uploads) in ((10,) if keep is None else (5, 6))  # steps 2, 10, perhaps 14, 16, 18 and 20


def test_after_a_signal_the_last_step_goes_before_the_uploads_that_wait(url, monkeypatch):
    gate, hurry = Gate(None), Writer.hurry
    monkeypatch.setattr(Writer, "hurry", lambda *given: (hurry(*given), gate.open.set()))
    callbacks = Checkpoint(every=2, best=False), gate, At(9, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit):
        trainer_for(url, *callbacks).fit(make_loader(), epochs=4)
    assert folders(url) == step_names(2, 9) and len(gate.uploads) == 2


def test_callbacks_hear_of_each_checkpoint_while_it_is_there(url):
    class Listener(Callback):
        def on_checkpoint(self, run, path):
            heard.append((path.rpartition("/")[2], read(path)["step"]))

    heard, gate = [], Gate(14)
    trainer = trainer_for(url, Checkpoint(every=5, keep=1), Listener(), gate, eval_step=scripted(3, 2, 4))
    trainer.fit(make_loader(), make_loader(8), epochs=3)
    assert heard == [("step-00000005", 5), ("best", 5), ("step-00000010", 10), ("best", 10), ("step-00000015", 15)]


def test_an_upload_is_tried_again_until_the_store_is_back(url):
    failures = iter(range(9))

    def fail(what, path):
        if "/checkpoints/" in path and next(failures, None) is not None:
            raise ConnectionError("away")

    trainer_for(url, At(1, lambda _: setattr(Watched, "before", fail))).fit(make_loader())
    assert next(failures, None) is None
    assert_same_weights(weights_in(url, "step-00000005"), after(5))


def test_a_store_that_stays_away_costs_no_weights_and_the_next_call_saves(url, monkeypatch):
    def fail(what, path):
        raise ConnectionError("away")

    monkeypatch.setattr(remote, "PATIENCE", 0.05)
    trainer = trainer_for(url, Checkpoint(every=5, best=False))
    trainer.fit(make_loader())
    trainer._config.callbacks.append(At(6, lambda _: setattr(Watched, "before", fail)))
    with pytest.warns(AbreastWarning) as caught, pytest.raises(CheckpointError, match=r"step 15.*away.*step-00000005"):
        trainer.fit(make_loader(), epochs=3)
    kept = Path(str(caught[-1].message).rpartition("The whole file is ")[2].rstrip("."))
    assert '"step":15' in kept.read_text()
    Watched.before = None
    trainer.fit(make_loader(), epochs=3, resume=True)
    assert whole_steps(url) == [5, 15]
    assert_same_weights(weights_in(url, "step-00000015"), after(15))


def untrained(run_dir, **options):
    trainer = trainer_for(run_dir, At(1, lambda _: pytest.fail("it trained")), **options)
    with pytest.raises(CheckpointError) as caught:
        trainer.fit(make_loader(), resume=True)
    return str(caught.value)


@pytest.mark.parametrize(("protocol", "module"), [("s3", "s3fs"), ("gs", "gcsfs"), ("az", "adlfs")])
@pytest.mark.parametrize("kind", [str, Path])
def test_a_missing_driver_is_named_with_its_package(tmp_path, monkeypatch, protocol, module, kind):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, protocol, raising=False)
    assert f"pip install {module}" in untrained(kind(f"{protocol}://bucket/run"))
    assert os.listdir() == []


def test_other_places_that_cannot_take_a_checkpoint_are_refused_before_training(url, tmp_path):
    def forbid(what, path):
        if what == "delete":
            raise PermissionError("no deleting")

    assert "not known: nowhere" in untrained("nowhere://bucket/run")
    assert "not UTF-8" in untrained(tmp_path / os.fsdecode(b"\xff"))
    (tmp_path / "checkpoints").touch()
    assert "Cannot use" in untrained(tmp_path)
    Watched.before = forbid
    assert "no deleting" in untrained(url)


def test_a_listing_that_fails_is_never_taken_for_an_empty_run(mount, monkeypatch):
    def failing(path):
        if "step-" in str(path):
            raise OSError(errno.EIO, "Input/output error")
        return scandir(path)

    trainer_for(mount, Checkpoint(best=False)).fit(make_loader())
    scandir = os.scandir
    monkeypatch.setattr(os, "scandir", failing)
    assert "Input/output error" in untrained(mount)
    with pytest.raises(OSError, match="Input/output error"), remote.without_retries():
        sizes(remote.RemotePath(f"file://{mount}"))


def test_a_store_that_workers_do_not_share_is_refused():
    assert "another place for this process" in untrained("memory://for-workers/run", devices=["cpu"] * 2)


def test_a_run_that_the_first_release_kept_in_a_folder_named_like_the_url_is_not_started_over(
    url, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    trainer_for(Path(url).absolute()).fit(make_loader())
    assert f"the local folder {Path(url).absolute()} does" in untrained(url)


def test_a_url_that_is_mistyped_is_never_taken_for_a_folder():
    assert str(as_location(" s3://bucket/run/\n")) == str(as_location("S3://bucket/run")) == "s3://bucket/run"
    assert as_location("lr:0.1/run") == Path("lr:0.1/run")
    with pytest.raises(ValueError, match="Write s3://bucket/run"):
        trainer_for("s3:bucket/run")


def test_a_mount_that_renames_but_cannot_change_a_file_is_a_bucket(tmp_path, monkeypatch):
    def open_(path, mode="r", *rest, **options):
        if "+" in mode:
            raise PermissionError
        return io.open(path, mode, *rest, **options)  # noqa: UP020

    assert not is_bucket(tmp_path)
    monkeypatch.setattr(builtins, "open", open_)
    assert is_bucket(tmp_path) and os.listdir(tmp_path) == []


def test_a_file_url_is_a_local_folder(tmp_path):
    trainer_for(f"file://{tmp_path}").fit(make_loader())
    assert helpers.saved_steps(tmp_path) == [5]
