"""`Trainer.find_lr`: its curve against a plain loop, and that it leaves no trace."""

import math
import random
import warnings
from itertools import cycle

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import abreast
from abreast.callbacks import Callback
from abreast.errors import AbreastWarning, DataError, NonFiniteError, SetupError
from tests.reference import assert_same_weights, loss_of, make_data, make_loader, make_model, make_sgd
from tests.support.training import Records

RANGE = {"min_lr": 1e-4, "max_lr": 1.0, "steps": 12}
pytestmark = pytest.mark.filterwarnings("ignore:The loss did not clearly fall")


def two_groups(model):
    return torch.optim.SGD(
        [{"params": model[0].parameters(), "lr": 0.01}, {"params": model[1:].parameters()}], 0.1, 0.9
    )


def warm_up(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 5, 1))


def plain_curve():
    model, losses = make_model(), []
    optimizer = two_groups(model)
    for k, batch in zip(range(12), cycle(make_loader())):
        optimizer.param_groups[1]["lr"] = rate = 10 ** (-4 + 4 * k / 11)
        optimizer.param_groups[0]["lr"] = rate / 10
        optimizer.zero_grad()
        (loss := loss_of(model, batch)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def curve(model=None, **options):
    trainer = abreast.Trainer(model or make_model(), two_groups, loss_of, scheduler=warm_up, **options)
    losses = trainer.find_lr(make_loader(), **RANGE).losses
    assert_same_weights(trainer.model, make_model(), 0)
    return losses


def curves():
    warnings.simplefilter("ignore", AbreastWarning)
    return [curve(), curve(make_model, micro_batch_size=2), curve(strategy="fsdp")]


@pytest.mark.parametrize(
    "options",
    [{}, {"model": make_model}, {"devices": 3}, {"devices": ["cpu", "cpu"], "strategy": "dp"}],
    ids=["alone", "built", "workers", "threads"],
)
def test_the_curve_is_the_plain_loops_with_groups_a_warm_up_and_a_short_loader(options):
    assert curve(**options) == pytest.approx(plain_curve(), abs=1e-9)


def test_it_is_the_same_under_a_launcher_and_when_sharded():
    for found in abreast.launch(curves, devices=2):
        assert found == [pytest.approx(plain_curve(), abs=1e-9)] * 3


class Counter(Callback):
    calls = 0

    def setup(self, run, stage):
        self.calls += 1


class Stream(IterableDataset):
    """Its place is its own, so reading it uses it up."""

    place = 0

    def __iter__(self):
        while True:
            self.place += 1
            yield make_data()[self.place % 37]

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


@pytest.mark.parametrize(
    "make", [lambda: make_loader(shuffle=True), lambda: DataLoader(Stream(), 8)], ids=["loader", "stream"]
)
@pytest.mark.parametrize("error", [None, ZeroDivisionError, KeyboardInterrupt])
def test_a_fit_that_goes_on_afterwards_has_the_same_bits(make, error, tmp_path):
    def run(folder, find):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        model, own, data = make_model(nn.BatchNorm1d(8), nn.Dropout(0.2)), torch.Generator().manual_seed(0), make()
        optimizer, counter, records = torch.optim.AdamW(model.parameters()), Counter(), Records()
        failing = []

        def step(_, batch):  # it reaches the model by name
            if failing and abreast.position().step == 7:
                raise error
            return loss_of(model, batch) * (1 + torch.rand((), generator=own))

        average = abreast.optim.EMA(0.9)
        options = {"scheduler": warm_up(optimizer), "average": average, "callbacks": [counter, records]}
        trainer = abreast.Trainer(model, optimizer, step, run_dir=folder, progress=False, **options)
        trainer.fit(data, steps=3)
        files = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
        if find and error:
            failing.append(True)
            with pytest.raises(error):
                trainer.find_lr(data, **RANGE)
            failing.clear()
        elif find:
            assert len(trainer.find_lr(data, **RANGE).losses) > 5
        assert files == {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
        history = trainer.fit(data, steps=9)
        drawn = float(torch.rand(())), random.random(), np.random.rand()
        return model.state_dict(), average.averages, (history, drawn, counter.calls, records.column("lr"))

    (weights, averages, rest), expected = run(tmp_path / "a", True), run(tmp_path / "b", False)
    assert_same_weights(weights, expected[0], 0)
    assert_same_weights(averages, expected[1], 0)
    assert rest == expected[2]


def bowl(offset=0.0):
    """SGD on w²/2 multiplies w by 1 - lr, so it diverges above a rate of 2."""
    model = nn.ParameterList([torch.ones((), dtype=torch.float64)])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return abreast.Trainer(model, optimizer, lambda model, _: model[0].square() / 2 + offset)


@pytest.mark.parametrize("offset", [0.0, -0.5, -3.0])
def test_with_no_data_it_suggests_the_rate_of_half_the_fall_and_stops_at_divergence(offset):
    found = bowl(offset).find_lr(min_lr=1e-6, max_lr=1e4)
    weights = np.cumprod([1, *(1 - np.geomspace(1e-6, 1e4, 100))])
    assert found.losses == pytest.approx(weights[: len(found.losses)] ** 2 / 2 + offset, rel=1e-9)
    assert 2 < found.rates[-1] < 200
    assert found.suggestion == found.rates[np.argmax(weights**2 < 0.5)]


@pytest.mark.filterwarnings("ignore:Every step of an epoch was skipped")
def test_a_bad_batch_is_passed_over_and_several_end_the_test():
    def curve_with(factors):
        model = make_model()
        trainer = abreast.Trainer(model, make_sgd(model), lambda model, b: loss_of(model, b[:2]) * b[2].mean())
        x, y = make_data().tensors
        return trainer.find_lr([(x, y, torch.full_like(x, factor)) for factor in factors], **RANGE).losses

    assert curve_with([1, math.nan]) == curve_with([1])
    assert len(curve_with([1, 1, math.nan, math.nan, math.nan])) == 2
    with pytest.raises(NonFiniteError, match="before any update"):
        curve_with([math.nan])


def test_a_loss_that_does_not_fall_gives_no_suggestion():
    with pytest.warns(AbreastWarning, match="no suggestion"):
        assert bowl().find_lr(min_lr=2.5, max_lr=100, steps=20).suggestion is None


def test_noise_is_not_taken_for_a_fall():
    trainer, losses = bowl(), [1.0, 1.0, 1.0, 1.3, 0.7, 1.2, 0.8, 1.3, 0.9, 0.8, 0.9, 1.2]
    trainer = abreast.Trainer(trainer.model, trainer.optimizer, lambda model, loss: 0 * model[0] + loss.mean())
    assert trainer.find_lr(list(torch.tensor(losses).split(1)), **RANGE).suggestion is None


class Over(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return self.samples


@pytest.mark.parametrize("wrap", [lambda batches: batches, lambda batches: DataLoader(Over(batches), None)])
def test_a_one_shot_iterator_is_refused_and_not_read(wrap):
    batches = (batch for batch in make_loader())
    with pytest.raises(DataError, match="one-shot generator"):
        abreast.Trainer(make_model, make_sgd, loss_of).find_lr(wrap(batches))
    assert len(list(batches)) == 5


def test_misuse_is_named():
    for arguments in ({"min_lr": 0}, {"min_lr": 20}, {"max_lr": math.inf}, {"steps": 3}):
        with pytest.raises(ValueError, match=next(iter(arguments))):
            bowl().find_lr(**arguments)
    models = {"a": make_model(), "b": make_model()}
    optimizers = {name: make_sgd(model) for name, model in models.items()}
    with pytest.raises(SetupError, match="follows one loss"):
        abreast.Trainer(models, optimizers, dict.fromkeys(models, loss_of)).find_lr(make_loader())

    class Uncopyable(torch.optim.SGD):
        def __del__(self):
            pass

    with pytest.raises(SetupError, match="Uncopyable cannot be copied"):
        abreast.Trainer(models["a"], Uncopyable(models["a"].parameters()), loss_of).find_lr(make_loader())


def test_the_plot_shows_the_curve_and_the_suggestion(tmp_path):
    found = bowl().find_lr(min_lr=1e-6, max_lr=1e4)
    (axes,) = found.plot(tmp_path / "curve.svg").axes
    points, _, mark = axes.lines
    assert (list(points.get_xdata()), list(points.get_ydata())) == (found.rates, found.losses)
    assert mark.get_xdata()[0] == found.suggestion
    assert axes.get_ylim()[1] < 1 < found.losses[-1]
    assert (tmp_path / "curve.svg").read_text().startswith("<?xml")
