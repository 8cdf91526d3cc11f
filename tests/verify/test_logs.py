"""`verify` names the logged values that depend on the cut, in whatever library they are computed."""

import time

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.metrics import f1_score
from torch import nn

import abreast
from tests.reference import make_loader, make_model
from tests.verify.test_verify import FLOAT32, verify, words

WRONG = ("f1", "ratio", "spread", "total")


def right(logits, y):
    return {
        "accuracy": (logits.argmax(1) == y).float().mean(),
        "in numpy": logits.detach().numpy().astype(np.float32).mean(),
        "sampled": (torch.multinomial(logits.softmax(1), 1)[:, 0] == y).float().mean(),
        "noise": (logits + torch.randn_like(logits)).square().mean(),
        "seconds": time.perf_counter() % 1,
        "setting": 0.3,
        "undefined": float("nan"),
    }


def step(model, batch):
    logits, y = model(batch[0]), batch[1]
    loss, values = F.cross_entropy(logits, y), logits.detach().numpy()
    wrong = {
        "f1": f1_score(y.numpy(), values.argmax(1), average="macro"),
        "ratio": logits[:, 0].abs().mean() / logits.abs().mean(),
        "spread": values.std(),
        "total": loss.item() * len(y),
    }
    return abreast.Output(loss, logs=wrong | right(logits, y))


def test_logs_that_are_no_means_are_named_and_the_verdict_stays_true():
    verdict = verify(step=step, clip=1.0)
    assert verdict and verdict.differing_logs == WRONG
    x, y = next(iter(make_loader(**FLOAT32)))
    model = make_model(**FLOAT32)
    whole, *halves = (step(model, (x[rows], y[rows])).logs["f1"] for rows in np.s_[:, :4, 4:])
    assert (
        f"'f1' depends on the cut: in step 1 it is {whole:.6g} on the whole batch, and {np.mean(halves):.6g}"
        in words(verdict)
    )


def test_dropout_and_batchnorm_neither_hide_one_nor_are_blamed_on_another():
    verdict = verify(nn.BatchNorm1d(8), nn.Dropout(0.3), step=step, micro_batch_size=4)
    assert verdict and verdict.differing_logs == WRONG


def test_a_log_must_be_a_mean_over_the_weight_unless_a_batch_loss_gives_it():
    def weighted(model, batch):
        logits, y = model(batch[0]), batch[1]
        loss = F.cross_entropy(logits, y, weight=(weights := torch.tensor([1.0, 5.0, 0.2])))
        return abreast.Output(loss, weight=weights[y].sum(), logs={"same": loss, "size": logits.abs().mean()})

    def whole(logits, y):
        return abreast.Output(F.cross_entropy(logits, y), logs={"spread": logits.std()})

    def joined(model, batch):
        return abreast.Output(abreast.BatchLoss(whole, model(batch[0]), batch[1]), logs={"x": batch[0].mean()})

    assert verify(step=weighted).differing_logs == ("size",)
    verdict = verify(step=joined)
    assert verdict and verdict.differing_logs == () and "log" not in words(verdict)
