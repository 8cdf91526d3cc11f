"""Strategies by name."""

from __future__ import annotations

from importlib import import_module

from abreast.errors import unknown_name
from abreast.strategies.base import Strategy
from abreast.strategies.ddp import DDP
from abreast.strategies.needs import Needs

# These differ from "ddp" only in what a rank is, or in what carries the sums.
_LIKE_DDP = {
    "auto": Needs("auto"),
    "ddp": Needs("ddp"),
    "dp": Needs("dp", replicas="threads"),
    "ddp2": Needs("ddp2", replicas="node-threads"),
    "horovod": Needs("horovod", transport="horovod"),
}
_CLASSES = {
    "torch-ddp": ("torch_ddp", "TorchDDP"),
    "fsdp": ("fsdp", "FSDP"),
    "xla": ("xla", "XLA"),
    "xla-spmd": ("xla", "XLASPMD"),
}


def resolve(strategy: str | Strategy) -> Strategy:
    if isinstance(strategy, Strategy):
        return strategy
    if not isinstance(strategy, str) or strategy not in _LIKE_DDP.keys() | _CLASSES.keys():
        raise unknown_name("strategy", strategy, [*_LIKE_DDP, *_CLASSES])
    if strategy in _LIKE_DDP:
        return DDP._with(_LIKE_DDP[strategy])
    module, name = _CLASSES[strategy]
    return getattr(import_module(f"abreast.strategies.{module}"), name)()
