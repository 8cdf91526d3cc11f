import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, SubsetRandomSampler, TensorDataset, random_split

from abreast.data import Batches, Sharded, Zip
from abreast.data.feed import check_data, check_same_data
from abreast.errors import DataError
from tests.data.support import Counting, ids_of, on_threads, open_feed

DATASET = TensorDataset(torch.arange(40))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "not a NoneType"),
        ("train.csv", "not a str"),
        ({"train": [1]}, "not a dict"),
        ({}, "an empty dict"),
        (lambda: [], "not a function"),
        (Sharded(3), "not a int"),
        (torch.zeros(4, 2), "TensorDataset"),
        (DATASET, r"of samples, not batches. Pass DataLoader"),
        ([], "empty"),
        (DataLoader([]), "empty"),
        (DataLoader(DATASET, 64, drop_last=True), "drop_last=True it needs at least batch_size=64"),
    ],
)
def test_what_is_not_batches_is_refused_before_it_is_read(data, message):
    with pytest.raises(DataError, match=message):
        check_data(data, 1)


def test_an_empty_stream_and_an_empty_batch_are_errors():
    with pytest.raises(DataError, match="empty"):
        ids_of(DataLoader(Counting(0), 2), 2)
    for workers in (0, 1):
        with pytest.raises(DataError, match="Batch 1 has no samples"):
            ids_of(DataLoader(range(3), batch_sampler=[[0], [], [1]], num_workers=workers))


def test_zip_wants_its_loaders_in_one_container():
    with pytest.raises(TypeError, match="in one list or dict"):
        Zip(DataLoader(DATASET), DataLoader(DATASET))


def test_batches_wants_functions():
    with pytest.raises(TypeError, match="size must be a function"):
        Batches([], size=4)
    with pytest.raises(TypeError, match="cut must be a function"):
        Batches([], size=len, cut=1)


class WithTransform(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)


def split(seed):
    return random_split(DATASET, [30, 10], generator=torch.Generator().manual_seed(seed))[0]


def fingerprint(data):
    with open_feed(data) as feed:
        return feed.fingerprint()


SPLITS = {
    "subset": lambda seed: DataLoader(split(seed)),
    "wrapped": lambda seed: DataLoader(WithTransform(split(seed))),
    "concatenated": lambda seed: DataLoader(ConcatDataset([DATASET, split(seed)])),
    "sampler": lambda seed: DataLoader(DATASET, sampler=SubsetRandomSampler(split(seed).indices)),
}


@pytest.mark.parametrize("make", SPLITS.values(), ids=SPLITS)
def test_another_split_is_noticed_between_ranks_and_on_resume(make):
    def compare(world):
        with open_feed(make(world.rank // 2), world) as feed:
            feed.check_ranks_agree()

    on_threads(2, compare)
    with pytest.raises(DataError, match=r"between rank 0 and rank 2\. Seed before splitting"):
        on_threads(3, compare)
    check_same_data(fingerprint(make(0)), fingerprint(make(0)))
    with pytest.raises(DataError, match="Seed before splitting"):
        check_same_data(fingerprint(make(0)), fingerprint(make(1)))


def test_a_resume_names_what_changed():
    saved = fingerprint(DataLoader(DATASET, 8))
    check_same_data(saved, fingerprint(DataLoader(DATASET, 8, num_workers=1)))
    with pytest.raises(DataError, match="had batch size 8, but this data has batch size 4"):
        check_same_data(saved, fingerprint(DataLoader(DATASET, 4)))
    with pytest.raises(DataError, match="had dataset length 40, but this data has dataset length 9"):
        check_same_data(saved, fingerprint(DataLoader(range(9), 8)))
