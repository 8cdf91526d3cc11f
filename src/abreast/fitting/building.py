"""Models, optimizers and schedulers that are given as functions, to be built where they are needed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from abreast.errors import SetupError
from abreast.launcher.process_group import find_hardware
from abreast.rng import preserved, seed_all, seed_device
from abreast.update.recipe import Recipe, Settings
from abreast.update.rig import BUILDING


def _builds(thing: Any) -> bool:
    return callable(thing) and not isinstance(thing, (nn.Module, Mapping, type))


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


class Given(NamedTuple):
    model: Any
    optimizer: Any
    scheduler: Any

    @property
    def deferred(self) -> bool:
        """Whether the model is built in each worker."""
        return _builds(self.model)

    def check_deferred(self) -> None:
        for name, thing, source in (("optimizer", self.optimizer, "model"), ("scheduler", self.scheduler, "optimizer")):
            if thing is not None and not _builds(thing):
                raise SetupError(
                    f"The model is built by a function, so the {name} must be too. Pass `lambda {source}: ...`."
                )

    def built(self, seed: int) -> Given:
        model, optimizer, scheduler = self
        if _builds(model):
            with _seeded(seed):
                model = model()
        optimizer = optimizer(model) if _builds(optimizer) else optimizer
        return Given(model, optimizer, scheduler(optimizer) if _builds(scheduler) else scheduler)

    def recipe(self, settings: Settings) -> Recipe:
        return Recipe(*self, settings)
