"""from_lightning gives what Lightning's own Trainer gives on one process."""

import copy
import pickle
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch.utils.data import IterableDataset

import abreast
from abreast.callbacks import Callback, Checkpoint, EarlyStopping
from abreast.errors import AbreastWarning
from tests.support.training import Records

pytestmark = [pytest.mark.backend, pytest.mark.usefixtures("no_warnings")]
SHAPES = ["Classifier", "Collector", "Tagger", "Hooked", "TwoDomains", "Closure"]


def assert_same_weights(module, expected):
    torch.testing.assert_close(module.state_dict(), expected.state_dict(), rtol=0, atol=1e-9)


def assert_same_run(found, expected):
    (module, history), (other, rows) = found, expected
    assert_same_weights(module, other)
    logged = [{name: row[name] for name in row.keys() - {"loss", "step", "epoch"}} for row in history]
    assert logged == [pytest.approx(row, rel=0, abs=1e-9) for row in rows]


@pytest.mark.parametrize("size", [None, 3, 1])
@pytest.mark.parametrize("name", SHAPES)
def test_one_process_equals_lightning(modules, oracle, name, size):
    found = modules.by_abreast(name, micro_batch_size=size)
    assert_same_run(found, oracle(name))
    assert getattr(found[0], "calls", None) == getattr(oracle(name)[0], "calls", None)


def test_each_of_three_processes_equals_lightning_on_one(modules, oracle):
    for rank in abreast.launch(modules.all_by_abreast, devices=3, timeout=300):
        for name, found in rank.items():
            assert_same_run(found, oracle(name))
        assert rank["Hooked"][0].calls == oracle("Hooked")[0].calls


@pytest.mark.parametrize(
    "name, options",
    [
        ("Collector", {"devices": 3, "micro_batch_size": 8}),  # two ranks only ever run fillers
        ("Hooked", {"devices": 2}),
        ("Collector", {"devices": 2, "strategy": "dp"}),
        ("Classifier", {"devices": 2, "strategy": "torch-ddp"}),  # here torchmetrics sees a process group
    ],
)
def test_the_callers_module_holds_what_the_workers_made(modules, oracle, name, options):
    found, expected = modules.by_abreast(name, timeout=300, **options), oracle(name)
    assert_same_run(found, expected)
    for attribute in ("calls", "batches", "outputs", "confusion"):
        assert str(getattr(found[0], attribute, None)) == str(getattr(expected[0], attribute, None))
    if name == "Classifier":
        assert found[0].best.compute().item() == pytest.approx(expected[0].best.compute().item(), abs=1e-9)


def test_validate_test_and_predict_equal_lightnings_and_the_module_goes_back_to_it(modules):
    module, data = modules.Classifier(), modules.Data()
    twin, attributes = copy.deepcopy(module), set(vars(module))
    theirs = modules.lightning_trainer(twin, max_epochs=1)
    theirs.fit(twin, their_data := modules.Data())
    ours = abreast.from_lightning(module, devices=3, progress=False, timeout=300)
    ours.fit(module, datamodule=data)
    for stage in ("validate", "test"):
        [expected] = getattr(theirs, stage)(twin, their_data, verbose=False)
        assert getattr(ours, stage)(verbose=False) == [pytest.approx(expected, abs=1e-9)]
    torch.testing.assert_close(ours.predict(data), torch.cat(theirs.predict(twin, their_data)), rtol=0, atol=1e-9)
    assert data.calls == their_data.calls
    assert set(vars(module)) == attributes

    for each in (module, twin):
        modules.lightning_trainer(each, max_epochs=1).fit(each, modules.Data())
    assert_same_weights(module, twin)


def test_evaluate_on_several_loaders_has_lightnings_names(modules):
    module = modules.Tagger()
    expected = modules.lightning_trainer(module).validate(module, verbose=False)
    trainer = abreast.from_lightning(module, micro_batch_size=3)
    assert trainer.validate() == [pytest.approx(each, abs=1e-9) for each in expected]
    assert trainer.evaluate() == pytest.approx(expected[0] | expected[1], abs=1e-9)


class Crash(Callback):
    def __init__(self, step):
        self.step = step

    def on_step_start(self, run):
        if run.step == self.step:
            raise OSError("crashed")


@pytest.mark.parametrize("name", ["Classifier", "Collector", "Tagger", "Hooked"])
def test_a_run_that_crashes_in_and_between_epochs_resumes_exactly(modules, oracle, name, tmp_path):
    def attempt(crash, size):
        module, callbacks = modules.SHAPES[name](), [Checkpoint(1, best=False), Crash(crash)]
        trainer = abreast.from_lightning(
            module, run_dir=tmp_path, callbacks=callbacks, micro_batch_size=size, progress=False
        )
        return module, trainer.fit(*modules.data_for(module), epochs=modules.EPOCHS, resume=True)

    for crash in (2, 4, 7):
        with pytest.raises(OSError, match="crashed"):
            attempt(crash, 4)
    assert_same_run(attempt(None, None), oracle(name))


def test_a_run_that_pauses_in_mid_epoch_goes_on_exactly(modules, oracle):
    module = modules.Collector()
    trainer = abreast.from_lightning(module, progress=False)
    assert "val_loss" in trainer.fit(modules.Data(), steps=6)[-1]
    assert_same_weights(module, oracle("Collector", max_steps=6)[0])
    assert_same_run((module, trainer.fit(epochs=modules.EPOCHS)), oracle("Collector"))


def test_a_run_that_goes_on_takes_back_the_end_of_its_cut_epoch(modules):
    class Counting(modules.Plain):
        epochs = 0

        def on_train_epoch_end(self):
            self.epochs += 1

    trainer = abreast.from_lightning(module := Counting(), progress=False)
    assert [trainer.fit(modules.loader(24), steps=steps) and module.epochs for steps in (1, 2, 3, 4)] == [1, 1, 1, 2]


@pytest.mark.parametrize("ours, theirs", [({}, {}), ({"validate_every": 2}, {"val_check_interval": 2})])
def test_steps_that_end_in_mid_epoch_end_the_epoch(modules, ours, theirs):
    module, expected = modules.Stopping(None), modules.Stopping(None)
    (lightning := modules.lightning_trainer(expected, max_steps=6, **theirs)).fit(expected, modules.Data())
    trainer = abreast.from_lightning(module, micro_batch_size=3, progress=False)
    row = trainer.fit(modules.Data(), steps=6, **ours)[-1]
    assert_same_weights(module, expected)
    assert (module.calls, module.losses) == (expected.calls, [])
    assert trainer.callback_metrics == pytest.approx(lightning.rows[-1], abs=1e-9)
    assert row["mean_of_batches"] == pytest.approx(lightning.rows[-1]["mean_of_batches"], abs=1e-9)


@pytest.mark.parametrize("size, sanity", [(None, 0), (None, 2), (3, 0)])
def test_a_lazy_layer_differs_only_in_its_first_weights_which_is_announced(modules, size, sanity):
    class Lazy(modules.Collector):
        def __init__(self):
            super().__init__()
            self.net[0], self.head, self.validated = torch.nn.LazyLinear(8), torch.nn.LazyLinear(1), 0

        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx)["loss"] + self.head(batch[0]).square().mean()

        def validation_step(self, batch, batch_idx):
            self.validated += len(batch[0])
            super().validation_step(batch, batch_idx)

        def on_after_backward(self):
            self.first = getattr(self, "first", None) or copy.deepcopy(dict(self.state_dict()))

    trainer = abreast.from_lightning(module := Lazy(), micro_batch_size=size, progress=False)
    with pytest.warns(AbreastWarning, match="lazy layers draw their first weights"):
        history = trainer.fit(modules.Data(), trial_batches=sanity)
    (expected := Lazy()).load_state_dict(module.first)
    theirs = modules.lightning_trainer(expected, max_epochs=1, num_sanity_val_steps=sanity)
    theirs.fit(expected, modules.Data())
    assert_same_run((module, history), (expected, theirs.rows))
    assert (module.validated, module.net[0].in_features) == (expected.validated, 4)


@pytest.mark.parametrize(
    "ours, theirs",
    [
        ({"validate_every": 2, "trial_batches": 0}, {"val_check_interval": 2, "num_sanity_val_steps": 0}),
        ({"validate_every_epochs": 2}, {"check_val_every_n_epoch": 2}),
    ],
)
def test_the_options_for_validation_and_clipping_equal_lightnings(modules, oracle, ours, theirs):
    module, (expected, rows) = modules.Classifier(), oracle("Classifier", gradient_clip_val=0.1, **theirs)
    trainer = abreast.from_lightning(module, clip=0.1, progress=False)
    trainer.fit(modules.Data(), epochs=modules.EPOCHS, **ours)
    assert_same_weights(module, expected)
    assert trainer.callback_metrics == pytest.approx(rows[-1], abs=1e-9)


def test_data_with_no_length_steps_its_schedulers_as_lightning_does(modules):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(modules.loader(20).dataset)

    modules_ = [modules.Collector(), modules.Collector()]
    data = torch.utils.data.DataLoader(Stream(), batch_size=8), modules.loader(9)
    theirs = modules.lightning_trainer(modules_[0], max_epochs=3)
    theirs.fit(modules_[0], *data)
    history = abreast.from_lightning(modules_[1], progress=False).fit(*data, epochs=3)
    assert_same_run((modules_[1], history), (modules_[0], theirs.rows))


def test_loggers_and_callbacks_get_what_the_module_logs(modules, capsys):
    class Talking(modules.Classifier):
        def training_step(self, batch, batch_idx):
            if self.global_step == 1 and self.trainer.is_global_zero:
                self.print("once")
                self.logger.experiment.add_scalar("largest", batch[0].max(), self.global_step)
                self.logger.experiment.add_text("note", "hello")
                self.logger.experiment.add_histogram("h", torch.tensor([0, 0, 64, torch.nan]), self.global_step)
            return super().training_step(batch, batch_idx)

        def setup(self, stage):
            self.logger.log_hyperparams({"folder": f"{self.logger.name}/{self.logger.version}"})

        def on_train_start(self):
            self.logger.log_hyperparams({"late": 1}, {"hp": 0})

    records, module = Records(), Talking(lr=0.01)
    callbacks = [records, EarlyStopping("val_MulticlassRecall", mode="max", min_delta=2, patience=1)]
    trainer = abreast.from_lightning(module, callbacks=callbacks, micro_batch_size=3, progress=False)
    assert len(trainer.fit(modules.Data(), epochs=9)) == 2
    logged = [record["values"] for record in records.all if record["kind"] == "logged"]
    assert [each["train_loss_step"] for each in logged if "train_loss_step" in each] == pytest.approx(
        records.column("loss")
    )
    assert {"largest": list(modules.loader(26))[1][0].max().item()} in logged
    assert [record["text"] for record in records.all if record["kind"] == "text"] == ["hello"]
    settings = [record["params"] for record in records.all if record["kind"] == "hyperparameters"]
    assert settings == [{"folder": "lightning_logs/0"}, {"lr": 0.01, "batch_size": 8}, {"late": 1}]
    [histogram] = [record for record in records.all if record["kind"] == "histogram"]
    assert (histogram["edges"], histogram["counts"]) == (list(range(65)), [2, *[0] * 62, 1])
    assert {"hp": 0} in logged
    assert capsys.readouterr().out == "once\n"


def test_the_module_may_stop_the_run_and_add_to_checkpoints(modules, tmp_path):
    class Stopping(modules.Plain):
        found = None

        def on_train_epoch_end(self):
            self.trainer.should_stop = self.current_epoch == 1

        def on_save_checkpoint(self, checkpoint):
            checkpoint["vocabulary"] = ["a", checkpoint["global_step"]]

        def on_load_checkpoint(self, checkpoint):
            self.found = checkpoint["vocabulary"]

    options = {"run_dir": tmp_path, "progress": False}
    assert len(abreast.from_lightning(Stopping(), **options).fit(modules.loader(16), epochs=5)) == 2
    abreast.from_lightning(module := Stopping(), **options).fit(modules.loader(16), epochs=3, resume=True)
    assert module.found == ["a", 4]


@pytest.mark.parametrize(
    "where, devices, ours, theirs",
    [
        ("on_train_batch_end", 2, {}, {}),
        ("on_train_batch_end", 1, {"steps": 6}, {"max_steps": 6}),
        ("on_train_batch_end", 1, {"validate_every": 2}, {"val_check_interval": 2}),
        ("on_validation_end", 1, {"validate_every": 2}, {"val_check_interval": 2}),
    ],
)
def test_a_stop_in_mid_epoch_validates_and_ends_the_epoch(modules, where, devices, ours, theirs):
    module, expected = modules.Stopping(where), modules.Stopping(where)
    (lightning := modules.lightning_trainer(expected, max_epochs=3, **theirs)).fit(expected, modules.Data())
    trainer = abreast.from_lightning(module, devices=devices, progress=False, timeout=300)
    history = trainer.fit(modules.Data(), **ours if "steps" in ours else {"epochs": 3, **ours})
    assert_same_run((module, history[-1:]), (expected, lightning.rows[-1:]))
    assert module.calls == expected.calls


@pytest.mark.parametrize("ours, theirs", [({"epochs": 2}, {"max_epochs": 2}), ({"steps": 5}, {"max_steps": 5})])
def test_afterwards_the_module_knows_the_epoch_and_the_step(modules, ours, theirs):
    module, expected, data, their_data = modules.Plain(), modules.Plain(), modules.Data(), modules.Data()
    modules.lightning_trainer(expected, **theirs).fit(expected, their_data)
    (trainer := abreast.from_lightning(module, progress=False)).fit(data, **ours)
    for each in (module, trainer, module.trainer):
        assert (each.current_epoch, each.global_step) == (expected.current_epoch, expected.global_step)
    assert b"abreast" not in pickle.dumps(module) and copy.deepcopy(module).global_step == 0
    module.example_input_array = x = torch.ones(2, 4)
    assert modules.pl.utilities.model_summary.ModelSummary(module).out_sizes == [[2, 3]]
    assert module.to_torchscript(method="trace")(x).equal(module(x))


@pytest.mark.parametrize("sanity", [0, 2])
def test_the_loaders_are_made_in_lightnings_order(modules, sanity):
    module, data, expected = modules.Collector(), modules.Data(), modules.Data()
    modules.lightning_trainer(module, max_epochs=1, num_sanity_val_steps=sanity).fit(module, expected)
    abreast.from_lightning(module, progress=False).fit(data, trial_batches=sanity)
    assert data.calls == expected.calls


def test_a_module_with_no_optimizer_runs_its_steps(modules, capsys):
    class Bank(modules.Plain):
        def __init__(self):
            super().__init__()
            self.requires_grad_(False).features = []

        def training_step(self, batch):
            self.features.append(self(batch[0]))

        def validation_step(self, batch, batch_idx, optimizer_idx=0):
            self.log("distance", torch.cdist(self(batch[0]), torch.cat(self.features)).amin(1).mean())

        def configure_optimizers(self):
            return None

    module, expected = Bank(), Bank()
    (theirs := modules.lightning_trainer(expected, max_epochs=1, num_sanity_val_steps=0)).fit(expected, modules.Data())
    trainer = abreast.from_lightning(module, micro_batch_size=3, progress=False)
    with pytest.warns(AbreastWarning, match="returned None|Every step") as caught:
        history = trainer.fit(modules.Data(), trial_batches=0)
    assert_same_run((module, history), (expected, theirs.rows))
    assert "returned None" in str(caught.pop(AbreastWarning).message)
    trainer.validate(verbose=True)
    assert capsys.readouterr().out == f"distance: {theirs.rows[0]['distance']:.6g}\n"


def test_a_loss_over_tokens_is_announced_and_is_exact_with_its_weight(modules):
    class Masked(modules.Plain):
        def loss(self, batch):
            return torch.nn.functional.cross_entropy(self(batch[0]), batch[1], ignore_index=0)

    class Weighted(Masked):
        def training_step(self, batch):
            self.log("masked", loss := self.loss(batch))
            return abreast.Output(loss, weight=(batch[1] != 0).sum())

    data, expected, module = modules.loader(32, 16), Masked(), Weighted()
    with pytest.warns(AbreastWarning, match="weight"):
        abreast.from_lightning(Masked(), micro_batch_size=6, progress=False).fit(data)
    modules.lightning_trainer(expected, max_epochs=1).fit(expected, data)
    trainer = abreast.from_lightning(module, micro_batch_size=6, callbacks=[records := Records()], progress=False)
    assert trainer.fit(data)[-1]["masked"] == pytest.approx(records.column("loss")[-1], abs=1e-9)
    assert_same_weights(module, expected)


def test_a_step_that_sam_runs_again_counts_once(modules):
    class Sharp(modules.Collector):
        def configure_optimizers(self):
            return abreast.optim.SAM(torch.optim.SGD(self.parameters(), 0.1))

    [row] = abreast.from_lightning(Sharp(), micro_batch_size=4, progress=False).fit(modules.loader(16))
    assert row["batches"] == 2
    assert row["mean_of_batches"] == pytest.approx(row["loss"], abs=1e-9)


def test_a_probe_leaves_buffers_frozen_weights_and_random_numbers_alone(modules):
    class Moving(modules.Plain):
        def __init__(self):
            super().__init__()
            self.net.insert(1, torch.nn.BatchNorm1d(8))
            self.net.insert(2, torch.nn.Dropout(0.5))
            self.teacher = torch.nn.Parameter(torch.zeros(()), requires_grad=False)
            self.register_buffer("count", torch.zeros(()))

        def loss(self, batch):
            self.teacher.data += 1
            self.count += 1
            return super().loss(batch)

        def training_step(self, batch):
            self.log("train_loss", loss := self.loss(batch))
            return loss

    module, plain, data = Moving(), Moving(), modules.loader(24)
    options = {"micro_batch_size": 4, "seed": 0, "progress": False}
    abreast.from_lightning(module, **options).fit(data)
    abreast.Trainer(plain, plain.configure_optimizers(), Moving.loss, **options).fit(data)
    assert_same_weights(module, plain)
    assert module.count == module.teacher == 3


def test_verify_and_find_lr_run_the_training_step_and_change_nothing(modules):
    module = modules.Classifier()
    before, first_batch = copy.deepcopy(module), next(iter(modules.loader(26)))
    trainer = abreast.from_lightning(module, progress=False, timeout=300)
    assert trainer.verify(modules.Data())
    assert trainer.find_lr(modules.Data(), steps=20).losses[0] == pytest.approx(before.loss(first_batch).item())
    assert_same_weights(module, before)
    assert not module.f1.update_called


@pytest.mark.parametrize("name, own", [("val_loss", 0), ("val/loss", 0), ("val/loss", 1)])
def test_the_best_checkpoint_is_kept_if_the_module_logs_val_loss(modules, name, own, tmp_path):
    module, callbacks = modules.Plain(), [Checkpoint(keep=1)] * own
    module.validation_step = lambda batch: module.log(name, module.loss(batch))
    with nullcontext() if name == "val_loss" else pytest.warns(AbreastWarning, match="logs no 'val_loss'"):
        abreast.from_lightning(module, run_dir=tmp_path, callbacks=callbacks, progress=False).fit(
            modules.Data(), epochs=2
        )
    assert (tmp_path / "checkpoints/best").exists() == (name == "val_loss")


def test_a_batch_loss_that_runs_pieces_twice_equals_lightning_on_the_whole_batch(modules):
    class Whole(modules.Collector):
        def training_step(self, batch, batch_idx):
            super().training_step(batch, batch_idx)
            return self.spread(self(batch[0]))

        def spread(self, outputs):
            return (outputs.std(0) - 1).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    class Cut(Whole):
        def spread(self, outputs):
            return abreast.BatchLoss(super().spread, outputs)

    expected, module, data = Whole(), Cut(), modules.loader(24)
    (theirs := modules.lightning_trainer(expected, max_epochs=2)).fit(expected, data)
    history = abreast.from_lightning(module, micro_batch_size=3, progress=False).fit(data, epochs=2)
    assert_same_run((module, history), (expected, theirs.rows))


def test_the_example_in_the_manual_runs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/lightning.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    exec(page.split("```py\n")[1].split("```")[0], names := {"__name__": "__main__"})
    assert len(names["history"]) == 3
