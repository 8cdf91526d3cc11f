"""A rank's exception or death, as the error that its caller gets."""

from __future__ import annotations

import contextlib
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

from abreast.errors import CollectiveError, WorkerError
from abreast.launcher.trials import is_pruning

_HIDDEN = ("abreast.launcher.", "abreast.backends.")
"""The modules whose frames are dropped from the start of a rank's traceback."""


class Failure(NamedTuple):
    """A picklable record of how a rank failed."""

    rank: int
    text: str
    kinds: Sequence[type] = ()
    """The exception's class and its bases, the most specific first."""
    attributes: Sequence[tuple[str, Any]] = ()
    died: bool = False
    """Whether a process died: the rank's own, or one of its loader workers."""
    pruning: Exception | None = None
    """Optuna's TrialPruned. It is raised as it is, since Optuna logs its text as the reason."""

    @classmethod
    def of(cls, rank: int, error: BaseException) -> Failure:
        if isinstance(inner := vars(error).get("_failure"), Failure):  # of a rank that is one of this rank's threads
            return inner
        trace = error.__traceback__
        while trace and trace.tb_next and str(trace.tb_frame.f_globals.get("__name__")).startswith(_HIDDEN):
            trace = trace.tb_next
        lines = "".join(traceback.format_exception(type(error), error, trace)).rstrip()
        headline = f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
        kinds = [kind for kind in type(error).__mro__ if issubclass(kind, Exception)]
        attributes = [(name, value) for name, value in vars(error).items() if name != "__notes__"]
        if isinstance(error, OSError):
            attributes += [(name, getattr(error, name)) for name in ("errno", "strerror", "filename")]
        text = f"rank {rank} raised {headline}\n\nOn rank {rank}: {lines}"
        return cls(rank, text, kinds, attributes, _is_loaders_death(error), error if is_pruning(error) else None)

    @classmethod
    def of_death(cls, rank: int, status: int) -> Failure:
        if status >= 0:
            return cls(rank, f"rank {rank} ended with exit code {status} before it had finished.", died=True)
        name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
        hint = {
            "SIGKILL": " That is usually the system running out of memory: use fewer processes or loader workers, "
            "or a smaller micro_batch_size.",
            "SIGBUS": " That is usually shared memory running out: make /dev/shm larger.",
        }.get(name, "")
        return cls(rank, f"rank {rank} was killed by {name}.{hint}", died=True)

    def error(self) -> Exception:
        """A WorkerError that `except OriginalType` catches too."""
        if self.pruning is not None:
            return self.pruning
        error = WorkerError(self.text)
        members = {"__module__": WorkerError.__module__, "__str__": _text, "__reduce__": _reduce}
        for kind in self.kinds:
            if issubclass(WorkerError, kind) or issubclass(kind, (WorkerError, StopIteration, SyntaxError)):
                break  # the last two mean something else to a loop and to a traceback
            with contextlib.suppress(Exception):  # some classes cannot be combined, or made without arguments
                both: Any = type("WorkerError", (WorkerError, kind), members)
                error = kind.__new__(both) if issubclass(kind, OSError) else both.__new__(both)
                error.args = (self.text,)
                break
        for name, value in self.attributes:
            with contextlib.suppress(Exception):
                setattr(error, name, value)
        vars(error)["_failure"] = self
        return error


def _is_loaders_death(error: BaseException) -> bool:
    """torch has no class for it."""
    return type(error) is RuntimeError and str(error).startswith("DataLoader worker (pid")


def add_note(error: Exception, note: str) -> None:
    """Our own errors get it in their message, and the user's below theirs."""
    if isinstance(error, (CollectiveError, WorkerError)):
        error.args = (f"{error}\n{note}",)
        if isinstance(failure := vars(error).get("_failure"), Failure):
            vars(error)["_failure"] = failure._replace(text=error.args[0])
    elif sys.version_info >= (3, 11):
        error.add_note(note)
    else:
        print(f"abreast: {note}", file=sys.stderr)


def _text(error: WorkerError) -> str:
    return vars(error)["_failure"].text


def _reduce(error: WorkerError) -> tuple[Any, ...]:
    return Failure.error, (vars(error)["_failure"],)


def cause_among(failures: Sequence[Failure]) -> Failure:
    """Takes failures in the order they came. A death explains exceptions, and those explain broken collectives."""
    first = min(failures, key=lambda failure: (not failure.died, CollectiveError in failure.kinds))
    alike = (failure for failure in failures if (failure.died, failure.kinds) == (first.died, first.kinds))
    return min(alike, key=lambda failure: failure.rank)
