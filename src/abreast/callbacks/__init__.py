"""What watches a run. Give any of these to `Trainer(callbacks=[...])`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from abreast.callbacks.base import Callback, Logger

if TYPE_CHECKING:
    from abreast.callbacks.checkpointing import Checkpoint
    from abreast.callbacks.gradients import Gradients
    from abreast.callbacks.hyperparameters import Hyperparameters
    from abreast.callbacks.loggers.csv import CSVLogger
    from abreast.callbacks.loggers.jsonl import JSONLinesLogger
    from abreast.callbacks.loggers.mlflow import MLflowLogger
    from abreast.callbacks.loggers.tensorboard import TensorBoardLogger
    from abreast.callbacks.loggers.wandb import WandbLogger
    from abreast.callbacks.profiling import Profile
    from abreast.callbacks.stopping import EarlyStopping
    from abreast.callbacks.timing import TimeLimit

__all__ = [
    "CSVLogger",
    "Callback",
    "Checkpoint",
    "EarlyStopping",
    "Gradients",
    "Hyperparameters",
    "JSONLinesLogger",
    "Logger",
    "MLflowLogger",
    "Profile",
    "TensorBoardLogger",
    "TimeLimit",
    "WandbLogger",
]

# Each is imported when first used, so that `abreast report` reads a log without waiting for torch.
_HOMES = {
    "CSVLogger": "loggers.csv",
    "Checkpoint": "checkpointing",
    "EarlyStopping": "stopping",
    "Gradients": "gradients",
    "Hyperparameters": "hyperparameters",
    "JSONLinesLogger": "loggers.jsonl",
    "MLflowLogger": "loggers.mlflow",
    "Profile": "profiling",
    "TensorBoardLogger": "loggers.tensorboard",
    "TimeLimit": "timing",
    "WandbLogger": "loggers.wandb",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'abreast.callbacks' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"abreast.callbacks.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
