"""`fit(steps=N)` with no data, on a physics-informed network for u' = -u with u(0) = 1."""

import pytest
import torch
from torch import nn

import abreast
from abreast.callbacks import Callback, Checkpoint, EarlyStopping, checkpointing
from abreast.cli import main
from abreast.errors import AbreastWarning, DataError, SetupError
from abreast.optim import OnMetric, PerEpoch
from tests.reference import assert_same_weights, make_sgd, plain_loop
from tests.support.training import Records

GRID = torch.linspace(0, 1, 8, dtype=torch.float64)[:, None]
OPTIMIZERS = {
    "Adam": lambda model: torch.optim.Adam(model.parameters(), lr=0.01),
    "L-BFGS": lambda model: torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe"),
}


def make_net():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1)).double()


def residual(model, points):
    x = points.clone().requires_grad_()
    u = model(x)
    (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    return (slope + u).square().mean() + (model(x.new_zeros(1, 1)) - 1).square().mean()


def drawing(model, batch):
    assert batch is None
    return residual(model, torch.rand(8, 1, dtype=torch.float64))


def trainer_for(step=drawing, optimizer=make_sgd, scheduler=None, **options):
    model = make_net()
    options = {"seed": 0, "progress": False, **options}
    return abreast.Trainer(model, optimizer(model), step, scheduler=scheduler, **options)


def with_each_optimizer(steps):
    found = {}
    for name, optimizer in OPTIMIZERS.items():
        (trainer := trainer_for(optimizer=optimizer)).fit(steps=steps)
        found[name] = trainer.model.state_dict()
    return found


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_step_draws_new_points_and_the_run_equals_a_plain_loop_over_them(name):
    drawn = {}

    def step(model, batch):
        points = torch.rand(8, 1, dtype=torch.float64)
        return residual(model, drawn.setdefault(abreast.position().step, points)) + 0 * points.sum()

    (trainer := trainer_for(step, OPTIMIZERS[name])).fit(steps=4)
    assert len({float(points[0]) for points in drawn.values()}) == 4
    expected = make_net()
    optimizer = OPTIMIZERS[name](expected)
    for points in drawn.values():

        def closure(points=points):
            optimizer.zero_grad()
            (loss := residual(expected, points)).backward()
            return loss

        optimizer.step(closure)
    assert_same_weights(trainer.model, expected)
    assert_same_weights(with_each_optimizer(4)[name], expected)  # so a line search gets the same points every time


def test_several_processes_give_the_same_and_say_that_they_are_no_faster():
    with pytest.warns(AbreastWarning, match="3 processes are no faster than one"):
        results = abreast.launch(with_each_optimizer, 4, devices=3)
    for name, expected in with_each_optimizer(4).items():
        for result in results:
            assert_same_weights(result[name], expected)


def test_there_is_one_row_and_one_checkpoint_and_no_line_for_each_step(tmp_path, capsys):
    records = Records()
    history = trainer_for(run_dir=tmp_path, progress=True, callbacks=[Checkpoint(keep=None), records]).fit(steps=60)
    assert history["step"] == [60]
    assert len(records.column("loss")) == 60
    assert [path.name for path in tmp_path.glob("checkpoints/step-*")] == ["step-00000060"]
    assert len("".join(capsys.readouterr()).splitlines()) < 12


class Crash(Callback):
    def on_step_end(self, run):
        if run.step == 8:
            raise ZeroDivisionError


def test_by_default_a_checkpoint_is_written_by_the_minute(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpointing, "MINUTES_WITHOUT_EPOCHS", 1e-12)
    with pytest.raises(ZeroDivisionError):
        trainer_for(run_dir=tmp_path, callbacks=[Crash()]).fit(steps=10)
    assert (tmp_path / "checkpoints/step-00000007").exists()


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.filterwarnings("ignore::abreast.errors.AbreastWarning")
def test_the_default_schedule_follows_each_fit(tmp_path, devices):
    options = {"run_dir": tmp_path, "callbacks": [Checkpoint(keep=None)], "devices": devices}
    trainer = trainer_for(lambda model, _: residual(model, GRID), **options)
    trainer.fit(steps=3)
    trainer.fit([GRID] * 2, steps=7)
    trainer.fit(steps=12)
    assert sorted(int(path.name[5:]) for path in tmp_path.glob("checkpoints/step-*")) == [3, 5, 7, 12]


def test_a_resume_and_a_second_fit_equal_the_unbroken_run(tmp_path):
    def fit(trainer, steps, **options):
        return trainer.fit(val=[GRID], steps=steps, validate_every=4, **options)

    options = {"eval_step": lambda model, x: (model(x) - (-x).exp()).square().mean()}
    rows = fit(whole := trainer_for(**options), 12)
    assert rows[-1]["val_loss"] == pytest.approx(options["eval_step"](whole.model, GRID).item(), abs=1e-9)
    with pytest.raises(ZeroDivisionError):
        fit(trainer_for(run_dir=tmp_path, callbacks=[Checkpoint(3), Crash()], **options), 12)
    fit(resumed := trainer_for(run_dir=tmp_path, **options), 10, resume=True)
    assert fit(resumed, 12) == rows
    assert_same_weights(resumed.model, whole.model, 0)
    with pytest.raises(DataError, match="no data"):
        trainer_for(run_dir=tmp_path).fit([GRID], steps=20, resume=True)


def test_a_row_has_the_mean_since_the_row_before_and_needs_no_validation_data():
    expected = make_net()
    losses = plain_loop(expected, make_sgd(expected), [GRID], 7, residual)
    history = trainer_for(lambda model, _: residual(model, GRID)).fit(steps=7, validate_every=3)
    assert history["step"] == [3, 6, 7]
    assert history["loss"] == pytest.approx([sum(losses[:3]) / 3, sum(losses[3:6]) / 3, losses[6]], abs=1e-9)


def plateau(optimizer):
    return OnMetric(
        torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=1e9, factor=0.5), "loss"
    )


def test_early_stopping_and_schedulers_follow_those_rows():
    trainer = trainer_for(scheduler=plateau, callbacks=[EarlyStopping(patience=2, min_delta=1e9)])
    assert trainer.fit(steps=100, validate_every=3)["step"] == [3, 6, 9]
    assert trainer.optimizer.param_groups[0]["lr"] == pytest.approx(0.1 / 8)


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, {"steps": None}, "no training data"),
        ({}, {"epochs": 2}, "no training data"),
        ({}, {"val": [GRID], "validate_every_epochs": 2}, "validate_every_epochs"),
        ({"scheduler": lambda optimizer: PerEpoch(torch.optim.lr_scheduler.StepLR(optimizer, 1))}, {}, "PerEpoch"),
        ({"scheduler": plateau}, {}, "OnMetric would never"),
        ({"callbacks": [EarlyStopping()]}, {}, "EarlyStopping would never"),
        ({"callbacks": [Checkpoint(epochs=2)]}, {}, "no epochs to save after"),
        ({"strategy": "dp", "devices": ["cpu", "cpu"]}, {}, "threads"),
    ],
)
def test_what_would_have_no_effect_is_refused_before_training(options, arguments, message, tmp_path):
    trainer = trainer_for(run_dir=tmp_path, **options)
    with pytest.raises(SetupError, match=message):
        trainer.fit(**{"steps": 5, **arguments})
    assert_same_weights(trainer.model, make_net(), 0)


class AtEpochEnd(Callback):
    def on_epoch_end(self, run):
        pass


@pytest.mark.parametrize(
    ("options", "message"),
    [({"callbacks": [AtEpochEnd()]}, "AtEpochEnd.on_epoch_end"), ({"micro_batch_size": 4}, "no batch to cut")],
)
def test_what_other_calls_may_need_is_announced(options, message):
    with pytest.warns(AbreastWarning, match=message):
        trainer_for(**options).fit(steps=1)


def test_the_verify_command_takes_a_script_with_no_data(tmp_path, capsys):
    (script := tmp_path / "pinn.py").write_text(f"from {__name__} import trainer_for\ntrainer_for().fit(steps=1000)")
    assert main(["verify", str(script)]) == 0
    assert "The run equals a plain loop" in capsys.readouterr().out


def test_the_progress_display_shows_steps_and_no_epoch_or_samples(capsys):
    trainer_for(progress=True).fit(steps=2)
    row = capsys.readouterr().err.splitlines()[1]
    assert row.startswith("step 2  loss") and "steps/s" in row and "samples" not in row


def test_a_step_that_needs_a_batch_is_told_that_the_data_is_missing(capsys):
    with pytest.raises(TypeError, match="NoneType") as caught:
        trainer_for(lambda model, batch: residual(model, batch[0])).fit(steps=2)
    assert "`fit` gets no data" in "".join(getattr(caught.value, "__notes__", ())) + capsys.readouterr().err
