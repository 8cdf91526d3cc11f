"""EMA over buffers, over some models of a dict, or from the initial weights. The oracle is torch's AveragedModel."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import abreast
from abreast.callbacks import Checkpoint
from abreast.cli import main
from abreast.errors import AbreastWarning, CheckpointError, SetupError
from abreast.optim import EMA
from tests.reference import assert_same_weights, loss_of, make_loader, make_model
from tests.support.training import fit

pytestmark = pytest.mark.filterwarnings("ignore:Several pieces of a batch write")  # rightly, to a running mean
VAL = [tuple(make_loader(9).dataset.tensors)]


class Centre(nn.Module):
    """Has a running mean and a count, as BatchNorm does, but they do not depend on the cut."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(8))
        self.register_buffer("count", torch.tensor(0))

    def forward(self, x):
        if not self.training:
            return x - self.mean
        self.mean.lerp_(x.detach().mean(0), 0.3)
        self.count += 1
        return x


def make_sgd(model):
    """CUDA's kernels take the rate as a float32, which holds this one exactly."""
    return torch.optim.SGD(model.parameters(), lr=0.125, momentum=0.9)


def averaged(model, from_initial=False):
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.7), use_buffers=True)
    if from_initial:
        average.update_parameters(model)  # its first update is a copy
    return average


def update(average, model):
    """AveragedModel would also average a count, and round it down."""
    average.update_parameters(model)
    for ours, theirs in zip(average.module.buffers(), model.buffers(), strict=True):
        if not ours.is_floating_point():
            ours.copy_(theirs)


def learn(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def by_hand(model, skipped=(), from_initial=False):
    optimizer, average = make_sgd(model), averaged(model, from_initial)
    for number, batch in enumerate([*make_loader(24)] * 2):
        if number not in skipped:
            learn(optimizer, loss_of(model, batch))
            update(average, model)
    return model, average.module.eval()


@pytest.mark.parametrize(
    "options",
    [
        {"devices": 2, "micro_batch_size": 3},
        {"devices": 2, "strategy": "fsdp"},
        {"devices": 2, "strategy": "dp"},
        {"devices": 1, "execution": "no-read"},
        {"devices": 2, "strategy": "fsdp", "from_initial": True},
        {"devices": 2, "strategy": "dp", "from_initial": True},
        pytest.param({"devices": 2, "from_initial": True}, marks=pytest.mark.backend),
        pytest.param({"devices": 2, "strategy": "torch-ddp"}, marks=pytest.mark.backend),
        pytest.param({"devices": 2, "execution": "no-read"}, marks=pytest.mark.backend),
        pytest.param({"devices": 2, "strategy": "fsdp", "builds": True}, marks=pytest.mark.backend),
        pytest.param({"devices": 2}, marks=pytest.mark.gpu(count=2, kind="cuda")),
        pytest.param({"devices": 1, "execution": "cuda-graph"}, marks=pytest.mark.gpu(kind="cuda")),
        pytest.param(
            {"devices": 1, "execution": "cuda-graph", "from_initial": True}, marks=pytest.mark.gpu(kind="cuda")
        ),
    ],
    ids=str,
)
def test_buffers_are_averaged_validated_resumed_and_exported(options, tmp_path):
    options = dict(options, run_dir=tmp_path, progress=False)
    builds, from_initial = options.pop("builds", False), options.pop("from_initial", False)
    expected, oracle = by_hand(make_model(Centre()), from_initial=from_initial)
    for steps in (2, 6):
        model, average = make_model(Centre()), EMA(0.7, buffers=True, from_initial=from_initial)
        objects = (lambda: make_model(Centre()), make_sgd) if builds else (model, make_sgd(model))
        trainer = abreast.Trainer(*objects, loss_of, average=average, **options)
        history = trainer.fit(make_loader(24), VAL, steps=steps, resume=True)
    assert history[-1]["val_loss"] == pytest.approx(loss_of(oracle, VAL[0]).item(), abs=1e-9, rel=0)
    assert_same_weights(average.weights(), oracle)
    assert_same_weights(trainer.model, expected)
    assert main(["export", str(tmp_path), str(tmp_path / "average.safetensors"), "--average"]) == 0
    assert_same_weights(load_file(tmp_path / "average.safetensors"), oracle)


@pytest.mark.parametrize("from_initial", [False, True])
@pytest.mark.parametrize("execution", ["eager", "no-read"])
def test_batchnorm_is_averaged_over_the_steps_that_were_made(execution, from_initial):
    def step(model, batch):
        return loss_of(model, batch) * (torch.nan if abreast.position().step in (0, 3) else 1)

    model, average = make_model(nn.BatchNorm1d(8)), EMA(0.7, buffers=True, from_initial=from_initial)
    expected, oracle = by_hand(copy.deepcopy(model), (0, 3), from_initial)
    with pytest.warns(AbreastWarning):
        fit(model, make_sgd(model), step, data=make_loader(24), average=average, execution=execution)
    assert_same_weights(average.weights(), oracle)
    assert_same_weights(model, expected)


@pytest.mark.filterwarnings("error::abreast.errors.AbreastWarning")
def test_masks_caches_and_buffers_that_grow():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mask", torch.tensor([0, -torch.inf]))
            self.register_buffer("positions", torch.arange(3).expand(2, 3))
            self.register_buffer("seen", torch.zeros(0))
            self.register_buffer("cache", torch.zeros(2), persistent=False)

        def forward(self, x):
            if self.training:
                self.seen = torch.full((min(abreast.position().step, 3),), float(abreast.position().step))
            return x

    model, average = make_model(Odd()), EMA(0.5, buffers=True)
    fit(model, val=VAL, steps=5, average=average)
    buffers = {name: value.tolist() for name, value in average.weights().items() if name.startswith("1.")}
    assert buffers == {"1.mask": [0, -torch.inf], "1.positions": [[0, 1, 2]] * 2, "1.seen": [3.5] * 3}
    assert model[1].seen.tolist() == [4] * 3


class LazyCopy(nn.LazyLinear):
    """Its first weights are those of another layer."""

    cls_to_become = None

    def __init__(self, layer):
        super().__init__(layer.out_features, dtype=torch.float64)
        self.first = layer.state_dict()

    def reset_parameters(self):
        if not self.has_uninitialized_params() and self.in_features:
            self.weight.data.copy_(self.first["weight"]), self.bias.data.copy_(self.first["bias"])


def make_pair():
    return {"critic": make_model(seed=1), "generator": make_model(Centre())}


STEPS = {name: lambda nets, batch, name=name: loss_of(nets[name], batch) for name in ("critic", "generator")}


def pair_trainer(nets, average, **options):
    optimizers = {name: make_sgd(net) for name, net in nets.items()}
    return abreast.Trainer(nets, optimizers, STEPS, every={"generator": 2}, average=average, progress=False, **options)


@pytest.mark.parametrize(
    "options", [{"devices": 2}, pytest.param({"devices": 2, "strategy": "fsdp"}, marks=pytest.mark.backend)], ids=str
)
def test_one_model_is_averaged_when_its_optimizer_steps(options, tmp_path):
    expected = make_pair()
    optimizers, oracle = {name: make_sgd(net) for name, net in expected.items()}, averaged(expected["generator"])
    for number, batch in enumerate([*make_loader(24)] * 2, 1):
        learn(optimizers["critic"], loss_of(expected["critic"], batch))
        if number % 2 == 0:
            learn(optimizers["generator"], loss_of(expected["generator"], batch))
            update(oracle, expected["generator"])
    for epochs, ranks in ((1, {"devices": 1}), (2, options)):
        average = EMA(0.7, buffers=True, model="generator")
        trainer = pair_trainer(make_pair(), average, run_dir=tmp_path, **ranks)
        history = trainer.fit(make_loader(24), VAL, epochs=epochs, resume=True)
    assert_same_weights(average.weights(), oracle.module.state_dict(prefix="generator."))
    for name, net in (("generator", oracle.module.eval()), ("critic", expected["critic"])):
        assert history[-1][f"val_{name}/loss"] == pytest.approx(loss_of(net, VAL[0]).item(), abs=1e-9, rel=0)


@pytest.mark.parametrize("lazy", [False, True])
def test_each_of_several_models_is_averaged_from_its_initial_weights_when_its_optimizer_steps(lazy, tmp_path):
    def make_nets(lazy=False):
        nets = {name: make_model(Centre(), seed=seed) for seed, name in enumerate(STEPS)}
        for net in nets.values() if lazy else ():
            net[0] = LazyCopy(net[0])
        return nets

    expected = make_nets()
    optimizers = {name: make_sgd(net) for name, net in expected.items()}
    oracles = nn.ModuleDict({name: averaged(net, from_initial=True) for name, net in expected.items()})
    for number, batch in enumerate([*make_loader(24)] * 2, 1):
        for name in list(STEPS)[: 2 - number % 2]:
            learn(optimizers[name], loss_of(expected[name], batch))
            update(oracles[name], expected[name])
    for epochs, names in ((1, ["generator", "critic"]), (2, ("critic", "generator"))):
        average, nets = EMA(0.7, buffers=True, model=names, from_initial=True), make_nets(lazy)
        optimizers = {name: make_sgd(net) for name, net in nets.items()}
        options = {"every": {"generator": 2}, "run_dir": tmp_path, "devices": 1, "progress": False}
        trainer = abreast.Trainer(nets | {"other": make_model()}, optimizers, STEPS, average=average, **options)
        trainer.fit(make_loader(24), epochs=epochs, resume=True)
    assert_same_weights(average.weights(), nn.ModuleDict({name: each.module for name, each in oracles.items()}))


def test_frozen_weights_of_the_other_model_stay_out_of_the_average(tmp_path):
    for epochs in (1, 2):
        nets, average = make_pair(), EMA(0.7, model="generator")
        nets["critic"][0].requires_grad_(False)
        trainer = pair_trainer(nets, average, run_dir=tmp_path, callbacks=[Checkpoint(frozen=False)], devices=1)
        trainer.fit(make_loader(24), epochs=epochs, resume=True)
    assert average.weights().keys() == dict(nets["generator"].named_parameters("generator")).keys()


@pytest.mark.parametrize(
    ("first", "second"), [({}, {"buffers": True}), ({"model": "generator"}, {}), ({}, {"from_initial": True})], ids=str
)
def test_a_resume_with_another_kind_of_average_is_refused(first, second, tmp_path):
    pair_trainer(make_pair(), EMA(**first), run_dir=tmp_path, devices=1).fit(make_loader(24))
    trainer = pair_trainer(nets := make_pair(), EMA(**second), run_dir=tmp_path, devices=1)
    with pytest.raises(CheckpointError, match=rf"average is an EMA\(buffers=False, model={first.get('model')!r}\)"):
        trainer.fit(make_loader(24), epochs=2, resume=True)
    assert_same_weights(nets["generator"], make_pair()["generator"], 0)


def test_a_model_that_is_not_there_or_not_trained_is_refused():
    nets = make_pair()
    with pytest.raises(SetupError, match=r"'gen' is not among \['critic', 'generator'\]"):
        pair_trainer(nets, EMA(model=["critic", "gen"]))
    with pytest.raises(SetupError, match="would never move"):
        abreast.Trainer(nets, make_sgd(nets["critic"]), STEPS["critic"], average=EMA(model="generator"))
    for model in (nets["generator"], list(nets.values()), []):
        with pytest.raises(TypeError, match="key of the dict"):
            EMA(model=model)
