"""Evaluation losses and logs whose average over the pieces is not the batch's value."""

import contextlib
import math
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast.errors import AbreastWarning
from tests.reference import loss_of, make_loader, make_model
from tests.strategies.together import Together
from tests.update.test_watch_state import assert_one, assert_one_on_rank_0, said_by

together = Together(devices=2)
CLASS_WEIGHTS = torch.tensor([1.0, 2.0, 5.0], dtype=torch.float64)


def each(logits, y):
    return F.cross_entropy(logits, y, reduction="none")


WRONG = {
    "reduction": (lambda z, y: F.cross_entropy(z, y, reduction="sum"), "a sum"),
    "layer": (lambda z, y: nn.NLLLoss(reduction="sum")(z.log_softmax(1), y), "a sum"),
    "term": (lambda z, y: each(z, y).sum() + 0.1 * z.square().mean(), "a sum"),
    "count": (lambda z, y: (torch.max(z, 1)[1] != y + 9).sum().item(), "a sum"),
    "root": (lambda z, y: z.square().mean().sqrt(), "a function of a mean"),
    "perplexity": (lambda z, y: F.cross_entropy(z, y).exp().item(), "a function of a mean"),
    "psnr": (lambda z, y: 10 * torch.log10(1 / z.square().mean()), "a function of a mean"),
    "power": (lambda z, y: (2.5 * z[:, :2]).square().mean() ** 0.5, "a function of a mean"),
    "python's perplexity": (lambda z, y: math.exp(F.cross_entropy(z, y).item()), "a function of a mean"),
    "python's power": (lambda z, y: z.square().mean().item() ** 0.5, "a function of a mean"),
    "python's psnr": (lambda z, y: 10 * math.log10(1 / z.square().mean().item()), "a function of a mean"),
    "numpy's psnr": (lambda z, y: 20 * np.log10(255 / np.sqrt(z.square().mean().item())), "a function of a mean"),
    "largest": (lambda z, y: z.abs().max(), "an extreme"),
}
MEANS = {
    "divided": lambda z, y: F.cross_entropy(z, y, reduction="sum") / len(y),
    "divided in place": lambda z, y: each(z, y).sum().div_(len(y)),
    "divided first": lambda z, y: (each(z, y) / len(y)).sum(),
    "by shares": lambda z, y: (each(z, y) * torch.full_like(z[:, 0], 1 / len(y))).sum(),
    "by a softmax": lambda z, y: (each(z, y) * (y - y).double().softmax(0)).sum(),
    "features of a mean": lambda z, y: torch.cat([z, z[:, :1]], 1).mean(0).sum() + z[:, [0, 1, 2, 0]].mean(0).sum(),
    "mean of sums": lambda z, y: z.square().sum(1).sqrt().mean(),
    "mean of extremes": lambda z, y: z.max(1).values.mean(),
    "accuracy": lambda z, y: 100 * (z.argmax(1) == y).sum().item() / len(y),
    "loop": lambda z, y: sum(torch.log10(1 / z[i].square().mean()) for i in range(len(z))) / len(z),
    "iteration": lambda z, y: sum(row.square().mean().sqrt() for row in z) / len(z),
    "array": lambda z, y: z.mean().numpy(),
    "vmap": lambda z, y: torch.vmap(lambda labels: F.cross_entropy(z, labels))(torch.stack([y, y])).mean(),
    "evenly ignored": lambda z, y: F.cross_entropy(torch.stack([z, z], 2), torch.stack([y, y * 0 - 100], 1)),
    "percent": lambda z, y: (z.argmax(1) == y).double().sum().mul_(100 / len(y)),
    "percent first": lambda z, y: ((z.argmax(1) == y).double() * (100 / len(y))).sum(),
    "python's bits": lambda z, y: F.cross_entropy(z, y).item() / math.log(2),
    "python's zero": lambda z, y: (z * 0).mean().item() + 0.0,
    "setting beside its square": lambda z, y: (z * 0 + 0.25).mean().item() * 0 + 0.5,
    "decay": lambda z, y: F.cross_entropy(z, y) + CLASS_WEIGHTS.square().sum(),
    "kl": lambda z, y: F.kl_div(z.log_softmax(1), F.one_hot(y, 3).double(), reduction="batchmean"),
}


def evaluated(step, size=4, model=None, data=None):
    engine = abreast.Engine(model or make_model(), eval_step=step, micro_batch_size=size)
    engine.world.member.warned.clear()
    with warnings.catch_warnings(record=True) as caught, contextlib.closing(engine):
        warnings.simplefilter("always", AbreastWarning)
        values = engine.evaluate(data or make_loader(32))
    return values, [str(each.message) for each in caught if each.category is AbreastWarning]


def logging(value):
    return lambda model, batch: abreast.Output(loss_of(model, batch), logs={"it": value(model(batch[0]), batch[1])})


@pytest.mark.parametrize("name", WRONG)
def test_a_log_that_depends_on_the_cut_gets_a_warning(name):
    value, words = WRONG[name]
    (whole, nothing), (cut, said) = evaluated(logging(value), 8), evaluated(logging(value))
    assert nothing == [] and abs(cut["it"] - whole["it"]) > 1e-6
    assert_one(said, f"The logged value 'it' is {words}")
    assert_one(said_by(logging(value)), f"The logged value 'it' is {words}")


@pytest.mark.parametrize("name", MEANS)
def test_a_mean_in_any_form_gets_none(name):
    (whole, _), (cut, said) = evaluated(logging(MEANS[name]), 8), evaluated(logging(MEANS[name]))
    assert said == [] and cut == pytest.approx(whole, abs=1e-9)


def summed(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="sum")


@together
def test_a_summed_evaluation_loss_gets_a_warning(folder):
    assert_one_on_rank_0(evaluated(summed, None)[1], "The evaluation loss is a sum", "Divide the sum")


@together
def test_a_sum_over_gathered_samples_gets_none(folder):
    assert evaluated(lambda model, batch: abreast.world().all_gather(model(batch[0])).sum(), None)[1] == []


@pytest.mark.parametrize("options", [{"ignore_index": 0}, {"weight": CLASS_WEIGHTS}])
def test_so_does_a_mean_over_targets_until_it_has_its_weight(options):
    def step(model, batch, weighted=False):
        x, y = batch
        count = CLASS_WEIGHTS[y].sum() if "weight" in options else (y != 0).sum()
        return abreast.Output(F.cross_entropy(model(x), y, **options), weight=count if weighted else None)

    assert_one(evaluated(step)[1], "The evaluation loss", "weight=")
    (cut, said), (whole, _) = (evaluated(lambda *both: step(*both, True), size) for size in (4, 8))
    assert said == [] and cut == pytest.approx(whole, abs=1e-9)


def test_so_does_the_loss_of_a_model_that_is_given_padded_labels():
    class Scoring(nn.Linear):
        def forward(self, x, labels):
            return {"loss": F.cross_entropy(super().forward(x).transpose(1, 2), labels)}

    labels = torch.zeros(8, 3, dtype=torch.int64).masked_fill(torch.arange(3) > torch.arange(8)[:, None], -100)
    said = evaluated(lambda model, batch: model(*batch)["loss"], 4, Scoring(2, 2), [(torch.randn(8, 3, 2), labels)])[1]
    assert_one(said, "The evaluation loss", "weight=")


def test_the_function_of_a_batch_loss_may_give_logs_alone():
    def step(model, batch):
        return abreast.BatchLoss(lambda z: abreast.Output(None, logs={"top": z.max()}), model(batch[0]))

    model, data = make_model(), make_loader(8)
    values, said = evaluated(step, model=model, data=data)
    assert said == [] and values["top"] == pytest.approx(model(data.dataset.tensors[0]).max().item(), abs=1e-9)


def test_the_watch_keeps_no_tensor_alive():
    alive = []

    def step(model, batch):
        reference = weakref.ref(model(batch[0]).tanh())
        alive.append(reference() is not None)
        return loss_of(model, batch)

    evaluated(step)
    assert alive == [False] * 8


def test_a_step_that_trains_too_gets_only_the_warning_of_training():
    model = make_model()
    trainer = abreast.Trainer(
        model, torch.optim.SGD(model.parameters(), lr=0.01), summed, micro_batch_size=3, progress=False
    )
    with pytest.warns(AbreastWarning) as caught:
        trainer.fit(make_loader(32), make_loader(32))
    assert_one([str(each.message) for each in caught], "The step's loss")


def test_a_watched_transformer_keeps_its_fast_path():
    """That path gives zeros at padded places, so a watch that turned it off would change the result."""
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    x, padding = torch.randn(8, 3, 4), torch.arange(3) >= torch.tensor([3, 1] * 4)[:, None]

    def step(model, batch):
        return model.forward(batch[0], src_key_padding_mask=batch[1]).abs().mean()

    with torch.no_grad():
        expected = step(model, (x, padding)).item()
    assert evaluated(step, model=model, data=[(x, padding)])[0]["loss"] == pytest.approx(expected, rel=1e-5)


def test_an_interrupt_inside_the_model_passes_through_the_watch():
    class Interrupted(nn.Linear):
        def forward(self, x):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        evaluated(loss_of, model=Interrupted(5, 3))
    assert not torch.overrides.has_torch_function([torch.zeros(1)])


@pytest.mark.backend
def test_a_step_may_compile_in_its_first_watched_call():
    compiled = torch.compile(loss_of, backend="eager", fullgraph=True)
    try:
        assert evaluated(compiled) == evaluated(loss_of)
    finally:
        torch.compiler.reset()
