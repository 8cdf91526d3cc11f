"""From the `devices` and `strategy` options to a plan, a strategy and a world."""

from __future__ import annotations

from collections.abc import Mapping

from torch.nn.parallel import DistributedDataParallel

from abreast.comm import World
from abreast.config import Config
from abreast.errors import SetupError
from abreast.launcher import Plan, join, plan_for
from abreast.launcher.process_group import DEFAULT_TIMEOUT
from abreast.strategies import FSDP, Strategy, resolve


def choose_plan(config: Config, model: object) -> tuple[Plan, Strategy]:
    """Also settles what the strategy "auto" stands for."""
    strategy = resolve(config.strategy)
    roots = model.values() if isinstance(model, Mapping) else [model]
    if strategy.needs.name == "auto" and any(isinstance(root, DistributedDataParallel) for root in roots):
        strategy = resolve("torch-ddp")
    plan = plan_for(config.devices, strategy.needs, nodes=config.nodes)
    if isinstance(strategy, FSDP):
        strategy.check_ranks(plan.size)
    return plan, resolve(plan.strategy) if strategy.needs.name == "auto" else strategy


def timeout_of(config: Config) -> float:
    return DEFAULT_TIMEOUT if config.timeout is None else config.timeout


def join_existing(plan: Plan, config: Config) -> World:
    if plan.starts:
        raise SetupError(
            f"An Engine runs in the processes that exist, and this would need {plan.size}. Put the loop in a function "
            f"and call abreast.launch(function, devices={plan.size}), start the script with `abreast run --devices "
            f"{plan.size}`, or choose one device."
        )
    return join(plan, timeout=timeout_of(config))
