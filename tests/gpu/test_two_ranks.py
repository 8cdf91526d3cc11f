import pytest
import torch

import abreast
from abreast import comm
from abreast.strategies import DDP, FSDP
from tests.reference import assert_same_weights, loss_of, make_loader, make_model, make_sgd, plain_loop
from tests.strategies.matrix import CASES, assert_cell, run_cases, sharded_layer


def conformance():
    world = abreast.world()
    return world.self_test(), world.device.type, comm.transport_name(world)


def test_two_processes_pass_the_conformance_suite(pair):
    for checks, kind, _ in abreast.launch(conformance, devices=pair, timeout=100):
        assert checks > 0
        assert kind == ("cpu" if pair == 2 else "cuda")


def test_two_processes_pass_the_matrix(pair, tmp_path):
    outcomes = abreast.launch(run_cases, DDP(bucket_mb=1e-4), tmp_path, devices=pair, timeout=100)
    for feature in CASES:
        assert_cell("ddp", feature, outcomes)


def test_two_threads_pass_the_matrix(pair, tmp_path):
    outcomes = run_cases("dp", tmp_path, devices=pair, timeout=100)
    for feature in CASES:
        assert_cell("dp", feature, outcomes)


def test_workers_train_the_callers_model_and_leave_it_on_the_cpu(pair):
    model, expected = make_model(), make_model()
    abreast.Trainer(model, make_sgd(model), loss_of, devices=pair, progress=False, timeout=100).fit(make_loader())
    plain_loop(expected, make_sgd(expected), make_loader())
    assert_same_weights(model, expected)
    assert model[0].weight.device.type == "cpu"


@pytest.mark.gpu(count=2)
@pytest.mark.parametrize("name", ["torch-ddp", "fsdp"])
def test_pytorchs_wrappers_pass_the_matrix_over_nccl(name, tmp_path):
    strategy = FSDP(modules=sharded_layer) if name == "fsdp" else name
    outcomes = abreast.launch(run_cases, strategy, tmp_path, devices=["cuda:0", "cuda:1"], timeout=100)
    for feature in CASES:
        assert_cell(name, feature, outcomes)


@pytest.mark.gpu(count=2)
def test_the_listed_cards_are_used_in_their_order():
    def place():
        return abreast.world().device.index, torch.cuda.current_device()

    assert abreast.launch(place, devices=["cuda:1", "cuda:0"], timeout=100) == [(1, 1), (0, 0)]


@pytest.mark.gpu(count=2)
def test_bitwise_gives_one_cards_bits_on_two():
    def train(devices):
        model = make_model(torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.1), dtype=torch.float32)
        options = {"micro_batch_size": 3, "clip": 0.1, "bitwise": True, "seed": 0, "progress": False, "timeout": 100}
        trainer = abreast.Trainer(model, torch.optim.AdamW(model.parameters()), loss_of, devices=devices, **options)
        return model, trainer.fit(make_loader(38, 12, torch.float32), make_loader(dtype=torch.float32))

    (one, history), (two, its_history) = train(["cuda:0"]), train(["cuda:0", "cuda:1"])
    assert_same_weights(two, one, 0)
    assert list(its_history) == list(history)
