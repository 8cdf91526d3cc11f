"""The user's model, optimizer and scheduler, and building a rank's TrainState from them where it is needed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn

from abreast import comm
from abreast.comm import World
from abreast.config import Config
from abreast.data.transfer import to_device
from abreast.errors import SetupError
from abreast.launcher.process_group import find_hardware
from abreast.output import BUILDING
from abreast.placement import CPU
from abreast.rng import preserved, seed_all, seed_device
from abreast.state import TrainState, saving, takeover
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


def parts_to_send(given: UserObjects, state: TrainState, config: Config, others: Mapping[str, Any]) -> dict[str, Any]:
    """What `state_from` needs, and `others`.

    The user's objects come first and by name, so that one which cannot be sent is named in the error.
    """
    return {
        **given._asdict(),
        "step": config.steps,
        "metrics": config.metrics,
        "eval_metrics": config.eval_metrics,
        "callbacks": config.callbacks,
        "stateful": config.stateful,
        **others,
        "options": config,
        "trained so far": to_device(saving.state_dict(state, model=given.built_in_workers, user=False), CPU),
    }


def state_from(parts: Mapping[str, Any], world: World) -> tuple[TrainState, UserObjects]:
    """This rank's state, and the objects as the user gave them."""
    state, given = TrainState(parts["options"]), UserObjects(parts["model"], parts["optimizer"], parts["scheduler"])
    takeover.take_over(state, parts["trained so far"])
    with comm.taking_turns(world):  # threads share the generators from which a model is built
        given.attach_to(state)
    return state, given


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
