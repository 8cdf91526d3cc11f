import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast.errors import AbreastWarning, NonFiniteError
from abreast.precision import LossScale
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd, plain_loop
from tests.support.training import Records, each_layout, few_layouts, fit

HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32


def single_model(*middle):
    return make_model(*middle, dtype=SINGLE)


def single_data():
    return make_loader(32, dtype=SINGLE)


def distance(model, other):
    return max(
        (a.double() - b.double()).abs().max().item()
        for a, b in zip(model.parameters(), other.parameters(), strict=True)
    )


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", BRAIN), ("fp16", HALF), ("O1", HALF)])
def test_mixed_precision_is_autocast_with_a_grad_scaler(precision, dtype):
    model, expected = single_model(), single_model()
    optimizer, scaler = make_sgd(expected), torch.amp.GradScaler("cpu", enabled=dtype is HALF)
    for batch in [*single_data()] * 2:
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            loss = loss_of(expected, batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    trainer = fit(model, data=single_data(), precision=precision)
    assert_same_weights(model, expected, 1e-6)
    assert trainer.predict(single_data(), lambda model, batch: model(batch[0])).dtype is dtype


@pytest.mark.parametrize(("precision", "dtype", "scale"), [("O2", HALF, 128), ("bf16-master", BRAIN, 1)])
def test_master_weights_match_a_half_copy_kept_by_hand(precision, dtype, scale):
    model, master = single_model(), single_model()
    optimizer = make_sgd(master)
    for x, y in [*single_data()] * 2:
        half = copy.deepcopy(master).to(dtype)
        half.zero_grad()
        (F.cross_entropy(half(x.to(dtype)).float(), y) * scale).backward()
        for parameter, twin in zip(master.parameters(), half.parameters(), strict=True):
            parameter.grad = twin.grad.float() / scale
        optimizer.step()
    fit(model, data=single_data(), precision=abreast.Precision(precision, loss_scale=scale))
    assert_same_weights(model, master, 1e-6)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16-true", BRAIN), ("fp64", torch.float64)])
def test_true_precisions_cast_the_model_and_the_batches(precision, dtype):
    model, expected = single_model(), single_model().to(dtype)
    plain_loop(expected, make_sgd(expected), [(x.to(dtype), y) for x, y in single_data()], 2)
    fit(model, data=single_data(), precision=precision)
    assert_same_weights(model, expected)


@pytest.mark.parametrize(
    ("precision", "weights", "batchnorm", "outputs", "scale", "afterwards"),
    [
        ("O0", SINGLE, SINGLE, SINGLE, None, SINGLE),
        ("O1", SINGLE, SINGLE, HALF, 2**16, SINGLE),
        ("O2", HALF, SINGLE, SINGLE, 2**16, SINGLE),
        ("O3", HALF, HALF, SINGLE, None, SINGLE),
        (abreast.Precision("O3", batchnorm_fp32=True, loss_scale=8), HALF, SINGLE, SINGLE, 8, SINGLE),
        (abreast.Precision("O2", batchnorm_fp32=False), HALF, HALF, SINGLE, 2**16, SINGLE),
        ("bf16-true", BRAIN, BRAIN, BRAIN, None, BRAIN),
    ],
)
@pytest.mark.parametrize("devices", [1, 2])
def test_each_level_has_its_dtypes(precision, weights, batchnorm, outputs, scale, afterwards, devices):
    def step(model, batch):
        logits = model(batch[0])
        assert (model[0].weight.dtype, model[1].running_mean.dtype, logits.dtype) == (weights, batchnorm, outputs)
        return F.cross_entropy(logits, batch[1])

    model, records = single_model(nn.BatchNorm1d(8)), Records()
    fit(model, None, step, (devices, 4), single_data(), single_data(), precision=precision, callbacks=[records])
    assert {parameter.dtype for parameter in model.parameters()} == {afterwards}
    assert records.column("loss_scale")[0] == scale
    assert model[1].running_mean.abs().sum() > 0


@pytest.mark.parametrize("precision", ["bf16", "fp16", "O2", "O3", "bf16-master"])
def test_several_processes_stay_within_the_rounding_of_half_precision(precision):
    chosen = abreast.Precision(precision, loss_scale=64)
    alone, together, start = single_model(), single_model(), single_model()
    fit(alone, data=single_data(), precision=chosen)
    fit(together, layout=(3, 2), data=single_data(), precision=chosen)
    assert distance(together, alone) < 0.02 * distance(alone, start)


@pytest.mark.parametrize("tokens", [1e-4, 50_000])
@pytest.mark.parametrize("layout", [(1, 2), (2, None)])
def test_the_size_of_the_weights_neither_overflows_nor_underflows_fp16(layout, tokens):
    model, expected, records = single_model(), single_model(), Records()
    options = {"layout": layout, "data": single_data(), "precision": abreast.Precision("fp16", loss_scale=64)}
    fit(expected, **options)
    fit(
        model,
        step=lambda m, b: abreast.Output(loss_of(m, b), weight=tokens * len(b[1])),
        callbacks=[records],
        **options,
    )
    assert not records.events("skip")
    assert_same_weights(model, expected, 1e-6)


def poisoned(steps, piece, value=math.inf):
    def step(model, batch):
        logits, here = model(batch[0]), abreast.position()
        if here.step in steps and here.piece == piece:
            logits = logits * torch.tensor([1, 1, value], dtype=logits.dtype)
        return abreast.Output(F.cross_entropy(logits * logits, batch[1]), preds=logits, target=batch[1])

    return step


@each_layout
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.filterwarnings("ignore:Step 2")
def test_infinity_on_one_rank_leaves_everything_untouched_on_all(layout, precision):
    def run(step, data):
        model, records = single_model(nn.BatchNorm1d(8)), Records()
        optimizer = torch.optim.Adam(model.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        options = {"precision": precision, "scheduler": scheduler, "callbacks": [records]}
        trainer = fit(
            model, optimizer, step, layout, data, epochs=1, metrics={"a": abreast.metrics.Accuracy()}, **options
        )
        row = trainer.history[0]
        return (
            model.state_dict(),
            optimizer.state_dict()["state"],
            scheduler.last_epoch,
            row["loss"],
            row["a"],
        ), records

    def small(step):
        return lambda model, batch: (out := step(model, batch)).__class__(out.loss / 64, out.preds, out.target)

    batches = list(single_data())[:2]
    state, records = run(small(poisoned({1}, 0 if layout == (1, None) else 1)), batches)
    expected, _ = run(small(poisoned((), 0)), batches[:1])
    torch.testing.assert_close(state, expected, rtol=0, atol=0)
    assert len(records.events("skip")) == 1


@pytest.mark.filterwarnings("ignore:Step")
def test_the_scale_falls_on_all_ranks_and_lasts_across_epochs():
    def scales():
        records = Records()
        step = poisoned({1}, 1)
        fit(
            single_model(),
            None,
            lambda m, b: step(m, b).loss / 64,
            (2, None),
            single_data(),
            precision="fp16",
            callbacks=[records],
        )
        return records.column("loss_scale")

    assert scales() == [2**16] * 2 + [2**15] * 6


def test_the_dynamic_scale_doubles_after_2000_good_steps_up_to_its_limit():
    scale, seen = LossScale("dynamic"), []
    for _ in range(10):
        for _ in range(1999):
            scale.record(finite=True)
        seen.append(scale.value)
        scale.record(finite=True)
    assert seen == [2.0 ** min(16 + doublings, 24) for doublings in range(10)]


def test_the_report_gives_the_step_the_rank_and_the_counts():
    expected = (
        r"Step 4 \(position\(\).step 3\) .* on rank 1, in 1 of 1 values in the loss and 4 of 12 in the predictions"
    )
    with pytest.warns(AbreastWarning, match=expected):
        fit(make_model(), step=poisoned({3}, 1, math.nan), layout=(2, None))


def test_a_bad_gradient_under_a_finite_loss_is_traced_to_its_rank():
    def step(model, batch):
        zero = model[0].weight.sum() * 0
        return loss_of(model, batch) + (zero.sqrt() if abreast.position().piece == 2 else zero)

    with pytest.raises(NonFiniteError, match=r"Step 1 .* on rank 2, in the gradient.* max_skips is 0"):
        fit(make_model(), step=step, layout=(3, None), max_skips=0)


@few_layouts
@pytest.mark.filterwarnings("ignore:Step")
def test_only_many_skips_in_a_row_end_the_run(layout):
    fit(make_model(), step=poisoned({0, 1, 3, 4, 6, 7}, 0), layout=layout, max_skips=2)
    with pytest.raises(NonFiniteError, match=r"Step 6 .* 3 in a row"):
        fit(make_model(), step=poisoned({3, 4, 5}, 0), layout=layout, max_skips=2)


@few_layouts
@pytest.mark.parametrize("fused", [None, True])
def test_a_true_norm_of_10_is_reported_and_clipped_to_1_under_a_loss_scale(layout, fused):
    model, records = nn.Linear(4, 1, bias=False), Records()
    before = model.weight.detach().clone()
    optimizer = torch.optim.SGD(model.parameters(), lr=1, fused=fused)
    options = {"precision": abreast.Precision("fp16", loss_scale=1024), "clip": 1, "callbacks": [records]}
    fit(model, optimizer, lambda m, x: m(x).mean(), layout, [torch.full((4, 4), 5.0)], epochs=1, **options)
    assert records.column("grad_norm") == [pytest.approx(10)]
    assert (model.weight - before).norm().item() == pytest.approx(1)


def test_a_loss_module_in_the_steps_closure_follows_the_precision():
    criterion = nn.CrossEntropyLoss(weight=torch.ones(3))
    fit(single_model(), step=lambda model, b: criterion(model(b[0]), b[1]), data=single_data(), precision="fp64")
    assert criterion.weight.dtype is torch.float64


@pytest.mark.parametrize("options", [{"loss_scale": 0}, {"loss_scale": "auto"}, {"batchnorm_fp32": True}])
def test_options_that_do_not_apply_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        abreast.Precision("fp16", **options)
