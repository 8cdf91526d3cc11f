import enum
import json
import math
import random
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.optim import lr_scheduler

from abreast.checkpoint.decoding import decode
from abreast.checkpoint.encoding import EncodedSnapshot
from abreast.checkpoint.reading import read
from abreast.errors import CheckpointError
from tests.checkpoint.helpers import assert_identical, listing, rewrite, save, snapshot
from tests.reference import make_loader, make_model, make_sgd, plain_loop

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* support is in beta", "ignore:ComplexHalf")
GRID = torch.arange(12.0).reshape(3, 4)


def round_trip(tmp_path, state):
    return read(save(tmp_path, snapshot(state=state)))["state"]


def test_plain_values_and_containers_come_back_with_their_types(tmp_path):
    state = {
        "numbers": [0, -1, 2**64, -(10**5000), 1.0, -0.0, 5e-324, math.inf, -math.inf, math.nan, True, None, 1 - 2j],
        "exact": [Decimal("0.10"), Fraction(-1, 3), Fraction(2)],
        "text": ["", "é 漢", "\udcff", b"\x00\xff", bytearray(b"ab"), Path("a b/é"), PurePosixPath("/x")],
        "keys": {0: "int", "0": "text", (1, "a"): "tuple", None: "none", 0.5: "float", b"b": "bytes"},
        "looks tagged": {"$": "tensor", "name": "w"},
        "containers": [(), (1, [2]), {3, 4}, frozenset("a"), deque([1], 5), deque(), range(1, 9, 2), slice(None, 3)],
        "mappings": [OrderedDict(b=1, a=2), Counter([3, 3, 7]), defaultdict(list, a=[1]), defaultdict(None)],
        "times": [date(2024, 2, 29), datetime(2024, 1, 2, 3, tzinfo=timezone.utc), datetime(2024, 1, 2), timedelta(-2)],
        "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda:3")],
    }
    assert_identical(round_trip(tmp_path, state), state)


def test_numpy_arrays_and_scalars_keep_dtype_shape_and_bits(tmp_path):
    frozen = np.arange(3)
    frozen.flags.writeable = False
    arrays = [np.arange(6.0).reshape(2, 3).T, np.arange(5)[::-2], np.zeros((0, 2)), np.array(7, ">i2"), frozen]
    arrays += [np.array(["a", "éé"]), np.array([(1, 2.0)], [("n", "i4"), ("x", "f8")]), np.array(["2024"], "M8[D]")]
    state = {"arrays": arrays, "scalars": [np.float64("nan"), np.float16(2), np.bool_(True), np.str_(""), np.uint64(9)]}
    state["dtype"] = np.dtype("float32")
    back = round_trip(tmp_path, state)
    assert_identical(back, state)
    assert all(array.flags.writeable for array in back["arrays"])


def test_tensors_of_every_dtype_and_layout_keep_their_bits(tmp_path):
    names = "float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz complex32 complex64 complex128"
    names += " int64 int32 int16 int8 uint8 uint16 uint32 uint64 bool"
    state = {name: [x.to(getattr(torch, name)) for x in (GRID, GRID[0, 1], GRID[:0], GRID.T)] for name in names.split()}
    state["views"] = [GRID[:, 1], GRID[1:2, 2], GRID[0].expand(2, 4), (GRID * 1j).conj(), GRID * 1j, GRID.T, GRID]
    state["sparse"] = [GRID.to_sparse(), GRID.to_sparse_csr(), GRID.to_sparse_csc(), GRID.to_sparse_bsr((1, 2))]
    state |= {"a/b": GRID + 1, "a": {"b": GRID + 2}, 1: GRID + 3, "1": GRID + 4}
    assert_identical(round_trip(tmp_path, state), state)


def test_channels_last_and_uncoalesced_tensors_stay_so(tmp_path):
    image = torch.arange(48.0).reshape(2, 3, 2, 4).contiguous(memory_format=torch.channels_last)
    repeats = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], [4], check_invariants=True)
    back = round_trip(tmp_path, [image, repeats])
    assert back[0].stride() == image.stride() and torch.equal(back[0], image)
    assert not back[1].is_coalesced() and back[1]._values().tolist() == [2, 3]


def test_random_generators_go_on_where_they_were(tmp_path):
    generators = [
        random.Random(1),
        np.random.default_rng(2),
        np.random.RandomState(3),
        torch.Generator().manual_seed(4),
    ]

    def draw(python, modern, legacy, own):
        return python.gauss(0, 1), modern.normal(), legacy.normal(), torch.rand(1, generator=own).item()

    draw(*generators)  # leaves a spare Gaussian in two of them
    states = [random.getstate(), np.random.get_state(), torch.get_rng_state()]
    back = round_trip(tmp_path, {"generators": generators, "states": states})
    assert draw(*back["generators"]) == draw(*generators)
    assert_identical(back["states"], states)


def test_a_named_tuple_keeps_its_fields(tmp_path):
    back = round_trip(tmp_path, [namedtuple("Move", "action reward")(2, 0.5)])[0]
    assert (type(back).__name__, back.action, back.reward) == ("Move", 2, 0.5)


def test_the_states_of_pytorchs_optimizers_schedulers_and_modules(tmp_path):
    state = {}
    for kind in (torch.optim.AdamW, torch.optim.NAdam, torch.optim.Adagrad, torch.optim.ASGD, torch.optim.Adafactor):
        model = make_model()
        plain_loop(model, optimizer := kind(model.parameters()), make_loader(8))
        state[kind.__name__] = optimizer.state_dict()
    sgd = make_sgd(model)
    for scheduler in (
        lr_scheduler.MultiStepLR(sgd, [2, 5]),
        lr_scheduler.OneCycleLR(sgd, 1, 10),
        lr_scheduler.CyclicLR(sgd, 0.1, 1),
        lr_scheduler.ReduceLROnPlateau(sgd),
        lr_scheduler.SequentialLR(sgd, [lr_scheduler.LambdaLR(sgd, lambda _: 1), lr_scheduler.StepLR(sgd, 2)], [3]),
    ):
        state[type(scheduler).__name__] = scheduler.state_dict()
    state["module"] = nn.BatchNorm1d(2).state_dict()
    back = round_trip(tmp_path, state)
    assert_identical(back, state)
    assert back["module"]._metadata == state["module"]._metadata


hashable = st.none() | st.integers() | st.text() | st.binary() | st.floats(allow_nan=False) | st.just("$")
nested = st.recursive(
    hashable | st.floats(),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(hashable | st.tuples(hashable), inner),
    max_leaves=20,
)


@given(nested)
def test_any_nesting_survives_strict_json(state):
    text = json.dumps(EncodedSnapshot(snapshot(state=[state])).tree["state"], allow_nan=False)
    assert_identical(decode(json.loads(text), None), [state])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head, self.module = nn.Embedding(5, 3), nn.Linear(3, 5), nn.BatchNorm1d(3)
        self.head.weight = self.embedding.weight


def test_the_weights_load_strictly_with_safetensors_alone_ties_included(tmp_path):
    model, other = Tied(), Tied()
    path = save(tmp_path, snapshot(weights=model.state_dict(keep_vars=True)))
    other.load_state_dict(load_file(path / "weights.safetensors"), strict=True)
    assert_identical(other.state_dict(), model.state_dict())
    assert other.head.weight is other.embedding.weight


def test_weights_that_safetensors_cannot_hold_go_beside_it(tmp_path):
    weights = {"a": GRID, "_extra_state": {"seen": {1, 2}}, "graph": GRID.to_sparse(), "z": GRID.to(torch.complex128)}
    weights |= {"__metadata__": GRID, "state/x": GRID + 1}
    path = save(tmp_path, snapshot(weights=weights, state={"x": GRID + 2}))
    assert_identical(read(path), snapshot(weights=weights, state={"x": GRID + 2}))
    assert load_file(path / "weights.safetensors").keys() == {"a", "state/x"}


def test_a_lazy_layer_that_was_never_called_is_saved_as_such(tmp_path):
    weights = read(save(tmp_path, snapshot(weights=nn.LazyBatchNorm1d().state_dict())))["weights"]
    (layer := nn.LazyBatchNorm1d()).load_state_dict(weights)
    assert layer.has_uninitialized_params()


class Colour(enum.IntEnum):
    RED = 1


def holding_itself():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (object, "builtins.object"),
        (lambda: len, "running code"),
        (lambda: Colour.RED, "Colour"),
        (lambda: nn.Linear(1, 1), "Linear"),
        (lambda: defaultdict(lambda: 1), "factory"),
        (lambda: np.array([{}]), "Python objects"),
        (lambda: np.ma.array([1], mask=[True]), "MaskedArray"),
        (lambda: torch.empty(2, device="meta"), "meta"),
        (holding_itself, "more than 64 deep"),
        (lambda: [0] * 10_000_001, "at most 10,000,000"),
    ],
)
def test_what_cannot_be_stored_is_named_by_its_path_when_saving(tmp_path, make, reason):
    save(tmp_path, snapshot(1))
    with pytest.raises(CheckpointError, match=rf"state\['mine'\]\[1\]\[\(2, 3\)\].*{reason}"):
        save(tmp_path, snapshot(2, state={"mine": [0, {(2, 3): make()}]}), keep=1)
    assert listing(tmp_path) == ["step-00000001"]


@pytest.mark.parametrize(
    "node",
    [
        {"$": "os.mkdir", "items": ["ran"]},
        {"$": "defaultdict", "factory": "eval", "items": []},
        {"$": "dtype", "text": "torch.load"},
        {"$": "namedtuple", "name": "x; import os", "fields": [], "items": []},
        {"$": "numpy.scalar", "dtype": "|O", "hex": "00" * 8},
        {"$": "numpy.generator", "items": [{"bit_generator": "seed"}]},
        {"$": "sparse", "layout": "sparse_coo", "shape": [1], "items": [[[5]], [1.0]]},
        {"$": "tensor", "name": "absent"},
    ],
)
def test_a_file_cannot_name_anything_outside_the_formats_types(tmp_path, node):
    path = save(tmp_path, snapshot())
    rewrite(path, "state.json", json.dumps({"weights": {}, "state": node}))
    with pytest.raises(CheckpointError, match="Cannot read the checkpoint"):
        read(path)


def test_a_path_that_was_saved_on_windows_has_the_same_parts_elsewhere(tmp_path):
    saved = save(tmp_path, snapshot(state={"path": PureWindowsPath(r"data\train")}))
    assert read(saved)["state"]["path"].parts == ("data", "train")
