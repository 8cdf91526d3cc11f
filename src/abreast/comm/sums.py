"""In-place sums of flat tensors, for the gradient exchange: no extra round trip, copy or host sync."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from abreast.comm.calls import Signature, digest_of
from abreast.comm.channel import Channel, Handle
from abreast.comm.distributed import DistributedTransport
from abreast.comm.primitives import Gather, SumScatter, even_lengths


def make_sums(channel: Channel) -> Sums:
    transport = channel.transport
    return (
        OverlappedSums(channel) if transport.size > 1 and isinstance(transport, DistributedTransport) else Sums(channel)
    )


class Sums:
    """A world's in-place sums. An asynchronous one is deferred until it, or a later one, is waited for."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._deferred: deque[Callable[[], None]] = deque()

    def allocate(self, numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        transport = self._channel.transport
        if transport.size == 1:
            return transport.summable(numel, dtype, device)
        signature: Signature = ("summable", (), (("", dtype, (numel,)),))

        def work() -> Tensor:
            transport.meet(digest_of(signature))
            return transport.summable(numel, dtype, device)

        return self._channel.call(signature, work)

    def sum(self, flats: Sequence[Tensor], label: str, async_op: bool) -> Handle[None] | None:
        if self._channel.transport.size == 1:
            return Handle(lambda: None) if async_op else None
        signature: Signature = ("sum_in_place", (("label", label),), tuple([("", x.dtype, x.shape) for x in flats]))
        flats = [flat for flat in flats if flat.numel()]
        if async_op:
            return self._start(signature, flats)
        self._run(signature, flats)
        return None

    def sum_in_order(self, flats: Sequence[Tensor], label: str) -> None:
        transport = self._channel.transport
        if transport.size <= 2 or transport.sums_in_order:  # two numbers have only one sum
            self.sum(flats, label, async_op=False)
            return
        signature: Signature = ("sum_in_order", (("label", label),), tuple([("", x.dtype, x.shape) for x in flats]))

        def work() -> None:
            transport.meet(digest_of(signature))
            for flat in flats:
                lengths = even_lengths(len(flat), transport.size)
                flat.copy_(Gather(lengths).run(transport, SumScatter(lengths).run(transport, flat).to(flat.device)))

        self._channel.call(signature, work)

    def _run(self, signature: Signature, flats: Sequence[Tensor]) -> None:
        while self._deferred:
            self._deferred.popleft()()
        self._exchange(signature, flats)

    def _start(self, signature: Signature, flats: Sequence[Tensor]) -> Handle[None]:
        return self._defer(lambda: self._exchange(signature, flats))

    def _exchange(self, signature: Signature, flats: Sequence[Tensor]) -> None:
        self._channel.call(signature, self._channel.transport.sum_in_place, flats, digest_of(signature))

    def _defer(self, action: Callable[[], None]) -> Handle[None]:
        def flush() -> None:
            while action in self._deferred:
                self._deferred.popleft()()

        self._deferred.append(action)
        return Handle(flush)


class OverlappedSums(Sums):
    """Runs the sums in the background on a second process group, so that they cannot pair with other collectives.

    gloo aborts the process when the ranks' sizes differ, but checking them first costs a round trip: a quarter of a
    small model's step. So each rank predicts the next call from the earlier ones, and checks only a call that it did
    not predict. All ranks predict the same, so those that skip the check agree. If only some skip it, the ranks wait
    on different channels and the watchdog reports that.
    """

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self._sum_channel: Channel | None = None
        self._reset()
        channel.on_mismatch = self._reset

    def _reset(self) -> None:
        self._last_digest, self._repeats = 0, 0
        self._next_digest: dict[tuple[int, int], int] = {}
        self._deferred.clear()

    def _run(self, signature: Signature, flats: Sequence[Tensor]) -> None:
        self._start(signature, flats).wait()

    def _start(self, signature: Signature, flats: Sequence[Tensor]) -> Handle[None]:
        digest = digest_of(signature)
        predicted = self._record(digest)
        if predicted and not self._deferred:
            return Handle(self._launch(signature, flats))

        def check_and_sum() -> None:
            if not predicted:
                self._channel.call(signature, self._check, digest)
            self._launch(signature, flats)()

        return self._defer(check_and_sum)

    def _record(self, digest: int) -> bool:
        """Adds a call to the history, and returns whether the history predicted it."""
        history = self._last_digest, self._repeats
        predicted = self._next_digest.get(history, self._last_digest) == digest
        if not predicted:
            if len(self._next_digest) > 100_000:
                self._next_digest.clear()
            self._next_digest[history] = digest
        self._repeats = self._repeats + 1 if digest == self._last_digest else 0
        self._last_digest = digest
        return predicted

    def _check(self, digest: int) -> None:
        """Compares the ranks' digests. The first call also opens the second process group."""
        channel = self._channel
        channel.transport.meet(digest)
        if self._sum_channel is None:
            transport = channel.transport.split([list(range(channel.transport.size))])
            self._sum_channel = Channel(transport, channel.member, f"{channel.name}/sums", channel.ranks)

    def _launch(self, signature: Signature, flats: Sequence[Tensor]) -> Callable[[], None]:
        channel = self._sum_channel
        assert channel is not None and isinstance(channel.transport, DistributedTransport)
        call = channel.issue(signature)
        return partial(channel.block, call, channel.transport.start_sum(flats))
