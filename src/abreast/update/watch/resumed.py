"""What a step keeps for itself and a resume has lost. If batches are cut, the Watcher has warned of it before."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from abreast import comm
from abreast.output import here
from abreast.state import TrainState
from abreast.update.runner import ModelRunner
from abreast.update.watch.carried import CarriedState, Counters
from abreast.update.watch.holdings import holdings
from abreast.update.watch.randomness import Draws
from abreast.update.work import Work

BATCHES = 3


class LostState:
    def __init__(self, runner: ModelRunner) -> None:
        state, self._world = runner.state, runner.world
        self._module = state.module
        watches = not (_may_restore(state) or comm.shares_process(runner.world) or runner.world.device.type == "xla")
        self._left = {task.name: BATCHES for task in state.tasks if watches and runner.world.is_main}
        """How many batches of each task are still to be watched."""
        self._draws, self._carried = Draws(runner.world.device, watch_global=False), CarriedState()
        self._counters = {name: Counters(state.module) for name in self._left}

    @contextmanager
    def watching(self, work: Work) -> Iterator[None]:
        """Around the one piece of a batch."""
        name, step = work.task.name, work.function
        if name not in self._left:
            yield
            return

        def find() -> dict[str, Any]:
            return holdings({"model": self._module, "step": step})

        def watched(model: Any, data: Any) -> Any:
            work.function, before = step, find()  # a pass that is repeated is not watched again
            assert here.position is not None
            with (
                self._draws.call(before),
                self._counters[name].call(here.position, before),
                self._carried.call(0, before, find, []),
            ):
                return step(model, data)

        work.function = watched
        try:
            with self._carried.batch(name, find):
                yield
        finally:
            work.function = step
        self._left[name] -= 1
        if not self._left[name]:
            del self._left[name]
            self._warn([*self._draws.private, *self._carried.carried, *self._counters[name].steady()])

    def _warn(self, names: list[str]) -> None:
        if names:
            self._left = {}
            self._world.warn(
                f"The run has resumed, but the step carries {min(names)} from one batch to the next, and no checkpoint "
                "holds it. So the result may differ from that of an uninterrupted run. Keep a tensor or a number in a "
                "buffer, draw from the global generators, or give `stateful=` an object that saves it."
            )


def _may_restore(state: TrainState) -> bool:
    """Whether the checkpoint holds state of the user's own, which may be what the step keeps."""
    callbacks = [
        each
        for each in state.stateful_callbacks().values()
        if not type(each).__module__.startswith("abreast.callbacks")
    ]
    extra = any(type(layer).get_extra_state is not nn.Module.get_extra_state for layer in state.module.modules())
    return bool(state.config.stateful or callbacks or extra)
