"""How long a checkpoint stalls training, against torch.save with fsync, and how much memory it takes.

python benchmarks/checkpoint.py [--megabytes 200] [--saves 7] [--processes 1] [--folder DIR] [--url URL]

It fails unless the median stall is at most a third of torch.save's time and memory grows by at most one copy of the
state (and 10% for the allocator). For the memory of several processes, see memory.py. Choose a folder on the disk that
your runs use. With --url the run goes to a new folder there, which stays.
"""

import argparse
import os
import resource
import sys
import tempfile
import time
import uuid
from pathlib import Path
from statistics import median

import torch
from torch import nn
from torch.utils.data import DataLoader

import abreast
from abreast.callbacks import Callback, Checkpoint
from abreast.storage.paths import as_location, remove_folder

WIDTH = 1024
EVERY = 12  # steps between saves: long enough for a write to finish


class Clock(Callback):
    """Notes the time between steps, which is where a save happens."""

    def __init__(self):
        self.between, self.ended = {}, None

    def on_step_start(self, run):
        if self.ended is not None:
            self.between[run.step] = time.perf_counter() - self.ended

    def on_step_end(self, run):
        self.ended = time.perf_counter()


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def step(model, x):
    return model(x).square().mean()


def train(model, optimizer, steps, processes, *callbacks, run_dir=None):
    clock, data = Clock(), DataLoader(torch.randn(64 * (steps + 1), WIDTH), batch_size=64)
    options = {"devices": ["cpu"] * processes, "callbacks": [clock, *callbacks], "run_dir": run_dir, "progress": False}
    abreast.Trainer(model, optimizer, step, **options).fit(data, steps=steps)
    return clock


def torch_save(state, path):
    began = time.perf_counter()
    with open(path, "wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, default=200)
    parser.add_argument("--saves", type=int, default=7)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--url")
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    layers = max(1, round(arguments.megabytes * 1e6 / (12 * WIDTH**2)))  # weights and Adam's two moments
    model = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)) for _ in range(layers)))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    size, steps = 3 * sum(p.nbytes for p in model.parameters()), EVERY * arguments.saves + 1

    url = arguments.url and f"{arguments.url}/{uuid.uuid4().hex}"
    if url:  # the driver's own memory is no part of the state's
        train(nn.Linear(WIDTH, 1), lambda model: torch.optim.SGD(model.parameters()), 1, 1, run_dir=url)
        remove_folder(as_location(url))
    train(model, optimizer, steps, arguments.processes)
    before = peak_bytes()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        saving = Checkpoint(every=EVERY, keep=2, best=False)
        clock = train(model, optimizer, steps, arguments.processes, saving, run_dir=url or folder)
        growth = peak_bytes() - before
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        plain = median(torch_save(state, Path(folder, f"{number}.pt")) for number in range(arguments.saves))

    stalls = [clock.between[number] for number in range(EVERY, steps, EVERY)]
    print(f"state                      {size / 1e6:.0f} MB")
    print(f"torch.save with fsync      {plain * 1e3:.0f} ms (median of {arguments.saves})")
    for name, stall in {"median": median(stalls), "first save": stalls[0], "longest": max(stalls)}.items():
        print(f"stall, {name:<20}{stall * 1e3:.0f} ms, {stall / plain:.2f} of that")
    if arguments.processes > 1:
        return int(median(stalls) > plain / 3)
    print(f"peak memory                {growth / 1e6:+.0f} MB, {growth / size:.2f} copies of the state")
    return int(median(stalls) > plain / 3 or growth > 1.1 * size)


if __name__ == "__main__":
    sys.exit(main())
