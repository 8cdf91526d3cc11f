"""After a call on workers, the user's objects are as the same call on one device leaves them."""

import collections
import copy
import io
import os
import random
import threading
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, Dataset, Sampler

import abreast
from abreast.callbacks import Callback, Checkpoint, EarlyStopping, TimeLimit
from abreast.errors import AbreastWarning
from tests.reference import assert_same_weights, loss_of, make_data, make_loader, make_model, make_sgd, plain_loop


def trainer_for(model, step=loss_of, optimizer=None, **options):
    options = {"devices": 2, "progress": False, "seed": 0, **options}
    return abreast.Trainer(model, optimizer or make_sgd(model), step, **options)


def warnings_of(call, *args, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(*args, **options)
    return [str(each.message) for each in caught if issubclass(each.category, AbreastWarning)]


class Slotted:
    __slots__ = ("count",)


class Recorder(Callback):
    def __init__(self, model, optimizer, losses):
        self.losses, self.model, self.group = losses, model, optimizer.param_groups[0]
        self.average, self.shadow = AveragedModel(model), copy.deepcopy(model)
        self.by_epoch, self.recent = collections.defaultdict(list), collections.deque(maxlen=3)
        self.steps, self.table, self.slotted = set(), np.zeros(100_000), Slotted()
        self.generators = random.Random(0), np.random.default_rng(0), torch.Generator().manual_seed(0)
        self.text, self.slotted.count, self.doomed, self.file = io.StringIO(), 0, 1, None

    def __getstate__(self):
        return {**vars(self), "file": None}

    def on_fit_start(self, run):
        self.run, self.file = run, threading.Lock()
        self.found = {"weight": run.model[0].weight, "optimizer": run.engine.optimizers[""], "losses": self.losses}
        vars(self).pop("doomed", None)

    def on_step_end(self, run):
        self.losses.append(run.result.loss)
        self.average.update_parameters(run.model)
        for old, new in zip(self.shadow.parameters(), run.model.parameters(), strict=True):
            old.data.lerp_(new.data, 0.5)
        self.by_epoch[run.epoch].append(run.step)
        self.recent.append(run.step)
        self.steps.add(run.step)
        self.table[50_000 + run.step] = -1
        self.slotted.count += 1
        self.text.write("x")
        python, numpy, pytorch = self.generators
        self.drawn = python.random(), numpy.random(), torch.rand((), generator=pytorch).item()

    def on_epoch_end(self, run):
        self.group["lr"] *= 0.5
        run.model.temperature = run.step


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "dp"])
def test_what_a_callback_changes_comes_back_in_place(strategy):
    def train(**options):
        model, losses = make_model(), []
        optimizer = make_sgd(model)
        recorder = Recorder(model, optimizer, losses)
        if strategy == "fsdp":  # a copy cannot follow sharded weights
            recorder.shadow = recorder.model = recorder.average = None
            recorder.on_step_end = lambda run: losses.append(run.result.loss)
        held, trainer = dict(vars(recorder)), trainer_for(model, optimizer=optimizer, callbacks=[recorder], **options)
        for epochs in (2,) if strategy == "fsdp" else (1, 2):
            assert warnings_of(trainer.fit, make_loader(), epochs=epochs) == []
        assert all(vars(recorder)[key] is value for key, value in held.items() if key not in ("doomed", "file"))
        assert recorder.found["optimizer"] is optimizer and recorder.found["losses"] is losses
        assert not hasattr(recorder, "doomed") and model.temperature == 10
        return model, recorder

    (model, got), (plain, expected) = train(strategy=strategy), train(devices=1)
    assert len(got.losses) == 10 and got.losses == pytest.approx(expected.losses, abs=1e-9)
    if strategy == "fsdp":
        return
    assert got.found["weight"] is model[0].weight and got.group["lr"] == 0.025
    for ours, theirs in ((model, plain), (got.average, expected.average), (got.shadow, expected.shadow)):
        assert_same_weights(ours, theirs)
    for name in ("by_epoch", "recent", "steps", "drawn"):
        assert getattr(got, name) == getattr(expected, name)
    assert (got.slotted.count, got.text.getvalue(), got.table.sum()) == (10, "x" * 10, -10)


SEEN = []
BEST = None


def test_closures_globals_and_class_attributes_of_a_callback_come_back():
    count = 0

    class Counting(Callback):
        rows = []  # noqa: RUF012

        def on_epoch_end(self, run):
            global BEST
            nonlocal count
            count, BEST = count + 1, run.step
            SEEN.append(run.step)
            self.rows.append(run.step)

        def teardown(self, run, stage):
            self.rows.append(stage)

    SEEN.clear()
    trainer = trainer_for(make_model(), callbacks=[Counting()])
    assert warnings_of(trainer.fit, make_loader(), epochs=2) == []
    assert (count, BEST, SEEN) == (2, 10, [5, 10])
    trainer.evaluate(make_loader())
    assert Counting.rows == [5, 10, "fit", "evaluate"]


class Rotating(Sampler):
    passes = 0

    def __len__(self):
        return 37

    def __iter__(self):
        self.passes += 1
        return iter(np.roll(np.arange(37), 3 * self.passes).tolist())


class Scaled(Dataset):
    def __init__(self):
        self.x, self.y = make_data().tensors
        self.scale, self.weights, self.untouched = 1.0, np.ones(200_000), torch.ones(200_000)
        self.loaded, self.rows = {}, [{"flip": False} for _ in range(100)]

    def __len__(self):
        return 37

    def __getitem__(self, index):
        x = self.loaded.setdefault(index, self.x[index])
        return x * self.scale * self.weights[100_000 + index], self.y[index]


class Curriculum(Callback):
    def __init__(self, dataset):
        self.dataset = dataset

    def on_epoch_end(self, run):
        self.dataset.scale *= 2
        self.dataset.weights[100_003] *= -1.5
        self.dataset.rows[90]["flip"] = True


def test_a_sampler_and_a_dataset_go_on_in_a_second_call():
    def build():
        dataset = Scaled()
        return make_model(), DataLoader(dataset, 8, sampler=Rotating()), Curriculum(dataset)

    expected, loader, curriculum = build()
    optimizer = make_sgd(expected)
    for _ in range(3):
        plain_loop(expected, optimizer, loader)
        curriculum.on_epoch_end(None)
    model, loader, curriculum = build()
    trainer, weights = trainer_for(model, callbacks=[curriculum]), loader.dataset.weights
    assert warnings_of(trainer.fit, loader, epochs=2) + warnings_of(trainer.fit, loader, epochs=3) == []
    assert_same_weights(model, expected)
    assert (loader.sampler.passes, weights[100_003], loader.dataset.rows[90]) == (3, -(1.5**3), {"flip": True})
    assert loader.dataset.untouched._version == 0  # it was not copied back


class Simulator:
    clock = 0

    def __iter__(self):
        for x, y in make_loader(16):
            self.clock += 1
            yield x + self.clock, y


def test_a_stream_goes_on_in_a_second_call():
    expected, model, stream = make_model(), make_model(), Simulator()
    plain_loop(expected, make_sgd(expected), Simulator(), epochs=2)
    trainer = trainer_for(model)
    trainer.fit(stream)
    trainer.fit(stream, epochs=2)
    assert_same_weights(model, expected)
    assert stream.clock == 4


class Busy(nn.Module):
    def __init__(self):
        super().__init__()
        self.ready, self.calls, self.samples, self.total, self.sizes = False, 0, 0, 0.0, []

    def forward(self, x):
        self.ready, self.calls, self.samples = True, self.calls + 1, self.samples + len(x)
        self.total += x.sum().item()
        self.sizes.append(len(x))
        return x


class Caching(nn.Module):
    def __init__(self):
        super().__init__()
        self.length, self.table = 0, None

    def forward(self, x):
        if self.length < x.shape[1]:
            self.length, self.table = x.shape[1], torch.ones(x.shape[1])
        self.last, self.rows = x, len(x)
        return x * self.table


class Counted(Scaled):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index)


def test_what_sees_only_some_pieces_is_named_in_one_warning():
    targets, tally, lookup = [], types.SimpleNamespace(samples=0), {}

    class Reading(Callback):
        def on_epoch_end(self, run):
            self.read = len(targets) + dataset.reads

    def step(model, batch):
        targets.append(batch[1])
        tally.samples += len(batch[1])
        lookup.setdefault(5, torch.ones(5))
        return loss_of(model, batch)

    model, dataset = make_model(Busy(), Caching()), Counted()
    trainer = trainer_for(model, step, callbacks=[Reading()])
    (text,) = warnings_of(trainer.fit, DataLoader(dataset, 8))
    names = {"targets", "tally.samples", "data.dataset.reads", "model.1.samples", "model.1.total", "model.1.sizes"}
    assert set(text.partition(". ")[0].partition("changed ")[2].split(", ")) == names and "stateful=" in text
    assert (targets, tally.samples, dataset.reads, model[1].samples, model[1].total) == ([], 0, 0, 0, 0.0)
    assert (model[1].ready, model[1].calls) == (True, 5)
    assert (model[2].length, model[2].table) == (0, None)


def test_threads_and_predict_warn_too():
    (text,) = warnings_of(trainer_for(make_model(Busy()), strategy="dp").fit, make_loader())
    assert "model.1.samples" in text
    outputs = []
    collect = lambda model, batch: outputs.append(model(batch[0])) or outputs[-1]  # noqa: E731
    (text,) = warnings_of(trainer_for(make_model()).predict, make_loader(), collect)
    assert "changed outputs." in text


def test_built_in_callbacks_and_torchs_layers_raise_no_alarm(tmp_path):
    model = make_model(nn.utils.spectral_norm(nn.Linear(8, 8)), nn.LazyLinear(8))
    callbacks = [Checkpoint(every=2), EarlyStopping(restore_best=True), TimeLimit(hours=1)]
    trainer = trainer_for(model, callbacks=callbacks, run_dir=tmp_path, micro_batch_size=4)
    assert warnings_of(trainer.fit, make_loader(), make_loader()) == []
    assert model(make_data().tensors[0]).shape == (37, 3)


def test_what_cannot_be_sent_is_named_and_the_rest_comes_back():
    class Lazy(Callback):
        def on_fit_start(self, run):
            self.numbers, self.started = (number for number in range(3)), True

    (text,) = warnings_of(trainer_for(make_model(), callbacks=[lazy := Lazy()]).fit, make_loader())
    assert text.startswith("Lazy.numbers changed") and "stateful=" in text and lazy.started


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


class Surgery(Callback):
    done = False

    def on_epoch_end(self, run):
        if not self.done:
            self.done, self.shapes = True, []
            prune.l1_unstructured(run.model[0], "weight", 0.5)
            parametrize.register_parametrization(run.model[2], "weight", Doubled())
            run.model[1] = nn.Sigmoid()
            run.model.register_forward_hook(lambda model, inputs, output: output * 0.5)


def test_layers_and_hooks_that_a_callback_adds_come_back():
    expected, model, surgery = make_model(), make_model(), Surgery()
    optimizer = make_sgd(expected)
    for _ in range(3):
        plain_loop(expected, optimizer, make_loader())
        surgery.on_epoch_end(types.SimpleNamespace(model=expected))
    trainer = trainer_for(model, callbacks=[Surgery()])
    trainer.fit(make_loader(), epochs=2)
    trainer.fit(make_loader(), epochs=3)
    assert_same_weights(model, expected)
    x = make_data().tensors[0]
    torch.testing.assert_close(model(x), expected(x))


def test_a_stateful_callback_keeps_the_list_that_the_user_holds():
    class Steps(Callback):
        def __init__(self, steps):
            self.steps = steps

        def on_step_end(self, run):
            self.steps.append(run.step)

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state):
            self.steps = list(state["steps"])

    callback = Steps(steps := [0])
    trainer_for(make_model(), callbacks=[callback]).fit(make_loader())
    assert callback.steps is steps and steps == [0, 1, 2, 3, 4, 5]


def test_a_stateful_callback_may_make_its_parts_in_setup():
    class Averaging(Callback):
        def setup(self, run, stage):
            self.average = AveragedModel(run.model)

        def on_step_end(self, run):
            self.average.update_parameters(run.model)

        def state_dict(self):
            return self.average.state_dict()

        def load_state_dict(self, state):
            self.average.load_state_dict(state)

    trainer_for(make_model(), callbacks=[callback := Averaging()]).fit(make_loader())
    assert callback.average.n_averaged == 5


def test_a_built_model_keeps_the_plain_values_that_a_callback_sets():
    class Annealing(Callback):
        def on_epoch_end(self, run):
            self.model = run.model
            run.model[1].heat = getattr(run.model[1], "heat", 8) // 2

    trainer = abreast.Trainer(make_model, make_sgd, loss_of, devices=2, callbacks=[Annealing()], progress=False)
    assert warnings_of(trainer.fit, make_loader()) + warnings_of(trainer.fit, make_loader(), epochs=2) == []
    assert trainer.model[1].heat == 2


def test_after_a_restart_a_sampler_is_right_and_a_list_with_a_gap_is_named(tmp_path):
    class Dying(Callback):
        def __init__(self):
            self.steps = []

        def on_step_end(self, run):
            self.steps.append(run.step)
            if run.step == 17 and run.world.rank == 1 and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os._exit(1)

    expected, model = make_model(), make_model()
    plain_loop(expected, make_sgd(expected), make_loader(sampler=Rotating()), epochs=4)
    loader = make_loader(sampler=Rotating())
    trainer = trainer_for(model, callbacks=[Dying()], run_dir=tmp_path / "run", restarts=1)
    trainer.fit(loader, epochs=2)
    assert "does not hold Dying.steps," in warnings_of(trainer.fit, loader, epochs=4)[-1]
    assert_same_weights(model, expected)
    assert loader.sampler.passes == 4
