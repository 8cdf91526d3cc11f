import json

import pytest

from abreast import comm
from abreast.cli import bench, main
from abreast.comm.transport import Alone
from abreast.errors import CollectiveError


def test_every_collective_and_transport_is_measured_at_each_size(capsys):
    assert main(["bench", "--devices", "2", "--sizes", "12", "2K", "--repeats", "4", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    rows = {(row["collective"], row["transport"], row["bytes"]): row for row in report["results"]}
    assert report["ranks"] == 2
    assert set(rows) == {("all_reduce", "raw gloo", 12), ("all_reduce", "raw gloo", 2048)} | {
        (name, transport, size)
        for name in bench.COLLECTIVES
        for transport in ("shm", "gloo", "threads")
        for size in ([0] if name == "barrier" else [12, 2048])
    }
    assert all(0 < row["p50_us"] <= row["p90_us"] <= row["p99_us"] and row["repeats"] == 4 for row in rows.values())
    row = rows["reduce_scatter", "shm", 2048]
    assert row["bus_gb_per_s"] == pytest.approx(1024 / row["p50_us"] / 1000)


def test_the_table_has_a_row_for_each_size(capsys):
    words = ["--devices", "3", "--transports", "threads", "--collectives", "broadcast", "--sizes", "1MiB", "8"]
    assert main(["bench", *words, "--repeats", "2"]) == 0
    title, header, *rows = capsys.readouterr().out.splitlines()
    assert title.startswith("3 ranks") and "p99" in header
    assert [row.split()[:4] for row in rows] == [
        ["broadcast", "threads", "8", "B"],
        ["broadcast", "threads", "1", "MiB"],
    ]


def test_wrong_values_are_an_error():
    class Garbling(Alone):
        def broadcast(self, flat, src):
            return flat + 1

    with comm.using(comm.World(Garbling())), pytest.raises(CollectiveError, match="broadcast of 64 bytes"):
        bench.measure(False, ["broadcast"], [64], 2)


@pytest.mark.parametrize("words", ["--sizes 0", "--sizes 7", "--sizes 2G", "--sizes big", "--repeats 0"])
def test_bad_options_are_refused(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *words.split()])
    assert repr(words.split()[1]) in capsys.readouterr().err


@pytest.mark.parametrize("words", ["--devices 0", "--devices abacus", "--transports raw --collectives barrier"])
def test_what_cannot_be_measured_is_refused(words, capsys):
    assert main(["bench", *words.split()]) == 2
    assert capsys.readouterr().err.startswith("abreast bench: ")


def test_one_rank_is_measured_once(capsys):
    assert main(["bench", "--devices", "1", "--collectives", "barrier", "--repeats", "2", "--json"]) == 0
    assert [row["transport"] for row in json.loads(capsys.readouterr().out)["results"]] == ["local"]
