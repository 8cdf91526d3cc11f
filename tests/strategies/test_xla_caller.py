"""XLA as the calling process sees it: what comes back from the cores, one chosen core, and refusals."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abreast
from abreast.errors import SetupError, WorkerError
from tests.reference import loss_of, make_loader, make_sgd, plain_loop
from tests.strategies import on_xla
from tests.support.backends import require

pytestmark = pytest.mark.backend
CLASS_WEIGHTS = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 4.0], dtype=torch.float64))


def shared_loss(model, batch):
    """All threads import this one function, and so use one loss module."""
    logits = model(batch[0])
    return abreast.Output(CLASS_WEIGHTS(logits, batch[1]), logits, weight=CLASS_WEIGHTS.weight[batch[1]].sum())


def the_caller_gets_its_own_objects_back_and_the_checkpoint_resumes_on_a_cpu(bench):
    def build():
        model = bench.model()
        optimizer = make_sgd(model)
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def plain(model, batch):
        return shared_loss(model, batch).loss

    (model, optimizer, scheduler), (expected, its_optimizer, its_scheduler) = build(), build()
    options = {"strategy": "auto", "run_dir": bench.folder / "run"}
    trainer = bench.trainer(model, optimizer, shared_loss, scheduler=scheduler, devices="xla", **options)
    trainer.fit(bench.loader())
    plain_loop(expected, its_optimizer, bench.loader(), loss=plain, scheduler=its_scheduler)
    assert all(parameter.is_cpu for parameter in model.parameters())
    bench.same(model, expected)
    bench.same(optimizer.state[model[0].weight], its_optimizer.state[expected[0].weight])
    assert scheduler.get_last_lr() == its_scheduler.get_last_lr()
    torch.testing.assert_close(trainer.predict(bench.loader()), expected(bench.loader().dataset.tensors[0]))

    model, optimizer, scheduler = build()
    trainer = bench.trainer(model, optimizer, shared_loss, scheduler=scheduler, devices="cpu", **options)
    trainer.fit(bench.loader(), epochs=2, resume=True)
    plain_loop(expected, its_optimizer, bench.loader(), loss=plain, scheduler=its_scheduler)
    bench.same(model, expected)


def a_core_s_error_is_raised_in_the_caller(bench):
    def step(model, batch):
        if abreast.world().rank == 1:
            raise KeyError("no such label")
        return loss_of(model, batch)

    model = bench.model()
    with pytest.raises(WorkerError, match=r"(?s)rank 1.*no such label"):
        bench.trainer(model, make_sgd(model), step, devices="xla").fit(bench.loader())
    bench.same(model, bench.model())


def a_trained_module_that_threads_would_share_is_refused(bench):
    model, head = bench.model(), nn.Linear(3, 3, dtype=bench.dtype)
    optimizer = make_sgd(nn.Sequential(model, head))
    with pytest.raises(SetupError, match="Make it part of the model"):
        bench.trainer(model, optimizer, lambda model, batch: head(model(batch[0])).mean()).fit(bench.loader())


def dropout_and_batchnorm_give_the_same_on_one_core_and_on_all(bench):
    def trained(devices, seed=1):
        first, *rest = bench.model()
        model = nn.Sequential(first, nn.BatchNorm1d(8, dtype=bench.dtype), nn.Dropout(0.5), *rest)
        bench.trainer(model, make_sgd(model), devices=devices, micro_batch_size=4, seed=seed).fit(make_loader(32, 16))
        return model

    on_all, on_one = trained("xla"), trained(["xla:1"])
    bench.same(on_all, on_one)
    assert not torch.allclose(trained(["xla:1"], seed=2)[0].weight.cpu(), on_all[0].weight)


def the_chosen_core_is_used(bench):
    def step(model, batch):
        assert {batch[0].device, model.weight_hh_l0.device, torch.ones(1, device="xla").device} == {core}
        return recurrent(model, batch)

    def recurrent(model, batch):
        return F.cross_entropy(model(batch[0][:, None].expand(-1, 2, -1))[0][:, -1], batch[1])

    core = torch.device("xla", 2)
    model, expected = (nn.LSTM(5, 3, batch_first=True, dtype=bench.dtype) for _ in range(2))
    expected.load_state_dict(model.state_dict())
    plain_loop(expected, make_sgd(expected), make_loader(16), loss=recurrent)
    bench.trainer(model, make_sgd(model), step, devices=["xla:2"]).fit(make_loader(16))
    bench.same(model, expected)


def what_xla_cannot_do_is_refused(bench):
    for words, model, options in (
        ("one core or on all 3", bench.model(), {"devices": 2}),
        ("names xla:3", bench.model(), {"devices": ["xla:3"]}),
        ('micro_batch_size="auto"', bench.model(), {"micro_batch_size": "auto"}),
        ("Tokens gives almost every piece", bench.model(), {"micro_batch_size": abreast.data.Tokens(8, [1, 2])}),
        ("Leave `compile` out", bench.model(), {"compile": True}),
        ("sparse=False", nn.Embedding(3, 2, sparse=True), {}),
        ("lazy layer '0'", nn.Sequential(nn.LazyLinear(3)), {}),
    ):
        with pytest.raises(SetupError, match=words):
            bench.trainer(model, make_sgd(model), **options)


ALL_CORES = [
    the_caller_gets_its_own_objects_back_and_the_checkpoint_resumes_on_a_cpu,
    a_core_s_error_is_raised_in_the_caller,
    a_trained_module_that_threads_would_share_is_refused,
    what_xla_cannot_do_is_refused,
    dropout_and_batchnorm_give_the_same_on_one_core_and_on_all,
    the_chosen_core_is_used,
]
ONE_CORE = [on_xla.ties_loss_module_and_optimizer_state_move_too, on_xla.a_warm_step_compiles_nothing_and_reads_once]


def in_the_caller(folder):
    torch.manual_seed(0)
    return {**on_xla.attempt(ALL_CORES, folder), **on_xla.attempt(ONE_CORE, folder, devices=["xla:1"])}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    require("xla")
    return on_xla.in_new_interpreter(in_the_caller, tmp_path_factory.mktemp("xla"), cores=3)


@pytest.mark.parametrize("case", ALL_CORES + ONE_CORE)
def test_from_the_caller(outcomes, case):
    on_xla.assert_passed(case, outcomes)
