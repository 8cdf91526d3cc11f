"""Faults that strike once each, at a named moment of a run, and a record of the steps that were trained."""

import json
import os
import signal
import warnings
from pathlib import Path

from safetensors.torch import load_file

import abreast
from abreast.callbacks import Callback
from tests.launcher.jobs import first_time


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def fail():
    raise ZeroDivisionError("a bug")


class Faults(Callback):
    """`plan` holds (moment, finished steps, rank or None for all). Other code reports its moments to `at`."""

    def __init__(self, folder, plan, action=die):
        self.folder, self.plan, self.action, self.step = Path(folder), plan, action, 0

    def at(self, moment):
        rank = abreast.world().rank
        if (moment, self.step, rank) in self.plan or (moment, self.step, None) in self.plan:  # noqa: SIM102
            if first_time(self.folder / f"struck-{moment}-{self.step}-{rank}"):
                self.action()

    def struck(self):
        return len(list(self.folder.glob("struck-*")))

    def starts(self):
        """The step from which each attempt began."""
        return [int(line) for line in (self.folder / "starts").read_text().split()]

    def on_fit_start(self, run):
        self.step = run.step
        for name, optimizer in run.engine.optimizers.items():
            optimizer.register_step_pre_hook(lambda *_, name=name: self.at(f"before {name}".strip()))
            optimizer.register_step_post_hook(lambda *_, name=name: self.at(f"after {name}".strip()))
        if run.world.is_main:
            with open(self.folder / "starts", "a") as file:
                print(run.step, file=file)

    def on_step_end(self, run):
        self.step = run.step
        self.at("on_step_end")


for _event in ("epoch_start", "step_start", "gradients", "validation_start", "validation_end", "epoch_end", "fit_end"):
    setattr(Faults, f"on_{_event}", lambda self, run, *_, event=f"on_{_event}": self.at(event))


def quietly(function, *arguments, **options):
    """The result, and the texts of the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = function(*arguments, **options)
    return result, [str(each.message) for each in caught if each.category is abreast.errors.AbreastWarning]


def logged(run_dir, kind):
    records = map(json.loads, Path(run_dir, "log.jsonl").read_text().splitlines())
    return [record for record in records if record["kind"] == kind]


def saved_weights(run_dir, name="step-*"):
    return load_file(max(Path(run_dir).glob(f"checkpoints/{name}")) / "weights.safetensors")


def saved_steps(run_dir):
    return sorted(int(path.name[5:]) for path in Path(run_dir).glob("checkpoints/step-*"))
