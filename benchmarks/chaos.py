"""Kills a run's workers and its launcher at random moments, and checks that it still ends as the unbroken run does.

python benchmarks/chaos.py [--kills 1000] [--seed 0]

Each kill is a SIGKILL, during start-up, a step or a save, and the run then resumes on another number of processes. The
seed fixes the victims, the process counts and the delays; just where a kill lands is up to the scheduler. Checkpoints
come only every 100 steps, yet the death of a worker may repeat at most one step.
"""

import argparse
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

import abreast
from abreast.callbacks import Callback, Checkpoint
from abreast.checkpoint.manifest import verify

STEPS_PER_KILL = 30
CHECKPOINT_EVERY = 100
TOLERANCE = 1e-9


class Noisy(Dataset):
    def __init__(self):
        self.x = torch.randn(203, 10, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + 0.1 * torch.randn(10), self.x[index, :3].argmax()


def step(model, batch):
    x, y = batch
    logits = model(x)
    return abreast.Output(F.cross_entropy(logits, y), preds=logits, target=y)


class Beacon(Callback):
    """Tells the killer each rank's process and the run's step, and keeps a doomed run from finishing."""

    def __init__(self, folder, last):
        self.folder, self.last = folder, last

    def setup(self, run, stage):
        (self.folder / f"pid-{run.world.rank}-{os.getpid()}").touch()

    def on_step_start(self, run):
        with open(self.folder / f"begun-{run.world.rank}", "a") as file:
            print(run.step + 1, file=file)

    def on_step_end(self, run):
        if run.step == self.last:
            (self.folder / "waiting").touch()
            time.sleep(600)


def fit(steps, devices, run_dir=None, callbacks=()):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(10, 32), nn.Tanh(), nn.BatchNorm1d(32), nn.Dropout(0.2), nn.Linear(32, 3)).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.8, weight_decay=0.01)
    trainer = abreast.Trainer(
        model,
        optimizer,
        step,
        devices=["cpu"] * devices,
        scheduler=torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps),
        micro_batch_size=8,
        seed=1,
        metrics={"accuracy": abreast.metrics.Accuracy()},
        callbacks=[*callbacks, Checkpoint(every=CHECKPOINT_EVERY, keep=1)] if run_dir else [],
        run_dir=run_dir,
        progress=False,
    )
    data = Noisy()
    train, val = DataLoader(data, batch_size=24, shuffle=True), DataLoader(data, batch_size=64)
    history = trainer.fit(train, val, steps=steps, resume=run_dir is not None)
    return model.state_dict(), list(history)


def serve(orders, steps, run_dir):
    """The launcher. It outlives its workers, as a notebook would."""
    while True:
        devices, beacon = orders.recv()
        try:
            fit(steps, devices, run_dir, [Beacon(beacon, steps - 1)])
        except abreast.errors.WorkerError as error:
            orders.send(str(error))


def wait_for(condition, launcher=None, every=0.0005):
    deadline = time.monotonic() + 200
    while not (value := condition()):
        if time.monotonic() > deadline or (launcher and not launcher.is_alive()):
            raise SystemExit("The job ended by itself, or did not get where it should.")
        time.sleep(every)
    return value


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def steps_begun(beacon):
    """The numbers of the steps that any rank has begun."""
    return {int(line) for path in beacon.glob("begun-*") for line in path.read_text().split()}


def strike(launcher, orders, run_dir, beacon, devices, victim, moment, steps, delay):
    """Starts the job, kills a rank or (with no victim) the launcher, and returns how long the job took to end."""
    beacon.mkdir()
    orders.send((devices, beacon))
    # Looking often would take a core from the imports, and only a kill during start-up is in a hurry.
    every = 0.0005 if moment == "start-up" else 0.01
    found = wait_for(lambda: list(beacon.glob(f"pid-{victim or 0}-*")), launcher, every)
    family = psutil.Process(launcher.pid).children(recursive=True)
    if moment != "start-up":
        wait_for(lambda: len(steps_begun(beacon)) > steps or (beacon / "waiting").exists(), launcher)
    if moment == "save":
        wait_for(lambda: list(run_dir.glob("checkpoints/.scratch-*")) or (beacon / "waiting").exists(), launcher)
    time.sleep(delay)
    began = time.monotonic()
    if victim is None:
        launcher.kill()
        launcher.join()
        wait_for(lambda: all(map(is_gone, family)))
    else:
        next(process for process in family if process.pid == int(found[0].name.split("-")[2])).kill()
        wait_for(orders.poll, launcher)
        if f"rank {victim}" not in (message := orders.recv()).lower() or "SIGKILL" not in message:
            raise SystemExit(f"Rank {victim} was killed, but the error said: {message}")
    return time.monotonic() - began


def kill_repeatedly(kills, chance, steps, root):
    """Returns how often the death of a worker repeated how many steps."""
    counts, slowest, repeats = Counter(), Counter(), Counter()
    run_dir, launcher, devices = root / "run", None, 0
    context = multiprocessing.get_context("fork")  # saves importing torch for each launcher
    try:
        for number in range(kills):
            if launcher is None or not launcher.is_alive():
                orders, theirs = context.Pipe()
                (launcher := context.Process(target=serve, args=(theirs, steps, run_dir))).start()
            kills_worker = chance.random() < 0.9
            devices = chance.choice([count for count in range(1 + kills_worker, 5) if count != devices])
            victim = chance.randrange(devices) if kills_worker else None
            moment = chance.choice(["start-up", "save", *["step"] * 6])
            when = moment, chance.randrange(STEPS_PER_KILL), chance.random() * 0.004
            seconds = strike(launcher, orders, run_dir, beacon := root / f"beacon-{number}", devices, victim, *when)
            whole = [verify(path)["step"] for path in sorted(run_dir.glob("checkpoints/step-*"))]
            who = "launcher" if victim is None else "worker"
            counts.update([who, moment] + ["rank 0"] * (victim == 0))
            counts.update(["cut a save short"] * any(run_dir.glob("checkpoints/.*")))
            slowest[who] = max(slowest[who], seconds)
            again = sum(step > max(whole, default=0) for step in steps_begun(beacon))
            repeats[again] += kills_worker
            print(f"{number + 1:>4}  {devices} processes  {who:<9}{moment:<9} saved {whole}, {again} again", flush=True)
    finally:
        if launcher is not None:
            launcher.kill()
            launcher.join()
    print("kills:", ", ".join(f"{name} {count}" for name, count in sorted(counts.items())))
    print("longest from a kill to the job's end:", ", ".join(f"{who} {x:.2f} s" for who, x in sorted(slowest.items())))
    print(
        "steps begun again after a worker's death:", ", ".join(f"{n}: {k} times" for n, k in sorted((+repeats).items()))
    )
    return +repeats


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    warnings.filterwarnings("ignore", "The training metrics of epoch")
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports much of torch, which the forks then inherit
    steps = STEPS_PER_KILL * (arguments.kills + 1)
    with tempfile.TemporaryDirectory() as folder:
        repeats = kill_repeatedly(arguments.kills, random.Random(arguments.seed), steps, Path(folder))
        weights, history = fit(steps, 1, Path(folder, "run"))
        records = map(json.loads, Path(folder, "run", "log.jsonl").read_text().splitlines())
        logged = [record["step"] for record in records if record["kind"] == "step"]
    expected_weights, expected_history = fit(steps, 1)

    rows = zip(history, expected_history, strict=True)
    # The training accuracy is left out, since a dead rank takes its share of that along.
    pairs = [(row[key], value) for row, expected in rows for key, value in expected.items() if key != "accuracy"]
    differences = {
        "weights": max((weights[key] - value).abs().max().item() for key, value in expected_weights.items()),
        "history": max(abs(actual - expected) for actual, expected in pairs),
    }
    for name, difference in differences.items():
        print(f"{name} after {steps} steps differ from the unbroken run's by {difference:.1e}")
    # A killed launcher takes along the records that it had not read yet, so a gap is shown but is no failure.
    repeated = len(logged) - len(set(logged))
    print(f"steps in the log twice: {repeated}, missing from it: {steps - len(set(logged))}")
    exact = all(difference <= TOLERANCE for difference in differences.values())
    return int(repeated > 0 or max(repeats, default=0) > 1 or not exact)


if __name__ == "__main__":
    sys.exit(main())
