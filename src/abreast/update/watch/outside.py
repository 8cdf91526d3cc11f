"""The modules that the step refers to but that are not part of the model."""

from __future__ import annotations

import weakref
from contextlib import suppress

import torch
from torch import Tensor, nn

from abreast import comm, tree
from abreast.comm import World
from abreast.state import TrainState
from abreast.update.watch.samples import differ

own_loops: weakref.WeakSet[TrainState] = weakref.WeakSet()
"""The states of the Engines that the user has made. Each keeps its own parameters alike on all ranks."""
REMEDY = "Pass the model as a dict of modules that includes it."


class OutsideModules:
    """Nothing merges the ranks' copies. One may change if it does so alike on all ranks, and the user saves it."""

    def __init__(self, state: TrainState, world: World, alone_too: bool = False) -> None:
        self._world, self._modules = world, state.step_modules() if world.size > 1 or alone_too else []
        own = (*state.module.buffers(), *state.named_parameters().values()) if self._modules else ()
        self._kept = set(map(id, own))
        for other in list(own_loops) if self._modules and state in own_loops else ():  # an actor calls the critic
            self._kept.update(map(id, other.named_parameters().values()))
        # Threads share one module, so the callbacks of all ranks would change it.
        owners = [*(state.config.stateful or {}).values(), *state.stateful_callbacks().values()]
        self._savers = [] if comm.shares_process(world) else owners
        self._first, self._apart = self._checksums(), set[str]()

    def _checksums(self) -> dict[str, str]:
        return {
            f"{type(module).__name__}.{name}": _checksum(tensor)
            for module in self._modules
            for name, tensor in (*module.named_parameters(), *module.named_buffers())
            if id(tensor) not in self._kept and _has_values(tensor)
        }

    def changed(self) -> dict[str, str]:
        """The checksums that have changed, by name."""
        return {name: checksum for name, checksum in self._checksums().items() if checksum != self._first.get(name)}

    def compare_ranks(self) -> None:
        """Collective."""
        if self._world.size == 1 or not self._savers:
            return
        ranks = [self._first | each for each in self._world.all_gather_object(self.changed())]
        for name in ranks[0]:
            if differ([abs(complex(each.get(name, "nan")))] for each in ranks):
                self._apart.add(name)

    def warn_if_changed(self) -> None:
        if self._apart:
            self._world.warn(
                f"Training changed {min(self._apart)} differently on the ranks. The step uses it, but it is not part "
                f"of the model, so the ranks' copies are not merged. {REMEDY}"
            )
        elif (changed := self.changed()) and (lost := self._unsaved(changed)):
            self._world.warn(
                f"Training changed {lost[0]}, which the step uses but which is not part of the model, so it is not "
                f"shared between the ranks or saved. {REMEDY} If only a callback changes it, `stateful=` will do."
            )

    def _unsaved(self, checksums: dict[str, str]) -> list[str]:
        """It goes by value, since a `state_dict` may hold copies."""
        saved = set[str]()
        for owner in self._savers:
            with suppress(Exception):  # the run may be ending with this very error
                saved.update(map(_checksum, filter(_has_values, tree.tensors(owner.state_dict()))))
        return [name for name, checksum in checksums.items() if checksum not in saved]


def _has_values(tensor: Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and not tensor.is_meta


@torch.no_grad()
def _checksum(tensor: Tensor) -> str:
    return repr(tensor.sum().item())
