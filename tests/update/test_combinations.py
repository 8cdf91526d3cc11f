"""Random combinations of the update's features give the same result on one process as on several."""

import random

import pytest
import torch
from torch import nn

import abreast
from abreast import optim
from abreast.strategies import DDP
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd
from tests.support.training import fit

DRAWS = range(30)
pytestmark = pytest.mark.filterwarnings("ignore:Step")


def train(draw, devices):
    pick = random.Random(draw).choice
    model = make_model(*pick([[], [nn.Dropout(0.2)], [nn.BatchNorm1d(8)]]))
    wrap = pick([lambda o: o, optim.SAM, lambda o: optim.DecoupledDecay(o, 0.1)])
    weighted, bad_step, several = pick([False, True]), pick([None, 2]), pick([False, True])

    def step(model, batch):
        here = abreast.position()
        loss = loss_of(model, batch) * (torch.nan if here.training and (here.step, here.piece) == (bad_step, 0) else 1)
        return abreast.Output(loss, weight=batch[1].sum() if weighted else None, logs={"twice": 2 * loss})

    optimizers = {"a": wrap(make_sgd(model[0])), "b": make_sgd(model[-1])} if several else {"a": wrap(make_sgd(model))}
    scheduler = torch.optim.lr_scheduler.StepLR(optimizers["a"], 1, 0.9)
    trainer = fit(
        model,
        optimizers,
        dict.fromkeys(optimizers, step),
        (devices, pick([3, 4, 16])),
        make_loader(pick([14, 18]), pick([6, 8]), shuffle=True),
        make_loader(9),
        strategy=DDP(transport=pick(["auto", "torch"]), bucket_mb=1e-4),
        precision=abreast.Precision("fp64", loss_scale=pick([None, 8, "dynamic"])),
        clip=pick([None, 0.2, optim.ClipValue(0.05), optim.ClipAdaptive(0.1)]),
        scheduler=pick([None, {"a": scheduler}, {"a": optim.PerEpoch(scheduler)}]),
        average=pick([None, optim.EMA(0.5)]),
        every={"b": 2} if several else None,
    )
    return model.state_dict(), trainer.history


@pytest.fixture(scope="module")
def alone():
    return [train(draw, 1) for draw in DRAWS]


@pytest.mark.parametrize("devices", [2, 3])
def test_several_processes_give_the_result_of_one(alone, devices):
    for results in abreast.launch(lambda: [train(draw, devices) for draw in DRAWS], devices=devices):
        for (weights, history), (expected, its_history) in zip(results, alone, strict=True):
            assert_same_weights(weights, expected)
            assert list(history) == [pytest.approx(row, abs=1e-9) for row in its_history]
