"""Samples that are padded already, under Tokens."""

import pytest
import torch
import torch.nn.functional as F

import abreast
from abreast.data import Tokens
from tests.data.test_sorting import LENGTHS, TEXTS, loader, pad, warnings_of
from tests.reference import make_sgd


@pytest.mark.parametrize("budget", [24, 80])  # several pieces, and one
@pytest.mark.parametrize("padding", ["fixed", "trimmed", "own", "other unit"])
def test_fixed_padding_over_the_budget_is_warned_of_unless_the_step_trims_it(padding, budget):
    def step(model, ids):
        kept = ids[:, : (ids != 0).sum(1).max()] if padding == "trimmed" else ids
        return abreast.Output((model(kept).sum(2) * (kept != 0)).sum() / (ids != 0).sum(), weight=(ids != 0).sum())

    texts = {"own": TEXTS, "other unit": [text.repeat(4) for text in TEXTS]}
    data = loader(pad, texts.get(padding, [F.pad(text, (0, 40 - len(text))) for text in TEXTS]))
    model = torch.nn.Embedding(30, 40)
    trainer = abreast.Trainer(model, make_sgd(model), step, micro_batch_size=Tokens(budget, LENGTHS), progress=False)
    assert ["is padded to 40" in text for text in warnings_of(trainer.fit, data)] == [True] * (padding == "fixed")
