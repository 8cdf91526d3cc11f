"""A script that knows nothing of nodes: it has `devices="auto"` and neither `resume` nor periodic checkpoints.

It notes each start in `starts`, and each step in `steps`. After two steps of each start, the last rank waits for a
signal while the others wait for it in a collective. Once the file `finish` is there, the next start does not wait.
"""

import json
import os
import time
from pathlib import Path

import torch

from abreast.callbacks import Callback
from abreast.launcher import catching_signals
from tests.launcher import jobs
from tests.reference import make_loader

EPOCHS = 4


def note(name, value):
    with open(name, "a") as file:
        print(json.dumps(value), file=file)


def notes(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


class Pace(Callback):
    def on_fit_start(self, run):
        self.first, self.nodes = run.step, run.world.all_gather_object(int(os.environ["NODE"]))
        self.waits = not Path("finish").exists()

    def on_step_start(self, run):
        if run.step == self.first + 2:
            run.world.barrier()
            if run.world.rank == run.world.size - 1:
                note("starts", {"nodes": self.nodes, "from": self.first})
                with catching_signals() as signals:
                    while self.waits and not signals.received:
                        time.sleep(0.01)

    def on_step_end(self, run):
        if run.world.is_main:
            note("steps", run.step)


if __name__ == "__main__":
    # Two ranks wait in torch's own collective, which abreast cannot abort.
    strategy = "torch-ddp" if os.environ["WORLD_SIZE"] == "2" else "auto"
    trainer = jobs.make_trainer(run_dir="run", callbacks=[Pace()], timeout=None, strategy=strategy)
    trainer.fit(make_loader(), epochs=EPOCHS)
    torch.save(trainer.model.state_dict(), f"weights-{os.environ['NODE']}.pt")
