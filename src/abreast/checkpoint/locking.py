"""File locks that die with their process."""

from __future__ import annotations

import fcntl
import os
import socket
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from abreast.errors import AbreastWarning, CheckpointError

_held: set[int] = set()


def _drop_in_child() -> None:
    # A forked loader worker shares its parent's locks, and would keep them after the parent was killed.
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_drop_in_child)


@contextmanager
def locked(path: Path, patience: float = 0.0) -> Iterator[None]:
    """Holds the file's lock, waiting up to `patience` seconds for it. The file stays: removing it would be a race."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise CheckpointError(f"Cannot use {path.parent} as a run_dir: {error}. Choose a writable folder.") from error
    _held.add(descriptor)
    try:
        _take(descriptor, path, time.monotonic() + patience)
        yield
    finally:
        if descriptor in _held:
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            _held.remove(descriptor)
            os.close(descriptor)


def _take(descriptor: int, path: Path, deadline: float) -> None:
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            if time.monotonic() >= deadline:
                holder = os.pread(descriptor, 200, 0).decode(errors="replace").strip() or "unknown process"
                raise CheckpointError(
                    f"The run_dir {path.parent} is in use: another job ({holder}) holds its lock. "
                    "Wait for that job, end it, or choose another run_dir."
                ) from None
            time.sleep(0.05)
        except OSError as error:
            text = f"{path.parent} cannot be locked ({error}), so nothing keeps a second job from writing there."
            warnings.warn(text, AbreastWarning, stacklevel=1)
            return
    with suppress(OSError):  # only for the message above, and the disk may be full
        os.pwrite(descriptor, f"process {os.getpid()} on {socket.gethostname()}".ljust(200).encode(), 0)
