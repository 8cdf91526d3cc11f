import os
import random
import threading
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast.errors import AbreastWarning
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd, plain_loop
from tests.support.training import Records

DEVICES = pytest.mark.parametrize("devices", [1, 2])


def step(model, batch):
    x, y = batch
    logits = model(x)
    return abreast.Output(F.cross_entropy(logits, y), preds=logits, target=y, logs={"first": x[:, 0].mean()})


def trainer_of(model, function=step, **options):
    return abreast.Trainer(model, make_sgd(model), function, progress=False, **options)


def trained(epochs=2, batches=None):
    model = make_model()
    plain_loop(model, make_sgd(model), batches or make_loader(), epochs)
    return model


@pytest.mark.parametrize("devices", [1, 2, 3])
def test_the_callers_model_optimizer_and_scheduler_end_as_in_the_plain_loop(devices):
    def objects():
        model = make_model()
        optimizer = make_sgd(model)
        return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 1 - done / 12)

    model, optimizer, scheduler = objects()
    expected, its_optimizer, its_scheduler = objects()
    plain_loop(expected, its_optimizer, make_loader(), 2, scheduler=its_scheduler)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        abreast.Trainer(model, optimizer, step, scheduler=scheduler, devices=devices).fit(make_loader(), epochs=2)
    assert_same_weights(model, expected)
    torch.testing.assert_close(optimizer.state_dict()["state"], its_optimizer.state_dict()["state"], rtol=0, atol=1e-9)
    assert scheduler.last_epoch == 10
    assert optimizer.param_groups[0]["lr"] == its_optimizer.param_groups[0]["lr"]


@DEVICES
def test_the_history_holds_means_over_samples(devices):
    model, expected, loader = make_model(), make_model(), make_loader()
    losses = plain_loop(expected, make_sgd(expected), loader)
    x, y = loader.dataset.tensors
    metrics = {"accuracy": abreast.metrics.Accuracy()}
    (row,) = trainer_of(model, devices=devices, metrics=metrics).fit(loader, loader, epochs=1)
    assert (row["epoch"], row["step"]) == (0, 5)
    assert row["loss"] == pytest.approx(np.average(losses, weights=[8, 8, 8, 8, 5]), abs=1e-12)
    assert [row["first"], row["val_first"]] == pytest.approx([x[:, 0].mean().item()] * 2, abs=1e-12)
    assert row["val_loss"] == pytest.approx(loss_of(expected, (x, y)).item(), abs=1e-12)
    assert row["val_accuracy"] == pytest.approx((expected(x).argmax(1) == y).double().mean().item(), abs=1e-12)


@DEVICES
def test_totals_carry_over_between_calls_and_a_pause_leaves_no_trace(devices):
    unbroken, model = make_model(), make_model()
    history = trainer_of(unbroken, devices=devices, seed=1).fit(make_loader(shuffle=True), make_loader(), epochs=2)
    trainer = trainer_of(model, devices=devices, seed=1)
    paused = trainer.fit(make_loader(shuffle=True), make_loader(), steps=3)
    assert paused["step"] == [3]
    assert "val_loss" in paused[0]
    assert trainer.fit(make_loader(shuffle=True), make_loader(), epochs=2) == history
    with pytest.warns(AbreastWarning, match="nothing to train"):
        assert trainer.fit(make_loader(shuffle=True), make_loader(), steps=10) == history
    assert_same_weights(model, unbroken, 0)


def test_a_generator_goes_on_where_the_last_call_left_it():
    model, batches = make_model(), (batch for batch in make_loader())
    trainer = trainer_of(model)
    trainer.fit(batches, steps=2)
    trainer.fit(batches, steps=4)
    assert_same_weights(model, trained(1, list(make_loader())[:4]))


def test_other_data_in_a_later_call_starts_the_next_epoch():
    model = make_model()
    trainer = trainer_of(model)
    trainer.fit(make_loader(), steps=2)
    with pytest.warns(AbreastWarning, match="data changed"):
        trainer.fit(make_loader(20, 5), steps=6)
    assert_same_weights(model, trained(1, [*list(make_loader())[:2], *make_loader(20, 5)]))


@DEVICES
def test_evaluate_and_predict_need_no_optimizer_and_keep_the_modes(devices):
    model, loader = make_model(nn.Dropout(0.5)), make_loader(7, 3)
    x, y = loader.dataset.tensors
    trainer = abreast.Trainer(model, step=step, devices=devices)
    loss, preds = trainer.evaluate(loader)["loss"], trainer.predict(loader)
    assert model.training
    torch.testing.assert_close(preds, model.eval()(x))
    assert loss == pytest.approx(loss_of(model, (x, y)).item(), abs=1e-12)
    assert not preds.requires_grad


def test_position_tells_the_step_where_it_is():
    seen = []

    def watching(model, batch):
        seen.append(abreast.position()[:6])
        return step(model, batch)

    trainer_of(make_model(), watching, micro_batch_size=3).fit(make_loader(5, 5), make_loader(2, 2), epochs=2)
    assert seen == [
        *[(0, 0, True, 0, 0, 3), (0, 0, True, 1, 3, 2), (1, 0, False, 0, 0, 2)],
        *[(1, 1, True, 0, 0, 3), (1, 1, True, 1, 3, 2), (2, 1, False, 0, 0, 2)],
    ]
    with pytest.raises(RuntimeError, match="inside a step"):
        abreast.position()


@DEVICES
def test_the_callers_generators_are_left_alone(devices):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    trainer = trainer_of(make_model(nn.Dropout(0.5)), devices=devices, micro_batch_size=4)
    before = states()
    trainer.fit(make_loader(shuffle=True), make_loader(), epochs=1)
    assert states() == before


@DEVICES
def test_a_model_in_eval_mode_is_trained_but_a_frozen_part_stays_frozen(devices):
    pretrained = make_model().eval()
    trainer_of(pretrained, devices=devices).fit(make_loader(), make_loader())
    assert pretrained.training
    model = make_model(nn.BatchNorm1d(8))
    model[1].eval()
    trainer_of(model, devices=devices).fit(make_loader(), make_loader(), epochs=2)
    assert (model.training, model[1].training, model[1].num_batches_tracked.item()) == (True, False, 0)


@DEVICES
def test_a_model_and_optimizer_can_be_built_in_the_worker(devices):
    def build():
        model = make_model()
        model.lock, model.built_in = threading.Lock(), os.getpid()  # a lock cannot be sent
        return model

    def checking(model, batch):
        assert model.built_in == os.getpid()
        return step(model, batch)

    trainer = abreast.Trainer(build, make_sgd, checking, devices=devices, progress=False)
    trainer.fit(make_loader(), epochs=1)
    trainer.fit(make_loader(), epochs=2)
    assert_same_weights(trainer.model, trained(2))
    trainer.fit(make_loader(), epochs=3)
    assert_same_weights(trainer.model, trained(3))


@DEVICES
def test_a_failed_fit_leaves_the_model_usable(devices):
    def failing(model, batch):
        if abreast.position().step == 2:
            raise KeyError("no such column")
        return step(model, batch)

    model = make_model()
    with pytest.raises(KeyError, match="no such column"):
        trainer_of(model, failing, devices=devices, precision="fp64").fit(make_loader())
    assert_same_weights(model, make_model() if devices > 1 else trained(1, list(make_loader())[:2]))
    trainer_of(model, devices=devices).fit(make_loader())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "resnet"}, "must be a torch.nn.Module"),
        ({"model": {"a": 1}}, r"model\['a'\] is a int"),
        ({"optimizer": torch.optim.SGD}, "not the class SGD"),
        ({"optimizer": make_sgd(make_model())}, "none of the model's parameters"),
        ({"model": make_model}, "the optimizer must be too"),
        ({"step": 3}, "function of"),
        ({"precision": "fp8"}, "Choose one of: 'fp32', 'bf16'"),
        ({"strategy": "dpp"}, "Choose one of: .*'ddp'"),
        ({"devices": ["cuda:63"]}, "cuda"),
        ({"micro_batch_size": 0}, "at least 1"),
        ({"micro_batch_size": "big"}, '"auto"'),
        ({"clip": -1}, "above 0"),
        ({"callbacks": [print]}, "instances of"),
        ({"callbacks": [type("Late", (abreast.callbacks.Callback,), {"on_batch_end": print})()]}, "never be called"),
        ({"callbacks": [abreast.callbacks.Checkpoint()]}, "run_dir"),
        ({"callbacks": [abreast.callbacks.Gradients()]}, "loggers"),
        ({"restarts": 2}, "run_dir"),
        ({"timeout": 0}, "above 0"),
        ({"stateful": {"counter": 3}}, "state_dict"),
    ],
)
def test_bad_arguments_are_refused_when_the_trainer_is_built(change, message):
    model = make_model()
    with pytest.raises((TypeError, ValueError), match=message):
        abreast.Trainer(**{"model": model, "optimizer": make_sgd(model), "step": step, **change})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda model, batch: model(batch[0]), r"scalar, but its shape is \(8, 3\)"),
        (lambda model, batch: loss_of(model, batch).item(), "returned a float"),
        (lambda model, batch: loss_of(model, batch).detach(), "does not depend on any parameter"),
        (lambda model, batch: abreast.Output(loss_of(model, batch), weight=-1), "at least 0"),
        (lambda model, batch: abreast.Output(loss_of(model, batch), weight=batch[1]), "one number"),
        (lambda model, batch: abreast.Output(loss_of(model, batch), logs={"loss": 1}), "cannot use the name"),
    ],
)
def test_a_bad_result_of_the_step_is_named(function, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        trainer_of(make_model(), function).fit(make_loader())


@pytest.mark.parametrize(
    ("options", "message"),
    [({"epochs": 0}, "at least 1"), ({"resume": True}, "run_dir"), ({"validate_every": 2}, "validation data")],
)
def test_bad_arguments_of_fit_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        trainer_of(make_model()).fit(make_loader(), **options)


def test_a_trainer_does_not_write_into_a_run_that_another_took_further(tmp_path):
    stale = trainer_of(make_model(), run_dir=tmp_path)
    stale.fit(make_loader(), steps=2)
    trainer_of(make_model(), run_dir=tmp_path).fit(make_loader(), steps=9, resume=True)
    with pytest.raises(abreast.errors.CheckpointError, match="resume=True"):
        stale.fit(make_loader(), steps=5)


@pytest.mark.filterwarnings("ignore:.*Restart")
def test_a_restart_keeps_what_the_caller_changed_between_two_calls(tmp_path):
    def dying(model, batch):
        if abreast.position().step == 3 and abreast.world().rank == 1 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), 9)
        return step(model, batch)

    models = []
    for function, name in ((dying, "restarted"), (step, "unbroken")):
        models.append(make_model())
        trainer = trainer_of(models[-1], function, devices=2, restarts=1, run_dir=tmp_path / name)
        trainer.fit(make_loader(), steps=2)
        trainer.optimizer.param_groups[0]["lr"] = 0.01
        trainer.fit(make_loader(), steps=5)
    assert (tmp_path / "died").exists()
    assert_same_weights(*models, 0)


@pytest.mark.filterwarnings("ignore:The run has already")
def test_a_script_of_two_phases_gives_one_result_however_often_it_is_run(tmp_path):
    def script(folder, last):
        trainer = trainer_of(make_model(), run_dir=folder)
        trainer.fit(make_loader(), steps=3, resume=True)
        with torch.no_grad():
            trainer.model[0].weight *= 0.5
        trainer.fit(make_loader(), steps=last, resume=True)
        return trainer.model

    expected, batches = make_model(), [*make_loader()] * 2
    optimizer = make_sgd(expected)
    plain_loop(expected, optimizer, batches[:3])
    expected[0].weight.data *= 0.5
    plain_loop(expected, optimizer, batches[3:9])
    assert_same_weights(script(tmp_path / "once", 9), expected)
    script(tmp_path / "twice", 6)
    assert_same_weights(script(tmp_path / "twice", 9), expected)


@pytest.mark.parametrize("options", [{}, {"devices": 2, "strategy": "dp"}])
def test_a_call_after_a_failure_in_the_calling_process_repeats_no_step(options):
    broken = threading.Event()
    broken.set()

    def failing(model, batch):
        if abreast.position().step == 7 and broken.is_set():
            raise KeyError("not yet")
        return step(model, batch)

    model = make_model()
    trainer = trainer_of(model, failing, metrics={"accuracy": abreast.metrics.Accuracy()}, **options)
    with pytest.raises(KeyError):
        trainer.fit(make_loader(), epochs=2)
    broken.clear()
    trainer.fit(make_loader(), epochs=2)
    assert_same_weights(model, trained(2))


def test_functions_imported_from_the_global_generators_are_seeded_in_workers_too():
    draws = random.uniform, np.random.normal

    def noisy(model, batch):
        return step(model, (batch[0] + sum(draw(0, 1) for draw in draws), batch[1]))

    models = make_model(), make_model()
    for devices, model in enumerate(models, 1):
        trainer_of(model, noisy, devices=devices, micro_batch_size=4, seed=0).fit(make_loader())
    assert_same_weights(*models)


def test_a_resume_restores_what_a_callback_froze_and_says_what_it_overrules(tmp_path):
    class Freezer(abreast.callbacks.Callback):
        def on_step_end(self, run):
            if run.step == 2:
                run.model[0].requires_grad_(False)
                run.model[1].eval()

    def script(folder, steps, data):
        model, records = make_model(nn.BatchNorm1d(8)), Records()
        trainer_of(model, run_dir=tmp_path / folder, callbacks=[Freezer(), records]).fit(data, steps=steps, resume=True)
        return model, records.events("resume")

    script("broken", 3, make_loader())
    with pytest.raises(abreast.errors.DataError, match="shuffle"):
        script("broken", 8, make_loader(shuffle=True))
    model, (message,) = script("broken", 8, make_loader())
    assert_same_weights(model, script("whole", 8, make_loader())[0], 0)
    assert "frozen layers replace" in message


def test_validation_runs_in_the_epoch_of_its_row_wherever_the_run_is_paused(tmp_path):
    def telling(model, batch):
        return abreast.Output(loss_of(model, batch), logs={"seen": abreast.position().epoch})

    for steps in (4, 5, 7, 12):
        trainer = trainer_of(make_model(), telling, run_dir=tmp_path)
        history = trainer.fit(make_loader(), make_loader(), steps=steps, validate_every=3, resume=True)
        assert history["val_seen"] == history["epoch"]
    assert history["epoch"] == [0, 0, 1, 1, 1, 2]


def test_the_validation_that_ends_a_run_in_mid_epoch_has_its_events_but_uses_no_patience():
    class Halving(abreast.callbacks.Callback):
        """Validates other weights than it trains, as a schedule-free optimizer does."""

        def on_validation_start(self, run):
            run.model[2].weight.data /= 2

        def on_validation_end(self, run):
            run.model[2].weight.data *= 2
            seen.append((run.logs["step"], run.status))

    seen, model, expected = [], make_model(), trained(1, ([*make_loader()] * 2)[:7])
    stopper = abreast.callbacks.EarlyStopping("step", mode="min", patience=1)
    trainer = trainer_of(model, callbacks=[Halving(), stopper])
    row = trainer.fit(make_loader(), make_loader(), steps=7)[-1]
    assert seen == [(5, "running"), (7, "finished")]
    assert_same_weights(model, expected)
    expected[2].weight.data /= 2
    assert row["val_loss"] == pytest.approx(loss_of(expected, make_loader().dataset.tensors).item(), abs=1e-12)
    assert trainer.fit(make_loader(), make_loader(), epochs=3)["step"] == [5, 10]


def test_eval_steps_named_after_the_loaders_each_run_on_their_own():
    def on_tensors(model, x):
        return abreast.Output(model(x).square().mean(), model(x), torch.zeros(len(x), dtype=torch.int64))

    model, (x, y) = make_model(), make_loader().dataset.tensors
    options = {"eval_step": {"bare": on_tensors, "pairs": step}, "metrics": {"accuracy": abreast.metrics.Accuracy()}}
    trainer, loaders = trainer_of(model, **options), {"pairs": make_loader(), "bare": [x[:30], x[30:]]}
    with pytest.raises(abreast.errors.SetupError, match="none for 'third'"):
        trainer.fit(make_loader(), {**loaders, "third": make_loader()})
    (row,) = trainer.fit(make_loader(), loaders, trial_batches=1)
    guesses = model(x).argmax(1)
    assert [row[name] for name in ("pairs_loss", "bare_loss", "pairs_accuracy", "bare_accuracy")] == pytest.approx(
        [
            loss_of(model, (x, y)).item(),
            model(x).square().mean().item(),
            *((guesses == t).sum().item() / 37 for t in (y, 0)),
        ]
    )


def test_eval_steps_named_after_the_optimizers_all_run_on_each_loader():
    model, steps = make_model(), {"a": lambda *_: torch.tensor(1.0), "b": lambda *_: torch.tensor(2.0)}
    optimizers = {"a": make_sgd(model[0]), "b": make_sgd(model[2])}
    trainer = abreast.Trainer(model, optimizers, dict.fromkeys("ab", step), eval_step=steps, progress=False)
    (row,) = trainer.fit(make_loader(), {"a": make_loader(), "val": make_loader()})
    assert [row[f"{name}_{key}"] for name in ("a", "val") for key in ("a/loss", "b/loss", "loss")] == [1, 2, 3] * 2


def noise(model, batch):
    return torch.rand(len(batch[0]), dtype=torch.float64)


def test_predict_draws_new_numbers_at_each_step_and_validation_the_same():
    def three_steps():
        model, loader, drawn = make_model(), make_loader(24), []
        options = {"eval_step": lambda *arguments: noise(*arguments).mean(), "micro_batch_size": 4, "seed": 0}
        engine = abreast.Engine(model, make_sgd(model), loss_of, **options)
        for batch in engine.batches(loader):
            engine.update(batch)
            seeded = [engine.predict(loader, noise, seed=seed) for seed in (5, 6)]
            drawn.append((engine.predict(loader, noise), *seeded, engine.evaluate(loader)["loss"]))
        return drawn

    fresh, five, six, losses = zip(*three_steps(), strict=True)
    assert len(torch.cat([*fresh, five[0], six[0]]).unique()) == 5 * 24
    assert torch.equal(five[0], five[2])
    assert len(set(losses)) == 1
    torch.testing.assert_close([drawn[0] for drawn in three_steps()], list(fresh), rtol=0, atol=0)


@DEVICES
def test_the_seed_of_predict_decides_the_functions_and_the_loaders_numbers(devices):
    def draw(seed, /, **options):
        loader = make_loader(collate_fn=lambda samples: [torch.rand(len(samples))])
        trainer = abreast.Trainer(make_model(), micro_batch_size=4, **options)
        return trainer.predict(loader, lambda *given: torch.stack([given[1][0], noise(*given)], 1), seed=seed)

    assert torch.equal(draw(1, devices=devices, seed=8), draw(1, seed=9))
    assert draw(1).ne(draw(2)).all()
    with pytest.raises(ValueError, match="seed"):
        draw(-1)
