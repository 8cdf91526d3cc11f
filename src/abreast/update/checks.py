"""Noticing what would break the promise: what depends on the cut, is left out, or drifts apart."""

from __future__ import annotations

import math

import torch
from torch import nn

from abreast import comm, registry
from abreast._torch import BatchNorm, Dropout, local_tensor
from abreast.comm import World
from abreast.comm.channel import Tape
from abreast.data.pieces import Batch
from abreast.errors import DriftError, SetupError
from abreast.optim.gradients import as_real, is_dtensor, parameters_of, widened
from abreast.optim.ownership import foreign_parameters
from abreast.runtime import Runtime
from abreast.state import TrainState
from abreast.stats import StepStats
from abreast.strategies import Mesh, Strategy
from abreast.update import bitwise, deferred
from abreast.update.recomputing import modules_to_recompute


def check_strategy(state: TrainState, strategy: Strategy) -> None:
    """Refuses options that the strategy or the execution mode cannot run. It needs no process group."""
    config = state.config
    strategy.check(state)
    modules_to_recompute(state.model, config.activation_checkpointing)
    if config.auto_size and strategy.model_parallel_size != 1:
        raise SetupError(
            'The ranks of one replica cannot leave a piece halfway, as micro_batch_size="auto" needs. Give a number.'
        )
    if config.bitwise:
        bitwise.check(state, strategy, has_sync_batchnorm(state.module))
    if config.execution != "eager":
        deferred.check(state, strategy)
    if backend := registry.execution_backend(config.execution):
        backend.check(state)


def check_before_training(state: TrainState, mesh: Mesh) -> None:
    if mesh.data.size > 1:
        _warn_of_dependence(state, mesh.world)
    _warn_of_stale_optimizer(state, mesh.world)


def check_differentiable(stats: StepStats) -> None:
    if not stats.differentiable:
        raise RuntimeError(
            "The loss does not depend on any parameter that requires a gradient. Look for .detach(), .item() or "
            "no_grad in the step; to leave a piece out, return None."
        )


def explain_backward_error(error: RuntimeError) -> None:
    if "backward through the graph a second time" in str(error):
        raise RuntimeError(
            "The loss's graph has already been run backward. The step only returns the loss: take `loss.backward()` "
            "out of it, and detach any tensor that it keeps from one call to the next."
        ) from error


def check_collectives(tape: Tape, batch: Batch, state: TrainState, mesh: Mesh) -> None:
    """After a call of a training step."""
    if state.config.bitwise and tape.used:
        raise SetupError(
            "bitwise=True cannot hold, because the step gathers or reduces over the processes. Return "
            "abreast.BatchLoss(fn, *values), whose function sees the whole batch, in place of the collective; or leave "
            "`bitwise` out."
        )
    warn_of_rounds(tape, batch, mesh)


def warn_of_rounds(tape: Tape, batch: Batch, mesh: Mesh) -> None:
    """After a call of any step. What it shares with the other ranks is the whole batch only if there is one round."""
    if batch.count <= mesh.data.size:
        return
    if tape.normalised:
        mesh.world.warn(
            "The model has sync_batchnorm, but a batch takes several rounds, so a layer's statistics are those of one "
            "round's pieces and the result depends on the process count. Leave micro_batch_size out to get the whole "
            "batch's. If memory, dropout or augmentation needs it, use plain BatchNorm, whose statistics are those of "
            "one piece on any number of processes."
        )
    elif tape.used:
        mesh.world.warn(
            "The step gathers or reduces over the processes, but a batch takes several rounds, so each call sees "
            "only its own round's pieces and the result depends on the process count. Return abreast.BatchLoss(fn, "
            "*values), whose function sees the whole batch, in place of the gather; or leave micro_batch_size out."
        )


def drops(layer: nn.Module) -> bool:
    rate = layer.p if isinstance(layer, Dropout) else getattr(layer, "dropout", None)
    return isinstance(rate, float) and rate > 0


def mixes(layer: nn.Module) -> bool:
    return isinstance(layer, BatchNorm) and not _synced(layer)


def shares_generator(world: World) -> bool:
    return comm.shares_process(world) and world.device.type == "cpu"


def has_dropout(module: nn.Module) -> bool:
    return any(layer.training and drops(layer) for layer in module.modules())


def has_sync_batchnorm(module: nn.Module) -> bool:
    return any(isinstance(layer, BatchNorm) and _synced(layer) for layer in module.modules())


def _warn_of_dependence(state: TrainState, world: World) -> None:
    for name, layer in state.module.named_modules():
        if isinstance(layer, (nn.Embedding, nn.EmbeddingBag)) and layer.max_norm is not None:
            raise SetupError(
                f"The layer {name!r} has max_norm, which rewrites only the rows that a rank looks up, so the "
                "replicas would drift. Leave it out, and call weight.data.renorm_(2, 0, max_norm) in on_step_end."
            )
    random = next((name for name, layer in state.module.named_modules() if layer.training and drops(layer)), None)
    if random is not None and shares_generator(world):
        if state.config.activation_checkpointing:
            raise SetupError(
                f"The layer {random!r} draws random numbers, and these replicas are threads that share one generator, "
                'so `activation_checkpointing` could not draw the same ones again. Use strategy="ddp".'
            )
        world.warn(
            f"The layer {random!r} draws random numbers, and these replicas are threads that share one generator, so "
            'the run cannot be repeated. strategy="ddp" gives each replica its own.'
        )


def _warn_of_stale_optimizer(state: TrainState, world: World) -> None:
    held = {id(p) for optimizer in state.optimizers.values() for p in parameters_of(optimizer)}
    named, steps = state.model.parameters(), state.config.steps.values()
    if any(foreign_parameters(optimizer, state.module, steps) for optimizer in state.optimizers.values()) and (
        idle := [name for name, parameter in named.items() if parameter.requires_grad and id(parameter) not in held]
    ):
        world.warn(
            f"No optimizer holds {idle[:3]}, while one holds parameters that are not in the model. If a layer was "
            "replaced after the optimizer was built, build it again."
        )


class LayerModes:
    """The layers' text attributes. A forward pass may switch one, as BigBird does its attention on a short piece."""

    def __init__(self, module: nn.Module, world: World) -> None:
        self._module, self._world = module, world
        self._first = self._read() if world.size > 1 else {}

    def _read(self) -> dict[str, str]:
        layers = self._module.named_modules()
        return {
            f"{at}.{key}".lstrip("."): x for at, layer in layers for key, x in vars(layer).items() if type(x) is str
        }

    def warn_if_ranks_differ(self) -> None:
        """Collective."""
        if self._world.size == 1:
            return
        own = {name: text for name, text in self._read().items() if self._first.get(name, text) != text}
        main, *others = self._world.all_gather_object(own)
        if names := [name for theirs in others for name, _ in theirs.items() ^ main.items()]:
            self._world.warn(
                f"Training has changed the attribute {min(names)!r} differently on the ranks, so their models now "
                "differ. If a forward pass switches it, as for a short piece, set it beforehand, or pad the pieces so "
                "that it stays."
            )


def _synced(layer: nn.Module) -> bool:
    return "Sync" in type(layer).__name__


@torch.no_grad()
def check_replicas_agree(state: TrainState, world: World, runtime: Runtime) -> None:
    """Compares each parameter's sum and norm between the ranks."""
    if world.size == 1:
        return
    named = state.named_parameters()
    named = {name: p for name, p in named.items() if not nn.parameter.is_lazy(p)}
    named = {name: p for name, p in named.items() if p.is_floating_point() or p.is_complex()}
    if not named:
        return
    shards = [local_tensor(parameter) if is_dtensor(parameter) else parameter for parameter in named.values()]
    wide = [widened(as_real(shard)) for shard in shards]
    checksums = torch.stack([torch.stack([value.sum(), value.norm()]).to(runtime.sum_dtype) for value in wide])
    main, *others = world.all_gather(checksums, stack=True).tolist()
    for rank, theirs in enumerate(others, 1):
        if theirs == main:
            continue
        for name, value, (total, norm), (their_total, their_norm) in zip(named, wide, main, theirs, strict=True):
            # Ranks on unlike processors may round these sums differently.
            slack = 16 * torch.finfo(value.dtype).eps * norm * math.sqrt(value.numel())
            if (
                abs(total - their_total) > slack
                or abs(norm - their_norm) > slack
                or math.isnan(norm) != math.isnan(their_norm)
            ):
                raise DriftError(
                    f"The replicas have drifted apart: the parameter {name!r} differs between rank 0 and rank {rank}. "
                    "Something changes it on some ranks only, or differently on each: look at callbacks, hooks, a "
                    "step that writes to weights, and an optimizer that draws random numbers."
                )
