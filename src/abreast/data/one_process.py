"""Letting a stream see one process. Every rank must read all of it, but many streams take only their rank's share."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import MutableMapping
from types import FunctionType
from typing import Any

import torch.distributed as dist

from abreast.data.references import reachable

_RANKS = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "HOROVOD_RANK")
_SIZES = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "HOROVOD_SIZE")
_ANSWERS = {"is_initialized": lambda: False, "get_rank": lambda group=None: 0, "get_world_size": lambda group=None: 1}
_SIZE_NAMES = ("world_size", "num_replicas", "num_processes", "num_ranks", "nranks")
_lock = threading.RLock()  # ranks that are threads must not save each other's changes


class OneProcess:
    """A context in which the launcher's variables and `torch.distributed` say that this process is the only one."""

    def __init__(self, stream: Any) -> None:
        values = {**dict.fromkeys(_RANKS, "0"), **dict.fromkeys(_SIZES, "1")}
        self._changes: list[tuple[MutableMapping[str, Any], str, Any]] = [
            (os.environ, name, value) for name, value in values.items() if name in os.environ
        ]
        self._saved: list[list[Any]] = []
        with _lock:
            if dist.is_available() and dist.is_initialized():
                self._add_functions(stream)

    def _add_functions(self, stream: Any) -> None:
        """The stream's code may also have imported them by name. torch's own collectives keep the true ones."""
        found = [value for _, value in reachable(stream)]
        modules = [sys.modules.get(name) for name in {type(value).__module__ for value in found}]
        spaces = [vars(module) for module in (dist, *modules) if module is not None]
        spaces += [value.__globals__ for value in found if isinstance(value, FunctionType)]
        for space in {id(space): space for space in spaces}.values():
            for name, answer in _ANSWERS.items():
                if space.get(name) is getattr(dist, name) and space.get("__name__") != dist.get_rank.__module__:
                    self._changes.append((space, name, answer))

    def __enter__(self) -> None:
        _lock.acquire()
        self._saved.append([space.get(name) for space, name, _ in self._changes])
        for space, name, value in self._changes:
            space[name] = value

    def __exit__(self, *error: object) -> None:
        for (space, name, _), value in zip(self._changes, self._saved.pop(), strict=True):
            if value is None:
                space.pop(name, None)
            else:
                space[name] = value
        _lock.release()


def knows_world_size(stream: Any, size: int) -> bool:
    """Whether the stream was given the number of ranks when it was made, so that it is too late to hide them."""
    return any(
        name.lower().lstrip("_") in _SIZE_NAMES and type(value) is int and value == size
        for name, value in reachable(stream)
    )
