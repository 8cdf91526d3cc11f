"""Data that loads in a background thread, which shares the global generators with training."""

import pickle
import queue
import threading
import time
import warnings
from itertools import islice, pairwise

import pytest
import torch
from torch.utils.data import DataLoader

import abreast
from abreast.errors import AbreastWarning
from tests.data.support import Noisy, draws, open_feed, pieces_of, plain

pytestmark = pytest.mark.filterwarnings("error::abreast.errors.AbreastWarning", "ignore:This DataLoader will create")


def in_thread(items, threads=None):
    """Starts to read `items` at once, as prefetch_generator does."""
    ready = queue.Queue(2)

    def fill():
        for item in items:
            ready.put([item])
        ready.put(None)

    thread = threading.Thread(target=fill, daemon=True)
    thread.start()
    if threads is not None:
        threads.append(thread)
    return (item for (item,) in iter(lambda: ready.get(timeout=60), None))


class Slow(Noisy):
    def __getitem__(self, index):
        time.sleep(0.0002)  # lets the other thread run
        return super().__getitem__(index)


class Subclass(DataLoader):
    def __iter__(self):
        return in_thread(super().__iter__())


class Wrapper:
    def __init__(self, *args, **options):
        self.loader = DataLoader(*args, **options)

    def __iter__(self):
        return in_thread(self.loader)


class LookingAhead(Wrapper):
    """Holds a batch back, as CUDA prefetchers do."""

    def __iter__(self):
        batches = super().__iter__()
        held = next(batches)
        for batch in batches:
            yield held
            held = batch
        yield held


def epoch_of(data, epoch=0, start=0, pause=0.0):
    """The samples. Meanwhile a step draws random numbers, which the loading must leave alone."""
    samples = []
    with open_feed(data) as feed:
        for batch in feed.batches(epoch, start=start, micro_batch_size=lambda: None):
            torch.manual_seed(1)
            time.sleep(pause)
            assert torch.rand(3).equal(torch.rand(3, generator=torch.Generator().manual_seed(1)))
            draws()
            samples += plain(batch.pieces[0].load())
    return samples


@pytest.mark.parametrize("kind", [Subclass, Wrapper, LookingAhead])
def test_the_order_and_augmentation_do_not_depend_on_the_timing(kind):
    data = kind(Slow(), 3, shuffle=True)
    first = epoch_of(data)
    assert sorted(sample[0] for sample in first) == list(range(12))
    assert len({value for sample in first for value in sample[1:]}) == 36
    assert epoch_of(data, start=2, pause=0.005) == first[6:]
    assert [sample[0] for sample in epoch_of(data, 1)] != [sample[0] for sample in first]
    pickle.dumps(data)  # nothing is left in the loader


def test_two_processes_share_out_the_batches_of_one():
    def read():
        seen, model = [], torch.nn.Linear(4, 1).double()

        def step(model, batch):
            seen.extend(batch.tolist())
            return model(batch).mean()

        trainer = abreast.Trainer(model, torch.optim.SGD(model.parameters(), 0.1), step, seed=0, progress=False)
        trainer.fit(Subclass(Slow(), 4, shuffle=True), epochs=3)
        return seen

    one, other = abreast.launch(read, devices=2)
    assert sorted(one + other) == sorted(read())


def test_persistent_workers_outlive_the_passes_and_still_serve_a_plain_loop():
    data = Wrapper(range(12), 3, shuffle=True, num_workers=1, persistent_workers=True)
    orders = [epoch_of(data, epoch) for epoch in (0, 1, 2, 1)]
    assert orders[1] == orders[3] != orders[2] and sorted(orders[2]) == list(range(12))
    assert len(list(data)) == 4


def test_the_thread_of_an_abandoned_pass_ends_without_loading():
    class Keeping(DataLoader):
        def __iter__(self):
            return in_thread(super().__iter__(), threads)

    threads, loaded = [], []
    with open_feed(Keeping(range(12), 2, collate_fn=lambda some: loaded.extend(some) or some)) as feed:
        assert len(list(islice(feed.batches(0, micro_batch_size=lambda: None), 2))) == 2
    threads[0].join(60)
    assert not threads[0].is_alive() and loaded == [0, 1, 2, 3]


class Generating:
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return in_thread(self.make(4) for _ in range(8))


class Pairing(Wrapper):
    def __iter__(self):
        return (one + torch.rand(()) * other for one, other in pairwise(super().__iter__()))


def test_a_thread_that_cannot_take_turns_is_warned_of_if_it_draws():
    assert len(pieces_of(Generating(torch.ones))) == 8
    with pytest.warns(AbreastWarning, match="loads in a thread of its own"):
        pieces_of(Generating(torch.rand))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pieces_of(Pairing(range(40), 2))
    assert ["loads in a thread of its own" in str(each.message) for each in caught] == [True]
