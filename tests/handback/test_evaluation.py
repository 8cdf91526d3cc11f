"""`evaluate` and `predict` on workers leave the model as a plain loop over the same batches does."""

import sys
import types
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.optim.swa_utils import AveragedModel

import abreast
from abreast.callbacks import Callback
from abreast.handback import tensors
from abreast.strategies import FSDP
from tests.handback.test_objects import trainer_for, warnings_of
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd

DATA = list(torch.randn(3, 6, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0)))


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.calibrated = nn.Linear(3, 3).double(), False
        self.register_buffer("total", torch.zeros(6, 3, dtype=torch.float64), persistent=False)
        self.register_buffer("peak", torch.zeros(6, 3, dtype=torch.float64))
        self.register_buffer("scale", None)

    def forward(self, x, rows):
        self.total.data[rows] += x
        self.peak[rows] = torch.maximum(self.peak[rows], x)
        self.scale, self.calibrated = torch.full((2,), 3.0), True
        return self.linear(x + self.total[rows] + self.peak[rows])


def remember(model, x):
    return model(x, abreast.position().rows)


@torch.no_grad()
def plainly(model, data):
    return torch.cat([model(x, range(6)) for x in data])


def assert_same_state(model, expected):
    torch.testing.assert_close(dict(model.named_buffers()), dict(expected.named_buffers()), rtol=0, atol=1e-9)
    assert model.state_dict().keys() == expected.state_dict().keys() and model.calibrated


@pytest.mark.parametrize(
    ("built", "strategy"),
    [(False, "ddp"), (True, "ddp"), (True, "dp"), pytest.param(True, "fsdp", marks=pytest.mark.backend)],
)
def test_each_call_goes_on_from_the_buffers_that_the_one_before_left(built, strategy):
    expected, options = Remembering(), {"devices": ["cpu"] * 2, "strategy": strategy, "micro_batch_size": 2}
    trainer = abreast.Trainer((lambda: Remembering()) if built else Remembering(), **options)
    for data in (DATA[:1], DATA[1:]):
        torch.testing.assert_close(trainer.predict(data, remember), plainly(expected, data), rtol=0, atol=1e-9)
    assert_same_state(trainer.model, expected)


@pytest.mark.backend
def test_a_weights_file_does_not_overwrite_them_in_the_next_call(tmp_path):
    def on_meta():
        with torch.device("meta"):
            model = Remembering()
        model.total = torch.zeros(6, 3, dtype=torch.float64)
        return model

    save_file((expected := Remembering()).state_dict(), path := tmp_path / "weights.safetensors")
    trainer = abreast.Trainer(on_meta, devices=["cpu"] * 2, strategy=FSDP(weights=path))
    for data in (DATA[:1], DATA[1:]):
        torch.testing.assert_close(trainer.predict(data, remember), plainly(expected, data), rtol=0, atol=1e-9)


def test_a_cast_for_the_call_does_not_lose_its_writes():
    model, expected = Remembering().float(), Remembering()
    peak = model.peak
    abreast.Trainer(model, devices=1, precision="fp64").predict(DATA, remember)
    plainly(expected, DATA)
    assert model.peak is peak and torch.equal(peak, expected.peak.float())


class Halving(Callback):
    def setup(self, run, stage):
        run.model[1].weight.data.mul_(0.5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_second_calibration_lazy_weights_and_a_callbacks_weights_come_back():
    from torch.ao.quantization import MinMaxObserver

    def calibrated(devices):
        torch.manual_seed(0)
        model = nn.Sequential(MinMaxObserver(), nn.Linear(3, 4000), nn.LazyLinear(2))
        model[0](DATA[0].float())  # so the first batch changes nothing
        wider = torch.tensor([[-9.0] * 3, [9.0] * 3])
        trainer = abreast.Trainer(model, devices=devices, callbacks=[Halving()], seed=0)
        trainer.predict([DATA[0].float(), wider], lambda model, x: model(x))
        return model

    one, two = calibrated(1), calibrated(2)
    assert (two[0].min_val, two[0].max_val) == (-9, 9)
    torch.testing.assert_close(two.state_dict(), one.state_dict(), rtol=0, atol=0)


def test_writes_that_were_not_merged_get_a_warning_and_stay_behind():
    def late(model, x):
        return remember(model, x) if abreast.position().batch else x

    model = Remembering()
    (text,) = warnings_of(abreast.Trainer(model, devices=2).predict, DATA, late)
    assert "model.peak" in text and not model.peak.any()


def test_an_ordinary_call_sends_no_tensor():
    model = make_model(nn.BatchNorm1d(8))
    state = abreast.Engine(model, make_sgd(model), loss_of).state
    writes = tensors.TensorWrites(state)
    abreast.Trainer(model, step=loss_of, devices=1, precision="bf16-true").evaluate(make_loader())
    assert writes.find(tensors.digests(state.model)) == {}


@pytest.mark.backend
def test_the_recurrent_recipe_starts_anew_in_fit_evaluate_and_predict(monkeypatch):
    source = (Path(__file__).parents[2] / "examples/recurrent.py").read_text(encoding="utf-8")
    monkeypatch.setitem(sys.modules, "__main__", recipe := types.ModuleType("__main__"))
    exec(source.partition("trainer = ")[0], vars(recipe))
    model, train, val = recipe.model.double(), recipe.windows(16), recipe.windows(27)
    trainer = trainer_for(model, recipe.step, micro_batch_size=3)
    validated = trainer.fit(train, val, epochs=2)[-1]["val_loss"]
    symbols, targets = (torch.cat(parts, 1) for parts in zip(*val, strict=True))
    logits = model.head(model.gru(model.embed(symbols))[0]).transpose(1, 2).detach()
    loss = pytest.approx(nn.functional.cross_entropy(logits, targets).item(), abs=1e-9)
    assert validated == loss and trainer.evaluate(val)["loss"] == loss
    torch.testing.assert_close(trainer.predict(val[:3]), torch.cat(logits.split(8, 2)[:3]), rtol=0, atol=1e-9)


# Modules outside the model


def averaging(saved=True, **options):
    model = make_model()
    average = AveragedModel(model)

    class Averaging(Callback):
        def on_step_end(self, run):
            average.update_parameters(run.model)

    options |= {"callbacks": [Averaging()], "stateful": {"average": average} if saved else None}
    trainer = trainer_for(model, eval_step=lambda _, batch: loss_of(average, batch), **options)
    return warnings_of(trainer.fit, make_loader(), make_loader(), epochs=2), average


def test_an_average_that_a_callback_keeps_needs_only_stateful():
    (said, average), (_, expected) = averaging(), averaging(devices=1)
    assert said == []
    assert_same_weights(average, expected)
    (text,), _ = averaging(saved=False)
    assert "AveragedModel" in text and "stateful=" in text


def test_stateful_does_not_hide_that_a_step_changes_the_module():
    teacher = make_model(seed=1).requires_grad_(False)

    def step(model, batch):
        teacher[0].weight.lerp_(model[0].weight.detach(), 0.1)
        return loss_of(model, batch)

    (text,) = warnings_of(trainer_for(make_model(), step, stateful={"teacher": teacher}).fit, make_loader())
    assert "Sequential.0.weight" in text and "dict of modules" in text

    norm = nn.BatchNorm1d(5).double()  # in train mode
    options = {"stateful": {"norm": norm}, "eval_step": lambda _, batch: norm(batch[0]).mean()}
    (text,) = warnings_of(trainer_for(make_model(), **options).fit, make_loader(32), make_loader(32), epochs=2)
    assert "differently on the ranks" in text
