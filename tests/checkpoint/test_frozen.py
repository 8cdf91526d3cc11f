"""Checkpoints that leave out frozen weights, and the precision of those weights."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import abreast
from abreast.base_model import fingerprints
from abreast.callbacks import Callback, Checkpoint
from abreast.errors import CheckpointError, SetupError
from abreast.strategies import FSDP
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd, plain_loop


def adapted(seed=0, dtype=torch.float64):
    model = make_model(nn.Linear(8, 8), nn.Linear(8, 8), seed=seed, dtype=dtype)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model[1].reset_parameters()
    model[2].weight, model[2].bias = model[1].weight, model[1].bias
    model[:3].requires_grad_(False)
    return model


def fit(model, folder, steps, *callbacks, dtype=torch.float64, **options):
    options |= {"run_dir": folder, "progress": False, "callbacks": [Checkpoint(frozen=False), *callbacks], "seed": 0}
    trainer = abreast.Trainer(model, make_sgd(model), loss_of, **options)
    trainer.fit(make_loader(dtype=dtype), steps=steps, resume=True)
    return trainer


def saved_keys(folder, step):
    return sorted(load_file(folder / f"checkpoints/step-{step:08d}/weights.safetensors"))


def test_only_what_is_trained_is_stored_and_the_run_resumes_under_any_strategy(tmp_path):
    expected, averages = adapted(), [abreast.optim.EMA(0.5) for _ in range(4)]
    fit(adapted(), tmp_path, 1, average=averages[0])
    fit(adapted(), tmp_path, 3, average=averages[1], strategy=FSDP(modules="0"), devices=2, timeout=60)
    fit(model := adapted(), tmp_path, 5, average=averages[2])
    plain_loop(expected, make_sgd(expected), make_loader())
    assert_same_weights(model, expected)
    assert saved_keys(tmp_path, 5) == ["4.bias", "4.weight"]
    assert not any("0.weight" in key for key in load_file(tmp_path / "checkpoints/step-00000005/state.safetensors"))
    fit(adapted(), tmp_path / "unbroken", 5, average=averages[3])
    assert_same_weights(averages[2].weights(), averages[3].weights())


def test_another_base_model_is_refused(tmp_path):
    fit(adapted(), tmp_path, 1)
    model = adapted()
    model[0].weight.data[7, 4] *= -1
    with pytest.raises(CheckpointError, match=r"another base model.* 4 frozen weights, of which 1 .*: 0.weight\."):
        fit(model, tmp_path, 2)


class Freezing(Callback):
    """It trains the first layer for one step, and later writes to a frozen weight."""

    def on_step_start(self, run):
        run.model[0].weight.requires_grad_(run.step == 0)
        if run.step == 1:
            run.model[1].bias.data.mul_(0.5)


def test_a_frozen_weight_that_has_changed_is_stored_also_by_later_calls(tmp_path):
    fit(adapted(), tmp_path, 2, Freezing()).fit(make_loader(), steps=3)
    assert saved_keys(tmp_path, 3) == ["0.weight", "1.bias", "2.bias", "4.bias", "4.weight"]
    fit(adapted(), tmp_path, 4, Freezing())
    fit(model := adapted(), tmp_path, 5, Freezing())
    assert_same_weights(model, fit(adapted(), tmp_path / "unbroken", 5, Freezing()).model, 0)


def test_it_cannot_be_asked_for_once_a_resume_may_have_changed_the_weights(tmp_path):
    class Late(Callback):
        def on_fit_start(self, run):
            run.leave_out_frozen()

    with pytest.raises(SetupError, match="Call it in `setup`"):
        fit(adapted(), tmp_path, 1, Late())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.uint8])
def test_a_fingerprint_depends_on_every_value_and_its_place(dtype):
    values = (torch.arange(1, 25).view(2, 3, 4)).to(dtype)
    swapped = values.clone()
    swapped[0, 1, 2], swapped[1, 2, 1] = values[1, 2, 1], values[0, 1, 2]
    others = [
        values,
        -values,
        swapped,
        values.flip(0),
        values.flip(2),
        values.view(2, 4, 3),
        values * 0,
        values[0, 0, 0],
    ]
    assert len(set(fingerprints(dict(enumerate(others))).values())) == len(others)
    assert fingerprints({"w": values.mT.contiguous().mT}) == fingerprints({"w": values})


def test_the_fingerprint_in_stored_checkpoints_stays_the_same():
    assert fingerprints({"w": torch.arange(6.0).view(2, 3)}) == {"w": "11bc3cb41541d5e9"}


# Precision


class Thawing(Callback):
    def __init__(self):
        self.dtypes = []

    def on_step_start(self, run):
        self.dtypes.append(run.model[0].weight.dtype)
        run.model[0].requires_grad_(run.step >= 2)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_frozen_weight_gets_a_master_only_once_it_is_trained(strategy, tmp_path):
    options = {"precision": "bf16-master", "strategy": strategy, "dtype": torch.float32, "devices": 2, "timeout": 60}
    model, thawing = adapted(dtype=torch.bfloat16), Thawing()
    fit(model, tmp_path, 3, thawing, **options)
    assert thawing.dtypes == [torch.bfloat16] * 3
    fit(model := adapted(dtype=torch.bfloat16), tmp_path, 5, Thawing(), **options)
    assert [model[index].weight.dtype for index in (0, 1, 4)] == [torch.float32, torch.bfloat16, torch.float32]
    with_masters = fit(adapted(dtype=torch.bfloat16).float(), tmp_path / "wide", 5, Thawing(), **options).model
    assert_same_weights(model.float(), with_masters, 0)


class Rotating(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("inv_freq", 1 / 3 ** torch.arange(1.0, 9))

    def forward(self, x):
        assert torch.equal(self.inv_freq, 1 / 3 ** torch.arange(1.0, 9)) and x.dtype is not torch.float32
        return x * (1000 * self.inv_freq).cos().to(x.dtype)


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-master", "O3"])
def test_rotary_frequencies_stay_in_float32(precision, tmp_path):
    model = make_model(Rotating(), dtype=torch.float32)
    fit(model, tmp_path, 2, precision=precision, dtype=torch.float32)
    assert model[1].inv_freq.dtype is torch.float32
