"""A run_dir as one job's own: checking that it can be used, and keeping other jobs out."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, cast

from abreast.checkpoint.disk import FileInfo
from abreast.checkpoint.locking import LOCK_PATIENCE, locked
from abreast.checkpoint.manifest import MANIFEST
from abreast.checkpoint.store import DAMAGED, REPLACED, Store
from abreast.errors import CheckpointError
from abreast.storage import paths
from abreast.storage.claims import Claim, check_generation, drop_claims, is_claimed
from abreast.storage.paths import Content, Location, remove_folder
from abreast.storage.remote import Missing, RemotePath, without_retries

_PATIENCE = float(os.environ.get(LOCK_PATIENCE) or 0)
ORPHAN_SECONDS = 15.0 + _PATIENCE


class RunFolder(Store):
    """`bucket` and `generation` are what `lock` has found, in this process or another of the job."""

    def __init__(self, path: str | os.PathLike[str] | RemotePath, bucket: bool = False, generation: int = 0) -> None:
        super().__init__(path, bucket)
        self.generation = generation
        self.emergency = self.path / ".emergency"
        """Where the ranks that outlive a failure agree on who saves."""
        self._refused, self._committed = self.path / ".refused", False

    @contextmanager
    def lock(self) -> Iterator[Claim]:
        """Checks that it can take a checkpoint, keeps other jobs out, and cleans up after a killed one."""
        with ExitStack() as stack:
            try:
                with without_retries():
                    self._check_place()
                claim = stack.enter_context(Claim(self.path, patience=_PATIENCE))
                self.generation = claim.generation
                if claim.took_over:  # a network file system may keep a dead node's locks for ever
                    drop_claims(self.path, "writer")
                    for name in (".lock", ".writer"):
                        (self.path / name).unlink(missing_ok=True)
                if isinstance(self.path, Path) and not self.bucket:  # the first release knows only this lock
                    stack.enter_context(locked(self.path / ".lock", _PATIENCE))
                self.bucket |= paths.is_bucket(self.checkpoints)
                with self.writing():
                    self.recover()
                remove_folder(self.emergency)
            except OSError as error:
                raise self._unusable(error) from error
            yield claim

    def _unusable(self, error: OSError) -> CheckpointError:
        remedy = "Choose a folder in which files can be written and deleted."
        if isinstance(self.path, RemotePath):
            remedy = "Check its address, and that the credentials allow listing, reading, writing and deleting there."
        remedy = "" if isinstance(error, Missing) else f" {remedy}"
        return CheckpointError(f"Cannot use {self.path} as a run_dir: {str(error).rstrip('.')}.{remedy}")

    def _check_place(self) -> None:
        if any("\ud800" <= character <= "\udfff" for character in str(self.path)):
            raise CheckpointError(
                f"The name of the run_dir {str(self.path)!a} is not UTF-8, so safetensors could not read its "
                "checkpoints. Rename it."
            )
        if isinstance(self.path, RemotePath):
            self.path.connect()
        self._check_not_nested()
        self.bucket = paths.is_bucket(self.path)
        if isinstance(self.path, RemotePath):
            paths.write(probe := self.path / paths.scratch_name(), Content.of(b"probe"))
            listed = probe.name in paths.names(self.path)
            probe.read_bytes()
            probe.unlink()
            if not listed:
                raise Missing(
                    "a file that is written there is not listed. Leave `#`, `?`, `./` and `//` out of its name"
                )
            if (local := Store(Path(str(self.path)).absolute())).steps() and not self.whole():
                raise CheckpointError(
                    f"{self.path} holds no checkpoint, but the local folder {local.path} does: an earlier abreast took "
                    "the URL for a folder's name. Upload that folder to the URL, or move it away."
                )

    def _check_not_nested(self) -> None:
        """Refuses a checkpoint or a `checkpoints` folder as run_dir, where a resume would silently start over."""
        inside = self.path.parent if (self.path / MANIFEST).exists() else self.path
        if inside.name == "checkpoints" and inside.parent != inside and Store(inside.parent).steps():
            raise CheckpointError(
                f"The run_dir {self.path} is among the checkpoints of a run. To continue that run, pass "
                f"run_dir={str(inside.parent)!r} and resume=True."
            )

    def check_reachable(self) -> None:
        """In another process than the one that holds the claim: raises unless this is the same place."""
        try:
            with without_retries():
                same = not (self.bucket and self.generation) or is_claimed(self.path)
        except OSError as error:
            raise self._unusable(error) from error
        if not same:
            raise CheckpointError(
                f"The run_dir {self.path} is another place for this process than for the one that began the run. Give "
                "all nodes the same store and settings. One that lives in a process's memory cannot be shared."
            )

    def check_room(self, nbytes: int) -> None:
        if isinstance(self.path, Path) and not self.bucket:  # a mounted bucket makes up its size
            total, _, free = shutil.disk_usage(self.path)
            if total and free < nbytes:
                raise CheckpointError(
                    f"A checkpoint needs at least {nbytes:,} bytes, but the disk of {self.path} has only {free:,} "
                    "free. Make room, or choose another run_dir."
                )

    def writing(self, seconds: float = ORPHAN_SECONDS) -> AbstractContextManager[None]:
        """The lock of rank 0, which can briefly outlive a killed launcher. The next job waits for it."""
        return self.exclusive(self.path, "writer", seconds)

    @contextmanager
    def exclusive(self, folder: Location, name: str, seconds: float) -> Iterator[None]:
        """A file lock where there are any, since it is free the moment that its holder dies. Elsewhere a claim."""
        with ExitStack() as stack:
            if self.bucket or not stack.enter_context(locked(cast(Path, folder / f".{name}"), seconds)):
                stack.enter_context(Claim(folder, name, seconds))
            yield

    def check_fresh(self, *, restarted: bool = False) -> None:
        """Raises if there are checkpoints. A restarted job may have its own, unless this error caused the restart."""
        if restarted and not self._refused.exists():
            return
        others = [name for name in paths.names(self.checkpoints) if name.startswith((REPLACED, DAMAGED))]
        if found := sorted([*others, *self.whole()]):
            with suppress(OSError):
                paths.write(self._refused, Content.of(b""), sync=False)
            raise earlier_run(self.path, self.checkpoints / found[-1])

    def commit(
        self, written: Location, names: Sequence[str], metadata: Mapping[str, Any], files: Mapping[str, FileInfo]
    ) -> None:
        if self.generation:
            check_generation(self.path, self.generation)
        if not self._committed:
            self._refused.unlink(missing_ok=True)
            self._committed = True
        super().commit(written, names, metadata, files)


def earlier_run(run_dir: Location, found: object) -> CheckpointError:
    return CheckpointError(
        f"The run_dir {run_dir} holds an earlier run ({found}). "
        "Pass resume=True to continue it, or choose another run_dir."
    )
