"""Models, optimizers and schedulers that are given as functions, to be built where they are needed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn

from abreast.errors import SetupError
from abreast.launcher.process_group import find_hardware
from abreast.output import BUILDING
from abreast.rng import preserved, seed_all, seed_device
from abreast.state import TrainState, takeover
from abreast.update.bitwise import using_threads


class UserObjects(NamedTuple):
    """As the user gave them. Each may be a function that builds it."""

    model: Any
    optimizer: Any
    scheduler: Any

    @property
    def built_in_workers(self) -> bool:
        return _is_builder(self.model)

    def check_builders(self) -> None:
        for name, value, source in (("optimizer", self.optimizer, "model"), ("scheduler", self.scheduler, "optimizer")):
            if value is not None and not _is_builder(value):
                raise SetupError(
                    f"The model is built by a function, so the {name} must be too. Pass `lambda {source}: ...`."
                )

    def attach_to(self, state: TrainState) -> UserObjects:
        """Builds those that are functions, and gives them what the state has taken over from other processes."""
        state.attach(*(built := self._built(state)))
        takeover.take_pending(state)
        return built

    def _built(self, state: TrainState) -> UserObjects:
        model, optimizer, scheduler = self
        if _is_builder(model):
            # An initialisation such as `orthogonal_` rounds differently on another number of threads.
            with _seeded(state.seed), using_threads(1) if state.config.bitwise else nullcontext():
                model = model()
        optimizer = optimizer(model) if _is_builder(optimizer) else optimizer
        return UserObjects(model, optimizer, scheduler(optimizer) if _is_builder(scheduler) else scheduler)


def _is_builder(value: object) -> bool:
    return callable(value) and not isinstance(value, (nn.Module, Mapping, type))


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """The function may build its model on any of the host's accelerators, so all get the same seed."""
    hardware = find_hardware()
    with ExitStack() as stack:
        stack.enter_context(preserved())
        seed_all(seed, BUILDING)
        for index in range(hardware.count):
            device = torch.device(hardware.kind, index)
            stack.enter_context(preserved(device))
            seed_device(seed, BUILDING, device=device)
        yield
