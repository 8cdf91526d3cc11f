"""What an epoch with its checkpoint costs, early and late in a long run.

python benchmarks/history.py [--epochs 10000] [--classes 0]

With --classes the history has a confusion matrix. It fails if late epochs take a quarter more CPU time than early ones.
"""

import argparse
import sys
import tempfile
import time
from itertools import pairwise
from statistics import mean

import torch
import torch.nn.functional as F

import abreast
from abreast.callbacks import Callback


class Clock(Callback):
    def __init__(self):
        self.times = []

    def on_epoch_start(self, run):
        self.times.append(time.process_time())  # with the thread that writes


def step(model, batch):
    logits = model(batch[0])
    return abreast.Output(F.cross_entropy(logits, batch[1]), preds=logits, target=batch[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=10_000)
    parser.add_argument("--classes", type=int, default=0)
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    model, clock = torch.nn.Linear(4, max(arguments.classes, 2)), Clock()
    data = [(torch.randn(32, 4), torch.arange(32) % 2)]
    metrics = {"confusion": abreast.metrics.ConfusionMatrix()} if arguments.classes else None
    with tempfile.TemporaryDirectory() as folder:
        options = {"metrics": metrics, "callbacks": [clock], "run_dir": folder, "progress": False, "devices": "cpu"}
        abreast.Trainer(model, torch.optim.SGD(model.parameters(), 0.0), step, **options).fit(
            data, data, epochs=arguments.epochs
        )
    costs, tenth = [after - before for before, after in pairwise(clock.times)][3:], max(arguments.epochs // 10, 2)
    early, late = mean(costs[:tenth]), mean(costs[-tenth:])
    print(f"CPU time of an epoch: {early * 1e3:.1f} ms in the first tenth, and {late * 1e3:.1f} ms in the last")
    return int(late > 1.25 * early)


if __name__ == "__main__":
    sys.exit(main())
