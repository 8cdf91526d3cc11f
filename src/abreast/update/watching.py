"""Noticing what would break the promise: layers whose result depends on the cut, and replicas that drift apart."""

from __future__ import annotations

import math

import torch
from torch import nn

from abreast import comm
from abreast.errors import AbreastError
from abreast.precision import BatchNorm
from abreast.update.rig import Rig


def _drops(layer: nn.Module) -> bool:
    rate = layer.p if isinstance(layer, nn.modules.dropout._DropoutNd) else getattr(layer, "dropout", None)
    return isinstance(rate, float) and rate > 0


def warn_of_dependence(rig: Rig) -> None:
    world = rig.world
    if world.size == 1:
        return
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
