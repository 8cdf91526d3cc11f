"""Seeded random loaders, read in pieces and resumed, against iterating over the loader itself."""

import json
import random
from itertools import islice

import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    ChainDataset,
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Sampler,
    StackDataset,
    Subset,
    TensorDataset,
    default_collate,
    get_worker_info,
)

from tests.data.support import on_threads, open_feed

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "error::abreast.errors.AbreastWarning")
EPOCHS = 3


class Told:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch


class Table(Told, Dataset):
    def __init__(self, first, size):
        self.first, self.size = first, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return (torch.tensor(1000 * self.epoch + self.first + range(self.size)[index]),)


class BatchedTable(Table):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Stream(Table, IterableDataset):
    def own(self):
        info = get_worker_info()
        return range(self.size)[slice(None) if info is None else slice(info.id, None, info.num_workers)]

    def __iter__(self):
        return (self[index] for index in self.own())


class StatefulStream(Stream):
    place = 0

    def __iter__(self):
        while self.place < len(self.own()):
            self.place += 1
            yield self[self.own()[self.place - 1]]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Shuffler(Told, Sampler):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(self.size), self.size))


class Rotating(Sampler):
    """It counts its own passes."""

    def __init__(self, size):
        self.order = list(range(size))

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        self.order.append(self.order.pop(0))
        yield from self.order


class Buckets(Told):
    """It has no length, and may refill one list, which torch's own workers would read too late."""

    def __init__(self, size, refills):
        self.size, self.refills = size, refills

    def __iter__(self):
        batch = []
        for index in range(self.size):
            batch.append(index)
            if (index + self.epoch) % 5 in (1, 4) or index == self.size - 1:
                yield batch if self.refills else list(batch)
                batch.clear()


def ids(samples):
    return [int(sample["a"][0] + sample["b"][0] if isinstance(sample, dict) else sample[0]) for sample in samples]


def some(samples):
    return [value for value in ids(samples) if value % 3]


COLLATES = {
    "default": default_collate,
    "list": ids,
    "dict": lambda samples: {"ids": torch.tensor(ids(samples)), "names": list(map(str, ids(samples)))},
    "drops": lambda samples: torch.tensor(some(samples)),
    "drops, or None": lambda samples: (torch.tensor(some(samples)),) if some(samples) else None,
    "drops from a list": some,
    "ragged": lambda samples: [{"id": torch.full((3,), value)} for value in ids(samples)],
    "ragged, drops": lambda samples: [{"id": torch.full((1 + value % 4,), value)} for value in some(samples)],
}


def values(batch):
    if isinstance(batch, dict):
        return values(batch["ids"]) if "ids" in batch else (batch["a"][0] + batch["b"][0]).tolist()
    if batch is None or isinstance(batch, torch.Tensor):
        return [] if batch is None else batch.tolist()
    if batch and isinstance(batch[0], dict):
        return [int(sample["id"][0]) for sample in batch]
    return values(batch[0]) if batch and isinstance(batch[0], torch.Tensor) else list(batch)


def random_table(draw, told, depth=0):
    kind = draw.choice(["table", "batched", "tensors"] + ["concat", "subset", "stack"] * (depth < 2))
    if kind == "concat":
        return ConcatDataset([random_table(draw, told, depth + 1) for _ in range(draw.randint(1, 3))])
    if kind == "subset":
        inner = random_table(draw, told, depth + 1)
        indices = draw.choices(range(-len(inner), len(inner)), k=draw.randint(1, 14))
        return Subset(inner, draw.choice([list, tuple, torch.tensor])(indices))
    first, size = draw.randrange(900), draw.randint(1, 14)
    if kind == "tensors" or (kind == "stack" and depth):
        return TensorDataset(torch.arange(first, first + size))
    told += [(BatchedTable if kind == "batched" else Table)(first, size) for _ in range(2)]
    return StackDataset(a=told[-1], b=told[-2]) if kind == "stack" else told[-1]


def random_loader(seed, workers):
    """A loader, and the objects whose `set_epoch` a plain loop would call."""
    draw, told = random.Random(seed), []
    size, drop_last = draw.randint(1, 7), draw.random() < 0.3
    options = {"collate_fn": COLLATES[draw.choice(list(COLLATES))], "num_workers": workers}
    if draw.random() < 0.3:
        told += [
            draw.choice([Stream, StatefulStream])(100 * k, draw.randint(14, 20)) for k in range(draw.randint(1, 2))
        ]
        return DataLoader(ChainDataset(told) if told[1:] else told[0], size, drop_last=drop_last, **options), told
    table = random_table(draw, told)
    count = len(table)
    sampler = draw.choice(
        [None, Shuffler(count), Rotating(count), draw.choices(range(count), k=count), Buckets(count, not workers)]
    )
    if isinstance(sampler, Told):
        told.append(sampler)
    if isinstance(sampler, Buckets):
        return DataLoader(table, batch_sampler=sampler, **options), told
    if sampler is not None and draw.random() < 0.3:
        return DataLoader(
            table, batch_sampler=BatchSampler(sampler, size, drop_last and size <= count), **options
        ), told
    return DataLoader(table, size, sampler=sampler, drop_last=drop_last and size <= count, **options), told


def by_plain_loop(seed, workers):
    (loader, told), batches = random_loader(seed, workers), []
    for epoch in range(EPOCHS):
        for target in told:
            target.set_epoch(epoch)
        batches += [(epoch, values(batch)) for batch in loader]
    return batches


def in_pieces(loader, ranks, micro, state, start, limit=None):
    """The batches from the position `start` on, as each piece's size and values, and the state after them."""

    def run(world):
        def batches():
            for epoch in range(start[0], EPOCHS):
                for batch in feed.batches(epoch, start=start[1] * (epoch == start[0]), micro_batch_size=lambda: micro):
                    yield epoch, [(p.number, p.size, values(p.load())) for p in batch.pieces if not p.filler]

        with open_feed(loader, world) as feed:
            feed.load_state_dict(state)
            return list(islice(reader := batches(), limit)), json.loads(json.dumps(feed.state_dict())), reader

    by_rank, joined = on_threads(ranks, run), []
    for shares in zip(*(batches for batches, *_ in by_rank), strict=True):
        pieces = sorted(piece for _, own in shares for piece in own)
        joined.append((shares[0][0], [value for *_, kept in pieces for value in kept]))
        assert not joined[-1][1] or all(size == len(kept) for _, size, kept in pieces)
    return joined, by_rank[0][1]


def check(seed, workers=0):
    draw, expected = random.Random(-seed), by_plain_loop(seed, workers)
    layouts = [(1 if workers else draw.randint(1, 3), draw.choice([None, 1, 2, 3])) for _ in range(2)]
    stop = draw.randint(1, len(expected))
    before, state = in_pieces(random_loader(seed, workers)[0], *layouts[0], {}, (0, 0), stop)
    epoch = before[-1][0]
    start = epoch, sum(batch[0] == epoch for batch in before)
    after, _ = in_pieces(random_loader(seed, workers)[0], *layouts[1], state, start)
    assert before + after == expected, f"seed {seed}"


def test_random_loaders_give_the_plain_loops_batches_on_any_cut_and_after_a_resume():
    for seed in range(80):
        check(seed)


@pytest.mark.parametrize("seed", range(2))
def test_so_do_those_with_workers(seed):
    check(seed, workers=2)
