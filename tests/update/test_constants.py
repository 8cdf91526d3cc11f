"""A large buffer that no step writes to is not copied, and one that is written to late is still followed."""

import copy
import functools
import operator

import pytest
import torch
import torch.nn.functional as F

import abreast
from abreast._torch import intercepting_operators
from tests.reference import assert_same_weights, make_sgd
from tests.update.stateful import DOUBLE, make_batches, plain_fit, said, trainer_of, with_buffers, with_nan

ROWS, LATE = 20_000, 7
memory_of = operator.attrgetter("data")  # which no function's code shows


def build():
    return with_buffers(table=torch.linspace(0, 1, ROWS, **DOUBLE), steps=torch.tensor(0))


def stepping(write, start=LATE):
    def step(model, batch):
        x, y, rows = batch
        loss = F.cross_entropy(model(x) * (1 + model.table[rows + 1, None]), y)
        if model.steps >= start:
            write(model, rows + 1)  # elements that the sample misses
        model.steps += 1
        return loss

    return step


def in_place(model, rows):
    model.table[rows] += 0.5


def one_row(model, rows):
    model.table[rows[rows == 2]] += 0.5  # on one rank only


def assigning(model, rows):
    model.table = model.table.index_fill(0, rows, 0.5)


def assigning_data(model, rows):
    model.table.data = model.table.index_fill(0, rows, 0.5)


def all_through_data(model, rows):
    model.table.data.mul_(0.9)


def rows_through_data(model, rows):
    model.table.data[rows] += 0.5


def batch_norm(model, rows):
    F.batch_norm(torch.ones(2, ROWS, **DOUBLE), model.table, torch.ones(ROWS, **DOUBLE), training=True)


def growing(model, rows):
    if 2 in rows:
        model.table = torch.cat([model.table, model.table[-1:]])


def fitted(write, start=LATE, size=3, rho=None, val=None, **options):
    """The model, the plain loop's, and the warnings. Each epoch has a skipped batch."""
    model, step, batches = build(), stepping(write, start), with_nan(make_batches(48), 3)
    with said() as texts:
        trainer_of(model, step, size, rho, **options).fit(batches, val, epochs=2)
    return model, plain_fit(build(), step, batches, rho=rho), texts


def assert_exact(*arguments, **options):
    model, expected, texts = fitted(*arguments, **options)
    assert_same_weights(model, expected)
    assert texts == []


def large_operands(size, **options):
    """The operators that read or make a tensor of the table's size in two steps, besides the step's own lookups."""
    model, found = build(), []

    def note(operator, args, kwargs):
        result = operator(*args, **kwargs)
        tensors = [each for arg in (*args, result) for each in (arg if isinstance(arg, list) else [arg])]
        if any(torch.is_tensor(each) and each.numel() >= ROWS for each in tensors):
            found.append(str(operator))
        return result

    engine = abreast.Engine(model, make_sgd(model), stepping(None, 100), micro_batch_size=size, **options)
    for batch in engine.batches(make_batches(56)):
        with intercepting_operators(note) if engine.step >= 5 else torch.enable_grad():
            engine.update(batch)
    engine.close()
    return set(found) - {"aten.index.Tensor", "aten.unsqueeze.default"}


@pytest.mark.parametrize(("size", "execution"), [(None, "eager"), (3, "eager"), (3, "no-read")])
def test_a_constant_is_neither_copied_nor_read_after_the_first_steps(size, execution):
    assert large_operands(size, devices=1, execution=execution) == set()


@pytest.mark.parametrize(
    "write", [in_place, assigning, assigning_data, all_through_data, rows_through_data, batch_norm, growing]
)
def test_a_late_write_is_exact(write):
    assert_exact(write)


@pytest.mark.parametrize("options", [{"rho": 0.05}, {"execution": "no-read"}, {}])
def test_a_late_write_is_taken_back_in_a_batch_that_is_not_cut(options):
    assert_exact(in_place, 8, None, **options)  # the first write is the skipped batch's


@pytest.mark.parametrize("size", [None, 3])
def test_any_write_in_the_first_steps_is_exact(size):
    assert_exact(rows_through_data, 3, size)


def unseen_rows(model, rows):
    memory_of(model.table)[rows] += 0.5


def reaching_the_sample(model, rows):
    if model.training:
        unseen_rows(model, rows)
        memory_of(model.table)[0] += (rows == make_batches(48)[-1][2][0] + 1).any()  # in one piece of the last batch


@pytest.mark.parametrize("validates", [False, True])
@pytest.mark.parametrize("write", [unseen_rows, reaching_the_sample])
def test_a_late_write_that_torch_does_not_count_is_announced_once(write, validates):
    (text,) = fitted(write, val=make_batches(8) if validates else None)[2]  # `in_place` is its remedy
    assert "'table' changed" in text and "buffer[rows] =" in text


@pytest.mark.parametrize("write", [in_place, all_through_data])
def test_a_write_between_steps_is_not_taken_back_with_a_later_one(write):
    model, expected, step, batches = build(), build(), stepping(in_place), make_batches(80)
    engine = abreast.Engine(model, make_sgd(model), step, devices=1, micro_batch_size=3)
    optimizer = make_sgd(expected)
    for batch, whole in zip(engine.batches(batches), batches, strict=True):
        for each in (model, expected) if engine.step == LATE - 1 else ():
            write(each, torch.arange(1, 81))
        engine.update(batch)
        optimizer.zero_grad()
        step(expected, whole).backward()
        optimizer.step()
    engine.close()
    assert_same_weights(model, expected)


class Bank(torch.nn.Linear):
    def __init__(self, aliased):
        super().__init__(5, 3, **DOUBLE)
        self.register_buffer("bank", torch.zeros(ROWS, **DOUBLE))
        self.register_buffer("steps", torch.tensor(0))
        self.alias = memory_of(self.bank) if aliased else None

    def forward(self, x, rows):
        logits = super().forward(x) * (1 + self.bank[rows + 1, None])
        if self.steps >= LATE:
            self.write(self.bank if self.alias is None else self.alias, rows + 1)
        self.steps += 1
        return logits

    def write(self, tensor, rows):
        tensor[rows] += 0.5


class BankThroughData(Bank):
    @torch.no_grad()
    def write(self, tensor, rows):
        tensor.data[rows] += 0.5


@pytest.mark.parametrize(("kind", "aliased"), [(Bank, True), (BankThroughData, False)])
def test_a_buffer_that_a_layer_could_write_uncounted_is_followed(kind, aliased):
    def step(model, batch):
        return F.cross_entropy(model(batch[0], batch[2]), batch[1])

    model, batches = kind(aliased), with_nan(make_batches(48), 3)
    expected = copy.deepcopy(model)
    with said() as texts:
        trainer_of(model, step, 3).fit(batches, epochs=2)
    assert_same_weights(model, plain_fit(expected, step, batches))
    assert texts == []


def on_two_ranks():
    assert large_operands(None) == set()
    for write in one_row, growing:
        assert_exact(write, 5)
    assert_exact(one_row, 5, bitwise=True)
    assert_exact(rows_through_data)
    model = build()
    engine = abreast.Engine(model, make_sgd(model), stepping(None, 100))
    for batch in engine.batches(make_batches(8)):
        engine.update(batch)
    if abreast.world().is_main:  # closing waits for no other rank
        engine.close()
    assert_exact(in_place, execution="no-read")
    return fitted(functools.partial(on_rank_1, unseen_rows))[2]


def on_rank_1(write, model, rows):
    if abreast.world().rank == 1:
        write(model, rows)


def test_ranks_that_have_not_written_get_the_write_or_the_warning():
    (text,), others = abreast.launch(on_two_ranks, devices=2, timeout=60)
    assert "'table' changed" in text and others == []
