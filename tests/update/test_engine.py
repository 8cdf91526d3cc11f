"""The Engine alone, in a loop written by hand."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import abreast
from abreast.errors import AbreastWarning, SetupError
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd, plain_loop


def own_loop(manual):
    model, loader = make_model(), make_loader()
    optimizer = make_sgd(model)
    engine = abreast.Engine(model, optimizer, loss_of, micro_batch_size=3, clip=None if manual else 0.2)
    losses = []
    for _ in range(2):
        for batch in engine.batches(loader):
            losses.append((engine.backward if manual else engine.update)(batch).loss)
            if manual:
                nn.utils.clip_grad_norm_(model.parameters(), 0.2)
                optimizer.step()
    return model.state_dict(), losses, (engine.step, engine.epoch), engine.evaluate(loader)["loss"]


@pytest.mark.parametrize("devices", [1, 2, 3])
@pytest.mark.parametrize("manual", [False, True])
def test_a_hand_written_loop_is_exact(devices, manual):
    expected = make_model()
    its_losses = plain_loop(expected, make_sgd(expected), make_loader(), 2, clip=0.2)
    for weights, losses, counts, evaluated in abreast.launch(own_loop, manual, devices=devices):
        assert_same_weights(weights, expected)
        assert losses == pytest.approx(its_losses, abs=1e-9)
        assert counts == (10, 2)
        assert evaluated == pytest.approx(loss_of(expected, make_loader().dataset.tensors).item(), abs=1e-9)


def test_the_state_dict_continues_in_the_middle_of_an_epoch():
    def engine_for(model):
        return abreast.Engine(model, make_sgd(model), loss_of, seed=3)

    def finish(engine):
        for batch in engine.batches(make_loader(shuffle=True)):
            engine.update(batch)
            if engine.step == 2:
                saved.append(copy.deepcopy(engine.state_dict()))
        return engine.weights()

    saved = []
    expected = finish(engine_for(make_model(nn.Dropout(0.5))))
    engine = engine_for(make_model(nn.Dropout(0.5), seed=9))
    engine.load_state_dict(saved[0])
    assert_same_weights(finish(engine), expected, 0)


def test_the_loops_own_random_numbers_are_not_disturbed():
    model = make_model(nn.Dropout(0.5))
    engine = abreast.Engine(model, make_sgd(model))
    torch.manual_seed(5)
    expected = [torch.rand(()) for _ in range(5)]
    torch.manual_seed(5)
    drawn = [engine.update(batch, loss_of) and torch.rand(()) for batch in engine.batches(make_loader(shuffle=True))]
    assert drawn == expected


def test_misuse_is_named():
    model = make_model()
    with pytest.raises(SetupError, match=r"abreast\.launch"):
        abreast.Engine(model, make_sgd(model), loss_of, devices=2)
    with pytest.raises(TypeError, match=r"engine\.batches"):
        abreast.Engine(model, make_sgd(model), loss_of).update(make_loader())
    engine = abreast.Engine(model, make_sgd(model), loss_of, clip=1)
    with pytest.raises(SetupError, match="does not clip"):
        engine.backward(next(engine.batches(make_loader())))


def test_an_error_after_the_backward_pass_leaves_the_buffers_at_the_last_finished_step():
    model, expected = (make_model(torch.nn.BatchNorm1d(8)) for _ in range(2))
    engine = abreast.Engine(model, make_sgd(model), loss_of)
    for batch in engine.batches(make_loader()):
        with pytest.raises(ZeroDivisionError):
            engine.update(batch, on_gradients=lambda _: 1 / 0)
        engine.update(batch)
    plain_loop(expected, make_sgd(expected), make_loader())
    assert_same_weights(model, expected)


class Rollout(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class StatefulStream(Stream):
    place = 0

    def __iter__(self):
        while self.place < len(self.rows):
            self.place += 1
            yield self.rows[self.place - 1]

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def rows_from(first):
    """Four batches of two samples, each of which holds its batch's number."""
    return torch.arange(first, first + 4.0).repeat_interleave(2)[:, None]


KINDS = {
    "list": lambda rows: list(rows.split(2)),
    "tensors": lambda rows: DataLoader(TensorDataset(rows), 2),
    "dataset": lambda rows: DataLoader(Rollout(rows), 2),
    "generator": lambda rows: (batch for batch in rows.split(2)),
    "iterator": lambda rows: iter(rows.split(2)),
    "stream": lambda rows: DataLoader(Stream(rows), 2),
    "stream over a generator": lambda rows: DataLoader(Stream(row for row in rows), 2),
    "stream with workers": lambda rows: DataLoader(Stream(rows), 2, num_workers=1),
    "stream with a state": lambda rows: DataLoader(StatefulStream(rows), 2),
}


def recording(kind, **options):
    """An Engine or a Trainer, and the numbers of the batches that its step has seen."""
    model, seen = nn.Linear(1, 1), []

    def step(model, batch):
        x = batch[0] if isinstance(batch, list) else batch
        seen.append(int(x[0]))
        return model(x).mean()

    return kind(model, make_sgd(model), step, **options), seen


def take(engine, data, count=None):
    for batch in itertools.islice(engine.batches(data), count):
        engine.update(batch)


@pytest.mark.filterwarnings("error::abreast.errors.AbreastWarning")
@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_after_a_break_new_data_starts_at_its_start_and_the_same_data_goes_on(make):
    engine, seen = recording(abreast.Engine)
    take(engine, make(rows_from(0)), 2)
    take(engine, data := make(rows_from(10)), 1)
    take(engine, data, 1)
    take(engine, make(rows_from(10)))
    assert seen == [0, 1, 10, 11, 12, 13]
    assert (engine.epoch, engine.batch) == (2, 0)


@pytest.mark.parametrize("name", ["list", "tensors", "dataset"])
def test_after_a_break_a_buffer_that_was_refilled_starts_at_its_start(name):
    (engine, seen), rows = recording(abreast.Engine), rows_from(0)
    take(engine, data := KINDS[name](rows), 2)
    rows += 10
    take(engine, data)
    assert seen == [0, 1, 10, 11, 12, 13]


@pytest.mark.filterwarnings("error::abreast.errors.AbreastWarning")
@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_a_second_fit_goes_on_in_the_same_data_and_starts_new_data_at_its_start(make):
    trainer, seen = recording(abreast.Trainer, progress=False)
    trainer.fit(data := make(rows_from(0)), steps=1)
    trainer.fit(data, steps=2)
    trainer.fit(make(rows_from(0)), steps=3)
    with pytest.warns(AbreastWarning, match="data changed in the middle of epoch 0"):
        trainer.fit(make(rows_from(10)), steps=5)
    assert seen == [0, 1, 2, 10, 11]


@pytest.mark.filterwarnings("error::abreast.errors.AbreastWarning")
@pytest.mark.parametrize("name", ["generator", "iterator", "stream over a generator"])
@pytest.mark.parametrize("shared", [False, True])
def test_two_trainers_that_alternate_on_generators_skip_no_batch(name, shared):
    (one, first), (other, second) = (recording(abreast.Trainer, progress=False) for _ in range(2))
    data = KINDS[name](rows_from(0))
    others = data if shared else KINDS[name](rows_from(10))
    for steps in (1, 2):
        one.fit(data, steps=steps)
        other.fit(others, steps=steps)
    assert (first, second) == (([0, 2], [1, 3]) if shared else ([0, 1], [10, 11]))
