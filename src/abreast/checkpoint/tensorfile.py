"""Safetensors files, which the library reads and `serialize` writes as a stream.

The library's writer (0.8) aborts the process if Python exits while it runs in a daemon thread, as after a second
Ctrl-C. It also needs all tensors at once, so shards could not be joined one tensor at a time.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from abreast.errors import CheckpointError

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


class TensorShards:
    """A tensor as pairs of offsets and shard. Only `full` allocates it, so a large model need not fit in memory."""

    def __init__(self, shards: Sequence[tuple[Sequence[int], Tensor]], dtype: torch.dtype | None = None) -> None:
        self.shards = [(offsets, shard) for offsets, shard in shards if shard.numel()] or list(shards[:1])
        ends = [[o + n for o, n in zip(offsets, shard.shape, strict=True)] for offsets, shard in self.shards]
        self.shape = torch.Size(max(along) for along in zip(*ends, strict=True))
        self.dtype = dtype or shards[0][1].dtype
        self.nbytes = self.shape.numel() * self.dtype.itemsize
        if sum(shard.numel() for _, shard in self.shards) != self.shape.numel():
            raise ValueError(f"the shards do not fill a tensor of shape {tuple(self.shape)}")

    def full(self) -> Tensor:
        full = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        for offsets, shard in self.shards:
            full[tuple(slice(o, o + n) for o, n in zip(offsets, shard.shape, strict=True))] = shard
        return full


def is_storable(name: str, value: Any) -> bool:
    """Whether a safetensors file can hold this entry of a state_dict as it is."""
    dense = isinstance(value, Tensor) and value.layout is torch.strided and not torch.nn.parameter.is_lazy(value)
    return (dense or isinstance(value, TensorShards)) and value.dtype in DTYPES and name != "__metadata__"


def serialize(
    tensors: Mapping[str, Tensor | TensorShards], offsets: Mapping[str, Sequence[int]] | None = None
) -> Iterator[bytes | memoryview]:
    """The bytes of a file that holds these tensors. With `offsets` it is one rank's file of shards."""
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
    return tensor.cpu().resolve_conj().resolve_neg().contiguous()


def map_shards(paths: Iterable[Path]) -> dict[str, TensorShards]:
    """Memory-maps the ranks' files, and groups their shards by tensor name."""
    found: dict[str, list[tuple[Sequence[int], Tensor]]] = {}
    for path in paths:
        with safe_open(path, "pt") as file:
            for name, entry in json.loads(file.metadata()[SHARDING]).items():
                found.setdefault(name, []).append((entry["saved_offsets"], file.get_tensor(name)))
    return {name: TensorShards(shards) for name, shards in found.items()}
