"""Models whose steps write to their state, and the comparison of a fit with a plain loop."""

import contextlib
import copy
import warnings

import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast import comm
from abreast.errors import AbreastWarning
from tests.reference import assert_same_weights, make_data, make_model, make_sgd

DOUBLE = {"dtype": torch.float64}


def make_batches(samples=20, size=8):
    """Ready batches of (x, y, the samples' numbers)."""
    x, y = make_data(samples).tensors
    order = torch.randperm(samples, generator=torch.Generator().manual_seed(1))
    return [(x[rows], y[rows], rows) for rows in order.split(size)]


def whole_loss(model, step, batch):
    result = step(model, batch)
    return result.fn(*result.values) if isinstance(result, abreast.BatchLoss) else result


def plain_fit(model, step, batches, epochs=2, rho=None, val=None):
    """A skipped batch leaves no trace, and SAM's second pass starts and ends as the first did."""
    optimizer = make_sgd(model)
    for _ in range(epochs):
        for batch in batches:
            if batch[0].isnan().any():
                continue
            twin = copy.deepcopy(model)
            optimizer.zero_grad()
            whole_loss(model, step, batch).backward()
            if rho:
                pairs = [
                    (p, t) for p, t in zip(model.parameters(), twin.parameters(), strict=True) if p.grad is not None
                ]
                norm = torch.cat([p.grad.flatten() for p, _ in pairs]).norm() + 1e-12
                for parameter, moved in pairs:
                    moved.data += rho * parameter.grad / norm
                twin.zero_grad()
                whole_loss(twin, step, batch).backward()
                for parameter, moved in pairs:
                    parameter.grad = moved.grad
            optimizer.step()
        model.eval()
        with torch.no_grad():
            for batch in val or ():
                whole_loss(model, step, batch)
        model.train()
    return model


@contextlib.contextmanager
def said():
    """Collects the texts of abreast's warnings, except those of a skipped step."""
    texts = []
    if world := comm.current():
        world.member.warned.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(w.message) for w in caught if w.category is AbreastWarning and "was skipped" not in str(w.message)]


def trainer_of(model, step, size=None, rho=None, **options):
    optimizer = abreast.optim.SAM(make_sgd(model), rho) if rho else make_sgd(model)
    if comm.current() is None:
        options.setdefault("devices", 1)
    return abreast.Trainer(model, optimizer, step, micro_batch_size=size, progress=False, seed=0, **options)


def assert_exact(build, step, size, batches=None, rho=None, val=None, epochs=2, **options):
    """The plain loop's weights and buffers, with no warning."""
    batches, model = batches or make_batches(), build()
    with said() as texts:
        trainer_of(model, step, size, rho, **options).fit(batches, val, epochs=epochs)
    assert_same_weights(model, plain_fit(build(), step, batches, epochs, rho, val))
    assert texts == []
    return model


def with_nan(batches, index):
    batches = copy.deepcopy(batches)
    batches[index][0][-1, 0] = torch.nan
    return batches


def with_buffers(**buffers):
    model = make_model()
    for name, value in buffers.items():
        model.register_buffer(name, None if value is None else value.clone())
    return model


def bank_model(rows=20):
    return with_buffers(
        bank=torch.full((rows, 3), 0.3, **DOUBLE),
        loss=torch.full((rows,), torch.nan),
        visits=torch.zeros(rows, dtype=torch.int16),
        seen=torch.zeros(3, dtype=torch.bool),
        phase=torch.ones(rows, dtype=torch.complex128),
        steps=torch.tensor(0),
    )


def bank_step(model, batch):
    x, y, rows = batch
    logits = model(x)
    loss = F.cross_entropy(logits, y) + (logits - model.bank[rows]).square().mean()
    model.bank[rows] = 0.6 * model.bank[rows] + 0.4 * logits.detach()
    model.loss[rows[y > 0]] = x[y > 0, 0].float()
    model.visits[rows] += 1
    model.seen[y] = True
    model.phase[rows] *= 1j
    model.steps += 1
    return loss


def in_place(key, query):
    key.data.mul_(0.8).add_(query.data, alpha=0.2)


def assigning(key, query):
    key.data = 0.8 * key.data + 0.2 * query.data


@torch.no_grad()
def without_grad(key, query):
    key.lerp_(query, 0.2)


class Moco(nn.Module):
    def __init__(self, update=in_place, start=0):
        super().__init__()
        self.query, self.update, self.start = make_model(), update, start
        self.key = copy.deepcopy(self.query).requires_grad_(False)
        self.register_buffer("queue", torch.zeros(12, 3, **DOUBLE))
        self.register_buffer("at", torch.tensor(0))
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x):
        if not self.start or self.steps >= self.start:
            for key, query in zip(self.key.parameters(), self.query.parameters(), strict=True):
                self.update(key, query)
        self.steps += 1
        return self.query(x), self.key(x.flip(1))

    def contrast(self, queries, keys):
        logits = queries @ torch.cat([keys, self.queue]).T
        self.enqueue(keys)
        return F.cross_entropy(logits, torch.arange(len(keys)))

    def enqueue(self, keys):
        self.queue[(self.at + torch.arange(len(keys))) % len(self.queue)] = keys.detach()
        self.at.copy_((self.at + len(keys)) % len(self.queue))


def distilling(model, batch):
    queries, keys = model(batch[0])
    return F.cross_entropy(queries, batch[1]) + (queries - keys).square().mean()


def contrasting(model, batch):
    return abreast.BatchLoss(model.contrast, *model(batch[0]))
