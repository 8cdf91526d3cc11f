"""With bitwise=True, the merged buffers have the same bits on any number of processes."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import abreast
from tests.reference import assert_same_weights, make_model
from tests.update.stateful import DOUBLE, make_batches, said


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.range = make_model(nn.BatchNorm1d(8)), Observer()
        self.centre = nn.Parameter(torch.zeros(5, **DOUBLE), requires_grad=False)
        self.register_buffer("mean", torch.zeros(5, **DOUBLE))
        self.register_buffer("large", torch.zeros(14_000, 5, **DOUBLE))
        self.register_buffer("zero", torch.zeros(3, dtype=torch.float16))
        self.register_buffer("phase", torch.ones(30, dtype=torch.complex128))
        self.register_buffer("seen", torch.zeros(30, dtype=torch.bool))
        self.register_buffer("grown", None)

    def forward(self, x, rows):
        self.mean.lerp_(x.mean(0), 0.3)
        self.large.lerp_(x.mean(0), 0.3)
        self.centre.data.lerp_(x.mean(0), 0.3)
        self.range.min_val.copy_(torch.minimum(self.range.min_val, x.min()))
        self.zero.neg_()
        self.phase[rows] *= -1j
        self.seen[rows] = True
        if self.training:
            self.grown = torch.cat([x.mean(0) if self.grown is None else self.grown, -self.mean[:1].abs() * 0])
        return self.net(x)

    def loss(self, logits, y):
        self.mean.mul_(0.9)
        return F.cross_entropy(logits, y)


class Observer(nn.Module):
    calculate_qparams = None

    def __init__(self):
        super().__init__()
        self.register_buffer("min_val", torch.tensor(torch.inf, **DOUBLE))


def plain(model, batch):
    return F.cross_entropy(model(batch[0], batch[2]), batch[1])


def whole(model, batch):
    return abreast.BatchLoss(model.loss, model(batch[0], batch[2]), batch[1])


def states(bitwise=True):
    """After each batch and an evaluation. The batches have 1, 5, 2 and 1 pieces."""
    ((x, y, rows),), found = make_batches(30, 30), []
    batches = list(zip(*(each.split([4, 18, 5, 3]) for each in (x, y, rows)), strict=True))
    for step in plain, whole:
        model = Stateful()
        optimizer = torch.optim.SGD(model.net.parameters(), lr=0)
        with said():
            engine = abreast.Engine(model, optimizer, step, micro_batch_size=4, seed=0, bitwise=bitwise)
            for _ in range(2):
                for batch in engine.batches(batches):
                    engine.update(batch)
                    found.append(copy.deepcopy(model.state_dict()))
            engine.evaluate(batches)
            engine.close()
        found.append(model.state_dict())
    return found


def bits(state):
    return {name: value.numpy().tobytes() for name, value in state.items()}


def test_every_rule_gives_the_bits_of_one_process():
    alone = states()
    for state, usual in zip(alone, states(bitwise=False), strict=True):
        assert_same_weights(state, usual)
    assert alone[0]["zero"].signbit().all() and alone[0]["grown"][-1].signbit()
    for count in 2, 3:
        for found in abreast.launch(states, devices=count, timeout=60):
            for step, (state, expected) in enumerate(zip(map(bits, found), map(bits, alone), strict=True)):
                assert [name for name in expected if state[name] != expected[name]] == [], (count, step)
