"""Noticing that the user's code has been edited between two starts of a script by `abreast run`."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import sysconfig
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

Digests = dict[str, tuple[str, float]]
"""For each path, the hash of its content and the time at which it was written."""


def imported_files() -> set[str]:
    """The Python files that this process has imported, but for installed packages."""
    libraries = (sysconfig.get_path("stdlib") + os.sep, str(Path(__file__).parents[1]) + os.sep)
    paths = set()
    for module in sys.modules.copy().values():
        with contextlib.suppress(AttributeError):
            path = object.__getattribute__(module, "__dict__").get("__file__")  # getattr would load a lazy module
            if isinstance(path, str) and path.endswith(".py") and not path.startswith(libraries):
                paths.add(path)
    return {path for path in paths if "site-packages" not in path and "dist-packages" not in path}


def read_digests(paths: Iterable[str]) -> Digests:
    """Leaves out a file that is missing: its import fails by itself."""
    digests = {}
    for path in map(Path, paths):
        with contextlib.suppress(OSError):
            digests[os.path.abspath(path)] = hashlib.sha256(path.read_bytes()).hexdigest(), path.stat().st_mtime
    return digests


def edited(hashes: Mapping[str, str]) -> list[str]:
    return sorted(path for path, (now, _) in read_digests(hashes).items() if now != hashes[path])


class Sources:
    """The files that a node's ranks have run, as they were when first seen."""

    def __init__(self, script: str | None) -> None:
        self._began = time.time()
        self._project = os.path.join(os.path.dirname(os.path.abspath(script)) if script else os.getcwd(), "")
        self.hashes = {path: digest for path, (digest, _) in read_digests([script] if script else []).items()}
        self._recent: dict[str, str] = {}
        """Files written after the job began. The script may generate them, or they were edited before we saw them."""
        self._doubted: set[str] = set()

    def add(self, digests: Digests) -> None:
        for path, (digest, written) in digests.items():
            if path in self.hashes or path in self._recent:
                continue
            if written > self._began:
                self._recent[path] = digest
            else:
                self.hashes = {**self.hashes, path: digest}

    def new_doubts(self) -> list[str]:
        """The files that may have been edited, each once."""
        doubts = {*edited(self._recent), *(path for path in self._recent if path.startswith(self._project))}
        doubts -= self._doubted
        self._doubted |= doubts
        return sorted(doubts)
