"""The processes that `abreast run` starts on one node for one round: starting, watching and ending them."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

import psutil

from abreast.launcher import agent_link
from abreast.launcher.membership import ON_BROKEN_COLLECTIVE, Exit
from abreast.launcher.signals import CAUGHT
from abreast.launcher.source_digests import Sources

WINDOWS = os.name == "nt"
IDLE_SECONDS = 30.0
"""After a failure, a rank that has neither computed nor saved for this long is stuck."""
BUSY_SHARE = 0.03
"""Of one core. The threads of a rank that only waits use less."""
SAVE_SECONDS = 1800.0
"""The least that a save is given, however short --timeout is."""

# Reads lines of pids until we are gone, and then kills the process groups on the last one and removes a folder.
_REAPER = """
import contextlib, os, shutil, sys
for pid in ("\\n" + sys.stdin.read()).splitlines()[-1].split():
    with contextlib.suppress(OSError):
        os.killpg(int(pid), 9)
shutil.rmtree(sys.argv[1], ignore_errors=True)
"""


class _Rank:
    def __init__(self, rank: int, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self.rank = rank
        self.process = subprocess.Popen(command, env=environment, start_new_session=not WINDOWS)
        self.killed = False
        self.saved_at = self.busy_at = self.cpu_seconds = 0.0

    def kill(self) -> None:
        self.killed = True
        with contextlib.suppress(OSError):
            if WINDOWS:  # the number becomes the exit code
                os.kill(self.process.pid, 128 + signal.SIGTERM)
            else:
                os.killpg(self.process.pid, signal.SIGKILL)

    def idle_seconds(self, now: float) -> float:
        with contextlib.suppress(psutil.Error):
            used = sum(psutil.Process(self.process.pid).cpu_times()[:2])
            if not self.busy_at or used - self.cpu_seconds > BUSY_SHARE * IDLE_SECONDS:
                self.busy_at, self.cpu_seconds = now, used
        return now - max(self.busy_at, self.saved_at)


class LocalRanks:
    def __init__(self, folder: Path, sources: Sources, reaper: IO[str] | None) -> None:
        folder.mkdir(parents=True)
        self._folder, self._sources, self._reaper = folder, sources, reaper
        self._running: list[_Rank] = []
        self._files: set[str] = set()
        self._sent: Counter[int] = Counter()
        self._asked_at: float | None = None
        self._aborted: set[str] = set()
        self.finished = 0
        """How many have reached the script's end. One that was asked to stop may exit with 0 without having."""
        self.exits: list[Exit] = []
        self.left: list[int] = []
        """Those that came to their end by themselves, perhaps too early."""
        self.resumes = False

    @property
    def running(self) -> bool:
        return bool(self._running)

    def start(self, command: Sequence[str], first: int, count: int, variables: Mapping[str, object]) -> None:
        for local, rank in enumerate(range(first, first + count)):
            own = {**variables, "RANK": rank, "ROLE_RANK": rank, "LOCAL_RANK": local, agent_link.FOLDER: self._folder}
            environment = {**os.environ, **{name: str(value) for name, value in own.items()}}
            self._running.append(_Rank(rank, command, environment))
            self._tell_reaper()

    def poll(self) -> None:
        ended = [each for each in self._running if each.process.poll() is not None]
        with contextlib.suppress(OSError):
            files = set(os.listdir(self._folder))
            for name in files - self._files:
                if name.startswith(agent_link.SOURCES):
                    self._sources.add(agent_link.read(self._folder / name) or {})
            self._files = files
        self.resumes |= agent_link.RESUMES in self._files
        for each in ended:
            self._running.remove(each)
            self._tell_reaper()
            if code := each.process.returncode:
                self.exits.append(Exit(self._blamelessness(each, code), each.rank, code))
            if f"{agent_link.LEFT}-{each.rank}" in self._files:
                self.left.append(each.rank)
            self.finished += not code and not self._sent
            if self._sent and not WINDOWS:  # what it has started must not meet the next round
                with contextlib.suppress(OSError):
                    os.killpg(each.process.pid, signal.SIGTERM)

    def _blamelessness(self, rank: _Rank, code: int) -> int:
        if rank.killed or -code in self._sent or code - 128 in self._sent:
            return 5
        if code - 128 in CAUGHT:
            return 4
        if f"{agent_link.BROKEN}-{rank.rank}" in self._files:
            return ON_BROKEN_COLLECTIVE
        return 2 if self._sent else 1 if code > 0 else 0

    def send(self, number: int, times: int = 1) -> None:
        """Passes a signal on, unless the ranks have had it so many times. A second one ends those that are stuck."""
        if self._sent[number] < times:
            self._sent[number] = times
            # On Windows the console has told each rank, and os.kill would end it before it has saved.
            for each in () if WINDOWS else self._running:
                with contextlib.suppress(OSError):
                    os.kill(each.process.pid, number)

    def ask_to_stop(self, now: float) -> None:
        """Inside `fit` the ranks finish their step and save."""
        if self._asked_at is None:
            self._asked_at = now
            agent_link.post(self._folder / agent_link.STOP)
            if WINDOWS and signal.SIGINT not in self._sent:
                self.kill()
            if not self._sent:
                self.send(signal.SIGTERM)

    def abort(self, reason: str, lost_hosts: Collection[str] | None = None) -> None:
        """Makes the ranks fail out of their collectives."""
        name = agent_link.FAILED if lost_hosts is None else agent_link.LOST
        if name not in self._aborted:
            self._aborted.add(name)
            note = reason if lost_hosts is None else {"reason": reason, "hosts": list(lost_hosts)}
            agent_link.post(self._folder / name, note)

    def kill_stuck(self, now: float, timeout: float) -> list[int]:
        """Kills the ranks that were asked to stop and never will, and returns them."""
        stuck = []
        for each in self._running:
            if self._asked_at is None or each.killed:
                continue
            if f"{agent_link.SAVING}-{each.rank}" in self._files:
                each.saved_at = now
            idle = bool(self._aborted) and each.idle_seconds(now) > IDLE_SECONDS
            late = now - max(self._asked_at, each.saved_at) > max(timeout, IDLE_SECONDS)
            if idle or late or now - self._asked_at > max(timeout, SAVE_SECONDS):
                each.kill()
                stuck.append(each.rank)
        return stuck

    def kill(self) -> None:
        for each in self._running:
            each.kill()

    def close(self) -> None:
        self.kill()
        for each in self._running:
            each.process.wait()

    def _tell_reaper(self) -> None:
        if self._reaper is not None:
            with contextlib.suppress(OSError):
                print(*(each.process.pid for each in self._running), file=self._reaper, flush=True)


@contextlib.contextmanager
def reaper(folder: str) -> Iterator[IO[str] | None]:
    """A pipe to a small process that ends the ranks if this one is killed."""
    if os.name != "posix":
        yield None
        return
    command, quiet = [sys.executable, "-IS", "-c", _REAPER, folder], subprocess.DEVNULL
    with (
        contextlib.suppress(BrokenPipeError),  # a SIGTERM to all of the node's processes has ended it
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, text=True, start_new_session=True
        ) as process,
    ):
        try:
            yield process.stdin
        finally:
            process.kill()
