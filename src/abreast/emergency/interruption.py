"""Leaving a validation between two batches for a signal, with the state as it was before its `on_validation_start`."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from abreast._torch import is_persistent, own_buffers
from abreast.emergency.fingerprints import Fingerprints, is_dense
from abreast.emergency.rewind import Rewind
from abreast.engine import Engine
from abreast.run import SyncFlags

_EVENT = "on_validation_start"


class _Signalled(Exception):
    pass


class Interruption:
    """For one fit, on all ranks. A validation runs to its end if what it and its `hooks` did cannot be taken back."""

    def __init__(self, engine: Engine, flags: SyncFlags, hooks: Collection[Any]) -> None:
        self._state, self._world, self._flags, self._hooks = engine.state, engine.world, flags, hooks
        self._readable = engine.world.device.type != "xla"  # there each look at a tensor compiles a graph
        self._marks = self._possible = not hooks or (engine.is_replicated and self._readable)
        self._rewind = Rewind(engine.state, engine.world, {_EVENT: hooks} if hooks else {})
        self.happened = False

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Goes around the hooks."""
        if self._marks:  # alike on all ranks, since a `state_dict` may communicate
            self._rewind.mark(whole=True)
        if watched := self._possible and bool(self._hooks):
            self._rewind.entering(_EVENT)
        yield
        if watched:
            self._rewind.leaving()
            self._possible = not self._rewind.has_seen_writes  # they will come again, so it stops looking

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Goes around the batches, and ends early if the interruption has `happened`."""
        self._before = Fingerprints(self._buffers(), by_value=True)
        self._state.before_evaluating = self._check
        try:
            yield
        except _Signalled:
            self.happened = True
        finally:
            self._state.before_evaluating = None
        if self.happened:
            self._rewind.go_back()

    def _buffers(self) -> dict[str, Tensor]:
        """The saved ones, which an evaluation step may write to."""
        return {
            f"{path}.{name}": buffer
            for path, layer in (self._state.module.named_modules() if self._readable else ())
            for name, buffer in own_buffers(layer).items()
            if buffer is not None and is_persistent(layer, name) and is_dense(buffer)
        }

    def _check(self) -> None:
        self._flags.exchange()
        if self._flags.signal:
            self._state.before_evaluating = None
            now = self._buffers()
            unchanged = now.keys() == self._before.read().keys() and not self._before.unlike(now)
            if all(self._world.all_gather_object(self._possible and self._rewind.can_go_back and unchanged)):
                raise _Signalled
