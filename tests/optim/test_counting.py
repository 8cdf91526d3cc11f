"""Schedulers that are told the epoch or the step. The oracle is the loop that their authors write."""

import itertools
import sys
import warnings
from pathlib import Path

import pytest
import torch

import abreast
from abreast.errors import AbreastWarning, SetupError
from abreast.optim import OnMetric, PerEpoch, scale_lr
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd
from tests.support.backends import TIMM, require
from tests.support.training import Records, fit

pytestmark = pytest.mark.filterwarnings("ignore:PlateauLRScheduler is deprecated")
EPOCHS, VAL = 8, [tuple(make_loader(9).dataset.tensors)]


class Own:
    """Its `state_dict` has nothing, as it is a function of what it is told."""

    def __init__(self, optimizer):
        self.optimizer = optimizer

    def set(self, rate):
        self.optimizer.param_groups[0]["lr"] = rate

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class ByEpoch(Own):
    def step(self, epoch):
        self.set(0.1 / (1 + epoch))


class ByStep(Own):
    def step(self, global_step):
        self.set(0.1 / (1 + global_step))


class ByBoth(Own):
    def step(self, epoch, val_loss):
        self.set(0.1 * val_loss / (1 + epoch))


class ByEpochsDone(Own):
    def step(self, epochs_done, val_loss=None):
        if val_loss is not None:
            self.set(0.1 * val_loss / (1 + epochs_done))


class WarmUp(Own):
    def step(self, epoch=None, metrics=None):
        assert epoch is None
        self.set(0.1 * metrics)


def by_hand(make, after_step=lambda scheduler, steps: None, after_epoch=lambda scheduler, epochs, loss: None):
    scheduler, rates = make(optimizer := make_sgd(model := make_model())), []
    for epoch in range(EPOCHS):
        for batch in make_loader(16):
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            rates.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            after_step(scheduler, len(rates))
        after_epoch(scheduler, epoch + 1, loss_of(model, VAL[0]).item())
    return model, rates


def assert_follows(make, wrap, expected, folder, **options):
    """The run is stopped in the middle of an epoch, and new objects resume it."""
    rates = []
    for steps in (9, 2 * EPOCHS):
        scheduler, records = make(optimizer := make_sgd(model := make_model())), Records()
        given = {"scheduler": wrap(scheduler), "callbacks": [records], "run_dir": folder, "devices": 1, **options}
        trainer = abreast.Trainer(model, optimizer, loss_of, progress=False, **given)
        trainer.fit(make_loader(16), VAL, steps=steps, resume=True)
        rates += records.column("lr")
    assert len(set(rates)) > 2 and rates == pytest.approx(expected[1], abs=1e-12, rel=0)
    assert_same_weights(model, expected[0])


def bare(scheduler):
    return scheduler


@pytest.mark.parametrize(
    ("kind", "wrap", "calls"),
    [
        (ByEpoch, bare, {"after_epoch": lambda scheduler, epochs, loss: scheduler.step(epochs)}),
        (ByEpoch, PerEpoch, {"after_epoch": lambda scheduler, epochs, loss: scheduler.step(epochs)}),
        (ByStep, bare, {"after_step": ByStep.step}),
        (ByStep, PerEpoch, {"after_epoch": lambda scheduler, epochs, loss: scheduler.step(epochs)}),
        (ByBoth, OnMetric, {"after_epoch": ByBoth.step}),
        (ByEpochsDone, OnMetric, {"after_epoch": ByEpochsDone.step}),
        (WarmUp, OnMetric, {"after_epoch": lambda scheduler, epochs, loss: scheduler.step(metrics=loss)}),
    ],
)
def test_step_gets_what_it_names_through_a_resume(kind, wrap, calls, tmp_path):
    assert_follows(kind, wrap, by_hand(kind, **calls), tmp_path)


@pytest.mark.parametrize("execution", ["eager", "no-read"])
def test_a_skipped_step_is_not_counted(execution):
    def step(model, batch):
        return loss_of(model, batch) * (torch.nan if abreast.position().step == 1 else 1)

    optimizer, records = make_sgd(model := make_model()), Records()
    with pytest.warns(AbreastWarning):
        fit(model, optimizer, step, steps=4, scheduler=ByStep(optimizer), callbacks=[records], execution=execution)
    assert records.column("lr") == [0.1, 0.1 / 2, 0.1 / 2, 0.1 / 3]


def test_the_count_comes_back_from_workers():
    optimizer = make_sgd(model := make_model())
    trainer = fit(model, optimizer, layout=(2, None), steps=3, scheduler=(scheduler := ByStep(optimizer)))
    trainer.fit(make_loader(), steps=4)
    fit(model, optimizer, steps=2, scheduler=scheduler)
    assert optimizer.param_groups[0]["lr"] == 0.1 / 7


@pytest.mark.parametrize("stream", [False, True])
def test_a_scheduler_of_epochs_in_a_run_that_ends_none_is_warned_of(stream):
    optimizer, data = make_sgd(model := make_model()), itertools.cycle(make_loader()) if stream else make_loader()
    with pytest.warns(AbreastWarning, match="ByEpoch counts epochs") as caught:
        fit(model, optimizer, data=data, steps=3, scheduler=ByEpoch(optimizer))
    assert len(caught) == 1


def test_torchs_optional_epoch_is_never_passed():
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer := make_sgd(model := make_model()), 1, 0.5)
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # torch warns of an epoch
        fit(model, optimizer, scheduler=PerEpoch(scheduler))
    assert optimizer.param_groups[0]["lr"] == 0.025


class Needy(Own):
    def step(self, epoch, batches):
        self.set(0.1 * epoch / batches)


class VagueWithMetric(Own):
    def step(self, ep, metric=None):
        self.set(0.1 * metric / (1 + ep))


class Vague(Own):
    def step(self, interval):
        self.set(0.1 / (1 + interval))


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda optimizer: OnMetric(torch.optim.lr_scheduler.StepLR(optimizer, 1)), "takes no metric"),
        (lambda optimizer: OnMetric(ByEpoch(optimizer)), "takes no metric"),
        (lambda optimizer: PerEpoch(ByBoth(optimizer)), "needs a metric"),
        (Needy, "needs `batches`"),
        (Vague, "whether `interval` is the epoch or the step"),
        (lambda optimizer: OnMetric(VagueWithMetric(optimizer)), "whether `ep` is the epoch or the step"),
    ],
)
def test_a_scheduler_that_would_not_get_what_it_needs_is_refused(make, text):
    with pytest.raises(SetupError, match=text):
        abreast.Trainer(model := make_model(), optimizer := make_sgd(model), loss_of, scheduler=make(optimizer))


# timm's own schedulers


@pytest.fixture(scope="module")
def timm(tmp_path_factory):
    """timm's `scheduler` package under an empty `timm`, since the rest needs torchvision."""
    require("timm")
    (package := tmp_path_factory.mktemp("alone") / "timm").mkdir()
    (package / "__init__.py").touch()
    (package / "scheduler").symlink_to(Path(TIMM, "timm", "scheduler"))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(package.parent)
        import timm.scheduler

        yield timm.scheduler
    for name in [name for name in sys.modules if name.partition(".")[0] == "timm"]:
        del sys.modules[name]


TIMMS_LOOP = {
    "after_step": lambda scheduler, steps: scheduler.step_update(num_updates=steps),
    "after_epoch": lambda scheduler, epochs, loss: scheduler.step(epochs, loss),
}
WARM = {"warmup_t": 2, "warmup_lr_init": 0.01}
# With this threshold nothing counts as better, so the rate falls after every third epoch past the warm-up.
PLATEAU = {"mode": "min", "patience_t": 2, "threshold": 0.9, "noise_range_t": 4, **WARM}
SCHEDULES = {
    "cosine by epoch": ("CosineLRScheduler", {"t_initial": 8, "noise_range_t": 4, **WARM}, bare),
    "cosine by step": ("CosineLRScheduler", {"t_initial": 16, "t_in_epochs": False, **WARM}, bare),
    "poly per epoch": ("PolyLRScheduler", {"t_initial": 8, **WARM}, PerEpoch),
    "steps on metric": ("StepLRScheduler", {"decay_t": 2, "decay_rate": 0.5, **WARM}, OnMetric),
    "tanh by step on metric": ("TanhLRScheduler", {"t_initial": 16, "t_in_epochs": False}, OnMetric),
    "plateau": ("PlateauLRScheduler", PLATEAU, OnMetric),
}


@pytest.mark.backend
@pytest.mark.filterwarnings("error::abreast.errors.AbreastWarning")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, options) for name in SCHEDULES for options in ({}, {"execution": "no-read"})),
        *((name, {"devices": 2}) for name in ("cosine by step", "plateau")),
    ],
    ids=str,
)
def test_timms_schedulers_give_the_rates_of_its_own_loop(timm, name, options, tmp_path):
    kind, settings, wrap = SCHEDULES[name]

    def make(optimizer):
        return getattr(timm, kind)(optimizer, **settings)

    assert_follows(make, wrap, by_hand(make, **TIMMS_LOOP), tmp_path, **options)


@pytest.mark.backend
def test_timms_plateau_comes_back_from_workers_with_its_patience(timm):
    model, rates = by_hand(make := lambda optimizer: timm.PlateauLRScheduler(optimizer, **PLATEAU), **TIMMS_LOOP)
    scheduler = OnMetric(make(optimizer := make_sgd(ours := make_model())))
    for layout, epochs in (((2, None), 5), ((1, None), EPOCHS - 5)):
        fit(ours, optimizer, layout=layout, data=make_loader(16), val=VAL, epochs=epochs, scheduler=scheduler)
    assert min(rates[-4:]) < 0.02
    assert_same_weights(ours, model)


@pytest.mark.backend
def test_timms_warm_up_goes_on_between_validations(timm):
    def after_epoch(scheduler, epochs, loss):
        scheduler.step(epochs, None if epochs % 2 else loss)

    def make(optimizer):
        return timm.PlateauLRScheduler(optimizer, **PLATEAU | {"patience_t": 0})

    model, _ = by_hand(make, after_epoch=after_epoch)
    optimizer = make_sgd(ours := make_model())
    trainer = abreast.Trainer(ours, optimizer, loss_of, scheduler=OnMetric(make(optimizer)), progress=False)
    trainer.fit(make_loader(16), VAL, epochs=EPOCHS, validate_every_epochs=2)
    assert_same_weights(ours, model)


@pytest.mark.backend
def test_timms_schedules_that_would_not_move_are_refused(timm):
    optimizer = make_sgd(model := make_model())
    plateau, by_step = timm.PlateauLRScheduler(optimizer), timm.CosineLRScheduler(optimizer, 8, t_in_epochs=False)
    for scheduler, text in ((plateau, "OnMetric"), (PerEpoch(plateau), "OnMetric"), (PerEpoch(by_step), "t_in_epochs")):
        with pytest.raises(SetupError, match=text):
            abreast.Trainer(model, optimizer, loss_of, scheduler=scheduler)


@pytest.mark.backend
def test_timms_rates_are_scaled_and_a_changed_schedule_is_announced(timm, tmp_path):
    def scaled(optimizer):
        scheduler = timm.CosineLRScheduler(optimizer, 8, lr_min=0.01, **WARM)
        scale_lr(optimizer, 2, scheduler=scheduler)
        return scheduler

    def doubled(optimizer):
        optimizer.param_groups[0]["lr"] *= 2
        return timm.CosineLRScheduler(optimizer, 8, lr_min=0.02, warmup_t=2, warmup_lr_init=0.02)

    assert_follows(scaled, bare, by_hand(doubled, **TIMMS_LOOP), tmp_path)
    scheduler = timm.CosineLRScheduler(optimizer := make_sgd(model := make_model()), 20)
    trainer = abreast.Trainer(model, optimizer, loss_of, scheduler=scheduler, run_dir=tmp_path, progress=False)
    with pytest.warns(AbreastWarning, match="t_initial is 8 there and 20 here"):
        trainer.fit(make_loader(16), epochs=EPOCHS + 1, resume=True)
