import builtins
import errno
import fcntl
import io
import os
import uuid

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from abreast.storage import remote


class Watched(MemoryFileSystem):
    """fsspec's own store in memory, which first tells `before` of each change."""

    protocol = "watched"
    before = None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("watched://"))

    def _tell(self, what, path):
        if Watched.before:
            Watched.before(what, path)

    def _open(self, path, mode="rb", **options):
        if "w" not in mode:
            return super()._open(path, mode, **options)
        store = self

        class Upload(io.BytesIO):
            def close(self):  # an object appears all at once
                store._tell("put", path)
                with MemoryFileSystem._open(store, path, "wb") as file:
                    file.write(self.getvalue())
                super().close()

            discard = io.BytesIO.close

        return Upload()

    def cp_file(self, source, target, **options):
        self._tell("copy", target)
        super().cp_file(source, target, **options)

    def rm_file(self, path):
        self._tell("delete", path)
        super().rm_file(path)


@pytest.fixture
def url(monkeypatch):
    """A new run_dir in the `Watched` store. Its name has what a pattern or a URL might take for syntax."""
    fsspec.register_implementation("watched", Watched, clobber=True)
    monkeypatch.setattr(Watched, "before", None)
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    monkeypatch.setattr(MemoryFileSystem, "pseudo_dirs", [""])
    monkeypatch.setattr(remote, "LONGEST_PAUSE", 0.01)
    return f"watched://{uuid.uuid4().hex}/my run [é]"


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """A folder with the rules of Mountpoint for S3: a file is written once from its start, and can then be deleted."""
    root, opener = tmp_path / "mount", io.open

    def is_inside(path):
        return not isinstance(path, int) and os.fsdecode(path).startswith(str(root))

    def refusing(function, path_of=lambda path: path):
        def call(path, *rest, **options):
            if is_inside(path_of(path)):
                raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
            return function(path, *rest, **options)

        return call

    def open_(path, mode="r", *rest, **options):
        if is_inside(path) and set(mode) & set("wa+") and os.path.exists(path):
            raise PermissionError(errno.EPERM, os.strerror(errno.EPERM))
        return opener(path, mode, *rest, **options)

    for name in ("rename", "replace", "link", "symlink"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    monkeypatch.setattr(fcntl, "flock", refusing(fcntl.flock, lambda number: os.readlink(f"/proc/self/fd/{number}")))
    monkeypatch.setattr(builtins, "open", open_)
    monkeypatch.setattr(io, "open", open_)
    return str(root / "run")


@pytest.fixture(params=["url", "mount"])
def bucket(request):
    return request.getfixturevalue(request.param)
