"""Resuming loaders that bring something from earlier epochs: running workers, or a sampler with a state."""

import os
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

import abreast
from abreast.errors import AbreastWarning, SetupError
from tests.data.support import Noisy, assert_resumes_anywhere, open_feed, plain, read
from tests.data.test_zip import CountingPasses, RotatingAtItsEnd

pytestmark = pytest.mark.filterwarnings("error::abreast.errors.AbreastWarning", "ignore:This DataLoader will create")
PERSISTENT = {"num_workers": 1, "persistent_workers": True}


class Subclass(DataLoader):
    def __iter__(self):
        return map(torch.clone, super().__iter__())


class Told(Noisy):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return torch.cat([super().__getitem__(index), torch.tensor([self.epoch])])


def test_a_subclass_keeps_its_workers_and_resumes_with_the_same_order_and_augmentation():
    make = partial(Subclass, Told(), 6, shuffle=True, **PERSISTENT)
    batches = assert_resumes_anywhere(make, 3, [(1, 0), (2, 1)])
    assert [batch[0][0][-1] for batch in batches] == [0, 0, 1, 1, 2, 2]
    assert len({sample[1] for batch in batches for sample in batch[0]}) == 36

    loader = make(collate_fn=lambda _: torch.tensor([os.getpid()] * 2))
    with open_feed(loader) as feed:
        assert read(feed, 0) == read(feed, 1)
    with open_feed(loader := make()) as feed:
        loader.dataset.set_epoch(5)
        next(iter(loader))  # as in a script that looks at a batch first
        assert read(feed) == batches[:2]


class InPlace(RotatingAtItsEnd):
    def __init__(self):
        self.order = list(range(5))

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


@pytest.mark.parametrize("sampler", [InPlace, RotatingAtItsEnd])
def test_the_sampler_of_a_subclass_goes_through_the_earlier_epochs(sampler):
    assert_resumes_anywhere(lambda: Subclass(range(5), 2, sampler=sampler()), 3)


def test_persistent_workers_of_a_stream_resume_with_the_state_of_earlier_epochs():
    def make():
        return DataLoader(CountingPasses(3), 2, num_workers=2, persistent_workers=True)

    loader = make()
    expected = [{0: plain(batch)} for _ in range(3) for batch in loader]
    assert assert_resumes_anywhere(make, 3, [(1, 0), (1, 1)]) == expected


class Repeating:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class Endless(DataLoader):
    def __init__(self, dataset, sampler, **options):
        super().__init__(dataset, batch_sampler=Repeating(BatchSampler(sampler, 6, False)), **options)
        self.running = super().__iter__()

    def __iter__(self):
        return (next(self.running) for _ in range(2))


class OwnGenerator(Noisy):
    generator = np.random.default_rng(0)

    def __getitem__(self, index):
        return self.generator.random()


def resume_epoch_1(loader):
    with open_feed(loader) as feed:
        feed.note_resume()
        return read(feed, 1)


def test_what_a_resume_cannot_bring_back_is_warned_of():
    assert_resumes_anywhere(lambda: Endless(range(12), RandomSampler(range(12))), 2)
    in_order = torch.utils.data.SequentialSampler(range(12))
    assert resume_epoch_1(Endless(range(12), in_order, num_workers=1))[0] == {0: list(range(6))}
    with pytest.warns(AbreastWarning, match="keeps one iterator running"):
        resume_epoch_1(Endless(range(12), RandomSampler(range(12)), num_workers=1))
    for options in ({}, PERSISTENT):
        with pytest.warns(AbreastWarning, match="generator of its own"):
            resume_epoch_1(Subclass(OwnGenerator(), 6, **options))


def test_a_running_iterator_is_refused_for_workers_with_its_remedies():
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    trainer = abreast.Trainer(model, optimizer, lambda model, x: model(x).mean(), devices=2, progress=False)
    with pytest.raises(
        SetupError, match=r"\.running is a DataLoader's running iterator.*persistent_workers.*abreast run"
    ):
        trainer.fit(Endless(torch.ones(12, 1), range(12)))
