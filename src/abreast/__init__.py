"""Train PyTorch models on any hardware, with the result of one device."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from abreast.version import __version__

if TYPE_CHECKING:
    from abreast import callbacks, data, errors, metrics, optim, strategies
    from abreast.batchnorm import sync_batchnorm
    from abreast.comm import World
    from abreast.engine import Engine
    from abreast.history import History
    from abreast.launcher import launch, world
    from abreast.lightning import from_lightning
    from abreast.lr_finder import RangeTest
    from abreast.output import BatchLoss, Output, Position, position
    from abreast.precision import Precision
    from abreast.run import Run
    from abreast.stats import Result
    from abreast.trainer import Trainer
    from abreast.verify import Verdict

__all__ = [
    "BatchLoss",
    "Engine",
    "History",
    "Output",
    "Position",
    "Precision",
    "RangeTest",
    "Result",
    "Run",
    "Trainer",
    "Verdict",
    "World",
    "__version__",
    "callbacks",
    "data",
    "errors",
    "from_lightning",
    "launch",
    "metrics",
    "optim",
    "position",
    "strategies",
    "sync_batchnorm",
    "world",
]

# Each name is imported when first used, so that `abreast --help` does not wait for torch.
_HOMES = {
    "BatchLoss": "output",
    "Engine": "engine",
    "History": "history",
    "Output": "output",
    "Position": "output",
    "Precision": "precision",
    "RangeTest": "lr_finder",
    "Result": "stats",
    "Run": "run",
    "Trainer": "trainer",
    "Verdict": "verify",
    "World": "comm",
    "from_lightning": "lightning",
    "launch": "launcher",
    "position": "output",
    "sync_batchnorm": "batchnorm",
    "world": "launcher",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'abreast' has no attribute {name!r}")
    module = import_module(f"abreast.{_HOMES.get(name, name)}")
    globals()[name] = value = getattr(module, name) if name in _HOMES else module
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
