"""The oracle: a plain one-process loop in float64. It imports nothing from abreast."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def make_data(samples=37, features=5, classes=3, seed=0, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(samples, features, generator=generator, dtype=torch.float64).to(dtype)
    return TensorDataset(x, torch.randint(classes, (samples,), generator=generator))


def make_loader(samples=37, batch_size=8, dtype=torch.float64, **options):
    return DataLoader(make_data(samples, dtype=dtype), batch_size=batch_size, **options)


def make_model(*middle, seed=0, dtype=torch.float64):
    """5 features to 3 classes; the layers in `middle` see 8 features."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(5, 8), *middle, nn.Tanh(), nn.Linear(8, 3)).to(dtype)


def make_sgd(model, lr=0.1, **options):
    """SGD, because Adam hides errors of gradient scale."""
    return torch.optim.SGD(model.parameters(), lr=lr, **{"momentum": 0.9, **options})


def loss_of(model, batch):
    x, y = batch
    return F.cross_entropy(model(x), y)


def plain_loop(model, optimizer, batches, epochs=1, loss=loss_of, scheduler=None, clip=None):
    """Trains in place and returns each step's loss."""
    losses = []
    for _ in range(epochs):
        for batch in batches:
            optimizer.zero_grad()
            value = loss(model, batch)
            value.backward()
            if clip is not None:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            if scheduler is not None:
                scheduler.step()
            losses.append(value.item())
    return losses


def assert_same_weights(actual, expected, tolerance=1e-9):
    """Takes models or state dicts. A tolerance of 0 asks for the same bits."""
    actual, expected = (m.state_dict() if isinstance(m, nn.Module) else m for m in (actual, expected))
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=tolerance, check_device=False)
