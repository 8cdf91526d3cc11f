import functools
import importlib
import warnings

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
    from abreast.verify.float64 import float64_by_default

    with float64_by_default():
        yield


@pytest.fixture
def no_warnings(modules):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        modules.strictly()
        yield
