"""The CPU copy of the state that the background thread writes while training continues."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

ALIGNMENT = 64


class StagingBuffer:
    """One buffer, reused by every save, since page faults in new memory cost several times as much as the copy."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)
        self._prefault: threading.Thread | None = None

    def reserve(self, tensors: Mapping[str, Tensor]) -> None:
        """Allocates the buffer and pre-faults its pages in a thread, so that the first copy is as fast as the rest."""
        memory = self._allocate({_identity(tensor): tensor for tensor in tensors.values()}.values())
        self._prefault = threading.Thread(target=memory.fill, args=(0,), name="checkpoint memory", daemon=True)
        self._prefault.start()

    def copy(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Contiguous CPU copies, valid until the next call. Tied tensors are copied once."""
        identities = {name: _identity(tensor) for name, tensor in tensors.items()}
        distinct = {identities[name]: tensor for name, tensor in tensors.items()}
        memory, copies, start = torch.from_numpy(self._allocate(distinct.values())), {}, 0
        for identity, tensor in distinct.items():
            view = memory[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            copies[identity] = view.copy_(tensor)
            start += _aligned_bytes(tensor)
        return {name: copies[identity] for name, identity in identities.items()}

    def _allocate(self, tensors: Iterable[Tensor]) -> np.ndarray:
        if self._prefault is not None:
            self._prefault.join()
        needed = sum(map(_aligned_bytes, tensors)) + ALIGNMENT
        if len(self._memory) < needed + ALIGNMENT:
            # NumPy asks for huge pages. The slack, for state that grows, takes no memory until it is touched.
            self._memory = np.empty(needed + needed // 16 + ALIGNMENT, np.uint8)
        return self._memory[-self._memory.ctypes.data % ALIGNMENT :][:needed]


def _aligned_bytes(tensor: Tensor) -> int:
    return -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT


def _identity(tensor: Tensor) -> Hashable:
    """Equal for tensors that are the same view of the same memory."""
    if tensor.device.type not in ("cpu", "cuda", "mps"):  # lazy devices have no addresses
        return id(tensor)
    view = tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), *view
