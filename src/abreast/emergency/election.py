"""Where the emergency checkpoint goes, and which rank writes it.

After a failure there are no collectives, and nobody knows who is left. So the ranks take turns on a file lock, and
each writes only if it can do better than the one before. Nodes that share no file system each write their own.
"""

from __future__ import annotations

import json
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from abreast.checkpoint.folder import RunFolder
from abreast.checkpoint.locking import locked
from abreast.checkpoint.values import read_value, write_value
from abreast.launcher import attempt
from abreast.launcher.process_group import job

GRACE = 0.2
"""The seconds that a rank waits for the others, which usually spares a second write."""


@dataclass(frozen=True)
class Destination:
    """The run's folder, or without a `run_dir` a temporary one that is made only when it is needed."""

    path: Path
    temporary: bool
    token: str
    """Tells this call from earlier ones in the folder."""

    @classmethod
    def of(cls, run_dir: str | os.PathLike[str] | None) -> Destination:
        token = uuid.uuid4().hex[:12]
        return cls(Path(run_dir or Path(tempfile.gettempdir(), f"abreast-run-{token}")), run_dir is None, token)

    def shared_with(self, mains: Destination) -> Destination:
        """Rank 0's, so that all ranks hold one election. A temporary folder must be known to a worker's caller."""
        return self if self.temporary and job.is_worker else mains

    def election(self, rank: int, size: int) -> Election:
        self.path.mkdir(mode=0o700 if self.temporary else 0o777, parents=True, exist_ok=True)
        return Election(RunFolder(self.path).emergency / self.token / str(attempt()), rank, size)

    def describe(self) -> str:
        """After a failure: what the folder holds, or nothing if no step was at stake."""
        folder = RunFolder(self.path)
        attempts = sorted((folder.emergency / self.token).glob("*"), key=lambda path: int(path.name))
        if not attempts:
            return ""
        reasons = [] if (attempts[-1] / "saved").exists() else sorted(attempts[-1].glob("refused-*"))
        steps = folder.steps()
        text = f"The last finished step could not be saved: {reasons[0].read_text('utf-8')}. " if reasons else ""
        if not steps:
            if self.temporary:
                self.discard()
            return text.strip()
        how = f"run_dir={str(self.path)!r} and resume=True" if self.temporary else "resume=True"
        return f"{text}Step {max(steps)} is saved in {steps[max(steps)]}. To go on from there, train with {how}."

    def discard(self) -> None:
        shutil.rmtree(self.path if self.temporary else RunFolder(self.path).emergency, ignore_errors=True)


class Saved(NamedTuple):
    merit: list[int]
    """The step and the epoch, and then whatever else makes one rank's state better than another's."""
    offers: int
    """How many ranks' metrics it holds."""


class Election:
    def __init__(self, path: Path, rank: int, size: int) -> None:
        self._path, self._rank, self._size = path, rank, size
        path.mkdir(parents=True, exist_ok=True)

    def refuse(self, reason: str) -> None:
        self._post(f"refused-{self._rank}", reason)

    def offer(self, step: int, epoch: int, metrics: dict[str, Any]) -> None:
        """Leaves this rank's share of the epoch's metrics for whoever writes that step."""
        partial = self._path / f".{self._rank}"
        write_value(partial, metrics)
        partial.rename(self._path / f"metrics-{step}-{epoch}-{self._rank}")

    def offers(self, step: int, epoch: int) -> list[Path]:
        found = self._path.glob(f"metrics-{step}-{epoch}-*")
        return sorted(found, key=lambda path: int(path.name.rpartition("-")[2]))

    def shares(self, offers: list[Path]) -> list[dict[str, Any]]:
        return [read_value(path) for path in offers]

    def wait_for_offers(self, step: int, epoch: int) -> None:
        deadline = time.monotonic() + GRACE
        while len(self.offers(step, epoch)) < self._size and time.monotonic() < deadline:
            time.sleep(0.005)

    @contextmanager
    def turn(self, timeout: float) -> Iterator[Saved | None]:
        """Gives what another rank has saved, if one has."""
        with locked(self._path / "lock", timeout, warn=False):
            saved = None
            with suppress(FileNotFoundError):
                saved = Saved(*json.loads((self._path / "saved").read_bytes()))
            yield saved

    def record(self, merit: list[int], offers: int) -> None:
        self._post("saved", json.dumps(Saved(merit, offers)))

    def _post(self, name: str, text: str) -> None:
        partial = self._path / f".{self._rank}"
        partial.write_text(text, "utf-8", "backslashreplace")
        partial.replace(self._path / name)
