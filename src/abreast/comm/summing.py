"""The engine's exchange: summing flat tensors in place, with no round trip or host read besides the sum itself."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from abreast.comm.calls import Signature, digest_of
from abreast.comm.channel import Channel, Handle
from abreast.comm.distributed import Distributed
from abreast.comm.world import World


def summable(world: World, numel: int, dtype: torch.dtype) -> Tensor:
    """Flat zeros on the world's device that `sum_in_place` sums, whole or in slices, with no staging copy."""
    transport = world._transport
    if world.size == 1:
        return transport.summable(numel, dtype, world.device)
    signature: Signature = ("summable", (), (("", dtype, (numel,)),))

    def make() -> Tensor:
        transport.meet(digest_of(signature))
        return transport.summable(numel, dtype, world.device)

    return world._channel.call(signature, make)


def overlaps(world: World) -> bool:
    """Whether `sum_in_place(async_op=True)` really runs in the background. Otherwise it runs in `wait()`."""
    return world.size > 1 and isinstance(world._transport, Distributed)


def sum_in_place(world: World, flats: Sequence[Tensor], label: str, async_op: bool = False) -> Handle[None] | None:
    """Sums flat tensors of any dtypes over the ranks as one exchange, to the same bits on every rank and in every run.

    Ranks start their asynchronous calls in the same order, though not at the same point among other collectives.
    They wait for them at the same point.
    """
    if world.size == 1:
        return Handle(lambda: None) if async_op else None
    signature: Signature = ("sum_in_place", (("label", label),), tuple([("", x.dtype, x.shape) for x in flats]))
    flats = [flat for flat in flats if flat.numel()]
    sums = world._sums
    if sums is None:
        sums = world._sums = Overlapped(world._channel) if overlaps(world) else Sums(world._channel)
    if async_op:
        return sums.start(signature, flats)
    sums.run(signature, flats)
    return None


class Sums:
    """Puts each asynchronous sum off until somebody waits for it or for a later one."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.put_off: deque[Callable[[], None]] = deque()

    def run(self, signature: Signature, flats: Sequence[Tensor]) -> None:
        while self.put_off:
            self.put_off.popleft()()
        self.sum(signature, flats)

    def start(self, signature: Signature, flats: Sequence[Tensor]) -> Handle[None]:
        return self.later(lambda: self.sum(signature, flats))

    def sum(self, signature: Signature, flats: Sequence[Tensor]) -> None:
        self.channel.call(signature, self.channel.transport.sum_in_place, flats, digest_of(signature))

    def later(self, action: Callable[[], None]) -> Handle[None]:
        def catch_up() -> None:
            while action in self.put_off:
                self.put_off.popleft()()

        self.put_off.append(action)
        return Handle(catch_up)


class Overlapped(Sums):
    """Sums on a second process group, where they cannot pair up with other collectives.

    gloo aborts the process when sizes differ, and comparing them first would cost a round trip. So all ranks guess
    each call from the ones before it, and only a call that was not guessed is compared. A rank that skips the
    comparison is making the guessed call, so all that skip it agree; if another does not, the watchdog reports it.
    """

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self.lane: Channel | None = None
        self.forget()
        channel.after_disagreement = self.forget

    def forget(self) -> None:
        self.last, self.repeats = 0, 0
        self.followers: dict[tuple[int, int], int] = {}
        self.put_off.clear()

    def run(self, signature: Signature, flats: Sequence[Tensor]) -> None:
        self.start(signature, flats).wait()

    def start(self, signature: Signature, flats: Sequence[Tensor]) -> Handle[None]:
        digest = digest_of(signature)
        guessed = self.guessed(digest)
        if guessed and not self.put_off:
            return Handle(self.begin(signature, flats))

        def compare_and_sum() -> None:
            if not guessed:
                self.channel.call(signature, self.compare, digest)
            self.begin(signature, flats)()

        return self.later(compare_and_sum)

    def guessed(self, digest: int) -> bool:
        history = self.last, self.repeats
        right = self.followers.get(history, self.last) == digest
        if not right:
            if len(self.followers) > 100_000:
                self.followers.clear()
            self.followers[history] = digest
        self.last, self.repeats = digest, self.repeats + 1 if digest == self.last else 0
        return right

    def compare(self, digest: int) -> None:
        channel = self.channel
        channel.transport.meet(digest)
        if self.lane is None:
            twin = channel.transport.split([list(range(channel.transport.size))])
            self.lane = Channel(twin, channel.member, f"{channel.name}/sums", channel.ranks)

    def begin(self, signature: Signature, flats: Sequence[Tensor]) -> Callable[[], None]:
        lane = self.lane
        assert lane is not None and isinstance(lane.transport, Distributed)
        call = lane.issue(signature)
        return partial(lane.block, call, lane.transport.start_sum(flats))
