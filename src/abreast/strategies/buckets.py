"""Flat buffers in which the ranks sum their gradients."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from abreast import comm
from abreast._torch import foreach_copy, storage_users
from abreast.comm import World
from abreast.strategies.heap import HeapTrimmer

LABEL = "gradient exchange"


class Bucket:
    def __init__(self, world: World, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        self.flat = comm.summable(world, sum(parameter.numel() for parameter in parameters), parameters[0].dtype)
        parts = self.flat.split([parameter.numel() for parameter in parameters])
        self.views = [_shaped(part, parameter) for part, parameter in zip(parts, parameters, strict=True)]
        self.view_of = dict(zip(map(id, parameters), self.views, strict=True))
        self.awaited = 0
        """How many of its gradients the running backward pass has yet to give."""

    def take(self, parameter: Tensor, taken: set[int], trimmer: HeapTrimmer | None) -> None:
        """Moves one gradient in while it is still in the cache. The next one can then reuse its memory."""
        if parameter.grad is not None and not parameter.grad.is_sparse:
            view = self.view_of[id(parameter)]
            if type(parameter.grad) is Tensor and view.dtype is parameter.grad.dtype is torch.float32:
                # NumPy calls memmove, which is faster than torch's loop on memory that another core has read.
                # `Tensor.numpy` would mark the gradient's memory as shared, and the trimmer would leave it.
                np.copyto(view.numpy(), np.from_dlpack(parameter.grad.detach().resolve_neg()))
            else:
                view.copy_(parameter.grad)
            taken.add(id(parameter))
            storage = parameter.grad.untyped_storage() if trimmer and type(parameter.grad) is Tensor else None
            parameter.grad = None
            if trimmer and storage is not None:
                trimmer.discard(storage)

    def fill(self, taken: set[int]) -> None:
        """Moves the dense gradients in, and adds their parameters' ids to `taken`."""
        views, gradients = [], []
        for parameter, view in zip(self.parameters, self.views, strict=True):
            gradient = parameter.grad
            if id(parameter) in taken:
                continue
            if gradient is None or gradient.is_sparse:
                view.zero_()
            else:
                views.append(view)
                gradients.append(gradient.detach() if gradient.requires_grad else gradient)
                taken.add(id(parameter))
                parameter.grad = None
        if views:
            foreach_copy(views, gradients)

    def empty(self) -> None:
        """Called before each pass."""


class LoneBucket(Bucket):
    """The bucket of one large CPU parameter. It has no memory of its own, and uses that of each pass's gradient."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameters, self.awaited = [parameter], 0
        self.empty()

    def fill(self, taken: set[int]) -> None:
        (parameter,) = self.parameters
        if parameter.grad is None or parameter.grad.is_sparse:
            self.flat = parameter.new_zeros(parameter.numel())
        else:
            gradient, parameter.grad = parameter.grad.detach().resolve_conj().resolve_neg().contiguous(), None
            storage, start = gradient.untyped_storage(), gradient.storage_offset()
            self.flat = gradient.new_empty(0).set_(storage, start, (gradient.numel(),), (1,))
            del gradient
            if storage_users(storage) > 1 or not storage.resizable():  # another gradient, or one that a hook has kept
                self.flat = self.flat.clone()
            taken.add(id(parameter))
        self.view_of = {id(parameter): self.flat.view(parameter.shape)}

    def empty(self) -> None:
        self.flat, self.view_of = self.parameters[0].new_empty(0), {}


def _shaped(part: Tensor, parameter: Tensor) -> Tensor:
    """A view with the parameter's own layout, which the fused optimizers need."""
    if not parameter.is_contiguous() and parameter.is_contiguous(memory_format=torch.channels_last):
        return part.as_strided(parameter.shape, parameter.stride())
    return part.view(parameter.shape)
