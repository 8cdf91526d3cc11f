"""The one copy of the state from which a checkpoint is written while training goes on."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from abreast.checkpoint.tensorfile import size_in_bytes

ALIGNMENT = 64


class Stage:
    """Keeps its memory between saves: faulting in fresh pages costs several times as much as the copy."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)
        self._touching: threading.Thread | None = None

    def reserve(self, tensors: Mapping[str, Tensor]) -> None:
        """Faults the pages in from a thread, so that the first copy is as quick as the later ones."""
        memory = self._allocate({_identity(tensor): tensor for tensor in tensors.values()}.values())
        self._touching = threading.Thread(target=memory.fill, args=(0,), name="checkpoint memory", daemon=True)
        self._touching.start()

    def copy(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Contiguous CPU copies, good until the next call. Tied tensors are copied once."""
        identities = {name: _identity(tensor) for name, tensor in tensors.items()}
        distinct = {identities[name]: tensor for name, tensor in tensors.items()}
        memory, copies, start = torch.from_numpy(self._allocate(distinct.values())), {}, 0
        for identity, tensor in distinct.items():
            place = memory[start : start + size_in_bytes(tensor)].view(tensor.dtype).view(tensor.shape)
            copies[identity] = place.copy_(tensor)
            start += _room(tensor)
        return {name: copies[identity] for name, identity in identities.items()}

    def _allocate(self, tensors: Iterable[Tensor]) -> np.ndarray:
        if self._touching is not None:
            self._touching.join()
        needed = sum(map(_room, tensors)) + ALIGNMENT
        if len(self._memory) < needed + ALIGNMENT:
            # NumPy asks for huge pages. The slack, for state that grows, takes no memory until it is touched.
            self._memory = np.empty(needed + needed // 16 + ALIGNMENT, np.uint8)
        return self._memory[-self._memory.ctypes.data % ALIGNMENT :][:needed]


def _room(tensor: Tensor) -> int:
    return -(-size_in_bytes(tensor) // ALIGNMENT) * ALIGNMENT


def _identity(tensor: Tensor) -> Hashable:
    if tensor.device.type not in ("cpu", "cuda", "mps"):  # lazy devices have no addresses
        return id(tensor)
    view = tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), *view
