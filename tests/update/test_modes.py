"""Train and eval mode, and layers that do work when theirs is set."""

import copy
import warnings

import pytest
import torch
from torch import nn

import abreast
from abreast.callbacks import Callback, EarlyStopping
from abreast.errors import AbreastWarning, SetupError
from abreast.optim import EMA
from tests.reference import assert_same_weights, loss_of, make_data, make_loader, make_model, make_sgd, plain_loop
from tests.strategies.together import Together
from tests.support.training import fit

together = Together(devices=2)
EVERYTHING = make_data().tensors


class KeepsFirstNormFrozen(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[0].eval()
        return self


def with_override():
    return make_model(KeepsFirstNormFrozen(nn.BatchNorm1d(8), nn.BatchNorm1d(8), nn.BatchNorm1d(8)))


@pytest.mark.parametrize("as_dict", [False, True])
def test_a_train_override_is_called_and_a_layer_frozen_by_hand_stays_frozen(as_dict):
    model, expected = with_override(), with_override().train()
    for each in (model, expected):
        each[1][1].eval()
    plain_loop(expected, make_sgd(expected), make_loader(), 2)
    step = (lambda nets, batch: loss_of(nets["net"], batch)) if as_dict else loss_of
    fit({"net": model} if as_dict else model, make_sgd(model), step, val=make_loader())
    assert [layer.num_batches_tracked for layer in model[1]] == [0, 0, 10]
    assert_same_weights(model, expected)


def test_a_callback_may_overrule_the_override_from_the_start():
    class Thaw(Callback):
        def on_fit_start(self, run):
            run.model[1][0].train()

    assert fit(with_override(), callbacks=[Thaw()]).model[1][0].num_batches_tracked == 10


def test_an_engine_calls_the_override_too():
    model = with_override()
    next(abreast.Engine(model).batches(make_loader()))
    assert [layer.training for layer in model[1]] == [False, True, True]


@pytest.mark.parametrize("switch", [lambda model: model[1][0].train(), nn.Module.eval], ids=["thaw", "freeze all"])
def test_a_resume_keeps_the_modes_that_a_callback_chose(switch, tmp_path):
    class Switcher(Callback):
        def on_step_end(self, run):
            if run.step == 2:
                switch(run.model)

    def script(folder, steps):
        model = with_override()
        trainer = abreast.Trainer(
            model, make_sgd(model), loss_of, callbacks=[Switcher()], run_dir=tmp_path / folder, progress=False
        )
        trainer.fit(make_loader(), steps=steps, resume=True)
        return model

    script("paused", 3)
    assert_same_weights(script("paused", 7), script("unbroken", 7), 0)


def test_a_train_method_that_sets_no_mode_does_not_stop_training():
    class Agent(nn.Sequential):
        def train(self, episodes):
            raise AssertionError("This is the user's own loop.")

    class Exported(nn.Sequential):
        def train(self, mode=True):
            raise NotImplementedError("Calling train() is not supported yet.")

    expected = make_model()
    plain_loop(expected, make_sgd(expected), make_loader(), 2)
    for kind in (Agent, Exported):
        assert_same_weights(fit(kind(*make_model())).model, expected)


@pytest.mark.parametrize("frozen_by", ["requires_grad", "the optimizer", "its parent"])
def test_a_frozen_batchnorm_that_leaves_eval_mode_is_warned_of_and_the_remedy_works(frozen_by):
    def probe():
        torch.manual_seed(0)
        model = make_model(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8, affine=frozen_by != "its parent")))
        model[1].requires_grad_(frozen_by == "the optimizer")
        return model.eval(), make_sgd(model[3])

    with pytest.warns(AbreastWarning, match=r"frozen layer '1\.1'.*model\.train\(\).*\.eval\(\) on the frozen part"):
        fit(*probe())
    (model, optimizer), (expected, its_optimizer) = probe(), probe()
    plain_loop(expected, its_optimizer, make_loader(), 2)
    model.train()
    model[1].eval()
    with warnings.catch_warnings():
        warnings.simplefilter("error", AbreastWarning)
        fit(model, optimizer, val=make_loader())
    assert_same_weights(model, expected)


@pytest.mark.filterwarnings("error::abreast.errors.AbreastWarning")
def test_norms_that_are_trained_or_stay_frozen_get_no_warning():
    fit(make_model(nn.BatchNorm1d(8), nn.BatchNorm1d(8, affine=False)).eval())
    fit(make_model(KeepsFirstNormFrozen(nn.BatchNorm1d(8).requires_grad_(False))).eval())
    nets = {name: make_model(nn.BatchNorm1d(8)).eval() for name in ("student", "teacher")}
    nets["teacher"].requires_grad_(False)
    fit(nets, make_sgd(nets["student"]), lambda nets, batch: loss_of(nets["student"], batch))


class Merging(nn.Linear):
    """A low-rank adapter that is added into the weight in eval mode, as loralib's is."""

    def __init__(self):
        super().__init__(8, 8)
        self.weight.requires_grad_(False)
        self.down, self.up, self.merged = (
            nn.Parameter(torch.randn(2, 8) / 3),
            nn.Parameter(torch.randn(8, 2) / 3),
            False,
        )

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += (-1 if mode else 1) * (self.up @ self.down)
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.down.T @ self.up.T)


def adapted():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        return make_model(Merging())


def by_hand(epochs=2):
    """The model, its average, and each one's loss after each epoch. Only copies are ever put in eval mode."""
    model, losses = adapted(), {"plain": [], "average": []}
    optimizer, average = make_sgd(model), None
    for _ in range(epochs):
        for batch in make_loader():
            plain_loop(model, optimizer, [batch])
            average = average or copy.deepcopy(model)
            for mean, value in zip(average.parameters(), model.parameters(), strict=True):
                mean.data = 0.7 * mean.data + 0.3 * value.data
        for name, each in (("plain", model), ("average", average)):
            losses[name].append(loss_of(copy.deepcopy(each).eval(), EVERYTHING).item())
    return model, average, losses


@pytest.mark.parametrize("devices", [1, 2])
def test_a_merging_layer_trains_validates_and_is_averaged_as_by_hand(devices):
    (expected, average, losses), ema = by_hand(), EMA(0.7)
    model = adapted().eval()  # the caller's is merged, and the workers hand back one that is not
    trainer = fit(model, layout=(devices, None), val=make_loader(), average=ema)
    assert trainer.history["val_loss"] == pytest.approx(losses["average"], abs=1e-9)
    assert_same_weights(model, expected)
    assert_same_weights(ema.weights(), average)
    model.eval()
    evaluator = abreast.Trainer(model, step=loss_of, average=ema)
    assert evaluator.evaluate(make_loader())["loss"] == pytest.approx(losses["average"][-1], abs=1e-9)
    assert model[1].merged
    assert_same_weights(model, expected.eval())


def test_a_merging_layer_that_is_frozen_by_hand_stays_merged_through_validation():
    model, expected = adapted(), adapted()
    for each in (model, expected):
        each[1].eval()
    plain_loop(expected, make_sgd(expected), make_loader(), 2)
    fit(model, val=make_loader())
    assert_same_weights(model, expected)


def test_a_merging_layer_resumes_into_a_model_that_is_in_the_other_mode(tmp_path):
    expected, _, losses = by_hand()
    for steps in (3, 10):
        model = adapted().eval()
        trainer = abreast.Trainer(model, make_sgd(model), loss_of, run_dir=tmp_path, progress=False)
        history = trainer.fit(make_loader(), make_loader(), steps=steps, resume=True)
    assert history["val_loss"] == pytest.approx(losses["plain"], abs=1e-9)
    assert_same_weights(model, expected)


def test_an_engines_state_of_merged_weights_loads_into_a_model_that_is_not_merged():
    model, other = adapted().eval(), adapted()
    abreast.Engine(other).load_state_dict(abreast.Engine(model).state_dict())
    assert_same_weights(other.train(), adapted())


def test_the_best_weights_of_a_merging_layer_are_restored_in_any_mode():
    class EndsInEvalMode(Callback):
        def on_fit_end(self, run):
            run.model.eval()

    model, stopper = adapted(), EarlyStopping("step", mode="min", patience=1, restore_best=True)
    fit(model, callbacks=[EndsInEvalMode(), stopper])
    assert_same_weights(model, by_hand(1)[0].eval())


@together
def test_a_merging_layer_follows_rank_0_under_each_strategy(folder):
    expected, _, losses = by_hand()
    for strategy in ("ddp", "fsdp"):
        model = adapted().train(abreast.world().rank == 0)
        trainer = fit(model, layout=("auto", None), val=make_loader(), average=EMA(0.7), strategy=strategy)
        assert trainer.history["val_loss"] == pytest.approx(losses["average"], abs=1e-9)
        assert_same_weights(model, expected)


@together
def test_an_eval_method_that_cannot_work_on_shards_is_explained(folder):
    class AddsPlainTensor(nn.Linear):
        def train(self, mode=True):
            if not mode:
                self.weight.data += torch.ones(8, 8)
            return super().train(mode)

    trainer = abreast.Trainer(make_model(AddsPlainTensor(8, 8)), step=loss_of, strategy="fsdp")
    with pytest.raises(SetupError, match=r"sharded weights.*merge_weights=False"):
        trainer.evaluate(make_loader())
