"""Making a World, and ending it."""

from __future__ import annotations

import atexit
import json
import os
import sys
import time
from datetime import timedelta
from itertools import count
from typing import Any

import torch

from abreast.comm.calls import name_ranks
from abreast.comm.distributed import Distributed
from abreast.comm.shm import SharedMemory
from abreast.comm.transport import Alone, Lost, Transport
from abreast.comm.watchdog import Watchdog
from abreast.comm.world import World
from abreast.errors import CollectiveError, SetupError, unknown_name

TRANSPORTS = ("auto", "shm", "torch")
LINGER = 2.0

_open: dict[World, int] = {}


def alone(device: torch.device | str = "cpu") -> World:
    return World(Alone(), device=device)


def connect(
    store: Any,
    *,
    rank: int,
    size: int,
    local_rank: int,
    local_size: int,
    node_rank: int,
    device: torch.device | str,
    transport: str = "auto",
    timeout: float = 1800.0,
    loopback: bool,
) -> World:
    """Joins the ranks that call this with the same torch.distributed store. It may be used for several worlds."""
    if transport not in TRANSPORTS:
        raise unknown_name("transport", transport, TRANSPORTS)
    device = torch.device(device)
    place: dict[str, Any] = {"device": device, "local_rank": local_rank, "local_size": local_size}
    if size == 1:
        return World(Alone(), node_rank=node_rank, timeout=timeout, **place)
    prefixed = torch.distributed.PrefixStore
    store = prefixed(f"abreast/{store.add(f'abreast/joined/{rank}', 1)}", store)
    rounds = count()

    def gather(numbers: list[int]) -> list[list[int]]:
        return _roll_call(prefixed(f"call{next(rounds)}", store), rank, size, numbers, timeout)

    def distributed(name: str, rank: int, size: int) -> Transport:
        return Distributed(prefixed(name, store), rank, size, device, timeout, loopback)

    can_share = transport != "torch" and device.type == "cpu" and local_size == size
    nodes, sharing = zip(*gather([node_rank, can_share]), strict=True)
    chosen: Transport | None = SharedMemory.open(rank, size, gather, distributed) if all(sharing) else None
    if chosen is None and transport == "shm":
        raise SetupError(
            "The shared-memory transport needs CPU processes on one Linux host, and a few MB free in /dev/shm. "
            'Use "auto" or "torch".'
        )
    try:
        chosen = chosen or distributed("world", rank, size)
    except Lost as error:
        raise CollectiveError(
            f"rank {rank} cannot connect to the others ({error}). GLOO_SOCKET_IFNAME chooses the network interface."
        ) from error
    world = World(chosen, node_rank=node_rank, timeout=timeout, **place)
    world.single_node = len(set(nodes)) == 1
    return watched(world, store)


def watched(world: World, store: Any) -> World:
    """Gives a new world hang diagnosis through `store`, its node group, and a clean end at exit. All ranks call it."""
    # A connection of its own, because a store serves one request at a time and some requests block.
    Watchdog(torch.distributed.PrefixStore("watch", store.clone()), [world.member], world.size)
    _open[world] = os.getpid()
    world.node  # noqa: B018 (made now, so that a single rank may ask for it later)
    return world


def _roll_call(store: Any, rank: int, size: int, numbers: list[int], timeout: float) -> list[list[int]]:
    keys = [str(other) for other in range(size)]
    store.set(str(rank), json.dumps(numbers))
    patience = min(max(timeout, 30.0), 1e6)  # a short timeout is meant for collectives, not for importing torch
    try:
        store.wait(keys, timedelta(seconds=patience))
    except RuntimeError as error:
        missing = [other for other in range(size) if not store.check([str(other)])]
        raise CollectiveError(f"{name_ranks(missing)} of {size} did not join within {patience:g} s.") from error
    return [json.loads(value) for value in store.multi_get(keys)]


def set_timeout(world: World, seconds: float) -> None:
    world.member.timeout = seconds
    for transport in world.member.transports():
        transport.set_timeout(seconds)


def transport_name(world: World) -> str:
    return world.transport.name


def is_broken(world: World) -> bool:
    """Whether a failure has left the ranks out of step, so that every further call raises."""
    return world.member.failure is not None


def check_device_results(world: World) -> None:
    """Waits for the calls that were left to the device, and raises if they were aborted and their results are wrong."""
    member = world.member
    while member.queued and member.unfinished():
        time.sleep(0.001)
    if member.aborted:
        raise CollectiveError(member.failure)


def announce_finished(world: World) -> None:
    """This rank's work is over, so whoever waits for it fails. Once all have said so, the world can be used again."""
    member = world.member
    member.finished += 1
    member.warned.clear()
    if member.watchdog:
        member.watchdog.announce(member)


def abort(world: World, reason: str) -> None:
    """Breaks the world: every rank that waits in a collective, or enters one, raises CollectiveError(reason)."""
    for member in (world.member, *world.member.siblings):
        member.fail(reason)


def close(world: World) -> None:
    """Ends this rank's part in the world and all its groups. Closing twice is harmless."""
    member = world.member
    if member.watchdog:
        announce_finished(world)
        if _open.pop(world, None):
            failed = member.ending != "has finished"
            member.watchdog.leave(LINGER / 4 if failed or member.failure else LINGER)
        member.watchdog.drop(member)
    member.fail("This world has been closed.")
    for transport in member.transports():
        transport.close()


@atexit.register
def _close_all() -> None:
    error = getattr(sys, "last_value", None)
    for world, pid in list(_open.items()):
        if pid == os.getpid():
            if error is not None:
                world.member.ending = f"has ended with {error!r}"
            close(world)
