"""The current World: this thread's, or else the process's."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from abreast.comm.channel import Tape
from abreast.comm.world import World


class _Current(threading.local):
    def __init__(self) -> None:
        self.world: World | None = None  # torch 2.9's compiler would take a class attribute for the value


_thread = _Current()
_process: list[World | None] = [None]


def current() -> World | None:
    return _thread.world or _process[0]


def set_current(world: World | None) -> None:
    """Sets the process's world, which threads without one of their own see."""
    _process[0] = world


@contextmanager
def using(world: World) -> Iterator[World]:
    """Makes `world` this thread's for the block."""
    before, _thread.world = _thread.world, world
    world.member.thread = threading.get_ident()
    try:
        yield world
    finally:
        _thread.world = before


def taking_part(world: World, present: bool) -> Tape:
    """A context for one micro-batch's forward and backward. `present` is whether this rank has data. See `Tape`."""
    return Tape(world.member, present)
