"""What a strategy does. `Strategy` itself is plain data parallelism, written as simply as it can be."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from abreast import comm
from abreast.buffers import shared_buffers
from abreast.comm import World
from abreast.data.transfer import to_device
from abreast.errors import SetupError
from abreast.optim.gradients import gradients_of, is_dtensor
from abreast.placement import CPU, overwrite, place
from abreast.runtime import Number, Runtime
from abreast.state import TrainState, loading, saving
from abreast.strategies.mesh import Mesh
from abreast.strategies.needs import Needs
from abreast.tasks import Step

BROADCAST_BYTES = 32 << 20


class PieceLoss(NamedTuple):
    """A piece whose forward pass is over."""

    loss: Tensor | None
    """Scaled to its share of the batch; None if the step gave nothing that has a gradient."""
    contributes: bool
    """False for a filler and for a discarded piece, whose own gradient may be NaN and must not be added."""
    filler: bool
    anchor: Tensor | None
    """A zero that depends on the step's differentiable collectives. Backward must run through it on every rank."""
    overlap: bool
    """Whether the reduction may start during this backward pass: it is the rank's last, and has no collectives."""


class Strategy:
    """Where parameters and gradients live. Subclass it, and pass an instance as the Trainer's `strategy`.

    As it is, every rank holds the whole model and gradients are summed after the last piece. Each rank gets a shallow
    copy of the instance, and all ranks call each method together. A tensor that is divided among ranks must be a
    DTensor, since checkpoints need its full shape.

    Attributes:
        model_parallel_size: How many ranks make up one replica of the model. See `Mesh`.
        mesh: The run's `Mesh`, once `setup` has run. The other attributes are internal.
    """

    model_parallel_size = 1
    needs = Needs("custom", process_group=True)
    runtime_class = Runtime
    replicated = True
    """Whether the ranks of `mesh.data` hold the same parameters."""
    reuses_gradients = False
    """Whether the next pass overwrites the memory of `.grad`."""

    def __init_subclass__(cls) -> None:
        if cls.needs is Strategy.needs:
            cls.needs = replace(cls.needs, name=cls.__name__)

    def check(self, state: TrainState) -> None:
        """Raises SetupError if this strategy cannot train `state`. It runs before any worker starts."""
        if any(isinstance(root, nn.parallel.DistributedDataParallel) for root in state.model.roots):
            raise SetupError(
                f"The model is wrapped in DistributedDataParallel, and strategy {self.needs.name!r} would exchange "
                'its gradients again. Pass the plain model, or use strategy="torch-ddp".'
            )
        refuse_meta(state)

    def setup(self, state: TrainState, mesh: Mesh) -> None:
        """Puts `state.module` and `state.optimizers` on the device, with rank 0's values, and keeps `mesh`."""
        world, formats = mesh.world, state.config.formats
        self.state, self.mesh = state, mesh
        self.runtime = self.runtime_class(world, exact_norm=state.config.clip is not None)
        modules = [state.module]
        # What a step refers to is shared by threads, so it cannot live on the device of each.
        if (formats.stored or world.device != CPU) and not comm.shares_process(world):
            modules += state.step_modules()
        place(modules, state.optimizers.values(), world.device, formats)
        if average := state.config.average:
            average.averages = to_device(average.averages, world.device)
        broadcast_state(state, world)

    def prepare(self, parameters: list[Tensor]) -> None:
        """Called before a batch's first piece, with the `parameters` that it will update. They have no gradients."""

    def forward(self, step: Step, data: Any) -> Any:
        """Calls the user's `step` on one piece's `data`, and returns its result."""
        return step(self.state.model.given, data)

    def backward(self, piece: PieceLoss) -> AbstractContextManager[Tensor | None]:
        """Returns a context for the `piece`'s backward pass. It gives the tensor to call `backward` on, or None."""
        if piece.contributes and piece.loss is not None:
            return nullcontext(piece.loss if piece.anchor is None else piece.loss + piece.anchor)
        if piece.filler and piece.anchor is not None:
            return _dropping_gradients(self.state.named_parameters().values(), piece.anchor)
        return nullcontext(piece.anchor)  # a discarded piece's samples were gathered, so other losses depend on them

    def between_pieces(self, parameters: list[Tensor]) -> None:
        """Internal: called between two of this rank's pieces, with the `parameters` that the batch will update."""

    def reduce(self, parameters: list[Tensor], totals: list[Number]) -> tuple[list[float], float]:
        """Sums the gradients and some numbers over `mesh.data`. The pieces are weighted already.

        Args:
            parameters: Their `.grad` is replaced with the sum. One that no rank used keeps None.
            totals: Floats and scalar tensors, such as the loss and the weight of this rank's pieces.

        Returns:
            The sums of `totals`, and the 2-norm of the whole model's gradient. Both must be the same on all ranks.
        """
        runtime = self.runtime
        if self.mesh.data.size == 1:
            *sums, norm = runtime.read([*totals, runtime.norm(gradients_of(parameters))])
            return sums, norm
        trained = [parameter for parameter in parameters if parameter.requires_grad or parameter.grad is not None]
        vector = runtime.stack([*totals, *(float(parameter.grad is not None) for parameter in trained)])
        by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for parameter in trained:
            by_dtype.setdefault(parameter.dtype, []).append(parameter)
        flats = [torch.cat([_take_gradient(parameter) for parameter in group]) for group in by_dtype.values()]
        comm.sum_in_place(self.mesh.data, [*flats, vector], "gradient exchange")
        for group, flat in zip(by_dtype.values(), flats, strict=True):
            for parameter, part in zip(group, flat.split([parameter.numel() for parameter in group]), strict=True):
                parameter.grad = part.view(parameter.shape).clone()
        *sums, norm = runtime.fetch(torch.cat([vector, runtime.stack([runtime.norm(flats)])]))
        for parameter, users in zip(trained, sums[len(totals) :], strict=True):
            if not users:
                parameter.grad = None
        return sums[: len(totals)], norm

    def full(self, tensor: Tensor) -> Tensor:
        """Returns all of a weight, gradient or optimizer state, of which `tensor` may be this rank's shard."""
        return cast(Any, tensor).full_tensor() if is_dtensor(tensor) else tensor

    def shard(self, full: Tensor, like: Tensor) -> Tensor:
        """Returns this rank's shard of `full`, a value for the parameter `like`. It must not communicate."""
        if not is_dtensor(like) or is_dtensor(full):
            return full
        from torch.distributed.tensor import distribute_tensor

        mesh, placements = cast(Any, like).device_mesh, cast(Any, like).placements
        return distribute_tensor(full.detach(), mesh, placements, src_data_rank=None)

    def close(self) -> None:
        """Leaves an ordinary model. It is also called after a failure, when other ranks may be gone."""


@contextmanager
def _dropping_gradients(parameters: Iterable[Tensor], anchor: Tensor) -> Iterator[Tensor]:
    """A filler joins the backward collectives, and adds nothing to `.grad`."""
    kept = {parameter: parameter.grad for parameter in parameters}
    for parameter in kept:
        parameter.grad = None
    yield anchor
    for parameter, gradient in kept.items():
        parameter.grad = gradient


def refuse_meta(state: TrainState) -> None:
    if any(parameter.is_meta for parameter in state.module.parameters()):
        raise SetupError(
            'The model is on the meta device. Build it on the CPU, or use strategy="fsdp" to start from random values, '
            "or FSDP(weights=folder) from pretrained ones."
        )


def broadcast_state(state: TrainState, world: World) -> None:
    """Gives every rank the weights, optimizers, schedulers and seed of rank 0."""
    if world.size > 1 and not state.same_on_all_ranks:
        saved = to_device(saving.training_state(state), CPU) if world.is_main else {}
        state.seed, saved = world.broadcast_object((state.seed, saved))
        if not world.is_main:
            loading.load_training_state(state, saved)
        broadcast_tensors(state, world)  # after the modes, since a layer's `train` may edit its weights


@torch.no_grad()
def broadcast_tensors(state: TrainState, world: World) -> None:
    """Gives every rank the parameters and buffers of rank 0."""
    tensors: list[Tensor] = [*state.named_parameters().values(), *shared_buffers(state.module, world)]
    tensors = [each for each in tensors if not (is_lazy(each) or each.is_meta)]
    for sparse in (each for each in tensors if each.layout is not torch.strided):
        value = world.broadcast_object(sparse.detach().cpu() if world.is_main else None)
        if not world.is_main:
            if not sparse.is_sparse:  # a compressed layout must first get room for as many values
                sparse.resize_as_sparse_(value.to(sparse.device))
            sparse.copy_(value)
    for chunk in _chunks(each for each in tensors if each.layout is torch.strided):
        values = world.broadcast([tensor.detach() for tensor in chunk])
        if not world.is_main:
            for tensor, value in zip(chunk, values, strict=True):
                overwrite(tensor, value)


def _chunks(tensors: Iterable[Tensor]) -> Iterator[Sequence[Tensor]]:
    chunk: list[Tensor] = []
    size = 0
    for tensor in tensors:
        chunk.append(tensor)
        size += tensor.nbytes
        if size >= BROADCAST_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _take_gradient(parameter: Tensor) -> Tensor:
    gradient, parameter.grad = parameter.grad, None
    if gradient is None:
        return parameter.new_zeros(parameter.numel())
    return (gradient.to_dense() if gradient.is_sparse else gradient).detach().reshape(-1)
