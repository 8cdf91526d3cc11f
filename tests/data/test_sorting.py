"""Collate functions that sort their samples."""

import warnings
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader

import abreast
from abreast.data import Tokens
from abreast.errors import AbreastWarning

LENGTHS = [3, 3, 9, 2, 12, 5, 4, 7, 2, 6, 11, 3]
TEXTS = [torch.arange(length) + k + 1 for k, length in enumerate(LENGTHS)]


def warnings_of(function, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*args)
    return [str(each.message) for each in caught if each.category is AbreastWarning]


def by_length(samples):
    return sorted(samples, key=len, reverse=True)


def pad(samples):
    return pad_sequence(samples, batch_first=True)


def with_order(samples):
    lengths, order = torch.tensor([len(sample) for sample in samples]).sort(descending=True)
    return pad(samples)[order], lengths, order


class Sorting(DataLoader):
    def __iter__(self):
        return (SimpleNamespace(ids=pad(by_length([TEXTS[k] for k in rows]))) for rows in super().__iter__())


def loader(collate, texts=TEXTS):
    return DataLoader(texts, 6, collate_fn=collate)


SORTING = {
    "padded": loader(lambda some: pad(by_length(some))),
    "time-major": loader(lambda some: pad_sequence(by_length(some))),
    "packed": loader(lambda some: pack_sequence(by_length(some))),
    "subclass": Sorting(range(12), 6),
}
KEEPING = {
    "in order": loader(pad),
    "sorted already": loader(lambda some: pad(by_length(some)), by_length(TEXTS)),
    "packed, sorted already": loader(lambda some: pack_sequence(by_length(some)), by_length(TEXTS)),
    "chained": loader(torch.cat, [torch.ones(length) for length in LENGTHS]),
    "packed unsorted": loader(lambda some: pack_sequence(some, enforce_sorted=False)),
    "with the order to undo": loader(with_order),
    "dropping": loader(lambda some: pad([each for each in some if len(each) != 5])),
    "alike": loader(pad, [torch.zeros(length) for length in LENGTHS]),
}


@pytest.mark.parametrize("name", [*SORTING, *KEEPING])
def test_predict_warns_of_sorting_if_it_cuts(name):
    def predict(micro):
        trainer = abreast.Trainer(torch.nn.Linear(1, 1), None, None, micro_batch_size=micro, progress=False)
        trainer.predict((SORTING | KEEPING)[name], lambda model, batch: torch.zeros(abreast.position().size))

    for micro in (1, 3, *([] if name == "subclass" else [Tokens(24, len)])):
        assert ["sorts its samples" in text for text in warnings_of(predict, micro)] == [True] * (name in SORTING)
    assert warnings_of(predict, None) == []


def test_evaluation_does_not_depend_on_that_order():
    trainer = abreast.Trainer(torch.nn.Linear(1, 1), None, lambda model, ids: ids.sum() / len(ids), micro_batch_size=2)
    assert warnings_of(trainer.evaluate, SORTING["padded"]) == []
