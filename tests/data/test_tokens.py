"""How Tokens cuts the batches of each kind of data, and what it refuses."""

import random

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset, TensorDataset

import abreast
from abreast.data import Batches, Sharded, Tokens
from abreast.data.order import Order
from abreast.data.pieces import Rows
from abreast.data.tokens import cut_by_length
from abreast.errors import AbreastWarning, DataError
from tests.data.support import on_threads, open_feed, pieces_of

LENGTHS = [min(60, 2 + int(random.Random(k).lognormvariate(2, 1))) for k in range(96)]
SAMPLES = [torch.full((length,), k + 1) for k, length in enumerate(LENGTHS)]
BUDGET = 100


def pad(samples):
    return pad_sequence([torch.as_tensor(sample) for sample in samples], batch_first=True)


def loader(dataset=SAMPLES, **options):
    return DataLoader(dataset, **{"batch_size": 32, "collate_fn": pad, **options})


class Stream(IterableDataset):
    def __iter__(self):
        return iter(SAMPLES)


class Cropped(Dataset):
    def __init__(self, draw=random.randint):
        self.draw = draw

    def __len__(self):
        return len(SAMPLES)

    def __getitem__(self, index):
        return SAMPLES[index][: self.draw(1, LENGTHS[index])]


@given(st.lists(st.integers(0, 40), min_size=1, max_size=60), st.integers(1, 120))
def test_every_sample_is_in_one_piece_that_fits_the_budget(lengths, budget):
    cut = cut_by_length(lengths, budget)
    pieces = [[lengths[row] for row in cut.order[start:stop]] for _, start, stop in cut.spans]
    assert sorted(cut.order) == list(range(len(lengths))) and sum(map(len, pieces)) == len(lengths)
    assert all(len(piece) == 1 or len(piece) * max(piece) <= budget for piece in pieces)
    by_length = [length for piece in sorted(map(sorted, pieces)) for length in piece]
    assert by_length == sorted(lengths)
    assert (len(pieces) == 1) == (len(lengths) == 1 or len(lengths) * max(1, *lengths) <= budget)


def test_equal_lengths_leave_no_small_piece_over():
    assert [stop - start for _, start, stop in cut_by_length([10] * 13, 40).spans] == [4, 3, 3, 3]


@pytest.mark.parametrize(("ranks", "most"), [(2, 1.06), (3, 1.25), (4, 1.2)])
def test_the_rounds_take_little_longer_than_an_even_share(ranks, most):
    generator, rounds, total = random.Random(0), 0, 0
    for _ in range(20):
        cut = cut_by_length([min(256, 2 + int(generator.lognormvariate(3.2, 1))) for _ in range(128)], 1024)
        costs = [(stop - start) * max(cut.lengths[start:stop]) for _, start, stop in cut.spans]
        rounds += sum(max(costs[k : k + ranks]) for k in range(0, len(costs), ranks))
        total += sum(costs)
    assert rounds * ranks < most * total


TABLE = datasets.Dataset.from_dict({"ids": [sample.tolist() for sample in SAMPLES], "length": LENGTHS})
SOURCES = {
    "list": (loader(), LENGTHS),
    "array": (loader(), np.array(LENGTHS, dtype=np.float32)),
    "tensor": (loader(), torch.tensor(LENGTHS)),
    "function": (loader(), len),
    "workers": (loader(num_workers=1), LENGTHS),
    "workers and a function that cannot be pickled": (loader(num_workers=1), lambda sample: len(sample)),
    "subset": (loader(Subset(SAMPLES[::-1], range(95, -1, -1))), LENGTHS),
    "concatenation": (loader(ConcatDataset([SAMPLES[:7], SAMPLES[7:]])), LENGTHS),
    "batch sampler": (loader(batch_size=1, batch_sampler=np.arange(96).reshape(3, 32)), LENGTHS),
    "column": (loader(TABLE, collate_fn=lambda rows: pad([row["ids"] for row in rows])), TABLE["length"]),
    "stream": (loader(Stream()), len),
    "stream with workers": (loader(Stream(), num_workers=1), len),
}


@pytest.mark.parametrize("name", SOURCES)
def test_all_data_gives_the_same_pieces_on_any_number_of_ranks(name):
    data, lengths = SOURCES[name]
    batches = pieces_of(data, 1 if data.num_workers else 3, micro=Tokens(BUDGET, lengths))
    assert batches == pieces_of(loader(), micro=Tokens(BUDGET, LENGTHS))
    for k, pieces in enumerate(batches):
        assert sorted(row[0] for piece in pieces for row in piece) == list(range(32 * k + 1, 32 * k + 33))
        assert all(len(piece) * len(piece[0]) <= BUDGET for piece in pieces)


def test_a_tensor_dataset_is_cut_as_its_samples_would_be():
    tensors = Subset(TensorDataset(pad(SAMPLES[::-1]), torch.tensor(LENGTHS[::-1])), range(95, -1, -1))
    expected = pieces_of(DataLoader(list(tensors), 32, shuffle=True), micro=Tokens(BUDGET, LENGTHS))
    for lengths in (LENGTHS, lambda sample: sample[1]):
        assert pieces_of(DataLoader(tensors, 32, shuffle=True), 2, micro=Tokens(BUDGET, lengths)) == expected


@pytest.mark.parametrize("lengths", [len, LENGTHS], ids=["function", "sequence"])
def test_random_crops_are_the_same_on_any_number_of_ranks_and_fit_the_budget(lengths):
    batches = pieces_of(loader(Cropped()), micro=Tokens(BUDGET, lengths))
    assert batches == pieces_of(loader(Cropped()), 3, micro=Tokens(BUDGET, lengths))
    assert all(len(piece) * len(piece[0]) <= BUDGET for pieces in batches for piece in pieces)


@pytest.mark.filterwarnings("ignore:The data draws from a generator")
def test_ranks_that_find_other_lengths_stop():
    def run(world):
        with open_feed(loader(Cropped(random.Random(world.rank).randint)), world) as feed:
            next(feed.batches(0, micro_batch_size=lambda: tokens))

    tokens = Tokens(BUDGET, len)
    with pytest.raises(DataError, match="differ between the ranks"):
        on_threads(2, run)


def test_a_generator_of_the_dataset_is_warned_of_since_samples_are_read_in_another_order():
    dataset = Cropped()
    dataset.generator = random.Random(0)
    dataset.draw = dataset.generator.randint
    with pytest.warns(AbreastWarning, match="generator of its own"):
        pieces_of(loader(dataset), micro=Tokens(BUDGET, LENGTHS))


def test_long_samples_run_alone_with_one_warning_also_from_another_ranks_shard():
    shards = Sharded(lambda world: loader([sample for sample in SAMPLES if world.rank or len(sample) < 30]))
    for data, ranks in ((loader(), 1), (shards, 2)):
        with pytest.warns(AbreastWarning) as caught:
            batches = pieces_of(data, ranks, micro=Tokens(30, len))
        assert sum("longer than the budget" in str(each.message) for each in caught) == 1
        assert {len(piece) for pieces in batches for piece in pieces if len(piece[0]) > 30} == {1}


@pytest.mark.parametrize(
    ("budget", "lengths", "words"),
    [
        (0, len, "budget"),
        (1.5, len, "budget"),
        (8, [3, -1], "-1 at index 1"),
        (8, [3, 2.5], "2.5 at index 1"),
        (8, [3, float("nan")], "nan at index 1"),
        (8, [], "one whole number"),
        (8, [[1, 2], [3]], "one whole number"),
        (8, ["3"], "one whole number"),
        (8, "length", "not a str"),
        (8, iter([1]), "not a list_iterator"),
    ],
)
def test_bad_arguments_are_refused_at_once(budget, lengths, words):
    with pytest.raises((TypeError, ValueError), match=words):
        Tokens(budget, lengths)


@pytest.mark.parametrize(
    ("data", "lengths", "words"),
    [
        (loader(), LENGTHS[1:], "95 lengths, but the dataset has 96"),
        (loader(Subset(SAMPLES, range(50))), LENGTHS, "subset.indices"),
        (loader(), LENGTHS[::-1], "do not match the dataset"),
        (loader(), LENGTHS[1:] + LENGTHS[:1], "do not match the dataset"),
        (loader(), lambda sample: len(sample) / 7, "from its function"),
        (loader(), lambda sample: sample, "one whole number"),
        (loader(Stream()), LENGTHS, "no indices"),
        (list(loader()), len, "whole batches"),
        (Batches(loader(), size=len), LENGTHS, "whole batches"),
        (DataLoader(list(loader()), batch_size=None), len, "whole batches"),
    ],
)
def test_data_that_the_lengths_do_not_fit_is_refused(data, lengths, words):
    with pytest.raises(DataError, match=words):
        pieces_of(data, 2, micro=Tokens(BUDGET, lengths))


def test_rows_that_fit_two_layouts_are_refused_unless_an_earlier_batch_has_told():
    def restored(lengths):
        places = [(0, Rows(rows, [lengths[row] for row in rows])) for rows in ([0, 2], [1, 3])]
        parts = [[row for row in place.rows for _ in range(lengths[row])] for _, place in places]
        return Order(places, "It has", known).restore(parts[0] + parts[1], parts)

    known = {}
    with pytest.raises(DataError, match="cannot tell whose rows"):
        restored([5, 8, 3, 6])  # 8 and 14 rows, as the padded pieces have without their first column
    assert restored([5, 8, 2, 7]) == [0] * 5 + [1] * 8 + [2] * 2 + [3] * 7
    assert restored([5, 8, 3, 6]) == [0] * 5 + [1] * 8 + [2] * 3 + [3] * 6


class Graph:
    def __init__(self, nodes, edges):
        self.store = {"x": torch.zeros(nodes, 2), "edge_index": torch.zeros(2, edges)}


KINDS = {
    "audio": lambda length, other: (torch.zeros(1, 16 * length + other % 16), torch.zeros(other)),
    "graph": lambda length, other: Graph(length, other),
    "file": lambda length, other: {"path": "x" * other, "label": 1},
    "pair": lambda length, other: {"source": [1] * (other % length), "target": [1] * (length - other % length)},
    "padded": lambda length, other: (torch.zeros(60), torch.zeros(other)),
    "truncated": lambda length, other: [1] * min(length, 8),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", KINDS)
def test_lengths_in_another_unit_than_the_samples_raise_no_alarm(kind):
    samples = list(map(KINDS[kind], LENGTHS, LENGTHS[::-1]))
    batches = pieces_of(loader(samples, collate_fn=lambda some: [0] * len(some)), micro=Tokens(BUDGET, LENGTHS))
    assert sum(len(piece) for pieces in batches for piece in pieces) == len(samples)


@pytest.mark.parametrize("lengths", [LENGTHS[::-1], [1] * 96], ids=["reversed", "all equal"])
def test_frames_that_do_not_follow_the_audio_are_warned_of(lengths):
    with pytest.warns(AbreastWarning, match="do not match the dataset"):
        pieces_of(loader([torch.zeros(16 * length) for length in LENGTHS]), micro=Tokens(BUDGET, lengths))


class Filtering(Dataset):
    """It leaves out every third sample, and all of the longest, which are whole pieces."""

    def __len__(self):
        return len(SAMPLES)

    def __getitems__(self, indices):
        return [SAMPLES[index] for index in indices if index % 3 and LENGTHS[index] < 30]


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_piece_knows_the_rows_that_a_dataset_has_left(ranks):
    def rows_and_ids(world):
        with open_feed(loader(Filtering()), world) as feed:
            return [
                (32 * batch.index + row, int(ids[0]) - 1)
                for batch in feed.batches(0, micro_batch_size=lambda: tokens)
                for piece in batch.pieces
                if not piece.filler
                for row, ids in zip(piece.place.rows, piece.load(), strict=True)
            ]

    tokens = Tokens(BUDGET, LENGTHS)
    found = sorted(pair for pairs in on_threads(ranks, rows_and_ids) for pair in pairs)
    assert found == [(k, k) for k in range(96) if k % 3 and LENGTHS[k] < 30]
    with pytest.raises(DataError, match="sequence of lengths"):
        pieces_of(loader(Filtering()), micro=Tokens(BUDGET, len))


@pytest.mark.parametrize("wrap", [lambda ids: {"input_ids": ids}, lambda ids: (ids, 0)])
def test_len_is_refused_for_samples_that_have_parts(wrap):
    data = DataLoader([wrap(torch.ones(length)) for length in range(1, 9)], 8, collate_fn=len)
    with pytest.raises(DataError, match=r"counts the [12] parts"):
        abreast.Trainer(torch.nn.Identity(), micro_batch_size=Tokens(16, len)).predict(data, lambda *_: None)


def test_a_vector_for_each_piece_is_not_taken_for_rows_of_its_samples():
    data = DataLoader([torch.ones(length) for length in (7, 8, 7, 8)], 4, collate_fn=torch.cat)
    trainer = abreast.Trainer(torch.nn.Identity(), micro_batch_size=Tokens(16, len), progress=False)
    with pytest.raises(DataError, match=r"sums\[None\]"):
        trainer.predict(data, lambda _, piece: torch.arange(4) * piece.sum())
    assert trainer.predict(data, lambda _, piece: (torch.arange(4) * piece.sum())[None])[:, 1].tolist() == [14, 16]


def test_a_batch_sampler_whose_length_raises_a_value_error_has_none():
    class Dynamic:
        def __iter__(self):
            yield from ([0, 1], [2])

        def __len__(self):
            raise ValueError("not known")

    data = DataLoader(torch.arange(3), batch_sampler=Dynamic())
    assert abreast.Trainer(torch.nn.Identity(), progress=False).predict(data, lambda m, x: x).tolist() == [0, 1, 2]
