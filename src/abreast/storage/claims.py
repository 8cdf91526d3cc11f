"""A lease on a folder, which needs only files that can be written, listed and deleted.

A claim is a file `.KIND-GENERATION-TOKEN-BEAT`, which its holder replaces every few seconds by one with the next beat.
Whoever finds a claim watches the names, so no two clocks are compared: a new beat means that the holder lives, and
none for `EXPIRY` seconds that it is gone. The next holder takes a higher generation, by which one that was only
suspended learns that it must write no more.

To claim, a process writes its file and lists the folder. Of two that race, at least one sees the other and steps back.
"""

from __future__ import annotations

import json
import os
import random
import re
import socket
import sys
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from abreast.errors import CheckpointError
from abreast.storage.paths import Content, Location, names, write
from abreast.storage.remote import without_retries

RENEWAL, EXPIRY = 5.0, 30.0
_ENDED = "ended"
"""The token of a mark that stays, for a holder that wakes up after its successor has finished."""

_held: dict[str, Claim] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_held.clear)


class _File(NamedTuple):
    name: str
    generation: int
    token: str


def _files(folder: Location, kind: str) -> list[_File]:
    found = (re.fullmatch(rf"\.{kind}-([0-9]{{1,18}})-(\w+)-[0-9]+", name) for name in names(folder))
    return [_File(match[0], int(match[1]), match[2]) for match in found if match]


def in_use(folder: Location, holder: str) -> CheckpointError:
    return CheckpointError(
        f"The run_dir {folder} is in use by another job ({holder or 'unknown process'}). "
        "Wait for that job, end it, or choose another run_dir."
    )


def is_claimed(folder: Location, kind: str = "job") -> bool:
    return any(file.token != _ENDED for file in _files(folder, kind))


def drop_claims(folder: Location, kind: str) -> None:
    for file in _files(folder, kind):
        (folder / file.name).unlink(missing_ok=True)


def check_generation(folder: Location, generation: int, kind: str = "job") -> None:
    """Raises if another job has claimed the folder since the one of this generation did."""
    if any(file.generation > generation for file in _files(folder, kind)):
        raise CheckpointError(
            f"Another job has taken over the run_dir {folder}, since this one gave no sign of life for {EXPIRY:.0f} s. "
            "This one writes nothing more there."
        )


def claim_over(path: Location) -> Claim | None:
    """This process's latest claim on a folder above `path`."""
    above = [
        claim for claim in list(_held.values()) if claim.kind == "job" and f"{path}".startswith(f"{claim.folder}/")
    ]
    return above[-1] if above else None


class Claim:
    """A context that holds the lease. It waits `patience` seconds for a holder that lives, and then raises."""

    def __init__(self, folder: Location, kind: str = "job", patience: float = 0.0) -> None:
        self.folder, self.kind, self._patience = folder, kind, patience
        self.generation = 0
        self.took_over = False
        """Whether an earlier claim expired. Its holder's locks may still be there."""
        self.lost: CheckpointError | None = None
        self._token, self._beat = uuid.uuid4().hex, 0
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="abreast claim", daemon=True)

    def __enter__(self) -> Claim:
        _held[self._token] = self
        try:
            self._acquire()
        except BaseException:
            del _held[self._token]
            self._release()
            raise
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        _held.pop(self._token, None)
        self._over.set()
        # A store that hangs must not hold up the end, least of all after a second signal.
        self._thread.join(1.0 if isinstance(sys.exc_info()[1], (KeyboardInterrupt, SystemExit)) else EXPIRY / 3)

    def _acquire(self) -> None:
        deadline, rounds = time.monotonic() + self._patience, 0
        while True:
            gone = self._outwait(deadline)
            began = time.monotonic()
            self.generation = 1 + max((file.generation for file in gone), default=0)
            own = self._write()
            if {file.name for file in _files(self.folder, self.kind)} <= {own, *(file.name for file in gone)}:
                break
            (self.folder / own).unlink(missing_ok=True)
            rounds += 1
            # Not the global generator, which is seeded alike on all ranks.
            time.sleep(random.SystemRandom().uniform(0, (time.monotonic() - began + 0.002) * 2 ** min(rounds, 6)))
        if self.took_over:
            write(self.folder / f".{self.kind}-{self.generation}-{_ENDED}-0", Content.of(b"{}"))
        for file in gone:
            if self.took_over or file.token != _ENDED:
                (self.folder / file.name).unlink(missing_ok=True)

    def _outwait(self, deadline: float) -> list[_File]:
        """Returns the files that are there once none is a living holder's."""
        first_seen: dict[str, float] = {}
        holders: dict[str, dict[str, Any]] = {}
        pause, listed, told = 0.01, time.monotonic(), False
        while True:
            files = _files(self.folder, self.kind)
            now = time.monotonic()
            if now - listed > EXPIRY / 2:  # while the store was away, the holder could not renew either
                first_seen = dict.fromkeys(first_seen, now)
            listed, silences, self.took_over = now, [], False
            for file in (file for file in files if file.token != _ENDED):
                renewed = file.name not in first_seen and file.token in holders
                holder = holders[file.token] = holders.get(file.token) or self._read(file)
                silence = now - first_seen.setdefault(file.name, now)
                if (alive := self._is_alive(holder, file.token)) is False:
                    continue
                if (alive or renewed) and now >= deadline:
                    raise in_use(self.folder, holder.get("who", ""))
                self.took_over = True
                silences.append((silence, holder.get("who", "unknown process")))
            if all(silence > EXPIRY for silence, _ in silences):
                return files
            if min(silences)[0] > 1.5 * RENEWAL and not told:
                text = f"abreast: {self.folder} was left by another job ({min(silences)[1]}), whose claim expires soon."
                print(text, file=sys.stderr, flush=True)
                told = True
            time.sleep(pause)
            pause = min(1.3 * pause, RENEWAL / 10)

    def _read(self, file: _File) -> dict[str, Any]:
        with suppress(OSError, ValueError, TypeError):  # it is being written, or was just renewed
            return dict(json.loads((self.folder / file.name).read_bytes()))
        return {}

    def _is_alive(self, holder: dict[str, Any], token: str) -> bool | None:
        """What this machine knows of a holder without waiting, or None."""
        if holder.get("machine") != _machine():
            return None
        with suppress(OSError):
            if isinstance(self.folder, Path) and not self.folder.samefile(holder["folder"]):
                return False  # the claim came along when the folder was copied
        try:
            process = psutil.Process(holder["process"])
            if process.pid == os.getpid():
                return token in _held
            if (status := process.status()) == psutil.STATUS_ZOMBIE:
                return False
        except psutil.NoSuchProcess:
            return False
        except psutil.Error:
            return None
        # An old claim's process may be a later one with the same number.
        return (status != psutil.STATUS_STOPPED and time.time() - holder["time"] < 2 * RENEWAL) or None

    def _write(self) -> str:
        self._beat += 1
        name, who = f".{self.kind}-{self.generation}-{self._token}-{self._beat}", f"process {os.getpid()}"
        holder = {"who": f"{who} on {socket.gethostname()}", "machine": _machine(), "process": os.getpid()}
        text = json.dumps(holder | {"time": time.time(), "folder": str(self.folder)})
        write(self.folder / name, Content.of(text.encode()), sync=False)
        return name

    def _keep(self) -> None:
        while not self._over.wait(RENEWAL):
            try:
                with without_retries():  # the next beat is the retry
                    check_generation(self.folder, self.generation, self.kind)
                    self._delete_own(but=self._write())
            except CheckpointError as error:
                self.lost = error
                break
            except OSError:
                pass
        self._release()

    def _delete_own(self, but: str = "") -> None:
        for file in _files(self.folder, self.kind):
            if file.token == self._token and file.name != but:
                (self.folder / file.name).unlink(missing_ok=True)

    def _release(self) -> None:
        with suppress(OSError), without_retries():  # it then expires
            self._delete_own()


def _machine() -> list[str]:
    """Equal only for processes that see each other. Containers may share a host's name, and hosts a name."""
    found = [socket.gethostname()]
    with suppress(OSError):
        found += [Path("/proc/sys/kernel/random/boot_id").read_text("ascii"), str(os.stat("/proc/self/ns/pid").st_ino)]
    return found
