"""A run's folder: its lock, and which checkpoints it holds.

Every change is a rename, so that `step-*` and `best` name only whole checkpoints wherever the job is killed.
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
from abreast.checkpoint.tensorfile import chunks, map_shards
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
        self._refused = self.path / ".refused"

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Keeps other jobs out."""
        self._check_level()
        with locked(self.path / ".lock"):
            with self.writing():
                self.tidy()
            yield

    def _check_level(self) -> None:
        """A path inside a run holds no checkpoints of its own, so a resume there would start over."""
        inside = self.path.parent if os.path.exists(self.path / MANIFEST) else self.path
        if inside.name == "checkpoints" and any(inside.glob(f"step-*/{MANIFEST}")):
            raise CheckpointError(
                f"The run_dir {self.path} is among the checkpoints of a run. To continue that run, pass "
                f"run_dir={str(inside.parent)!r} and resume=True."
            )

    def writing(self) -> AbstractContextManager[None]:
        """Held by the rank that writes. It may outlive a killed launcher by moments, and the next job waits for it."""
        return locked(self.path / ".writer", ORPHAN_SECONDS, warn=False)  # `lock` has warned

    def check_fresh(self, *, restarted: bool = False) -> None:
        """A restarted job may find its own checkpoints, unless this refusal is the failure that restarted it."""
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

    def tidy(self) -> None:
        """Finishes what a killed job left undone. Only for the holder of the lock."""
        for name in self._names():
            path, original = self.checkpoints / name, self.checkpoints / name.removeprefix(REPLACED)
            if name.startswith(REPLACED) and not original.exists():
                path.rename(original)
            elif name.startswith((REPLACED, SCRATCH)):
                self.remove(path)

    def scratch(self) -> Path:
        """A name for work in progress."""
        return self.checkpoints / f"{SCRATCH}{uuid.uuid4().hex}"

    def remove(self, path: Path) -> None:
        if not path.name.startswith(SCRATCH):
            path = path.rename(self.scratch())
        if path.is_symlink():
            path.unlink()
        shutil.rmtree(path, ignore_errors=True)

    def publish(self, written: Path, name: str) -> None:
        """Gives a finished checkpoint its name. One that had the name is kept until then."""
        self._refused.unlink(missing_ok=True)
        for folder, _, _ in os.walk(written):
            sync_folder(Path(folder))
        target, replaced = self.checkpoints / name, self.checkpoints / f"{REPLACED}{name}"
        if target.exists():
            rename(target, replaced)
        try:
            rename(written, target)
        except OSError:
            self.tidy()
            raise
        sync_folder(self.checkpoints)
        sync_folder(self.path)
        if replaced.exists():
            self.remove(replaced)

    def publish_twin(self, source: str, name: str) -> None:
        """Gives a checkpoint a second name, which takes no more room where there are hard links."""

        def link(old: str, new: str) -> None:
            try:
                os.link(old, new)
            except OSError:
                with open(old, "rb") as file:
                    write_file(Path(new), iter(lambda: file.read(8 << 20), b""))

        twin = self.scratch()
        try:
            shutil.copytree(self.checkpoints / source, twin, copy_function=link)
            self.publish(twin, name)
        finally:
            self.remove(twin)

    def prune(self, keep: int, step: int) -> None:
        """Keeps the last `keep` checkpoints up to `step`, which has just been written."""
        for path in [path for number, path in self.steps().items() if number <= step][:-keep]:
            with suppress(*IN_USE):  # the next save tries again
                self.remove(path)

    def set_aside(self, path: Path) -> Path:
        """Takes a damaged checkpoint out of the run's way without deleting what may be left in it."""
        names = (f"{DAMAGED}{path.name}{f'.{n}' if n else ''}" for n in itertools.count())
        return path.rename(next(self.checkpoints / name for name in names if not (self.checkpoints / name).exists()))

    def newest_whole(self) -> tuple[Path | None, Manifest, dict[Path, str]]:
        """The newest whole checkpoint, its manifest, and what is wrong with each newer one. Changes nothing."""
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
        """Collective: the snapshot in the newest whole checkpoint, or None if there is no checkpoint."""
        name, manifest, notes = together(world, self._choose, here=world.is_main)[0]
        for note in notes:
            world.warn(note)
        if name is None:
            return None
        path = self.checkpoints / name
        if not all(world.all_gather_object(_holds(path, manifest))):  # nodes that share no file system
            return world.broadcast_object(together(world, lambda: load(path, manifest), here=world.is_main)[0])
        if shard_paths(path, manifest) and is_large(manifest):
            return self._load_through_file(path, manifest, world)
        return load(path, manifest)

    def _choose(self) -> tuple[str | None, Manifest, list[str]]:
        with self.writing():
            self.tidy()
        path, manifest, damaged = self.newest_whole()
        if path is None:
            note = f"{self.checkpoints} holds only the best checkpoint, which is never resumed. The run starts over."
            return None, manifest, [note] if BEST in self._names() else []
        notes = [
            f"{how} It is now called {self.set_aside(broken).name}, and the run resumes from {path.name}."
            for broken, how in damaged.items()
        ]
        return path.name, manifest, notes

    def _load_through_file(self, path: Path, manifest: Manifest, world: World) -> dict[str, Any]:
        """Joins the shards on disk, once per node, so that no rank needs memory for the whole state."""
        scratch = world.node.broadcast_object(self.scratch())
        joined = scratch / "joined.safetensors"

        def join() -> None:
            try:
                scratch.mkdir()
                write_file(joined, chunks(map_shards(shard_paths(path, manifest))))
            except OSError as error:
                raise CheckpointError(f"Cannot join the shards of {path}: {error}. Free some room there.") from error

        try:
            together(world, join, here=world.node.is_main)
            snapshot = load(path, manifest, joined=joined)
            world.node.barrier()
        finally:
            if world.node.is_main:
                self.remove(scratch)  # the mapping outlives the name
        return snapshot


def _holds(path: Path, manifest: Manifest) -> bool:
    with suppress(CheckpointError):
        return read_manifest(path) == manifest
    return False


def locate(path: Path, *, best: bool = False) -> tuple[Path, Manifest, list[str]]:
    """The verified checkpoint that a user means by a checkpoint or a run's folder, and the damaged ones passed over."""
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
    found, manifest, damaged = (None, {}, {}) if best else folder.newest_whole()
    if found is None:
        raise FileNotFoundError(
            f"There is no {'best ' * best}checkpoint in {path}. Give a run's folder or RUN_DIR/checkpoints/step-N."
        )
    return found, manifest, list(damaged.values())
