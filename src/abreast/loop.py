"""One call of the Trainer as every rank runs it: the fit loop, with its callbacks, saving and resuming."""

from __future__ import annotations

import copy
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from time import perf_counter
from typing import Any, Literal

from abreast import comm
from abreast.base_model import weights_to_save, without_base
from abreast.call import Call
from abreast.callbacks.summary import summary_of
from abreast.checkpoint.folder import RunFolder
from abreast.checkpoint.manager import CheckpointManager, Moment
from abreast.collector import collecting_after
from abreast.comm import World
from abreast.emergency import Survivor
from abreast.engine import Engine
from abreast.epochless import check_needs_no_epochs
from abreast.errors import CheckpointError
from abreast.goal import TokenCheck
from abreast.hooks import Hooks
from abreast.launcher import attempt, catching_signals, watching_guards
from abreast.launcher.signals import ends_at_once
from abreast.optim.schedules import rates_of, warn_of_no_epoch
from abreast.phases import Choice, choose_data
from abreast.placement import uncast_afterwards
from abreast.resume import resume
from abreast.rng import preserved
from abreast.rows import Row, Rows
from abreast.run import Deliver, RecordBuffer, Run, SyncFlags
from abreast.state import TrainState, saving
from abreast.strategies import Strategy

WHERE_THE_MODEL_IS = ("on_disk", "shard_folder", "home")


def run_call(call: Call, state: TrainState, strategy: Strategy, world: World, deliver: Deliver | None) -> None:
    """Runs the call on this rank, and fills in its outcome. Only `fit` changes the state."""
    with ExitStack() as stack:
        stack.enter_context(comm.using(world))
        stack.enter_context(watching_guards(world))
        stack.enter_context(preserved(world.device))
        stack.enter_context(collecting_after(2 * sum(1 for _ in state.module.parameters())))
        if call.stage != "fit":
            state = copy.copy(original := state)
            stack.callback(lambda: vars(original).update({key: vars(state)[key] for key in WHERE_THE_MODEL_IS}))
            if state.config.formats.stored:
                modules = [state.module, *state.step_modules(call.fn)]
                stack.enter_context(uncast_afterwards(modules, state.optimizers.values()))
        engine = Engine.from_state(state, strategy, world)
        stack.callback(engine.close)
        if world.size > 1:
            call.listening, mains = world.broadcast_object((call.listening, call.destination))
            call.destination = call.destination and call.destination.shared_with(mains)
        loop = Loop(call, engine, deliver if world.is_main else None)
        stack.enter_context(loop.flags.without_exchange())  # for the last hooks, and the last records
        stack.callback(loop.close)
        with loop.flags.without_exchange():
            loop.hooks.fire("setup", call.stage)
        loop.run.is_set_up = True
        if call.stage == "fit":
            loop.fit()
        elif call.stage == "evaluate":
            call.outcome.value = engine.evaluate(call.val or call.data)
        else:
            on_batch = deliver if call.streams else None
            call.outcome.value = engine.predict(call.data, call.fn, seed=call.seed, on_batch=on_batch)


class Loop:
    def __init__(self, call: Call, engine: Engine, deliver: Deliver | None) -> None:
        self.call, self.engine, self.state, self.world = call, engine, engine.state, engine.world
        self.flags, self.token_check = SyncFlags(self.world), TokenCheck(call.goal, engine)
        deliver = deliver and partial(self.flags.calling, deliver)
        self.records = RecordBuffer(self.state, call.listening, deliver, wants_tokens=call.goal.tokens is not None)
        run_dir = self.state.config.run_dir
        self.checkpoints = None
        if run_dir is not None:
            mains = call.destination.folder if call.destination else RunFolder(run_dir)
            folder = RunFolder(run_dir, mains.bucket, mains.generation)  # each node may have its own path
            self.checkpoints = CheckpointManager(folder, self.world, self._state_dict, self.records.add)
        self.run = Run(engine, list(call.val), call.has_epochs, self.flags, self.records, self.checkpoints)
        self.hooks = Hooks(self.run, self.flags)
        self.due_row: Row | None = None
        """The row that this step has yet to add."""
        self.in_update = False
        self.survivor: Survivor | None = None

    def close(self) -> None:
        with ExitStack() as stack:
            stack.callback(self.records.flush)
            if self.checkpoints:
                stack.callback(self.checkpoints.close, at_once=ends_at_once(sys.exc_info()[1]))
            with self.call.ending() if self.run.status != "running" and not sys.exc_info()[1] else nullcontext():
                self.hooks.fire("teardown", self.call.stage)

    # Training

    def fit(self) -> None:
        call, flags, run = self.call, self.flags, self.run
        if not call.has_epochs:
            check_needs_no_epochs(self.engine, call)
        with catching_signals() as signals:
            flags.received_signal = lambda: signals.received
            resumed, emergency = self._resume()
            self.state.modes_restored = resumed is not None and self.state.step > 0
            if emergency is None and (row := self.state.due_row):
                emergency = {"row": row, "stop": None, "warnings": {}, "best": None}
            call.goal.check_countable(self.state)
            choice = choose_data(self.engine, call.data, call.new_data, call.goal, call.unsaved)
            self.length = None if choice.refusal else self.engine.length(call.data)
            with self._keeping_position():
                cut_short = emergency is not None or (resumed is not None and attempt() > 0)  # as in on_fit_end
                if self._has_nothing_to_do(cut_short) or choice.refusal:
                    run.status = "finished"
                    self.world.warn(choice.refusal or call.goal.describe_reached(self.state))
                    return
                self._start(resumed, emergency or {}, choice)
                with self._saving_on_failure():
                    if emergency is not None:
                        self._catch_up(emergency)
                    elif call.unsaved:
                        flags.save = True
                        self.rows.offer_again(self._reached())
                        self._save_if_due("step")
                    while not (flags.stop or flags.signal or self._reached()):
                        self._epoch()
                    try:
                        self._finish()
                    except CheckpointError as error:
                        call.outcome.failed_save = error
                call.outcome.signal = flags.signal
                run.emit("end", status=run.status)

    def _reached(self) -> bool:
        return self.call.goal.is_reached(self.engine, self.length)

    def _has_nothing_to_do(self, cut_short: bool) -> bool:
        """A run at its goal may still lack its last row, its last hooks or its last checkpoint."""
        call, state = self.call, self.state
        unfinished = cut_short or (state.batch > 0 and not state.has_row)
        return self._reached() and (not unfinished or call.goal.is_passed(state)) and not call.unsaved

    def _start(self, resumed: str | None, emergency: Mapping[str, Any], choice: Choice) -> None:
        call, state, world = self.call, self.state, self.world
        self.rows = Rows(self.run, self.flags, self.records, self.hooks, call)
        lacks_row = choice.cut_epoch and not state.has_row and not emergency.get("row")
        # Requests to stop or save are exchanged after each step, so that they fall on the same step at any size.
        # If all callbacks are lightweight, they travel with the next gradient instead.
        at_once = world.size == 1 or self.hooks.are_strict_in_steps()
        self.vote = None if at_once else self.flags.local
        self.steps_per_exchange = 1 if at_once or state.config.execution == "eager" else 64
        self.on_gradients = partial(self.hooks.fire, "on_gradients") if self.hooks.of["on_gradients"] else None
        self._emit_start(resumed is not None, emergency, lacks_row)
        if not state.epoch and 0 < (call.goal.steps or 0) < (self.length or 0):
            warn_of_no_epoch(state.schedules, world.warn)
        if resumed is not None:
            self.run.emit("event", name="resume", message=resumed)
        if choice.message:
            self.run.emit("event", name="new_data", message=choice.message)
        if lacks_row:
            self.rows.add_for_old_data()
        self.records.flush()
        if state.step == 0:
            state.model.call_train_overrides()  # now, so that the modes which callbacks set have the last word
        self.hooks.fire("on_fit_start")
        if self.checkpoints:
            if self.hooks.on_any_rank("on_checkpoint"):
                self.checkpoints.on_whole = partial(self.hooks.fire, "on_checkpoint")
            self.checkpoints.open(self._moment(), weights_to_save(state), state.model.ties(), saved=not call.unsaved)
            self.checkpoints.review_best(state.history, state.provisional)
        if call.listening:
            self.engine.timer.use_events()
        self.began, self.first_step = perf_counter(), state.step
        self.flags.exchange()
        if call.trial_batches and not self.flags.stop:
            self.engine.evaluate(call.val, batches=call.trial_batches)

    def _emit_start(self, resumed: bool, emergency: Mapping[str, Any], lacks_row: bool) -> None:
        call, state = self.call, self.state
        state.closing_epoch = emergency.get("row") == "epoch"  # so that the log drops that row, if it has it
        self.run.emit(
            "start",
            plan=call.plan,
            devices=self.world.size,
            epochs=call.goal.epochs,
            steps=call.goal.steps,
            tokens=call.goal.tokens,
            batches=self.length,
            batch=state.batch,
            seed=state.seed,
            resumed=resumed,
            run_dir=state.config.run_dir and str(state.config.run_dir),
            undelivered=emergency.get("records", ()),
            **({} if call.has_epochs else {"has_epochs": False}),
            **({"validates": True} if emergency.get("row") == "validation" or lacks_row else {}),
        )
        state.closing_epoch = False

    def _epoch(self) -> None:
        run, state, flags, every = self.run, self.state, self.flags, self.call.validate_every
        if state.provisional:
            if self.checkpoints:
                self.checkpoints.drop_pause(state.history[:-1])
            self.rows.drop_provisional()
        self._mark(whole=True)
        if state.batch == 0:
            self.hooks.fire("on_epoch_start")
        for batch in self.engine.batches(self.call.data):
            if state.batch == self.length:  # the data is longer than it claimed
                self.length = None
                if self._reached():
                    return
            self.in_update = True
            run.keeps_outputs = False
            self.hooks.fire("on_step_start")
            keep, run.keeps_outputs = run.keeps_outputs, None
            self.hooks.warn_of_eval_mode()
            rates = rates_of(state.optimizers) if self.records.active else {}
            result = self.engine.update(batch, vote=self.vote, on_gradients=self.on_gradients, keep_outputs=keep)
            run.result = result
            self.in_update = False
            if self.survivor:
                self.survivor.finished_step()
            if every and state.step % every == 0 and state.batch != self.length:
                self.due_row = "validation"
            if self.records.active:
                self.records.add_step(result, rates)
            self.hooks.fire("on_step_end")
            if self.call.after_first_step and state.step == self.first_step + 1:
                self.call.after_first_step()
            if result.votes:
                flags.accept(result.votes)
            elif state.step % self.steps_per_exchange == 0:
                flags.exchange()
            self.token_check.after_step(result, self.length)
            if not self._close_step():
                return
            self._mark(whole=False)
        self.due_row = "epoch"
        self._close_epoch()

    def _close_step(self) -> bool:
        """Validates and saves if that is due. Returns whether the epoch goes on."""
        last = self.state.batch == self.length
        if not last and self._add_due_row():
            self._save_if_due("step")
        return not (self.flags.signal or (self.flags.stop and not last) or self._reached())

    def _close_epoch(self) -> None:
        self.state.closing_epoch = True
        try:
            if self._add_due_row():
                self._save_if_due("epoch")
        finally:
            self.state.closing_epoch = False

    def _finish(self) -> None:
        run, flags, state = self.run, self.flags, self.state
        run.status = "interrupted" if flags.signal else "finished" if self._reached() else "stopped"
        self._mark(whole=True)
        if state.batch and not state.has_row and not flags.signal and not self.rows.add_provisional():
            run.status = "interrupted"
        if run.status == "finished" and not state.epoch:  # the data's length may have been unknown
            warn_of_no_epoch(state.schedules, self.world.warn)
        if flags.signal:
            run.emit("event", name="stop", message=f"Interrupted by {signal.Signals(flags.signal).name}.")
        elif run.status == "stopped":
            reason = next(filter(None, self.world.all_gather_object(flags.stop_reason)), "A callback asked to stop.")
            run.emit("event", name="stop", message=reason)
        self._save_if_due("signal" if flags.signal else "fit")
        if self.checkpoints and not flags.signal:
            self.checkpoints.warn_of_lost_best()
        with self.call.ending():
            self.hooks.fire("on_fit_end")
        if self.call.listening:
            summary = summary_of(self.engine.timer, perf_counter() - self.began, self.world)
            run.emit("summary", steps=state.step - self.first_step, **summary)
        elif self.survivor and not self.checkpoints:  # nothing else would show a death after the last step
            self.world.barrier()

    def _add_due_row(self) -> bool:
        """Returns False if a signal has cut its validation short."""
        if (kind := self.due_row) is None:
            return True
        self._mark(whole=True)
        if not self.rows.add(kind):
            self.state.due_row = kind
            return False
        self.due_row = None
        if self.hooks.rewind:
            self.hooks.rewind.forget()
        if not self.call.has_epochs:  # a row then has the mean since the row before
            self.engine.reset_values()
        self.flags.exchange()
        return True

    # Saving and resuming

    def _moment(self) -> Moment:
        return self.state.step, self.state.epoch, len(self.state.history)

    def _state_dict(self) -> dict[str, Any]:
        self.records.flush()
        self.engine.synchronize()
        return without_base(self.state, saving.state_dict(self.state, copy_history=False))

    def _save_if_due(self, after: Literal["step", "epoch", "fit", "signal"]) -> None:
        """Called wherever the state is consistent."""
        if self.checkpoints:
            began = perf_counter()
            self.checkpoints.save_if_due(self._moment(), self.rows.new, after, self.flags.save)
            self.engine.timer.seconds["saving"] += perf_counter() - began
            if self.rows.has_all_columns:
                self.checkpoints.check_metric(self.rows.new)
            self.flags.save, self.rows.new = False, {}

    def _resume(self) -> tuple[str | None, dict[str, Any] | None]:
        """Loads the newest checkpoint if that is wanted. Returns what to tell the user, and what it left unfinished."""
        if self.checkpoints is None:
            return None, None
        self.checkpoints.check_reachable(self.state.model.weights)
        if not (self.call.resume or attempt()):
            return None, None
        message, emergency = resume(self.run, self.checkpoints, self.call.unsaved)
        self.call.unsaved &= message is None
        return message, emergency

    @contextmanager
    def _keeping_position(self) -> Iterator[None]:
        """However training ends, the state says how far it came."""
        state = self.state
        state.at_goal = False
        try:
            yield
        except BaseException:
            self.engine.synchronize(alone=True)  # the other ranks may be gone
            raise
        self.engine.synchronize()
        # A script that is run again may have restored a later call's checkpoint. That call must then restore it too.
        state.at_goal = not self.call.goal.is_passed(state)

    # Failures

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """One rank by itself has no survivor, and its caller keeps the objects anyway."""
        if self.world.size == 1 or self.call.destination is None:
            yield
            return
        self.survivor = Survivor(
            self.engine, self.call.destination, self.checkpoints, self.hooks.strict, self._unfinished
        )
        self.hooks.rewind = self.survivor.rewind
        try:
            with self.survivor.saving_on_failure():
                yield
        finally:
            self.survivor = self.hooks.rewind = None

    def _mark(self, whole: bool) -> None:
        """Called where a resume could start: before a step, or if `whole` before other hooks or a validation."""
        if self.hooks.rewind:
            self.hooks.rewind.mark(whole)

    def _unfinished(self) -> dict[str, Any]:
        """What an emergency checkpoint says beside the state. `_catch_up` reads it."""
        flags, step = self.flags, self.state.step
        stop = flags.stop or (flags.stop_asked and not self.in_update)
        records = [each for each in self.records.undelivered() if (each["step"], each["kind"]) != (step, self.due_row)]
        return {"row": self.due_row, "stop": flags.stop_reason if stop else None, "records": records}

    def _catch_up(self, emergency: Mapping[str, Any]) -> None:
        """Does what the failure left undone after its last step."""
        state, flags = self.state, self.flags
        for text in filter(None, emergency["warnings"].values()):
            self.run.emit("event", name="emergency", message=text)
            self.world.warn(text)
        self.due_row, state.due_row = emergency["row"], None
        self.rows.offer_again(self._reached())
        if self.checkpoints:
            self.checkpoints.follow_emergency(emergency["best"], self.rows.new)
        if emergency["stop"] is not None:
            flags.stop, flags.stop_reason = True, emergency["stop"]
        if state.batch == 0:
            self._close_epoch()
        elif self._close_step() and flags.stop:  # the epoch's last step is followed by its row
            self._epoch()
