"""Tensors that stay in their safetensors files, and are read in part.

The library maps a file, whose pages then count as the process's memory. It also cannot read a range from a store.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from abreast.dtensors import Region, whole
from abreast.errors import CheckpointError
from abreast.storage.paths import BLOCK, Location

DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
SHARDING = "DCP_SHARDING_INFO"  # where torch.distributed.checkpoint looks for each shard's offsets
_BY_NAME = {text: dtype for dtype, text in DTYPES.items()}


class TensorFile:
    """A file as it was when this was made. Reading one that has been replaced since is an error."""

    def __init__(self, path: Location) -> None:
        self.path = path
        self._stamp = _stamp(path.stat()) if isinstance(path, Path) else None
        self._held: BinaryIO | None = None

    def hold(self) -> None:
        """Keeps it open, so that this process can read it even after it is deleted."""
        if self._held is None and isinstance(self.path, Path) and os.name != "nt" and self.is_there():
            with suppress(OSError):  # reading says what is wrong, if it comes to that
                self._held = open(self.path, "rb")  # noqa: SIM115

    def is_there(self) -> bool:
        with suppress(OSError):
            return not isinstance(self.path, Path) or _stamp(self.path.stat()) == self._stamp
        return False

    def read(self, start: int, size: int) -> Tensor:
        if not isinstance(self.path, Path):
            return torch.frombuffer(bytearray(self.path.read_bytes(start, start + size)), dtype=torch.uint8)
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
        if self._held or self.is_there():
            with nullcontext(self._held) if self._held else open(self.path, "rb") as file:
                file.seek(start)
                if file.readinto(data.numpy()) == size and _stamp(os.fstat(file.fileno())) == self._stamp:  # type: ignore[attr-defined]
                    return data
        raise CheckpointError(
            f"{self.path} was changed or deleted while the model's weights were still in it. Build a new Trainer, and "
            "resume from the last checkpoint."
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": None}

    def __del__(self) -> None:
        if held := vars(self).get("_held"):
            held.close()


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


class FileShard(NamedTuple):
    """One entry of a file."""

    file: TensorFile
    start: int
    shape: torch.Size
    dtype: torch.dtype

    def numel(self) -> int:
        return self.shape.numel()

    def read_into(self, target: Tensor, region: Region) -> None:
        """It reads whole rows, some at a time."""
        if not region:
            target.copy_(self.file.read(self.start, self.dtype.itemsize).view(self.dtype)[0])
            return
        row = self.shape[1:].numel() * self.dtype.itemsize
        first = region[0].start
        for part in target.split(max(1, 2 * BLOCK // row)):
            rows = self.file.read(self.start + first * row, len(part) * row).view(self.dtype)
            part.copy_(rows.view(len(part), *self.shape[1:])[(slice(None), *region[1:])])
            first += len(part)


Shard = tuple[Sequence[int], Tensor | FileShard]
"""The offsets in a full tensor, and the values there."""


class TensorShards:
    """A tensor as pairs of offsets and shard. Only what is read is allocated, so a model need not fit in memory."""

    def __init__(self, shards: Sequence[Shard], dtype: torch.dtype | None = None) -> None:
        self.shards = [(offsets, shard) for offsets, shard in shards if shard.numel()] or list(shards[:1])
        ends = [[o + n for o, n in zip(offsets, shard.shape, strict=True)] for offsets, shard in self.shards]
        self.shape = torch.Size(max(along) for along in zip(*ends, strict=True))
        self.dtype = dtype or shards[0][1].dtype
        self.nbytes = self.shape.numel() * self.dtype.itemsize
        if sum(shard.numel() for _, shard in self.shards) != self.shape.numel():
            raise ValueError(f"the shards do not fill a tensor of shape {tuple(self.shape)}")

    @classmethod
    def of(cls, value: Tensor | FileShard) -> TensorShards:
        return cls([([0] * len(value.shape), value)])

    def as_dtype(self, dtype: torch.dtype) -> TensorShards:
        """The same, converted when it is read."""
        return TensorShards(self.shards, dtype)

    def files(self) -> set[TensorFile]:
        return {shard.file for _, shard in self.shards if isinstance(shard, FileShard)}

    def full(self) -> Tensor:
        return self[whole(self.shape)]

    def __getitem__(self, region: Region) -> Tensor:
        result = torch.empty([each.stop - each.start for each in region], dtype=self.dtype, device="cpu")
        for offsets, shard in self.shards:
            source, target = [], []
            for offset, size, wanted in zip(offsets, shard.shape, region, strict=True):
                start, stop = max(offset, wanted.start), min(offset + size, wanted.stop)
                source.append(slice(start - offset, stop - offset))
                target.append(slice(start - wanted.start, stop - wanted.start))
            if any(each.start >= each.stop for each in source):
                continue
            if isinstance(shard, FileShard):
                shard.read_into(result[tuple(target)], tuple(source))
            else:
                result[tuple(target)] = shard[tuple(source)]
        return result

    __iter__ = None  # Python would otherwise take `__getitem__` for a sequence's

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process opens the files by name. If they have lost theirs, it gets the values."""
        if not all(file.is_there() for file in self.files()):
            with suppress(CheckpointError):  # the other process says so when it reads
                return TensorShards.of, (self.full(),)
        return TensorShards, (self.shards, self.dtype)


def read_header(path: Path) -> bytes:
    """The JSON at the start of a file, which the library has checked against the file's size."""
    with safe_open(path, "pt"), open(path, "rb") as file:
        return file.read(int.from_bytes(file.read(8), "little"))


def entries(path: Location, header: bytes) -> Iterator[tuple[str, Shard]]:
    """A file's tensors by name, with their offsets if it is a file of shards."""
    file, described = TensorFile(path), json.loads(header)
    sharding = json.loads((described.pop("__metadata__", None) or {}).get(SHARDING, "{}"))
    for name, entry in described.items():
        if entry["dtype"] not in _BY_NAME:
            raise ValueError(f"{name} has the dtype {entry['dtype']}, which cannot be read in parts")
        start, shape = 8 + len(header) + entry["data_offsets"][0], torch.Size(entry["shape"])
        offsets = sharding[name]["saved_offsets"] if name in sharding else [0] * len(shape)
        yield name, (offsets, FileShard(file, start, shape, _BY_NAME[entry["dtype"]]))


def join_shards(files: Iterable[tuple[Location, bytes]]) -> dict[str, TensorShards]:
    """The tensors by name in these files, each of which comes with its header."""
    found: dict[str, list[Shard]] = {}
    for path, header in files:
        for name, shard in entries(path, header):
            found.setdefault(name, []).append(shard)
    return {name: TensorShards(shards) for name, shards in found.items()}


def open_shards(paths: Iterable[Path]) -> dict[str, TensorShards]:
    return join_shards((path, read_header(path)) for path in paths)
