"""A GAN learns a tilted cloud of points: two models and two optimizers, each with its own step."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import abreast

torch.manual_seed(0)
STEPS = 600
points = torch.randn(4096, 2) @ torch.tensor([[1.0, 0.6], [0.0, 0.5]]) + torch.tensor([2.0, -1.0])
models = {
    "generator": nn.Sequential(nn.Linear(4, 32), nn.SiLU(), nn.Linear(32, 2)),
    "critic": nn.Sequential(nn.Linear(2, 32), nn.SiLU(), nn.Linear(32, 1)),
}


def generate(models, count):
    return models["generator"](torch.randn(count, 4, device=abreast.world().device))


def critic_step(models, real):
    real_score = models["critic"](real.requires_grad_())
    fake_score = models["critic"](generate(models, len(real)).detach())
    # Penalising the critic's slope at real points (R1) makes the game settle instead of circling.
    (slope,) = torch.autograd.grad(real_score.sum(), real, create_graph=True)
    return (F.softplus(-real_score) + F.softplus(fake_score)).mean() + 0.1 * slope.square().sum(1).mean()


def generator_step(models, real):
    return F.softplus(-models["critic"](generate(models, len(real)))).mean()


# Each batch runs the optimizers in this order.
steps = {"critic": critic_step, "generator": generator_step}
rates = {"critic": 1e-2, "generator": 2e-3}
optimizers = {name: torch.optim.Adam(models[name].parameters(), rates[name], betas=(0.5, 0.99)) for name in steps}
schedulers = {name: torch.optim.lr_scheduler.CosineAnnealingLR(optimizers[name], STEPS) for name in steps}
# With a fixed micro_batch_size, the noise is the same on any number of devices.
trainer = abreast.Trainer(models, optimizers, steps, scheduler=schedulers, devices=["cpu", "cpu"], micro_batch_size=64)
trainer.fit(DataLoader(points, 128, shuffle=True), steps=STEPS)

fakes = trainer.predict(DataLoader(points, 1024), lambda models, real: generate(models, len(real)))
mean_error = (fakes.mean(0) - points.mean(0)).abs().max()
covariance_error = (fakes.T.cov() - points.T.cov()).abs().max()
print(f"The generated points miss the mean by {mean_error:.3f} and the covariance by {covariance_error:.3f}.")
assert mean_error < 0.25 and covariance_error < 0.35
