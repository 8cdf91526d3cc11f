"""`fit`, `evaluate` and `predict`, as the calling process sees them. Each rank's part is in loop.py."""

from __future__ import annotations

import copy
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from torch import nn
from torch.optim import Optimizer

from abreast import comm
from abreast.building import UserObjects
from abreast.call import Call, Outcome, check_fit, check_validation
from abreast.callbacks.base import Callback, Logger
from abreast.callbacks.checks import split_callbacks
from abreast.callbacks.logger_group import LoggerGroup
from abreast.checkpoint.folder import RunFolder
from abreast.checkpoint.shard_folder import Keeper, remove_abandoned
from abreast.comm import World
from abreast.config import Backward, Clipping, Config, Execution
from abreast.data.feed import check_data
from abreast.data.tokens import Tokens
from abreast.data.wrappers import Data, QuickResume
from abreast.dispatch import run_in_workers
from abreast.emergency import Destination
from abreast.errors import AbreastWarning, SetupError, check_count
from abreast.exporting import NOT_RESUMED, check_destination, export
from abreast.goal import Goal
from abreast.history import History
from abreast.launcher import Devices, Plan, attempt, catching_signals, failing_together, join, leave_interrupted
from abreast.launcher.failures import add_note
from abreast.launcher.signals import ends_at_once
from abreast.loop import run_call
from abreast.optim.averaging import EMA
from abreast.patterns import Patterns
from abreast.precision import Precision
from abreast.run import Deliver
from abreast.state import TrainState, saving, takeover
from abreast.storage.paths import Location, as_location
from abreast.storage.remote import without_retries
from abreast.strategies import FSDP, Strategy
from abreast.strategies.on_disk import read_optimizers, read_weights
from abreast.tasks import Step
from abreast.unbuilt import find_first_values, keep_files
from abreast.update.checks import check_strategy
from abreast.update.evaluation import NEEDS_FUNCTION, NEEDS_STEP
from abreast.update.no_data import NoData
from abreast.update.planning import choose_plan, timeout_of
from abreast.update.receiver import OnBatch, as_caller

if TYPE_CHECKING:
    from abreast.lr_finder import RangeTest
    from abreast.verify import Verdict


class Trainer:
    """Trains a model on any devices, with the result of one.

    Args:
        model: An `nn.Module`, a dict of them, or a function that builds one in each worker.
        optimizer: PyTorch's own, a dict of them, or a function of the model. Only `fit` needs it.
        step: `step(model, batch)` returns the mean loss of a piece of a batch, an `Output`, or None to leave the
            piece out. With several optimizers it may be a dict with their keys.
        devices: A count, a kind ("cpu", "cuda", "mps", "xla") or a list. "auto" is the world that this process is
            in, else all accelerators, else one CPU process.
        strategy: "ddp", "torch-ddp", "fsdp", "dp", "ddp2", "horovod", "xla", "xla-spmd", or a `Strategy`.
        precision: A name such as "bf16", or a `Precision`.
        micro_batch_size: The largest piece, an `abreast.data.Tokens` for pieces of similar length, or "auto" to halve
            it when memory runs out. By default there is one piece per process.
        scheduler: Stepped after each optimizer step, unless wrapped in `PerEpoch` or `OnMetric`. It may be a dict
            with the optimizers' keys, or a function of the optimizer.
        clip: The largest gradient norm, a function of the parameters such as `ClipValue`, or a dict of these.
        seed: By default rank 0's `torch.initial_seed()`, and on resume the checkpoint's.
        metrics: A dict of metrics by name. They are fed from `Output.preds` and `Output.target`.
        callbacks: Callbacks, which run on every rank, and loggers, which stay in this process.
        run_dir: The folder for checkpoints and the log, or a URL such as "s3://bucket/run".
        progress: Whether to show the start-up line, the progress display and the summary.
        eval_step: The step for validation, `evaluate` and `predict`, if not `step`. It may be a dict with the keys
            of the optimizers, or with the names of the validation loaders.
        every: For a dict of steps, once in how many batches each runs.
        average: An `abreast.optim.EMA`, which keeps a moving average of the weights.
        backward: A function of (loss, optimizer name, last piece) that replaces `loss.backward()`.
        max_skips: How many steps in a row may be skipped as not finite, before `NonFiniteError`.
        stateful: A dict of objects with `state_dict` and `load_state_dict`, to checkpoint and hand back.
        compile: True, or a dict of `torch.compile`'s options.
        execution: "eager" waits for the device once per step. "no-read" and "cuda-graph" let the device decide.
        nodes: The node count, where the launcher sets only `NODE_RANK`.
        restarts: How often to start again from the last finished step after a worker dies. It needs `run_dir`.
        timeout: The seconds that a rank waits for the others; 1,800 by default.
        activation_checkpointing: The modules that run again in the backward pass, in place of keeping their
            activations: classes, names such as "blocks.*", or a test of a module.
        bitwise: Whether to end with the same bits on any number of processes. It needs a fixed `micro_batch_size`.
        eval_metrics: More metrics, which only validation and `evaluate` compute.

    Example:
        trainer = abreast.Trainer(model, optimizer, lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]))
        history = trainer.fit(train_loader, val_loader, epochs=3)
    """

    def __init__(
        self,
        model: nn.Module | Mapping[str, nn.Module] | Callable[[], Any],
        optimizer: Optimizer | Mapping[str, Optimizer] | Callable[[Any], Any] | None = None,
        step: Step | Mapping[str, Step] | None = None,
        *,
        devices: Devices = "auto",
        strategy: str | Strategy = "auto",
        precision: str | Precision = "fp32",
        micro_batch_size: int | Tokens | Literal["auto"] | None = None,
        scheduler: object = None,
        clip: Clipping | None = None,
        seed: int | None = None,
        metrics: Mapping[str, Any] | None = None,
        callbacks: Iterable[Callback | Logger] = (),
        run_dir: str | os.PathLike[str] | None = None,
        progress: bool = True,
        eval_step: Step | Mapping[str, Step] | None = None,
        every: Mapping[str, int] | None = None,
        average: EMA | None = None,
        backward: Backward | None = None,
        max_skips: int = 20,
        stateful: Mapping[str, Any] | None = None,
        compile: bool | Mapping[str, Any] = False,
        execution: Execution = "eager",
        nodes: int | None = None,
        restarts: int = 0,
        timeout: float | None = None,
        activation_checkpointing: Patterns = (),
        bitwise: bool = False,
        eval_metrics: Mapping[str, Any] | None = None,
    ) -> None:
        place = None if run_dir is None else as_location(run_dir)
        place = place.absolute() if isinstance(place, Path) else place
        callbacks, self._loggers = split_callbacks(callbacks, place)
        self._config = Config.from_arguments(locals() | {"run_dir": place})
        self._unsaved = False
        """Whether the last `fit` could not write its last checkpoint."""
        self._state = TrainState(self._config)
        self._given = UserObjects(model, optimizer, scheduler)
        plan, strategy = self._plan()
        self._state.may_stay_on_disk = self._given.built_in_workers and isinstance(strategy, FSDP)
        self._keepers: list[Keeper] = []
        if restarts and not plan.starts:
            raise SetupError(
                "`restarts` applies to workers that the Trainer starts, and here it starts none. Leave it out, and run "
                "the script with `abreast run --restarts N` or torchrun's --max-restarts."
            )
        if self._given.built_in_workers:
            self._given.check_builders()
        else:
            self._given = self._objects()
            check_strategy(self._state, strategy)

    @property
    def model(self) -> Any:
        """The model. One that was given as a function is built here when first asked for, with the trained weights."""
        return self._in_memory(optimizers=False).model

    @property
    def optimizer(self) -> Any:
        """The optimizer or the dict of them, built like `model` if it was given as a function."""
        return self._in_memory().optimizer

    @property
    def scheduler(self) -> Any:
        """The scheduler or the dict of them, built like `model` if it was given as a function."""
        return self._in_memory().scheduler

    @property
    def history(self) -> History:
        """The rows so far, also after an interruption."""
        return History(dict(row) for row in self._state.history)

    def fit(
        self,
        train: Data | None = None,
        val: Data | Mapping[str, Data] | None = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        tokens: float | None = None,
        resume: bool = False,
        new_data: bool | str = False,
        validate_every: int | None = None,
        validate_every_epochs: int = 1,
        trial_batches: int = 0,
    ) -> History:
        """Trains until the run has done `epochs`, `steps` or `tokens` in all. A second call goes on from there.

        Args:
            train: A DataLoader, or any iterable of batches. One batch is one optimizer step on any number of devices.
                Without it the step gets None as its batch, and the run has no epochs, so it needs `steps`.
            val: A loader, or a dict of them by name. It is evaluated after each epoch.
            epochs: The run's total of epochs. It is 1 if neither `steps` nor `tokens` is given.
            steps: The run's total of steps, skipped ones included.
            tokens: The run's total of `Output.weight`, a whole number such as 1e9. The step that reaches it is last.
            resume: Whether to go on from the newest whole checkpoint in `run_dir`, if there is one.
            new_data: With `resume`, starts `train` at its beginning, whatever data the run had. The same call after
                a crash goes on in `train`. In place of True, a name tells it from the new data of an earlier call.
            validate_every: Also evaluates `val` once in so many steps. With no `train` it needs no `val` to add rows.
            validate_every_epochs: Evaluates `val` only after every so many epochs, counted from the run's start.
            trial_batches: How many batches of `val` are tried before training.

        Returns:
            The `History`: a row for each epoch, and for each validation within one.
        """
        loaders = {} if val is None else dict(val) if isinstance(val, Mapping) else {"val": val}
        goal = Goal.of(epochs, steps, tokens, has_data=train is not None)
        call = Call("fit", _or_no_data(train), None, loaders, goal, resume, validate_every, trial_batches)
        call.new_data, call.validate_every_epochs = new_data, validate_every_epochs
        with self._watching():
            check_fit(call, self._state, self._given.optimizer is not None)
        plan, strategy = self._plan()
        world = self._join(plan)
        is_main = plan.is_main if world is None else world.is_main
        with failing_together(plan, timeout_of(self._config)), ExitStack() as stack:
            signals = stack.enter_context(catching_signals())
            stack.callback(keep_files, self._state, self._keepers)
            if world is not None:
                stack.enter_context(comm.watching(world))
            loggers: list[LoggerGroup] = []
            folder = None if self._config.run_dir is None else RunFolder(self._config.run_dir)
            if world is not None and world.size > 1:
                world.on_main(self._open_run, folder, resume, stack, loggers)
            elif is_main:
                self._open_run(folder, resume, stack, loggers)
            call.plan, call.listening = plan.describe(), bool(loggers) and loggers[0].active
            call.destination, call.unsaved = Destination.of(folder), self._unsaved
            try:
                outcome = self._run(call, plan, strategy, world, loggers[0].deliver if loggers else None)
            except Exception as error:
                if note := call.destination.describe():
                    add_note(error, note)
                raise
            self._unsaved = outcome.failed_save is not None
            if self._config.restarts:
                call.destination.discard()
        if signal := outcome.signal or signals.received:
            leave_interrupted(signal, self._config.run_dir is not None and not outcome.failed_save, is_main)
        if outcome.failed_save:
            raise outcome.failed_save
        return self.history

    def evaluate(self, data: Data | Mapping[str, Data]) -> dict[str, float]:
        """Runs the evaluation step without gradients.

        Args:
            data: A DataLoader, or any iterable of batches. Or a dict of them by name.

        Returns:
            The loss, logs and metrics by name, with each sample counted once. A loader's name is put in front, as in
            "test_loss".
        """
        if not self._config.eval_steps:
            raise SetupError(NEEDS_STEP)
        if isinstance(data, Mapping) and data:
            return self._infer(Call("evaluate", (), val=dict(data)))
        return self._infer(Call("evaluate", data))

    def predict(
        self, data: Data, fn: Step | None = None, *, seed: int | None = None, on_batch: OnBatch | None = None
    ) -> Any:
        """Runs a function on every sample, without gradients.

        Args:
            data: A DataLoader, or any iterable of batches.
            fn: A function of (model, batch). By default, the `preds` of the evaluation step are taken.
            seed: Decides the random numbers of `fn` and of the loader. By default `fn` gets new ones after each
                training step.
            on_batch: Gets each batch's results in turn, in this process or under a launcher on rank 0. Nothing is then
                kept, so memory does not grow with the data.

        Returns:
            The results, concatenated in the data's order, on the CPU. None with `on_batch`.
        """
        if not callable(fn) and (fn is not None or not self._config.eval_steps):
            raise SetupError(NEEDS_FUNCTION)
        if seed is not None:
            check_count("seed", seed, least=0)
        with as_caller(on_batch) as deliver:
            return self._infer(Call("predict", data, fn, seed=seed, streams=on_batch is not None), deliver)

    def verify(self, data: Data | None = None, *, steps: int = 3, devices: Devices | None = None) -> Verdict:
        """Runs a few steps on copies, and checks that one process, several and a plain loop give the same.

        Args:
            data: The training data, if `fit` gets any.
            steps: How many steps to compare.
            devices: The several processes. By default they are the Trainer's, or else two on the CPU.

        Returns:
            A `Verdict`, which is true if the promise is kept. With `progress` it is also printed.
        """
        from abreast.verify import verify

        (plan, strategy), (built, state) = self._plan(), self._for_reading()
        find_first_values(state, strategy)
        read_weights(state)
        read_optimizers(state)
        data = data.data if isinstance(data, QuickResume) else data  # nothing is resumed, and the loader says more
        verdict = verify(built, state, _or_no_data(data), plan=plan, steps=steps, devices=devices, unbuilt=self._given)
        if self._config.progress:
            print(verdict)
        return verdict

    def find_lr(
        self, data: Data | None = None, *, min_lr: float = 1e-7, max_lr: float = 10.0, steps: int = 100
    ) -> RangeTest:
        """Trains copies at a rising learning rate, until the loss diverges. Nothing of the Trainer's changes.

        Args:
            data: The training data, if `fit` gets any. It is read again if it has fewer batches than `steps`.
            min_lr: The rate of the first step.
            max_lr: The rate of the last step. Each step's rate is the same multiple of the one before.
            steps: How many rates are tried, at most.

        Returns:
            A `RangeTest` with the `rates`, their `losses`, a `suggestion` and a `plot` method.
        """
        from abreast import lr_finder

        rates, (plan, strategy) = lr_finder.rising_rates(min_lr, max_lr, steps), self._plan()
        return lr_finder.find_lr(self._given, self._state, _or_no_data(data), rates, plan, strategy, self._join(plan))

    def export(self, path: str | os.PathLike[str]) -> None:
        """Writes the model's weights as safetensors. Under a launcher all ranks call it, and rank 0 writes.

        Args:
            path: A file that ends in ".safetensors", for all weights under the model's own keys. Or a folder, which
                `from_pretrained` opens if the model is from transformers or peft. Either may be a URL.
        """
        plan, strategy = self._plan()

        def write(place: Location) -> None:
            check_destination(place, strategy.weights if isinstance(strategy, FSDP) else [])
            if not self._state.step and self._config.run_dir and RunFolder(self._config.run_dir).steps():
                warnings.warn(NOT_RESUMED, AbreastWarning, stacklevel=3)
            state = self._for_reading()[1]
            find_first_values(state, strategy)
            export(state, place)
            if state is self._state:  # the user holds this model, which must not be left half read
                read_weights(state)

        if (world := self._join(plan)) is not None:
            world.on_main(write, as_location(path))
        elif plan.is_main:
            write(as_location(path))

    def _infer(self, call: Call, deliver: Deliver | None = None) -> Any:
        check_validation(call, self._state)
        with self._watching():
            for data in call.val.values() or [call.data]:
                check_data(data, 1, training=False)
        plan, strategy = self._plan()
        try:
            return self._run(call, plan, strategy, self._join(plan), deliver).value
        finally:
            keep_files(self._state, self._keepers)

    def _plan(self) -> tuple[Plan, Strategy]:
        return choose_plan(self._config, self._given.model)

    def _join(self, plan: Plan) -> World | None:
        """This process's World if it is a rank itself, and None if it starts workers."""
        return None if plan.starts else join(plan, timeout=timeout_of(self._config))

    def _objects(self) -> UserObjects:
        if not self._state.attached:
            self._built = self._given.attach_to(self._state)
        return self._built

    def _in_memory(self, optimizers: bool = True) -> UserObjects:
        """The user is about to hold these objects, so later calls must leave their result in them."""
        built, state = self._objects(), self._state
        state.may_stay_on_disk = False
        if self._given.built_in_workers:
            if isinstance(strategy := self._config.strategy, FSDP) and strategy.weights:
                find_first_values(state, strategy)
            read_weights(state)
            if optimizers:
                read_optimizers(state)
        return built

    def _for_reading(self) -> tuple[UserObjects, TrainState]:
        """Objects with the present state. Those that a function builds for this are dropped afterwards."""
        in_memory = self._state.attached and not any(each.is_meta for each in self._state.module.parameters())
        if in_memory or not self._state.may_stay_on_disk:
            return self._objects(), self._state
        state = TrainState(replace(self._config, average=copy.copy(self._config.average)))
        takeover.take_over(state, saving.state_dict(self._state, user=False))
        return self._given.attach_to(state), state

    def _open_run(self, folder: RunFolder | None, resume: bool, stack: ExitStack, loggers: list[LoggerGroup]) -> None:
        run_dir, claim = self._config.run_dir, None
        if folder is not None:
            claim = stack.enter_context(folder.lock())
            if self._state.may_stay_on_disk:
                remove_abandoned(folder.path)
            trained = self._state.data_fingerprint is not None and not self._state.resumed
            reached = self._state.step if trained else -1
            if not resume and reached < max(folder.steps(), default=0):  # an earlier run, or another job went on
                folder.check_fresh(restarted=bool(attempt()))
        loggers.append(LoggerGroup(self._loggers, run_dir=run_dir, progress=self._config.progress, claim=claim))
        stack.callback(self._close_loggers, loggers[0])

    def _close_loggers(self, loggers: LoggerGroup) -> None:
        with self._watching(), without_retries() if ends_at_once(sys.exc_info()[1]) else nullcontext():
            loggers.close()

    def _watching(self) -> AbstractContextManager[object]:
        """Names a stall in the user's code where this process is no rank, or not yet."""
        return comm.watching(comm.alone(timeout=timeout_of(self._config)))

    def _run(self, call: Call, plan: Plan, strategy: Strategy, world: World | None, deliver: Deliver | None) -> Outcome:
        if world is None:
            run_in_workers(call, self._given, self._state, plan, strategy, deliver)
        else:
            with comm.watching(world):
                self._objects()
                run_call(call, self._state, strategy, world, deliver)
        return call.outcome


def _or_no_data(data: Data | None) -> Data:
    return NoData() if data is None else data
