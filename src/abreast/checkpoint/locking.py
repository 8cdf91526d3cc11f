"""File locks that are released when their process dies: flock, or LockFileEx on Windows.

filelock locks a descriptor that is opened here. Its `FileLock` opens the file itself and, depending on its version,
truncates it, unlinks it, or falls back to a marker file that outlives a killed job.
"""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

from abreast.errors import CheckpointError
from abreast.storage.claims import in_use

HOLDER_OFFSET = 1 if os.name == "nt" else 0  # Windows locks the first byte, and then nobody else may read it
HOLDER_BYTES = 200
LOCK_PATIENCE = "ABREAST_LOCK_PATIENCE"
"""Set by `abreast run`: the seconds to wait for the run_dir, since a lost node may still be saving."""

_held: set[FileIO] = set()


def _close_in_child() -> None:
    # A forked loader worker shares its parent's locks, and would keep them after the parent was killed.
    while _held:
        _held.pop().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)


@contextmanager
def locked(path: Path, timeout: float = 0.0) -> Iterator[bool]:
    """Holds the file's lock, waiting up to `timeout` seconds for it. The file stays: removing it would be a race.

    On a file system without locks it goes on unlocked, and gives False.
    """
    from filelock import unlock_descriptor  # slow to import, and only a run_dir needs it

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = FileIO(path, "r+", opener=lambda name, flags: os.open(name, flags | os.O_CREAT, 0o666))
    except OSError as error:
        raise CheckpointError(f"Cannot use {path.parent} as a run_dir: {error}. Choose a writable folder.") from error
    _held.add(file)
    try:
        held = False
        with suppress(OSError):
            _acquire(file, path, time.monotonic() + timeout)
            held = True
        yield held
    finally:
        if file in _held:
            with suppress(OSError):
                unlock_descriptor(file.fileno())
            _held.remove(file)
            with suppress(OSError):  # a network file system reports a failed write only now
                file.close()


def _acquire(file: FileIO, path: Path, deadline: float) -> None:
    from filelock import lock_descriptor

    file.seek(HOLDER_OFFSET)
    while not lock_descriptor(file.fileno(), blocking=False):
        if time.monotonic() >= deadline:
            holder = ""
            with suppress(OSError):  # on an SMB share a lock also keeps readers out
                holder = file.read(HOLDER_BYTES).decode(errors="replace").strip("\0 ")
            raise in_use(path.parent, holder)
        time.sleep(0.05)
    with suppress(OSError):  # only for the message above, and the disk may be full
        file.write(f"process {os.getpid()} on {socket.gethostname()}".ljust(HOLDER_BYTES).encode())
