"""Uploads finished files to a bucket in the background. `Mirror` does that for a file that grows."""

from __future__ import annotations

import threading
from collections import deque
from contextlib import suppress
from pathlib import Path

from abreast.storage.mirror import PERIOD
from abreast.storage.paths import Location, copy, each
from abreast.storage.remote import is_impatient, without_retries


class Uploads:
    """Copies files from the local `folder` to the same names under `target`. They wait while the store is away."""

    def __init__(self, folder: Path, target: Location) -> None:
        self.folder, self._target = folder, target
        self._waiting: deque[str] = deque()
        self._wake, self._closing = threading.Event(), False
        self._failure: OSError | None = None
        self._thread = threading.Thread(target=self._follow, name="abreast upload", daemon=True)
        self._thread.start()

    def add(self, name: str) -> None:
        self._waiting.append(name)
        self._wake.set()

    def close(self) -> None:
        """Waits for the last upload. If that fails, the error says where the files are."""
        self._closing = True
        self._wake.set()
        self._thread.join(1.0 if is_impatient() else None)
        if self._waiting:
            cause = str(self._failure or "the job ended first").rstrip(".")
            raise OSError(f"{self._target} lacks {len(self._waiting):,} files ({cause}). They are in {self.folder}.")

    def _follow(self) -> None:
        while not self._closing:
            self._wake.wait(PERIOD)
            self._wake.clear()
            with suppress(OSError), without_retries():  # the next round is the retry
                self._upload()
        try:
            self._upload()
        except OSError as error:
            self._failure = error

    def _upload(self) -> None:
        while names := [self._waiting[place] for place in range(min(len(self._waiting), 16))]:
            each(self._send, dict.fromkeys(names))
            for _ in names:
                self._waiting.popleft()

    def _send(self, name: str) -> None:
        copy(self.folder / name, self._target / name, (self.folder / name).stat().st_size)
