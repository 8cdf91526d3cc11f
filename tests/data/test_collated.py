from collections import OrderedDict, UserDict, namedtuple
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

from abreast.data import Batches
from abreast.data.concatenate import join, to_host
from abreast.data.transfer import copy_batch, to_device
from abreast.errors import AbreastWarning, DataError
from abreast.tree import children, tensors
from abreast.update.outputs import Part, joined
from tests.data.support import open_feed, pieces_of

Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True)
class Record:
    x: object
    y: object


def rows(ids):
    return torch.tensor([[i] * 7 for i in ids])


LAYOUTS = {
    "tensor": rows,
    "tuple": lambda ids: (rows(ids), torch.tensor(ids)),
    "list": lambda ids: [rows(ids), rows(ids)],
    "named tuple": lambda ids: Pair(rows(ids), np.array(ids)),
    "dataclass": lambda ids: Record(rows(ids), None),
    "ordered dict": lambda ids: OrderedDict(x=rows(ids), task="parity", nothing=[]),
    "user dict": lambda ids: UserDict(x=rows(ids)),
    "read-only mapping": lambda ids: MappingProxyType({"x": rows(ids)}),
    "strings": lambda ids: [str(i) for i in ids],
    "strings beside": lambda ids: [rows(ids), tuple(str(i) for i in ids)],
    "token lists": lambda ids: {"tokens": [[i] * 4 for i in ids]},
    "unequal tensors": lambda ids: ([torch.arange(i + 1) for i in ids], torch.tensor(ids)),
    "two views": lambda ids: [[rows(ids), -rows(ids)], torch.tensor(ids)],
    "detection": lambda ids: (tuple(torch.full((3, i + 1), i) for i in ids), [{"box": rows(range(i))} for i in ids]),
    "two loaders": lambda ids: [[rows(ids), torch.tensor(ids)], [rows(ids), torch.tensor(ids)]],
}


def spelled(data):
    values = children(data)
    if values is None:
        return type(data), data.tolist() if hasattr(data, "tolist") else data
    return type(data), [spelled(value) for value in values]


def loaded(data, micro):
    with open_feed(data) as feed:
        return [piece.load() for batch in feed.batches(0, micro_batch_size=lambda: micro) for piece in batch.pieces]


@pytest.mark.parametrize("make", LAYOUTS.values(), ids=LAYOUTS)
def test_a_cut_batch_equals_one_made_of_those_samples(make):
    """The later batches have as many samples as some list has fields, so they read both ways."""
    batches = [make(ids) for ids in ([0, 1, 2, 3, 4], [5, 6, 7, 8], [1, 2, 3], [4, 5], [6])]
    expected = [make(ids) for ids in ([0, 1], [2, 3], [4], [5, 6], [7, 8], [1, 2], [3], [4, 5], [6])]
    assert spelled(loaded(batches, micro=2)) == spelled(expected)
    assert spelled(loaded(batches[:1] + batches[3:4], micro=1)) == spelled([make([i]) for i in (0, 1, 2, 3, 4, 4, 5)])


DOUBTFUL = {
    "time-major": (torch.zeros(9, 4, 2), torch.zeros(4)),
    "two time-major": [torch.zeros(9, 4), torch.zeros(6, 4)],
    "graph": {"x": torch.zeros(9, 3), "edges": torch.zeros(2, 12), "y": torch.zeros(4)},
    "packed": (pack_sequence([torch.zeros(1)] * 4), torch.zeros(4)),
    "sparse": (torch.eye(4).to_sparse(), torch.zeros(4)),
    "a total": {"x": torch.zeros(4), "tokens": 31},
    "an object": SimpleNamespace(x=torch.zeros(4)),
    "views or samples": ([torch.zeros(2, 3), torch.zeros(2, 3)], torch.zeros(2)),
    "uncollated": [(torch.zeros(5), 1), (torch.zeros(5), 0)],
    "a number": 3,
}


@pytest.mark.parametrize("batch", DOUBTFUL.values(), ids=DOUBTFUL)
def test_a_batch_whose_samples_axis_is_in_doubt_is_never_cut(batch):
    with pytest.raises(DataError, match=r"abreast.data.Batches\(data, size=.*cut="):
        loaded([batch], micro=1)


def test_the_error_shows_the_batch():
    with pytest.raises(DataError, match=r"dict\(x: Tensor\[9, 3\], edges: Tensor\[2, 12\], y: Tensor\[4\]\)"):
        loaded([DOUBTFUL["graph"]], micro=2)


def test_the_user_can_say_how_to_count_and_cut():
    batch = torch.arange(6).view(2, 3)
    data = Batches([batch], size=lambda batch: batch.shape[1], cut=lambda batch, start, stop: batch[:, start:stop])
    assert pieces_of(data, 2) == [[[[0, 1], [3, 4]], [[2], [5]]]]
    assert pieces_of(Batches([batch], size=lambda batch: 3)) == [[batch.tolist()]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": len}, "given no cut"),
        ({"size": lambda batch: 2.5}, "must return a whole number"),
        ({"size": lambda batch: 0}, "no samples"),
        ({"size": len, "cut": lambda batch, start, stop: batch}, "returned 4 samples"),
    ],
)
def test_a_wrong_declaration_is_named(options, message):
    with pytest.raises(DataError, match=message):
        loaded(Batches([torch.zeros(4)], **options), micro=2)


def test_a_batch_that_holds_itself_is_refused():
    batch = {"x": torch.zeros(2)}
    batch["self"] = batch
    with pytest.raises(DataError, match="nested more than 64 deep"):
        loaded([batch], micro=None)


def test_an_object_that_holds_itself_is_refused():
    holder = SimpleNamespace(x=torch.zeros(2))
    holder.me = holder
    with pytest.raises(DataError, match="nested more than 64 deep"):
        copy_batch(holder)


@pytest.mark.parametrize("micro", [None, 2])
def test_a_steps_edits_reach_neither_the_data_nor_a_replay(micro):
    batch = {"x": torch.ones(4), "array": np.ones(4), "y": torch.ones(4)}
    for data in ([batch], iter([batch]), DataLoader(range(4), 4, collate_fn=lambda _: batch)):
        with open_feed(data) as feed:
            piece = next(feed.batches(0, micro_batch_size=lambda: micro)).pieces[0]
            edited = piece.load()
            before = spelled(edited)
            edited["x"].zero_(), edited["array"].fill(0), edited.pop("y")
            assert spelled(piece.load()) == before
    assert all(value.sum() == 4 for value in batch.values()) and len(batch) == 3


class Graph:
    """Moves in place, as PyTorch Geometric's batches do."""

    def __init__(self):
        self.x = torch.ones(2)

    def to(self, device):
        self.x = self.x.to(device)
        return self


@pytest.mark.parametrize("make", LAYOUTS.values(), ids=LAYOUTS)
def test_every_tensor_of_a_batch_is_moved(make):
    batch = make([1, 2, 3])
    moved = to_device(batch, torch.device("meta"))
    assert type(moved) is type(batch)
    assert [(t.shape, t.is_meta) for t in tensors(moved)] == [(t.shape, True) for t in tensors(batch)]


def test_objects_are_moved_without_changing_the_originals():
    batch = [Graph(), SimpleNamespace(x=torch.ones(2)), pack_sequence([torch.ones(2)])]
    graph, holder, packed = to_device(copy_batch(batch, "meta"), torch.device("meta"))
    assert graph.x.is_meta and holder.x.is_meta and packed.data.is_meta
    assert batch[0].x.is_cpu and batch[1].x.is_cpu and packed.batch_sizes.is_cpu


@pytest.mark.parametrize("name", [name for name in LAYOUTS if name != "ordered dict"])
def test_joined_pieces_equal_the_whole(name):
    make = LAYOUTS[name]
    parts = [to_host(make(ids)) for ids in ([0, 1, 2], [3, 4], [5])]
    assert spelled(join(parts, [3, 2, 1])) == spelled(make([0, 1, 2, 3, 4, 5]))


def test_pieces_as_long_as_their_lists_are_joined_by_what_the_items_are():
    for name in ("tuple", "strings", "strings beside", "unequal tensors", "token lists"):
        make = LAYOUTS[name]
        assert spelled(join([make([0, 1]), make([2, 3])], [2, 2])) == spelled(make([0, 1, 2, 3]))


def test_pieces_padded_to_different_lengths_become_a_list_of_samples():
    assert [row.tolist() for row in join([torch.ones(2, 1), torch.zeros(1, 2)], [2, 1])] == [[1], [1], [0, 0]]


def test_one_value_for_each_piece_is_joined_only_if_pieces_are_single_samples():
    numbers, names = join([(torch.tensor(1), "a"), (torch.tensor(2), "b")], [1, 1])
    assert (numbers.tolist(), names) == ([1, 2], ["a", "b"])
    for parts in ([torch.tensor(1.0)] * 2, [{"a": rows(range(3))}, {"b": rows(range(3))}]):
        with pytest.raises(DataError, match="one item per sample"):
            join(parts, [3, 3])


@pytest.mark.filterwarnings("error::abreast.errors.AbreastWarning")
def test_a_second_axis_as_long_as_a_piece_is_time_major_only_if_it_follows_the_size():
    def batch(shapes, sizes, known):
        parts = [Part(0, k, sizes[k], torch.zeros(shape)) for k, shape in enumerate(shapes)]
        return joined(parts, "Output.preds has", known).shape

    classes, time_major = {}, {}
    assert batch([(9, 3)], [3], None) == (9, 3)
    assert batch([(12, 3), (9, 3)], [4, 3], classes) == (21, 3)
    assert batch([(9, 3), (9, 3)], [3, 3], classes) == (18, 3)
    with pytest.warns(AbreastWarning, match="Output.preds has .* If the tensor is time-major"):
        assert batch([(9, 3), (9, 3)], [3, 3], time_major) == (18, 3)
    for shapes, sizes, known in [([(9, 2), (9, 2)], [2, 2], time_major), ([(9, 3), (9, 2)], [3, 2], None)]:
        with pytest.raises(DataError, match=r"Output\.preds has shape \(9, .\) for . samples"):
            batch(shapes, sizes, known)


@pytest.mark.filterwarnings("error::abreast.errors.AbreastWarning")
def test_a_list_that_could_hold_samples_or_fields_is_announced_where_that_matters():
    layers = [torch.zeros(2, 5), torch.ones(2, 5)]
    with pytest.warns(AbreastWarning, match="return a tuple or a dict"):
        assert len(join([layers, layers], [2, 2])) == 4
    assert len(join([layers], [2])) == len(join([tuple(layers)] * 2, [2, 2])) == 2
