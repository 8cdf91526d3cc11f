"""The accelerator tests. Those that take `device` also run on the CPU, as `backend` tests."""

import pytest
import torch

from tests.support.accelerator import ACCELERATOR


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.backend), pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return torch.device("cpu") if request.param == "cpu" else ACCELERATOR


@pytest.fixture(
    params=[
        pytest.param(["cpu", "cpu"], marks=pytest.mark.backend, id="cpu"),
        pytest.param(["cuda:0", "cuda:0"], marks=pytest.mark.gpu(kind="cuda"), id="one card"),
        pytest.param(["cuda:0", "cuda:1"], marks=pytest.mark.gpu(count=2), id="two cards"),
    ]
)
def pair(request):
    """A value for `devices` that makes two ranks."""
    return 2 if request.param[0] == "cpu" else request.param
