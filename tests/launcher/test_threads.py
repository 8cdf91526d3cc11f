"""Ranks that are threads: strategy "dp"."""

import os
import threading

import pytest
import torch
from torch import nn

import abreast
from abreast.errors import WorkerError
from tests.launcher.jobs import fit, make_trainer, plain_weights
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd


def threads(count):
    return {"devices": ["cpu"] * count, "strategy": "dp"}


@pytest.mark.parametrize(("count", "micro_batch_size"), [(1, None), (2, None), (3, 2), (7, None)])
def test_threads_give_the_plain_loops_weights(count, micro_batch_size):
    assert_same_weights(fit(make_trainer(micro_batch_size=micro_batch_size, **threads(count))), plain_weights())


def test_each_thread_has_a_replica_and_autocast_and_the_model_is_left_unpatched():
    model, seen = make_model(dtype=torch.float32), set()
    attributes = set(vars(model))

    def step(replica, batch):
        seen.add((os.getpid(), threading.get_ident(), id(replica), abreast.world().rank, replica(batch[0]).dtype))
        return loss_of(replica, batch)

    trainer = abreast.Trainer(model, make_sgd(model), step, precision="bf16", progress=False, **threads(3))
    trainer.fit(make_loader(dtype=torch.float32))
    pids, idents, replicas, ranks, dtypes = map(set, zip(*seen, strict=True))
    assert (pids, len(idents), len(replicas), ranks, dtypes) == ({os.getpid()}, 3, 3, {0, 1, 2}, {torch.bfloat16})
    assert set(vars(model)) == attributes
    assert abreast.world().size == 1


def test_a_step_that_closes_over_the_model_gets_its_own_replica():
    model = make_model()

    def helper(batch):
        return loss_of(model, batch)

    trainer = abreast.Trainer(model, make_sgd(model), lambda _, batch: helper(batch), progress=False, **threads(2))
    assert_same_weights(fit(trainer), plain_weights())


def test_every_replicas_optimizer_keeps_its_attributes():
    class Halving(torch.optim.SGD):
        def __init__(self, parameters):
            super().__init__(parameters, lr=0.2, momentum=0.9)
            self.factor = 0.5

        def step(self, closure=None):
            for parameter in self.param_groups[0]["params"]:
                parameter.grad *= self.factor
            return super().step(closure)

    model = make_model()
    optimizer = Halving(model.parameters())
    constant = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)
    trainer = abreast.Trainer(model, optimizer, loss_of, scheduler=constant, progress=False, **threads(2))
    assert_same_weights(fit(trainer), plain_weights())


def test_threads_evaluate_and_predict_each_sample_once():
    trainer, loader = make_trainer(**threads(3)), make_loader()
    x, y = loader.dataset.tensors
    assert trainer.evaluate(loader)["loss"] == pytest.approx(loss_of(trainer.model, (x, y)).item(), abs=1e-12)
    torch.testing.assert_close(trainer.predict(loader, lambda model, batch: model(batch[0])), trainer.model(x))


def test_a_generator_of_batches_is_read_once_for_all_threads():
    trainer = make_trainer(**threads(2))
    trainer.fit(batch for batch in make_loader())
    assert_same_weights(trainer.model, plain_weights(steps=5))


def test_a_threads_error_ends_the_others():
    def step(model, batch):
        if abreast.world().rank == 1 and abreast.position().step == 2:
            raise ZeroDivisionError("in the step")
        return loss_of(model, batch)

    with pytest.raises(WorkerError, match="rank 1 raised ZeroDivisionError: in the step"):
        fit(make_trainer(step, **threads(3)))
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("rank ")]


def test_launch_gives_each_thread_its_own_arguments():
    def work(layer):
        nn.init.constant_(layer.weight, abreast.world().rank)
        abreast.world().barrier()
        return layer.weight.item(), abreast.launch(lambda: abreast.world().rank)

    assert abreast.launch(work, nn.Linear(1, 1), **threads(2)) == [(0, [0, 1]), (1, [0, 1])]
