"""Keeping to the CPU, or to one device, on a machine that has more."""

import pytest
import torch

import abreast
from abreast.errors import SetupError
from tests.support.accelerator import ACCELERATOR

pytestmark = pytest.mark.gpu


def kind():
    return abreast.world().device.type


def test_under_abreast_use_cpu_a_count_means_cpu_processes(monkeypatch):
    assert abreast.launch(kind, devices=1) == [ACCELERATOR.type]
    monkeypatch.setenv("ABREAST_USE_CPU", "1")
    assert abreast.launch(kind) == ["cpu"]
    assert abreast.launch(kind, devices=3, timeout=100) == ["cpu"] * 3
    with pytest.raises(SetupError, match="ABREAST_USE_CPU is set"):
        abreast.launch(kind, devices=ACCELERATOR.type)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:1", marks=pytest.mark.gpu(count=2))])
def test_an_engine_in_a_launch_on_one_device_uses_that_device(device):
    def place():
        return abreast.Engine(torch.nn.Linear(1, 1)).model.weight.device

    assert abreast.launch(place, devices=[device]) == [torch.device(device)]


@pytest.mark.gpu(count=2)
def test_the_default_process_group_is_bound_to_the_ranks_own_card():
    def bound():
        return torch.distributed.group.WORLD.bound_device_id

    devices = [torch.device("cuda:1"), torch.device("cuda:0")]
    assert abreast.launch(bound, devices=devices, strategy="torch-ddp", timeout=100) == devices
