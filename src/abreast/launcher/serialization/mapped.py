"""Arrays and tensors that lie in a memory-mapped file, which another process can map instead of getting a copy.

They are found by their address in Linux's list of a process's mappings, since a tensor does not say whose memory it
borrows. On other systems nothing is found.
"""

from __future__ import annotations

import bisect
import contextlib
import mmap
import os
import stat
from typing import IO, Any, NamedTuple

import numpy as np

from abreast.errors import SetupError

MAX_HELD_FILES = 64
"""So many files are kept open. A dataset of thousands of shards would otherwise run out of descriptors."""
_PAGES_PER_READ = 1 << 20


class Region(NamedTuple):
    """A line of /proc/self/maps."""

    start: int
    end: int
    writable: bool
    shared: bool
    offset: int
    inode: int
    path: str

    @property
    def is_shared_memory(self) -> bool:
        """Whether writes reach the processes that are forked from this one, but no file."""
        return self.shared and self.writable and (not self.path or self.path.endswith(" (deleted)"))


class FileMap:
    """Is unpickled as an `mmap` of a region's part of its file, once for all the views that refer to it."""

    def __init__(self, paths: list[str], status: os.stat_result, region: Region, access: int) -> None:
        self.size = min(region.end - region.start, status.st_size - region.offset)
        self._arguments = paths, _identity(status), region.offset, self.size, access

    def __reduce__(self) -> tuple[Any, ...]:
        return _map_file, self._arguments


class Mappings:
    """This process's mappings, for the time of one payload. They are read when first needed."""

    def __init__(self) -> None:
        self._lines: list[bytes] | None = None
        self._regions: dict[bytes, Region] = {}
        self._maps: dict[tuple[Region, int], FileMap | None] = {}
        self._owners: list[object] = []
        self.held: list[IO[bytes]] = []
        """Open files, through which a restarted worker reaches one that has been deleted or replaced meanwhile."""

    def region(self, owner: object, address: int, size: int) -> Region | None:
        """The mapping of a file or of shared memory that holds these bytes of `owner`, if one does."""
        line = self._line(address)
        if line is not None and line not in self._regions and not _still_exists(_parse(line)):
            self._lines = None  # a __getstate__ or the garbage collector has changed the mappings
            line = self._line(address)
        if line is None:
            return None
        if line not in self._regions:
            self._regions[line] = _parse(line)
            self._owners.append(owner)  # so that the region stays
        region = self._regions[line]
        return region if address + size <= region.end else None

    def _line(self, address: int) -> bytes | None:
        if self._lines is None:
            self._lines = []
            with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as file:
                self._lines = file.read().splitlines()
        index = bisect.bisect(self._lines, address, key=lambda line: int(line.partition(b"-")[0], 16))
        region = _parse(self._lines[index - 1]) if index else None
        return self._lines[index - 1] if region and region.inode and address < region.end else None

    def locate(self, region: Region, address: int, size: int, *, write_through: bool) -> tuple[FileMap, int] | None:
        """The file that has these bytes, and their offset in its map. None if only this process has them."""
        access = mmap.ACCESS_COPY if region.writable else mmap.ACCESS_READ
        if region.writable and region.shared and write_through:
            access = mmap.ACCESS_WRITE
        if (region, access) not in self._maps:
            self._maps[region, access] = self._open(region, access)
        found, offset = self._maps[region, access], address - region.start
        if found is None or offset + size > found.size:
            return None
        return (found, offset) if region.shared or has_private_pages(address, size) is False else None

    def _open(self, region: Region, access: int) -> FileMap | None:
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            status, paths = os.stat(region.path), [region.path]
            # An overlay file system may number its layers in the upper bits.
            if not stat.S_ISREG(status.st_mode) or (status.st_ino - region.inode) % 2**32:
                return None
            file = stack.enter_context(open(region.path, "r+b" if access == mmap.ACCESS_WRITE else "rb", buffering=0))
            if len(self.held) < MAX_HELD_FILES:
                self.held.append(file)
                paths.append(f"/proc/{os.getpid()}/fd/{file.fileno()}")
                stack.pop_all()
            return FileMap(paths, status, region, access)
        return None

    def reduce_array(self, array: np.ndarray) -> tuple[Any, ...] | None:
        """A `__reduce__` value for a plain array or a memmap, if it lies in a mapping."""
        root = array
        while isinstance(root.base, np.ndarray):
            root = root.base
        if root.base is None or isinstance(root.base, bytes) or not array.size or array.dtype.hasobject:
            return None
        low, size = memory_span(array)
        if (region := self.region(root, low, size)) is None:
            return None
        is_memmap = isinstance(array, np.memmap)
        if (found := self.locate(region, low, size, write_through=True)) is None:
            # NumPy puts the bytes of a memmap or a strided view into the pickle, of which each worker has a copy.
            in_band = is_memmap or not array.flags.forc
            plain = array.view(np.ndarray)
            return (_as_kind, (plain.copy("K"), type(array))) if in_band else None
        layout = array.shape, array.dtype, found[1] + array.ctypes.data - low, array.strides
        attributes = {name: value for name, value in vars(array).items() if name != "_mmap"} if is_memmap else None
        return _view, (found[0], layout, array.flags.writeable, attributes, array is root)


def _parse(line: bytes) -> Region:
    span, flags, offset, _, inode, *path = os.fsdecode(line).split(maxsplit=5)
    start, end = (int(number, 16) for number in span.split("-"))
    return Region(start, end, flags[1] == "w", flags[3] == "s", int(offset, 16), int(inode), "".join(path))


def _still_exists(region: Region) -> bool:
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/self/map_files/{region.start:x}-{region.end:x}") == region.path
    return False


def memory_span(array: np.ndarray) -> tuple[int, int]:
    """The lowest address of an array that is not empty, and the number of bytes from there to its end."""
    reach = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    return array.ctypes.data + sum(min(each, 0) for each in reach), sum(map(abs, reach)) + array.itemsize


def has_private_pages(address: int, size: int) -> bool | None:
    """Whether a page of this copy-on-write memory has been copied, and so may differ from the file. None if unknown."""
    first, stop = address // mmap.PAGESIZE, -(-(address + size) // mmap.PAGESIZE)
    with contextlib.suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as file:
        for page in range(first, stop, _PAGES_PER_READ):
            count = min(stop - page, _PAGES_PER_READ)
            # The top three bits of a page's entry: in memory, swapped out, the file's own.
            states = np.frombuffer(os.pread(file.fileno(), 8 * count, 8 * page), np.uint64) >> np.uint64(61)
            if len(states) < count:
                return None
            if ((states > 0) & (states % 2 == 0)).any():
                return True
        return False
    return None


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _map_file(paths: list[str], identity: tuple[int, int], offset: int, size: int, access: int) -> mmap.mmap:
    for path in paths:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            if _identity(os.stat(path)) == identity:
                with open(path, "r+b" if access == mmap.ACCESS_WRITE else "rb", buffering=0) as file:
                    return mmap.mmap(file.fileno(), size, access=access, offset=offset)
    raise SetupError(f"The memory-mapped file {paths[0]} was deleted or replaced during the call. Leave it in place.")


def _view(
    memory: mmap.mmap, layout: tuple[Any, ...], writable: bool, attributes: dict[str, Any] | None, whole: bool
) -> np.ndarray:
    """`attributes` are those of a memmap. As in NumPy, only a whole one has the mmap itself as its base."""
    shape, dtype, offset, strides = layout
    buffer: Any = memory if whole else np.frombuffer(memory, np.uint8)
    array = np.ndarray.__new__(np.ndarray if attributes is None else np.memmap, shape, dtype, buffer, offset, strides)
    if attributes is not None:
        vars(array).update(attributes, _mmap=memory)
    if not writable:
        array.flags.writeable = False
    return array


def _as_kind(array: np.ndarray, kind: type[np.ndarray]) -> np.ndarray:
    return array.view(kind)
