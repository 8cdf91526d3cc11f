"""The options of "fsdp", what it refuses, and which modules it gathers one at a time."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from abreast import _torch
from abreast.checkpoint.stored import TensorShards
from abreast.errors import SetupError, check_count
from abreast.hugging_face import base_layers
from abreast.model import Model, unwrapped
from abreast.optim.wrappers import layers_of
from abreast.patterns import Patterns, as_patterns, has_forward, select
from abreast.placement import place, set_value
from abreast.runtime import Number, Runtime
from abreast.state import TrainState
from abreast.strategies import adapters, meta
from abreast.strategies.base import PieceLoss, Strategy, broadcast_state
from abreast.strategies.heap import returning_freed_memory
from abreast.strategies.mesh import Mesh
from abreast.strategies.needs import Needs
from abreast.strategies.on_disk import read_optimizers, read_weights
from abreast.strategies.pretrained import Pretrained, Values, load_generation_config
from abreast.tasks import Step

if TYPE_CHECKING:
    from abreast.strategies.plans import Planned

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
        weights: A safetensors file or a Hugging Face folder that fills a model on the meta device. Each rank reads
            only its part. Of a list, such as a base model and an adapter, the last that has a weight gives it.
        replicas: How many copies of the sharded model there are, each on its own consecutive ranks.
        tensor: How many consecutive ranks divide the layers of `plan` among them, and run the same pieces.
        plan: Torch's `ColwiseParallel` or `RowwiseParallel` by the names of layers. By default it is a transformers
            model's own.
        offload: Whether the shards and the optimizer's state stay in the host's memory, where the optimizer then runs.
        static_graph: Says that every piece runs the same `modules` in the same order. The ranks then stop telling
            each other which one comes next.
    """

    needs = Needs("fsdp", process_group=True)
    replicated = False

    def __init__(
        self,
        *,
        modules: Patterns | None = None,
        reshard_after_forward: bool = True,
        init: Callable[[nn.Module], object] | None = None,
        weights: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
        replicas: int = 1,
        tensor: int = 1,
        plan: Mapping[str, Any] | None = None,
        offload: bool = False,
        static_graph: bool = False,
    ) -> None:
        self._patterns = None if modules is None else as_patterns("modules", modules)
        switches = {"reshard_after_forward": reshard_after_forward, "offload": offload, "static_graph": static_graph}
        for name, value in switches.items():
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, not {value!r}.")
        if init is not None and not callable(init):
            raise TypeError(f"`init` must be a function of a module, not {init!r}.")
        paths: Any = [] if weights is None else weights if weights and isinstance(weights, (list, tuple)) else [weights]
        if others := [type(path).__name__ for path in paths if not isinstance(path, (str, os.PathLike))]:
            raise TypeError(f"`weights` takes paths of safetensors files or of folders, not a {others[0]}.")
        check_count("replicas", replicas)
        check_count("tensor", tensor)
        if plan is not None and not (isinstance(plan, Mapping) and all(isinstance(name, str) for name in plan)):
            raise TypeError(f"`plan` must be a dict of parallel styles by the names of layers, not {plan!r}.")
        self._options: dict[str, Any] = {**switches, "replicas": int(replicas)}
        self._init, self._plan, self._tensor = init, None if plan is None else dict(plan), int(tensor)
        self.weights = [Path(path).expanduser().absolute() for path in paths]
        if tensor > 1:
            self.model_parallel_size = self._tensor

    def load_configuration(self, module: nn.Module) -> None:
        """Gives a model that was just built on the meta device what its folder holds beside the weights."""
        load_generation_config(module, self.weights)

    def check_ranks(self, count: int) -> None:
        if count % (needed := self._options["replicas"] * self._tensor):
            raise SetupError(
                f"FSDP(replicas={self._options['replicas']}, tensor={self._tensor}) needs a multiple of {needed} "
                f"devices, but the run has {count}. Change `devices`, or those two."
            )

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
        if self.model_parallel_size != self._tensor:
            raise SetupError('Under "fsdp" leave model_parallel_size alone, and pass FSDP(tensor=...).')
        compiled = (_torch.is_compiled(root) or unwrapped(root) is not root for root in state.model.roots)
        if self._tensor > 1 and (state.config.compile_options is not None or any(compiled)):
            raise SetupError("torch.compile fails on layers that FSDP(tensor=...) divides. Leave one of the two out.")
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
        self._planned(state.model)
        self._pretrained(state)

    def _units(self, model: Model) -> dict[str, nn.Module]:
        """The modules that are gathered one at a time, by name. Each comes after those inside it."""
        named = [(prefix[:-1], layer) for prefix, layer in model.layers() if layer is not model.module]
        if self._patterns is None:
            chosen = set(_blocks(model.module, _size(model.module)))
        else:
            before_peft = {prefix[:-1]: layer for layer, prefix in reversed(list(base_layers(model.module))) if prefix}
            candidates = [(name, layer) for name, layer in (*named, *before_peft.items()) if _runs(layer)]
            chosen = select("FSDP(modules=...)", self._patterns, candidates, "parameters and a forward method")
        return {name: layer for name, layer in reversed(named) if layer in chosen}

    def _planned(self, model: Model) -> Mapping[nn.Module, Planned]:
        """With tensor=1 a plan is only checked, so that one script runs on any number of devices."""
        if self._tensor == 1 and self._plan is None:
            return {}
        from abreast.strategies import plans

        layers = plans.resolve(model, self._plan, self._tensor)
        return layers if self._tensor > 1 else {}

    def _pretrained(self, state: TrainState) -> Pretrained | None:
        """None once the model has its values, so that a later call goes on from those."""
        if self.weights and not state.built_on_meta:
            raise SetupError(
                "FSDP(weights=...) fills a model on the meta device, but this one has values. Build it inside `with "
                'torch.device("meta"):`, for transformers with `from_config`, or leave `weights` out.'
            )
        named = state.model.parameters()
        if not self.weights or not any(each.is_meta and name not in state.on_disk for name, each in named.items()):
            return None
        return Pretrained(state.model, self.weights)

    def _first_values(self, state: TrainState, warn: Callable[[str], object]) -> Values:
        """The tensors that have no values in memory, each with those that it is to get."""
        named = state.model.parameters()
        loaded = {named[name] for name in state.on_disk}
        yield from ((named[name], stored.as_dtype(named[name].dtype)) for name, stored in state.on_disk.items())
        if pretrained := self._pretrained(state):
            for text in pretrained.warnings():
                warn(text)
            loaded |= pretrained.found.keys()
            layers = dict(state.model.layers())
            written = {id(getattr(layers.get(prefix), name, None)) for prefix, name in state.written}
            yield from ((tensor, value) for tensor, value in pretrained.values() if id(tensor) not in written)
        doubt = adapters.untrained(state.module, lambda each: each.is_meta and each not in loaded)
        if doubt and self._init is None:
            warn(doubt)
        parts = list(self._units(state.model).values())
        yield from meta.first_values(state.module, parts, self._init, state.seed, loaded or None)

    def find_first_values(self, state: TrainState, warn: Callable[[str], object]) -> None:
        """Gives an unsharded meta model the values that it would start with. Pretrained ones stay on the disk."""
        if sum(each.is_meta for each in (*state.module.parameters(), *state.module.buffers())) <= len(state.on_disk):
            return
        place([state.module], state.optimizers.values(), None, state.config.formats)
        names = {parameter: name for name, parameter in state.model.parameters().items()}
        for tensor, value in list(self._first_values(state, warn)):
            if isinstance(value, TensorShards) and tensor in names:
                state.on_disk[names[tensor]] = value
            else:
                set_value(tensor, value.full() if isinstance(value, TensorShards) else value)

    def setup(self, state: TrainState, mesh: Mesh) -> None:
        world = mesh.world
        if world.device.type not in ("cpu", "cuda", "xpu"):
            raise SetupError(f'"fsdp" does not run on {world.device.type!r} devices. Use the default strategy.')
        self.check_ranks(world.size)
        _torch.require("fsdp")
        from abreast.strategies.lockstep import Options  # FSDP2 takes a second to import
        from abreast.strategies.passes import Passes
        from abreast.strategies.sharded import ShardedModel

        self.state, self.mesh = state, mesh
        self.runtime = Runtime(world, exact_norm=state.config.clip is not None)
        self._sharded = ShardedModel(state, mesh, self._units(state.model), Options(**self._options))
        self._passes, self._closing = Passes(self._sharded, self.runtime), ExitStack()
        if world.size > 1:
            self._follow_asking_ranks()
        # Only a cast, since the model may be too large for the device until it is sharded.
        place([state.module], state.optimizers.values(), None, state.config.formats)
        if state.on_disk:  # all ranks go on from the same files
            state.seed = world.broadcast_object(state.seed)
        else:
            broadcast_state(state, world)
        if world.device.type == "cpu":
            self._closing.enter_context(returning_freed_memory(sum(p.nbytes for p in state.module.parameters())))
        try:
            self._sharded.shard_model(self._planned(state.model), lambda: self._first_values(state, world.warn))
        except BaseException:
            self._closing.close()
            raise

    def _follow_asking_ranks(self) -> None:
        """A rank that has asked for `trainer.model` may have changed it, so all then start from rank 0's."""
        state, world = self.state, self.mesh.world
        absent = len(state.on_disk), sum(parameter.is_meta for parameter in state.module.parameters())
        if len(set(world.all_gather_object(absent))) > 1:
            self.find_first_values(state, world.warn)
            read_weights(state)
            read_optimizers(state)

    def prepare(self, parameters: list[Tensor]) -> None:
        if not self.state.optimizers:
            self.mesh.world.warn(
                '"fsdp" has replaced the parameters with shards, so an optimizer that was built before the Engine '
                "would update nothing. Pass it to the Engine, or build it afterwards."
            )
        self._passes.prepare(parameters)

    def forward(self, step: Step, data: Any) -> Any:
        return self._passes.forward(lambda: step(self.state.model.given, data))

    @contextmanager
    def backward(self, piece: PieceLoss) -> Iterator[Tensor | None]:
        yield from self._passes.backward(piece)

    def reduce(self, parameters: list[Tensor], totals: list[Number]) -> tuple[list[float], float]:
        return self._passes.reduce(parameters, totals)

    def full(self, tensor: Tensor) -> Tensor:
        return self._sharded.full(tensor)

    def shard(self, full: Tensor, like: Tensor) -> Tensor:
        return self._sharded.shard(full, like)

    def close(self) -> None:
        with self._closing:
            self._sharded.unshard_model()


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _runs(module: nn.Module) -> bool:
    return has_forward(module) and _size(module) > 0


def _blocks(module: nn.Module, total: int) -> Iterator[nn.Module]:
    """The large members of lists. One that is over a quarter of the model gives way to those inside it."""
    for child in module.children():
        inner, size = list(_blocks(child, total)), _size(child)
        listed = isinstance(module, (nn.ModuleList, nn.Sequential)) and _runs(child) and size >= SMALLEST_BLOCK
        yield from [child] if listed and not (inner and size > total / 4) else inner
