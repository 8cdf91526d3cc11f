"""The errors that a program may want to catch. Bad arguments raise plain ValueError or TypeError."""

from collections.abc import Iterable

__all__ = [
    "AbreastError",
    "AbreastWarning",
    "CheckpointError",
    "CollectiveError",
    "DataError",
    "NonFiniteError",
    "SetupError",
    "WorkerError",
]


class AbreastError(RuntimeError):
    """The base of the errors below."""


class SetupError(AbreastError, ValueError):
    """The arguments, the hardware and the launcher's environment do not fit together."""


class DataError(AbreastError, ValueError):
    """The data cannot be counted, cut or repeated, or differs between ranks."""


class CollectiveError(AbreastError):
    """Ranks disagree about a collective call, or one of them never arrived."""


class WorkerError(AbreastError):
    """A worker process failed or died."""


class DriftError(AbreastError):
    """The ranks' weights differ. Programs catch it as an AbreastError."""


class CheckpointError(AbreastError):
    """A checkpoint or a run folder cannot be written, read or used for this run."""


class NonFiniteError(AbreastError, FloatingPointError):
    """The loss or the gradients were NaN or infinite more often than allowed."""


class AbreastWarning(UserWarning):
    """Something that the run survives but its owner should know."""


OWN_SCORE = "A callback adds a score of its own in `on_logs`: run.logs[{name!r}] = value, or None in a row without one."


def unknown_name(what: str, given: object, choices: Iterable[object]) -> SetupError:
    return SetupError(f"Unknown {what} {given!r}. Choose one of: {', '.join(map(repr, choices))}.")


def unknown_column(name: str, columns: Iterable[str]) -> SetupError:
    return SetupError(f"{unknown_name('metric', name, columns)} {OWN_SCORE.format(name=name)}")


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:  # type: ignore[operator]
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
