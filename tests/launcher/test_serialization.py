"""What is sent to a worker arrives whole, and what cannot be sent is named."""

import contextlib
import threading
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from abreast.errors import SetupError
from abreast.launcher import serialization


def round_trip(shared=(), **parts):
    with contextlib.closing(serialization.serialize(parts, shared=shared)) as payload:
        return serialization.deserialize(payload.manifest, payload.fds())[0]


@pytest.mark.parametrize("shared", [(), ("data",)])
def test_tensors_of_every_kind_arrive_equal(shared):
    base = torch.arange(24.0).reshape(4, 6)
    dtypes = (torch.bfloat16, torch.float64, torch.bool, torch.int16, torch.complex64, torch.uint16, torch.float8_e5m2)
    data = [base.to(dtype) for dtype in dtypes] + [base.T, base[1:, ::2], base[0, 0], base[:0], torch.empty(0)]
    data += [base.to_sparse(), nn.Parameter(base.clone()), np.arange(5000.0), np.ones((90, 70)).T, np.arange(3)]
    for sent, arrived in zip(data, round_trip(shared, data=data)["data"], strict=True):
        assert type(arrived) is type(sent)
        torch.testing.assert_close(arrived, sent, rtol=0, atol=0, check_stride=True)


def test_views_still_share_their_storage():
    flat = torch.zeros(6)
    arrived = round_trip(flat=flat, view=flat[2:4])
    arrived["view"] += 1
    assert arrived["flat"].tolist() == [0, 0, 1, 1, 0, 0]
    assert not flat.any()


def test_a_mapped_array_is_opened_again_and_not_copied(tmp_path):
    np.arange(10**5, dtype=np.int32).tofile(tmp_path / "tokens")
    tokens = np.memmap(tmp_path / "tokens", np.int32, "r")
    arrived = round_trip(tokens=tokens, tail=tokens[-3:])
    assert arrived["tokens"].filename == tokens.filename
    assert arrived["tail"].tolist() == arrived["tokens"][-3:].tolist() == [99997, 99998, 99999]


def test_an_optimizer_keeps_its_attributes_hooks_and_scheduler():
    class Counting(torch.optim.SGD):
        def __init__(self, parameters):
            super().__init__(parameters, lr=1.0)
            self.count = 10

    def count(optimizer, *_):
        optimizer.count += 1

    optimizer = Counting(nn.Linear(1, 1).parameters())
    optimizer.register_step_post_hook(count)
    arrived = round_trip(optimizer=optimizer, scheduler=torch.optim.lr_scheduler.LambdaLR(optimizer, lambda s: 0.5**s))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        arrived["optimizer"].step()
        arrived["scheduler"].step()
    assert (arrived["optimizer"].count, arrived["optimizer"].param_groups[0]["lr"]) == (11, 0.5)
    assert (optimizer.count, optimizer.param_groups[0]["lr"]) == (10, 1.0)


def test_a_model_keeps_its_parametrizations_gradient_hooks_and_lazy_dtype():
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), nn.Linear(2, 1))
    model[1].bias.register_hook(lambda gradient: gradient * 5)
    arrived = round_trip(model=model, lazy=nn.LazyLinear(1, dtype=torch.float64), module=torch.backends.cudnn)
    x = torch.ones(2)
    assert arrived["model"](x) == model(x)
    arrived["model"](x).backward()
    assert arrived["model"][1].bias.grad == 5
    assert arrived["lazy"].weight.dtype == torch.float64
    assert arrived["module"] is torch.backends.cudnn


def test_a_loader_leaves_its_running_workers_behind():
    loader = DataLoader(range(3), num_workers=1, persistent_workers=True)
    batches = list(loader)
    assert list(round_trip(loader=loader)["loader"]) == batches


def test_what_cannot_be_sent_is_named(tmp_path):
    lock, model = threading.Lock(), nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    model[1].owner, model[1].guard = [model], lock
    with pytest.raises(SetupError, match=r"^model\.1\.guard \(of type lock\) cannot be sent"):
        round_trip(model=model)
    with pytest.raises(SetupError, match=r"^step's variable lock "):
        round_trip(step=lambda: lock)
    with pytest.raises(SetupError, match=r"^train \(of type generator\)"):
        round_trip(train=(x for x in "ab"))
    with open(tmp_path / "log", "w") as file, pytest.raises(SetupError, match=r"^val\.dataset\[1\]\['log'\] "):
        round_trip(val=DataLoader([{}, {"log": file}]))


def test_deep_nesting_is_refused():
    nested = []
    for _ in range(100_000):
        nested = [nested]
    with pytest.raises(SetupError, match="nested too deeply"):
        round_trip(nested=nested)
