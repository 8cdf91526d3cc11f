"""The global settings and random states that a worker copies from its caller, so that code behaves the same there."""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
import multiprocessing
import os
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import psutil
import torch

from abreast import _torch

# Each is an attribute of torch. Both the old and the new TF32 settings are here: the old raise once the new are set.
_ATTRIBUTES = (
    "backends.cudnn.allow_tf32",
    "backends.fp32_precision",
    "backends.cuda.matmul.fp32_precision",
    "backends.cudnn.conv.fp32_precision",
    "backends.cudnn.rnn.fp32_precision",
    "backends.mkldnn.matmul.fp32_precision",
    "backends.cuda.matmul.allow_fp16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction",
    "backends.cudnn.enabled",
    "backends.cudnn.benchmark",
    "backends.cudnn.deterministic",
    "backends.mkldnn.enabled",
    "backends.mkldnn.deterministic",
    "utils.deterministic.fill_uninitialized_memory",
)
_cuda = torch.backends.cuda


def _umask() -> int:
    """It can only be read by setting it. A file that another thread makes meanwhile is private."""
    os.umask(mask := os.umask(0o077))
    return mask


_SWITCHES: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "grad": (torch.is_grad_enabled, torch.set_grad_enabled),
    "anomaly": (
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda pair: torch.set_anomaly_enabled(*pair),
    ),
    "denormals": (lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),  # it has no getter
    "numpy errors": (
        lambda: {kind: how for kind, how in np.geterr().items() if how not in ("call", "log")},
        lambda handling: np.seterr(**handling),
    ),
    "umask": (_umask, lambda mask: os.umask(mask)),
    "flash": (_cuda.flash_sdp_enabled, _cuda.enable_flash_sdp),
    "efficient": (_cuda.mem_efficient_sdp_enabled, _cuda.enable_mem_efficient_sdp),
    "math": (_cuda.math_sdp_enabled, _cuda.enable_math_sdp),
    "cudnn attention": (_cuda.cudnn_sdp_enabled, _cuda.enable_cudnn_sdp),
    "deterministic": (
        lambda: (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
        lambda pair: torch.use_deterministic_algorithms(pair[0], warn_only=pair[1]),
    ),
    "sharing": (torch.multiprocessing.get_sharing_strategy, torch.multiprocessing.set_sharing_strategy),
    "cores": (lambda: os.sched_getaffinity(0), lambda cores: os.sched_setaffinity(0, cores)),
    "open files": (
        lambda: psutil.Process().rlimit(psutil.RLIMIT_NOFILE),
        lambda limits: psutil.Process().rlimit(psutil.RLIMIT_NOFILE, limits),
    ),
    "recursion": (sys.getrecursionlimit, sys.setrecursionlimit),
    "argv": (lambda: sys.argv, functools.partial(setattr, sys, "argv")),
    "log level": (lambda: logging.root.level, logging.root.setLevel),
    "logging off": (lambda: logging.root.manager.disable, logging.disable),
    "start method": (
        # Python 3.14's default would have loader workers import torch afresh, and the user's script too.
        lambda: multiprocessing.get_start_method(allow_none=True) or ("fork" if sys.platform == "linux" else None),
        functools.partial(multiprocessing.set_start_method, force=True),
    ),
}


def _attribute(path: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    *owners, name = path.split(".")
    return (
        lambda: getattr(functools.reduce(getattr, owners, torch), name),
        lambda value: setattr(functools.reduce(getattr, owners, torch), name, value),
    )


_SWITCHES.update({path: _attribute(path) for path in _ATTRIBUTES})


def read_switches() -> dict[str, Any]:
    """For `apply_switches` and `as_in_caller`."""
    kinds = [kind for kind in ("cpu", "cuda", "xpu", "mps") if torch.is_autocast_enabled(kind)]
    scoped = {
        "autocast": [(kind, torch.get_autocast_dtype(kind), True, torch.is_autocast_cache_enabled()) for kind in kinds],
        "device": torch.get_default_device(),
        "compiler": _torch.compiler_options(),
    }
    return {**_read(), **scoped}


def _read() -> dict[str, Any]:
    values = {}
    for name, (read, _) in _SWITCHES.items():
        try:
            values[name] = read()
        except (AttributeError, RuntimeError):  # not in this torch or system, or superseded by a newer setting
            continue
    return values


def apply_switches(values: dict[str, Any]) -> None:
    present = _read()
    for name, value in values.items():
        if name in _SWITCHES and (present.get(name) != value or name == "start method"):
            _SWITCHES[name][1](value)
            present = _read()  # some settings are views of others


@contextlib.contextmanager
def surroundings_kept() -> Iterator[None]:
    """An import of the user's may set a variable or the directory, which the caller has changed since."""
    environ, directory = dict(os.environ), os.getcwd()
    yield
    os.environ.update({name: value for name, value in environ.items() if os.environ.get(name) != value})
    os.chdir(directory)


@contextlib.contextmanager
def as_in_caller(values: dict[str, Any], device: torch.device) -> Iterator[None]:
    """The settings for the call itself. They come after the user's imports, which may set some too."""
    apply_switches(values)
    for name, options in values["compiler"].items():
        for option, value in options.items():
            setattr(importlib.import_module(name), option, value)
    with contextlib.ExitStack() as stack:
        if (default := values["device"]).type != "cpu":
            stack.enter_context(device if device.type == default.type else default)
        for arguments in values["autocast"]:
            stack.enter_context(torch.autocast(*arguments))
        yield


def read_generators() -> tuple[Any, Any, bytes]:
    return random.getstate(), np.random.get_state(), torch.get_rng_state().numpy().tobytes()


def apply_generators(states: tuple[Any, Any, bytes], rank: int) -> None:
    """Rank 0 continues the caller's random streams. The other ranks are seeded from them and from their rank."""
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(torch.frombuffer(bytearray(states[2]), dtype=torch.uint8))
    if rank == 0:
        torch.cuda.manual_seed_all(torch.initial_seed())
        return
    random.seed(f"{random.getrandbits(64)} {rank}")
    np.random.seed([np.random.randint(2**31), rank])
    torch.manual_seed(random.Random(f"{int(torch.randint(2**62, ()))} {rank}").getrandbits(63))
