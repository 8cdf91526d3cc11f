"""The Engine's handle on a model's buffers, from step to step."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from abreast._torch import is_persistent, own_buffers
from abreast.buffers.copies import announcing_writes
from abreast.buffers.evaluating import EvaluatedBuffers
from abreast.buffers.frozen import Watch
from abreast.buffers.layout import Layout
from abreast.buffers.resizing import LayerCopy
from abreast.buffers.slots import Slot
from abreast.buffers.snapshot import BufferSnapshot
from abreast.comm import World, shares_process
from abreast.runtime import Runtime


class Buffers:
    """Takes snapshots. In the first steps they also watch frozen parameters, and layers that have no buffers."""

    def __init__(
        self,
        module: nn.Module,
        world: World,
        runtime: Runtime,
        optimizers: Iterable[Optimizer] = (),
        execution: str | None = None,
        copied: bool = False,
        bitwise: bool = False,
    ) -> None:
        """`execution` is None where nothing is trained. `copied` says that a step sees copies of the parameters."""
        self._layout = Layout(module, optimizers, world, runtime, copied, bitwise)
        self._world, self._copied = world, copied
        # A CUDA graph is captured in the fourth step, and XLA would compile the watched steps apart.
        self._watched_steps = 0 if runtime.device.type == "xla" or not execution else 5 if execution == "eager" else 3
        # A host that does not read each step cannot learn that another rank has written to a constant.
        self._skips_constants = execution == "eager" or (execution == "no-read" and world.size == 1)
        self._first_watch: Watch | None = None
        self._accumulated = False
        self._step: Any = None

    @property
    def _watching(self) -> bool:
        return self._layout.steps < self._watched_steps

    def find(self) -> None:
        """Collective. Looks for buffers anew, which is too slow to do on every step."""
        self._layout.report()
        self.check_constants()
        self._layout.agree()

    def check_constants(self) -> None:
        """Collective."""
        self._layout.constants.warn_of_late_writes()

    def slots(self) -> list[Slot]:
        layout = self._layout
        return [slot for group in (*layout.groups.values(), layout.frozen.pending) for slot in group]

    def caches(self) -> dict[str, Tensor]:
        """The buffers that each rank keeps for itself. They get no more care than a plain attribute."""
        layout = self._layout
        return {path: slot.get() for path, slot in layout.buffers().items() if path in layout.caches}

    def evaluated(self) -> EvaluatedBuffers:
        return EvaluatedBuffers(self._layout)

    def watched(self, step: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        self._step = step
        # Threads share the step's variables, so each would take back the others' marks.
        self._layout.step = None if shares_process(self._world) else step
        return announcing_writes(step, self._layout.module, self._world) if self._copied and self._watching else step

    def snapshot(self) -> BufferSnapshot | None:
        layout, frozen, watching = self._layout, self._layout.frozen, self._watching
        layers = [LayerCopy(*layer) for layer in layout.layers]
        follows = bool(watching or layout.groups or layers or frozen.pending or frozen.sampled)
        # A callback, an evaluation or an uncut batch may have made a buffer or resized one.
        stale = any(layout.bare_tables) or [layer.forms for layer in layers] != layout.forms
        if stale and (self._world.size == 1 or not follows) and self._catch_up(layers):
            return self.snapshot()
        if not follows:
            return None
        if not watching:
            return BufferSnapshot(layout, layers, stale, None, frozen.sample())
        layers += [LayerCopy(layer, prefix, ()) for layer, prefix in layout.bare]
        if self._skips_constants:
            layout.constants.adopt(layout.groups, layout.module, self._step)
        watch = frozen.watch()
        self._first_watch = self._first_watch or watch
        return BufferSnapshot(layout, layers, stale, watch, None, watching=True)

    def _catch_up(self, layers: list[LayerCopy]) -> bool:
        """Looks anew without asking the other ranks, unless all that is new may be this rank's own cache."""
        layout = self._layout
        if self._world.size > 1 and not any(is_persistent(slot.owner, slot.name) for slot in self._newcomers()):
            layout.bare = [(layer, prefix) for layer, prefix in layout.bare if not own_buffers(layer)]
            layout.bare_tables = [own_buffers(layer) for layer, _ in layout.bare]
            return False
        for layer, forms in zip(layers, layout.forms, strict=True):
            for name, _ in layer.forms.items() - forms.items():
                layout.note_resize(layer.slot(name))
        layout.scan()
        return True

    def _newcomers(self) -> list[Slot]:
        return [Slot(layer, name, prefix + name) for layer, prefix in self._layout.bare for name in own_buffers(layer)]

    def end_step(self, pieces: int) -> None:
        """After a batch of so many `pieces`."""
        layout = self._layout
        self._accumulated |= pieces > self._world.size
        if self._first_watch:
            layout.frozen.settle(self._first_watch)
            self._first_watch = None
            if self._world.size == 1 and layout.frozen.pending:
                layout.agree()
        if self._watching and layout.frozen.newcomers():
            layout.frozen.find()
        if pieces > 1 and any(layout.bare_tables):
            saved = [slot.path for slot in self._newcomers() if is_persistent(slot.owner, slot.name)]
            if saved:
                self._world.warn(
                    f"The step registered the buffer {saved[0]!r} only after its first steps, so what the pieces of "
                    "that batch wrote to it was not merged. Register it when the layer is built; None will do."
                )
        layout.steps += 1
        if layout.steps == self._watched_steps:  # the next pass would miss what an uncut batch has just written
            layout.constants.unchanged(thorough=True)

    def close(self) -> None:
        if sys.exc_info()[1] is None:  # after a failure, the device may never answer
            self._layout.report()
            self._layout.constants.warn_of_late_writes(alone=True)  # another rank may have failed or left
            if self._accumulated and not self._watching:
                self._layout.frozen.warn_of_late_writes()
