"""The run that the golden folders hold, stopped in the middle of its second epoch.

    python tests/checkpoint/golden/make.py

makes the folders of the present format version, if they are missing. Those of a released version must never be made
again or edited: they stand for the checkpoints that users have.
"""

import json
import math
import random
import shutil
import tempfile
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from datetime import date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePath

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import abreast
from abreast.callbacks import Callback, Checkpoint, EarlyStopping
from abreast.checkpoint.manifest import VERSION

HERE = Path(__file__).parent
STOP = 5


def waves(*shape, phase):
    """Values that depend on no random generator."""
    return torch.sin(phase + 1.7 * torch.arange(math.prod(shape), dtype=torch.float64)).reshape(shape)


def make_loader():
    return DataLoader(TensorDataset(waves(11, 3, phase=0), torch.arange(11) % 3), batch_size=4)


def make_parts():
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)).double()
    model[2].weight = model[0].weight
    model.register_buffer("constant", torch.tensor([7, 8]))
    with torch.no_grad():
        for phase, parameter in enumerate(model.parameters(), 1):
            parameter.copy_(waves(*parameter.shape, phase=phase))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 7], 0.5)


def step(model, batch):
    logits = model(batch[0])
    return abreast.Output(F.cross_entropy(logits, batch[1]), preds=logits, target=batch[1])


def values():
    """One of each type that compares by value."""
    grid = torch.arange(6.0).reshape(2, 3)
    return {
        "numbers": [None, True, 1, 2**70, 0.1, math.inf, math.nan, 1j, Decimal("0.10"), Fraction(1, 3)],
        "text": ["é", b"\xff", bytearray(b"a"), Path("a/b"), PurePath("c")],
        "times": [date(2000, 1, 2), datetime(2000, 1, 2, 3), timedelta(1, 2)],
        "containers": [(1,), {2}, frozenset([3]), deque([4], 2), range(5), slice(6), {(7,): 8}],
        "mappings": [OrderedDict(a=1), Counter([2]), defaultdict(list, b=[3])],
        "torch": [grid.T, grid.bfloat16(), grid.cdouble(), grid.to_sparse(), grid.shape, grid.dtype, grid.device],
        "numpy": [np.arange(3, dtype="<i2"), np.float32(0.5), np.dtype("bool")],
    }


def others():
    generators = [
        random.Random(1),
        torch.Generator().manual_seed(1),
        np.random.RandomState(1),
        np.random.default_rng(1),
    ]
    return {"generators": generators, "point": namedtuple("Point", "x")(1), "lazy": nn.UninitializedParameter()}


def since_version_2():
    tied = torch.arange(3.0)
    return {"table": {str(n): n / 4 if n % 2 else n for n in range(1001)}, "tied": [tied, tied]}


class Box:
    def __init__(self, contents=None):
        self.contents = contents

    def state_dict(self):
        return self.contents

    def load_state_dict(self, state):
        self.contents = state


class Stop(Callback):
    def on_step_end(self, run):
        if run.step == STOP:
            run.stop()


class Wide(Callback):
    """Makes the rows so wide that the older ones leave the checkpoint."""

    def on_epoch_end(self, run):
        run.logs.update({f"cell/{n}": n + run.epoch / 2 for n in range(300)})


def make_trainer(run_dir, box, *callbacks, **options):
    model, optimizer, scheduler = make_parts()
    return abreast.Trainer(
        model,
        optimizer,
        step,
        scheduler=scheduler,
        metrics={"accuracy": abreast.metrics.Accuracy(), "auc": abreast.metrics.AUC()},
        callbacks=[Checkpoint(keep=1, best=False), EarlyStopping(patience=9), *callbacks],
        stateful={"box": box},
        run_dir=run_dir,
        progress=False,
        **options,
    )


def make(name, contents, *callbacks, **options):
    with tempfile.TemporaryDirectory() as scratch:
        trainer = make_trainer(scratch, Box(contents), *callbacks, Stop(), seed=0, **options)
        trainer.fit(make_loader(), make_loader(), epochs=3)
        shutil.copytree(scratch, HERE / name, ignore=shutil.ignore_patterns(".*"))
        records = [json.loads(line) for line in Path(scratch, "log.jsonl").read_text().splitlines()]
    records[0]["run_dir"] = name
    for record in records:
        if "path" in record:
            record["path"] = record["path"].replace(scratch, name)
    (HERE / name / "log.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


if __name__ == "__main__":
    for layout, contents, options in [
        ("plain", values() | others() | since_version_2(), {"devices": ["cpu"]}),
        ("sharded", {}, {"devices": ["cpu"] * 2, "strategy": "fsdp"}),
    ]:
        if not (HERE / f"v{VERSION}-{layout}").exists():
            make(f"v{VERSION}-{layout}", contents, **options)
    if not (HERE / f"v{VERSION}-history").exists():
        make(f"v{VERSION}-history", {}, Wide(), devices=["cpu"])
