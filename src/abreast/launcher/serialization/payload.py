"""Pickling with cloudpickle, with the bytes of tensors and arrays out of band.

Those bytes go in two anonymous files, which a crash cannot leave behind. The receiver reads the private file into its
own memory, and maps the shared one copy-on-write, so that all workers use one copy of a dataset.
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
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import IO, Any, NamedTuple

import cloudpickle
import torch

from abreast import _torch
from abreast.errors import SetupError
from abreast.launcher.fork_server import BLOCK
from abreast.launcher.serialization import reducers, sources
from abreast.launcher.serialization.carrier import KEY as CARRIER
from abreast.launcher.serialization.diagnosis import serialization_error

_ALIGNMENT = 64
_SMALL_BUFFER = 4096
_Span = tuple[bool, int, int]
"""Whether some bytes are in the shared file, their offset, and their size."""


class Manifest(NamedTuple):
    """Where the pickle and its out-of-band buffers lie in a payload's files."""

    keys: list[str]
    pickled: tuple[int, int]
    buffers: list[_Span]
    program: Any = None
    """The code of the user's modules, if the payload has a carrier."""


class Payload(NamedTuple):
    manifest: Manifest
    files: list[IO[bytes]]
    definitions: list[Any]
    """The classes and functions that were pickled by value. A reply refers to them by index, and so keeps identity."""

    def fds(self) -> list[int]:
        return [file.fileno() for file in self.files]

    def close(self) -> None:
        for file in self.files:
            file.close()


def serialize(parts: Mapping[str, Any], *, shared: Collection[str] = (), known: Sequence[Any] = ()) -> Payload:
    """Puts the parts named in `shared` in the shared file. For a reply, `known` are the request's definitions."""
    stream = io.BytesIO()
    pickler = _Pickler(stream, known)
    pickler.carrier = carrier = parts.get(CARRIER)
    keys = sorted(parts, key=lambda key: key not in shared)  # so a dataset is shared whoever else refers to it
    try:
        with pickler.sending_modules_by_value:
            for key in keys:
                pickler.sharing = key in shared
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
        for file in pickler.files:
            file.close()
        raise
    return Payload(manifest, pickler.files, definitions)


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
    if hasattr(os, "memfd_create"):  # unlike /dev/shm, not limited to 64 MB in a container
        return open(os.memfd_create("abreast"), "w+b")
    return tempfile.TemporaryFile()


def _bytes_of(storage: torch.UntypedStorage) -> memoryview:
    return memoryview((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())).cast("B")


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
    def __init__(self, stream: IO[bytes], known: Sequence[Any]) -> None:
        # The callback must not hold the pickler, or a cycle would keep all that was pickled alive.
        pickler = weakref.proxy(self)
        super().__init__(stream, protocol=5, buffer_callback=lambda buffer: pickler.take(buffer))
        self.files = [_anonymous_file(), _anonymous_file()]
        self.sharing = False
        self.buffers: list[_Span] = []
        self.definitions: dict[int, Any] = {}
        self.sending_modules_by_value = contextlib.ExitStack()
        self._known = {id(definition): index for index, definition in enumerate(known)}
        self._storages: dict[int, tuple[torch.UntypedStorage, _Span]] = {}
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
            on_host = storage.cpu()
            data = _bytes_of(on_host) if on_host.nbytes() else memoryview(b"")
            self._storages[id(storage)] = storage, self.write(data)
        return _stored, (self._storages[id(storage)][1], storage.device.type, dtype)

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
        self._storages: dict[_Span, torch.UntypedStorage] = {}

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
            shared, offset, size = place
            if shared and size:
                storage = torch.frombuffer(self._shared, dtype=torch.uint8, count=size, offset=offset).untyped_storage()
            else:
                storage = torch.UntypedStorage(size, device="cpu")
                if size:
                    self._read(_bytes_of(storage), offset)
            if self._device is not None and kind == self._device.type != "cpu":
                storage = storage.to(device=self._device)
            self._storages[place] = storage
        return torch.storage.TypedStorage(wrap_storage=self._storages[place], dtype=dtype, _internal=True)
