"""Training on XLA devices such as TPUs: a replica on each core, or one program sharded over all of them.

XLA records operations and compiles each new sequence of them. So a step must record the same ones every time, with
all that changes (weights, rates, counts) as data, and must start them before it reads a value.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from abreast import comm, tree
from abreast.comm import World
from abreast.errors import SetupError, check_count
from abreast.precision import BatchNorm
from abreast.strategies.base import Job, Number, Replica, Strategy
from abreast.strategies.needs import Needs
from abreast.strategies.placing import modules_used_by

Partition = Callable[[str, Tensor], Sequence[str | None] | None]
DATA = "data"


class XLA(Strategy):
    """A replica of the model on each XLA core, or on the one that `devices` names."""

    needs = Needs("xla", replicas="xla", transport="xla", device_kind="xla")

    def _check(self, job: Job) -> None:
        super()._check(job)
        if job.compiled:
            raise SetupError("XLA compiles the whole step by itself. Leave `compile` out.")
        if job.retries:
            raise SetupError(
                'micro_batch_size="auto" does not work on XLA, which finds out that memory is short only after the '
                "step has been recorded. Give a number."
            )
        for name, layer in job.model.module.named_modules():
            if getattr(layer, "sparse", None) is True:
                raise SetupError(f"XLA has no sparse gradients. Build the layer {name!r} with sparse=False.")
            if any(map(nn.parameter.is_lazy, (*layer.parameters(False), *layer.buffers(False)))):
                raise SetupError(f"The lazy layer {name!r} cannot get its shape on XLA. Call the model once first.")

    def _replicate(self, job: Job, world: World) -> Replica:
        return LazyReplica(job, world) if world.size == 1 else CoreReplica(job, world)


class XLASPMD(XLA):
    """One program that XLA shards over a mesh of all the host's cores.

    `mesh` gives the size of each named axis; the batch is cut along "data", which by default has all the cores.
    `partition(name, parameter)` returns an axis or None for each dimension, or None to keep the parameter whole.
    """

    needs = Needs("xla-spmd", replicas="one", transport="xla", device_kind="xla")

    def __init__(self, *, mesh: Mapping[str, int] | None = None, partition: Partition | None = None) -> None:
        if mesh is not None and not (isinstance(mesh, Mapping) and DATA in mesh):
            raise SetupError(
                f'mesh must map axes to sizes and have a "data" axis, as {{"data": 4}} does, not {mesh!r}.'
            )
        for axis, size in (mesh or {}).items():
            check_count(f"mesh[{axis!r}]", size)
        if partition is not None and not callable(partition):
            raise TypeError(f"partition must be a function of a parameter's name and value, not {partition!r}.")
        self._mesh, self._partition = mesh and dict(mesh), partition

    def _replicate(self, job: Job, world: World) -> Replica:
        return MeshReplica(job, world, self._mesh, self._partition)


class LazyReplica(Replica):
    def __init__(self, job: Job, world: World) -> None:
        from abreast.backends.xla.transport import sync

        super().__init__(job, world)
        self.sync = sync
        self.modes: list[TorchFunctionMode] = []
        # A TPU only emulates float64, so sums use it where the model does.
        dtypes = [job.formats.stored] if job.formats.stored else [p.dtype for p in job.model.module.parameters()]
        self.wide = torch.float64 if torch.float64 in dtypes else torch.float32

    def place(self) -> None:
        for layer in self.job.model.module.modules():
            if isinstance(layer, nn.RNNBase):  # its weak references would stop the move, and it makes them anew
                layer._flat_weight_refs = [None] * len(layer._flat_weight_refs)
        super().place()
        normalises = any(isinstance(layer, BatchNorm) for layer in self.job.model.module.modules())
        if normalises and _tracks_biased_variance(self.device):
            self.modes.append(UnbiasedVariance())

    def forward(self, step: Callable[..., Any], data: Any, last: bool) -> Any:
        with ExitStack() as stack:
            for mode in self.modes:
                stack.enter_context(mode)
            return super().forward(step, data, last)

    def fetch(self, vector: Tensor) -> list[float]:
        self.settle()  # or the read would run the step once for this value, and the rest would run it again
        return vector.cpu().tolist()

    def apply(self, optimizer: Optimizer) -> None:
        optimizer.step()

    def settle(self) -> None:
        self.sync(self.device)


def _tracks_biased_variance(device: torch.device) -> bool:
    mean, variance = torch.zeros(1, device=device), torch.zeros(1, device=device)
    F.batch_norm(torch.tensor([[-1.0], [1.0]]).to(device), mean, variance, training=True, momentum=1.0)
    return variance.item() < 1.5  # PyTorch's own kernels give 2


class UnbiasedVariance(TorchFunctionMode):
    """XLA's BatchNorm divides its running variance by n. Inside, it divides by n - 1, as on every other device."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not F.batch_norm or not kwargs["training"] or args[2] is None:
            return function(*args, **(kwargs or {}))
        values, mean, variance = args
        count = max(2, values.numel() // values.shape[1])
        biased = variance * ((count - 1) / count)
        result = function(values, mean, biased, **kwargs)
        variance.copy_(biased.detach() * (count / (count - 1)))
        return result


class CoreReplica(LazyReplica):
    def place(self) -> None:
        super().place()
        if comm.shares_process(self.world):
            self.world.barrier()  # by now, what belongs to any thread's model has left the host
            modules = [module for step in self.job.steps for module in modules_used_by(step)]
            for module in modules:
                if any(t.device.type == "xla" and t.device != self.device for t in module.parameters()):
                    raise SetupError(
                        f"The step uses a {type(module).__name__} that is trained on another core, since these cores' "
                        "threads share it. Make it part of the model (a dict will do), and take it from there."
                    )
            if outside := [t for module in modules for t in (*module.parameters(), *module.buffers()) if t.is_cpu]:
                self.modes.append(StandIns(outside, self.device, self.job.formats.stored))

    def exchange(self, parameters: list[Tensor], totals: list[Number]) -> tuple[list[float], float]:
        trained = [parameter for parameter in parameters if parameter.requires_grad or parameter.grad is not None]
        vector = self.vector([*totals, *(float(parameter.grad is not None) for parameter in trained)])
        kinds: dict[torch.dtype, list[Tensor]] = {}
        for parameter in trained:
            kinds.setdefault(parameter.dtype, []).append(parameter)
        flats = [torch.cat([_take_gradient(parameter) for parameter in alike]) for alike in kinds.values()]
        comm.sum_in_place(self.world, [*flats, vector], "gradient exchange")
        norm = torch.as_tensor(self.norm(flats), device=self.device)
        for alike, flat in zip(kinds.values(), flats, strict=True):
            for parameter, part in zip(alike, flat.split([parameter.numel() for parameter in alike]), strict=True):
                parameter.grad = part.view(parameter.shape).clone()
        *sums, read_norm = self.fetch(torch.cat([vector, norm.to(vector).view(1)]))
        for parameter, users in zip(trained, sums[len(totals) :], strict=True):
            if not users:
                parameter.grad = None
        return sums[: len(totals)], read_norm


def _take_gradient(parameter: Tensor) -> Tensor:
    gradient, parameter.grad = parameter.grad, None
    return (torch.zeros_like(parameter) if gradient is None else gradient).detach().reshape(-1)


class StandIns(TorchFunctionMode):
    """Inside, copies on this thread's core replace tensors that all threads share, such as a loss's class weights."""

    def __init__(self, tensors: list[Tensor], device: torch.device, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.copies = {t: t.detach().to(device, dtype if t.is_floating_point() else None) for t in tensors}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree.map_tensors(lambda tensor: self.copies.get(tensor, tensor), (args, kwargs or {}))
        return function(*args, **kwargs)


class MeshReplica(LazyReplica):
    def __init__(self, job: Job, world: World, axes: Mapping[str, int] | None, partition: Partition | None) -> None:
        from torch_xla import runtime
        from torch_xla.distributed import spmd

        super().__init__(job, world)
        cores = runtime.global_runtime_device_count()
        self.axes = axes or {DATA: cores}
        if math.prod(self.axes.values()) != cores:
            raise SetupError(
                f"The mesh {self.axes} has {math.prod(self.axes.values())} places, but XLA has {cores} cores."
            )
        self.mesh = spmd.Mesh(list(range(cores)), tuple(self.axes.values()), tuple(self.axes))
        self.mark, self.partition = spmd.mark_sharding, partition

    def place(self) -> None:
        layouts = {parameter: self._layout(name, parameter) for name, parameter in self.job.model.parameters().items()}
        super().place()
        for parameter, layout in layouts.items():
            if layout is not None:
                self.mark(parameter, self.mesh, layout)

    def _layout(self, name: str, parameter: Tensor) -> tuple[str | None, ...] | None:
        layout = self.partition(name, parameter) if self.partition else None
        if layout is None:
            return None
        named = [axis for axis in layout if axis is not None] if isinstance(layout, (tuple, list)) else None
        if named is None or len(layout) != parameter.ndim or len(self.axes.keys() & named) != len(named):
            raise SetupError(
                f"partition gave {layout!r} for {name!r}, of shape {tuple(parameter.shape)}. Give None or one of the "
                f"axes {list(self.axes)} for each dimension, and no axis twice."
            )
        return tuple(layout)

    def move(self, data: Any) -> Any:
        moved = super().move(data)
        # This is only advice on where values live, so a tensor that is not cut along its samples is still right.
        for tensor in tree.tensors(moved):
            if tensor.ndim and tensor.numel() and tensor.device == self.device:
                self.mark(tensor, self.mesh, (DATA, *[None] * (tensor.ndim - 1)))
        return moved
