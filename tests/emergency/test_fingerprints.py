"""A write through `.data` is noticed, even one that leaves the plain sum of a tensor's bits as it was."""

import pytest
import torch

from abreast.emergency.fingerprints import Fingerprints

WRITES = {
    "negate": lambda values: values.neg_(),
    "negate two rows": lambda values: values[:2].neg_(),
    "negate two columns": lambda values: values[:, 1:6:4].neg_(),
    "negate every other column": lambda values: values[:, 1::2].neg_(),
    "halve": lambda values: values.mul_(0.5),
    "multiply by 16": lambda values: values.mul_(16),
    "transpose": lambda values: values.copy_(values.t().clone().reshape(values.shape)),
    "swap two rows": lambda values: values[:2].copy_(values[:2].flip(0)),
    "swap two columns": lambda values: values[:, :2].copy_(values[:, :2].flip(1)),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(kind="cuda"))])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
# The checksum lays the words out in rows of 1021, unless those would line up with the tensor's own.
@pytest.mark.parametrize("shape", [(32, 32), (512, 1024), (64, 1021), (64, 4084), (2042, 64)], ids=str)
def test_a_regular_write_is_noticed(device, dtype, shape):
    start = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    tensors = {name: start.clone() for name in (*WRITES, "untouched")}
    fingerprints = Fingerprints(tensors, by_value=True)
    for name, write in WRITES.items():
        write(tensors[name].data)
    assert fingerprints.written() == fingerprints.unlike(tensors) == set(WRITES)


def test_the_same_values_in_another_layout_are_alike():
    values = torch.randn(4, 6, dtype=torch.complex64)
    tensors = {
        "conjugate": values.conj(),
        "negative": values.conj().imag,
        "strided": values.t(),
        "scalar": values[1, 1],
    }
    tensors |= {"empty": torch.empty(0, 3), "flags": values.real > 0, "repeated": torch.ones(1).expand(5)}
    copies = {name: torch.empty(each.shape, dtype=each.dtype).copy_(each) for name, each in tensors.items()}
    assert not Fingerprints(tensors, by_value=True).unlike(copies)
