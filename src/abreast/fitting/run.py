"""What callbacks see of a run, and how their wishes become decisions of all ranks."""

from __future__ import annotations

import math
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from abreast.callbacks.base import Callback, Record
from abreast.engine import Engine
from abreast.errors import CheckpointError
from abreast.fitting.keeping import load_states, states_of
from abreast.history import History
from abreast.rng import seed_all
from abreast.update.rig import CALLBACKS
from abreast.update.updater import Result

SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
EVENTS = [name for name in vars(Callback) if not name.startswith("_")]
SECONDS_BETWEEN_DELIVERIES = 0.2

Deliver = Callable[[list[Record]], object]


class Run:
    """One rank's view of a call to `fit`, `evaluate` or `predict`."""

    def __init__(
        self,
        engine: Engine,
        callbacks: Sequence[Callback],
        stateful: Mapping[str, Any],
        run_dir: Path | None,
        deliver: Deliver | None,
    ) -> None:
        self.engine, self.model, self.world, self.run_dir = engine, engine.model, engine.world, run_dir
        self.history = History()
        self.logs: dict[str, Any] = {}
        """The newest row of the history."""
        self.result: Result | None = None
        """What became of the last batch."""
        self._callbacks, self._stateful = callbacks, stateful
        self._hooks = {event: [c for c in callbacks if _overrides(c, event)] for event in EVENTS}
        self._users = {event for event, hooks in self._hooks.items() if not all(map(_built_in, hooks))}
        self._savers = [callback for callback in callbacks if hasattr(callback, "_at_boundary")]
        self._clock = engine._rig.clock
        self._seconds = self._clock.seconds
        self._seconds.update(validation=0.0, saving=0.0)
        self._validation_names: list[str] = []
        self._validated = self._provisional = False
        self._status = "running"
        # This rank's wishes, and what all have agreed on.
        self._signals: Any = None
        self._stop_asked = self._save_asked = False
        self._stop_reason = ""
        self._stopping = self._save_wanted = False
        self._signal = 0
        self._deliver = deliver if self.world.is_main else None
        self._records: list[Record] = []
        self._unfilled: list[tuple[dict[str, float], Result]] = []
        self._delivered_at = 0.0
        self._closing_epoch = False

    @property
    def step(self) -> int:
        """How many batches are finished."""
        return self.engine.step

    @property
    def epoch(self) -> int:
        """How many epochs are finished."""
        return self.engine.epoch

    def stop(self, reason: str = "") -> None:
        """Ends the run on all ranks, after the present step. Any one rank may ask."""
        self._stop_asked, self._stop_reason = True, self._stop_reason or reason

    def save(self) -> None:
        """Writes a checkpoint after the present step. Any one rank may ask."""
        if not self._savers:
            raise CheckpointError("run.save() needs a place to save. Give the Trainer a run_dir.")
        self._save_asked = True

    def emit(self, kind: str, **values: Any) -> None:
        """Sends a record of plain values to the loggers. Only rank 0's is sent."""
        if self._deliver is not None:
            now = time.time()
            epoch = self.epoch - self._closing_epoch
            self._records.append({"kind": kind, "step": self.step, "epoch": epoch, "time": now, **values})
            if kind != "start" and abs(now - self._delivered_at) > SECONDS_BETWEEN_DELIVERIES:
                self._flush()

    def _report(self, result: Result, rates: dict[str, float]) -> None:
        """The step's values are filled in at delivery, since looking at a result may wait for the device."""
        values = {"loss": math.nan, **rates}
        self._unfilled.append((values, result))
        self.emit("step", batch=self.engine.batch, samples=result.size, values=values)
        for name, message in result.events:
            self.emit("event", name=name, message=message)

    def _flush(self) -> None:
        if self._deliver is not None and self._records:
            unfilled, self._unfilled = self._unfilled, []
            for values, result in unfilled:
                values.update(result.logs, loss=result.loss)
            records, self._records = self._records, []
            self._deliver(records)
            self._delivered_at = time.time() if records[-1]["kind"] != "start" else 0.0

    def _fire(self, event: str, *arguments: Any) -> None:
        if event in self._users:  # else their random numbers would follow this rank's last piece
            seed_all(self.engine._rig.seed, CALLBACKS, self.step, EVENTS.index(event), device=self.world.device)
        for callback in self._hooks[event]:
            getattr(callback, event)(self, *arguments)

    def _vote(self) -> tuple[bool, ...]:
        received = self._signals.received
        return self._stop_asked, self._save_asked, *(received == number for number in SIGNALS)

    def _accept(self, votes: Sequence[bool]) -> None:
        if any(votes):
            stop, save, *signals = votes
            self._stopping |= stop
            self._save_wanted |= save
            self._save_asked &= not save
            self._signal = self._signal or next((int(s) for s, got in zip(SIGNALS, signals, strict=True) if got), 0)

    def _agree(self) -> None:
        """Shares the wishes now, rather than with the next gradient."""
        votes = self._vote()
        if self.world.size > 1:
            votes = tuple(map(any, zip(*self.world.all_gather_object(votes), strict=True)))
        self._accept(votes)

    def _boundary(self, kind: str) -> None:
        """The state is consistent, so it may be saved."""
        if self._savers:
            began = time.perf_counter()
            self._savers[0]._at_boundary(self, kind)  # type: ignore[attr-defined]
            self._seconds["saving"] += time.perf_counter() - began
        self._save_wanted = self._validated = False

    def _memory(self) -> dict[str, Any]:
        return {"history": [dict(row) for row in self.history], "provisional": self._provisional}

    def _recall(self, memory: Mapping[str, Any]) -> None:
        self.history[:] = [dict(row) for row in memory["history"]]
        self.logs = self.history[-1] if self.history else {}
        self._provisional = memory["provisional"]

    def _snapshot(self) -> dict[str, Any]:
        self._flush()
        engine = self.engine._state()
        weights = engine.pop("weights")
        state = {"engine": engine, **self._memory(), **states_of(self._callbacks, self._stateful)}
        return {"step": self.step, "epoch": self.epoch, "weights": weights, "state": state}

    def _restore(self, snapshot: Mapping[str, Any]) -> None:
        state = snapshot["state"]
        if state["objects"].keys() != self._stateful.keys():
            raise CheckpointError(
                f"The checkpoint holds the objects {sorted(state['objects'])}, but `stateful` names "
                f"{sorted(self._stateful)}. Resume with the same ones."
            )
        self.engine.load_state_dict({"weights": snapshot["weights"], **state["engine"]})
        load_states(self._callbacks, self._stateful, state)
        self._recall(state)


def _overrides(callback: Callback, event: str) -> bool:
    return event in vars(callback) or getattr(type(callback), event) is not getattr(Callback, event)


def _built_in(callback: Callback) -> bool:
    """A user's subclass of a built-in callback may ask for anything."""
    return type(callback).__module__.startswith("abreast.")
