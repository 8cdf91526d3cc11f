"""All ranks together choose the checkpoint to resume, check it, and each loads what it needs."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from torch import Tensor

from abreast.checkpoint.archive import older_rows
from abreast.checkpoint.disk import write_file
from abreast.checkpoint.encoding import is_sharded
from abreast.checkpoint.folder import RunFolder
from abreast.checkpoint.manifest import Manifest, read_manifest, shard_names, verify, verify_files, verify_sizes
from abreast.checkpoint.reading import download_folder, is_large, load, newest_valid
from abreast.checkpoint.store import BEST
from abreast.checkpoint.stored import TensorShards, open_shards, read_header
from abreast.checkpoint.tensorfile import serialize
from abreast.checkpoint.together import together
from abreast.dtensors import filled_like, region_of
from abreast.errors import CheckpointError
from abreast.storage.paths import Location, remove_folder, scratch_name
from abreast.storage.remote import RemotePath

if TYPE_CHECKING:
    from abreast.comm import World


def newest_steps(folder: RunFolder, world: World) -> dict[int, int]:
    """Collective: the newest step in the folder as rank 0 sees it, and as each other node's first rank does."""
    looks = world.is_main or (world.local_rank == 0 and isinstance(folder.path, Path))
    seen = together(world, lambda: max(folder.steps(), default=-1), here=looks)
    return {rank: step for rank, step in enumerate(seen) if step is not None}


def newest(
    folder: RunFolder, world: World, live: Mapping[str, Any] | None = None, *, mapped: bool = True
) -> dict[str, Any] | None:
    """Collective: the snapshot of the newest valid checkpoint, or None if there is none. Damaged ones are set aside.

    `live` is the model's tensors by name. What belongs to a DTensor is read in part, and comes as a DTensor.
    """

    def recover() -> bool:
        with folder.writing():
            folder.recover()
        return BEST in folder.whole()

    has_best = together(world, recover, here=world.is_main)[0]
    steps = newest_steps(folder, world)
    source = max(steps, key=steps.__getitem__)
    if steps[source] < 0:
        if has_best:
            world.warn(
                f"{folder.checkpoints} holds only the best checkpoint, which is never resumed. The run starts over."
            )
        return None
    if source:
        world.warn(
            f"The newest checkpoint, of step {steps[source]}, is in the run_dir of rank {source}'s node, which rank 0 "
            "does not see. The run resumes from it, but its earlier log and its best checkpoint stay where they are. "
            "To keep a run together, give it a run_dir that all nodes share, or a URL."
        )
    with ExitStack() as stack:
        copy = None
        if isinstance(folder.path, RemotePath):
            copy = world.node.broadcast_object(stack.enter_context(download_folder(folder.path)))
        sharded = {name: tensor for name, tensor in (live or {}).items() if is_sharded(tensor)}
        return _Resume(folder, world, source, copy, sharded, mapped).load()


class _Resume:
    """Rank `source` sees the checkpoints. `copy` is this node's folder for downloads, if they are in a store."""

    def __init__(
        self, folder: RunFolder, world: World, source: int, copy: Path | None, sharded: dict[str, Tensor], mapped: bool
    ) -> None:
        self._folder, self._world, self._source, self._copy = folder, world, source, copy
        self._sharded, self._mapped = sharded, mapped

    def _on_source(self, work: Any) -> Any:
        return together(self._world, work, here=self._world.rank == self._source)[self._source]

    def load(self) -> dict[str, Any]:
        folder, world = self._folder, self._world
        names = self._on_source(lambda: [path.name for path in folder.steps().values()])
        path, manifest, damaged = newest_valid([folder.checkpoints / name for name in names], self._verify)
        for broken, how in damaged.items():
            aside = self._on_source(lambda broken=broken: folder.set_aside(broken).name)
            world.warn(f"{how} It is now called {aside}, and the run resumes from {path.name}.")
        snapshot = self._load(path, manifest)
        if manifest.get("history"):
            rows, warning = self._on_source(lambda: older_rows(path, manifest))
            snapshot["state"]["history"][:0] = rows
            if warning:
                world.warn(warning)
        return snapshot

    def _verify(self, path: Location) -> Manifest:
        if self._copy is None:
            return self._on_source(lambda: verify(path))
        manifest, node = self._on_source(lambda: verify_sizes(path)), self._world.node
        apart = shard_names(manifest) if self._sharded else []
        for_all = [name for name in manifest["files"] if name not in apart]
        names = for_all[node.rank :: node.size] + self._own(apart)
        together(self._world, lambda: verify_files(path, manifest, names, self._copy))
        return manifest

    def _own(self, shards: list[str]) -> list[str]:
        """The files that this rank downloads. With another process count, it fetches what else it needs by range."""
        return shards[self._world.rank :: self._world.size]

    def _load(self, path: Location, manifest: Manifest) -> dict[str, Any]:
        world, local, shards = self._world, cast(Path, self._copy or path), shard_names(manifest)
        if self._copy is None and not all(world.all_gather_object(_has_manifest(local, manifest))):
            return self._on_source(lambda: load(local, manifest))  # the nodes share no file system
        if shards and not self._sharded and is_large(manifest):
            return self._load_joined(local, manifest)
        headers = {}
        if isinstance(path, RemotePath) and shards and self._sharded:
            here = {name for own in world.node.all_gather_object(self._own(shards)) for name in own}
            found = world.all_gather_object({name: read_header(local / name) for name in self._own(shards)})
            headers = {path / name: text for own in found for name, text in own.items() if name not in here}
        snapshot = load(local, manifest, headers=headers, read_part=self._read_part, mapped=self._mapped)
        if self._copy:
            world.node.barrier()  # the downloads are deleted next
        return snapshot

    def _read_part(self, name: str, stored: TensorShards) -> Tensor:
        like = self._sharded.get(name)
        if like is None or like.shape != stored.shape or not like.ndim or (region := region_of(like)) is None:
            return stored.full()
        return filled_like(like, stored[region])

    def _load_joined(self, path: Path, manifest: Manifest) -> dict[str, Any]:
        """Joins the shards on disk, once per node, so that its ranks share one copy of the whole state."""
        world = self._world
        scratch = world.node.broadcast_object((self._copy or path.parent) / scratch_name())
        joined = scratch / "joined.safetensors"

        def join() -> None:
            try:
                write_file(joined, serialize(open_shards(path / name for name in shard_names(manifest))), sync=False)
            except OSError as error:
                raise CheckpointError(f"Cannot join the shards of {path}: {error}. Free some room there.") from error

        try:
            together(world, join, here=world.node.is_main)
            snapshot = load(path, manifest, joined=joined, mapped=self._mapped)
            world.node.barrier()
        finally:
            if world.node.is_main:
                remove_folder(scratch)  # mapped tensors stay valid after their file is deleted
        return snapshot


def _has_manifest(path: Path, manifest: Manifest) -> bool:
    with suppress(CheckpointError):
        return read_manifest(path) == manifest
    return False
