"""PyTorch's own DistributedDataParallel, for its options and its communication hooks.

A step runs on the plain model. Before the last backward pass of a batch, the wrapper is called on a stand-in that
depends on every parameter and adds nothing. That arms its reducer whichever parameters the piece uses, and lets a
rank with no piece join by running backward on the stand-in alone.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from abreast import _torch
from abreast.comm import World
from abreast.errors import SetupError, unknown_name
from abreast.model import unwrapped
from abreast.optim.gradients import gradients_of, multiply
from abreast.runtime import Number
from abreast.state import TrainState
from abreast.strategies.base import PieceLoss, refuse_meta
from abreast.strategies.ddp import DDP
from abreast.strategies.mesh import Mesh
from abreast.strategies.needs import Needs

_DECIDED = {
    ("device_ids", "output_device", "dim"): "Choose devices with the Trainer's `devices`",
    ("process_group", "device_mesh"): "Gradients are summed over the whole world",
    ("broadcast_buffers", "forward_sync_buffers"): "Buffers are merged after every step, whatever the strategy",
    ("mixed_precision",): "Use the Trainer's `precision`",
    ("delay_all_reduce_named_params", "param_to_hook_all_reduce"): "It would sum each piece apart",
    ("skip_all_reduce_unused_params",): "Ranks may use different parameters",
}


def _wrappers_in(roots: Sequence[nn.Module]) -> list[DistributedDataParallel]:
    layers = dict.fromkeys(layer for root in roots for layer in root.modules())
    return [layer for layer in layers if isinstance(layer, DistributedDataParallel)]


class _Touch(torch.autograd.Function):
    """A zero whose backward pass visits the parameters and gives them nothing."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        ctx.count = len(parameters)
        return torch.zeros((), device=parameters[0].device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:  # type: ignore[override]
        return (None,) * ctx.count


class Reducer:
    """A wrapper that exchanges gradients only when it is armed, and never buffers."""

    def __init__(self, wrapper: DistributedDataParallel, world: World) -> None:
        _torch.require("torch-ddp", DistributedDataParallel=wrapper)
        if wrapper.process_group.size() != world.size:
            raise SetupError(
                f"The DistributedDataParallel wrapper spans {wrapper.process_group.size()} processes, but the run has "
                f"{world.size}. Wrap the model in each process, with the default group, or pass the plain model."
            )
        if wrapper.mixed_precision is not None or _torch.delays_all_reduce(wrapper):
            raise SetupError(
                "A wrapper with mixed_precision or delay_all_reduce_named_params sums each piece apart. Leave them "
                "out, and use the Trainer's `precision`."
            )
        self.wrapper = wrapper
        self.parameters: list[Tensor] = _reduced_by(wrapper)
        self.shapes = [parameter.shape for parameter in self.parameters]
        self.primed = False
        self.found = wrapper.require_backward_grad_sync, wrapper.require_forward_param_sync
        wrapper.require_backward_grad_sync = wrapper.require_forward_param_sync = False

    def prime(self) -> None:
        """The wrapper lays its buckets out anew after one pass. Doing that now makes a resumed run round alike."""
        if not self.primed:
            self.primed = True
            for _ in range(2 if self.wrapper.static_graph else 1):  # a static graph spends one pass on counting
                self._call(lambda: 0 * sum(parameter.sum().real for parameter in self.parameters), True).backward()
            self._call(lambda: torch.zeros(()), False)
            for parameter in self.parameters:
                parameter.grad = None

    def arm(self) -> Tensor:
        """The next backward pass must include the result, and averages the gradients over the ranks."""
        return self._call(lambda: _Touch.apply(*self.parameters), True)

    def _call(self, function: Callable[[], Any], exchanging: bool) -> Tensor:
        wrapper, module = self.wrapper, self.wrapper.module
        frozen = [parameter.requires_grad_() for parameter in self.parameters if not parameter.requires_grad]
        wrapper.module, wrapper.require_backward_grad_sync = _StandIn(function), exchanging
        try:
            return DistributedDataParallel.forward(wrapper, None)
        finally:
            wrapper.module = module
            wrapper.require_backward_grad_sync = wrapper.require_forward_param_sync = False
            for parameter in frozen:
                parameter.requires_grad_(False)

    def release(self) -> None:
        self.wrapper.require_backward_grad_sync, self.wrapper.require_forward_param_sync = self.found


def _reduced_by(wrapper: DistributedDataParallel) -> list[Tensor]:
    """The parameters that were trainable when the wrapper was made. Its logger alone remembers how many."""
    parameters, count = _torch.reduced_parameters(wrapper)
    if len(parameters) != count:
        raise SetupError(
            "Layers were frozen or thawed after the model was wrapped in DistributedDataParallel, which cannot follow "
            "that. Wrap it afterwards, or pass the plain model."
        )
    return parameters


class _StandIn(nn.Module):
    def __init__(self, function: Callable[[], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, _: None) -> Tensor:
        return self.function()


class TorchDDP(DDP):
    """Exchanges gradients with torch.nn.parallel.DistributedDataParallel.

    What no wrapper covers, such as thawed layers or a loss's own parameters, is summed as under "ddp".

    Args:
        hook: A communication hook for the wrapper's `register_comm_hook`.
        hook_state: The hook's first argument.
        wrap: A function of a module that makes the wrapper, in each process.
        options: The wrapper's own keywords, in place of `wrap`.
    """

    def __init__(
        self,
        *,
        hook: Callable[..., Any] | None = None,
        hook_state: Any = None,
        wrap: Callable[[nn.Module], DistributedDataParallel] | None = None,
        **options: Any,
    ) -> None:
        reasons = {name: reason for names, reason in _DECIDED.items() for name in names}
        known = [name for name in inspect.signature(DistributedDataParallel).parameters if name != "module"]
        for name, value in options.items():
            if name not in known:
                raise unknown_name("option of DistributedDataParallel", name, [n for n in known if n not in reasons])
            if name in reasons and value not in (None, False):
                raise SetupError(f"TorchDDP does not take {name}. {reasons[name]}.")
        for name, function in (("hook", hook), ("wrap", wrap)):
            if function is not None and not callable(function):
                raise TypeError(f"`{name}` must be a function, not {function!r}.")
        if hook is None and hook_state is not None:
            raise SetupError("hook_state is the first argument of a hook. Pass `hook` too.")
        if wrap is not None and options:
            raise SetupError(f"`wrap` makes the wrapper, so {next(iter(options))} would be lost. Pass it there.")
        self.needs, self.bucket_mb = Needs("torch-ddp", process_group=True), None
        self._hook, self._hook_state, self._wrap, self._options = hook, hook_state, wrap, options

    def check(self, state: TrainState) -> None:
        _torch.require("torch-ddp")
        module, wrappers, formats = state.module, _wrappers_in(state.model.roots), state.config.formats
        refuse_meta(state)
        if wrappers and (self._hook or self._wrap or self._options):
            raise SetupError(
                "The model is wrapped in DistributedDataParallel already, so TorchDDP's arguments would be lost. Give "
                "them to that wrapper, or pass the plain model."
            )
        if formats.working:
            raise SetupError(
                'DistributedDataParallel cannot follow half copies of master weights. Use the precision "bf16" or '
                '"fp16", or the strategy "ddp".'
            )
        if wrappers and formats.stored and any(p.dtype != formats.stored for p in module.parameters()):
            raise SetupError("This precision casts the model, which its wrapper cannot follow. Pass the plain model.")
        if sparse := [name for name, layer in module.named_modules() if getattr(layer, "sparse", None) is True]:
            raise SetupError(
                f"The layer {sparse[0]!r} has sparse gradients, which DistributedDataParallel needs from every rank "
                'in every step. Use "ddp", or sparse=False.'
            )

    def setup(self, state: TrainState, mesh: Mesh) -> None:
        # First, since a wrapper that does not fit must be refused before its model is moved.
        self.reducers = [Reducer(wrapper, mesh.data) for wrapper in _wrappers_in(state.model.roots)]
        super().setup(state, mesh)
        self.overlaps, self.bucket_bytes, self.reuses_gradients = False, math.inf, True
        self.unwrapped = [unwrapped(root) for root in state.model.roots if not _wrappers_in([root])]
        self.covered: set[Tensor] = {parameter for reducer in self.reducers for parameter in reducer.parameters}
        self.due: list[Reducer] = []
        self.used: set[Tensor] = set()
        self.nests: bool | None = None
        """Whether the step's backward pass runs others inside it, so that a gradient can come after its bucket left."""

    def _make_reducer(self, module: nn.Module) -> Reducer:
        if self._wrap is None:
            wrapper = DistributedDataParallel(module, **{"init_sync": False, **self._options})
        elif not isinstance(wrapper := self._wrap(module), DistributedDataParallel):
            raise SetupError(f"`wrap` must return a DistributedDataParallel, not a {type(wrapper).__name__}.")
        reducer = Reducer(wrapper, self.group)
        if not set(module.parameters()).issuperset(reducer.parameters):
            raise SetupError("`wrap` must wrap the module that it is given, with its parameters, not a copy.")
        reducer.prime()
        if self._hook is not None:
            wrapper.register_comm_hook(self._hook_state, self._hook)
            name = getattr(self._hook, "__qualname__", "")
            if any(word in name.lower() for word in ("compress", "powersgd", "quantization")):
                self.mesh.world.warn(
                    f"The hook {name} compresses gradients, so the result depends on the process count, and any state "
                    "that the hook keeps is not in checkpoints."
                )
        self.covered.update(reducer.parameters)
        return reducer

    def prepare(self, parameters: list[Tensor]) -> None:
        wanted = {parameter for parameter in parameters if parameter.requires_grad}
        for module in list(self.unwrapped):  # as late as this, lazy modules have their shapes
            own = set(module.parameters())
            if own & wanted and not own & self.covered:
                self.unwrapped.remove(module)
                self.reducers.append(self._make_reducer(module))
        self.due = [reducer for reducer in self.reducers if not wanted.isdisjoint(reducer.parameters)]
        self.due.sort(key=lambda reducer: sum(parameter.numel() for parameter in reducer.parameters))
        for reducer in self.reducers:
            if reducer.shapes != [parameter.shape for parameter in reducer.parameters]:
                raise SetupError(
                    "A parameter has changed its shape, which DistributedDataParallel cannot follow. Use the strategy "
                    '"ddp", or resize it between two calls of `fit`.'
                )
            reducer.prime()
        self.used = set()
        super().prepare([parameter for parameter in parameters if parameter not in self.covered])

    @contextmanager
    def backward(self, piece: PieceLoss) -> Iterator[Tensor | None]:
        config = self.state.config
        overlap = piece.overlap and piece.contributes and bool(self.due) and not (config.auto_size or config.backward)
        if overlap and piece.loss is not None and self.nests is None:
            self.nests = _has_nested_backward(piece.loss)
        if overlap and piece.loss is not None and not self.nests:
            # Only one wrapper overlaps the backward pass: ranks might order the buckets of two differently.
            with self._reducing(self.due.pop()) as zero:
                yield piece.loss + zero
        else:
            with super().backward(piece) as loss:
                yield loss

    @contextmanager
    def _reducing(self, reducer: Reducer) -> Iterator[Tensor]:
        """Yields a zero. A backward pass that includes it averages the wrapper's gradients over the ranks."""

        def note(parameter: Tensor) -> None:
            if parameter.grad is not None:
                self.used.add(parameter)

        self.group.barrier()  # a rank that is in another collective is reported here, where the wrapper would hang
        trainable = [parameter for parameter in reducer.parameters if parameter.requires_grad]
        for parameter in trainable:
            note(parameter)
        hooks = [parameter.register_post_accumulate_grad_hook(note) for parameter in trainable]
        try:
            yield reducer.arm()
        finally:
            for hook in hooks:
                hook.remove()

    def reduce(self, parameters: list[Tensor], totals: list[Number]) -> tuple[list[float], float]:
        while self.due:
            with self._reducing(self.due.pop()) as zero:
                zero.backward()
        covered = [parameter for parameter in parameters if parameter in self.covered]
        gradients = gradients_of(covered)
        multiply(gradients, self.group.size)  # the wrapper averages, and pieces are weighted already
        usages = [float(parameter in self.used) for parameter in covered]
        rest = [parameter for parameter in parameters if parameter not in self.covered]
        sums, norm = super().reduce(rest, [*totals, *usages, self.runtime.norm(gradients)])
        for parameter, used in zip(covered, sums[len(totals) : -1], strict=True):
            if not used:
                parameter.grad = None
        return sums[: len(totals)], math.hypot(norm, sums[-1] / self.group.size)

    def close(self) -> None:
        for reducer in self.reducers:
            reducer.release()
        self.reducers, self.due = [], []
        super().close()


def _has_nested_backward(loss: Tensor) -> bool:
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            if type(node).__name__ == "CheckpointFunctionBackward":
                return True
            seen.add(node)
            waiting.extend(successor for successor, _ in node.next_functions)
    return False
