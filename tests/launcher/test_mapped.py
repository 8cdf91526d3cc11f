"""Memory that a file backs is mapped again and not copied, and shared memory is still shared with loader workers."""

import contextlib
import os
import signal
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import abreast
from abreast.callbacks import Callback
from abreast.errors import AbreastWarning
from abreast.launcher import serialization
from tests.reference import assert_same_weights, loss_of, make_data, make_loader, make_model, make_sgd, plain_loop

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
    pytest.mark.filterwarnings("ignore:The given NumPy array is not writable"),
]

VALUES = np.arange(200 * 300, dtype=np.float64).reshape(200, 300)
VIEWS = {
    "whole": lambda a: a,
    "rows": lambda a: a[50:-1],
    "strided": lambda a: a[3::2, ::7],
    "backwards": lambda a: a[::-1, 200:5:-3],
    "transposed": lambda a: a[1:].T,
    "another dtype": lambda a: a[1:].view(np.int32),
    "plain array": lambda a: np.asarray(a)[10:],
    "broadcast": lambda a: np.broadcast_to(a[7], (500, 300)),
    "tensor": lambda a: torch.from_numpy(a[1:, ::2]),
    "array of a tensor": lambda a: torch.from_numpy(a)[5:].numpy(),
}


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "some values.npy", VALUES)
    return tmp_path / "some values.npy"


def opened(payload):
    return serialization.deserialize(payload.manifest, payload.fds())[0]


def bytes_in(payload):
    return sum(512 * os.fstat(fd).st_blocks for fd in payload.fds())


def sent(value, shared=("data",)):
    """What arrives, and whether its bytes were copied."""
    with contextlib.closing(serialization.serialize({"data": value}, shared=shared)) as payload:
        return opened(payload)["data"], bytes_in(payload) > 0 and os.fstat(payload.fds()[bool(shared)]).st_size > 2000


@pytest.mark.parametrize("shared", [(), ("data",)])
@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_every_view_of_a_memmap_is_mapped_again(path, mode, shared):
    for name, view in VIEWS.items():
        given = view(np.load(path, mmap_mode=mode))
        with contextlib.closing(serialization.serialize({"data": given}, shared=shared)) as payload:
            arrived = opened(payload)["data"]
            assert bytes_in(payload) <= 4096, name
        assert type(arrived) is type(given), name
        assert np.array_equal(arrived, view(VALUES)), name
        if isinstance(given, np.ndarray):
            assert arrived.strides == given.strides, name
        if isinstance(given, np.memmap):
            assert (arrived.filename, arrived.mode, arrived.flags.writeable) == (given.filename, mode, mode != "r")


def test_a_slice_can_be_sent_on_and_back(path):
    arrived, _ = sent(np.load(path, mmap_mode="r")[50:])
    with contextlib.closing(serialization.serialize({"result": arrived}, known=[])) as reply:
        assert np.array_equal(opened(reply)["result"], VALUES[50:])


def test_tensors_that_torch_maps_are_mapped_again(tmp_path):
    expected = {"x": torch.tensor(VALUES), "y": torch.arange(5000)}
    torch.save(expected, tmp_path / "data.pt")
    arrived, copied = sent(torch.load(tmp_path / "data.pt", mmap=True))
    torch.testing.assert_close(arrived, expected, rtol=0, atol=0)
    assert not copied
    VALUES.tofile(tmp_path / "raw")
    for shared in (False, True):
        arrived, copied = sent(torch.from_file(str(tmp_path / "raw"), shared, VALUES.size, dtype=torch.float64))
        assert np.array_equal(arrived, VALUES.ravel()) and not copied


def test_changes_to_a_copy_on_write_map_arrive_and_stay_out_of_the_file(path):
    given, expected = np.load(path, mmap_mode="c"), VALUES.copy()
    given[151, 14] = expected[151, 14] = -1
    for name, view in VIEWS.items():
        arrived, _ = sent(view(given))
        assert type(arrived) is type(view(given)) and np.array_equal(arrived, view(expected)), name
    (untouched, alias), copied = sent([given[:100], given[:50]])
    untouched[0] = -2
    assert not copied and (alias[0] == -2).all()
    assert np.array_equal(np.load(path), VALUES)


def test_writes_reach_the_file_but_not_those_to_weights(path):
    given = np.load(path, mmap_mode="r+")
    sent(given[1:])[0][0] = -1
    sent(torch.from_numpy(given[2:]))[0][0] = -2
    sent(torch.from_numpy(given[3:]), shared=())[0][0] = -3
    assert np.load(path)[:4, 0].tolist() == [0, -1, -2, 900]


@pytest.mark.parametrize("when", ["before the call", "during it"])
@pytest.mark.parametrize("replaced", [False, True])
def test_a_file_that_is_gone_still_gives_the_callers_values(path, when, replaced):
    def remove():
        path.unlink()
        if replaced:
            np.save(path, -VALUES)

    given = np.load(path, mmap_mode="r")
    if when == "before the call":
        remove()
    with contextlib.closing(serialization.serialize({name: view(given) for name, view in VIEWS.items()})) as payload:
        if when == "during it":
            remove()
        for name, arrived in opened(payload).items():
            assert np.array_equal(arrived, VIEWS[name](VALUES)), name


def test_a_map_that_pickling_itself_replaces_is_not_taken_for_the_old_one(path, tmp_path):
    np.save(tmp_path / "other.npy", -VALUES)
    held = [np.load(path, mmap_mode="r")]

    class Reopens:
        def __reduce__(self):
            held.clear()
            return np.asarray, (np.load(tmp_path / "other.npy", mmap_mode="r")[1:],)

    (_, arrived), _ = sent([torch.from_numpy(np.ones(3)), Reopens()])
    assert np.array_equal(arrived, -VALUES[1:])


class Scaled(Dataset):
    """One factor is small and one is large, since they are shared in different ways."""

    def __init__(self):
        self.data = make_data()
        self.factors = [torch.ones(size, dtype=torch.float64).share_memory_() for size in (1, 200_000)]

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        x, y = self.data[index]
        return x * self.factors[0] / self.factors[1][-1], y

    def grow(self):
        self.factors[0] += 1
        self.factors[1] += 0.25


def test_persistent_loader_workers_see_a_shared_tensor_change_once_per_epoch():
    class Grow(Callback):
        def on_epoch_start(self, run):
            assert data.factors[0].is_shared()
            data.grow()

    data, model = Scaled(), make_model().share_memory()
    trainer = abreast.Trainer(model, make_sgd(model), loss_of, devices=["cpu"] * 2, callbacks=[Grow()], progress=False)
    trainer.fit(DataLoader(data, 8, num_workers=1, persistent_workers=True), epochs=3)
    data, expected = Scaled(), make_model()
    optimizer = make_sgd(expected)
    for _ in range(3):
        data.grow()
        plain_loop(expected, optimizer, DataLoader(data, 8))
    assert_same_weights(model, expected)


def test_a_payload_frees_its_large_tensors_and_writes_them_again():
    large, changing = torch.randn(1 << 20), torch.zeros(1 << 18)
    parts = {"model": [torch.ones(3), large, torch.ones(5)], "stateful": changing, "options": (options := [1])}
    with contextlib.closing(serialization.serialize(parts)) as payload:
        for _ in range(2):
            payload.release()
            assert bytes_in(payload) < large.nbytes / 10
            options.append(2)
            payload.refill()
            arrived = opened(payload)
            torch.testing.assert_close(arrived["model"], parts["model"], rtol=0, atol=0)
            assert arrived["options"] == [1]
        payload.release()
        changing[-1] = 1
        with pytest.warns(AbreastWarning, match="^Tensors of stateful were changed"):
            payload.refill()
        payload.release()
        large.copy_(large.roll(2))  # a plain sum of its words stays the same
        with pytest.warns(AbreastWarning, match="^Tensors of model were changed"):
            payload.refill()


def test_a_restart_before_the_first_checkpoint_has_the_first_weights(tmp_path):
    def step(model, batch):
        if abreast.world().rank == 1 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return loss_of(model, batch)

    def build():
        torch.manual_seed(0)
        return make_model(torch.nn.Linear(8, 2000), torch.nn.Tanh(), torch.nn.Linear(2000, 8))

    model, expected = build(), build()
    options = {"devices": ["cpu"] * 2, "run_dir": tmp_path / "run", "restarts": 1, "progress": False}
    with pytest.warns(AbreastWarning, match="Restart 1 of 1"):
        abreast.Trainer(model, make_sgd(model, lr=0.01), step, **options).fit(make_loader())
    plain_loop(expected, make_sgd(expected, lr=0.01), make_loader())
    assert_same_weights(model, expected)
