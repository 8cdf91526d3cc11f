"""What the core needs to know about ranks that are threads of one process."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from abreast.comm.world import World
from abreast.errors import CollectiveError


def shares_process(world: World) -> bool:
    """Whether other ranks are threads of this rank's process."""
    return world.member.turns is not None


@contextmanager
def taking_turns(world: World) -> Iterator[None]:
    """All threads of a process enter together, and each runs the block (with no collective) while the others wait."""
    turns = world.member.turns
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
