"""Collectives inside a step, and sync_batchnorm, through the Trainer and against the plain loop."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import abreast
from tests.comm.ranks import STRATEGIES, error_of, launch
from tests.reference import assert_same_weights, loss_of, make_data, make_loader, make_model, make_sgd, plain_loop


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = make_model(seed=1), make_model(nn.BatchNorm1d(8), seed=2)
        self.temperature = nn.Parameter(torch.tensor(0.5, dtype=torch.float64))

    def forward(self, x):
        return F.normalize(self.left(x)), F.normalize(self.right(x.flip(1)))


def contrastive(model, batch):
    a, b = model(batch[0])
    return F.cross_entropy(a @ b.T * model.temperature.exp(), torch.arange(len(a)))


def global_form(model, batch):
    a, b = abreast.world().all_gather(model(batch[0]))
    return F.cross_entropy(a @ b.T * model.temperature.exp(), torch.arange(len(a)))


def local_form(model, batch):
    a, b = model(batch[0])
    logits = a @ abreast.world().all_gather(b).T * model.temperature.exp()
    return F.cross_entropy(logits, abreast.position().offset + torch.arange(len(a)))


def recomputed(model, batch):
    return F.cross_entropy(checkpoint(model, batch[0], use_reentrant=False), batch[1])


def penalised(model, batch):
    """Summed over the batch before differentiating, so that the penalty does not depend on the pieces."""
    x = batch[0].clone().requires_grad_()
    logits = model(x)
    (slope,) = torch.autograd.grad(logits.sin().sum(), x, create_graph=True)
    return F.cross_entropy(logits, batch[1]) + slope.square().sum(1).mean()


def two_norms():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        middle = nn.Linear(8, 8)
    return make_model(nn.BatchNorm1d(8), nn.Tanh(), middle, nn.BatchNorm1d(8, momentum=None, affine=False))


# Batches of 7, 7 and 2: the pieces are unequal, and in the last batch one of three ranks has none.
RECIPES = {
    "global": (Towers, global_form, contrastive),
    "local": (Towers, local_form, contrastive),
    "batchnorm": (two_norms, loss_of, loss_of),
    "checkpointed": (two_norms, recomputed, recomputed),
    "penalty": (two_norms, penalised, penalised),
}


def train_all(world, models, strategy):
    weights = {}
    for name, model in copy.deepcopy(models).items():
        model = abreast.sync_batchnorm(model)
        trainer = abreast.Trainer(model, make_sgd(model, 0.01), RECIPES[name][1], strategy=strategy, progress=False)
        trainer.fit(make_loader(16, 7), epochs=2)
        weights[name] = model.state_dict()
    return weights


@pytest.mark.parametrize(("transport", "size"), [("shm", 2), ("shm", 3), ("gloo", 3), ("threads", 3)])
def test_gathers_and_sync_batchnorm_train_like_the_plain_loop(transport, size):
    models = {name: make() for name, (make, _, _) in RECIPES.items()}
    results = launch(train_all, models, STRATEGIES[transport], size=size, transport=transport)
    for name, model in models.items():
        plain_loop(model, make_sgd(model, 0.01), make_loader(16, 7), epochs=2, loss=RECIPES[name][2])
        for weights in results:
            assert_same_weights(weights[name], model)


def test_a_model_converted_in_the_caller_trains_on_workers_even_if_a_piece_is_left_out():
    """The piece that is left out still counts in the statistics, and so has a gradient through them."""

    def step(model, batch):
        loss = loss_of(model, batch)
        return None if abreast.position().piece == 1 else loss

    def first_half(model, batch):
        return F.cross_entropy(model(batch[0])[:4], batch[1][:4])

    model, plain = abreast.sync_batchnorm(two_norms()), two_norms()
    abreast.Trainer(model, make_sgd(model), step, devices=2, progress=False).fit(make_loader(16, 8), epochs=1)
    plain_loop(plain, make_sgd(plain), make_loader(16, 8), loss=first_half)
    assert_same_weights(model, plain)


def test_evaluation_through_a_gather_leaves_out_the_idle_rank():
    model, batch = Towers().eval(), make_data(2).tensors
    trainer = abreast.Trainer(model, step=global_form, devices=3, progress=False)
    assert trainer.evaluate([batch])["loss"] == pytest.approx(contrastive(model, batch).item(), abs=1e-12)


@pytest.mark.parametrize("form", [global_form, local_form])
def test_shards_of_4_and_2_give_the_gradient_of_the_encoder_and_the_temperature(form):
    model, (x, _) = Towers(), make_data(6).tensors

    def work(world, model):
        abreast.sync_batchnorm(model)
        offset, size = [(0, 4), (4, 2)][world.rank]
        abreast.output.here.position = abreast.output.Position(0, 0, True, world.rank, offset, size)
        (form(model, [x[offset : offset + size]]) * size / 6).backward()
        return world.all_reduce([parameter.grad for parameter in model.parameters()])

    results = launch(work, model)
    contrastive(model, [x]).backward()
    assert_close(results[0], [parameter.grad for parameter in model.parameters()], rtol=0, atol=1e-12)


class Activated(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).tanh()


LAYERS = {
    "1d": (lambda: nn.BatchNorm1d(3), (3,)),
    "sequences": (lambda: nn.BatchNorm1d(3, momentum=None), (3, 2)),
    "2d without running statistics": (lambda: nn.BatchNorm2d(3, track_running_stats=False).eval(), (3, 2, 2)),
    "3d": (lambda: nn.BatchNorm3d(3, affine=False, eps=0.1), (3, 1, 2, 2)),
    "frozen": (lambda: nn.BatchNorm1d(3).eval(), (3,)),
    "a subclass": (lambda: Activated(3), (3, 2, 2)),
    "lazy": (nn.LazyBatchNorm1d, (3,)),
    "torch's own": (lambda: nn.SyncBatchNorm(3), (3, 2)),
}


def through(layer, x, weights):
    x = x.clone().requires_grad_()
    y = layer(x) + layer(x.sin())  # twice before one backward
    (y * weights).sum().backward()
    return y.detach(), x.grad, [parameter.grad for parameter in layer.parameters()], dict(layer.named_buffers())


def test_sync_batchnorm_is_exact_with_unequal_and_empty_pieces():
    def inputs(shape):
        generator = torch.Generator().manual_seed(0)
        return torch.randn(2, 5, *shape, generator=generator, dtype=torch.float64) + 100

    def work(world):
        results = {}
        for name, (make, shape) in LAYERS.items():
            x, weights = (values.split([4, 0, 1])[world.rank] for values in inputs(shape))
            y, slope, gradients, buffers = through(abreast.sync_batchnorm(make().double()), x, weights)
            results[name] = world.all_gather(y), world.all_gather(slope), world.all_reduce(gradients), buffers
        alone = error_of(abreast.sync_batchnorm(nn.BatchNorm1d(3)), torch.ones(world.rank // 2, 3), kind=ValueError)
        half = abreast.sync_batchnorm(nn.BatchNorm1d(1))(torch.tensor([[300.0], [-300.0]], dtype=torch.float16))
        return results, alone, half

    for results, alone, half in launch(work, size=3):
        assert "drop_last" in alone
        assert_close(half, torch.tensor([[1.0], [-1.0]], dtype=torch.float16))
        for name, (make, shape) in LAYERS.items():
            plain = nn.BatchNorm1d(3) if name == "torch's own" else make()  # torch's refuses the CPU in a process group
            assert_close(results[name], through(plain.double(), *inputs(shape)), rtol=0, atol=1e-9)


def test_sync_batchnorm_keeps_the_model_its_keys_and_its_parameters():
    model, (x, _) = two_norms(), make_data(6).tensors
    plain, parameters = copy.deepcopy(model), list(model.parameters())
    assert abreast.sync_batchnorm(abreast.sync_batchnorm({"a": model, "b": model})["a"]) is model
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert isinstance(model[1], nn.BatchNorm1d) and list(model.state_dict()) == list(plain.state_dict())
    twin = pickle.loads(pickle.dumps(model))
    assert type(twin[1]) is type(model[1]) is not nn.BatchNorm1d
    assert twin(x).equal(plain(x))


def test_sync_batchnorm_refuses_what_it_could_not_synchronise():
    class Own(nn.BatchNorm1d):
        def forward(self, x):
            return F.batch_norm(x, None, None, training=True)

    model = nn.Sequential(nn.BatchNorm1d(2), Own(2))
    with pytest.raises(TypeError, match=r"'1': Own\.forward"):
        abreast.sync_batchnorm(model)
    assert type(model[0]) is nn.BatchNorm1d
    with pytest.raises(TypeError, match="not a list"):
        abreast.sync_batchnorm([model])


@pytest.mark.backend
def test_collectives_in_compiled_code_give_the_plain_loop_and_compile_once():
    def work(world, model):
        from torch._dynamo.utils import counters

        model = abreast.sync_batchnorm(model)

        def step(model, batch):
            abreast.world().split([[0, 1]]).barrier()
            abreast.world().all_gather_object(batch[1])
            return global_form(model, batch) + 0 * abreast.world().all_reduce(batch[0].sum())

        compiled, counts = torch.compile(step, backend="aot_eager"), []
        engine = abreast.Engine(model, make_sgd(model), compiled)
        for batch in engine.batches(DataLoader(make_data(40), batch_size=8)):
            engine.update(batch)
            counts.append(counters["frames"]["total"])
        return model.state_dict(), counts

    model = Towers()
    weights, counts = launch(work, model)[0]
    plain_loop(model, make_sgd(model), make_loader(40, 8), loss=contrastive)
    assert_same_weights(weights, model)
    assert counts[-1] == counts[1] > 0
