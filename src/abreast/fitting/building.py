"""Models, optimizers and schedulers that are given as functions, to be built where they are needed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from abreast.data.seeding import preserved, seed_all
from abreast.errors import SetupError
from abreast.update.recipe import Recipe, Settings
from abreast.update.rig import BUILDING


def _builds(thing: Any) -> bool:
    return callable(thing) and not isinstance(thing, (nn.Module, Mapping, type))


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
            with preserved():
                seed_all(seed, BUILDING)
                model = model()
        optimizer = optimizer(model) if _builds(optimizer) else optimizer
        return Given(model, optimizer, scheduler(optimizer) if _builds(scheduler) else scheduler)

    def recipe(self, settings: Settings) -> Recipe:
        return Recipe(*self, settings)
