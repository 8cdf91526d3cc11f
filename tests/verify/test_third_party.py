"""What libraries do, and a model written for the test would not."""

import importlib
import json
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast.errors import SetupError
from abreast.verify.copies import Originals
from tests.reference import loss_of, make_loader, make_model, make_sgd


def verify(model, step, optimizer=make_sgd, steps=2, **options):
    trainer = abreast.Trainer(model, optimizer, step, seed=0, progress=False, **{"micro_batch_size": 4, **options})
    return trainer.verify(make_loader(), steps=steps)


def words(verdict):
    return " ".join(str(verdict).split())


REGISTRY = "abreast_test_term"
"""An attribute of a library's module, which workers do not get."""


def registered():
    """As in transformers, the constructor decides outside the model what the model returns."""
    setattr(json, REGISTRY, True)
    return make_model()


def class_weighted(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], weight=torch.tensor([1.0, 5.0, 0.2], dtype=torch.float64))


def with_extra_term(model, batch, loss=loss_of):
    return loss(model, batch) + getattr(json, REGISTRY, 0) * model(batch[0]).square().mean()


@pytest.fixture
def registry():
    yield
    vars(json).pop(REGISTRY, None)


def test_a_builder_runs_in_the_workers_which_take_the_present_weights(registry):
    trainer = abreast.Trainer(registered, make_sgd, with_extra_term, seed=0, progress=False, strategy="torch-ddp")
    trainer.model[0].weight.detach().mul_(2)
    verdict = trainer.verify(make_loader(), steps=1)
    assert verdict and "gives the same" in words(verdict), verdict


def test_weights_that_fit_only_in_the_workers_are_not_advised(registry):
    verdict = verify(registered(), lambda model, batch: with_extra_term(model, batch, class_weighted), steps=1)
    assert verdict.causes == ("workers",) and "a function that builds the model" in words(verdict), verdict


def test_a_built_model_that_cannot_be_copied_is_refused():
    def build():
        model = make_model()
        model.lock = threading.Lock()
        return model

    with pytest.raises(SetupError, match="`fit` does not need that"):
        verify(build, loss_of)


def test_weights_that_leave_a_small_gradient_wrong_are_not_advised():
    def step(model, batch):
        balance = (model["router"].weight.sum() - 4) / len(batch[0])
        return class_weighted(model["net"], batch) + 1e-6 * balance

    router = nn.Linear(1, 1, dtype=torch.float64)
    nn.init.constant_(router.weight, 4)
    assert verify(nn.ModuleDict({"net": make_model(), "router": router}), step, steps=1).causes == ("loss",)


class Endless:
    """Unpickling asks an empty one for `__setstate__`."""

    def __init__(self):
        self.values = {"scale": 2.0}

    def __getattr__(self, name):
        return self.values[name]


class Unbound:
    def __getattribute__(self, name):
        raise RuntimeError("outside of a context")


ENDLESS, UNBOUND, CALLS = Endless(), Unbound(), []


class Awkward(nn.Module):
    proxy = UNBOUND

    def forward(self, x):
        CALLS.append(UNBOUND)
        return x * ENDLESS.scale


def test_a_global_that_cannot_be_copied_is_shared_and_the_others_are_still_copied():
    with Originals({"model": Awkward()}, torch.device("cpu"), expendable=False).copy() as parts:
        assert parts["model"](3) == 6 and len(CALLS) == 1
    assert not CALLS


@pytest.mark.parametrize("installed", [True, False])
def test_a_package_that_pip_put_in_any_folder_is_a_library(installed, tmp_path, monkeypatch):
    (tmp_path / "counting").mkdir()
    (tmp_path / "counting/__init__.py").write_text("CALLS = []\ndef count():\n    CALLS.append(1)\n")
    (tmp_path / "some-1.dist-info").mkdir()
    (tmp_path / "some-1.dist-info/RECORD").write_text(f"{'counting' if installed else 'other'}/__init__.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    package = importlib.import_module("counting")
    try:
        with Originals({"step": package.count}, torch.device("cpu"), expendable=False).copy() as parts:
            parts["step"]()
    finally:
        del sys.modules["counting"]
    assert len(package.CALLS) == installed


def matching(one, other):
    return F.cross_entropy(one @ other.T, torch.arange(len(one)))


VIEWS = {
    "a list of views": lambda a, b: abreast.BatchLoss(lambda views: matching(views[0], views[1]), [a, b]),
    "chunk(2)": lambda a, b: abreast.BatchLoss(lambda both: matching(*both.chunk(2)), torch.cat([a, b])),
}


@pytest.mark.parametrize("form", VIEWS)
def test_views_that_are_joined_wrongly_are_named(form):
    verdict = verify(make_model(), lambda model, batch: VIEWS[form](model(batch[0]), model(-batch[0])), steps=1)
    assert verdict.causes == ("loss",) and form in words(verdict) and "as a tuple" in words(verdict), verdict


@pytest.mark.parametrize("size", [4, None])
def test_what_fit_refuses_is_refused(size):
    def step(model, batch):
        model.aux = (logits := model(batch[0])).square().mean()
        return abreast.BatchLoss(lambda z: matching(z, z) + model.aux, logits)

    with pytest.raises(SetupError, match="aux"):
        verify(make_model(), step, micro_batch_size=size)


def test_a_gradient_through_the_model_in_the_function_is_refused():
    def step(model, batch):
        def scaled(z):
            return z.var() * torch.autograd.grad(z.sum(), model[0].weight, retain_graph=True)[0].norm()

        return abreast.BatchLoss(scaled, model(batch[0]))

    with pytest.raises(SetupError, match="takes a gradient through the model"):
        verify(make_model(), step, micro_batch_size=None)


class Memory(nn.Module):
    """A ring of earlier outputs with its index in a plain attribute, between two that are only records."""

    def __init__(self):
        super().__init__()
        self.last_size, self.index, self.last_loss, self.reducer = 0, 0, None, nn.Softplus()
        self.register_buffer("ring", torch.zeros(5, 3, dtype=torch.float64))

    def forward(self, z):
        self.ring[self.index] = z.detach().mean(0)
        self.last_size, self.index = len(z), (self.index + 1) % 5
        self.last_loss = (loss := self.reducer(z @ self.ring.cumsum(0).T).mean()).detach()
        return loss


@pytest.mark.parametrize("cause", ["resume", "state"])
def test_the_attribute_that_matters_is_named(cause):
    def step(model, batch):
        z = model["net"](batch[0])
        return abreast.BatchLoss(model["memory"], z) if cause == "resume" else model["memory"](z)

    verdict = verify(nn.ModuleDict({"net": make_model(), "memory": Memory()}), step)
    assert cause in verdict.causes and "the plain attribute 'memory.index'" in words(verdict), verdict
    assert cause == "resume" or verdict.layer == "memory", verdict


def test_complex_constants_are_widened():
    fourier = torch.fft.fft(torch.eye(3))

    def step(model, batch):
        return model["filter"](model["net"](batch[0]).cfloat() @ fourier).matmul(fourier).abs().mean()

    verdict = verify(nn.ModuleDict({"net": make_model(), "filter": nn.Linear(3, 3, dtype=torch.complex64)}), step)
    assert verdict and "own precision" not in words(verdict) and verdict.difference < 1e-10, verdict


def test_a_small_term_that_mixes_samples_is_not_taken_for_a_hook_in_float32():
    def step(model, batch):
        if batch[0].dtype != torch.float32:
            raise RuntimeError("Some kernels take no float64.")
        logits = model(batch[0].float())
        return 10 + F.cross_entropy(logits, batch[1]) + 0.02 * logits.mean(0).square().sum()

    model = make_model(dtype=torch.float32)
    trainer = abreast.Trainer(model, make_sgd(model), step, micro_batch_size=4, progress=False)
    assert trainer.verify(make_loader(dtype=torch.float32), steps=1).causes == ("loss",)
