"""What `configure_optimizers` returns."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from abreast.errors import AbreastWarning, SetupError
from abreast.lightning.checks import overrides


@dataclass
class SchedulerConfig:
    """The keys of Lightning's "lr_scheduler" dict, with its defaults."""

    scheduler: Any
    name: str | None = None
    interval: str = "epoch"
    frequency: int = 1
    reduce_on_plateau: bool = False
    monitor: str | None = None
    strict: bool = True


class Schedulers:
    """Has the Trainer save the schedulers and hand them back. The session steps them, at Lightning's moments."""

    def __init__(self, optimizer: Optimizer, configs: list[SchedulerConfig]) -> None:
        self.optimizer, self.configs = optimizer, configs

    def step(self) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {"schedulers": [config.scheduler for config in self.configs]}  # the Trainer saves those that one holds

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass


class NoOptimizer(Optimizer):
    """For a module whose `configure_optimizers` returns None. Its steps run, and may fill a memory bank."""

    def __init__(self, module: Any) -> None:
        super().__init__([{"params": list(module.parameters())}], {"lr": 0.0})

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        pass


def configure(module: Any) -> Schedulers:
    given, where = module.configure_optimizers(), f"{type(module).__name__}.configure_optimizers"
    if given is None:
        if not list(module.parameters()):
            raise SetupError(f"{where} returned None, and `fit` needs a parameter. Add one, or use `evaluate` alone.")
        text = f"{where} returned None, so no weight is updated, as in Lightning. Return an optimizer to train them."
        warnings.warn(text, AbreastWarning, stacklevel=2)
        given = NoOptimizer(module)
    optimizers, schedulers, monitor = _split(given, where)
    if len(optimizers) != 1 or not isinstance(optimizers[0], Optimizer):
        raise SetupError(
            f"{where} must give one torch.optim.Optimizer, but it gave {optimizers!r:.200}. For several rates use "
            "parameter groups, and for several losses use abreast.Trainer with a dict of optimizers and of steps."
        )
    configs = [_config(each, monitor, where) for each in schedulers]
    for config in configs:
        name = type(config.scheduler).__name__
        if getattr(config.scheduler, "optimizer", optimizers[0]) is not optimizers[0]:
            raise SetupError(
                f"The {name} of {where} belongs to an optimizer that it does not return. Build it on that."
            )
        if not all(hasattr(config.scheduler, method) for method in ("step", "state_dict", "load_state_dict")):
            raise SetupError(f"The {name} of {where} needs the methods step, state_dict and load_state_dict.")
        if not isinstance(config.scheduler, LRScheduler) and not overrides(module, "lr_scheduler_step"):
            raise SetupError(f"The {name} of {where} is not one of torch's. Step it in the hook lr_scheduler_step.")
    return Schedulers(optimizers[0], configs)


def _split(given: Any, where: str) -> tuple[list[Any], list[Any], str | None]:
    items = list(given) if isinstance(given, (list, tuple)) else [given]
    if len(items) == 2 and isinstance(items[0], list):
        return items[0], items[1] if isinstance(items[1], list) else [items[1]], None
    if not items or not all(isinstance(item, dict) for item in items):
        return items, [], None
    for item in items:
        _warn_of_other_keys(item, {"optimizer", "lr_scheduler", "monitor"}, where)
    schedulers = [item["lr_scheduler"] for item in items if "lr_scheduler" in item]
    return [item.get("optimizer") for item in items], schedulers, items[0].get("monitor")


def _config(given: Any, monitor: str | None, where: str) -> SchedulerConfig:
    given, keys = given if isinstance(given, dict) else {"scheduler": given}, {f.name for f in fields(SchedulerConfig)}
    _warn_of_other_keys(given, keys, where)
    if "scheduler" not in given:
        raise SetupError(f'A scheduler\'s dict in {where} has no "scheduler". Add that key.')
    defaults: dict[str, Any] = {
        "monitor": monitor,
        "reduce_on_plateau": isinstance(given["scheduler"], ReduceLROnPlateau),
    }
    config = SchedulerConfig(**defaults | {key: given[key] for key in keys & given.keys()})
    if config.interval not in ("step", "epoch"):
        raise SetupError(f'The "interval" in {where} is "step" or "epoch", not {config.interval!r}.')
    if not isinstance(config.frequency, int) or config.frequency < 1:
        raise SetupError(f'The "frequency" in {where} is a whole number of at least 1, not {config.frequency!r}.')
    if config.reduce_on_plateau and config.monitor is None:
        raise SetupError(f'The ReduceLROnPlateau in {where} follows no value. Add "monitor": "val_loss".')
    return config


def _warn_of_other_keys(given: Mapping[str, Any], known: set[str], where: str) -> None:
    if others := sorted(given.keys() - known):
        text = f"{where} gives {others}, which Lightning and abreast both ignore there. The keys are {sorted(known)}."
        warnings.warn(text, AbreastWarning, stacklevel=2)
