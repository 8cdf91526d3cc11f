"""A resume with other data, and the same script after a crash in that data."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler

import abreast
from abreast.callbacks import Checkpoint
from abreast.errors import DataError, SetupError
from abreast.optim import PerEpoch
from tests.emergency.faults import Faults, fail, logged, quietly
from tests.reference import assert_same_weights, make_data, make_model, make_sgd, plain_loop
from tests.test_tokens import masked, masked_loss

pytestmark = pytest.mark.filterwarnings("error::abreast.errors.AbreastWarning")


def table(seed, batch_size=8):
    return DataLoader(make_data(40, seed=seed), batch_size)


class Replayed(IterableDataset):
    def __init__(self, seed):
        self.seed = seed

    def __iter__(self):
        return iter(zip(*make_data(40, seed=self.seed).tensors, strict=True))


class Stateful(Replayed):
    place = 0

    def __iter__(self):
        for sample in itertools.islice(super().__iter__(), self.place, None):
            self.place += 1
            yield sample
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Opaque(Dataset):
    def __init__(self, seed):
        self.seed = seed

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return make_data(40, seed=self.seed)[index]


KINDS = {
    "batch size": lambda seed: table(0, 8 + 2 * seed),
    "values": table,
    "list": lambda seed: list(table(seed)),
    "replayed": lambda seed: DataLoader(Replayed(seed), 8),
    "stateful": lambda seed: DataLoader(Stateful(seed), 8),
}


def parts():
    model = make_model()
    optimizer = make_sgd(model)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)


def trainer_for(run_dir, *callbacks, per_epoch=False, **options):
    model, optimizer, scheduler = parts()
    options = {"devices": "cpu", "progress": False, "callbacks": callbacks, "run_dir": run_dir, **options}
    return abreast.Trainer(
        model, optimizer, masked, scheduler=PerEpoch(scheduler) if per_epoch else scheduler, **options
    )


def taken(*phases):
    """The batches of (data, steps) after each other, each from its beginning."""
    return [batch for data, steps in phases for batch in ([*data] * 3)[:steps]]


def after(batches):
    model, optimizer, scheduler = parts()
    plain_loop(model, optimizer, batches, loss=masked_loss, scheduler=scheduler)
    return model


def totals(batches):
    return list(itertools.accumulate(int((y != 0).sum()) for _, y in batches))


@pytest.mark.parametrize("kind", KINDS)
def test_a_script_of_three_phases_goes_on_after_a_crash_in_each(tmp_path, kind):
    make = KINDS[kind]

    def script():
        faults = Faults(tmp_path, [("on_step_start", step, 0) for step in (2, 3, 5, 8, 10, 11, 13)], fail)
        trainer = trainer_for(tmp_path / "run", Checkpoint(every=1), faults)
        trainer.fit(make(0), steps=3, resume=True)
        trainer.fit(make(1), steps=7, resume=True, new_data=True)
        trainer.fit(make(2), steps=14, resume=True, new_data=True)
        return trainer

    for _ in range(7):
        with pytest.raises(ZeroDivisionError):
            quietly(script)
    trainer, warnings = quietly(script)
    assert all("nothing to train" in text for text in warnings)
    batches = taken((make(0), 3), (make(1), 4), (make(2), 7))
    assert_same_weights(trainer.model, after(batches))
    assert [record["tokens"] for record in logged(tmp_path / "run", "step")] == totals(batches)
    assert trainer.history["epoch"] == [0, 1, 2, 3] and trainer.history["step"][:2] == [3, 7]


@pytest.mark.parametrize("kind", KINDS)
def test_a_greater_total_goes_on_in_the_same_data(tmp_path, kind):
    make = KINDS[kind]
    trainer_for(tmp_path).fit(make(0), steps=5)
    for steps in (7, 9):
        trainer = trainer_for(tmp_path)
        trainer.fit(make(1), steps=steps, resume=True, new_data=True)
    assert_same_weights(trainer.model, after(taken((make(0), 5), (make(1), 4))))


def test_a_run_that_began_with_the_option_goes_on(tmp_path):
    for steps in (2, 4):
        trainer = trainer_for(tmp_path)
        trainer.fit(table(0), steps=steps, resume=True, new_data=True)
    assert_same_weights(trainer.model, after(taken((table(0), 4))))


def test_a_name_tells_apart_data_that_nothing_else_does(tmp_path):
    def fit(seed, steps, new_data):
        trainer = trainer_for(tmp_path)
        warnings = quietly(trainer.fit, DataLoader(Opaque(seed), 8), steps=steps, resume=True, new_data=new_data)[1]
        return trainer.model, warnings

    assert fit(0, 2, False)[1] == fit(1, 3, True)[1] == []
    assert "give it a name" in fit(1, 4, True)[1][0]
    assert fit(2, 5, "annealing")[1] == []
    model, warnings = fit(2, 7, "annealing")
    assert_same_weights(model, after(taken((table(0), 2), (table(1), 2), (table(2), 3))))
    assert warnings == []


def test_other_sampling_weights_are_other_data(tmp_path):
    data = make_data(40)
    for steps, chosen in ((2, 3), (4, 4)):
        sampler = WeightedRandomSampler(torch.eye(40)[chosen], 40)
        history = trainer_for(tmp_path).fit(
            DataLoader(data, 8, sampler=sampler), steps=steps, resume=True, new_data=True
        )
    assert history["step"] == [2, 4] and history["epoch"] == [0, 1]


@pytest.mark.parametrize("crashed", [False, True])
def test_the_unfinished_epoch_ends_with_a_row_and_a_step_of_its_schedule(tmp_path, crashed):
    faults = Faults(tmp_path, [("on_step_start", 3, 0)], fail)
    first = trainer_for(tmp_path / "run", Checkpoint(every=1), faults, per_epoch=True)
    if crashed:
        with pytest.raises(ZeroDivisionError):
            first.fit(table(0))
    else:
        first.fit(table(0), steps=3)
    trainer = trainer_for(tmp_path / "run", per_epoch=True)
    with pytest.warns(abreast.errors.AbreastWarning, match="makes 1 in all"):
        trainer.fit(table(1, 10), resume=True, new_data=True)
    history = trainer.fit(table(1, 10), epochs=3, resume=True, new_data=True)

    (model, optimizer, scheduler), means = parts(), []
    for batches in (taken((table(0), 3)), [*table(1, 10)], [*table(1, 10)]):
        losses = plain_loop(model, optimizer, batches, loss=masked_loss)
        weights = [totals([batch])[0] for batch in batches]
        means.append(sum(loss * weight for loss, weight in zip(losses, weights, strict=True)) / sum(weights))
        scheduler.step()
    assert_same_weights(trainer.model, model)
    assert (history["epoch"], history["step"]) == ([0, 1, 2], [3, 7, 11])
    assert history["loss"] == pytest.approx(means, abs=1e-9)
    assert [(record["epoch"], record["step"]) for record in logged(tmp_path / "run", "validation")] == [(0, 3)]


def test_tokens_and_new_data_are_exact_through_deaths_and_other_process_counts(tmp_path):
    batches = taken((table(0), 3), (table(1), 9))
    run_dir, total = tmp_path / "run", totals(batches)
    trainer_for(run_dir).fit(table(0), tokens=total[2])
    faults = Faults(tmp_path, [("on_step_start", 5, 0)])
    trainer = trainer_for(run_dir, faults, devices=["cpu"] * 2, restarts=1, execution="no-read", timeout=60)
    quietly(trainer.fit, table(1), tokens=total[8] + 1, resume=True, new_data=True)
    assert faults.starts() == [3, 5]
    assert_same_weights(trainer.model, after(batches[:10]))
    with pytest.warns(abreast.errors.AbreastWarning, match=f"already done {total[9]} tokens"):
        trainer_for(run_dir).fit(table(0), tokens=total[2], resume=True)
    trainer = trainer_for(run_dir, micro_batch_size=3)
    trainer.fit(table(1), tokens=total[11], resume=True, new_data=True)
    assert_same_weights(trainer.model, after(batches))
    assert [record["tokens"] for record in logged(run_dir, "step")] == total


def test_the_old_data_is_not_taken_for_the_new_in_silence(tmp_path):
    trainer_for(tmp_path).fit(table(0), steps=1)
    trainer_for(tmp_path).fit(table(1), steps=2, resume=True, new_data=True)
    trainer_for(tmp_path).fit(table(1), steps=3, resume=True)
    with pytest.warns(abreast.errors.AbreastWarning, match="not the one that began after step 1"):
        trainer_for(tmp_path).fit(table(0), steps=4, resume=True)


def test_errors_name_the_option(tmp_path):
    trainer_for(tmp_path).fit(table(0), steps=2)
    with pytest.raises(DataError, match=r"batch size 4\. .* new_data=True"):
        trainer_for(tmp_path).fit(table(0, 4), steps=4, resume=True)
    with pytest.raises(SetupError, match="needs resume=True"):
        trainer_for(tmp_path).fit(table(0, 4), steps=4, new_data=True)
    with pytest.raises(TypeError, match="The data itself is `train`"):
        trainer_for(tmp_path).fit(table(0), steps=4, resume=True, new_data=table(1))
