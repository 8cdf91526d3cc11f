"""The options of "fsdp", what it refuses, and which modules it gathers one at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast.errors import SetupError
from abreast.model import Model
from abreast.optim.wrappers import layers_of
from abreast.placement import place
from abreast.runtime import Number, Runtime
from abreast.state import TrainState
from abreast.strategies.base import PieceLoss, Strategy, broadcast_state
from abreast.strategies.mesh import Mesh
from abreast.strategies.needs import Needs
from abreast.tasks import Step

Choice = type[nn.Module] | str | Callable[[nn.Module], bool]
SMALLEST_BLOCK = 1 << 18


class FSDP(Strategy):
    """Divides parameters, gradients and optimizer state among the processes, with PyTorch's FSDP2.

    Args:
        modules: The modules that are gathered only while they run: classes, names such as "blocks.*", or a test of a
            module. By default they are the large members of each ModuleList and Sequential. The rest of the model is
            gathered for the whole step.
        reshard_after_forward: If False, a module stays gathered until its backward pass, which saves one gather.
        init: A function of a module that gives a model on the meta device its first values, in place of
            `reset_parameters`.
    """

    needs = Needs("fsdp", process_group=True)
    replicated = False

    def __init__(
        self,
        *,
        modules: Choice | Iterable[Choice] | None = None,
        reshard_after_forward: bool = True,
        init: Callable[[nn.Module], object] | None = None,
    ) -> None:
        several = isinstance(modules, Iterable) and not isinstance(modules, str)
        self._choices: list | None = None if modules is None else list(modules) if several else [modules]  # type: ignore[arg-type]
        for choice in self._choices or ():
            if isinstance(choice, nn.Module) or not (isinstance(choice, str) or callable(choice)):
                raise TypeError(
                    f'`modules` takes classes, names such as "blocks.*", or functions of a module, not a '
                    f"{type(choice).__name__}."
                )
        if not isinstance(reshard_after_forward, bool):
            raise TypeError(f"reshard_after_forward must be True or False, not {reshard_after_forward!r}.")
        if init is not None and not callable(init):
            raise TypeError(f"`init` must be a function of a module, not {init!r}.")
        self._reshard, self._init = reshard_after_forward, init

    def check(self, state: TrainState) -> None:
        module = state.module
        tensors = [*module.parameters(), *module.buffers()]
        optimizers = [layers_of(optimizer)[-1] for optimizer in state.optimizers.values()]
        layers = (layer for root in state.model.roots for layer in root.modules())
        if any(isinstance(layer, (nn.parallel.DistributedDataParallel, nn.DataParallel)) for layer in layers):
            raise SetupError('"fsdp" cannot shard a data-parallel wrapper. Pass the plain model, or use "torch-ddp".')
        if any(hasattr(tensor, "placements") for tensor in tensors):
            raise SetupError(
                "The model is sharded already. Pass the plain model, and choose what is sharded with "
                "FSDP(modules=...). An Engine that holds the model gives it back on close()."
            )
        if any(map(nn.parameter.is_lazy, tensors)):
            raise SetupError('"fsdp" cannot shard lazy modules, which have no shape yet. Run the model once before.')
        if self.model_parallel_size != 1:
            raise SetupError('"fsdp" shards over all ranks. Leave model_parallel_size at 1.')
        if state.config.auto_size:
            raise SetupError(
                'Under "fsdp" a process cannot leave a piece halfway, as micro_batch_size="auto" needs. Give a number.'
            )
        for optimizer in optimizers:
            if isinstance(optimizer, torch.optim.LBFGS):
                raise SetupError('L-BFGS needs all weights in one vector, and "fsdp" divides them. Use "ddp".')
            if isinstance(optimizer, torch.optim.Adafactor):
                raise SetupError('PyTorch\'s Adafactor does not work on the shards of "fsdp". Use AdamW, or "ddp".')
            if isinstance(optimizer, torch.optim.SparseAdam):
                raise SetupError('SparseAdam needs sparse gradients, and "fsdp" makes them dense. Use Adam, or "ddp".')
            if any(isinstance(v, Tensor) and v.is_meta for own in optimizer.state.values() for v in own.values()):
                raise SetupError(
                    f"{type(optimizer).__name__} made its state on the meta device, where it has no values. Build "
                    "the model on the CPU, or use an optimizer that makes its state at the first step, such as AdamW."
                )
        self._units(state.model)

    def _units(self, model: Model) -> dict[str, nn.Module]:
        """The modules that are gathered one at a time, by name. Each comes after those inside it."""
        named = [(model.plain_key(name), layer) for name, layer in model.module.named_modules() if name]
        if self._choices is None:
            chosen = set(_blocks(model.module, _size(model.module)))
        else:
            chosen = set()
            for choice in self._choices:
                found = [layer for name, layer in named if _matches(choice, name, layer) and _runs(layer)]
                if not found:
                    raise SetupError(
                        f"FSDP(modules=...) names {choice!r}, which matches no submodule that has parameters and a "
                        f"forward method. Some that do: {[name for name, layer in named if _runs(layer)][:8]}."
                    )
                chosen.update(found)
        return {name: layer for name, layer in reversed(named) if layer in chosen}

    def setup(self, state: TrainState, mesh: Mesh) -> None:
        if mesh.world.device.type not in ("cpu", "cuda", "xpu"):
            raise SetupError(f'"fsdp" does not run on {mesh.world.device.type!r} devices. Use the default strategy.')
        _torch.require("fsdp")
        from abreast.strategies.sharded import ShardedModel  # FSDP2 takes a second to import

        self.state, self.mesh = state, mesh
        self.runtime = Runtime(mesh.world, exact_norm=state.config.clip is not None)
        self._sharded = ShardedModel(state, mesh, self.runtime, self._units(state.model))
        # Only a cast, since the model may be too large for the device until it is sharded.
        place([state.module], state.optimizers.values(), None, state.config.formats)
        broadcast_state(state, mesh.world)
        self._sharded.shard_model(self._reshard, self._init)

    def prepare(self, parameters: list[Tensor]) -> None:
        if not self.state.optimizers:
            self.mesh.world.warn(
                '"fsdp" has replaced the parameters with shards, so an optimizer that was built before the Engine '
                "would update nothing. Pass it to the Engine, or build it afterwards."
            )
        self._sharded.prepare(parameters)

    def forward(self, step: Step, data: Any) -> Any:
        return self._sharded.forward(lambda: step(self.state.model.given, data))

    @contextmanager
    def backward(self, piece: PieceLoss) -> Iterator[Tensor | None]:
        yield from self._sharded.backward(piece)

    def reduce(self, parameters: list[Tensor], totals: list[Number]) -> tuple[list[float], float]:
        return self._sharded.reduce(parameters, totals)

    def full(self, tensor: Tensor) -> Tensor:
        return self._sharded.full(tensor)

    def shard(self, full: Tensor, like: Tensor) -> Tensor:
        return self._sharded.shard(full, like)

    def close(self) -> None:
        self._sharded.unshard_model()


def _matches(choice: Choice, name: str, module: nn.Module) -> bool:
    if isinstance(choice, str):  # a star stands for one level, not for all below it
        parts, patterns = name.split("."), choice.split(".")
        return len(parts) == len(patterns) and all(map(fnmatchcase, parts, patterns))
    return isinstance(module, choice) if isinstance(choice, type) else bool(choice(module))


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _runs(module: nn.Module) -> bool:
    holder = isinstance(module, (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict))
    return not holder and type(module).forward is not nn.Module.forward and _size(module) > 0


def _blocks(module: nn.Module, total: int) -> Iterator[nn.Module]:
    """The large members of lists. One that is over a quarter of the model gives way to those inside it."""
    for child in module.children():
        inner, size = list(_blocks(child, total)), _size(child)
        listed = isinstance(module, (nn.ModuleList, nn.Sequential)) and _runs(child) and size >= SMALLEST_BLOCK
        yield from [child] if listed and not (inner and size > total / 4) else inner
