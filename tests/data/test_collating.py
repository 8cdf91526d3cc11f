"""Collate functions that drop samples, and random numbers in the loading."""

import random
import warnings

import numpy as np
import pytest
import torch
from scipy.stats import qmc
from torch.quasirandom import SobolEngine
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

import abreast
from abreast.data import Batches
from abreast.errors import AbreastWarning, DataError
from tests.data.support import Noisy, pieces_of
from tests.reference import assert_same_weights, loss_of, make_data, make_model, make_sgd, plain_loop
from tests.support.training import fit

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "error::abreast.errors.AbreastWarning")
BAD = (0, 1, 2, 7, 9, 10, 11, 16)  # in batches of 6, whole pieces are bad but no whole batch


def samples(mark=lambda sample: None):
    return [mark(sample) if k in BAD else sample for k, sample in enumerate(make_data(19))]


def naive(batch):
    return default_collate([sample for sample in batch if sample is not None])


def guarded(batch):
    return naive(batch) if any(sample is not None for sample in batch) else None


def by_label(batch):
    x, y = default_collate(batch)
    return x[y >= 0], y[y >= 0]


def time_major(batch):
    x, y = default_collate([sample for sample in batch if sample[1] >= 0])
    return x.T, y


class Listed(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class SkipsItself(Dataset):
    def __len__(self):
        return 19

    def __getitems__(self, indices):
        return [sample for k in indices if (sample := samples()[k]) is not None]


def unlabelled(sample):
    return sample[0], torch.tensor(-1)


DROPPING = {
    "naive": lambda: DataLoader(samples(), 6, collate_fn=naive),
    "guarded": lambda: DataLoader(samples(), 6, collate_fn=guarded),
    "by value": lambda: DataLoader(samples(unlabelled), 6, collate_fn=by_label),
    "time-major": lambda: DataLoader(samples(unlabelled), 6, collate_fn=time_major),
    "__getitems__": lambda: DataLoader(SkipsItself(), 6),
    "stream": lambda: DataLoader(Listed(samples()), 6, collate_fn=naive),
    "workers": lambda: DataLoader(samples(), 6, collate_fn=naive, num_workers=1),
    "stream with workers": lambda: DataLoader(Listed(samples()), 6, collate_fn=guarded, num_workers=1),
}


def check_dropping(name, **options):
    def inputs(batch):
        return batch[0].T if name == "time-major" else batch[0]

    def step(model, batch):
        return loss_of(model, (inputs(batch), batch[1]))

    model, expected, loader = make_model(), make_model(), DROPPING[name]()
    trainer = abreast.Trainer(model, make_sgd(model), step, progress=False, **options)
    trainer.fit(loader)
    plain_loop(expected, make_sgd(expected), loader, loss=step)
    assert_same_weights(model, expected)
    x, y = naive(samples())
    assert trainer.evaluate(loader)["loss"] == pytest.approx(loss_of(expected, (x, y)).item(), abs=1e-9)
    torch.testing.assert_close(trainer.predict(loader, lambda model, batch: model(inputs(batch))), expected(x))


@pytest.mark.parametrize(("name", "micro"), [(name, 3) for name in DROPPING] + [("naive", None), ("by value", 1)])
def test_a_collate_function_that_drops_samples_equals_the_plain_loop(name, micro):
    check_dropping(name, micro_batch_size=micro)


def check_dropping_with_a_batch_loss(**options):
    def spread(logits):
        return logits.std(0).sum() + logits.mean().square()

    def step(model, batch):
        return abreast.BatchLoss(spread, model(batch[0]))

    model, expected, loader = make_model(), make_model(), DataLoader(samples()[:18], 6, collate_fn=naive)
    abreast.Trainer(model, make_sgd(model), step, progress=False, **options).fit(loader)
    plain_loop(expected, make_sgd(expected), loader, loss=lambda model, batch: spread(model(batch[0])))
    assert_same_weights(model, expected)


def test_a_batch_loss_gets_just_the_samples_that_are_left():
    check_dropping_with_a_batch_loss(micro_batch_size=3)


def test_dropping_needs_no_read_from_the_device():
    check_dropping("naive", micro_batch_size=3, execution="no-read")


def test_a_batch_of_which_nothing_is_left_is_treated_as_by_the_plain_loop():
    with pytest.raises(IndexError):
        pieces_of(DataLoader([None] * 4, 4, collate_fn=naive), micro=2)
    assert pieces_of(DataLoader([None] * 4, 4, collate_fn=guarded), micro=2) == [[None, None]]


def test_an_error_that_only_the_cut_causes_explains_pieces():
    def pairs(batch):
        return torch.tensor(batch).view(-1, 2).flatten()

    for size, micro in (6, 3), (4, 1), (8, 3):
        with pytest.raises(DataError, match=r"one piece's samples at a time.*Batches\(loader"):
            pieces_of(DataLoader(range(size), size, collate_fn=pairs), micro=micro)
    with pytest.raises(TypeError):
        pieces_of(DataLoader([1, 2, 3, None], 4, collate_fn=lambda batch: sum(batch)), micro=2)


def test_dropping_that_depends_on_other_samples_is_reported_and_the_remedy_is_exact():
    loader = DataLoader([1, 1, 2, 2, 3, 4], 6, collate_fn=lambda batch: torch.tensor(batch).unique())
    with pytest.warns(AbreastWarning, match="fewer rows than it gets samples"):
        pieces_of(loader, micro=3)
    assert pieces_of(Batches(loader, size=len, cut=lambda b, i, j: b[i:j]), micro=3) == [[[1, 2], [3, 4]]]


@pytest.mark.parametrize("collate", [lambda b: torch.stack(b).T, lambda b: torch.cat(b)[None], torch.cat])
def test_other_layouts_are_not_taken_for_dropping(collate):
    sizes, model = [], make_model()

    def step(model, batch):
        sizes.append(abreast.position().size)
        return model(batch.reshape(-1)[:1].expand(5)).sum()

    fit(model, step=step, layout=(1, 4), data=DataLoader(list(torch.ones(15, 2).double()), 8, collate_fn=collate))
    assert sizes == [4, 4, 4, 3] * 2


class Jittered(Dataset):
    def __init__(self, draw):
        self.data, self.draw = make_data(12), draw

    def __len__(self):
        return 12

    def __getitem__(self, index):
        x, y = self.data[index]
        return x + float(self.draw(index)), y


def closure_over(generator):
    return lambda index: generator.random()


def points_of(engine):
    draw = engine.draw if isinstance(engine, SobolEngine) else engine.random
    return lambda index: draw(1)[0, 0]


MODULE_LEVEL = torch.Generator()
PRIVATE = {
    "numpy": lambda: closure_over(np.random.default_rng(0)),
    "legacy numpy": lambda: closure_over(np.random.RandomState(0)),
    "python": lambda: closure_over(random.Random(0)),
    "global variable": lambda: lambda index: torch.rand((), generator=MODULE_LEVEL),
    "sobol": lambda: points_of(SobolEngine(2)),
    "scipy's sobol": lambda: points_of(qmc.Sobol(2, seed=0)),
    "halton": lambda: points_of(qmc.Halton(2, seed=0)),
    "latin hypercube": lambda: points_of(qmc.LatinHypercube(2, seed=0)),
}


@pytest.mark.parametrize("draw", PRIVATE.values(), ids=PRIVATE)
def test_a_private_generator_is_reported_on_several_ranks(draw):
    with pytest.warns(AbreastWarning, match="generator of its own"):
        pieces_of(DataLoader(Jittered(draw()), 4), 2, micro=2)


@pytest.mark.parametrize("name", ["sobol", "scipy's sobol", "halton", "latin hypercube"])
def test_noticing_a_sequence_leaves_it_where_it_was(name):
    watched, expected = PRIVATE[name](), PRIVATE[name]()
    with pytest.warns(AbreastWarning, match="draw all its points beforehand"):
        pieces = pieces_of(DataLoader(Jittered(watched), 4), 2, micro=2)
    assert pieces and float(watched(0)) == [float(expected(0)) for _ in range(13)][-1]


def test_a_private_generator_equals_the_plain_loop_on_one_process_and_is_reported_on_a_resume(tmp_path):
    def loader(**options):
        return DataLoader(Jittered(PRIVATE["numpy"]()), 4, **options)

    model, expected = make_model(), make_model()
    fit(model, layout=(1, 3), data=loader(), run_dir=tmp_path)
    plain_loop(expected, make_sgd(expected), loader(), 2)
    assert_same_weights(model, expected)
    for epochs, workers in (3, 0), (4, 1):
        trainer = abreast.Trainer(model, make_sgd(model), loss_of, run_dir=tmp_path, progress=False)
        with pytest.warns(AbreastWarning, match="generator of its own"):
            trainer.fit(loader(num_workers=workers), epochs=epochs, resume=True)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_streams_private_generator_is_reported_on_a_resume(tmp_path, workers):
    class Shuffled(IterableDataset):
        def __init__(self):
            self.generator = random.Random(0)

        def __iter__(self):
            return iter(self.generator.sample(list(make_data(8)), 8))

    def run(epochs):
        model, loader = make_model(), DataLoader(Shuffled(), 4, num_workers=workers, persistent_workers=workers > 0)
        trainer = abreast.Trainer(model, make_sgd(model), loss_of, run_dir=tmp_path, progress=False)
        trainer.fit(loader, epochs=epochs, resume=True)

    run(1)
    with pytest.warns(AbreastWarning, match=r"generator of its own \(generator\)"):
        run(2)


def test_a_collate_functions_private_generator_is_reported_when_batches_are_cut():
    generator = np.random.default_rng(0)
    for dataset in (range(4), Listed(range(4))):
        loader = DataLoader(dataset, 4, collate_fn=lambda batch: np.array(batch) * generator.random())
        pieces_of(loader)
        with pytest.warns(AbreastWarning, match="generator of its own"):
            pieces_of(loader, micro=2)


def seeded_globally(index):
    np.random.seed(index)
    return np.random.random()


def test_generators_that_are_idle_or_seeded_for_each_sample_are_not_reported():
    generator = torch.Generator()
    for draw in (
        lambda k: torch.rand((), generator=generator.manual_seed(k)),
        lambda k: generator is None,
        seeded_globally,
    ):
        loader = DataLoader(Jittered(draw), 4)
        assert pieces_of(loader, 2) == pieces_of(loader, micro=2)


@pytest.mark.parametrize("workers", [0, 1])
def test_augmentation_with_no_micro_batch_size_is_reported_on_several_ranks(workers):
    loader = DataLoader(Noisy(), 4, num_workers=workers)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("ignore")  # Python 3.15 warns of each fork
        warnings.simplefilter("always", AbreastWarning)
        assert pieces_of(loader, 2, micro=2) == pieces_of(loader, micro=2) != pieces_of(loader)
        assert not seen
        assert pieces_of(loader, 2) == pieces_of(loader, micro=2)  # watching changes no number
    assert ["Set micro_batch_size" in str(warning.message) for warning in seen] == [True]
