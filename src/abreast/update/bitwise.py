"""What `bitwise=True` needs beside sums in a fixed order: the same kernels on every rank, used in the same way."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.utils.deterministic
from torch import Tensor
from torch.nn.parameter import is_lazy

from abreast import _torch
from abreast.comm import World
from abreast.comm.cores import threads_asked
from abreast.data.tokens import Tokens
from abreast.errors import SetupError
from abreast.state import TrainState
from abreast.strategies import DDP, Strategy

ALIGNMENT = 64
"""That of torch's own CPU allocations, in bytes."""


def check(state: TrainState, strategy: Strategy, syncs_batchnorm: bool) -> None:
    """Refuses what would give other bits on another number of processes."""
    config, name = state.config, strategy.needs.name
    layers = state.module.modules()
    compiled = config.compile_options is not None or any(map(_torch.is_or_wraps_compiled, layers))
    if type(strategy) is not DDP or strategy.needs.replicas != "processes":
        name = type(strategy).__name__ if isinstance(strategy, DDP) and name == "ddp" else name
        cause, remedy = f"the strategy {name!r} cannot add gradients in the order of the pieces", 'Use "ddp"'
    elif config.execution != "eager":
        cause, remedy = f"execution={config.execution!r} sums the losses on the device", 'Use "eager"'
    elif compiled:
        cause, remedy = "a compiled model's kernels depend on the shapes that its rank has seen", "Do not compile it"
    elif syncs_batchnorm:
        cause, remedy = "sync_batchnorm takes its statistics from one piece of each process", "Use plain BatchNorm"
    else:
        return
    raise SetupError(f"bitwise=True cannot hold, because {cause}. {remedy}, or leave `bitwise` out.")


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Bitwise:
    """Holds torch's settings from `start` to `close`, and records in the state what the bits depend on."""

    def __init__(self, state: TrainState, world: World) -> None:
        self._state, self._world, self._settings = state, world, ExitStack()
        size, precision = state.micro_batch_size, state.config.precision
        own = {"threads": threads_asked(), "kernels": _kernels(world.device)}
        main, *others = world.all_gather_object(own)
        for rank, theirs in enumerate(others, 1):
            if theirs["kernels"] != main["kernels"]:
                raise SetupError(
                    f"bitwise=True needs the same kernels on every rank, but rank 0 runs {main['kernels']} and rank "
                    f"{rank} runs {theirs['kernels']}. Use machines of one kind, or leave `bitwise` out."
                )
        self._asked: int | None = main["threads"]
        self._threads = self._asked or 1
        self._present = {
            "kernels": main["kernels"],
            "micro_batch_size": f"Tokens({size.budget})" if isinstance(size, Tokens) else size,
            "precision": precision if isinstance(precision, str) else precision.name,
        }
        _align(list(state.named_parameters().values()))

    def start(self) -> None:
        """Is called again when a checkpoint has been loaded."""
        state, warn = self._state, self._world.warn
        before: dict[str, Any] = state.arithmetic or {}
        self._threads = before.get("threads", self._threads)
        if self._asked not in (None, self._threads):
            warn(
                f"With bitwise=True the thread count is part of the run, so each process goes on with {self._threads}, "
                f"not with OMP_NUM_THREADS={self._asked}. To use another count, start a new run."
            )
        if changed := [key for key, value in self._present.items() if before.get(key, value) != value]:
            key = changed[0]
            warn(
                f"The run had the {key} {before[key]!r} and now has {self._present[key]!r}, so its bits will not be "
                "those of an unbroken run. To keep them, resume as the run began."
            )
        state.arithmetic = {"threads": self._threads, **self._present}
        self._settings.close()
        self._settings.enter_context(using_threads(self._threads))
        if hasattr(torch.jit, "script"):  # TorchScript would rewrite a graph after each process's first calls
            self._settings.enter_context(torch.jit.optimized_execution(False))
        if self._threads > 1 or self._world.device.type != "cpu":
            self._settings.enter_context(_deterministic(self._world.device))

    def keep_threads(self) -> None:
        """Some libraries set the count when they are imported."""
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)

    def close(self) -> None:
        self._settings.close()


def _kernels(device: torch.device) -> str:
    host = f"torch {torch.__version__} on {torch.backends.cpu.get_cpu_capability()}"
    return f"{host} and {torch.cuda.get_device_name(device)}" if device.type == "cuda" else host


@contextmanager
def _deterministic(device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        # Unlike `use_deterministic_algorithms`, this does not import the compiler.
        stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        torch.set_deterministic_debug_mode("error")
        for owner, name in (
            (torch.backends.cudnn, "benchmark"),
            (torch.utils.deterministic, "fill_uninitialized_memory"),
        ):
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, False)
        if device.type == "cuda":  # older cuBLAS is deterministic only with a fixed workspace
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        yield


def _align(parameters: list[Tensor]) -> None:
    """Weights that are mapped from a file may lie anywhere, and a BLAS kernel's bits depend on the address."""
    plain = [p for p in parameters if p.is_cpu and p.layout is torch.strided and not is_lazy(p) and p.numel()]
    plain = sorted((p for p in plain if type(p.data) is Tensor), key=Tensor.data_ptr)
    reach = 0
    for parameter, following in zip(plain, [*map(Tensor.data_ptr, plain[1:]), torch.inf], strict=False):
        start = parameter.data_ptr()
        span = 1 + sum((size - 1) * stride for size, stride in zip(parameter.shape, parameter.stride(), strict=True))
        stop = start + span * parameter.element_size()
        if start % ALIGNMENT and reach <= start and stop <= following:  # a copy would part weights that overlap
            parameter.data = parameter.data.clone()
        reach = max(reach, stop)
