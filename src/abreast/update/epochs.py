"""What happens where an epoch starts and ends: schedules, the epoch's sums, and checks of the ranks."""

from __future__ import annotations

from abreast.metrics.collection import MetricCollection
from abreast.optim.schedules import after_epoch, before_epoch
from abreast.stats import Means, with_metrics
from abreast.update import checks
from abreast.update.runner import ModelRunner
from abreast.update.training_data import TrainingData
from abreast.update.watch.outside import OutsideModules


class Epochs:
    def __init__(self, runner: ModelRunner, data: TrainingData, metrics: MetricCollection) -> None:
        self._runner, self._state, self._data, self._metrics = runner, runner.state, data, metrics
        self._outside_modules: OutsideModules | None = None
        self._layer_modes: checks.LayerModes | None = None

    @property
    def has_begun(self) -> bool:
        """Whether this epoch has had a batch. The user's own batches are not counted in `state.batch`."""
        return bool(self._state.batch or self._state.means.sums)

    def start_training(self) -> bool:
        """Does what comes before the Engine's first batch. Returns False if that has been done."""
        if self._outside_modules is not None:
            return False
        state, runner = self._state, self._runner
        state.start_training(runner.world.warn)
        checks.check_before_training(state, runner.mesh)
        self._outside_modules = OutsideModules(state, runner.world)
        self._layer_modes = checks.LayerModes(state.module, runner.mesh.data)
        return True

    def start(self) -> None:
        """It is also called where an epoch goes on."""
        for schedule in self._state.schedules.values():
            before_epoch(schedule)

    def values(self) -> dict[str, float]:
        """The loss, logs and metrics of this epoch so far; at its start, those of the one before."""
        if not self.has_begun:
            return dict(self._state.last_epoch)
        metrics = self._metrics.compute(self._runner.mesh.data) if self._metrics else {}
        return with_metrics(self._state.means, self._state.config.steps, metrics)

    def end(self, has_run_steps: bool) -> None:
        state, runner = self._state, self._runner
        state.last_epoch = self.values()
        if runner.strategy.replicated:
            checks.check_replicas_agree(state, runner.mesh.data, runner.runtime)
        if self._layer_modes:
            self._layer_modes.warn_if_ranks_differ()
        if self._outside_modules:
            self._outside_modules.compare_ranks()
        if has_run_steps and not state.means.sums:
            runner.world.warn(
                "Every step of an epoch was skipped. Does the step return its loss, with a weight above 0?"
            )
        for name, schedule in state.schedules.items():
            after_epoch(schedule, stepped=bool(state.means.sums.keys() & {"loss", f"{name}/loss"}))
        self._data.next_epoch()
        self.reset_values()

    def reset_values(self) -> None:
        self._state.means, self._state.metric_states = Means(), None
        self._metrics.reset()

    def warn_of_outside_modules(self) -> None:
        """When training is over."""
        if self._outside_modules:
            self._outside_modules.warn_if_changed()
