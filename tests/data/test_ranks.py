"""Data that needs real processes: streams that ask for their rank, and pieces of which nothing is left."""

import os
from itertools import islice
from types import SimpleNamespace
from unittest import mock

import pytest
import torch.distributed as dist
from torch.distributed import get_rank, get_world_size
from torch.utils.data import DataLoader, IterableDataset

import abreast
from tests.data.test_collating import check_dropping, check_dropping_with_a_batch_loss
from tests.reference import assert_same_weights, loss_of, make_data, make_model, make_sgd, plain_loop

ASKING = {
    "torch.distributed": lambda: (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1),
    "imported by name": lambda: (get_rank(), get_world_size()),
    "variables": lambda: (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])),
}


class Share(IterableDataset):
    def __init__(self, ask):
        self.ask = ask

    def __len__(self):
        rank, size = self.ask()
        return len(range(rank, 11, size))

    def __iter__(self):
        rank, size = self.ask()
        yield from islice(make_data(11), rank, None, size)


class ToldEarly(IterableDataset):
    def __init__(self, rank, world_size):
        self.world_size, self.samples = world_size, list(make_data(11))[rank::world_size]

    def __iter__(self):
        return iter(self.samples)


def check_sees_all(loader, batches):
    model, expected = make_model(), make_model()
    trainer = abreast.Trainer(model, make_sgd(model), loss_of, strategy="torch-ddp", progress=False)
    trainer.fit(loader, epochs=2)
    plain_loop(expected, make_sgd(expected), batches, 2)
    assert_same_weights(model, expected)
    seen = trainer.predict(loader, lambda model, batch: batch[0][:, 0])
    assert sorted(seen.tolist()) == sorted(make_data(11).tensors[0][:, 0].tolist())


def on_each_rank():
    rank, whole = abreast.world().rank, DataLoader(make_data(11), 4)
    with mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE="2"):
        for name, ask in ASKING.items():
            check_sees_all(DataLoader(Share(ask), 4, num_workers=int(name == "imported by name")), whole)
            assert ask() == (rank, 2)
    check_sees_all(DataLoader(ToldEarly(rank, 2), 2), whole)  # the union of the ranks' batches
    only_knows = ToldEarly(0, 1)
    only_knows.options = SimpleNamespace(rank=rank, world_size=2)
    check_sees_all(DataLoader(only_knows, 4), whole)
    for name in ("naive", "by value", "stream"):
        check_dropping(name, strategy="torch-ddp", micro_batch_size=2 if name == "stream" else None)
    check_dropping("guarded", strategy="ddp")
    for micro in (None, 2):
        check_dropping_with_a_batch_loss(strategy="ddp", micro_batch_size=micro)


def test_streams_that_take_their_ranks_share_and_dropped_pieces_equal_the_plain_loop():
    with pytest.warns(abreast.errors.AbreastWarning, match="the stream takes its rank's share"):
        abreast.launch(on_each_rank, devices=2, strategy="torch-ddp", timeout=100)
