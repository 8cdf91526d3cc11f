import copy
import sys

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW

import abreast
from abreast.optim import fused, scale_lr
from tests.reference import assert_same_weights


def convnet():
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Conv2d(3, 3, 2), nn.Flatten(), nn.Linear(12, 1))
    return layers.double().to(memory_format=torch.channels_last)


def train(model, optimizer, step, numbers):
    for number in numbers:
        model[0].requires_grad_(number > 0)  # its state starts later than the others'
        optimizer.zero_grad()
        model(torch.arange(64.0).double().view(2, 2, 4, 4).sin() + number).square().mean().backward()
        step(optimizer)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (AdamW, {}),
        (AdamW, {"maximize": True, "betas": (0.5, 0.9)}),
        (Adam, {"weight_decay": 0.1}),
        (SGD, {}),
        (SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        (SGD, {"momentum": 0.9, "dampening": 0.3}),
    ],
)
def test_the_kernels_give_the_optimizers_own_result_and_state(kind, options, monkeypatch):
    model, expected = convnet(), convnet()
    optimizer, its_optimizer = (kind(m.parameters(), lr=0.01, **options) for m in (model, expected))
    train(expected, its_optimizer, kind.step, range(5))
    with monkeypatch.context() as patch:
        patch.setattr(sys.modules[kind.step.__module__], "sgd" if kind is SGD else "adam", None)  # `step` calls it
        train(model, optimizer, fused.try_step, range(2))
        state = copy.deepcopy(optimizer.state_dict())
        for values in state["state"].values():  # as a checkpoint gives them back
            values.update({name: value.contiguous() for name, value in values.items()})
        optimizer.load_state_dict(state)
        train(model, optimizer, fused.try_step, range(2, 4))
    train(model, optimizer, kind.step, [4])
    assert_same_weights(model, expected, 1e-12)
    assert optimizer.state_dict()["param_groups"] == its_optimizer.state_dict()["param_groups"]


def hooked(parameters):
    optimizer = Adam(parameters)
    optimizer.register_step_post_hook(lambda *_: None)
    return optimizer


@pytest.mark.parametrize(
    "build",
    [
        lambda parameters: Adam(parameters, foreach=False),
        lambda parameters: Adam(parameters, fused=False),
        lambda parameters: Adam(parameters, amsgrad=True),
        lambda parameters: Adam(parameters, lr=torch.tensor(0.01)),
        type("Mine", (Adam,), {}),
        hooked,
    ],
)
def test_a_choice_a_subclass_or_a_hook_keeps_the_optimizers_own_step(build, monkeypatch):
    monkeypatch.setattr(fused, "_adam", None)
    model = convnet()
    engine = abreast.Engine(model, build(model.parameters()), lambda model, batch: model(batch).square().mean())
    engine.update(next(engine.batches([torch.arange(64.0).double().view(2, 2, 4, 4).sin()])))
    assert not torch.equal(model[0].weight, convnet()[0].weight)


@pytest.mark.parametrize(("rule", "factor"), [("linear", 4), ("sqrt", 2)])
@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer, lr: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 0.9**done),
        lambda optimizer, lr: torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, total_steps=10),
        lambda optimizer, lr: torch.optim.lr_scheduler.SequentialLR(
            optimizer,
            [
                torch.optim.lr_scheduler.LinearLR(optimizer),
                torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6, lr / 10),
            ],
            [3],
        ),
    ],
)
def test_a_scaled_schedule_is_the_one_built_with_the_larger_rate(rule, factor, schedule):
    def rates(lr, scale):
        optimizer = SGD(convnet().parameters(), lr=lr, momentum=0.9)
        scheduler = schedule(optimizer, lr)
        if scale:
            with pytest.raises(ValueError, match="scheduler="):
                scale_lr(optimizer, 4)
            scale_lr(optimizer, 4, rule=rule, scheduler=scheduler)
        return [(optimizer.param_groups[0]["lr"], optimizer.step(), scheduler.step())[0] for _ in range(8)]

    assert rates(0.1, scale=True) == pytest.approx(rates(0.1 * factor, scale=False))
