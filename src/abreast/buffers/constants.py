"""Large buffers that no step has written to, such as masks and rotary tables. A pass leaves them out.

As with frozen parameters, the first steps compare checksums, and a copy on the host can take the first write back.
Later steps read only torch's count of the writes, and a few elements. Those would miss a write through `.data`, NumPy
or another tensor on the same memory, so a buffer that may get one is never left out.
"""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Hashable, Mapping
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from abreast._torch import own_buffers, version
from abreast.buffers.frozen import CPU, checksums
from abreast.buffers.merging import Writes, rule_for
from abreast.buffers.slots import Copy, Slot, has_moved
from abreast.comm import World
from abreast.references import is_installed, names_used_by

SAMPLE = 256
"""About so many elements are compared, since a write through `.data` is not counted."""
UNCOUNTED = {"data", "numpy", "from_dlpack"}
"""Code that names one of these may write to a tensor without torch counting it."""
_INITIALISES = re.compile("(^|_)init(_|$)|reset_parameters")


class Constant:
    """One such buffer, as the first pass found it."""

    def __init__(self, slot: Slot, reads_are_free: bool) -> None:
        self.slot, self.copy, self._reads_are_free = slot, Copy([slot], CPU), reads_are_free
        self._tensor, self._memory = self.copy.tensors[0], self.copy.memory[0]
        self._version, self._checksums = version(self._tensor), checksums([self._memory])
        shape = self._memory.shape
        across = round(SAMPLE ** (1 / sum(size > 1 for size in shape)))
        self._grid = self._memory[tuple(slice(None, None, -(-size // across)) for size in shape)]
        self._first = self._latest = self._grid.clone()
        self.written = False
        self.found_late = False
        """Whether the write may be older than the last look, unless that was thorough."""

    def begin(self) -> None:
        """Before a pass. An accelerator's sample is compared only if a write is found, since that is a host sync."""
        if not self._reads_are_free:
            self._latest = self._grid.clone()

    def holds(self, thorough: bool = False) -> bool:
        """Whether it is as it was. Unless `thorough`, a write through `.data` may be missed."""
        tensor = self._tensor
        if self.written:
            return False
        if self.slot.get() is not tensor or version(tensor) != self._version or has_moved(tensor, self._memory):
            self.written = True
        elif self._reads_are_free and not torch.equal(self._grid, self._first):
            # A write to a few elements may be the first of many that has hit the sample.
            self.written, self.found_late = True, bool((self._grid == self._first).float().mean() > 0.5)
        elif thorough and checksums([tensor]) != self._checksums:
            self.written = self.found_late = True
        return not self.written

    def is_outdated(self) -> bool:
        """Whether a write before this pass was missed, so that the copy is of no use."""
        return not torch.equal(self._latest, self._first)


class Constants:
    """This rank's. The others need not have the same, since one that is left out counts as unchanged."""

    def __init__(self, world: World, reads_are_free: bool) -> None:
        self._world, self._reads_are_free = world, reads_are_free
        self._known: dict[Hashable, Constant | None] = {}
        """By the key of its group. None for one that has been written to, and is followed like any other buffer."""
        self._missed: set[str] = set()
        self.trusted = False
        """Whether any was left out of a merge or a restore. If not, a missed write has done no harm."""

    def adopt(self, groups: Mapping[Hashable, list[Slot]], module: nn.Module, step: Any) -> None:
        """In the first steps: assumes that each new buffer that has a group to itself is constant."""
        alone = {key: slot for key, (slot, *_) in groups.items() if key == slot.path and not slot.is_parameter}
        if not any(self._known.get(key, True) for key in alone):
            return
        names, shared = _named_beside_uncounted_writes(module, step), _shared_memory(module)
        for key, slot in alone.items():
            tensor = slot.get()
            if slot.name in names or not _is_plain(tensor) or _address(tensor) in shared:
                self._known[key] = None
            elif key not in self._known and rule_for(slot) is Writes:
                self._known[key] = Constant(slot, self._reads_are_free)

    def unchanged(self, thorough: bool) -> dict[Hashable, Constant]:
        """Those that a pass may leave out."""
        found = {}
        for key, constant in self._known.items():
            if constant and constant.holds(thorough):
                found[key] = constant
                constant.begin()
            elif constant:
                self._known[key] = None
                if constant.found_late and self.trusted:
                    self._missed.add(constant.slot.path)
        return found

    def release(self, constant: Constant, thorough: bool) -> Copy:
        """A pass, `thorough` or not, has written to it on some rank. Returns its value before that pass."""
        if constant.holds():
            constant.written = True
            return Copy([constant.slot])
        copy = constant.copy
        constant.found_late &= not thorough
        if constant.found_late or constant.is_outdated():  # the first write stays
            self._missed.add(constant.slot.path)
            copy.start = copy.memory[0].flatten().clone()
        copy.start = copy.start.to(copy.memory[0].device)
        return copy

    def warn_of_late_writes(self, alone: bool = False) -> None:
        """Collective, unless `alone`. It reads them all once."""
        if not self._known:
            return
        self.unchanged(thorough=True)
        paths, self._missed = self._missed, set()
        if paths := paths if alone else paths.union(*self._world.all_gather_object(paths)):
            self._world.warn(
                f"The buffer {min(paths)!r} changed after the first steps, in a way that torch does not count, such as "
                "through `.data`. If the step wrote to it, the pieces' writes were not merged, and a skipped step did "
                "not take them back. Write to the buffer itself, as in `buffer[rows] = values.detach()`."
            )


def _named_beside_uncounted_writes(module: nn.Module, step: Any) -> set[str]:
    """The names in the step, and in each class of layers, if that code could write uncounted."""
    kinds: set[Any] = {type(layer) for layer in module.modules()}
    codes = [names_used_by(step), *map(_names_in_class, kinds)]
    return {name for names in codes if names & UNCOUNTED for name in names}


@functools.lru_cache(maxsize=256)
def _names_in_class(kind: type) -> set[str]:
    # What a layer inherits from a library, such as loading and generation, names much and runs in no step.
    members = ((k, x) for base in kind.__mro__ for k, x in vars(base).items() if base is kind or not is_installed(x))
    # Initialisation often goes through `.data`, and is over by now.
    return names_used_by(*(x for name, x in members if isinstance(x, FunctionType) and not _INITIALISES.search(name)))


def _shared_memory(module: nn.Module) -> set[int]:
    """The addresses of the storages that several of the model's tensors use. Each may have its own count."""
    held = (value for layer in module.modules() for value in (*own_buffers(layer).values(), *vars(layer).values()))
    users = Counter(map(_address, {id(each): each for each in held if _is_plain(each)}.values()))
    return {address for address, count in users.items() if count > 1}


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _is_plain(tensor: Any) -> bool:
    """A tensor that was made in inference mode has no count of its writes."""
    return (
        type(tensor) is Tensor and tensor.layout is torch.strided and tensor.numel() > 1 and not tensor.is_inference()
    )
