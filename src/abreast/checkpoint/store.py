"""A run's checkpoints as files: listing, committing and pruning them.

A checkpoint is whole once it has its manifest, wherever the job is killed. On a file system it is written under a
scratch name and renamed, so that `step-*` and `best` never name anything else. A bucket cannot rename. There a new name
is written in place, and one that is taken is overwritten from a whole copy, which a file `.copying-NAME` points to.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, cast

from abreast.checkpoint.disk import IN_USE, FileInfo, rename, sync_folder
from abreast.checkpoint.manifest import MANIFEST, Manifest, read_manifest, step_of, write_manifest
from abreast.errors import CheckpointError
from abreast.storage import paths
from abreast.storage.paths import SCRATCH, Content, Location, as_location, remove_folder
from abreast.storage.remote import RemotePath

BEST = "best"
ONLY_THE_COPY = "the step's own folder is whole, but its copy as"
REPLACED, COPYING, DAMAGED = ".replaced-", ".copying-", "damaged-"


class Store:
    def __init__(self, path: str | os.PathLike[str] | RemotePath, bucket: bool = False) -> None:
        self.path = as_location(path)
        self.bucket = bucket or isinstance(self.path, RemotePath)
        self.checkpoints = self.path / "checkpoints"

    # Listing

    def whole(self) -> dict[str, Location]:
        """Where each checkpoint is, by name: the best, and then the steps, oldest first."""
        if self.bucket:
            files = paths.sizes(self.checkpoints)
            present = {name.partition("/")[0] for name in files}
            named = {name for name in present if files.get(f"{name}/{MANIFEST}")}  # a mount may show it empty at first
        else:
            present = named = set(paths.names(self.checkpoints))
        found = {name: self.checkpoints / name for name in named if _is_checkpoint(name)}
        for name, source in self._copies(present).items():
            if not _has_manifest(self.checkpoints / name) and _has_manifest(source):
                found[name] = source
        return dict(sorted(found.items(), key=lambda item: (item[0] != BEST, step_of(item[0]))))

    def steps(self) -> dict[int, Location]:
        """The checkpoints by step, oldest first."""
        return {step: path for name, path in self.whole().items() if (step := step_of(name)) is not None}

    def newest_manifest(self) -> Manifest:
        """That of the highest step, unverified. It is empty if there is none that can be read."""
        with suppress(CheckpointError):
            if steps := self.steps():
                return read_manifest(steps[max(steps)])
        return {}

    def _copies(self, present: set[str]) -> dict[str, Location]:
        """The source of each copy that is unfinished."""
        found = {}
        for pointer in (name for name in present if name.startswith(COPYING)):
            with suppress(FileNotFoundError):
                name, source = (
                    pointer.removeprefix(COPYING),
                    (self.checkpoints / pointer).read_bytes().decode("latin-1"),
                )
                if _is_checkpoint(name) and source in present and source != name:
                    found[name] = self.checkpoints / source
        return found

    # Changing

    def recover(self) -> None:
        """Finishes or rolls back an interrupted commit, and deletes what is not whole. It needs the writer lock."""
        self.finish_copies()
        whole = self.whole()
        for name in paths.names(self.checkpoints):
            path, original = self.checkpoints / name, self.checkpoints / name.removeprefix(REPLACED)
            if name.startswith(REPLACED) and original.name not in whole:
                self._move(path, original)
                continue
            unfinished = _is_checkpoint(name) and name not in whole and not _has_manifest(path)  # a listing may lag
            if unfinished or name.startswith((REPLACED, SCRATCH)):
                self.remove(path)

    def finish_copies(self) -> None:
        present = set(paths.names(self.checkpoints))
        for name, source in self._copies(present).items():
            self._copy(source, self.checkpoints / name)
        for pointer in (name for name in present if name.startswith(COPYING)):
            (self.checkpoints / pointer).unlink(missing_ok=True)

    def scratch(self) -> Location:
        """A new path for a temporary folder."""
        return self.checkpoints / paths.scratch_name()

    def remove(self, path: Location) -> None:
        """Deletes a folder so that a half-deleted one is never taken for a checkpoint."""
        if self.bucket:
            (path / MANIFEST).unlink(missing_ok=True)
        elif not path.name.startswith(SCRATCH):
            path = cast(Path, path).rename(cast(Path, self.scratch()))
        remove_folder(path)

    def commit(
        self, written: Location, names: Sequence[str], metadata: Mapping[str, Any], files: Mapping[str, FileInfo]
    ) -> None:
        """Gives the files in `written` their manifest, and these names. What had a name is kept until then."""
        if not self.bucket:
            write_manifest(written, metadata, files)
            try:
                for name in names[1:]:  # first, since a resume from before it comes to the same best again
                    with _second_name(name):
                        self._link(cast(Path, written), name)
            finally:
                self._rename(cast(Path, written), names[0])
            return
        copies = [name for name in names if name != written.name]
        for name in copies:
            paths.write(self.checkpoints / f"{COPYING}{name}", Content.of(written.name.encode()))
        write_manifest(written, metadata, files)
        for name in copies:
            with _second_name(name) if name != names[0] else nullcontext():
                self._copy(written, self.checkpoints / name)
                (self.checkpoints / f"{COPYING}{name}").unlink(missing_ok=True)
        if written.name not in names:
            self.remove(written)

    def _rename(self, written: Path, name: str) -> None:
        for folder, _, _ in os.walk(written):
            sync_folder(Path(folder))
        target, replaced = written.with_name(name), written.with_name(f"{REPLACED}{name}")
        if target.exists():
            rename(target, replaced)
        try:
            rename(written, target)
        except OSError:
            if replaced.exists():
                rename(replaced, target)
            raise
        sync_folder(target.parent)
        sync_folder(target.parent.parent)
        if replaced.exists():
            self.remove(replaced)

    def _link(self, source: Path, name: str) -> None:
        """Commits a checkpoint under a second name."""
        copy = cast(Path, self.scratch())
        try:
            self.duplicate(source, copy)
            self._rename(copy, name)
        finally:
            self.remove(copy)

    def duplicate(self, source: Location, target: Location) -> None:
        """Copies a checkpoint to a new folder, with the manifest last, and by hard links where there are any."""
        if self.bucket:
            self._copy(source, target)
            return
        for file, size in sorted(paths.sizes(source).items(), key=lambda item: item[0] == MANIFEST):
            copy = cast(Path, target / file)
            copy.parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(cast(Path, source / file), copy)
            except OSError:
                paths.copy(source / file, copy, size)

    def restore(self, source: Location, name: str) -> None:
        """Puts a copy of `source` in the place of `name`. In a bucket, a crash may leave that place empty."""
        if self.bucket:
            self._copy(source, self.checkpoints / name)
        else:
            self._link(cast(Path, source), name)

    def _copy(self, source: Location, target: Location, *, whole: bool = True) -> None:
        """Replaces `target`, with the manifest last. If the source must be `whole` and is not, nothing changes."""
        files = paths.sizes(source)
        if whole and not files.get(MANIFEST):
            return
        if self.bucket or target.exists():
            self.remove(target)
        for group in (files.keys() - {MANIFEST}, files.keys() & {MANIFEST}):
            paths.each(lambda name: paths.copy(source / name, target / name, files[name]), group)

    def _move(self, source: Location, target: Location) -> None:
        if self.bucket:
            self._copy(source, target, whole=False)
            self.remove(source)
        else:
            cast(Path, source).rename(cast(Path, target))

    def prune(self, keep: int, step: int) -> None:
        """Keeps the last `keep` checkpoints up to `step`, which has just been written."""
        for path in [path for number, path in self.steps().items() if number <= step][:-keep]:
            with suppress(*IN_USE):  # the next save tries again
                self.remove(path)

    def set_aside(self, path: Location) -> Location:
        """Moves a damaged checkpoint to `damaged-*`, where it is never read or deleted."""
        self._move(path, aside := paths.free_name(self.checkpoints / f"{DAMAGED}{path.name}"))
        return aside


@contextmanager
def _second_name(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(f"{ONLY_THE_COPY} {name} is not ({error})") from error


def _is_checkpoint(name: str) -> bool:
    return name == BEST or step_of(name) is not None


def _has_manifest(path: Location) -> bool:
    return (path / MANIFEST).exists() and paths.size_of(path / MANIFEST) > 0
