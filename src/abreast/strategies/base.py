"""What every strategy does. `Replica` itself is the strategy of a process that trains alone."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from abreast import comm
from abreast.comm import World
from abreast.data.transfer import in_single_precision, to_device
from abreast.errors import SetupError
from abreast.optim import fused
from abreast.optim.averaging import EMA
from abreast.optim.clipping import Clip
from abreast.optim.gradients import all_finite, gradients_of, host_norm, multiply, parameters_of, total_norm
from abreast.precision import Formats
from abreast.strategies.model import Model
from abreast.strategies.needs import Needs
from abreast.strategies.placing import modules_used_by, place

Number = float | Tensor
"""A value on the host, or a scalar still on the device."""
BROADCAST_BYTES = 32 << 20


@dataclass
class Job:
    """What a strategy is asked to run."""

    model: Model
    optimizers: Mapping[str, Optimizer]
    steps: Sequence[Callable[..., Any]]
    formats: Formats
    retries: bool
    """Whether a rank that runs out of memory must be able to leave a piece halfway."""
    own_backward: bool
    compiled: bool
    clips: bool
    average: EMA | None
    alike: bool = False
    """Whether all ranks were made from one copy, so that they need not take rank 0's state."""
    wanted: bool = True
    """Whether this rank's model is of use to anybody afterwards."""


class Finished(NamedTuple):
    """A piece whose forward pass is over."""

    loss: Tensor | None
    """Scaled to its share of the batch; None if the step gave nothing that has a gradient."""
    counts: bool
    """False for a filler and for a discarded piece, whose own gradient may be NaN and must not be added."""
    filler: bool
    last: bool
    anchor: Tensor | None
    """A zero that depends on the step's differentiable collectives. Backward must run through it on every rank."""
    communicated: bool


class Strategy:
    """A strategy's options. It can be sent to workers, where it makes a `Replica`."""

    needs = Needs()

    def _check(self, job: Job) -> None:
        """Refuses, before any worker starts, what this strategy cannot run."""
        if any(isinstance(root, nn.parallel.DistributedDataParallel) for root in job.model.roots):
            raise SetupError(
                f"The model is wrapped in DistributedDataParallel, and strategy {self.needs.name!r} would exchange "
                'its gradients again. Pass the plain model, or use strategy="torch-ddp".'
            )
        if any(parameter.is_meta for parameter in job.model.module.parameters()):
            raise SetupError('The model is on the meta device. Build it on the CPU, or use strategy="fsdp".')

    def _replicate(self, job: Job, world: World) -> Replica:
        return Replica(job, world)


class Replica:
    """One rank's model: where its parameters and gradients live."""

    replicated = True
    """Whether every rank holds all the weights."""

    def __init__(self, job: Job, world: World) -> None:
        self.job, self.world, self.device = job, world, world.device
        self.reads_are_free = self.device.type == "cpu"
        self.wide = torch.float64 if self.device.type in ("cpu", "cuda") else torch.float32
        """The dtype of sums."""

    # Set-up and state

    def place(self) -> None:
        modules = [self.job.model.module]
        # What a step refers to is shared by threads, so it cannot live on the device of each.
        if (self.job.formats.stored or not self.reads_are_free) and not comm.shares_process(self.world):
            modules += [module for step in self.job.steps for module in modules_used_by(step)]
        if self.device.type == "mps":
            _refuse_float64(modules, self.job.formats)
        place(modules, self.job.optimizers.values(), self.device, self.job.formats)
        if self.job.average:
            self.job.average._move_to(self.device)

    def broadcast(self) -> None:
        """Gives every rank the parameters and buffers of rank 0."""
        module = self.job.model.module
        outsiders = [parameter for optimizer in self.job.optimizers.values() for parameter in parameters_of(optimizer)]
        everything = dict.fromkeys([*module.parameters(), *module.buffers(), *outsiders])
        with torch.no_grad():
            for chunk in _chunks(each for each in everything if not (nn.parameter.is_lazy(each) or each.is_meta)):
                values = self.world.broadcast([tensor.detach() for tensor in chunk])
                if not self.world.is_main:
                    for tensor, value in zip(chunk, values, strict=True):
                        overwrite(tensor, value)

    def shard(self, seed: int) -> None:
        """All ranks now have the same state. A strategy that divides it among them does so here."""

    def whole(self, tensor: Tensor) -> Tensor:
        """All of a weight, gradient or optimizer state of which this rank may hold a part. All ranks call it."""
        return tensor

    def part(self, whole: Tensor, like: Tensor) -> Tensor:
        """The inverse of `whole`: what this rank holds of a value for the parameter `like`."""
        return whole

    def release(self) -> None:
        """Leaves an ordinary model. After a failure other ranks may be gone."""

    # One pass over a batch

    def move(self, data: Any) -> Any:
        if self.device.type == "mps":
            data = in_single_precision(data, self.world.warn)
        return to_device(data, self.device)

    def begin(self, parameters: list[Tensor]) -> None:
        """A pass starts, and `parameters` are those that it will update. All gradients are None."""

    def forward(self, step: Callable[..., Any], data: Any, last: bool) -> Any:
        return step(self.job.model.given, data)

    def backward(self, piece: Finished, run: Callable[[Tensor], object]) -> None:
        if piece.counts and piece.loss is not None:
            run(piece.loss if piece.anchor is None else piece.loss + piece.anchor)
        elif piece.anchor is not None and not piece.filler:
            piece.anchor.backward()  # the samples were gathered, so other ranks' losses depend on them
        elif piece.anchor is not None:
            everything: list[Tensor] = [*self.job.model.module.parameters()]
            everything += [p for optimizer in self.job.optimizers.values() for p in parameters_of(optimizer)]
            kept = {parameter: parameter.grad for parameter in everything}
            for parameter in kept:
                parameter.grad = None
            piece.anchor.backward()
            for parameter, gradient in kept.items():
                parameter.grad = gradient

    def exchange(self, parameters: list[Tensor], totals: list[Number]) -> tuple[list[float], float]:
        """Sums gradients and `totals` over the ranks; returns those sums and the gradient's norm, in one read.

        Afterwards a parameter that no rank used has no gradient.
        """
        *sums, norm = self.read([*totals, self.norm(gradients_of(parameters))])
        return sums, norm

    def exchange_unread(self, parameters: list[Tensor], totals: list[Number]) -> tuple[Tensor, Tensor, Tensor]:
        """`exchange` with no read. The third result says whether it needed one, so that the gradients are wrong."""
        sums = torch.stack([n.to(self.wide) if isinstance(n, Tensor) else self._filled(n, self.wide) for n in totals])
        sparse = any(parameter.grad is not None and parameter.grad.is_sparse for parameter in parameters)
        return sums, total_norm(gradients_of(parameters)).to(self.device), self._filled(sparse, torch.bool)

    def _filled(self, value: float, dtype: torch.dtype) -> Tensor:
        return torch.full((), value, dtype=dtype, device=self.device)  # a CUDA graph can hold this, but not a copy

    def norm(self, gradients: list[Tensor]) -> Number:
        """Where nothing is clipped only its being finite matters, and any cheaper number that tells so will do."""
        if not self.reads_are_free:
            return total_norm(gradients) if gradients else 0.0
        if not self.job.clips and all_finite(gradients):
            return 0.0
        return host_norm(gradients)

    def read(self, numbers: list[Number]) -> list[float]:
        waiting = [number.to(self.device, self.wide) for number in numbers if isinstance(number, Tensor)]
        if not waiting:
            return numbers  # type: ignore[return-value]
        values = iter(self.fetch(torch.stack(waiting)))
        return [next(values) if isinstance(number, Tensor) else number for number in numbers]

    def fetch(self, vector: Tensor) -> list[float]:
        """The one place where an update waits for the device."""
        values = vector.tolist()
        comm.check_device_results(self.world)
        return values

    def vector(self, numbers: list[Number]) -> Tensor:
        """The numbers as one tensor on the device."""
        places = [index for index, number in enumerate(numbers) if isinstance(number, Tensor)]
        known = [0.0 if isinstance(number, Tensor) else number for number in numbers] if places else numbers
        vector = torch.tensor(known, dtype=self.wide, device="cpu").to(self.device, non_blocking=True)
        if places:
            waiting = torch.stack([torch.as_tensor(numbers[index]).to(self.device, self.wide) for index in places])
            vector.index_copy_(0, torch.tensor(places, device="cpu").to(self.device, non_blocking=True), waiting)
        return vector

    def multiply(self, parameters: list[Tensor], factor: float) -> None:
        multiply(gradients_of(parameters), factor)

    def own_gradients(self, parameters: list[Tensor]) -> None:
        """The user's code is about to see these gradients and may keep them, so the next pass must not reuse them."""

    def clip(self, clip: Clip, parameters: list[Tensor]) -> None:
        clip(parameters)

    def apply(self, optimizer: Optimizer) -> None:
        fused.step(optimizer)

    def settle(self) -> None:
        """An update or a piece of an evaluation is over. A lazy device starts on it now."""


def _refuse_float64(modules: Sequence[nn.Module], formats: Formats) -> None:
    named = (pair for module in modules for pair in (*module.named_parameters(), *module.named_buffers()))
    wide = [name for name, tensor in named if tensor.dtype is torch.float64 and not formats.stored]
    if wide or formats.stored is torch.float64:
        raise SetupError(
            f"MPS has no float64, which {repr(wide[0]) if wide else 'this precision'} needs. "
            'Use float32, or devices="cpu".'
        )


def overwrite(tensor: Tensor, value: Tensor) -> None:
    """`tensor.copy_(value)`, also where `tensor` is an expanded view."""
    if not tensor.is_sparse and tensor.numel():
        for dim, stride in enumerate(tensor.stride()):
            if stride == 0:
                tensor, value = tensor.narrow(dim, 0, 1), value.narrow(dim, 0, 1)
    tensor.copy_(value)


def _chunks(tensors: Iterable[Tensor]) -> Iterable[list[Tensor]]:
    chunk: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if tensor.is_sparse:
            continue
        chunk.append(tensor)
        size += tensor.nbytes
        if size >= BROADCAST_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
