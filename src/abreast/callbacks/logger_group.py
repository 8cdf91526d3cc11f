"""Passes a run's records to its loggers, in the calling process."""

from __future__ import annotations

import json
import mmap
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

from abreast.callbacks.base import Logger, Record
from abreast.callbacks.loggers.csv import CSVLogger
from abreast.callbacks.loggers.files import FileLogger, Given, is_superseded, lines_backwards
from abreast.callbacks.loggers.jsonl import LOG_NAME, JSONLinesLogger
from abreast.callbacks.loggers.media import media_kind
from abreast.checkpoint.manager import SAVING
from abreast.errors import AbreastWarning
from abreast.launcher import is_pruning
from abreast.run import IN_ORDER
from abreast.storage.claims import Claim
from abreast.storage.mirror import upload_now
from abreast.storage.paths import as_location


class LoggerGroup:
    """The user's loggers, the run's JSON Lines log and the progress display. One that raises is dropped.

    Once the `claim` on `run_dir` is lost to another job, `deliver` raises, which ends the fit. So does a
    logger's `optuna.TrialPruned`.
    """

    def __init__(
        self, loggers: Sequence[Logger], *, run_dir: Given, progress: bool, claim: Claim | None = None
    ) -> None:
        self._loggers, self._claim = list(loggers), claim
        files = [logger for logger in loggers if isinstance(logger, FileLogger)]
        paths = [logger.resolve_path(run_dir).resolve() for logger in files]
        if len(set(paths)) < len(paths):
            raise ValueError(f"Two loggers would write to {max(paths, key=paths.count)}. Give each its own path.")
        self._own_log: FileLogger | None = None
        if run_dir is not None and (own := (as_location(run_dir) / LOG_NAME).resolve()) in paths:
            self._own_log = files[paths.index(own)]
        elif run_dir is not None:
            self._own_log = JSONLinesLogger()
            self._loggers.insert(0, self._own_log)
        self._drops_media = all(type(logger) is CSVLogger for logger in self._loggers)
        if progress:
            from abreast.callbacks.progress import Progress  # imports tqdm

            self._loggers.append(Progress())
        self.active = bool(self._loggers)
        self._open: list[Logger] = []
        self._started = False
        self._last = (0, 0)
        self._media_step, self._media_names = 0, Counter[tuple[str, str]]()

    def deliver(self, records: Sequence[Record]) -> None:
        """Logs and flushes the records. A "start" record closes the loggers and opens them again."""
        if self._claim and self._claim.lost:
            raise self._claim.lost
        saving = any(record["kind"] == SAVING for record in records)
        begin, records = 0, [record for record in records if record["kind"] != SAVING] if saving else records
        for index, record in enumerate(records):
            if record["kind"] == "start":
                self._log(records[begin:index])
                self._start(record)
                begin = index + 1
        self._log(records[begin:])
        if saving:
            upload_now()

    def close(self) -> None:
        self._started = False
        while self._open:
            logger = self._open.pop()
            try:
                logger.close()
            except Exception as error:
                if is_pruning(error):
                    self.close()
                    raise
                _warn(logger, error, "at the end of the fit.")

    def _start(self, record: Record) -> None:
        start = {**record, "restarted": self._started}
        undelivered = start.pop("undelivered", ())
        self.close()
        self._started, self._open = True, list(self._loggers)
        self._media_names.clear()
        self._each(lambda logger: logger.open(start))
        if undelivered and (last := self._last if start["restarted"] else self._last_in_file()) is not None:
            self._log([each for each in undelivered if _place(each) > last and not is_superseded(each, start)])

    def _last_in_file(self) -> tuple[int, int] | None:
        """How far an earlier process got, as far as the run's own log tells."""
        path = self._own_log.local_path if self._own_log else None
        if path is None or not path.is_file() or not path.stat().st_size:
            return None
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            for _, line in lines_backwards(text):
                with suppress(ValueError, KeyError, TypeError, RecursionError):  # damaged, or of another kind
                    return _place(json.loads(line))
        return 0, 0

    def _log(self, records: Sequence[Record]) -> None:
        self._last = next((_place(each) for each in reversed(records) if each["kind"] in IN_ORDER), self._last)
        records = [self._with_own_name(each) if media_kind(each) in ("image", "text") else each for each in records]

        def log(logger: Logger) -> None:
            for record in records:
                logger.log(record)
            logger.flush()

        self._each(log)

    def _with_own_name(self, record: Record) -> Record:
        """Numbers an image or a text whose name this step has used, since a tracker keeps one for a name and step."""
        if self._drops_media:
            self._drops_media = False
            text = "No logger keeps images and texts. Give the Trainer a run_dir, or a logger such as MLflowLogger."
            warnings.warn(text, AbreastWarning, stacklevel=2)
        used, kind, name = self._media_names, record["kind"], record["name"]
        if record["step"] != self._media_step:
            self._media_step = record["step"]
            used.clear()
        while (kind, name) in used:
            used[kind, record["name"]] += 1
            name = f"{record['name']}/{used[kind, record['name']]}"
        used[kind, name] = 1
        return {**record, "name": name}

    def _each(self, action: Callable[[Logger], None]) -> None:
        pruning = None
        for logger in tuple(self._open):
            try:
                action(logger)
            except Exception as error:
                self._open = [other for other in self._open if other is not logger]
                with suppress(Exception):  # only the first error is reported
                    logger.close()
                if is_pruning(error):
                    pruning = error
                else:
                    _warn(logger, error, "and logs nothing more in this fit. Training goes on.")
        if pruning:  # once the other loggers have the records
            raise pruning


def _place(record: Record) -> tuple[int, int]:
    return record["step"], IN_ORDER.index(record["kind"])


def _warn(logger: Logger, error: Exception, when: str) -> None:
    text = f"{type(logger).__name__} failed {when} {type(error).__name__}: {error}"
    warnings.warn(text, AbreastWarning, stacklevel=2)
