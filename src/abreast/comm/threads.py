"""Ranks that are threads of one process, alone or joined with the threads of other processes."""

from __future__ import annotations

import os
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from abreast.comm.channel import Channel, Member
from abreast.comm.transport import TICK, Mismatch, Transport, fold
from abreast.comm.watchdog import Watchdog
from abreast.comm.world import World
from abreast.errors import CollectiveError


class Meeting:
    """Where `count` threads hand in a value each. The last to come makes one result of them, for all."""

    def __init__(self, count: int) -> None:
        self.count, self._changed = count, threading.Condition()
        self._values: dict[int, Any] = {}
        self._outcome: list[tuple[Any, BaseException | None]] = []

    def join(self, index: int, value: Any, combine: Callable[[list[Any]], Any], tick: Callable[[], None]) -> Any:
        with self._changed:
            values, outcome = self._values, self._outcome
            values[index] = value
            last = len(values) == self.count
            if last:
                self._values, self._outcome = {}, []
            while not last and not outcome:
                if not self._changed.wait(TICK) and not outcome:
                    tick()
        if last:
            try:
                outcome.append((combine([values[index] for index in range(self.count)]), None))
            except BaseException as error:
                outcome.append((None, error))
            with self._changed:
                self._changed.notify_all()
        result, failure = outcome[0]
        if failure is not None:
            raise failure
        return result


class Threads(Transport):
    """`places[rank]` is that rank's process, as a rank of `across`. A process's ranks are consecutive."""

    name = "threads"

    def __init__(self, rank: int, places: list[int], meeting: Meeting, across: Transport | None) -> None:
        super().__init__(rank, len(places))
        self._places, self._meeting, self._across = places, meeting, across
        self._index = rank - places.index(places[rank])
        if across:
            self.name, self.nccl = f"threads+{across.name}", across.nccl

    def all_gather(self, flat: Tensor) -> Tensor:
        return self._together(flat, self._gather).to(flat.device, copy=True)

    def all_reduce(self, flat: Tensor, op: str) -> Tensor:
        def combine(flats: list[Tensor]) -> Tensor:
            total = fold([flat.to(flats[0].device) for flat in flats], op)
            return self._across.all_reduce(total, op) if self._across else total

        return self._together(flat, combine).to(flat.device, copy=True)

    def meet(self, digest: int, number: int = 0) -> list[int]:
        def combine(pairs: list[tuple[int, int]]) -> list[Any]:
            if self._across is None:
                return pairs
            self._across.expect(0)
            return self._gather(list(torch.tensor(pairs, device="cpu"))).tolist()

        digests, numbers = zip(*self._together((digest, number), combine), strict=True)
        if len(set(digests)) > 1:
            raise Mismatch
        return list(numbers)

    def split(self, groups: list[list[int]]) -> Transport:
        def combine(_: list[None]) -> dict[int, Transport]:
            made: dict[int, Transport] = {}
            for group in groups:
                homes = sorted({self._places[rank] for rank in group})
                across = None
                if self._across and len(homes) > 1:
                    rest = [[home] for home in range(self._across.size) if home not in homes]
                    across = self._across.split(sorted([homes, *rest]))
                here = [rank for rank in group if self._places[rank] == self._places[self.rank]]
                places, meeting = [homes.index(self._places[rank]) for rank in group], Meeting(len(here))
                made.update({rank: Threads(group.index(rank), places, meeting, across) for rank in here})
            return made

        return self._together(None, combine)[self.rank]

    def set_timeout(self, seconds: float) -> None:
        if self._across:
            self._across.set_timeout(seconds)

    def _together(self, value: Any, combine: Callable[[list[Any]], Any]) -> Any:
        def lead(values: list[Any]) -> Any:
            if self._across:
                self._across.tick = self.tick
            return combine(values)

        return self._meeting.join(self._index, value, lead, self.tick)

    def _gather(self, flats: list[Tensor]) -> Tensor:
        flats = [flat.to(flats[0].device) for flat in flats]
        if self._across is None:
            return torch.stack(flats)
        counts = [self._places.count(home) for home in range(self._across.size)]
        padded = torch.cat(flats + flats[:1] * (max(counts) - len(flats)))
        homes = self._across.all_gather(padded).view(len(counts), max(counts), -1)
        return torch.cat([rows[:count] for rows, count in zip(homes, counts, strict=True)])


def local_store() -> Any:
    """A store for this process alone. torch has no HashStore on Windows; a FileStore removes its file when freed."""
    if hasattr(torch.distributed, "HashStore"):
        return torch.distributed.HashStore()
    return torch.distributed.FileStore(os.path.join(tempfile.gettempdir(), f"abreast-{uuid.uuid4().hex}"), 1)


def thread_worlds(
    devices: Sequence[torch.device | str],
    across: World | None = None,
    timeout: float = 1800.0,
    wrap: Callable[[Transport, torch.device], Transport] = lambda transport, device: transport,
) -> list[World]:
    """One World for each thread of this process. All ranks of `across` call it together, and their threads join."""
    places, home, link, store = [0] * len(devices), 0, None, local_store()
    nodes = [across.node_rank if across else 0]
    if across is not None and across.size > 1:
        counts, nodes = zip(*across.all_gather_object((len(devices), across.node_rank)), strict=True)  # type: ignore[assignment]
        places, home = [place for place, count in enumerate(counts) for _ in range(count)], across.rank
        channel, watchdog = across._channel, across._member.watchdog
        link = channel.call(("thread_worlds", (), ()), channel.transport.split, [list(range(across.size))])
        prefix = f"{channel.name}/threads{across._member.issued[channel.name]}"
        store = watchdog and watchdog.store and torch.distributed.PrefixStore(prefix, watchdog.store)
    meeting, siblings, first = Meeting(len(devices)), Siblings(len(devices)), places.index(home)
    on_node = [rank for rank, place in enumerate(places) if nodes[place] == nodes[home]]
    worlds = [
        World(
            wrap(Threads(rank, places, meeting, link), torch.device(device)),
            device=device,
            local_rank=on_node.index(rank),
            local_size=len(on_node),
            node_rank=nodes[home],
            timeout=timeout,
        )
        for rank, device in enumerate(devices, first)
    ]
    for world in worlds:
        share_process(world, siblings)
    if store and len(places) > 1:
        Watchdog(store, siblings.members, len(places))
    return worlds


class Siblings:
    """The `count` ranks that are threads of one process."""

    def __init__(self, count: int) -> None:
        self.meeting, self.lock = Meeting(count), threading.Lock()
        self.members: list[Member] = []
        self.ranks: list[int] = []


def share_process(world: World, siblings: Siblings) -> None:
    member, count = world._member, siblings.meeting.count
    with siblings.lock:
        index = len(siblings.members)
        siblings.members.append(member)
        siblings.ranks.append(world.rank)
    member.siblings = siblings.members
    if count > 1:
        transport = Threads(index, [0] * count, siblings.meeting, None)
        member.turns = Channel(transport, member, f"turns{siblings.ranks[0]}", siblings.ranks)


def shares_process(world: World) -> bool:
    return world._member.turns is not None


@contextmanager
def taking_turns(world: World) -> Iterator[None]:
    """All threads of a process enter together, and each runs the block (with no collective) while the others wait."""
    turns = world._member.turns
    if turns is None:
        yield
        return

    def wait(count: int) -> None:
        for _ in range(count):
            turns.call(("taking_turns", (), ()), turns.transport.meet, 0)

    index, count = turns.transport.rank, turns.transport.size
    wait(index + 1)
    try:
        yield
    except Exception:
        with suppress(CollectiveError):
            wait(count - index)
        raise
    wait(count - index)
