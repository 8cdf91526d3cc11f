"""torchrun, mpirun and two hosts, for real."""

import contextlib
import re
import sys
import time

import pytest
import torch

from tests.launcher import jobs
from tests.launcher.jobs import TWO_BY_TWO
from tests.reference import assert_same_weights
from tests.support.backends import require
from tests.support.processes import (
    ABREAST,
    TORCHRUN,
    Job,
    host,
    is_alive,
    reserved_port,
    run,
    torchrun,
    wait_for,
    write_script,
)


@pytest.mark.backend
def test_under_torchrun_the_same_script_joins(tmp_path):
    torchrun(jobs.__file__, tmp_path, "--devices", 2)
    assert jobs.places(tmp_path) == [[0, 2, 0, 0], [1, 2, 1, 0]]
    jobs.assert_plain_result(tmp_path, callers=2)


@pytest.mark.backend
def test_under_mpirun_on_one_host_nothing_needs_setting(tmp_path):
    require("mpi", "netns")
    flags = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--mca", "oob_tcp_if_include", "lo"]
    run(["mpirun", *flags, "-n", 2, sys.executable, jobs.__file__, tmp_path], isolated=True)
    assert jobs.places(tmp_path) == [[0, 2, 0, 0], [1, 2, 1, 0]]
    jobs.assert_plain_result(tmp_path, callers=2)


@pytest.mark.backend
def test_nothing_is_left_when_torchrun_is_killed(tmp_path):
    require("netns")
    command = [*TORCHRUN, "--master-addr", "127.0.0.1", "--nproc-per-node", 2, jobs.__file__, tmp_path, "--pause-at", 6]
    with Job(command, isolated=True) as job:
        job.wait_for((tmp_path / "paused").exists)
        pids = job.descendants()
        job.process.kill()
        wait_for(lambda: not any(map(is_alive, pids)), 5)


@pytest.fixture
def hosts():
    """Two network namespaces joined by one link, 10.9.0.1 and 10.9.0.2."""
    require("netns")
    with host() as first, host() as second:
        run([*first, "ip", "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", second[2]])
        for number, inside in enumerate((first, second), 1):
            run([*inside, "sh", "-c", f"ip addr add 10.9.0.{number}/24 dev wire && ip link set wire up"])
        yield first, second


@contextlib.contextmanager
def on_both(hosts, command, env=lambda node: {}):
    with Job([*hosts[0], *command(0)], env=env(0)) as first, Job([*hosts[1], *command(1)], env=env(1)) as second:
        yield first, second


@pytest.mark.backend
def test_torchrun_on_two_hosts_that_are_kubeflows_pods(hosts, tmp_path):
    command = [*TORCHRUN, jobs.__file__, tmp_path]
    with on_both(hosts, lambda _: command, lambda node: jobs.pod(node, "10.9.0.1", 29500, 2)) as nodes:
        for node in nodes:
            node.finish(200)
    assert jobs.places(tmp_path) == TWO_BY_TWO
    jobs.assert_plain_result(tmp_path, callers=4)


@pytest.mark.backend
def test_abreast_run_on_two_hosts_restarts_both_after_a_death_on_one(hosts, tmp_path):
    flags = ["run", "--nodes", 2, "--address", "10.9.0.1:29500", "--devices", 1, "--restarts", 2]
    script = [jobs.__file__, tmp_path, "--die-at", 6, "--strategy", "ddp2", "--devices", 2]
    with on_both(hosts, lambda node: [*ABREAST, *flags, "--node-rank", node, *script]) as nodes:
        for node in nodes:
            node.finish(200)
    assert jobs.places(tmp_path) == TWO_BY_TWO
    assert [report["from"] for report in jobs.reports(tmp_path)] == [6] * 4
    jobs.assert_plain_result(tmp_path, callers=2)


@pytest.mark.backend
@pytest.mark.timeout(700)  # three jobs, one after the other
def test_a_cut_link_gives_an_error_within_the_timeout_and_then_an_exact_resume(hosts, tmp_path):
    def start(folder, *flags):
        folder.mkdir(exist_ok=True)
        meeting = {"NNODES": 2, "MASTER_ADDR": "10.9.0.1", "MASTER_PORT": 29500}
        command = [sys.executable, jobs.__file__, folder, "--devices", 2, *flags]
        return on_both(hosts, lambda _: command, lambda node: {**meeting, "NODE_RANK": node})

    def weights(folder):
        with start(folder) as nodes:
            for node in nodes:
                node.finish(200)
        assert jobs.places(folder) == TWO_BY_TWO
        jobs.assert_plain_result(folder, callers=2)
        return torch.load(next(folder.glob("weights-*")))

    cut, timeout = tmp_path / "cut", jobs.SHORT_TIMEOUT
    with start(cut, "--hurry-at", 6) as nodes:
        nodes[1].wait_for(lambda: len(list(cut.glob("waiting-*"))) == 4, 200)
        run([*hosts[1], "ip", "link", "set", "wire", "down"])
        began = time.monotonic()
        (cut / "go").touch()
        for node in nodes:
            ended = node.finish(check=False)
            assert ended.returncode == 1 and "CollectiveError" in ended.stderr
        assert time.monotonic() - began < timeout + 20
    run([*hosts[1], "ip", "link", "set", "wire", "up"])
    resumed = weights(cut)
    assert [report["from"] for report in jobs.reports(cut)] == [6] * 4
    assert_same_weights(resumed, weights(tmp_path / "unbroken"), 0)


# One node's script fails by itself: before the nodes have ever met, or after a call.
CRASHING = """
import os, sys, abreast
from tests.launcher.jobs import fit, make_trainer

trainer = make_trainer(devices=["cpu"] * 2, timeout=1800)
if sys.argv[1] == "after":
    abreast.world()
if os.environ["NODE_RANK"] == sys.argv[2]:
    open("no such data")
fit(trainer)
"""


@pytest.mark.backend
@pytest.mark.parametrize(("when", "node"), [("before", 0), ("after", 1)])
def test_a_script_that_crashes_on_one_node_ends_the_others_with_its_reason(when, node, tmp_path):
    command = [sys.executable, write_script(tmp_path, CRASHING), when, node]
    with reserved_port() as port:
        meeting = {"NNODES": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        with on_both(([], []), lambda _: command, lambda rank: {**meeting, "NODE_RANK": rank}) as nodes:
            ended = [each.finish(100, check=False) for each in nodes]
    assert [each.returncode for each in ended] == [1, 1]
    assert re.search(f"CollectiveError: node {node} .* FileNotFoundError.*no such data", ended[1 - node].stderr)
