"""Choosing who decides whether a step is made: the host, or the device."""

from __future__ import annotations

from typing import TYPE_CHECKING

from abreast.errors import SetupError
from abreast.optim import fused
from abreast.optim.schedules import bare

if TYPE_CHECKING:
    from abreast.update.recipe import Recipe
    from abreast.update.rig import Rig
    from abreast.update.updater import Updater

EXECUTIONS = ("eager", "no-read", "cuda-graph")


def check_execution(recipe: Recipe) -> None:
    """Refuses what needs the host's decision in every step."""
    settings = recipe.settings
    if settings.execution == "eager":
        return
    optimizers, schedulers = recipe.optimizers.values(), map(bare, recipe.schedules.values())
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    obstacles = {
        "an optimizer other than torch's Adam, AdamW and SGD": any(type(o) not in fused.KINDS for o in optimizers),
        "amsgrad or dampening": any(group.get("amsgrad") or group.get("dampening") for group in groups),
        "a scheduler that cycles the momentum": any(getattr(s, "cycle_momentum", False) for s in schedulers),
        "a step for each optimizer": len(recipe.tasks) > 1,
        "`average`": settings.average is not None,
        'micro_batch_size="auto"': settings.auto_size,
        f"strategy {settings.strategy.needs.name!r}": settings.strategy.needs.name not in ("auto", "ddp"),
        "half weights without masters": settings.formats.stored is not None and settings.formats.stored.itemsize < 4,
        "micro_batch_size": settings.execution == "cuda-graph" and settings.micro_batch_size is not None,
    }
    if found := [name for name, present in obstacles.items() if present]:
        raise SetupError(
            f"execution={settings.execution!r} decides on the device, and cannot follow {found[0]}. Leave that out, "
            'or use execution="eager".'
        )


def updater_for(rig: Rig) -> Updater:
    if rig.settings.execution == "cuda-graph":
        from abreast.update.capturing import GraphUpdater

        return GraphUpdater(rig)
    if rig.settings.execution == "no-read":
        from abreast.update.on_device import DeviceUpdater

        return DeviceUpdater(rig)
    from abreast.update.gradient import Differentiator
    from abreast.update.updater import Updater

    return Updater(rig, Differentiator(rig))
