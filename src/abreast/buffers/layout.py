"""Which tensors of a model follow the step, and what is said about those that cannot."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from itertools import compress
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from abreast._torch import is_persistent, own_buffers
from abreast.buffers.constants import Constants
from abreast.buffers.frozen import REMEDY, FrozenParameters
from abreast.buffers.marks import Marks, Place, places
from abreast.buffers.merging import NORMALISATIONS, rule_for
from abreast.buffers.resizing import LayerCopy
from abreast.buffers.slots import Slot, writable
from abreast.comm import World
from abreast.runtime import Runtime

LARGE_BUFFER, LARGE_PARAMETER = 1 << 14, 1 << 16
OFTEN = 8
"""After so many changes of shape, in at least a quarter of the steps, a buffer that is not saved is a cache."""


def shared_buffers(module: nn.Module, world: World) -> list[Tensor]:
    """Collective. The buffers that all ranks have in one shape. The others are caches from an earlier call."""
    buffers = {path: buffer for path, buffer in module.named_buffers() if not nn.parameter.is_lazy(buffer)}
    ranks = world.all_gather_object({path: buffer.shape for path, buffer in buffers.items()})
    return [buffers[path] for path in ranks[0] if len({shapes.get(path) for shapes in ranks}) == 1]


class Layout:
    """The model's buffers, in groups that are copied and compared as one flat tensor. The same on all ranks."""

    def __init__(
        self,
        module: nn.Module,
        optimizers: Iterable[Optimizer],
        world: World,
        runtime: Runtime,
        copied: bool,
        bitwise: bool,
    ) -> None:
        self.module, self.world, self.runtime, self.bitwise = module, world, runtime, bitwise
        self.frozen = FrozenParameters(module, optimizers, world, copied)
        self.constants = Constants(world, runtime.reads_are_free)
        self.caches: set[str] = set()
        """Buffers that each rank keeps for itself."""
        self.unanimous: dict[Hashable, bool] = {}
        """For each large group that has changed, whether no checksums have shown its pieces to disagree."""
        self.steps = 0
        """How many batches this process has trained on."""
        self.step: Any = None
        """The step that is running, whose variables may hold marks."""
        self._counters: dict[Hashable, bool] = {}
        self._resizes: Counter[str] = Counter()
        self._doubts: dict[tuple[Slot, ...], Tensor] = {}
        self._late: Tensor | None = None
        self._warned: set[tuple[type, str]] = set()
        self.scan()

    def scan(self) -> None:
        """Looks at this rank's model."""
        self.frozen.find()
        self._places: dict[Any, list[Place]] = {}
        self.layers: list[tuple[nn.Module, str, list[str]]] = []
        """Those with buffers that a step might resize, each with its prefix and the names of its caches."""
        self.bare: list[tuple[nn.Module, str]] = []
        """Those with no buffers."""
        slots = []
        for prefix, layer in self.module.named_modules():
            prefix, buffers = f"{prefix}." if prefix else "", own_buffers(layer)
            caches = [path.removeprefix(prefix) for path in self.caches if path.startswith(prefix)]
            caches = [name for name in caches if "." not in name]
            slots += [Slot(layer, n, prefix + n) for n in buffers if n not in caches and writable(buffers[n])]
            if not (buffers or caches):
                self.bare.append((layer, prefix))
            elif not isinstance(layer, NORMALISATIONS):
                self.layers.append((layer, prefix, caches))
        self.bare_tables = [own_buffers(layer) for layer, _ in self.bare]
        self.forms = [LayerCopy(*layer).forms for layer in self.layers]
        self.groups: dict[Hashable, list[Slot]] = {}
        for slot in (*slots, *(slot for slot in self.frozen.slots if slot.path in self.frozen.written)):
            # A large buffer, usually a constant, goes alone, so that it is copied and sent only if it changes.
            kind = slot.get().dtype, rule_for(slot).__name__, slot.is_parameter
            large = slot.get().numel() > (LARGE_PARAMETER if slot.is_parameter else LARGE_BUFFER)
            self.groups.setdefault(slot.path if large else kind, []).append(slot)

    def agree(self) -> None:
        """Collective. Looks at the model anew. A buffer that the ranks do not all have in one shape is a cache."""
        if self.world.size > 1:
            shapes = {
                path: (None if nn.parameter.is_lazy(slot.get()) else slot.get().shape)
                for path, slot in self.buffers().items()
            }
            ranks = self.world.all_gather_object((shapes, [slot.path for slot in self.frozen.pending]))
            self.frozen.written.update(*(paths for _, paths in ranks))
            self.keep_apart({path for theirs, _ in ranks for path, _ in theirs.items() ^ shapes.items()})
        else:
            self.frozen.written.update(slot.path for slot in self.frozen.pending)
        self.scan()

    def marks(self, watching: bool) -> Marks:
        if not (watching or self.layers or self.frozen.written):
            return Marks([], {})
        # A loop may make its step anew for each batch.
        key = getattr(self.step, "__code__", type(self.step))
        if watching or key not in self._places:
            self._places[key] = places(self.module, self.step)
        return Marks(self._places[key], self._counters)

    def followed(self) -> set[Slot]:
        return {slot for group in self.groups.values() for slot in group if not slot.is_parameter}

    def buffers(self) -> dict[str, Slot]:
        layers = ((f"{prefix}." if prefix else "", layer) for prefix, layer in self.module.named_modules())
        slots = (Slot(layer, name, prefix + name) for prefix, layer in layers for name in own_buffers(layer))
        return {slot.path: slot for slot in slots if slot.get() is not None}

    def keep_apart(self, paths: set[str]) -> None:
        paths, slots = paths - self.caches, self.buffers()
        self.caches |= paths
        if saved := [path for path in paths & slots.keys() if is_persistent(slots[path].owner, slots[path].name)]:
            self.world.warn(
                f"The ranks have given the buffer {min(saved)!r} different shapes, so each now keeps its own, and rank "
                "0's is saved. If it is a cache, register it with persistent=False. Otherwise give it its final shape "
                "from the start."
            )

    def note_resize(self, slot: Slot) -> None:
        """Following a cache that is made anew for most batches would cost more than it does."""
        self._resizes[slot.path] += 1
        if self._resizes[slot.path] >= max(OFTEN, self.steps / 4) and not is_persistent(slot.owner, slot.name):
            self.caches.add(slot.path)

    # Warnings. Their causes stay on the device until the host may wait for it.

    def doubt(self, slots: Sequence[Slot], doubts: Tensor) -> None:
        key = tuple(slots)
        self._doubts[key] = self._doubts[key] | doubts if key in self._doubts else doubts

    def note_late_write(self, wrote: Tensor) -> None:
        self._late = wrote if self._late is None else self._late | wrote

    def report(self) -> None:
        doubts, late, self._doubts, self._late = self._doubts, self._late, {}, None
        self.warn_of_clashes([slot for slots, flags in doubts.items() for slot in compress(slots, flags.tolist())])
        if late is not None and bool(late):
            self.world.warn(
                "After its first steps, the step began to write to frozen parameters. Such a write is made once for "
                f"each piece and each pass, not once per batch, and a skipped step does not take it back. {REMEDY}"
            )

    def warn_of_clashes(self, slots: Sequence[Slot]) -> None:
        if new := [slot for slot in slots if (type(slot.owner), slot.name) not in self._warned]:
            self._warned.update((type(slot.owner), slot.name) for slot in new)
            self.world.warn(
                f"Several pieces of a batch write to the same elements of {[slot.path for slot in new[:5]]}, and their "
                "writes do not add up: a floating buffer gets their mean, and an integer buffer the first one's value. "
                "That is right for a running mean of a batch mean, but not for a count, a sum or a queue. Write it in "
                "the function of an abreast.BatchLoss, which runs once, on the whole batch."
            )
