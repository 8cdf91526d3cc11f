"""A rank's model under "fsdp". Between steps every parameter, gradient and optimizer state is a DTensor."""

from __future__ import annotations

import itertools
import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.optim import Optimizer

from abreast import comm
from abreast.comm import World
from abreast.errors import SetupError
from abreast.optim.clipping import EPSILON, Clip, ClipNorm
from abreast.optim.gradients import multiply, parameters_of, total_norm
from abreast.precision import cast_layers
from abreast.strategies import meta
from abreast.strategies.base import Finished, Job, Number, Replica
from abreast.strategies.lockstep import Lockstep
from abreast.strategies.placing import modules_used_by, place

PATIENCE = 1.0
"""How many seconds a rank that has failed waits to learn whether all have."""
OUTSIDE = (
    "The step uses a parameter of a sharded module outside that module's forward pass, where only a part of it is "
    "here. Call the module itself, or leave it out of FSDP(modules=...); with modules=[] all is whole during a step."
)
COUNTERS = ("step", "mu_product", "eta", "mu")
"""The states of torch's optimizers that are one number, whatever the parameter's shape."""
_serial = itertools.count()


class ShardedReplica(Replica):
    def __init__(
        self, job: Job, world: World, units: Mapping[str, nn.Module], reshard: bool, init: meta.Init | None
    ) -> None:
        super().__init__(job, world)
        self.module, self.units, self.reshard, self.init = job.model.module, units, reshard, init
        self.lockstep = Lockstep(self.module, units, world)
        self.shards: dict[Tensor, Tensor] = {}
        """For each of the user's parameters, the DTensor that stands in for it."""
        self.copies: dict[Tensor, Tensor] = {}
        """The same for those that FSDP2 cannot shard. Each rank has all of them, and the step sees the user's own."""
        self.sums: dict[Tensor, Tensor] = {}
        """This rank's gradients of the copies."""
        self.open = False
        self.serial, self.outer_error = next(_serial), sys.exc_info()[1]

    # Set-up

    def place(self) -> None:
        """Only casts. The model may be too large for the device until it is sharded."""
        first = next(self.module.parameters(), None)
        self.home = torch.device("cpu") if first is None or first.is_meta else first.device
        place([self.module], self.job.optimizers.values(), None, self.job.formats)

    def shard(self, seed: int) -> None:
        self.slots = meta.slots_of(self.module)
        parameters = list(self.module.parameters())
        kept, tied = self._sort(parameters)
        values = {}
        for tensor, value in meta.first_values(self.module, list(self.units.values()), self.init, seed):
            sharded = isinstance(tensor, nn.Parameter) and tensor not in kept
            values[tensor] = self._rows(value).to(self.device, copy=True) if sharded else value
        for tensor in list(values):
            sharded = isinstance(tensor, nn.Parameter) and tensor not in kept
            meta.leave_meta(tensor, torch.empty_like(tensor, device="cpu") if sharded else values.pop(tensor))
        for parameter in parameters:
            parameter.grad, parameter.data = None, parameter.data.contiguous()
        self.lockstep.shard(kept, tied, self.reshard, self.job.formats.working)
        for parameter in parameters:
            if parameter not in kept:
                self.shards[parameter] = shard = getattr(*self.slots[parameter][0])
                parameter.data = parameter.new_empty(0)
                if parameter in values:
                    _local(shard.detach()).copy_(values.pop(parameter))
        outsiders = [p for optimizer in self.job.optimizers.values() for p in parameters_of(optimizer)]
        for original in (*parameters, *outsiders):
            if original not in self.shards:
                original.grad, original.data = None, original.data.to(self.device)
                copy = DTensor.from_local(original.data, self.lockstep.mesh, [Replicate()])
                self.shards[original] = self.copies[original] = nn.Parameter(copy, original.requires_grad)
        cast = set(cast_layers(self.module, self.job.formats))
        self.halved = {p for p in self.copies if p.is_floating_point() and self.slots.get(p, [(0,)])[0][0] in cast}
        self._install(self.copies)
        self._exchange_state(self.shards, self.part, self.device)
        self.replicated = False
        # A step may refer to the model or to its layers, which are where they belong by now.
        steps_modules = [module for step in self.job.steps for module in modules_used_by(step)]
        place([self.module, *steps_modules], [], self.device, self.job.formats)

    def _sort(self, parameters: list[Any]) -> tuple[set[Any], list[Any]]:
        """The parameters that FSDP2 cannot shard, and those that are tied across its units."""
        sizes: Counter[torch.dtype] = Counter()
        for parameter in parameters:
            sizes[parameter.dtype] += parameter.numel() * parameter.is_floating_point()
        usual = max(sizes, key=sizes.__getitem__, default=None)
        cast = set(cast_layers(self.module, self.job.formats))
        kept = {
            p
            for p in parameters
            if not (p.ndim and p.numel() and p.is_floating_point() and p.dtype == usual and self.slots[p][0][0] in cast)
            or p._backward_hooks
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
        for optimizer in self.job.optimizers.values():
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
        if average := self.job.average:
            named = self.job.model.parameters()
            for name, value in average._averages.items():
                # What only an optimizer holds has no name in the model, and is never sharded.
                average._averages[name] = convert(value, named.get(name, self._copy_of_nothing()))

    def _copy_of_nothing(self) -> Tensor:
        return DTensor.from_local(torch.empty(0, device=self.device), self.lockstep.mesh, [Replicate()])

    # State

    def _rows(self, whole: Tensor) -> Tensor:
        rows = -(-len(whole) // self.world.size)
        return whole[self.world.rank * rows :][:rows]

    def part(self, whole: Tensor, like: Tensor) -> Tensor:
        if isinstance(whole, DTensor) or not isinstance(like, DTensor):
            return whole
        local = (self._rows(whole) if _is_divided(like) else whole).detach()
        local = local.to(self.device, copy=True, memory_format=torch.contiguous_format)
        stride = torch.empty(whole.shape, device="meta").stride()
        return DTensor.from_local(local, like.device_mesh, like.placements, shape=whole.shape, stride=stride)

    def whole(self, tensor: Tensor) -> Tensor:
        """On the CPU, since the device may have no room for all of them."""
        if not isinstance(tensor, DTensor):
            return tensor
        value: Any = tensor.detach()
        return (self.world.all_gather(_local(value)) if _is_divided(value) else value.full_tensor()).cpu()

    def release(self) -> None:
        if self.replicated:
            return
        failed = sys.exc_info()[1] not in (None, self.outer_error) and self.world.size > 1
        self._install(self.shards)
        self.lockstep.remove()
        self.replicated = True
        if not (self._all_have_failed() if failed else any(self.world.all_gather_object(self.job.wanted))):
            return

        def collect(value: Any, _: Tensor | None = None) -> Tensor:
            # After a failure the world may be broken. The process group is not: it is used only after a meeting.
            whole = value.full_tensor().detach() if failed and isinstance(value, DTensor) else self.whole(value)
            return whole.to(self.home, copy=True) if self.job.wanted else torch.empty(0)

        for original, shard in self.shards.items():
            original.grad, original.data = None, collect(shard)
            original.requires_grad_(shard.requires_grad)
        self._install({original: original for original in self.shards})
        self._exchange_state({shard: original for original, shard in self.shards.items()}, collect, self.home)
        place([self.module], [], self.home, self.job.formats)
        self.shards, self.copies = {}, {}

    def _all_have_failed(self) -> bool:
        """Whether all ranks come here soon. They get the same answer, since the first to know decides."""
        store = dist.PrefixStore(f"abreast/fsdp/{self.serial}", dist.distributed_c10d._get_default_store())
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

    def begin(self, parameters: list[Tensor]) -> None:
        if not self.job.optimizers:
            self.world.warn(
                '"fsdp" has replaced the parameters with shards, so an optimizer that was built before the Engine '
                "would update nothing. Pass it to the Engine, or build it afterwards."
            )
        self.lockstep.wanted = {parameter for parameter in parameters if parameter.requires_grad}
        self.lockstep.used, self.sums = set(), {}

    def forward(self, step: Callable[..., Any], data: Any, last: bool) -> Any:
        if self.open:  # the last piece ended in an error
            self._rest()
        self.open = True
        for original, copy in self.copies.items():
            half = self.job.formats.working if original in self.halved else None
            original.grad, original.data = None, _local(copy.detach()).to(half or copy.dtype)
            original.requires_grad_(copy.requires_grad)
        self._install({original: original for original in self.copies})
        try:
            result = self.lockstep.forward(lambda: step(self.job.model.given, data))
        except RuntimeError as error:
            if "DTensor" in str(error):
                raise SetupError(f"{OUTSIDE} PyTorch said: {error}") from error
            raise
        if isinstance(getattr(result, "loss", result), DTensor):
            raise SetupError(OUTSIDE)
        if not torch.is_grad_enabled():
            self.lockstep.serve()
            self._rest()
        return result

    def backward(self, piece: Finished, run: Callable[[Tensor], object]) -> None:
        loss, anchor = piece.loss, piece.anchor
        if piece.counts and loss is not None:
            self.lockstep.backward(lambda: run(loss if anchor is None else loss + anchor), adding=True)
        elif anchor is not None:
            # The step's own collectives come between FSDP2's, so this rank must walk the same graph as the others.
            total = anchor if loss is None else _Severed.apply(loss) + anchor
            self.lockstep.backward(total.backward, adding=not piece.filler)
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

    def exchange(self, parameters: list[Tensor], totals: list[Number]) -> tuple[list[float], float]:
        """The shards have been summed piece by piece. What is left are the copies, the totals and the norm."""
        copies = [copy for copy in self.copies.values() if copy in self.lockstep.wanted]
        wholes = [
            self.sums[copy].contiguous() if copy in self.sums else torch.zeros_like(_local(copy.detach()))
            for copy in copies
        ]
        norm = self.norm([_local(parameter.grad) for parameter in parameters if parameter.grad is not None])
        claims = [float(parameter in self.lockstep.used or parameter in self.sums) for parameter in parameters]
        vector = self.vector([*totals, *claims, _square(norm, self.wide)])
        comm.sum_in_place(self.world, [*(whole.view(-1) for whole in wholes), vector], "gradient exchange")
        if wholes:
            vector[-1] += _square(self.norm(wholes), self.wide)
        *sums, square = self.fetch(vector)
        for copy, whole in zip(copies, wholes, strict=True):
            copy.grad = DTensor.from_local(whole, self.lockstep.mesh, [Replicate()])
        for parameter, claim in zip(parameters, sums[len(totals) :], strict=True):
            if not claim:
                parameter.grad = None
        self.sums = {}
        return sums[: len(totals)], math.sqrt(square)

    def multiply(self, parameters: list[Tensor], factor: float) -> None:
        multiply([_local(parameter.grad) for parameter in parameters if parameter.grad is not None], factor)

    def clip(self, clip: Clip, parameters: list[Tensor]) -> None:
        """DTensors do the right thing for any function, but for an infinity norm where a rank has no rows."""
        if type(clip) is not ClipNorm:
            clip(parameters)
            return
        gradients = [_local(parameter.grad) for parameter in parameters]
        own = [_local(p.grad) for p in parameters if self.world.is_main or _is_divided(p)]  # a copy counts once
        norms = self.world.all_gather(total_norm(own, clip.order).to(self.device, self.wide))
        multiply(gradients, (clip.limit / (total_norm([norms], clip.order) + EPSILON)).clamp(max=1.0))

    def apply(self, optimizer: Optimizer) -> None:
        for copy in self.copies.values():  # a scalar's state is loaded as it is, since it looks like a counter
            for name, value in optimizer.state.get(copy, {}).items() if copy.ndim == 0 else ():
                if type(value) is Tensor and name not in COUNTERS:
                    optimizer.state[copy][name] = self.part(value, copy)
        optimizer.step()


class _Severed(torch.autograd.Function):
    """Backward visits the graph behind this, but with no gradient: even zeros would become NaN there."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor) -> Tensor:
        return torch.zeros_like(loss)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:  # type: ignore[override]
        return None


def _local(tensor: Any) -> Tensor:
    return tensor._local_tensor


def _is_divided(tensor: Any) -> bool:
    return tensor.placements == (Shard(0),)


def _square(number: Number, dtype: torch.dtype) -> Number:
    return number.to(dtype).square() if isinstance(number, Tensor) else number * number
