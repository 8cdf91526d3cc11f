"""Records as a fit makes them, for testing what reads them without training."""

import base64
import io
import json

import numpy

from abreast.callbacks import Logger
from abreast.callbacks.logger_group import LoggerGroup
from abreast.media import image_fields

BEGINNING = 1_800_000_000.0


def record(kind, step, epoch=0, time=None, **rest):
    return {"kind": kind, "step": step, "epoch": epoch, "time": BEGINNING + (step if time is None else time), **rest}


def start(step=0, epoch=0, *, run_dir=None, time=None, **changes):
    fields = {"plan": "1 CPU process", "devices": 1, "epochs": None, "steps": None, "batches": None, "batch": 0}
    fields |= {"seed": 0, "resumed": step > 0, "run_dir": run_dir and str(run_dir)}
    return record("start", step, epoch, time, **{**fields, **changes})


def fit(first, last, *, batches=4, pace=1.0, run_dir=None, end=True, **changes):
    """The records from after step `first` to step `last`. The loss of step n is 1/n, and val_loss is 2/n."""
    epoch, batch = divmod(first, batches)
    records = [
        start(first, epoch, run_dir=run_dir, time=first * pace, **{"batches": batches, "batch": batch, **changes})
    ]
    for step in range(first + 1, last + 1):
        epoch, batch = divmod(step - 1, batches)
        values = {"loss": 1 / step, "lr": 0.1}
        records.append(record("step", step, epoch, step * pace, batch=batch + 1, samples=8, values=values))
        if batch + 1 == batches:
            records.append(record("epoch", step, epoch, step * pace, values={"loss": 1 / step, "val_loss": 2 / step}))
    return [*records, record("end", last, last // batches, last * pace, status="finished")] if end else records


def picture(step, name="samples", shade=None):
    """The record of a grey image of 2 by 3 pixels. Its shade is its step, unless one is given."""
    return record("image", step, **image_fields(name, numpy.full((2, 3), step if shade is None else shade, "uint8")))


def pixels(png):
    """Decodes a PNG file that is given as bytes or in base64."""
    from PIL import Image

    return numpy.asarray(Image.open(io.BytesIO(base64.b64decode(png) if isinstance(png, str) else png)))


def play(records, *loggers, run_dir=None, progress=False):
    """Each record in a group of its own, as when steps are slow."""
    hub = LoggerGroup(loggers, run_dir=run_dir, progress=progress)
    for one in records:
        hub.deliver([one])
    hub.close()


def read_log(path, kind=None):
    """Strictly: Python's reader would take the NaN that JSON does not have."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    records = [json.loads(line, parse_constant=refuse) for line in path.read_text("utf-8-sig").splitlines()]
    return [one for one in records if kind in (None, one["kind"])]


class Keeper(Logger):
    def __init__(self):
        self.records, self.calls = [], []

    def open(self, start):
        self.calls.append("open")
        self.records.append(start)

    def log(self, record):
        self.records.append(record)

    def close(self):
        self.calls.append("close")

    def of(self, kind):
        return [one for one in self.records if one["kind"] == kind]
