"""Keep your own loop. On two processes, with accumulation and a short last batch, it ends where plain PyTorch does."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import abreast

torch.manual_seed(0)
x = torch.randn(101, 3, dtype=torch.float64)
loader = DataLoader(TensorDataset(x, x.sin().sum(1, keepdim=True)), batch_size=24)


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1)).double()
    return model, torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)


def step(model, batch):
    x, y = batch
    return F.mse_loss(model(x), y)


def plain_loop():
    model, optimizer = build()
    for _ in range(20):
        for batch in loader:
            optimizer.zero_grad()
            step(model, batch).backward()
            optimizer.step()
    return model


def engine_loop():
    model, optimizer = build()
    engine = abreast.Engine(model, optimizer, step, micro_batch_size=5)
    for epoch in range(20):
        for batch in engine.batches(loader):
            engine.update(batch)
        if epoch % 5 == 4:
            engine.world.print(f"epoch {epoch}: loss {engine.epoch_values()['loss']:.4f}")
    engine.close()
    return model.cpu()


model = abreast.launch(engine_loop, devices=["cpu", "cpu"])[0]
difference = max((a - b).abs().max() for a, b in zip(model.parameters(), plain_loop().parameters(), strict=True))
print(f"The largest difference from the plain loop's weights: {difference:.1e}")
assert difference < 1e-9 and step(model, loader.dataset.tensors) < 0.2
