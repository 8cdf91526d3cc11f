"""The options of "fsdp", what it refuses, and which modules it gathers one at a time. It runs in sharded.py."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast.comm import World
from abreast.errors import SetupError
from abreast.optim.wrappers import layers_of
from abreast.strategies.base import Job, Replica, Strategy
from abreast.strategies.model import Model
from abreast.strategies.needs import Needs

Choice = type[nn.Module] | str | Callable[[nn.Module], bool]
SMALLEST_BLOCK = 1 << 18


class FSDP(Strategy):
    """Divides parameters, gradients and optimizer state among the processes, with PyTorch's FSDP2.

    `modules` are whole only while they run: classes, names such as "blocks.*", or a test of a module. By default
    they are the large members of each ModuleList and Sequential. The rest of the model is whole during a step.
    With `reshard_after_forward=False` a module stays whole until its backward pass, which saves one gather.
    `init(module)` gives the modules of a model on the meta device their first values, in place of `reset_parameters`.
    """

    needs = Needs("fsdp", process_group=True)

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

    def _check(self, job: Job) -> None:
        module = job.model.module
        tensors = [*module.parameters(), *module.buffers()]
        optimizers = [layers_of(optimizer)[-1] for optimizer in job.optimizers.values()]
        layers = (layer for root in job.model.roots for layer in root.modules())
        if any(isinstance(layer, (nn.parallel.DistributedDataParallel, nn.DataParallel)) for layer in layers):
            raise SetupError('"fsdp" cannot shard a data-parallel wrapper. Pass the plain model, or use "torch-ddp".')
        if any(hasattr(tensor, "placements") for tensor in tensors):
            raise SetupError(
                "The model is sharded already. Pass the plain model, and choose what is sharded with "
                "FSDP(modules=...). An Engine that holds the model gives it back on close()."
            )
        if any(map(nn.parameter.is_lazy, tensors)):
            raise SetupError('"fsdp" cannot shard lazy modules, which have no shape yet. Run the model once before.')
        if job.retries:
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
            if any(isinstance(v, Tensor) and v.is_meta for state in optimizer.state.values() for v in state.values()):
                raise SetupError(
                    f"{type(optimizer).__name__} made its state on the meta device, where it has no values. Build "
                    "the model on the CPU, or use an optimizer that makes its state at the first step, such as AdamW."
                )
        self._units(job.model)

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

    def _replicate(self, job: Job, world: World) -> Replica:
        if world.device.type not in ("cpu", "cuda", "xpu"):
            raise SetupError(f'"fsdp" does not run on {world.device.type!r} devices. Use the default strategy.')
        _torch.require("fsdp")
        from abreast.strategies.sharded import ShardedReplica  # FSDP2 takes a second to import

        return ShardedReplica(job, world, self._units(job.model), self._reshard, self._init)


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
