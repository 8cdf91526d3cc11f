"""Connecting, configuring and closing a World."""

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
import torch.distributed as dist

from abreast.comm.calls import format_ranks
from abreast.comm.distributed import DistributedTransport
from abreast.comm.shm import SharedMemoryTransport
from abreast.comm.transport import Alone, Lost, Transport
from abreast.comm.watchdog import Watchdog
from abreast.comm.world import World
from abreast.errors import CollectiveError, SetupError, unknown_name

TRANSPORTS = ("auto", "shm", "torch")
LINGER = 2.0
"""Seconds that a closing rank waits for the others, since its process may host the store."""

_open: dict[World, int] = {}
"""The worlds to close at exit, with their process ids: a forked child must not close its parent's."""


def alone(device: torch.device | str = "cpu", timeout: float = 1800.0) -> World:
    """A world of size 1. It never waits, but `timeout` also decides how soon a stall is named."""
    return World(Alone(), device=device, timeout=timeout)


def connect(
    store: dist.Store,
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
    """Connects the ranks that call this with the same store.

    Args:
        store: A torch.distributed store. It may serve several worlds.
        rank, size, local_rank, local_size, node_rank, device, timeout: As in `World`.
        transport: "shm", "torch" (gloo and NCCL), or "auto" for shared memory where it works.
        loopback: Whether gloo listens on 127.0.0.1 only.

    Returns:
        This rank's world.
    """
    if transport not in TRANSPORTS:
        raise unknown_name("transport", transport, TRANSPORTS)
    device = torch.device(device)
    placement: dict[str, Any] = {"device": device, "local_rank": local_rank, "local_size": local_size}
    if size == 1:
        return World(Alone(), node_rank=node_rank, timeout=timeout, **placement)
    store = dist.PrefixStore(f"abreast/{store.add(f'abreast/joined/{rank}', 1)}", store)
    rounds = count()

    def gather(numbers: list[int]) -> list[list[int]]:
        return _store_all_gather(dist.PrefixStore(f"call{next(rounds)}", store), rank, size, numbers, timeout)

    def distributed(name: str, rank: int, size: int) -> Transport:
        return DistributedTransport(dist.PrefixStore(name, store), rank, size, device, timeout, loopback)

    can_share = transport != "torch" and device.type == "cpu" and local_size == size
    nodes, sharing = zip(*gather([node_rank, can_share]), strict=True)
    chosen: Transport | None = SharedMemoryTransport.open(rank, size, gather, distributed) if all(sharing) else None
    if chosen is None and transport == "shm":
        raise SetupError(
            "The shared-memory transport needs CPU processes on one Linux host, and a few MB of memory they can share. "
            'Use "auto" or "torch".'
        )
    try:
        chosen = chosen or distributed("world", rank, size)
    except Lost as error:
        raise CollectiveError(
            f"rank {rank} cannot connect to the others ({error}). GLOO_SOCKET_IFNAME chooses the network interface."
        ) from error
    world = World(chosen, node_rank=node_rank, timeout=timeout, **placement)
    world.single_node = len(set(nodes)) == 1
    return watched(world, store)


def watched(world: World, store: dist.Store) -> World:
    """Starts a new world's watchdog on `store`, makes its node group, and closes it at exit. All ranks call it."""
    # A connection of its own, because a store serves one request at a time and some requests block.
    connection = store.clone()  # type: ignore[attr-defined]
    Watchdog(dist.PrefixStore("watch", connection), [world.member], world.size)
    _open[world] = os.getpid()
    world.node  # noqa: B018 (made now, so that a single rank may ask for it later)
    return world


def _store_all_gather(store: dist.Store, rank: int, size: int, numbers: list[int], timeout: float) -> list[list[int]]:
    """Gathers `numbers` before any transport exists. On a timeout it names the ranks that are missing."""
    keys = [str(other) for other in range(size)]
    store.set(str(rank), json.dumps(numbers))
    seconds = min(max(timeout, 30.0), 1e6)  # a short timeout is meant for collectives, not for importing torch
    try:
        store.wait(keys, timedelta(seconds=seconds))
    except RuntimeError as error:
        missing = [other for other in range(size) if not store.check([str(other)])]
        raise CollectiveError(f"{format_ranks(missing)} of {size} did not join within {seconds:g} s.") from error
    return [json.loads(value) for value in store.multi_get(keys)]


def set_timeout(world: World, seconds: float) -> None:
    world.member.timeout = seconds
    for transport in world.member.transports():
        transport.set_timeout(seconds)


def transport_name(world: World) -> str:
    return world.transport.name


def is_broken(world: World) -> bool:
    """Whether a collective has failed, so that every further call raises."""
    return world.member.failure is not None


def check_device_results(world: World) -> None:
    """Waits for the enqueued NCCL calls, and raises if they were aborted and their results are invalid."""
    member = world.member
    while member.queued and member.pending_on_device():
        time.sleep(0.001)
    if member.aborted:
        raise CollectiveError(member.failure)


def announce_finished(world: World) -> None:
    """Marks this rank's job as finished, so that ranks waiting for it fail. Once all have, the world can be reused."""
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
    """Closes the world and all its groups on this rank. Closing twice is harmless."""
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
