import json
import math
import types

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import abreast
from abreast.callbacks import Callback, Checkpoint, checkpointing
from abreast.checkpoint.reading import read
from abreast.cli import main
from abreast.errors import AbreastWarning, CheckpointError, SetupError
from tests.checkpoint.helpers import listing, saved_steps, truncate
from tests.checkpoint.runs import At, crash, trainer_for
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd, plain_loop


def scripted(*values):
    """An evaluation step whose loss after each five steps is the next of `values`."""
    return lambda model, batch: torch.tensor(float(values[-(-abreast.position().step // 5) - 1]), dtype=torch.float64)


def after(epochs):
    model = make_model()
    plain_loop(model, make_sgd(model), make_loader(), epochs)
    return model


def best_of(run_dir):
    return read(run_dir / "checkpoints" / "best")


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        (None, [10, 15, 17]),
        ({"every": 4, "keep": None}, [4, 8, 12, 16, 17]),
        ({"every": 5, "keep": 2}, [15, 17]),
        ({"every": 1, "keep": 1}, [17]),
        ({"epochs": 2, "keep": None}, [10, 17]),
        ({"every": 7, "epochs": 3, "minutes": 600, "keep": None}, [7, 14, 15, 17]),
    ],
)
def test_it_saves_when_it_is_due_and_at_the_end(tmp_path, options, steps):
    trainer_for(tmp_path, *([] if options is None else [Checkpoint(**options)])).fit(make_loader(), steps=17)
    assert listing(tmp_path) == ["best", *(f"step-{step:08d}" for step in steps)]


class Minutes(Callback):
    """Makes each step take one minute on rank 0, and no time on the others."""

    def setup(self, run, stage):
        self.real = checkpointing.time
        checkpointing.time = types.SimpleNamespace(monotonic=lambda: 60.0 * run.step * run.world.is_main)

    def teardown(self, run, stage):
        checkpointing.time = self.real


@pytest.mark.parametrize(("devices", "steps"), [(1, [3, 6, 9, 10]), (2, [4, 8, 10])])
def test_it_saves_by_rank_0s_clock(tmp_path, devices, steps):
    """Between processes the wish travels with the next step's gradient."""
    trainer = trainer_for(tmp_path, Minutes(), Checkpoint(minutes=3, keep=None), devices=["cpu"] * devices)
    trainer.fit(make_loader(), epochs=2)
    assert saved_steps(tmp_path) == steps


def test_each_checkpoint_is_written_and_logged_once(tmp_path):
    trainer_for(tmp_path, Checkpoint(every=5, epochs=1, best=False)).fit(make_loader(), epochs=2)
    records = map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines())
    assert [record["saved_step"] for record in records if record.get("name") == "checkpoint"] == [5, 10]


def test_a_step_saved_before_a_streams_end_is_saved_again_with_the_epochs_row(tmp_path):
    trainer_for(tmp_path, Checkpoint(every=5)).fit(iter(make_loader()), epochs=1)
    saved = read(tmp_path / "checkpoints" / "step-00000005")
    assert (saved["epoch"], len(saved["state"]["history"])) == (1, 1)


@pytest.mark.parametrize("devices", [1, 2])
def test_the_best_is_kept_beside_the_last_whatever_is_due(tmp_path, devices):
    options = {"eval_step": scripted(math.nan, 3, 1, 1, -math.inf, 2), "devices": ["cpu"] * devices}
    trainer_for(tmp_path, Checkpoint(every=4, keep=1), **options).fit(make_loader(), make_loader(8), epochs=6)
    assert listing(tmp_path) == ["best", "step-00000030"]
    assert_same_weights(load_file(tmp_path / "checkpoints" / "best" / "weights.safetensors"), after(3))


def test_the_best_follows_a_named_metric_and_mode(tmp_path):
    trainer = trainer_for(tmp_path, Checkpoint(best="far_loss", mode="max"), eval_step=scripted(1, 3, 2))
    trainer.fit(make_loader(), {"near": make_loader(8), "far": make_loader(8)}, epochs=3)
    score = json.loads((tmp_path / "checkpoints" / "best" / "manifest.json").read_text())["score"]
    assert (best_of(tmp_path)["step"], score) == (10, {"metric": "far_loss", "mode": "max", "value": 3})


def test_without_validation_the_best_is_by_the_training_loss(tmp_path):
    history = trainer_for(tmp_path).fit(make_loader(), epochs=4)
    assert best_of(tmp_path)["step"] == min(history, key=lambda row: row["loss"])["step"]


def test_a_resumed_run_must_beat_the_best_on_disk_unless_that_is_damaged(tmp_path):
    def fit(epochs):
        trainer_for(tmp_path, eval_step=scripted(1, 2, 3, 4)).fit(
            make_loader(), make_loader(8), epochs=epochs, resume=True
        )
        return best_of(tmp_path)["step"]

    assert fit(2) == fit(3) == 5
    truncate(tmp_path / "checkpoints" / "best" / "state.json")
    with pytest.warns(AbreastWarning, match="best is damaged"):
        assert fit(4) == 20


def test_a_metric_that_the_run_does_not_have_is_an_error_that_lists_those_it_has(tmp_path):
    with pytest.raises(SetupError, match=r"'val_acc'.*'val_loss'"):
        trainer_for(tmp_path, Checkpoint(best="val_acc", mode="max")).fit(make_loader(), make_loader(8), epochs=2)


def test_a_failure_in_training_lets_the_write_in_progress_finish(tmp_path):
    with pytest.raises(ZeroDivisionError):
        trainer_for(tmp_path, Checkpoint(every=2), At(3, crash)).fit(make_loader(), epochs=1)
    assert listing(tmp_path) == ["step-00000002"]


def test_state_that_cannot_be_stored_is_reported_after_one_step_not_at_the_first_save(tmp_path):
    thing = types.SimpleNamespace(state_dict=lambda: {"file": print}, load_state_dict=print)
    trainer = trainer_for(tmp_path, Checkpoint(every=1000), At(2, crash), stateful={"thing": thing})
    with pytest.raises(CheckpointError, match=r"state\['objects'\]\['thing'\]\['file'\]"):
        trainer.fit(make_loader(), epochs=1)


def test_an_exported_average_holds_a_tied_weight_under_each_key(tmp_path):
    model, average = make_model(nn.Linear(8, 8), nn.Linear(8, 8)), abreast.optim.EMA(0.5)
    model[2].weight = model[1].weight
    trainer_for(tmp_path, model=model, step=loss_of, average=average).fit(make_loader(), epochs=1)
    assert main(["export", str(tmp_path), str(tmp_path / "mean.safetensors"), "--average"]) == 0
    expected = average.weights() | {"2.weight": average.weights()["1.weight"]}
    assert_same_weights(load_file(tmp_path / "mean.safetensors"), expected, 0)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"every": 0}, "every must be"),
        ({"every": 1.5}, "every must be"),
        ({"epochs": True}, "epochs must be"),
        ({"keep": 0}, "keep must be"),
        ({"minutes": math.nan}, "minutes must be"),
        ({"minutes": "5"}, "minutes must be"),
        ({"best": "val_accuracy"}, "rise or fall"),
        ({"best": "val_loss", "mode": "low"}, "Unknown mode"),
        ({"best": False, "mode": "max"}, "no use"),
        ({"best": 3}, "named by its column"),
    ],
)
def test_bad_options_are_refused_at_once(options, reason):
    with pytest.raises((ValueError, TypeError), match=reason):
        Checkpoint(**options)


class EveryThird(Callback):
    """A user's own policy, with no more than `Run` offers."""

    lightweight = True

    def on_fit_start(self, run):
        run.keep(2, best=f"{run.validation_names[0]}_loss", mode="max")
        run.save_every(steps=3)


def test_a_user_can_write_a_checkpoint_policy(tmp_path):
    options = {"eval_step": scripted(1, 3, 2), "devices": ["cpu"] * 2}
    trainer = trainer_for(tmp_path, EveryThird(), **options)
    trainer.fit(make_loader(), {"far": make_loader(8)}, steps=14)
    assert (saved_steps(tmp_path), best_of(tmp_path)["step"]) == ([12, 14], 10)
    assert_same_weights(best_of(tmp_path)["weights"], after(2))


def test_keep_refuses_a_column_that_the_run_does_not_have(tmp_path):
    class Typo(Callback):
        def on_fit_start(self, run):
            run.keep(best="los")

    with pytest.raises(SetupError, match=r"'los'.*'loss'"):
        trainer_for(tmp_path, Typo()).fit(make_loader(), steps=2)
    assert saved_steps(tmp_path) == [2]


def test_the_best_may_follow_a_column_that_a_callback_adds(tmp_path):
    class Adding(Callback):
        def on_epoch_end(self, run):
            run.logs["own_loss"] = abs(run.epoch - 2)

    with pytest.warns(AbreastWarning, match="Add it in `on_logs`"):
        trainer_for(tmp_path, Checkpoint(best="own_loss"), Adding()).fit(make_loader(), make_loader(8), epochs=3)
    assert best_of(tmp_path)["step"] == 10


def test_keep_is_refused_where_it_would_have_no_effect(tmp_path):
    with pytest.raises(SetupError, match="on_fit_start"):
        trainer_for(tmp_path, At(1, lambda run: run.keep(1))).fit(make_loader())
    with pytest.raises(CheckpointError, match="run_dir"):
        trainer_for(None, At(1, lambda run: run.keep(1))).fit(make_loader())


def test_a_subclass_that_adds_an_event_still_saves(tmp_path):
    class Uploading(Checkpoint):
        def on_epoch_end(self, run):
            pass

    trainer_for(tmp_path, Uploading(every=4, epochs=1, keep=None)).fit(make_loader(), epochs=2)
    assert saved_steps(tmp_path) == [4, 5, 8, 10]


def test_a_resume_that_was_refused_does_not_make_the_folder_this_trainers_own(tmp_path):
    trainer_for(tmp_path).fit(make_loader(), steps=2)
    trainer = trainer_for(tmp_path)
    with pytest.raises(abreast.errors.AbreastError, match="dataset length"):
        trainer.fit(make_loader(50), steps=4, resume=True)
    with pytest.raises(CheckpointError, match="resume=True"):
        trainer.fit(make_loader(), steps=4)
