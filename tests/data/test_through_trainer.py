"""Every kind of data, trained on real processes, against a plain loop."""

import random
import warnings
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, get_worker_info, random_split

import abreast
from abreast.data import Batches, Sharded
from abreast.errors import DataError
from tests.data.support import draws
from tests.data.test_collated import Pair, Record
from tests.reference import assert_same_weights, loss_of, make_data, make_loader, make_model, make_sgd, plain_loop

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:The data is already sharded", "ignore:Each batch is one row"
)


def trained(data, step=loss_of, make=make_model, epochs=2, **options):
    model = make()
    abreast.Trainer(model, make_sgd(model), step, seed=0, progress=False, **options).fit(data, epochs=epochs)
    return model.state_dict()


def reference(data, step=loss_of, make=make_model, epochs=2):
    model = make()
    plain_loop(model, make_sgd(model), data, epochs, step)
    return model.state_dict()


class Stream(IterableDataset):
    def __init__(self, samples):
        self.data = make_data(samples)

    def __iter__(self):
        info = get_worker_info()
        return (self.data[i] for i in range(len(self.data)) if info is None or i % info.num_workers == info.id)


KINDS = {
    "tensors": lambda n, size, drop: make_loader(n, size, drop_last=drop),
    "dataset": lambda n, size, drop: DataLoader(list(make_data(n)), size, drop_last=drop),
    "sampler": lambda n, size, drop: make_loader(n, size, drop_last=drop, sampler=random.Random(n).sample(range(n), n)),
    "stream": lambda n, size, drop: DataLoader(Stream(n), size, drop_last=drop),
    "list": lambda n, size, drop: list(make_loader(n, size, drop_last=drop)),
}
CASES = st.tuples(
    st.sampled_from(list(KINDS)), st.integers(1, 23), st.integers(1, 9), st.booleans(), st.none() | st.integers(1, 5)
)


def load(kind, samples, batch_size, drop_last):
    return KINDS[kind](samples, batch_size, drop_last and samples >= batch_size)


@pytest.mark.parametrize(("devices", "transport"), [(1, "shm"), (2, "shm"), (3, "shm"), (2, "torch"), (3, "torch")])
def test_any_size_and_cut_equals_the_plain_loop(devices, transport):
    cases = [(kind, 11, 5, False, 2) for kind in KINDS]

    @settings(max_examples=30)
    @given(CASES)
    def collect(case):
        cases.append(case)

    collect()
    strategy = abreast.strategies.DDP(transport=transport)

    def train_all():
        return [trained(load(*case), micro_batch_size=micro, strategy=strategy) for *case, micro in cases]

    by_rank = abreast.launch(train_all, devices=devices, strategy=strategy)
    for case, *results in zip(cases, *by_rank, strict=True):
        for weights in results:
            torch.testing.assert_close(weights, reference(load(*case[:-1])), rtol=0, atol=1e-9, msg=str(case))


def recurrent():
    torch.manual_seed(0)
    return nn.GRU(5, 3).double()


def sequences():
    x, y = make_data(11).tensors
    return [(x[: 1 + i % 4] * (i + 1) / 9, y[i]) for i in range(11)]


def packed(samples):
    return pack_sequence([x for x, _ in samples], enforce_sorted=False), torch.stack([y for _, y in samples])


def time_major(samples):
    return torch.stack([x[:1].expand(4, 5) for x, _ in samples], 1), torch.stack([y for _, y in samples])


def last_state(model, batch):
    return F.cross_entropy(model(batch[0])[1][0], batch[1])


def graphs(samples):
    owners = torch.cat([torch.full((len(x),), k) for k, (x, _) in enumerate(samples)])
    return {"nodes": torch.cat([x for x, _ in samples]), "owners": owners, "y": torch.stack([y for _, y in samples])}


def pooled(model, graph):
    sums = graph["nodes"].new_zeros(len(graph["y"]), 3).index_add(0, graph["owners"], model(graph["nodes"]))
    return F.cross_entropy(sums, graph["y"])


def by_fields(model, batch):
    return loss_of(model, (batch.x, batch.y))


def ragged(model, batch):
    return loss_of(model, (torch.stack([x.mean(0) for x in batch["x"]]), torch.tensor([int(y) for y in batch["y"]])))


def unusual_data():
    """By name: the data, the step and the model."""
    ready = list(make_loader(11, 5))
    lists = DataLoader(sequences(), 5, collate_fn=lambda s: {"x": [x for x, _ in s], "y": [str(int(y)) for _, y in s]})
    declared = Batches(
        list(DataLoader(sequences(), 4, collate_fn=time_major)),
        size=lambda batch: len(batch[1]),
        cut=lambda batch, start, stop: (batch[0][:, start:stop], batch[1][start:stop]),
    )
    return {
        "batch sampler": (DataLoader(make_data(9), batch_sampler=[[8, 1], [3], [0, 0, 7, 2, 5]]), loss_of, make_model),
        "loader workers": (make_loader(11, 5, num_workers=1, persistent_workers=True), loss_of, make_model),
        "stream with workers": (DataLoader(Stream(17), 4, num_workers=2), loss_of, make_model),
        "graphs": (DataLoader(sequences(), 5, collate_fn=graphs), pooled, make_model),
        "packed": (DataLoader(sequences(), 5, collate_fn=packed), last_state, recurrent),
        "time-major": (DataLoader(sequences(), 4, collate_fn=time_major), last_state, recurrent),
        "declared": (declared, last_state, recurrent),
        "named tuples": ([Pair(*batch) for batch in ready], by_fields, make_model),
        "dataclasses": ([Record(*batch) for batch in ready], by_fields, make_model),
        "lists": (list(lists), ragged, make_model),
    }


def test_unusual_batches_equal_the_plain_loop_on_three_processes():
    by_rank = abreast.launch(lambda: {name: trained(*case) for name, case in unusual_data().items()}, devices=3)
    for name, case in unusual_data().items():
        torch.testing.assert_close(by_rank[2][name], reference(*case), rtol=0, atol=1e-9, msg=name)


def shard(rank):
    return list(DataLoader(make_data(17, seed=rank), 4 - rank))[: (5, 3, 0)[rank]]


def united(shards):
    steps = range(max(map(len, shards)))
    return [[torch.cat(part) for part in zip(*(s[k] for s in shards if k < len(s)), strict=True)] for k in steps]


@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 3, "strategy": "dp"}])
def test_shards_of_five_three_and_no_batches_equal_their_union(options):
    weights = trained(Sharded(lambda world: shard(world.rank)), devices=3, **options)
    assert_same_weights(weights, reference(united([shard(rank) for rank in range(3)])))


def test_a_distributed_sampler_gives_the_union_of_its_shards_and_evaluates_each_sample_once():
    def loader(rank, epoch=0):
        sampler = DistributedSampler(range(11), num_replicas=2, rank=rank)
        sampler.set_epoch(epoch)
        return make_loader(11, 4, sampler=sampler)

    batches = [batch for epoch in range(2) for batch in united([list(loader(rank, epoch)) for rank in range(2)])]
    model = make_model()
    trainer = abreast.Trainer(model, make_sgd(model), loss_of, devices=2, progress=False)
    history = trainer.fit(loader(0), loader(0), epochs=2)
    assert_same_weights(model, reference(batches, epochs=1))
    assert history[-1]["val_loss"] == pytest.approx(loss_of(model, make_data(11).tensors).item(), abs=1e-12)


def test_a_split_that_differs_between_ranks_or_from_the_checkpoints_is_an_error(tmp_path):
    def split(seed):
        return DataLoader(random_split(make_data(), [30, 7], torch.Generator().manual_seed(seed))[0], 8)

    with pytest.raises(DataError, match="Seed before splitting"):
        abreast.launch(lambda: trained(split(abreast.world().rank)), devices=2)
    trained(split(0), run_dir=tmp_path)
    model = make_model()
    trainer = abreast.Trainer(model, make_sgd(model), loss_of, run_dir=tmp_path, progress=False)
    with pytest.raises(DataError, match="Seed before splitting"):
        trainer.fit(split(1), epochs=3, resume=True)


def test_a_piece_of_one_sample_in_batchnorm_names_the_remedies():
    with pytest.raises(DataError, match=r"drop_last(.|\n)*sync_batchnorm"):
        trained(make_loader(11, 8), make=lambda: make_model(nn.BatchNorm1d(8)), micro_batch_size=2, devices=2)


def test_a_one_shot_generator_and_an_empty_loader_are_errors():
    with pytest.raises(DataError, match="one-shot"):
        trained(batch for batch in make_loader())
    for data in (make_loader(3, 8, drop_last=True), DataLoader(Stream(0), 8)):
        with pytest.raises(DataError, match="empty"):
            trained(data, devices=2)


@pytest.mark.parametrize("wrap", [lambda data: data, partial(Batches, size=lambda batch: len(batch[1]))])
def test_a_second_fit_goes_on_in_a_generator(wrap):
    model, data = make_model(), wrap(batch for batch in make_loader())
    trainer = abreast.Trainer(model, make_sgd(model), loss_of, progress=False)
    for steps in (1, 3, 4):
        trainer.fit(data, steps=steps)
    assert_same_weights(model, reference(list(make_loader())[:4], epochs=1))


class Augmented(Dataset):
    data = make_data(10)

    def __len__(self):
        return 10

    def __getitem__(self, index):
        x, y = self.data[index]
        return x + sum(draws()), y


class AugmentedStream(IterableDataset):
    place = 0

    def __iter__(self):
        while self.place < 10:
            self.place += 1
            yield Augmented()[self.place - 1]
        self.place = 0

    def state_dict(self):
        return {"place": np.int64(self.place)}

    def load_state_dict(self, state):
        self.place = int(state["place"])


def test_augmentation_is_the_same_on_any_processes_and_workers():
    expected = trained(DataLoader(Augmented(), 6, shuffle=True), micro_batch_size=2)
    with_workers = DataLoader(Augmented(), 6, shuffle=True, num_workers=2, persistent_workers=True)
    assert_same_weights(trained(with_workers, micro_batch_size=2), expected, tolerance=0)
    assert_same_weights(trained(with_workers, micro_batch_size=2, devices=2), expected)
    assert_same_weights(
        trained(DataLoader(Augmented(), 6, shuffle=True), micro_batch_size=2, devices=3, strategy="dp"), expected
    )


RESUMED = {
    "dataset": lambda: DataLoader(Augmented(), 4, shuffle=True, generator=torch.Generator()),
    "stream": lambda: DataLoader(AugmentedStream(), 4),
    "stream with workers": lambda: DataLoader(AugmentedStream(), 6, num_workers=2),
}


@pytest.mark.parametrize("make", RESUMED.values(), ids=RESUMED)
def test_a_run_that_is_resumed_after_every_step_is_bit_identical(make, tmp_path):
    def fit(steps, **options):
        model = make_model()
        trainer = abreast.Trainer(model, make_sgd(model), loss_of, seed=0, progress=False, **options)
        trainer.fit(make(), steps=steps, resume=bool(options))
        return model

    with warnings.catch_warnings():
        warnings.simplefilter("error", abreast.errors.AbreastWarning)
        for steps in range(1, 8):
            model = fit(steps, run_dir=tmp_path)
    assert_same_weights(model, fit(7), tolerance=0)


@pytest.mark.parametrize("batch_size", [1, 4, 7])
def test_predict_gives_seven_results_in_order_on_three_processes(batch_size):
    model, x = make_model(), make_data(7).tensors[0]
    loader = DataLoader([(row, f"row {k}") for k, row in enumerate(x)], batch_size)
    outputs, names = abreast.Trainer(model, devices=3).predict(loader, lambda m, batch: (m(batch[0]), list(batch[1])))
    torch.testing.assert_close(outputs, model(x), rtol=0, atol=1e-12)
    assert names == [f"row {k}" for k in range(7)]
