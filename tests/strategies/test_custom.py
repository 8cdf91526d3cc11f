"""Strategies that a user writes, on the public Strategy and Mesh."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

import abreast
from abreast.callbacks import Callback
from abreast.errors import SetupError
from abreast.strategies import DDP, Strategy
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd, plain_loop
from tests.support.training import fit


def test_the_base_class_is_data_parallelism():
    model, expected = make_model(), make_model()
    for each in (model, expected):
        each.unused = nn.Parameter(torch.ones(2, dtype=torch.float64))
    plain_loop(expected, make_sgd(expected, weight_decay=0.1), make_loader(33), 2, clip=0.3)
    fit(model, make_sgd(model, weight_decay=0.1), layout=(2, None), data=make_loader(33), strategy=Strategy(), clip=0.3)
    assert_same_weights(model, expected)


class TensorParallel(Strategy):
    """Two ranks share each replica's hidden units."""

    model_parallel_size = 2

    def setup(self, state, mesh):
        from torch.distributed.tensor import parallel

        super().setup(state, mesh)
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(state.module, mesh.device_mesh["model"], plan)
        state.optimizers[""].param_groups[0]["params"] = list(state.module.parameters())

    @torch.no_grad()
    def reduce(self, parameters, totals):
        for parameter in parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            dist.all_reduce(parameter.grad.to_local(), group=self.mesh.device_mesh.get_group("data"))
        sums = self.mesh.data.all_reduce(torch.tensor(totals, dtype=torch.float64))
        return sums.tolist(), math.hypot(*(self.full(parameter.grad).norm() for parameter in parameters))


class Watcher(Callback):
    lightweight = True

    def on_step_end(self, run):
        if run.step == 6 and run.world.rank == 3:
            run.stop()

    def on_fit_end(self, run):
        self.weights = run.engine.weights()


def step(model, batch):
    assert abreast.world().size == 2
    logits = model(batch[0])
    return abreast.Output(nn.functional.cross_entropy(logits, batch[1]), logits, batch[1])


def train_on_a_grid(run_dir):
    model, watcher = make_model(), Watcher()
    options = {"clip": 0.3, "metrics": {"count": lambda preds, target: len(target)}, "progress": False}
    options |= {"callbacks": [watcher], "run_dir": run_dir, "strategy": TensorParallel()}
    trainer = abreast.Trainer(model, make_sgd(model), step, **options)
    history = trainer.fit(make_loader(33), make_loader(9), epochs=3, resume=True)
    return watcher.weights, history


def test_tensor_parallelism_on_a_grid_of_two_by_two_equals_the_plain_loop(tmp_path):
    """It goes on from one process's checkpoint, a rank of the second column stops it, and one process finishes it."""

    def alone(steps):
        model = make_model()
        options = {"clip": 0.3, "run_dir": tmp_path, "progress": False}
        abreast.Trainer(model, make_sgd(model), loss_of, **options).fit(make_loader(33), steps=steps, resume=True)
        return model

    alone(5)
    ranks = abreast.launch(train_on_a_grid, tmp_path, devices=["cpu"] * 4, timeout=120)
    expected, batches = make_model(), [*make_loader(33)] * 2
    optimizer = make_sgd(expected)
    losses = plain_loop(expected, optimizer, batches[:7], clip=0.3)
    for weights, history in ranks:
        assert_same_weights(weights, expected)
        assert (history["step"], history[-1]["count"]) == ([5, 7], 16)
        assert history[-1]["loss"] == pytest.approx(sum(losses[5:]) / 2, abs=1e-9)
    plain_loop(expected, optimizer, batches[7:], clip=0.3)
    assert_same_weights(alone(10), expected)


class Slicing(Strategy):
    def setup(self, state, mesh):
        super().setup(state, mesh)
        state.module[0].weight.data = state.module[0].weight.data[:4]


class Forgetful(Strategy):
    def setup(self, state, mesh):
        pass


class Mistaken(Strategy):
    def __init__(self, mistake):
        self.mistake = mistake

    def reduce(self, parameters, totals):
        return self.mistake(parameters, *super().reduce(parameters, totals))


def averaging(parameters, sums, norm):
    for parameter in parameters:
        parameter.grad /= 2
    return sums, norm / 2


def test_a_reduce_that_averages_the_gradients_gets_a_warning_and_fails_verify():
    with pytest.warns(abreast.errors.AbreastWarning, match="do not average"):
        trainer = fit(make_model(), layout=(2, None), strategy=Mistaken(averaging), steps=1)
    assert trainer.verify(make_loader(), steps=1).causes == ("strategy",)


class OwnReduce(DDP):
    def reduce(self, parameters, totals):
        return super().reduce(parameters, totals)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": TensorParallel()}, "multiple of 2 devices"),
        ({"strategy": TensorParallel(), "micro_batch_size": "auto"}, "cannot leave a piece halfway"),
        ({"strategy": Slicing()}, r"'0\.weight'.*DTensor"),
        ({"strategy": OwnReduce(), "execution": "no-read"}, "its own `reduce`"),
        ({"strategy": Strategy}, "Pass an instance"),
        ({"strategy": Forgetful()}, r"super\(\)\.setup"),
        ({"strategy": Mistaken(lambda _, sums, norm: sums)}, "must return a pair"),
        ({"strategy": Mistaken(lambda _, sums, norm: ([s / 2 for s in sums], norm))}, "do not average"),
        ({"strategy": Mistaken(lambda _, sums, norm: (sums, 0.0)), "clip": 0.3}, "returned the norm 0"),
    ],
)
def test_what_would_go_wrong_is_refused(options, message):
    with pytest.raises((SetupError, TypeError), match=message):
        fit(make_model(), **options)
