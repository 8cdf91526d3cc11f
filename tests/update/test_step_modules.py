"""Modules and parameters that a step uses but that are not part of the model."""

import copy
import functools
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd, plain_loop
from tests.strategies.together import Together
from tests.support import accelerator
from tests.support.training import fit

together = Together(devices=2)
CRITERION = nn.CrossEntropyLoss(torch.tensor([0.1, 0.2, 0.7]))
TERMS = [(1.0, CRITERION)]
SETTINGS = types.SimpleNamespace(losses={"main": CRITERION})


def in_a_comprehension(model, batch):
    return sum(CRITERION(logits, batch[1]) for logits in [model(batch[0])])


def in_a_lambda(model, batch):
    return (lambda logits: (lambda: CRITERION(logits, batch[1]))())(model(batch[0]))


def in_a_list(model, batch):
    return sum(factor * term(model(batch[0]), batch[1]) for factor, term in TERMS)


def in_an_attribute(model, batch):
    return SETTINGS.losses["main"](model(batch[0]), batch[1])


@torch.enable_grad()
def through_helpers(model, batch):
    return functools.partial(in_a_list, model)(batch)


class InAMethod:
    def __call__(self, model, batch):
        return self.loss(model, batch)

    def loss(self, model, batch):
        return CRITERION(model(batch[0]), batch[1])


STEPS = [in_a_comprehension, in_a_lambda, in_a_list, in_an_attribute, through_helpers, InAMethod()]


@pytest.mark.parametrize("step", STEPS, ids=lambda step: getattr(step, "__name__", "in_a_method"))
def test_a_loss_module_is_cast_with_the_model_however_it_is_named(step):
    model, expected, weight = make_model(), make_model(), CRITERION.float().weight
    wide = copy.deepcopy(CRITERION).double()
    plain_loop(expected, make_sgd(expected), make_loader(), 2, lambda model, batch: wide(model(batch[0]), batch[1]))
    abreast.Trainer(model, step=step, precision="fp64").evaluate(make_loader())
    assert CRITERION.weight is weight
    fit(model, step=step, precision="fp64")
    assert_same_weights(model, expected)


@pytest.mark.parametrize("call", ["fit", "evaluate", "predict", "engine"])
def test_a_teacher_is_not_rounded_for_good(call):
    model, teacher = (make_model(nn.BatchNorm1d(8), seed=seed, dtype=torch.float32) for seed in (0, 1))
    before, data = copy.deepcopy(teacher.eval()), make_loader(dtype=torch.float32)

    def step(model, batch):
        return F.mse_loss(model(batch[0]), teacher(batch[0]))

    if call == "predict":
        preds = abreast.Trainer(model, precision="bf16-true").predict(data, lambda _, batch: teacher(batch[0]))
        assert preds.dtype is torch.bfloat16
    elif call == "engine":
        engine = abreast.Engine(model, make_sgd(model), precision="bf16-true")
        for batch in engine.batches(data):
            engine.update(batch, step)
        engine.close()
    else:
        getattr(abreast.Trainer(model, make_sgd(model), step, precision="bf16-true", progress=False), call)(data)
    assert_same_weights(teacher, before, 0)


def test_what_training_wrote_to_a_teacher_is_kept():
    model, teacher = make_model(dtype=torch.float32), nn.BatchNorm1d(3)
    nn.init.constant_(teacher.weight, 1.001)

    def step(model, batch):
        return loss_of(lambda x: teacher(model(x)), batch)

    fit(model, step=step, data=make_loader(dtype=torch.float32), precision="bf16-true")
    assert teacher.running_mean.dtype is torch.float32
    assert teacher.running_mean.ne(0).all()
    assert torch.equal(teacher.weight, torch.full((3,), 1.001))


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_modules_go_back_from_the_accelerator_after_evaluation_and_stay_after_training(strategy):
    device = accelerator.ACCELERATOR
    if device.type == "mps" and strategy == "fsdp":
        pytest.skip("refused on MPS")
    model, teacher, judge = (accelerator.make_model(nn.BatchNorm1d(8)).eval() for _ in range(3))
    before, data = copy.deepcopy(teacher), accelerator.make_loader()

    def step(model, batch):
        return sum(F.mse_loss(model(x), teacher(x)) for x in batch[:1])

    trainer = accelerator.trainer_on(device, model, make_sgd(model), step, strategy=strategy)
    trainer.evaluate(data)
    preds = trainer.predict(data, lambda _, batch: judge(batch[0]))
    torch.testing.assert_close(preds, judge(data.dataset.tensors[0]))
    assert {value.device.type for value in teacher.state_dict().values()} == {"cpu"}
    assert_same_weights(teacher, before, 0)
    trainer.fit(data)
    assert teacher[0].weight.device == device


def with_temperature(dtype=torch.float64):
    model, temperature = make_model(dtype=dtype), nn.Parameter(torch.tensor([1.001], dtype=dtype))
    optimizer = torch.optim.SGD([*model.parameters(), temperature], 0.1)
    return model, temperature, optimizer, lambda model, batch: loss_of(lambda x: model(x) * temperature, batch)


def test_evaluation_does_not_round_a_parameter_that_only_the_optimizer_holds():
    model, temperature, optimizer, step = with_temperature(torch.float32)
    abreast.Trainer(model, optimizer, step, precision="bf16-true").evaluate(make_loader(dtype=torch.float32))
    torch.testing.assert_close(temperature.data, torch.tensor([1.001]), rtol=0, atol=0)


@together
def test_backward_clears_sums_and_unscales_a_parameter_that_only_the_optimizer_holds(folder):
    expected, its_temperature, optimizer, step = with_temperature()
    plain_loop(expected, optimizer, make_loader(), loss=step)
    for strategy in ("ddp", "torch-ddp", "fsdp"):
        model, temperature, optimizer, step = with_temperature()
        options = {"precision": abreast.Precision(loss_scale=64), "micro_batch_size": 3, "strategy": strategy}
        engine = abreast.Engine(model, optimizer, step, **options)
        for batch in engine.batches(make_loader()):
            engine.backward(batch)
            optimizer.step()
        engine.close()
        assert_same_weights(model, expected)
        torch.testing.assert_close(temperature, its_temperature, rtol=0, atol=1e-9)
        assert temperature.grad is None
