"""FSDP2 itself, kept in step across the ranks. All use of its private names goes through _torch.py.

FSDP2 assumes that all ranks run the same modules, forward and backward, and otherwise hangs or sums the wrong
tensors. Here ranks meet before each of its collectives and say which one they want. A rank that has nothing left to
compute (a filler, a discarded piece) wants none, and serves the others. Two different wishes are an error.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from abreast import _torch, tree
from abreast.comm import World
from abreast.comm.calls import Signature, by_rank, digest_of
from abreast.errors import CollectiveError, SetupError

DONE, GATHER, REDUCE = range(3)
MEETING: Signature = ('the next sharded module under "fsdp"', (), ())


class Caller(nn.Module):
    """Runs a function as its forward pass, so that FSDP2's hooks run around that function."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Tensor | None]) -> Tensor | None:
        return work()


class _AnnouncedGather:
    def __init__(self, announce: Callable[[], object]) -> None:
        self.announce, self.gather = announce, _torch.default_fsdp_all_gather()
        self.allocate = self.gather.allocate

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.announce()
        return self.gather(*args, **kwargs)


class Lockstep:
    def __init__(self, model: nn.Module, units: Mapping[str, nn.Module], world: World) -> None:
        self.world, self.outer = world, Caller(model)
        """The unit of whatever is in no other. It runs the step, so its parameters are whole for any use there."""
        self.root = Caller(self.outer)
        """FSDP2's root. It has no parameters, so a pass through it alone needs no collective."""
        self.mesh = DeviceMesh.from_group(dist.group.WORLD, world.device.type)  # type: ignore[arg-type]
        # On a module of our own, so that a refusal leaves the user's model as it was.
        trial: Any = nn.Module()
        trial.weight = nn.Parameter(torch.zeros(world.size, device=world.device))
        _torch.require("fsdp", FSDPState=_torch.fsdp_state(fully_shard(trial, mesh=self.mesh)))
        _torch.unregister_fsdp_module(trial)
        self.units: list[Any] = [*units.values(), self.outer]
        self.names = [*map(repr, units), "the rest of the model"]
        self.groups: dict[int, Any] = {}
        self.wanted: Collection[Tensor] = ()
        """The shards whose gradients this pass is after."""
        self.used: set[Tensor] = set()
        """Those of them to which this rank has added."""
        self.serving: tuple[int, int] | None = None
        self.in_step = self.in_backward = self.adding = False
        self.traces: list[tuple[nn.Module, type, set[str], list[tuple[dict, set]]]] = []

    # Set-up

    def shard(self, kept: set[Any], tied: Iterable[Any], reshard: bool, half: torch.dtype | None) -> None:
        """Shards all parameters but those `kept`. The `tied` ones are in several units, so `outer` takes them."""
        before = [(m, type(m), set(vars(m)), _hook_keys(m)) for m in self.outer.model.modules()]
        self.outer.tied = nn.ParameterList(tied)
        policy = MixedPrecisionPolicy(half, half and torch.float32, cast_forward_inputs=False)
        try:
            for index, unit in enumerate(self.units):
                inner = unit is not self.outer
                if inner:
                    unit.register_forward_hook(_without_views)
                ignored = kept | set(self.outer.tied) if inner else kept
                options = {"reshard_after_forward": reshard and inner, "ignored_params": ignored, "mp_policy": policy}
                fully_shard(unit, mesh=self.mesh, **options)  # type: ignore[call-overload]
                if group := _torch.fsdp_param_group(unit):
                    unit.set_gradient_divide_factor(1.0)  # pieces are weighted already
                    unit.set_force_sum_reduction_for_comms(True)
                    unit.set_custom_all_gather(_AnnouncedGather(functools.partial(self._announce, index, GATHER)))
                    group.post_backward = functools.partial(self._post_backward, index, group.post_backward)
                    unit.register_forward_pre_hook(_unshard)
                    self.groups[index] = group
            fully_shard(self.root, mesh=self.mesh)
            self.root(lambda: None)  # FSDP2 completes its set-up in the first forward pass
        finally:
            for module, kind, names, hooks in before:
                added = [(hooks_now, hooks_now.keys() - keys) for hooks_now, keys in hooks]
                self.traces.append((module, kind, vars(module).keys() - names, added))

    def remove(self) -> None:
        """Takes FSDP2's classes, attributes and hooks off the modules."""
        for module, kind, names, hooks in self.traces:
            if type(module) is not kind:
                module.__class__ = kind
                _torch.unregister_fsdp_module(module)
            for name in names:
                vars(module).pop(name, None)
            for holder, keys in hooks:
                for key in keys:
                    holder.pop(key, None)
        self.traces = []

    # One piece

    def forward(self, work: Callable[[], Any]) -> Any:
        # FSDP2 would finish when the first backward call ends, which may be one nested in a checkpoint.
        _torch.defer_fsdp_final_callback(self.root, True)
        results: list[Any] = []
        self.in_step = True
        try:
            self.root(lambda: self.outer(lambda: results.append(work())))
        finally:
            self.in_step = False
        return results[0]

    def backward(self, run: Callable[[], object], adding: bool) -> None:
        """Unless `adding`, this rank goes through the backward pass only for its collectives."""
        self.in_backward, self.adding = True, adding
        try:
            run()
            for group in self.groups.values():  # a module that is recomputed twice gets gradients after its reduction
                if _torch.fsdp_training_state(group) == "POST_BACKWARD":
                    _torch.reset_fsdp_training_state(group)
            self._finalize()
        finally:
            self.in_backward = False

    def serve(self) -> None:
        """Joins the other ranks' collectives until all are done with their pieces."""
        self.rest()
        while wish := self._meet(0, DONE):
            self.serving = index, kind = wish
            try:
                if kind == GATHER:
                    self.units[index].unshard()
                else:
                    self.groups[index].post_backward()
            finally:
                self.serving = None
            self.rest()

    def rest(self) -> None:
        """Reshards every unsharded module, without communicating."""
        for group in self.groups.values():
            _torch.reset_fsdp_training_state(group)
        self._finalize()

    def _finalize(self) -> None:
        """Runs FSDP2's end-of-backward callback, which reduces what is left and reshards.

        The callback relies on state that FSDP2 sets when it queues it, so it is reached by an empty backward pass.
        """
        _torch.defer_fsdp_final_callback(self.root, False)
        with torch.inference_mode(False), torch.enable_grad():
            self.root(lambda: torch.zeros((), device="cpu", requires_grad=True)).backward()

    def _post_backward(self, index: int, reduce: Callable[[], None], *_: Any) -> None:
        """Sees to it that all ranks reduce the same gradients, whichever each of them has."""
        if self.in_step:
            raise SetupError(
                f"The step differentiates through the sharded module {self.names[index]}, which FSDP2 cannot do "
                'twice. Leave that module out of FSDP(modules=...), or use "ddp".'
            )
        group = self.groups[index]
        pairs = [(p.sharded_param, p.unsharded_param) for p in group.fsdp_params if hasattr(p, "unsharded_param")]
        entered = _torch.fsdp_training_state(group) == "PRE_BACKWARD" or self.units[index] is self.outer
        own = self.in_backward and (entered or any(whole.grad is not None for _, whole in pairs))
        due = own or self.serving == (index, REDUCE)
        sending = False
        for shard, whole in pairs:
            if not (due and shard in self.wanted):
                whole.grad = None
                continue
            sending = True
            if own and self.adding and whole.grad is not None:
                self.used.add(shard)
                whole.grad = whole.grad.to_dense()
            else:
                # Since torch 2.16 FSDP2 gives half weights a float32 `grad_dtype`, except during their backward pass.
                dtype = getattr(whole, "grad_dtype", None) or whole.dtype
                whole.grad = torch.zeros(whole.shape, dtype=dtype, device=whole.device)
        if sending:
            self._announce(index, REDUCE)
        del pairs
        reduce()

    def _announce(self, index: int, kind: int) -> None:
        if self.serving is None:
            self._meet(index, kind)

    def _meet(self, index: int, kind: int) -> tuple[int, int] | None:
        """The unit and the collective that some rank wants. The step's tape must not see this call."""
        channel = self.world._channel
        numbers = channel.call(MEETING, channel.transport.meet, digest_of(MEETING), 3 * index + kind)
        wishes = {rank: divmod(number, 3) for rank, number in enumerate(numbers) if number}
        if len(set(wishes.values())) > 1:
            doing = {GATHER: "is about to run", REDUCE: "has the gradients of"}
            table = by_rank({rank: f"{doing[what]} {self.names[unit]}" for rank, (unit, what) in wishes.items()})
            raise CollectiveError(
                f"The ranks take different paths through sharded modules:\n{table}\nAll must run the same ones in "
                'the same order. Choose modules that hold the whole branch with FSDP(modules=...), or use "ddp".'
            )
        return next(iter(wishes.values()), None)


def _hook_keys(module: nn.Module) -> list[tuple[dict, set]]:
    return [(value, set(value)) for name, value in vars(module).items() if "_hooks" in name and isinstance(value, dict)]


def _unshard(module: Any, inputs: Any) -> None:
    """torch 2.9 omits this when it recomputes a module. It also has FSDP2 note the dtypes of thawed parameters."""
    module.unshard()


def _without_views(module: nn.Module, inputs: Any, output: Any) -> Any:
    """An in-place operation on a view would drop the hook by which FSDP2 gathers for the backward pass."""
    if any(tensor.requires_grad and _torch.is_view(tensor) for tensor in tree.tensors(output)):
        return tree.map_tensors(lambda tensor: tensor.clone() if _torch.is_view(tensor) else tensor, output)
    return None
