"""BatchLoss on an accelerator, with values on the device and on the host."""

import pytest
import torch
from torch import nn

import abreast
from tests.reference import make_sgd, plain_loop
from tests.support.accelerator import (
    ACCELERATOR,
    DTYPE,
    assert_same_weights,
    host_syncs,
    make_loader,
    make_model,
    trainer_on,
)


def build(*middle):
    model = make_model(*middle)
    model.register_buffer("centre", torch.zeros(3, dtype=DTYPE))
    return model


def loss(model, out, classes, count):
    value = (out - model.centre).logsumexp(0).sum() * (1 + classes.sum().item()) / count.sum() / 10
    model.centre.lerp_(out.detach().mean(0), 0.5)
    return value


def step(model, batch):
    return abreast.BatchLoss(lambda *values: loss(model, *values), model(batch[0]), batch[1].cpu(), len(batch[1]))


def compare(devices, **options):
    def plain(model, batch):
        return loss(model, model(batch[0]), batch[1], torch.tensor(len(batch[1])))

    model, expected = build(), build()
    trainer_on(devices, model, make_sgd(model), step, **options).fit(make_loader(), make_loader())
    plain_loop(expected, make_sgd(expected), make_loader(), loss=plain)
    assert_same_weights(model[0], expected[0])
    assert_same_weights(model[2], expected[2])


@pytest.mark.parametrize("size", [None, 3])
def test_one_device_equals_the_plain_loop(device, size):
    compare(device, micro_batch_size=size)


@pytest.mark.parametrize("strategy", ["ddp", "dp"])
def test_two_devices_equal_the_plain_loop(pair, strategy):
    compare(pair, micro_batch_size=3, strategy=strategy, timeout=60)


def test_the_second_pass_has_the_device_s_random_numbers_of_the_first(device):
    seen = {}

    def noisy(model, batch):
        out = model(batch[0])
        seen.setdefault(abreast.position().piece, []).append(out.detach().cpu())
        return abreast.BatchLoss(torch.var, out)

    model = make_model(nn.Dropout(0.5))
    trainer_on(device, model, make_sgd(model), noisy, micro_batch_size=4).fit(make_loader(), steps=1)
    assert torch.equal(*seen[0])


@pytest.mark.gpu(kind="cuda")
def test_later_steps_wait_for_the_device_once():
    model, device = make_model(), ACCELERATOR
    engine = abreast.Engine(
        model, make_sgd(model), lambda m, b: abreast.BatchLoss(torch.var, m(b[0])), devices=[device], micro_batch_size=3
    )
    for batch in engine.batches(make_loader(64)):
        with host_syncs() as syncs:
            engine.update(batch)
            found = syncs()
    assert len(found) == 1, found
