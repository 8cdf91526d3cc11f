"""Several training loaders, read side by side."""

import warnings
from functools import partial
from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Sampler

import abreast
from abreast.data import Batches, Sharded, Tokens, Zip
from abreast.errors import AbreastWarning, DataError
from tests.data.support import (
    Counting,
    Noisy,
    assert_resumes_anywhere,
    ids_of,
    open_feed,
    pieces_of,
    plain,
    read,
    real_pieces,
)
from tests.reference import assert_same_weights, loss_of, make_data, make_loader, make_model, make_sgd, plain_loop
from tests.support import accelerator

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def side_by_side(loaders, until):
    """The oracle, for loaders that give the same batches in every pass."""
    lists = {name: list(loader) for name, loader in loaders.items()}
    steps = (max if until == "longest" else min)(map(len, lists.values()))
    return [{name: batches[k % len(batches)] for name, batches in lists.items()} for k in range(steps)]


def joined(batches, name):
    return [[i for piece in pieces for i in piece[name]] for pieces in batches]


def sum_of_means(model, batch):
    return loss_of(model, batch["a"]) + 0.5 * loss_of(model, batch["b"])


def whole(model, batch):
    def loss(a, a_target, b, b_target):
        return F.cross_entropy(a, a_target) + 0.5 * F.cross_entropy(b, b_target)

    return abreast.BatchLoss(loss, model(batch["a"][0]), batch["a"][1], model(batch["b"][0]), batch["b"][1])


class Samples(IterableDataset):
    def __init__(self, count):
        self.data = make_data(count, seed=1)

    def __iter__(self):
        return iter(self.data)


def trained(data, step, epochs=2, **options):
    """The weights, and the warnings."""
    model = make_model()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        abreast.Trainer(model, make_sgd(model), step, seed=0, progress=False, **options).fit(data, epochs=epochs)
    return model.state_dict(), [str(each.message) for each in caught if each.category is AbreastWarning]


def reference(loaders, until="longest"):
    model = make_model()
    plain_loop(model, make_sgd(model), side_by_side(loaders, until), 2, sum_of_means)
    return model


PARTNERS = {
    "tensors": lambda: DataLoader(make_data(11, seed=1), 5),
    "dataset": lambda: DataLoader(list(make_data(11, seed=1)), 5),
    "stream": lambda: DataLoader(Samples(11), 5),
    "list": lambda: list(DataLoader(make_data(11, seed=1), 5)),
}


@pytest.mark.parametrize("devices", [1, 3])
def test_training_equals_the_plain_loop(devices):
    cases = [(kind, until, micro) for kind in PARTNERS for until in ("longest", "shortest") for micro in (None, 3)]

    def uneven(kind):
        return {"a": make_loader(), "b": PARTNERS[kind]()}

    def even():  # 3 pieces are in one proportion only as (4, 2), (2, 1) and (2, 1)
        return {"a": make_loader(32), "b": DataLoader(make_data(12, seed=1), 4)}

    def train_all():
        exact = [trained(Zip(uneven(kind), until), whole, micro_batch_size=micro) for kind, until, micro in cases]
        means = [trained(Zip(even()), sum_of_means, micro_batch_size=micro) for micro in (None, 3)]
        return exact, means, trained(Zip(uneven("tensors")), sum_of_means)

    (exact, means, (weights, warned)), *_ = abreast.launch(train_all, devices=devices)
    for (kind, until, _), (result, texts) in zip(cases, exact, strict=True):
        assert_same_weights(result, reference(uneven(kind), until))
        assert all("only 1 sample" in text for text in texts)
    for result, texts in means:
        assert_same_weights(result, reference(even()))
        assert texts == []
    if devices == 1:
        assert_same_weights(weights, reference(uneven("tensors")))
    assert ["8 and 5 samples" in text and "BatchLoss" in text for text in warned] == [True] * (devices > 1)


def test_a_short_last_batch_is_warned_of_though_it_comes_late():
    data = Zip({"a": make_loader(48), "b": DataLoader(make_data(47), 8)})
    (text,) = trained(data, sum_of_means, micro_batch_size=4)[1]
    assert "8 and 7 samples are cut into 2 pieces" in text


def test_it_is_an_iterable_with_the_loaders_structure():
    data = Zip({"a": [1, 2, 3], "b": (DataLoader("xy", None), DataLoader("z", None))})
    assert len(data) == 3
    assert list(data) == [{"a": 1, "b": ("x", "z")}, {"a": 2, "b": ("y", "z")}, {"a": 3, "b": ("x", "z")}]
    assert list(Zip([[1, 2, 3], [4, 5]], until="shortest")) == [[1, 4], [2, 5]]
    assert pieces_of(Zip((DataLoader(range(4), 4), DataLoader(range(2), 2))), 2) == [[[[0, 1], [0]], [[2, 3], [1]]]]


def test_each_loader_and_each_pass_is_shuffled_anew_on_any_number_of_ranks():
    def data():
        shuffled = partial(DataLoader, batch_size=6, shuffle=True)
        return Zip({"a": shuffled(range(36)), "b": shuffled(range(36)), "c": shuffled(range(12))})

    a, b, c = (joined(pieces_of(data()), name) for name in "abc")
    assert a == ids_of(data().loaders["a"]) and a != b
    later = joined(pieces_of(data(), epoch=1), "c")
    passes = [c[k] + c[k + 1] for k in (0, 2, 4)] + [later[0] + later[1]]
    assert all(sorted(each) == list(range(12)) for each in passes) and len(set(map(tuple, passes))) == 4
    assert [joined(pieces_of(data(), 3), name) for name in "abc"] == [a, b, c]


def test_each_rank_loads_only_its_own_samples():
    class Logged(list):
        def __getitem__(self, index):
            seen.append(super().__getitem__(index))
            return seen[-1]

    seen, data = [], Zip([DataLoader(Logged(range(12)), 4), DataLoader(Logged(range(100, 104)), 2)])
    assert len(pieces_of(data, 2, start=2)) == 1
    assert sorted(seen) == [8, 9, 10, 11, 100, 101]


def test_loader_workers_give_the_same_pieces():
    def data(workers):
        noisy = DataLoader(Noisy(), 5, shuffle=True, num_workers=workers)
        return Zip([noisy, DataLoader(Counting(7), 3, num_workers=workers), DataLoader(range(17), 4)])

    with pytest.warns(AbreastWarning, match="only 1 sample"):
        assert pieces_of(data(1), micro=2) == pieces_of(data(0), micro=2)


class Restarting(IterableDataset):
    """Takes up a loaded state when it is next read, and otherwise starts from its beginning."""

    def __init__(self, size):
        self.size, self.at, self.loaded = size, 0, 0

    def __iter__(self):
        self.at, self.loaded = self.loaded, 0
        while self.at < self.size:
            self.at += 1
            yield self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.loaded = state["at"]


class Continuing(Restarting):
    """Goes on where it was left, and never repeats a value."""

    def __iter__(self):
        while True:
            self.at += 1
            yield self.at
            if self.at % self.size == 0:
                return

    def load_state_dict(self, state):
        self.at = state["at"]


class Rotating(Sampler):
    def __init__(self):
        self.passes = 0

    def __len__(self):
        return 5

    def __iter__(self):
        self.passes += 1
        return ((k + self.passes) % 5 for k in range(5))


def mixed(until):
    generator = torch.Generator()
    drawn = partial(torch.utils.data.RandomSampler, range(50), True, generator=generator)
    loaders = [
        DataLoader(Restarting(5), 2),
        DataLoader(Noisy(), 3, shuffle=True),
        DataLoader(Counting(14 if until == "longest" else 6), 2),
        DataLoader(Restarting(11), 2),
        DataLoader(Continuing(13), 2),
        DataLoader(range(5), 2, sampler=Rotating()),
        DataLoader(range(50), 20, sampler=drawn(num_samples=100)),
        DataLoader(range(50), 20, sampler=drawn(num_samples=80)),
        [torch.tensor([k, k]) for k in range(3)],
    ]
    return Zip(loaders, until)


@pytest.mark.filterwarnings("error::abreast.errors.AbreastWarning")
@pytest.mark.parametrize("until", ["longest", "shortest"])
def test_a_resume_at_any_step_gives_the_unbroken_batches(until):
    assert len(assert_resumes_anywhere(partial(mixed, until), 3)) == (21 if until == "longest" else 7)


class CountingPasses(Restarting):
    """Its values tell the pass. A loaded state makes the next pass the rest of that one."""

    passes, resumes = 0, False

    def __iter__(self):
        if not self.resumes:
            self.passes, self.at = self.passes + 1, 0
        self.resumes = False
        while self.at < self.size:
            self.at += 1
            yield 100 * self.passes + self.at

    def state_dict(self):
        return {"at": self.at, "passes": self.passes}

    def load_state_dict(self, state):
        self.at, self.passes, self.resumes = state["at"], state["passes"], True


class RotatingAtItsEnd(Rotating):
    def __iter__(self):
        yield from ((k + self.passes) % 5 for k in range(5))
        self.passes += 1


def of_one_batch():
    streams = [DataLoader(kind(13), 2) for kind in (Restarting, Continuing, CountingPasses)]
    return Zip([[torch.arange(2)], *streams, DataLoader(range(5), 5, sampler=RotatingAtItsEnd())], "shortest")


@pytest.mark.filterwarnings("error::abreast.errors.AbreastWarning")
def test_epochs_of_one_batch_resume_exactly():
    unbroken = assert_resumes_anywhere(of_one_batch, 4)
    data = of_one_batch()
    assert unbroken == [{0: plain(batch)} for _ in range(4) for batch in data]


def test_a_run_resumes_on_another_count_with_the_same_bits_and_refuses_other_data(tmp_path):
    def fit(steps, devices, folder, samples=11, until="longest"):
        model, a = make_model(torch.nn.Dropout(0.2)), make_loader(shuffle=True)
        options = {"micro_batch_size": 4, "bitwise": True, "seed": 0, "progress": False, "run_dir": tmp_path / folder}
        trainer = abreast.Trainer(model, make_sgd(model), whole, devices=devices, **options)
        trainer.fit(Zip({"a": a, "b": DataLoader(Samples(samples), 4)}, until), steps=steps, resume=True)
        return model

    fit(4, 2, "broken")
    with pytest.raises(DataError, match="had until longest, but this data has until shortest"):
        fit(9, 1, "broken", until="shortest")
    assert_same_weights(fit(9, 1, "broken"), fit(9, 1, "unbroken"), 0)


def test_another_loader_is_refused_by_name_on_a_resume(tmp_path):
    trained(Zip({"a": make_loader(), "b": make_loader(16)}), whole, 1, run_dir=tmp_path)
    model = make_model()
    trainer = abreast.Trainer(model, make_sgd(model), whole, run_dir=tmp_path, progress=False)
    with pytest.raises(DataError, match="had dataset length in 'b' 16, but"):
        trainer.fit(Zip({"a": make_loader(), "b": make_loader(17)}), epochs=2, resume=True)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"a": make_loader()}, r"not a dict\. .*abreast\.data\.Zip"),
        ([make_loader(), make_loader()], r"list of loaders\. .*abreast\.data\.Zip"),
        (Zip({"a": Sharded(make_loader())}), "'a' of the Zip is Sharded"),
        (Sharded(Zip([make_loader()])), "Zip cannot be Sharded"),
        (Zip({"a": make_data()}), "'a' of the Zip cannot be used.*samples, not batches"),
        (Zip({"a": iter([1])}), "'a' of the Zip is a one-shot"),
        (Zip({"a": make_loader(), "b": DataLoader(Counting(0))}), "'b' of the Zip yields no batches"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(data, message):
    with pytest.raises(DataError, match=message):
        trained(data, whole)


def test_what_cannot_be_combined_with_it_is_refused_by_name():
    data = Zip({"a": make_loader(), "b": make_loader()})
    with pytest.raises(DataError, match="Tokens cannot cut the batches of a Zip"):
        trained(data, whole, micro_batch_size=Tokens(8, len))
    with pytest.raises(DataError, match="Zip is only for training"):
        abreast.Trainer(make_model(), None, whole, progress=False).evaluate(data)
    with pytest.raises(DataError, match="'0' of the Zip has a DistributedSampler"):
        pieces_of(Zip([DataLoader(range(8), 2, sampler=DistributedSampler(range(8), 2, 0))]), 2)
    with pytest.raises(ValueError, match='"longest" or "shortest"'):
        Zip([make_loader()], until="max_size")


def test_a_loader_with_fewer_samples_than_ranks_is_warned_of():
    with pytest.warns(AbreastWarning, match="'1' has only 1 sample.*processes are idle"):
        assert pieces_of(Zip([DataLoader(range(4), 4), DataLoader(range(1), 1)]), 2) == [[[[0, 1, 2, 3], [0]]]]


def test_pieces_that_cannot_shrink_end_the_halving():
    with open_feed(Zip([DataLoader(range(8), 8), DataLoader(range(2), 2)])) as feed:
        (batch,) = islice(feed.batches(0, micro_batch_size=lambda: None), 1)
        halved = batch.recut(4)
        assert halved.count == 2
        with pytest.warns(AbreastWarning), pytest.raises(torch.OutOfMemoryError, match="every loader of the Zip"):
            halved.recut(2)


def test_a_loader_that_drops_samples_is_noticed():
    def odd(samples):
        return torch.tensor([each for each in samples if each % 2 or each > 5])

    def data(first):
        return Zip([DataLoader(range(4), 4), DataLoader(range(first, first + 4), 4, collate_fn=odd)])

    with open_feed(data(4)) as feed, pytest.warns(AbreastWarning, match="drops samples.*BatchLoss"):
        next(feed.batches(0, micro_batch_size=lambda: 2)).warn_of_means()
    with pytest.raises(DataError, match="'1' has dropped every sample of a piece"):
        pieces_of(data(0), micro=1)
    remedy = Batches(data(0).loaders[1], size=len, cut=lambda batch, start, stop: batch[start:stop])
    assert pieces_of(Zip([DataLoader(range(4), 4), remedy]), micro=2) == [[[[0, 1], [1]], [[2, 3], [3]]]]


def test_loaders_that_a_seed_pairs_are_warned_of():
    loaders = [DataLoader(range(8), 4, shuffle=True, generator=torch.Generator().manual_seed(1)) for _ in range(2)]
    with pytest.warns(AbreastWarning, match="StackDataset"):
        pieces_of(Zip(loaders))


@pytest.mark.backend
@pytest.mark.parametrize("mode", ["max_size_cycle", "min_size", "max_size"])
def test_lightnings_combined_loader_trains_as_in_a_plain_loop(mode):
    from lightning.pytorch.utilities import CombinedLoader

    def data():
        return CombinedLoader({"a": make_loader(32), "b": DataLoader(make_data(12, seed=1), 4)}, mode)

    def step(model, item):
        batch, index, _ = item
        return (loss_of(model, batch["a"]) if batch["b"] is None else sum_of_means(model, batch)) / (1 + index)

    model = make_model()
    plain_loop(model, make_sgd(model), data(), 2, step)
    assert_same_weights(trained(data(), step, micro_batch_size=None if mode == "max_size" else 3)[0], model)


def test_the_state_of_an_ended_pass_does_not_reach_the_next_epoch():
    with open_feed(DataLoader(Restarting(3), 2)) as feed:
        list(islice(feed.batches(0, micro_batch_size=lambda: None), 2))
        state = feed.state_dict()
    with open_feed(DataLoader(Restarting(3), 2)) as feed:
        feed.load_state_dict(state)
        assert read(feed, 0, 2) + read(feed, 1) == [{0: [1, 2]}, {0: [3]}]


def test_an_iterator_that_rewinds_when_it_is_iterated_is_read_to_its_end():
    class Rewinding:
        def __iter__(self):
            self.left = [torch.tensor([1]), torch.tensor([0])]
            return self

        def __next__(self):
            if not self.left:
                raise StopIteration
            return self.left.pop()

    with open_feed(Rewinding()) as feed:
        batches = islice(feed.batches(0, micro_batch_size=lambda: None), 3)
        assert list(map(real_pieces, batches)) == [{0: [0]}, {0: [1]}]


def test_workers_hand_back_the_samplers_and_verify_names_an_uneven_cut():
    def data():
        return Zip({"a": make_loader(24), "b": DataLoader(make_data(5, seed=1), 5, sampler=Rotating())})

    given = data()
    trained(given, whole, devices=2)
    assert given.loaders["b"].sampler.passes == 6
    model = make_model()
    verdict = abreast.Trainer(model, make_sgd(model), sum_of_means, progress=False).verify(data(), steps=1)
    assert verdict.causes == ("loss",)


@pytest.mark.gpu
def test_on_an_accelerator_it_equals_the_plain_loop():
    loaders = {"a": accelerator.make_loader(), "b": list(accelerator.make_loader(11, 5))}
    model, expected = accelerator.make_model(), accelerator.make_model()
    trainer = accelerator.trainer_on(accelerator.ACCELERATOR, model, make_sgd(model), whole, micro_batch_size=8)
    trainer.fit(Zip(loaders), epochs=2)
    plain_loop(expected, make_sgd(expected), side_by_side(loaders, "longest"), 2, sum_of_means)
    accelerator.assert_same_weights(model, expected)
