"""Where the emergency checkpoint goes, and which rank writes it.

After a failure there are no collectives, and nobody knows who is left. So the ranks take turns on a lock, and
each writes only if it can do better than the one before. Nodes that share no file system each write their own.
"""

from __future__ import annotations

import json
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from abreast.checkpoint.folder import RunFolder
from abreast.checkpoint.values import dump_value, load_value
from abreast.launcher import attempt
from abreast.launcher.process_group import job
from abreast.storage.paths import Content, Location, each, names, put, remove_folder
from abreast.storage.remote import without_retries

GRACE = 0.2
"""The seconds that a rank waits for the others, which usually spares a second write."""
CALLED_OFF = "called-off"


@dataclass(frozen=True)
class Destination:
    """The run's folder, or without a `run_dir` a temporary one that is made only when it is needed."""

    folder: RunFolder
    temporary: bool
    token: str
    """Tells this call from earlier ones in the folder."""

    @classmethod
    def of(cls, folder: RunFolder | None) -> Destination:
        token = uuid.uuid4().hex[:12]
        return cls(folder or RunFolder(Path(tempfile.gettempdir(), f"abreast-run-{token}")), folder is None, token)

    def shared_with(self, mains: Destination) -> Destination:
        """Rank 0's, so that all ranks hold one election. A temporary folder must be known to a worker's caller."""
        return self if self.temporary and job.is_worker else mains

    def election(self, rank: int, size: int) -> Election:
        if self.temporary and isinstance(self.folder.path, Path):
            self.folder.path.mkdir(mode=0o700, exist_ok=True)
        return Election(self.folder, self.folder.emergency / self.token / str(attempt()), rank, size)

    def describe(self) -> str:
        """After a failure: what the folder holds, or nothing if no step was at stake."""
        with suppress(OSError), without_retries():  # the failure itself matters more
            return self._describe()
        return ""

    def _describe(self) -> str:
        if not (attempts := names(self.folder.emergency / self.token)):
            return ""
        found = names(last := self.folder.emergency / self.token / max(attempts, key=int))
        if CALLED_OFF in found:
            self.discard()
            return ""
        reasons = [last / name for name in found if name.startswith("refused-") and "saved" not in found]
        steps = self.folder.steps()
        text = f"The last finished step could not be saved: {reasons[0].read_bytes().decode()}. " if reasons else ""
        if not steps:
            if self.temporary:
                self.discard()
            return text.strip()
        how = f"run_dir={str(self.folder.path)!r} and resume=True" if self.temporary else "resume=True"
        return f"{text}Step {max(steps)} is saved in {steps[max(steps)]}. To go on from there, train with {how}."

    def discard(self) -> None:
        with suppress(OSError), without_retries():
            remove_folder(self.folder.path if self.temporary else self.folder.emergency)


class Saved(NamedTuple):
    merit: list[int]
    """The step and the epoch, and then whatever else makes one rank's state better than another's."""
    offers: int
    """How many ranks' metrics it holds."""


class Election:
    def __init__(self, folder: RunFolder, path: Location, rank: int, size: int) -> None:
        self._folder, self._path, self._rank, self._size = folder, path, rank, size
        if isinstance(path, Path):
            path.mkdir(parents=True, exist_ok=True)

    def refuse(self, reason: str) -> None:
        self._post(f"refused-{self._rank}", reason.encode(errors="backslashreplace"))

    def call_off(self) -> None:
        """This rank is about to leave a run that is not to be resumed."""
        self._post(CALLED_OFF, b"")

    @property
    def is_called_off(self) -> bool:
        return CALLED_OFF in names(self._path)

    def offer(self, step: int, epoch: int, metrics: dict[str, Any]) -> None:
        """Leaves this rank's share of the epoch's metrics for whoever writes that step."""
        self._post(f"metrics-{step}-{epoch}-{self._rank}", dump_value(metrics))

    def offers(self, step: int, epoch: int) -> list[Location]:
        found = (self._path / name for name in names(self._path) if name.startswith(f"metrics-{step}-{epoch}-"))
        return sorted(found, key=lambda path: int(path.name.rpartition("-")[2]))

    def shares(self, offers: list[Location]) -> list[dict[str, Any]]:
        return each(lambda path: load_value(path.read_bytes()), offers)

    def wait_for_offers(self, step: int, epoch: int) -> None:
        deadline = time.monotonic() + GRACE
        while len(self.offers(step, epoch)) < self._size and time.monotonic() < deadline:
            time.sleep(0.005)

    @contextmanager
    def turn(self, timeout: float) -> Iterator[Saved | None]:
        """Gives what another rank has saved, if one has."""
        with self._folder.exclusive(self._path, "turn", timeout):
            saved = None
            with suppress(FileNotFoundError):
                saved = Saved(*json.loads((self._path / "saved").read_bytes()))
            yield saved

    def record(self, merit: list[int], offers: int) -> None:
        self._post("saved", json.dumps(Saved(merit, offers)).encode())

    def _post(self, name: str, data: bytes) -> None:
        put(self._path / name, Content.of(data))
