"""Applies FSDP2 to a model, and keeps its collectives matched across the ranks.

FSDP2 assumes that all ranks run the same modules and produce gradients for the same parameters. Otherwise it hangs
or sums the wrong tensors. Here each all-gather and reduce-scatter is first announced to the other ranks, in an
exchange of one integer on the host. A rank with nothing left to compute (a filler, a discarded piece) joins whatever
is announced, and contributes zeros. Two different announcements are an error on every rank.

With `static_graph`, the announcements of two equal pieces stand in for those of all later ones.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from abreast import _torch, tree
from abreast.comm import World
from abreast.comm.calls import Signature, by_rank, digest_of
from abreast.errors import CollectiveError, SetupError
from abreast.placement import swap_in

# A rank announces GATHER or REDUCE during its piece. Afterwards it is DONE, or has gradients PENDING reduction.
DONE, GATHER, REDUCE, PENDING = range(4)
ANNOUNCEMENT: Signature = ('the next sharded module under "fsdp"', (), ())
DOING = {GATHER: "is about to run", REDUCE: "has the gradients of", PENDING: "has the gradients of"}
CALLED_OUTSIDE = (
    'Under "fsdp" the model runs only inside a step, since each rank has just a part of its weights. From a callback, '
    "call `run.engine.predict([batch], lambda model, batch: model.generate(**batch))` on all ranks, or the same with "
    "any other function of the model."
)
Request = tuple[int, int] | None
"""An action and a unit that all ranks carry out next. None says that all are done."""


class Options(NamedTuple):
    """Those of `FSDP`."""

    reshard_after_forward: bool
    replicas: int
    offload: bool
    static_graph: bool


class Lockstep:
    """Runs one piece at a time on a sharded model: `forward`, then `backward` if needed, then `serve` on all ranks."""

    def __init__(
        self, model: nn.Module, units: Mapping[str, nn.Module], world: World, mesh: DeviceMesh, options: Options
    ) -> None:
        """`units` are the modules that are gathered one at a time, by name, each after those inside it."""
        self.world, self.mesh, self.options = world, mesh, options
        # Checked on an empty module, so that a refusal leaves the user's model unchanged.
        _torch.require("fsdp", FSDPState=_torch.fsdp_state(fully_shard(nn.Module(), mesh=self.mesh)))
        self.outer = _Wrapper(model)
        """Owns the parameters that are in no other unit. It runs the step, so they are unsharded throughout."""
        self.root = _Wrapper(self.outer)
        """FSDP2's root. It has no parameters, so a pass through it alone does not communicate."""
        self.units = [_Unit(repr(name), module) for name, module in units.items()]
        self.units.append(_Unit("the rest of the model", self.outer))
        self.wanted: Collection[Tensor] = ()
        """The sharded parameters whose gradients are reduced. It is the same on all ranks."""
        self.used: set[Tensor] = set()
        """Those of them to which this rank has contributed a gradient."""
        self.in_forward = self.in_backward = self.adding = self.serving = False
        self.paths: dict[frozenset[Tensor], StaticPath] = {}
        self.path: StaticPath | None = None
        """With `static_graph`, that of the running piece."""
        self.original_classes: dict[nn.Module, type] = {}
        self.own_keys: list[tuple[dict, set]] = []
        self.added_keys: list[tuple[dict, set]] | None = None

    # Set-up

    def note_traces(self) -> None:
        """`remove` takes back what the modules get from now until `end_traces`."""
        self.original_classes = {module: type(module) for module in self.outer.model.modules()}
        self.own_keys = [
            (each, set(each)) for module in self.original_classes for each in _attributes_and_hooks(module)
        ]

    def shard(self, kept: set[Any], tied: Iterable[Any], half: torch.dtype | None) -> None:
        """Shards the parameters on the meta device, but for those `kept`. The shards have no values yet.

        The `tied` ones are in several units, so `outer` owns them.
        """
        device, reshard = self.world.device, self.options.reshard_after_forward
        offload = CPUOffloadPolicy() if self.options.offload and device.type != "cpu" else OffloadPolicy()
        self.outer.tied = nn.ParameterList(tied)
        policy = MixedPrecisionPolicy(half, half and torch.float32, cast_forward_inputs=False)
        sharded: set[Tensor] = set()
        for index, unit in enumerate(self.units):
            module, inner = unit.module, unit.module is not self.outer
            ignored = kept | set(self.outer.tied) if inner else kept
            for parameter in module.parameters():
                if parameter.is_meta and parameter not in ignored:
                    swap_in(parameter, torch.empty_like(parameter, device=device))
            # The order of the hooks is: _add_probe, FSDP2's, _pre_forward, forward, _clone_views, FSDP2's.
            module.register_forward_pre_hook(functools.partial(self._pre_forward, index), prepend=True)
            module.register_forward_hook(_clone_views)
            options = {"reshard_after_forward": reshard and inner, "mp_policy": policy, "offload_policy": offload}
            fully_shard(module, mesh=self.mesh, ignored_params=ignored, **options)  # type: ignore[call-overload]
            module.register_forward_pre_hook(functools.partial(self._add_probe, index), prepend=True)
            module.set_gradient_divide_factor(1.0)  # pieces are weighted already
            module.set_force_sum_reduction_for_comms(True)
            module.set_custom_all_gather(_AllGather(functools.partial(self._announce_gather, index)))
            unit.shards = {n: p for n, p in module.named_parameters() if p not in ignored and p not in sharded}
            unit.dtypes = [shard.dtype for shard in unit.shards.values()]
            sharded.update(unit.shards.values())
        fully_shard(self.root, mesh=self.mesh, ignored_params=kept)
        self.root(lambda: None)  # FSDP2 completes its set-up in the first forward pass
        rest = set(self.units[-1].shards.values())
        for layer in self.original_classes:
            if not (rest.isdisjoint(layer.parameters(recurse=False)) or isinstance(layer, torch.jit.ScriptModule)):
                layer.register_forward_pre_hook(self._refuse_outside, prepend=True)

    def end_traces(self) -> None:
        self.added_keys = self._new_keys()

    def _new_keys(self) -> list[tuple[dict, set]]:
        return [(table, table.keys() - keys) for table, keys in self.own_keys]

    def remove(self) -> None:
        """Removes the classes, attributes and hooks that sharding gave the modules."""
        for module, original in self.original_classes.items():
            if type(module) is not original:
                module.__class__ = original
                _torch.unregister_fsdp_module(module)
        for table, keys in self._new_keys() if self.added_keys is None else self.added_keys:
            for key in keys:
                table.pop(key, None)
        self.original_classes, self.added_keys = {}, []

    # One piece

    def want(self, parameters: set[Tensor]) -> None:
        """Called before a batch."""
        for unit in self.units if parameters != self.wanted else ():
            if len(dtypes := {str(each.dtype) for each in unit.shards.values() if each.requires_grad}) > 1:
                raise SetupError(
                    f"Unfreezing has left weights of {' and '.join(sorted(dtypes))} to train in {unit.name}, and FSDP2 "
                    'needs one dtype. Build the model in one, or use the precision "bf16-master".'
                )
        self.wanted, self.used = parameters, set()

    def forward(self, work: Callable[[], Any]) -> Any:
        """Returns `work()`, which may use the model."""
        if self.options.static_graph and self.path is None and torch.is_grad_enabled():
            self.path = self.paths.setdefault(frozenset(self.wanted), StaticPath())
            self.path.start()
        _torch.defer_fsdp_final_callback(self.root, True)
        self.adding = False
        results: list[Any] = []  # not returned through the wrappers, where FSDP2 would put hooks on it
        self.in_forward = True
        try:
            self.root(lambda: self.outer(lambda: results.append(work())))
        finally:
            self.in_forward = False
        return results[0]

    def finish_forward(self) -> None:
        """Joins the gathers of ranks that are still in their forward pass, so that other collectives may follow."""
        self._serve({})

    @contextmanager
    def backward(self, adding: bool) -> Iterator[None]:
        """The context of the backward pass. Unless `adding`, this rank contributes zeros in place of its gradients."""
        self.in_backward, self.adding = True, adding
        try:
            yield
        finally:
            self.in_backward = False

    def serve(self) -> None:
        """Joins the other ranks' collectives until all have finished, and reduces the gradients that are left.

        Gradients are left in a unit whose inputs need none, such as `outer`, or that was recomputed twice.
        """
        pending = {i: gradients for i, unit in enumerate(self.units) if (gradients := self._take_gradients(unit))}
        path = self.path
        self.rest()
        self.path = path
        self._serve(pending)
        if path:
            path.finish()

    def _serve(self, pending: dict[int, dict[Tensor, Tensor]]) -> None:
        self.serving = True
        try:
            while request := self._announce(PENDING if pending else DONE, min(pending, default=0)):
                collective, index = request
                unit = self.units[index]
                if collective == GATHER:
                    unit.unshard()
                    unit.module.reshard()
                else:
                    self._set_gradients(unit, pending.pop(index, {}))
                    self._run_final_callback()
        finally:
            self.serving = False

    def rest(self) -> None:
        """Drops unreduced gradients and reshards every module, without communicating."""
        self.path = None
        for unit in self.units:
            for parameter in unit.unsharded.values():
                parameter.grad = None
        self._run_final_callback()
        for unit in self.units:  # the callback skips a unit that was recomputed after its reduction
            unit.module.reshard()

    def _run_final_callback(self) -> None:
        """Has FSDP2 reduce every gradient that is set and reset its state, as it does when a backward pass ends."""
        _torch.defer_fsdp_final_callback(self.root, False)
        with torch.inference_mode(False), torch.enable_grad():
            self.root(lambda: torch.zeros((), device="cpu", requires_grad=True)).backward()

    # Hooks

    def _refuse_outside(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not (self.in_forward or self.in_backward):
            raise SetupError(CALLED_OUTSIDE)

    @torch.compiler.disable
    def _add_probe(self, index: int, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Adds an empty input, by which `_pre_forward` finds the autograd node that reduces the unit's gradients.

        FSDP2 has no hook before a reduction. But it passes all inputs that require a gradient through one autograd
        function, and reduces in that function's backward. The probe comes out with that node as its `grad_fn`.
        """
        self._refuse_outside(module, args)
        if self.units[index].has_new_dtypes():  # a frozen weight has got a master, which only `unshard` notes
            self.units[index].unshard()
        return (torch.empty(0, device=self.world.device, requires_grad=True), *args)

    @torch.compiler.disable
    def _pre_forward(self, index: int, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        # torch 2.9 does not unshard a module that it recomputes. The call also notes the dtypes of unfrozen parameters.
        self.units[index].unshard()
        if (node := args[0].grad_fn) is not None:
            node.register_prehook(lambda _: self._pre_reduce(index))
        return args[1:]

    def _pre_reduce(self, index: int) -> None:
        unit = self.units[index]
        if not self.in_backward:
            raise SetupError(
                f"The step differentiates through the sharded module {unit.name}, which FSDP2 cannot do "
                'twice. Leave that module out of FSDP(modules=...), or use "ddp".'
            )
        if any(shard in self.wanted for shard in unit.unsharded):
            self._announce(REDUCE, index)
        self._set_gradients(unit, self._take_gradients(unit))

    # Gradients

    def _take_gradients(self, unit: _Unit) -> dict[Tensor, Tensor]:
        """Clears a unit's unsharded gradients, and returns those that this rank contributes, by sharded parameter."""
        gradients = {}
        for shard, parameter in unit.unsharded.items():
            if self.adding and parameter.grad is not None and shard in self.wanted:
                gradients[shard] = parameter.grad.to_dense() if parameter.grad.is_sparse else parameter.grad
            parameter.grad = None
        self.used.update(gradients)
        return gradients

    def _set_gradients(self, unit: _Unit, gradients: dict[Tensor, Tensor]) -> None:
        """Gives every wanted parameter its gradient or else zeros, so that all ranks reduce the same tensors."""
        for shard, parameter in unit.unsharded.items():
            if shard in self.wanted:
                # Since torch 2.16 FSDP2 gives half weights a float32 `grad_dtype`, except during their backward pass.
                dtype = getattr(parameter, "grad_dtype", None) or parameter.dtype
                if shard in gradients:
                    parameter.grad = gradients.pop(shard).to(dtype)
                else:
                    parameter.grad = torch.zeros_like(parameter, dtype=dtype)

    # Announcements

    def _announce_gather(self, index: int) -> None:
        if not self.serving:
            self._announce(GATHER, index)

    def _announce(self, action: int, index: int) -> Request:
        """Says what this rank does next, with which unit, and returns what all do."""
        if self.path is None:
            return self._exchange(action, index)
        if self.path.known is None:
            self.path.seen.append(request := self._exchange(action, index))
            return request
        request = next(self.path.left, None)
        if request != (action, index) and (action in (GATHER, REDUCE) or (action == PENDING and request is None)):
            raise SetupError(
                f"FSDP(static_graph=True) needs every piece to take the path of the first ones, but this one "
                f"{DOING[action]} {self.units[index].name} where they did not. Leave static_graph out."
            )
        return request

    def _exchange(self, action: int, index: int) -> Request:
        channel = self.world.channel  # directly, since this is not one of the step's own collectives
        codes = channel.call(ANNOUNCEMENT, channel.transport.meet, digest_of(ANNOUNCEMENT), 4 * index + action)
        requests = [(code % 4, code // 4) for code in codes]
        running = {rank: request for rank, request in enumerate(requests) if request[0] in (GATHER, REDUCE)}
        if len(set(running.values())) > 1:
            table = by_rank({rank: f"{DOING[what]} {self.units[i].name}" for rank, (what, i) in running.items()})
            raise CollectiveError(
                f"The ranks take different paths through sharded modules:\n{table}\nAll must run the same ones in "
                'the same order. Choose modules that hold the whole branch with FSDP(modules=...), or use "ddp".'
            )
        # Pending gradients come last, since a rank that is still in its piece cannot join their reduction.
        return min((request for request in requests if request[0] != DONE), default=None)


class StaticPath:
    """What the ranks did in a piece. Once two pieces in a row were alike, each rank knows what comes next."""

    def __init__(self) -> None:
        self.known: list[Request] | None = None
        self.before: list[Request] = []

    def start(self) -> None:
        self.seen: list[Request] = []
        self.left = iter(self.known or ())

    def finish(self) -> None:
        if self.seen == self.before and any(request and request[0] != GATHER for request in self.seen):
            self.known = self.seen
        self.before = self.seen


class _Unit:
    """A module whose parameters FSDP2 gathers and reduces together."""

    def __init__(self, name: str, module: Any) -> None:
        self.name, self.module = name, module
        self.shards: dict[str, Tensor] = {}
        """The sharded parameters by name, without those of nested units."""
        self.dtypes: list[torch.dtype] = []
        self.unsharded: dict[Tensor, Tensor] = {}
        """For each of them, the parameter that autograd sees. FSDP2 keeps it, and only frees its storage."""

    def has_new_dtypes(self) -> bool:
        before, self.dtypes = self.dtypes, [shard.dtype for shard in self.shards.values()]
        return before != self.dtypes

    def unshard(self) -> None:
        self.module.unshard()
        self.unsharded = {shard: self.module.get_parameter(name) for name, shard in self.shards.items()}


class _Wrapper(nn.Module):
    """Runs a function as its forward pass, so that FSDP2's hooks run around that function."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Tensor | None]) -> Tensor | None:
        return work()


class _AllGather:
    """An all-gather for `set_custom_all_gather` that calls `announce` first."""

    def __init__(self, announce: Callable[[], None]) -> None:
        self.announce = announce

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> Any:
        self.announce()
        all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its name in torch 2.9
        return all_gather(output_tensor, input_tensor, group=group, async_op=async_op)


def _attributes_and_hooks(module: nn.Module) -> list[dict]:
    hooks = [value for name, value in vars(module).items() if "_hooks" in name and isinstance(value, dict)]
    return [vars(module), *hooks]


def _clone_views(module: nn.Module, args: Any, output: Any) -> Any:
    """An in-place operation on a view would drop the hook by which FSDP2 gathers for the backward pass."""
    if any(tensor.requires_grad and _torch.is_view(tensor) for tensor in tree.tensors(output)):
        return tree.map_tensors(lambda tensor: tensor.clone() if _torch.is_view(tensor) else tensor, output)
    return None
