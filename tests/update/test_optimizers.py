"""Clipping, SAM, closures, several optimizers, schedules, decay and averaging, each against plain PyTorch."""

import copy
import gc
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler, swa_utils

import abreast
from abreast import optim
from abreast.errors import AbreastWarning, SetupError
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd, plain_loop
from tests.support.training import Records, each_layout, few_layouts, fit


def clip_adaptively(parameters):
    for parameter in parameters:
        for weight, gradient in zip(torch.atleast_2d(parameter.data), torch.atleast_2d(parameter.grad), strict=True):
            allowed = 0.05 * max(weight.norm().item(), 1e-3)
            if gradient.norm() > allowed:
                gradient *= allowed / gradient.norm()


def keep_signs(parameters):
    for parameter in parameters:
        parameter.grad.tanh_()


CLIPS = {
    "norm": (0.2, lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.2)),
    "largest": (optim.ClipNorm(0.05, order=math.inf), lambda ps: nn.utils.clip_grad_norm_(ps, 0.05, math.inf)),
    "value": (optim.ClipValue(0.02), lambda parameters: nn.utils.clip_grad_value_(parameters, 0.02)),
    "adaptive": (optim.ClipAdaptive(0.05), clip_adaptively),
    "own": (keep_signs, keep_signs),
}


@few_layouts
@pytest.mark.parametrize("kind", CLIPS)
def test_clipping(layout, kind):
    ours, by_hand = CLIPS[kind]
    model, expected = make_model(), make_model()
    optimizer = make_sgd(expected)
    optimizer.register_step_pre_hook(lambda *_: by_hand(list(expected.parameters())) and None)
    plain_loop(expected, optimizer, make_loader(), 2)
    fit(model, layout=layout, clip=ours)
    assert_same_weights(model, expected)


def sam_by_hand(model, optimizer, batches, rho, adaptive=False, clip=None, scheduler=None):
    for batch in batches:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        start = copy.deepcopy(model.state_dict())
        sizes = [p.detach().abs() if adaptive else 1 for p in model.parameters()]
        norm = torch.cat([(size * p.grad).flatten() for size, p in zip(sizes, model.parameters(), strict=True)]).norm()
        for size, parameter in zip(sizes, model.parameters(), strict=True):
            parameter.data += rho * size**2 * parameter.grad / norm
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        model.load_state_dict(start)
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        if scheduler:
            scheduler.step()


@each_layout
@pytest.mark.parametrize("adaptive", [False, True])
def test_sam_with_clipping(layout, adaptive):
    model, expected = make_model(), make_model()
    sam_by_hand(expected, make_sgd(expected), [*make_loader()] * 2, 0.5, adaptive, clip=0.3)
    fit(model, optim.SAM(make_sgd(model), rho=0.5, adaptive=adaptive), layout=layout, clip=0.3)
    assert_same_weights(model, expected)


def test_sam_moves_batchnorm_once_and_works_by_itself():
    model, expected, plain = make_model(nn.BatchNorm1d(8)), make_model(nn.BatchNorm1d(8)), make_model(nn.BatchNorm1d(8))
    sam_by_hand(expected, make_sgd(expected), make_loader(), 0.05)
    fit(model, optim.SAM(make_sgd(model)), epochs=1)
    assert_same_weights(model, expected)
    sam = optim.SAM(make_sgd(plain))
    for batch in make_loader():
        sam.step(lambda batch=batch: (sam.zero_grad(), loss_of(plain, batch).backward()))
    assert_same_weights(dict(plain.named_parameters()), dict(expected.named_parameters()))


def test_both_passes_of_sam_see_the_same_random_numbers():
    model, expected = make_model(nn.Dropout(0.5)), make_model(nn.Dropout(0.5))
    fit(model, optim.SAM(make_sgd(model), rho=0), layout=(2, 3))
    fit(expected, layout=(1, 3))
    assert_same_weights(model, expected)


def test_sam_holds_one_extra_copy_of_the_weights():
    model, copies = make_model(nn.Linear(8, 1231), nn.Linear(1231, 8)), []

    def step(model, batch):
        gc.collect()
        tensors = [thing for thing in gc.get_objects() if type(thing) is torch.Tensor and thing.shape == (1231, 8)]
        copies.append(len({tensor.data_ptr() for tensor in tensors} - {model[1].weight.data_ptr()}))
        return loss_of(model, batch)

    fit(model, optim.SAM(make_sgd(model, momentum=0)), step, steps=2)
    assert copies == [0, 1, 0, 1]


def test_sam_under_fp16_follows_sam_by_hand():
    model, expected = make_model(dtype=torch.float32), make_model(dtype=torch.float32)
    data = make_loader(dtype=torch.float32)
    sam_by_hand(expected, make_sgd(expected), data, 0.5, clip=0.3)
    precision = abreast.Precision("fp16", loss_scale=1024)
    fit(model, optim.SAM(make_sgd(model), 0.5), layout=(2, 3), data=data, epochs=1, clip=0.3, precision=precision)
    assert_same_weights(model, expected, 2 * torch.finfo(torch.float16).eps)


@few_layouts
@pytest.mark.parametrize("in_second_pass", [False, True])
@pytest.mark.parametrize("wrap", [lambda m: optim.SAM(make_sgd(m)), lambda m: torch.optim.LBFGS(m.parameters())])
@pytest.mark.filterwarnings("ignore:Step 1")
def test_overflow_in_any_pass_restores_the_weights_bit_for_bit(layout, in_second_pass, wrap):
    model = make_model(nn.BatchNorm1d(8), dtype=torch.float32)
    start = copy.deepcopy(model.state_dict())

    def step(model, batch):
        moved = not torch.equal(model[0].weight, start["0.weight"])
        return loss_of(model, batch) / 64 * (math.inf if moved == in_second_pass else 1)

    optimizer = wrap(model)
    fit(model, optimizer, step, layout, make_loader(dtype=torch.float32), steps=1, precision="fp16")
    assert_same_weights(model, start, 0)
    assert not optimizer.state


@pytest.mark.parametrize("scheduled", ["wrapper", "inner"])
def test_sam_follows_a_warm_up_from_0_before_and_after_a_resume(scheduled, tmp_path):
    def warm_up(optimizer):
        return lr_scheduler.LambdaLR(optimizer, lambda done: done / 10)

    def run(steps, devices):
        model = make_model()
        sam = optim.SAM(make_sgd(model))
        scheduler = warm_up(sam if scheduled == "wrapper" else sam.optimizer)
        trainer = abreast.Trainer(
            model, sam, loss_of, scheduler=scheduler, devices=devices, run_dir=tmp_path, progress=False
        )
        trainer.fit(make_loader(), steps=steps, resume=True)
        return model

    expected = make_model()
    optimizer = make_sgd(expected)
    sam_by_hand(expected, optimizer, [*make_loader()] * 2, 0.05, scheduler=warm_up(optimizer))
    run(4, 1)
    assert_same_weights(run(10, 2), expected)


@each_layout
def test_lbfgs(layout):
    def build():
        model = make_model()
        return model, torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    expected, optimizer = build()
    for batch in make_loader(37, 20):

        def closure(batch=batch):
            optimizer.zero_grad()
            (loss := loss_of(expected, batch)).backward()
            return loss

        optimizer.step(closure)
    model, optimizer = build()
    trainer = fit(model, optimizer, layout=layout, data=make_loader(37, 20), steps=1)
    trainer.fit(make_loader(37, 20), steps=2)
    assert_same_weights(model, expected)


def critic_loss(nets, batch):
    real = batch[0][:, :3].clone().requires_grad_()
    score = nets["critic"](F.pad(real, (0, 2))).sum(1)
    (slope,) = torch.autograd.grad(score.sum(), real, create_graph=True)
    return -generator_loss(nets, batch) - score.mean() + (slope.norm(dim=1) - 1).square().mean()


def generator_loss(nets, batch):
    return -nets["critic"](F.pad(nets["generator"](batch[0]), (0, 2))).sum(1).mean()


@each_layout
def test_a_gan_with_a_gradient_penalty_and_two_critic_updates_per_generator_update(layout):
    def build():
        nets = {"critic": make_model(seed=1), "generator": make_model(seed=2)}
        optimizers = {name: make_sgd(net, lr=0.02) for name, net in nets.items()}
        return nets, optimizers, {"generator": lr_scheduler.StepLR(optimizers["generator"], 1, 0.8)}

    expected, optimizers, schedulers = build()
    for number, batch in enumerate([*make_loader()] * 2, 1):
        plain_loop(
            expected["critic"], optimizers["critic"], [batch], 1, lambda _, b: critic_loss(expected, b), clip=0.5
        )
        if number % 2 == 0:
            plain_loop(expected, optimizers["generator"], [batch], 1, generator_loss, schedulers["generator"])
    nets, optimizers, schedulers = build()
    steps = {"critic": critic_loss, "generator": generator_loss}
    row = fit(
        nets, optimizers, steps, layout, scheduler=schedulers, every={"generator": 2}, clip={"critic": 0.5}
    ).history[-1]
    assert_same_weights(nn.ModuleDict(nets), nn.ModuleDict(expected))
    assert row["loss"] == row["critic/loss"] + row["generator/loss"]


@each_layout
def test_one_loss_drives_two_optimizers_with_one_backward_pass(layout):
    def build():
        model = make_model()
        return model, {"first": torch.optim.Adam(model[0].parameters()), "rest": make_sgd(model[2])}

    def backward(loss, name, last):
        loss.backward()

    expected, optimizers = build()
    for batch in [*make_loader()] * 2:
        expected.zero_grad()
        loss_of(expected, batch).backward()
        nn.utils.clip_grad_norm_(expected[2].parameters(), 0.1)
        for optimizer in optimizers.values():
            optimizer.step()
    model, optimizers = build()
    fit(model, optimizers, layout=layout, clip={"rest": 0.1}, backward=backward)
    assert_same_weights(model, expected)


def test_the_users_backward_is_told_the_optimizer_and_the_last_piece():
    calls = []

    def backward(loss, name, last):
        calls.append((name, last))
        (loss / 2).backward(retain_graph=True)
        (loss / 2).backward()

    model, expected = make_model(), make_model()
    fit(model, {"only": make_sgd(model)}, {"only": loss_of}, (1, 4), steps=1, backward=backward)
    plain_loop(expected, make_sgd(expected), list(make_loader())[:1])
    assert calls == [("only", False), ("only", True)]
    assert_same_weights(model, expected)


@few_layouts
@pytest.mark.parametrize("kind", ["epoch", "metric"])
@pytest.mark.filterwarnings("error::UserWarning")
def test_schedules_per_epoch_and_on_a_metric(layout, kind):
    def build():
        model = make_model()
        optimizer = make_sgd(model)
        plateau = lr_scheduler.ReduceLROnPlateau
        scheduler = (
            lr_scheduler.StepLR(optimizer, 1) if kind == "epoch" else plateau(optimizer, patience=0, threshold=0.5)
        )
        return model, optimizer, scheduler

    expected, optimizer, scheduler = build()
    val = make_loader(11)
    for _ in range(3):
        plain_loop(expected, optimizer, make_loader())
        scheduler.step(*[] if kind == "epoch" else [loss_of(expected, val.dataset.tensors).item()])
    model, ours, scheduler = build()
    wrap = optim.PerEpoch if kind == "epoch" else optim.OnMetric
    fit(model, ours, layout=layout, val=val, epochs=3, scheduler=wrap(scheduler))
    assert_same_weights(model, expected)
    assert ours.param_groups[0]["lr"] == optimizer.param_groups[0]["lr"] < 0.01


@few_layouts
def test_decoupled_decay_makes_adam_adamw_and_spares_frozen_weights(layout):
    def groups(model, key):
        model[2].bias.requires_grad_(False)
        return [{"params": model[0].parameters(), key: 0.5}, {"params": model[2].parameters()}]

    model, expected = make_model(), make_model()
    plain_loop(
        expected, torch.optim.AdamW(groups(expected, "weight_decay"), lr=0.01, weight_decay=0.1), make_loader(), 2
    )
    fit(model, optim.DecoupledDecay(torch.optim.Adam(groups(model, "decoupled_decay"), lr=0.01), 0.1), layout=layout)
    assert_same_weights(model, expected)
    assert torch.equal(model[2].bias, make_model()[2].bias)


@few_layouts
def test_evaluation_uses_the_moving_average(layout):
    model, expected, average, data = make_model(), make_model(), optim.EMA(0.8), make_loader()
    averaged = swa_utils.AveragedModel(expected, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.8))
    optimizer = make_sgd(expected)
    optimizer.register_step_post_hook(lambda *_: averaged.update_parameters(expected))
    plain_loop(expected, optimizer, data, 2)
    trainer = fit(model, layout=layout, val=data, average=average)
    assert_same_weights(model, expected)
    assert_same_weights(average.weights(), averaged.module)
    loss = pytest.approx(loss_of(averaged, data.dataset.tensors).item(), abs=1e-9)
    assert trainer.history[-1]["val_loss"] == loss
    assert trainer.evaluate(data)["loss"] == loss


def hungry(limit, rank):
    def step(model, batch):
        loss = loss_of(model, batch)
        if len(batch[1]) > limit and abreast.world().rank == rank:
            raise torch.OutOfMemoryError("out of memory")
        return abreast.Output(loss, preds=model(batch[0]), target=batch[1])

    return step


@pytest.mark.parametrize("devices", [1, 2])
def test_when_memory_runs_out_on_one_rank_all_halve_the_piece(devices, tmp_path):
    model, expected, records, data = make_model(), make_model(), Records(), make_loader(37, 16)
    plain_loop(expected, make_sgd(expected), data, 2)
    options = {"metrics": {"n": lambda preds, target: len(target)}, "callbacks": [records], "run_dir": tmp_path}
    with pytest.warns(AbreastWarning, match="settled on 2"):
        trainer = fit(model, None, hungry(3, devices - 1), (devices, "auto"), data, **options)
    assert_same_weights(model, expected)
    assert trainer.history["n"] == [37, 37]
    assert "now 2" in records.events("micro_batch_size")[-1]
    sizes = []
    resumed = abreast.Trainer(
        model,
        make_sgd(model),
        lambda m, b: sizes.append(len(b[1])) or loss_of(m, b),
        micro_batch_size="auto",
        run_dir=tmp_path,
        progress=False,
    )
    resumed.fit(data, epochs=3, resume=True)
    assert max(sizes) == 2


@pytest.mark.filterwarnings("ignore:micro_batch_size")
def test_evaluation_halves_too_and_one_sample_is_the_floor():
    data, model = make_loader(), make_model()
    trainer = abreast.Trainer(model, step=hungry(2, 1), devices=2, micro_batch_size="auto")
    assert trainer.evaluate(data)["loss"] == pytest.approx(loss_of(model, data.dataset.tensors).item(), abs=1e-12)
    with pytest.raises(torch.OutOfMemoryError, match="pieces of one sample"):
        fit(model, step=hungry(0, 0), layout=(1, "auto"))


class Net(nn.Sequential):
    def forward(self, x):
        return super().forward(x)


@pytest.mark.parametrize(("devices", "kind"), [(1, nn.Sequential), (2, Net)])
def test_compile_does_not_recompile_from_step_to_step_and_leaves_clean_keys(devices, kind):
    def train():
        graphs, model = [], kind(*make_model())
        torch.compiler.reset()
        options = {"backend": lambda graph, inputs: graphs.append(graph) or graph.forward}
        fit(model, layout=(devices, None), data=make_loader(32), compile=options)
        return len(graphs), model.state_dict()

    expected = make_model()
    plain_loop(expected, make_sgd(expected), make_loader(32), 2)
    for graphs, weights in abreast.launch(train, devices=devices):
        assert graphs == 1
        assert_same_weights(weights, expected)


@pytest.mark.backend
def test_compile_with_inductor():
    model, expected = make_model(), make_model()
    plain_loop(expected, make_sgd(expected), make_loader(32), 2)
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    fit(model, data=make_loader(32), compile=True)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    assert_same_weights(model, expected)


def test_combinations_that_cannot_work_are_refused():
    model = make_model()
    sgd, lbfgs = make_sgd(model), torch.optim.LBFGS(model.parameters())
    halves = {"a": make_sgd(model[0]), "b": optim.SAM(make_sgd(model[2]))}
    for message, options in {
        "clipping would mislead": {"optimizer": lbfgs, "clip": 1},
        "cannot wrap": {"optimizer": optim.SAM(lbfgs)},
        "cannot share one loss": {"optimizer": halves},
        "share a parameter": {"optimizer": {"a": sgd, "b": make_sgd(model)}},
        "same keys": {"optimizer": halves, "step": {"a": loss_of, "c": loss_of}},
        "names 'c'": {"optimizer": halves, "step": dict.fromkeys("ab", loss_of), "every": {"c": 2}},
        "several steps": {"every": {"a": 2}},
        "OnMetric": {"scheduler": lr_scheduler.ReduceLROnPlateau(sgd)},
        "another optimizer": {"scheduler": lr_scheduler.StepLR(make_sgd(model), 1)},
        "follows 'val_loss'": {"scheduler": optim.OnMetric(lr_scheduler.ReduceLROnPlateau(sgd))},
    }.items():
        with pytest.raises(SetupError, match=message):
            fit(model, **{"optimizer": sgd, **options})
