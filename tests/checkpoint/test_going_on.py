"""Going on after a signal in a validation, a failed save, an edit of the script, or a change of nodes."""

import functools
import os
import shutil
import signal
import types
from pathlib import Path

import pytest
import torch
from torch.optim import lr_scheduler

import abreast
from abreast.callbacks import Callback, Checkpoint, EarlyStopping
from abreast.checkpoint import reading
from abreast.errors import AbreastWarning, CheckpointError
from tests.callbacks.test_checkpointing import after, scripted
from tests.checkpoint.helpers import fill, listing, newest, saved_steps
from tests.checkpoint.runs import At, step, trainer_for
from tests.emergency.faults import logged, quietly
from tests.reference import assert_same_weights, make_loader, make_model, make_sgd

pytestmark = pytest.mark.filterwarnings("error::abreast.errors.AbreastWarning")


class Signalling:
    """An evaluation step that sends the last rank SIGTERM in the second batch of the validation at `at`."""

    def __init__(self, folder, at):
        self.folder, self.at = folder, at

    def __call__(self, model, batch):
        world = abreast.world()
        if abreast.position().step == self.at and world.rank == world.size - 1:
            with open(self.folder / "batches", "a") as file:
                file.write("x")
            if self.batches() == 2:
                os.kill(os.getpid(), signal.SIGTERM)
        return step(model, batch)

    def batches(self):
        return (self.folder / "batches").stat().st_size


class Decay(Callback):
    """Its hook changes a rate and its own state, so it must count once for each validation."""

    count = 0

    def on_validation_start(self, run):
        self.count += 1
        run.engine.optimizers[""].param_groups[0]["lr"] /= 1 + self.count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def validated(run_dir, *callbacks, eval_step=step, **options):
    optimizer = make_sgd(model := make_model())
    plateau = abreast.optim.OnMetric(lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0), "val_loss")
    trainer = trainer_for(
        run_dir, *callbacks, model=model, optimizer=optimizer, scheduler=plateau, eval_step=eval_step, **options
    )
    goal = {"steps": 12, "validate_every": 7, "resume": run_dir is not None}
    return trainer, functools.partial(trainer.fit, make_loader(), make_loader(40, 4), **goal)


@pytest.mark.parametrize(
    ("at", "devices", "then"),
    [(5, 1, "resume"), (7, 1, "resume"), (12, 1, "resume"), (10, 1, "call"), (7, 2, "call"), (10, 2, "resume")],
)
def test_a_signal_in_a_validation_stops_within_a_batch_and_the_validation_is_done_again(tmp_path, at, devices, then):
    run_dir, signalling = tmp_path / "run" if then == "resume" else None, Signalling(tmp_path, at)
    trainer, fit = validated(run_dir, Decay(), eval_step=signalling, devices=["cpu"] * devices)
    with pytest.raises(SystemExit):
        fit()
    assert signalling.batches() == 2 and at not in trainer.history["step"]
    if run_dir:
        assert saved_steps(run_dir)[-1] == at
        trainer, fit = validated(run_dir, Decay())
    unbroken, fit_unbroken = validated(tmp_path / "unbroken", Decay())
    torch.testing.assert_close(list(fit()), list(fit_unbroken()), rtol=0, atol=1e-9)
    assert_same_weights(trainer.model, unbroken.model)
    if run_dir:
        assert [record["step"] for record in logged(run_dir, "epoch")] == [5, 10]
        assert [record["step"] for record in logged(run_dir, "validation")] == [7, 12]
        best = min(unbroken.history, key=lambda row: row["val_loss"])
        assert reading.read(run_dir / "checkpoints" / "best")["step"] == best["step"]


def test_a_validation_for_which_a_hook_has_swapped_the_weights_is_finished_first(tmp_path):
    class Swap(Callback):
        def on_validation_start(self, run):
            run.model[0].weight.data.neg_()

        on_validation_end = on_validation_start

    with pytest.raises(SystemExit):
        validated(tmp_path, Swap(), eval_step=(signalling := Signalling(tmp_path, 5)))[1]()
    assert signalling.batches() == 10
    assert_same_weights(newest(tmp_path)["weights"], after(1))


def test_what_a_validation_that_is_cut_short_has_counted_is_not_counted_twice(tmp_path):
    def counting(model, batch):
        state["batches"] += 1
        model.seen += writes_buffer
        return signalling(model, batch)

    for writes_buffer in (0, 1):
        (folder := tmp_path / str(writes_buffer)).mkdir()
        (model := make_model()).register_buffer("seen", torch.tensor(0))
        state, signalling = {"batches": 0}, Signalling(folder, 5)
        counter = types.SimpleNamespace(state_dict=state.copy, load_state_dict=state.update)
        trainer = trainer_for(folder, model=model, eval_step=counting, stateful={"counter": counter})
        with pytest.raises(SystemExit):
            quietly(trainer.fit, make_loader(), make_loader(40, 4))
        quietly(trainer.fit, make_loader(), make_loader(40, 4))
        assert (state["batches"], model.seen, signalling.batches()) == (
            10,
            10 * writes_buffer,
            10 if writes_buffer else 12,
        )


@pytest.mark.parametrize("resume", [False, True])
def test_after_a_last_save_that_failed_the_next_call_saves_and_repeats_no_step(small_disk, resume):
    trainer_for(small_disk).fit(make_loader())
    seen = []
    trainer = trainer_for(small_disk, At(6, lambda _: seen.append(fill(small_disk))))
    with pytest.raises(CheckpointError, match="No space left"):
        quietly(trainer.fit, make_loader(), epochs=3, resume=True)
    seen[0].unlink()
    trainer.fit(make_loader(), epochs=3, resume=resume)
    assert len(seen) == 1 and saved_steps(small_disk) == [5, 15]
    assert_same_weights(newest(small_disk)["weights"], after(3))
    assert reading.read(small_disk / "checkpoints" / "best")["step"] == 15


def test_a_disk_without_room_for_the_weights_is_refused_before_training(small_disk):
    model = make_model(torch.nn.Linear(8, 20_000), torch.nn.Linear(20_000, 8))
    with pytest.raises(CheckpointError, match=r"needs at least 2,7.*Make room"):
        trainer_for(small_disk, At(1, lambda _: pytest.fail("it trained")), model=model).fit(make_loader())


def test_a_checkpoint_under_another_steps_name_is_an_error_that_gives_the_right_one(tmp_path):
    trainer_for(tmp_path / "a").fit(make_loader())
    shutil.copytree(tmp_path / "a/checkpoints/best", tmp_path / "b/checkpoints/step-00000120")
    with pytest.raises(CheckpointError, match=r"holds step 5.*Rename it to step-00000005"):
        trainer_for(tmp_path / "b").fit(make_loader(), epochs=3, resume=True)
    assert listing(tmp_path / "b") == ["step-00000120"]


def sequence(optimizer, steps):
    parts = [lr_scheduler.LinearLR(optimizer, total_iters=2), lr_scheduler.CosineAnnealingLR(optimizer, steps)]
    return lr_scheduler.SequentialLR(optimizer, parts, [2])


@pytest.mark.parametrize(
    ("schedule", "words"),
    [
        (lr_scheduler.CosineAnnealingLR, "T_max is 20 there and 40 here"),
        (lambda optimizer, steps: lr_scheduler.OneCycleLR(optimizer, 0.1, steps), "total_steps is 20 there"),
        (lambda optimizer, steps: lr_scheduler.MultiStepLR(optimizer, [steps]), "milestones is [20] there"),
        (sequence, "T_max of its CosineAnnealingLR (part 2) is 20 there"),
        (lambda optimizer, steps: lr_scheduler.LambdaLR(optimizer, lambda n: 1 - n / steps), "the rate jumps"),
    ],
)
def test_a_schedule_that_was_made_longer_is_said_to_be(tmp_path, schedule, words):
    def fit(steps, epochs):
        optimizer = make_sgd(model := make_model())
        trainer = trainer_for(tmp_path, model=model, optimizer=optimizer, scheduler=schedule(optimizer, steps))
        return quietly(trainer.fit, make_loader(), epochs=epochs, resume=True)[1]

    assert fit(20, 1) == fit(20, 2) == []
    (warning,) = fit(40, 3)
    assert words in warning and any(warning in event["message"] for event in logged(tmp_path, "event"))


def restoring(run_dir, **options):
    stopper = EarlyStopping(patience=9, restore_best=True)
    return trainer_for(run_dir, stopper, eval_step=scripted(2, 3, 4, 1), **options)


@pytest.mark.parametrize("devices", [1, 2])
def test_a_resume_goes_on_from_the_last_weights_though_the_best_were_restored(tmp_path, devices):
    trainer = restoring(tmp_path, devices=["cpu"] * devices)
    trainer.fit(make_loader(), make_loader(8), epochs=2, resume=True)
    assert_same_weights(trainer.model, after(1))
    trainer.fit(make_loader(), make_loader(8), epochs=4, resume=True)
    assert_same_weights(trainer.model, after(4))


def test_a_second_fit_from_the_restored_weights_is_said_not_to_be_the_unbroken_run():
    (trainer := restoring(None)).fit(make_loader(), make_loader(8), epochs=2)
    with pytest.warns(AbreastWarning, match="weights of step 5.*optimizer of step 10"):
        trainer.fit(make_loader(), make_loader(8), epochs=4)


def test_a_log_that_was_saved_as_utf_16_is_kept_apart(tmp_path):
    trainer_for(tmp_path).fit(make_loader())
    (tmp_path / "log.jsonl").write_bytes(resaved := (tmp_path / "log.jsonl").read_text().encode("utf-16"))
    trainer_for(tmp_path).fit(make_loader(), epochs=2, resume=True)
    assert (tmp_path / "log.jsonl.1").read_bytes() == resaved
    assert [record["step"] for record in logged(tmp_path, "step")] == [6, 7, 8, 9, 10]


def test_nothing_stays_mapped_to_a_large_checkpoint_that_may_be_pruned(tmp_path, monkeypatch):
    def look(run):
        assert str(tmp_path) not in Path("/proc/self/maps").read_text()

    monkeypatch.setattr(reading, "LARGE", 0)
    state = {"kept": torch.ones(3)}
    options = {"stateful": {"keeper": types.SimpleNamespace(state_dict=state.copy, load_state_dict=state.update)}}
    for epochs in (1, 2):
        callbacks = EarlyStopping(restore_best=True), At(6, look)
        trainer = trainer_for(tmp_path, *callbacks, average=abreast.optim.EMA(0.9), **options)
        trainer.fit(make_loader(), epochs=epochs, resume=True)


def test_every_rank_hears_of_each_checkpoint_at_the_same_step_while_it_is_whole(tmp_path):
    class Listener(Callback):
        def __init__(self):
            self.heard = []

        def on_checkpoint(self, run, path):
            assert set(run.world.all_gather_object((run.step, path))) == {(run.step, path)}
            self.heard.append((path.name, reading.read(path)["step"]))
            run.world.barrier()

        def on_fit_end(self, run):
            self.heard.append("end")

    callbacks = Checkpoint(every=4, keep=1), (listener := Listener())
    trainer_for(tmp_path, *callbacks, eval_step=scripted(1, 2), devices=["cpu"] * 2).fit(
        make_loader(), make_loader(8), epochs=2
    )
    assert listener.heard == [("step-00000004", 4), ("best", 5), ("step-00000008", 8), ("step-00000010", 10), "end"]


def on_two_nodes(root):
    """Each rank stands for a node with a disk of its own."""
    world = abreast.world()
    world.local_rank, world.single_node = 0, False

    def fit(disks, **goal):
        trainer = trainer_for(
            root / disks[world.rank], At(1, lambda _: starts.append(disks), world.rank), devices="auto"
        )
        return trainer.model, quietly(trainer.fit, make_loader(), **goal)[1]

    starts = []
    fit("ab", epochs=2)
    with pytest.raises(CheckpointError, match=r"earlier run \(step 10, on the node of rank 1\)"):
        fit("ba", epochs=4)
    return *fit("ba", epochs=4, resume=True), starts


def test_checkpoints_on_a_node_that_is_no_longer_the_first_are_resumed(tmp_path):
    (model, warnings, starts), _ = abreast.launch(on_two_nodes, tmp_path, devices=["cpu"] * 2, timeout=120)
    assert_same_weights(model, after(4))
    assert starts == ["ab"] and len(warnings) == 1 and "step 10, is in the run_dir of rank 1's node" in warnings[0]
