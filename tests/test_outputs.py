"""Predictions batch by batch: from `predict`, and from a training step."""

import copy
import random
import time
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import abreast
from abreast.callbacks import Callback
from abreast.data import Tokens
from abreast.errors import SetupError
from abreast.optim import SAM
from tests.reference import loss_of, make_data, make_loader, make_model, make_sgd
from tests.support.training import fit

pytestmark = pytest.mark.filterwarnings("error::abreast.errors.AbreastWarning")
BY_LENGTH = Tokens(12, lambda sample: 2 + 2 * int(sample[1]))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize(("devices", "size"), [(1, None), (1, BY_LENGTH), (3, 2)])
def test_predict_hands_over_each_batch_in_order(devices, size):
    model, loader, got = make_model(), make_loader(33), []
    trainer = abreast.Trainer(model, devices=devices, micro_batch_size=size)
    assert (
        trainer.predict(loader, lambda model, batch: {"x": model(batch[0]), "y": batch[1]}, on_batch=got.append) is None
    )
    assert_close(got, [{"x": model(x), "y": y} for x, y in loader])


def test_a_list_of_fields_stays_one_in_a_batch_whose_pieces_are_as_long():
    model, loader, got = make_model(), make_loader(10, batch_size=6), []
    trainer = abreast.Trainer(model, micro_batch_size=3)
    trainer.predict(loader, lambda model, batch: [model(batch[0]), -model(batch[0])], on_batch=got.append)
    assert_close(got, [[model(x), -model(x)] for x, _ in loader])


def test_predict_keeps_no_batch_and_reads_no_further_than_it_must():
    read, seen, results = [], [], []

    def batches():
        for index in range(50):
            read.append(index)
            yield torch.ones(4, 5, dtype=torch.float64)

    def take(result):
        results.append(weakref.ref(result))
        seen.append((len(read) - len(results), sum(each() is not None for each in results)))

    abreast.Trainer(make_model(), micro_batch_size=2).predict(batches(), lambda model, x: model(x), on_batch=take)
    assert len(seen) == 50 and max(ahead for ahead, _ in seen) <= 2 and max(alive for _, alive in seen) == 1


@pytest.mark.parametrize("runner", ["one", "workers", "engine"])
def test_on_batch_has_the_callers_generators_and_grad_mode(runner):
    def take(result):
        got.append((torch.is_grad_enabled(), float(torch.rand(())), random.random(), np.random.rand()))

    model, runs = make_model(), []
    own = abreast.Engine(model) if runner == "engine" else abreast.Trainer(model, devices=1 + (runner == "workers"))
    for plain in (True, False):
        torch.manual_seed(3), random.seed(3), np.random.seed(3)
        runs.append(got := [])
        if plain:
            take(None), take(None)
        else:
            own.predict([torch.ones(2), torch.ones(2)], lambda model, x: torch.rand_like(x), on_batch=take)
        take(None)
    assert runs[0] == runs[1]


def test_workers_wait_for_a_slow_receiver_and_end_with_its_error(tmp_path):
    def fn(model, batch):
        (tmp_path / str(abreast.position().batch)).touch()
        return batch[0].expand(-1, 1 << 20)

    def take(result):
        time.sleep(0.5)
        raise OSError(f"disk full, with {len(list(tmp_path.iterdir()))} batches begun")

    trainer, loader = abreast.Trainer(make_model(), devices=2), DataLoader(TensorDataset(torch.ones(100, 1)), 2)
    with pytest.raises(OSError, match=r"disk full, with [123] batches"):
        trainer.predict(loader, fn, on_batch=take)
    with pytest.raises(TypeError, match="must be a function"):
        trainer.predict(loader, fn, on_batch=[])


class Keeps(Callback):
    def __init__(self):
        self.outputs, self.models = [], []

    def on_step_start(self, run):
        if run.step != 1:
            run.keep_outputs()
        self.models.append(copy.deepcopy(run.model.state_dict()))

    def on_step_end(self, run):
        self.outputs.append(run.result.outputs)


def weighted(model, batch):
    """Some pieces have weight 0."""
    (x, y), logits = batch, model(batch[0])
    return abreast.Output(F.cross_entropy(logits, y, ignore_index=0), logits, y, (y > 0).sum(), extra={"x": x})


def in_the_step(model, batch):
    logits = model(batch[0])
    return abreast.Output(abreast.BatchLoss(F.cross_entropy, logits, batch[1]), logits, batch[1], extra={"x": batch[0]})


def in_the_function(model, batch):
    def loss(logits, x, y):
        return abreast.Output(F.cross_entropy(logits, y), logits, y, extra={"x": x})

    return abreast.BatchLoss(loss, model(batch[0]), *batch)


def check_outputs(step, layout, sam=False, **options):
    model, keeps, loader = make_model(), Keeps(), make_loader(25)
    optimizer = SAM(make_sgd(model)) if sam else None
    fit(model, optimizer, step, layout, loader, epochs=1, callbacks=[keeps], **options)
    assert keeps.outputs[1] is None
    for index, (x, y) in enumerate(loader):
        if index != 1:
            model.load_state_dict(keeps.models[index])
            output = keeps.outputs[index]
            assert_close((output.preds, output.target, output.extra), (model(x), y, {"x": x}))


@pytest.mark.parametrize(
    ("step", "layout"),
    [(weighted, (1, 1)), (weighted, (3, BY_LENGTH)), (in_the_step, (1, 3)), (in_the_function, (2, 3))],
)
def test_a_callback_sees_the_whole_batchs_predictions(step, layout):
    check_outputs(step, layout)


def test_the_predictions_are_those_of_the_first_pass_also_with_no_reads():
    check_outputs(weighted, (1, 3), sam=True)
    check_outputs(weighted, (1, 3), execution="no-read")


def test_each_of_several_steps_has_its_own_outputs():
    def step(name):
        return lambda models, batch: abreast.Output(loss_of(models[name], batch), preds=batch[1] + len(name))

    models, data = {"a": make_model(), "bb": make_model()}, make_data(8)
    engine = abreast.Engine(
        models, {k: make_sgd(m) for k, m in models.items()}, {k: step(k) for k in models}, micro_batch_size=3
    )
    (outputs,) = [engine.update(batch, keep_outputs=True).outputs for batch in engine.batches(DataLoader(data, 8))]
    assert_close({k: each.preds for k, each in outputs.items()}, {"a": data.tensors[1] + 1, "bb": data.tensors[1] + 2})


def test_asking_after_the_step_is_an_error():
    class Late(Callback):
        def on_step_end(self, run):
            run.keep_outputs()

    with pytest.raises(SetupError, match="Call it in `on_step_start`"):
        fit(make_model(), callbacks=[Late()])
