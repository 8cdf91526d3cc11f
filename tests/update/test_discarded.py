"""A parameter that only samples of weight 0 reach gets zeros, as in the plain loop, however the batch is cut."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import abreast
from tests.reference import assert_same_weights, make_model, make_sgd, plain_loop
from tests.strategies.together import Together
from tests.support.training import fit

together = Together(2)
ROWS = torch.tensor([0, 1, 2, 3])
BATCHES = [(ROWS, torch.tensor(weights, dtype=torch.float64)) for weights in ([1, 2, 1, 1], [1, 2, 0, 0], [1, 1, 1, 0])]


def build(sparse=False):
    table = nn.Embedding.from_pretrained(torch.linspace(-1, 1, 20).double().view(4, 5), False, sparse=sparse)
    return nn.ModuleDict({"table": table, "main": make_model(), "expert": make_model(seed=1), "idle": make_model()})


def loss_of(model, batch, how=""):
    rows, weights = batch
    x = model["table"](rows)
    out = model["main"](x).sum(1)
    if how == "gather":
        out = out * abreast.world().all_gather(x).mean()
    if how == "whole":
        out = out * x.mean()
    if (routed := rows >= 2).any():
        expert = checkpoint(model["expert"], x, use_reentrant=True) if how == "reentrant" else model["expert"](x)
        out = out + routed * expert.sum(1)
    return (out.square() * weights).sum() / weights.sum()


def compare(size, how="", **options):
    def step(model, batch):
        return abreast.Output(loss_of(model, batch, how), weight=batch[1].sum())

    model, expected = build(), build()
    fit(model, make_sgd(model, lr=0.02, weight_decay=0.1), step, ("auto", size), BATCHES, epochs=1, **options)
    plain = functools.partial(loss_of, how="whole" if how == "gather" else "")
    plain_loop(expected, make_sgd(expected, lr=0.02, weight_decay=0.1), BATCHES, loss=plain)
    assert_same_weights(model, expected)


@pytest.mark.parametrize(("size", "how"), [(None, ""), (2, ""), (1, ""), (2, "reentrant")])
def test_on_one_process(size, how):
    compare(size, how)


@together
def test_on_two_processes(folder):
    for strategy in ("ddp", "torch-ddp", abreast.strategies.FSDP(modules=["main"])):
        for how in ("", "gather"):
            compare(None, how, strategy=strategy)


def test_the_rows_of_a_sparse_gradient():
    def step(model, batch):
        return abreast.Output(loss_of(model, batch), weight=batch[1].sum())

    model, expected = build(sparse=True), build(sparse=True)
    ours, theirs = (torch.optim.SparseAdam(each["table"].parameters(), 0.1) for each in (model, expected))
    fit(model, ours, step, (1, 1), BATCHES, epochs=1)
    plain_loop(expected, theirs, BATCHES, loss=loss_of)
    assert_same_weights(model, expected)
