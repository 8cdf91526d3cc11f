"""Runs file operations on several ranks, so that a failure on one raises on all."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from abreast.checkpoint.manifest import Damaged
from abreast.errors import CheckpointError

if TYPE_CHECKING:
    from abreast.comm import World


def together(world: World, work: Callable[[], Any], *, here: bool = True) -> list[Any]:
    """Collective: calls `work` on the ranks where `here` is true, and returns each rank's result or None.

    A CheckpointError on one rank is raised on all, with its class.
    """
    result, failure = None, None
    try:
        result = work() if here else None
    except CheckpointError as error:
        failure = error
    outcomes = world.all_gather_object((result, failure and (type(failure), str(failure))))
    for rank, (_, failed) in enumerate(outcomes):
        if failure and failed and type(failure) is failed[0]:
            raise failure
        if failed:  # all raise the first rank's class, so that they also catch it alike
            raise failed[0](failed[1] if world.is_main and failed[0] is Damaged else f"{failed[1]} (On rank {rank}.)")
    return [result for result, _ in outcomes]
