"""Pickles Python objects, and sends byte strings of unequal length over a transport."""

from __future__ import annotations

import io
import pickle
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from abreast.comm.transport import Transport, as_bytes

Bytes = bytes | memoryview


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # torch's own pickling is slow, sends a view's whole storage, and unpickles onto the sender's device.
        if type(value) is Tensor and value.layout is torch.strided and not (value.is_quantized or value.is_meta):
            flat = value.detach().cpu().resolve_conj().resolve_neg().contiguous().view(-1)
            data = pickle.PickleBuffer(as_bytes(flat).numpy())  # type: ignore[arg-type]
            return _tensor_from, (data, value.dtype, tuple(value.shape), value.requires_grad)
        return super().reducer_override(value)


def _tensor_from(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...], requires_grad: bool) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    as_bytes(tensor.view(-1)).numpy()[:] = np.frombuffer(data, np.uint8)
    return tensor.requires_grad_(requires_grad)


def dump(value: object, rank: int) -> Bytes:
    """Pickles `value`. On failure it returns the error message, marked by `!`, so that `load` raises on all ranks."""
    buffer = io.BytesIO()
    try:
        _Pickler(buffer, protocol=5).dump(value)
    except Exception as error:
        return f"!rank {rank} cannot pickle what it was asked to send: {error}".encode(errors="replace")
    return buffer.getvalue()  # a view makes Python 3.15 print a BufferError when both are collected in a cycle


def is_sendable(data: Bytes) -> bool:
    return data[:1] != b"!"


def load(data: Bytes) -> Any:
    if not is_sendable(data):
        raise TypeError(f"{bytes(data[1:]).decode()}. Send plain values or tensors.")
    return pickle.loads(data)


def gather_bytes(transport: Transport, digest: int, data: Bytes) -> list[Bytes]:
    lengths = transport.meet(digest, len(data))
    if transport.size == 1 or not any(lengths):
        return [data] * transport.size
    rows = transport.all_gather(_padded(data, max(lengths))).cpu().numpy()
    return [row[:length].data for row, length in zip(rows, lengths, strict=True)]


def broadcast_bytes(transport: Transport, digest: int, data: Bytes, src: int) -> Bytes:
    length = transport.meet(digest, len(data))[src]
    return transport.broadcast(_padded(data, length), src).cpu().numpy().data


def _padded(data: Bytes, length: int) -> Tensor:
    array = np.zeros(length, np.uint8)
    array[: len(data)] = np.frombuffer(data, np.uint8)
    return torch.from_numpy(array)
