"""Writes safetensors files as a stream.

The library's writer (0.8) aborts the process if Python exits while it runs in a daemon thread, as after a second
Ctrl-C. It also needs all tensors at once, so shards could not be joined one tensor at a time.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast.checkpoint.stored import DTYPES, SHARDING, TensorShards
from abreast.errors import CheckpointError
from abreast.storage.paths import Content

MAX_HEADER = 100_000_000  # the library's limit when reading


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
