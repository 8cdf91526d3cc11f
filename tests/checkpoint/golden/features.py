"""More stored runs, for the state that the run of make.py lacks. Each is broken off after STOP of its END steps.

    python -m tests.checkpoint.golden.features NAME

stores the run NAME if it is missing. One that a release has stored must never be made again or edited, and neither may
its script here, which stands for a user's.
"""

import json
import os
import random
import shutil
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import abreast
from abreast import callbacks, optim
from abreast.checkpoint.manifest import VERSION
from tests.checkpoint.golden.make import HERE, STOP, Stop, waves

END = 9
X, Y = waves(11, 3, phase=0), torch.arange(11) % 3
SEEN = []
"""The training batches of this process. A batch holds indices of X, so an order can be stored as JSON."""


def make_model(*middle):
    model = nn.Sequential(nn.Linear(3, 4), *middle, nn.Tanh(), nn.Linear(4, 3)).double()
    with torch.no_grad():
        for phase, parameter in enumerate(model.parameters(), 1):
            parameter.copy_(waves(*parameter.shape, phase=phase).half())  # the same bits on any CPU, for a fingerprint
    return model


def make_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)


def loss_of(model, rows):
    return F.cross_entropy(model(X[rows]), Y[rows])


def step(model, batch):
    rows = torch.cat(list(batch.values())) if isinstance(batch, dict) else batch
    if model.training and abreast.world().size == 1:
        SEEN.append(rows.tolist())
    return abreast.Output(loss_of(model, rows), weight=2 * len(rows))


def batches(samples=11, size=4, **options):
    return DataLoader(torch.arange(samples), batch_size=size, **options)


def trainer_for(model, run_dir, more, optimizer=None, step=step, **options):
    given = {"run_dir": run_dir, "callbacks": [callbacks.Checkpoint(keep=1, best=False), *more], "devices": "cpu"}
    return abreast.Trainer(model, optimizer or make_sgd(model), step, seed=0, progress=False, **given | options)


# Each script runs to its end, unless `more` has a callback that breaks it off. It returns the Trainer.


class Shuffling(IterableDataset):
    def __iter__(self):
        return iter(random.sample(range(11), 11))


def stream(run_dir, *more, average=None):
    optimizer = torch.optim.AdamW((model := make_model()).parameters(), lr=0.05)
    trainer = trainer_for(model, run_dir, more, optimizer, average=average or optim.EMA(0.5))
    trainer.fit(DataLoader(Shuffling(), batch_size=4), steps=END, resume=True)
    return trainer


class Told:
    """A scheduler that leaves the counting to its caller, as timm's do."""

    def __init__(self, optimizer):
        self.optimizer = optimizer

    def step(self, step):
        self.optimizer.param_groups[0]["lr"] = 0.2 / (1 + step)

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class Counting(IterableDataset):
    """A stream that keeps its own place."""

    place = 0

    def __iter__(self):
        while self.place < 6:
            self.place += 1
            yield self.place
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def zipped(run_dir, *more, average=None):
    optimizer = make_sgd(model := make_model(nn.BatchNorm1d(4)))
    average = average or optim.EMA(0.5, buffers=True, from_initial=True)
    trainer = trainer_for(model, run_dir, more, optimizer, scheduler=Told(optimizer), average=average)
    loaders = {"long": batches(shuffle=True), "short": batches(4, 2, shuffle=True)}
    loaders["stream"] = DataLoader(Counting(), batch_size=2)
    trainer.fit(abreast.data.Zip(loaders), tokens=138, resume=True)  # 23 samples in an epoch, of weight 2
    return trainer


def no_data(run_dir, *more):
    (model := make_model())[0].requires_grad_(False)
    trainer = trainer_for(
        model,
        run_dir,
        (),
        step=lambda model, batch: loss_of(model, torch.arange(abreast.position().step + 2)),
        callbacks=[callbacks.Checkpoint(keep=1, best=False, frozen=False), *more],
    )
    trainer.fit(steps=END, validate_every=2, resume=True)
    return trainer


class Showing(callbacks.Callback):
    def on_epoch_end(self, run):
        if run.step == 3:
            run.log_image("ramp", torch.arange(0, 240, 10, dtype=torch.uint8).reshape(4, 6))
            run.log_text("sample", "Zoë rows <home>.")


def paused(run_dir, *more):
    """It goes on with other data after an epoch. It is not stopped but paused, at a row that is the best so far."""
    shown = [Showing(), callbacks.Hyperparameters({"model": {"width": 4}, "note": "a trial"}), callbacks.CSVLogger()]
    trainer = trainer_for(make_model(), run_dir, (), callbacks=[callbacks.Checkpoint(keep=1), *shown])
    if not os.listdir(run_dir):
        trainer.fit(batches(), [torch.arange(11)], epochs=1)
    trainer.fit(batches(9, 3), [torch.arange(11)], steps=STOP if more else END, resume=True, new_data=True)
    return trainer


class Dying(callbacks.Callback):
    def on_step_start(self, run):
        if run.step == STOP and run.world.is_main:
            os.kill(os.getpid(), signal.SIGKILL)


def emergency(run_dir, *more):
    devices, more = (["cpu"] * 2, [Dying()]) if more else ("cpu", [])
    trainer = trainer_for(make_model(), run_dir, more, devices=devices, micro_batch_size=2, bitwise=True)
    trainer.fit(batches(), steps=END, resume=True)
    return trainer


def mesh(run_dir, *more, average=None):
    """Its weights, momenta and average are sharded, and divided by tensor parallelism too."""
    options = {}
    if more:
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        options = {"devices": ["cpu"] * 4, "strategy": abreast.strategies.FSDP(tensor=2, plan=plan)}
    trainer = trainer_for(make_model(), run_dir, more, average=average or optim.EMA(0.5), **options)
    trainer.fit(batches(), steps=END, resume=True)
    return trainer


def lightning(run_dir, *more):
    import torchmetrics
    from lightning.pytorch import LightningModule

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.save_hyperparameters({"width": 4})
            self.net, self.mean = make_model(), torchmetrics.MeanMetric().set_dtype(torch.float64)
            self.losses, self.loaded = [], None

        def training_step(self, rows, index):
            loss = loss_of(self.net, rows)
            self.losses.append(loss.item())
            self.mean.update(loss.detach())
            self.log("by_sample", loss, on_step=False, on_epoch=True, batch_size=len(rows))
            self.log("by_batch", self.mean, on_step=False, on_epoch=True)
            return loss

        def configure_optimizers(self):
            optimizer = make_sgd(self)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)]

        def on_save_checkpoint(self, checkpoint):
            checkpoint["saved_at"] = self.global_step

        def on_load_checkpoint(self, checkpoint):
            self.loaded = checkpoint["saved_at"]

    given = [callbacks.Checkpoint(keep=1, best=False), *more]
    trainer = abreast.from_lightning(Module(), run_dir=run_dir, callbacks=given, devices="cpu", seed=0, progress=False)
    trainer.fit(batches(), epochs=3, resume=True)
    return trainer


def tracker(run_dir, *more):
    """It is paused in mid-epoch, so its checkpoint must also take back that epoch's `on_train_epoch_end`."""
    from lightning.pytorch import LightningModule
    from torchmetrics import MeanMetric, MetricTracker

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.ends, self.remade = make_model(), [], MeanMetric().set_dtype(torch.float64)
            self.means = MetricTracker(MeanMetric().set_dtype(torch.float64), maximize=False)

        def on_train_epoch_start(self):
            self.means.increment()
            self.remade = MeanMetric().set_dtype(torch.float64)

        def training_step(self, rows, index):
            loss = loss_of(self.net, rows)
            self.means.update(loss.detach())
            self.remade.update(loss.detach())
            return loss

        def on_train_epoch_end(self):
            self.ends.append(self.remade.compute().item())

        def configure_optimizers(self):
            return make_sgd(self)

    given = [callbacks.Checkpoint(keep=1, best=False)]
    trainer = abreast.from_lightning(Module(), run_dir=run_dir, callbacks=given, devices="cpu", seed=0, progress=False)
    trainer.fit(batches(), steps=STOP if more else END, resume=True)
    return trainer


def store(script):
    name = f"v{VERSION}-{script.__name__.replace('_', '-')}"
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as unbroken:
        with suppress(abreast.errors.WorkerError):
            script(scratch, Stop())
        # Lock files name the host.
        shutil.copytree(scratch, HERE / name, ignore=shutil.ignore_patterns(".lock", ".writer*", ".job-*", ".turn"))
        log = Path(scratch, "log.jsonl").read_text(encoding="utf-8").replace(scratch, name)
        (HERE / name / "log.jsonl").write_text(log, encoding="utf-8")
        if script in (stream, zipped):  # a later release must go on in the order in which this one would have
            SEEN.clear()
            script(unbroken)
            (HERE / name / "order.json").write_text(json.dumps(SEEN) + "\n", encoding="utf-8")


if __name__ == "__main__":
    for each in sys.argv[1:]:
        store(globals()[each])
