import pytest

from abreast.callbacks.formatting import PHASES, clock, duration, resources, shares, short
from abreast.callbacks.summary import summarise


def rank(memory=2**20, device=None, **seconds):
    return {"seconds": dict.fromkeys(PHASES, 0.0) | seconds, "host_memory": memory, "device_memory": device}


@pytest.mark.parametrize(
    ("ranks", "advice"),
    [
        ([rank(data=6, compute=4)], "loader took 60% of the time. Raise its num_workers"),
        ([rank(data=6, compute=4)] * 2, "loader took 60%"),
        ([rank(compute=4, exchange=6), rank(compute=10)], "60% of the time waiting for rank 1. Check its device"),
        ([rank(compute=3, exchange=7)] * 2 + [rank(data=7, compute=3)], "waiting for rank 2. Check its storage"),
        ([rank(compute=4, exchange=6)] * 2, "exchange between ranks took 60%"),
        ([rank(compute=7, saving=3)], "Saving took 30%"),
        ([rank(compute=3, validation=7)], "Validation took 70%"),
        ([rank(data=1, compute=8, exchange=1), rank(data=1, compute=9)], None),
        ([rank(data=0.006, compute=0.004)], None),
    ],
)
def test_advice_names_the_bottleneck_and_only_a_real_one(ranks, advice):
    given = summarise(ranks)["advice"]
    assert given is None if advice is None else advice in given


def test_the_summary_has_the_mean_split_the_greatest_memory_and_the_slowest_rank():
    summary = summarise([rank(2**30, 2**21, data=1, compute=7, exchange=2), rank(2**20, 2**22, data=1, compute=9)])
    assert shares(summary["seconds"]) == "data 10%, compute 80%, exchange 10%"
    assert resources(summary) == "peak memory of a rank: host 1.0 GiB, device 4 MiB; slowest is rank 1, by 2 s"


def test_figures_round_into_the_next_unit():
    assert [short(value) for value in (999.4, 999.6, 1.5e6)] == ["999", "1k", "1.5M"]
    assert [clock(value) for value in (0.2, 59.5, 3661)] == ["0:01", "1:00", "1:01:01"]
    assert [duration(value) for value in (0.006, 0.9999, 59.9, 3599.9)] == ["6 ms", "1 s", "1 min 0 s", "1 h 0 min"]
