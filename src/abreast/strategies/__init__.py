"""Where parameters and gradients live. Pass one of these as `strategy` in place of a name, to set its options."""

from abreast.strategies.ddp import DDP
from abreast.strategies.fsdp import FSDP
from abreast.strategies.registry import resolve as resolve
from abreast.strategies.torch_ddp import TorchDDP
from abreast.strategies.xla import XLASPMD

__all__ = ["DDP", "FSDP", "XLASPMD", "TorchDDP"]
