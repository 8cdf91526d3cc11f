import json
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from abreast.data import Batches
from abreast.data.feed import check_data
from abreast.errors import AbreastWarning, DataError
from tests.data.support import Counting, draws, ids_of, on_threads, open_feed, pieces_of, plain, read, real_pieces

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "error::abreast.errors.AbreastWarning")


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (3, 0), (1, 2)])
def test_a_stream_gives_the_batches_that_its_loader_yields_alone(ranks, workers, drop_last):
    loader = DataLoader(Counting(17), 4, num_workers=workers, drop_last=drop_last)
    expected = plain(list(loader))
    assert ids_of(loader, ranks) == expected
    assert ids_of(loader, ranks, start=2, micro=3) == expected[2:]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_collate_function_gets_each_pieces_samples(workers):
    loader = DataLoader(Counting(5), 5, num_workers=workers, collate_fn=lambda samples: {"sum": sum(samples)})
    assert pieces_of(loader, micro=3) == [[{"sum": 3}, {"sum": 7}]]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_streams_own_batches_are_cut_as_ready_ones(workers):
    loader = DataLoader(Counting(3), None, num_workers=workers, collate_fn=lambda n: torch.arange(n + 1))
    assert pieces_of(loader, micro=2) == [[[0]], [[0, 1]], [[0, 1], [2]]]
    declared = Batches(DataLoader(Counting(4), 4, num_workers=workers), size=len, cut=lambda b, i, j: -b[i:j])
    assert pieces_of(declared, micro=2) == [[[0, -1], [-2, -3]]]


class Resumable(IterableDataset):
    """Random samples that say how many this process had made before them. It rewinds when it ends."""

    def __init__(self):
        self.place = self.made = self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        worker = info.id if (info := get_worker_info()) else 0
        while self.place < 7 + 4 * worker:
            self.place += 1
            self.made += 1
            yield {"values": np.array([self.epoch, worker, self.place, *draws()]), "made": self.made}
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Replayed(Resumable):
    state_dict = property()


def stop_and_resume(make_data, stop, epoch=1):
    """The batches before the stop, and those after it in a new feed."""
    with open_feed(make_data()) as feed:
        before = [real_pieces(b) for b in islice(feed.batches(epoch, micro_batch_size=lambda: None), stop)]
        state = json.loads(json.dumps(feed.state_dict()))
    with open_feed(make_data()) as feed:
        feed.load_state_dict(state)
        return before, read(feed, epoch, start=stop)


def values(batches):
    return [batch[0]["values"] for batch in batches]


@pytest.mark.parametrize("kind", [Resumable, Replayed])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_resumes_exactly_after_any_batch(kind, workers):
    def make():
        return DataLoader(kind(), 3, num_workers=workers)

    with open_feed(make()) as feed:
        expected = values(read(feed, 1))
    assert len(expected) == (7 if workers else 3)
    for stop in range(1, len(expected) + 1):
        before, after = stop_and_resume(make, stop)
        assert values(before + after) == expected
        if after and stop >= workers:
            assert (after[0][0]["made"][0] == 1) == (kind is Resumable)


def test_persistent_workers_of_a_stream_get_each_epoch_and_its_seed():
    def two_epochs(**options):
        with open_feed(DataLoader(Replayed(), 3, num_workers=2, **options)) as feed:
            return [values(read(feed, epoch)) for epoch in range(2)]

    epochs = two_epochs(persistent_workers=True)
    assert epochs == two_epochs()
    rows = np.array([row for batches in epochs for batch in batches for row in batch])
    assert rows[:, 0].tolist() == [0] * 18 + [1] * 18
    assert len(set(rows[:, 3:].flat)) == 36 * 3


@pytest.mark.parametrize("kind", [Resumable, Replayed])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_follows_a_fall_of_the_micro_batch_size(kind, workers):
    with open_feed(DataLoader(kind(), 3, num_workers=workers)) as feed:
        expected, micro, seen = values(read(feed)), None, []
        for batch in feed.batches(0, micro_batch_size=lambda: micro):
            if batch.index == 1:
                batch = batch.recut(micro := 1)
            assert batch.count == (batch.size if micro else 1)
            seen.append([row for piece in real_pieces(batch).values() for row in piece["values"]])
    assert seen == expected


class KeepsItsPlaceInTheIterator:
    def __iter__(self):
        return Cursor()


class Cursor:
    place = 0

    def __next__(self):
        if self.place == 4:
            raise StopIteration
        self.place += 1
        return {"values": [self.place], "loaded": [hasattr(self, "loaded")]}

    def __iter__(self):
        return self

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place, self.loaded = state["place"], True


def test_an_iterators_state_is_used_too():
    _, after = stop_and_resume(KeepsItsPlaceInTheIterator, 2)
    assert after == [{0: {"values": [3], "loaded": [True]}}, {0: {"values": [4], "loaded": [True]}}]


class CountsItsPasses:
    passes = place = resume_at = 0

    def __iter__(self):
        start, self.resume_at = self.resume_at, 0
        self.passes += not start
        for self.place in range(start + 1, 3):
            yield [self.passes * 10 + self.place]

    def state_dict(self):
        return {"passes": self.passes, "place": self.place}

    def load_state_dict(self, state):
        self.passes, self.resume_at = state["passes"], state["place"]


def test_a_streams_state_carries_over_a_stop_between_epochs():
    with open_feed(CountsItsPasses()) as feed:
        read(feed, 0)
        state = feed.state_dict()
    with open_feed(CountsItsPasses()) as feed:
        feed.load_state_dict(state)
        assert read(feed, 1) == [{0: [21]}, {0: [22]}]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_replay_that_differs_from_the_first_reading_is_reported(workers):
    class Unseeded(IterableDataset):
        def __init__(self):
            self.first = next(firsts)

        def __iter__(self):
            return iter(range(self.first, 9))

    firsts = iter(range(2))
    with pytest.warns(AbreastWarning, match="order in epoch 1 is not the one"):
        stop_and_resume(lambda: DataLoader(Unseeded(), 2, num_workers=workers), 2)


def test_resuming_a_stream_with_other_workers_is_reported():
    with open_feed(DataLoader(Counting(9), 2, num_workers=2)) as feed:
        batches = feed.batches(0, micro_batch_size=lambda: None)
        next(batches)
        state = feed.state_dict()
    with open_feed(DataLoader(Counting(9), 2)) as feed, pytest.warns(AbreastWarning, match="num_workers=2"):
        feed.load_state_dict(state)
        read(feed, start=1)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_hugging_face_stream_resumes_exactly(workers, shuffled):
    datasets = pytest.importorskip("datasets")

    def make():
        stream = datasets.Dataset.from_dict({"values": list(range(22))}).to_iterable_dataset(num_shards=4)
        return DataLoader(stream.shuffle(seed=0, buffer_size=6) if shuffled else stream, 4, num_workers=workers)

    alone = make()
    alone.dataset.set_epoch(1 if shuffled else 0)  # it would shuffle the shards of any stream
    before, after = stop_and_resume(make, 3)
    assert values(before + after) == [batch["values"].tolist() for batch in alone]
    with open_feed(make()) as feed:
        batches = feed.batches(0, micro_batch_size=lambda: None)
        next(batches)
        assert (feed.state_dict()["shards"][0][0] is None) == shuffled  # a shuffle buffer is not in the state


def test_a_hugging_face_table_is_cut_by_index_and_needs_a_loader():
    table = pytest.importorskip("datasets").Dataset.from_dict({"id": list(range(5))}).with_format("torch")
    assert pieces_of(DataLoader(table, 5), 2) == [[{"id": [0, 1, 2]}, {"id": [3, 4]}]]
    with pytest.raises(DataError, match="of samples, not batches"):
        check_data(table)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_dataloader_resumes_exactly(workers):
    loaders = pytest.importorskip("torchdata.stateful_dataloader")
    before, after = stop_and_resume(lambda: loaders.StatefulDataLoader(Resumable(), 3, num_workers=workers), 2)
    with open_feed(DataLoader(Resumable(), 3, num_workers=workers)) as feed:
        assert values(before + after) == values(read(feed, 1))
    assert after[0][0]["made"][0] == 1

    def shuffled():
        return loaders.StatefulDataLoader(range(9), 2, shuffle=True, num_workers=workers)

    before, after = stop_and_resume(shuffled, 2)
    assert [batch[0] for batch in before + after] == ids_of(shuffled(), epoch=1) != ids_of(shuffled(), epoch=2)


def numbers():
    return (torch.tensor([i, -i]) for i in range(5))


def test_threads_that_share_a_generator_each_see_all_of_it():
    assert ids_of(numbers(), 2) == [[i, -i] for i in range(5)]


@pytest.mark.parametrize("make", [numbers, lambda: iter(list(numbers()))])
def test_a_second_feed_goes_on_where_a_generator_stands_and_a_new_generator_is_replayed(make):
    generator = make()
    with open_feed(generator) as feed:
        list(islice(feed.batches(0, micro_batch_size=lambda: None), 2))
    assert ids_of(generator, start=2) == ids_of(make(), start=2) == [[2, -2], [3, -3], [4, -4]]


def test_a_one_shot_generator_given_two_epochs_is_an_error():
    check_data(numbers(), 1)
    with pytest.raises(DataError, match="one-shot generator"):
        check_data(numbers(), 2)

    class Wrapper(IterableDataset):
        inner = numbers()

        def __iter__(self):
            return self.inner

    for data in (numbers(), DataLoader(Wrapper(), 2)):
        with open_feed(data) as feed, pytest.raises(DataError, match="one-shot"):
            assert read(feed, 0)
            read(feed, 1)


def test_streams_that_differ_between_ranks_are_reported():
    def run(world):
        with open_feed(iter([torch.tensor([world.rank, 7])]), world) as feed:
            read(feed)

    with pytest.warns(AbreastWarning, match=r"first values differ between rank 0 and rank 1.*Sharded"):
        on_threads(2, run)
