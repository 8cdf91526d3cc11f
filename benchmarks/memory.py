"""The peak memory of a whole call on two worker processes, in multiples of the model's size. Linux only.

python benchmarks/memory.py [--megabytes 250] [--only NAME ...] [--folder DIR] [--trace]

Each case runs in a new process, which this one samples from the start of `fit` until it has returned. A sample is
the proportional set size of that process and all its descendants, with each of their shared-memory files counted
whole and once, mapped or not. From the largest sample it subtracts the level at which the same case trains with a
tiny model, or the peak with a tiny mapped file. Pages of files on disk are left out, since the kernel can drop them.
It fails if a case exceeds its limit.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

EPOCHS, BATCHES = 3, 3


class Case(NamedTuple):
    layers: int = 15
    optimizer: str = "SGD"
    saves: bool = False
    """With `run_dir` and `restarts`. A checkpoint is then written after each epoch."""
    mapped: bool = False
    """The model is tiny, and the size is that of a file, of which the dataset holds views."""
    limit: float | None = 5.5


CASES = {
    "plain": Case(),
    "restarts": Case(saves=True),
    "240-layers": Case(layers=240),
    "240-layers-restarts": Case(layers=240, saves=True),
    "4-layers": Case(layers=4),
    "4-layers-restarts": Case(layers=4, saves=True),
    "1-layer": Case(layers=1),
    "1-layer-restarts": Case(layers=1, saves=True),
    "momentum": Case(optimizer="momentum", limit=None),
    "momentum-restarts": Case(optimizer="momentum", saves=True, limit=None),
    "adam": Case(optimizer="Adam", limit=None),
    "adam-restarts": Case(optimizer="Adam", saves=True, limit=None),
    "memmap": Case(mapped=True, limit=0.25),
}


def train(case, megabytes, folder):
    """The measured process. It prints a line before and after the call."""
    import numpy as np
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, Dataset

    import abreast

    width = 8 if case.mapped else max(8, round((megabytes * 1e6 / 4 / case.layers) ** 0.5))
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(case.layers)))
    if case.optimizer == "Adam":
        optimizer = torch.optim.Adam(model.parameters())
    else:
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9 * (case.optimizer == "momentum"))

    class Views(Dataset):
        def __init__(self, rows):
            self.views = rows[:-1], rows[::-2], np.asarray(rows)[1:], torch.from_numpy(rows[2:])

        def __len__(self):
            return 4 * BATCHES

        def __getitem__(self, index):
            return torch.tensor(self.views[index % 4][index].tolist())

    data = torch.randn(4 * BATCHES, width)
    if case.mapped:
        np.save(folder / "rows.npy", np.ones((int(megabytes * 1e6) // 32 + 100, width), np.float32))
        data = Views(np.load(folder / "rows.npy", mmap_mode="r+"))
    options = {"run_dir": folder / "run", "restarts": 1} if case.saves else {}

    def step(model, x):
        time.sleep(0.1)  # so that a tiny model spends most of the call in training
        return model(x).square().mean()

    abreast.launch(int, devices=["cpu"] * 2)  # starts the fork server
    trainer = abreast.Trainer(model, optimizer, step, devices=["cpu"] * 2, progress=False, **options)
    print(flush=True)
    trainer.fit(DataLoader(data, batch_size=4), epochs=EPOCHS)
    print(flush=True)


def sample(root, devices):
    """The bytes that the process and its descendants hold. `devices` are those of shared-memory files."""
    private, files, mapped = 0, {}, {}
    for process in [root, *root.children(recursive=True)]:
        with contextlib.suppress(OSError):
            proc = Path(f"/proc/{process.pid}")
            fields = dict(line.split()[:2] for line in (proc / "smaps_rollup").read_text().splitlines()[1:])
            private += 1024 * int(fields.get("Pss_Anon:", 0))
            mapped[process.pid] = 1024 * int(fields.get("Pss_Shmem:", 0))
            for descriptor in (proc / "fd").iterdir():  # Python's mmap keeps one open too
                with contextlib.suppress(OSError):
                    if (status := descriptor.stat()).st_dev in devices:
                        files[status.st_dev, status.st_ino] = 512 * status.st_blocks
    return private + max(sum(files.values()), sum(mapped.values()))


def samples_of(name, megabytes, arguments):
    with open(os.memfd_create("probe")) as probe:
        devices = {os.fstat(probe.fileno()).st_dev, os.stat("/dev/shm").st_dev}
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        command = [sys.executable, __file__, "--train", name, "--megabytes", str(megabytes), "--folder", folder]
        with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as child:
            child.stdout.readline()
            os.set_blocking(child.stdout.fileno(), False)
            root, samples = psutil.Process(child.pid), []
            while child.stdout.read(1) is None:
                samples.append(sample(root, devices))
                time.sleep(0.01)
    if child.returncode:
        sys.exit(f"The case {name} failed.")
    if arguments.trace:
        print(*(max(samples[at : at + 5]) // 10**6 for at in range(0, len(samples), 5)), "MB")
    return samples


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=float, default=250)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="NAME")
    parser.add_argument("--folder", type=Path, help="on a disk, for the checkpoints and the mapped file")
    parser.add_argument("--trace", action="store_true", help="print the course of each run")
    parser.add_argument("--train", choices=CASES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.train:
        return train(CASES[arguments.train], arguments.megabytes, arguments.folder)
    failed = False
    for name in arguments.only:
        level = (max if CASES[name].mapped else median)(samples_of(name, 0, arguments))
        growth = max(samples_of(name, arguments.megabytes, arguments)) - level
        times, limit = growth / (arguments.megabytes * 1e6), CASES[name].limit
        over = limit is not None and times > limit
        print(f"{name:22}{growth / 1e6:6.0f} MB {times:6.2f} x{f'   above {limit}' if over else ''}", flush=True)
        failed |= over
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
