from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, Dataset, TensorDataset

import abreast
from abreast.comm import alone
from abreast.data.feed import Feed
from abreast.data.transfer import to_device
from abreast.tree import tensors
from tests.data.support import Counting, Noisy, open_feed, read, real_pieces

pytestmark = pytest.mark.gpu(kind="cuda")

DATA = {
    "tensors": DataLoader(TensorDataset(torch.arange(4000.0).view(40, 100)), 6, shuffle=True),
    "dataset": DataLoader(Noisy(), 5),
    "pinned by workers": DataLoader(Noisy(), 5, num_workers=1, pin_memory=True),
    "stream": DataLoader(Counting(11), 4),
    "list": [{"x": torch.arange(5.0).expand(4, 5) + k, "y": torch.zeros(1).expand(4)} for k in range(3)],
}


def on_cuda(data):
    device = torch.device("cuda", 0)
    return closing(Feed(data, alone(device), seed=0, training=True, move=partial(to_device, device=device)))


@pytest.mark.parametrize("max_bytes", [1, 1 << 20])
@pytest.mark.parametrize("data", DATA.values(), ids=DATA)
def test_prefetched_pieces_equal_the_hosts_also_on_replay_and_after_a_recut(data, max_bytes, monkeypatch):
    monkeypatch.setattr("abreast.data.prefetch.MAX_PREFETCH_BYTES", max_bytes)
    with open_feed(data) as feed:
        expected = read(feed, micro=2)
    micro, seen = None, []
    with on_cuda(data) as feed:
        for batch in feed.batches(0, micro_batch_size=lambda: micro):
            if micro is None:
                batch = batch.recut(micro := 2)
            for tensor in tensors([piece.load() for piece in batch.pieces]):
                assert tensor.is_cuda
                tensor.zero_()
            seen.append(real_pieces(batch))
    assert seen == expected


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_host():
    with on_cuda(DataLoader([torch.ones(3), torch.ones(2)], 2, collate_fn=pack_sequence)) as feed:
        packed = next(feed.batches(0, micro_batch_size=lambda: None)).pieces[0].load()
    assert packed.data.is_cuda and packed.batch_sizes.is_cpu


SETTINGS = {"shift": 0.0}


class Shifted(Dataset):
    shift = 0.0

    def __init__(self, store):
        self.store = store

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.tensor([float(self.store[index]) + self.shift + SETTINGS["shift"]])


CHANGES = {
    "global": (lambda: [0.0] * 8, lambda data: SETTINGS.update(shift=1.0)),
    "class": (lambda: [0.0] * 8, lambda data: setattr(Shifted, "shift", 1.0)),
    "array": (lambda: np.zeros(8), lambda data: data.dataset.store.fill(1)),
    "large array": (lambda: np.zeros(1 << 16), lambda data: data.dataset.store.fill(1)),
    "long list": (lambda: [0.0] * 99, lambda data: data.dataset.store.__setitem__(slice(8), [1.0] * 8)),
    "ready batches": (None, lambda data: data.__setitem__(slice(2, 4), [torch.ones(2, 1)] * 2)),
}


@pytest.mark.parametrize("own_loop", [False, True])
@pytest.mark.parametrize(("store", "change"), CHANGES.values(), ids=CHANGES)
def test_a_change_between_two_steps_reaches_the_very_next_batch(store, change, own_loop, monkeypatch):
    monkeypatch.setitem(SETTINGS, "shift", 0.0)
    monkeypatch.setattr(Shifted, "shift", 0.0)
    data = DataLoader(Shifted(store()), 2) if store else [torch.zeros(2, 1)] * 4
    model, seen = torch.nn.Linear(1, 1), []
    arguments = model, torch.optim.SGD(model.parameters(), 0.1), lambda m, x: seen.append(int(x[0])) or m(x).mean()

    class Changes(abreast.callbacks.Callback):
        def on_step_end(self, run):
            if run.step == 2:
                change(data)

    if own_loop:
        engine = abreast.Engine(*arguments, devices=1)
        for batch in engine.batches(data):
            engine.update(batch)
            Changes().on_step_end(engine)
    else:
        abreast.Trainer(*arguments, devices=1, callbacks=[Changes()], progress=False).fit(data)
    assert seen == [0, 0, 1, 1]
