"""A rank's model under "fsdp". Between steps every parameter, gradient and optimizer state is a DTensor."""

from __future__ import annotations

import itertools
import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from abreast import _torch, comm
from abreast._torch import local_tensor
from abreast.errors import SetupError
from abreast.optim.gradients import parameters_of
from abreast.placement import place, swap_in
from abreast.precision import cast_layers
from abreast.runtime import Number, Runtime
from abreast.state import TrainState
from abreast.strategies import meta
from abreast.strategies.base import PieceLoss
from abreast.strategies.lockstep import Lockstep
from abreast.strategies.mesh import Mesh

PATIENCE = 1.0
"""How many seconds a rank that has failed waits to learn whether all have."""
OUTSIDE = (
    "The step uses a parameter of a sharded module outside that module's forward pass, where only a part of it is "
    "here. Call the module itself, or leave it out of FSDP(modules=...); with modules=[] all is whole during a step."
)
COUNTERS = ("step", "mu_product", "eta", "mu")
"""The states of torch's optimizers that are one number, whatever the parameter's shape."""
_serial = itertools.count()


class ShardedModel:
    def __init__(self, state: TrainState, mesh: Mesh, runtime: Runtime, units: Mapping[str, nn.Module]) -> None:
        self.state, self.world, self.runtime, self.device = state, mesh.data, runtime, runtime.device
        self.module, self.formats, self.units = state.module, state.config.formats, units
        self.lockstep = Lockstep(self.module, units, self.world, mesh.device_mesh)
        first = next(self.module.parameters(), None)
        self.home = torch.device("cpu") if first is None or first.is_meta else first.device
        """Where the model goes back to."""
        self.shards: dict[Tensor, Tensor] = {}
        """For each of the user's parameters, the DTensor that stands in for it."""
        self.copies: dict[Tensor, Tensor] = {}
        """The same for those that FSDP2 cannot shard. Each rank has all of them, and the step sees the user's own."""
        self.sums: dict[Tensor, Tensor] = {}
        """This rank's gradients of the copies."""
        self.open = False
        self.serial, self.outer_error = next(_serial), sys.exc_info()[1]

    # Set-up

    def shard_model(self, reshard: bool, init: meta.Init | None) -> None:
        self.slots = meta.slots_of(self.module)
        parameters = list(self.module.parameters())
        kept, tied = self._sort(parameters)
        values = {}
        for tensor, value in meta.first_values(self.module, list(self.units.values()), init, self.state.seed):
            sharded = isinstance(tensor, nn.Parameter) and tensor not in kept
            values[tensor] = self._rows(value).to(self.device, copy=True) if sharded else value
        for tensor in list(values):
            sharded = isinstance(tensor, nn.Parameter) and tensor not in kept
            swap_in(tensor, torch.empty_like(tensor, device="cpu") if sharded else values.pop(tensor))
        for parameter in parameters:
            parameter.grad, parameter.data = None, parameter.data.contiguous()
        self.lockstep.shard(kept, tied, reshard, self.formats.working)
        for parameter in parameters:
            if parameter not in kept:
                self.shards[parameter] = shard = getattr(*self.slots[parameter][0])
                parameter.data = parameter.new_empty(0)
                if parameter in values:
                    local_tensor(shard.detach()).copy_(values.pop(parameter))
        outsiders = [p for optimizer in self.state.optimizers.values() for p in parameters_of(optimizer)]
        for original in (*parameters, *outsiders):
            if original not in self.shards:
                original.grad, original.data = None, original.data.to(self.device)
                copy = DTensor.from_local(original.data, self.lockstep.mesh, [Replicate()])
                self.shards[original] = self.copies[original] = nn.Parameter(copy, original.requires_grad)
        cast = set(cast_layers(self.module, self.formats))
        self.halved = {p for p in self.copies if p.is_floating_point() and self.slots.get(p, [(0,)])[0][0] in cast}
        self._install(self.copies)
        self._exchange_state(self.shards, self.shard, self.device)
        # A step may refer to the model or to its layers, which are where they belong by now.
        place([self.module, *self.state.step_modules()], [], self.device, self.formats)

    def _sort(self, parameters: list[Any]) -> tuple[set[Any], list[Any]]:
        """The parameters that FSDP2 cannot shard, and those that are tied across its units."""
        sizes: Counter[torch.dtype] = Counter()
        for parameter in parameters:
            sizes[parameter.dtype] += parameter.numel() * parameter.is_floating_point()
        usual = max(sizes, key=sizes.__getitem__, default=None)
        cast = set(cast_layers(self.module, self.formats))
        kept = {
            p
            for p in parameters
            if not (p.ndim and p.numel() and p.is_floating_point() and p.dtype == usual and self.slots[p][0][0] in cast)
            or _torch.gradient_hooks(p)[0]
        }
        units, homes = set(self.units.values()), {parameter: set[nn.Module]() for parameter in parameters}

        def visit(module: nn.Module, unit: nn.Module) -> None:
            for parameter in module.parameters(recurse=False):
                homes[parameter].add(unit)
            for child in module.children():
                visit(child, child if child in units else unit)

        visit(self.module, self.module)
        return kept, [parameter for parameter in parameters if len(homes[parameter]) > 1 and parameter not in kept]

    def _install(self, parameters: Mapping[Tensor, Tensor]) -> None:
        for original, parameter in parameters.items():
            for layer, name in self.slots.get(original, ()):
                setattr(layer, name, parameter)

    def _exchange_state(
        self, successors: Mapping[Tensor, Tensor], convert: Callable[[Tensor, Tensor], Tensor], device: torch.device
    ) -> None:
        """Points the optimizers at other parameters, and converts their state and the average to match."""
        for optimizer in self.state.optimizers.values():
            for group in optimizer.param_groups:
                for index, old in enumerate(group["params"]):
                    group["params"][index] = new = successors.get(old, old)
                    if old not in optimizer.state:
                        continue
                    optimizer.state[new] = state = optimizer.state.pop(old)
                    for name, value in state.items():
                        if isinstance(value, DTensor) or (isinstance(value, Tensor) and name != "step"):
                            fits = isinstance(value, DTensor) or (value.ndim and value.shape == new.shape)
                            state[name] = convert(value, new) if fits else value.to(device)
        if average := self.state.config.average:
            named = self.state.model.parameters()
            for name, value in average.averages.items():
                # What only an optimizer holds has no name in the model, and is never sharded.
                average.averages[name] = convert(value, named.get(name, self._copy_of_nothing()))

    def _copy_of_nothing(self) -> Tensor:
        return DTensor.from_local(torch.empty(0, device=self.device), self.lockstep.mesh, [Replicate()])

    # State

    def _rows(self, full: Tensor) -> Tensor:
        rows = -(-len(full) // self.world.size)
        return full[self.world.rank * rows :][:rows]

    def shard(self, full: Tensor, like: Tensor) -> Tensor:
        if isinstance(full, DTensor) or not isinstance(like, DTensor):
            return full
        local = (self._rows(full) if _is_divided(like) else full).detach()
        local = local.to(self.device, copy=True, memory_format=torch.contiguous_format)
        stride = torch.empty(full.shape, device="meta").stride()
        return DTensor.from_local(local, like.device_mesh, like.placements, shape=full.shape, stride=stride)

    def full(self, tensor: Tensor) -> Tensor:
        """On the CPU, since the device may have no room for all of them."""
        if not isinstance(tensor, DTensor):
            return tensor
        value: Any = tensor.detach()
        return (self.world.all_gather(local_tensor(value)) if _is_divided(value) else value.full_tensor()).cpu()

    def unshard_model(self) -> None:
        if not self.shards:
            return
        failed = sys.exc_info()[1] not in (None, self.outer_error) and self.world.size > 1
        shards, self.shards, self.copies = self.shards, {}, {}
        self._install(shards)
        self.lockstep.remove()
        if not (self._all_have_failed() if failed else any(self.world.all_gather_object(self.state.needed_afterwards))):
            return

        def collect(value: Any, _: Tensor | None = None) -> Tensor:
            # After a failure the world may be broken. The process group is not: it is used only after a meeting.
            full = value.full_tensor().detach() if failed and isinstance(value, DTensor) else self.full(value)
            return full.to(self.home, copy=True) if self.state.needed_afterwards else torch.empty(0)

        for original, shard in shards.items():
            original.grad, original.data = None, collect(shard)
            original.requires_grad_(shard.requires_grad)
        self._install({original: original for original in shards})
        self._exchange_state({shard: original for original, shard in shards.items()}, collect, self.home)
        place([self.module], [], self.home, self.formats)

    def _all_have_failed(self) -> bool:
        """Whether all ranks come here soon. They get the same answer, since the first to know decides."""
        store = dist.PrefixStore(f"abreast/fsdp/{self.serial}", _torch.default_store())
        deadline = time.monotonic() + PATIENCE
        try:
            arrived = store.add("arrived", 1)
            while arrived < self.world.size and time.monotonic() < deadline:
                time.sleep(0.01)
                arrived = store.add("arrived", 0)
            return store.compare_set("verdict", "", "all" if arrived == self.world.size else "some") == b"all"
        except RuntimeError:  # the store has gone with its rank
            return False

    # One pass over a batch

    def prepare(self, parameters: list[Tensor]) -> None:
        if self.open:  # the last piece ended in an error
            self._rest()
        self.lockstep.wanted = {parameter for parameter in parameters if parameter.requires_grad}
        self.lockstep.used, self.sums = set(), {}

    def forward(self, step: Callable[[], Any]) -> Any:
        if self.open and not torch.is_grad_enabled():
            self._rest()
        if not self.open:  # the function of a BatchLoss runs between a piece's forward and backward passes
            self.open = True
            for original, copy in self.copies.items():
                half = self.formats.working if original in self.halved else None
                original.grad, original.data = None, local_tensor(copy.detach()).to(half or copy.dtype)
                original.requires_grad_(copy.requires_grad)
            self._install({original: original for original in self.copies})
        try:
            result = self.lockstep.forward(step)
        except RuntimeError as error:
            if "DTensor" in str(error):
                raise SetupError(f"{OUTSIDE} PyTorch said: {error}") from error
            raise
        if isinstance(getattr(result, "loss", result), DTensor):
            raise SetupError(OUTSIDE)
        if not torch.is_grad_enabled():
            self.lockstep.serve()
            self._rest()
        elif self.world.size > 1:
            self.lockstep.finish_forward()
        return result

    def backward(self, piece: PieceLoss) -> Iterator[Tensor | None]:
        loss, anchor = piece.loss, piece.anchor
        if piece.contributes and loss is not None:
            with self.lockstep.backward(adding=True):
                yield loss if anchor is None else loss + anchor
        elif anchor is not None:
            # The step's own collectives come between FSDP2's, so this rank must walk the same graph as the others.
            with self.lockstep.backward(adding=not piece.filler):
                yield anchor if loss is None else _Severed.apply(loss) + anchor
        else:
            yield None
        self.lockstep.serve()
        for original, copy in self.copies.items():
            if original.grad is not None and not piece.filler and copy in self.lockstep.wanted:
                gradient = original.grad.detach().to_dense().to(copy.dtype)
                self.sums[copy] = self.sums[copy] + gradient if copy in self.sums else gradient
        self._rest()

    def _rest(self) -> None:
        self.lockstep.rest()
        for original in self.copies:
            original.grad = None
        self._install(self.copies)
        self.open = False

    def reduce(self, parameters: list[Tensor], totals: list[Number]) -> tuple[list[float], float]:
        """The shards have been summed piece by piece. What is left are the copies, the totals and the norm."""
        copies = [copy for copy in self.copies.values() if copy in self.lockstep.wanted]
        fulls = [
            self.sums[copy].contiguous() if copy in self.sums else torch.zeros_like(local_tensor(copy.detach()))
            for copy in copies
        ]
        norm = self.runtime.norm(
            [local_tensor(parameter.grad) for parameter in parameters if parameter.grad is not None]
        )
        usages = [float(parameter in self.lockstep.used or parameter in self.sums) for parameter in parameters]
        vector = self.runtime.stack([*totals, *usages, _square(norm, self.runtime.sum_dtype)])
        comm.sum_in_place(self.world, [*(full.view(-1) for full in fulls), vector], "gradient exchange")
        if fulls:
            vector[-1] += _square(self.runtime.norm(fulls), self.runtime.sum_dtype)
        *sums, square = self.runtime.fetch(vector)
        for copy, full in zip(copies, fulls, strict=True):
            copy.grad = DTensor.from_local(full, self.lockstep.mesh, [Replicate()])
        for parameter, used in zip(parameters, sums[len(totals) :], strict=True):
            if not used:
                parameter.grad = None
        self.sums = {}
        self._wrap_scalar_states()
        return sums[: len(totals)], math.sqrt(square)

    def _wrap_scalar_states(self) -> None:
        """A scalar parameter's optimizer state is loaded as a plain tensor, since it looks like a counter."""
        for optimizer in self.state.optimizers.values():
            for copy in (copy for copy in self.copies.values() if copy.ndim == 0):
                for name, value in optimizer.state.get(copy, {}).items():
                    if type(value) is Tensor and name not in COUNTERS:
                        optimizer.state[copy][name] = self.shard(value, copy)


class _Severed(torch.autograd.Function):
    """Backward visits the graph behind this, but with no gradient: even zeros would become NaN there."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor) -> Tensor:
        return torch.zeros_like(loss)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:  # type: ignore[override]
        return None


def _is_divided(tensor: Any) -> bool:
    return tensor.placements == (Shard(0),)


def _square(number: Number, dtype: torch.dtype) -> Number:
    return number.to(dtype).square() if isinstance(number, Tensor) else number * number
