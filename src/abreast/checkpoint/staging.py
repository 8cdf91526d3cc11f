"""The one copy of the state from which a checkpoint is written while training goes on."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

import numpy as np
import torch
from torch import Tensor

from abreast.checkpoint.tensorfile import size_in_bytes

ALIGNMENT = 64


class Stage:
    """Keeps its memory between saves: faulting in fresh pages costs several times as much as the copy."""

    def __init__(self) -> None:
        self._memory: Tensor | None = None

    def copy(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Contiguous CPU copies, good until the next call. Tied tensors are copied once."""
        identities = {name: _identity(tensor) for name, tensor in tensors.items()}
        distinct = {identities[name]: tensor for name, tensor in tensors.items()}
        needed = sum(_room(tensor) for tensor in distinct.values())
        if self._memory is None or len(self._memory) < needed:
            self._memory = None
            # NumPy asks for huge pages. The slack, for state that grows, takes no memory until it is touched.
            self._memory = torch.from_numpy(np.empty(needed + needed // 16 + ALIGNMENT, np.uint8))
        copies, start = {}, -self._memory.data_ptr() % ALIGNMENT
        for identity, tensor in distinct.items():
            place = self._memory[start : start + size_in_bytes(tensor)].view(tensor.dtype).view(tensor.shape)
            copies[identity] = place.copy_(tensor)
            start += _room(tensor)
        return {name: copies[identity] for name, identity in identities.items()}


def _room(tensor: Tensor) -> int:
    return -(-size_in_bytes(tensor) // ALIGNMENT) * ALIGNMENT


def _identity(tensor: Tensor) -> Hashable:
    if tensor.device.type not in ("cpu", "cuda", "mps"):  # lazy devices have no addresses
        return id(tensor)
    view = tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), *view
