"""Where parameters and gradients live. Pass one of these as `strategy` in place of a name, to set its options."""

from typing import Any

from abreast.registry import backend
from abreast.strategies.base import Strategy
from abreast.strategies.ddp import DDP
from abreast.strategies.fsdp import FSDP
from abreast.strategies.mesh import Mesh
from abreast.strategies.registry import resolve as resolve
from abreast.strategies.torch_ddp import TorchDDP

__all__ = ["DDP", "FSDP", "XLASPMD", "Mesh", "Strategy", "TorchDDP"]


def __getattr__(name: str) -> Any:
    if name != "XLASPMD":
        raise AttributeError(f"module 'abreast.strategies' has no attribute {name!r}")
    return backend("xla.strategy").XLASPMD
