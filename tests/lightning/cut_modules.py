"""Steps whose side effects show whether a batch was cut."""

import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.optim import lr_scheduler

import abreast
from abreast.verify.float64 import float64_by_default
from tests.lightning.modules import Plain, lightning_trainer, loader, strictly


class Seeing(Plain):
    def __init__(self):
        super().__init__()
        self.seen = []


class Scheduling(Seeing):
    """Changes the learning rate in the step, in a hook that reads the batch, and in validation."""

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        parts = [lr_scheduler.LinearLR(optimizer, total_iters=2), lr_scheduler.ExponentialLR(optimizer, 0.9)]
        self.scheduler = lr_scheduler.SequentialLR(optimizer, parts, [2])
        self.decay = Decay(optimizer)
        return optimizer

    def on_train_batch_start(self, batch, batch_idx):
        self.size = len(batch[0])
        self.optimizers().param_groups[0]["momentum"] *= 0.9

    def training_step(self, batch):
        self.scheduler.step()
        self.decay.step()
        self.log("rate", self.optimizers().param_groups[0]["lr"])
        return self.loss(batch)

    def validation_step(self, batch):
        self.optimizers().param_groups[0]["weight_decay"] += 0.01

    def on_train_epoch_end(self):
        self.seen.append([self.scheduler.last_epoch, self.optimizers().param_groups[0]["lr"]])


class Decay:
    def __init__(self, optimizer):
        self.optimizer, self.calls = optimizer, 0

    def step(self):
        self.calls += 1
        self.optimizer.param_groups[0]["lr"] *= 1 - 0.01 * self.calls


class Annealed(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net, self.temperature, self.features = net, 1.0, []

    def forward(self, x):
        if self.training:
            self.temperature *= 0.9
        else:
            self.features.append(self.net(x))
        return self.net(x) / self.temperature


class Layered(Seeing):
    def __init__(self):
        super().__init__()
        self.net = Annealed(self.net)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))

    def on_validation_epoch_end(self):
        self.seen.append([self.net.temperature, *self.net.features])
        self.net.features.clear()


class Keeping(Seeing):
    """Keeps the first rows, counts by class, and logs a mean that only some pieces have."""

    def __init__(self):
        super().__init__()
        self.counts = {}

    def validation_step(self, batch, batch_idx):
        x, y = batch
        if batch_idx == 0:
            self.sample = {"two": x[:2], "four": x[:4], "seven": y[:7].tolist()}
        for label in y.tolist():
            self.counts[label] = self.counts.get(label, 0) + 1
        if (x[:, 0] == x[:, 0].clamp(min=self.limit)).any():
            self.log("flag", float(batch_idx))

    def setup(self, stage):
        self.limit = min(x[:, 0].max().item() for x, _ in loader(13, seed=1))

    def on_validation_epoch_end(self):
        self.seen.append([self.sample, dict(self.counts)])
        self.counts.clear()


class Scoring(Seeing):
    """Its metrics fail or warn on a piece of one sample."""

    def __init__(self):
        super().__init__()
        self.r2, self.auroc = torchmetrics.R2Score(), torchmetrics.AUROC("binary")

    def training_step(self, batch):
        output = self(batch[0])[:, 0]
        self.log("r2", self.r2(output, batch[0][:, 0]), on_epoch=True)
        self.auroc(output.sigmoid(), (batch[1] > 0).long())
        return self.loss(batch)

    def validation_step(self, batch):
        pass


class Noisy(Seeing):
    """Its sums are random, by less than the tests' tolerance but by more than a probe's."""

    def validation_step(self, batch):
        noise = 1e-4 * (torch.randn_like(batch[0]) + torch.randint(9, batch[0].shape) + F.dropout(batch[0]))
        self.log("sum", 1e-8 * noise.sum() + 1e-7 * len(noise))


EXACT = {each.__name__: each for each in (Scheduling, Layered, Keeping, Scoring, Noisy)}


def data():
    return loader(23), loader(13, seed=1)


def by_lightning(name):
    with float64_by_default():
        module = EXACT[name]()
        (trainer := lightning_trainer(module, max_epochs=2)).fit(module, *data())
    return module.state_dict(), trainer.rows, module.seen


def by_abreast(name, **options):
    with float64_by_default():
        strictly()
        module = EXACT[name]()
        history = abreast.from_lightning(module, progress=False, **options).fit(*data(), epochs=2)
    rows = [{name: row[name] for name in row.keys() - {"loss", "step", "epoch"}} for row in history]
    return module.state_dict(), rows, module.seen
