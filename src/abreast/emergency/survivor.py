"""One rank's part: following the fit loop, and saving its last finished step when that ends in an error."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from abreast.base_model import without_base
from abreast.checkpoint.folder import RunFolder
from abreast.checkpoint.manager import CheckpointManager, nested
from abreast.checkpoint.manifest import step_name
from abreast.checkpoint.reading import read
from abreast.checkpoint.writing import write_alone
from abreast.emergency.election import Destination, Election
from abreast.emergency.rewind import Rewind
from abreast.engine import Engine
from abreast.errors import CheckpointError, DriftError, NonFiniteError
from abreast.launcher.process_group import DEFAULT_TIMEOUT
from abreast.launcher.trials import is_pruning
from abreast.launcher.unwinding import Stage, interruptible, tell_caller
from abreast.metrics.collection import MetricCollection
from abreast.optim.schedules import OnMetric

PENDING_SECONDS = 60.0
"""How long another rank waits for rank 0's periodic checkpoint of the same step, before it writes one itself."""
_CALL_USERS_CODE = ("forward", "_run_piece", "fire", "calling")
"""Our functions out of which any exception is taken back, since the user's code may raise one there."""


class Survivor:
    """`unfinished` returns what the loop has yet to do at this step, for the run that resumes from it."""

    def __init__(
        self,
        engine: Engine,
        destination: Destination,
        checkpoints: CheckpointManager | None,
        hooks: Mapping[str, Collection[Any]],
        unfinished: Callable[[], dict[str, Any]],
    ) -> None:
        self._engine, self._state, self._world = engine, engine.state, engine.world
        self._destination, self._checkpoints, self._unfinished = destination, checkpoints, unfinished
        self._first_step, self._at_stake = engine.step, False
        # An XLA tensor is a graph that may wait for the missing rank.
        whole = engine.is_replicated and self._world.device.type != "xla"
        self.rewind = Rewind(engine.state, self._world, hooks) if whole else None
        self._has_user_state = bool(self._state.config.stateful) or any(
            not type(callback).__module__.startswith("abreast.")
            for callback in self._state.stateful_callbacks().values()
        )
        engine.undo.copies = whole

    def finished_step(self) -> None:
        if not self._at_stake:
            self._at_stake = True
            if self.rewind:
                tell_caller(self._world, Stage.HOLDING)

    @contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        try:
            with interruptible(self._world, self._may_leave):
                yield
        except (NonFiniteError, DriftError):  # the remedy is to go back to an earlier checkpoint
            raise
        except Exception as error:
            if self._at_stake:
                with suppress(OSError, CheckpointError):  # of the election's own files; the first error matters more
                    self._save(pruned=is_pruning(error))
            raise
        finally:
            if self._at_stake and self.rewind:
                tell_caller(self._world, Stage.FINISHED)

    def _may_leave(self, frame: FrameType | None) -> bool:
        """Whether an exception in this frame would leave a state that can be saved."""
        while frame and not str(frame.f_globals.get("__name__")).startswith("abreast."):
            frame = frame.f_back
        if frame is None or self.rewind is None or self.rewind.must_finish_event:
            return False
        return frame.f_code.co_name in _CALL_USERS_CODE or frame.f_globals["__name__"].startswith("abreast.data.")

    def _save(self, pruned: bool) -> None:
        election = self._destination.election(self._world.rank, self._world.size)
        if pruned:  # the other ranks may see only that this one has left
            election.call_off()
        if election.is_called_off:
            return
        if self.rewind is None:
            election.refuse("no process holds the whole model by itself")
            return
        tell_caller(self._world, Stage.SAVING)
        try:
            if self._checkpoints:
                self._checkpoints.close(at_once=False)
            self._stand(election, self.rewind)
        except Exception as error:
            election.refuse(str(error).rstrip(".") if isinstance(error, CheckpointError) else repr(error))

    def _stand(self, election: Election, rewind: Rewind) -> None:
        engine, world = self._engine, self._world
        if not engine.undo.is_possible:
            raise CheckpointError("the failure came while the weights were being updated")
        ahead, cut_short = engine.undo.take_back(), rewind.event == "on_step_end"
        engine.synchronize(alone=True)
        if not engine.undo.is_possible:  # the device has only now reported
            raise CheckpointError("the device had not finished the step")
        saved = without_base(self._state, rewind.state_dict())
        saved["emergency"] = self._unfinished() | {
            "warnings": self._warnings(cut_short),
            "best": self._checkpoints.best if self._checkpoints else None,
        }
        # Rank 0's is the user's state that any other checkpoint holds.
        self._write(election, nested(saved), [not cut_short, world.is_main and self._has_user_state], not ahead)

    def _write(self, election: Election, snapshot: dict[str, Any], merit: list[int], offers_metrics: bool) -> None:
        """Writes the snapshot if no rank has written a better one. That one may still lack this rank's metrics."""
        state, world, folder = self._state, self._world, self._destination.folder
        position, has_metrics = (state.step, state.epoch), bool(state.config.metrics) and state.batch > 0
        if has_metrics and offers_metrics:
            election.offer(*position, state.metric_states or {})
        if has_metrics:
            election.wait_for_offers(*position)
        self._wait_for_periodic(folder)
        with election.turn(max(world.member.timeout, DEFAULT_TIMEOUT)) as before:
            offers, merit = election.offers(*position), [*position, *merit]
            if before is None and max(folder.steps(), default=-1) >= state.step:
                election.record([state.step, state.epoch + 1], 0)  # a periodic one, which lacks nothing
                return
            if before is not None and merit <= before.merit:
                if before.merit[:2] != merit[:2] or len(offers) <= before.offers:
                    return
                snapshot, merit = read(folder.checkpoints / step_name(state.step)), before.merit
            if has_metrics and len(offers) < world.size and self._checkpoints and (column := self._deciding_metric()):
                raise CheckpointError(f"the run follows {column!r}, which would lack the samples of a failed rank")
            saved = snapshot["state"]["engine"]
            saved["update"]["metrics"] = MetricCollection(state.config.metrics).merged(election.shares(offers))
            saved["emergency"]["warnings"]["metrics"] = (
                self._lacks() if has_metrics and len(offers) < world.size else ""
            )
            keep = self._checkpoints.keep if self._checkpoints else 1
            write_alone(folder, snapshot, keep=keep, score=None, ties=state.model.ties())
            election.record(merit, len(offers))

    def _deciding_metric(self) -> str | None:
        """A training metric that a scheduler, early stopping or `best` follows. Better repeat steps than stray."""
        state = self._state
        columns = [each.metric for each in state.schedules.values() if isinstance(each, OnMetric)]
        columns += [column for each in state.config.callbacks if (column := getattr(each, "followed_column", None))]
        families = tuple(f"{name}/" for name in state.config.metrics or ())
        return next((column for column in columns if f"{column}/".startswith(families)), None)

    def _wait_for_periodic(self, folder: RunFolder) -> None:
        """Two ranks must not commit under one name at once."""
        if self._checkpoints and self._checkpoints.saved_step == self._state.step:
            deadline = time.monotonic() + PENDING_SECONDS
            while self._state.step not in folder.steps() and time.monotonic() < deadline:
                with suppress(CheckpointError), folder.writing(0.05):
                    return

    def _warnings(self, cut_short: bool) -> dict[str, str]:
        """How the run that resumes may differ from the unbroken one."""
        step, rank, found = self._state.step, self._world.rank, {}
        if cut_short:
            found["on_step_end"] = (
                f"The failure came in a callback's on_step_end at step {step}, which is not called again. If it has "
                "to run in every step, delete this checkpoint and resume from the one before."
            )
        if rank and self._has_user_state:
            found["rank"] = (
                f"Step {step} was saved by rank {rank}, with its own state of the callbacks and of `stateful`. What "
                "only rank 0 had changed there is lost, so change such state on all ranks."
            )
        return found

    def _lacks(self) -> str:
        state = self._state
        return (
            f"The training metrics of epoch {state.epoch} ({', '.join(state.config.metrics or ())}) lack the samples "
            f"that a failed rank had counted up to step {state.step}. The loss, the logs and the validation are exact, "
            "so let schedulers and early stopping follow one of those."
        )
