"""Safetensors files, which the library reads and `serialize` writes as a stream.

The library's writer (0.8) aborts the process if Python exits while it runs in a daemon thread, as after a second
Ctrl-C. It also needs all tensors at once, so shards could not be joined one tensor at a time.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from abreast.errors import CheckpointError
from abreast.storage.paths import Content
from abreast.storage.remote import RemotePath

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
MAX_HEADER = 100_000_000  # the library's limit when reading
SHARDING = "DCP_SHARDING_INFO"  # where torch.distributed.checkpoint looks for each shard's offsets


class RemoteShard(NamedTuple):
    """A shard in a file that is not downloaded. Slicing it fetches just those rows."""

    path: RemotePath
    start: int
    shape: torch.Size
    dtype: torch.dtype

    def numel(self) -> int:
        return self.shape.numel()

    def read(self, region: tuple[slice, ...]) -> Tensor:
        first, last = (region[0].start, region[0].stop) if region else (0, 1)
        row = self.shape[1:].numel() * self.dtype.itemsize
        data = bytearray(self.path.read_bytes(self.start + first * row, self.start + last * row))
        rows = torch.frombuffer(data, dtype=torch.uint8).view(self.dtype).view(last - first, *self.shape[1:])
        return rows[(slice(None), *region[1:])] if region else rows[0]


Shard = tuple[Sequence[int], Any]
"""The offsets in a full tensor, and a Tensor or a RemoteShard."""


class TensorShards:
    """A tensor as pairs of offsets and shard. Only `full` allocates it, so a large model need not fit in memory."""

    def __init__(self, shards: Sequence[Shard], dtype: torch.dtype | None = None) -> None:
        self.shards = [(offsets, shard) for offsets, shard in shards if shard.numel()] or list(shards[:1])
        ends = [[o + n for o, n in zip(offsets, shard.shape, strict=True)] for offsets, shard in self.shards]
        self.shape = torch.Size(max(along) for along in zip(*ends, strict=True))
        self.dtype = dtype or shards[0][1].dtype
        self.nbytes = self.shape.numel() * self.dtype.itemsize
        if sum(shard.numel() for _, shard in self.shards) != self.shape.numel():
            raise ValueError(f"the shards do not fill a tensor of shape {tuple(self.shape)}")

    def full(self, needed: Sequence[range] | None = None) -> Tensor:
        """With `needed`, a range for each dimension, the rest is left unwritten, and so takes no memory."""
        full = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        for offsets, shard in self.shards:
            along = zip(offsets, shard.shape, needed or map(range, self.shape), strict=True)
            overlap = [(max(o, wanted.start), min(o + n, wanted.stop), o) for o, n, wanted in along]
            if all(start < stop for start, stop, _ in overlap):
                region = tuple(slice(start - o, stop - o) for start, stop, o in overlap)
                values = shard.read(region) if isinstance(shard, RemoteShard) else shard[region]
                full[tuple(slice(start, stop) for start, stop, _ in overlap)] = values
        return full


def is_storable(name: str, value: Any) -> bool:
    """Whether a safetensors file can hold this entry of a state_dict as it is."""
    dense = isinstance(value, Tensor) and value.layout is torch.strided and not torch.nn.parameter.is_lazy(value)
    return (dense or isinstance(value, TensorShards)) and value.dtype in DTYPES and name != "__metadata__"


def serialize(
    tensors: Mapping[str, Tensor | TensorShards], offsets: Mapping[str, Sequence[int]] | None = None
) -> Content:
    """The bytes of a file that holds these tensors. With `offsets` it is one rank's file of shards."""
    return Content(lambda: _chunks(tensors, offsets), sum(tensor.nbytes for tensor in tensors.values()))


def _chunks(
    tensors: Mapping[str, Tensor | TensorShards], offsets: Mapping[str, Sequence[int]] | None
) -> Iterator[bytes | memoryview]:
    metadata = {"format": "pt"}
    if offsets is not None:
        sharding = {name: {"saved_offsets": list(offsets[name])} for name in tensors}
        metadata |= {SHARDING: json.dumps(sharding), "DCP_VERSION": "1.0"}
    header: dict[str, Any] = {"__metadata__": metadata}
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)  # widest first keeps them all aligned
    end = 0
    for name in names:
        tensor = tensors[name]
        start, end = end, end + tensor.nbytes
        dtype, shape = (DTYPES[tensor.dtype], tensor.shape) if tensor.dtype in DTYPES else ("U8", [end - start])
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER:
        raise CheckpointError(f"{len(names):,} tensors are too many for one safetensors file. Stack the small ones.")
    yield len(text).to_bytes(8, "little") + text
    for name in names:
        tensor = tensors[name]
        if tensor.nbytes:
            full = tensor.full() if isinstance(tensor, TensorShards) else _plain(tensor)
            yield full.as_strided([full.numel()], [1]).view(torch.uint8).numpy().data


def _plain(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()


def read_header(path: Path) -> bytes:
    with open(path, "rb") as file:
        return file.read(int.from_bytes(file.read(8), "little"))


def map_shards(paths: Iterable[Path], headers: Mapping[RemotePath, bytes] | None = None) -> dict[str, TensorShards]:
    """Memory-maps the ranks' files, and groups their shards by tensor name. Those in `headers` stay in the store."""
    found: dict[str, list[Shard]] = {}
    dtypes = {text: dtype for dtype, text in DTYPES.items()}
    for remote, text in (headers or {}).items():
        header = json.loads(text)
        for name, entry in json.loads(header["__metadata__"][SHARDING]).items():
            start, shape = 8 + len(text) + header[name]["data_offsets"][0], torch.Size(header[name]["shape"])
            shard = RemoteShard(remote, start, shape, dtypes[header[name]["dtype"]])
            found.setdefault(name, []).append((entry["saved_offsets"], shard))
    for path in paths:
        with safe_open(path, "pt") as file:
            for name, entry in json.loads(file.metadata()[SHARDING]).items():
                found.setdefault(name, []).append((entry["saved_offsets"], file.get_tensor(name)))
    return {name: TensorShards(shards) for name, shards in found.items()}
