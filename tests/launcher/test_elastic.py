"""`abreast run --nodes MIN:MAX` on hosts that come and go."""

import contextlib
import itertools
import os
import signal

import pytest

from abreast.launcher.membership import Node, Round, has_quorum
from tests.launcher import elastic_job, jobs
from tests.launcher.elastic_job import notes
from tests.launcher.network import Network, kill, said
from tests.support.backends import require
from tests.support.processes import is_alive, wait_for, write_script


@pytest.fixture
def network(tmp_path):
    require("netns")
    with contextlib.ExitStack() as stack:
        yield Network(stack, 3, tmp_path)


@pytest.mark.backend
@pytest.mark.timeout(900)
def test_a_run_outlives_each_way_to_lose_a_node_and_ends_with_the_plain_loops_weights(network, tmp_path):
    def start(number):
        return network.start(number, "--nodes", "1:3", elastic_job.__file__)

    def started(count, job):
        job.wait_for(lambda: len(notes(tmp_path / "starts")) == count, 200)

    first, second, third = map(start, range(3))
    started(1, first)
    kill(third)
    started(2, first)
    network.cut(1)
    started(3, first)
    second.wait_for(lambda: "must not train" in said(second)[-1])
    network.mend(1)
    started(4, first)
    os.kill(first.pid, signal.SIGTERM)
    assert first.finish(check=False).returncode == 143
    started(5, second)
    back = start(0)
    second.wait_for(lambda: "node 0 joined" in said(second)[-1])
    (tmp_path / "finish").touch()
    for job in (second, back):
        job.finish(200)

    starts = notes(tmp_path / "starts")
    assert [start["nodes"] for start in starts[:5]] == [[0, 1, 2], [0, 1], [0], [0, 1], [1]]
    # After a loss the step under way is done again. For a node that joins or leaves it is finished and saved.
    assert [start["from"] for start in starts[:5]] == [0, 2, 4, 7, 10]
    assert notes(tmp_path / "steps") == list(range(1, jobs.STEPS + 1))  # none is repeated
    jobs.assert_plain_result(tmp_path, callers=2)
    assert "Traceback" not in first.output()[1] + second.output()[1]
    assert said(first) == [
        "abreast run: node 2 is lost (its `abreast run` has ended). Going on with 2 ranks on 2 nodes.",
        "abreast run: node 1 is lost (it does not answer). Going on with 1 rank on 1 node.",
        "abreast run: node 1 joined. Going on with 2 ranks on 2 nodes.",
    ]
    assert said(second)[-2:] == [
        "node 0 left on SIGTERM. Going on with 1 rank on 1 node.",
        "node 0 joined. Going on with 2 ranks on 2 nodes.",
    ]


# It stands for any script, and spares the tests an import of torch in each rank.
SCRIPT = """
import json, os, time
with open(f"starts-{os.environ['NODE']}", "a") as file:
    print(json.dumps([*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE")), os.getpid()]), file=file)
while not os.path.exists("finish"):
    time.sleep(0.01)
"""


def places(folder, node):
    """The rank and the size of each of a node's starts."""
    return [(rank, size) for rank, size, _ in notes(folder / f"starts-{node}")]


@pytest.mark.backend
def test_the_majority_goes_on_without_a_silent_node_0_which_stays_idle_and_returns_last(network, tmp_path):
    script = write_script(tmp_path, SCRIPT)
    nodes = [network.start(number, "--nodes", "1:3", script) for number in range(3)]
    nodes[0].wait_for(lambda: all(places(tmp_path, number) for number in range(3)))
    network.cut(0)
    nodes[1].wait_for(lambda: all(len(places(tmp_path, number)) == 2 for number in (1, 2)))
    nodes[0].wait_for(lambda: said(nodes[0]))
    assert "must not train, since node 1, node 2 may have gone on" in said(nodes[0])[0]
    assert not is_alive(notes(tmp_path / "starts-0")[0][2])
    network.mend(0)
    nodes[0].wait_for(lambda: [len(places(tmp_path, number)) for number in range(3)] == [2, 3, 3])
    (tmp_path / "finish").touch()
    for node in nodes:
        node.finish()
    assert places(tmp_path, 0) == [(0, 3), (2, 3)]
    assert places(tmp_path, 1) == [(1, 3), (0, 2), (0, 3)]


def test_no_cut_leaves_both_sides_a_quorum_and_any_one_node_can_be_lost():
    for count in range(2, 6):
        ids = [str(number) for number in range(count)]
        round_ = Round("", 0, [Node(each, None, "", 0, 1) for each in ids])
        # Each node is on the left, on the right, or has ended, of which either side or both may know.
        for fates in itertools.product(["L", "R", "l", "r", "lr"], repeat=count):
            left, right, *ended = ([i for i, fate in zip(ids, fates, strict=True) if f in fate] for f in "LRlr")
            if left and right:
                assert not (has_quorum(round_, left, ended[0]) and has_quorum(round_, right, ended[1])), fates
        for lost in ids:
            rest = set(ids) - {lost}
            assert has_quorum(round_, rest, {lost})
            assert has_quorum(round_, rest, ()) == ((count, lost) != (2, "0"))
