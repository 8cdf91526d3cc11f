"""Ready batches whose containers keep data in attributes, and those that cannot be cut."""

from collections import OrderedDict, UserDict, namedtuple
from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from abreast.data.concatenate import join
from abreast.data.transfer import copy_batch, to_device
from abreast.errors import AbreastWarning, DataError
from tests.data.support import pieces_of, plain
from tests.data.test_collated import loaded, rows

pytestmark = pytest.mark.filterwarnings("error::abreast.errors.AbreastWarning")


class Dict(dict):
    pass


class List(list):
    pass


class Spread(tuple):
    def __new__(cls, x, y):
        return super().__new__(cls, (x, y))


class Named(namedtuple("Named", "x y")):
    pass


class Slotted(dict):
    __slots__ = ("ids", "task")


class ReadOnly(Mapping):
    def __init__(self, items, task="none"):
        self.store, self.task, self.size = dict(items), task, len(items["x"])

    def __getitem__(self, key):
        return self.store[key]

    def __iter__(self):
        return iter(self.store)

    def __len__(self):
        return len(self.store)


@dataclass
class Fields:
    x: object


CONTAINERS = {
    "dict": lambda x: Dict(x=x),
    "ordered dict": lambda x: OrderedDict(x=x),
    "user dict": lambda x: UserDict(x=x),
    "list of fields": lambda x: List([x, x + 1]),
    "list of samples": lambda x: List(str(row) for row in x.tolist()),
    "tuple": lambda x: Spread(x, x + 1),
    "named tuple": lambda x: Named(x, x + 1),
    "slots": lambda x: Slotted(x=x),
    "mapping": lambda x: ReadOnly({"x": x}),
    "dataclass": Fields,
}


def batch_of(ids, container=CONTAINERS["dict"], beside=torch.tensor):
    batch = container(rows(ids))
    batch.ids, batch.task = beside(ids), "parity"
    return batch


@pytest.mark.parametrize("beside", [torch.tensor, list, lambda ids: {"ids": tuple(ids)}])
@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
def test_attributes_with_a_row_per_sample_are_cut_and_others_kept(container, beside):
    def shown(batch):
        parts = dict(batch) if isinstance(batch, Mapping) else getattr(batch, "x", batch)
        return type(batch), plain(parts), plain(batch.ids), batch.task, getattr(batch, "size", None)

    batches = [batch_of(ids, container, beside) for ids in ([0, 1, 2, 3, 4], [5, 6, 7], [8])]
    expected = [batch_of(ids, container, beside) for ids in ([0, 1, 2], [3, 4], [5, 6, 7], [8])]
    assert list(map(shown, loaded(batches, 3))) == list(map(shown, expected))
    assert shown(batches[0]) == shown(batch_of([0, 1, 2, 3, 4], container, beside))


def test_a_dict_whose_items_are_its_attributes_is_cut():
    linked, mirrored = Dict(x=rows(range(4))), Dict(x=rows(range(4)))
    linked.__dict__, mirrored.x = linked, mirrored["x"]
    for piece in loaded([linked, mirrored], 2):
        assert piece.x is piece["x"] and len(piece.x) == 2


def test_a_batch_encodings_words_follow_its_rows():
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: k for k, word in enumerate("abcd")}, "a"))
    encodings = tokenizer.encode_batch(list("abcd"))
    batch = transformers.BatchEncoding({"input_ids": torch.tensor([e.ids for e in encodings])}, encodings)
    assert [piece.tokens(0) for piece in loaded([batch] * 2, 2)] == [["a"], ["c"]] * 2


def test_a_constant_is_shared_even_when_a_later_batch_is_as_long():
    batches = [batch_of(range(size), beside=lambda _: torch.arange(3)) for size in (6, 3)]
    assert [piece.ids.tolist() for piece in loaded(batches, 2)] == [[0, 1, 2]] * 5


DOUBTFUL = {
    "offsets": lambda ids: torch.arange(len(ids) + 1),
    "time-major": lambda ids: rows(ids).T,
    "an object": lambda ids: SimpleNamespace(ids=torch.tensor(ids)),
    "nodes": lambda ids: torch.tensor(ids).repeat(3),
}


@pytest.mark.parametrize("beside", DOUBTFUL.values(), ids=DOUBTFUL)
def test_an_attribute_that_follows_the_samples_in_another_way_is_refused(beside):
    batches = [batch_of(range(k, k + 4), beside=beside) for k in (0, 4)]
    assert len(loaded(batches, None)) == 2
    with pytest.raises(DataError, match=r"attribute 'ids'.*Batches"):
        loaded(batches, 2)


@pytest.mark.parametrize("beside", [len, sum])
def test_a_number_that_describes_the_whole_batch_is_reported(beside):
    with pytest.warns(AbreastWarning, match="whole batch's attribute 'ids'"):
        loaded([batch_of(range(k, k + 4), beside=beside) for k in (0, 4)], 2)


def test_predict_joins_attributes_too():
    assert join([batch_of([0, 1]), batch_of([2])], [2, 1]).ids.tolist() == [0, 1, 2]


def test_an_object_with_slots_is_copied_and_moved():
    class Holder:
        __slots__ = ("__hidden", "unset", "x")

        def __init__(self):
            self.x, self.__hidden = torch.ones(2), 3

    holder = Holder()
    copy_batch(holder).x.zero_()
    assert to_device(holder, torch.device("meta")).x.is_meta and holder.x.tolist() == [1, 1]


@pytest.mark.parametrize(("ranks", "micro", "effect"), [(2, None, "are idle"), (1, 2, "does nothing")])
def test_batches_of_one_row_are_reported_but_not_a_short_last_one(ranks, micro, effect):
    row = {"tokens": torch.zeros(1, 90)}
    for data in ([row], iter([row] * 3)):
        with pytest.warns(AbreastWarning, match=f"one row.*{effect}"):
            pieces_of(data, ranks, micro=micro)
    pieces_of([{"tokens": torch.zeros(3, 90)}, row], ranks, micro=micro)
    pieces_of([row] * 2)
