"""A rank's exception or death, as the error that its caller gets."""

from __future__ import annotations

import contextlib
import pickle
import signal
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

from abreast.errors import CollectiveError, WorkerError


class Failure(NamedTuple):
    rank: int
    text: str
    kinds: Sequence[type] = ()
    """The exception's class and its bases, the most specific first."""
    died: bool = False

    @classmethod
    def of(cls, rank: int, error: BaseException) -> Failure:
        trace = error.__traceback__
        while trace and trace.tb_next and trace.tb_frame.f_globals.get("__package__") == __package__:
            trace = trace.tb_next
        lines = "".join(traceback.format_exception(type(error), error, trace)).rstrip()
        headline = f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
        kinds = [kind for kind in type(error).__mro__ if issubclass(kind, Exception)]
        return cls(rank, f"rank {rank} raised {headline}\n\nOn rank {rank}: {lines}", kinds)

    @classmethod
    def of_death(cls, rank: int, status: int) -> Failure:
        if status >= 0:
            return cls(rank, f"rank {rank} ended with exit code {status} before it had finished.", died=True)
        name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
        hint = {
            signal.SIGKILL: " That is usually the system running out of memory: use fewer processes or loader workers, "
            "or a smaller micro_batch_size.",
            signal.SIGBUS: " That is usually shared memory running out: make /dev/shm larger.",
        }.get(-status, "")  # type: ignore[call-overload]
        return cls(rank, f"rank {rank} was killed by {name}.{hint}", died=True)

    def error(self) -> WorkerError:
        return _worker_error(self.text, self.kinds)


def cause_among(failures: Sequence[Failure]) -> Failure:
    """A death explains the exceptions, and any exception explains the broken collectives of the others."""
    return min(failures, key=lambda failure: (not failure.died, CollectiveError in failure.kinds, failure.rank))


def _worker_error(text: str, kinds: Sequence[type]) -> WorkerError:
    """A WorkerError that `except OriginalType` catches too."""
    for kind in kinds:
        if issubclass(WorkerError, kind) or issubclass(kind, (StopIteration, WorkerError)):
            break
        with contextlib.suppress(Exception):  # some classes cannot be combined, or cannot be made without arguments
            members = {"__str__": lambda _: text, "__reduce__": lambda _: _reduced(text, kinds)}
            both: Any = type("WorkerError", (WorkerError, kind), {"__module__": WorkerError.__module__, **members})
            error = both.__new__(both)
            error.args = (text,)
            return error
    return WorkerError(text)


def _reduced(text: str, kinds: Sequence[type]) -> tuple[Any, ...]:
    try:
        pickle.dumps(kinds)
    except (pickle.PicklingError, AttributeError):
        kinds = ()
    return _worker_error, (text, kinds)
