"""Where parameters and gradients live. Pass one of these as `strategy` in place of a name, to set its options."""

from abreast.strategies.ddp import DDP
from abreast.strategies.registry import resolve as resolve

__all__ = ["DDP"]
