"""Pickling with cloudpickle, with the bytes of tensors and arrays out of band.

Those bytes go in two anonymous files, which a crash cannot leave behind. The receiver reads the private file into its
own memory, and maps the shared one copy-on-write, so that all workers use one copy of a dataset. What lies in
a memory-mapped file is in neither: the receiver maps that file.
"""

from __future__ import annotations

import contextlib
import ctypes
import io
import linecache
import marshal
import mmap
import os
import pickle
import sys
import tempfile
import types
import warnings
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import IO, Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from torch.utils.data import DataLoader

from abreast import _torch
from abreast.buffers.slots import checksum
from abreast.collector import collector_paused
from abreast.errors import AbreastWarning, SetupError
from abreast.launcher.fork_server import BLOCK
from abreast.launcher.serialization import reducers, sources
from abreast.launcher.serialization.carrier import KEY as CARRIER
from abreast.launcher.serialization.diagnosis import serialization_error
from abreast.launcher.serialization.mapped import Mappings

_ALIGNMENT = 64
_SMALL_BUFFER = 4096
_WORTH_RELEASING = 1 << 16
_SMALL_SHARED = 1 << 20
_MAX_TORCH_SHARED = 64
own_shared_memory: list[range] = []
"""In a worker, the addresses of its copies of the caller's shared tensors. To the kernel they look like files."""
_Span = tuple[bool, int, int]
"""Whether some bytes are in the shared file, their offset, and their size."""


class Manifest(NamedTuple):
    """Where the pickle and its out-of-band buffers lie in a payload's files."""

    keys: list[str]
    pickled: tuple[int, int]
    buffers: list[_Span]
    program: Any = None
    """The code of the user's modules, if the payload has a carrier."""


class _Mapped(NamedTuple):
    """Where a storage lies in a mapped file."""

    memory: Any
    offset: int
    size: int


class _InSharedMemory(NamedTuple):
    """A storage that each rank shares with its own loader workers. Ranks do not share it, since each one updates it."""

    span: _Span


class Payload(NamedTuple):
    manifest: Manifest
    files: list[IO[bytes]]
    """The private file, the shared one, and then the mapped files that are held open."""
    definitions: list[Any]
    """The classes and functions that were pickled by value. A reply refers to them by index, and so keeps identity."""
    large: list[tuple[str, int, torch.UntypedStorage]]
    """The large storages in the private file, each with its part's key and its offset."""
    checksums: list[int]
    """Those of `large`, once their bytes have been released."""

    def fds(self) -> list[int]:
        return [file.fileno() for file in self.files[:2]]

    def release(self) -> None:
        """Frees the copy of the large tensors, which this process still has. `refill` must come before the next use."""
        if self.checksums or not self.large or not hasattr(mmap, "MADV_REMOVE"):
            return
        with contextlib.suppress(OSError), mmap.mmap(self.fds()[0], 0) as memory:
            for _, offset, storage in self.large:
                skipped = -offset % mmap.PAGESIZE
                size = (storage.nbytes() - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
                memory.madvise(mmap.MADV_REMOVE, offset + skipped, size)
        self.checksums.extend(_checksum(storage.cpu()) for _, _, storage in self.large)

    def refill(self) -> None:
        """Writes again what `release` freed. The pickle, with all code and other state, is still the first one."""
        changed = set()
        for (key, offset, storage), before in zip(self.large, self.checksums, strict=False):
            on_host = storage.cpu()
            if _checksum(on_host) != before:
                changed.add(key)
            self.files[0].seek(offset)
            self.files[0].write(_bytes_of(on_host))
        self.files[0].flush()
        self.checksums.clear()
        if changed:
            warnings.warn(
                f"Tensors of {', '.join(sorted(changed))} were changed in this process during the call, by a logger or "
                "another thread. The restarted workers get the new values, unless a checkpoint replaces them. Make "
                "such changes to a copy.",
                AbreastWarning,
                stacklevel=2,
            )

    def close(self) -> None:
        for file in self.files:
            file.close()


@collector_paused()
def serialize(parts: Mapping[str, Any], *, shared: Collection[str] = (), known: Sequence[Any] | None = None) -> Payload:
    """Puts the parts named in `shared` in the shared file. For a reply, `known` are the request's definitions."""
    stream = io.BytesIO()
    pickler = _Pickler(stream, known)
    pickler.carrier = carrier = parts.get(CARRIER)
    keys = sorted(parts, key=lambda key: key not in shared)  # so a dataset is shared whoever else refers to it
    try:
        with pickler.sending_modules_by_value:
            for key in keys:
                pickler.key, pickler.sharing = key, key in shared
                try:
                    pickler.dump(parts[key])
                except OSError:
                    raise
                except Exception as error:
                    raise serialization_error(key, parts[key], error) from error
            definitions = list(pickler.definitions.values())
            pickler.dump(definitions)
        pickler.sharing = False
        manifest = Manifest(keys, pickler.write(stream.getbuffer())[1:], pickler.buffers)
        manifest = manifest._replace(program=carrier and carrier.program())
        for file in pickler.files:
            file.flush()
    except BaseException:
        for file in (*pickler.files, *pickler.mappings.held):
            file.close()
        raise
    return Payload(manifest, [*pickler.files, *pickler.mappings.held], definitions, pickler.large, [])


@collector_paused()
def deserialize(
    manifest: Manifest, fds: Sequence[int], *, known: Sequence[Any] = (), device: torch.device | None = None
) -> tuple[dict[str, Any], list[Any]]:
    """The parts and the definitions. Tensors that were on an accelerator go to `device` if it is of that kind."""
    unpickler = _Unpickler(manifest, fds, known, device)
    parts = {}
    for key in manifest.keys:
        try:
            parts[key] = unpickler.load()
        except Exception as error:
            raise SetupError(
                f"{key} could not be rebuilt in another process: {type(error).__name__}: {error}"
            ) from error
    return parts, unpickler.load()


def _anonymous_file() -> IO[bytes]:
    """In memory, where Python has that call. conda's builds lack it even on Linux."""
    if hasattr(os, "memfd_create"):  # unlike /dev/shm, not limited to 64 MB in a container
        return open(os.memfd_create("abreast"), "w+b")
    return tempfile.TemporaryFile()


def _bytes_of(storage: torch.UntypedStorage) -> memoryview:
    return memoryview((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())).cast("B")


def _checksum(storage: torch.UntypedStorage) -> int:
    """It runs at the memory's speed, which zlib's do not."""
    return int(checksum(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)))


def _stored(*arguments: Any) -> Any:
    """Stands for `_Contents.stored` in the pickle."""
    raise pickle.UnpicklingError("A payload can only be opened by deserialize().")


def _source_of(code: types.CodeType) -> Any:
    """linecache's entry for source that is in no file, such as a notebook's cell."""
    entry: Any = linecache.cache.get(code.co_filename, ())
    return entry if len(entry) == 4 and entry[1] is None else None


def _code(data: bytes, source: Any) -> types.CodeType:
    code = marshal.loads(data)
    if source is not None:
        linecache.cache[code.co_filename] = source
    return code


class _Pickler(cloudpickle.Pickler):
    def __init__(self, stream: IO[bytes], known: Sequence[Any] | None) -> None:
        # The callback must not hold the pickler, or a cycle would keep all that was pickled alive.
        pickler = weakref.proxy(self)
        super().__init__(stream, protocol=5, buffer_callback=lambda buffer: pickler.take(buffer))
        self.files = [_anonymous_file(), _anonymous_file()]
        self.key, self.sharing = "", False
        self.mappings = Mappings()
        self.large: list[tuple[str, int, torch.UntypedStorage]] = []
        self.buffers: list[_Span] = []
        self.definitions: dict[int, Any] = {}
        self.sending_modules_by_value = contextlib.ExitStack()
        self._known = {id(definition): index for index, definition in enumerate(known or ())}
        self._is_reply, self._has_persistent_loader = known is not None, False
        self._storages: dict[int, tuple[torch.UntypedStorage, _Span | _Mapped | _InSharedMemory]] = {}
        self._by_value = {"__main__": True}
        self.carrier: Any = None

    def write(self, data: memoryview) -> _Span:
        file = self.files[self.sharing]
        file.write(bytes(-file.tell() % _ALIGNMENT or _ALIGNMENT))
        return self.sharing, file.tell(), file.write(data)

    def take(self, buffer: pickle.PickleBuffer) -> bool:
        stays_in_pickle = buffer.raw().nbytes < _SMALL_BUFFER
        if not stays_in_pickle:
            self.buffers.append(self.write(buffer.raw()))
        return stays_in_pickle

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self._known:
            return _stored, (self._known[id(obj)],)
        if self.carrier and (reduced := self.carrier.reduction(obj, self)):
            return reduced
        kind = type(obj)
        if kind is types.CodeType:  # cloudpickle drops the file's name, which tracebacks and diagnoses need
            return _code, (marshal.dumps(obj), _source_of(obj))
        if kind is torch.storage.TypedStorage:
            return self._reduce_storage(_torch.untyped_storage(obj), obj.dtype)
        if kind is torch.UntypedStorage:
            return self._reduce_storage(obj, torch.uint8)  # typed on arrival, as in torch's own pickles
        # Of a reply, only a memmap stays mapped: a result should not depend on a file unless its type says so.
        if (kind is np.memmap or (kind is np.ndarray and not self._is_reply)) and (
            reduced := self.mappings.reduce_array(obj)
        ):
            return reduced
        if issubclass(kind, DataLoader):
            self._has_persistent_loader |= bool(getattr(obj, "persistent_workers", False))
        if (reduced := reducers.reduction(obj)) is not None:
            return reduced
        if kind is types.ModuleType:
            self._goes_by_value(obj.__name__)
        elif kind is types.FunctionType or issubclass(kind, type):
            by_value = self._goes_by_value(str(obj.__module__))
            if by_value or "<locals>" in obj.__qualname__ or "<lambda>" in obj.__qualname__:
                self.definitions[id(obj)] = obj
        return super().reducer_override(obj)

    def _reduce_storage(self, storage: torch.UntypedStorage, dtype: torch.dtype) -> Any:
        if id(storage) not in self._storages:  # torch has one Python object for each storage
            self._storages[id(storage)] = storage, self._place(storage)
        return _stored, (self._storages[id(storage)][1], storage.device.type, dtype)

    def _place(self, storage: torch.UntypedStorage) -> _Span | _Mapped | _InSharedMemory:
        size, in_shared_memory = storage.nbytes(), False
        if size and storage.device.type == "cpu" and not self._is_reply:
            in_shared_memory = storage.is_shared()  # also true of all that torch.from_file maps
            borrowed = in_shared_memory or not storage.resizable()
            if region := borrowed and self.mappings.region(storage, storage.data_ptr(), size):
                by_torch = in_shared_memory and region.shared and storage.filename is None
                in_shared_memory = by_torch or region.is_shared_memory
                # Only data writes to its file. Each rank would apply its update to weights that did.
                if not in_shared_memory and (
                    found := self.mappings.locate(region, storage.data_ptr(), size, write_through=self.sharing)
                ):
                    return _Mapped(*found, size)
        on_host = storage.cpu()
        span = self.write(_bytes_of(on_host) if size else memoryview(b""))
        if size >= _WORTH_RELEASING and not self.sharing:
            self.large.append((self.key, span[1], storage))
        # A large dataset stays in memory once, if the loader's workers are forked anew and so see each epoch's values.
        if in_shared_memory and (not self.sharing or size <= _SMALL_SHARED or self._has_persistent_loader):
            return _InSharedMemory(span)
        return span

    def _goes_by_value(self, name: str) -> bool:
        if name not in self._by_value:
            module = sys.modules.get(name)
            self._by_value[name] = module is not None and not sources.can_be_imported(module, self.carrier)
            if self._by_value[name] and name not in cloudpickle.list_registry_pickle_by_value():
                with contextlib.suppress(ValueError):
                    cloudpickle.register_pickle_by_value(module)
                    self.sending_modules_by_value.callback(cloudpickle.unregister_pickle_by_value, module)
        return self._by_value[name]


class _Unpickler(pickle.Unpickler):
    def __init__(
        self, manifest: Manifest, fds: Sequence[int], known: Sequence[Any], device: torch.device | None
    ) -> None:
        self._contents = contents = _Contents(fds, known, device)
        buffers = (contents.buffer(*place) for place in manifest.buffers)
        super().__init__(io.BytesIO(contents.buffer(False, *manifest.pickled)), buffers=buffers)

    def find_class(self, module: str, name: str) -> Any:
        return self._contents.stored if (module, name) == (__name__, "_stored") else super().find_class(module, name)


class _Contents:
    def __init__(self, fds: Sequence[int], known: Sequence[Any], device: torch.device | None) -> None:
        self._private, self._known, self._device = fds[0], known, device
        self._shared = mmap.mmap(fds[1], 0, access=mmap.ACCESS_COPY) if os.fstat(fds[1]).st_size else b""
        self._storages: dict[Any, torch.UntypedStorage] = {}
        self._in_shared_memory = 0

    def buffer(self, shared: bool, offset: int, size: int) -> memoryview:
        if shared:
            return memoryview(self._shared)[offset : offset + size]
        return self._read(memoryview(bytearray(size)), offset)

    def _read(self, target: memoryview, offset: int) -> memoryview:
        done = 0
        while done < len(target):
            done += os.preadv(self._private, [target[done : done + BLOCK]], offset + done)
        return target

    def stored(self, place: Any, kind: str = "cpu", dtype: torch.dtype = torch.uint8) -> Any:
        if isinstance(place, int):
            return self._known[place]
        if place not in self._storages:
            storage = self._load(place)
            if self._device is not None and kind == self._device.type != "cpu":
                storage = storage.to(device=self._device)
            self._storages[place] = storage
        return torch.storage.TypedStorage(wrap_storage=self._storages[place], dtype=dtype, _internal=True)

    def _load(self, place: _Span | _Mapped | _InSharedMemory) -> torch.UntypedStorage:
        if isinstance(place, _Mapped):
            return _storage_in(*place)
        if isinstance(place, _InSharedMemory):
            return self._share(self._load(place.span))
        shared, offset, size = place
        if shared and size:
            return _storage_in(self._shared, offset, size)
        storage = torch.UntypedStorage(size, device="cpu")
        if size:
            self._read(_bytes_of(storage), offset)
        return storage

    def _share(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        """torch's shared memory takes a descriptor and room in /dev/shm. Forks share an anonymous map just as well."""
        self._in_shared_memory += 1
        if storage.nbytes() <= _SMALL_SHARED and self._in_shared_memory <= _MAX_TORCH_SHARED:
            with contextlib.suppress(RuntimeError):
                storage.share_memory_()
        if not storage.is_shared():
            storage = _storage_in(mmap.mmap(-1, storage.nbytes()), 0, storage.nbytes()).copy_(storage)
        own_shared_memory.append(range(storage.data_ptr(), storage.data_ptr() + storage.nbytes()))
        return storage


def _storage_in(memory: Any, offset: int, size: int) -> torch.UntypedStorage:
    with contextlib.ExitStack() as stack:
        if memoryview(memory).readonly:  # torch has warned the sender of that already
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
        return torch.frombuffer(memory, dtype=torch.uint8, count=size, offset=offset).untyped_storage()
