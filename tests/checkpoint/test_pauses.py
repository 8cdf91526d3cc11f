"""Wherever a run is paused, it ends with the unbroken run's best checkpoint, early stop and learning rate."""

import os
import shutil
import signal

import pytest
from fsspec.implementations.memory import MemoryFileSystem
from torch.optim.lr_scheduler import ReduceLROnPlateau

from abreast.callbacks import Callback, Checkpoint, EarlyStopping
from abreast.checkpoint.reading import read
from abreast.errors import AbreastWarning, CheckpointError
from abreast.optim import OnMetric
from tests.checkpoint.runs import At, stop, trainer_for
from tests.reference import assert_same_weights, make_loader, make_model, make_sgd, plain_loop
from tests.storage.conftest import Watched, url  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error::abreast.errors.AbreastWarning")

SCORES = {1: 0.5, 2: 5, 3: 1, 4: 6, 5: 0, 6: 4, 7: 9, 8: 7}
"""By step. An epoch has two steps, so only a pause measures the odd ones, and most of them beat all others."""


class Score(Callback):
    def on_logs(self, run):
        run.logs["own_loss"] = SCORES[run.step]


def fit(run_dir, steps, *callbacks, every=None, keep=1, devices="cpu", **arguments):
    trainer = trainer_for(run_dir, Score(), Checkpoint(every, best="own_loss", keep=keep), *callbacks, devices=devices)
    return trainer.fit(make_loader(16), steps=steps, resume=True, **arguments)


def assert_best_is_of(step, run_dir):
    plain_loop(model := make_model(), make_sgd(model), ([*make_loader(16)] * 4)[:step])
    best = read(f"{run_dir}/checkpoints/best")
    assert best["step"] == step
    assert_same_weights(best["weights"], model)


@pytest.mark.parametrize(
    ("calls", "devices"),
    [
        ({3: 3, 4: 2}, 1),  # no later row is the best
        ({3: 3, 6: 6}, 1),  # one is, though it does not beat the pause's
        ({1: 1, 2: 2}, 1),  # there was no best before
        ({1: 1, 3: 3, 5: 5, 7: 6, 8: 6}, 1),
        ({3: 3, 4: 2}, 2),
    ],
    ids=str,
)
def test_each_call_ends_with_the_best_of_an_unbroken_run_of_its_length(calls, devices, tmp_path):
    for steps, best in calls.items():
        fit(tmp_path, steps, devices=["cpu"] * devices)
        assert_best_is_of(best, tmp_path)
    assert not (tmp_path / ".best-before-pause").exists()


def test_a_callback_hears_that_the_best_is_back_and_sees_no_dropped_row(tmp_path):
    class Mirror(Callback):
        def on_checkpoint(self, run, path):
            heard.append((path.name, read(path)["step"]))

        def on_step_start(self, run):
            heard.append(run.logs["step"])

    heard = []
    fit(tmp_path, 3)
    fit(tmp_path, 4, Mirror())
    assert heard == [("best", 2), 2, ("step-00000004", 4)]


def test_the_row_of_a_pause_that_new_data_follows_stays_the_best(tmp_path):
    fit(tmp_path, 3)
    assert fit(tmp_path, 4, new_data=True)["step"] == [2, 3, 4]
    fit(tmp_path, 7)
    assert read(tmp_path / "checkpoints" / "best")["step"] == 5


@pytest.mark.parametrize("every", [None, 3])
def test_a_signal_in_the_last_step_leaves_the_last_row_to_the_next_call(every, tmp_path):
    with pytest.raises(SystemExit):
        fit(tmp_path, 3, At(3, lambda _: os.kill(os.getpid(), signal.SIGTERM)), every=every)
    assert fit(tmp_path, 3)["step"] == [2, 3]
    assert_best_is_of(3, tmp_path)


def test_a_pause_whose_save_failed_is_the_best_once_it_is_saved(url):  # noqa: F811
    def refuse(what, path):
        if "step-00000003" in path:
            raise PermissionError("the bucket is read-only")

    trainer = trainer_for(url, Score(), Checkpoint(best="own_loss"))
    Watched.before = refuse
    with pytest.raises(CheckpointError, match="read-only"):
        trainer.fit(make_loader(16), steps=3)
    Watched.before = None
    for steps, best in ((3, 3), (4, 2)):
        trainer.fit(make_loader(16), steps=steps)
        assert_best_is_of(best, url)


def test_wherever_a_job_is_killed_around_a_pause_the_next_one_keeps_the_right_best(url):  # noqa: F811
    """The store as it is before a change is what a kill at that moment would leave."""
    moments = []
    fit(url, 2)
    Watched.before = lambda _, path: "best" in path and "manifest" in path and moments.append(dict(Watched.store))
    fit(url, 3)
    fit(url, 4)
    Watched.before = None
    assert len(moments) >= 6
    for store in moments:
        MemoryFileSystem.store = {key: file for key, file in store.items() if not ("/.job" in key or "/.writer" in key)}
        fit(url, 4)
        assert_best_is_of(2, url)


@pytest.mark.parametrize(("keep", "steps", "best"), [(3, 4, 2), (1, 6, 6), (1, 4, None)])
def test_a_pause_of_an_earlier_release_is_undone_if_that_can_be_done(keep, steps, best, tmp_path):
    fit(tmp_path, 3, keep=keep)
    shutil.rmtree(tmp_path / ".best-before-pause", ignore_errors=True)
    if best:
        fit(tmp_path, steps, keep=keep)
        assert_best_is_of(best, tmp_path)
        return
    with pytest.warns(AbreastWarning, match="would have kept step 2, whose own_loss was 5.*steps=2"):
        fit(tmp_path, steps, keep=keep)
    assert_best_is_of(3, tmp_path)


@pytest.mark.parametrize("how", ["steps", "stop"])
def test_neither_early_stopping_nor_a_scheduler_counts_a_pause(how, tmp_path):
    def run(steps, *callbacks):
        optimizer, stopper = make_sgd(model := make_model()), EarlyStopping("own_loss", patience=1, restore_best=True)
        plateau = OnMetric(ReduceLROnPlateau(optimizer, patience=0, factor=0.5), "own_loss")
        trainer = trainer_for(
            tmp_path, Score(), stopper, *callbacks, model=model, optimizer=optimizer, scheduler=plateau
        )
        history = trainer.fit(make_loader(16), steps=steps, resume=True)
        return model, (history["step"], stopper.best_step, optimizer.param_groups[0]["lr"])

    for pause in (1, 3):
        run(pause) if how == "steps" else run(8, At(pause, stop))
    model, outcome = run(8)
    assert outcome == ([2, 4], 2, 0.05)
    plain_loop(expected := make_model(), make_sgd(expected), make_loader(16))
    assert_same_weights(model, expected)
