"""Random models with random kinds of state, on random cuts, against a plain loop."""

import copy
import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from tests.reference import assert_same_weights
from tests.strategies.together import Together
from tests.update.stateful import (
    DOUBLE,
    assigning,
    in_place,
    make_batches,
    plain_fit,
    said,
    trainer_of,
    with_nan,
    without_grad,
)

SEEDS = range(int(os.environ.get("ABREAST_TEST_SEEDS", "12")))
SAMPLES = 19
together = Together()


class Bank(nn.Module):
    """A row for each sample, written in place or by replacing the buffer."""

    def __init__(self, chance):
        super().__init__()
        dtype = chance.choice([torch.float64, torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool])
        self.replaces, self.lazy = chance.random() < 0.5, chance.random() < 0.3
        rows = chance.choice([SAMPLES, SAMPLES, 14_000])
        self.first = torch.zeros(rows, 5, dtype=dtype) if self.lazy else (3 * torch.rand(5, rows)).to(dtype).T
        self.register_buffer("bank", None if self.lazy else self.first.clone())
        self.register_buffer("constant", torch.tensor([torch.inf, 0.1], **DOUBLE))

    def forward(self, x, rows):
        if self.bank is None:
            self.bank = self.first.clone()
        out = x + self.bank[rows].double() * self.constant[1]
        values = (4 * x.detach().abs()).floor().clamp(max=9).to(self.bank.dtype)
        if self.replaces:
            self.bank = self.bank.index_put((rows,), values)
        else:
            self.bank[rows] = values
        return out


class Visits(nn.Module):
    """Grows to the largest sample number that it has seen."""

    def __init__(self, chance):
        super().__init__()
        self.register_buffer("visits", torch.zeros(chance.choice([0, 1, 9]), dtype=torch.int32))

    def forward(self, x, rows):
        self.visits = F.pad(self.visits, (0, max(0, int(rows.max()) + 1 - len(self.visits))))
        self.visits[rows] += 1
        return x / self.visits[rows, None]


class Clock(nn.Module):
    def __init__(self, chance):
        super().__init__()
        self.register_buffer("time", torch.ones((), **DOUBLE))
        self.register_buffer("ticks", torch.tensor(0))

    def forward(self, x, rows):
        self.time, self.ticks = self.time * 0.9, self.ticks + self.training
        return x * self.time


class Teacher(nn.Module):
    """The gradient passes through the frozen copy."""

    def __init__(self, chance):
        super().__init__()
        self.student = nn.Linear(5, 5, **DOUBLE)
        self.teacher = copy.deepcopy(self.student) if chance.random() < 0.5 else nn.Linear(5, 5, **DOUBLE)
        self.teacher.requires_grad_(False)
        self.update = chance.choice([in_place, assigning, without_grad])

    def forward(self, x, rows):
        for key, query in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            self.update(key, query)
        return self.student(x).tanh() + self.teacher(x).tanh()


class Layers(nn.Module):
    """Tied, frozen or spectrally normalised layers, and one that only some samples reach or none."""

    def __init__(self, chance):
        super().__init__()
        self.one, self.two, self.rare = (nn.Linear(5, 5, **DOUBLE) for _ in range(3))
        self.reaches = chance.choice([0, 2])
        kind = chance.choice(["tied", "frozen", "spectral"])
        if kind == "tied":
            self.two.weight = self.one.weight
        elif kind == "frozen":
            self.two.requires_grad_(False)
        else:
            nn.utils.parametrizations.spectral_norm(self.two)

    def forward(self, x, rows):
        if (chosen := rows < self.reaches).any():
            x = x + self.rare(x) * chosen[:, None]
        return self.two(self.one(x).tanh())


class Net(nn.Module):
    def __init__(self, seed):
        super().__init__()
        chance = random.Random(seed)
        torch.manual_seed(seed)
        kinds = chance.choices([Bank, Bank, Visits, Clock, Teacher, Layers], k=chance.randint(2, 4))
        self.stem, self.head = nn.Linear(5, 5, **DOUBLE), nn.Linear(5, 3, **DOUBLE)
        self.parts = nn.ModuleList(kind(chance) for kind in kinds)
        self.joins = chance.random() < 0.4
        self.register_buffer("counts", torch.zeros(3, dtype=torch.int64))
        self.register_buffer("history", torch.zeros(0, **DOUBLE))
        self.centre = nn.Parameter(torch.zeros(3, **DOUBLE), requires_grad=False)

    def forward(self, x, y, rows):
        x = self.stem(x)
        for part in self.parts:
            x = part(x, rows)
        logits = self.head(x)
        return abreast.BatchLoss(self.loss, logits, y) if self.joins else F.cross_entropy(logits, y)

    def loss(self, logits, y):
        self.counts += y.bincount(minlength=3)
        self.history = torch.cat([self.history, logits.detach().std()[None]])
        loss = F.cross_entropy(logits - self.centre, y, weight=1 / (1.0 + self.counts.double()))
        self.centre.data.lerp_(logits.detach().amax(0), 0.3)
        return loss + self.history.mean() * logits.mean(0).square().sum()


def step(model, batch):
    return model(*batch)


def compare(seed, folder):
    chance = random.Random(-seed)
    batches = make_batches(SAMPLES, chance.choice([4, 6, 9]))
    batches = with_nan(batches, chance.randrange(3)) if chance.random() < 0.5 else batches
    val = make_batches(SAMPLES, 10) if chance.random() < 0.4 else None
    rho, sizes = chance.choice([None, None, 0.05]), chance.choices([None, 1, 2, 3, 5], k=2)
    pause = chance.choice([None, 1, 2]) if val is None else None
    with said() as texts:
        if pause:
            trainer_of(Net(seed), step, sizes[0], rho, run_dir=folder).fit(batches, steps=pause)
        trainer = trainer_of(model := Net(seed), step, sizes[1], rho, run_dir=folder if pause else None)
        trainer.fit(batches, val, epochs=2, resume=bool(pause))
    expected = plain_fit(Net(seed), step, batches, 2, rho, val)
    try:
        assert_same_weights(model, expected)
        assert texts == []
    except AssertionError as error:
        raise AssertionError(f"seed {seed}: {rho=} {sizes=} {pause=} val={bool(val)} {model} {error}") from None


@pytest.mark.parametrize("seed", SEEDS)
def test_on_one_process(seed, tmp_path):
    compare(seed, tmp_path)


def on_ranks(folder):
    for seed in SEEDS[::3]:
        compare(1000 + seed, folder / str(seed))


test_on_three_ranks = together(on_ranks)
