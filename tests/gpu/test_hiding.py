"""ABREAST_USE_CPU, by which the other tests get CPU processes on a machine with an accelerator."""

import pytest

import abreast
from abreast.errors import SetupError
from tests.support.accelerator import ACCELERATOR

pytestmark = pytest.mark.gpu


def kind():
    return abreast.world().device.type


def test_a_count_then_means_cpu_processes(monkeypatch):
    assert abreast.launch(kind, devices=1) == [ACCELERATOR.type]
    monkeypatch.setenv("ABREAST_USE_CPU", "1")
    assert abreast.launch(kind) == ["cpu"]
    assert abreast.launch(kind, devices=3, timeout=100) == ["cpu"] * 3
    with pytest.raises(SetupError, match="ABREAST_USE_CPU is set"):
        abreast.launch(kind, devices=ACCELERATOR.type)
