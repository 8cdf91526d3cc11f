"""Reading a cluster's environment; starting, watching and ending workers."""

from abreast.launcher.api import launch, run_workers, to_caller
from abreast.launcher.plan import Devices, Plan
from abreast.launcher.process_group import attempt, join, plan_for, world
from abreast.launcher.signals import catching_signals, leave_interrupted
from abreast.launcher.warm_start import expect_optimizers

__all__ = [
    "Devices",
    "Plan",
    "attempt",
    "catching_signals",
    "expect_optimizers",
    "join",
    "launch",
    "leave_interrupted",
    "plan_for",
    "run_workers",
    "to_caller",
    "world",
]
