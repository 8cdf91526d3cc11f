"""Finding the frozen parameters that a step writes to, such as a momentum encoder's.

A write through `.data` leaves no trace but the new value, so the first steps compare checksums. To take such a write
back they also need the old value. That copy is on the host, and only of the likely parameters.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from abreast._torch import local_tensor, own_parameters
from abreast.buffers.slots import Copy, Slot, checksum, differing, flat, writable
from abreast.comm import World
from abreast.optim.gradients import is_dtensor, parameters_of

CPU = torch.device("cpu")
SMALL_BYTES, TWIN_BYTES = 16 << 20, 2 << 30
"""How much the first steps copy to the host: of any frozen parameters, and of twins."""
SAMPLED, SAMPLE = 8, 16
"""Later steps look at so many twins, and so many elements of each."""
REMEDY = "Write to it in a callback's on_step_end, which runs once per batch."


class FrozenParameters:
    """The parameters that need no gradient or that no optimizer holds, and which of them the step writes to."""

    def __init__(self, module: nn.Module, optimizers: Iterable[Optimizer], world: World, copied: bool) -> None:
        """`copied` says that a step sees only copies of them, so that there is nothing to follow."""
        self.module, self.optimizers, self.world = module, list(optimizers), world
        self.copied = copied
        self.thawed: set[Slot] = set()
        """Those that were trainable at some time in the first steps. A GAN's steps may freeze its parts by turns."""
        self.written: set[str] = set()
        """The paths of those that all ranks follow like buffers."""
        self.pending: list[Slot] = []
        """Those that only this rank knows to be written."""
        self.settled: dict[Slot, int] = {}
        """The checksums of the others, after the last step that was watched."""
        self.written_between_steps: set[Slot] = set()
        self.find()

    def find(self) -> None:
        self.all = named = [] if self.copied else _parameters(self.module)
        self.slots = [slot for slot in self.still_frozen(named) if _is_plain(slot.get())]
        frozen, alike = set(self.slots), Counter(map(_kind, self.slots))
        trained = Counter(_kind(slot) for slot in named if slot not in frozen) if frozen else alike
        # Many frozen layers beside a few trained ones of their shape are the lower part of one network.
        self.twins = [slot for slot in self.slots if alike[_kind(slot)] <= 4 * trained[_kind(slot)]]
        """Those that are like a trained parameter, as in a momentum encoder but not in an adapter's base."""
        self.settled = {slot: total for slot, total in self.settled.items() if slot in frozen}
        self.pending = [slot for slot in self.pending if slot.path not in self.written]
        largest = sorted(self._unfollowed(self.twins), key=lambda slot: -slot.get().numel())[: 4 * SAMPLED]
        self.sampled = largest[:: -(-len(largest) // SAMPLED) or 1]

    def still_frozen(self, slots: Sequence[Slot]) -> list[Slot]:
        """Without those that have been thawed."""
        slots = [slot for slot in slots if slot.get() is not None and slot not in self.thawed]
        if not any(slot.get().requires_grad for slot in slots):
            return slots
        held = {id(parameter) for optimizer in self.optimizers for parameter in parameters_of(optimizer)}
        return [slot for slot in slots if not slot.get().requires_grad or (held and id(slot.get()) not in held)]

    def _unfollowed(self, slots: Sequence[Slot]) -> list[Slot]:
        pending = set(self.pending)
        return [slot for slot in self.still_frozen(slots) if slot.path not in self.written and slot not in pending]

    def _note_thawed(self) -> None:
        if len(self.thawed) < len(self.all):
            self.thawed |= set(self.all) - set(self.still_frozen(self.all))

    def watch(self) -> Watch | None:
        self._note_thawed()
        slots = self._unfollowed(self.slots)
        return Watch(slots, self._unfollowed(self.twins)) if slots else None

    def sample(self) -> Sample | None:
        slots = self.still_frozen(self.sampled) if self.sampled else []
        return Sample(slots) if slots else None

    def find_written(self, watch: Watch) -> dict[Slot, Copy | None]:
        """Those that have changed since the `watch` began, with their old values. This rank now follows them."""
        self._note_thawed()
        found = watch.written(self.thawed)
        self.pending += self._unfollowed(list(found))
        return found

    def settle(self, first: Watch) -> None:
        """After one of the first steps, with the watch from its start."""
        self.written_between_steps |= {
            slot for slot, then in self.settled.items() if first.sums.get(slot, then) != then
        }
        self.find_written(first)
        self.settled = first.sums

    def idle(self) -> dict[Slot, int]:
        """The checksums of the trainable parameters that a piece has left with no gradient."""
        slots = [slot for slot in self.all if slot in self.thawed and _is_plain(slot.get()) and slot.get().grad is None]
        return dict(zip(slots, checksums(slot.get() for slot in slots), strict=True))

    def warn_if_written(self, idle: dict[Slot, int]) -> None:
        """One piece after `idle`. An optimizer might yet step them, so they cannot be treated as buffers."""
        pairs = zip(idle, checksums(slot.get() for slot in idle), strict=True)
        if any(now != idle[slot] and getattr(slot.owner, "max_norm", None) is None for slot, now in pairs):
            self.world.warn(
                "The step writes to trainable parameters that get no gradient, and does so once for each piece. If "
                "they are a momentum encoder's, freeze them with requires_grad_(False), and they move once per batch."
            )

    def newcomers(self) -> dict[Slot, float]:
        """The 1-norms of the frozen parameters that the step has made, as when it copies a network on first use."""
        known = set(self.all)
        slots = [] if self.copied else [slot for slot in _parameters(self.module) if slot not in known]
        return {slot: _norm(slot) for slot in self.still_frozen(slots) if _is_plain(slot.get())}

    def warn_if_moved(self, newcomers: dict[Slot, float]) -> None:
        """One piece after `newcomers`. A fresh copy that moves towards its original changes only by rounding."""
        for slot, then in newcomers.items():
            eps = torch.finfo(slot.get().dtype).eps if slot.get().is_floating_point() else 0.0
            if abs(_norm(slot) - then) > 4 * eps * then:
                self.world.warn(
                    f"The step makes the frozen parameter {slot.path!r} and writes to it, in that batch once for each "
                    "piece. Make it when the model is built."
                )
                return

    def warn_of_late_writes(self) -> None:
        """For those that no sample covers. It reads them all once."""
        slots = self._unfollowed(list(self.settled.keys() - self.written_between_steps - set(self.twins)))
        # A layer's own `train` may edit its weights, as when it merges an adapter.
        editors = [layer for layer in self.module.modules() if type(layer).train is not nn.Module.train]
        edited = {id(parameter) for layer in editors for parameter in layer.parameters()}
        slots = [slot for slot in slots if id(slot.get()) not in edited]
        pairs = zip(slots, checksums(slot.get() for slot in slots), strict=True)
        if changed := [slot.path for slot, now in pairs if now != self.settled[slot]]:
            self.world.warn(
                f"The frozen parameter {min(changed)!r} changed, but not in the first steps. If the step wrote to it, "
                f"then it did so once for each piece, and not once per batch. {REMEDY}"
            )


def _parameters(module: nn.Module) -> list[Slot]:
    slots: dict[int, Slot] = {}
    for prefix, layer in module.named_modules():
        for name, parameter in own_parameters(layer).items():
            if parameter is not None and not nn.parameter.is_lazy(parameter):
                slots.setdefault(id(parameter), Slot(layer, name, f"{prefix}.{name}" if prefix else name, True))
    return list(slots.values())


def _is_plain(parameter: Tensor) -> bool:
    """Not a shard, and not a quantised weight of its own class."""
    return type(parameter) is nn.Parameter and parameter.numel() > 0 and writable(parameter)


def _norm(slot: Slot) -> float:
    return float(slot.get().detach().cpu().abs().sum(dtype=torch.float64))


def _kind(slot: Slot) -> tuple[str, torch.Size]:
    return slot.name, slot.get().shape


def checksums(tensors: Iterable[Tensor]) -> list[int]:
    sums = [checksum(local_tensor(tensor) if is_dtensor(tensor) else tensor) for tensor in tensors]
    return torch.stack([each.to(sums[0].device) for each in sums]).tolist() if sums else []


def _smallest(slots: Iterable[Slot], budget: int) -> list[Slot]:
    return [slot for slot in sorted(slots, key=lambda s: s.get().nbytes) if (budget := budget - slot.get().nbytes) >= 0]


class Watch:
    """Frozen parameters as one of the first passes found them."""

    def __init__(self, slots: Sequence[Slot], twins: Sequence[Slot]) -> None:
        self.sums = dict(zip(slots, checksums(slot.get() for slot in slots), strict=True))
        self.twins = set(_smallest(twins, TWIN_BYTES))
        others = _smallest((slot for slot in slots if slot not in self.twins), SMALL_BYTES)
        self.copies = {slot: Copy([slot], CPU) for slot in (*self.twins, *others)}

    def written(self, thawed: set[Slot]) -> dict[Slot, Copy | None]:
        """Those that have changed, each with its old value if that was kept. They are watched no longer.

        One twin brings in all, since a momentum update leaves a parameter as it is until its original has moved.
        """
        self.sums = {slot: total for slot, total in self.sums.items() if slot not in thawed}
        now = checksums(slot.get() for slot in self.sums)
        changed = {slot for (slot, before), after in zip(self.sums.items(), now, strict=True) if before != after}
        found = [slot for slot in self.sums if slot in changed or (slot in self.twins and changed & self.twins)]
        for slot in found:
            del self.sums[slot]
        return {slot: self.copies.pop(slot, None) for slot in found}


class Sample:
    """A few elements of a few twins, which show cheaply that a step has begun to write to them."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self.slots = slots
        self.start = self._take()

    def _take(self) -> Tensor:
        tensors = [slot.get().data for slot in self.slots]
        return flat([each.view(-1)[-SAMPLE:] if each.is_contiguous() else each[(-1,) * each.ndim] for each in tensors])

    def changed(self) -> Tensor:
        now = self._take()
        return differing(now, self.start).any() if now.shape == self.start.shape else now.new_ones((), dtype=torch.bool)
