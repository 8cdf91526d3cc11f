"""What XLA and Horovod say before their packages are needed."""

import sys

import pytest

import abreast
from abreast.backends.xla import runtime
from abreast.errors import SetupError
from abreast.strategies import XLASPMD
from tests.reference import loss_of, make_loader, make_model, make_sgd


@pytest.mark.parametrize(
    ("package", "options", "remedy"),
    [
        ("horovod", {"strategy": "horovod", "devices": ["cpu", "cpu"]}, "pip install --no-build-isolation horovod"),
        ("torch_xla", {"devices": "xla"}, "Install the release of torch_xla"),
        ("torch_xla", {"strategy": "xla-spmd"}, "Install the release of torch_xla"),
    ],
)
def test_a_missing_package_is_named(monkeypatch, package, options, remedy):
    monkeypatch.setitem(sys.modules, package, None)
    model = make_model()
    with pytest.raises(SetupError, match=remedy):
        abreast.Trainer(model, make_sgd(model), loss_of, progress=False, **options).fit(make_loader())


def test_xla_s_cpu_device_is_never_chosen_unasked(monkeypatch):
    monkeypatch.setenv("PJRT_DEVICE", "CPU")
    assert not runtime.available()


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"mesh": (2, 2)}, SetupError, "must map axes to sizes"),
        ({"mesh": {"model": 4}}, SetupError, 'have a "data" axis'),
        ({"mesh": {"data": 0}}, ValueError, r"mesh\['data'\] must be a whole number"),
        ({"partition": {"weight": ("data",)}}, TypeError, "must be a function"),
    ],
)
def test_bad_spmd_options_are_refused_at_once(options, error, words):
    with pytest.raises(error, match=words):
        XLASPMD(**options)
