"""Strategies by name."""

from __future__ import annotations

from collections.abc import Callable

from abreast.errors import unknown_name
from abreast.registry import backend
from abreast.strategies.base import Strategy
from abreast.strategies.ddp import DDP
from abreast.strategies.fsdp import FSDP
from abreast.strategies.needs import Needs
from abreast.strategies.torch_ddp import TorchDDP

STRATEGIES: dict[str, Callable[[], Strategy]] = {
    "auto": lambda: DDP.with_needs(Needs("auto")),
    "ddp": DDP,
    # These differ from "ddp" only in what a rank is, or in what carries the sums.
    "dp": lambda: DDP.with_needs(Needs("dp", replicas="threads")),
    "ddp2": lambda: DDP.with_needs(Needs("ddp2", replicas="node-threads")),
    "horovod": lambda: DDP.with_needs(Needs("horovod", transport="horovod")),
    "torch-ddp": TorchDDP,
    "fsdp": FSDP,
    "xla": lambda: backend("xla.strategy").XLA(),
    "xla-spmd": lambda: backend("xla.strategy").XLASPMD(),
}


def resolve(strategy: object) -> Strategy:
    if isinstance(strategy, Strategy):
        return strategy
    if isinstance(strategy, type):
        raise TypeError(f"`strategy` is the class {strategy.__name__}. Pass an instance: {strategy.__name__}().")
    if not isinstance(strategy, str) or strategy not in STRATEGIES:
        raise unknown_name("strategy", strategy, STRATEGIES)
    return STRATEGIES[strategy]()
