"""The simulator objects to what a real device objects to. Otherwise the other tests here would prove little."""

import time

import pytest
import torch

from tests import simulator
from tests.support.accelerator import ACCELERATOR, host_syncs

pytestmark = pytest.mark.gpu(simulated=True)


def test_mixed_devices_are_refused_but_cpu_scalars_are_not():
    ones = torch.ones(2, device=ACCELERATOR)
    with pytest.raises(RuntimeError, match="same device"):
        ones + torch.ones(2)
    assert (ones + torch.tensor(1.0)).tolist() == [2, 2]


@pytest.mark.parametrize(
    "read", [torch.Tensor.cpu, torch.nonzero, lambda x: x[0].item(), lambda x: x[x > 0], lambda x: x.new_tensor([1])]
)
def test_a_read_is_counted_and_waits_for_the_device(read):
    ones = torch.ones(2, device=ACCELERATOR)
    began = time.monotonic()
    simulator.device.occupy(0.05)
    with host_syncs() as places:
        ones = ones * 2
        assert places() == []
        read(ones)
        assert places()
    assert time.monotonic() - began >= 0.05


def test_the_device_has_a_generator_of_its_own():
    before = torch.get_rng_state()
    assert not torch.equal(torch.rand(3, device=ACCELERATOR), torch.rand(3, device=ACCELERATOR))
    assert torch.equal(torch.get_rng_state(), before)
