"""Collectives among the threads of one process, alone or joined with the threads of other processes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast.comm.channel import Channel
from abreast.comm.transport import TICK, Mismatch, Transport, fold
from abreast.comm.watchdog import Watchdog
from abreast.comm.world import World
from abreast.launcher.rendezvous import local_store


class Exchange:
    """A barrier to which `count` threads bring a value each. The last to arrive combines them, for all."""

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

    def __init__(self, rank: int, places: list[int], exchange: Exchange, across: Transport | None) -> None:
        super().__init__(rank, len(places))
        self._places, self._exchange, self._across = places, exchange, across
        self._index = rank - places.index(places[rank])
        if across:
            self.name, self.nccl = f"threads+{across.name}", across.nccl

    def all_gather(self, flat: Tensor) -> Tensor:
        return self._combine(flat, self._gather).to(flat.device, copy=True)

    def all_reduce(self, flat: Tensor, op: str) -> Tensor:
        def combine(flats: list[Tensor]) -> Tensor:
            total = fold([flat.to(flats[0].device) for flat in flats], op)
            return self._across.all_reduce(total, op) if self._across else total

        return self._combine(flat, combine).to(flat.device, copy=True)

    def meet(self, digest: int, number: int = 0) -> list[int]:
        def combine(pairs: list[tuple[int, int]]) -> list[Any]:
            if self._across is None:
                return pairs
            self._across.expect(0)
            return self._gather(list(torch.tensor(pairs, device="cpu"))).tolist()

        digests, numbers = zip(*self._combine((digest, number), combine), strict=True)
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
                places, exchange = [homes.index(self._places[rank]) for rank in group], Exchange(len(here))
                made.update({rank: Threads(group.index(rank), places, exchange, across) for rank in here})
            return made

        return self._combine(None, combine)[self.rank]

    def set_timeout(self, seconds: float) -> None:
        if self._across:
            self._across.set_timeout(seconds)

    def _combine(self, value: Any, combine: Callable[[list[Any]], Any]) -> Any:
        def lead(values: list[Any]) -> Any:
            if self._across:
                self._across.tick = self.tick
            return combine(values)

        return self._exchange.join(self._index, value, lead, self.tick)

    def _gather(self, flats: list[Tensor]) -> Tensor:
        flats = [flat.to(flats[0].device) for flat in flats]
        if self._across is None:
            return torch.stack(flats)
        counts = [self._places.count(home) for home in range(self._across.size)]
        padded = torch.cat(flats + flats[:1] * (max(counts) - len(flats)))
        homes = self._across.all_gather(padded).view(len(counts), max(counts), -1)
        return torch.cat([rows[:count] for rows, count in zip(homes, counts, strict=True)])


def thread_worlds(
    devices: Sequence[torch.device | str],
    across: World | None = None,
    timeout: float = 1800.0,
    wrap: Callable[[Transport, torch.device], Transport] = lambda transport, device: transport,
) -> list[World]:
    """One World for each thread of this process. All ranks of `across` call it together, and their threads join."""
    places, home, link = [0] * len(devices), 0, None
    store: Any = local_store()
    nodes = [across.node_rank if across else 0]
    if across is not None and across.size > 1:
        counts, nodes = zip(*across.all_gather_object((len(devices), across.node_rank)), strict=True)  # type: ignore[assignment]
        places, home = [place for place, count in enumerate(counts) for _ in range(count)], across.rank
        channel, watchdog = across.channel, across.member.watchdog
        link = channel.call(("thread_worlds", (), ()), channel.transport.split, [list(range(across.size))])
        prefix = f"{channel.name}/threads{across.member.issued[channel.name]}"
        store = watchdog and watchdog.store and torch.distributed.PrefixStore(prefix, watchdog.store)
    exchange, first = Exchange(len(devices)), places.index(home)
    on_node = [rank for rank, place in enumerate(places) if nodes[place] == nodes[home]]
    worlds = [
        World(
            wrap(Threads(rank, places, exchange, link), torch.device(device)),
            device=device,
            local_rank=on_node.index(rank),
            local_size=len(on_node),
            node_rank=nodes[home],
            timeout=timeout,
        )
        for rank, device in enumerate(devices, first)
    ]
    members, turns = [world.member for world in worlds], Exchange(len(devices))
    ranks = [world.rank for world in worlds]
    for index, member in enumerate(members):
        member.siblings = members
        if len(members) > 1:  # `taking_turns` has a channel of its own, among this process's threads only
            member.turns = Channel(Threads(index, [0] * len(members), turns, None), member, f"turns{first}", ranks)
    if store and len(places) > 1:
        Watchdog(store, members, len(places))
    return worlds
