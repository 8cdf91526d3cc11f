"""Reading a cluster's environment; starting, watching and ending workers."""

from abreast.launching.joining import attempt, join, plan_for, world
from abreast.launching.plan import Devices, Plan
from abreast.launching.running import launch, run_workers, to_caller
from abreast.launching.signals import catching_signals, leave_interrupted
from abreast.launching.warm import expect_optimizers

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
