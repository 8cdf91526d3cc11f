"""What a dataset is told between epochs, and what may change in a loader."""

import random

import pytest
import torch
from torch.utils.data import ChainDataset, ConcatDataset, DataLoader, Dataset, IterableDataset, StackDataset, Subset

from tests.data.support import ids_of, open_feed, plain, read

pytestmark = pytest.mark.filterwarnings("error::abreast.errors.AbreastWarning")


class Told(Dataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return 10 * self.epoch + index


class ToldStream(Told, IterableDataset):
    def __iter__(self):
        return (self[k] for k in range(3))


class Wrapper(Dataset):
    def __init__(self, base):
        self.base = base

    def __len__(self):
        return len(self.base)

    def __getitem__(self, index):
        return self.base[index]


CONTAINERS = {
    "concat": (Told, ConcatDataset),
    "chain": (ToldStream, lambda parts: ChainDataset([parts[0], ChainDataset(parts[1:])])),
    "stack": (Told, lambda parts: StackDataset(*parts)),
    "stack by name": (Told, lambda parts: StackDataset(a=parts[0], b=parts[1])),
    "nested": (Told, lambda parts: Subset(ConcatDataset([Subset(parts[0], [2, 0]), Wrapper(parts[1])]), [4, 0, 1])),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("kind", "join"), CONTAINERS.values(), ids=CONTAINERS)
def test_every_dataset_in_a_container_is_told_the_epoch(kind, join, workers):
    parts = [kind(), kind()]
    with open_feed(DataLoader(join([kind(), kind()]), 2, num_workers=workers, persistent_workers=workers > 0)) as feed:
        for epoch in range(3):
            for part in parts:
                part.set_epoch(epoch)
            assert [batch[0] for batch in read(feed, epoch)] == plain(list(DataLoader(join(parts), 2)))


def test_a_wrapper_that_tells_its_dataset_another_epoch_has_the_last_word():
    class Slow(Subset):
        def set_epoch(self, epoch):
            self.dataset.set_epoch(epoch // 2)

    assert ids_of(DataLoader(Slow(Told(), [0, 1]), 2), epoch=5) == [[20, 21]]


def test_a_dataset_may_change_its_length_and_shuffle_when_it_is_told():
    class Growing(list):
        def set_epoch(self, epoch):
            self[:] = random.sample(range(99), 4 * (epoch + 1))

    runs = []
    for ranks in (1, 2):
        random.seed(ranks)
        runs.append(ids_of(DataLoader(Growing([0]), 4), ranks, epoch=2))
    assert runs[0] == runs[1] and len(runs[0]) == 3


SPLITS = {
    "skip": lambda stream: stream.shuffle(seed=0, buffer_size=16).skip(10),
    "take": lambda stream: stream.shuffle(seed=0, buffer_size=16).take(10).map(lambda row: row),
    "and shuffle again": lambda stream: stream.shuffle(seed=0, buffer_size=16).skip(10).shuffle(seed=1, buffer_size=4),
    "by index": lambda stream: stream.shuffle(seed=0, buffer_size=16).filter(lambda _, k: k % 3, with_indices=True),
    "before the shuffle": lambda stream: stream.skip(10).shuffle(seed=0, buffer_size=16),
}


@pytest.mark.parametrize("name", SPLITS)
def test_a_hugging_face_streams_split_stays(name):
    table = pytest.importorskip("datasets").Dataset.from_dict({"id": list(range(40))})
    stream = SPLITS[name](table.to_iterable_dataset(num_shards=4))
    own = [row["id"] for row in stream]
    (later,) = ids_of(DataLoader(stream, 40, collate_fn=lambda rows: [row["id"] for row in rows]), epoch=1)
    assert sorted(later) == sorted(own)
    assert (later != own) == (name == "before the shuffle")


@pytest.mark.parametrize(("kind", "workers"), [(Told, 0), (Told, 1), (ToldStream, 0), (ToldStream, 1)])
def test_a_collate_function_that_is_replaced_between_epochs_is_used(kind, workers):
    loader = DataLoader(kind(), 3, num_workers=workers)
    with open_feed(loader) as feed:
        read(feed, 0)
        loader.collate_fn = lambda samples: -torch.tensor(samples)
        assert read(feed, 1) == [{0: [-10, -11, -12]}]


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_batch_size_that_grows_within_an_epoch_is_followed_as_by_torch(drop_last):
    def sizes(loader, batches, size):
        return [(size(batch), setattr(loader.batch_sampler, "batch_size", 5))[0] for batch in batches]

    ours, theirs = (DataLoader(range(14), 2, drop_last=drop_last) for _ in range(2))
    with open_feed(ours) as feed:
        batches = feed.batches(0, micro_batch_size=lambda: None)
        assert sizes(ours, batches, lambda batch: batch.size) == sizes(theirs, theirs, len)
