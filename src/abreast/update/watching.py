"""Noticing what would break the promise: what depends on the cut, is left out, or drifts apart."""

from __future__ import annotations

import math

import torch
from torch import nn

from abreast import comm
from abreast.errors import AbreastError, SetupError
from abreast.optim.gradients import parameters_of
from abreast.precision import BatchNorm
from abreast.strategies.placing import modules_used_by
from abreast.update.rig import Rig


def _drops(layer: nn.Module) -> bool:
    rate = layer.p if isinstance(layer, nn.modules.dropout._DropoutNd) else getattr(layer, "dropout", None)
    return isinstance(rate, float) and rate > 0


def warn_of_dependence(rig: Rig) -> None:
    world = rig.world
    if world.size == 1:
        return
    for name, layer in rig.model.module.named_modules():
        if isinstance(layer, (nn.Embedding, nn.EmbeddingBag)) and layer.max_norm is not None:
            raise SetupError(
                f"The layer {name!r} has max_norm, which rewrites only the rows that a rank looks up, so the "
                "replicas would drift. Leave it out, and call weight.data.renorm_(2, 0, max_norm) in on_step_end."
            )
    layers = [(name, layer) for name, layer in rig.model.module.named_modules() if layer.training]
    random = next((name for name, layer in layers if _drops(layer)), None)
    mixing = next((name for name, layer in layers if isinstance(layer, BatchNorm) and not _synced(layer)), None)
    if random is not None and comm.shares_process(world) and world.device.type == "cpu":
        world.warn(
            f"The layer {random!r} draws random numbers, and these replicas are threads that share one generator, so "
            'the run cannot be repeated. strategy="ddp" gives each replica its own.'
        )
    elif rig.settings.micro_batch_size is None and (random is not None or mixing is not None):
        cause = f"{random!r} draws random numbers" if mixing is None else f"{mixing!r} mixes the samples of a piece"
        world.warn(
            f"The layer {cause}, and batches are cut into one piece per process, so the result depends on the process "
            "count. Set micro_batch_size to a number" + ("." if mixing is None else ", or use abreast.sync_batchnorm.")
        )


def warn_of_stale_optimizer(rig: Rig) -> None:
    held = {id(p) for optimizer in rig.recipe.optimizers.values() for p in parameters_of(optimizer)}
    named = rig.model.parameters()
    if held - set(map(id, named.values())) and (
        idle := [name for name, parameter in named.items() if parameter.requires_grad and id(parameter) not in held]
    ):
        rig.world.warn(
            f"No optimizer holds {idle[:3]}, while one holds parameters that are not in the model. If a layer was "
            "replaced after the optimizer was built, build it again."
        )


class Outside:
    """The modules that the step refers to but that are not part of the model. No rank's copy of them is kept."""

    def __init__(self, rig: Rig) -> None:
        self.world, self.modules = rig.world, []
        if rig.world.size > 1:
            self.modules = [module for step in rig.recipe.job.steps for module in modules_used_by(step)]
        self.kept = (
            {*map(id, rig.model.module.buffers()), *map(id, rig.recipe.named_parameters().values())}
            if self.modules
            else set()
        )
        self.marks = self._marks()

    @torch.no_grad()
    def _marks(self) -> dict[str, str]:
        return {
            f"{type(module).__name__}.{name}": repr(tensor.sum().item())
            for module in self.modules
            for name, tensor in (*module.named_parameters(), *module.named_buffers())
            if id(tensor) not in self.kept and not nn.parameter.is_lazy(tensor) and not tensor.is_meta
        }

    def warn_if_changed(self) -> None:
        if changed := [name for name, mark in self._marks().items() if mark != self.marks.get(name)]:
            self.world.warn(
                f"Training changed {changed[0]}, which the step uses but which is not part of the model, so it is not "
                "shared, saved or handed back. Pass the model as a dict of modules that includes it."
            )


def _synced(layer: nn.Module) -> bool:
    return "Sync" in type(layer).__name__


@torch.no_grad()
def check_replicas_agree(rig: Rig) -> None:
    """Compares each parameter's sum and norm between the ranks."""
    if rig.world.size == 1 or not rig.replica.replicated:
        return
    named = rig.recipe.named_parameters()
    named = {name: p for name, p in named.items() if not nn.parameter.is_lazy(p) and p.is_floating_point()}
    if not named:
        return
    wide = [parameter.float() if parameter.element_size() < 4 else parameter for parameter in named.values()]
    marks = torch.stack([torch.stack([value.sum(), value.norm()]).to(rig.replica.wide) for value in wide])
    main, *others = rig.world.all_gather(marks, stack=True).tolist()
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
                raise AbreastError(
                    f"The replicas have drifted apart: the parameter {name!r} differs between rank 0 and rank {rank}. "
                    "Something changes it on some ranks only, or differently on each: look at callbacks, hooks, a "
                    "step that writes to weights, and an optimizer that draws random numbers."
                )
