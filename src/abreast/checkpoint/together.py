"""Runs file operations on several ranks, so that a failure on one raises on all."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from abreast.errors import CheckpointError

if TYPE_CHECKING:
    from abreast.comm import World


def together(world: World, work: Callable[[], Any], *, here: bool = True) -> list[Any]:
    """Collective: calls `work` on the ranks where `here` is true, and returns each rank's result or None.

    A CheckpointError on one rank is raised on all.
    """
    result, failure = None, None
    try:
        result = work() if here else None
    except CheckpointError as error:
        failure = error
    outcomes = world.all_gather_object((result, failure and str(failure)))
    if failure:
        raise failure
    for rank, (_, message) in enumerate(outcomes):
        if message:
            raise CheckpointError(f"{message} (On rank {rank}.)")
    return [result for result, _ in outcomes]
