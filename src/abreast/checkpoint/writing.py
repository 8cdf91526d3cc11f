"""Writes checkpoints in a background thread, one at a time.

Rank 0 writes an unsharded checkpoint alone. For a sharded one, every other rank writes its shard and then a receipt
file with the shard's checksum. Rank 0 waits for all receipts, writes the manifest and commits. The threads use files
instead of collectives, which would interleave with those of training.
"""

from __future__ import annotations

import json
import math
import os
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from abreast.checkpoint.disk import FileInfo, write_file
from abreast.checkpoint.encoding import EncodedSnapshot, is_sharded
from abreast.checkpoint.folder import RunFolder, step_name
from abreast.checkpoint.manifest import SHARDS, TENSORS, TREE, WEIGHTS, shard_name, write_manifest
from abreast.checkpoint.staging import CachedFile, StagingBuffer
from abreast.checkpoint.tensorfile import serialize
from abreast.checkpoint.together import together
from abreast.errors import CheckpointError

if TYPE_CHECKING:
    from abreast.comm import World

RECEIPT_SECONDS = 120.0  # how long a network file system may take to show rank 0 a file that is written

Chunks = Iterable[bytes | memoryview]


@dataclass
class Write:
    """A checkpoint that is being written, to be committed under each of `names`."""

    step: int
    names: Sequence[str]
    scratch: Path
    sharded: bool
    failure: str | None = None
    reported: bool = False
    deadline: float = math.inf  # for the receipts, once all ranks are known to be done
    cancelled: threading.Event = field(default_factory=threading.Event)
    thread: threading.Thread | None = None

    def join(self, seconds: float | None = None) -> bool:
        if self.thread is not None:
            self.thread.join(seconds)
        return self.thread is None or not self.thread.is_alive()


class Writer:
    """Saves snapshots in `folder` and keeps the last `keep`. On rank 0 it holds the writer lock until `close`."""

    def __init__(self, folder: RunFolder, world: World, *, keep: int | None = None) -> None:
        self._folder, self._world, self._keep = folder, world, keep
        self._staging = StagingBuffer(direct=world.local_size > 1)
        self._lock = ExitStack()
        self.write: Write | None = None
        if world.is_main:
            self._lock.enter_context(folder.writing())
            folder.recover()

    def rehearse(self, snapshot: Mapping[str, Any]) -> None:
        """Collective: a dry run that raises if the snapshot cannot be stored, and reserves the staging buffer."""

        def dry_run() -> None:
            tensors = EncodedSnapshot(snapshot).tensors
            if not any(map(is_sharded, tensors.values())):
                self._staging.reserve(tensors)

        together(self._world, dry_run, here=self._world.is_main)

    def start(self, snapshot: Mapping[str, Any], names: Sequence[str], *, last: bool = False, **metadata: Any) -> None:
        """Collective: copies the state and starts writing it. Call `wait` between two calls."""
        world = self._world
        encoded: EncodedSnapshot | None = None

        def prepare() -> Path:
            nonlocal encoded
            encoded = EncodedSnapshot(snapshot)
            return self._folder.scratch()

        # Only rank 0's state is saved. The other ranks encode theirs only to find their shards.
        sharded = any(map(is_sharded, snapshot["weights"].values()))
        scratch = self._folder.checkpoints / together(world, prepare, here=world.is_main or sharded)[0].name
        self.write = write = Write(snapshot["step"], names, scratch, sharded)
        if encoded is None:
            return
        files = None if sharded else self._write_directly(encoded, scratch, last)
        files = files or self._stage_files(encoded, sharded)
        metadata = {"step": snapshot["step"], "epoch": snapshot["epoch"], **metadata}
        if sharded and not self._create_shared_folder(write):
            return
        write.thread = threading.Thread(
            target=self._write_files, args=(write, files, metadata), name="checkpoint", daemon=True
        )
        write.thread.start()

    def _write_directly(self, encoded: EncodedSnapshot, scratch: Path, last: bool) -> dict[str, Chunks] | None:
        """Spares the copy in memory, where the staging buffer can do that. The `last` save is waited for anyway."""
        state = dict(encoded.tensors)
        weights = {name: state.pop(name) for name in encoded.weight_names if name in state}
        written = self._staging.write_directly(scratch, {WEIGHTS: weights, TENSORS: state}, patient=last)
        return None if written is None else {**written, TREE: _serialize_json(encoded.tree)}

    def _stage_files(self, encoded: EncodedSnapshot, sharded: bool) -> dict[str, Chunks]:
        """Copies this rank's tensors, and returns each of its files as bytes that are produced lazily."""
        main = self._world.is_main
        dtensors = {name: tensor for name, tensor in encoded.tensors.items() if is_sharded(tensor)}
        unsharded = {name: tensor for name, tensor in encoded.tensors.items() if main and name not in dtensors}
        shards: dict[str, Tensor] = {}
        offsets: dict[str, list[int]] | None = None
        if sharded:
            from abreast.checkpoint.shards import local_shards

            shards, offsets = local_shards(dtensors, self._world.size)
            offsets |= {name: [0] * tensor.dim() for name, tensor in unsharded.items()}
        elif dtensors:
            raise CheckpointError(f"Cannot save the DTensor {next(iter(dtensors))} beside a model that is not sharded.")
        state = self._staging.copy(unsharded | shards)
        weights = {name: state.pop(name) for name in [*encoded.weight_names, *shards] if name in state}
        files: dict[str, Chunks] = {shard_name(self._world.rank) if sharded else WEIGHTS: serialize(weights, offsets)}
        if main:
            files[TENSORS] = serialize(state)
            files[TREE] = _serialize_json(encoded.tree)
        return files

    def _create_shared_folder(self, write: Write) -> bool:
        """Collective: creates the folder that all ranks write to. If that fails, sets `failure` and returns False."""
        if self._world.is_main:
            try:
                (write.scratch / SHARDS).mkdir(parents=True)
            except OSError as error:
                write.failure = str(error)
        if self._world.broadcast_object(write.failure):
            return False
        seen = self._world.all_gather_object(write.scratch.is_dir())
        if not all(seen):
            raise CheckpointError(
                f"A sharded checkpoint needs a run_dir that all nodes share, but rank {seen.index(False)} does not "
                f"see what rank 0 writes in {self._folder.path}."
            )
        return True

    def _write_files(self, write: Write, files: dict[str, Chunks], metadata: dict[str, Any]) -> None:
        try:
            if not write.sharded:
                write.scratch.mkdir(parents=True, exist_ok=True)
            receipts = {
                name: data.finish(_cancellable(write, data))
                if isinstance(data, CachedFile)
                else write_file(write.scratch / name, _cancellable(write, data))
                for name, data in files.items()
            }
            if self._world.is_main:
                self._commit(write, receipts, metadata)
            else:
                receipt = write.scratch / f"receipt-{self._world.rank}"
                write_file(receipt.with_suffix(".part"), [json.dumps(receipts).encode()])
                receipt.with_suffix(".part").rename(receipt)
        except Exception as error:
            write.failure = str(error) or type(error).__name__
            with suppress(OSError):  # this also tells rank 0 to stop waiting, which a full disk cannot prevent
                self._folder.remove(write.scratch.rename(self._folder.scratch()))
            self._folder.remove(write.scratch)

    def _commit(self, write: Write, receipts: dict[str, FileInfo], metadata: dict[str, Any]) -> None:
        for rank in range(1, self._world.size if write.sharded else 1):
            receipt = write.scratch / f"receipt-{rank}"
            while receipt.name not in os.listdir(write.scratch):
                if write.cancelled.wait(0.01) or time.monotonic() > write.deadline:
                    raise CheckpointError(f"the shard of rank {rank} did not arrive")
            receipts |= json.loads(receipt.read_bytes())
            receipt.unlink()
        write_manifest(write.scratch, metadata, receipts)
        self._folder.commit(write.scratch, write.names[0])
        for name in write.names[1:]:
            self._folder.commit_copy(write.names[0], name)
        if self._keep is not None and write.names[0].startswith("step-"):
            self._folder.prune(self._keep, write.step)

    def wait(self) -> Write | None:
        """Collective: waits for the pending write, if any, and returns it with the same `failure` on all ranks."""
        write, world = self.write, self._world
        if write is None:
            return None
        failures = []
        if write.sharded:
            if not world.is_main:
                write.join()
            own = world.all_gather_object(None if world.is_main else write.failure)
            failures = [f"rank {rank}: {failure}" for rank, failure in enumerate(own) if failure]
            write.deadline = time.monotonic() + (0 if failures else RECEIPT_SECONDS)
        write.join()
        failures.append(world.broadcast_object(write.failure))
        # The first rank to fail removes the folder, so "No such file" on the others is only a consequence.
        write.failure = min(filter(None, failures), key=lambda text: "No such file" in text, default=None)
        self.write = None
        return write

    def close(self, *, at_once: bool = False) -> Write | None:
        """Finishes the pending write, or cancels it if `at_once`, and returns it. Not collective: ranks may be dead."""
        write, self.write = self.write, None
        try:
            if write is not None:
                # After a fault, the shards that rank 0 is waiting for may never come.
                if at_once or (write.sharded and not write.join(1.0)):
                    write.cancelled.set()
                write.join(1.0 if at_once else None)
        finally:
            self._lock.close()
        return write


def write_alone(folder: RunFolder, snapshot: Mapping[str, Any], *, keep: int | None, **metadata: Any) -> None:
    """Writes an unsharded snapshot now, from any rank. It makes no copy first, since memory may be what ran out."""
    encoded, scratch = EncodedSnapshot(snapshot), folder.scratch()
    state = dict(encoded.tensors)
    weights = {name: state.pop(name) for name in encoded.weight_names}
    files = {WEIGHTS: serialize(weights), TENSORS: serialize(state), TREE: _serialize_json(encoded.tree)}
    with ExitStack() as stack:
        try:
            stack.enter_context(folder.writing(0))
        except CheckpointError:  # rank 0 lives, and may be pruning
            keep = None
        stack.callback(folder.remove, scratch)
        scratch.mkdir(parents=True)
        receipts = {name: write_file(scratch / name, chunks) for name, chunks in files.items()}
        write_manifest(scratch, {"step": snapshot["step"], "epoch": snapshot["epoch"], **metadata}, receipts)
        folder.commit(scratch, step_name(snapshot["step"]))
        if keep is not None:
            folder.prune(keep, snapshot["step"])


def _serialize_json(value: object) -> Chunks:
    """A generator, so that the background thread does the work."""
    yield json.dumps(value, separators=(",", ":"), allow_nan=False).encode()


def _cancellable(write: Write, chunks: Chunks) -> Chunks:
    for chunk in chunks:
        if write.cancelled.is_set():
            raise CheckpointError("the job ended first")
        yield chunk
