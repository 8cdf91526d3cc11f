import pytest

from abreast import comm
from abreast.comm import conformance
from abreast.comm.transport import Transport
from abreast.errors import CollectiveError
from tests.comm.ranks import error_of, launch


class Minimal(Transport):
    """The least that somebody's own transport must have."""

    def __init__(self, inner):
        super().__init__(inner.rank, inner.size)
        self.inner = inner

    def all_gather(self, flat):
        return self.inner.all_gather(flat)

    def split(self, groups):
        return type(self)(self.inner.split(groups))


class ForgetsToReduce(Minimal):
    def all_reduce(self, flat, op):
        return flat.clone()


class AlwaysSendsRankZero(Minimal):
    def broadcast(self, flat, src):
        return super().broadcast(flat, 0)


class OverwritesItsInput(Minimal):
    def all_reduce(self, flat, op):
        return flat.copy_(super().all_reduce(flat, op))


class LosesTheEndOfLargeTensorsOnOneRank(Minimal):
    def all_to_all(self, flat):
        rows = super().all_to_all(flat)
        if self.rank == 1:
            rows[:, 100_000:] = 0
        return rows


def test_a_transport_of_two_methods_passes():
    assert min(launch(lambda world: comm.World(Minimal(world.transport)).self_test(), transport="threads")) > 200


@pytest.mark.parametrize(
    ("broken", "named"),
    [
        (ForgetsToReduce, "all_reduce of torch.float32"),
        (AlwaysSendsRankZero, "broadcast of torch.float32"),
        (OverwritesItsInput, "left its input alone"),
        (LosesTheEndOfLargeTensorsOnOneRank, "rank 1: 1 wrong, first all_to_all"),
    ],
)
def test_a_broken_transport_fails_on_every_rank(broken, named):
    messages = launch(lambda world: error_of(comm.World(broken(world.transport)).self_test), transport="threads")
    assert all(named in message for message in messages), messages


@pytest.mark.parametrize("parts", [(), (conformance.groups, lambda suite: None)])
def test_it_fails_if_it_checked_nothing(monkeypatch, parts):
    monkeypatch.setattr(conformance, "PARTS", parts)
    with pytest.raises(CollectiveError, match="nothing"):
        comm.alone().self_test()
