"""A worker is killed at each moment of a run. The restart repeats no finished step, and ends as the unbroken run."""

import copy
import os
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import abreast
from abreast.callbacks import Callback, Checkpoint, EarlyStopping
from abreast.errors import WorkerError
from abreast.optim import OnMetric
from tests.checkpoint.runs import assert_same_run, rich_run, step, trainer_for
from tests.emergency.faults import Faults, die, logged, quietly, saved_steps, saved_weights
from tests.launcher.jobs import first_time, make_trainer, plain_weights
from tests.reference import assert_same_weights, loss_of, make_data, make_loader, make_model, make_sgd, plain_loop

TWO, NEVER = ["cpu"] * 2, Checkpoint(every=1000, keep=2)


def reporting(faults):
    def reporting_step(model, batch):
        faults.at("forward" if model.training else "validation")
        output = step(model, batch)
        if model.training:
            output.loss.register_hook(lambda _: faults.at("backward"))
        return output

    return reporting_step


@pytest.mark.backend
def test_any_rank_may_die_at_any_moment(tmp_path):
    # With the step that a survivor has finished by then. An epoch has four, and every third is validated.
    plan = {
        ("forward", 1, 0): 1,
        ("backward", 2, 1): 2,
        ("validation", 3, 0): 3,
        ("on_gradients", 3, 2): 4,
        ("on_epoch_end", 4, 0): 4,
        ("on_epoch_start", 4, 1): 4,
        ("before", 4, 0): 5,
        ("after", 5, 1): 6,
        ("on_step_start", 6, 0): 6,
        ("on_step_end", 7, 0): 7,
        ("validation", 8, 2): 8,
        ("on_validation_end", 9, 0): 9,
        ("on_step_end", 12, 0): 12,
    }
    faults, run_dir = Faults(tmp_path, plan), tmp_path / "run"
    actual, warned = quietly(
        rich_run, run_dir, NEVER, faults, step=reporting(faults), devices=["cpu"] * 3, restarts=len(plan)
    )
    expected = rich_run(tmp_path / "unbroken", NEVER)
    assert faults.struck() == len(plan)
    assert faults.starts() == [0, *plan.values()]
    for row in (*actual["history"], *expected["history"]):
        del row["accuracy"], row["auc"]
    assert_same_run(actual, expected, 1e-9)
    assert any("training metrics of epoch 1 (accuracy, auc) lack" in text for text in warned)
    assert any("Step 7 was saved by rank" in text for text in warned)
    for kind in ("step", "validation", "epoch"):
        ours, theirs = ([r["step"] for r in logged(folder, kind)] for folder in (run_dir, tmp_path / "unbroken"))
        assert ours == theirs
    losses = ([r["values"]["loss"] for r in logged(folder, "step")] for folder in (run_dir, tmp_path / "unbroken"))
    assert next(losses) == pytest.approx(next(losses), abs=1e-9)
    best = (saved_weights(folder, "best") for folder in (run_dir, tmp_path / "unbroken"))
    assert_same_weights(*best)
    assert not (run_dir / ".emergency").exists()


@pytest.mark.parametrize("follower", ["scheduler", "early stopping", "best"])
def test_steps_are_repeated_if_the_run_follows_a_training_metric(tmp_path, follower):
    def run(*callbacks, **options):
        optimizer = make_sgd(model := make_model())
        if follower == "scheduler":
            by_accuracy = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda accuracy: 1 / (1 + accuracy))
            options["scheduler"] = OnMetric(by_accuracy, "accuracy")
        elif follower == "early stopping":
            callbacks += (EarlyStopping("accuracy", mode="max"),)
        elif "run_dir" in options:
            callbacks += (abreast.callbacks.Checkpoint(best="accuracy", mode="max"),)
        options |= {"metrics": {"accuracy": abreast.metrics.Accuracy()}, "callbacks": callbacks, "progress": False}
        history, _ = quietly(abreast.Trainer(model, optimizer, step, **options).fit, make_loader(), epochs=3)
        return model, history["accuracy"]

    faults = Faults(tmp_path, [("on_step_start", 8, 1)])
    (model, accuracy), expected = run(faults, devices=TWO, restarts=1, run_dir=tmp_path / "run"), run(devices=1)
    assert faults.struck() == 1 and accuracy == expected[1]
    assert_same_weights(model, expected[0])


def test_without_a_run_dir_the_error_names_a_folder_that_resumes(tmp_path, temporary, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    faults = Faults(tmp_path, [("on_step_start", 7, 0)])
    with pytest.raises(WorkerError, match="rank 0 was killed") as caught:
        make_trainer(devices=TWO, callbacks=[faults]).fit(make_loader(), epochs=3)
    (folder,) = temporary.glob("abreast-run-*")
    assert f"Step 7 is saved in {folder}" in str(caught.value) and f"run_dir={str(folder)!r}" in str(caught.value)
    assert_same_weights(saved_weights(folder), plain_weights(7))
    trainer = make_trainer(run_dir=folder)
    trainer.fit(make_loader(), epochs=3, resume=True)
    assert_same_weights(trainer.model, plain_weights())

    faults.plan = [("on_step_start", 0, 1)]  # no step is finished
    with pytest.raises(WorkerError, match=r"micro_batch_size\.$"):
        make_trainer(devices=TWO, callbacks=[faults]).fit(make_loader())
    assert list(temporary.glob("abreast-run-*")) == [folder]


@pytest.mark.parametrize("rank", [0, 1])
def test_without_a_run_dir_a_death_after_the_last_step_loses_nothing(tmp_path, temporary, monkeypatch, rank):
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    with pytest.raises(WorkerError, match="Step 3 is saved in"):
        make_trainer(devices=TWO, callbacks=[Faults(tmp_path, [("on_fit_end", 3, rank)])]).fit(make_loader(), steps=3)
    assert_same_weights(saved_weights(next(temporary.glob("abreast-run-*"))), plain_weights(3))


def test_a_restart_after_a_death_in_on_fit_end_calls_it_again(tmp_path):
    class Export(Callback):
        def on_fit_end(self, run):
            (tmp_path / f"exported-{run.world.rank}").touch()

    callbacks, run_dir = [Faults(tmp_path, [("on_fit_end", 3, 0)]), Export()], tmp_path / "run"
    trainer = make_trainer(devices=TWO, callbacks=callbacks, run_dir=run_dir, restarts=1)
    _, warned = quietly(trainer.fit, make_loader(), steps=3)
    assert (tmp_path / "exported-0").exists() and not any("nothing to train" in text for text in warned)
    assert logged(run_dir, "end") and [record["step"] for record in logged(run_dir, "step")] == [1, 2, 3]
    assert_same_weights(trainer.model, plain_weights(3))


def test_a_batch_of_two_updates_is_saved_whole_or_not_at_all(tmp_path):
    def build():
        models = {"a": make_model(nn.BatchNorm1d(8)), "b": make_model(seed=1)}
        optimizers = {"a": torch.optim.Adam(models["a"].parameters(), 0.05), "b": make_sgd(models["b"])}
        return models, optimizers, {"a": torch.optim.lr_scheduler.ExponentialLR(optimizers["a"], 0.9)}

    def second(models, batch):
        faults.at("second")
        return F.mse_loss(models["b"](batch[0]), models["a"](batch[0]).detach())

    def fit(**options):
        models, optimizers, scheduler = build()
        steps = {"a": lambda models, batch: loss_of(models["a"], batch), "b": second}
        trainer = abreast.Trainer(
            models, optimizers, steps, scheduler=scheduler, micro_batch_size=4, progress=False, **options
        )
        history = trainer.fit(make_loader(), epochs=2)
        return [model.state_dict() for model in models.values()], list(history)

    faults = Faults(tmp_path, [])
    expected = fit(devices="cpu")
    faults.plan = [("second", 2, 0), ("after a", 4, 1), ("before b", 6, 0)]
    actual, _ = quietly(fit, devices=TWO, callbacks=[faults], run_dir=tmp_path / "run", restarts=3)
    assert faults.starts() == [0, 2, 4, 7]
    assert_same_run(actual, expected, 1e-9)


class Meddler(Callback):
    """Does what must not happen twice, in the hooks that a resume calls again."""

    def __init__(self):
        self.calls, self.total = 0, torch.zeros(())

    def on_epoch_start(self, run):
        if run.epoch == 1:
            run.engine.optimizers[""].add_param_group({"params": run.model[0].requires_grad_().parameters()})

    def on_step_start(self, run):
        self.calls += 1
        self.total += 1
        run.engine.optimizers[""].param_groups[0]["lr"] *= 0.9
        run.model[-1].weight.data.mul_(0.9)
        run.model.begun = run.model.begun + 1

    def on_validation_start(self, run):
        self.stash = copy.deepcopy(run.model[-1].bias.data)
        run.model[-1].bias.data.zero_()

    def on_validation_end(self, run):
        run.model[-1].bias.data.copy_(self.stash)

    def state_dict(self):
        return {"calls": self.calls, "total": self.total}

    def load_state_dict(self, state):
        self.calls, self.total = state["calls"], state["total"].clone()


def test_what_hooks_did_for_the_unfinished_step_is_not_saved(tmp_path):
    def fit(run_dir, *callbacks, **options):
        model, meddler = make_model(), Meddler()
        model[0].requires_grad_(False)
        model.register_buffer("begun", torch.zeros(()))
        trainer = trainer_for(
            run_dir, meddler, *callbacks, model=model, optimizer=make_sgd(model[-1]), step=reporting(faults), **options
        )
        history = trainer.fit(make_loader(), make_loader(), epochs=3)
        return model.state_dict(), list(history), meddler.state_dict()

    faults = Faults(tmp_path, [])
    expected = fit(None)
    faults.plan = [("forward", 3, 1), ("validation", 5, 1), ("forward", 5, 0), ("validation", 15, 1)]
    actual, _ = quietly(fit, tmp_path / "run", NEVER, faults, devices=TWO, restarts=4)
    # A hook's first write is not foreseen, so the first validation falls back on the checkpoint before it.
    assert faults.starts()[:3] == [0, 3, 3]
    assert_same_run(actual, expected, 1e-9)


def test_a_stop_that_was_asked_for_survives(tmp_path):
    class Stop(Callback):
        def on_step_end(self, run):
            if run.step == 5:
                run.stop("enough")

    faults = Faults(tmp_path, [("on_step_end", 5, 0)])
    trainer = make_trainer(devices=TWO, callbacks=[faults, Stop(), EarlyStopping()], run_dir=tmp_path, restarts=1)
    history, _ = quietly(trainer.fit, make_loader(), make_loader(), epochs=3)
    assert history["step"] == [5] and "val_loss" in history[0]
    assert_same_weights(trainer.model, plain_weights(5))


class Endless(IterableDataset):
    """Each epoch goes on where the last one ended."""

    def __init__(self):
        self.data, self.read = make_data(200), 0

    def __iter__(self):
        while True:
            self.read += 1
            yield self.data[self.read - 1]
            if self.read % 32 == 0:
                return

    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, state):
        self.read = state["read"]


class Counted(Endless):
    def __iter__(self):
        while self.read < (self.epoch + 1) * 32:
            self.read += 1
            yield self.data[self.read - 1]

    def set_epoch(self, epoch):
        self.epoch = epoch


@pytest.mark.parametrize(("stream", "every"), [(Endless, 1000), (Counted, 5)])
def test_a_stream_reads_on_from_its_last_known_state(tmp_path, stream, every):
    faults = Faults(tmp_path, [("on_step_start", 2, 0), ("on_step_start", 6, 1), ("on_step_start", 7, 0)])
    trainer = make_trainer(devices=TWO, callbacks=[faults, Checkpoint(every)], run_dir=tmp_path / "run", restarts=3)
    quietly(trainer.fit, DataLoader(stream(), 8), epochs=3)
    model = make_model()
    plain_loop(model, make_sgd(model), list(DataLoader(make_data(200), 8))[:12])
    assert faults.starts() == [0, 2, 6, 7]
    assert_same_weights(trainer.model, model)


def test_a_killed_loader_worker_is_a_death(tmp_path):
    class Fatal(Dataset):
        data = make_data()

        def __len__(self):
            return len(self.data)

        def __getitem__(self, index):
            if index == 33 and first_time(tmp_path / "struck"):
                die()
            return self.data[index]

    trainer = make_trainer(devices=TWO, run_dir=tmp_path, restarts=1)
    _, warned = quietly(trainer.fit, DataLoader(Fatal(), 8, num_workers=1), epochs=3)
    assert [text for text in warned if "DataLoader worker" in text and text.endswith("Restart 1 of 1.")]
    assert_same_weights(trainer.model, plain_weights())


def test_a_survivor_in_a_long_step_is_called_out_of_it(tmp_path):
    def slow(model, batch):
        if abreast.position().step == 3:
            abreast.world().barrier()
            die() if abreast.world().rank == 0 else time.sleep(600)
        return loss_of(model, batch)

    with pytest.raises(WorkerError, match=r"(?s)rank 0 was killed.*Step 3 is saved"):
        make_trainer(slow, devices=TWO, run_dir=tmp_path).fit(make_loader(), epochs=3)
    assert_same_weights(saved_weights(tmp_path), plain_weights(3))


def test_a_sharded_model_falls_back_on_its_last_checkpoint(tmp_path):
    def once_saved():
        while not saved_steps(tmp_path / "run"):
            time.sleep(0.01)
        os.kill(os.getpid(), 9)

    faults = Faults(tmp_path, [("on_step_start", 3, 1)], once_saved)
    trainer = make_trainer(devices=TWO, strategy="fsdp", run_dir=tmp_path / "run", callbacks=[faults, Checkpoint(2)])
    with pytest.raises(WorkerError, match=r"could not be saved: no process holds the whole model.* Step 2 is saved"):
        trainer.fit(make_loader(), epochs=3)
    assert saved_steps(tmp_path / "run") == [2]
