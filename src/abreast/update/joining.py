"""From the `devices` and `strategy` arguments to a plan and a world."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from abreast.comm import World
from abreast.errors import SetupError
from abreast.launcher import Plan, join, plan_for
from abreast.launcher.process_group import DEFAULT_TIMEOUT
from abreast.optim.gradients import check_number
from abreast.strategies.registry import resolve
from abreast.update.recipe import Settings


def checked_timeout(timeout: float | None) -> float:
    if timeout is not None:
        check_number("timeout", timeout)
    return DEFAULT_TIMEOUT if timeout is None else timeout


def make_plan(settings: Settings, model: Any, devices: Any, nodes: int | None = None) -> Plan:
    """Also settles what the strategy "auto" stands for."""
    strategy = settings.requested
    roots = model.values() if isinstance(model, Mapping) else [model]
    if strategy.needs.name == "auto" and any(isinstance(root, nn.parallel.DistributedDataParallel) for root in roots):
        strategy = resolve("torch-ddp")
    plan = plan_for(devices, strategy.needs, nodes=nodes)
    settings.strategy = resolve(plan.strategy) if strategy.needs.name == "auto" else strategy
    return plan


def world_for(settings: Settings, model: Any, devices: Any, timeout: float | None) -> World:
    plan = make_plan(settings, model, devices)
    if plan.starts:
        raise SetupError(
            f"An Engine runs in the processes that exist, and this would need {plan.size}. Put the loop in a function "
            f"and call abreast.launch(function, devices={plan.size}), start the script with `abreast run --devices "
            f"{plan.size}`, or choose one device."
        )
    return join(plan, timeout=checked_timeout(timeout))
