"""A long run with validation, metrics, loader workers, logs and checkpoints, watched for leaks.

python benchmarks/soak.py [--steps 100000] [--devices 2]

Each process's memory, open files, threads and mappings are read after each of 100 epochs. The run fails if, from the
second fifth of the run to the last, the median memory grows by more than 2 MB or the median of a count grows by more
than the few that a write in progress explains.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import abreast
from abreast.callbacks import Callback, Checkpoint, EarlyStopping, Logger

EPOCHS = 100
ALLOWED = {"memory, MB": 2, "open files": 2, "threads": 1, "mappings": 8}


def measure(path):
    process = psutil.Process()
    maps = Path("/proc/self/maps")
    mappings = maps.read_bytes().count(b"\n") if maps.exists() else 0
    reading = [process.memory_info().rss / 1e6, process.num_fds(), process.num_threads(), mappings]
    with open(path, "a") as file:
        print(json.dumps(reading), file=file)


class WatchRanks(Callback):
    def __init__(self, folder):
        self.folder = folder

    def on_epoch_end(self, run):
        measure(self.folder / f"rank {run.world.rank}.readings")


class WatchCaller(Logger):
    def __init__(self, folder):
        self.folder = folder

    def log(self, record):
        if record["kind"] == "epoch":
            measure(self.folder / "caller.readings")


def step(model, batch):
    x, y = batch
    logits = model(x)
    return abreast.Output(F.cross_entropy(logits, y), preds=logits, target=y, logs={"spread": logits.std()})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--devices", type=int, default=2)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    batches = max(1, arguments.steps // EPOCHS)
    x = torch.randn(8 * batches, 10)
    train = DataLoader(TensorDataset(x, (x[:, 0] > x[:, 1]).long()), batch_size=8, shuffle=True)
    val = DataLoader(TensorDataset(*train.dataset[:64]), batch_size=16, num_workers=1)  # forked anew each epoch
    model = nn.Sequential(nn.Linear(10, 16), nn.BatchNorm1d(16), nn.Dropout(0.1), nn.Linear(16, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    with tempfile.TemporaryDirectory() as name:
        folder, began = Path(name), time.monotonic()
        saving = [Checkpoint(every=100, keep=2), EarlyStopping(patience=EPOCHS, restore_best=True)]
        trainer = abreast.Trainer(
            model,
            optimizer,
            step,
            devices=["cpu"] * arguments.devices,
            micro_batch_size=4,
            clip=1.0,
            metrics={"accuracy": abreast.metrics.Accuracy(), "auc": abreast.metrics.AUC()},
            callbacks=[*saving, WatchRanks(folder), WatchCaller(folder)],
            run_dir=folder / "run",
            progress=False,
        )
        history = trainer.fit(train, val, epochs=EPOCHS)
        readings = {p.stem: [*map(json.loads, p.read_text().splitlines())] for p in sorted(folder.glob("*.readings"))}

    print(f"{history[-1]['step']:,} steps on {arguments.devices} processes in {time.monotonic() - began:.0f} s")
    leaks = []
    for who, rows in readings.items():
        for (what, allowed), column in zip(ALLOWED.items(), zip(*rows, strict=True), strict=True):
            early, late = median(column[20:40]), median(column[80:])
            print(f"{who:<8}{what:<12}{early:>8.1f} ->{late:>8.1f}")
            leaks += [f"{who}: {what}"] * (late - early > allowed)
    print(f"growing: {'; '.join(leaks)}" if leaks else "all flat")
    return int(bool(leaks))


if __name__ == "__main__":
    sys.exit(main())
