"""One epoch of training, written for each library as its documentation advises, on one process or on two."""

import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import abreast
from benchmarks.speed.works import Work, loss_of


@dataclass
class Setting:
    work: Work
    dataset: Any
    device: str = "cpu"
    rank: int = 0
    size: int = 1

    def __post_init__(self) -> None:
        self.ready = list(DataLoader(self.dataset, self.work.batch)) if self.work.source == "list" else None

    def loader(self, *, per_process: bool = True, sampler: bool = False) -> Any:
        """`sampler` is for the libraries that do not add a DistributedSampler themselves."""
        if self.ready:
            return self.ready
        batch = self.work.batch // self.size if per_process else self.work.batch
        order = {"sampler": DistributedSampler(self.dataset)} if sampler and self.size > 1 else {"shuffle": True}
        return DataLoader(self.dataset, batch, pin_memory=self.device != "cpu", **order)

    def moved(self, batch: Any) -> Any:
        return batch if self.device == "cpu" else [tensor.to(self.device, non_blocking=True) for tensor in batch]


def adamw(model: nn.Module, **options: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-3, **options)


def train(model: nn.Module, optimizer: Any, batches: Any, backward: Callable[..., Any] = torch.Tensor.backward) -> None:
    for batch in batches:
        optimizer.zero_grad()
        backward(loss_of(model, batch))
        optimizer.step()


def plain(model: nn.Module, setting: Setting) -> None:
    wrapped = DistributedDataParallel(model) if setting.size > 1 else model
    train(wrapped, adamw(model), map(setting.moved, setting.loader(sampler=True)))


def tuned(model: nn.Module, setting: Setting) -> None:
    """A fused optimizer, and batches indexed at once. On two processes it exchanges nothing."""
    x, y = setting.dataset.tensors
    order = torch.randperm(len(x))[setting.rank :: setting.size].split(setting.work.batch // setting.size)
    batches = setting.ready or ((x[rows], y[rows]) for rows in order)
    train(model, adamw(model, fused=True), map(setting.moved, batches))


def ours(model: nn.Module, setting: Setting, **options: Any) -> None:
    devices = "auto" if setting.size > 1 else [setting.device]
    trainer = abreast.Trainer(model, adamw(model), loss_of, devices=devices, **options)
    trainer.fit(setting.loader(per_process=False), epochs=1)


def _lightning() -> Any:
    import lightning

    warnings.filterwarnings("ignore", module="lightning.*")
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    return lightning


def _placement(setting: Setting) -> dict[str, Any]:
    return {"accelerator": setting.device, "devices": setting.size, "strategy": "ddp" if setting.size > 1 else "auto"}


def lightning(model: nn.Module, setting: Setting) -> None:
    library = _lightning()

    class Module(library.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: Any) -> torch.Tensor:
            return loss_of(self.model, batch)

        def configure_optimizers(self) -> Any:
            return adamw(self.model)

    data = iter(setting.ready) if setting.ready else setting.loader()  # it would take a list for several loaders
    library.Trainer(max_epochs=1, barebones=True, **_placement(setting)).fit(Module(), data)


def fabric(model: nn.Module, setting: Setting) -> None:
    tool = _lightning().Fabric(**_placement(setting))
    tool.launch()
    wrapped, optimizer = tool.setup(model, adamw(model))
    train(wrapped, optimizer, setting.ready or tool.setup_dataloaders(setting.loader()), tool.backward)


def accelerate(model: nn.Module, setting: Setting) -> None:
    from accelerate import Accelerator

    tool = Accelerator(cpu=setting.device == "cpu")
    assert tool.num_processes == setting.size
    train(*tool.prepare(model, adamw(model), setting.loader()), tool.backward)


def ignite(model: nn.Module, setting: Setting) -> None:
    import ignite.distributed as idist
    from ignite.engine import create_supervised_trainer

    logging.disable(logging.INFO)
    wrapped = idist.auto_model(model) if dist.is_initialized() else model
    trainer = create_supervised_trainer(wrapped, adamw(model), nn.functional.cross_entropy, device=setting.device)
    trainer.run(setting.loader(sampler=True), max_epochs=1)


PEERS = {"Lightning": lightning, "Fabric": fabric, "Accelerate": accelerate, "Ignite": ignite}
ALONE = {"plain": plain, "hand-tuned": tuned, "abreast": ours}
PAIR = {
    "DDP": plain,
    "no exchange": tuned,
    "abreast": ours,
    "abreast, gloo": partial(ours, strategy=abreast.strategies.DDP(transport="torch")),
}
GPU = ALONE | {f"abreast, {mode}": partial(ours, execution=mode) for mode in ("no-read", "cuda-graph")}
