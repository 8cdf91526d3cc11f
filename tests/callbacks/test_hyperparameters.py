import argparse
import dataclasses
import enum
import functools
import math
from collections import namedtuple
from pathlib import PurePosixPath

import numpy as np
import pytest
import torch

from abreast.callbacks import Hyperparameters
from abreast.errors import AbreastWarning
from tests.callbacks.records import Keeper
from tests.reference import make_model
from tests.support.training import fit


@dataclasses.dataclass
class Network:
    depth: int = 3
    widths: tuple = (8, 16)


def logged(values):
    callback, keeper = Hyperparameters(values), Keeper()
    fit(make_model(), steps=1, callbacks=[callback, keeper])
    (record,) = keeper.of("hyperparameters")
    assert record["step"] == 0
    return record["params"]


def test_nested_settings_get_dotted_names_and_keep_their_types():
    pair = namedtuple("Pair", "low high")(0.5, None)
    found = logged(
        argparse.Namespace(net=Network(), optim={"lr": np.float64(0.1), 2: True, "on": pair}, n=torch.tensor(4))
    )
    expected = {"net.depth": 3, "net.widths": "[8, 16]", "optim.lr": 0.1, "optim.2": True}
    expected |= {"optim.on.low": 0.5, "optim.on.high": None, "n": 4}
    assert found == expected and [*map(type, found.values())] == [*map(type, expected.values())]


def test_odd_values_become_text_that_is_the_same_in_every_process():
    loop = []
    loop.append(loop)
    cases = [
        (PurePosixPath("/data/a"), "/data/a"),
        (torch.bfloat16, "torch.bfloat16"),
        (enum.IntEnum("Mode", "fast")(1), "fast"),
        (torch.nn.ReLU, "ReLU"),
        (torch.nn.functional.relu, "relu"),
        (object(), "<object object>"),
        (set("dbca"), "{'a', 'b', 'c', 'd'}"),
        ([Network(), {}], "[{depth: 3, widths: [8, 16]}, {}]"),
        ({}, "{}"),
        (np.arange(2), "[0, 1]"),
        (math.inf, "inf"),
        (2**63 + 1, "9223372036854775809"),
        ("x" * 3000, "x" * 2000 + "..."),
        (loop, "[" * 16 + "..." + "]" * 16),
    ]
    huge = functools.reduce(lambda inner, _: [inner] * 100, range(12), 0)
    *found, cut = logged(dict(enumerate([*(value for value, _ in cases), huge]))).values()
    assert found == [text for _, text in cases] and len(cut) == 2003


def test_a_plain_class_or_object_gives_its_public_attributes():
    class Base:
        lr, seed, _cache = 1.0, 7, None

    class Settings(Base):
        lr, optimizer, loss = 0.1, torch.optim.Adam, torch.nn.functional.cross_entropy

        class Data:
            batch = 8

        def describe(self): ...

        @property
        def slow(self): ...

    expected = {"lr": 0.1, "seed": 7, "optimizer": "Adam", "loss": "cross_entropy", "Data.batch": 8}
    settings = Settings()
    settings.seed = 3
    assert logged(Settings) == expected
    assert logged(settings) == {**expected, "seed": 3}


def test_with_no_logger_it_warns():
    with pytest.warns(AbreastWarning, match="does nothing without a logger"):
        fit(make_model(), steps=1, callbacks=[Hyperparameters({"lr": 1})])


def test_too_much_or_an_unclear_name_is_refused_at_once():
    loop = {}
    loop["a"] = loop
    huge = functools.reduce(lambda inner, _: dict.fromkeys(range(100), inner), range(12), 0)
    for values, message in [
        (loop, "more than 16 deep, or contains itself"),
        (huge, "more than 1,000 hyperparameters"),
        ({"a.b": 1, "a": {"b": 2}}, "Two hyperparameters are named 'a.b'"),
        ({"a" * 201: 1}, "1 to 200 characters"),
        (Network, "instance of a dataclass"),
        ([("lr", 1)], "not a list"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            Hyperparameters(values)
