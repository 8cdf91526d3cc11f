"""The callbacks that run a module's hooks and schedulers in Lightning's order."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from abreast import Run
from abreast.callbacks import Callback
from abreast.errors import SetupError
from abreast.lightning.attributes import (
    ChangedAttributes,
    Snapshot,
    holds_helpers,
    load,
    noting_earlier,
    unfollowed_numbers,
)
from abreast.lightning.checks import overrides
from abreast.lightning.logs import Logs
from abreast.lightning.recording import COPIED_ELEMENTS
from abreast.lightning.session import PLACEHOLDER, Call, Session
from abreast.lightning.trees import cloned, fields, is_plain
from abreast.optim import SAM

GRADIENT_HOOKS = ("on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping")
OUR_COLUMNS = ("loss", "step", "epoch")
WATCHED_BATCHES = 3
SIGNS_OF_USE = ("_update_count", "_num_vals_seen", "min_val")
"""The attributes that show that a metric, a `Running` or a `MinMaxMetric` holds results."""


class LightningHooks(Callback):
    """Between calls it holds only plain values, which is how the module's Python state comes back from workers."""

    def __init__(self) -> None:
        self.call = Call()
        self.saved: dict[str, Any] = {"logs": Logs().state_dict(), "attributes": {}, "due": {}, "own": {}}
        self.calls = self.epoch = self.step = 0
        """How many calls have ended, and Lightning's `current_epoch` and `global_step` then."""
        self.results: list[dict[str, float]] = []
        """Those of the last `validate` or `test`, for each loader."""
        self.rank: _Rank | None = None

    def run_step(self, model: Any, batch: Any) -> Any:
        if self.rank is not None and self.rank.session.module is model:
            return self.rank.session.run_step(batch)
        with Session(model, self.call) as session:  # `verify` and `find_lr` run no callbacks
            return session.run_step(batch)

    def state_dict(self) -> dict[str, Any]:
        return self.rank.state_dict() if self.rank else self.saved

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.saved = dict(state)
        if self.rank:
            self.rank.load_state_dict(state)

    def setup(self, run: Run, stage: str) -> None:
        self.rank = _Rank(run, self.call, self.saved)
        if stage != "fit":
            self.rank.start_evaluation()

    def teardown(self, run: Run, stage: str) -> None:
        if (rank := self.rank) is None:
            return
        try:
            if stage != "fit" and sys.exc_info()[1] is rank.outer_error:
                self.results = rank.measure_evaluation()
                rank.end_evaluation()
        finally:
            self.saved, self.rank = rank.close(), None
            self.calls, self.epoch, self.step = self.calls + 1, _epochs_begun(run), run.step

    def on_fit_start(self, run: Run) -> None:
        self.running.start_fit()

    def on_epoch_start(self, run: Run) -> None:
        self.running.start_epoch()

    def on_step_end(self, run: Run) -> None:
        self.running.end_batch()

    def on_validation_start(self, run: Run) -> None:
        self.running.start_validation()

    def on_logs(self, run: Run) -> None:
        self.running.fill_row()

    def on_epoch_end(self, run: Run) -> None:
        self.running.end_epoch()

    def on_fit_end(self, run: Run) -> None:
        self.running.end_fit()

    @property
    def running(self) -> _Rank:
        assert self.rank is not None
        return self.rank


class BeforeUpdate(Callback):
    """These two events make each step of a run on several ranks dearer, so they are there only if they are needed."""

    def __init__(self, hooks: LightningHooks) -> None:
        self.hooks = hooks

    @staticmethod
    def is_needed(module: Any, call: Call) -> bool:
        configs = call.schedulers.configs if call.schedulers else []
        plateau = any(config.reduce_on_plateau and config.interval == "step" for config in configs)
        return plateau or any(overrides(module, hook) for hook in ("on_train_batch_start", *GRADIENT_HOOKS))

    def on_step_start(self, run: Run) -> None:
        self.hooks.running.start_batch()

    def on_gradients(self, run: Run, optimizer: str) -> None:
        self.hooks.running.see_gradients()


class MissingLoss(Callback):
    """A Checkpoint with the default `best` would end the run at its first validation if no "val_loss" is logged."""

    lightweight = True
    _validated = False

    def on_validation_start(self, run: Run) -> None:
        self._validated = True

    def on_logs(self, run: Run) -> None:
        name = f"{run.validation_names[0]}_loss" if self._validated else "loss"
        if not any(name in row for row in (run.logs, *run.history)):
            run.logs[name] = None
            run.world.warn(
                f"The module logs no {name!r}, which the best checkpoint and EarlyStopping follow by default. Name one "
                "of its values, as in callbacks=[abreast.callbacks.Checkpoint(best=NAME, mode='min')], or best=False."
            )


def _epochs_begun(run: Run) -> int:
    """Once training is over, Lightning counts an epoch that was cut short."""
    return run.epoch + (run.engine.batch > 0)


class _Rank:
    """One rank's progress through one call."""

    def __init__(self, run: Run, call: Call, saved: Mapping[str, Any]) -> None:
        self.run, self.call, self.module = run, call, run.model
        self.outer_error = sys.exc_info()[1]
        self._stack = ExitStack()
        self.session = self._stack.enter_context(Session(run.model, call, run))
        self.session.epoch, self.session.step = _epochs_begun(run), run.step
        self.session.logs.load_state_dict(saved["logs"])
        self._attributes = ChangedAttributes(run.model, saved["attributes"])
        self._due: dict[str, int] = dict(saved["due"])
        """What is left of the present batch and epoch, by name, with the batch's or the epoch's index."""
        self._paused: dict[str, Any] = saved.get("paused", {})
        """The logs and attributes from before an `on_train_epoch_end` in mid-epoch, for a run that goes on."""
        self._remade: dict[str, str] = dict(saved.get("remade", {}))
        """The metrics and helpers that are made anew for each use, with the hook that does so."""
        self._made: dict[str, Snapshot] = {}
        """The helpers that hooks have made, as they were then."""
        self._used: list[str] = list(saved.get("used", ()))
        """Those that had changed since, when the state that the run goes on from was taken."""
        self._numbers: list[dict[str, str]] = []
        self._has_stopped = False
        """Whether `should_stop` has ended the epoch."""
        self._arguments: dict[str, Any] = {}
        self._before_last_validation: dict[str, Any] | None = None
        self._metrics_at_end: set[str] | None = None
        """Those from before that validation."""
        self._training_started = False
        self._row_at_stop: dict[str, float] | None = None
        """What was measured where the run ended in mid-epoch, and has yet to join the Trainer's row."""

    def close(self) -> dict[str, Any]:
        """Returns the state, and takes it off the module. The calling process then puts it on its own."""
        with self._stack:
            state = cloned(self._state())
            self._attributes.take_back()
        return state

    def _state(self) -> dict[str, Any]:
        state = {"logs": self.session.logs.state_dict(), "attributes": self._attributes.state_dict()}
        state["used"] = sorted({*self._used, *(path for path, start in self._made.items() if start.changes())})
        return state | {"due": dict(self._due), "paused": self._paused, "remade": dict(self._remade), "own": {}}

    def _load(self, state: Mapping[str, Any]) -> None:
        self.session.logs.load_state_dict(state["logs"])
        self._attributes.load_state_dict(state["attributes"], self.run.world.device)
        self._due, self.session.stage = dict(state["due"]), "train"
        self._paused, self._remade = state.get("paused", {}), dict(state.get("remade", {}))
        self._used = list(state.get("used", ()))
        self.session.batches.discard()
        self.session.find_metrics()

    def state_dict(self) -> dict[str, Any]:
        state = self._state()
        if self.call.run_dir:
            for key in [key for key, value in state["attributes"].items() if not is_plain(value)]:
                value, used = state["attributes"].pop(key), set(state["used"])
                if holds_helpers(value) and all(f"{key[1]}[{entry!r}]" in used for entry in fields(value) or ()):
                    continue  # meters that a hook makes. A resume warns if it does not make them again
                self.run.world.warn(
                    f"The module's {'.'.join(filter(None, key))} holds objects that a checkpoint cannot, so a resume "
                    "starts without them. Keep tensors, arrays, numbers and text in it, in lists, tuples and dicts."
                )
            state["own"] = {"epoch": self.session.epoch, "global_step": self.session.step}
            self.session.call_hook("on_save_checkpoint", state["own"])
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._load(state)
        self.session.is_first_call = False  # the run began before its checkpoint
        if state["own"]:
            self.session.call_hook("on_load_checkpoint", dict(state["own"]))

    def _hook(self, name: str, *arguments: Any) -> None:
        if overrides(self.module, name):
            with self._attributes.watching_layers():
                self.session.call_hook(name, *arguments)
            if not name.endswith(("batch_end", *GRADIENT_HOOKS)):
                self._note_new_objects(name)

    def _note_new_objects(self, hook: str) -> None:
        session = self.session
        before = session.metrics | session.helpers
        session.find_metrics()
        for path, each in (session.metrics | session.helpers).items():
            if before.get(path) is not each and (path in before or self.call.stage != "fit"):
                self._remade[path] = hook
            if before.get(path) is not each and path in session.helpers:
                self._made[path] = Snapshot({path: each}, COPIED_ELEMENTS)

    # Training

    def start_fit(self) -> None:
        run, session = self.run, self.session
        session.epoch, session.step, session.batch = run.epoch, run.step, run.engine.batch
        for each in self.call.hyperparameters:
            each.on_fit_start(run)
        if paused := self._paused:
            session.logs.load_state_dict(paused["logs"])
            load(self.module, paused["attributes"], run.world.device)
            self._paused = {}
        if run.step:
            # A run that goes on calls these hooks again, as Lightning does, but keeps the lists and sums that it had.
            state = cloned(self._state())
            state["attributes"] |= paused.get("attributes", {})  # for the metrics that these hooks make
            self._hook("on_fit_start")
            self._start_training()
            made = {key: value for key, value in self._attributes.state_dict().items() if holds_helpers(value)}
            state["attributes"] = made | state["attributes"]
            self._load(state)
            self._report_metrics(paused.get("appended", []))
            session.skips_evaluation = True  # until the first real validation
            return
        self._hook("on_fit_start")
        if self.call.trial_batches:
            session.stage = "sanity"
            self.start_evaluation()

    def _report_metrics(self, appended: list[str]) -> None:
        """A checkpoint holds no objects, and neither does what comes back from workers."""
        waiting, self._attributes.waiting = self._attributes.waiting, {}
        used = {
            path for (path, name), value in waiting.items() if (name in SIGNS_OF_USE and value) or path in self._used
        }
        spent = {path for path, hook in self._remade.items() if not (self.run.engine.batch and "_train_" in hook)}
        if lost := used - spent:
            self.run.world.warn(
                f"The run goes on without the {'object' if min(lost) in self._used else 'metric'} self.{min(lost)} and "
                "its results, since the module does not have it now. Make it in __init__, setup or on_fit_start. For "
                "one in each epoch, reset it, or use a torchmetrics.MetricTracker to keep them all."
            )
        elif extra := self.session.metrics.keys() & appended:
            self.run.world.warn(
                f"A hook added the metric self.{min(extra)} when the call before ended in mid-epoch, and it cannot be "
                "taken back, so there is one more than in an unbroken run. Use a torchmetrics.MetricTracker."
            )
        self._used = [path for path in self._used if path in self.session.helpers]

    def _start_training(self) -> None:
        if self.session.stage == "sanity":
            self.measure_evaluation()
            self.end_evaluation()
            self.session.logs = Logs()
        self.session.stage, self._training_started = "train", True
        self._hook("on_train_start")

    def start_epoch(self) -> None:
        self.session.epoch, self.session.batch = self.run.epoch, 0
        if not self._training_started:
            self._start_training()
        self._due = dict.fromkeys(("epoch", "epoch's schedulers"), self.run.epoch)
        self._hook("on_train_epoch_start")
        if self.session.stopping:
            self.run.world.warn(
                "The module set should_stop as an epoch began. The run ends after the first batch, while Lightning's "
                "ends before it. Set it in on_train_epoch_end of the epoch before."
            )

    def start_batch(self) -> None:
        self._step_schedulers("step", plateau=True)
        self.session.batch = self.run.engine.batch
        if overrides(self.module, "on_train_batch_start") and not self.session.starts_in_step:
            with self._attributes.watching_layers():
                self.session.start_training_batch(None)

    def see_gradients(self) -> None:
        if any(overrides(self.module, hook) for hook in GRADIENT_HOOKS):
            optimizer = self.session.optimizer()
            self._finish_batch()
            self._hook("on_after_backward")
            self._hook("on_before_optimizer_step", optimizer)
            self._hook("configure_gradient_clipping", optimizer, None, None)

    def _finish_batch(self) -> None:
        """An optimizer with a closure repeats the step in Lightning too. Any other repeat replaces the run before."""
        closure = inspect.signature(type(self.session.optimizer()).step).parameters.get("closure")
        repeats = closure is not None and closure.default is closure.empty
        runs = slice(None) if repeats else slice(1) if isinstance(self.session.optimizer(), SAM) else slice(-1, None)
        self._arguments |= self.session.finish_batch(runs)

    def end_batch(self) -> None:
        run, session = self.run, self.session
        self._finish_batch()
        self._check_helpers()
        session.step = run.step
        self._due |= dict.fromkeys(("step's schedulers", "step's plateau"), session.batch)
        self._step_schedulers("step", plateau=False)
        if session.batch + 1 == self.call.batches:
            self._step_schedulers("epoch", plateau=False)
        arguments, self._arguments = self._arguments, {}
        self._hook("on_train_batch_end", arguments.get("outputs"), arguments.get("batch"), session.batch)
        if session.logs.step:
            run.emit("logged", values=session.logs.step)
            session.logs.step = {}
        every = self.call.validate_every
        has_row = run.engine.batch == self.call.batches or run.step == self.call.max_steps
        if not (has_row or (every and run.step % every == 0)) and self._is_stopping():
            self._measure_at_stop()

    def _check_helpers(self) -> None:
        """Compares the first batches of a call, unless each step runs once on its whole batch and nothing is saved."""
        if len(self._numbers) >= WATCHED_BATCHES:
            return
        self._numbers.append(now := unfollowed_numbers(self.module))
        changed = [name for name, numbers in self._numbers[0].items() if now.get(name, numbers) != numbers]
        if changed and (self.session.has_cut or self.run.world.size > 1 or self.call.run_dir):
            self.run.world.warn(
                f"self.{changed[0]} keeps changing numbers in __slots__ or in objects of its own, where they cannot be "
                "followed. So they are not joined over the pieces, saved, or handed back from workers. Keep them in "
                "its plain attributes, or keep a dict of such meters on the module itself."
            )

    def _is_stopping(self) -> bool:
        """Whether any rank's module has just set `should_stop`. All ranks call it."""
        if self._row_at_stop is not None:  # that has been dealt with
            return False
        if self.call.validation_at_stop is not None:
            return any(self.run.world.all_gather_object(self.session.stopping))
        if self.session.stopping and self.run.engine.batch not in (0, self.call.batches):
            self.run.world.warn(
                "should_stop was set by code outside the module's methods, so the run ends without Lightning's last "
                "validation and on_train_epoch_end. Set it in a method."
            )
        return False

    def _measure_at_stop(self) -> None:
        """Lightning validates and ends the epoch wherever a module stops it. The Trainer would do neither."""
        run, loaders = self.run, self.call.validation_at_stop
        row: dict[str, float] = {}
        if loaders and (run.epoch + 1) % self.call.validate_every_epochs == 0:
            self.start_validation()
            row = run.engine.evaluate(loaders)
        self._complete(row)
        self._row_at_stop = row
        run.emit("logged", values=dict(row))

    def _step_schedulers(self, interval: str, plateau: bool) -> None:
        index = self._due.pop(f"{interval}'s {'plateau' if plateau else 'schedulers'}", None)
        if index is None or self.call.schedulers is None:
            return
        for config in self.call.schedulers.configs:
            if (config.interval, config.reduce_on_plateau) != (interval, plateau) or (index + 1) % config.frequency:
                continue
            value = None
            if plateau:
                latest = self.run.world.broadcast_object(self.session.logs.latest)  # a hook may log on rank 0 alone
                if (value := latest.get(config.monitor)) is None:
                    text = f"The scheduler follows {config.monitor!r}, but the module has logged only {list(latest)}."
                    if config.strict:
                        raise SetupError(f'{text} Log it, or change "monitor" or "frequency".')
                    self.run.world.warn(f"{text} It does not step until then.")
                    continue
            self.session.call_hook("lr_scheduler_step", config.scheduler, value)

    def _follow_run(self) -> None:
        run = self.run
        self.session.epoch, self.session.step = run.epoch - (run.engine.batch == 0), run.step
        if run.engine.batch == 0:  # data with no length shows only now that the epoch is over
            self._step_schedulers("epoch", plateau=False)

    def start_validation(self) -> None:
        run = self.run
        if run.history and run.history[-1]["step"] == run.step:  # this step has been validated, and is not again
            return
        self._follow_run()
        if run.status == "finished" and not self._is_stopping():
            # Lightning does not validate where `steps` ends a run in mid-epoch, so this leaves nothing on the module.
            self.session.find_metrics()
            self._before_last_validation, self._metrics_at_end = cloned(self._state()), set(self.session.metrics)
        self.session.stage, self.session.skips_evaluation = "validation", False
        self.start_evaluation()

    def fill_row(self) -> None:
        self._complete(self.run.logs)

    def _complete(self, row: dict[str, Any]) -> None:
        """Ends the validation, and the epoch if it is over, and adds what the module has logged to the row."""
        run, session = self.run, self.session
        self._follow_run()
        if session.stage == "validation":
            self.measure_evaluation()
            self.end_evaluation()
            session.stage = "train"
        stops = bool(run.engine.batch) and self._before_last_validation is None and self._is_stopping()
        if run.status == "running" or stops:
            self._step_schedulers("step", plateau=True)
        if run.engine.batch == 0:
            self.end_epoch()
        elif stops:
            self._has_stopped = True
            self._end_epoch_early()
        else:
            session.logs.compute(True, session.metrics)
        for name in self.call.loaders:
            if row.pop(f"{name}_{PLACEHOLDER}", None) is not None:
                row.pop(f"{name}_loss", None)
        row.update(self._take_row())
        if self._before_last_validation is not None:
            self._load(self._before_last_validation)

    def _take_row(self) -> dict[str, float]:
        row, self.session.logs.row = self.session.logs.row, {}
        return {f"{name} (logged)" if name in OUR_COLUMNS else name: value for name, value in row.items()}

    def _end_epoch_early(self) -> None:
        due = {name: index for name, index in self._due.items() if name == "epoch"}
        self.end_epoch()
        self._due |= due  # the rest of the epoch gets its own end, if the run goes on

    def _pause(self) -> None:
        """Lightning ends the epoch wherever the run ends. This follows the last checkpoint, so a resume lacks it."""
        run, logs = self.run, self.session.logs
        self._step_schedulers("step", plateau=True)
        paused: dict[str, Any] = {"logs": logs.state_dict(), "attributes": {}}
        known = set(self.session.metrics) if self._metrics_at_end is None else self._metrics_at_end
        with noting_earlier(self.module, paused["attributes"], run.world.device):
            self._end_epoch_early()
        self.session.find_metrics()
        paused["appended"] = [path for path in self.session.metrics.keys() - known if path.rstrip("]")[-1].isdigit()]
        self._paused, self._row_at_stop = paused, self._take_row()
        last = run.history[-1] if run.history else {}
        if new := {name: value for name, value in self._row_at_stop.items() if name not in last}:
            run.emit("logged", values=new)

    def end_epoch(self) -> None:
        session = self.session
        if (epoch := self._due.pop("epoch", None)) is None:
            return
        self._follow_run()
        session.logs.compute(True, session.metrics)
        self._hook("on_train_epoch_end")
        session.logs.compute(True, session.metrics, "on_train_epoch_end")
        if self.run.engine.batch == 0:
            self._due["epoch's plateau"] = epoch
            self._step_schedulers("epoch", plateau=True)
        session.logs.reset(True, session.metrics)

    def end_fit(self) -> None:
        run, every = self.run, self.call.validate_every
        # After a callback's stop, the hook may expect a validation, which Lightning would make first.
        is_complete = run.status == "finished" or (run.status == "stopped" and every and run.step % every == 0)
        if is_complete and run.engine.batch and not self._has_stopped:
            self._pause()
        self.session.epoch = _epochs_begun(run)
        if self._row_at_stop and run.history and run.history[-1]["step"] == run.step:
            run.history[-1].update(self._row_at_stop)  # the row of a stop gets no `on_logs`
        if run.status != "interrupted":
            self._hook("on_train_end")
            self._hook("on_fit_end")

    # Evaluation

    @property
    def _stage(self) -> str:
        return "validation" if self.session.stage == "sanity" else self.session.stage

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        names = [name for name in dir(type(self.module)) if name.startswith(f"on_{self._stage}_")]
        modes = {layer: layer.training for layer in self.module.modules()}
        switches = any(overrides(self.module, name) for name in names if "_batch_" not in name)
        try:
            if switches:
                self.module.eval()
            with torch.no_grad():
                yield
            self.session.train_modes = [layer for layer in modes if layer.training] if switches else []
        finally:
            if switches:
                self.module.train(modes[self.module])  # a layer's own `train` may undo what its `eval` did
                for layer, mode in modes.items():
                    if layer.training != mode:
                        layer.train(mode)

    def start_evaluation(self) -> None:
        with self._evaluating():
            self._hook(f"on_{self._stage}_start")
            self._hook(f"on_{self._stage}_epoch_start")

    def measure_evaluation(self) -> list[dict[str, float]]:
        """Each loader's values, as `validate` returns them."""
        session, hook = self.session, f"on_{self._stage}_epoch_end"
        with self._evaluating():
            session.finish_batch()
            values = session.logs.compute(False, session.metrics)
            self._hook(hook)
            values |= session.logs.compute(False, session.metrics, hook)
        return [
            {entry.column("epoch"): value for entry, value in values.items() if entry.loader in (None, index)}
            for index in range(len(self.call.loaders))
        ]

    def end_evaluation(self) -> None:
        with self._evaluating():
            self._hook(f"on_{self._stage}_end")
        self.session.logs.reset(False, self.session.metrics)
        if self.call.stage != "fit":
            self.session.logs.row = {}
