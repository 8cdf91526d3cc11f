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
from torch.overrides import TorchFunctionMode

from abreast import comm, tree
from abreast._torch import BatchNorm, release_weak_references
from abreast.data.tokens import Tokens
from abreast.errors import SetupError, check_count
from abreast.runtime import Runtime
from abreast.state import TrainState
from abreast.strategies import Mesh, Strategy
from abreast.strategies.needs import Needs
from abreast.tasks import Step

Partition = Callable[[str, Tensor], Sequence[str | None] | None]
DATA = "data"


class LazyRuntime(Runtime):
    def fetch(self, vector: Tensor) -> list[float]:
        self.launch()  # or the read would run the step once for this value, and the rest would run it again
        return vector.cpu().tolist()

    def launch(self) -> None:
        from abreast.backends.xla.transport import sync

        sync(self.device)


class XLA(Strategy):
    """A replica of the model on each XLA core, or on the one that `devices` names."""

    needs = Needs("xla", replicas="xla", transport="xla", device_kind="xla")
    runtime_class = LazyRuntime

    def check(self, state: TrainState) -> None:
        super().check(state)
        if state.config.compile_options is not None:
            raise SetupError("XLA compiles the whole step by itself. Leave `compile` out.")
        if state.config.auto_size:
            raise SetupError(
                'micro_batch_size="auto" does not work on XLA, which finds out that memory is short only after the '
                "step has been recorded. Give a number."
            )
        if isinstance(state.micro_batch_size, Tokens):
            raise SetupError(
                "XLA compiles the step anew for each shape, and Tokens gives almost every piece another one. Give "
                "micro_batch_size a number, and pad to a fixed length."
            )
        for name, layer in state.module.named_modules():
            if getattr(layer, "sparse", None) is True:
                raise SetupError(f"XLA has no sparse gradients. Build the layer {name!r} with sparse=False.")
            if any(map(nn.parameter.is_lazy, (*layer.parameters(False), *layer.buffers(False)))):
                raise SetupError(f"The lazy layer {name!r} cannot get its shape on XLA. Call the model once first.")

    def setup(self, state: TrainState, mesh: Mesh) -> None:
        world, stored = mesh.world, state.config.formats.stored
        release_weak_references(state.module)
        super().setup(state, mesh)
        # A TPU only emulates float64, so sums use it where the model does.
        dtypes = [stored] if stored else [parameter.dtype for parameter in state.module.parameters()]
        self.runtime.sum_dtype = torch.float64 if torch.float64 in dtypes else torch.float32
        self.modes: list[TorchFunctionMode] = []
        if any(isinstance(layer, BatchNorm) for layer in state.module.modules()) and _tracks_biased_variance(
            world.device
        ):
            self.modes.append(UnbiasedVariance())
        if comm.shares_process(world):
            world.barrier()  # by now, what belongs to any thread's model has left the host
            modules = state.step_modules()
            for module in modules:
                if any(t.device.type == "xla" and t.device != world.device for t in module.parameters()):
                    raise SetupError(
                        f"The step uses a {type(module).__name__} that is trained on another core, since these cores' "
                        "threads share it. Make it part of the model (a dict will do), and take it from there."
                    )
            if outside := [t for module in modules for t in (*module.parameters(), *module.buffers()) if t.is_cpu]:
                self.modes.append(StandIns(outside, world.device, stored))

    def forward(self, step: Step, data: Any) -> Any:
        with ExitStack() as stack:
            for mode in self.modes:
                stack.enter_context(mode)
            return super().forward(step, data)


class XLASPMD(XLA):
    """One program that XLA shards over a mesh of all the host's cores.

    Args:
        mesh: The size of each named axis. The batch is cut along "data", which by default has all the cores.
        partition: A function of a parameter's name and value. It returns an axis or None for each dimension, or None
            to keep the parameter whole.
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
        self._axes, self._partition = mesh and dict(mesh), partition

    def setup(self, state: TrainState, mesh: Mesh) -> None:
        from torch_xla import runtime
        from torch_xla.distributed import spmd

        cores = runtime.global_runtime_device_count()
        axes = self._axes or {DATA: cores}
        if math.prod(axes.values()) != cores:
            raise SetupError(f"The mesh {axes} has {math.prod(axes.values())} places, but XLA has {cores} cores.")
        cores_mesh = spmd.Mesh(list(range(cores)), tuple(axes.values()), tuple(axes))
        self._mark = lambda tensor, layout: spmd.mark_sharding(tensor, cores_mesh, layout)
        layouts = {value: self._layout(name, value, axes) for name, value in state.model.parameters().items()}
        super().setup(state, mesh)
        for parameter, layout in layouts.items():
            if layout is not None:
                self._mark(parameter, layout)

    def _layout(self, name: str, parameter: Tensor, axes: Mapping[str, int]) -> tuple[str | None, ...] | None:
        layout = self._partition(name, parameter) if self._partition else None
        if layout is None:
            return None
        named = [axis for axis in layout if axis is not None] if isinstance(layout, (tuple, list)) else None
        if named is None or len(layout) != parameter.ndim or len(axes.keys() & named) != len(named):
            raise SetupError(
                f"partition gave {layout!r} for {name!r}, of shape {tuple(parameter.shape)}. Give None or one of the "
                f"axes {list(axes)} for each dimension, and no axis twice."
            )
        return tuple(layout)

    def forward(self, step: Step, data: Any) -> Any:
        # This is only advice on where values live, so a tensor that is not cut along its samples is still right.
        for tensor in tree.tensors(data):
            if tensor.ndim and tensor.numel() and tensor.device == self.runtime.device:
                self._mark(tensor, (DATA, *[None] * (tensor.ndim - 1)))
        return super().forward(step, data)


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


class StandIns(TorchFunctionMode):
    """Inside, copies on this thread's core replace tensors that all threads share, such as a loss's class weights."""

    def __init__(self, tensors: list[Tensor], device: torch.device, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.copies = {t: t.detach().to(device, dtype if t.is_floating_point() else None) for t in tensors}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree.map_tensors(lambda tensor: self.copies.get(tensor, tensor), (args, kwargs or {}))
        return function(*args, **kwargs)
