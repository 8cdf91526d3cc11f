"""On CUDA, each batch is pinned and copied on a side stream, so that the copy overlaps the device's other work."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from abreast.data.pieces import Batch, Piece
from abreast.data.transfer import check_depth
from abreast.tree import children, rebuild, tensors

MOST_BYTES = 256 << 20
"""Of a batch's pieces, those beyond this are copied only when needed: accumulation is there to save memory."""


class Prefetcher:
    """Takes batches whose pieces load host data as it is kept, and gives batches whose pieces `deliver` it."""

    def __init__(self, device: torch.device, deliver: Callable[[Any], Any]) -> None:
        self._device, self._deliver = device, deliver
        self._stream = torch.cuda.Stream(device)

    def batches(self, batches: Iterator[Batch]) -> Generator[Batch, None, None]:
        yield from map(self._stage, batches)

    def _stage(self, batch: Batch) -> Batch:
        pieces, room = [], MOST_BYTES
        for piece in batch.pieces:
            if room > 0:
                data = piece.load()
                room -= sum(tensor.nbytes for tensor in tensors(data) if _is_plain_host(tensor))
                load = partial(self._arrived, self._sent(data), self._stream.record_event())
            else:
                load = partial(self._load_late, piece.load)
            pieces.append(Piece(piece.number, piece.offset, piece.size, piece.filler, load))
        return Batch(batch.index, batch.size, batch.count, pieces, lambda size: self._stage(batch.recut(size)))

    def _sent(self, data: Any, depth: int = 0) -> Any:
        if isinstance(data, Tensor):
            return self._send(data)
        values = None if isinstance(data, PackedSequence) else children(data)  # its batch_sizes stay on the host
        check_depth(depth)
        return data if values is None else rebuild(data, [self._sent(value, depth + 1) for value in values])

    def _send(self, tensor: Tensor) -> Tensor:
        if not _is_plain_host(tensor):
            return tensor
        with torch.cuda.stream(self._stream):
            # Unlike pin_memory(), this also takes a slice or an expanded tensor without its gaps or overlaps.
            pinned = tensor if tensor.is_pinned() else torch.empty_like(tensor, pin_memory=True).copy_(tensor)
            sent = pinned.to(self._device, non_blocking=True)
        sent.record_stream(torch.cuda.current_stream(self._device))  # its memory is not reused while a step reads it
        return sent

    def _arrived(self, data: Any, copied: torch.cuda.Event) -> Any:
        torch.cuda.current_stream(self._device).wait_event(copied)
        return self._deliver(data)

    def _load_late(self, load: Callable[[], Any]) -> Any:
        return self._deliver(load())


def _is_plain_host(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested and not tensor.requires_grad
