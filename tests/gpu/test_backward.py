"""What the step can use in its forward pass is there in its backward pass too."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from tests.reference import make_sgd, plain_loop
from tests.support.accelerator import assert_same_weights, make_loader, make_model, trainer_on


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_forward_pass_knows_its_position(device, reentrant):
    def step(model, batch):
        def forward(x):
            return model(x / (1 + abreast.position().step))

        return F.cross_entropy(checkpoint(forward, batch[0].requires_grad_(), use_reentrant=reentrant), batch[1])

    model, expected = make_model(), make_model()
    trainer_on(device, model, make_sgd(model), step, micro_batch_size=3).fit(make_loader())
    plain_loop(expected, make_sgd(expected), [(x / (1 + done), y) for done, (x, y) in enumerate(make_loader())])
    assert_same_weights(model, expected)


def test_a_gradient_that_the_step_takes_itself_knows_its_position(device):
    seen = []

    def step(model, batch):
        x = batch[0].requires_grad_()
        logits = model(x)
        logits.register_hook(lambda _: seen.append(abreast.position().step))
        (slope,) = torch.autograd.grad(logits.sum(), x, create_graph=True)
        return F.cross_entropy(logits, batch[1]) + slope.square().mean()

    model = make_model()
    trainer_on(device, model, make_sgd(model), step).fit(make_loader(), steps=2)
    assert seen == [0, 0, 1, 1]


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_threads_with_sync_batchnorm_equal_the_plain_loop(pair, reentrant):
    def step(model, batch):
        if reentrant is None:
            return F.cross_entropy(model(batch[0]), batch[1])
        return F.cross_entropy(checkpoint(model, batch[0].requires_grad_(), use_reentrant=reentrant), batch[1])

    model, expected = abreast.sync_batchnorm(make_model(nn.BatchNorm1d(8))), make_model(nn.BatchNorm1d(8))
    trainer_on(pair, model, make_sgd(model), step, strategy="dp", timeout=60).fit(make_loader())
    plain_loop(expected, make_sgd(expected), make_loader(), loss=step)
    assert_same_weights(model, expected)


def test_launched_threads_differentiate_through_a_collective(pair):
    def gradient():
        world = abreast.world()
        x = torch.full((2,), world.rank + 1.0, device=world.device, requires_grad=True)
        x.register_hook(lambda gradient: gradient + 100 * abreast.world().rank)
        world.all_gather(x).square().sum().backward()
        return x.grad.tolist()

    assert abreast.launch(gradient, devices=pair, strategy="dp", timeout=60) == [[4, 4], [108, 108]]
