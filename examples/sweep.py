"""Optuna searches for a learning rate and a width. Each trial trains on two processes, and poor ones are pruned early.

It needs optuna.
"""

import optuna
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import abreast

torch.manual_seed(0)
x = 3 * torch.rand(640, 2) - 1.5
y = x.prod(1, keepdim=True).sin()
train = DataLoader(TensorDataset(x[:512], y[:512]), batch_size=32, shuffle=True)
held_out = DataLoader(TensorDataset(x[512:], y[512:]), batch_size=128)


def step(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


class Prune(abreast.callbacks.Callback):
    def __init__(self, trial):
        self.trial = trial

    def on_epoch_end(self, run):
        self.trial.report(run.logs["val_loss"], run.epoch)
        if self.trial.should_prune():
            raise optuna.TrialPruned()


def objective(trial):
    rate, width = trial.suggest_float("rate", 1e-4, 1e-1, log=True), trial.suggest_int("width", 8, 64, log=True)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=rate)
    trainer = abreast.Trainer(model, optimizer, step, devices=["cpu", "cpu"], callbacks=[Prune(trial)], progress=False)
    return trainer.fit(train, held_out, epochs=8)[-1]["val_loss"]


pruner = optuna.pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=2)
study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0), pruner=pruner)
study.optimize(objective, n_trials=8)

pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
print(f"The best held-out loss is {study.best_value:.4f}, with {study.best_params}. {len(pruned)} trials were pruned.")
assert pruned and study.best_value < 0.1 * y.var()
