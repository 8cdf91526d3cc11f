import os
import random
import time
from itertools import count, islice

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
)

from abreast.data import Sharded
from abreast.data.indexed import TensorFetcher
from abreast.data.samplers import iterate_seeded, order_as_tensor
from abreast.errors import AbreastWarning, DataError
from tests.data.support import Noisy, ids_of, on_threads, open_feed, pieces_of, plain, read, real_pieces

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Recording(Dataset):
    def __init__(self, size):
        self.size, self.loaded = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loaded.append(index)
        return index


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("drop_last", [False, True])
def test_the_ids_are_those_that_the_loader_yields_alone(ranks, drop_last):
    for size in range(1, 14):
        for batch_size in range(1, 5):
            loader = DataLoader(range(size), batch_size=batch_size, drop_last=drop_last)
            if len(loader):
                assert ids_of(loader, ranks) == plain(list(loader))


def test_each_sample_is_loaded_once_and_skipped_batches_not_at_all():
    dataset = Recording(24)
    assert ids_of(DataLoader(dataset, batch_size=6), 3, start=2) == [list(range(12, 18)), list(range(18, 24))]
    assert sorted(dataset.loaded) == list(range(12, 24))


def stock_samplers(generator):
    data = range(11)
    return [
        SequentialSampler(data),
        RandomSampler(data, generator=generator),
        RandomSampler(data, num_samples=7, generator=generator),
        SubsetRandomSampler([9, 2, 4, 6, 1], generator=generator),
        SubsetRandomSampler(np.array([9, 2, 4, 6, 1], dtype=np.int32), generator=generator),
        WeightedRandomSampler(range(1, 12), 20, generator=generator),
        WeightedRandomSampler(range(1, 12), 8, replacement=False, generator=generator),
    ]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("generator", [None, torch.Generator()], ids=["global", "own"])
def test_the_order_drawn_as_a_tensor_is_the_samplers_own(generator, drop_last):
    for sampler in stock_samplers(generator):
        batches = BatchSampler(sampler, 3, drop_last)
        for epoch in range(3):
            own = list(iterate_seeded(batches, 5, epoch, torch.device("cpu")))
            assert [part.tolist() for part in order_as_tensor(batches, 5, epoch).split(3)] == own


def test_the_order_of_a_subclass_is_asked_for():
    class Backwards(SequentialSampler):
        def __iter__(self):
            return reversed(range(len(self)))

    class Pairs(BatchSampler):
        def __iter__(self):
            return iter([[0, 3], [1, 2]])

    assert ids_of(DataLoader(range(4), 3, sampler=Backwards(range(4)))) == [[3, 2, 1], [0]]
    assert ids_of(DataLoader(range(4), batch_sampler=Pairs(SequentialSampler(range(4)), 3, False))) == [[0, 3], [1, 2]]


class Buckets(Sampler):
    """Draws lazily, from every kind of generator, and refills one list."""

    def __init__(self):
        self.own = np.random.default_rng()

    def __iter__(self):
        left, batch = self.own.permutation(20).tolist(), []
        while left:
            batch[:] = [left.pop(random.randrange(len(left))) for _ in range(min(len(left), np.random.randint(1, 6)))]
            yield batch


SHUFFLED = {
    "shuffle": lambda: DataLoader(range(20), 4, shuffle=True),
    "generator": lambda: DataLoader(range(20), 4, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "replacement": lambda: DataLoader(range(20), 4, sampler=RandomSampler(range(20), replacement=True)),
    "buckets": lambda: DataLoader(range(20), batch_sampler=Buckets()),
    "buckets with workers": lambda: DataLoader(range(20), batch_sampler=Buckets(), num_workers=1),
}


@pytest.mark.parametrize("make", SHUFFLED.values(), ids=SHUFFLED)
def test_the_order_depends_on_seed_and_epoch_alone(make):
    loader = make()
    expected = ids_of(loader, epoch=1)
    assert ids_of(loader, epoch=0) != expected != ids_of(loader, epoch=1, seed=1)
    assert ids_of(make(), 1 if loader.num_workers else 3, epoch=1, start=2) == expected[2:]
    with open_feed(loader) as feed:
        for batch in feed.batches(1, micro_batch_size=lambda: None):
            assert batch.pieces[0].load().tolist() == expected[batch.index]
            random.seed(batch.index), np.random.seed(batch.index)  # as a step would


def test_a_samplers_generator_is_left_as_it_was():
    generator = torch.Generator().manual_seed(3)
    before = generator.get_state()
    sampler = RandomSampler(range(20), replacement=True, generator=generator)
    with open_feed(DataLoader(range(20), 4, sampler=sampler)) as feed:
        batches = feed.batches(0, micro_batch_size=lambda: None)
        next(batches)
    assert torch.equal(generator.get_state(), before)


class ShufflesInPlace(Sampler):
    def __init__(self):
        self.indices = list(range(12))

    def __len__(self):
        return 12

    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)


def test_a_sampler_that_remembers_earlier_epochs_resumes_exactly_or_says_that_it_cannot():
    loader = DataLoader(range(12), 3, sampler=ShufflesInPlace())
    with open_feed(loader) as feed:
        read(feed, 0), read(feed, 1)
        batches = feed.batches(2, micro_batch_size=lambda: None)
        next(batches)
        state, rest = feed.state_dict(), [real_pieces(batch) for batch in batches]
    with open_feed(DataLoader(range(12), 3, sampler=ShufflesInPlace())) as feed:
        feed.load_state_dict(state)
        assert read(feed, 2, start=1) == rest
    with open_feed(loader) as feed, pytest.warns(AbreastWarning, match="order in epoch 2 is not the one"):
        feed.load_state_dict(state)
        read(feed, 2, start=1)


def test_an_endless_sampler_is_drawn_as_needed():
    with open_feed(DataLoader(range(5), 2, sampler=(i % 5 for i in count()))) as feed:
        batches = islice(feed.batches(0, micro_batch_size=lambda: None), 3)
        assert (feed.length, [real_pieces(batch)[0] for batch in batches]) == (None, [[0, 1], [2, 3], [4, 0]])


class KnowsEpoch(Recording):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return 100 * self.epoch + index


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_sampler_and_dataset_are_told_the_epoch(options):
    sampler = DistributedSampler(range(6), num_replicas=1, rank=0)
    with open_feed(DataLoader(Subset(KnowsEpoch(9), range(6)), 6, sampler=sampler, **options)) as feed:
        for epoch in range(3):
            expected = torch.randperm(6, generator=torch.Generator().manual_seed(epoch)) + 100 * epoch
            assert read(feed, epoch) == [{0: expected.tolist()}]


def distributed(rank, ranks=3):
    return DataLoader(range(10), 2, sampler=DistributedSampler(range(10), num_replicas=ranks, rank=rank))


def test_a_distributed_sampler_is_not_sharded_twice():
    expected = [list(batches) for batches in zip(*(plain(list(distributed(rank))) for rank in range(3)), strict=True)]
    with pytest.warns(AbreastWarning, match="union of 3 ranks"):
        assert pieces_of(distributed(rank=0), 3) == expected


def test_evaluation_leaves_out_a_distributed_samplers_padding():
    assert sorted(i for batch in ids_of(distributed(rank=0), 3, training=False) for i in batch) == list(range(10))


def test_a_distributed_sampler_for_another_world_is_reported():
    with pytest.raises(DataError, match="is for 3 ranks, but this run has 2"):
        ids_of(distributed(rank=0), 2)
    with pytest.warns(AbreastWarning, match="is for 3 ranks, but this run has 1"):
        assert ids_of(distributed(rank=1)) == plain(list(distributed(rank=1)))


def test_a_sampler_that_shards_by_itself_must_be_declared():
    def loader(world):
        return DataLoader(range(8), 2, sampler=list(range(world.rank, 8, 2)))

    def undeclared(world):
        with open_feed(loader(world), world) as feed:
            read(feed)

    with pytest.raises(DataError, match=r"first indices differ between rank 0 and rank 1.*Sharded"):
        on_threads(2, undeclared)
    assert ids_of(Sharded(loader), 2, training=False) == [[0, 2, 1, 3], [4, 6, 5, 7]]


def test_getitems_and_the_collate_function_get_one_pieces_samples():
    class InBulk(Recording):
        def __getitems__(self, indices):
            return {"bulk": indices}

    loader = DataLoader(InBulk(5), 5, collate_fn=lambda samples: samples["bulk"])
    assert pieces_of(loader, 2) == [[[0, 1, 2], [3, 4]]]


def test_without_a_batch_size_each_item_is_a_ready_batch():
    sampler = BatchSampler(SequentialSampler(range(7)), 4, drop_last=False)
    for workers in (0, 1):
        loader = DataLoader(np.arange(7), batch_size=None, sampler=sampler, num_workers=workers)
        assert pieces_of(loader, micro=2) == [[[0, 1], [2, 3]], [[4, 5], [6]]]


def test_a_loader_subclass_keeps_its_own_iteration():
    class Doubling(DataLoader):
        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    loader = Doubling(range(9), 4, shuffle=True, generator=torch.Generator())
    batches = ids_of(loader, epoch=1)
    assert sorted(i for batch in batches for i in batch) == list(range(0, 18, 2))
    assert ids_of(loader, 2, epoch=1, start=1) == batches[1:] != ids_of(loader, epoch=2, start=1)


def test_random_loading_follows_the_piece_whatever_loads_it():
    def two_epochs(**options):
        with open_feed(DataLoader(Noisy(), 6, **options)) as feed:
            return [[list(batch.values()) for batch in read(feed, epoch, micro=2)] for epoch in range(2)]

    expected = two_epochs()
    values = np.array(expected)[..., 1:].ravel()
    assert len(set(values)) == len(values) == 72
    assert two_epochs(num_workers=2) == expected
    assert two_epochs(num_workers=2, persistent_workers=True, prefetch_factor=1) == expected
    assert pieces_of(DataLoader(Noisy(), 6), 2, epoch=1, micro=2) == expected[1]
    assert pieces_of(DataLoader(Noisy(), 6), micro=2, training=False) != expected[0]


class OpenedInWorker(Recording):
    def __getitem__(self, index):
        return torch.tensor([index + self.opened, os.getpid()])


def open_in_worker(number):
    get_worker_info().dataset.opened = 100


def test_workers_are_initialized_persist_and_end_with_the_feed():
    loader = DataLoader(OpenedInWorker(4), 2, num_workers=2, persistent_workers=True, worker_init_fn=open_in_worker)
    with open_feed(loader) as feed:
        first, second = (np.array([batch[0] for batch in read(feed, epoch)]) for epoch in range(2))
    assert first[..., 0].tolist() == [[100, 101], [102, 103]]
    pids = set(first[..., 1].flat)
    assert len(pids) == 2 and pids == set(second[..., 1].flat)
    assert not any(psutil.pid_exists(pid) for pid in pids)
    assert loader._iterator is None


def test_prefetched_batches_follow_a_fall_of_the_micro_batch_size():
    micro, seen = 4, []
    with open_feed(DataLoader(OpenedInWorker(16), 4, num_workers=1, worker_init_fn=open_in_worker)) as feed:
        for batch in feed.batches(0, micro_batch_size=lambda: micro):
            if batch.index == 0:
                batch = batch.recut(micro := 2)
            seen += [piece.load()[:, 0].tolist() for piece in batch.pieces]
    assert seen == [[i, i + 1] for i in range(100, 116, 2)]


def test_a_workers_error_and_timeout_reach_the_caller(monkeypatch):
    class Faulty(Recording):
        def __getitem__(self, index):
            raise (StopIteration if index else KeyError("no such file"))

    class Slow(Recording):
        def __getitem__(self, index):
            time.sleep(200)

    with pytest.raises(KeyError, match="no such file"):
        ids_of(DataLoader(Faulty(2), num_workers=1))
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        ids_of(DataLoader(Faulty(2), num_workers=1), start=1)
    monkeypatch.setattr("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.2)  # its wait for a stuck worker
    with pytest.raises(RuntimeError, match="timed out"):
        ids_of(DataLoader(Slow(1), num_workers=1, timeout=0.01))


def tensor_datasets():
    whole = TensorDataset(torch.arange(60.0).view(10, 3, 2).transpose(1, 2), torch.arange(10) % 2 == 0)
    nested = Subset(Subset(whole, torch.tensor([9, 7, 5, 3, 1, 0])), np.array([5, 0, -2, 1]))
    return [whole, Subset(whole, [3, -1, 4, 4, 0]), Subset(whole, range(8, 1, -2)), nested]


@pytest.mark.parametrize("dataset", tensor_datasets())
@pytest.mark.parametrize("order", [{"shuffle": True}, {"shuffle": True, "drop_last": True}, {"sampler": [3, -1, 0, 2]}])
def test_indexing_tensors_at_once_equals_loading_sample_by_sample(dataset, order):
    fast = DataLoader(dataset, 3, **order)
    general = DataLoader(dataset, 3, collate_fn=lambda samples: default_collate(samples), **order)
    assert TensorFetcher.of(fast, None) is not None and TensorFetcher.of(general, None) is None
    for options in ({}, {"ranks": 2, "epoch": 1}, {"micro": 2, "start": 1}):
        assert pieces_of(fast, **options) == pieces_of(general, **options)
    with open_feed(fast) as feed:
        piece = next(feed.batches(0, micro_batch_size=lambda: None)).pieces[0].load()
    assert type(piece) is list
    assert [(t.dtype, t.stride()) for t in piece] == [(t.dtype, t.stride()) for t in next(iter(general))]


def test_the_tensor_fast_path_steps_aside_for_a_subclass():
    class Negated(TensorDataset):
        def __getitem__(self, index):
            return -self.tensors[0][index]

    class Shifted(Subset):
        def __getitems__(self, indices):
            return [index + 50 for index in indices]

    assert ids_of(DataLoader(Subset(Negated(torch.arange(5)), [1, 2]), 2)) == [[-1, -2]]
    assert ids_of(DataLoader(Shifted(TensorDataset(torch.arange(5)), [1, 2]), 2)) == [[50, 51]]


def test_an_epoch_of_ten_million_samples_holds_only_its_order():
    dataset = TensorDataset(torch.zeros(1).expand(10_000_000))
    before = psutil.Process().memory_info().rss
    with open_feed(DataLoader(dataset, 64, shuffle=True)) as feed:
        batches = feed.batches(0, start=150_000, micro_batch_size=lambda: None)
        assert next(batches).index == 150_000
        assert psutil.Process().memory_info().rss - before < 160e6  # 80 MB; a list of the indices is 400 MB
