"""The optimizer step. The Trainer is a loop over this, and so may your own loop be.

Read `_update` first. It and the methods below it are all that happens to a gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, Literal

from torch import Tensor, nn
from torch.optim import Optimizer

from abreast import comm, registry, tree
from abreast.comm import World, sentinel
from abreast.config import Backward, Clipping, Config, Execution
from abreast.data.feed import Feed
from abreast.data.pieces import Batch, Piece, Place
from abreast.data.tokens import Tokens
from abreast.data.wrappers import Data
from abreast.errors import NonFiniteError, SetupError
from abreast.launcher import Devices
from abreast.metrics.collection import MetricCollection
from abreast.optim import fused
from abreast.optim.averaging import EMA
from abreast.optim.clipping import clip_gradients
from abreast.optim.closure import step_with_closure
from abreast.optim.gradients import gradients_of, multiply, parameters_of, scaled
from abreast.optim.schedules import after_row, after_step, warn_if_never_stepped
from abreast.output import BatchLoss, Output, checked_loss, here
from abreast.patterns import Patterns
from abreast.precision import Precision
from abreast.rng import preserved
from abreast.runtime import Number
from abreast.state import TrainState, loading, saving
from abreast.stats import Result, SortedMeans, StepStats, weight_of
from abreast.strategies.base import PieceLoss, Strategy
from abreast.strategies.guard import guarded_reduce
from abreast.strategies.ordered import OrderedDDP
from abreast.tasks import Step, Task
from abreast.update import checks, evaluation, outputs, reporting
from abreast.update.batch_loss import StepRecords
from abreast.update.bitwise import Bitwise
from abreast.update.deferred import DeferredSteps
from abreast.update.discarded import zero_loss
from abreast.update.epochs import Epochs
from abreast.update.gradient_cache import GradientCache
from abreast.update.planning import choose_plan, join_existing
from abreast.update.receiver import OnBatch, as_caller
from abreast.update.runner import ModelRunner
from abreast.update.training_data import TrainingData
from abreast.update.watch import outside
from abreast.update.watch.padding import Padding
from abreast.update.watch.resumed import LostState
from abreast.update.watch.watcher import Watcher
from abreast.update.work import OnGradients, Vote, Work

NOTHING: AbstractContextManager[Any] = nullcontext()


class Engine:
    """Makes a hand-written loop exact on the processes that it runs in. All ranks make the same calls.

    Args:
        model, optimizer, step: As for `Trainer`, but not as functions that build them.
        devices, strategy, precision, micro_batch_size, scheduler, clip, seed, metrics: As for `Trainer`.
        eval_step, every, average, backward, max_skips, compile, execution, timeout: As for `Trainer`.
        activation_checkpointing, bitwise, eval_metrics: As for `Trainer`.

    Attributes:
        world: This rank's `World`.
        model: The model as it was given.
        module: The model as one `nn.Module`, even if it was given as a dict.
        optimizers: The optimizers by name. A lone one is named "".

    Example:
        engine = abreast.Engine(model, optimizer, step)
        for epoch in range(10):
            for batch in engine.batches(loader):
                engine.update(batch)
    """

    def __init__(
        self,
        model: nn.Module | Mapping[str, nn.Module],
        optimizer: Optimizer | Mapping[str, Optimizer] | None = None,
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
        eval_step: Step | Mapping[str, Step] | None = None,
        every: Mapping[str, int] | None = None,
        average: EMA | None = None,
        backward: Backward | None = None,
        max_skips: int = 20,
        compile: bool | Mapping[str, Any] = False,
        execution: Execution = "eager",
        timeout: float | None = None,
        activation_checkpointing: Patterns = (),
        bitwise: bool = False,
        eval_metrics: Mapping[str, Any] | None = None,
    ) -> None:
        state = TrainState(Config.from_arguments(locals()))
        plan, strategy = choose_plan(state.config, model)
        world = join_existing(plan, state.config)
        state.attach(model, optimizer, scheduler)
        outside.own_loops.add(state)
        with comm.watching(world):
            self._setup(state, strategy, world, preserve_rng=True)

    @classmethod
    def from_state(cls, state: TrainState, strategy: Strategy, world: World) -> Engine:
        """An Engine that goes on from `state`. It leaves restoring the random generators to its caller."""
        engine = cls.__new__(cls)
        cls._setup(engine, state, strategy, world, preserve_rng=False)
        return engine

    def _setup(self, state: TrainState, strategy: Strategy, world: World, preserve_rng: bool) -> None:
        checks.check_strategy(state, strategy)
        if state.config.bitwise:
            strategy = OrderedDDP.with_needs(strategy.needs)
        self.state, self.world = state, world
        self.model, self.module, self.optimizers = state.model.given, state.module, state.optimizers
        self._runner = runner = ModelRunner(state, strategy, world)  # places, shards and compiles the model
        self._strategy, self._mesh, self._runtime = runner.strategy, runner.mesh, runner.runtime
        self._strategy_reduce, self.timer = guarded_reduce(self._strategy), runner.timer
        self.undo, self.is_replicated = runner.undo, runner.strategy.replicated and runner.mesh.model.size == 1
        self._rng = (lambda: _own_call(world)) if preserve_rng else lambda: NOTHING
        self._own_loop = preserve_rng
        self._data = TrainingData(runner, own_loop=preserve_rng)
        self._buffers = runner.buffers
        self._watcher, self._padding = Watcher(runner), Padding(runner)
        self._lost_state: LostState | None = None
        self._parameters: list[Tensor] = list(self.module.parameters())
        self._metrics = MetricCollection(state.config.metrics)
        self._epochs = Epochs(runner, self._data, self._metrics)
        self._log_names: dict[str, list[str]] = {}
        self._records = StepRecords()
        self._layouts: dict[str, dict[str, Any]] = {}
        self._cache: GradientCache | None = None
        self._bitwise = Bitwise(state, world) if state.config.bitwise else None
        self._start_from_state()

    def _start_from_state(self) -> None:
        self._metrics.load_state_dict(self.state.metric_states or {}, self._mesh.data)
        execution, average = self.state.config.execution, self.state.config.average
        self._starts_average = bool(average and average.from_initial)
        self._deferred = None if execution == "eager" else DeferredSteps(self._runner, self._metrics, self._conclude)
        # With no reads, the loss scale is followed on the device, and the host's lags behind.
        self._scale = self._deferred.loss_scale if self._deferred else self.state.loss_scale
        self._run_update: Callable[[Work], StepStats] = self._update
        if backend := registry.execution_backend(execution):
            self._run_update = backend.Update(self._update, self._runner)
        if self._bitwise:
            self._bitwise.start()

    @property
    def step(self) -> int:
        """How many batches the run has finished, skipped ones included."""
        return self.state.step

    @property
    def epoch(self) -> int:
        """How many epochs the run has finished."""
        return self.state.epoch

    @property
    def batch(self) -> int:
        """How many batches of this epoch are finished, of those that `batches` gave."""
        return self.state.batch

    @property
    def tokens(self) -> float | None:
        """The sum of `Result.weight` over the finished batches. None if the run began before abreast counted it."""
        if self._deferred:
            self._deferred.read()
        return self.state.tokens.total

    # One batch

    def update(
        self,
        batch: Any,
        step: Step | str | None = None,
        *,
        vote: Vote | None = None,
        on_gradients: OnGradients | None = None,
        keep_outputs: bool = False,
    ) -> Result:
        """Makes one optimizer step on a batch, for each optimizer that is due.

        Args:
            batch: The one that `batches` gave last. Or a whole batch of your own, such as a tuple of tensors, which
                is the same on all ranks unless it is wrapped in `abreast.data.Sharded`.
            step: A step function in place of the Engine's. Or a key of the Engine's dict of steps, to update only
                that optimizer, whatever `every` says.
            vote: Returns this rank's flags, which travel with the gradient. See `Result.votes`.
            on_gradients: Called with each optimizer's name once `.grad` is reduced and unscaled, before clipping.
            keep_outputs: Whether to gather the batch's predictions into `Result.outputs`.

        Returns:
            The batch's `Result`, the same on all ranks.
        """
        state, deferred = self.state, self._deferred
        if not self.optimizers:
            raise SetupError("`update` needs an optimizer. Pass one to the Engine, or use engine.backward.")
        name, step = (step, self._step_named(step)) if isinstance(step, str) else (None, step)
        if step is not None and name is None and len(state.tasks) > 1:
            raise SetupError(
                "This Engine has a step for each optimizer, so `update` takes no other. To run one of them alone, pass "
                f"its name, as in engine.update(batch, {state.tasks[0].name!r})."
            )
        if keep_outputs and state.config.execution == "cuda-graph":
            raise SetupError('A replayed graph keeps no outputs. Use execution="no-read", or `predict` in a callback.')
        with self._rng():
            (batch, number), began = self._take(batch), self.timer.start()
            stepped, pieces, first = list[Task](), batch, None
            due = [task for task in state.tasks if (task.name == name if name else (number + 1) % task.every == 0)]
            result = deferred.result(batch.size) if deferred and due else Result(batch.size)
            for task in due:
                work = self._work(task, step, pieces, vote, on_gradients)
                work.keeps_outputs = keep_outputs
                if task is not due[-1]:
                    self.undo.copy(task)
                if deferred:  # execution="no-read": the host concludes the step when it reads the sums, later
                    deferred.prepare(task)
                    stats = self._run_update(work)
                    self.undo.changing(task)
                    state.update_average([task], stats.skip)
                    self._data.read_ahead()
                    deferred.append(work, stats, result)
                else:
                    stats = self._run_update(work)
                    stepped += [task] if self._conclude(work, stats, result) else []
                    first = first or stats
                    self.undo.changing(task)
                    pieces = work.batch  # smaller ones, if memory ran out
                if keep_outputs:
                    whole = outputs.whole_output(stats.kept, self._mesh.data, self._layouts.setdefault(task.name, {}))
                    result.outputs = {**(result.outputs or {}), task.name: whole} if task.name else whole
        state.update_average(stepped)
        if deferred and not due:
            deferred.read()  # so that the total has the earlier batches
        if not (deferred and due):
            reporting.count_tokens(result, first, state, counted=state.step > number)
        return self._finish(batch, result, began)

    def backward(self, batch: Any, step: Step | str | None = None) -> Result:
        """Replaces `.grad` with the whole batch's unscaled gradient, for a loop that steps its own optimizer.

        Args:
            batch: As for `update`.
            step: A step function in place of the Engine's, or a key of the Engine's dict of steps.

        Returns:
            The batch's `Result`. If it is `skipped`, the gradients are None.
        """
        config = self.state.config
        if config.clip is not None or self.state.schedules or config.average or self._deferred:
            raise SetupError(
                "`backward` does not clip, schedule, average or decide on the device. Leave those options out, or use "
                "`update`."
            )
        step = self._step_named(step) if isinstance(step, str) else step
        with self._rng():
            batch, number = self._take(batch)
            began, result = self.timer.start(), Result(batch.size)
            work = self._work(Task("", config.steps.get(""), {}), step, batch, None, None)
            stats = self._update(work)
            self._conclude(work, stats, result)
        reporting.count_tokens(result, stats, self.state, counted=self.state.step > number)
        return self._finish(batch, result, began)

    # What happens to a gradient

    def _update(self, work: Work) -> StepStats:
        """Computes the batch's gradient and, unless it is unusable, clips it and steps the task's optimizers."""
        watcher = self._watcher if work.batch.count > 1 else self._lost_state
        with (
            watcher.watching(work) if watcher else NOTHING,
            self._padding.watching(work) if self._padding.left else NOTHING,
        ):
            stats = self._forward_backward(work)
        try:
            if work.task.sam and stats.usable:
                with work.task.sam.perturbed():
                    self._replay(work, stats)
            if stats.usable:  # finite, and of a weight above 0; all ranks have the same sums, so they agree
                self._clip_and_step(work, stats)
        except BaseException:
            self._undo(stats)
            raise
        return stats

    def _clip_and_step(self, work: Work, stats: StepStats) -> None:
        task = work.task
        self._start_average()  # a lazy layer may have got its weights only in this forward pass
        if self._strategy.reuses_gradients and (work.on_gradients or task.may_keep_gradients):
            _copy_gradients(work.parameters)
        norm = None if self._deferred else (stats.replay or stats).grad_norm
        if work.on_gradients:
            norm = None  # the hook may change the gradients
            for name in task.optimizers:
                work.on_gradients(name)
        for owner, clip in task.clips.items():
            if owner is None:
                clip_gradients(clip, work.parameters, norm)
            else:
                clip_gradients(clip, parameters_of(task.optimizers[owner]))

        if not task.needs_closure:  # such a step takes itself back
            self.undo.changing(task)
        if self._deferred and stats.skip is not None:  # the fused kernels get the skip flag, which stays on the device
            self._deferred.step(task, stats.skip)
            return
        for optimizer in [task.sam.optimizer] if task.sam else task.optimizers.values():
            if task.needs_closure:  # L-BFGS
                step_with_closure(optimizer, stats.loss, lambda: self._replay(work, stats))
                self.undo.changing(task)
            elif not fused.try_step(optimizer):  # Adam, AdamW and SGD go straight to torch's fused kernels
                optimizer.step()

    def _forward_backward(self, work: Work) -> StepStats:
        """Leaves the weighted mean of the pieces' gradients in `.grad`, and their merged buffers in the model."""
        batch = work.batch
        stats = StepStats(self._log_names.setdefault(work.task.name, ["loss"]), buffers=self._buffers.snapshot())
        if self._bitwise:
            stats.means = SortedMeans()
        self.undo.buffers = self.undo.buffers or stats.buffers
        # A piece's weight is its number of samples, or `Output.weight`. The total is known only after the reduction,
        # so the pieces divide by an estimate, which is corrected below.
        if batch.count > 1:
            stats.expected_weight = batch.size * self._scale.weight_per_sample
        self._zero_grad(work.parameters)
        self._strategy.prepare(work.parameters)
        self._cache = None if self._records[work.task.name, work.turn].plain else self._new_cache(work, stats)
        try:
            for index, piece in enumerate(batch.pieces, 1):
                if index > 1:
                    self._strategy.between_pieces(work.parameters)
                self._run_piece(work, piece, index == len(batch.pieces), stats)
            if self._cache:  # a BatchLoss has given the earlier pieces their gradients, which they now pass on
                for index, piece in enumerate(self._cache.again, 1):
                    self._strategy.between_pieces(work.parameters)
                    self._run_piece(work, piece, index == len(self._cache.again), stats)
        except BaseException as error:
            if not self._runner.can_retry(error):
                self._undo(stats)
                raise
            stats.out_of_memory = 1.0
            if self._cache:
                self._cache.give_up()
        finally:
            here.position = self._cache = None

        if self._deferred:
            return self._deferred.reduce(work, stats)
        self._reduce(work, stats)
        if work.searching:  # a skipped batch is run once more, only to find the rank that made the NaN
            return stats
        if self._must_repeat(work, stats):
            if stats.buffers:
                stats.buffers.restore()
            if work.feeds_metrics:
                self._metrics.discard()
            return self._forward_backward(work)

        if stats.usable:
            checks.check_differentiable(stats)
            correction = 1.0 if stats.expected_weight is None else float(stats.expected_weight) / stats.weight
            if (factor := correction / self.state.loss_scale.value) != 1.0:
                multiply(gradients_of(work.parameters), factor)
                stats.grad_norm *= factor
            if stats.buffers and stats.buffer_flags:
                stats.buffers.merge(stats.buffer_flags, stats.samples, batch.count)
        return stats

    def _run_piece(self, work: Work, piece: Piece, last: bool, stats: StepStats) -> None:
        """Runs one piece forward and backward, under its own seed. Its gradient is added to `.grad`."""
        several = work.batch.count > 1 or self._mesh.data.size > 1
        # A filler is a copy of a real piece, which an idle rank runs so that it joins the step's own collectives.
        # The tape records those collectives, and keeps the filler's values out of them.
        recording = comm.taking_part(self.world, not piece.filler) if several or self._bitwise else NOTHING
        with self._runner.piece_context(), recording as tape:
            output = self._runner.training_forward(work, piece)
            if work.keeps_outputs and output is not None and not piece.filler:
                outputs.keep_predictions(stats.kept, output, piece.place, piece.size)
            if output is not None and isinstance(output.loss, BatchLoss):
                self._cache = self._cache or self._new_cache(work, stats)
            if cached := self._cache and self._cache.backward_for(piece, output, last, self._scale.value):
                (scaled_loss, last), weight = cached, None
                contributes = scaled_loss is not None
            else:
                scaled_loss, weight, contributes = self._weigh(work, piece, output, stats)

            # If the step used collectives, every rank must run their backward, whatever its loss. The anchor is a
            # zero that depends on them all.
            anchor, communicated = None, tape is not None and tape.used
            if tape is not None:
                checks.check_collectives(tape, work.batch, self.state, self._mesh)
                anchor = tape.anchor()
            # A weight that is never read may be 0, and the piece's gradient NaN.
            masking = NOTHING
            if self._deferred and isinstance(weight, Tensor) and stats.expected_weight is not None:
                masking = self._deferred.dropping_nans_unless(weight, work.parameters)
            # The reduction may start during the last backward pass, unless something else needs this rank's gradient.
            overlap = last and not (communicated or work.searching or masking is not NOTHING)

            own_backward = self.state.config.backward if contributes and scaled_loss is not None else None
            piece_loss = PieceLoss(scaled_loss, contributes, piece.filler and not contributes, anchor, overlap)
            if scaled_loss is not None and scaled_loss.grad_fn and not (contributes or piece.filler):  # its weight is 0
                piece_loss = PieceLoss(zero_loss(scaled_loss, anchor is not None), True, False, anchor, False)
            with masking, self._strategy.backward(piece_loss) as loss:
                try:
                    if loss is not None and own_backward:
                        own_backward(loss, work.task.name, last)
                    elif loss is not None and (inputs := self._runner.backward_inputs(loss, work)):
                        loss.backward(inputs=inputs)  # a GAN's step leaves out the other network's weights
                    elif loss is not None:
                        loss.backward()
                except RuntimeError as error:
                    checks.explain_backward_error(error)
                    raise

        if cached and self._cache:
            self._cache.end_piece(piece, last)
        elif stats.buffers and several:
            stats.buffers.collect(piece.number, piece.size if contributes else 0, last)
        if work.searching and contributes:
            reporting.search_gradients(work.parameters, stats)
        if len(work.batch.pieces) > 1:
            self._runtime.launch()

    def _weigh(
        self, work: Work, piece: Piece, output: Output | None, stats: StepStats
    ) -> tuple[Tensor | None, Number, bool]:
        """The piece's loss times its share of the batch and the loss scale, its weight, and whether it is used."""
        if output is None:
            return None, 0.0, False
        loss, weight = checked_loss(output), weight_of(output, piece.size, self._runtime, work.read_weights)
        stats.weighted += output.weight is not None
        if work.batch.warn_of_means:  # a Zip's loaders are not cut in one proportion
            work.batch.warn_of_means()
        if contributes := not piece.filler and (isinstance(weight, Tensor) or weight > 0):
            reporting.count_piece(work, output, weight, piece.size, stats, self._runtime)
            self._stage(work, output, piece.place, piece.size, stats)
        scale, expected = self._scale.value, stats.expected_weight
        share = scale if expected is None else weight * (scale / expected)
        return scaled(loss, share) if loss.requires_grad else None, weight, contributes

    def _stage(self, work: Work, output: Output, place: Place, size: int, stats: StepStats) -> None:
        """Holds predictions for the metrics, until the step is known to count."""
        if work.keeps_outputs:  # the function of a BatchLoss may give them
            outputs.keep_predictions(stats.kept, output, place, size)
        if work.feeds_metrics and self._deferred:
            stats.outputs.append((tree.map_tensors(Tensor.detach, output), (work.step, place), size))
        elif work.feeds_metrics:
            self._metrics.stage(output, (work.step, place), size)

    def _new_cache(self, work: Work, stats: StepStats) -> GradientCache:
        record = self._records[work.task.name, work.turn]
        return GradientCache(self._runner, self._buffers, self._stage, record, work, stats)

    def _reduce(self, work: Work, stats: StepStats) -> None:
        """Sums the gradients and the stats over the ranks, in one exchange and with one host sync."""
        mesh, own = self._mesh, stats.means.sums
        stats.votes = work.vote() if work.vote else ()
        if stats.buffers and (work.batch.count > 1 or mesh.data.size > 1) and not stats.buffers_merged:
            stats.buffer_flags = stats.buffers.flags()
        self._data.read_ahead()  # the device is busy, and the host is about to wait for it
        with self.timer.timing("exchange") if mesh.world.size > 1 else NOTHING:
            sums, stats.grad_norm = self._strategy_reduce(work.parameters, stats.pack())
        stats.unpack(sums)
        if self._bitwise:  # the ranks' own sums have been rounded, and depend on how the pieces were dealt
            stats.means.sums = {"loss": [0.0, 0.0]} | stats.means.all_reduced(mesh.data, self._runtime).sums
        elif stats.new_names:
            stats.add_new_names(own, mesh.data, self._runtime)
        if stats.votes and mesh.model.size > 1:
            stats.votes = tuple(map(any, zip(*mesh.model.all_gather_object(stats.votes), strict=True)))

    def _must_repeat(self, work: Work, stats: StepStats) -> bool:
        """Whether the sums show that the pass must run again. If so, this changes what made it fail."""
        if stats.out_of_memory:
            work.batch = self._runner.halve(work.batch)
            return True
        if stats.unread_zeros:  # to spare a host sync, a piece was counted before its weight was known to be 0
            work.read_weights = True
            return True
        if self.state.uses_fp16 and stats.weight:
            misjudged = self.state.loss_scale.follow_weight(stats.weight / work.batch.size, stats.grad_norm)
            if misjudged and stats.expected_weight is not None and not work.rescaled:
                work.rescaled = True
                return True
        resized = stats.buffers and stats.buffer_flags and stats.buffers.drop_resized(stats.buffer_flags)
        return stats.repeat or bool(resized)

    def _replay(self, work: Work, first: StepStats) -> float | None:
        """Computes the gradient again at the present weights, with the same buffers and random numbers.

        Returns the loss, or None if it or the gradient is not finite. The buffers stay as the first pass left them.
        """
        work.vote, work.feeds_metrics, work.keeps_outputs = None, False, False
        after = self._buffers.snapshot()
        if first.buffers:
            first.buffers.restore()
        first.replay = self._forward_backward(work)
        if after:
            after.restore()
        return first.replay.loss if first.replay.usable else None

    def _conclude(self, work: Work, stats: StepStats, result: Result) -> bool:
        """Steps the schedulers after an optimizer step, or undoes and reports a skipped batch.

        Returns whether the optimizers stepped. More than `max_skips` bad batches in a row raise NonFiniteError.
        """
        state, stepped = self.state, stats.usable
        reporting.fill_result(result, work.task, stats, stepped, state)
        if stepped:
            self._metrics.commit()
            state.skips[work.task.name] = 0
            state.loss_scale.record(finite=True)
            for name in work.task.optimizers.keys() & state.schedules.keys():
                after_step(state.schedules[name])
            return True
        self._undo(stats)
        if self._deferred:  # the batch is gone, and `.grad` belongs to a later one
            reporting.report_skip(work, stats, self._runner, None)
            return False
        try:
            reporting.report_skip(work, stats, self._runner, self._forward_backward)
        finally:
            self._zero_grad(work.parameters)
        return False

    def _undo(self, stats: StepStats) -> None:
        """Takes back what a batch did to the buffers and the metrics."""
        self._metrics.discard()
        if stats.buffers:
            stats.buffers.restore()

    def _take(self, given: Any) -> tuple[Batch, int]:
        """The batch of an update, as pieces, and how many batches the run had finished before it."""
        # For one of its batches, `batches` has done this.
        if not isinstance(given, Batch) and (self._epochs.start_training() or not self._epochs.has_begun):
            self._start_epoch()
        return self._data.take(given)

    def _step_named(self, name: str) -> Step:
        steps = self.state.config.steps
        if not name or name not in steps:
            known = f"Its steps are {list(steps)}." if steps.keys() - {""} else "Give it a dict of steps by optimizer."
            raise SetupError(f"The Engine has no step named {name!r}. {known}")
        return steps[name]

    def _work(
        self, task: Task, step: Step | None, batch: Batch, vote: Vote | None, on_gradients: OnGradients | None
    ) -> Work:
        if (function := step or task.step) is None:
            raise SetupError("Training needs a step: a function of (model, batch) that returns the loss.")
        number, turn = self._data.take_turn()
        # Of several steps, only the first feeds the metrics, so that each sample counts once.
        feeds_metrics = bool(self._metrics) and task.name in ("", self.state.tasks[0].name) and self._data.measure()
        parameters = [p for optimizer in task.optimizers.values() for p in parameters_of(optimizer)]
        parameters = parameters or self.state.with_outsiders(self._parameters)
        self.state.loss_scale.turn_to(task.name, turn)
        self._runner.bring(step)
        self._runner.follow_unfreezing()
        if self._bitwise:
            self._bitwise.keep_threads()
        function = self._buffers.watched(function)
        work = Work(task, function, parameters, batch, number, self.state.epoch, turn, vote, on_gradients)
        work.feeds_metrics, work.read_weights = feeds_metrics, self._runtime.reads_are_free
        if self._runner.lazy and self._runner.build_for_training(work):
            self._find_tensors()
        self._start_average()
        return work

    def _start_average(self) -> None:
        self._starts_average = self._starts_average and not self.state.start_average()

    def _finish(self, batch: Batch, result: Result, began: tuple[float, float]) -> Result:
        self._buffers.end_step(batch.count)
        self._runtime.launch()
        self._data.finish_taken()
        self.undo.finish()
        result.events = self._runner.take_events()
        self.timer.add_rest("compute", began)
        return result

    def _zero_grad(self, parameters: list[Tensor]) -> None:
        for parameter in (*self._parameters, *parameters):
            parameter.grad = None

    def _find_tensors(self) -> None:
        """Looks for parameters and buffers anew. It is too slow to do on every step."""
        self._parameters = list(self.module.parameters())
        self._buffers.find()

    # Epochs

    def length(self, data: Data) -> int | None:
        """Makes the loader `data` the training data. Returns its number of batches per epoch, or None if unknown."""
        if self.state.resumed and self.step and not self._own_loop:  # an own loop saves what else it needs
            self._lost_state = LostState(self._runner)
        with self._rng():
            if self._data.open(data):
                self.reset_values()
        return self._data.length

    def prepare_data(self, data: Data) -> Feed:
        """Returns the feed through which `data` is going to be read, to look at before it becomes the run's."""
        return self._data.prepare(data)

    def leave_data(self) -> None:
        """Ends an unfinished epoch where it is, so that any data may start the next."""
        if self.batch:
            self._end_epoch()
        self._data.forget()

    def batches(self, data: Data) -> Iterator[Batch]:
        """Yields the rest of this epoch's batches from the loader `data`, as handles for `update` and `backward`.

        When they run out, the epoch ends. After a `break`, the next call goes on from there.
        """
        self._epochs.start_training()
        self.length(data)
        self._start_epoch()
        epoch = self.epoch
        with comm.watching(self.world, working=False):
            while True:
                with self._rng():
                    batch = self._data.next()
                if batch is None:
                    break
                yield batch
                self._data.finish_current()
                if self.epoch != epoch:  # the loop has called `end_epoch`
                    return
        self._end_epoch()

    def end_epoch(self) -> None:
        """Ends an epoch of your own batches, or one that you left with `break`. `batches` ends its own.

        This steps the `PerEpoch` schedulers, checks that the ranks' weights agree, and starts `epoch_values` afresh.
        It does nothing if the epoch has not begun.
        """
        self._data.finish_current()
        self._catch_up()
        if self._epochs.has_begun:
            with self._rng():
                self._end_epoch()

    def _start_epoch(self) -> None:
        self._find_tensors()
        self._epochs.start()

    def _end_epoch(self) -> None:
        self._catch_up()
        self._epochs.end(has_run_steps=bool(self._log_names))

    def epoch_values(self) -> dict[str, float]:
        """Returns the training loss, logs and metrics of this epoch so far; at its start, those of the one before."""
        self._catch_up()
        return self._epochs.values()

    def observe(self, values: Mapping[str, float]) -> None:
        """Steps each `OnMetric` scheduler whose metric is a key of `values`, with that value."""
        self._catch_up()
        for schedule in self.state.schedules.values():
            after_row(schedule, values)

    def reset_values(self) -> None:
        """Starts the sums behind `epoch_values` afresh."""
        self._epochs.reset_values()

    def _catch_up(self) -> None:
        if self._deferred:
            self._deferred.catch_up()

    # Evaluation

    def evaluate(
        self, data: Data | Mapping[str, Data], *, batches: int | None = None, step: Step | None = None
    ) -> dict[str, float]:
        """Runs the evaluation step over a loader, without gradients.

        Args:
            data: The loader, or a dict of them by name.
            batches: Tries only so many batches, and leaves out the metrics.
            step: A step function in place of the Engine's.

        Returns:
            The loss, logs and metrics by name, with each sample counted once. A loader's name is put in front.
        """
        with self._rng():
            return evaluation.evaluate(self._runner, self._watcher.averages, data, batches, step)

    def predict(
        self, data: Data, fn: Step | None = None, *, seed: int | None = None, on_batch: OnBatch | None = None
    ) -> Any:
        """Runs a function over a loader, without gradients.

        Args:
            data: The loader.
            fn: A function of (model, batch). By default, the `preds` of the evaluation step are taken.
            seed: As for `Trainer.predict`.
            on_batch: Gets each batch's results in turn, on rank 0. Nothing is then kept.

        Returns:
            The results for every sample, concatenated in the data's order, on the CPU. None with `on_batch`.
        """
        with as_caller(on_batch) as deliver, self._rng():
            return evaluation.predict(self._runner, data, fn, seed, deliver)

    # State

    def named_parameters(self) -> dict[str, Tensor]:
        """Returns this rank's live parameters under the plain model's keys, and those that only an optimizer holds."""
        return self.state.named_parameters()

    def weights(self, *, average: bool = False) -> dict[str, Any]:
        """Returns the plain model's `state_dict`, or with `average` the averaged parameters, as full tensors."""
        values = self._averages() if average else self.state.model.weights()
        return tree.map_tensors(self._strategy.full, values)

    def load_weights(self, weights: Mapping[str, Any], *, average: bool = False) -> None:
        """Loads `weights`, as the method `weights` returns them, into the model or with `average` into the average."""
        if not average:
            self.state.model.load_weights(weights, self._strategy.shard)
            return
        averages = self.state.config.average.averages if self.state.config.average else {}
        for name in filter(weights.__contains__, list(averages)):  # a buffer may have had another shape
            averages[name] = self._strategy.shard(weights[name], averages[name]).to(averages[name], copy=True)

    def _averages(self) -> dict[str, Tensor]:
        return dict(self.state.config.average.averages) if self.state.config.average else {}

    def gradients(self) -> dict[str, Tensor]:
        """Returns the gradients that exist, as full tensors by parameter name."""
        named = self.named_parameters()
        if self._strategy.reuses_gradients:
            _copy_gradients(list(named.values()))
        return {name: self._strategy.full(value.grad) for name, value in named.items() if value.grad is not None}

    def synchronize(self, *, alone: bool = False) -> None:
        """Brings into `state` what is still on the device or on other ranks. After a failure, pass `alone`."""
        self._catch_up()
        group = comm.alone(self.world.device) if alone else self._mesh.data
        comm.check_device_results(group)
        if not alone:
            self._buffers.check_constants()
        self._data.save_position(after_failure=alone and self._mesh.data.size > 1)
        self.state.metric_states = self._metrics.state_dict(group) if self._metrics else None

    def state_dict(self) -> dict[str, Any]:
        """Returns all that the rest of the run depends on. It loads under any strategy and process count."""
        self.synchronize()
        saved = saving.state_dict(self.state, user=False)
        saved = {key: saved[key] for key in saved if not key.startswith(("transient", "history", "provisional"))}
        return tree.map_tensors(self._strategy.full, saved)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Goes on from `state_dict`, as that method returned it. One of another run raises `CheckpointError`."""
        with suppress(NonFiniteError):  # going back is the remedy for that
            self._catch_up()
        loading.load_state_dict(self.state, state_dict, self._strategy.shard)
        self._data.close()
        self._runner.follow_loaded_state()
        self._start_from_state()

    def close(self) -> None:
        """Ends the loader's workers and leaves an ordinary model: unsharded, uncompiled and without gradients."""
        self._data.close()
        if not self._watcher.has_warned("outside"):
            self._epochs.warn_of_outside_modules()
        try:
            self._catch_up()
            self._buffers.close()
        finally:
            if self._bitwise:
                self._bitwise.close()
            self._runner.close()
            sentinel.stop_lingering()
        if self._own_loop and self.step:
            warn_if_never_stepped(self.state.schedules, bool(self.epoch or self.batch), self.world.warn)


@contextmanager
def _own_call(world: World) -> Iterator[None]:
    """A call from the user's own loop leaves the generators as they were, and is watched for a stall.

    In a step, `abreast.world()` must be the Engine's also on one process, or its collectives would go unnoticed.
    """
    with comm.using(world), comm.watching(world, lingers=True), preserved(world.device):
        yield


def _copy_gradients(parameters: list[Tensor]) -> None:
    """The user's code is about to see these gradients and may keep them, but the strategy reuses their memory."""
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad = parameter.grad.clone()
