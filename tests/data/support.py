"""Reading a Feed by hand, alone or on thread ranks, and small datasets that show what was loaded."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from abreast.backends.threads.transport import thread_worlds
from abreast.comm import abort, alone
from abreast.data.feed import Feed
from abreast.errors import CollectiveError

CPU = torch.device("cpu")


def open_feed(data, world=None, seed=0, training=True):
    return closing(Feed(data, world or alone(CPU), seed=seed, training=training, move=None))


def plain(data):
    """Tensors as nested lists, so that batches can be compared with ==."""
    if isinstance(data, (torch.Tensor, np.ndarray)):
        return data.tolist()
    if isinstance(data, dict):
        return {key: plain(value) for key, value in data.items()}
    return [plain(value) for value in data] if isinstance(data, (list, tuple)) else data


def real_pieces(batch):
    return {piece.number: plain(piece.load()) for piece in batch.pieces if not piece.filler}


def read(feed, epoch=0, start=0, micro=None):
    return [real_pieces(batch) for batch in feed.batches(epoch, start=start, micro_batch_size=lambda: micro)]


def assert_resumes_anywhere(make_data, epochs, places=None):
    """Resumes new data at every (epoch, batch), or at these `places`. Returns the unbroken batches."""
    unbroken, saved = [], {}
    with open_feed(make_data()) as feed:
        for epoch in range(epochs):
            for batch in feed.batches(epoch, micro_batch_size=lambda: None):
                unbroken.append(real_pieces(batch))
                saved[epoch, batch.index + 1] = len(unbroken), feed.state_dict()
            saved[epoch + 1, 0] = len(unbroken), feed.state_dict()
    for epoch, start in places or list(saved)[:-1]:
        done, state = saved[epoch, start]
        with open_feed(make_data()) as feed:
            feed.load_state_dict(state)
            feed.note_resume()
            rest = [batch for e in range(epoch, epochs) for batch in read(feed, e, start * (e == epoch))]
        assert rest == unbroken[done:], (epoch, start)
    return unbroken


def on_threads(ranks, function):
    """`function(world)` on each rank. A rank's own error is raised in preference to those that it caused."""
    if ranks == 1:
        return [function(alone(CPU))]

    def run(world):
        try:
            return function(world)
        except Exception as error:
            abort(world, repr(error))
            raise

    with ThreadPoolExecutor(ranks) as pool:
        futures = [pool.submit(run, world) for world in thread_worlds([CPU] * ranks, timeout=60)]
    for future in sorted(futures, key=lambda future: isinstance(future.exception(), CollectiveError)):
        future.result()
    return [future.result() for future in futures]


def in_order(by_rank):
    """For each batch, all ranks' pieces in the order of their numbers."""
    batches = [sorted(item for pieces in shares for item in pieces.items()) for shares in zip(*by_rank, strict=True)]
    assert all([number for number, _ in batch] == list(range(len(batch))) for batch in batches)
    return [[data for _, data in batch] for batch in batches]


def pieces_of(data, ranks=1, epoch=0, start=0, micro=None, **options):
    def run(world):
        with open_feed(data, world, **options) as feed:
            feed.check_ranks_agree()
            return read(feed, epoch, start, micro)

    return in_order(on_threads(ranks, run))


def ids_of(data, ranks=1, **options):
    """For data whose batches are lists of ids: each global batch."""
    return [[i for piece in batch for i in piece] for batch in pieces_of(data, ranks, **options)]


def draws():
    return [random.random(), float(np.random.random()), torch.rand((), dtype=torch.float64).item()]


class Noisy(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.tensor([index, *draws()], dtype=torch.float64)


class Counting(IterableDataset):
    """The numbers below `size`, shared out among loader workers."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        info = get_worker_info()
        return iter(range(self.size)[slice(None) if info is None else slice(info.id, None, info.num_workers)])
