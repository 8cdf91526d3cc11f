"""The next batch is loaded while the device works, without changing the result, and the summary knows who waited."""

import time

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, default_collate

import abreast
from abreast.errors import AbreastWarning
from tests import simulator
from tests.reference import loss_of, make_data, make_sgd, plain_loop
from tests.support.accelerator import DTYPE, assert_same_weights, host_syncs, make_model, trainer_on
from tests.support.training import Records


class Samples(Dataset):
    """Calls `on_load(index)` for each sample, and multiplies it by `scale`."""

    def __init__(self, count, on_load=lambda index: None):
        self.data, self.on_load, self.scale = make_data(count, dtype=DTYPE), on_load, 1.0

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        self.on_load(index)
        x, y = self.data[index]
        return x * self.scale, y


@pytest.mark.gpu(simulated=not torch.backends.cuda.is_built())
def test_the_next_batch_is_loaded_after_the_step_is_launched_and_before_its_result_is_read():
    launched, loaded = [], {}

    def step(model, batch):
        launched.append(len(places()))
        return loss_of(model, batch)

    def on_load(index):
        loaded[index // 4] = len(launched), len(places())

    model = make_model()
    with host_syncs() as places:
        trainer_on(1, model, make_sgd(model), step).fit(DataLoader(Samples(16, on_load), 4))
    assert [loaded[batch] for batch in (1, 2, 3)] == [(batch, launched[batch - 1]) for batch in (1, 2, 3)]


class AtStep(abreast.callbacks.Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, run):
        if run.step == self.step:
            self.action()


@pytest.mark.parametrize("change", ["attribute", "tensor", "ready batches"])
def test_a_dataset_that_changes_between_steps_is_read_as_by_the_plain_loop(device, change):
    def build():
        samples = Samples(16)
        loader = DataLoader(samples, 4)
        if change == "ready batches":
            loader = DataLoader(samples, batch_size=None, sampler=[slice(k, k + 4) for k in range(0, 16, 4)])
        x = samples.data.tensors[0]
        return loader, x.neg_ if change == "tensor" else lambda: setattr(samples, "scale", 3.0)

    model, expected = make_model(), make_model()
    loader, action = build()
    trainer_on(device, model, make_sgd(model), callbacks=[AtStep(2, action)]).fit(loader)
    (loader, action), optimizer = build(), make_sgd(expected)
    for done, batch in enumerate(loader, 1):
        plain_loop(expected, optimizer, [batch])
        if done == 2:
            action()
    assert_same_weights(model, expected)


@pytest.mark.gpu
def test_a_sampler_that_changes_between_steps_is_reported():
    class Window:
        start = 0

        def __iter__(self):
            return ([self.start, self.start + 1] for _ in range(4))

    sampler, model = Window(), make_model()
    move = AtStep(2, lambda: setattr(sampler, "start", 2))
    with pytest.warns(AbreastWarning, match="sampler changed between two steps"):
        trainer_on(1, model, make_sgd(model), callbacks=[move]).fit(DataLoader(Samples(4), batch_sampler=sampler))


def test_an_error_in_the_next_batch_waits_for_its_turn(device):
    def on_load(index):
        if index == 8:
            raise OSError("unreadable")

    model, expected = make_model(), make_model()
    with pytest.raises(OSError, match="unreadable"):
        trainer_on(device, model, make_sgd(model)).fit(DataLoader(Samples(16, on_load), 4))
    plain_loop(expected, make_sgd(expected), [*DataLoader(Samples(16), 4)][:2])
    assert_same_weights(model, expected)


def summary_of(devices, *, device_seconds, loading_seconds=0.0, steps=4, **options):
    """A fit in which each rank's step keeps its device busy for that long."""

    def step(model, batch):
        simulator.device.occupy(device_seconds[abreast.world().rank])
        return loss_of(model, batch)

    def collate(samples):
        time.sleep(loading_seconds)
        return default_collate(samples)

    model, records = make_model(), Records()
    trainer = trainer_on(devices, model, make_sgd(model), step, callbacks=[records], **options)
    trainer.fit(DataLoader(Samples(4 * steps), 4, collate_fn=collate))
    (summary,) = [record for record in records.all if record["kind"] == "summary"]
    return summary


# The times below are lower bounds, or far from what they exclude, so a busy machine does not matter.


@pytest.mark.gpu(count=2, simulated=True)
@pytest.mark.parametrize("execution", ["eager", "no-read"])
def test_the_wait_for_the_device_counts_as_compute(execution):
    summary = summary_of(2, device_seconds=[1.0, 1.0], execution=execution)
    assert summary["seconds"]["compute"] > 3.9
    assert "fewer devices" not in (summary["advice"] or "")


@pytest.mark.gpu(count=2, simulated=True)
def test_the_rank_with_the_slow_device_is_named():
    summary = summary_of(2, device_seconds=[0.0, 1.0])
    assert summary["ranks"][1]["seconds"]["compute"] > 3.9
    assert "waiting for rank 1. Check its device" in summary["advice"]


@pytest.mark.gpu(kind="cuda", simulated=True)
@pytest.mark.parametrize("execution", ["eager", "no-read"])
def test_loading_counts_only_while_the_device_is_idle(execution):
    hidden = summary_of(1, device_seconds=[0.7], loading_seconds=0.4, execution=execution)
    assert hidden["seconds"]["compute"] > 2.7
    assert hidden["advice"] is None
    exposed = summary_of(1, device_seconds=[0.0], loading_seconds=0.5, execution=execution)
    assert exposed["seconds"]["data"] > 1.9
    assert "Waiting for the loader" in exposed["advice"]
