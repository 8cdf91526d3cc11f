"""Short ways to train in a test."""

import pytest

import abreast
from tests.reference import loss_of, make_loader, make_sgd

# (processes, micro_batch_size)
LAYOUTS = [(1, None), (1, 3), (2, None), (3, 2)]
each_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: f"{layout[0]}x{layout[1]}")
few_layouts = pytest.mark.parametrize("layout", [(1, None), (2, 3)], ids=lambda layout: f"{layout[0]}x{layout[1]}")


def fit(model, optimizer=None, step=loss_of, layout=(1, None), data=None, val=None, epochs=2, steps=None, **options):
    devices, size = layout
    options = {"devices": devices, "micro_batch_size": size, "progress": False, "seed": 0, **options}
    trainer = abreast.Trainer(model, optimizer or make_sgd(model), step, **options)
    trainer.fit(make_loader() if data is None else data, val, epochs=None if steps else epochs, steps=steps)
    return trainer


class Records(abreast.callbacks.Logger):
    def __init__(self):
        self.all = []

    def log(self, record):
        self.all.append(record)

    def column(self, name):
        return [record["values"].get(name) for record in self.all if record["kind"] == "step"]

    def events(self, name):
        return [record["message"] for record in self.all if record["kind"] == "event" and record["name"] == name]
