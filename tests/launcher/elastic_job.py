"""A script that knows nothing of nodes: it has `devices="auto"` and no `resume`. It runs in the test's folder.

Rank 0 notes each start in `starts`, and each step in `steps`. After two steps of each start, the last rank waits for a
signal while the others wait for it in a collective, unless the file `finish` is there.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch

from abreast.callbacks import Callback, Checkpoint
from abreast.launcher import catching_signals
from tests.launcher import jobs


def note(name, value):
    with open(name, "a") as file:
        print(json.dumps(value), file=file)


def notes(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


class Pace(Callback):
    def on_fit_start(self, run):
        self.first, self.nodes = run.step, run.world.all_gather_object(int(os.environ["NODE"]))

    def on_step_start(self, run):
        if run.step == self.first + 2:
            while run.world.is_main and not Path(f"run/checkpoints/step-{run.step:08d}").exists():
                time.sleep(0.01)  # it is written in the background
            run.world.barrier()
            if run.world.rank == run.world.size - 1:
                note("starts", {"nodes": self.nodes, "from": self.first})
                with catching_signals() as signals:
                    while not (signals.received or Path("finish").exists()):
                        time.sleep(0.01)

    def on_step_end(self, run):
        if run.world.is_main:
            note("steps", run.step)


if __name__ == "__main__":
    strategy = sys.argv[1] if sys.argv[1:] else "auto"
    trainer = jobs.make_trainer(run_dir="run", callbacks=[Checkpoint(every=1), Pace()], timeout=None, strategy=strategy)
    torch.save(jobs.fit(trainer).state_dict(), f"weights-{os.environ['NODE']}.pt")
