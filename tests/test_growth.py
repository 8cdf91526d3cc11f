"""The work of a fit grows in proportion to the number of parameter tensors."""

import cProfile
import gc
import pstats

import pytest
import torch
from torch import nn

import abreast
from abreast.model import Model
from tests.reference import assert_same_weights


def chain(layers):
    return nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers)), nn.BatchNorm1d(2))


def load(model, weights):
    Model(model).load_weights(weights, lambda full, like: full)


def test_loading_weights_makes_calls_in_proportion_to_the_layers():
    def calls(layers):
        model, trained, profile = chain(layers), chain(layers), cProfile.Profile()
        trained(torch.randn(4, 2))
        profile.runcall(load, model, trained.state_dict())
        assert_same_weights(model, trained, 0)
        return pstats.Stats(profile).total_calls

    assert calls(300) < 10 * calls(30)


def test_a_weight_of_another_shape_gets_torchs_error():
    with pytest.raises(RuntimeError, match=r"size mismatch for 1\.bias"):
        load(chain(3), {**chain(3).state_dict(), "1.bias": torch.zeros(3)})


def test_the_collectors_threshold_follows_the_tensors_for_the_length_of_a_fit():
    def step(model, x):
        during.append(gc.get_threshold())
        return model(x).mean()

    model, during, usual = chain(99), [], gc.get_threshold()
    gc.set_threshold(100)
    try:
        trainer = abreast.Trainer(model, torch.optim.SGD(model.parameters()), step, devices=1, progress=False)
        trainer.fit([torch.randn(4, 2)])
        assert (during, gc.get_threshold()) == ([(400, *usual[1:])], (100, *usual[1:]))
    finally:
        gc.set_threshold(*usual)
