"""BatchLoss against a plain loop that calls the same function on uncut batches."""

import copy
import functools
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import accuracy_score
from torch import nn

import abreast
from abreast import BatchLoss, Output
from abreast.errors import AbreastWarning, DataError, SetupError
from abreast.update.gather import join
from tests.reference import assert_same_weights, make_loader, make_model, make_sgd, plain_loop
from tests.strategies.together import Together
from tests.support.training import fit

together = Together(3)


def loader(dtype=torch.float64):
    """Its last batch has two samples, so that one of three ranks gets no piece."""
    return make_loader(26, 8, dtype)


def network(*middle, dtype=torch.float64):
    body, head = make_model(*middle, dtype=dtype), make_model(seed=1, dtype=dtype)[-1]
    model = nn.ModuleDict({"body": body, "head": head, "unused": make_model(seed=2, dtype=dtype)})
    model.temperature = nn.Parameter(torch.tensor(0.3, dtype=dtype))
    model.register_buffer("queue", torch.linspace(-1, 1, 30, dtype=dtype).view(10, 3))
    model.register_buffer("centre", torch.zeros(3, dtype=dtype))
    model.register_buffer("bank", torch.zeros(3, dtype=dtype))
    model.register_buffer("seen", torch.zeros((), dtype=torch.long))
    return model


def contrast(a, b, scale):
    logits, own = F.normalize(a) @ F.normalize(b).T * scale, torch.arange(len(a))
    return F.cross_entropy(logits, own) + F.cross_entropy(logits.T, own)


# Each step takes `loss`, which is BatchLoss for abreast and a plain call for the reference.


def contrastive(loss, model, batch):
    a, b = model["body"](batch[0]), model["body"](batch[0].flip(1))
    return loss(lambda a, b: contrast(a, b, model.temperature.exp()), a, b)


def captured_parameter(loss, model, batch):
    scale = model.temperature.exp()  # both the values and the function depend on it
    a, b = model["body"](batch[0] * scale), model["body"](batch[0].flip(1))
    return loss(functools.partial(contrast, scale=scale), a, b)


def dice(loss, model, batch):
    def of(p, y):
        target = F.one_hot(y, 3)
        return 1 - (2 * (p * target).sum(0) / (p.sum(0) + target.sum(0) + 1)).mean()

    return loss(of, model["body"](batch[0]).softmax(1), batch[1])


def survival(loss, model, batch):
    def cox(risk, time, died):
        order = time.argsort(descending=True)
        return -((risk[order] - risk[order].logcumsumexp(0)) * died[order]).sum() / died.sum().clamp(min=1)

    return loss(cox, model["body"](batch[0])[:, 0], batch[0][:, 4], batch[1] > 0)


def summed(loss, model, batch):
    return loss(torch.sum, F.cross_entropy(model["body"](batch[0]), batch[1], reduction="sum") / 10)


def normalisers(loss, model, batch):
    x, y = batch
    out, boxes = model["body"](x), [{"boxes": row[:3].expand(int(n), 3)} for row, n in zip(x, y, strict=True)]

    def of(out, boxes, count):
        distance = sum((o - t["boxes"]).square().sum() for o, t in zip(out["boxes"], boxes, strict=True))
        return distance / max(1, torch.as_tensor(count).sum()) + out["classes"].logsumexp(1).mean()

    return loss(of, {"boxes": list(out), "classes": out}, boxes, int(y.sum()))


def router(loss, model, batch):
    hidden = model["body"][:2](batch[0])
    gates = (model["body"][2](hidden), model["head"](hidden))

    def of(losses, gates):
        shares = [(g.softmax(1).mean(0) * F.one_hot(g.argmax(1), 3).double().mean(0)).sum() for g in gates]
        return losses.mean() + sum(shares)

    return loss(of, F.cross_entropy(gates[0], batch[1], reduction="none"), gates)


def head_in_the_function(loss, model, batch):
    def of(hidden, y):
        return F.cross_entropy(model["head"](hidden - hidden.mean(0)) + model["body"][2](hidden), y)

    return loss(of, model["body"][:2](batch[0]), batch[1])


def queue_and_centre(loss, model, batch):
    out = model["body"](batch[0]) - model.centre
    model.seen += 1

    def of(out):
        value = (out @ model.queue.clone().T).logsumexp(1).mean() / model.seen.item()
        keys = abreast.world().all_gather(out.detach()) if loss is BatchLoss else out.detach()
        model.queue.copy_(torch.cat([keys, model.queue])[:10])
        model.centre = model.centre * 0.9 + keys.mean(0) * 0.1
        return value

    return loss(of, out)


def buffer_of_the_step(loss, model, batch):
    """The function reads what the pieces wrote, which is merged by then."""
    out = model["body"](batch[0])
    model.bank.lerp_(out.detach().mean(0), 0.5)
    return loss(lambda out: (out * model.bank).square().mean(), out)


def gradient_penalty(loss, model, batch):
    x = batch[0].clone().requires_grad_()
    (slope,) = torch.autograd.grad(model["body"](x).sum(), x, create_graph=True)
    return loss(lambda slope: slope.norm(dim=1).var(), slope)


def nothing_for_some_pieces(loss, model, batch):
    kept = batch[1] == batch[1].new_tensor(1)
    if not kept.any():
        return None

    def of(out):
        model.seen += len(out)
        return (out * model.temperature).logsumexp(0).sum()

    return loss(of, model["body"](batch[0][kept]))


STEPS = [
    contrastive,
    captured_parameter,
    dice,
    survival,
    summed,
    normalisers,
    router,
    head_in_the_function,
    queue_and_centre,
    buffer_of_the_step,
    gradient_penalty,
    nothing_for_some_pieces,
]


def call(fn, *values):
    return fn(*values)


def compare(step, size, **options):
    model, expected = network(), network()
    plain = functools.partial(step, call)
    batches = [batch for batch in loader() if plain(network(), batch) is not None]
    losses = plain_loop(expected, make_sgd(expected, weight_decay=0.01), batches, loss=plain)
    seen = []

    class Losses(abreast.callbacks.Callback):
        def on_step_end(self, run):
            seen.extend([] if run.result.skipped else [run.result.loss])

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimizer, ours = make_sgd(model, weight_decay=0.01), functools.partial(step, BatchLoss)
        fit(model, optimizer, ours, ("auto", size), loader(), epochs=1, callbacks=[Losses()], **options)
    assert_same_weights(model, expected)
    if step is not buffer_of_the_step:  # a running mean cannot be told from a sum
        assert not [each.message for each in caught if each.category is AbreastWarning]
    assert seen == pytest.approx(losses, rel=0, abs=1e-9)


@pytest.mark.parametrize("size", [None, 3, 1])
@pytest.mark.parametrize("step", STEPS)
def test_one_process_equals_the_plain_loop(step, size):
    compare(step, size)


def sharded():
    return abreast.strategies.FSDP(modules=["head", "body.0"])


@pytest.mark.parametrize(
    "name",
    [
        together.add(f"{step.__name__}, {strategy}, {size}", functools.partial(compare, strategy=strategy), step, size)
        for step in STEPS
        for strategy, size in (("ddp", None), ("ddp", 2))
    ]
    + [
        together.add(f"{step.__name__}, {name}, {size}", functools.partial(compare, strategy=strategy), step, size)
        for step, size in ((captured_parameter, 2), (head_in_the_function, None), (nothing_for_some_pieces, 2))
        for name, strategy in (("fsdp", sharded()), ("torch-ddp", "torch-ddp"))
    ],
)
def test_three_processes_equal_the_plain_loop(name, tmp_path_factory):
    together.check(name, tmp_path_factory)


@pytest.mark.parametrize("step", [contrastive, queue_and_centre])
def test_without_reads(step):
    compare(step, 3, execution="no-read")


@together
def test_one_round_takes_one_forward_pass_and_several_at_most_two(folder):
    for size, expected in ((None, [0]), (1, [0, 1, 2, 0, 1])):
        rounds = []

        def step(model, batch, rounds=rounds):
            rounds.append(abreast.position().piece // 3)
            return dice(BatchLoss, model, batch)

        fit(network(), step=step, layout=("auto", size), data=make_loader(18, 9), epochs=1)
        assert rounds == expected * 2


def test_only_one_piece_holds_its_activations():
    alive = weakref.WeakSet()

    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            alive.add(self)

    def step(model, batch):
        assert not alive
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            out = model["body"](batch[0])
        assert alive
        return Output(BatchLoss(lambda all: all.var().to(out.device), out), preds=out, target=batch[1])

    fit(network(), step=step, layout=(1, 2), data=loader(), metrics={"accuracy": abreast.metrics.Accuracy()})


def noisy(model, batch):
    out = model["body"](batch[0] + torch.randn_like(batch[0]) * np.random.rand())
    return BatchLoss(lambda a, b: contrast(a, F.dropout(b, 0.2), 2.0), out, model["body"](batch[0]))


def test_the_second_pass_has_the_random_numbers_of_the_first():
    model, states = network(nn.Dropout(0.5)), {}
    expected = copy.deepcopy(model)

    def step(model, batch):
        states.setdefault(abreast.position().offset, (batch, torch.get_rng_state()))
        return BatchLoss(torch.var, model["body"](batch[0]))

    def with_those_numbers(model, _):
        outs = []
        for _, (batch, state) in sorted(states.items()):
            torch.set_rng_state(state)
            outs.append(model["body"](batch[0]))
        return torch.cat(outs).var()

    fit(model, step=step, layout=(1, 3), data=loader(), steps=1)
    with torch.random.fork_rng(devices=[]):
        plain_loop(expected, make_sgd(expected), [None], loss=with_those_numbers)
    assert_same_weights(model, expected)


def noisy_run(devices):
    model = network(nn.Dropout(0.5), nn.BatchNorm1d(8))
    fit(model, step=noisy, layout=(devices, 2), data=loader())
    return model


def test_randomness_and_batchnorm_do_not_depend_on_the_process_count():
    assert_same_weights(noisy_run(3), noisy_run(1))


@together
def test_synchronised_batchnorm_in_the_step_and_plain_in_the_function(folder):
    def step(loss, model, batch):
        hidden = model["body"][:3](batch[0])
        return loss(
            lambda h, y: F.cross_entropy(model["head"](model["norm"](h)) * model.temperature, y), hidden, batch[1]
        )

    model, expected = network(nn.BatchNorm1d(8)), network(nn.BatchNorm1d(8))
    model["norm"], expected["norm"] = nn.BatchNorm1d(8).double(), nn.BatchNorm1d(8).double()
    fit(abreast.sync_batchnorm(model), None, functools.partial(step, BatchLoss), ("auto", None), loader(), epochs=1)
    plain_loop(expected, make_sgd(expected), loader(), loss=functools.partial(step, call))
    assert_same_weights(model, expected)


def test_a_buffer_that_a_piece_saves_for_backward_keeps_that_piece_s_value():
    def step(model, batch):
        model.bank.copy_(batch[0][:, :3].mean(0))
        return BatchLoss(torch.var, model["body"](batch[0]) * model.bank)

    def by_pieces(model, batch):
        return torch.cat([model["body"](x) * x[:, :3].mean(0) for x in batch[0].chunk(2)]).var()

    model, expected, batches = network(), network(), list(loader())[:3]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", AbreastWarning)
        fit(model, step=step, layout=(1, 4), data=batches, epochs=1)
    plain_loop(expected, make_sgd(expected), batches, loss=by_pieces)
    assert_same_weights(model["body"], expected["body"])


@together
def test_logs_predictions_and_metrics_from_the_step_or_from_the_function(folder):
    def terms(logits, y):
        return logits.var(), F.cross_entropy(logits, y)

    def from_step(model, batch):
        logits, y = model["body"](batch[0]), batch[1]

        def of(logits, y):
            return Output(sum(terms(logits, y)), logs={"spread": logits.var()})

        return Output(BatchLoss(of, logits, y), preds=logits, target=y, logs={"mean": logits.mean()})

    def from_function(model, batch):
        def of(logits, y):
            assert abreast.position().size == abreast.position().batch_size == len(y)
            return Output(sum(terms(logits, y)), logits, y, logs={"spread": logits.var(), "mean": logits.mean()})

        return BatchLoss(of, model["body"](batch[0]), batch[1])

    x, y = loader().dataset.tensors
    logits = network()["body"](x).detach()
    batches = list(zip(logits.split(8), y.split(8), strict=True))
    expected = {
        "loss": sum(sum(terms(*batch)).item() * len(batch[1]) for batch in batches) / 26,
        "spread": sum(part.var().item() * len(part) for part, _ in batches) / 26,
        "mean": logits.mean().item(),
        "accuracy": accuracy_score(y, logits.argmax(1)),
    }
    for step, last in ((from_step, "ddp"), (from_function, sharded())):
        for size, strategy in ((None, "ddp"), (2, last)):
            model, metrics = network(), {"accuracy": abreast.metrics.Accuracy()}
            options = {"epochs": 1, "metrics": metrics, "strategy": strategy}
            trainer = fit(model, make_sgd(model, lr=0), step, ("auto", size), loader(), loader(), **options)
            for prefix in ("", "val_"):
                assert {name: trainer.history[-1][prefix + name] for name in expected} == pytest.approx(expected)
            assert trainer.evaluate(loader()) == pytest.approx(expected)
            torch.testing.assert_close(trainer.predict(loader()), logits)


def test_weight_only_weighs_the_logs_and_the_epoch_s_mean():
    def step(model, batch):
        counted = (batch[1] > 0).sum()
        return Output(dice(BatchLoss, model, batch), weight=counted, logs={"class": batch[1].sum() / counted})

    model, expected, batches = network(), network(), list(loader())[:3]
    (row,) = fit(model, step=step, layout=(1, 1), data=batches, epochs=1).history
    losses = plain_loop(expected, make_sgd(expected), batches, loss=functools.partial(dice, call))
    weights, classes = [int((y > 0).sum()) for _, y in batches], sum(int(y.sum()) for _, y in batches)
    assert_same_weights(model, expected)
    assert (row["loss"], row["class"]) == pytest.approx((np.average(losses, weights=weights), classes / sum(weights)))


@together
def test_sam_and_several_optimizers(folder):
    def build():
        model = network()
        return model, {"body": abreast.optim.SAM(make_sgd(model["body"]), rho=0.2), "head": make_sgd(model["head"])}

    steps = {"body": queue_and_centre, "head": head_in_the_function}
    (model, optimizers), (expected, _) = build(), build()
    ours = {name: functools.partial(step, BatchLoss) for name, step in steps.items()}
    fit(model, optimizers, ours, ("auto", 2), loader(), epochs=1)
    body, head = make_sgd(expected["body"]), make_sgd(expected["head"])
    for batch in loader():
        uphill = copy.deepcopy(expected)
        slopes = torch.autograd.grad(queue_and_centre(call, expected, batch), list(expected["body"].parameters()))
        for parameter, slope in zip(uphill["body"].parameters(), slopes, strict=True):
            parameter.data += 0.2 * slope / torch.cat([each.flatten() for each in slopes]).norm()
        slopes = torch.autograd.grad(queue_and_centre(call, uphill, batch), list(uphill["body"].parameters()))
        for parameter, slope in zip(expected["body"].parameters(), slopes, strict=True):
            parameter.grad = slope
        body.step()
        plain_loop(expected, head, [batch], loss=functools.partial(head_in_the_function, call))
    assert_same_weights(model, expected)


@together
def test_fp16_scales_the_gradient_and_skips_an_overflow_with_its_buffers(folder):
    def step(loss, model, batch, overflows=False):
        def of(out):
            model.seen += 1
            value = out.float().var() * model.temperature / 64
            value.register_hook(lambda gradient: gradient * (torch.inf if overflows else 1))
            return value

        return loss(of, model["body"](batch[0]))

    def reference(model, batch):
        with torch.autocast("cpu", torch.float16):
            return step(call, model, batch)

    def ours(model, batch):
        return step(BatchLoss, model, batch, abreast.position().step == 1)

    for precision in ("fp16-master", "fp16"):
        model, expected, data = network(dtype=torch.float32), network(dtype=torch.float32), loader(torch.float32)
        fit(model, make_sgd(model, lr=20), ours, ("auto", 2), data, epochs=1, precision=precision)
        plain_loop(expected, make_sgd(expected, lr=20), [b for k, b in enumerate(data) if k != 1], loss=reference)
        assert_same_weights(model, expected, 2 * torch.finfo(torch.float16).eps)


@together
def test_a_step_may_change_its_kind_of_loss_between_batches(folder):
    def step(loss, model, batch, number):
        return F.cross_entropy(model["body"](batch[0]), batch[1]) if number % 2 == 0 else dice(loss, model, batch)

    model, expected = network(), network()
    fit(
        model,
        None,
        lambda m, batch: step(BatchLoss, m, batch, abreast.position().step),
        ("auto", 2),
        loader(),
        epochs=1,
    )
    plain_loop(expected, make_sgd(expected), enumerate(loader()), loss=lambda m, item: step(call, m, item[1], item[0]))
    assert_same_weights(model, expected)


@together
def test_memory_that_runs_out_on_one_rank_in_either_pass(folder):
    for failing in (1, 3):
        calls = []

        def step(model, batch, calls=calls, failing=failing):
            calls.append(abreast.position().size)
            if abreast.position().size > 2 or (abreast.world().rank == 1 and len(calls) == 1 + failing):
                raise torch.OutOfMemoryError
            return queue_and_centre(BatchLoss, model, batch)

        model, expected, data = network(), network(), make_loader(24, 12)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", AbreastWarning)
            fit(model, step=step, layout=("auto", "auto"), data=data, epochs=1)
        plain_loop(expected, make_sgd(expected), data, loss=functools.partial(queue_and_centre, call))
        assert calls[-1] == 1
        assert_same_weights(model, expected)


def test_a_backward_function_sees_each_backward_pass_and_scales_once():
    lasts = []

    def doubled(loss, name, last):
        lasts.append(last)
        (2 * loss).backward()

    model, expected = network(), network()
    fit(model, None, functools.partial(contrastive, BatchLoss), (1, 3), loader(), steps=1, backward=doubled)
    plain_loop(expected, make_sgd(expected, lr=0.2), list(loader())[:1], loss=functools.partial(contrastive, call))
    assert_same_weights(model, expected)
    assert lasts == [False, False, True]


def test_a_lazy_module_in_the_function():
    def run(size):
        model = nn.ModuleDict({"body": make_model(), "head": nn.LazyLinear(2, dtype=torch.float64)})
        step = lambda model, batch: BatchLoss(lambda out: model["head"](out).var(), model["body"](batch[0]))  # noqa: E731
        return fit(model, step=step, layout=(1, size), data=loader()).model

    assert_same_weights(run(3), run(None))


def test_values_are_joined_by_their_kind():
    def values(k):
        row = torch.full((1, 2), k, dtype=torch.float64)
        return row, row.sum(), k / 3, k, [str(k)], {"a": (row, None)}, np.array([k])

    rows, sums, floats, ints, texts, nested, array = join([values(1), values(2)])
    assert (rows.tolist(), sums.tolist(), texts, array.tolist()) == ([[1, 1], [2, 2]], [2, 4], ["1", "2"], [1, 2])
    assert (floats.tolist(), ints.tolist(), ints.dtype) == ([1 / 3, 2 / 3], [1, 2], torch.int64)
    assert nested["a"][0].equal(rows) and nested["a"][1] is None


@together
def test_mistakes_are_refused_on_every_rank(folder):
    def padded(model, batch):
        return BatchLoss(torch.sum, {"logits": model["body"](batch[0])[:, : abreast.position().piece + 1]})

    def own_target(model, batch):
        y = batch[1]
        return BatchLoss(lambda out: F.cross_entropy(out, y), model["body"](batch[0]))

    def own_attribute(model, batch):
        model.auxiliary = model["body"](batch[0]).square().mean()
        return BatchLoss(lambda x: x.mean() + model.auxiliary, batch[0])

    def adaptive(model, batch):
        def of(out):
            return out.var() * torch.autograd.grad(out.sum(), model["body"][2].weight, retain_graph=True)[0].norm()

        return BatchLoss(of, model["body"](batch[0]))

    def mixed(model, batch):
        return dice(BatchLoss if abreast.position().piece else call, model, batch)

    def twice(model, batch):
        out = model["body"](batch[0])
        return Output(BatchLoss(lambda out: Output(out.sum(), logs={"a": 1}), out), logs={"a": 2})

    for step, error, words in (
        (padded, DataError, r"value 1\['logits'\].*shape \(3, 1\), shape \(3, 2\), shape \(2, 3\)"),
        (own_target, SetupError, "uses `y` from the step"),
        (own_attribute, SetupError, "uses `model.auxiliary` from the step"),
        (adaptive, SetupError, "takes a gradient through the model"),
        (lambda model, batch: 1 + dice(BatchLoss, model, batch), TypeError, "combine them in its function"),
        (mixed, SetupError, "an ordinary loss for others"),
        (twice, ValueError, r"Both.*logs\['a'\]"),
        (lambda model, batch: BatchLoss(lambda x: x.sum().item(), batch[0]), TypeError, "gave a float"),
        (lambda model, batch: BatchLoss(torch.sum, model["body"](batch[0]), "mean"), DataError, "value 2.*a str"),
        (lambda model, batch: BatchLoss(batch[0].sum()), TypeError, "takes a function"),
    ):
        engine = abreast.Engine(model := network(), make_sgd(model), step)
        with pytest.raises(error, match=words):
            engine.update(next(engine.batches(loader())))
        assert_same_weights(model, network(), 0)


def test_a_number_from_the_piece_is_warned_about():
    def step(model, batch):
        count = len(batch[1])
        return BatchLoss(lambda out: out.sum() / count, model["body"](batch[0]))

    with pytest.warns(AbreastWarning, match="uses `count` from the step"):
        fit(network(), step=step, layout=(1, 3), data=loader(), steps=1)


def test_a_list_of_views_is_warned_about():
    def step(model, batch):
        views = [{"out": model["body"](x)} for x in (batch[0], batch[0].flip(1))]
        return BatchLoss(lambda views: (views[0]["out"] - views[1]["out"]).var(), views)

    with pytest.warns(AbreastWarning, match="gets 4 items.*give a tuple"):
        fit(network(), step=step, layout=(1, 4), data=loader(), steps=1)


@pytest.mark.parametrize("size", [None, 3])
def test_the_function_combines_float32_values_with_half_weights(size):
    def step(loss, model, batch):
        def of(out):
            value = (out @ model[2].weight).var() + (out @ model.queue.clone().T).logsumexp(1).mean()
            model.queue[: len(out)] = out.detach()
            return value

        return loss(of, model(batch[0]))

    model, expected, data = make_model(dtype=torch.float32), make_model(dtype=torch.float32), loader(torch.float32)
    for each in (model, expected):
        each.register_buffer("queue", torch.zeros(10, 3))
    fit(model, None, functools.partial(step, BatchLoss), (1, size), data, epochs=1, precision="bf16-master")
    plain_loop(expected, make_sgd(expected), data, loss=functools.partial(step, call))
    assert_same_weights(model, expected, 2 * torch.finfo(torch.bfloat16).eps)


def test_a_step_that_cannot_be_repeated_is_warned_about():
    generator = torch.Generator().manual_seed(0)

    def step(model, batch):
        return BatchLoss(torch.var, model["body"](batch[0] + torch.rand(5, generator=generator)))

    with pytest.warns(AbreastWarning) as caught:
        fit(network(), step=step, layout=(1, 4), data=loader(), steps=1)
    assert any("other values when it ran again" in str(warning.message) for warning in caught)


@together
def test_a_function_that_differs_between_ranks_is_warned_about(folder):
    def step(model, batch):
        model.extra = batch[0].sum().item()
        return BatchLoss(lambda out: out.var() * model.extra, model["body"](batch[0]))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(network(), step=step, layout=("auto", None), data=loader(), steps=1)
    assert any("another loss on each rank" in str(each.message) for each in caught) == abreast.world().is_main
