"""Hosts as network namespaces on one bridge, and `abreast run` on them."""

import contextlib
import os
import signal
import sys

import psutil

from tests.support.processes import Job, host, run

SILENCE, IDLE = 4, 3
# `abreast run` with less patience, or each fault would take half a minute.
_MAIN = f"""
import sys
from abreast.cli import main
from abreast.launcher import elastic, heartbeats, local_ranks, roster
roster.SILENCE, elastic.SETTLE, heartbeats.RECONNECT_AFTER, local_ranks.IDLE_SECONDS = {SILENCE}, 0.5, 1, {IDLE}
elastic.LAST_CALL = float(sys.argv.pop(1))
sys.exit(main())
"""


def hurried(last_call=60):
    return [sys.executable, "-c", _MAIN, last_call, "run"]


class Network:
    """Host N is 10.9.0.(N + 1). The bridge is in a namespace of its own, so nothing leads out."""

    def __init__(self, stack: contextlib.ExitStack, count, folder):
        self.stack, self.folder = stack, folder
        self.switch, *self.hosts = [stack.enter_context(host()) for _ in range(count + 1)]
        run([*self.switch, "sh", "-c", "ip link add switch type bridge && ip link set switch up"])
        for number, inside in enumerate(self.hosts):
            pair = f"ip link add port{number} type veth peer name wire netns {inside[2]}"
            run([*self.switch, "sh", "-c", f"{pair} && ip link set port{number} master switch up"])
            run([*inside, "sh", "-c", f"ip addr add 10.9.0.{number + 1}/24 dev wire && ip link set wire up"])

    def start(self, number, *words, last_call=60):
        options = ["--node-rank", number, "--address", "10.9.0.1:29500", "--devices", 1]
        command = [*self.hosts[number], *hurried(last_call), *options, *words]
        return self.stack.enter_context(Job(command, cwd=self.folder, env={"NODE": number}))

    def sockets(self, number, job):
        """The lines of `ss` about an agent's TCP sockets."""
        lines = run([*self.hosts[number], "ss", "-Htanp"]).stdout.splitlines()
        return [line for line in lines if f"pid={job.pid}," in line]

    def cut(self, number):
        """Packets vanish: neither side sees a reset, or even its interface go down."""
        run([*self.switch, "ip", "link", "set", f"port{number}", "nomaster"])

    def mend(self, number):
        run([*self.switch, "ip", "link", "set", f"port{number}", "master", "switch"])


def kill(job):
    """Kills an agent and its ranks."""
    for pid in [job.pid, *job.descendants()]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def has_open(job, path):
    """Whether one of the agent's ranks has the file open."""
    with contextlib.suppress(psutil.Error):
        return any(file.path == str(path) for each in psutil.Process(job.pid).children() for file in each.open_files())


def said(job):
    """The agent's lines so far."""
    lines = job.output()[1].splitlines()
    return [line.removeprefix("abreast run: ") for line in lines if line.startswith("abreast run: ")]
