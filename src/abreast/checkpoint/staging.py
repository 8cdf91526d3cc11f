"""The copy of the state from which the background thread finishes a save while training continues.

It is a buffer in memory, or else the files themselves, in the system's cache.
"""

from __future__ import annotations

import os
import tempfile
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from abreast.checkpoint.disk import FileInfo, write_file
from abreast.checkpoint.encoding import identity
from abreast.storage.paths import BLOCK, Content

ALIGNMENT = 64
MIN_DIRECT_BYTES = 64 << 20
GRACE_SECONDS, SECONDS_PER_BYTE = 0.2, 0.5e-9
"""How long a direct write may sleep. A file system that needs longer is not just filling its cache."""


class CachedFile:
    """A file whose bytes the system has taken. Iterating reads them back. Without a `path` it is a temporary one."""

    def __init__(self, path: Path | None = None) -> None:
        # It stays open, since closing a file on NFS waits for the server.
        self.file = open(path, "x+b", buffering=0) if path else tempfile.TemporaryFile(buffering=0)  # noqa: SIM115

    def __iter__(self) -> Iterator[bytes]:
        self.file.seek(0)
        while block := self.file.read(BLOCK // 8):
            yield block

    def finish(self, content: Content) -> FileInfo:
        """Syncs and closes it. Returns the size and checksum of `content`, which is its own."""
        with self.file:
            info = write_file(None, content)
            os.fsync(self.file.fileno())
            return info

    def __del__(self) -> None:
        with suppress(AttributeError, OSError):  # after a save that failed at an earlier file
            self.file.close()


def spool(content: Content) -> Content:
    """The same bytes in a temporary file, which goes when nothing refers to it."""
    cached = CachedFile()
    for chunk in content:
        rest = memoryview(chunk)
        while rest.nbytes:
            rest = rest[cached.file.write(rest) :]
    return Content(lambda: cached, content.size)


class StagingBuffer:
    """One buffer, reused by every save, since page faults in new memory cost several times as much as the copy.

    With `direct`, a large state on the CPU needs no buffer for as long as `write_directly` is quick. That is for a
    host whose memory already holds a model for each of several ranks.
    """

    def __init__(self, *, direct: bool = False) -> None:
        self._direct = direct
        self._memory = np.empty(0, np.uint8)
        self._prefault: threading.Thread | None = None

    def reserve(self, tensors: Mapping[str, Tensor]) -> None:
        """Allocates the buffer and pre-faults its pages in a thread, so that the first copy is as fast as the rest."""
        if self._goes_directly(tensors.values()):
            return
        memory = self._allocate({identity(tensor): tensor for tensor in tensors.values()}.values())
        self._prefault = threading.Thread(target=memory.fill, args=(0,), name="checkpoint memory", daemon=True)
        self._prefault.start()

    def copy(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Contiguous CPU copies, valid until the next call. Tied tensors are copied once."""
        identities = {name: identity(tensor) for name, tensor in tensors.items()}
        distinct = {identities[name]: tensor for name, tensor in tensors.items()}
        memory, copies, start = torch.from_numpy(self._allocate(distinct.values())), {}, 0
        for key, tensor in distinct.items():
            view = memory[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            copies[key] = view.copy_(tensor)
            start += _aligned_bytes(tensor)
        return {name: copies[key] for name, key in identities.items()}

    def write_directly(
        self, folder: Path, tensors: Collection[Tensor], files: Mapping[str, Content], *, patient: bool
    ) -> dict[str, CachedFile] | None:
        """Writes the `files`, which hold the `tensors`, without syncing. If it returns None, use `copy`.

        Unless `patient`, it gives up on a slow file system, for this save and all later ones.
        """
        if not self._goes_directly(tensors):
            return None
        deadline, written = _seconds_asleep() + GRACE_SECONDS, {}
        # A full disk is left for the background thread to find, which reports it.
        with suppress(OSError), ExitStack() as undo:
            for name, content in files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                undo.callback((folder / name).unlink, missing_ok=True)
                written[name] = CachedFile(folder / name)
                file = undo.enter_context(written[name].file)
                for chunk in content:
                    rest = memoryview(chunk)
                    while rest.nbytes:
                        if not patient and _seconds_asleep() > deadline:
                            self._direct = False
                            return None
                        count = file.write(rest)
                        rest, deadline = rest[count:], deadline + count * SECONDS_PER_BYTE
            undo.pop_all()
            return written
        return None

    def _goes_directly(self, tensors: Collection[Tensor]) -> bool:
        if not self._direct or not all(tensor.is_cpu and type(tensor) in (Tensor, Parameter) for tensor in tensors):
            return False
        return sum(tensor.nbytes for tensor in tensors) >= MIN_DIRECT_BYTES

    def _allocate(self, tensors: Iterable[Tensor]) -> np.ndarray:
        if self._prefault is not None:
            self._prefault.join()
        needed = sum(map(_aligned_bytes, tensors)) + ALIGNMENT
        if len(self._memory) < needed + ALIGNMENT:
            # NumPy asks for huge pages. The slack, for state that grows, takes no memory until it is touched.
            self._memory = np.empty(needed + needed // 16 + ALIGNMENT, np.uint8)
        return self._memory[-self._memory.ctypes.data % ALIGNMENT :][:needed]


def _seconds_asleep() -> float:
    """A clock that stands while this thread computes or waits for a core, so that a busy host is no slow disk."""
    queued = 0.0
    with suppress(OSError, IndexError):
        queued = int(Path("/proc/thread-self/schedstat").read_bytes().split()[1]) / 1e9
    return time.monotonic() - time.thread_time() - queued


def _aligned_bytes(tensor: Tensor) -> int:
    return -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT
