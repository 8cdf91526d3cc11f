"""One small training job, for running under every launcher, and the plain loop's result to compare it with.

As a script: jobs.py FOLDER [--devices N | --auto] [--strategy NAME] [--die-at STEP] [--hurry-at STEP]
[--pause-at STEP [--linger SECONDS]]
Each rank leaves `rank-R.json` in the folder, and each process that called `fit` leaves its weights there.
"""

import argparse
import json
import os
import signal
import time
import uuid
from pathlib import Path

import torch

import abreast
from abreast import comm
from abreast.callbacks import Callback, Checkpoint
from abreast.launcher import catching_signals
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd, plain_loop

EPOCHS = 3
STEPS = 15
TIMEOUT, SHORT_TIMEOUT = 120, 12
TWO_BY_TWO = [[0, 4, 0, 0], [1, 4, 1, 0], [2, 4, 0, 1], [3, 4, 1, 1]]


def plain_weights(steps=STEPS):
    model = make_model()
    plain_loop(model, make_sgd(model), (list(make_loader()) * EPOCHS)[:steps])
    return model


def make_trainer(step=loss_of, **options):
    model = make_model()
    return abreast.Trainer(model, make_sgd(model), step, **{"progress": False, "timeout": TIMEOUT, **options})


def fit(trainer, **options):
    trainer.fit(make_loader(), epochs=EPOCHS, **options)
    return trainer.model


def pod(rank, address, port, each):
    """The variables of one of a PyTorchJob's two pods. `each` is its nprocPerNode."""
    plain = {"MASTER_ADDR": address, "MASTER_PORT": port}
    for_torchrun = {**plain, "NNODES": 2, "NODE_RANK": rank, "NPROC_PER_NODE": each}
    plain |= {"RANK": rank, "WORLD_SIZE": 2 * (1 if each == "auto" else each)}
    return plain | {f"PET_{name}": value for name, value in for_torchrun.items()}


def first_time(path):
    try:
        Path(path).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def places(folder):
    """Each rank's [rank, size, local rank, node rank]."""
    return [report["place"] for report in reports(folder)]


def reports(folder):
    return [json.loads(path.read_text()) for path in sorted(Path(folder).glob("rank-*.json"))]


def assert_plain_result(folder, callers):
    saved = list(Path(folder).glob("weights-*.pt"))
    assert len(saved) == callers
    for path in saved:
        assert_same_weights(torch.load(path, "cpu"), plain_weights())


class Witness(Callback):
    def __init__(self, folder, pause_at=None, die_at=None, linger=None):
        self.folder, self.pause_at, self.die_at, self.linger = Path(folder), pause_at, die_at, linger

    def on_fit_start(self, run):
        world = run.world
        report = {"place": [world.rank, world.size, world.local_rank, world.node_rank], "from": run.step}
        report |= {"pid": os.getpid(), "device": str(world.device)}
        (self.folder / f"rank-{world.rank}.json").write_text(json.dumps(report))

    def on_step_start(self, run):
        last = run.world.rank == run.world.size - 1
        if last and run.step in (self.pause_at, self.die_at) and first_time(self.folder / "chosen"):
            while not list(self.folder.glob("run/checkpoints/step-*")):  # it is written in the background
                time.sleep(0.01)
            if run.step == self.die_at:
                os.kill(os.getpid(), signal.SIGKILL)
            (self.folder / "paused").touch()
            with catching_signals() as signals:
                while not (signals.received or (self.folder / "go").exists()):
                    time.sleep(0.01)
            time.sleep(self.linger or 0)


class Hurry(Callback):
    """At one step, each rank waits outside any collective for the file `go`, and goes on with a short timeout.

    So that timeout covers neither start-up nor the time that a test takes to prepare a fault.
    """

    def __init__(self, folder, step):
        self.folder, self.step = Path(folder), step

    def on_step_start(self, run):
        if run.step == self.step:
            assert run.world.member.timeout == TIMEOUT  # what is shortened here is the Trainer's `timeout`
            while not list(self.folder.glob("run/checkpoints/step-*")):
                time.sleep(0.01)
            (self.folder / f"waiting-{run.world.rank}").touch()
            while not (self.folder / "go").exists():
                time.sleep(0.01)
            comm.set_timeout(run.world, SHORT_TIMEOUT)


def main(words=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--strategy", default="auto")
    parser.add_argument("--auto", action="store_true")
    for name in ("--devices", "--pause-at", "--linger", "--die-at", "--hurry-at"):
        parser.add_argument(name, type=int)
    given = parser.parse_args(words)
    trainer = make_trainer(
        devices=["cpu"] * given.devices if given.devices else "auto" if given.auto else "cpu",
        strategy=given.strategy,
        run_dir=given.folder / "run",
        callbacks=[
            Checkpoint(every=4),
            Witness(given.folder, given.pause_at, given.die_at, given.linger),
            Hurry(given.folder, given.hurry_at),
        ],
    )
    torch.save(fit(trainer, resume=True).state_dict(), given.folder / f"weights-{uuid.uuid4().hex}.pt")


if __name__ == "__main__":
    main()
