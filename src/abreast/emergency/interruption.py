"""Leaving a validation between two batches for a signal, with the state as it was before its `on_validation_start`."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from abreast.emergency.rewind import Rewind
from abreast.engine import Engine
from abreast.run import SyncFlags

_EVENT = "on_validation_start"


class _Signalled(Exception):
    pass


class Interruption:
    """For one validation, on all ranks. It runs to its end if what the `hooks` did cannot be taken back."""

    def __init__(self, engine: Engine, flags: SyncFlags, hooks: Mapping[str, Collection[Any]]) -> None:
        self._state, self._world, self._flags = engine.state, engine.world, flags
        self._rewind = Rewind(engine.state, engine.world, {_EVENT: hooks[_EVENT]}) if _EVENT in hooks else None
        self._sees_weights = engine.is_replicated and engine.world.device.type != "xla"
        self.happened = False

    @contextmanager
    def hooks(self) -> Iterator[None]:
        if self._rewind is None or not self._sees_weights:
            yield
            return
        self._rewind.mark(whole=True)
        self._rewind.entering(_EVENT)
        yield
        self._rewind.leaving()

    @contextmanager
    def batches(self) -> Iterator[None]:
        self._state.before_evaluating = self._check
        try:
            yield
        except _Signalled:
            self.happened = True
        finally:
            self._state.before_evaluating = None
        if self.happened and self._rewind:
            self._rewind.go_back()

    def _check(self) -> None:
        self._flags.exchange()
        if self._flags.signal:
            self._state.before_evaluating = None
            if all(self._world.all_gather_object(self._rewind is None or self._rewind.can_go_back)):
                raise _Signalled
