"""LightningModules as people write them, and Lightning's own Trainer as the oracle. It takes seconds to import."""

import logging
import warnings
from collections import defaultdict

import lightning.pytorch as pl
import pytorch_lightning
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import abreast
from abreast.verify.float64 import float64_by_default

EPOCHS = 3


def loader(count, batch_size=8, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 4, generator=generator)
    y = (x[:, :3] + torch.randn(count, 3, generator=generator)).argmax(1)
    return DataLoader(TensorDataset(x, y), batch_size=batch_size)


def network(outputs=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, outputs))


class Data(pl.LightningDataModule):
    """On three processes the last batches, of 2 and 1 samples, leave some ranks a filler."""

    def __init__(self, batch_size=8):
        super().__init__()
        self.save_hyperparameters()
        self.calls = []

    def prepare_data(self):
        self.calls.append("prepare_data")

    def setup(self, stage):
        self.calls.append(f"setup {stage == 'fit'}")
        self.classes = 3

    def teardown(self, stage):
        self.calls.append("teardown")

    def train_dataloader(self):
        self.calls.append("train_dataloader")
        return loader(26, self.hparams.batch_size // self.trainer.world_size)

    def val_dataloader(self):
        self.calls.append("val_dataloader")
        return loader(17, seed=1)

    def test_dataloader(self):
        return loader(13, seed=2)

    def predict_dataloader(self):
        return loader(11, seed=3)


class Plain(pl.LightningModule):
    def __init__(self, lr=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.net = network()

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.lr, momentum=0.9)


class Classifier(Plain):
    """Logs metrics as objects, in collections, and by the values that they return."""

    def __init__(self, lr=0.05):
        super().__init__(lr)
        options = {"task": "multiclass", "num_classes": 3, "average": "macro"}
        self.f1, self.batch_f1 = torchmetrics.F1Score(**options), torchmetrics.F1Score(**options)
        scores = [torchmetrics.Precision(**options), torchmetrics.Recall(**options), torchmetrics.AUROC(**options)]
        self.scores = torchmetrics.MetricCollection(scores, prefix="val_")
        self.mean_loss, self.best = torchmetrics.MeanMetric(), torchmetrics.MinMetric()

    def on_train_start(self):
        self.best.reset()

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        self.f1(logits, batch[1])
        self.log("train_f1", self.f1, on_step=True, on_epoch=True)
        self.log("batch_f1", self.batch_f1(logits, batch[1]), on_step=False, on_epoch=True)
        self.log("running_f1", self.batch_f1.compute())
        self.log("train_loss", loss, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.scores.update(self(batch[0]).softmax(1), batch[1])
        self.mean_loss(self.loss(batch))
        self.log_dict(self.scores)
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def on_validation_epoch_end(self):
        self.best(self.mean_loss.compute())
        self.mean_loss.reset()
        self.log("best", self.best.compute())

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch))

    def predict_step(self, batch, batch_idx):
        return self(batch[0]) + batch_idx

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr)
        scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Average:
    def __init__(self):
        self.total = self.count = self.value = 0

    def update(self, mean, count):
        self.total, self.count = self.total + mean * count, self.count + count
        self.value = self.total / self.count


class Collector(Plain):
    """Keeps its results in lists, dicts and counters of its own, and reduces them at the epoch's end."""

    def __init__(self):
        super().__init__(lr=1.0)
        self.outputs, self.losses, self.labels, self.by_name = [], [], [], defaultdict(list)
        self.correct = self.batches = 0
        self.average = Average()
        self.confusion = torch.zeros(3, 3, dtype=torch.int64)

    def training_step(self, batch, batch_idx):
        self.losses.append(loss := self.loss(batch))
        self.batches += 1
        self.average.update(loss.item(), len(batch[0]))
        return {"loss": loss}

    def on_train_epoch_end(self):
        self.log_dict({"mean_of_batches": torch.stack(self.losses).mean(), "batches": float(self.batches)})
        self.log("average", self.average.value)
        self.losses.clear()

    def validation_step(self, batch, batch_idx):
        (x, y), logits = batch, self(batch[0])
        total = F.cross_entropy(logits, y, reduction="sum")
        self.outputs.append({"loss": self.loss(batch), "total": total, "logits": logits, "n": len(x), "at": batch_idx})
        self.labels.extend(y.tolist())
        self.by_name["largest"].append(logits.max().item())
        self.by_name["squeezed"].append(logits[:, 0].squeeze())
        self.correct += (logits.argmax(1) == y).sum().item()
        self.confusion.index_put_((y, logits.argmax(1)), torch.tensor(1), accumulate=True)

    def on_validation_epoch_end(self):
        logits = self.all_gather(torch.cat([each["logits"] for each in self.outputs]))
        self.log("val_loss", F.cross_entropy(logits, torch.tensor(self.labels)))
        self.log("val_means", torch.stack([each["loss"] for each in self.outputs]).mean())
        self.log("val_total", sum(each["total"] * (each["at"] + 1) / each["n"] for each in self.outputs))
        self.log("val_largest", sum(self.by_name.pop("largest")))
        self.log("val_squeezed", self.by_name.pop("squeezed")[0].std())
        self.log("val_accuracy", self.correct / len(self.labels))
        self.log("val_confusion", (self.confusion * torch.arange(9.0).view(3, 3)).sum())
        self.outputs.clear()
        self.labels, self.correct = [], 0

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_loss"}


class Tagger(pytorch_lightning.LightningModule):
    """Of the other package, with loaders of its own, dict batches, several validation loaders, and every reduction."""

    def setup(self, stage):
        if not hasattr(self, "net"):
            self.net = network()

    def _loader(self, count, seed):
        return DataLoader([{"x": x, "labels": y} for x, y in loader(count, seed=seed).dataset], batch_size=7)

    def train_dataloader(self):
        return self._loader(20, 0)

    def val_dataloader(self):
        return [self._loader(16, 1), self._loader(9, 2)]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch | {"x": batch["x"] * (2 + dataloader_idx)}

    def training_step(self, batch, batch_idx):
        labels = batch.pop("labels")
        loss = F.cross_entropy(self.net(batch["x"]), labels)
        self.log("rate", self.optimizers().param_groups[0]["lr"])
        self.log("fixed", loss, on_step=False, on_epoch=True, batch_size=7)
        return None if self.global_step == 1 else loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        logits, labels = self.net(batch["x"]), batch["labels"]
        counted = (labels != 0).sum()
        loss = F.cross_entropy(logits, labels, ignore_index=0, reduction="sum") / counted.clamp(min=1)
        self.log("token_loss", loss, batch_size=counted)
        self.log("hits", (logits.argmax(1) == labels).sum().double(), reduce_fx="sum")
        self.log("hits_per_batch", (logits.argmax(1) == labels).sum().double())
        if (labels == 2).any():
            self.log("rare", logits[labels == 2].mean(), batch_size=(labels == 2).sum())
        self.log("top", logits.max(), reduce_fx=torch.max)
        self.log("least_mean", logits.mean(), reduce_fx="min")
        self.log(f"own_{dataloader_idx}", logits.mean(), on_step=True, add_dataloader_idx=False)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.05)
        warm_up = {"scheduler": lr_scheduler.LinearLR(optimizer, total_iters=4), "interval": "step", "frequency": 2}
        return [optimizer], [warm_up, lr_scheduler.StepLR(optimizer, 1, 0.5)]


class ByEpoch:
    """A scheduler that is not torch's."""

    def __init__(self, optimizer):
        self.optimizer, self.calls = optimizer, 0

    def step(self, epoch):
        self.calls += 1
        self.optimizer.param_groups[0]["lr"] = 0.3 / (epoch + self.calls)

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Hooked(Plain):
    """Notes each hook with what it sees, and builds and trains itself by them."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def note(self, *what):
        rate = round(self.trainer.optimizers[0].param_groups[0]["lr"], 9) if self.trainer.optimizers else 0
        self.calls.append((*what, self.current_epoch, self.global_step, self.trainer.sanity_checking, rate))

    def setup(self, stage):
        self.net = network(self.trainer.datamodule.classes)
        self.net.temperature = 1.0

    def forward(self, x):
        return self.net(x) / self.net.temperature

    def on_train_epoch_start(self):
        self.note("on_train_epoch_start", self.training)
        self.net.temperature = 1 + self.current_epoch / self.trainer.max_epochs

    def on_train_batch_start(self, batch, batch_idx):
        self.note("on_train_batch_start", batch_idx)

    def training_step(self, batch, batch_idx):
        self.note("training_step", batch_idx, len(batch[0]))
        return {"loss": self.loss(batch) * (1 + self.global_step / 10), "logits": self(batch[0]).detach()}

    def on_before_optimizer_step(self, optimizer):
        self.note("on_before_optimizer_step")
        self.log("norm", self.net[0].weight.grad.norm(), on_epoch=True)

    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        self.clip_gradients(optimizer, 0.05, "value")

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.note("on_train_batch_end", batch_idx, self.trainer.is_last_batch)
        self.log("spread", outputs["logits"].std() + outputs["loss"] + batch[0].median(), on_epoch=True)
        with torch.no_grad():
            self.net[0].weight.mul_(0.99)

    def validation_step(self, batch, batch_idx):
        self.note("validation_step", batch_idx)
        self.log("val_loss", self.loss(batch))

    def on_train_epoch_end(self):
        self.note("on_train_epoch_end")
        self.log("twice", 2 * self.trainer.callback_metrics["val_loss"])

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [{"optimizer": optimizer, "lr_scheduler": ByEpoch(optimizer)}]

    def lr_scheduler_step(self, scheduler, metric):
        scheduler.step(self.current_epoch)


for _hook in (
    *("on_fit_start", "on_train_start", "on_after_backward", "on_validation_start", "on_validation_epoch_start"),
    *("on_validation_epoch_end", "on_validation_end", "on_train_end", "on_fit_end"),
):
    setattr(Hooked, _hook, lambda self, name=_hook: self.note(name, self.training))


class TwoDomains(Plain):
    """Two training loaders, of which the shorter starts again."""

    def train_dataloader(self):
        return [loader(24, 6), loader(12, 6, seed=1)]

    def training_step(self, batch, batch_idx):
        first, second = batch
        self.log("both", loss := self.loss(first) + 0.5 * self.loss(second), on_epoch=True)
        return loss


class Closure(Plain):
    """L-BFGS runs the step several times for each batch, in Lightning too."""

    def training_step(self, batch, batch_idx):
        self.log("passes", loss := self.loss(batch), on_epoch=True)
        return loss

    def configure_optimizers(self):
        return [torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=3)]


class Stopping(Collector):
    """Ends the run in the second epoch, from the hook `where`."""

    def __init__(self, where):
        super().__init__()
        self.where, self.calls = where, []

    def note(self, hook):
        self.calls.append((hook, self.current_epoch, self.global_step))
        if hook == self.where and self.global_step == 6 and self.trainer.is_global_zero:
            self.trainer.should_stop = True

    def on_train_batch_end(self, *arguments):
        self.note("on_train_batch_end")

    def on_validation_end(self):
        self.note("on_validation_end")

    def on_train_epoch_end(self):
        super().on_train_epoch_end()
        self.note("on_train_epoch_end")
        self.net[0].weight.data *= 0.9

    def on_train_end(self):
        self.note("on_train_end")


SHAPES = {each.__name__: each for each in (Classifier, Collector, Tagger, Hooked, TwoDomains, Closure)}


def data_for(module):
    return [] if isinstance(module, (Tagger, TwoDomains)) else [Data()]


def lightning_trainer(module, **options):
    package = pl if isinstance(module, pl.LightningModule) else pytorch_lightning
    for name in (package.__name__, "lightning.fabric", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)

    class Rows(package.Callback):
        def __init__(self):
            self.rows = []

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch:
                self.on_train_end(trainer, module)

        def on_train_end(self, trainer, module):
            self.rows.append({name: value.item() for name, value in trainer.callback_metrics.items()})

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = package.Trainer(accelerator="cpu", callbacks=[rows := Rows()], **quiet, **options)
    trainer.rows = rows.rows
    return trainer


def by_lightning(name, **options):
    """The module after Lightning has trained it, and its logged values after each epoch."""
    with float64_by_default(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        module = SHAPES[name]()
        trainer = lightning_trainer(module, **{"max_epochs": EPOCHS} | options)
        trainer.fit(module, *data_for(module))
    return module, trainer.rows


def strictly():
    """Makes each of abreast's warnings an error, but the one that a slow import on a busy machine brings."""
    warnings.simplefilter("error", abreast.errors.AbreastWarning)
    warnings.filterwarnings("ignore", "There has been no progress")


def by_abreast(name, **options):
    with float64_by_default(), warnings.catch_warnings():
        strictly()
        module = SHAPES[name]()
        history = abreast.from_lightning(module, progress=False, **options).fit(*data_for(module), epochs=EPOCHS)
    return module, list(history)


def all_by_abreast():
    """For the workers of one launch."""
    return {name: by_abreast(name) for name in SHAPES}
