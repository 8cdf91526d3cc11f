import random

import numpy as np
import pytest
import torch

from abreast.rng import own_generators_seeded, preserved, seed_all
from tests.data.support import draws


def after(*path):
    seed_all(*path)
    return draws()


def test_a_position_decides_all_three_streams():
    assert after(3, 1, 2) == after(np.int64(3), 1, 2)


def test_no_stream_repeats_between_positions_or_between_libraries():
    paths = [(seed, step, piece) for seed in (0, 1, 2**64 - 1, -1) for step in range(30) for piece in range(12)]
    values = [value for path in [*paths, (0,), (0, 0)] for value in after(*path)]
    assert len(set(values)) == len(values)
    assert np.abs(np.corrcoef(np.reshape(values, (-1, 3)).T) - np.eye(3)).max() < 0.1


@pytest.fixture(params=[np.random.MT19937, np.random.PCG64])
def numpys_kind(request):
    before = np.random.get_bit_generator()
    np.random.set_bit_generator(request.param())
    yield
    np.random.set_bit_generator(before)


@pytest.mark.parametrize("gaussians", [0, 1, 2, 701])  # after an odd number, one is cached
def test_the_callers_generators_survive_an_error(gaussians, numpys_kind):
    def begin():
        seed_all(5)
        return [(random.gauss(0, 1), np.random.randn(), torch.randn(())) for _ in range(gaussians)]

    def go_on():
        return random.gauss(0, 1), np.random.randn(), torch.randn(()).item(), draws()

    begin()
    expected = go_on()
    begin()
    with pytest.raises(KeyError), preserved():
        assert go_on() == expected
        seed_all(6), go_on()
        raise KeyError
    assert go_on() == expected


@pytest.mark.parametrize("readable", [True, False])
@pytest.mark.parametrize("gaussians", [0, 1, 2])
def test_numpys_state_is_restored_word_for_word_whether_or_not_its_layout_is_known(gaussians, readable, monkeypatch):
    if not readable:
        monkeypatch.setattr("abreast.rng._can_read_mt19937", lambda: False)
    np.random.seed(1)
    np.random.randn(gaussians)
    before = np.random.get_state()
    with preserved():
        seed_all(2), np.random.randn()
    np.testing.assert_equal(np.random.get_state(), before)


class Holder:
    def __init__(self, seed):
        self.generators = self.a, self.b, self.c, self.d = (
            torch.Generator().manual_seed(seed),
            random.Random(seed),
            np.random.RandomState(seed),
            np.random.default_rng(seed),
        )

    def draw(self):
        return torch.rand((), generator=self.a).item(), self.b.random(), self.c.random(), self.d.random()


def test_own_generators_follow_the_path_and_are_put_back():
    def seeded(holder, epoch):
        with own_generators_seeded([holder], 0, epoch):
            return holder.draw()

    holder = Holder(1)
    assert seeded(holder, 0) == seeded(Holder(2), 0)
    assert not set(seeded(holder, 0)) & set(seeded(holder, 1))
    assert holder.draw() == Holder(1).draw()
