"""How far each library's weights land from where they should: the table of docs/exactness.md.

Run: python benchmarks/exactness.py [--only abreast Lightning ...]
"""

import argparse
import logging
import os
import tempfile
import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from importlib.metadata import version
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms import Join
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

BATCH, EPOCHS, STOP, TOKENS = 24, 2, 6, 12


@dataclass(frozen=True)
class Run:
    processes: int = 2
    samples: int = 96
    accumulate: int = 1
    ragged: bool = False
    by_hand: bool = False  # the peers' step sums its loss and divides by an all-reduced count
    dropout: float = 0.0
    shuffle: bool = False
    resumed: bool = False  # from a checkpoint after STOP steps, in the middle of the second epoch

    @property
    def piece(self):
        return BATCH // (self.processes * self.accumulate)


# A run, and the library's own run that it should equal. None stands for the plain loop.
CASES = {
    "Control: 96 samples, 2 processes": (Run(), None),
    "Control: 96 samples, accumulation": (Run(processes=1, accumulate=3), None),
    "101 samples, 2 processes": (Run(samples=101), None),
    "101 samples, accumulation": (Run(processes=1, samples=101, accumulate=3), None),
    "Token loss, 2 processes": (Run(ragged=True), None),
    "The same, counting tokens by hand": (Run(ragged=True, by_hand=True), None),
    "Dropout, 2 processes against 1": (Run(dropout=0.3), Run(processes=1, accumulate=2, dropout=0.3)),
    "Resume with shuffling": (Run(shuffle=True, resumed=True), Run(shuffle=True)),
    "Resume with shuffling and dropout": (Run(shuffle=True, dropout=0.3, resumed=True), Run(shuffle=True, dropout=0.3)),
}


def make(run):
    """What a script has after its first lines: data, model, optimizer and seeded generators."""
    torch.manual_seed(0)
    x = torch.randn(run.samples, TOKENS, 5, dtype=torch.float64)
    y = (x[..., :3] + torch.randn_like(x[..., :3])).argmax(-1)
    if run.ragged:
        y[torch.arange(TOKENS) > torch.randint(TOKENS, (run.samples, 1))] = -100
    model = nn.Sequential(nn.Linear(5, 8), nn.Dropout(run.dropout), nn.Tanh(), nn.Linear(8, 3)).double()
    return TensorDataset(x, y), model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def loader_of(data, batch_size, kind=DataLoader, **options):
    # With a generator of its own, starting a loader leaves dropout's stream alone. That helps the peers to resume.
    return kind(data, batch_size, generator=torch.Generator().manual_seed(0), **options)


def loss_of(logits, y, by_hand=False):
    if not by_hand:
        return F.cross_entropy(logits.flatten(0, 1), y.flatten())
    count = (y != -100).sum()
    dist.all_reduce(count)
    return F.cross_entropy(logits.flatten(0, 1), y.flatten(), reduction="sum") * dist.get_world_size() / count


def plain_loop(run):
    data, model, optimizer = make(run)
    for _ in range(EPOCHS):
        for x, y in DataLoader(data, BATCH):
            optimizer.zero_grad()
            loss_of(model(x), y).backward()
            optimizer.step()
    return model


def with_abreast(run, folder):
    import abreast

    def step(model, batch):
        x, y = batch
        return abreast.Output(loss_of(model(x), y), weight=(y != -100).sum())

    def fit(**length):
        data, model, optimizer = make(run)
        options = {"micro_batch_size": run.piece, "run_dir": folder, "progress": False}
        trainer = abreast.Trainer(model, optimizer, step, devices=["cpu"] * run.processes, **options)
        trainer.fit(DataLoader(data, BATCH, shuffle=run.shuffle), resume=True, **length)
        return model

    if run.resumed:
        fit(steps=STOP)
    return fit(epochs=EPOCHS)


def with_lightning(run, folder):
    """Mid-epoch checkpoints use torchdata's StatefulDataLoader, as Lightning advises."""
    import lightning
    from torchdata.stateful_dataloader import StatefulDataLoader
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.data, self.model, self.optimizer = make(run)

        def train_dataloader(self):
            sampler = StatefulDistributedSampler(self.data, shuffle=run.shuffle)
            return loader_of(self.data, run.piece, StatefulDataLoader, sampler=sampler)

        def training_step(self, batch):
            return loss_of(self.model(batch[0]), batch[1], run.by_hand)

        def configure_optimizers(self):
            return self.optimizer

    def fit(checkpoint=None):
        module = Module()
        saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "stop", every_n_train_steps=STOP)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        where = {"accelerator": "cpu", "devices": run.processes, "strategy": "ddp", "precision": "64-true"}
        trainer = lightning.Trainer(
            max_epochs=EPOCHS, accumulate_grad_batches=run.accumulate, callbacks=[saving], **where, **quiet
        )
        trainer.fit(module, ckpt_path=checkpoint)
        return module.model

    model = fit()
    return fit(folder / "stop.ckpt") if run.resumed else model


def with_fabric(run, folder):
    """Its recipe for accumulation, with a step at the end of each epoch too. A resume skips the batches done."""
    from lightning import Fabric

    def fit(resume):
        fabric = Fabric(accelerator="cpu", devices=run.processes, strategy="ddp")  # "64-true" returns float32 logits
        fabric.launch()
        data, plain, optimizer = make(run)
        model, optimizer = fabric.setup(plain, optimizer)
        loader = loader_of(data, run.piece, sampler=DistributedSampler(data, shuffle=run.shuffle))
        state = {"model": model, "optimizer": optimizer, "done": 0}
        if resume:
            fabric.load(folder / "stop", state)
        for epoch in range(state["done"] // len(loader), EPOCHS):
            loader.sampler.set_epoch(epoch)
            for number, (x, y) in islice(enumerate(loader, 1), state["done"] % len(loader), None):
                accumulating = number % run.accumulate != 0 and number != len(loader)
                with fabric.no_backward_sync(model, enabled=accumulating):
                    fabric.backward(loss_of(model(x), y, run.by_hand) / run.accumulate)
                if not accumulating:
                    optimizer.step()
                    optimizer.zero_grad()
                state["done"] += 1
                if state["done"] == STOP:
                    fabric.save(folder / "stop", state)
        return plain

    model = fit(resume=False)
    return fit(resume=True) if run.resumed else model


def with_accelerate(run, folder, even_batches=True):
    """Token loss and accumulation follow its guide to samples of variable size, which counts the items by hand."""
    from accelerate import Accelerator, DataLoaderConfiguration

    def fit(resume):
        loading = DataLoaderConfiguration(use_seedable_sampler=True, even_batches=even_batches)
        accelerator = Accelerator(cpu=True, dataloader_config=loading)
        data, plain, optimizer = make(run)
        loader = loader_of(data, run.piece, shuffle=run.shuffle)
        model, optimizer, loader = accelerator.prepare(plain, optimizer, loader)
        done = STOP if resume else 0
        if resume:
            accelerator.load_state(folder)
        for epoch in range(done // len(loader) if resume else 0, EPOCHS):
            loader.set_epoch(epoch)
            skipped = resume and done % len(loader)
            batches = iter(accelerator.skip_first_batches(loader, skipped) if skipped else loader)
            # Join is what accelerator.join_uneven_inputs enters on GPUs. On CPUs that call does nothing.
            with nullcontext() if even_batches else Join([model]):
                while pieces := list(islice(batches, run.accumulate)):
                    count = sum((y != -100).sum() for _, y in pieces)
                    total = accelerator.gather(count).sum() if run.ragged else count * run.processes
                    for x, y in pieces:
                        summed = F.cross_entropy(model(x).flatten(0, 1), y.flatten(), reduction="sum")
                        accelerator.backward(summed * run.processes / total)
                    optimizer.step()
                    optimizer.zero_grad()
                    if (done := done + 1) == STOP and run.resumed:
                        accelerator.save_state(folder)
        accelerator.wait_for_everyone()
        return plain

    model = fit(resume=False)
    return fit(resume=True) if run.resumed else model


def with_accelerate_unpadded(run, folder):
    """Its other way with uneven data. The table shows the better of the two."""
    return with_accelerate(run, folder, even_batches=run.samples % BATCH == 0 or run.processes == 1)


def with_ignite(run, folder):
    """Its DeterministicEngine, which is made for resuming, is used wherever there is shuffling."""
    import ignite.distributed as idist
    from ignite.engine import Events, create_supervised_trainer
    from ignite.handlers import Checkpoint, DiskSaver

    def fit(resume):
        data, plain, optimizer = make(run)
        model = idist.auto_model(plain)
        loader = loader_of(data, run.piece, sampler=DistributedSampler(data, shuffle=run.shuffle))
        trainer = create_supervised_trainer(
            model,
            optimizer,
            lambda logits, y: loss_of(logits, y, run.by_hand),
            deterministic=run.shuffle,
            gradient_accumulation_steps=run.accumulate,
        )
        state = {"trainer": trainer, "model": model, "optimizer": optimizer}
        trainer.add_event_handler(Events.EPOCH_STARTED, lambda: loader.sampler.set_epoch(trainer.state.epoch - 1))
        if resume:
            Checkpoint.load_objects(state, torch.load(folder / f"checkpoint_{STOP}.pt", weights_only=False))
        else:
            saving = Checkpoint(state, DiskSaver(folder, require_empty=False))
            trainer.add_event_handler(Events.ITERATION_COMPLETED(once=STOP), saving)
        trainer.run(loader, max_epochs=EPOCHS)
        idist.barrier()
        return plain

    model = fit(resume=False)
    return fit(resume=True) if run.resumed else model


LIBRARIES = {
    "abreast": ("abreast", [with_abreast]),
    "Lightning": ("lightning", [with_lightning]),
    "Fabric": ("lightning", [with_fabric]),
    "Accelerate": ("accelerate", [with_accelerate, with_accelerate_unpadded]),
    "Ignite": ("pytorch-ignite", [with_ignite]),
}


def train_all(set_ups, runs, scratch):
    weights = {}
    for set_up in set_ups:
        for number, run in enumerate(runs):
            folder = scratch / f"{set_up.__name__}-{number}"
            weights[set_up.__name__, number] = flat(set_up(run, folder))
    return weights


def as_rank(rank, size, set_ups, runs, scratch):
    """The environment that torchrun gives, but the ranks meet through a file and talk over loopback only."""
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ.update({key: str(value) for key, value in ranks.items()}, TORCHELASTIC_RUN_ID="exactness")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{scratch}/meeting", rank=rank, world_size=size)
    weights = train_all(set_ups, runs, scratch)
    if rank == 0:
        torch.save(weights, scratch / "weights")
    dist.barrier()
    dist.destroy_process_group()


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def distances(library):
    """For each case, the largest difference of any weight, under the set-up that does best."""
    set_ups, weights = LIBRARIES[library][1], {}
    for size in (1, 2):
        runs = list(dict.fromkeys(run for pair in CASES.values() for run in pair if run and run.processes == size))
        with tempfile.TemporaryDirectory() as scratch:
            if library == "abreast":
                found = train_all(set_ups, runs, Path(scratch))
            else:
                torch.multiprocessing.spawn(as_rank, (size, set_ups, runs, Path(scratch)), nprocs=size)
                found = torch.load(Path(scratch, "weights"))
        weights |= {(name, runs[number]): value for (name, number), value in found.items()}

    def distance(name, run, twin):
        return (weights[name, run] - (weights[name, twin] if twin else flat(plain_loop(run)))).abs().max().item()

    return [min(distance(set_up.__name__, *case) for set_up in set_ups) for case in CASES.values()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    columns = {library: distances(library) for library in parser.parse_args().only}
    print(f"| Case | {' | '.join(columns)} |\n|{' --- |' * (len(columns) + 1)}")
    for title, *row in zip(CASES, *columns.values(), strict=True):
        print(f"| {title} | {' | '.join(f'{value:.2g}' for value in row)} |")
    moved = (flat(plain_loop(Run())) - flat(make(Run())[1])).abs().max()
    packages = dict.fromkeys(["torch", *(LIBRARIES[library][0] for library in columns)])
    print(f"\nTraining moves a weight by at most {moved:.2g}.", ", ".join(f"{p} {version(p)}" for p in packages))
