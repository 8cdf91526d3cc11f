"""One rank's part in writing one checkpoint, which a background thread does.

Rank 0 writes an unsharded checkpoint alone. For a sharded one, every other rank writes its shard and then a receipt
file with the shard's checksum. Rank 0 waits for all receipts and commits. The threads use files instead of collectives,
which would interleave with those of training.
"""

from __future__ import annotations

import json
import math
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from abreast.checkpoint.disk import FileInfo, write_file
from abreast.checkpoint.staging import CachedFile
from abreast.checkpoint.store import BEST
from abreast.errors import CheckpointError
from abreast.storage import paths
from abreast.storage.paths import Content, Location
from abreast.storage.remote import without_retries

Files = dict[str, Content | CachedFile]


@dataclass(eq=False)
class Write:
    """A checkpoint that is being written in `folder`, to be committed under each of `names`."""

    number: int
    names: Sequence[str]
    metadata: Mapping[str, Any]
    folder: Location
    receipts: Location | None = None
    """The folder for them, if it is sharded."""
    failure: str | None = None
    reported: bool = False
    staged: bool = False
    """Whether it reads from the staging buffer."""
    deadline: float = math.inf  # for the receipts, once all ranks are known to be done
    cancelled: threading.Event = field(default_factory=threading.Event)
    released: threading.Event = field(default_factory=threading.Event)
    """Set once the callbacks have heard of it. Until then no later one may replace or prune it."""
    thread: threading.Thread | None = None
    _fate: threading.Lock = field(default_factory=threading.Lock)

    @property
    def step(self) -> int:
        return self.metadata["step"]

    @property
    def is_best(self) -> bool:
        return BEST in self.names

    def join(self, seconds: float | None = None) -> bool:
        if self.thread is not None:
            self.thread.join(seconds)
        return self.thread is None or not self.thread.is_alive()

    def take(self) -> bool:
        """True for the first to ask: the thread that begins it, or whoever drops it."""
        return self._fate.acquire(blocking=False)

    def check_cancelled(self) -> None:
        if self.cancelled.is_set():
            raise CheckpointError("the job ended first")

    def write_files(self, files: Files) -> dict[str, FileInfo]:
        def cancellable(content: Content | CachedFile) -> Content:
            def chunks() -> Iterator[bytes | memoryview]:
                for chunk in content:
                    self.check_cancelled()
                    yield chunk

            return Content(chunks, getattr(content, "size", 0))

        return {
            name: data.finish(cancellable(data))
            if isinstance(data, CachedFile)
            else write_file(self.folder / name, cancellable(data))
            for name, data in files.items()
        }

    def post_receipt(self, rank: int, files: Mapping[str, FileInfo] | None) -> None:
        """Without `files`, it tells rank 0 to stop waiting."""
        assert self.receipts is not None
        if files is not None:
            paths.write(self.receipts / f"receipt-{rank}", Content.of(json.dumps(files).encode()))
            return
        with suppress(OSError), without_retries():
            paths.write(self.receipts / f"failed-{rank}", Content.of(b""), sync=False)

    def collect_receipts(self, ranks: int, pause: float) -> dict[str, FileInfo]:
        """The other ranks' files, once they are all written."""
        folder, waiting = self.receipts, {f"receipt-{rank}": rank for rank in range(1, ranks)}
        files: dict[str, FileInfo] = {}
        assert folder is not None

        def read(name: str) -> dict[str, FileInfo]:
            with suppress(ValueError, FileNotFoundError, PermissionError):  # it is being written
                return json.loads((folder / name).read_bytes())
            return {}

        while True:
            late, found = time.monotonic() > self.deadline, paths.names(folder)
            arrived = [name for name in found if name in waiting]
            for name, receipt in zip(arrived, paths.each(read, arrived), strict=True):
                if receipt:
                    files |= receipt
                    del waiting[name]
            if not waiting:
                return files
            if late or any(name.startswith("failed-") for name in found) or self.cancelled.wait(pause):
                raise CheckpointError(f"the shard of rank {min(waiting.values())} did not arrive")
