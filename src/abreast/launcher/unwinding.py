"""After a failure, the caller waits for the workers that have a step to save, and calls them out of the next one."""

from __future__ import annotations

import enum
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from abreast import comm
from abreast.comm import World
from abreast.errors import CollectiveError
from abreast.launcher.process_group import job


class Stage(enum.Enum):
    """What a worker tells the caller."""

    HOLDING = enum.auto()
    """It would save a step if another rank failed."""
    SAVING = enum.auto()
    FINISHED = enum.auto()


def _is_worker(world: World) -> bool:
    return job.is_worker and not comm.shares_process(world)


def tell_caller(world: World, stage: Stage) -> None:
    if _is_worker(world) and job.on_message is not None:
        job.on_message(stage)


@contextmanager
def interruptible(world: World, may_leave: Callable[[FrameType | None], bool]) -> Iterator[None]:
    """Inside, the caller's SIGURG raises CollectiveError if `may_leave` allows. Elsewhere that signal is ignored."""
    if not _is_worker(world) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def leave(number: int, frame: FrameType | None) -> None:
        if world.member.failure and may_leave(frame):
            raise CollectiveError(world.member.failure)

    before = signal.signal(signal.SIGURG, leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGURG, before)
