"""A rank's model under "fsdp". Between steps every parameter, gradient and optimizer state is a DTensor."""

from __future__ import annotations

import itertools
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate

from abreast import _torch
from abreast._torch import local_tensor
from abreast.checkpoint.stored import TensorShards
from abreast.dtensors import filled_like, is_divided, is_first_copy, region_of
from abreast.errors import SetupError
from abreast.optim.gradients import parameters_of
from abreast.placement import CPU, like, place, set_value
from abreast.precision import cast_layers
from abreast.state import TrainState
from abreast.strategies import meta
from abreast.strategies.lockstep import Lockstep, Options
from abreast.strategies.mesh import Mesh
from abreast.strategies.on_disk import OnDisk
from abreast.strategies.pretrained import Values

if TYPE_CHECKING:
    from abreast.strategies.plans import Planned
    from abreast.strategies.tensor_parallel import TensorParallel

PATIENCE = 1.0
"""How many seconds a rank that has failed waits to learn whether all have."""
_serial = itertools.count()


class ShardedModel:
    def __init__(self, state: TrainState, mesh: Mesh, units: Mapping[str, nn.Module], options: Options) -> None:
        self.state, self.mesh, self.world, self.device = state, mesh, mesh.world, mesh.world.device
        self.module, self.formats, self.units = state.module, state.config.formats, units
        self.grid = mesh.with_replicas(options.replicas)
        axes = tuple(name for name in self.grid.mesh_dim_names or () if name != "model")
        self.lockstep = Lockstep(
            self.module, units, mesh.data, self.grid[axes] if mesh.model.size > 1 else self.grid, options
        )
        self.in_first_replica = mesh.data.rank < mesh.data.size // options.replicas
        self.parallel: TensorParallel | None = None
        first = next(self.module.parameters(), None)
        self.home = state.home = state.home if first is None or first.is_meta else first.device
        self.on_disk = OnDisk(state, mesh)
        self.shards: dict[Tensor, Tensor] = {}
        """For each of the user's parameters, the DTensor that stands in for it."""
        self.copies: dict[Tensor, Tensor] = {}
        """The same for those that FSDP2 cannot shard. Each rank has all of them, and the step sees the user's own."""
        self.unplanned: set[Tensor] = set()
        """Under tensor parallelism, the shards that all ranks of a row of the mesh have alike."""
        self.serial, self.outer_error = next(_serial), sys.exc_info()[1]

    # Set-up

    def shard_model(self, plan: Mapping[nn.Module, Planned], values: Callable[[], Values]) -> None:
        """`values` gives those of the tensors that have none. No more than one unit is ever whole."""
        self.slots = meta.slots_of(self.module)
        parameters: list[Tensor] = list(self.module.parameters())
        kept, tied = self._sort(parameters, plan)
        originals, read = {parameter: parameter for parameter in parameters}, dict[Tensor, TensorShards]()
        try:
            self.shards = self._empty_shards([each for each in parameters if each not in kept], kept, tied, plan)
            self.install(originals)  # first values are made for the model as it was built
            others = dict(self._fill(values(), read))
        except BaseException:
            self.shards = {}
            self.install(originals)
            self.lockstep.remove()
            raise
        for tensor, value in others.items():
            set_value(tensor, value)
        self.install(self.shards)
        for original in self.shards:
            original.grad, original.data = None, original.new_empty(0)
        outsiders = [p for optimizer in self.state.optimizers.values() for p in parameters_of(optimizer)]
        for original in (*parameters, *outsiders):
            if original not in self.shards:
                original.grad, original.data = None, original.data.contiguous().to(self.device)
                copy = nn.Parameter(self.replicated(original.data), original.requires_grad)
                self.shards[original] = self.copies[original] = copy
        layers = set(cast_layers(self.module, self.formats))
        self.halved = {p for p in self.copies if p.is_floating_point() and self.slots.get(p, [(0,)])[0][0] in layers}
        self.install(self.copies)

        def convert(value: Tensor | TensorShards, parameter: Tensor) -> Tensor:
            shard = self.shard(value, parameter)
            read.update({shard: value} if isinstance(value, TensorShards) else {})
            return shard

        self._exchange_state(self.shards, convert, None)
        self.state.on_disk = {}
        if self.state.may_stay_on_disk:
            self.on_disk.note(read)
        # A step may refer to the model or to its layers, which are where they belong by now.
        place([self.module, *self.state.step_modules()], [], self.device, self.formats)

    def _empty_shards(
        self, parameters: list[Tensor], kept: set[Tensor], tied: list[Tensor], plan: Mapping[nn.Module, Planned]
    ) -> dict[Tensor, Tensor]:
        def installed() -> dict[Tensor, Tensor]:
            return {parameter: getattr(*self.slots[parameter][0]) for parameter in parameters}

        self.lockstep.note_traces()
        self.install({each: like(each, _on_meta(each)) for each in parameters})
        if plan:
            from abreast.strategies.tensor_parallel import TensorParallel

            self.parallel = TensorParallel(self.state.model, plan, self.world, self.grid["model"])
            self.parallel.apply()
            self.install(installed())
        stand_ins = installed()
        self.lockstep.shard(kept, [stand_ins[parameter] for parameter in tied], self.formats.working)
        if self.parallel:
            self.parallel.mark_outputs()
        self.lockstep.end_traces()
        shards: dict[Tensor, Any] = installed()
        if plan:
            self.unplanned = {
                each for each in shards.values() if not self._spans_row(each) or each.placements[-1].is_replicate()
            }
        return shards

    def _spans_row(self, tensor: Any) -> bool:
        return "model" in tensor.device_mesh.mesh_dim_names

    @torch.no_grad()
    def _fill(self, values: Values, read: dict[Tensor, TensorShards]) -> Iterator[tuple[Tensor, Tensor]]:
        """Gives the shards their values, and notes which were `read`. It yields those of tensors that stay whole."""
        waiting = dict(self.shards)
        for tensor, value in itertools.chain(values, ((each, each) for each in self.shards if each in waiting)):
            if tensor in waiting:
                shard = waiting.pop(tensor)
                local_tensor(shard).copy_(value[_region(shard)])
                read.update({shard: value} if isinstance(value, TensorShards) else {})
            else:
                yield tensor, value.full() if isinstance(value, TensorShards) else value

    def _sort(self, parameters: list[Tensor], plan: Mapping[nn.Module, Planned]) -> tuple[set[Tensor], list[Tensor]]:
        """The parameters that FSDP2 cannot shard, and those that are tied across its units."""
        layers, dtypes = set(cast_layers(self.module, self.formats)), self._sharded_dtypes(parameters, bool(plan))
        kept = {
            p
            for p in parameters
            if not (p.ndim and p.numel() and p.dtype in dtypes[p.requires_grad] and self.slots[p][0][0] in layers)
            or _torch.gradient_hooks(p)[0]
        }
        for layer, planned in plan.items():
            if not kept.isdisjoint(layer.parameters()):
                raise SetupError(
                    f"The plan cannot divide {planned.name!r}, since a weight of it has a gradient hook or another "
                    "dtype than most that are trained. Change that, or leave the layer out of the plan."
                )
        units, homes = set(self.units.values()), {parameter: set[nn.Module]() for parameter in parameters}

        def visit(module: nn.Module, unit: nn.Module) -> None:
            for parameter in module.parameters(recurse=False):
                homes[parameter].add(unit)
            for child in module.children():
                visit(child, child if child in units else unit)

        visit(self.module, self.module)
        return kept, [parameter for parameter in parameters if len(homes[parameter]) > 1 and parameter not in kept]

    def _sharded_dtypes(self, parameters: list[Tensor], planned: bool) -> dict[bool, set[torch.dtype]]:
        """Of frozen and of trained parameters. FSDP2 needs one dtype for all that it trains."""
        sizes, trained = Counter[torch.dtype](), Counter[torch.dtype]()
        for parameter in filter(Tensor.is_floating_point, parameters):
            sizes[parameter.dtype] += parameter.numel()
            trained[parameter.dtype] += parameter.numel() * parameter.requires_grad
        usual = {dtype for dtype, _ in sizes.most_common(1)}
        # While little is of another dtype, that stays whole. Any of the rest may then be unfrozen later.
        if not (planned or self.formats.working) and sum(sizes[dtype] for dtype in usual) >= 0.9 * sizes.total():
            return {False: usual, True: usual}
        return {False: set(sizes), True: {dtype for dtype, _ in trained.most_common(1)}}

    def install(self, parameters: Mapping[Tensor, Tensor]) -> None:
        for original, parameter in parameters.items():
            for layer, name in self.slots.get(original, ()):
                setattr(layer, name, parameter)

    def _exchange_state(
        self, successors: Mapping[Tensor, Tensor], convert: Callable[[Any, Tensor], Any], device: torch.device | None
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
                        if isinstance(value, (DTensor, TensorShards)):
                            state[name] = convert(value, new)
                        elif isinstance(value, Tensor) and name != "step":
                            fits = value.ndim and value.shape == new.shape
                            state[name] = convert(value, new) if fits else value.to(device or new.device)
        if average := self.state.config.average:
            named = self.state.named_parameters()
            for name, value in average.averages.items():  # a buffer's is whole on every rank
                whole = name not in named and isinstance(value, Tensor)
                average.averages[name] = value.to(device or self.device) if whole else convert(value, named[name])

    # State

    def replicated(self, full: Tensor) -> Tensor:
        return DTensor.from_local(full, self.lockstep.mesh, [Replicate()] * self.lockstep.mesh.ndim)

    def shard(self, full: Tensor | TensorShards, like: Tensor) -> Tensor:
        if isinstance(full, TensorShards) and not isinstance(like, DTensor):
            return full.full()
        if isinstance(full, Tensor) and (isinstance(full, DTensor) or not isinstance(like, DTensor)):
            return full
        if full.shape != like.shape:  # for `load_state_dict` to name
            return full.full() if isinstance(full, TensorShards) else full
        return filled_like(like, full[_region(like)])

    def full(self, tensor: Tensor) -> Tensor:
        """On the CPU, since the device may have no room for all of them."""
        if not isinstance(tensor, DTensor):
            return tensor
        local = local_tensor(tensor).detach()
        if not is_divided(tensor):
            return tensor.full_tensor().detach().cpu()
        if self.grid.ndim == 1 and tensor.placements[0].is_shard(0):
            return self.world.all_gather(local.to(self.device)).cpu()
        group, region = self.world if self._spans_row(tensor) else self.mesh.data, _region(tensor)
        values = group.all_gather(local.flatten()[: None if is_first_copy(tensor) else 0].to(self.device))
        full, start = torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU), 0
        for each in filter(None, group.all_gather_object(region if is_first_copy(tensor) else None)):
            part = full[each]
            part.copy_(values[start : start + part.numel()].view(part.shape))
            start += part.numel()
        return full

    def unshard_model(self) -> None:
        """Gives the model its own parameters back: whole, or on the meta device with their values on the disk."""
        if not self.shards:
            return
        state, failed = self.state, sys.exc_info()[1] not in (None, self.outer_error) and self.world.size > 1
        shards, self.shards, self.copies = self.shards, {}, {}
        self.install(shards)
        self.lockstep.remove()
        if failed and not (state.needed_after_failure and self._all_have_failed()):
            return
        # After a failure the world may be broken. The process group is not: it is used only after a meeting.
        gather = _gather_by_process_group if failed else self.world.all_gather_object
        needed, may_stay = zip(*gather((state.needed_afterwards, state.may_stay_on_disk)), strict=True)
        if not any(needed):
            return
        stored: dict[Tensor, TensorShards] = {}
        try:
            stored = self.on_disk.write(gather) if all(may_stay) and self.world.size > 1 else {}
        except OSError as error:
            self.world.warn(
                f"The sharded model could not be left on the disk, so it is gathered in memory: {error}. It needs "
                "room in a run_dir that all nodes share, or on one node in TMPDIR."
            )

        def collect(value: Any, _: Tensor | None = None) -> Any:
            if value in stored:
                return stored[value]
            full = _full_by_process_group(value) if failed and isinstance(value, DTensor) else self.full(value)
            return full.detach().to(self.home, copy=True) if state.needed_afterwards else torch.empty(0)

        state.on_disk = {name: stored[shard] for name, shard in state.model.parameters().items() if shard in stored}
        if stored:
            _torch.release_weak_references(self.module)
        for original, shard in shards.items():
            set_value(original, _on_meta(shard) if shard in stored else collect(shard))
            original.requires_grad_(shard.requires_grad)
        self.install({original: original for original in shards})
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


def _region(tensor: Tensor) -> tuple[slice, ...]:
    region = region_of(tensor)
    assert region is not None
    return region


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _gather_by_process_group(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _full_by_process_group(tensor: Tensor) -> Tensor:
    full = torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    for region, part in _gather_by_process_group((_region(tensor), local_tensor(tensor).detach().cpu().clone())):
        full[region] = part
    return full
