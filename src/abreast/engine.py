"""The one optimizer step. The Trainer is a loop over this; so may your own loop be.

What happens to a gradient, in order:

1. `batches` cuts the loader's batch into pieces and deals them to the ranks (data/).
2. Each piece runs forward and backward, with its own seed and its share of the weight (update/gradient.py).
3. One exchange sums the gradients, the weights and what the ranks must tell each other (strategies/).
4. The sum is unscaled. If it is not finite all ranks skip; else they clip, step and schedule (update/updater.py).
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from time import perf_counter
from typing import Any, Literal

from torch import Tensor, nn
from torch.optim import Optimizer

from abreast import comm, tree
from abreast.checkpoint.matching import check_same_model
from abreast.comm import World
from abreast.errors import CheckpointError, SetupError
from abreast.optim.averaging import EMA
from abreast.optim.schedules import OnMetric, PerEpoch
from abreast.precision import Precision
from abreast.rng import preserved
from abreast.update import state, watching
from abreast.update.cursor import Cursor
from abreast.update.evaluation import Evaluator
from abreast.update.execution import updater_for
from abreast.update.gradient import Request, Vote
from abreast.update.joining import world_for
from abreast.update.recipe import Backward, Recipe, Settings, seed_of
from abreast.update.rig import NOTHING, Rig
from abreast.update.tally import Means, with_metrics
from abreast.update.tasks import Step, Task
from abreast.update.updater import OnGradients, Result


class Engine:
    """Makes a hand-written loop exact on the processes that it runs in. The arguments are the Trainer's.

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
        devices: Any = "auto",
        strategy: Any = "auto",
        precision: str | Precision = "fp32",
        micro_batch_size: int | Literal["auto"] | None = None,
        scheduler: Any = None,
        clip: Any = None,
        seed: int | None = None,
        metrics: Mapping[str, Any] | None = None,
        eval_step: Step | None = None,
        every: Mapping[str, int] | None = None,
        average: EMA | None = None,
        backward: Backward | None = None,
        max_skips: int = 20,
        compile: bool | Mapping[str, Any] = False,
        execution: Literal["eager", "no-read", "cuda-graph"] = "eager",
        timeout: float | None = None,
    ) -> None:
        settings = Settings(
            step=step,
            eval_step=eval_step,
            strategy=strategy,
            precision=precision,
            micro_batch_size=micro_batch_size,
            seed=seed,
            metrics=metrics,
            average=average,
            backward=backward,
            max_skips=max_skips,
            compile=compile,
            execution=execution,
            clip=clip,
            every=every,
        )
        world = world_for(settings, model, devices, timeout)
        self._set_up(Recipe(model, optimizer, scheduler, settings), world, seed_of(settings), guard=True)

    @classmethod
    def _of(cls, recipe: Recipe, world: World, seed: int) -> Engine:
        """For the Trainer, which has checked the options already and guards the generators once for a whole call."""
        engine = cls.__new__(cls)
        engine._set_up(recipe, world, seed, guard=False)
        return engine

    def _set_up(self, recipe: Recipe, world: World, seed: int, guard: bool) -> None:
        self.world = world
        self.model = recipe.model.given
        self.module = recipe.model.module
        """The model as one module."""
        self.optimizers = recipe.optimizers
        """By name. A lone one is named ""."""
        self._recipe, self._guard = recipe, guard
        self._rig = Rig(recipe, world, seed)
        self._cursor = Cursor(self._rig)
        self._updater = updater_for(self._rig)
        self._evaluator = Evaluator(self._rig)
        self._last_epoch: dict[str, float] = {}
        self._outside: watching.Outside | None = None

    @property
    def step(self) -> int:
        """How many batches the run has finished, skipped ones included."""
        return self._cursor.step

    @property
    def epoch(self) -> int:
        """How many epochs the run has finished."""
        return self._cursor.epoch

    @property
    def batch(self) -> int:
        """How many batches of this epoch are finished."""
        return self._cursor.batch

    # Training

    def length(self, data: Any) -> int | None:
        """Makes `data` the training data, and returns its number of batches per epoch if that is known."""
        with self._generators():
            if self._cursor.open(data):
                self._forget_epoch()
        return self._cursor.length

    def batches(self, data: Any) -> Iterator[Any]:
        """The rest of this epoch's batches, for `update` or `backward`. When they run out, the epoch ends."""
        if self._outside is None:  # training starts
            self._recipe.model.train_if_wholly_in_eval_mode()
            watching.warn_of_dependence(self._rig)
            watching.warn_of_stale_optimizer(self._rig)
            self._outside = watching.Outside(self._rig)
        self.length(data)
        self._updater.differentiator.survey()
        while True:
            with self._generators():
                batch = self._cursor.next()
            if batch is None:
                break
            yield batch
            self._cursor.finish(batch)
        self._end_epoch()

    def update(
        self, batch: Any, step: Step | None = None, *, vote: Vote | None = None, on_gradients: OnGradients | None = None
    ) -> Result:
        """One optimizer step on a batch, for each optimizer that is due.

        `vote()` returns this rank's flags just before the exchange, and `result.votes` says which were set on any
        rank. `on_gradients(optimizer name)` is called once `.grad` is whole and unscaled, before clipping.
        """
        if not self.optimizers:
            raise SetupError("`update` needs an optimizer. Pass one to the Engine, or use engine.backward.")
        if step is not None and len(self._recipe.tasks) > 1:
            raise SetupError("This Engine has a step for each optimizer, so `update` takes no other.")
        number = self._cursor.number_of(batch)
        due = [task for task in self._recipe.tasks if (number + 1) % task.every == 0]
        return self._run(due, batch, step, vote, on_gradients)

    def backward(self, batch: Any, step: Step | None = None) -> Result:
        """Manual optimization: leaves the whole batch's gradient in `.grad`, or None if the result is `skipped`."""
        settings = self._recipe.settings
        if settings.clip is not None or self._recipe.schedules or settings.average or settings.execution != "eager":
            raise SetupError(
                "`backward` does not clip, schedule, average or decide on the device. Leave those options out, or use "
                "`update`."
            )
        return self._run([Task("", settings.steps.get(""), {})], batch, step, None, None)

    def _run(
        self, tasks: list[Task], batch: Any, step: Step | None, vote: Vote | None, on_gradients: OnGradients | None
    ) -> Result:
        rig, cursor, updater = self._rig, self._cursor, self._updater
        seconds, began = rig.clock.seconds, perf_counter()
        booked = sum(seconds.values())
        result, moved, cut = updater.new_result(batch.size), False, batch
        with self._generators():
            for task in tasks:
                function = step or task.step
                if function is None:
                    raise SetupError("Training needs a step: a function of (model, batch) that returns the loss.")
                parameters = updater.differentiator.parameters(task.optimizers.values() or None)
                request = Request(task.name, function, parameters, cut, *cursor.take_turn(batch), cursor.read_ahead)
                moved |= updater.run(task, request, result, vote, on_gradients)
                cut = request.batch  # smaller pieces, if memory ran out
        if moved and rig.settings.average:
            rig.settings.average._update(self._recipe.named_parameters())
        rig.replica.settle()
        cursor.finish(batch)
        if rig.notes:
            result.events, rig.notes = tuple(rig.notes), []
        seconds["compute"] += perf_counter() - began - (sum(seconds.values()) - booked)
        return result

    def epoch_values(self) -> dict[str, float]:
        """The training loss, logs and metrics of this epoch so far; at its start, those of the one before."""
        self._updater.catch_up()
        if self._cursor.batch == 0:
            return dict(self._last_epoch)
        suite = self._updater.suite
        return with_metrics(self._updater.means, self._rig.settings.steps, suite.compute(self.world) if suite else {})

    def observe(self, values: Mapping[str, float]) -> None:
        """Steps each `OnMetric` scheduler whose metric is among `values`."""
        self._updater.catch_up()
        for schedule in self._recipe.schedules.values():
            if isinstance(schedule, OnMetric) and schedule.metric in values:
                schedule.scheduler.step(values[schedule.metric])

    def _end_epoch(self) -> None:
        self._last_epoch = self.epoch_values()
        watching.check_replicas_agree(self._rig)
        if not self._updater.means.sums and self._updater.differentiator.names:
            self.world.warn("Every step of an epoch was skipped. Does the step return its loss, with a weight above 0?")
        for name, schedule in self._recipe.schedules.items():
            if isinstance(schedule, PerEpoch) and self._updater.means.sums.keys() & {"loss", f"{name}/loss"}:
                schedule.scheduler.step()
        self._cursor.next_epoch()
        self._forget_epoch()

    def _forget_epoch(self) -> None:
        self._updater.means = Means()
        self._updater.suite.reset()

    # Evaluation

    def evaluate(self, data: Any, *, batches: int | None = None) -> dict[str, float]:
        """The loss, logs and metrics, with each sample counted once. `batches` tries only the first few."""
        with self._generators():
            return self._evaluator.evaluate(data, self.step, self.epoch, batches)

    def predict(self, data: Any, fn: Step | None = None) -> Any:
        """`fn(model, batch)`, by default the step's `preds`, for every sample, joined in the data's order."""
        with self._generators():
            return self._evaluator.predict(data, fn, self.step, self.epoch)

    # State. Every rank must make these calls.

    def weights(self) -> dict[str, Any]:
        """The plain model's `state_dict`, whole under any strategy."""
        return tree.map_tensors(self._rig.replica.whole, self._recipe.model.weights())

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        state.load_weights(self._recipe, weights, self._rig.replica.part)

    def gradients(self) -> dict[str, Tensor]:
        """The gradients that exist, whole, by parameter name."""
        named = self._recipe.named_parameters().items()
        self._rig.replica.own_gradients([value for _, value in named])
        return {name: self._rig.replica.whole(value.grad) for name, value in named if value.grad is not None}

    def state_dict(self) -> dict[str, Any]:
        """All that the rest of the run depends on. It loads under any strategy and on any number of processes."""
        return tree.map_tensors(self._rig.replica.whole, self._state())

    def _state(self) -> dict[str, Any]:
        self._updater.catch_up()
        return {
            "weights": self._recipe.model.weights(),
            **state.training_state(self._recipe),
            **self._progress(self.world),
        }

    def _progress(self, world: World) -> dict[str, Any]:
        """`world` holds the ranks that can still answer."""
        rig = self._rig
        self._updater.catch_up()
        comm.check_device_results(world)
        return {
            "seed": rig.seed,
            "micro_batch_size": rig.micro_batch_size,
            "cursor": self._cursor.state_dict(streams=world.size == self.world.size),
            "update": self._updater.state_dict(world),
            "last_epoch": self._last_epoch,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        given = self._rig.settings.seed
        if given is not None and given != state_dict["seed"]:
            raise CheckpointError(
                f"The checkpoint's seed is {state_dict['seed']}, but seed={given} was given. Leave `seed` out to "
                "resume, or start a new run."
            )
        if not self._rig.lazy:
            check_same_model(state_dict["weights"], self._recipe.model.weights())
        state.check_training_state(self._recipe, state_dict)
        self.load_weights(state_dict["weights"])
        state.load_training_state(self._recipe, state_dict, self._rig.replica.part)
        self._rig.lazy = False
        self._load_progress(state_dict, strict=True)

    def _load_progress(self, progress: Mapping[str, Any], strict: bool) -> None:
        self._rig.seed = progress["seed"]
        if self._rig.settings.auto_size:
            self._rig.micro_batch_size = progress["micro_batch_size"]
        self._cursor.load_state_dict(progress["cursor"], strict)
        self._updater.load_state_dict(progress["update"])
        self._last_epoch = dict(progress["last_epoch"])

    def close(self) -> None:
        """Ends the loader's workers and leaves an ordinary model: whole, uncompiled and without gradients."""
        self._cursor.close()
        self._evaluator.close()
        if self._outside:
            self._outside.warn_if_changed()
        try:
            self._updater.catch_up()
        finally:
            self._rig.close()

    def _generators(self) -> AbstractContextManager[Any]:
        """Leaves the caller's random generators as they were."""
        return preserved(self.world.device) if self._guard else NOTHING
