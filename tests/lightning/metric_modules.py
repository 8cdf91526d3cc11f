"""Modules whose hooks make metrics."""

import torchmetrics
from torch import nn
from torchmetrics import MeanMetric, MetricTracker

from tests.lightning.modules import Average, Plain


class Tracked(Plain):
    def __init__(self):
        super().__init__()
        self.losses, self.replaced = MetricTracker(MeanMetric(), maximize=False), MeanMetric()
        self.held = {"window": MetricTracker(torchmetrics.aggregation.RunningMean(3), maximize=False)}
        self.average = Average()

    def on_fit_start(self):
        self.whole_run = MeanMetric()

    def on_train_epoch_start(self):
        self.held["window"].increment()
        self.replaced, self.average = MeanMetric(), Average()

    def training_step(self, batch):
        loss = self.loss(batch)
        for metric in (self.held["window"], self.replaced, self.whole_run):
            metric.update(loss.detach())
        self.average.update(loss.item(), len(batch[0]))
        return loss

    def on_validation_epoch_start(self):
        self.losses.increment()
        self.anew = MeanMetric()

    def validation_step(self, batch):
        self.losses.update(self.loss(batch))
        self.anew.update(self.loss(batch))

    def on_train_epoch_end(self):
        self.log_dict({name: getattr(self, name).compute() for name in ("replaced", "whole_run", "anew")})
        self.log_dict({"losses": self.losses.compute_all().sum(), "windows": self.held["window"].compute_all().sum()})
        self.log("average", self.average.value)


class Appending(Plain):
    def __init__(self):
        super().__init__()
        self.each = nn.ModuleList()

    def on_validation_epoch_start(self):
        self.each.append(MeanMetric())

    def validation_step(self, batch):
        self.each[-1].update(self.loss(batch))


class TrackedInStep(Plain):
    def __init__(self):
        super().__init__()
        self.losses = MetricTracker(MeanMetric(), maximize=False)

    def training_step(self, batch):
        self.losses.increment()
        self.losses((loss := self.loss(batch)).detach())
        return loss


class LateMeter(Plain):
    """Its first validation makes a meter for the whole run, and an object that never changes."""

    meter = fixed = None

    def on_validation_epoch_start(self):
        self.meter, self.fixed = self.meter or Average(), self.fixed or Average()

    def validation_step(self, batch):
        self.meter.update(self.loss(batch).item(), len(batch[0]))

    def on_validation_epoch_end(self):
        self.log("so far", self.meter.value)


class FreshMeter(LateMeter):
    def on_validation_epoch_start(self):
        self.meter, self.fixed = Average(), self.fixed or Average()


class MadeEarly(Plain):
    def setup(self, stage):
        self.meter, self.mean = Average(), MeanMetric()

    def on_train_start(self):
        self.meters = {"loss": Average()}

    def training_step(self, batch):
        loss = self.loss(batch)
        for each in (self.meter, self.mean, self.meters["loss"]):
            each.update(loss.item(), len(batch[0]))
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))

    def on_train_epoch_end(self):
        self.log_dict({"meter": self.meter.value, "mean": self.mean.compute(), "in dict": self.meters["loss"].value})


class Slotted:
    __slots__ = ("count", "total", "value")
    __init__, update = Average.__init__, Average.update


class Grouped:
    def __init__(self):
        self.meters = {"loss": Average()}

    def update(self, *values):
        self.meters["loss"].update(*values)


class Holding(Plain):
    def __init__(self, kind):
        super().__init__()
        self.idle, self.meter = globals()[kind](), globals()[kind]()

    def training_step(self, batch):
        self.meter.update((loss := self.loss(batch)).item(), len(batch[0]))
        return loss
