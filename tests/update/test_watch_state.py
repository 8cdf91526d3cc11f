"""What `fit` warns of besides the loss: carried state, gradient hooks, generators and writes to weights."""

import contextlib
import functools
import random
import sys
import types
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast.errors import AbreastWarning
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd, plain_loop
from tests.strategies.together import Together

together = Together(devices=2)


@pytest.fixture(autouse=True)
def nothing_is_compiled():
    """Once a process has compiled something, fewer reads of an attribute can be seen."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


def said_by(step=loss_of, model=None, data=None, micro_batch_size=4, **options):
    """The warnings of an Engine over four batches of 8."""
    model = make_model() if model is None else model
    engine = abreast.Engine(model, make_sgd(model), step, micro_batch_size=micro_batch_size, seed=0, **options)
    engine.world.member.warned.clear()
    with warnings.catch_warnings(record=True) as caught, contextlib.closing(engine):
        warnings.simplefilter("always", AbreastWarning)
        for batch in engine.batches(make_loader(32) if data is None else data):
            engine.update(batch)
    return [str(each.message) for each in caught if each.category is AbreastWarning]


def assert_one(said, *words):
    assert len(said) == 1 and all(word in said[0] for word in words), said


def assert_plain_and_silent(step=loss_of, prepare=lambda model: None):
    model, expected = make_model(), make_model()
    prepare(model), prepare(expected)
    plain_loop(expected, make_sgd(expected), make_loader(32), loss=step)
    assert said_by(step, model) == []
    assert_same_weights(model, expected)


# State


def recurrent(model, batch):
    hidden = model[0](batch[0] + getattr(model, "hidden", (torch.zeros_like(batch[0]),))[0])
    model.hidden = (hidden[:, :5].detach(), None)
    return F.cross_entropy(model[1:](hidden), batch[1])


def test_state_in_an_attribute_gets_a_warning_that_names_it():
    assert_one(said_by(recurrent), "model.hidden[0]", "position().offset")


def test_state_is_found_in_a_closure_a_step_object_and_a_dict():
    baseline, kept = torch.zeros(()), {"mean": torch.zeros(5)}

    def in_closure(model, batch):
        nonlocal baseline
        baseline = 0.9 * baseline + 0.1 * batch[0].mean()
        return loss_of(model, (batch[0] - baseline, batch[1]))

    def in_place(model, batch):
        kept["mean"].mul_(0.9).add_(batch[0].mean(0).float())
        return loss_of(model, (batch[0] - kept["mean"], batch[1]))

    class Step:
        last = None

        def __call__(self, model, batch):
            x = batch[0] if self.last is None else torch.cat([self.last[:, :2], batch[0][:, 2:]], 1)
            self.last = batch[0]
            return loss_of(model, (x, batch[1]))

    assert_one(said_by(in_closure), "reads baseline")
    assert_one(said_by(in_place), "reads kept['mean']")
    assert_one(said_by(Step()), "reads step.last")
    assert type(baseline) is type(kept["mean"]) is torch.Tensor


@pytest.mark.parametrize(("start", "move"), [(0, lambda x: x + 1), (1.0, lambda x: 0.99 * x)])
def test_a_number_that_counts_calls_gets_a_warning_and_one_that_follows_the_position_gets_none(start, move):
    def said(update):
        model = make_model()
        model[0].number = start

        def step(model, batch):
            model[0].number = update(model[0].number)
            return loss_of(model, batch)

        return said_by(step, model)

    assert_one(said(move), "model.0.number", "position().step")
    assert said(lambda _: move(abreast.position().step)) == said(lambda _: abreast.position().piece + 1) == []


def in_function(move):
    def step(model, batch):
        def function(logits, labels):
            model[0].number = move(model[0].number)
            return F.cross_entropy(logits * (1 + model[0].number), labels)

        return abreast.BatchLoss(function, model(batch[0]), batch[1])

    model = make_model()
    model[0].number = 0
    return step, model


def test_a_number_that_a_batch_loss_moves_gets_a_warning_if_a_checkpoint_would_lack_it(tmp_path):
    def said(move, folder, saves=False):
        step, model = in_function(move)
        saver = types.SimpleNamespace(state_dict=lambda: {"at": model[0].number}, load_state_dict=print)
        options = {"run_dir": folder and tmp_path / folder, "stateful": {"pointer": saver} if saves else None}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", AbreastWarning)
            trainer = abreast.Trainer(model, make_sgd(model), step, devices=1, micro_batch_size=4, **options)
            trainer.fit(make_loader(32))
        assert type(model[0].number) is int
        return [str(each.message) for each in caught if each.category is AbreastWarning]

    assert_one(said(lambda at: (at + 8) % 12, "lost"), "model.0.number", "buffer", "stateful=")
    assert said(lambda at: at + 8, None) == said(lambda at: at + 8, "saved", saves=True) == []
    assert said(lambda _: abreast.position().step + 1, "computed") == []


def stored_and_read_in_one_call(model, batch):
    model.features = model[0](batch[0])
    model.attention = model.features.detach().softmax(1)
    return F.cross_entropy(model[1:](model.features), batch[1]) + model.features.square().mean()


def cache_that_is_the_same(model, batch):
    if not hasattr(model, "table") or len(model.table) < len(batch[0]):
        model.table = torch.arange(5.0).expand(len(batch[0]), 5).clone()
    model.table = model.table.clone()
    return loss_of(model, (batch[0] + model.table[: len(batch[0])], batch[1]))


def scratch_memory(model, batch):
    scratch = vars(model).setdefault("scratch", torch.empty(8, 5, dtype=torch.float64))
    scratch[: len(batch[0])].copy_(batch[0])
    return loss_of(model, (scratch[: len(batch[0])].clone(), batch[1]))


def total_for_the_log(model, batch):
    loss = loss_of(model, batch)
    vars(model).setdefault("total", torch.zeros_like(loss)).add_(loss.detach())
    vars(model).setdefault("losses", []).append(loss.detach())
    return loss


def clamps_a_weight(model, batch):
    model[0].weight.data.clamp_(-0.2, 0.2)
    return loss_of(model, batch)


@pytest.mark.parametrize(
    "step", [stored_and_read_in_one_call, cache_that_is_the_same, scratch_memory, total_for_the_log, clamps_a_weight]
)
def test_what_does_not_pass_from_piece_to_piece_gets_no_warning(step):
    assert_plain_and_silent(step)


def test_a_metric_inside_the_model_gets_no_warning():
    torchmetrics = pytest.importorskip("torchmetrics")

    def step(models, batch):
        models["error"](batch[0][:, 0], batch[0][:, 1])
        return loss_of(models["net"], batch)

    assert said_by(step, nn.ModuleDict({"net": make_model(), "error": torchmetrics.MeanSquaredError()})) == []


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weight_norm_gets_no_warning():
    assert_plain_and_silent(prepare=lambda model: nn.utils.weight_norm(model[0]))


def test_a_step_that_writes_to_a_trained_weight_gets_a_warning():
    def step(model, batch):
        model[0].weight.data.mul_(0.99)
        return loss_of(model, batch)

    assert_one(said_by(step), "'0.weight'", "on_step_end")


# Hooks


def hooked(hook, accumulated=False):
    def prepare(model):
        for parameter in model.parameters():
            (parameter.register_post_accumulate_grad_hook if accumulated else parameter.register_hook)(hook)
        return model

    return prepare


def clip_norm(parameter):
    parameter.grad.mul_(0.01 / parameter.grad.norm())


@pytest.mark.parametrize(
    "prepare",
    [
        hooked(lambda g: torch.minimum(g, torch.tensor(0.01))),
        hooked(lambda g: g.clamp(-100, 100)),  # the batch's gradient may reach a limit that no piece's does
        hooked(lambda g: g / g.norm()),
        hooked(torch.sign),
        hooked(torch.tanh),
        hooked(lambda g: g + 0.01),
        hooked(clip_norm, accumulated=True),
        hooked(lambda p: setattr(p, "grad", p.grad / 2), accumulated=True),
    ],
)
def test_a_hook_whose_result_depends_on_the_cut_gets_a_warning(prepare):
    assert_one(said_by(model=prepare(make_model())), "hook", "`clip=`")


def mask_in_place(parameter):
    parameter.grad[0] = 0


@pytest.mark.parametrize(
    "prepare",
    [
        hooked(lambda g: print(g.clamp(max=1).norm())),
        hooked(lambda g: -0.3 * g),
        hooked(lambda g: g * torch.linspace(0, 1, g.shape[-1])),
        hooked(lambda g: g - g.mean(-1, keepdim=True)),
        hooked(lambda g: g.mean().expand_as(g).clone()),
        hooked(torch.nan_to_num),
        hooked(mask_in_place, accumulated=True),
    ],
)
def test_a_linear_hook_gets_no_warning(prepare):
    assert_plain_and_silent(prepare=prepare)


def test_hooks_under_fp16_are_judged_as_in_fp32():
    def said(hook):
        options = {"precision": abreast.Precision("O2", loss_scale=128), "data": make_loader(32, dtype=torch.float32)}
        return said_by(model=hooked(hook)(make_model(dtype=torch.float32)), **options)

    assert said(lambda g: g * 0.3) == []
    assert_one(said(lambda g: g / g.norm()), "`clip=`")


def test_neither_the_step_nor_a_hook_is_called_more_often_and_later_steps_are_not_watched():
    calls, model = [], make_model()

    def hook(gradient):
        calls.append(("hook", sys._getframe(1).f_code.co_filename))

    def step(model, batch):
        calls.append(("step", sys._getframe(1).f_code.co_filename))
        return loss_of(model, batch)

    model[0].weight.register_hook(hook)
    said_by(step, model)
    assert [what for what, _ in calls] == ["step", "hook"] * 8
    assert [caller.endswith(("watcher.py", "averages.py", "hooks.py")) for _, caller in calls] == [True] * 12 + [
        False
    ] * 4
    assert list(model[0].weight._backward_hooks.values()) == [hook]


# Generators

GENERATORS = {
    "torch": (lambda: torch.Generator(), lambda g: torch.rand(700, generator=g)[0].item(), torch.Generator.manual_seed),
    "python": (lambda: random.Random(0), lambda g: g.random(), random.Random.seed),
    "RandomState": (lambda: np.random.RandomState(0), lambda g: g.rand(700)[0], np.random.RandomState.seed),
    "numpy": (
        lambda: np.random.default_rng(0),
        lambda g: g.random(),
        lambda g, seed: setattr(g.bit_generator, "state", np.random.PCG64(seed).state),
    ),
}


@pytest.mark.parametrize("kind", GENERATORS)
def test_a_private_generator_gets_a_warning_unless_the_step_seeds_it(kind):
    make, draw, seed = GENERATORS[kind]

    def said(seeds, draws=True):
        noise = types.SimpleNamespace(generator=make())

        def step(model, batch):
            if seeds:
                seed(noise.generator, 10 * abreast.position().step + abreast.position().piece)
            return loss_of(model, (batch[0] + (draw(noise.generator) if draws else 0), batch[1]))

        return said_by(step)

    assert_one(said(seeds=False), "noise.generator", "position()")
    assert said(seeds=True) == said(seeds=False, draws=False) == []


def noisy(model, batch, generator=torch.default_generator):
    return loss_of(model, (batch[0] + torch.rand(5, generator=generator), batch[1]))


def test_the_global_generators_get_no_warning_with_a_micro_batch_size():
    assert said_by(noisy) == []


# Compiled models


class Cell(nn.Module):
    def __init__(self, carries):
        super().__init__()
        self.layers, self.mix, self.carries = make_model(), nn.Linear(3, 3).double(), carries
        self.hidden = torch.zeros(4, 3, dtype=torch.float64)

    def forward(self, x, labels):
        logits = self.layers(x) + self.mix(self.hidden)
        self.last = logits.detach()
        if self.carries:
            self.hidden = logits.detach()
        return F.cross_entropy(logits, labels)


def test_a_compiled_model_is_compiled_once_and_still_watched():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    options = {"compile": {"backend": backend, "fullgraph": True}}
    assert said_by(lambda model, batch: model(*batch), Cell(False), **options) == []
    assert len(graphs) == 1
    masked = [(x, y.masked_fill(torch.arange(8) < 2, -100)) for x, y in make_loader(32)]
    assert_one(said_by(lambda model, batch: model(*batch), Cell(False), masked, **options), "divides by 2, 4")
    assert_one(said_by(lambda model, batch: model(*batch), Cell(True), **options), "model.hidden")


# Several processes


def assert_one_on_rank_0(said, *words):
    main, other = abreast.world().all_gather_object(said)  # so that both ranks fail together
    assert_one(main, *words)
    assert other == []


@together
def test_ranks_with_one_piece_each_compare_their_normalisers(folder):
    masked = [(x, y.masked_fill(torch.arange(8) > 5, -100)) for x, y in make_loader(32)]

    def penalised(model, batch):
        loss = loss_of(model, batch) + model[0](batch[0]).square().sum() / (batch[1] >= 0).sum()
        return abreast.Output(loss, weight=(batch[1] >= 0).sum())

    for strategy in ("ddp", "fsdp"):
        options = {"data": masked, "micro_batch_size": None, "strategy": strategy}
        assert_one_on_rank_0(said_by(**options), "divides by 4, 2 in pieces of 4, 4")
        assert said_by(penalised, **options) == []
        assert_one_on_rank_0(said_by(lambda model, batch: model(batch[0]).sum(), **options), "a sum over")


@together
def test_what_only_another_rank_sees_is_reported(folder):
    def step(model, batch):
        return (recurrent if abreast.position().piece == 1 else loss_of)(model, batch)

    assert_one_on_rank_0(said_by(step), "model.hidden")
    assert_one_on_rank_0(said_by(model=hooked(clip_norm, accumulated=True)(make_model())), "`clip=`")


@together
def test_a_cache_that_each_rank_fills_from_its_own_data_gets_a_warning(folder):
    def step(model, batch):
        return loss_of(model, (batch[0] - vars(model).setdefault("centre", batch[0].mean(0)), batch[1]))

    assert_one_on_rank_0(said_by(step), "model.centre")
    assert said_by(cache_that_is_the_same) == []


@together
def test_draws_in_the_step_get_the_warning_that_dropout_gets(folder):
    assert_one_on_rank_0(said_by(noisy, micro_batch_size=None), "The step draws", "micro_batch_size")
    assert_one_on_rank_0(said_by(noisy, make_model(nn.Dropout()), micro_batch_size=None), "The layer")
    assert said_by(noisy) == said_by(micro_batch_size=None) == []


@together
def test_a_dropout_that_has_not_run_is_not_said_to_draw(folder):
    def said(names):
        model = nn.ModuleDict({"drop": nn.Dropout(), "net": make_model()})
        step = lambda model, batch: loss_of(nn.Sequential(*(model[name] for name in names)), batch)  # noqa: E731
        return said_by(step, model, micro_batch_size=None)

    assert_one_on_rank_0(said(["net"]), "'drop' draws random numbers if the step runs it")
    assert_one_on_rank_0(said(["drop", "net"]), "'drop' draws random numbers, and")


@together
def test_a_layer_that_only_a_batch_loss_runs_gets_no_warning(folder):
    def said(layer, in_step=lambda model, x: x):
        def step(model, batch):
            logits = model["net"](in_step(model, batch[0]))
            return abreast.BatchLoss(lambda x, y: F.cross_entropy(model["late"](x), y), logits, batch[1])

        model = nn.ModuleDict({"net": make_model(), "late": layer(3), "early": layer(5)}).double()
        return said_by(step, model, micro_batch_size=None)

    untracked = functools.partial(nn.BatchNorm1d, track_running_stats=False)
    for layer in (nn.BatchNorm1d, untracked):
        assert said(layer) == []
        assert_one_on_rank_0(said(layer, lambda model, x: model["early"](x)), "'early' mixes")
    assert said(lambda _: nn.Dropout()) == []
    assert_one_on_rank_0(said(lambda _: nn.Dropout(), lambda model, x: model["early"](x)), "The layer", "draws")
    assert_one_on_rank_0(said(lambda _: nn.Dropout(), lambda model, x: x + random.random()), "The step draws")


@together
def test_a_number_that_a_batch_loss_moves_gets_a_warning_on_several_processes(folder):
    assert_one_on_rank_0(said_by(*in_function(lambda at: at + 8)), "model.0.number", "stateful=")


@together
def test_a_gather_is_right_in_one_round_and_points_to_batch_loss_in_several(folder):
    def step(model, batch):
        return abreast.world().all_gather(model(batch[0])).square().sum()

    assert said_by(step, micro_batch_size=None) == []
    assert_one_on_rank_0(said_by(step, micro_batch_size=2), "several rounds", "BatchLoss")


def test_a_teacher_outside_the_model_that_moves_with_each_piece():
    teacher = make_model(seed=1).requires_grad_(False)

    def step(model, batch):
        teacher[0].weight.lerp_(model[0].weight.detach(), 0.1)
        return loss_of(model, batch) + F.mse_loss(model(batch[0]), teacher(batch[0]))

    assert_one(said_by(step), "Sequential.0.weight", "dict of modules")
    assert not said_by(lambda model, batch: F.mse_loss(model(batch[0]), teacher(batch[0])))


def test_a_nan_and_a_clock_in_attributes_are_no_counters():
    ticks = iter(np.random.default_rng(0).random(100).cumsum().tolist())

    def step(model, batch):
        model.began = 1.8e9 + next(ticks)
        return loss_of(model, batch)

    model = make_model()
    model.best, model.began = float("nan"), 1.8e9
    assert not said_by(step, model)
