import functools
import importlib

import pytest


@pytest.fixture(scope="session")
def modules():
    pytest.importorskip("lightning")
    return importlib.import_module("tests.lightning.modules")


@pytest.fixture(scope="session")
def oracle(modules):
    return functools.cache(modules.by_lightning)


@pytest.fixture(autouse=True)
def float64():
    import torch

    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(before)
