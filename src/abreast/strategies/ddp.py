"""Data parallelism over any World: gradients are summed in flat buckets, and the model needs no wrapper."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from abreast import comm
from abreast.errors import unknown_name
from abreast.optim.gradients import check_number, gradients_of, total_norm
from abreast.runtime import Number
from abreast.state import TrainState
from abreast.strategies.base import PieceLoss, Strategy
from abreast.strategies.buckets import LABEL, Bucket, LoneBucket
from abreast.strategies.heap import HeapTrimmer
from abreast.strategies.mesh import Mesh
from abreast.strategies.needs import Needs

WORTH_A_HOOK = 1 << 15
SUMMED_WHERE_IT_LIES = 32 << 20
"""A CPU gradient of so many bytes gets new pages in every pass. A copy in a bucket would only double its memory."""


class DDP(Strategy):
    """The default strategy, with options. Every rank holds the whole model, and gradients are summed in buckets.

    Args:
        transport: "shm" (shared memory), "torch" (gloo or NCCL) or "auto".
        bucket_mb: The size of a bucket in megabytes, where the exchange overlaps the backward pass.
    """

    def __init__(self, *, transport: Literal["auto", "shm", "torch"] = "auto", bucket_mb: float | None = None) -> None:
        if transport not in ("auto", "shm", "torch"):
            raise unknown_name("transport", transport, ["auto", "shm", "torch"])
        if bucket_mb is not None:
            check_number("bucket_mb", bucket_mb)
        self.needs, self.bucket_mb = Needs(transport=transport), bucket_mb

    @classmethod
    def with_needs(cls, needs: Needs) -> DDP:
        strategy = cls()
        strategy.needs = needs
        return strategy

    def setup(self, state: TrainState, mesh: Mesh) -> None:
        super().setup(state, mesh)
        self.group = mesh.data
        self.reuses_gradients = self.group.size > 1
        # Half copies hand their gradients to the masters only after backward.
        self.hooked = not state.config.formats.working and not state.config.backward
        self.overlaps = self.hooked and comm.overlaps(self.group)
        megabytes = self.bucket_mb or (4 if self.runtime.reads_are_free else 25)
        self.bucket_bytes = megabytes * 2**20 if self.overlaps else math.inf
        self.layouts: dict[tuple[int, ...], tuple[list[tuple[int, torch.Size]], list[Bucket]]] = {}
        """For each optimizer's parameters, by id: those that are trained, with their shapes, and their buckets."""
        self.hooks: dict[int, RemovableHandle] = {}
        self.buckets: list[Bucket] = []
        self.awaiting: dict[int, Bucket] = {}
        self.sent: list[Any] = []
        self.taken: set[int] = set()
        self.trimmer: HeapTrimmer | None = None

    def prepare(self, parameters: list[Tensor]) -> None:
        if not self.reuses_gradients:
            return
        for bucket in self.buckets:
            bucket.empty()
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        task, wanted = tuple(map(id, parameters)), [(id(parameter), parameter.shape) for parameter in trainable]
        if self.layouts.get(task, (None,))[0] != wanted:  # the first pass, or layers were frozen, thawed or grown
            self.layouts = {old: layout for old, layout in self.layouts.items() if task[: len(old)] != old}
            self.buckets = []
            self.layouts[task] = wanted, self._lay_out(trainable)
        self.buckets, self.sent, self.taken = self.layouts[task][1], [], set()

    def _lay_out(self, parameters: list[Tensor]) -> list[Bucket]:
        layers = self.state.module.modules()
        sparse = {id(p) for layer in layers if getattr(layer, "sparse", None) is True for p in layer.parameters(False)}
        groups: list[list[Tensor]] = []
        lone: list[Bucket] = []
        filling: dict[torch.dtype, tuple[list[Tensor], int]] = {}
        for parameter in reversed(parameters):  # roughly the order in which backward reaches them
            if id(parameter) in sparse:
                continue
            if self._stays_alone(parameter):
                lone.append(LoneBucket(parameter))
                continue
            group, size = filling.get(parameter.dtype, ([], 0))
            if not group or size >= self.bucket_bytes:
                group, size = [], 0
                groups.append(group)
            group.append(parameter)
            filling[parameter.dtype] = group, size + parameter.nbytes
            if (self.overlaps or self._taken_early(parameter)) and id(parameter) not in self.hooks:
                self.hooks[id(parameter)] = parameter.register_post_accumulate_grad_hook(self._arrived)
        early = sum(parameter.nbytes for group in groups for parameter in group if self._taken_early(parameter))
        self.trimmer = HeapTrimmer.for_gradients(early) or self.trimmer
        return [*(Bucket(self.group, group) for group in groups), *lone]

    def _stays_alone(self, parameter: Tensor) -> bool:
        """Not while backward runs, which may yet read the gradient's memory."""
        large = parameter.is_cpu and parameter.nbytes >= SUMMED_WHERE_IT_LIES
        return large and not self.overlaps and type(parameter) is torch.nn.Parameter and parameter.is_contiguous()

    def backward(self, piece: PieceLoss) -> AbstractContextManager[Tensor | None]:
        return self._overlapping(piece) if self.hooks and piece.overlap else super().backward(piece)

    @contextmanager
    def _overlapping(self, piece: PieceLoss) -> Iterator[Tensor | None]:
        for bucket in self.buckets:
            bucket.awaited = len(bucket.parameters)
            self.awaiting.update(dict.fromkeys(bucket.view_of, bucket))
        if self.trimmer:
            self.trimmer.start_backward()
        try:
            with super().backward(piece) as loss:
                yield loss
        finally:
            self.awaiting.clear()

    def _taken_early(self, parameter: Tensor) -> bool:
        return self.hooked and parameter.is_cpu and parameter.numel() >= WORTH_A_HOOK

    def _arrived(self, parameter: Tensor) -> None:
        if bucket := self.awaiting.pop(id(parameter), None):
            if self._taken_early(parameter):
                bucket.take(parameter, self.taken, self.trimmer)
            bucket.awaited -= 1
            # The last bucket travels with the totals.
            while self.overlaps and len(self.sent) < len(self.buckets) - 1 and not self.buckets[len(self.sent)].awaited:
                self._send_next()

    def _send_next(self) -> None:
        bucket = self.buckets[len(self.sent)]
        bucket.fill(self.taken)
        self.sent.append(comm.sum_in_place(self.group, [bucket.flat], LABEL, async_op=True))

    def _sum(self, parameters: list[Tensor], totals: list[Number]) -> tuple[Tensor, Number]:
        """The sums of `_flagged`, and the norm of the buckets."""
        while self.overlaps and len(self.sent) < len(self.buckets) - 1:
            self._send_next()
        rest = self.buckets[len(self.sent) :]
        for bucket in rest:
            bucket.fill(self.taken)
        # What is left is sparse, was thawed during the step, or was added to after it was taken.
        vector = self._flagged(totals, any(parameter.grad is not None for parameter in parameters), parameters)
        comm.sum_in_place(self.group, [*(bucket.flat for bucket in rest), vector], LABEL)
        for handle in self.sent:
            handle.wait()
        return vector, self.runtime.norm([bucket.flat for bucket in self.buckets])

    def _flagged(self, totals: list[Number], loose: bool, parameters: list[Tensor]) -> Tensor:
        """`totals`, whether any gradient is outside the buckets, and for each parameter whether its own is inside.

        Each flag has a number to itself, so that only its being 0 matters, on any number of ranks and in any precision.
        """
        taken = self.taken
        return self.runtime.stack([*totals, float(loose), *(float(id(p) in taken) for p in parameters)])

    def reduce_on_device(self, parameters: list[Tensor], totals: list[Number]) -> tuple[Tensor, Tensor, Tensor]:
        """`reduce` with no host sync. The third result says that one was needed, so that the gradients are wrong."""
        if self.group.size == 1:
            # A CUDA graph can hold the filling of a tensor, but not a copy from the host.
            device, dtype = self.runtime.device, self.runtime.sum_dtype
            sums = [
                n.to(dtype) if isinstance(n, Tensor) else torch.full((), n, dtype=dtype, device=device) for n in totals
            ]
            sparse = any(parameter.grad is not None and parameter.grad.is_sparse for parameter in parameters)
            norm = total_norm(gradients_of(parameters)).to(device)
            return torch.stack(sums), norm, torch.full((), sparse, device=device)
        # The 1s add up to the number of ranks, unless the sum was aborted.
        vector, total = self._sum(parameters, [*totals, 1.0])
        expected = [float(parameter.requires_grad) for parameter in parameters]
        self._set_gradients(parameters, expected)
        ranks, flags = vector[len(totals)], vector[len(totals) + 1 :]
        irregular = (flags.sign() != self.runtime.stack([0.0, *expected])).any() | (ranks != self.group.size)
        return vector[: len(totals)], torch.as_tensor(total), irregular

    def reduce(self, parameters: list[Tensor], totals: list[Number]) -> tuple[list[float], float]:
        if not self.reuses_gradients:
            return super().reduce(parameters, totals)
        vector, norm = self._sum(parameters, totals)
        if isinstance(norm, Tensor):
            *sums, norm = self.runtime.fetch(torch.cat([vector, norm.to(vector).view(1)]))
        else:
            sums = self.runtime.fetch(vector)
        loose = self._sum_loose(parameters) if sums[len(totals)] else {}
        self._set_gradients(parameters, sums[len(totals) + 1 :])
        for parameter, gradient in loose.items():
            parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
        if loose:
            (norm,) = self.runtime.read([self.runtime.norm(gradients_of(parameters))])
        return sums[: len(totals)], norm

    def _set_gradients(self, parameters: list[Tensor], users: list[float]) -> None:
        """Sets `.grad` to the buckets' sums, or to None where no rank put a gradient in."""
        views = {key: view for bucket in self.buckets for key, view in bucket.view_of.items()}
        for parameter, used in zip(parameters, users, strict=True):
            parameter.grad = views.get(id(parameter)) if used else None

    def _sum_loose(self, parameters: list[Tensor]) -> dict[Tensor, Tensor]:
        """The sums of the gradients that are outside the buckets. One stays sparse if it is so on all ranks."""
        own = {index: p.grad.is_sparse for index, p in enumerate(parameters) if p.grad is not None}
        sparse: dict[int, bool] = {}
        for theirs in self.group.all_gather_object(own):
            sparse.update({index: is_sparse and sparse.get(index, True) for index, is_sparse in theirs.items()})
        return {parameters[index]: self._sum_one(parameters[index], sparse[index]) for index in sorted(sparse)}

    def _sum_one(self, parameter: Tensor, sparse: bool) -> Tensor:
        own = parameter.grad
        if not sparse:
            return self.group.all_reduce(torch.zeros_like(parameter) if own is None else own.detach().to_dense())
        parts = self.group.all_gather_object(None if own is None else own.coalesce().cpu())
        present = [part.to(self.group.device) for part in parts if part is not None]
        return sum(present[1:], present[0]).coalesce()

    def close(self) -> None:
        for hook in self.hooks.values():
            hook.remove()
        self.hooks, self.layouts, self.buckets = {}, {}, []
