"""What a strategy asks of the launcher."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Needs:
    name: str = "ddp"
    replicas: Literal["processes", "threads", "node-threads", "xla", "one"] = "processes"
    """What a rank is: a process, a thread of the caller ("dp"), a thread of each node's one process ("ddp2"), what
    torch_xla starts, or the one process of a host that drives all its devices ("xla-spmd")."""
    transport: Literal["auto", "shm", "torch", "horovod", "xla"] = "auto"
    process_group: bool = False
    """Whether torch.distributed's default group must exist, whatever the transport."""
    device_kind: str | None = None
    """The only kind of device that the strategy runs on, if there is one."""
