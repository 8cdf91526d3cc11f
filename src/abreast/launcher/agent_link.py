"""A rank's side of `abreast run`. The agent and its ranks leave files for each other in a folder on their node.

Files work on every system, whatever has become of the network and the store.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import psutil

from abreast.comm.calls import is_saving
from abreast.errors import CollectiveError
from abreast.launcher.source_digests import imported_files, read_digests

FOLDER = "ABREAST_AGENT_FOLDER"
PERIOD = 0.2
STORE_LAST = 5.0
"""Seconds before the store's connections are reset too. That prints a C++ stack, and most ranks end sooner."""

# From the agent.
STOP = "stop"
"""The ranks have been asked to end."""
FAILED = "failed"
"""Why collectives can no longer complete."""
LOST = "lost"
"""The same when a node is lost, with the other nodes' addresses."""

# From the ranks.
SOURCES = "sources"
RESUMES = "resumes"
"""A rank has decided whether to resume, so any checkpoints are now this job's own."""
SAVING = "saving"
BROKEN = "broken"
"""The rank ended on a broken collective, so it is not the cause."""
LEFT = "left"
"""The rank came to its end unasked and without an exception. If a collective breaks, that is the cause."""


def post(path: Path, value: Any = None) -> None:
    """Writes a file whole. A full disk or a folder that has gone must not end the job."""
    with contextlib.suppress(OSError):
        draft = path.with_name(f".{uuid.uuid4().hex}")
        draft.write_text(json.dumps(value), "ascii")
        os.replace(draft, path)


def read(path: Path) -> Any:
    with contextlib.suppress(OSError):
        return json.loads(path.read_bytes())
    return None


class AgentLink:
    """Tells the agent what this rank has imported and when it saves, and calls `abort` when the agent says so."""

    def __init__(self, folder: Path, abort: Callable[[str], None]) -> None:
        self.folder, self._abort, self._rank = folder, abort, os.environ.get("RANK")
        self._modules, self._reported = 0, set[str]()
        self._outer_hook, sys.excepthook = sys.excepthook, self._print_error
        self.report_sources()
        atexit.register(self._note_leaving)
        threading.Thread(target=self._watch, name="abreast agent link", daemon=True).start()

    def report_sources(self) -> None:
        if (modules := len(sys.modules)) != self._modules:
            if new := imported_files() - self._reported:
                post(self.folder / f"{SOURCES}-{uuid.uuid4().hex}", read_digests(new))
            self._modules, self._reported = modules, self._reported | new

    def _watch(self) -> None:
        saving, lost_at, resets = self.folder / f"{SAVING}-{self._rank}", None, 0
        while True:
            time.sleep(PERIOD)
            self.report_sources()
            if not os.path.exists(self.folder / STOP):
                continue
            if lost := read(self.folder / LOST):
                self._abort(lost["reason"])
                lost_at = lost_at or time.monotonic()
                if resets == 0 or (resets == 1 and time.monotonic() > lost_at + STORE_LAST):
                    _reset_connections(lost["hosts"], None if resets else os.environ.get("MASTER_PORT"))
                    resets += 1
            elif reason := read(self.folder / FAILED):
                self._abort(reason)
            with contextlib.suppress(OSError):
                if is_saving():
                    saving.touch()
                else:
                    saving.unlink()

    def _note_leaving(self) -> None:
        if not hasattr(sys, "last_value") and not os.path.exists(self.folder / STOP):
            post(self.folder / f"{LEFT}-{self._rank}")

    def _print_error(self, kind: type[BaseException], error: BaseException, trace: Any) -> None:
        """The agent's one line says that a node is lost. A traceback from every rank would only bury it."""
        if isinstance(error, CollectiveError):
            post(self.folder / f"{BROKEN}-{self._rank}")
            if os.path.exists(self.folder / LOST):
                # Only the error can name the temporary folder in which a job without a run_dir has been saved.
                sys.stderr.writelines(f"{line}\n" for line in str(error).splitlines() if "run_dir=" in line)
                return
        self._outer_hook(kind, error, trace)


def _reset_connections(hosts: Collection[str], spared_port: str | None) -> None:
    """Does what a node without power cannot. Nothing else wakes torch's own collectives, or a request to the store."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process()
        for each in (getattr(process, "net_connections", None) or process.connections)("tcp"):
            if each.fd >= 0 and each.raddr and each.raddr.ip != each.laddr.ip and str(each.raddr.port) != spared_port:
                with contextlib.suppress(OSError), socket.fromfd(each.fd, each.family, each.type) as connection:
                    if connection.getpeername()[0].removeprefix("::ffff:") in hosts:
                        connection.shutdown(socket.SHUT_RDWR)
