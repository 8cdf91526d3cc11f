"""`abreast run --nodes MIN:MAX` on hosts that come and go."""

import contextlib
import itertools
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from abreast.checkpoint.locking import locked
from abreast.launcher import process_group, rendezvous
from abreast.launcher.environment import Cluster
from abreast.launcher.heartbeats import Heard, Heartbeats
from abreast.launcher.membership import Node, Round, Status, has_quorum
from abreast.launcher.roster import Roster
from tests.launcher import elastic_job
from tests.launcher.elastic_job import notes
from tests.launcher.network import Network, has_open, kill, said
from tests.reference import assert_same_weights, make_loader, make_model, make_sgd, plain_loop
from tests.support.backends import require
from tests.support.processes import is_alive, write_script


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
    with locked(lock := tmp_path / "run" / ".lock", 200):  # as a lost node does that is still saving
        first.wait_for(lambda: len(said(first)) == 2 and has_open(first, lock), 200)
        time.sleep(0.5)
    started(3, first)
    second.wait_for(lambda: "must not train" in said(second)[-1])
    network.mend(1)
    started(4, first)
    os.kill(first.pid, signal.SIGTERM)
    assert first.finish(check=False).returncode == 143
    started(5, second)
    (tmp_path / "finish").touch()
    back = start(0)
    for job in (second, back):
        job.finish(200)

    starts = notes(tmp_path / "starts")
    assert [start["nodes"] for start in starts] == [[0, 1, 2], [0, 1], [0], [0, 1], [1], [1, 0]]
    # After a loss the step under way is done again. For a node that joins or leaves it is finished and saved.
    assert [start["from"] for start in starts] == [0, 2, 4, 7, 10, 13]
    assert notes(tmp_path / "steps") == list(range(1, 21))  # none is repeated
    model = make_model()
    plain_loop(model, make_sgd(model), make_loader(), elastic_job.EPOCHS)
    for number in range(2):
        assert_same_weights(torch.load(tmp_path / f"weights-{number}.pt"), model)
    assert "Traceback" not in first.output()[1] + second.output()[1]
    assert said(first) == [
        "node 2 is lost (its `abreast run` has ended). Going on with 2 ranks on 2 nodes.",
        "node 1 is lost (it does not answer). Going on with 1 rank on 1 node.",
        "node 1 joined. Going on with 2 ranks on 2 nodes.",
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
    spare = network.start(2, "--nodes", "1:3", script)  # there is no room for it
    spare.wait_for(lambda: any("10.9.0.2" in line for line in network.sockets(2, spare)))
    (tmp_path / "finish").touch()
    for node in (*nodes, spare):
        node.finish()
    assert places(tmp_path, 0) == [(0, 3), (2, 3)]
    assert places(tmp_path, 1) == [(1, 3), (0, 2), (0, 3)]


@pytest.mark.backend
def test_edited_code_cannot_join_and_below_the_least_the_job_waits_and_fails(network, tmp_path):
    script = write_script(tmp_path, SCRIPT)
    second = network.start(1, "--nodes", "2:3", script)
    second.wait_for(lambda: network.sockets(1, second))  # so node 0's short timeout is enough
    first = network.start(0, "--nodes", "2:3", "--timeout", 4, script, last_call=0)
    first.wait_for(lambda: places(tmp_path, 0) and places(tmp_path, 1))
    script.write_text("")
    refused = network.start(2, "--nodes", "2:3", script).finish(check=False)
    assert refused.returncode == 2 and f"{script} is not what the job began with" in refused.stderr
    assert is_alive(notes(tmp_path / "starts-0")[0][2])
    kill(second)
    assert first.finish(check=False).returncode == 1
    assert "within 4 s: node 1 is lost" in said(first)[-1] and "--nodes 2:3 needs 2" in said(first)[-1]


def test_the_ranks_agree_on_a_restart_of_which_only_one_knows(monkeypatch):
    store, counts = rendezvous.local_store(), {"node 0": 0, "node 1": 2}
    monkeypatch.setattr(rendezvous, "restarts_by_launcher", lambda _: counts[threading.current_thread().name])

    def meet(rank):
        threading.current_thread().name = f"node {rank}"
        return rendezvous.barrier(store, Cluster("torchrun", "", rank, 2), 60)[1]

    with ThreadPoolExecutor(2) as pool:
        for info in list(pool.map(meet, range(2))):
            monkeypatch.setattr(process_group.job, "info", info)
            assert process_group.attempt() == 2


def test_a_refusal_ends_only_an_agent_that_was_known_before_it():
    me, node_0 = Node("me", 1, "b", 2, 1), Node("started again", 0, "a", 1, 1)
    status = Status(me, "", False, confirmed=Round("", 0, [me._replace(id="leader", host="c"), me, node_0]))
    heartbeats = Heartbeats(status, None)
    heartbeats.heard["leader"] = Heard(replace(status, node=status.confirmed.nodes[0]), 0, time.monotonic())
    roster = Roster(status, heartbeats, node_0.address)
    for delay, ended in ((-1, set()), (600, set()), (1, {node_0.id})):  # after a long silence it proves too little
        heartbeats.refused[node_0.address] = time.monotonic() + delay
        roster.listen()
        assert roster.ended == ended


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
