"""A run directory: locking it, and listing, committing, pruning and resuming its checkpoints.

Every change is a rename, so `step-*` and `best` are complete checkpoints no matter when the job is killed.
"""

from __future__ import annotations

import itertools
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from abreast.checkpoint.disk import IN_USE, rename, sync_folder, write_file
from abreast.checkpoint.locking import locked
from abreast.checkpoint.manifest import MANIFEST, Damaged, Manifest, read_manifest, shard_paths, verify
from abreast.checkpoint.reading import is_large, load
from abreast.checkpoint.tensorfile import map_shards, serialize
from abreast.checkpoint.together import together
from abreast.errors import CheckpointError

if TYPE_CHECKING:
    from abreast.comm import World

BEST = "best"
SCRATCH, REPLACED, DAMAGED = ".scratch-", ".replaced-", "damaged-"
ORPHAN_SECONDS = 15.0


def step_name(step: int) -> str:
    return f"step-{step:08d}"


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.checkpoints = self.path / "checkpoints"
        self.emergency = self.path / ".emergency"
        """Where the ranks that outlive a failure agree on who saves."""
        self._refused = self.path / ".refused"

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Locks the run directory against other jobs, and cleans up after a killed one."""
        self._check_not_nested()
        with locked(self.path / ".lock"):
            with self.writing():
                self.recover()
            shutil.rmtree(self.emergency, ignore_errors=True)
            yield

    def _check_not_nested(self) -> None:
        """Refuses a checkpoint or a `checkpoints` folder as run_dir, where a resume would silently start over."""
        inside = self.path.parent if os.path.exists(self.path / MANIFEST) else self.path
        if inside.name == "checkpoints" and any(inside.glob(f"step-*/{MANIFEST}")):
            raise CheckpointError(
                f"The run_dir {self.path} is among the checkpoints of a run. To continue that run, pass "
                f"run_dir={str(inside.parent)!r} and resume=True."
            )

    def writing(self, seconds: float = ORPHAN_SECONDS) -> AbstractContextManager[None]:
        """The lock of rank 0, which can briefly outlive a killed launcher. The next job waits for it."""
        return locked(self.path / ".writer", seconds, warn=False)  # `lock` has warned

    def check_fresh(self, *, restarted: bool = False) -> None:
        """Raises if there are checkpoints. A restarted job may have its own, unless this error caused the restart."""
        if restarted and not self._refused.exists():
            return
        if found := [name for name in self._names() if name.startswith(("step-", BEST, REPLACED, DAMAGED))]:
            with suppress(OSError):
                self._refused.touch()
            raise CheckpointError(
                f"The run_dir {self.path} holds an earlier run ({self.checkpoints / found[-1]}). "
                "Pass resume=True to continue it, or choose another run_dir."
            )

    def steps(self) -> dict[int, Path]:
        """The checkpoints by step, oldest first."""
        matches = filter(None, (re.fullmatch(r"step-([0-9]{8,})", name) for name in self._names()))
        return dict(sorted((int(match[1]), self.checkpoints / match[0]) for match in matches))

    def _names(self) -> list[str]:
        return sorted(os.listdir(self.checkpoints)) if self.checkpoints.is_dir() else []

    def recover(self) -> None:
        """Rolls back an interrupted commit and deletes scratch folders. The caller must hold the writer lock."""
        for name in self._names():
            path, original = self.checkpoints / name, self.checkpoints / name.removeprefix(REPLACED)
            if name.startswith(REPLACED) and not original.exists():
                path.rename(original)
            elif name.startswith((REPLACED, SCRATCH)):
                self.remove(path)

    def scratch(self) -> Path:
        """A new path for a temporary folder."""
        return self.checkpoints / f"{SCRATCH}{uuid.uuid4().hex}"

    def remove(self, path: Path) -> None:
        """Renames a folder before deleting it, so that a half-deleted checkpoint never keeps its name."""
        if not path.name.startswith(SCRATCH):
            path = path.rename(self.scratch())
        if path.is_symlink():
            path.unlink()
        shutil.rmtree(path, ignore_errors=True)

    def commit(self, written: Path, name: str) -> None:
        """Syncs a written checkpoint and renames it to `name`. An existing one is deleted only afterwards."""
        self._refused.unlink(missing_ok=True)
        for folder, _, _ in os.walk(written):
            sync_folder(Path(folder))
        target, replaced = self.checkpoints / name, self.checkpoints / f"{REPLACED}{name}"
        if target.exists():
            rename(target, replaced)
        try:
            rename(written, target)
        except OSError:
            self.recover()
            raise
        sync_folder(self.checkpoints)
        sync_folder(self.path)
        if replaced.exists():
            self.remove(replaced)

    def commit_copy(self, source: str, name: str) -> None:
        """Commits a checkpoint under a second name, with hard links where the file system has them."""

        def link(old: str, new: str) -> None:
            try:
                os.link(old, new)
            except OSError:
                with open(old, "rb") as file:
                    write_file(Path(new), iter(lambda: file.read(8 << 20), b""))

        copy = self.scratch()
        try:
            shutil.copytree(self.checkpoints / source, copy, copy_function=link)
            self.commit(copy, name)
        finally:
            self.remove(copy)

    def prune(self, keep: int, step: int) -> None:
        """Keeps the last `keep` checkpoints up to `step`, which has just been written."""
        for path in [path for number, path in self.steps().items() if number <= step][:-keep]:
            with suppress(*IN_USE):  # the next save tries again
                self.remove(path)

    def set_aside(self, path: Path) -> Path:
        """Renames a damaged checkpoint to `damaged-*`, where it is never read or deleted."""
        names = (f"{DAMAGED}{path.name}{f'.{n}' if n else ''}" for n in itertools.count())
        return path.rename(next(self.checkpoints / name for name in names if not (self.checkpoints / name).exists()))

    def newest_valid(self) -> tuple[Path | None, Manifest, dict[Path, str]]:
        """The newest checkpoint that verifies, its manifest, and the error of each newer one. Read-only."""
        damaged: dict[Path, str] = {}
        for path in reversed(self.steps().values()):
            try:
                return path, verify(path), damaged
            except Damaged as error:
                damaged[path] = str(error)
        if damaged:
            raise CheckpointError(
                f"{' '.join(damaged.values())} No whole checkpoint is left in {self.path}. Restore one from a backup, "
                "or start again in another run_dir. Checkpoint(keep=2) or more leaves one to fall back on."
            )
        return None, {}, damaged

    def newest(self, world: World) -> dict[str, Any] | None:
        """Collective: loads the snapshot of the newest valid checkpoint, or returns None if there is none."""
        name, manifest, warnings = together(world, self._choose_resume, here=world.is_main)[0]
        for warning in warnings:
            world.warn(warning)
        if name is None:
            return None
        path = self.checkpoints / name
        if not all(world.all_gather_object(_has_manifest(path, manifest))):  # nodes that share no file system
            return world.broadcast_object(together(world, lambda: load(path, manifest), here=world.is_main)[0])
        if shard_paths(path, manifest) and is_large(manifest):
            return self._load_joined_on_disk(path, manifest, world)
        return load(path, manifest)

    def _choose_resume(self) -> tuple[str | None, Manifest, list[str]]:
        """The name and manifest of the checkpoint to resume, and warnings. Sets damaged ones aside."""
        with self.writing():
            self.recover()
        path, manifest, damaged = self.newest_valid()
        if path is None:
            warning = f"{self.checkpoints} holds only the best checkpoint, which is never resumed. The run starts over."
            return None, manifest, [warning] if BEST in self._names() else []
        warnings = [
            f"{how} It is now called {self.set_aside(broken).name}, and the run resumes from {path.name}."
            for broken, how in damaged.items()
        ]
        return path.name, manifest, warnings

    def _load_joined_on_disk(self, path: Path, manifest: Manifest, world: World) -> dict[str, Any]:
        """Joins the shards on disk, once per node, so that no rank needs memory for the whole state."""
        scratch = world.node.broadcast_object(self.scratch())
        joined = scratch / "joined.safetensors"

        def join() -> None:
            try:
                scratch.mkdir()
                write_file(joined, serialize(map_shards(shard_paths(path, manifest))))
            except OSError as error:
                raise CheckpointError(f"Cannot join the shards of {path}: {error}. Free some room there.") from error

        try:
            together(world, join, here=world.node.is_main)
            snapshot = load(path, manifest, joined=joined)
            world.node.barrier()
        finally:
            if world.node.is_main:
                self.remove(scratch)  # mapped tensors stay valid after their file is deleted
        return snapshot


def _has_manifest(path: Path, manifest: Manifest) -> bool:
    with suppress(CheckpointError):
        return read_manifest(path) == manifest
    return False


def locate(path: Path, *, best: bool = False) -> tuple[Path, Manifest, list[str]]:
    """Resolves a checkpoint or run directory to a verified checkpoint, its manifest, and the errors of skipped ones."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Give a checkpoint or a run's folder.")
    if (path / MANIFEST).exists() or (path.resolve().parent.name == "checkpoints" and path.is_dir()):
        if best:
            raise NotADirectoryError(f"--best needs a run's folder, but {path} is one checkpoint.")
        return path, verify(path), []
    folder = RunFolder(path)
    if not folder.checkpoints.is_dir():
        folder.checkpoints = path
    if best and (folder.checkpoints / BEST).is_dir():
        return folder.checkpoints / BEST, verify(folder.checkpoints / BEST), []
    found, manifest, damaged = (None, {}, {}) if best else folder.newest_valid()
    if found is None:
        raise FileNotFoundError(
            f"There is no {'best ' * best}checkpoint in {path}. Give a run's folder or RUN_DIR/checkpoints/step-N."
        )
    return found, manifest, list(damaged.values())
