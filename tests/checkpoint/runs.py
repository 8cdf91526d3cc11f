"""A small run in which everything that a resume could lose changes the result."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

import abreast
from abreast.callbacks import Callback
from tests.reference import make_data, make_loader, make_model, make_sgd


class Augmented(Dataset):
    def __init__(self, samples=22, dtype=torch.float64):
        self.data, self.loaded = make_data(samples, dtype=dtype), []

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        self.loaded.append(index)
        x, y = self.data[index]
        return x + 0.1 * (torch.randn(5) + random.random() + np.random.rand()), y


class Diary(Callback):
    """Remembers each step's loss and rate, across checkpoints."""

    def __init__(self):
        self.entries = []

    def on_step_end(self, run):
        self.entries.append((run.step, run.result.loss, run.engine.optimizers[""].param_groups[0]["lr"]))

    def state_dict(self):
        return {"entries": self.entries}

    def load_state_dict(self, state):
        self.entries = list(state["entries"])


class At(Callback):
    """Calls `action(run)` on one rank after one step."""

    def __init__(self, step, action, rank=0):
        self.step, self.action, self.rank = step, action, rank

    def on_step_end(self, run):
        if (run.step, run.world.rank) == (self.step, self.rank):
            self.action(run)


def stop(run):
    run.stop()


def crash(run):
    raise ZeroDivisionError("the power went")


def step(model, batch):
    x, y = batch
    logits = model(x)
    return abreast.Output(F.cross_entropy(logits.float() if x.dtype != torch.float64 else logits, y), logits, y)


def trainer_for(run_dir, *callbacks, model=None, optimizer=None, **options):
    model = make_model() if model is None else model
    options = {"devices": "cpu", "progress": False, "callbacks": callbacks, "run_dir": run_dir} | options
    return abreast.Trainer(model, optimizer or make_sgd(model), options.pop("step", step), **options)


def rich_run(run_dir, *callbacks, train=None, dtype=torch.float64, resume=True, fit=None, **options):
    """Three epochs of four steps. Returns all that should not depend on where it was interrupted."""
    model, diary = make_model(nn.BatchNorm1d(8), nn.Dropout(0.3), dtype=dtype), Diary()
    optimizer, average = make_sgd(model), abreast.optim.EMA(0.8)
    options = {"seed": 5, "micro_batch_size": 2, "average": average} | options
    metrics = {"accuracy": abreast.metrics.Accuracy(), "auc": abreast.metrics.AUC()}
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 7], 0.5)
    trainer = trainer_for(
        run_dir, diary, *callbacks, model=model, optimizer=optimizer, scheduler=scheduler, metrics=metrics, **options
    )
    train = DataLoader(Augmented(dtype=dtype), batch_size=6, shuffle=True) if train is None else train
    fit = {"epochs": 3, "validate_every": 3, "resume": resume and run_dir is not None} | (fit or {})
    history = trainer.fit(train, make_loader(14, dtype=dtype), **fit)
    return {
        "weights": dict(model.state_dict()),
        "momentum": [state["momentum_buffer"] for state in optimizer.state.values()],
        "average": average.weights(),
        "history": list(history),
        "diary": diary.entries,
    }


def assert_same_run(actual, expected, tolerance=0):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, equal_nan=True)
