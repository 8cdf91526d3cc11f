"""The folder in which a sharded model stays between two calls of a Trainer, so that no process holds it whole.

Each process that refers to it has a file there, and the last one to delete its own deletes the folder.
"""

from __future__ import annotations

import os
import tempfile
import threading
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from abreast.checkpoint.manifest import shard_name
from abreast.checkpoint.stored import TensorFile, TensorShards, join_shards
from abreast.checkpoint.tensorfile import serialize
from abreast.comm import World
from abreast.storage import paths
from abreast.storage.paths import Content, Location
from abreast.storage.remote import without_retries

PREFIX, USER = ".abreast-shards-", "used-by-"
Gather = Callable[[Any], list[Any]]
_own: set[str] = set()
"""The folders of this job, which other ranks may still use after this process has let go."""


class Share(NamedTuple):
    """A process's right to the folder. A worker hands its own to the caller."""

    folder: Location
    rank: int

    def give_up(self, pid: int | None = None) -> None:
        if pid in (None, os.getpid()):  # not in a loader's forked worker
            with suppress(OSError, RuntimeError), without_retries():
                (self.folder / f"{USER}{self.rank}").unlink(missing_ok=True)
                if not any(name.startswith(USER) for name in paths.names(self.folder)):
                    paths.remove_folder(self.folder)


class Keeper:
    """Gives up a share when it is dropped, or when the process ends."""

    def __init__(self, share: Share) -> None:
        self.folder = share.folder
        _own.add(share.folder.name)
        give_up = weakref.finalize(self, share.give_up, os.getpid())
        if not isinstance(share.folder, Path):
            with suppress(RuntimeError):  # in `atexit`, a store's driver can start no thread to look up a host
                threading._register_atexit(give_up)  # type: ignore[attr-defined]  # noqa: SLF001


def shard_folder_of(file: TensorFile) -> str | None:
    """Its name, if the file is in one."""
    return name if (name := file.path.parent.parent.name).startswith(PREFIX) else None


def remove_abandoned(run_dir: Location) -> None:
    """For the job that holds the run: deletes what killed ones have left."""
    for name in paths.names(run_dir):
        if name.startswith(PREFIX) and name not in _own:
            paths.remove_folder(run_dir / name)


def write_shards(
    shards: Mapping[str, tuple[Sequence[int], Tensor]],
    run_dir: Location | None,
    world: World,
    gather: Gather,
    use: bool,
) -> tuple[dict[str, TensorShards], Share]:
    """Collective: writes this rank's shards, given with their offsets. Returns all ranks' as tensors on the disk.

    `use` says whether this rank keeps its share. If any rank fails, all raise OSError and nothing is left.
    """

    def together(work: Callable[[], Any]) -> list[Any]:
        try:
            outcome: tuple[Any, str | None] = work(), None
        except OSError as error:
            outcome = None, f"{error} (on rank {world.rank})"
        results, failures = zip(*gather(outcome), strict=True)
        if failure := next(filter(None, failures), None):
            raise OSError(failure)
        return list(results)

    def choose() -> tuple[bool, str]:
        in_run = run_dir is not None and not (world.single_node and paths.is_bucket(run_dir))
        if not (in_run or world.single_node):
            raise OSError("the run has no run_dir that all nodes share")
        return in_run, f"{PREFIX}{uuid.uuid4().hex}"

    in_run, name = together(lambda: world.is_main and choose())[0]
    temporary = Path(gather(tempfile.gettempdir())[0])
    share = Share((run_dir if in_run and run_dir is not None else temporary) / name, world.rank)
    content = serialize(
        {key: shard for key, (_, shard) in shards.items()}, {key: at for key, (at, _) in shards.items()}
    )
    tensors: dict[str, TensorShards] = {}

    def enter() -> None:
        if isinstance(share.folder, Path):
            share.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        paths.write(share.folder / f"{USER}{world.rank}", Content.of(b""), sync=False)

    def write() -> bytes:
        if f"{USER}0" not in paths.names(share.folder):
            raise OSError(f"the nodes do not share {run_dir}")
        paths.write(share.folder / shard_name(world.rank), content, sync=False)
        return bytes(next(iter(content.chunks()))[8:])

    try:
        together(enter)
        files = [(share.folder / shard_name(rank), header) for rank, header in enumerate(together(write))]
        together(lambda: tensors.update(join_shards(files)))
    except BaseException:
        share.give_up()
        raise
    if not use:
        share.give_up()
    return tensors, share
