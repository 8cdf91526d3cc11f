"""Starts checkpoints and follows them. They are written in the background, one at a time and in order.

On a file system a save waits for the one before. An upload may take much longer, so a save that comes meanwhile goes to
a temporary file and waits its turn there. It is dropped if enough later ones come that it would be pruned anyway.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from abreast.checkpoint.archive import Archive
from abreast.checkpoint.disk import write_file
from abreast.checkpoint.encoding import EncodedSnapshot, is_sharded
from abreast.checkpoint.folder import RunFolder
from abreast.checkpoint.layout import encode, files_of
from abreast.checkpoint.manifest import MANIFEST, TREE, step_name
from abreast.checkpoint.staging import StagingBuffer, spool
from abreast.checkpoint.store import BEST
from abreast.checkpoint.together import together
from abreast.checkpoint.write import Files, Write
from abreast.errors import CheckpointError
from abreast.storage import paths
from abreast.storage.paths import Location
from abreast.storage.remote import without_retries

if TYPE_CHECKING:
    from abreast.comm import World

RECEIPT_SECONDS = 120.0  # how long a network file system may take to show rank 0 a file that is written


class Writer:
    """Saves snapshots in `folder` and keeps the last `keep`. On rank 0 it holds the writer lock until `close`.

    With `holds`, a checkpoint stays in place until the caller has had it from `finished`.
    """

    def __init__(self, folder: RunFolder, world: World, *, keep: int | None = None, holds: bool = False) -> None:
        self._folder, self._world, self._keep, self._holds = folder, world, keep, holds
        self._staging = StagingBuffer(direct=world.local_size > 1 and not folder.bucket)
        self._lock = ExitStack()
        self.pending: list[Write] = []
        """Those that `finished` has yet to give, alike on all ranks."""
        self._running: list[Write] = []
        self._litter: list[tuple[int, Location]] = []
        """What failed and dropped writes may have left, by their number."""
        self._count = 0
        if world.is_main:
            with ExitStack() as stack:
                stack.enter_context(folder.writing())
                folder.recover()
                self._taken = set(folder.whole())
                self._archive = Archive(folder.path, folder.newest_manifest().get("history"))
                self._lock = stack.pop_all()

    def rehearse(self, snapshot: Mapping[str, Any]) -> None:
        """Collective: a dry run that raises if the snapshot cannot be stored, and reserves the staging buffer."""

        def dry_run() -> None:
            tensors = encode(snapshot, self._archive)[0].tensors
            if not any(map(is_sharded, tensors.values())):
                self._staging.reserve(tensors)

        together(self._world, dry_run, here=self._world.is_main)

    def start(self, snapshot: Mapping[str, Any], names: Sequence[str], *, last: bool = False, **metadata: Any) -> None:
        """Collective: copies the state and starts writing it. Except in a bucket, none may be pending."""
        world, folder = self._world, self._folder
        encoded: EncodedSnapshot | None = None

        def prepare() -> tuple[str, str, list[int]] | None:
            nonlocal encoded, metadata
            encoded, metadata = encode(snapshot, self._archive if world.is_main else None, **metadata)
            if not world.is_main:
                return None
            in_place = folder.bucket and names[0] not in self._taken
            self._taken.update(names)
            return names[0] if in_place else folder.scratch().name, folder.scratch().name, self._drop(self._keep, names)

        # Only rank 0's state is saved. The other ranks encode theirs only to find their shards.
        sharded = any(map(is_sharded, snapshot["weights"].values()))
        name, receipts, dropped = together(world, prepare, here=world.is_main or sharded)[0]
        self._forget(dropped)
        self._count += 1
        write = Write(self._count, names, {"step": snapshot["step"], **metadata}, folder.checkpoints / name)
        write.receipts = folder.checkpoints / receipts if sharded else None
        earlier = self._running = [each for each in self._running if not each.join(0) or not each.released.is_set()]
        self.pending.append(write)
        if encoded is None:
            return
        if sharded and not folder.bucket and not self._create_shared_folder(write):
            return
        files = self._copy(write, encoded, last)
        write.thread = threading.Thread(
            target=self._write, args=(write, files, earlier), name="checkpoint", daemon=True
        )
        self._running = [*earlier, write]
        write.thread.start()

    def _copy(self, write: Write, encoded: EncodedSnapshot, last: bool) -> Files:
        """This rank's files, from a copy of its tensors. The `last` save is waited for anyway."""
        main, offsets = self._world.is_main, None
        dtensors = {name: tensor for name, tensor in encoded.tensors.items() if is_sharded(tensor)}
        tensors = {name: tensor for name, tensor in encoded.tensors.items() if main and name not in dtensors}
        if write.receipts:
            from abreast.checkpoint.shards import local_shards

            shards, offsets = local_shards(dtensors, self._world.size)
            offsets |= {name: [0] * tensor.dim() for name, tensor in tensors.items() if name in encoded.weight_names}
            tensors |= shards
        elif dtensors:
            raise CheckpointError(f"Cannot save the DTensor {next(iter(dtensors))} beside a model that is not sharded.")
        files = files_of(encoded, tensors, offsets, self._world.rank)
        large = {name: content for name, content in files.items() if name != TREE}
        if cached := self._staging.write_directly(cast(Path, write.folder), tensors.values(), large, patient=last):
            return {**files, **cached}
        if not any(each.staged and not each.join(0) for each in self._running):
            write.staged = True
            return dict(files_of(encoded, self._staging.copy(tensors), offsets, self._world.rank))
        try:
            return {name: spool(data) for name, data in files.items()}
        except OSError as error:
            write.failure = f"an earlier upload is still going, and no temporary file could hold this one ({error})"
            return {}

    def _create_shared_folder(self, write: Write) -> bool:
        """Collective: creates the folder that all ranks write to. If that fails, sets `failure` and returns False."""
        assert isinstance(write.folder, Path)
        if self._world.is_main:
            try:
                write.folder.mkdir(parents=True)
            except OSError as error:
                write.failure = str(error)
        if self._world.broadcast_object(write.failure):
            return False
        seen = self._world.all_gather_object(write.folder.is_dir())
        if not all(seen):
            raise CheckpointError(
                f"A sharded checkpoint needs a run_dir that all nodes share, or a URL, but rank {seen.index(False)} "
                f"does not see what rank 0 writes in {self._folder.path}."
            )
        return True

    # In the write's own thread

    def _write(self, write: Write, files: Files, earlier: list[Write]) -> None:
        world = self._world
        for other in earlier:
            while not (other.join(0.1) or write.cancelled.is_set()):
                pass
        if write.cancelled.is_set() or not write.take():
            return
        try:
            if write.failure:
                raise CheckpointError(write.failure)
            infos = write.write_files(files)
            files.clear()
            if not world.is_main:
                write.post_receipt(world.rank, infos)
                return
            self._archive.write(sync_folders=not self._folder.bucket)
            if write.receipts:
                infos |= write.collect_receipts(world.size, pause=0.1 if self._folder.bucket else 0.01)
                paths.remove_folder(write.receipts)
            for other in earlier if self._holds else ():
                other.released.wait()
            self._commit(write, infos)
        except Exception as error:
            write.failure = str(error).rstrip(".") or type(error).__name__
            if world.is_main:
                self._litter += [(write.number, path) for path in (write.folder, write.receipts) if path]
            else:
                write.post_receipt(world.rank, None)
            if world.is_main and not (self._folder.bucket or write.receipts):
                paths.remove_folder(write.folder)  # at once, since the disk may be full
        finally:
            earlier.clear()

    def _commit(self, write: Write, infos: Mapping[str, Any]) -> None:
        write.check_cancelled()
        self._sweep(write.number)
        self._folder.commit(write.folder, write.names, write.metadata, infos)
        if self._keep is not None and write.names[0] != BEST:
            self._folder.prune(self._keep, write.step)

    def _sweep(self, last: int) -> None:
        """Removes the litter of the writes up to the one with this number, which all ranks are done with."""
        if due := [(number, path) for number, path in self._litter if number <= last]:
            self._folder.finish_copies()
        for number, path in due:
            if path.name.startswith(paths.SCRATCH) or not (path / MANIFEST).exists():
                self._folder.remove(path)
            self._litter.remove((number, path))

    # Dropping

    def hurry(self, coming: Sequence[str]) -> None:
        """Collective: drops the uploads that wait, but for the best, so that one with the `coming` names is next."""
        dropped = self._drop(self._keep and 1, coming) if self._world.is_main else None
        self._forget(self._world.broadcast_object(dropped))

    def _drop(self, keep: int | None, coming: Sequence[str]) -> list[int]:
        """On rank 0: the places in `pending` of those that have not begun, and that later ones make needless."""
        later, dropped = set(coming), []
        for place, write in reversed(list(enumerate(self.pending))):
            pruned = keep is not None and len(later - {BEST}) >= keep
            if all(name in later or (pruned and name != BEST) for name in write.names) and write.take():
                dropped.append(place)
            later.update(write.names)
        return dropped

    def _forget(self, places: Sequence[int]) -> None:
        for write in [self.pending[place] for place in places]:
            self.pending.remove(write)
            write.cancelled.set()
            write.released.set()
            if write.receipts and self._world.is_main:  # other ranks may have begun
                self._litter += [(write.number, write.folder), (write.number, write.receipts)]

    # Finishing

    def finished(self, *, wait: bool) -> Iterator[Write]:
        """Collective: the pending writes that are over, or with `wait` all, with the same `failure` on all ranks."""
        world = self._world
        while self.pending:
            write, failures = self.pending[0], []
            if write.receipts:
                done = world.is_main or write.join(None if wait else 0)
                ranks = world.all_gather_object((done, None if world.is_main else write.failure))
                if not all(done for done, _ in ranks):
                    return
                failures = [f"rank {rank}: {failure}" for rank, (_, failure) in enumerate(ranks) if failure]
                write.deadline = min(write.deadline, time.monotonic() + (0 if failures else RECEIPT_SECONDS))
            done, failure = world.broadcast_object((write.join(None if wait else 0), write.failure))
            if not done:
                return
            write.failure = next(filter(None, [*failures, failure]), None)
            if write.failure and world.is_main and not self._folder.bucket:
                self._sweep(write.number)
            del self.pending[0]
            try:
                yield write
            finally:
                write.released.set()

    def close(self, *, at_once: bool = False) -> list[Write]:
        """Finishes the newest and the best, or cancels all if `at_once`. Not collective: ranks may be dead."""
        try:
            if self._world.is_main:
                self._forget(self._drop(self._keep and 1, ()))
            writes, self.pending = self.pending, []
            for write in writes:
                write.released.set()
                if at_once:
                    write.cancelled.set()
            for write in writes:
                # After a fault, the shards that rank 0 is waiting for may never come.
                if write.receipts and not write.join(1.0):
                    write.cancelled.set()
                write.join(1.0 if at_once else None)
            if not at_once:
                with suppress(OSError), without_retries():
                    self._sweep(self._count)
        finally:
            self._lock.close()
        return writes


def write_alone(folder: RunFolder, snapshot: Mapping[str, Any], *, keep: int | None, **metadata: Any) -> None:
    """Writes an unsharded snapshot now, from any rank. It makes no copy first, since memory may be what ran out."""
    archive, name = Archive(folder.path, folder.newest_manifest().get("history")), step_name(snapshot["step"])
    encoded, metadata = encode(snapshot, archive, **metadata)
    with ExitStack() as stack:
        if folder.bucket:
            written = folder.scratch() if name in paths.names(folder.checkpoints) else folder.checkpoints / name
            keep = None  # it would take a while to learn whether rank 0 lives
        else:
            stack.callback(folder.remove, written := folder.scratch())
            try:
                stack.enter_context(folder.writing(0))
            except CheckpointError:  # rank 0 lives, and may be pruning
                keep = None
        infos = {name: write_file(written / name, data) for name, data in files_of(encoded, encoded.tensors).items()}
        archive.write(sync_folders=not folder.bucket)
        folder.commit(written, [name], metadata, infos)
        if keep is not None:
            folder.prune(keep, snapshot["step"])
