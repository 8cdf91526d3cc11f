"""Reading a cluster's environment; starting, watching and ending workers."""

from abreast.launcher.api import join, launch, plan_for, run_workers, world
from abreast.launcher.early_errors import failing_together
from abreast.launcher.guards import watching_guards
from abreast.launcher.plan import Devices, Plan
from abreast.launcher.process_group import attempt, to_caller
from abreast.launcher.signals import catching_signals, leave_interrupted
from abreast.launcher.trials import is_pruning

__all__ = [
    "Devices",
    "Plan",
    "attempt",
    "catching_signals",
    "failing_together",
    "is_pruning",
    "join",
    "launch",
    "leave_interrupted",
    "plan_for",
    "run_workers",
    "to_caller",
    "watching_guards",
    "world",
]
